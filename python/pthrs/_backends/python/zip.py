"""A ZIP's central directory, with ZIP64, refusing what two readers could read differently.

`zipfile` will not do: it opens the inner ZIP of a truncated file and the last of two
concatenated ones, and rejects names that are not UTF-8.
"""

from __future__ import annotations

import struct

from ..._base.errors import CorruptCheckpointError, UnsupportedError, quote
from ..._base.limits import Budget, Cost
from ..._io.sources import Source
from ..._table.records import ENCRYPTED, ZIP_HEADER, Record
from .record import LOCAL_SIGNATURE, LOCAL_SIZE

_END = struct.Struct("<4sHHHHIIH")
_END64 = struct.Struct("<4sQHHIIQQQQ")
_LOCATOR = struct.Struct("<4sIQI")
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_END_SIGNATURE = b"PK\x05\x06"
_LONGEST_TAIL = _END64.size + _LOCATOR.size + _END.size + 0xFFFF
_OVERFLOWED = 0xFFFFFFFF


def list_records(source: Source, start: int, end: int, memory: Budget) -> list[Record]:
    """The records of the ZIP that fills a range, in the directory's order."""
    offset, size, count = _find_directory(source, start, end)
    memory.spend(size * Cost.DIRECTORY_BYTE)
    directory = source.read(start + offset, size)
    records, position = [], 0
    while position < size:
        record, position = _entry(source, start, directory, position)
        records.append(record)
    # Writers without ZIP64 let the count wrap.
    if (len(records) - count) & 0xFFFF:
        raise _damaged(f"it lists {len(records)} entries, not the {count} declared")

    limit = start + offset
    for index in sorted(range(len(records)), key=lambda i: records[i].start)[::-1]:
        record = records[index]
        if record.start + LOCAL_SIZE + len(record.name) + record.packed > limit:
            raise CorruptCheckpointError(
                f"entry {quote(record.name)} overlaps what follows it, so the ZIP is ambiguous"
            )
        records[index], limit = record._replace(end=limit), record.start
    if limit != start:
        raise _concatenated()
    return records


def _damaged(how: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"the ZIP's central directory is damaged: {how}")


def _truncated() -> CorruptCheckpointError:
    return CorruptCheckpointError(
        "the ZIP is truncated or its end is damaged: it has no end record of its own; "
        "download or copy it again"
    )


def _concatenated() -> CorruptCheckpointError:
    return CorruptCheckpointError(
        "the file holds concatenated ZIPs, or data that its directory does not list, so it is "
        "ambiguous; save each checkpoint to a file of its own"
    )


def _find_directory(source: Source, start: int, end: int) -> tuple[int, int, int]:
    """The directory's offset, size and number of entries."""
    base = max(0, end - start - _LONGEST_TAIL)
    tail = source.read(start + base, end - start - base)
    at = tail.rfind(_END_SIGNATURE)
    if at < 0 or at + _END.size > len(tail):
        raise _truncated()
    _, disk, _, _, count, size, offset, comment = _END.unpack_from(tail, at)
    after = at + _END.size + comment
    if after > len(tail):
        raise _truncated()
    if tail.startswith(LOCAL_SIGNATURE, after):
        raise _concatenated()

    at64 = at - _LOCATOR.size - _END64.size
    pointer = None
    if at64 >= 0 and tail.startswith(b"PK\x06\x07", at - _LOCATOR.size):
        pointer = _LOCATOR.unpack_from(tail, at - _LOCATOR.size)[2]
        signature, _, _, _, disk, _, _, count, size64, offset64 = _END64.unpack_from(tail, at64)
        if signature != b"PK\x06\x06":
            raise _damaged("its ZIP64 end record is missing")
        if size not in (size64, _OVERFLOWED) or offset not in (offset64, _OVERFLOWED):
            raise _damaged("its two end records disagree")
        at, size, offset = at64, size64, offset64
    if disk:
        raise UnsupportedError("the ZIP is one part of a split archive; join the parts first")

    # An end record whose directory ends elsewhere belongs to a ZIP that starts later in the file.
    shift = base + at - size - offset
    if shift < 0:
        raise _damaged("it runs past its end record")
    if shift >= _END.size and source.read(start + shift - _END.size, 4) == _END_SIGNATURE:
        raise _concatenated()
    if shift:
        raise _truncated()
    if pointer not in (None, base + at):
        raise _damaged("its ZIP64 locator points elsewhere")
    return offset, size, count


def _entry(source: Source, start: int, directory: bytes, position: int) -> tuple[Record, int]:
    name_at = position + _ENTRY.size
    if name_at > len(directory):
        raise _damaged("an entry is cut off")
    signature, flags, method, crc, packed, size, *lengths, offset = _ENTRY.unpack_from(
        directory, position
    )
    after = name_at + sum(lengths)
    if signature != b"PK\x01\x02" or after > len(directory):
        raise _damaged(f"no whole entry starts at its byte {position}")
    extra_at = name_at + lengths[0]
    if _OVERFLOWED in (size, packed, offset):
        wide = _zip64_values(directory[extra_at : extra_at + lengths[1]])
        if len(wide) < (size, packed, offset).count(_OVERFLOWED):
            raise _damaged("an entry lacks its ZIP64 sizes")
        size, packed, offset = (
            wide.pop(0) if value == _OVERFLOWED else value for value in (size, packed, offset)
        )
    method = ENCRYPTED if flags & 1 else method
    name = directory[name_at:extra_at]
    return Record(source, name, start + offset, 0, size, packed, ZIP_HEADER, method, crc), after


def _zip64_values(extra: bytes) -> list[int]:
    at = 0
    while at + 4 <= len(extra):
        tag, length = struct.unpack_from("<HH", extra, at)
        if tag == 1:
            field = extra[at + 4 : at + 4 + length]
            return list(struct.unpack_from(f"<{len(field) // 8}Q", field))
        at += 4 + length
    return []
