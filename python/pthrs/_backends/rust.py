"""The Rust extension, behind the backend protocol."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import repeat, starmap
from typing import Any, cast

import numpy as np

from .. import _native
from .._base.dtypes import CODES, UNKNOWN, Array
from .._base.errors import Namer
from .._base.limits import Parsing
from .._io.sources import BufferSource, Descriptor, Source
from .._native import empty, layouts, map_views, read_tensor, simd
from .._table.browsing import Browser, NativeBrowser
from .._table.columns import Tensors, of_records
from .._table.plan import Plan
from .._table.records import (
    INLINE,
    Jagged,
    Nested,
    PerChannel,
    PerTensor,
    Problem,
    Record,
    Tensor,
    View,
)
from .._table.slices import Boxes, Index
from .._table.table import Columns, Graph, Note, Path, Table, listed, without_values
from .protocol import Backend, Outcome, PartialCrcs, Report

__all__ = [
    "NAME",
    "archive",
    "boxes",
    "chunks",
    "content_start",
    "crc32",
    "empty",
    "execute",
    "layouts",
    "map_file",
    "map_views",
    "parse_safetensors",
    "parse_stream",
    "read_tensor",
    "simd",
    "tar_archive",
    "zip_archive",
]

NAME = "rust"

#: A tuple from the extension, whose fields only this module knows.
Fields = tuple[Any, ...]

_UNSIGNED_MAX = (1 << 64) - 1
_SOURCE_ROW = 0
# The least and the greatest of the kinds of index that the extension tells apart.
_KEEPS_AXES = 0
_UNUSUAL = 2
#: By the extension's name for it, the field of `Tensor` that an encoding goes in, and its class.
_ENCODINGS: dict[str, tuple[str, Any]] = {
    "PerTensor": ("quantization", PerTensor),
    "PerChannel": ("quantization", PerChannel),
    "Nested": ("ragged", Nested),
    "Jagged": ("ragged", Jagged),
}


class _ConcatenatedRecords(Source):
    """Bare records of many sources, laid end to end so that the extension sees one source.

    Attributes:
        moved: The records, at their offsets in this source.
    """

    def __init__(self, records: Tensors) -> None:
        self._originals = records
        self.moved = records.like(records.data.copy())
        # With a byte between them, so that even empty ones start apart.
        self.moved.end[:] = (records.size + 1).cumsum() - 1
        self.moved.start[:] = self.moved.end - records.size
        self.size = int(self.moved.end.max(initial=0))

    def original(self, start: int) -> Record:
        """Return the record that was moved to this offset, as it is in its own source."""
        at = int(self.moved.start.searchsorted(start))
        return self._originals.between(at, at + 1).records()[0]

    def restore(self, tensors: Tensors) -> None:
        """Point columns whose first source is this one at the sources behind it."""
        originals = self._originals
        is_moved = tensors.source == 0
        at = self.moved.start.searchsorted(tensors.start[is_moved])
        tensors.source[is_moved] = originals.source[at] + len(tensors.sources)
        tensors.start[is_moved] = originals.start[at]
        tensors.end[is_moved] = originals.end[at]
        tensors.sources += originals.sources

    def read_into(self, offset: int, buffer: memoryview) -> None:
        # Pickles and other small records are only ever read whole.
        record = self.original(offset)
        record.source.read_into(record.start, buffer)


def _record(source: Source, fields: Fields) -> Record:
    """Return a record of a source, given its other fields as the extension lists them."""
    record = Record(source, *fields)
    return source.original(record.start) if isinstance(source, _ConcatenatedRecords) else record


def _tensors(
    data: Array, sources: list[Source], text: bytes, labels: Sequence[str] = ("",)
) -> Tensors:
    tensors = Tensors(data, sources, text, labels)
    if isinstance(sources[0], _ConcatenatedRecords):
        sources[0].restore(tensors)
    return tensors


def _placeholders(count: int) -> list[Any]:
    """Return distinct objects, to stand for tensors in a graph."""
    return list(starmap(object, repeat((), count)))


class _Parsed:
    """A table that stays in Rust until its columns or its graph are asked for."""

    def __init__(self, source: Source, native: _native.Table) -> None:
        self._source = source
        self._native = native
        #: The pickles' strings, in which NumPy arrays have their bytes.
        self._heap = BufferSource(native.heap())

    def table(self) -> Table:
        native = self._native
        format, root, rivals, skip_data, continues, ragged, discards = native.summary()
        table = Table(
            format=format,
            length=len(native),
            names=cache(native.names),
            columns=cache(self._columns),
            graph=self._graph,
            globals=native.globals,
            notes=self._notes,
            root=root,
            rivals=rivals,
            continues=continues,
            ragged=ragged,
            discards=discards,
            lossless=self._lossless,
            compact=self._compact,
            browse=self._browse,
            excerpt=self._excerpt,
        )
        return without_values(table) if skip_data else table

    def _columns(self) -> Columns:
        fields, (indices,), (slots, partial) = self._native.columns()
        return Columns(self._with_specials(fields, indices), slots, partial > 0)

    def _with_specials(self, fields: Fields, indices: Array) -> Tensors:
        """Return the extension's columns, with objects for the tensors that it only marked.

        `indices` has the extension's own number for each slot.
        """
        data, text, devices = fields
        sources = [self._source]
        # The heap keeps the whole parse alive, and columns may outlive that by thousands of files.
        uses_heap = np.count_nonzero(data[_SOURCE_ROW])
        if uses_heap:
            sources.append(self._heap)
        tensors = _tensors(data, sources, text, ["", *devices])
        marked = tensors.special.nonzero()[0]
        if len(marked):
            specials = list(map(self._tensor, indices[marked].tolist()))
            tensors.specials = specials
            tensors.special[marked] = range(1, len(marked) + 1)
            tensors.dtype[marked] = [0 if t.problem else CODES[t.value_dtype()] for t in specials]
        return tensors

    def _graph(self, _: None = None, calls: bool = False) -> Graph:
        slots = np.arange(self._native.saved_count())
        leaves = _placeholders(len(slots))
        root, constants = self._native.graph(leaves, "all" if calls else "none")
        return Graph(root, constants, leaves, slots)

    def _excerpt(self, paths: Sequence[Path]) -> Graph:
        slots = np.arange(self._native.saved_count())
        leaves = _placeholders(len(slots))
        return Graph(_native.excerpt(self._native, leaves, paths), None, leaves, slots)

    def _browse(self) -> Browser:
        return NativeBrowser(_native.browse(self._native))

    def _lossless(self) -> Fields:
        return self._lossless_fields(self._native.lossless())

    def _compact(self, for_values: bool) -> Fields:
        return self._lossless_fields(self._native.compact(for_values))

    def _lossless_fields(self, exported: Fields) -> Fields:
        """Return the fields of a `Lossless`, given the extension's form of them."""
        roots, leaves, fields, (indices, is_storage), named, protocol = exported
        root, constants, *effects = roots
        tensors = self._with_specials(fields, indices)
        slots = np.arange(len(leaves))
        return root, constants, leaves, slots, tensors, is_storage > 0, named, effects, protocol

    def _notes(self) -> list[Note]:
        # Notes of the same bytes get the same object, so that those are looked into only once.
        data_of: dict[tuple[int, int], memoryview] = {}
        notes = []
        for kind, name, function, start, end in self._native.notes():
            if (start, end) not in data_of:
                data_of[start, end] = self._native.heap()[start:end].data
            notes.append(Note(kind, name, function, data_of[start, end]))
        return notes

    def _view(self, fields: Fields) -> View:
        index, dtype, offset, shape, strides, big_endian = fields
        record_fields = self._native.record(index)
        is_inline = Record(self._heap, *record_fields).header == INLINE
        record = _record(self._heap if is_inline else self._source, record_fields)
        return View(record, dtype, offset, shape, strides, big_endian)

    def _tensor(self, index: int) -> Tensor:
        fields = self._native.tensor(index)
        dtype, shape, strides, device, view, problem, conjugate, negative, encoding = fields
        tensor = Tensor(
            identity=index,
            dtype=dtype or UNKNOWN,
            shape=shape,
            strides=strides,
            device=device,
            view=self._view(view) if view else None,
            problem=Problem(*problem) if problem else None,
            conjugate=conjugate,
            negative=negative,
        )
        if encoding is None:
            return tensor
        kind, *parts = encoding
        field, make = _ENCODINGS[kind]
        # The only tuples among an encoding's parts are views.
        arguments = [self._view(part) if isinstance(part, tuple) else part for part in parts]
        return tensor._replace(**{field: make(*arguments)})


def _limits(parsing: Parsing) -> Fields:
    """Return a parse's limits as the extension takes them, each within 64 bits."""
    numbers = (*parsing[:4], parsing.memory.limit, max(parsing.memory.left, 0))
    return *(min(number, _UNSIGNED_MAX) for number in numbers), parsing.roots, parsing.memory


class _Archive:
    """The extension's archive, as the protocol's `Archive`."""

    def __init__(self, source: Source, native: _native.Archive) -> None:
        self._source = source
        self._native = native

    def records(self) -> Tensors:
        data, text = self._native.records()
        return _tensors(data, [self._source], text)

    def find(self, name: bytes) -> Record | None:
        fields = self._native.find(name)
        return None if fields is None else _record(self._source, fields)

    def roots(self) -> list[bytes]:
        return self._native.roots()

    def parse(self, root: bytes, parsing: Parsing) -> Table:
        native = self._native.parse(self._source, root, _limits(parsing))
        return _Parsed(self._source, native).table()

    def parse_package(self, root: bytes, pickle: bytes, parsing: Parsing) -> Table:
        native = self._native.parse_package(self._source, root, pickle, _limits(parsing))
        return _Parsed(self._source, native).table()

    def parse_tar(self, parsing: Parsing) -> Table:
        native = self._native.parse_tar(self._source, _limits(parsing))
        return _Parsed(self._source, native).table()


# The protocol's functions, which are described there


def zip_archive(source: Source, start: int, end: int, parsing: Parsing) -> _Archive:
    return _Archive(source, _native.zip_archive(source, start, end, _limits(parsing)))


def tar_archive(source: Source, start: int, end: int, parsing: Parsing) -> _Archive:
    return _Archive(source, _native.tar_archive(source, start, end, _limits(parsing)))


def archive(records: Tensors) -> _Archive:
    source = _ConcatenatedRecords(records)
    return _Archive(source, _native.listed_archive(source.moved))


def parse_stream(source: Source, start: int, end: int, parsing: Parsing) -> Table:
    return _Parsed(source, _native.parse_stream(source, start, end, _limits(parsing))).table()


def parse_safetensors(source: Source, start: int, end: int, parsing: Parsing) -> Table:
    header_start = start + 8
    data_start = header_start + int.from_bytes(source.read(start, 8), "little")
    if data_start <= end:
        found = _native.parse_safetensors(source, header_start, data_start, end)
        if found:
            names, data, text, metadata = found
            if len(names) <= parsing.max_tensors:
                table = listed("safetensors", names, Tensors(data, [source], text))
                return table._replace(metadata=dict(metadata)) if metadata else table
    return _fallback().parse_safetensors(source, start, end, parsing)


def boxes(indices: list[Index], shape: Array, ndim: Array, name: Namer) -> Boxes:
    # Its rows are each index's kind, the result's number of axes, the ranges and the result's axes.
    found = _native.boxes(indices, shape, ndim)
    worst_kind = found[0].max(initial=_KEEPS_AXES)
    if worst_kind == _UNUSUAL:
        return _fallback().boxes(indices, shape, ndim, name)
    ranges_end = 2 + 3 * len(shape)
    start, step, count = found[2:ranges_end].reshape(3, len(shape), -1)
    axes = None if worst_kind == _KEEPS_AXES else found[ranges_end:]
    return Boxes(start, step, count, found[1], axes)


def execute(
    plan: Plan,
    first: int,
    last: int,
    given: list[Array | None] | None,
    sums: PartialCrcs | None,
    threads: int,
    progress: Report | None,
    /,
) -> Outcome:
    return Outcome._make(_native.execute(plan, first, last, given, sums, threads, progress))


def _fallback() -> Backend:
    """Return the backend that takes unusual headers and indices, and words their errors."""
    from . import python

    return cast(Backend, python)


def chunks(record: Record, pulse: Callable[[float], None] | None = None) -> Iterator[bytes]:
    from .python.record import chunks

    return chunks(record, pulse, crc32)


def content_start(record: Record) -> int:
    return _native.content_start(record.source, of_records([record]))


def map_file(descriptor: Descriptor, start: int, length: int, private: bool) -> Array:
    return _native.map_file(descriptor.native, start, length, private)


def crc32(data: Array | bytes | memoryview, value: int = 0, /) -> int:
    if isinstance(data, np.ndarray):
        return _native.crc32(data.reshape(-1).view(np.uint8), value)
    return _native.crc32(np.frombuffer(data, np.uint8), value)
