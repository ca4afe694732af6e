"""Running a plan against remote files, in few requests that are made concurrently.

An engine reads a block at a time, which would be a request for every block. So the plan's copies
are first turned into byte ranges, for a reader to fetch ahead. The engine then reads them in order
on the caller's thread, which is quicker than the network, and meets their errors in that order.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from operator import methodcaller
from typing import Any

import numpy as np

from .._backends.protocol import Backend, Outcome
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


def _ranges(
    copies: Tensors, check: Array, sums: Mapping[int, tuple[int, int]], tuning: Tuning
) -> Array:
    """A column for each range to be read: its start and its end."""
    (low, high), held, start, gap = copies.spans(), copies.held(), copies.start, tuning.gap
    # A header's length is not known until it is read, but it cannot exceed this.
    slack, reached = np.maximum(copies.end - start - copies.packed, 0), 0 * start
    for number, (offset, _) in sums.items():
        reached[copies.record == number] = offset
    # An engine takes a small record in one read, if what is not wanted of it is only a gap.
    record = np.unique(copies.record, return_inverse=True)[1]
    whole = (np.bincount(record, held)[record] + gap >= copies.size) & (check == UNCHECKED)
    whole = (whole & (copies.end - start <= tuning.block)) | (copies.method != STORED)
    sparse = (high - low - held > gap) & ~whole
    kinds = (
        (whole | (slack > 0), start, np.where(whole, copies.end, start + slack)),
        (~whole & (check != UNCHECKED), start + reached, start + slack + check),
        (~whole & (held > 0) & ~sparse, start + low, start + slack + high),
    )
    found = [np.vstack(ends)[:, wanted] for wanted, *ends in kinds]
    for at in np.flatnonzero(sparse).tolist():
        runs, length = _runs(copies, at, gap)
        runs += start[at] + low[at]
        found.append(np.vstack([runs, runs + slack[at] + length]))
    return np.hstack(found)


def _merged(ranges: Array, source: RemoteSource) -> list[list[int]]:
    """Ranges in order that lie apart, and within the file. No two share a block of a cache."""
    low, high = np.minimum(ranges[:, ranges[0].argsort()], source.size)
    low, high = low - low % source.grain, np.minimum(high + -high % source.grain, source.size)
    high = np.maximum.accumulate(high)
    apart = low[1:] - high[:-1] > source.tuning.gap
    low, high = np.append(low[:1], low[1:][apart]), np.append(high[:-1][apart], high[-1:])
    merged: list[list[int]] = np.column_stack([low, high])[low < high].tolist()
    return merged


def execute(
    backend: Backend,
    plan: Plan,
    given: Any,
    sums: dict[int, tuple[int, int]],
    threads: int,
    concurrent: bool,
    progress: Callable[[float], None] | None,
) -> Outcome:
    """As a backend's, for all of a plan whose list of sources may be changed."""
    copies, files, numbers, ranges = plan.copies, list[RemoteSource](), list[int](), list[Range]()
    for number, own in grouped(copies.source, np.arange(len(copies))):
        if isinstance(source := copies.sources[number], RemoteSource):
            wanted = _ranges(copies.take(own), plan.check[own], sums, source.tuning)
            ranges += [Range(len(files), *span) for span in _merged(wanted, source)]
            files.append(source)
            numbers.append(number)
    with closing(range_reader(files, ranges, concurrent and _are_concurrent(files))) as reader:
        for file, number in enumerate(numbers):
            copies.sources[number] = _PrefetchedSource(reader, file, files[file])
        count = plan.outputs.shape[1]
        return backend.execute(plan, 0, count, given, sums, 1 if files else threads, progress)


def _are_concurrent(sources: Sequence[Source]) -> bool:
    return not any(source.remote and source.tuning.serial for source in sources)


def check_unchanged(sources: Sequence[Source], concurrent: bool) -> None:
    width = MOST_REQUESTS if concurrent and _are_concurrent(sources) else 1
    concurrent_map(methodcaller("check_unchanged"), sources, width)
