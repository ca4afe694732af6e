"""The narrow protocol that the Rust extension and the Python fallback both follow."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from .._base.dtypes import Array
from .._base.errors import CheckpointError, Namer
from .._base.limits import Parsing
from .._io.sources import Descriptor, Source
from .._table.columns import Tensors
from .._table.plan import Plan
from .._table.records import Record, Shape
from .._table.slices import Boxes, Index
from .._table.table import Table

#: Is told the fraction done now and then, on the caller's thread. Raising stops the work.
Report: TypeAlias = Callable[[float], None]
#: By a record's number, how far into it an unfinished CRC has got, and its value there.
PartialCrcs: TypeAlias = dict[int, tuple[int, int]]
#: The NumPy dtype of an array to make, or an array to fill that is no part of a source.
Target: TypeAlias = np.dtype[Any] | Array


class Outcome(NamedTuple):
    """What running a range of a plan's outputs gave."""

    arrays: list[Array]
    #: The number of each record that failed, with its error.
    failures: list[tuple[int, CheckpointError]]
    #: The sources read from, less any that are known not to have changed meanwhile.
    sources_to_check: list[Source]
    #: The positions in the plan of the outputs in which a finite value became infinite.
    overflowed: list[int]


class Archive(Protocol):
    """Named records: those of a ZIP, of a TAR or of a folder."""

    def records(self) -> Tensors:
        """Return the files, in the order listed."""

    def find(self, name: bytes) -> Record | None:
        """Return a record by name, whatever its case and its slashes."""

    def roots(self) -> list[bytes]:
        """Return the folders that hold a `data.pkl`, each empty or ending in a slash."""

    def parse(self, root: bytes, parsing: Parsing) -> Table:
        """Parse the torch ZIP or TorchScript archive under `root`."""

    def parse_package(self, root: bytes, pickle: bytes, parsing: Parsing) -> Table:
        """Parse one pickle of the torch.package under `root`."""

    def parse_tar(self, parsing: Parsing) -> Table:
        """Parse these records as a TAR in torch's oldest format."""


class Backend(Protocol):
    """Parses byte ranges into tables, and executes read plans."""

    NAME: str

    def simd(self) -> str:
        """Return the name of the vector instructions that widen floats."""

    def zip_archive(self, source: Source, start: int, end: int, parsing: Parsing) -> Archive:
        """Read the directory of the ZIP that lies in a range of a source."""

    def tar_archive(self, source: Source, start: int, end: int, parsing: Parsing) -> Archive:
        """List the members of the TAR that lies in a range of a source."""

    def archive(self, records: Tensors) -> Archive:
        """Return an archive of bare records, which may lie in different sources."""

    def parse_stream(self, source: Source, start: int, end: int, parsing: Parsing) -> Table:
        """Parse a legacy stream or a plain pickle."""

    def parse_safetensors(self, source: Source, start: int, end: int, parsing: Parsing) -> Table:
        """Parse the header of a safetensors file."""

    def content_start(self, record: Record) -> int:
        """Check a record's header, and return the offset of what follows it."""

    def chunks(self, record: Record, pulse: Report | None = None) -> Iterator[bytes]:
        """Yield a record's content in blocks, and then raise if its CRC is wrong."""

    def boxes(self, indices: list[Index], shape: Array, ndim: Array, name: Namer) -> Boxes:
        """Return what each index takes of the tensor with that shape. `None` takes it all."""

    def map_views(
        self,
        plan: Plan,
        copies: Array,
        source: Source,
        mapping: Array,
        start: int,
        for_torch: bool,
        /,
    ) -> list[Array | None]:
        """Return the plan's copies at some positions as views of their source's mapping.

        The mapping begins at the offset `start`. A copy that is damaged or misaligned gives `None`.
        NumPy aligns a complex number by its parts, and torch as a whole.
        """

    def execute(
        self,
        plan: Plan,
        first: int,
        last: int,
        given: list[Array | None] | None,
        sums: PartialCrcs | None,
        threads: int,
        progress: Report | None,
        /,
    ) -> Outcome:
        """Produce a range of a plan's outputs, from all their sources together.

        An output's dtype is its copies', one of `FLOAT_TARGETS` for real numbers, or complex64 for
        complex32. Arrays are made for those not `given`, and none that is may overlap another.
        `sums` has, by record, how far each unfinished CRC has got and its value, and is updated.
        """

    def read_tensor(
        self,
        tensors: Tensors,
        slot: int,
        index: Index,
        code: int,
        target: Target,
        check_from: int,
        max_bytes: int,
        threads: int,
        /,
    ) -> tuple[Array, bool] | None:
        """Run the engine on one plain tensor or a slice of it, with no plan built in Python.

        `code` is that of the result's dtype. The record's CRC is checked if the slice holds at
        least `check_from` of its bytes.

        Returns the array and whether the CRC was checked. Returns `None`, and leaves it to a plan
        to say why, if the index is wrong or unusual, the result is empty or over `max_bytes`, the
        target is not a writable, row-major array of its shape, the record is damaged or a value
        overflows.
        """

    def layouts(self, arrays: list[Array]) -> Array:
        """Return a matrix with a column for each array.

        Its rows are the address, whether it is writable, the number of axes, the sizes padded with
        ones, and as many strides in bytes.
        """

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """Return an uninitialized array that is quick to fill."""

    def map_file(self, descriptor: Descriptor, start: int, length: int, private: bool) -> Array:
        """Return bytes of a file: read-only, or copy-on-write if `private`."""

    def crc32(self, data: Array | bytes | memoryview, value: int = 0, /) -> int:
        """Return what `zlib.crc32` does, for contiguous data."""
