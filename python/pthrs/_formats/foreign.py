"""Saying what a file is, when it is not a checkpoint."""

import re
import zlib
from collections.abc import Sequence

from .._base.errors import NotACheckpointError, listing, quote
from .._table.records import Record
from .signatures import compression

_AGAIN = "download or copy it again"
_UNPACK = "unpack it first"
_JOBLIB = "a joblib dump, whose arrays lie outside its pickle; if you trust it, use joblib.load"
#: The classes that stand for a joblib dump's arrays. scikit-learn once had its own copy.
JOBLIB_ARRAYS = frozenset(
    f"{package}joblib.numpy_pickle{name}"
    for package in ("", "sklearn.externals.")
    for name in (".NumpyArrayWrapper", ".NDArrayWrapper", ".ZNDArrayWrapper")
)
# R's serialization, in binary or as text, with its version; `save` puts a line before it.
_R = rb"(RD[XAB][23]\n)?(X\n\0\0\0[\2\3]|B\n[\2\3]\0\0\0|A\r?\n[23]\r?\n[0-9]{6}\r?\n)"
_SIGNATURES = (
    (b"version https://git-lfs", "a Git LFS pointer, not the weights; run `git lfs pull`"),
    (b"GGUF", "a GGUF file; read it with the gguf package"),
    (b"\x89HDF\r\n\x1a\n", "an HDF5 file, as Keras writes; read it with h5py"),
    (b"\x93NUMPY", "a NumPy .npy array; read it with numpy.load"),
    (b"ZF0x", _JOBLIB),
    (b"\x04\x22\x4d\x18", f"an LZ4 file, as joblib can write; {_UNPACK}"),
    (b"\x5d\0\0", f"a file in the old .lzma format, as joblib can write; {_UNPACK}"),
    (b"\x28\xb5\x2f\xfd", f"a Zstandard file; {_UNPACK}"),
    (b"7z\xbc\xaf\x27\x1c", f"a 7-Zip archive; {_UNPACK}"),
    (b"Rar!\x1a\x07", f"a RAR archive; {_UNPACK}"),
)
# Flatbuffers keep their signature after a four-byte offset.
_FLATBUFFERS = {
    b"PTMF": "a PyTorch Mobile flatbuffer; save the model with torch.jit.save instead",
    b"ET12": "an ExecuTorch program; use the checkpoint that it was exported from",
    b"TFL3": "a TensorFlow Lite model",
}
_LUA_TYPES = (b"\3\0\0\0\1\0\0\0", b"\4\0\0\0\1\0\0\0")  # a table or an object, numbered 1
_MARKUP = ("<!doctype html", "<html", "<head", "<body", "<script", "<meta", "<title")


def _not(what: str) -> NotACheckpointError:
    return NotACheckpointError(f"not a checkpoint: it is {what}")


def _as_text(head: bytes) -> str | None:
    # Without its zeros, Latin text in UTF-16 reads as UTF-8 does.
    text = head.replace(b"\0", b"").decode("utf-8-sig", "replace")
    odd = sum(c == "\ufffd" or not (c.isprintable() or c.isspace() or c == "\x1b") for c in text)
    return text if head.count(0) <= len(text) and odd <= len(text) // 10 + 2 * (0 in head) else None


def _is_zlib_pickle(head: bytes) -> bool:
    try:
        return zlib.decompressobj().decompress(head, 1) == b"\x80"
    except zlib.error:
        return False


def names_joblib(pickle: bytes) -> bool:
    return re.search(rb"(?s)joblib\.numpy_pickle.{1,16}ArrayWrapper", pickle) is not None


def joblib() -> NotACheckpointError:
    return _not(_JOBLIB)


def unrecognised(head: bytes) -> NotACheckpointError:
    """The error for a file that starts with these bytes."""
    if not head:
        return _not(f"empty; {_AGAIN}")
    if not any(head):
        return _not(f"all zeros at its start, as an unfinished download leaves it; {_AGAIN}")
    for signature, what in _SIGNATURES:
        if head.startswith(signature):
            return _not(what)
    if kind := compression(head):
        return _not(f"compressed twice, the first time with {kind}; {_UNPACK}")
    if re.match(_R, head):
        return _not("an RDS or RData file of R, as torch for R saves; read it in R")
    if _is_zlib_pickle(head):
        return _not("a pickle under zlib, as joblib compresses; if you trust it, use joblib.load")
    if head[4:8] in _FLATBUFFERS:
        return _not(_FLATBUFFERS[head[4:8]])
    if head[:1] == b"\x08" and head[2:3] == b"\x12" and head[4:11] == b"pytorch":
        return _not("an ONNX model; read it with the onnx package")
    if head.startswith(_LUA_TYPES) or head.startswith((b"4\n1\n3\nV ", b"3\n1\n")):
        return _not("a Lua Torch (.t7) file; read it with the torchfile package")
    text = _as_text(head)
    if text is None:
        return _not(f"in no format that pthrs knows (it starts with {head[:8].hex(' ')})")
    if any(tag in text.lower() for tag in _MARKUP):
        return _not("an HTML page, probably saved in place of a download; check the link and login")
    return _not(f"text, perhaps an error saved in place of a download: {quote(text[:100])}")


def other_archive(kind: str, records: Sequence[Record]) -> NotACheckpointError:
    """The error for a ZIP, TAR or folder that holds no checkpoint."""
    names = [record.name.decode("utf-8", "replace") for record in records]
    if names and all(name.endswith(".npy") for name in names):
        return _not("a NumPy npz archive; read it with numpy.load")
    holding = f"it holds {listing(names)}" if names else "it is empty"
    if any(name.endswith((".safetensors", ".pkl", ".gz")) for name in names):
        holding += "; member= reads an entry in another format"
    return _not(f"a {kind} with no data.pkl and no checkpoint inside; {holding}")
