"""Where a tensor's bytes are and what they mean: the terms shared with both backends."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from .._base.dtypes import DTYPES, UNKNOWN, Array
from .._base.errors import CheckpointError, CorruptCheckpointError, UnsupportedError
from .._io.sources import Source

Shape: TypeAlias = tuple[int, ...]

# What stands between a record's start and its content.
BARE = 0
ZIP_HEADER = 1  # a ZIP local header, which must repeat the record's name
COUNT_HEADER = 2  # eight bytes, which must equal the record's `elements`
INLINE = 3  # nothing: the content is part of a pickle, and the name only tells records apart

# How a record's content is kept. The first two are ZIP's own numbers.
STORED = 0
DEFLATED = 8
ENCRYPTED = 0xFFFF

#: The most axes that any NumPy allows, and the most that the installed one does.
MAX_AXES = 64
NUMPY_AXES = 32 if np.__version__.startswith("1.") else MAX_AXES
INT64_MAX = (1 << 63) - 1
# NumPy refuses even an empty array if its other axes, in bytes, overflow.
_LARGEST_EMPTY = 1 << 58


class Record(NamedTuple):
    """A run of bytes in a source. Its header is read, and checked, only along with its content."""

    source: Source
    name: bytes
    start: int
    #: No part of the record may lie beyond this offset.
    end: int
    #: The content's length, and the length that it takes in the source.
    size: int
    packed: int
    header: int = BARE
    method: int = STORED
    #: 0 means that there is none.
    crc: int = 0
    #: What a `COUNT_HEADER` must say.
    elements: int = 0


def bare_record(source: Source, name: bytes, start: int, size: int) -> Record:
    """Return a record with no header, compression or checksum."""
    return Record(source, name, start, start + size, size, size)


class View(NamedTuple):
    """Elements within a record. The offset counts bytes, the strides elements."""

    record: Record
    dtype: str
    offset: int
    shape: Shape
    strides: Shape
    big_endian: bool = False

    def crop(self, box: Sequence[range]) -> "View":
        """Return the view of a range along each axis. A stride that is never taken becomes 0."""
        shape = tuple(map(len, box))
        if 0 in shape:
            return View(self.record, self.dtype, 0, shape, (0,) * len(shape), self.big_endian)
        skipped = 0
        strides = []
        for span, stride in zip(box, self.strides, strict=True):
            skipped += span.start * stride
            strides.append(span.step * stride if len(span) > 1 else 0)
        offset = self.offset + skipped * DTYPES[self.dtype].width
        return View(self.record, self.dtype, offset, shape, tuple(strides), self.big_endian)

    def extent(self) -> int:
        """Return the bytes from the first element to the end of the last."""
        return reach(self.shape, self.strides) * DTYPES[self.dtype].width


class Problem(NamedTuple):
    """Why a tensor cannot be read. `"valueless"` marks one that was saved without values."""

    kind: Literal["corrupt", "unsupported", "valueless"]
    text: str

    @classmethod
    def of(cls, error: CheckpointError) -> "Problem":
        """Return the problem that keeps an error, for when the tensor is asked for."""
        return cls("unsupported" if isinstance(error, UnsupportedError) else "corrupt", str(error))

    def error(self) -> CheckpointError:
        """Return the error to raise when the tensor is asked for."""
        kind = CorruptCheckpointError if self.kind == "corrupt" else UnsupportedError
        return kind(self.text)


class PerTensor(NamedTuple):
    """Quantization with one scale."""

    scale: float
    zero_point: int


class PerChannel(NamedTuple):
    """Quantization with a scale for each position along an axis."""

    scales: View
    zero_points: View
    axis: int


class Nested(NamedTuple):
    """A nested tensor's components: a row of sizes, of strides and an offset for each."""

    sizes: View
    strides: View
    offsets: View


class Jagged(NamedTuple):
    """A nested tensor whose components are runs along one axis."""

    offsets: View
    lengths: View | None
    axis: int


#: Converts values of one dtype to another, into an array, and says whether any overflowed.
Assign: TypeAlias = Callable[[Array, str, str, Array], bool]


class Recipe(Hashable, Protocol):
    """How a tensor's values are computed from stored views. It can be hashed and pickled."""

    def ingredients(self, box: Sequence[range]) -> list[tuple[View, str]]:
        """Return the views that a box with elements needs, each with the dtype to read it as."""

    def compute(
        self, box: Sequence[range], parts: list[Array], target: str, assign: Assign
    ) -> tuple[Array, str]:
        """Return a box's values and their dtype, given its ingredients, which this may change."""


class StoredPiece(NamedTuple):
    """A rectangle of a sharded tensor."""

    offsets: Shape
    shape: Shape
    file: str
    rank: int | None
    #: Returns its tensor, for which its file's metadata may have to be read.
    resolve: "Callable[[], Tensor]"


class Tensor(NamedTuple):
    """A saved tensor. Unless it has a problem, it has a view or else pieces that tile it."""

    #: Equal for the same saved object.
    identity: Hashable
    dtype: str
    shape: Shape
    strides: Shape
    device: str = "cpu"
    view: View | None = None
    problem: Problem | None = None
    #: torch's flags for a view whose values are conjugated or negated only as they are read.
    conjugate: bool = False
    negative: bool = False
    #: It is one rank's part of a DTensor.
    partial: bool = False
    quantization: PerTensor | PerChannel | None = None
    #: For a nested tensor, how its buffer divides into components.
    ragged: Nested | Jagged | None = None
    pieces: tuple[StoredPiece, ...] = ()
    #: With one, `view` has only the stored codes, in their own shape and dtype.
    recipe: Recipe | None = None

    def value_dtype(self) -> str:
        """Return its dtype, except that a quantized storage with no scale is only integers."""
        dtype = DTYPES[self.dtype]
        lacks_scale = dtype.kind == "quantized" and not (self.quantization or self.pieces)
        return dtype.carrier if lacks_scale else dtype.name


def broken(identity: Hashable, problem: Problem) -> Tensor:
    """Return a tensor of which nothing is known but its problem."""
    return Tensor(identity, UNKNOWN, (), (), problem=problem)


def row_major(shape: Sequence[int]) -> Shape:
    """Return the strides of a C-contiguous tensor."""
    strides = []
    step = 1
    for length in reversed(shape):
        strides.append(step)
        step = min(step * max(length, 1), INT64_MAX)
    return tuple(reversed(strides))


def reach(shape: Shape, strides: Shape) -> int:
    """Return how many elements lie from a view's first to its last, inclusive."""
    if 0 in shape:
        return 0
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def check_shape(shape: Shape, strides: Shape) -> None:
    """Refuse a shape and strides that no tensor can have."""
    if len(shape) > MAX_AXES:
        raise UnsupportedError(f"it has {len(shape)} axes, and NumPy allows {MAX_AXES}")
    if len(shape) != len(strides):
        raise CorruptCheckpointError(f"it has {len(shape)} sizes but {len(strides)} strides")
    if any(length < 0 for length in shape):
        raise CorruptCheckpointError(f"its shape {list(shape)} has a negative size")
    if math.prod(filter(None, shape)) > (_LARGEST_EMPTY if 0 in shape else INT64_MAX):
        raise CorruptCheckpointError(f"its shape {list(shape)} is impossibly large")


def checked_view(storage: View, dtype: str, offset: int, shape: Shape, strides: Shape) -> View:
    """Return a view `offset` elements into a flat storage, or raise unless it lies inside."""
    if DTYPES[dtype].kind == "quantized":
        dtype = DTYPES[dtype].carrier
    if 0 in shape:
        return View(storage.record, dtype, 0, shape, strides, storage.big_endian)
    if offset < 0 or any(s < 0 and n > 1 for n, s in zip(shape, strides, strict=True)):
        raise CorruptCheckpointError("it has a negative offset or stride")
    width = DTYPES[dtype].width
    held = storage.extent()
    if (offset + reach(shape, strides)) * width > held:
        raise CorruptCheckpointError(
            f"its view reaches past the end of its storage, which has {held} bytes"
        )
    start = storage.offset + offset * width
    return View(storage.record, dtype, start, shape, strides, storage.big_endian)


def flat_view(record: Record, *, big_endian: bool = False) -> View:
    """Return the view of a whole record, as bytes."""
    return View(record, "uint8", 0, (record.size,), (1,), big_endian)
