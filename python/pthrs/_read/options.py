"""The keywords of the calls that open and read a checkpoint, as records that are checked once."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from .._base import dtypes
from .._base.dtypes import Array
from .._base.limits import Limits
from .._base.progress import ProgressOption
from .._base.threads import default_threads
from .devices import Devices

# However many threads are asked for, more than this would only use up the process's own.
_MOST_THREADS = 256

Cast: TypeAlias = Literal["floats", "all"]
Verify: TypeAlias = bool | Literal["auto"]
Errors: TypeAlias = Literal["raise", "skip"]
#: Turns arrays of one dtype into torch tensors. For a quantized one, it gets their schemes too.
Wrap: TypeAlias = Callable[[str, list[Array], list[Any]], list[Any]]


class OpenOptions(NamedTuple):
    """The keywords of `pthrs.open`. `None` stands for one that the caller did not give."""

    root: str | None = None
    member: str | None = None
    variant: str | None = None
    limits: Limits | None = None
    backend: str | None = None
    storage_options: Mapping[str, Any] | None = None
    #: Set by a call with `errors="skip"`: a file that is cut short then opens.
    salvage: bool = False

    def given(self) -> list[str]:
        """Return the names of the keywords that the caller gave."""
        keywords = self._asdict()
        del keywords["salvage"]
        return [keyword for keyword, value in keywords.items() if value is not None]

    def check(self) -> None:
        """Raise `TypeError` if a keyword has the wrong type."""
        texts = {"root": self.root, "member": self.member, "variant": self.variant}
        for keyword, text in texts.items():
            if not (text is None or isinstance(text, str)):
                raise TypeError(f"{keyword} must be a str or None, not {text!r}")
        if not (self.limits is None or isinstance(self.limits, Limits)):
            raise TypeError(f"limits must be a pthrs.Limits, not {type(self.limits).__name__}")


class ReadOptions(NamedTuple):
    """The keywords of a reading call. `read_options` makes one."""

    #: For the tensors that none of `patterns` matches.
    dtype: str | None
    cast: str
    mmap: bool
    #: `None` is `"auto"`, which `checks.py` spells out.
    verify: bool | None
    #: Whether `errors` is `"skip"`.
    skip: bool
    threads: int
    #: Whether a server may be sent several requests at once. Waiting for them takes no core.
    concurrent: bool
    progress: ProgressOption
    #: Keep every dtype that `dtype` does not convert, in unsigned integers where NumPy lacks it.
    raw: bool = False
    #: For torch's results. With it, mappings are copy-on-write and only of layouts that torch has.
    wrap: Wrap | None = None
    #: The keys and the values of a `dtype` that is a mapping.
    patterns: tuple[str, ...] = ()
    pattern_dtypes: tuple[str | None, ...] = ()
    #: For a call whose buffers or results may be on devices.
    devices: Devices | None = None
    #: Other ranks read the other slices, and each storage is checked by one of them all.
    share_checks: bool = False

    def by_rule(self) -> list[str | None]:
        """Return the dtype asked for by each pattern, and last that for all other tensors."""
        return [*(dtype or self.dtype for dtype in self.pattern_dtypes), self.dtype]

    def float_targets(self) -> set[str]:
        """Return the floating dtypes that are asked for any tensor."""
        return set(dtypes.FLOAT_TARGETS).intersection(self.by_rule())

    def with_dtype(self, dtype: str | None) -> "ReadOptions":
        """Return the same options, with one dtype for all tensors."""
        return self._replace(dtype=dtype, patterns=(), pattern_dtypes=())


def _not_one_of(keyword: str, value: object, *allowed: object) -> ValueError:
    choices = ", ".join(map(repr, allowed[:-1]))
    return ValueError(f"{keyword} must be {choices} or {allowed[-1]!r}, not {value!r}")


def flag(keyword: str, value: object) -> bool:
    """Check a keyword that is on or off. Text such as `"no"` must not count as on."""
    if value not in (True, False):
        raise _not_one_of(keyword, value, True, False)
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
) -> ReadOptions:
    """Check the keywords of a reading call, and return them as a record."""
    if cast not in ("floats", "all"):
        raise _not_one_of("cast", cast, "floats", "all")
    if verify not in ("auto", True, False):
        raise _not_one_of("verify", verify, "auto", True, False)
    if errors not in ("raise", "skip"):
        raise _not_one_of("errors", errors, "raise", "skip")
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise TypeError(f"progress must be True or a callable, not {progress!r}")
    thread_count = default_threads() if threads is None else operator.index(threads)
    if thread_count < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")

    by_pattern = dtype is not None and isinstance(dtype, Mapping)
    options = ReadOptions(
        dtype=None if by_pattern else dtypes.requested(dtype),
        cast=cast,
        mmap=flag("mmap", mmap),
        verify=None if verify == "auto" else bool(verify),
        skip=errors == "skip",
        threads=min(thread_count, _MOST_THREADS),
        concurrent=threads is None or thread_count > 1,
        progress=progress,
    )
    return _with_patterns(options, dtype) if by_pattern else options


def _with_patterns(options: ReadOptions, dtype: Mapping[Any, Any]) -> ReadOptions:
    for pattern in dtype:
        if not isinstance(pattern, str):
            raise TypeError(f"the keys of dtype must be names or patterns, not {pattern!r}")
    pattern_dtypes = tuple(map(dtypes.requested, dtype.values()))
    return options._replace(patterns=tuple(dtype), pattern_dtypes=pattern_dtypes)
