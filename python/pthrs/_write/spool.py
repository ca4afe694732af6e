"""Tensors that come one at a time, kept in a temporary file until all their shapes are known.

A file's header comes first and lists every tensor, so nothing can be laid out any sooner.
"""

import os
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from typing import IO, Any, NamedTuple

from .._base.errors import quote
from .._catalogue import Catalogue
from .._io.sources import Descriptor, FileSource
from .._table.columns import tabulated
from .._table.records import Tensor, View, bare_record
from .._table.table import listed
from .files import TEMPORARY
from .memory import open_arrays

_COMPARED_BYTES = 8 << 20


class _Spooled(NamedTuple):
    """A tensor, and where its row-major bytes are in the temporary file."""

    tensor: Tensor
    start: int
    size: int


def spool_tensors(
    tensors: Iterable[tuple[str, Any]] | Mapping[str, Any], label: str, *, folder: str | None
) -> Catalogue:
    """Return a catalogue of named arrays, of which only one was held at a time.

    Args:
        folder: Where to keep the file. The usual place for temporary files may be in memory.
    """
    is_mapping = isinstance(tensors, Mapping)
    spooled: dict[str, _Spooled] = {}
    # A mapping's tied names give one object. So does one that refills a buffer for each name.
    earlier: dict[int, tuple[weakref.ref[Any], _Spooled]] = {}
    with tempfile.TemporaryFile(dir=folder, prefix=TEMPORARY) as file:
        for pair in tensors.items() if isinstance(tensors, Mapping) else tensors:
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise TypeError(
                    "tensors must map names to arrays, or yield pairs of a name and an array, "
                    f"but gave a {type(pair).__name__}"
                )
            name, value = pair
            opened = open_arrays({name: value}, label)
            if name in spooled:
                raise ValueError(f"two tensors have the name {quote(name)}")
            tensor = opened.table.tensor(0)._replace(view=None)
            spooled[name] = _Spooled(tensor, file.tell(), opened.source.size)
            file.writelines(part.data for part in opened.source.views(0, opened.source.size))
            if id(value) in earlier and earlier[id(value)][0]() is value:
                first = earlier[id(value)][1]
                if _are_equal(file, first, spooled[name]):
                    file.truncate(spooled[name].start)
                    spooled[name] = first
                file.seek(0, os.SEEK_END)
            if is_mapping and hasattr(type(value), "__dlpack__") and tensor.shape:
                earlier[id(value)] = (weakref.ref(value), spooled[name])
            # Or it would still be held while the next one is made.
            del pair, value, opened
        file.flush()
        source = FileSource(Descriptor(os.dup(file.fileno())))

    context = open_arrays({}, label).context
    context.adopt(source)
    viewed = []
    for name, (tensor, start, size) in spooled.items():
        # Empty tensors start at one place, and are told apart by their records' names.
        record = bare_record(source, b"" if size else name.encode("utf-8", "replace"), start, size)
        view = View(record, tensor.dtype, 0, tensor.shape, tensor.strides)
        viewed.append(tensor._replace(view=view))
    return Catalogue(context, listed("memory", list(spooled), tabulated(viewed)))


def _are_equal(file: IO[bytes], one: _Spooled, other: _Spooled) -> bool:
    """Return whether two tensors in the file have the same dtype, shape and bytes."""

    def block(spooled: _Spooled, offset: int) -> bytes:
        file.seek(spooled.start + offset)
        return file.read(min(_COMPARED_BYTES, spooled.size - offset))

    offsets = range(0, one.size, _COMPARED_BYTES)
    return one.tensor == other.tensor and all(block(one, at) == block(other, at) for at in offsets)
