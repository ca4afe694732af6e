"""The layout of a ZIP as torch writes one: stored, aligned, with CRCs and ZIP64."""

import struct
import zlib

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
# Signature, two versions, flags, (method, time), date, CRC, two sizes, lengths of the name and
# extra, (comment, disk, attributes), offset.
_DIRECTORY_ENTRY = struct.Struct("<4sHHH4xHIIIHH10xI")
_CRC_IN_ENTRY = 16
# Signature, (CRC), two sizes.
_DESCRIPTOR = struct.Struct("<4s4xII")
_DESCRIPTOR64 = struct.Struct("<4s4xQQ")
_CRC_IN_DESCRIPTOR = 4
# By its length, the extra field that torch pads a header with.
_PADDING = [struct.pack("<2sH", b"FB", length) + b"Z" * length for length in range(ALIGNMENT)]

_MOST_LOCAL = _LOCAL_HEADER.size + 20 + len(_PADDING[-1])
_MOST_ENTRY = _DIRECTORY_ENTRY.size + 28


def most_overhead(name: str) -> int:
    """Return at most the bytes that a record takes beyond its content."""
    return _MOST_LOCAL + _DESCRIPTOR64.size + _MOST_ENTRY + 2 * len(name)


class ZipLayout:
    """Adds an archive to a file's layout. Its offsets count from its own start."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._start = layout.size
        self._count = 0
        self._directory = bytearray()
        # Each gap's list of CRC positions, with where its entry is in the directory.
        self._awaiting_directory: list[tuple[list[int], int]] = []

    def add_bytes(self, name: bytes, content: bytes) -> None:
        """Add a record whose content is known."""
        self._add_headers(name, len(content), _UTF8, zlib.crc32(content))
        self._layout.add_bytes(content)

    def add_gap(self, name: bytes, size: int) -> None:
        """Add a record of tensor data. Its CRC is known only afterwards, so it follows the data."""
        if not size:
            self.add_bytes(name, b"")
            return
        layout = self._layout
        entry_position = len(self._directory)
        self._add_headers(name, size, _UTF8 | _HAS_DESCRIPTOR, 0)
        crc_positions = [len(layout.frame) + _CRC_IN_DESCRIPTOR]
        self._awaiting_directory.append((crc_positions, entry_position))
        layout.add_gap(size, crc_positions)
        descriptor = _DESCRIPTOR64 if size >= ZIP64_FROM else _DESCRIPTOR
        layout.add_bytes(descriptor.pack(b"PK\x07\x08", size, size))

    def _add_headers(self, name: bytes, size: int, flags: int, crc: int) -> None:
        """Add a record's local header to the layout, and its entry to the directory."""
        offset = self._layout.size - self._start
        short_size = size
        short_offset = offset
        local_extra = b""
        entry_extra = b""
        if size >= ZIP64_FROM or offset >= ZIP64_FROM:
            short_size = _short(size)
            short_offset = _short(offset)
            local_extra = _zip64_field(size, size)
            entry_extra = _zip64_field(size, size, offset)
        unpadded = offset + _LOCAL_HEADER.size + len(name) + len(local_extra) + len(_PADDING[0])
        local_extra += _PADDING[-unpadded % ALIGNMENT]

        in_both = (_VERSION, flags, _DATE, crc, short_size, short_size, len(name))
        header = _LOCAL_HEADER.pack(b"PK\x03\x04", *in_both, len(local_extra))
        entry = _DIRECTORY_ENTRY.pack(
            b"PK\x01\x02", _VERSION, *in_both, len(entry_extra), short_offset
        )
        self._layout.add_bytes(header + name + local_extra)
        self._directory += entry + name + entry_extra
        self._count += 1

    def finish(self) -> None:
        """Add the central directory, and the records that say where it is."""
        layout = self._layout
        start = layout.size - self._start
        for crc_positions, entry_position in self._awaiting_directory:
            crc_positions.append(len(layout.frame) + entry_position + _CRC_IN_ENTRY)
        layout.add_bytes(self._directory)

        end = layout.size - self._start
        length = end - start
        count = self._count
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
    return struct.pack(f"<HH{len(large)}Q", 1, 8 * len(large), *large) if large else b""
