"""One record's content, read outside any plan."""

from __future__ import annotations

from collections.abc import Iterator

from .._backends.protocol import Backend
from .._base.errors import CheckpointError
from .._io.sources import spool
from .._model.inflate import check_crc, inflate_record
from .._model.records import DEFLATED, Record, bare_record

_BLOCK = 1 << 20


def content_start(backend: Backend, record: Record) -> int:
    """Where a record's content starts in its source."""
    (start,) = backend.locate(record.source, [record])
    if isinstance(start, CheckpointError):
        raise start
    return start


def chunks(backend: Backend, record: Record, *, check: bool = True) -> Iterator[bytes]:
    """A record's content in blocks. The CRC is checked after the last."""
    start, read = content_start(backend, record), record.source.read
    end = start + record.size
    blocks = (
        inflate_record(read, record, start)
        if record.method == DEFLATED
        else (read(at, min(_BLOCK, end - at)) for at in range(start, end, _BLOCK))
    )
    crc = 0
    for block in blocks:
        crc = backend.crc32(block, crc)
        yield block
    if check:
        check_crc(record, crc)


def unpacked(backend: Backend, record: Record, *, check: bool = True) -> Record:
    """The same content as a bare record: in place, or inflated into a temporary source."""
    if record.method == DEFLATED:
        return bare_record(spool(chunks(backend, record, check=check)), record.name, 0, record.size)
    return bare_record(record.source, record.name, content_start(backend, record), record.size)
