"""Bounds on what a file can make pthrs do."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

from .errors import LimitError
from .threads import counting

# Widening float8 to float64 multiplies a file by 8, and real weights deflate by less than 4.
_BYTES_PER_SOURCE_BYTE = 32
_BYTES_ALWAYS_ALLOWED = 1 << 30
# Dense pickles count about 130 for each of their bytes, and real ones seldom deflate by over 4.
_MEMORY_PER_SOURCE_BYTE = 512
_MEMORY_ALWAYS_ALLOWED = 96 << 20


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds that lie above what real checkpoints need, and keep a hostile one cheap.

    Attributes:
        max_bytes: What one call may produce: results, names, inflated data and written files.
            `None` is 1 GiB plus 32 times the source's size.
        max_objects: The pickle opcodes run, and the steps taken to name tensors. At the default, a
            distributed checkpoint's `.metadata` may run as many opcodes as it has bytes. The Rust
            backend stops at 2**29 whatever is set.
        max_tensors: The number of names.
        max_depth: The steps in one name.
        max_memory: What parsing and naming may hold, by a count that is the same on both backends;
            also the dictionary of an xz or zstd stream. `None` is 96 MiB plus 512 times the
            source's size. A list of a million numbers that compresses to a few kilobytes needs
            more.
    """

    max_bytes: int | None = None
    max_objects: int = 50_000_000
    max_tensors: int = 10_000_000
    max_depth: int = 1_000
    max_memory: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if not hasattr(value, "__index__"):
                raise TypeError(f"{field.name} must be an integer, not {value!r}")
            if value < 0:
                raise ValueError(f"{field.name} must not be negative, but is {value}")
            object.__setattr__(self, field.name, value.__index__())


def byte_limit(limits: Limits, source_size: int) -> int:
    """Return `max_bytes`, with its default worked out for a source of this size."""
    if limits.max_bytes is not None:
        return limits.max_bytes
    return _BYTES_ALWAYS_ALLOWED + _BYTES_PER_SOURCE_BYTE * source_size


class Cost:
    """What counts towards `max_memory`, in bytes. `src/limits.rs` has the same figures."""

    #: For each of these that the pickle machine runs or builds.
    OPCODE = 32
    SCALAR = 64
    CONTAINER = 384
    CALL = 1024
    #: For each step of the naming walk, and each name and note that it gives.
    STEP = 64
    NAME = 512
    NOTE = 2048
    #: For each byte of a long integer, a line or a name, which is copied as it is decoded.
    DECODED_BYTE = 4
    #: For each call and each name, times the most axes that a tensor has.
    AXIS = 48
    #: For each byte of a ZIP's directory or a TAR's headers.
    DIRECTORY_BYTE = 16
    JSON_BYTE = 32


def exceeded(field: str, limit: int, what: str) -> LimitError:
    """Return the error for `what` being over the limit in this field of `Limits`."""
    return LimitError(
        f"{what} would exceed {field} ({limit}); "
        f"if you trust the file, raise it with limits=pthrs.Limits({field}=...)"
    )


class Budget:
    """A running total that may not pass one of the limits."""

    __slots__ = ("_field", "_what", "left", "limit")

    def __init__(self, field: str, limit: int, what: str) -> None:
        self._field = field
        self._what = what
        self.limit = limit
        self.left = limit

    @counting
    def spend(self, amount: int) -> None:
        """Count an amount before it is used. Raises `LimitError` if it is more than is left."""
        self.left -= amount
        if self.left < 0:
            raise exceeded(self._field, self.limit, self._what)


class Memory(Budget):
    """`max_memory`, which all the parses of one checkpoint share."""

    __slots__ = ("_grows",)

    def __init__(self, limits: Limits) -> None:
        self._grows = limits.max_memory is None
        limit = _MEMORY_ALWAYS_ALLOWED if limits.max_memory is None else limits.max_memory
        super().__init__("max_memory", limit, "the memory for its structure")

    @counting
    def allow_for(self, source_size: int) -> None:
        """Raise the default limit for one more file. One that the caller gave stays as it is."""
        if self._grows:
            self.limit += _MEMORY_PER_SOURCE_BYTE * source_size
            self.left += _MEMORY_PER_SOURCE_BYTE * source_size


class Parsing(NamedTuple):
    """The limits on one parse, and the keys that an automatic root may enter."""

    max_bytes: int
    max_objects: int
    max_tensors: int
    max_depth: int
    memory: Budget
    roots: Sequence[str] = ()
