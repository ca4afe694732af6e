"""The exceptions and the warning, and the helpers that word them."""

import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import zip_longest
from types import FrameType
from typing import TypeAlias

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LONGEST_QUOTE = 200
_NAMES_LISTED = 10
_SUGGESTIONS = 3
# Fuzzy matching is slow, so it sees only the names with the most steps in common.
_CANDIDATES = 200
_LONGEST_COMPARED = 200
_SILENT = ContextVar("silent", default=False)

#: Gives the name of the tensor at a position. Only a message needs it.
Namer: TypeAlias = Callable[[int], str]


class CheckpointError(ValueError):
    """A checkpoint cannot be read or written. The message names the file and the cause.

    It is raised directly when a choice is open: a folder or an archive holds several checkpoints
    (pass `member`), or `root="auto"` cannot tell the model from the optimizer (pass `root`).
    """


class NotACheckpointError(CheckpointError):
    """The source is something other than a checkpoint. The message says what."""


class CorruptCheckpointError(CheckpointError):
    """The checkpoint is damaged, cut short or contradictory, or it changed while it was open."""


class UnsupportedError(CheckpointError):
    """The checkpoint may be sound, but pthrs cannot read or write it as asked."""


class LimitError(CheckpointError):
    """The work would pass a bound. The message names the field of `Limits` to raise."""


class CheckpointWarning(UserWarning):
    """The call went on, but its result may not be all that the caller expects."""


#: The errors that concern one tensor or record, and need not stop the others.
FAULTS = CorruptCheckpointError, UnsupportedError


def quote(text: str | bytes) -> str:
    """Return text from a file as a message may show it: quoted, escaped and of bounded length."""
    shown = text[:_LONGEST_QUOTE]
    if isinstance(shown, bytes):
        shown = shown.decode("utf-8", "replace")
    return repr(shown) + ("..." if len(text) > _LONGEST_QUOTE else "")


def printable(text: str) -> str:
    """Return the text with control characters escaped, so that a terminal only displays it."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def abridge(items: Sequence[str], separator: str = ", ") -> str:
    """Join the first few items, and say how many more there are."""
    more = len(items) - _NAMES_LISTED
    return separator.join(items[:_NAMES_LISTED]) + (f" and {more} more" if more > 0 else "")


def listing(names: Iterable[str]) -> str:
    """Return the first few names, quoted, for a message."""
    return abridge([quote(name) for name in names])


def prefixed(where: str, error: CheckpointError) -> CheckpointError:
    """Return an error of the same class, whose message starts with where it happened."""
    return type(error)(f"{where}: {error}")


class Within:
    """A context that puts a place before the message of any `CheckpointError` leaving it."""

    def __init__(self, where: str) -> None:
        self._where = where

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, CheckpointError) and not str(error).startswith(f"{self._where}: "):
            error.args = (f"{self._where}: {error}",)


@contextmanager
def silenced() -> Iterator[None]:
    """Drop this thread's warnings. Changing Python's filters would drop other threads' too."""
    token = _SILENT.set(True)
    try:
        yield
    finally:
        _SILENT.reset(token)


def warn(message: str) -> None:
    """Issue a `CheckpointWarning` from the first line of code outside pthrs."""
    if _SILENT.get():
        return
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        level += 1
    warnings.warn(message, CheckpointWarning, stacklevel=level)


def _nearest(wanted: str, available: Collection[str]) -> list[str]:
    """Return the few available names that are most like this one, the best first."""
    import difflib
    import heapq

    steps = set(wanted.split("."))
    pool = heapq.nlargest(
        _CANDIDATES,
        (name for name in available if len(name) <= _LONGEST_COMPARED),
        key=lambda name: len(steps.intersection(name.split("."))),
    )
    return difflib.get_close_matches(wanted[:_LONGEST_COMPARED], pool, n=_SUGGESTIONS, cutoff=0.5)


def missing(what: str, wanted: str | Sequence[str], available: Collection[str]) -> KeyError:
    """Return the error for names that are not there: `what`, and then the nearest that are."""
    each = [wanted] if isinstance(wanted, str) else wanted[:_NAMES_LISTED]
    # The best for each comes before the second best for any.
    ranked = zip_longest(*(_nearest(name, available) for name in each))
    nearest = list(dict.fromkeys(name for rank in ranked for name in rank if name is not None))
    if nearest:
        return KeyError(f"{what}; the nearest names are {listing(nearest[:_NAMES_LISTED])}")
    return KeyError(f"{what}; there are {listing(available) if available else 'none'}")
