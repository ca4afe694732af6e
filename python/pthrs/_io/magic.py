"""Telling formats apart by their first bytes, which every function here calls `head`."""

import re

#: How much of a file's start the functions here need to see.
SNIFF_BYTES = 1024

ZIP = b"PK\x03\x04"
#: The signature of a ZIP's end record, which is all that an empty ZIP has.
ZIP_END = b"PK\x05\x06"
NPY = b"\x93NUMPY"
LFS_POINTER = b"version https://git-lfs"
PICKLE_PROTOCOLS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
#: Protocols 0 and 1 have no signature. These are the opcodes that start a container or an object.
EARLY_PICKLE_OPCODES = (b"(", b"}", b"]", b"c")
#: The magic number of torch's legacy format, as protocols 0 and 1 write it.
LEGACY_TEXT = b"L119547037146038801333356"
#: What each of several streams in a row starts with.
STREAM_SIGNATURES = {
    "gzip": b"\x1f\x8b",
    "bzip2": b"BZh",
    "xz": b"\xfd7zXZ\0",
    "zstd": b"\x28\xb5\x2f\xfd",
}
#: A pattern for the signature of an archive or of compressed data, which hides what it holds.
PACKED = rb"PK\x03\x04|\x1f\x8b\x08|BZh|\xfd7zXZ"
#: A pattern for how that, a pickle or a safetensors file would start.
CHECKPOINT_START = rb"(?s)\x80[\x02-\x05]|L119|....\0\0\0\0\{|" + PACKED

_LEGACY_BINARY = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_LONGEST_SAFETENSORS_HEADER = 100_000_000
_TAR_BLOCK = 512
_LZ4 = b"\x04\x22\x4d\x18"
# Zstandard and LZ4 may both start with a frame that readers skip.
_SKIPPABLE_FRAMES = [bytes([first]) + b"\x2a\x4d\x18" for first in range(0x50, 0x60)]
# Zstandard's formats from before 1.0, which its library still reads.
_EARLY_ZSTD = [bytes([first]) + b"\xb5\x2f\xfd" for first in range(0x22, 0x28)]

# The group that matches names the compression. Short signatures are extended by the fields that
# follow them, since text and numbers may start alike.
_COMPRESSION = (
    rb"(?s)(?P<gzip>\x1f\x8b(?:\x08|\Z))"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
    rb"|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<lz4>\x04\x22\x4d\x18)"
    rb"|(?P<zlib>x[\x01\x5e\x9c\xda])"
    rb"|(?P<lzma>\]\0\0(?!\0\0)..(?:\xff{8}|.{4}\0{4})\0)"
)

_OPAQUE = {
    STREAM_SIGNATURES["zstd"]: "a Zstandard file; unpack it first",
    **dict.fromkeys(_EARLY_ZSTD, "a Zstandard file; unpack it first"),
    **dict.fromkeys(_SKIPPABLE_FRAMES, "a Zstandard or LZ4 file; unpack it first"),
    _LZ4: "an LZ4 file, as joblib can write; unpack it first",
    b"\x02\x21\x4c\x18": "an LZ4 file; unpack it first",
    b"\x1f\x9d\x90": "a .Z file; unpack it first",
    b"LZIP\x01": "an lzip file; unpack it first",
    b"\x89LZO\0\r\n\x1a\n": "an lzop file; unpack it first",
    b"\xff\x06\0\0sNaPpY": "a Snappy file; unpack it first",
    b"blpk\x03": "a Blosc file; unpack it first",
    b"\x9e\xa8b2frame": "a Blosc file; unpack it first",
    b"MSCF\0\0\0\0": "a cabinet archive; unpack it first",
    b"7z\xbc\xaf\x27\x1c": "a 7-Zip archive; unpack it first",
    b"Rar!\x1a\x07": "a RAR archive; unpack it first",
    b"ZF0x": "a file that joblib compressed before its version 0.10",
    LFS_POINTER: "a Git LFS pointer, not the file itself; run `git lfs pull`",
}
_OPAQUE_SIGNATURES = tuple(_OPAQUE)

_OTHER_FORMATS = {
    rb"GGUF": "a GGUF file; read it with the gguf package",
    rb"\x89HDF\r\n\x1a\n": "an HDF5 file, as Keras writes; read it with h5py",
    NPY: "a NumPy .npy array; read it with numpy.load",
    # R serializes in binary or as text, with a version. Its `save` puts a line before that.
    rb"(RD[XAB][23]\n)?(X\n\0\0\0[\2\3]|B\n[\2\3]\0\0\0|A\r?\n[23]\r?\n[0-9]{6}\r?\n)": (
        "an RDS or RData file of R, as torch for R saves; read it in R"
    ),
    # Flatbuffers keep their signature after a four-byte offset.
    rb"....PTMF": "a PyTorch Mobile flatbuffer; save the model with torch.jit.save instead",
    rb"....ET12": "an ExecuTorch program; use the checkpoint that it was exported from",
    rb"....TFL3": "a TensorFlow Lite model",
    rb"\x08.\x12.pytorch": "an ONNX model; read it with the onnx package",
    # A table or an object numbered 1, in binary or as text.
    rb"[\3\4]\0\0\0\x01\0\0\0|4\n1\n3\nV |3\n1\n": (
        "a Lua Torch (.t7) file; read it with the torchfile package"
    ),
}

# The first entry of a protocol 0 or 1 memo, which Python 3 numbers 0 and Python 2's cPickle 1.
_FIRST_MEMO = rb"(\n|[(\n][dlt])p[01]\n|q[\0\1]"
# A record that shows a ZIP to be torch's, in whatever order it was zipped again.
_TORCH_RECORD = (
    rb"(^|[/\\])(data\.pkl|constants\.pkl|version|byteorder|archive_format|data[/\\][0-9]+"
    rb"|\.format_version|\.storage_alignment|serialization_id)$"
)


def compression(head: bytes) -> str | None:
    """Return what a file is compressed with: gzip, bzip2, xz, zstd, lz4, zlib, lzma or `None`."""
    match = re.match(_COMPRESSION, head)
    return match.lastgroup if match else None


def opaque(head: bytes) -> str | None:
    """Describe a file that may stand for a checkpoint but cannot be looked into, if it is one."""
    if not head.startswith(_OPAQUE_SIGNATURES):
        return None
    return next(what for signature, what in _OPAQUE.items() if head.startswith(signature))


def other_format(head: bytes) -> str | None:
    """Describe a file in another library's format for models or arrays, if it is one."""
    for pattern, what in _OTHER_FORMATS.items():
        if re.match(pattern, head, re.DOTALL):
            return what
    return None


def is_safetensors(head: bytes) -> bool:
    """Return whether a file starts with a plausible length and then a JSON object."""
    return head[8:9] == b"{" and 2 <= safetensors_header_size(head) <= _LONGEST_SAFETENSORS_HEADER


def safetensors_header_size(head: bytes) -> int:
    """Return the length of the JSON that follows a safetensors file's first eight bytes."""
    return int.from_bytes(head[:8], "little")


def is_tar(head: bytes) -> bool:
    """Return whether the first block has a TAR's checksum. The oldest TARs have no signature."""
    digits = head[148:156].partition(b"\0")[0].strip(b" ")
    if len(head) < _TAR_BLOCK or not digits or digits.strip(b"01234567"):
        return False
    # The checksum's own field counts as eight spaces.
    return int(digits, 8) == sum(head[:148]) + 8 * ord(" ") + sum(head[156:_TAR_BLOCK])


def is_legacy(head: bytes) -> bool:
    """Return whether a file starts with the pickled magic number of torch's legacy format."""
    if head.startswith(PICKLE_PROTOCOLS):
        return _LEGACY_BINARY in head[:24]  # From protocol 4, a frame's header comes first.
    return head.startswith(LEGACY_TEXT)


def has_pickle_memo(head: bytes) -> bool:
    """Return whether bytes that start as a protocol 0 or 1 pickle go on as one. Text does not."""
    return re.search(_FIRST_MEMO, head) is not None


def is_written_by_torch(head: bytes) -> bool:
    """Return whether a ZIP comes straight from torch's writer, and was not zipped again."""
    return _has_torch_padding(head[len(ZIP) :])


def is_torch(head: bytes) -> bool:
    """Return whether a file starts as a torch ZIP, even one zipped again, or a legacy stream."""
    if not head.startswith(ZIP):
        return is_legacy(head)
    for header in head.split(ZIP):
        if _has_torch_padding(header) or re.search(_TORCH_RECORD, _record_name(header)):
            return True
    return False


def is_checkpoint(head: bytes) -> bool:
    """Return whether a file starts as a torch ZIP, a legacy stream or safetensors does."""
    return is_torch(head) or is_safetensors(head)


def is_web_page(head: bytes) -> bool:
    """Return whether a file starts with markup."""
    return head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")


def _record_name(header: bytes) -> bytes:
    """Return the name in a ZIP's local header, which is given without its signature."""
    length = int.from_bytes(header[22:24], "little")
    return header[26 : 26 + length]


def _has_torch_padding(header: bytes) -> bool:
    """Return whether a local header has the extra field with which torch aligns every record."""
    return header.startswith(b"FB", 26 + len(_record_name(header)))
