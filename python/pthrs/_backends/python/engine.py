"""Runs a read plan: a block at a time, each record on one thread."""

from __future__ import annotations

import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..._base.dtypes import DTYPES, NAMES, NUMBERS, Array, carrier, component_width
from ..._base.errors import FAULTS, CheckpointError, CorruptCheckpointError
from ..._base.threads import Worker
from ..._io.sources import Source, Tuning, detached
from ..._table.plan import UNCHECKED, Plan
from ..._table.records import DEFLATED, Record, View
from ..._table.vectors import unpadded
from ..protocol import Outcome
from .convert import convert
from .record import Read, check_crc, content_start, inflate_record

_REPORT_SECONDS = 0.05
# A block of an expanded or overlapping view holds many more elements than it reads.
_MOST_ELEMENTS = 1 << 22

Failures = list[tuple[int, CheckpointError]]
Sums = dict[int, tuple[int, int]]
#: Counts bytes done, and raises if the work is to stop.
Advance = Callable[[int], None]


class _Stopped(Exception):
    """The caller gave up."""


class Job(NamedTuple):
    """Copy a view into an array of its shape, converting to the `target` dtype."""

    view: View
    target: str
    out: Array


class _Work:
    """All that is wanted of one record."""

    def __init__(self, number: int, record: Record, reached: int, crc: int) -> None:
        self.number, self.record = number, record
        self.jobs: list[Job] = []
        self.coverage = 0
        #: How far its CRC is to get, how far it has got, and its value there.
        self.check, self.reached, self.crc = UNCHECKED, reached, crc

    def is_whole(self) -> bool:
        """Whether what is not wanted of it is no more than a gap."""
        if self.check != UNCHECKED:
            return self.check - self.reached == self.record.size
        return self.coverage + self.record.source.tuning.gap >= self.record.size

    def weight(self) -> int:
        return sum(job.out.nbytes for job in self.jobs) or self.record.size


class _Content:
    """A stored record's content, whose CRC keeps up with the reads."""

    def __init__(self, read: Read, work: _Work, advance: Advance) -> None:
        self._read, self._work, self._advance = read, work, advance
        self._start = content_start(read, work.record)

    def read(self, offset: int, length: int) -> bytes:
        work = self._work
        self._catch_up(min(offset, work.check))
        data = self._read(self._start + offset, length)
        if offset <= work.reached < offset + length <= work.check:
            work.crc = zlib.crc32(data[work.reached - offset :], work.crc)
            work.reached = offset + length
        return data

    def _catch_up(self, end: int) -> None:
        work = self._work
        while work.reached < end:
            self.read(work.reached, min(work.record.source.tuning.block, end - work.reached))
            self._advance(0)

    def finish(self) -> None:
        work = self._work
        self._catch_up(work.check)
        if work.check == work.record.size:
            check_crc(work.record, work.crc)


class _Inflated(_Content):
    """A deflated record's content. What has been passed is kept only if a read may go back."""

    def __init__(self, read: Read, work: _Work, advance: Advance) -> None:
        super().__init__(read, work, advance)
        self._chunks = inflate_record(read, work.record, self._start)
        self._forward = len(work.jobs) == 1 and min(_gaps(work.jobs[0].view), default=0) >= 0
        self._window, self._dropped = bytearray(), 0

    def _note(self, chunk: bytes) -> bytes:
        if self._work.check != UNCHECKED:
            self._work.crc = zlib.crc32(chunk, self._work.crc)
        self._advance(0)
        return chunk

    def read(self, offset: int, length: int) -> bytes:
        while True:
            if self._forward:
                passed = min(offset - self._dropped, len(self._window))
                del self._window[:passed]
                self._dropped += passed
            start = offset - self._dropped
            if start + length <= len(self._window):
                return bytes(self._window[start : start + length])
            self._window += self._note(next(self._chunks))

    def finish(self) -> None:
        for chunk in self._chunks:
            self._note(chunk)
        if self._work.check != UNCHECKED:
            check_crc(self._work.record, self._work.crc)


def _long_axes(view: View) -> list[int]:
    """The axes with more than one element, from the innermost in the file to the outermost."""
    axes = [axis for axis, length in enumerate(view.shape) if length > 1]
    return sorted(axes, key=view.strides.__getitem__)


def _gaps(view: View) -> Iterator[int]:
    """The bytes passed over in a step along each long axis: negative where steps overlap."""
    inner = width = DTYPES[view.dtype].width
    for axis in _long_axes(view):
        yield view.strides[axis] * width - inner
        inner += (view.shape[axis] - 1) * view.strides[axis] * width


def _blocks(view: View, out: Array, tuning: Tuning) -> Iterator[tuple[View, Array]]:
    """Cut a view, in file order, into parts that are each worth one read."""
    axes, gaps = _long_axes(view), list(_gaps(view))
    one_read = not axes or (view.extent() <= tuning.block and max(gaps) <= tuning.gap)
    if one_read and out.size <= _MOST_ELEMENTS:
        yield view, out
        return
    # Bytes that are read repeatedly anyway are best cut in the order that they are written.
    axis = min(axes) if one_read and min(gaps) < 0 else axes[-1]
    half = view.shape[axis] // 2
    for span in (range(half), range(half, view.shape[axis])):
        box = [span if at == axis else range(length) for at, length in enumerate(view.shape)]
        where = tuple(slice(part.start, part.stop) for part in box)
        yield from _blocks(view.crop(box), out[where], tuning)


def _copy(data: bytes, view: View, target: str, out: Array) -> None:
    width = DTYPES[view.dtype].width
    if view.big_endian:
        data = np.frombuffer(data, f"u{component_width(view.dtype)}").byteswap().tobytes()
    strides = [s * width if n > 1 else 0 for n, s in zip(view.shape, view.strides, strict=True)]
    values: Array = np.ndarray(view.shape or (1,), carrier(view.dtype), data, 0, strides or [0])
    # Assigned as bits, so that neither a NaN nor a stray boolean is altered on the way.
    bits = f"V{out.itemsize}" if out.itemsize > 8 else f"u{out.itemsize}"
    out.view(bits)[...] = convert(values, view.dtype, target).reshape(out.shape).view(bits)


def _runs(works: Iterable[_Work], tuning: Tuning) -> Iterator[list[_Work]]:
    """Group the small neighbouring records that are wanted whole, to be read at once."""
    run: list[_Work] = []
    for work in works:
        if run and not (
            work.is_whole()
            and run[-1].is_whole()
            and 0 <= work.record.start - run[-1].record.end <= tuning.gap
            and work.record.end - run[0].record.start <= tuning.block
        ):
            yield run
            run = []
        run.append(work)
    if run:
        yield run


def _perform(source: Source, run: list[_Work], advance: Advance) -> Failures:
    tuning = run[0].record.source.tuning
    read: Read = source.read
    start, end = run[0].record.start, run[-1].record.end
    if run[0].is_whole() and end - start <= tuning.block:
        try:
            span = source.read(start, end - start)
        except CorruptCheckpointError as error:
            return [(work.number, detached(error)) for work in run]
        read = lambda at, length: span[at - start : at - start + length]  # noqa: E731
    failures: Failures = []
    for work in run:
        try:
            kind = _Inflated if work.record.method == DEFLATED else _Content
            content = kind(read, work, advance)
            for job in sorted(work.jobs, key=lambda job: job.view.offset):
                for view, out in _blocks(job.view, job.out, tuning):
                    _copy(content.read(view.offset, view.extent()), view, job.target, out)
                    advance(out.nbytes)
            content.finish()
        except FAULTS as error:
            failures.append((work.number, detached(error)))
        advance(0 if work.jobs else work.weight())
    return failures


def _works(plan: Plan, copies: slice, arrays: list[Array], first: int, sums: Sums) -> list[_Work]:
    """What a range of a plan's copies want of each record, in the order of the sources."""
    views, works = plan.copies.between(copies.start, copies.stop), dict[tuple[int, ...], _Work]()
    columns = views.source, views.record, views.dtype, views.offset, views.big_endian
    rows = np.vstack([*columns, views.held(), plan.output[copies], plan.check[copies]])
    axes = (unpadded(each, views.ndim) for each in (views.shape, views.strides, views.corner))
    for record, row, shape, strides, corner in zip(
        views.records(), rows.T.tolist(), *axes, strict=True
    ):
        source, number, dtype, offset, big_endian, coverage, output, check = row
        if (key := (source, record.start, number)) not in works:
            works[key] = _Work(number, record, *sums.get(number, (0, 0)))
        work = works[key]
        work.check, work.coverage = max(work.check, check), work.coverage + coverage
        if 0 in shape:
            continue
        out = arrays[output - first]
        if shape != out.shape:
            out = out[tuple(slice(at, at + n) for at, n in zip(corner, shape, strict=True))]
        view = View(record, NAMES[dtype], offset, shape, strides, big_endian)
        if min(strides, default=0) < 0:
            # An axis that runs backwards is read from its other end, and written backwards.
            ways = [slice(None, None, -1 if stride < 0 else 1) for stride in strides]
            box = [range(length)[way] for length, way in zip(shape, ways, strict=True)]
            view, out = view.crop(box), out[tuple(ways)]
        work.jobs.append(Job(view, NAMES[NUMBERS[plan.outputs[0, output]]], out))
    return [works[key] for key in sorted(works)]


def execute(
    plan: Plan,
    first: int,
    last: int,
    given: list[Array | None] | None,
    sums: Sums | None,
    threads: int,
    progress: Callable[[float], None] | None,
    /,
) -> Outcome:
    outputs, sums = plan.outputs[:, first:last], {} if sums is None else sums
    wanted = (
        outputs[0].tolist(),
        unpadded(outputs[2:], outputs[1]),
        given or [None] * (last - first),
    )
    arrays = [
        np.empty(shape, plan.dtypes[code]) if array is None else array
        for code, shape, array in zip(*wanted, strict=True)
    ]
    works = _works(plan, slice(*plan.output.searchsorted([first, last])), arrays, first, sums)
    # Each is what one thread takes at a time: a run, or all the runs of a serial source.
    tasks: deque[list[list[_Work]]] = deque()
    sources = []
    for source, own in groupby(works, lambda work: work.record.source):
        sources.append(source)
        runs = list(_runs(own, source.tuning))
        tasks += [runs] if source.tuning.serial else [[run] for run in runs]
    failures = _in_parallel(tasks, threads, max(1, sum(map(_Work.weight, works))), progress)
    unfinished = (work for work in works if 0 <= work.check < work.record.size)
    sums.update((work.number, (work.reached, work.crc)) for work in unfinished)
    return arrays, sorted(failures, key=lambda failure: failure[0]), sources


def _in_parallel(
    tasks: deque[list[list[_Work]]],
    threads: int,
    total: int,
    progress: Callable[[float], None] | None,
) -> Failures:
    caller, done, stopped = threading.get_ident(), 0, False

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if stopped:
            raise _Stopped
        if progress and threading.get_ident() == caller:
            progress(done / total)

    failures: Failures = []

    def drain() -> None:
        nonlocal stopped
        try:
            while task := _next(tasks):
                source = task[0][0].record.source
                handle = source.handle() if source.tuning.serial else source
                for run in task:
                    failures.extend(
                        _perform(handle if isinstance(handle, Source) else source, run, advance)
                    )
        except _Stopped:
            pass
        except BaseException:
            stopped = True
            raise

    workers: list[Worker] = []
    try:
        for _ in range(min(threads, len(tasks)) - 1):
            workers.append(Worker(drain, "pthrs-read"))
            workers[-1].start()
        drain()
        for worker in workers:
            while not worker.wait(_REPORT_SECONDS):
                with suppress(_Stopped):
                    advance(0)
    finally:
        stopped = True
        for worker in workers:
            worker.join()
    return failures


def _next(tasks: deque[list[list[_Work]]]) -> list[list[_Work]] | None:
    try:
        return tasks.popleft()
    except IndexError:
        return None
