"""Saying what a file is, when it is not a checkpoint."""

import re
from collections.abc import Sequence

from .._base.errors import NotACheckpointError, listing, quote
from .._io import magic

#: The classes that stand for a joblib dump's arrays. scikit-learn once had its own copy.
JOBLIB_ARRAYS = frozenset(
    f"{package}joblib.numpy_pickle.{name}"
    for package in ("", "sklearn.externals.")
    for name in ("NumpyArrayWrapper", "NDArrayWrapper", "ZNDArrayWrapper")
)
_HTML_TAGS = ("<!doctype html", "<html", "<head", "<body", "<script", "<meta", "<title")


def _it_is(what: str) -> NotACheckpointError:
    return NotACheckpointError(f"not a checkpoint: it is {what}")


def names_joblib(pickle: bytes) -> bool:
    """Return whether a pickle that cannot be parsed mentions the arrays of a joblib dump."""
    return re.search(rb"(?s)joblib\.numpy_pickle.{1,16}ArrayWrapper", pickle) is not None


def joblib() -> NotACheckpointError:
    """Return the error for a joblib dump."""
    return _it_is(
        "a joblib dump, whose arrays lie outside its pickle; if you trust it, use joblib.load"
    )


def unrecognised(head: bytes) -> NotACheckpointError:
    """Return the error for a file that starts with these bytes."""
    if not head:
        return _it_is("empty; download or copy it again")
    if not any(head):
        return _it_is(
            "all zeros at its start, as an unfinished download leaves it; download or copy it again"
        )
    if what := magic.opaque(head) or _compressed(head) or magic.other_format(head):
        return _it_is(what)
    text = _as_text(head)
    if text is None:
        return _it_is(f"in no format that pthrs knows (it starts with {head[:8].hex(' ')})")
    if any(tag in text.lower() for tag in _HTML_TAGS):
        return _it_is(
            "an HTML page, probably saved in place of a download; check the link and login"
        )
    return _it_is(f"text, perhaps an error saved in place of a download: {quote(text[:100])}")


def _compressed(head: bytes) -> str | None:
    """Describe a file that is still compressed after pthrs has unpacked what it can."""
    from .._io.decompress import inflate_head

    kind = magic.compression(head)
    if kind == "lzma":
        return "a file in the old .lzma format, as joblib can write; unpack it first"
    if kind == "zlib":  # Its signature is so short that text can start with it.
        if inflate_head(head, 1, "zlib") != b"\x80":
            return None
        return "a pickle under zlib, as joblib compresses; if you trust it, use joblib.load"
    return f"compressed twice, the first time with {kind}; unpack it first" if kind else None


def _as_text(head: bytes) -> str | None:
    """Return the bytes as text, if nearly all of them are."""
    zeros = head.count(0)
    # Without its zeros, Latin text in UTF-16 reads as UTF-8 does, but for its byte order mark.
    text = head.replace(b"\0", b"").decode("utf-8-sig", "replace")
    allowed = len(text) // 10 + (2 if zeros else 0)
    unprintable = sum(not _is_text_character(character) for character in text)
    return text if zeros <= len(text) and unprintable <= allowed else None


def _is_text_character(character: str) -> bool:
    if character == "\ufffd":  # which stands for a byte that could not be decoded
        return False
    return character.isprintable() or character.isspace() or character == "\x1b"


def other_archive(kind: str, names: Sequence[str]) -> NotACheckpointError:
    """Return the error for a ZIP or TAR with these entries, none of which is a checkpoint."""
    if names and all(name.endswith(".npy") for name in names):
        return _it_is("a NumPy npz archive; read it with numpy.load")
    holding = f"it holds {listing(names)}" if names else "it is empty"
    if any(name.endswith((".safetensors", ".pt", ".pth", ".bin", ".pkl", ".gz")) for name in names):
        holding += "; member= reads an entry by its name"
    return _it_is(f"a {kind} with no data.pkl and no weights inside; {holding}")
