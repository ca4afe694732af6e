"""The keywords of the reading calls, checked once."""

from __future__ import annotations

import operator
from typing import Any, Literal, NamedTuple, TypedDict

from .._base import dtypes
from .._base.progress import ProgressOption
from .._base.threads import default_threads

# However many threads are asked for, more than this would only use up the process's own.
_MOST = 256


class ReadKeywords(TypedDict, total=False):
    """The keywords of every call that reads tensors."""

    dtype: Any
    cast: Literal["floats", "all"]
    mmap: bool
    verify: bool | Literal["auto"]
    errors: Literal["raise", "skip"]
    threads: int | None
    progress: ProgressOption


class ReadOptions(NamedTuple):
    dtype: str | None
    cast: str
    mmap: bool
    #: `None` checks the storages that are copied in full.
    verify: bool | None
    skip: bool
    threads: int
    progress: ProgressOption
    #: Give the bits of dtypes that NumPy lacks as unsigned integers, needing no ml_dtypes.
    carriers: bool = False
    copy_on_write: bool = False
    #: Keep every dtype that `dtype` does not convert. A quantized tensor stays quantized.
    keep_dtypes: bool = False
    #: Map only what torch can wrap: no negative stride, and complex numbers aligned as wholes.
    torch_layouts: bool = False


def _one_of(name: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        choices = ", ".join(map(repr, allowed[:-1]))
        raise ValueError(f"{name} must be {choices} or {allowed[-1]!r}, not {value!r}")


def flag(name: str, value: object) -> bool:
    """A keyword that is on or off. Text such as `"no"` must not count as on."""
    _one_of(name, value, True, False)
    return bool(value)


def read_options(keywords: ReadKeywords) -> ReadOptions:
    """Check a caller's keywords, and fill in the defaults."""
    for name in keywords.keys() - ReadKeywords.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {name!r}")
    cast, verify = keywords.get("cast", "floats"), keywords.get("verify", "auto")
    errors, mmap = keywords.get("errors", "raise"), keywords.get("mmap", False)
    threads, progress = keywords.get("threads"), keywords.get("progress")
    _one_of("cast", cast, "floats", "all")
    _one_of("verify", verify, "auto", True, False)
    _one_of("errors", errors, "raise", "skip")
    if threads is not None and operator.index(threads) < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise TypeError(f"progress must be True or a callable, not {progress!r}")
    return ReadOptions(
        dtype=dtypes.requested(keywords.get("dtype")),
        cast=cast,
        mmap=flag("mmap", mmap),
        verify=None if verify == "auto" else bool(verify),
        skip=errors == "skip",
        threads=default_threads() if threads is None else min(operator.index(threads), _MOST),
        progress=progress,
    )
