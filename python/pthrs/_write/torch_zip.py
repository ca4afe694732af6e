"""What `torch.save` writes for a flat dictionary of tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from .._base.dtypes import DTYPES
from .._model.records import Shape, row_major
from . import zip
from .layout import Data, Format, Layout
from .pickling import Call, Name, Persistent, dumps
from .plan import Piece, data_size

# Fixed, where torch uses the file's name, so that the bytes do not depend on that.
_ROOT = "archive/"
_NO_HOOKS = Call(Name("collections", "OrderedDict"), ())


def saved_tensor(dtype: str, shape: Shape, key: int) -> Call:
    """A contiguous tensor that fills the storage `key`."""
    storage, count = DTYPES[dtype].storage, math.prod(shape)
    view = (0, shape, row_major(shape), False, _NO_HOOKS)
    if storage:
        typed = Persistent(("storage", Name("torch", f"{storage}Storage"), str(key), "cpu", count))
        return Call(Name("torch._utils", "_rebuild_tensor_v2"), (typed, *view))
    kind, nbytes = Name("torch.storage", "UntypedStorage"), count * DTYPES[dtype].width
    untyped = Persistent(("storage", kind, str(key), "cpu", nbytes))
    return Call(Name("torch._utils", "_rebuild_tensor_v3"), (untyped, *view, Name("torch", dtype)))


def add_archive(layout: Layout, saved: Any, storages: Iterable[Data]) -> None:
    """Add one save to a file. The storages' keys are their positions."""
    # No .format_version: given that, torch may assume the very offsets of its own writer.
    records: list[tuple[str, bytes | Data]] = [("data.pkl", dumps(saved)), ("byteorder", b"little")]
    records += [(f"data/{key}", data) for key, data in enumerate(storages)]
    records.append(("version", b"3\n"))
    zip.add_zip(layout, ((_ROOT + name, content) for name, content in records))


class TorchZip(Format):
    name = "torch"
    index_name = "pytorch_model.bin.index.json"
    shard_pattern = "pytorch_model-{:05}-of-{:05}.bin"
    shares_tied = True

    def per_file(self) -> int:
        # Its own records may yet need more padding, and ZIP64 fields.
        slack = 3 * zip.most_overhead("")
        return self.layout([]).size + slack

    def per_piece(self, piece: Piece) -> int:
        tensor, key = self.tensors[piece.name], len(self.tensors)
        pickled = dumps((piece.name, saved_tensor(tensor.dtype, piece.shape, key)))
        return len(pickled) + zip.most_overhead(f"{_ROOT}data/{key}") + data_size(piece, tensor)

    def layout(self, pieces: Sequence[Piece]) -> Layout:
        keys: dict[str, int] = {}
        saved: dict[str, Call] = {}
        storages: list[Data] = []
        for piece in pieces:
            tensor = self.tensors[piece.name]
            first = tensor.name if tensor.alias_of is None else tensor.alias_of
            if first not in keys:
                keys[first] = len(storages)
                storages.append(self.data(piece, checksummed=True))
            saved[piece.name] = saved_tensor(tensor.dtype, piece.shape, keys[first])
        layout = Layout()
        add_archive(layout, saved, storages)
        return layout
