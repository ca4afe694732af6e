"""The library's errors and warnings, worded for someone at a shell."""

import re
import sys

from .output import Screen, emit

#: Patterns for the library's advice, each with its replacement.
_FLAGS = (
    (r"limits=pthrs\.Limits\((\w+)=\.\.\.\)", r"--limit \1=N"),
    (r"pass a policy", "pass --max-shard-size"),
    (r"\bpthrs\.(convert|rewrite)\b", r"`pthrs \1`"),
    (r"pthrs\.load_object", "`pthrs show`"),
    (r"\b(overwrite|split|plain)=True", r"--\1"),
    (r"\bvalues=False", "--no-values"),
    (r"\b(root|member|variant|backend|dtype|format|errors|cast)=(['\"])([\w.]+)\2", r"--\1 \3"),
    # A pattern keeps its quotes, so that the shell does not expand it.
    (r"\b(root|member)=(?=['\"])", r"--\1 "),
    (
        r"\b(root|member|variant|dtype|format|exclude|drop|metadata|rename|like)=(?=[\s,;:]|$)",
        r"--\1",
    ),
    (r"\bstorage_options\b=?", "--storage-options"),
)


def say(kind: str, message: str) -> None:
    """Write a line to standard error."""
    if sys.stderr is not None:
        emit(sys.stderr, [f"pthrs: {kind}: {Screen(sys.stderr).safe(message)}"])


def in_flags(message: str) -> str:
    """Return the message with the advice about keywords turned into advice about flags."""
    for keyword, flag in _FLAGS:
        message = re.sub(keyword, flag, message)
    return message


def explain(error: Exception) -> str:
    """Return what went wrong, without Python's wrapping."""
    if isinstance(error, KeyError) and error.args:
        return in_flags(str(error.args[0]))
    if isinstance(error, OSError) and error.strerror:
        cause = in_flags(error.strerror)
        return f"{error.filename}: {cause}" if error.filename else cause
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, ValueError | IndexError | ImportError | OSError) and str(error):
        return in_flags(str(error))
    return f"{type(error).__name__}: {error}"
