"""Ranges of remote files for one thread that reads them in order, fetched ahead of it."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from ..sources import cut_short
from .lanes import MOST_QUEUED, MOST_REQUESTS, Job, Lanes
from .source import LARGEST_REQUEST, Chunks, Extent, RemoteSource

#: What may be on its way, or waiting to be read.
MOST_AHEAD = MOST_REQUESTS * LARGEST_REQUEST
# Views that overlap make an engine step back a little.
_CHUNKS_KEPT = 2

#: A file's position among a feed's, and an offset in it.
Place = tuple[float, int]


class Range(NamedTuple):
    file: int
    start: int
    end: int


def _cut(ranges: Sequence[Range], files: Sequence[RemoteSource]) -> Iterator[Range]:
    """Into requests of even size, with one for each lane if there are the bytes for that."""
    share = sum(end - start for _, start, end in ranges) // MOST_REQUESTS
    for file, start, end in ranges:
        source, length = files[file], end - start
        count = max(length // max(share, source.least_request), math.ceil(length / LARGEST_REQUEST))
        cuts = (start + length * number // count for number in range(1, count))
        bounds = start, *(max(start, cut - cut % source.grain) for cut in cuts), end
        yield from (Range(file, low, high) for low, high in pairwise(bounds) if low < high)


class _Request:
    """What is left of a range. Unless a lane has it, it is asked for when it is read."""

    def __init__(self, source: RemoteSource, span: Range) -> None:
        self._source, (self.file, self.at, self.end) = source, span
        self._chunks: Chunks | Job[bytes] | None = None
        self.has_lane = False

    def start(self, lanes: Lanes) -> None:
        self._chunks, self.has_lane = Job(self._source.stream(self.at, self.end)), True
        lanes.start(self._chunks)

    def reach(self, offset: int) -> Extent:
        """The chunk that holds an offset. Those before it are lost."""
        if self._chunks is None or offset - self.at > LARGEST_REQUEST:
            self.close()
            self.at, self._chunks = offset, self._source.stream(offset, self.end)
        try:
            while (extent := Extent(self.at, next(self._chunks))).end <= offset:
                self.at = extent.end
        except BaseException:
            # The engine may go on to another record.
            self.close()
            raise
        self.at = extent.end
        return extent

    def close(self) -> None:
        if self._chunks is not None:
            self._chunks.close()
        self._chunks, self.has_lane = None, False


class _Pass:
    """One way through some ranges, which never turns back.

    It starts by asking for `depth` of them, and goes one deeper for each that it passes.
    """

    def __init__(
        self,
        files: Sequence[RemoteSource],
        ranges: Iterator[Range],
        lanes: Lanes | None,
        depth: int,
    ) -> None:
        self._files, self._ranges, self._lanes, self._depth = files, ranges, lanes, depth
        self._next = next(ranges, None)
        self._asked: deque[_Request] = deque()

    def place(self) -> Place:
        """Where its next byte is."""
        if self._asked:
            return self._asked[0].file, self._asked[0].at
        return self._next[:2] if self._next else (math.inf, 0)

    def reach(self, file: int, offset: int) -> Extent | None:
        """The chunk that holds a byte, if that is still to come."""
        asked, wanted = self._asked, (file, offset)
        while asked and (asked[0].file, asked[0].end) <= wanted:
            asked.popleft().close()
            self._depth += 1
        while self._next and (self._next.file, self._next.end) <= wanted:
            self._next = next(self._ranges, None)
        self._ask()
        return asked[0].reach(offset) if self.place() <= wanted else None

    def _ask(self) -> None:
        asked, most = self._asked, min(self._depth, MOST_QUEUED) if self._lanes else 1
        room = MOST_AHEAD - sum(request.end - request.at for request in asked)
        while (span := self._next) and len(asked) < most:
            if (room := room - (span.end - span.start)) < 0 and asked:
                break
            asked.append(_Request(self._files[span.file], span))
            self._next = next(self._ranges, None)
            if self._lanes:
                asked[-1].start(self._lanes)

    def pause(self) -> None:
        """Leave no response open that only the reader would drain."""
        if self._asked and not self._asked[0].has_lane:
            self._asked[0].close()

    def close(self) -> None:
        for request in self._asked:
            request.close()


class Feed:
    """Serves any read, but is quick for those that follow `ranges`, which are in order and apart.

    Unless it may fetch `side_by_side`, each range is one request, made when its turn comes.
    """

    def __init__(
        self, files: Sequence[RemoteSource], ranges: Sequence[Range], side_by_side: bool
    ) -> None:
        self._files, self._ranges = files, list(_cut(ranges, files) if side_by_side else ranges)
        self._lanes = Lanes() if side_by_side and len(self._ranges) > 1 else None
        self._main = _Pass(files, iter(self._ranges), self._lanes, MOST_QUEUED)
        #: Over what the main pass has left behind, and is read again.
        self._second = _Pass(files, iter(()), None, 0)
        self._recent: deque[tuple[int, Extent]] = deque(maxlen=_CHUNKS_KEPT)

    def read(self, file: int, offset: int, length: int) -> bytes:
        end, parts = offset + length, list[bytes | memoryview]()
        if end > self._files[file].size:
            raise cut_short(end)
        while offset < end:
            start, data = self._chunk(file, offset, end)
            whole = start == offset and len(data) <= end - offset
            parts.append(data if whole else memoryview(data)[offset - start : end - start])
            offset += len(parts[-1])
        return b"".join(parts)

    def _chunk(self, file: int, offset: int, end: int) -> Extent:
        """Some bytes that include the first of a read."""
        for own, kept in self._recent:
            if own == file and kept.start <= offset < kept.end:
                return kept
        if self._main.place() <= (file, offset):
            self._second.close()
        extent = self._main.reach(file, offset)
        if extent is None:
            self._main.pause()
            extent = self._second.reach(file, offset) or self._again(file, offset, end)
        self._recent.append((file, extent))
        return extent

    def _again(self, file: int, offset: int, end: int) -> Extent:
        self._second.close()
        # Since the reader may turn back again at once, this asks for little ahead at first.
        self._second = _Pass(self._files, self._behind(file, offset, end), self._lanes, 1)
        extent = self._second.reach(file, offset)
        assert extent is not None
        return extent

    def _behind(self, file: int, offset: int, end: int) -> Iterator[Range]:
        """The ranges from a read on that the main pass will not bring, or else the read itself."""
        ranges, place = self._ranges, self._main.place()
        stop = place[1] if place[0] == file else self._files[file].size
        first = bisect_right(ranges, (file, offset), key=lambda span: (span.file, span.end))
        later = (ranges[at] for at in range(first, len(ranges)))
        own = takewhile(lambda span: span.file == file and span.start < stop, later)
        span = next(own, None)
        if span is None or offset < span.start:
            yield Range(file, offset, min(end, span.start if span else stop))
        while span:
            yield Range(file, max(span.start, offset), min(span.end, stop))
            span = next(own, None)

    def close(self) -> None:
        self._main.close()
        self._second.close()
        if self._lanes:
            self._lanes.close()
