"""Running a plan against remote files, in few requests that are made concurrently.

An engine reads a block at a time, which would be a request for every block. So the plan's copies
are first turned into byte ranges, for a pool to fetch ahead. The engine then reads them in order
on the caller's thread, which is quicker than the network, and meets their errors in that order.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from operator import methodcaller
from typing import Any

import numpy as np

from .._backends.protocol import Backend, Outcome, PartialCrcs
from .._base.dtypes import WIDTHS, Array
from .._io.remote.pool import MOST_REQUESTS, concurrent_map
from .._io.remote.prefetch import Range, RangeReader, range_reader
from .._io.remote.source import RemoteSource
from .._io.sources import Source, Tuning
from .._table.columns import Tensors
from .._table.plan import UNCHECKED, Plan
from .._table.records import STORED
from .._table.vectors import grouped, vector


class _PrefetchedSource(Source):
    """One of a reader's files, for an engine."""

    def __init__(self, reader: RangeReader, file: int, source: Source) -> None:
        self.size = source.size
        self._reader = reader
        self._file = file
        self.tuning = source.tuning._replace(serial=True)

    def read(self, offset: int, length: int) -> bytes:
        return self._reader.read(self._file, offset, length)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read(offset, len(buffer))


def _runs(copies: Tensors, at: int, gap: int) -> tuple[Array, int]:
    """Return where the runs of a sparse view start, counting from the first, and their length."""
    width = int(WIDTHS[copies.dtype[at]])
    axes = zip(abs(copies.strides[:, at]).tolist(), copies.shape[:, at].tolist(), strict=True)
    starts = vector([0])
    length = width
    for step, count in sorted((stride * width, count) for stride, count in axes if count > 1):
        reach = int(starts[-1]) + length
        if step - reach <= gap and (len(starts) == 1 or step < reach):
            # The repeats along this axis lie close enough to make one run.
            starts = starts[:1]
            length = reach + step * (count - 1)
        else:
            starts = (step * np.arange(count)[:, None] + starts).reshape(-1)
    return starts, length


def _byte_ranges(copies: Tensors, check: Array, crcs: PartialCrcs, tuning: Tuning) -> Array:
    """Return a column for each range that an engine will read: its start and its end.

    Args:
        check: For each copy, how far its record's CRC is to be computed.
        crcs: How far earlier rounds have computed them.
    """
    low, high = copies.spans()
    wanted_bytes = copies.held()
    start = copies.start
    # A header's length is not known until it is read, but it cannot exceed this.
    header = np.maximum(copies.end - start - copies.packed, 0)
    checked = np.zeros_like(start)
    for number, (offset, _) in crcs.items():
        checked[copies.record == number] = offset

    # An engine takes a small record in one read, if what is not wanted of it is only a gap.
    record = np.unique(copies.record, return_inverse=True)[1]
    is_mostly_wanted = np.bincount(record, wanted_bytes)[record] + tuning.gap >= copies.size
    is_small = copies.end - start <= tuning.block
    whole = (is_mostly_wanted & is_small & (check == UNCHECKED)) | (copies.method != STORED)
    sparse = (high - low - wanted_bytes > tuning.gap) & ~whole

    headers_or_wholes = np.vstack([start, np.where(whole, copies.end, start + header)])
    for_crcs = np.vstack([start + checked, start + header + check])
    views = np.vstack([start + low, start + header + high])
    ranges = [
        headers_or_wholes[:, whole | (header > 0)],
        for_crcs[:, ~whole & (check != UNCHECKED)],
        views[:, ~whole & ~sparse & (wanted_bytes > 0)],
    ]
    for at in np.flatnonzero(sparse).tolist():
        runs, length = _runs(copies, at, tuning.gap)
        runs += start[at] + low[at]
        ranges.append(np.vstack([runs, runs + header[at] + length]))
    return np.hstack(ranges)


def _merged(ranges: Array, source: RemoteSource) -> list[list[int]]:
    """Return the ranges sorted, apart and within the file. No two share a block of a cache."""
    low, high = np.minimum(ranges[:, ranges[0].argsort()], source.size)
    low = low - low % source.grain
    high = np.minimum(high + -high % source.grain, source.size)
    high = np.maximum.accumulate(high)
    apart = low[1:] - high[:-1] > source.tuning.gap
    starts = np.append(low[:1], low[1:][apart])
    ends = np.append(high[:-1][apart], high[-1:])
    merged: list[list[int]] = np.column_stack([starts, ends])[starts < ends].tolist()
    return merged


def execute(
    backend: Backend,
    plan: Plan,
    given: Any,
    crcs: PartialCrcs,
    threads: int,
    concurrent: bool,
    progress: Callable[[float], None] | None,
) -> Outcome:
    """Run all of a plan as a backend does, replacing its remote sources with prefetched ones."""
    copies = plan.copies
    files: list[RemoteSource] = []
    source_numbers: list[int] = []
    ranges: list[Range] = []
    for number, rows in grouped(copies.source, np.arange(len(copies))):
        source = copies.sources[number]
        if isinstance(source, RemoteSource):
            wanted = _byte_ranges(copies.take(rows), plan.check[rows], crcs, source.tuning)
            ranges += [Range(len(files), start, end) for start, end in _merged(wanted, source)]
            files.append(source)
            source_numbers.append(number)
    with closing(range_reader(files, ranges, concurrent and _are_concurrent(files))) as reader:
        for file, number in enumerate(source_numbers):
            copies.sources[number] = _PrefetchedSource(reader, file, files[file])
        count = plan.outputs.shape[1]
        return backend.execute(plan, 0, count, given, crcs, 1 if files else threads, progress)


def _are_concurrent(sources: Sequence[Source]) -> bool:
    return not any(source.remote and source.tuning.serial for source in sources)


def check_unchanged(sources: Sequence[Source], concurrent: bool) -> None:
    """Raise if any of these sources has changed, asking about them all at once if that may be."""
    threads = MOST_REQUESTS if concurrent and _are_concurrent(sources) else 1
    concurrent_map(methodcaller("check_unchanged"), sources, threads)
