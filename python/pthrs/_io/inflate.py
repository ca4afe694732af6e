"""Deflate and gzip streams, inflated a block at a time."""

import zlib
from collections.abc import Callable, Iterator

from .._base.errors import CorruptCheckpointError

BLOCK = 1 << 20
# A stream's first read is small, so that many tiny streams in a row cost linear time.
FIRST_BLOCK = 4 << 10


class Stream:
    """One compressed stream. After iterating, `position` is where it ended."""

    def __init__(
        self, read: Callable[[int, int], bytes], start: int, end: int, window: int, what: str
    ) -> None:
        self._read, self._end, self._window, self._what = read, end, window, what
        self.position = start

    def __iter__(self) -> Iterator[bytes]:
        inflater, block = zlib.decompressobj(self._window), FIRST_BLOCK
        while not inflater.eof:
            data = inflater.unconsumed_tail
            if not data:
                data = self._read(self.position, min(block, self._end - self.position))
                self.position, block = self.position + len(data), min(block * 4, BLOCK)
            try:
                chunk = inflater.decompress(data, BLOCK)
            except zlib.error as error:
                cause = "fails its CRC" if "data check" in str(error) else f"is damaged ({error})"
                raise CorruptCheckpointError(f"{self._what} {cause}") from None
            if chunk:
                yield chunk
            elif not data and not inflater.eof:
                raise CorruptCheckpointError(f"{self._what} is truncated")
        self.position -= len(inflater.unused_data)
