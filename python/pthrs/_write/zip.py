"""The layout of a ZIP as torch writes one: stored, aligned, with CRCs and ZIP64."""

import struct
import zlib
from typing import NamedTuple

from .files import Layout

#: Each record's content starts at a multiple of this, so that it can be mapped.
ALIGNMENT = 64
#: Sizes and offsets from here up move to a ZIP64 field.
ZIP64_FROM = 0xFFFFFFFF

_SEE_ZIP64 = 0xFFFFFFFF
_VERSION = 45
_UTF8 = 0x0800
_HAS_DESCRIPTOR = 0x0008
# The first that ZIP has, 1 January 1980, so that the bytes do not depend on the time.
_DATE = 0x21

# Signature, version, flags, (method, time), date, CRC, two sizes, lengths of the name and extra.
_LOCAL_HEADER = struct.Struct("<4sHH4xHIIIHH")
# A directory entry before its CRC: signature, two versions, flags, (method, time), date.
_ENTRY_START = struct.Struct("<4sHHH4xH")
# And after it: two sizes, lengths of the name and extra, (comment, disk, attributes), offset.
_ENTRY_END = struct.Struct("<IIHH10xI")
_PADDING_HEADER = struct.Struct("<2sH")

_MOST_LOCAL = _LOCAL_HEADER.size + 20 + _PADDING_HEADER.size + ALIGNMENT - 1
_MOST_DESCRIPTOR = 24
_MOST_ENTRY = _ENTRY_START.size + 4 + _ENTRY_END.size + 28


def most_overhead(name: str) -> int:
    """Return at most the bytes that a record takes beyond its content."""
    return _MOST_LOCAL + _MOST_DESCRIPTOR + _MOST_ENTRY + 2 * len(name)


class _Entry(NamedTuple):
    """A record, as the directory lists it. Its CRC is `crc`, or else that of the layout's `gap`."""

    name: bytes
    offset: int
    size: int
    flags: int
    crc: int
    gap: int | None


class ZipLayout:
    """Adds an archive to a file's layout. Its offsets count from its own start."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._start = layout.size
        self._entries: list[_Entry] = []

    def add_bytes(self, name: bytes, content: bytes) -> None:
        """Add a record whose content is known."""
        crc = zlib.crc32(content)
        offset = self._add_header(name, len(content), _UTF8, crc)
        self._layout.add_bytes(content)
        self._entries.append(_Entry(name, offset, len(content), _UTF8, crc, None))

    def add_gap(self, name: bytes, size: int) -> None:
        """Add a record of tensor data. Its CRC is known only afterwards, so it follows the data."""
        if not size:
            self.add_bytes(name, b"")
            return
        layout = self._layout
        flags = _UTF8 | _HAS_DESCRIPTOR
        offset = self._add_header(name, size, flags, 0)
        gap = layout.add_gap(size)
        layout.add_bytes(b"PK\x07\x08")
        layout.add_crc(gap)
        layout.add_bytes(struct.pack("<QQ" if size >= ZIP64_FROM else "<II", size, size))
        self._entries.append(_Entry(name, offset, size, flags, 0, gap))

    def _add_header(self, name: bytes, size: int, flags: int, crc: int) -> int:
        """Add a record's local header, and return its offset."""
        offset = self._layout.size - self._start
        extra = _zip64_field(size, size) if size >= ZIP64_FROM else b""
        unpadded = offset + _LOCAL_HEADER.size + len(name) + len(extra) + _PADDING_HEADER.size
        padding = -unpadded % ALIGNMENT
        extra += _PADDING_HEADER.pack(b"FB", padding) + b"Z" * padding
        short_size = _short(size)
        header = _LOCAL_HEADER.pack(
            b"PK\x03\x04",
            _VERSION,
            flags,
            _DATE,
            crc,
            short_size,
            short_size,
            len(name),
            len(extra),
        )
        self._layout.add_bytes(header + name + extra)
        return offset

    def finish(self) -> None:
        """Add the central directory, and the records that say where it is."""
        layout = self._layout
        start = layout.size - self._start
        for name, offset, size, flags, crc, gap in self._entries:
            layout.add_bytes(_ENTRY_START.pack(b"PK\x01\x02", _VERSION, _VERSION, flags, _DATE))
            if gap is None:
                layout.add_bytes(crc.to_bytes(4, "little"))
            else:
                layout.add_crc(gap)
            extra = _zip64_field(size, size, offset) if max(size, offset) >= ZIP64_FROM else b""
            short_size = _short(size)
            rest = _ENTRY_END.pack(short_size, short_size, len(name), len(extra), _short(offset))
            layout.add_bytes(rest + name + extra)

        end = layout.size - self._start
        length = end - start
        count = len(self._entries)
        short_count = min(count, 0xFFFF)
        zip64_end = struct.pack(
            "<4sQHH8xQQQQ", b"PK\x06\x06", 44, _VERSION, _VERSION, count, count, length, start
        )
        zip64_locator = struct.pack("<4s4xQI", b"PK\x06\x07", end, 1)
        classic_end = struct.pack(
            "<4s4xHHII2x", b"PK\x05\x06", short_count, short_count, _short(length), _short(start)
        )
        layout.add_bytes(zip64_end + zip64_locator + classic_end)


def _short(value: int) -> int:
    """Return what a field of four bytes holds for a size or an offset."""
    return _SEE_ZIP64 if value >= ZIP64_FROM else value


def _zip64_field(*values: int) -> bytes:
    """Return the extra field that holds those of these values that are too large for their own."""
    large = [value for value in values if value >= ZIP64_FROM]
    return struct.pack(f"<HH{len(large)}Q", 1, 8 * len(large), *large)
