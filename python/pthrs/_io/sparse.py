"""A file that was stored without its holes."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from .sources import Source, cut_short


class SparseSource(Source):
    """Zeros, but for runs of `(offset, length)`, in order, that lie end to end from `start`."""

    def __init__(
        self, stored: Source, start: int, runs: Sequence[tuple[int, int]], size: int
    ) -> None:
        self.size, self._stored, self._runs = size, stored, runs
        self.tuning = stored.tuning._replace(transient=False)
        self._ends = [offset + length for offset, length in runs]
        self._places = list(accumulate((length for _, length in runs), initial=start))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if (end := offset + len(buffer)) > self.size:
            raise cut_short(end)
        buffer[:] = bytes(len(buffer))
        for at in range(bisect_right(self._ends, offset), len(self._runs)):
            if (begin := self._runs[at][0]) >= end:
                break
            low, high = max(begin, offset), min(self._ends[at], end)
            part = buffer[low - offset : high - offset]
            self._stored.read_into(self._places[at] + low - begin, part)

    def check_unchanged(self) -> None:
        self._stored.check_unchanged()
