"""One record's content, read outside any plan."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from .._backends.protocol import Backend
from .._io.sources import spool
from .._model.inflate import check_crc, inflate_record
from .._model.records import DEFLATED, Record, bare_record

_BLOCK = 1 << 20
#: Called between blocks, and stops the work by raising.
Pulse: TypeAlias = Callable[[float], None] | None


def chunks(backend: Backend, record: Record, pulse: Pulse = None) -> Iterator[bytes]:
    """A record's content in blocks. The CRC is checked after the last."""
    start, read = backend.content_start(record), record.source.read
    end = start + record.size
    blocks = (
        inflate_record(read, record, start)
        if record.method == DEFLATED
        else (read(at, min(_BLOCK, end - at)) for at in range(start, end, _BLOCK))
    )
    crc = 0
    for block in blocks:
        crc = backend.crc32(block, crc)
        if pulse:
            pulse(0)
        yield block
    check_crc(record, crc)


def unpacked(backend: Backend, record: Record, pulse: Pulse = None) -> Record:
    """The same content as a bare record: in place, or inflated into a temporary source."""
    if record.method == DEFLATED:
        return bare_record(spool(chunks(backend, record, pulse)), record.name, 0, record.size)
    return bare_record(record.source, record.name, backend.content_start(record), record.size)
