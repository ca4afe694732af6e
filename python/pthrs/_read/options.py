"""The keywords of the reading calls, checked once."""

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from .._base import dtypes
from .._base.dtypes import Array
from .._base.progress import ProgressOption
from .._base.threads import default_threads

# However many threads are asked for, more than this would only use up the process's own.
_MOST = 256

Cast: TypeAlias = Literal["floats", "all"]
Verify: TypeAlias = bool | Literal["auto"]
Errors: TypeAlias = Literal["raise", "skip"]
#: Turns arrays of one dtype into torch tensors. For a quantized one, it gets their schemes too.
Wrap: TypeAlias = Callable[[str, list[Array], list[Any]], list[Any]]


class ReadOptions(NamedTuple):
    dtype: str | None
    cast: str
    mmap: bool
    #: `None` checks the storages that are copied in full.
    verify: bool | None
    skip: bool
    threads: int
    progress: ProgressOption
    #: Keep every dtype that `dtype` does not convert, in unsigned integers where NumPy lacks it.
    raw: bool = False
    #: With it, mappings are copy-on-write and only of layouts that torch has.
    wrap: Wrap | None = None


def _one_of(name: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        choices = ", ".join(map(repr, allowed[:-1]))
        raise ValueError(f"{name} must be {choices} or {allowed[-1]!r}, not {value!r}")


def flag(name: str, value: object) -> bool:
    """A keyword that is on or off. Text such as `"no"` must not count as on."""
    _one_of(name, value, True, False)
    return bool(value)


def read_options(
    *,
    dtype: Any = None,
    cast: Cast = "floats",
    mmap: bool = False,
    verify: Verify = "auto",
    errors: Errors = "raise",
    threads: int | None = None,
    progress: ProgressOption = None,
    **_: object,
) -> ReadOptions:
    """The options among a call's arguments."""
    _one_of("cast", cast, "floats", "all")
    _one_of("verify", verify, "auto", True, False)
    _one_of("errors", errors, "raise", "skip")
    if threads is not None and operator.index(threads) < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise TypeError(f"progress must be True or a callable, not {progress!r}")
    checks = None if verify == "auto" else bool(verify)
    threads = default_threads() if threads is None else min(operator.index(threads), _MOST)
    dtype, mmap = dtypes.requested(dtype), flag("mmap", mmap)
    return ReadOptions(dtype, cast, mmap, checks, errors == "skip", threads, progress)
