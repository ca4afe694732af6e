"""Running a plan against remote files, in few requests.

An engine reads a block at a time, which would be a request for every block. So the plan's copies
are first turned into byte ranges, and neighbouring ones into parts. Each part is a source for one
thread, whose reads are served from one response for each range, as it arrives.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from .._base.dtypes import WIDTHS, Array
from .._io.remote.source import MOST_REQUESTS, Chunks, Extent, RemoteSource, copy_from
from .._io.sources import Source
from .._model.columns import Tensors
from .._model.plan import UNCHECKED, Plan
from .._model.records import STORED
from .._model.vectors import grouped, vector

_SMALLEST_PART = 8 << 20
# Views that overlap make an engine step back a little.
_CHUNKS_KEPT = 2
# Threads mostly wait here, so there are more of them than cores.
_REQUESTS_PER_CORE = 4


class _Part(Source):
    """A remote file, of which these ranges are about to be read in order."""

    def __init__(self, source: RemoteSource, starts: list[int], ends: list[int]) -> None:
        self.size, self.source, self.starts, self.ends = source.size, source, starts, ends
        self.tuning = source.tuning._replace(serial=True, transient=True)

    def handle(self) -> Source:
        return _Responses(self)


class _Responses(Source):
    """A part while it is being read. Dropping it closes its response."""

    def __init__(self, part: _Part) -> None:
        self.size, self._part = part.size, part
        self._recent: deque[Extent] = deque(maxlen=_CHUNKS_KEPT)
        self._chunks: Chunks | None = None
        #: What the open response has still to deliver.
        self._coming = range(0)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            if count := copy_from(self._recent, offset, buffer):
                offset, buffer = offset + count, buffer[count:]
                continue
            if self._chunks is None or offset not in self._coming[:_SMALLEST_PART]:
                # The response covers the read, and the rest of the range in which that ends.
                part, end = self._part, offset + len(buffer)
                at = bisect_right(part.starts, end - 1)
                end = max(end, min(part.ends[at - 1], self.size) if at else 0)
                self._chunks, self._coming = part.source.stream(offset, end), range(offset, end)
                self._recent.clear()
            # An error ends the response, and the engine may go on to another record.
            coming, self._coming = self._coming, range(0)
            chunk = next(self._chunks)
            self._recent.append(Extent(coming.start, chunk))
            self._coming = coming[len(chunk) :]


def _runs(copies: Tensors, at: int, gap: int) -> tuple[Array, int]:
    """Where the runs of a sparse view start, counting from the first, and their length."""
    width = length = int(WIDTHS[copies.dtype[at]])
    starts, axes = vector([0]), zip(abs(copies.strides[:, at]), copies.shape[:, at], strict=True)
    for step, count in sorted((int(stride) * width, int(n)) for stride, n in axes if n > 1):
        reach = int(starts[-1]) + length
        if step - reach <= gap and (len(starts) == 1 or step < reach):
            starts, length = starts[:1], reach + step * (count - 1)
        else:
            starts = (step * np.arange(count)[:, None] + starts).reshape(-1)
    return starts, length


def _ranges(copies: Tensors, check: Array, sums: Mapping[int, tuple[int, int]], gap: int) -> Array:
    """A column for each range to be read, in order: its record's start, its own, and its end."""
    (low, high), held, start = copies.spans(), copies.held(), copies.start
    # A header's length is not known until it is read, but it cannot exceed this.
    slack, reached = np.maximum(copies.end - start - copies.packed, 0), 0 * start
    for number, (offset, _) in sums.items():
        reached[copies.record == number] = offset
    whole = copies.method != STORED
    sparse = (high - low - held > gap) & ~whole
    kinds = (
        (whole | (slack > 0), start, np.where(whole, copies.end, start + slack)),
        (~whole & (check != UNCHECKED), start + reached, start + slack + check),
        (~whole & (held > 0) & ~sparse, start + low, start + slack + high),
    )
    found = [np.vstack([start, *ends])[:, wanted] for wanted, *ends in kinds]
    for at in np.flatnonzero(sparse).tolist():
        runs, length = _runs(copies, at, gap)
        runs += start[at] + low[at]
        found.append(np.vstack([np.full_like(runs, start[at]), runs, runs + slack[at] + length]))
    ranges = np.hstack(found)
    return ranges[:, np.lexsort(ranges[::-1])]


def reroute(plan: Plan, sums: Mapping[int, tuple[int, int]], threads: int) -> int:
    """Have a plan read remote files by parts. Gives the number of threads to run it on."""
    threads = 1 if threads == 1 else min(threads * _REQUESTS_PER_CORE, MOST_REQUESTS)
    copies = plan.copies
    used = (copies.sources[number] for number in set(copies.source.tolist()))
    if any(source.remote and source.tuning.serial for source in used):
        threads = 1
    for number, chosen in list(grouped(copies.source, np.arange(len(copies)))):
        if not isinstance(source := copies.sources[number], RemoteSource):
            continue
        gap = source.tuning.gap
        record, low, high = _ranges(copies.take(chosen), plan.check[chosen], sums, gap)
        high = np.maximum.accumulate(high)
        before = np.append(low[:1], high[:-1])
        apart, sizes = low - before > gap, high - np.maximum(low, before)
        # A part starts with a record: one that lies apart, or that starts another share.
        firsts = np.flatnonzero(np.diff(record, prepend=-1))
        share = max(_SMALLEST_PART, sizes.sum() // (2 * threads))
        shares = (sizes.cumsum() - sizes)[firsts] // share
        cuts = firsts[apart[firsts] | (np.diff(shares, prepend=0) > 0)]
        parts = record[cuts].searchsorted(copies.start[chosen], "right")
        copies.source[chosen] = len(copies.sources) + parts
        for first, last in pairwise([0, *cuts.tolist(), len(record)]):
            breaks = first + 1 + np.flatnonzero(apart[first + 1 : last])
            starts = [*low[first:last][:1].tolist(), *low[breaks].tolist()]
            ends = [*high[breaks - 1].tolist(), *high[first:last][-1:].tolist()]
            copies.sources.append(_Part(source, starts, ends))
    return threads
