"""Deflate and gzip streams, inflated a block at a time."""

import itertools
import zlib
from collections.abc import Callable, Iterator

from .._base.errors import CorruptCheckpointError
from .._io.sources import Source
from .records import Record, entry_name

_BLOCK = 1 << 20
GZIP_MAGIC = b"\x1f\x8b"
_GZIP_WINDOW = 16 + zlib.MAX_WBITS
# A stream's first read is small, so that many tiny streams in a row cost linear time.
_FIRST_BLOCK = 4 << 10
_CHUNKS_SAMPLED = 8


class _Stream:
    """One compressed stream. After iterating, `position` is where it ended."""

    def __init__(
        self, read: Callable[[int, int], bytes], start: int, end: int, window: int, what: str
    ) -> None:
        self._read, self._end, self._window, self._what = read, end, window, what
        self.position = start

    def __iter__(self) -> Iterator[bytes]:
        inflater, block = zlib.decompressobj(self._window), _FIRST_BLOCK
        while not inflater.eof:
            data = inflater.unconsumed_tail
            if not data:
                data = self._read(self.position, min(block, self._end - self.position))
                self.position, block = self.position + len(data), min(block * 4, _BLOCK)
            try:
                chunk = inflater.decompress(data, _BLOCK)
            except zlib.error as error:
                cause = "fails its CRC" if "data check" in str(error) else f"is damaged ({error})"
                raise CorruptCheckpointError(f"{self._what} {cause}") from None
            if chunk:
                yield chunk
            elif not data and not inflater.eof:
                raise CorruptCheckpointError(f"{self._what} is truncated")
        self.position -= len(inflater.unused_data)


def inflate_record(
    read: Callable[[int, int], bytes], record: Record, start: int
) -> Iterator[bytes]:
    """The content of a deflated record that starts at `start`: exactly its declared length."""
    what = f"the deflate stream of {entry_name(record)}"
    total = 0
    for chunk in _Stream(read, start, start + record.packed, -zlib.MAX_WBITS, what):
        total += len(chunk)
        if total > record.size:
            break
        yield chunk
    if total != record.size:
        raise CorruptCheckpointError(f"{what} does not hold the {record.size} bytes declared")


def inflate_gzip(source: Source, start: int, end: int) -> Iterator[bytes]:
    """The content of one or more gzip members in a row."""
    while start < end and source.read(start, min(2, end - start)) == GZIP_MAGIC:
        stream = _Stream(source.read, start, end, _GZIP_WINDOW, "the gzip stream")
        yield from stream
        start = stream.position


def gzip_may_exceed(source: Source, start: int, end: int, limit: int) -> bool:
    """Whether a gzip stream starts out inflating so fast that it could pass a limit."""
    stream = _Stream(source.read, start, end, _GZIP_WINDOW, "the gzip stream")
    produced = sum(map(len, itertools.islice(stream, _CHUNKS_SAMPLED)))
    return produced * (end - start) > limit * (stream.position - start)


def check_crc(record: Record, found: int) -> None:
    if record.crc not in (0, found):
        raise CorruptCheckpointError(
            f"{entry_name(record)} fails its CRC check (stored {record.crc:08x}, computed "
            f"{found:08x}); download or copy the file again"
        )
