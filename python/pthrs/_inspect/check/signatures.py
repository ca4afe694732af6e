"""How files start, and what their names promise."""

import re

PROTOCOLS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
ZIP = b"PK\x03\x04"
EMPTY_ZIP = b"PK\x05\x06" + bytes(16)
NPY = b"\x93NUMPY"
LEGACY = re.compile(
    rb"L119547037146038801333356|\x80[\2-\5](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8",
    re.DOTALL,
)
#: The group that matches names the compression. joblib writes the last two.
COMPRESSED = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zlib>x[\x01\x5e\x9c\xda])|(?P<lzma>\]\0\0(?!\0\0)..(?:\xff{8}|.{4}\0{4})\0)",
    re.DOTALL,
)
#: Files that may hold pickles where they cannot be seen.
_OPAQUE = {
    b"\x28\xb5\x2f\xfd": "a Zstandard file; unpack it first",
    b"\x04\x22\x4d\x18": "an LZ4 file; unpack it first",
    b"\x02\x21\x4c\x18": "an LZ4 file; unpack it first",
    # Both formats may start with a frame that readers skip.
    **{
        bytes([first]) + b"\x2a\x4d\x18": "a Zstandard or LZ4 file; unpack it first"
        for first in range(0x50, 0x60)
    },
    # Zstandard's formats from before 1.0, which its library still reads.
    **{
        bytes([first]) + b"\xb5\x2f\xfd": "a Zstandard file; unpack it first"
        for first in range(0x22, 0x28)
    },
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
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull`",
}
_CONTAINERS = (ZIP, NPY, *_OPAQUE)
_NAMED = re.compile(
    r"(?i)(\.(pkl|pickle|dill|joblib|pth?(\.tar)?|pt2|ckpt|safetensors|npy|npz)"
    r"|(pytorch|adapter)_model[^/]*\.bin|(\A|[/\\])(__\d+)?\.metadata)"
    r"(\.(gz|bz2|xz|lzma))?\Z"
)


# Some of these formats have no signature, so the name is all that shows them.
_PACKED_NAME = re.compile(
    r"(?i)\.(zst|zstd|tzst|lz4|br|brotli|sz|snappy|lz|lzo|lzf|lzma|z|zz|zlib|deflate|blosc|blp"
    r"|gz|gzip|tgz|bz2|bz3|xz|zip|7z|rar|cpio)\Z"
)
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")


def is_text(head: bytes) -> bool:
    """Return whether these bytes could be text, in UTF-8 or in an older code page."""
    return _CONTROL_CHARACTER.search(head) is None


def names_packed_data(name: str) -> bool:
    """Return whether a file's name says that it is compressed, or an archive."""
    return not name.rpartition("/")[2].startswith("._") and bool(_PACKED_NAME.search(name[-16:]))


def opaque(head: bytes) -> str | None:
    return next((what for start, what in _OPAQUE.items() if head.startswith(start)), None)


def is_container(head: bytes) -> bool:
    return head.startswith(_CONTAINERS) or COMPRESSED.match(head) is not None


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and 2 <= int.from_bytes(head[:8], "little") <= 100_000_000


def names_a_checkpoint(name: str) -> bool:
    """Whether a file of this name ought to be a pickle, a checkpoint or an array."""
    # macOS keeps a file's attributes under its name, behind this prefix.
    return not name.rpartition("/")[2].startswith("._") and bool(_NAMED.search(name[-255:]))
