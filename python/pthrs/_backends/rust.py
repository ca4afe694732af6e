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
from .._native import empty, execute, layouts, map_views, simd
from .._table.columns import Tensors, of_records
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
from .._table.table import Columns, Graph, Note, Path, Table, listed
from .protocol import Backend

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
    "simd",
    "tar_archive",
    "zip_archive",
]

NAME = "rust"

Fields = tuple[Any, ...]

_UNSIGNED_MAX = (1 << 64) - 1
_ENCODINGS: dict[str, tuple[str, Any]] = {
    "PerTensor": ("quantization", PerTensor),
    "PerChannel": ("quantization", PerChannel),
    "Nested": ("ragged", Nested),
    "Jagged": ("ragged", Jagged),
}


class _Joined(Source):
    """Bare records of many sources, laid end to end so that the extension sees one."""

    def __init__(self, records: Tensors) -> None:
        self._originals, self.moved = records, records.take(np.arange(len(records)))
        # With a byte between them, so that even empty ones start apart.
        self.moved.end[:] = (records.size + 1).cumsum() - 1
        self.moved.start[:] = self.moved.end - records.size
        self.size = int(self.moved.end.max(initial=0))

    def original(self, start: int) -> Record:
        at = int(self.moved.start.searchsorted(start))
        return self._originals.between(at, at + 1).records()[0]

    def restore(self, tensors: Tensors) -> None:
        """Point columns whose first source is this one at the sources behind it."""
        own, originals = tensors.source == 0, self._originals
        at = self.moved.start.searchsorted(tensors.start[own])
        tensors.source[own] = originals.source[at] + len(tensors.sources)
        tensors.start[own], tensors.end[own] = originals.start[at], originals.end[at]
        tensors.sources += originals.sources

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Pickles and other small records are only ever read whole."""
        record = self.original(offset)
        record.source.read_into(record.start, buffer)


def _record(source: Source, fields: Fields) -> Record:
    return source.original(fields[1]) if isinstance(source, _Joined) else Record(source, *fields)


def _tensors(data: Array, sources: list[Source], *rest: Any) -> Tensors:
    tensors = Tensors(data, sources, *rest)
    if isinstance(sources[0], _Joined):
        sources[0].restore(tensors)
    return tensors


class _Parsed:
    """A table that stays in Rust until its columns or its graph are asked for."""

    def __init__(self, source: Source, native: _native.Table) -> None:
        self._source, self._native, self._heap = source, native, BufferSource(native.heap())

    def columns(self) -> Columns:
        fields, (indices,), (slots, partial) = self._native.columns()
        return Columns(self._completed(fields, indices), slots, partial > 0)

    def _completed(self, fields: Fields, indices: Array) -> Tensors:
        data, text, devices = fields
        # The heap keeps the whole parse alive, and columns may outlive that by thousands of files.
        heaps = [self._heap] if Tensors(data, []).source.any() else []
        tensors = _tensors(data, [self._source, *heaps], text, ["", *devices])
        if len(marked := tensors.special.nonzero()[0]):
            tensors.specials = specials = list(map(self._tensor, indices[marked].tolist()))
            tensors.special[marked] = range(1, len(marked) + 1)
            tensors.dtype[marked] = [0 if t.problem else CODES[t.value_dtype()] for t in specials]
        return tensors

    def graph(
        self, values: Callable[[Array], list[Any]] | None = None, calls: bool = False
    ) -> Graph:
        slots = np.arange(self._native.saved_count())
        leaves = values(slots) if values else list(starmap(object, repeat((), len(slots))))
        keep = "all" if calls else "objects" if values else "none"
        root, constants = self._native.graph(leaves, keep)
        return Graph(root, constants, *(([], slots[:0]) if values else (leaves, slots)))

    def excerpt(self, paths: Sequence[Path]) -> Graph:
        slots = np.arange(self._native.saved_count())
        leaves = list(starmap(object, repeat((), len(slots))))
        return Graph(_native.excerpt(self._native, leaves, paths), None, leaves, slots)

    def lossless(self) -> Fields:
        roots, leaves, fields, (indices, storages), named, protocol = self._native.lossless()
        tensors, slots = self._completed(fields, indices), np.arange(len(leaves))
        return *roots[:2], leaves, slots, tensors, storages > 0, named, roots[2:], protocol

    def notes(self) -> list[Note]:
        held = cache(lambda start, end: self._native.heap()[start:end].data)
        return [Note(*fields[:3], held(*fields[3:])) for fields in self._native.notes()]

    def _view(self, fields: Fields) -> View:
        record = self._native.record(fields[0])
        source = self._heap if record[5] == INLINE else self._source
        return View(_record(source, record), *fields[1:])

    def _tensor(self, index: int) -> Tensor:
        dtype, shape, strides, device, view, problem, *signs, encoding = self._native.tensor(index)
        view, problem = view and self._view(view), problem and Problem(*problem)
        tensor = Tensor(index, dtype or UNKNOWN, shape, strides, device, view, problem, *signs)
        if encoding is None:
            return tensor
        field, kind = _ENCODINGS[encoding[0]]
        parts = (self._view(part) if isinstance(part, tuple) else part for part in encoding[1:])
        return tensor._replace(**{field: kind(*parts)})


def _bounds(parsing: Parsing) -> Fields:
    limits = *parsing[:4], parsing.memory.limit, max(parsing.memory.left, 0)
    return *(min(limit, _UNSIGNED_MAX) for limit in limits), parsing.roots, parsing.memory


def _parse(
    source: Source, function: Callable[..., _native.Table], parsing: Parsing, *args: Any
) -> Table:
    native = function(source, *args, _bounds(parsing))
    parsed, (format, *facts) = _Parsed(source, native), native.summary()
    made = cache(native.names), cache(parsed.columns), parsed.graph, native.globals, parsed.notes
    table = Table(format, len(native), *made, Table._field_defaults["records"], *facts)
    return table._replace(lossless=parsed.lossless, excerpt=parsed.excerpt)


class _Archive:
    def __init__(self, source: Source, native: _native.Archive) -> None:
        self._source, self._native = source, native

    def records(self) -> Tensors:
        data, text = self._native.records()
        return _tensors(data, [self._source], text)

    def find(self, name: bytes) -> Record | None:
        fields = self._native.find(name)
        return None if fields is None else _record(self._source, fields)

    def roots(self) -> list[bytes]:
        return self._native.roots()

    def parse(self, root: bytes, parsing: Parsing) -> Table:
        return _parse(self._source, self._native.parse, parsing, root)

    def parse_package(self, root: bytes, pickle: bytes, parsing: Parsing) -> Table:
        return _parse(self._source, self._native.parse_package, parsing, root, pickle)

    def parse_tar(self, parsing: Parsing) -> Table:
        return _parse(self._source, self._native.parse_tar, parsing)


def zip_archive(source: Source, start: int, end: int, parsing: Parsing) -> _Archive:
    return _Archive(source, _native.zip_archive(source, start, end, _bounds(parsing)))


def tar_archive(source: Source, start: int, end: int, parsing: Parsing) -> _Archive:
    return _Archive(source, _native.tar_archive(source, start, end, _bounds(parsing)))


def archive(records: Tensors) -> _Archive:
    joined = _Joined(records)
    return _Archive(joined, _native.listed_archive(joined.moved))


def parse_stream(source: Source, start: int, end: int, parsing: Parsing) -> Table:
    return _parse(source, _native.parse_stream, parsing, start, end)


def parse_safetensors(source: Source, start: int, end: int, parsing: Parsing) -> Table:
    data = start + 8 + int.from_bytes(source.read(start, 8), "little")
    found = data <= end and _native.parse_safetensors(source, start + 8, data, end)
    if not found or len(found[0]) > parsing.max_tensors:
        return _general().parse_safetensors(source, start, end, parsing)
    names, columns, text, metadata = found
    return listed("safetensors", names, Tensors(columns, [source], text))._replace(
        metadata=dict(metadata)
    )


def boxes(indices: list[Index], shape: Array, ndim: Array, name: Namer) -> Boxes:
    found, axes = _native.boxes(indices, shape, ndim, np.integer), len(shape)
    if (kind := found[0].max(initial=0)) > 1:
        return _general().boxes(indices, shape, ndim, name)
    start, step, count = found[2 : 2 + 3 * axes].reshape(3, axes, -1)
    return Boxes(start, step, count, found[1], found[2 + 3 * axes :] if kind else None)


def _general() -> Backend:
    """The backend that takes unusual headers and indices, and words their errors."""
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
