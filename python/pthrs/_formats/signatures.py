"""Telling formats apart by their first bytes."""

import re

HEAD = 1024
ZIP_MAGIC = b"PK\x03\x04"
_LONGEST_SAFETENSORSHEADER = 100_000_000
LEGACY_TEXT = b"L119547037146038801333356"
_LEGACY_BINARY = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
PROTOCOLS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
# Protocols 0 and 1 have no signature: these are the opcodes that start a container or an object.
EARLY_PICKLES = (b"(", b"}", b"]", b"c")
# Their first entry in the memo, which Python 3 numbers 0 and Python 2's cPickle 1.
FIRST_MEMO = rb"(\n|[(\n][dlt])p[01]\n|q[\0\1]"
# A record that shows a ZIP to be torch's, in whatever order it was zipped again.
_TORCH_RECORD = (
    rb"(^|[/\\])(data\.pkl|constants\.pkl|version|byteorder|archive_format|data[/\\][0-9]+"
    rb"|\.format_version|\.storage_alignment|serialization_id)$"
)


def compression(head: bytes) -> str | None:
    """What a whole file is compressed with, if pthrs can unpack that."""
    if head.startswith(b"BZh"):  # as text might
        return "bzip2" if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", head) else None
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    return "xz" if head.startswith(b"\xfd7zXZ\0") else None


def is_safetensors(head: bytes) -> bool:
    length = int.from_bytes(head[:8], "little")
    return head[8:9] == b"{" and 2 <= length <= _LONGEST_SAFETENSORSHEADER


def is_tar(head: bytes) -> bool:
    """By the header's checksum, since the oldest TARs have no signature."""
    digits = head[148:156].partition(b"\0")[0].strip(b" ")
    if len(head) < 512 or not digits or digits.strip(b"01234567"):
        return False
    return int(digits, 8) == sum(head[:148]) + 8 * ord(" ") + sum(head[156:512])


def _name_end(header: bytes) -> int:
    """Given what follows a local header's signature, as the next two are."""
    return 26 + int.from_bytes(header[22:24], "little")


def is_padded(header: bytes) -> bool:
    """torch's writer pads every record with an extra field of its own."""
    return header.startswith(b"FB", _name_end(header))


def _is_torchs_header(header: bytes) -> bool:
    return is_padded(header) or bool(re.search(_TORCH_RECORD, header[26 : _name_end(header)]))


def is_torchs(head: bytes) -> bool:
    if head.startswith(ZIP_MAGIC):
        return any(map(_is_torchs_header, head.split(ZIP_MAGIC)))
    framed = head.startswith(PROTOCOLS) and _LEGACY_BINARY in head[:24]
    return framed or head.startswith(LEGACY_TEXT)


def is_checkpoint(head: bytes) -> bool:
    """Whether a file starts as a torch ZIP, a legacy stream or safetensors does."""
    return is_torchs(head) or is_safetensors(head)
