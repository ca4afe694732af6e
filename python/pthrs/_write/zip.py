"""The layout of a ZIP as torch writes one: stored, aligned, with CRCs and ZIP64."""

import struct
import zlib
from collections.abc import Iterable

from .layout import Crc, Layout

ALIGNMENT = 64
#: Sizes and offsets from here up move to a ZIP64 field.
WIDE = 0xFFFFFFFF

_OVERFLOWED = 0xFFFFFFFF
_VERSION = 45
_UTF8, _HAS_DESCRIPTOR = 0x0800, 0x0008
# Version needed, flags, method, time, date. The date is the first that ZIP has: 1 January 1980.
_COMMON = struct.Struct("<HHHHH")
_DATE = 0x21

_MOST_LOCAL = 30 + 20 + 4 + ALIGNMENT - 1
_MOST_DESCRIPTOR = 24
_MOST_CENTRAL = 46 + 28


def most_overhead(name: str) -> int:
    """At most the bytes that a record takes beyond its content."""
    return _MOST_LOCAL + _MOST_DESCRIPTOR + _MOST_CENTRAL + 2 * len(name)


def add_zip(layout: Layout, records: Iterable[tuple[str, bytes | int]]) -> None:
    """Add an archive, whose offsets count from its own start, to a file. A number is data."""
    base = layout.size
    directory: list[bytes | Crc] = []
    for name, content in records:
        directory += _add_record(layout, layout.size - base, name.encode(), content)
    start, count = layout.size - base, len(directory) // 3
    layout.add(*directory)
    end = layout.size - base
    size = end - start
    classic = (*[min(count, 0xFFFF)] * 2, _narrow(size), _narrow(start))
    layout.add(
        struct.pack("<4sQHH8xQQQQ", b"PK\x06\x06", 44, *[_VERSION] * 2, count, count, size, start),
        struct.pack("<4s4xQI", b"PK\x06\x07", end, 1),
        struct.pack("<4s4xHHII2x", b"PK\x05\x06", *classic),
    )


def _narrow(value: int) -> int:
    return _OVERFLOWED if value >= WIDE else value


def _wide_field(*values: int) -> bytes:
    wide = [value for value in values if value >= WIDE]
    return struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""


def _add_record(
    layout: Layout, offset: int, name: bytes, content: bytes | int
) -> tuple[bytes, bytes | Crc, bytes]:
    """Add a record. Gives its directory entry: what precedes its CRC, that, and what follows."""
    size = len(content) if isinstance(content, bytes) else content
    # A tensor's CRC is known only once it has gone by, so it follows in a descriptor.
    streamed = isinstance(content, int) and size > 0
    common = _COMMON.pack(_VERSION, _UTF8 | _HAS_DESCRIPTOR * streamed, 0, 0, _DATE)
    sizes = struct.pack("<II", _narrow(size), _narrow(size))
    known = struct.pack("<I", zlib.crc32(content) if isinstance(content, bytes) else 0)

    extra = _wide_field(size, size)
    padding = -(offset + 30 + len(name) + len(extra) + 4) % ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
    lengths = struct.pack("<HH", len(name), len(extra))
    layout.add(b"PK\x03\x04" + common + known + sizes + lengths + name + extra)
    crc = Crc(len(layout.gaps)) if streamed else known
    layout.add(content)
    if streamed:
        layout.add(b"PK\x07\x08", crc, struct.pack("<QQ" if size >= WIDE else "<II", size, size))

    extra = _wide_field(size, size, offset)
    rest = struct.pack("<HH10xI", len(name), len(extra), _narrow(offset))
    return b"PK\x01\x02" + struct.pack("<H", _VERSION) + common, crc, sizes + rest + name + extra
