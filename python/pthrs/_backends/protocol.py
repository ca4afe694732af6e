"""The narrow protocol that the Rust extension and the Python fallback both follow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._base.dtypes import Array
from .._base.errors import CheckpointError
from .._base.limits import Parsing
from .._io.sources import Source, Tuning
from .._model.records import Record, Shape, View
from .._model.table import Table


class Job(NamedTuple):
    """Copy a view into an array of its shape, converting to the `target` dtype."""

    view: View
    target: str
    out: Array


class Archive(Protocol):
    """Named records: those of a ZIP, of a TAR or of a folder."""

    def records(self) -> list[Record]:
        """The files, in the order listed."""

    def find(self, name: bytes) -> Record | None:
        """A record by name, whatever its case and its slashes."""

    def roots(self) -> list[bytes]:
        """The folders that hold a `data.pkl`, each empty or ending in a slash."""

    def parse(self, root: bytes, parsing: Parsing) -> Table:
        """The torch ZIP or TorchScript archive under `root`."""

    def parse_package(self, root: bytes, pickle: bytes, parsing: Parsing) -> Table:
        """One pickle of the torch.package under `root`."""

    def parse_tar(self, parsing: Parsing) -> Table:
        """torch's oldest format."""


class Backend(Protocol):
    """Parses byte ranges into tables, and executes read plans."""

    NAME: str

    def simd(self) -> str:
        """The vector instructions that widen floats."""

    def zip_archive(self, source: Source, start: int, end: int) -> Archive: ...

    def tar_archive(self, source: Source, start: int, end: int) -> Archive: ...

    def archive(self, records: Sequence[Record]) -> Archive:
        """An archive of bare records, which may lie in different sources."""

    def parse_stream(self, source: Source, start: int, end: int, parsing: Parsing) -> Table:
        """A legacy stream or a plain pickle."""

    def locate(self, source: Source, records: Sequence[Record]) -> list[int | CheckpointError]:
        """Where each record's content starts, or what is wrong with its header."""

    def execute(
        self, source: Source, jobs: Sequence[Job], checks: Sequence[Record], tuning: Tuning
    ) -> list[tuple[Record, CheckpointError]]:
        """Run the jobs and check the CRCs of `checks`. Returns the records that failed.

        A job's target is its view's dtype, one of `FLOAT_TARGETS` for real numbers, or complex64
        for complex32. No two jobs' arrays may overlap.
        """

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """An uninitialized array that is quick to fill."""

    def map_file(self, descriptor: int, start: int, length: int, private: bool) -> Array:
        """Bytes of a file: read-only, or copy-on-write if `private`."""

    def crc32(self, data: Array | bytes | memoryview, value: int = 0, /) -> int:
        """As `zlib.crc32`, of contiguous data."""
