"""Where ZIPs end, and what can be saved from those that the loader's reader refuses."""

import itertools
import struct
import zlib
from collections.abc import Iterator

import numpy as np

from ..._base.errors import CorruptCheckpointError
from ..._table.columns import Tensors
from ..._table.records import DEFLATED, Record
from . import signatures
from .compression import Unpacked
from .spans import Span, Work, spooled

_END = b"PK\x05\x06"
_END_SIZE, _ZIP64_SIZE, _LOCATOR_SIZE = 22, 56, 20
_LONGEST_TAIL = _END_SIZE + 0xFFFF
_LOCAL = struct.Struct("<8xH16xHH")
_LONGEST_DESCRIPTOR = 24
_HEADER_WINDOW = 64 << 10
BZIP2, LZMA = 12, 14


def _ending_at(span: Span, at: int, work: Work) -> Span | None:
    """The ZIP whose end record is here. It may claim to start before the range does."""
    record = span.read(at, _END_SIZE)
    if len(record) < _END_SIZE:
        return None
    size, offset, comment = struct.unpack_from("<IIH", record, 12)
    end, wide = at + _END_SIZE + comment, at - _ZIP64_SIZE - _LOCATOR_SIZE
    if wide >= span.start and (record := span.read(wide, _ZIP64_SIZE)).startswith(b"PK\x06\x06"):
        (size, offset), at = struct.unpack_from("<QQ", record, 40), wide
    if not 0 < size <= at - span.start or span.read(at - size, 4) != b"PK\x01\x02":
        return None
    work.step(size // 8)  # for listing it
    return Span(span.source, at - size - offset, min(end, span.end))


def last(span: Span, work: Work) -> Span | None:
    """The ZIP that a reader who starts from the end would find."""
    start = max(span.start, span.end - _LONGEST_TAIL)
    at = span.read(start, _LONGEST_TAIL).rfind(_END)
    return _ending_at(span, start + at, work) if at >= 0 else None


def first(span: Span, work: Work) -> Span | None:
    """The ZIP at the start of a range, whatever follows it."""
    found = (_ending_at(span, at, work) for at in span.find_all(_END, work))
    return next((zip for zip in found if zip and zip.start == span.start), None)


def salvaged(span: Span, at: int, work: Work) -> tuple[str, Span, bool]:
    """The name and content behind a local header, and whether the content's end is known."""
    method, name_size, extra_size = _LOCAL.unpack(span.read(at, _LOCAL.size).ljust(_LOCAL.size))
    name = span.read(at + _LOCAL.size, name_size).decode("utf-8", "replace")
    work.step(64 + name_size)
    content = span.part(at + _LOCAL.size + name_size + extra_size)
    if method == DEFLATED:
        return name, Unpacked("deflate", content, work).content, True
    return name, content, False


def unlisted(span: Span, records: Tensors) -> list[Span]:
    """Return the ranges between records that the directory does not account for."""
    ends = records.start + _LOCAL.size + (records.name_end - records.name_start) + records.packed
    # Only a local header gives the length of its extra field, which may fill the room.
    roomy = np.flatnonzero(records.end - ends > _LONGEST_DESCRIPTOR)
    roomy = roomy[np.argsort(records.start[roomy])]
    windows = records.start[roomy] // _HEADER_WINDOW
    for group in np.split(roomy, np.flatnonzero(np.diff(windows)) + 1) if len(roomy) else ():
        fields = records.start[group] + _LOCAL.size - 2
        first = int(fields[0])
        block = np.frombuffer(span.read(first, int(fields[-1]) + 2 - first), np.uint8)
        ends[group] += block[fields - first] + 256 * block[fields - first + 1].astype(np.int64)
    gaps = np.flatnonzero(records.end - ends > _LONGEST_DESCRIPTOR)
    return [span.part(int(ends[at]), int(records.end[at])) for at in gaps]


def unpacked(span: Span, record: Record, work: Work) -> Span:
    """Return the content of a record under bzip2 or LZMA, which the backends do not read."""
    _, name_size, extra_size = _LOCAL.unpack(span.read(record.start, _LOCAL.size))
    start = record.start + _LOCAL.size + name_size + extra_size
    packed = span.part(start, start + record.packed)
    if record.method == LZMA:
        # The .lzma format has the same five bytes of settings, then a size that may be unknown.
        header = packed.read(start + 4, 5) + b"\xff" * 8
        rest = (block for _, block in packed.part(start + 9).blocks(work))
        packed = spooled(itertools.chain([header], rest), work)
    content = Unpacked("lzma" if record.method == LZMA else "bzip2", packed, work).content
    crc = 0
    for _, block in content.blocks(work):
        crc = zlib.crc32(block, crc)
    if (content.size, crc) != (record.size, record.crc):
        raise CorruptCheckpointError("its compressed data is damaged")
    return content


def local_headers(span: Span, work: Work) -> Iterator[int]:
    return span.find_all(signatures.ZIP, work)
