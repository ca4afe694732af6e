"""Copying a source's tensors into laid-out files, a few megabytes at a time."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import cycle
from typing import NamedTuple

import numpy as np

from .._base.dtypes import WIDTHS, Array
from .._base.errors import CheckpointError
from .._base.progress import Progress
from .._read.context import Context
from .._read.options import ReadOptions
from .._read.planner import Outputs, Work, plan_outputs
from .._read.reader import Reader, in_rounds, read_ahead
from .._table.slices import chunked
from .._table.vectors import dense_strides, unpadded
from .files import ByteStream, Layout, NewFile, write_file
from .layout import TensorSlices

#: The most of a tensor to hold at once: enough that the Python work for each is lost in copying.
CHUNK_BYTES = 8 << 20
# Each chunk of a transposed tensor takes a pass over its storage, so those are larger.
_STRIDED_CHUNK_FACTOR = 4


class FileToWrite(NamedTuple):
    file: NewFile
    layout: Layout


class Problems(NamedTuple):
    """Why files cannot be written as they were laid out, by the positions of slices or chunks.

    Attributes:
        faults: Why some could not be read.
        overflowed: Those in which a finite value became infinite, and may not.
    """

    faults: dict[int, CheckpointError]
    overflowed: set[int]

    def __bool__(self) -> bool:
        return bool(self.faults or self.overflowed)


class Chunks(NamedTuple):
    """A read plan whose outputs, end to end, are the data of some files.

    Attributes:
        slice_of: For each output, the position of the slice that it is a part of.
        may_overflow: For each output, whether its values may become infinite.
        file_bounds: The first output of each file, and then the number of outputs.
    """

    work: Work
    slice_of: Array
    may_overflow: Array
    file_bounds: list[int]

    def by_slice(self, problems: Problems) -> Problems:
        """Return the problems of outputs as those of their slices."""
        faults: dict[int, CheckpointError] = {}
        for output in sorted(problems.faults):
            faults.setdefault(int(self.slice_of[output]), problems.faults[output])
        return Problems(faults, {int(self.slice_of[output]) for output in problems.overflowed})


def plan_chunks(
    context: Context, options: ReadOptions, data: TensorSlices, *, files_apart: bool
) -> Chunks:
    """Cut the slices into chunks, and plan their reading.

    Args:
        files_apart: Each file is written by a task of its own, so no CRC is carried between them.
    """
    tensors = data.tensors
    shape = tensors.shape[:, data.slots]
    is_strided = ((tensors.strides[:, data.slots] != dense_strides(shape)) & (shape > 1)).any(
        axis=0
    )
    width = np.maximum(WIDTHS[tensors.dtype[data.slots]], WIDTHS[data.dtype])
    most_elements = CHUNK_BYTES // width * np.where(is_strided, _STRIDED_CHUNK_FACTOR, 1)
    slice_of, boxes, _ = chunked(data.boxes, most_elements)
    file_bounds: list[int] = slice_of.searchsorted(np.cumsum([0, *data.counts])).tolist()
    outputs = Outputs(tensors, data.slots[slice_of], dtype=data.dtype[slice_of], boxes=boxes)
    deliveries = (lambda _: file_bounds) if files_apart else None
    work = plan_outputs(context, options, outputs, deliveries=deliveries)
    return Chunks(work, slice_of, data.may_overflow[slice_of], file_bounds)


class _Spoilt(Exception):
    """A chunk had a problem, so the file that is being written must not be finished."""


def copy_to_files(
    reader: Reader,
    files: Sequence[FileToWrite],
    *,
    may_overflow: Array,
    skip: bool,
    advance: Callable[[int], None] | None = None,
    stop: threading.Event | None = None,
) -> Problems:
    """Write files whose data is the reader's outputs, reading each round as the last is written.

    Writing stops at the first problem. Reading goes on, so that the next attempt knows of them all,
    unless the problem is a fault that the caller will not `skip`.
    """

    def problems() -> Problems:
        overflowed = {output for output in reader.overflowed if not may_overflow[output]}
        return Problems(dict(reader.faults), overflowed)

    def sound(rounds: Iterator[tuple[Array, Problems]]) -> Iterator[Array]:
        for data, so_far in rounds:
            if so_far:
                raise _Spoilt
            yield data

    if reader.faults:
        return problems()
    buffers = _RoundBuffers(reader)

    def read_round(first: int, last: int, progress: Progress) -> tuple[Array, Problems]:
        return buffers.read(first, last, progress), problems()

    with closing(read_ahead(read_round, buffers.bounds, stop)) as rounds:
        stream = ByteStream(sound(rounds))
        try:
            for file, layout in files:
                write_file(file, layout, stream, backend=reader.backend, advance=advance)
        except _Spoilt:
            pass
        while (skip or not reader.faults) and next(rounds, None):
            pass
    return problems()


class _RoundBuffers:
    """Reads each round's outputs end to end into one of two buffers, which take turns.

    Fresh memory would cost more than the copy that fills it.

    Attributes:
        bounds: The first output of each round, and then the number of outputs.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        sizes = reader.work.plan.nbytes()
        self.bounds = in_rounds(sizes)
        self._offsets = np.append(0, sizes.cumsum())
        round_sizes = np.diff(self._offsets[self.bounds])
        shape = (int(round_sizes.max(initial=0)),)
        buffers = [reader.backend.empty(shape, np.dtype(np.uint8)) for _ in round_sizes[:2]]
        self._buffers = cycle(buffers)

    def read(self, first: int, last: int, progress: Progress) -> Array:
        """Return the bytes of a range of the outputs."""
        plan = self._reader.work.plan
        buffer = next(self._buffers)
        starts = (self._offsets[first : last + 1] - self._offsets[first]).tolist()
        codes = plan.outputs[0, first:last].tolist()
        shapes = unpadded(plan.outputs[2:, first:last], plan.outputs[1, first:last])
        views: list[Array | None] = [
            np.ndarray(shape, plan.dtypes[code], buffer, start)
            for shape, code, start in zip(shapes, codes, starts, strict=False)
        ]
        self._reader.run(first, last, progress, 0, views)
        return buffer[: starts[-1]]
