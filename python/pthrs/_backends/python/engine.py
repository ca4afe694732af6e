"""The read engine: it runs a plan a block at a time, with each record on one thread."""

from __future__ import annotations

import math
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple, TypeAlias

import numpy as np

from ..._base.dtypes import DTYPES, NAMES, NUMBERS, Array, carrier, component_width
from ..._base.errors import FAULTS, CheckpointError, CorruptCheckpointError
from ..._base.threads import run_on_threads
from ..._io.sources import Source, Tuning, detached
from ..._table.columns import Tensors
from ..._table.plan import UNCHECKED, Plan
from ..._table.records import DEFLATED, NUMPY_AXES, Record, Shape, View
from ..._table.slices import Index
from ..._table.vectors import unpadded
from ..protocol import Outcome, PartialCrcs, Report, Target
from .convert import convert, overflowed
from .record import Read, check_crc, content_start, inflate_record
from .slices import resolve_index

# A block of an expanded or overlapping view holds many more elements than it reads.
_MOST_ELEMENTS = 1 << 22

#: Counts bytes as done, and raises if the work is to stop.
Advance: TypeAlias = Callable[[int], None]


class _Copy(NamedTuple):
    """A view with no negative stride, and the array of its shape that it fills."""

    view: View
    target_dtype: str
    out: Array
    #: The position in the plan of the output that `out` is part of.
    output: int


class _RecordWork:
    """All that one call wants of one record, and what came of it."""

    def __init__(self, number: int, record: Record, crc_offset: int = 0, crc: int = 0) -> None:
        self.number = number
        self.record = record
        self.copies: list[_Copy] = []
        #: At most how many bytes of the record the copies hold.
        self.bytes_wanted = 0
        #: How far into the record its CRC is to get, how far it has got, and its value there.
        self.crc_goal = UNCHECKED
        self.crc_offset = crc_offset
        self.crc = crc
        self.error: CheckpointError | None = None
        #: The outputs in which a finite value of this record became infinite.
        self.overflowed: set[int] = set()

    def add_copy(self, view: View, target_dtype: str, out: Array, output: int) -> None:
        if min(view.strides, default=0) < 0:
            # An axis that runs backwards is read from its other end, and written backwards.
            flips = [slice(None, None, -1 if stride < 0 else 1) for stride in view.strides]
            view = view.crop([range(n)[flip] for n, flip in zip(view.shape, flips, strict=True)])
            out = out[tuple(flips)]
        self.copies.append(_Copy(view, target_dtype, out, output))

    def is_wanted_whole(self) -> bool:
        """Return whether what is not wanted of the record is no more than a gap."""
        if self.crc_goal != UNCHECKED:
            return self.crc_goal - self.crc_offset == self.record.size
        return self.bytes_wanted + self.record.source.tuning.gap >= self.record.size

    def progress_bytes(self) -> int:
        return sum(copy.out.nbytes for copy in self.copies) or self.record.size


#: Neighbouring records that share one read, or one record by itself.
_Run: TypeAlias = list[_RecordWork]
#: What a thread takes at a time: one run, or all the runs of a serial source.
_Task: TypeAlias = list[_Run]


# Reading one record


class _StoredContent:
    """A stored record's content, whose CRC keeps up with the reads."""

    def __init__(self, read: Read, work: _RecordWork, advance: Advance) -> None:
        self._read = read
        self._work = work
        self._advance = advance
        self._start = content_start(read, work.record)

    def read(self, offset: int, length: int) -> bytes:
        work = self._work
        self._sum_up_to(min(offset, work.crc_goal))
        data = self._read(self._start + offset, length)
        if offset <= work.crc_offset < offset + length <= work.crc_goal:
            work.crc = zlib.crc32(data[work.crc_offset - offset :], work.crc)
            work.crc_offset = offset + length
        return data

    def _sum_up_to(self, end: int) -> None:
        """Read the bytes before `end` that the CRC has not seen."""
        work = self._work
        block = work.record.source.tuning.block
        while work.crc_offset < end:
            self.read(work.crc_offset, min(block, end - work.crc_offset))
            self._advance(0)

    def finish(self) -> None:
        """Bring the CRC to its goal, and compare it if that is the record's end."""
        work = self._work
        self._sum_up_to(work.crc_goal)
        if work.crc_goal == work.record.size:
            check_crc(work.record, work.crc)


class _DeflatedContent:
    """A deflated record's content. What has been passed is kept only if a read may go back."""

    def __init__(self, read: Read, work: _RecordWork, advance: Advance) -> None:
        self._work = work
        self._advance = advance
        self._chunks = inflate_record(read, work.record, content_start(read, work.record))
        self._only_forward = (
            len(work.copies) == 1 and min(_gaps(work.copies[0].view), default=0) >= 0
        )
        self._window = bytearray()
        self._window_start = 0

    def read(self, offset: int, length: int) -> bytes:
        while True:
            if self._only_forward:
                passed = min(offset - self._window_start, len(self._window))
                del self._window[:passed]
                self._window_start += passed
            start = offset - self._window_start
            if start + length <= len(self._window):
                return bytes(self._window[start : start + length])
            chunk = next(self._chunks)
            self._add_to_crc(chunk)
            self._window += chunk

    def _add_to_crc(self, chunk: bytes) -> None:
        if self._work.crc_goal != UNCHECKED:
            self._work.crc = zlib.crc32(chunk, self._work.crc)
        self._advance(0)

    def finish(self) -> None:
        """Inflate the rest, and compare the CRC if it is due."""
        for chunk in self._chunks:
            self._add_to_crc(chunk)
        if self._work.crc_goal != UNCHECKED:
            check_crc(self._work.record, self._work.crc)


def _long_axes(view: View) -> list[int]:
    """Return the axes longer than 1, from the innermost in the file to the outermost."""
    axes = [axis for axis, length in enumerate(view.shape) if length > 1]
    return sorted(axes, key=view.strides.__getitem__)


def _gaps(view: View) -> Iterator[int]:
    """Yield the bytes passed over in a step along each long axis: negative where steps overlap."""
    width = DTYPES[view.dtype].width
    inner_extent = width
    for axis in _long_axes(view):
        step = view.strides[axis] * width
        yield step - inner_extent
        inner_extent += (view.shape[axis] - 1) * step


def _blocks(view: View, out: Array, tuning: Tuning) -> Iterator[tuple[View, Array]]:
    """Halve a view and its array, in file order, until each part is worth one read."""
    axes = _long_axes(view)
    gaps = list(_gaps(view))
    is_one_read = not axes or (view.extent() <= tuning.block and max(gaps) <= tuning.gap)
    if is_one_read and out.size <= _MOST_ELEMENTS:
        yield view, out
        return
    # Bytes that are read repeatedly anyway are best cut in the order that they are written.
    axis = min(axes) if is_one_read and min(gaps) < 0 else axes[-1]
    middle = view.shape[axis] // 2
    for half in (range(middle), range(middle, view.shape[axis])):
        box = [range(length) for length in view.shape]
        box[axis] = half
        place = tuple(slice(span.start, span.stop) for span in box)
        yield from _blocks(view.crop(box), out[place], tuning)


def _fill(out: Array, data: bytes, view: View, target_dtype: str) -> bool:
    """Convert a view that starts at `data` into `out`. Return whether a value overflowed."""
    width = DTYPES[view.dtype].width
    if view.big_endian:
        data = np.frombuffer(data, f"u{component_width(view.dtype)}").byteswap().tobytes()
    strides = [s * width if n > 1 else 0 for n, s in zip(view.shape, view.strides, strict=True)]
    values: Array = np.ndarray(view.shape or (1,), carrier(view.dtype), data, 0, strides or [0])
    converted = convert(values, view.dtype, target_dtype)
    # Assigned as bits, so that neither a NaN nor a stray boolean is altered on the way.
    bits = f"V{out.itemsize}" if out.itemsize > 8 else f"u{out.itemsize}"
    out.view(bits)[...] = converted.reshape(out.shape).view(bits)
    return overflowed(values, view.dtype, converted, target_dtype)


def _read_record(read: Read, work: _RecordWork, advance: Advance) -> None:
    content_class = _DeflatedContent if work.record.method == DEFLATED else _StoredContent
    content = content_class(read, work, advance)
    for copy in sorted(work.copies, key=lambda copy: copy.view.offset):
        for view, out in _blocks(copy.view, copy.out, work.record.source.tuning):
            data = content.read(view.offset, view.extent())
            if _fill(out, data, view, copy.target_dtype):
                work.overflowed.add(copy.output)
            advance(out.nbytes)
    content.finish()


# Reading many records


def _runs(works: Iterable[_RecordWork], tuning: Tuning) -> Iterator[_Run]:
    """Group the small neighbouring records that are wanted whole, to be read at once."""
    run: _Run = []
    for work in works:
        if run and not (
            work.is_wanted_whole()
            and run[-1].is_wanted_whole()
            and 0 <= work.record.start - run[-1].record.end <= tuning.gap
            and work.record.end - run[0].record.start <= tuning.block
        ):
            yield run
            run = []
        run.append(work)
    if run:
        yield run


def _preloaded(source: Source, start: int, end: int) -> Read:
    """Read a range at once, and return a function that serves reads within it."""
    data = source.read(start, end - start)
    return lambda offset, length: data[offset - start : offset - start + length]


def _read_run(source: Source, run: _Run, advance: Advance) -> None:
    """Do the work of each record in a run. A fault becomes that record's `error`."""
    start = run[0].record.start
    end = run[-1].record.end
    read: Read = source.read
    if run[0].is_wanted_whole() and end - start <= run[0].record.source.tuning.block:
        try:
            read = _preloaded(source, start, end)
        except CorruptCheckpointError as error:
            for work in run:
                work.error = detached(error)
            return
    for work in run:
        try:
            _read_record(read, work, advance)
        except FAULTS as error:
            work.error = detached(error)
        advance(0 if work.copies else work.progress_bytes())


class _Stopped(Exception):
    """The call has failed on another thread."""


class _TaskQueue:
    """Tasks that the calling thread and its helpers take in turn."""

    def __init__(self, tasks: list[_Task], total_bytes: int, progress: Report | None) -> None:
        self._tasks = deque(tasks)
        self._total_bytes = max(total_bytes, 1)
        self._done_bytes = 0
        self._progress = progress
        self._caller = threading.get_ident()
        self._stop = threading.Event()

    def run(self, threads: int) -> None:
        """Do all the tasks. No thread outlives this call."""
        threads = min(threads, len(self._tasks))
        run_on_threads(self._drain, threads, "pthrs-read", self._stop, self._report)

    def _report(self) -> None:
        if self._progress and not self._stop.is_set():
            self._progress(self._done_bytes / self._total_bytes)

    def _advance(self, nbytes: int) -> None:
        self._done_bytes += nbytes
        if self._stop.is_set():
            raise _Stopped
        if threading.get_ident() == self._caller:
            self._report()

    def _next_task(self) -> _Task | None:
        try:
            return self._tasks.popleft()
        except IndexError:
            return None

    def _drain(self) -> None:
        with suppress(_Stopped):
            while task := self._next_task():
                source = task[0][0].record.source
                # A serial source may keep its position in a handle, which all its runs then share.
                handle = source.handle() if source.tuning.serial else source
                for run in task:
                    _read_run(handle if isinstance(handle, Source) else source, run, self._advance)


def _read_records(works: list[_RecordWork], threads: int, progress: Report | None) -> list[Source]:
    """Do work that is in the order of its sources, and return those sources."""
    tasks: list[_Task] = []
    sources = []
    for source, source_works in groupby(works, lambda work: work.record.source):
        sources.append(source)
        runs = list(_runs(source_works, source.tuning))
        if source.tuning.serial:
            tasks.append(runs)
        else:
            tasks += [[run] for run in runs]
    total_bytes = sum(work.progress_bytes() for work in works)
    _TaskQueue(tasks, total_bytes, progress).run(threads)
    return sources


# The backend's functions


def _box_of(array: Array, corner: Shape, shape: Shape) -> Array:
    if shape == array.shape:
        return array
    return array[tuple(slice(at, at + n) for at, n in zip(corner, shape, strict=True))]


def _work_by_record(
    plan: Plan, first: int, arrays: list[Array], sums: PartialCrcs
) -> list[_RecordWork]:
    """Return, in file order, what the outputs from `first` on want of each record."""
    low, high = plan.output.searchsorted([first, first + len(arrays)]).tolist()
    copies = plan.copies.between(low, high)
    outputs = plan.output[low:high].tolist()
    targets = NUMBERS[plan.outputs[0, plan.output[low:high]]].tolist()
    goals = plan.check[low:high].tolist()
    sources = copies.source.tolist()
    numbers = copies.record.tolist()
    held = copies.held().tolist()
    corners = list(unpadded(copies.corner, copies.ndim))

    works: dict[tuple[int, int, int], _RecordWork] = {}
    for at, view in enumerate(copies.views()):
        key = (sources[at], view.record.start, numbers[at])
        if key not in works:
            crc_offset, crc = sums.get(numbers[at], (0, 0))
            works[key] = _RecordWork(numbers[at], view.record, crc_offset, crc)
        work = works[key]
        work.crc_goal = max(work.crc_goal, goals[at])
        work.bytes_wanted += held[at]
        if 0 not in view.shape:
            out = _box_of(arrays[outputs[at] - first], corners[at], view.shape)
            work.add_copy(view, NAMES[targets[at]], out, outputs[at])
    return [works[key] for key in sorted(works)]


def execute(
    plan: Plan,
    first: int,
    last: int,
    given: list[Array | None] | None,
    sums: PartialCrcs | None,
    threads: int,
    progress: Report | None,
    /,
) -> Outcome:
    """Produce a range of a plan's outputs, as `Backend.execute` describes."""
    if sums is None:
        sums = {}
    outputs = plan.outputs[:, first:last]
    codes = outputs[0].tolist()
    shapes = unpadded(outputs[2:], outputs[1])
    arrays = [
        np.empty(shape, plan.dtypes[code]) if array is None else array
        for code, shape, array in zip(codes, shapes, given or [None] * len(codes), strict=True)
    ]
    works = _work_by_record(plan, first, arrays, sums)
    sources = _read_records(works, threads, progress)
    for work in works:
        if 0 <= work.crc_goal < work.record.size:
            sums[work.number] = (work.crc_offset, work.crc)
    failures = [(work.number, work.error) for work in works if work.error]
    overflowed_outputs = {output for work in works for output in work.overflowed}
    return Outcome(arrays, failures, sources, sorted(overflowed_outputs))


def read_tensor(
    tensors: Tensors,
    slot: int,
    index: Index,
    code: int,
    target: Target,
    check_from: int,
    max_bytes: int,
    threads: int,
    /,
) -> tuple[Array, bool] | None:
    """Read one plain tensor or a slice of it, as `Backend.read_tensor` describes.

    A record is read on one thread, so `threads` changes nothing.
    """
    stored = tensors.tensor(slot).view
    assert stored is not None
    try:
        box, axes = resolve_index(index, stored.shape)
    except (IndexError, TypeError, ValueError):
        return None
    view = stored.crop(box)
    count = math.prod(view.shape)
    if not 0 < count * target.itemsize <= max_bytes or max(len(axes), len(box)) > NUMPY_AXES:
        return None

    shape = tuple(len(box[axis]) if axis >= 0 else 1 for axis in axes)
    array = target if isinstance(target, np.ndarray) else np.empty(shape, target)
    if array.shape != shape or not (array.flags.c_contiguous and array.flags.writeable):
        return None
    work = _RecordWork(0, view.record)
    work.add_copy(view, NAMES[code], array.reshape(view.shape), 0)
    work.bytes_wanted = min(work.copies[0].view.extent(), count * DTYPES[view.dtype].width)
    is_checked = view.record.crc != 0 and work.bytes_wanted >= check_from
    if is_checked:
        work.crc_goal = view.record.size
    _read_run(view.record.source, [work], lambda _: None)
    view.record.source.check_unchanged()
    return None if work.error or work.overflowed else (array, is_checked)
