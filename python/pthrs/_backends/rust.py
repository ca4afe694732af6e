"""The Rust extension, behind the backend protocol."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from .. import _native
from .._base.dtypes import UNKNOWN, Array
from .._base.errors import CheckpointError
from .._base.limits import Parsing
from .._io.sources import BufferSource, Descriptor, Source, Tuning
from .._model.records import (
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
from .._model.table import Graph, Table
from .._native import empty, simd
from .protocol import Job

__all__ = [
    "NAME",
    "archive",
    "crc32",
    "empty",
    "execute",
    "locate",
    "map_file",
    "parse_stream",
    "simd",
    "tar_archive",
    "zip_archive",
]

NAME = "rust"

T = TypeVar("T")
Fields = tuple[Any, ...]

_UNSIGNED_MAX = (1 << 64) - 1
_ENCODINGS: dict[str, tuple[str, Any]] = {
    "PerTensor": ("quantization", PerTensor),
    "PerChannel": ("quantization", PerChannel),
    "Nested": ("ragged", Nested),
    "Jagged": ("ragged", Jagged),
}


def _system_handle(descriptor: int) -> int:
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.get_osfhandle(descriptor)
    return descriptor


def _with(source: Source, function: Callable[..., T], *args: Any) -> T:
    """Call a native function on a source, holding its file open meanwhile."""
    handle = source.handle()
    return function(
        _system_handle(handle.number) if isinstance(handle, Descriptor) else handle, *args
    )


def _bounded(parsing: Parsing) -> Parsing:
    bytes_, objects, tensors, depth = (min(limit, _UNSIGNED_MAX) for limit in parsing[:4])
    return Parsing(bytes_, objects, tensors, depth, parsing.roots)


class _Joined(Source):
    """Records of many sources, laid end to end so that the extension sees one."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.moved: list[Record] = []
        self._originals: dict[int, Record] = {}
        self.size = 0
        for record in records:
            self.moved.append(record._replace(start=self.size, end=self.size + record.size))
            self._originals[self.size] = record
            self.size += record.size + 1  # so that even empty ones start apart

    def original(self, fields: Fields) -> Record:
        return self._originals[fields[1]]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Pickles and other small records are only ever read whole."""
        record = self._originals[offset]
        record.source.read_into(record.start, buffer)


def _record(source: Source, fields: Fields) -> Record:
    return source.original(fields) if isinstance(source, _Joined) else Record(source, *fields)


class _Batch:
    def __init__(self, source: Source, native: _native.Batch) -> None:
        self.source, self._native = source, native
        self.rest, self.nbytes, self.inflated = native.rest, native.nbytes, native.inflated

    def run(
        self, verify: bool | None, mapping: Array | None, tuning: Tuning
    ) -> tuple[list[Array | None], list[tuple[int, CheckpointError]]]:
        return _with(self.source, self._native.run, verify, mapping, tuning)


class _Table(Table):
    """A table that stays in Rust, and makes Python objects only for the rows asked for."""

    def __init__(self, source: Source, native: _native.Table) -> None:
        format, root, rivals, skip_data, continues = native.summary()
        super().__init__(format, globals=native.globals)
        self.root, self.rivals, self.skip_data, self.continues = root, rivals, skip_data, continues
        self._source, self._native = source, native
        self._heap = BufferSource(native.heap())
        self._names: list[str] | None = None

    def __len__(self) -> int:
        return len(self._native)

    def names(self) -> list[str]:
        if self._names is None:
            self._names = self._native.names()
        return self._names

    def tensor(self, row: int) -> Tensor:
        return self._tensor(*self._native.leaf(row))

    def is_alone(self, row: int) -> bool:
        return self._native.is_alone(row)

    def has_ragged(self) -> bool:
        return self._native.has_ragged()

    def graph(self) -> Graph:
        return Graph(*self._native.graph(self._tensor))

    def batch(self, rows: Sequence[int] | None, targets: Mapping[str, str]) -> _Batch | None:
        if isinstance(self._source, _Joined):
            return None
        return _Batch(self._source, _native.Batch(self._native, rows, targets))

    def _view(self, fields: Fields) -> View:
        record = self._native.record(fields[0])
        return View(
            _record(self._heap if record[5] == INLINE else self._source, record), *fields[1:]
        )

    def _tensor(self, index: int, partial: bool = False) -> Tensor:
        dtype, shape, strides, device, view, problem, *signs, encoding = self._native.tensor(index)
        view, problem = view and self._view(view), problem and Problem(*problem)
        conjugate, negative = signs
        tensor = Tensor(
            index,
            dtype or UNKNOWN,
            shape,
            strides,
            device,
            view,
            problem,
            conjugate,
            negative,
            partial,
        )
        if encoding is None:
            return tensor
        field, kind = _ENCODINGS[encoding[0]]
        parts = (self._view(part) if isinstance(part, tuple) else part for part in encoding[1:])
        return tensor._replace(**{field: kind(*parts)})


class _Archive:
    def __init__(self, source: Source, native: _native.Archive) -> None:
        self._source, self._native = source, native
        self._records: list[Record] | None = None

    def records(self) -> list[Record]:
        if self._records is None:
            self._records = [_record(self._source, fields) for fields in self._native.records()]
        return self._records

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


def _parse(
    source: Source, function: Callable[..., _native.Table], parsing: Parsing, *args: Any
) -> Table:
    return _Table(source, _with(source, function, *args, _bounded(parsing)))


def zip_archive(source: Source, start: int, end: int) -> _Archive:
    return _Archive(source, _with(source, _native.zip_archive, start, end))


def tar_archive(source: Source, start: int, end: int) -> _Archive:
    return _Archive(source, _with(source, _native.tar_archive, start, end))


def archive(records: Sequence[Record]) -> _Archive:
    joined = _Joined(records)
    return _Archive(joined, _native.listed_archive(joined.moved))


def parse_stream(source: Source, start: int, end: int, parsing: Parsing) -> Table:
    return _parse(source, _native.parse_stream, parsing, start, end)


def locate(source: Source, records: Sequence[Record]) -> list[int | CheckpointError]:
    return _with(source, _native.locate, records)


def execute(
    source: Source, jobs: Sequence[Job], checks: Sequence[Record], tuning: Tuning
) -> list[tuple[Record, CheckpointError]]:
    positions = {record: at for at, record in enumerate(dict.fromkeys(checks))}
    checked = len(positions)
    described = [
        (positions.setdefault(view.record, len(positions)), *view[1:], target, out)
        for view, target, out in jobs
    ]
    records = [(record, at < checked) for record, at in positions.items()]
    failures = _with(source, _native.execute, records, described, tuning)
    return [(records[at][0], error) for at, error in failures]


def map_file(descriptor: int, start: int, length: int, private: bool) -> Array:
    return _native.map_file(_system_handle(descriptor), start, length, private)


def crc32(data: Array | bytes | memoryview, value: int = 0, /) -> int:
    if isinstance(data, np.ndarray):
        return _native.crc32(data.reshape(-1).view(np.uint8), value)
    return _native.crc32(np.frombuffer(data, np.uint8), value)
