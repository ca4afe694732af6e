"""The narrow protocol that the Rust extension and the Python fallback both follow."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np

from ._dtypes import Array
from ._errors import CheckpointError
from ._records import Record, Shape, View
from ._table import Table

if TYPE_CHECKING:
    from ._sources import Source

_MODULES = {"rust": "._rust", "python": "._fallback"}


class Parsing(NamedTuple):
    """The limits on one parse, and the keys that an automatic root may enter."""

    max_bytes: int
    max_objects: int
    max_tensors: int
    max_depth: int
    roots: Sequence[str] = ()


class Job(NamedTuple):
    """Copy a view into an array of its shape, converting to the `target` dtype."""

    view: View
    target: str
    out: Array


class Tuning(NamedTuple):
    """How to run a plan."""

    threads: int
    #: The most to read at once, and the widest gap worth reading through.
    block: int
    gap: int
    #: Called now and then on the caller's thread with the fraction done. Raising stops the work.
    progress: Callable[[float], None] | None = None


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


def choose(name: str | None) -> Backend:
    """The named backend, else that of `PTHRS_BACKEND`, else the fastest one installed."""
    setting = "backend" if name is not None else "PTHRS_BACKEND"
    if name is None:
        name = os.environ.get("PTHRS_BACKEND") or None
    if name is None:
        return _best()
    if name not in _MODULES:
        raise ValueError(f"{setting} must be 'rust' or 'python', not {name!r}")
    try:
        return _imported(name)
    except ImportError as error:
        raise ImportError(
            f"the {name} backend is not available ({error}); "
            "reinstall pthrs with a Rust toolchain, or use backend='python'"
        ) from error


@cache
def _best() -> Backend:
    try:
        return _imported("rust")
    except ImportError:
        return _imported("python")


@cache
def _imported(name: str) -> Backend:
    return cast(Backend, importlib.import_module(_MODULES[name], __package__))
