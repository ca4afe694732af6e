"""Deflate and gzip streams, inflated a block at a time."""

import itertools
import zlib
from collections.abc import Callable, Iterator

from .._base.errors import CorruptCheckpointError
from .sources import Source

_BLOCK = 1 << 20
GZIP_MAGIC = b"\x1f\x8b"
_GZIP_WINDOW = 16 + zlib.MAX_WBITS
# A stream's first read is small, so that many tiny streams in a row cost linear time.
_FIRST_BLOCK = 4 << 10
_CHUNKS_SAMPLED = 8


class Stream:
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


def inflate_gzip(source: Source, start: int, end: int) -> Iterator[bytes]:
    """The content of one or more gzip members in a row."""
    while start < end and source.read(start, min(2, end - start)) == GZIP_MAGIC:
        stream = Stream(source.read, start, end, _GZIP_WINDOW, "the gzip stream")
        yield from stream
        start = stream.position


def gzip_may_exceed(source: Source, start: int, end: int, limit: int) -> bool:
    """Whether a gzip stream starts out inflating so fast that it could pass a limit."""
    stream = Stream(source.read, start, end, _GZIP_WINDOW, "the gzip stream")
    produced = sum(map(len, itertools.islice(stream, _CHUNKS_SAMPLED)))
    return produced * (end - start) > limit * (stream.position - start)
