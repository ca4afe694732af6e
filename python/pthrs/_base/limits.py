"""Bounds on what a file can make pthrs do."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

from .errors import LimitError

# Widening float8 to float64 multiplies a file by 8, and real weights deflate by less than 4.
_BYTES_PER_SOURCE_BYTE = 32
_BYTES_ALWAYS_ALLOWED = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds that no real checkpoint meets and that keep a hostile one cheap.

    Attributes:
        max_bytes: What one call may produce: results, names, inflated data, written files.
            `None` is 1 GiB plus 32 times the source's size.
        max_objects: Pickle opcodes run, and steps of the naming walk.
        max_tensors: Names, counted before they are built.
        max_depth: Steps in a name.
    """

    max_bytes: int | None = None
    max_objects: int = 50_000_000
    max_tensors: int = 10_000_000
    max_depth: int = 1_000

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.name == "max_bytes":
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


def exceeded(field: str, limit: int, what: str) -> LimitError:
    """The error for `what` being over a limit."""
    return LimitError(
        f"{what} would exceed {field} ({limit}); "
        f"if you trust the file, raise it with limits=pthrs.Limits({field}=...)"
    )


class Budget:
    """A running total that may not pass one of the limits."""

    __slots__ = ("_field", "_limit", "_what", "left")

    def __init__(self, field: str, limit: int, what: str) -> None:
        self._field, self._limit, self._what = field, limit, what
        self.left = limit

    def spend(self, amount: int) -> None:
        self.left -= amount
        if self.left < 0:
            raise exceeded(self._field, self._limit, self._what)


class Parsing(NamedTuple):
    """The limits on one parse, and the keys that an automatic root may enter."""

    max_bytes: int
    max_objects: int
    max_tensors: int
    max_depth: int
    roots: Sequence[str] = ()
