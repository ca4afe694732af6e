"""Runs a read plan: a block at a time, each record on one thread."""

from __future__ import annotations

import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from ..._base.dtypes import DTYPES, Array, carrier, component_width
from ..._base.errors import CheckpointError, CorruptCheckpointError, UnsupportedError
from ..._base.threads import Worker
from ..._io.sources import Source, Tuning, detached
from ..._model.inflate import check_crc, inflate_record
from ..._model.records import DEFLATED, Record, View
from ..protocol import Job
from .convert import convert
from .record import Read, content_start

_REPORT_SECONDS = 0.05
# A block of an expanded or overlapping view holds many more elements than it reads.
_MOST_ELEMENTS = 1 << 22

Failures = list[tuple[Record, CheckpointError]]
#: Counts bytes done, and raises if the work is to stop.
Advance = Callable[[int], None]


class _Stopped(Exception):
    """The caller gave up."""


class _Work:
    """All that is wanted of one record."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.jobs: list[Job] = []
        self.check = False

    def is_whole(self) -> bool:
        return self.check or sum(job.view.coverage() for job in self.jobs) >= self.record.size

    def weight(self) -> int:
        return sum(job.out.nbytes for job in self.jobs) or self.record.size


class _Content:
    """A stored record's content, whose CRC advances with every read that continues it."""

    def __init__(self, read: Read, work: _Work, advance: Advance) -> None:
        self._read, self._record, self._advance = read, work.record, advance
        self._checked = 0 if work.check and work.record.crc else None
        self._crc = 0
        self._start = content_start(read, work.record)

    def read(self, offset: int, length: int) -> bytes:
        data = self._read(self._start + offset, length)
        if offset == self._checked:
            self._crc, self._checked = zlib.crc32(data, self._crc), offset + length
        return data

    def finish(self, block: int) -> None:
        if self._checked is not None:
            while self._checked < self._record.size:
                self.read(self._checked, min(block, self._record.size - self._checked))
                self._advance(0)
            check_crc(self._record, self._crc)


class _Inflated(_Content):
    """A deflated record's content. What has been passed is kept only if a read may go back."""

    def __init__(self, read: Read, work: _Work, advance: Advance) -> None:
        super().__init__(read, work, advance)
        self._chunks = inflate_record(read, work.record, self._start)
        self._forward = len(work.jobs) == 1 and min(_gaps(work.jobs[0].view), default=0) >= 0
        self._window, self._dropped = bytearray(), 0

    def _note(self, chunk: bytes) -> bytes:
        if self._checked is not None:
            self._crc = zlib.crc32(chunk, self._crc)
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

    def finish(self, block: int) -> None:
        for chunk in self._chunks:
            self._note(chunk)
        if self._checked is not None:
            check_crc(self._record, self._crc)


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


def _runs(works: list[_Work], tuning: Tuning) -> Iterator[list[_Work]]:
    """Group the small neighbouring records that are wanted whole, to be read at once."""
    run: list[_Work] = []
    for work in sorted(works, key=lambda work: work.record.start):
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


def _perform(source: Source, run: list[_Work], tuning: Tuning, advance: Advance) -> Failures:
    read: Read = source.read
    start, end = run[0].record.start, run[-1].record.end
    if run[0].is_whole() and end - start <= tuning.block:
        try:
            span = source.read(start, end - start)
        except CorruptCheckpointError as error:
            return [(work.record, detached(error)) for work in run]
        read = lambda at, length: span[at - start : at - start + length]  # noqa: E731
    failures: Failures = []
    for work in run:
        try:
            kind = _Inflated if work.record.method == DEFLATED else _Content
            content = kind(read, work, advance)
            for job in sorted(work.jobs, key=lambda job: job.view.offset):
                for view, out in _blocks(job.view, job.out, tuning) if job.out.size else ():
                    _copy(content.read(view.offset, view.extent()), view, job.target, out)
                    advance(out.nbytes)
            content.finish(tuning.block)
        except (CorruptCheckpointError, UnsupportedError) as error:
            failures.append((work.record, detached(error)))
        advance(0 if work.jobs else work.weight())
    return failures


def execute(
    source: Source, jobs: Sequence[Job], checks: Sequence[Record], tuning: Tuning
) -> Failures:
    works = {record: _Work(record) for record in [*(job.view.record for job in jobs), *checks]}
    for job in jobs:
        works[job.view.record].jobs.append(job)
    for record in checks:
        works[record].check = True
    runs = deque(_runs(list(works.values()), tuning))
    total = max(1, sum(work.weight() for work in works.values()))
    caller, done, stopped = threading.get_ident(), 0, False

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if stopped:
            raise _Stopped
        if tuning.progress and threading.get_ident() == caller:
            tuning.progress(done / total)

    failures: Failures = []

    def drain() -> None:
        nonlocal stopped
        try:
            while run := _next(runs):
                failures.extend(_perform(source, run, tuning, advance))
        except _Stopped:
            pass
        except BaseException:
            stopped = True
            raise

    workers: list[Worker] = []
    try:
        for _ in range(min(tuning.threads, len(runs)) - 1):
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
    return sorted(failures, key=lambda failure: failure[0].start)


def _next(runs: deque[list[_Work]]) -> list[_Work] | None:
    try:
        return runs.popleft()
    except IndexError:
        return None
