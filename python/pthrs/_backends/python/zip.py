"""A ZIP's central directory, with ZIP64, refusing what two readers could read differently.

`zipfile` will not do: it opens the inner ZIP of a truncated file and the last of two
concatenated ones, and rejects names that are not UTF-8.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from ..._base.errors import CorruptCheckpointError, UnsupportedError, quote
from ..._base.limits import Budget, Cost
from ..._io import magic
from ..._io.sources import Source
from ..._table.records import ENCRYPTED, ZIP_HEADER, Record
from .record import LOCAL_SIZE

# The fields that are read, of the end record and its ZIP64 form: signature, disk, number of
# entries, and the directory's size and offset. The first also has the length of its comment.
_END = struct.Struct("<4sH4xHIIH")
_END64 = struct.Struct("<4s12xI12xQQQ")
# The offset of the ZIP64 end record.
_LOCATOR = struct.Struct("<8xQ4x")
# Signature, flags, method, CRC, packed size, size, the lengths of three fields, and offset.
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_ENTRY_SIGNATURE = b"PK\x01\x02"
_END64_SIGNATURE = b"PK\x06\x06"
_LOCATOR_SIGNATURE = b"PK\x06\x07"
_LONGEST_TAIL = _END64.size + _LOCATOR.size + _END.size + 0xFFFF
# A field with this value has its true one in a ZIP64 field.
_OVERFLOWED = 0xFFFFFFFF
_ZIP64_TAG = 1
_ENCRYPTED_FLAG = 1


class _Directory(NamedTuple):
    """Where the central directory is, from the ZIP's start, and how many entries it declares."""

    offset: int
    size: int
    entries: int


def list_records(source: Source, start: int, end: int, memory: Budget) -> list[Record]:
    """Return the records of the ZIP that fills a range, in the directory's order."""
    directory = _find_directory(source, start, end)
    memory.spend(directory.size * Cost.DIRECTORY_BYTE)
    content = source.read(start + directory.offset, directory.size)
    records = []
    position = 0
    while position < directory.size:
        record, position = _entry(source, start, content, position)
        records.append(record)
    # Writers without ZIP64 let the count wrap.
    if (len(records) - directory.entries) & 0xFFFF:
        raise _damaged(f"it lists {len(records)} entries, not the {directory.entries} declared")

    # From the last record back to the first, each ends where the next one starts.
    in_file_order = sorted(range(len(records)), key=lambda index: records[index].start)
    limit = start + directory.offset
    for index in reversed(in_file_order):
        record = records[index]
        if record.start + LOCAL_SIZE + len(record.name) + record.packed > limit:
            raise CorruptCheckpointError(
                f"entry {quote(record.name)} overlaps what follows it, so the ZIP is ambiguous"
            )
        records[index] = record._replace(end=limit)
        limit = record.start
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


def _find_directory(source: Source, start: int, end: int) -> _Directory:
    """Find the directory from the end record, and from the ZIP64 one if there is that."""
    base = max(0, end - start - _LONGEST_TAIL)
    tail = source.read(start + base, end - start - base)
    at = tail.rfind(magic.ZIP_END)
    if at < 0 or at + _END.size > len(tail):
        raise _truncated()
    _, disk, count, size, offset, comment = _END.unpack_from(tail, at)
    after = at + _END.size + comment
    if after > len(tail):
        raise _truncated()
    if tail.startswith(magic.ZIP, after):
        raise _concatenated()

    at64 = at - _LOCATOR.size - _END64.size
    pointer = None
    if at64 >= 0 and tail.startswith(_LOCATOR_SIGNATURE, at - _LOCATOR.size):
        (pointer,) = _LOCATOR.unpack_from(tail, at - _LOCATOR.size)
        signature, disk, count, size64, offset64 = _END64.unpack_from(tail, at64)
        if signature != _END64_SIGNATURE:
            raise _damaged("its ZIP64 end record is missing")
        if size not in (size64, _OVERFLOWED) or offset not in (offset64, _OVERFLOWED):
            raise _damaged("its two end records disagree")
        at = at64
        size = size64
        offset = offset64
    if disk:
        raise UnsupportedError("the ZIP is one part of a split archive; join the parts first")

    # An end record whose directory ends elsewhere belongs to a ZIP that starts later in the file.
    shift = base + at - size - offset
    if shift < 0:
        raise _damaged("it runs past its end record")
    if shift >= _END.size and source.read(start + shift - _END.size, 4) == magic.ZIP_END:
        raise _concatenated()
    if shift:
        raise _truncated()
    if pointer not in (None, base + at):
        raise _damaged("its ZIP64 locator points elsewhere")
    return _Directory(offset, size, count)


def _entry(source: Source, start: int, directory: bytes, position: int) -> tuple[Record, int]:
    """Return the record at a position in the directory, and the position of the next."""
    name_at = position + _ENTRY.size
    if name_at > len(directory):
        raise _damaged("an entry is cut off")
    fields = _ENTRY.unpack_from(directory, position)
    signature, flags, method, crc, packed, size = fields[:6]
    name_length, extra_length, comment_length, offset = fields[6:]
    extra_at = name_at + name_length
    after = extra_at + extra_length + comment_length
    if signature != _ENTRY_SIGNATURE or after > len(directory):
        raise _damaged(f"no whole entry starts at its byte {position}")
    if _OVERFLOWED in (size, packed, offset):
        wide = _zip64_values(directory[extra_at : extra_at + extra_length])
        if len(wide) < (size, packed, offset).count(_OVERFLOWED):
            raise _damaged("an entry lacks its ZIP64 sizes")
        size, packed, offset = (
            wide.pop(0) if value == _OVERFLOWED else value for value in (size, packed, offset)
        )
    method = ENCRYPTED if flags & _ENCRYPTED_FLAG else method
    name = directory[name_at:extra_at]
    return Record(source, name, start + offset, 0, size, packed, ZIP_HEADER, method, crc), after


def _zip64_values(extra: bytes) -> list[int]:
    """Return the numbers in the ZIP64 field among an entry's extra fields."""
    at = 0
    while at + 4 <= len(extra):
        tag, length = struct.unpack_from("<HH", extra, at)
        if tag == _ZIP64_TAG:
            field = extra[at + 4 : at + 4 + length]
            return list(struct.unpack_from(f"<{len(field) // 8}Q", field))
        at += 4 + length
    return []
