"""Fetching ranges of remote files ahead of one thread that reads them, mostly in order."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ..sources import cut_short
from .pool import MOST_QUEUED, MOST_REQUESTS, Task, ThreadPool
from .source import LARGEST_REQUEST, Chunks, Extent, RemoteSource

#: What may be on its way, or waiting to be read.
MOST_AHEAD = MOST_REQUESTS * LARGEST_REQUEST


class Range(NamedTuple):
    """Bytes of the file at this position in a list of files."""

    file: int
    start: int
    end: int


def range_reader(
    files: Sequence[RemoteSource], ranges: Sequence[Range], concurrent: bool
) -> "RangeReader":
    """Return a reader that is quick for reads that follow `ranges`, which are sorted and apart."""
    if concurrent and len(requests := list(_split(ranges, files))) > 1:
        return _ConcurrentReader(files, requests)
    return _SequentialReader(files, ranges)


def _split(ranges: Sequence[Range], files: Sequence[RemoteSource]) -> Iterator[Range]:
    """Yield requests of even size, with one for each thread if there are the bytes for that."""
    share = sum(end - start for _, start, end in ranges) // MOST_REQUESTS
    for file, start, end in ranges:
        source = files[file]
        length = end - start
        count = max(length // max(share, source.least_request), math.ceil(length / LARGEST_REQUEST))
        cuts = [start + length * number // count for number in range(1, count)]
        aligned = [max(start, cut - cut % source.grain) for cut in cuts]
        for low, high in pairwise([start, *aligned, end]):
            if low < high:
                yield Range(file, low, high)


class RangeReader:
    """Serves any read of its files. Subclasses give `_bytes_from` and `close`."""

    def __init__(self, files: Sequence[RemoteSource], ranges: Sequence[Range]) -> None:
        self._files = files
        self._ranges = ranges
        self._ends = [(span.file, span.end) for span in ranges]

    def read(self, file: int, offset: int, length: int) -> bytes:
        end = offset + length
        if end > self._files[file].size:
            raise cut_short(end)
        parts: list[bytes | memoryview] = []
        while offset < end:
            index = bisect_right(self._ends, (file, offset))
            if index == len(self._ranges) or self._ranges[index][:2] > (file, offset):
                parts.append(self._files[file].read(offset, end - offset))
                break
            part = self._bytes_from(index, offset)[: end - offset]
            offset += len(part)
            # The next step may reuse the buffer behind it.
            parts.append(bytes(part))
        return b"".join(parts)

    def _bytes_from(self, index: int, offset: int) -> memoryview:
        """Return some bytes from an offset in the range with this index."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class _SequentialReader(RangeReader):
    """Makes one request for each range, when its turn comes."""

    def __init__(self, files: Sequence[RemoteSource], ranges: Sequence[Range]) -> None:
        super().__init__(files, ranges)
        self._chunks: Chunks | None = None
        self._index = -1
        self._position = 0
        # Views that overlap make an engine step back a little.
        self._recent: deque[tuple[int, Extent]] = deque(maxlen=2)

    def _bytes_from(self, index: int, offset: int) -> memoryview:
        for kept_index, kept in self._recent:
            if kept_index == index and kept.start <= offset < kept.end:
                return memoryview(kept.data)[offset - kept.start :]
        is_near = index == self._index and 0 <= offset - self._position <= LARGEST_REQUEST
        if self._chunks is None or not is_near:
            self.close()
            span = self._ranges[index]
            self._chunks = self._files[span.file].stream(offset, span.end)
            self._index = index
            self._position = offset
        try:
            while self._position <= offset:
                extent = Extent(self._position, next(self._chunks))
                self._position = extent.end
        except BaseException:
            self.close()  # The engine may go on to another record.
            raise
        self._recent.append((index, extent))
        return memoryview(extent.data)[offset - extent.start :]

    def close(self) -> None:
        if self._chunks is not None:
            self._chunks.close()
        self._chunks = None


class _Download(NamedTuple):
    buffer: memoryview
    task: Task[None]


class _ConcurrentReader(RangeReader):
    """Keeps a window of requests under way on a pool, each into a buffer of its own."""

    def __init__(self, files: Sequence[RemoteSource], ranges: Sequence[Range]) -> None:
        super().__init__(files, ranges)
        self._pool = ThreadPool()
        self._bytes_before = [0, *accumulate(span.end - span.start for span in ranges)]
        self._downloads: dict[int, _Download] = {}
        # Fresh memory costs more than the copy that fills it.
        self._spare_buffers: list[memoryview] = []
        self._index = -1
        self._depth = MOST_QUEUED

    def _bytes_from(self, index: int, offset: int) -> memoryview:
        if index != self._index:
            self._move_window(index)
        download = self._downloads[index]
        download.task.result()
        span = self._ranges[index]
        return download.buffer[offset - span.start : span.end - span.start]

    def _move_window(self, index: int) -> None:
        # A reader that has turned back may do so again at once, so little is asked for at first.
        is_lost = index < self._index and index not in self._downloads
        self._depth = 1 if is_lost else min(self._depth + 1, MOST_QUEUED)
        self._index = index
        position = self._bytes_before[index]
        stop = max(bisect_right(self._bytes_before, position + MOST_AHEAD) - 1, index + 1)
        # Views that overlap make an engine step back a little.
        first = bisect_right(self._bytes_before, position - LARGEST_REQUEST) - 1
        first = max(first, index - MOST_QUEUED)
        for outside in [other for other in self._downloads if not first <= other < stop]:
            download = self._downloads.pop(outside)
            download.task.cancelled.set()
            if download.task.finished.is_set():
                self._spare_buffers.append(download.buffer)
        for wanted in range(index, min(stop, index + self._depth)):
            if wanted not in self._downloads:
                self._downloads[wanted] = self._start(self._ranges[wanted])

    def _start(self, span: Range) -> _Download:
        length = span.end - span.start
        buffer = self._spare_buffers.pop() if self._spare_buffers else memoryview(b"")
        if not length <= len(buffer) <= 2 * length:
            buffer = np.empty(length, np.uint8).data
        fetch = partial(self._files[span.file].stream_into, span.start, buffer[:length])
        return _Download(buffer, self._pool.submit(fetch))

    def close(self) -> None:
        self._pool.close()
        self._downloads.clear()
        self._spare_buffers.clear()
