"""One record's content: finding it behind its header, inflating it and checking it."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Iterator

from ..._base.errors import CorruptCheckpointError, UnsupportedError, quote
from ..._io import magic
from ..._io.decompress import Decompressor, Stream
from ..._table.records import COUNT_HEADER, DEFLATED, ENCRYPTED, INLINE, STORED, ZIP_HEADER, Record

LOCAL_SIZE = 30
_LOCAL = struct.Struct("<4s4xH16xHH")
# No deflate stream expands by more than this.
_BEST_DEFLATE_RATIO = 1032
_BLOCK = 1 << 20

#: Returns so many bytes from an offset.
Read = Callable[[int, int], bytes]


def check_readable(record: Record) -> None:
    """Refuse a record whose directory entry alone shows that it cannot be read."""
    if record.method == ENCRYPTED:
        raise UnsupportedError(f"{entry_name(record)} is encrypted; unpack the archive first")
    if record.method not in (STORED, DEFLATED):
        raise UnsupportedError(
            f"{entry_name(record)} uses compression method {record.method}; "
            "unpack the archive first"
        )
    if record.method == STORED:
        possible = record.size == record.packed
    else:
        possible = record.size <= record.packed * _BEST_DEFLATE_RATIO
    if not possible:
        raise CorruptCheckpointError(
            f"{entry_name(record)} declares {record.size} bytes but takes {record.packed}"
        )


def content_start(read: Read, record: Record) -> int:
    """Check a record's header, and return the offset of what follows it."""
    check_readable(record)
    start = record.start
    if record.header == COUNT_HEADER:
        count = int.from_bytes(read(start, 8), "little")
        if count != record.elements:
            raise CorruptCheckpointError(
                f"{entry_name(record)} holds {count} elements, but the pickle says "
                f"{record.elements}"
            )
        start += 8
    elif record.header == ZIP_HEADER:
        header = read(start, LOCAL_SIZE + len(record.name))
        signature, method, name_length, extra_length = _LOCAL.unpack_from(header)
        if signature != magic.ZIP or method != record.method:
            raise CorruptCheckpointError(f"the local header of {entry_name(record)} is damaged")
        if name_length != len(record.name) or header[LOCAL_SIZE:] != record.name:
            raise CorruptCheckpointError(
                f"the local and central names of {entry_name(record)} differ "
                f"({quote(header[LOCAL_SIZE:][:name_length])}), so the ZIP is ambiguous"
            )
        start += len(header) + extra_length
    if start + record.packed > record.end:
        raise CorruptCheckpointError(f"{entry_name(record)} overlaps what follows it")
    return start


def inflate_record(read: Read, record: Record, start: int) -> Iterator[bytes]:
    """Yield the content of a deflated record from `start`: exactly its declared length."""
    what = f"the deflate stream of {entry_name(record)}"
    total = 0
    for chunk in Stream(Decompressor("deflate", what=what), read, start, start + record.packed):
        total += len(chunk)
        if total > record.size:
            break
        yield chunk
    if total != record.size:
        raise CorruptCheckpointError(f"{what} does not hold the {record.size} bytes declared")


def check_crc(record: Record, found: int) -> None:
    """Raise unless a record has the CRC that was computed, or none, which is written as 0."""
    if record.crc not in (0, found):
        raise CorruptCheckpointError(
            f"{entry_name(record)} fails its CRC check (stored {record.crc:08x}, computed "
            f"{found:08x}); download or copy the file again"
        )


def chunks(
    record: Record,
    pulse: Callable[[float], None] | None = None,
    crc32: Callable[[bytes, int], int] = zlib.crc32,
) -> Iterator[bytes]:
    """Yield a record's content in blocks, calling `pulse` for each, and then check its CRC."""
    read = record.source.read
    start = content_start(read, record)
    if record.method == DEFLATED:
        blocks = inflate_record(read, record, start)
    else:
        end = start + record.size
        blocks = (read(at, min(_BLOCK, end - at)) for at in range(start, end, _BLOCK))
    crc = 0
    for block in blocks:
        crc = crc32(block, crc)
        if pulse:
            pulse(0)
        yield block
    check_crc(record, crc)


def entry_name(record: Record) -> str:
    """Return a record's name for a message."""
    return "data inside the pickle" if record.header == INLINE else f"entry {quote(record.name)}"
