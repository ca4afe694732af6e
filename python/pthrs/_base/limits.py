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
    """Bounds that no real checkpoint meets and that keep a hostile one cheap.

    Attributes:
        max_bytes: What one call may produce: results, names, inflated data, written files.
            `None` is 1 GiB plus 32 times the source's size.
        max_objects: Pickle opcodes run, and steps of the naming walk.
        max_tensors: Names, counted before they are built.
        max_depth: Steps in a name.
        max_memory: What parsing and naming may hold, by a count that is the same on both backends.
            `None` is 96 MiB plus 512 times the source's size.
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
    """`max_bytes`, with its default worked out for a source of this size."""
    if limits.max_bytes is not None:
        return limits.max_bytes
    return _BYTES_ALWAYS_ALLOWED + _BYTES_PER_SOURCE_BYTE * source_size


class Cost:
    """What counts towards `max_memory`, in bytes. `src/limits.rs` has the same figures."""

    OPCODE, SCALAR, CONTAINER, CALL, STEP, NAME, NOTE = 32, 64, 384, 1024, 64, 512, 2048
    #: For each byte of a long integer, a line or a name, which is copied as it is decoded.
    DECODED_BYTE = 4
    #: For each call and each name, times the most axes that a tensor has.
    AXIS = 48
    #: For each byte of a ZIP's directory or a TAR's headers, and of JSON.
    DIRECTORY_BYTE, JSON_BYTE = 16, 32


def exceeded(field: str, limit: int, what: str) -> LimitError:
    """The error for `what` being over a limit."""
    return LimitError(
        f"{what} would exceed {field} ({limit}); "
        f"if you trust the file, raise it with limits=pthrs.Limits({field}=...)"
    )


class Budget:
    """A running total that may not pass one of the limits."""

    __slots__ = ("_field", "_what", "left", "limit")

    def __init__(self, field: str, limit: int, what: str) -> None:
        self._field, self._what = field, what
        self.left = self.limit = limit

    @counting
    def spend(self, amount: int) -> None:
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
        more = self._grows * _MEMORY_PER_SOURCE_BYTE * source_size
        self.limit, self.left = self.limit + more, self.left + more


class Parsing(NamedTuple):
    """The limits on one parse, and the keys that an automatic root may enter."""

    max_bytes: int
    max_objects: int
    max_tensors: int
    max_depth: int
    memory: Budget
    roots: Sequence[str] = ()
