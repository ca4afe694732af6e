"""How files start, and what their names promise."""

import re

PROTOCOLS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
ZIP = b"PK\x03\x04"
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
    b"7z\xbc\xaf\x27\x1c": "a 7-Zip archive; unpack it first",
    b"Rar!\x1a\x07": "a RAR archive; unpack it first",
    b"ZF0x": "a file that joblib compressed before its version 0.10",
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull`",
}
_CONTAINERS = (ZIP, NPY, *_OPAQUE)
_NAMED = re.compile(
    r"(?i)(\.(pkl|pickle|dill|joblib|pth?(\.tar)?|pt2|ckpt|safetensors|npy|npz)"
    r"|(pytorch|adapter)_model[^/]*\.bin|(\A|[/\\])(__\d+)?\.metadata)"
    r"(\.(gz|bz2|xz))?\Z"
)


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
