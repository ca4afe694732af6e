"""Runs a read plan: a block at a time, each record on one thread."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from .._backend import Job, Tuning
from .._dtypes import DTYPES, Array, carrier, component_width
from .._errors import CheckpointError, CorruptCheckpointError, UnsupportedError
from .._inflate import check_crc
from .._records import DEFLATED, Record, View
from .._sources import Source
from .convert import convert
from .record import Read, content_start, read_content

_REPORT_SECONDS = 0.05
# A block of an expanded or overlapping view holds many more elements than it reads.
_MOST_ELEMENTS = 1 << 22

Failures = list[tuple[Record, CheckpointError]]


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
    """A record's content, whose CRC advances with every read that continues it."""

    def __init__(self, read: Read, work: _Work) -> None:
        self._read, self._record = read, work.record
        self._checked = 0 if work.check and work.record.crc else None
        self._crc = 0
        if work.record.method == DEFLATED:
            content = read_content(read, work.record, check=False)
            self._read, self._start = (lambda at, length: content[at : at + length]), 0
        else:
            self._start = content_start(read, work.record)

    def read(self, offset: int, length: int) -> bytes:
        data = self._read(self._start + offset, length)
        if offset == self._checked:
            self._crc, self._checked = zlib.crc32(data, self._crc), offset + length
        return data

    def finish(self, block: int, advance: Callable[[int], None]) -> None:
        if self._checked is not None:
            while self._checked < self._record.size:
                self.read(self._checked, min(block, self._record.size - self._checked))
                advance(0)
            check_crc(self._record, self._crc)


def _blocks(view: View, out: Array, tuning: Tuning) -> Iterator[tuple[View, Array]]:
    """Cut a view, in file order, into parts that are each worth one read."""
    width = DTYPES[view.dtype].width
    axes = [axis for axis, length in enumerate(view.shape) if length > 1]
    axes.sort(key=lambda axis: view.strides[axis])
    inner, widest_gap = width, 0
    for axis in axes:
        widest_gap = max(widest_gap, view.strides[axis] * width - inner)
        inner += (view.shape[axis] - 1) * view.strides[axis] * width
    if not axes or (
        inner <= tuning.block and widest_gap <= tuning.gap and out.size <= _MOST_ELEMENTS
    ):
        yield view, out
        return
    axis = axes[-1]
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


def _perform(
    source: Source, run: list[_Work], tuning: Tuning, advance: Callable[[int], None]
) -> Failures:
    read: Read = source.read
    start, end = run[0].record.start, run[-1].record.end
    if run[0].is_whole() and end - start <= tuning.block:
        try:
            span = source.read(start, end - start)
        except CorruptCheckpointError as error:
            return [(work.record, error) for work in run]
        read = lambda at, length: span[at - start : at - start + length]  # noqa: E731
    failures: Failures = []
    for work in run:
        try:
            content = _Content(read, work)
            for job in sorted(work.jobs, key=lambda job: job.view.offset):
                for view, out in _blocks(job.view, job.out, tuning) if job.out.size else ():
                    _copy(content.read(view.offset, view.extent()), view, job.target, out)
                    advance(out.nbytes)
            content.finish(tuning.block, advance)
        except (CorruptCheckpointError, UnsupportedError) as error:
            failures.append((work.record, error))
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
    runs = list(_runs(list(works.values()), tuning))
    total = max(1, sum(work.weight() for work in works.values()))
    caller, done, stopped = threading.get_ident(), 0, False

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if stopped:
            raise _Stopped
        if tuning.progress and threading.get_ident() == caller:
            tuning.progress(done / total)

    if tuning.threads == 1 or len(runs) <= 1:
        return [failure for run in runs for failure in _perform(source, run, tuning, advance)]
    with ThreadPoolExecutor(tuning.threads) as pool:
        try:
            failures = []
            for future in [pool.submit(_perform, source, run, tuning, advance) for run in runs]:
                while not wait([future], _REPORT_SECONDS).done:
                    advance(0)
                failures += future.result()
                advance(0)
            return failures
        finally:
            stopped = True
            pool.shutdown(cancel_futures=True)
