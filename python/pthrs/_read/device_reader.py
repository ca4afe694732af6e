"""Producing results on a device, through a ring of a few buffers on the host.

Each such result is cut into chunks, which are the outputs of an ordinary plan. That runs in rounds,
each into the next buffer, while the device is still copying from the earlier ones.
"""

from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._base.dtypes import NAMES, NUMBERS, WIDTHS, Array, carrier
from .._base.errors import CheckpointError
from .._base.limits import Budget
from .._base.progress import Progress
from .._table.plan import Plan
from .._table.records import INT64_MAX, NUMPY_AXES
from .._table.slices import Boxes, chunked
from .._table.vectors import rounds, unpadded
from .buffers import ABSENT
from .checks import Scope
from .computed import Scheme
from .context import Context
from .devices import DeviceBuffer, Devices, StagingBuffer, Wait
from .joining import Joins
from .options import ReadOptions
from .planner import Deliveries, Outputs, charge, plan_outputs
from .reader import Reader, read_ahead

#: One is being read into, one is being handed to the device, and one is being copied from.
RING_BUFFERS = 3
#: A buffer's size grows with the threads, within bounds, so that each has work in every round.
BYTES_PER_THREAD = 4 << 20
FEWEST_BYTES = 16 << 20
MOST_BYTES = 64 << 20
#: Chunks are smaller than a buffer, so that rounds are nearly full.
CHUNKS_PER_ROUND = 4
_ALIGNMENT = 64


class _Ring:
    """Staging buffers that take turns. Each is made when first needed."""

    def __init__(self, devices: Devices, nbytes: int) -> None:
        self._devices = devices
        self._nbytes = nbytes
        self._buffers: list[StagingBuffer] = []
        self._position = -1
        #: By each buffer's id, how to wait for the copies from it.
        self._copies: dict[int, Wait] = {}

    def acquire(self) -> StagingBuffer:
        """Return the next buffer, once nothing is being copied from it."""
        self._position = (self._position + 1) % RING_BUFFERS
        if self._position == len(self._buffers):
            self._buffers.append(self._devices.stage(self._nbytes))
        buffer = self._buffers[self._position]
        if wait := self._copies.pop(id(buffer), None):
            wait()
        return buffer

    def release(self, buffer: StagingBuffer) -> None:
        """Note that all the copies from a buffer have begun."""
        self._copies[id(buffer)] = self._devices.mark()


class _Chunks(NamedTuple):
    """The pieces in which results are read, in the order of the results."""

    #: The result that each is part of.
    result: Array
    #: Where it lies in that result.
    corner: Array
    #: The boxes of the tensor that make it up.
    joins: Joins


class _Round(NamedTuple):
    """A range of the chunks, which have been read."""

    chunks: range
    buffer: StagingBuffer
    #: The byte of the buffer at which each starts, if it is for a device.
    starts: list[int]
    arrays: list[Array]


class DeviceReader:
    """As a `Reader` of the plan for some outputs, but giving targets for those on devices.

    The others are planned with them, whole, so that a storage which they share is checked once.

    Attributes:
        plan: Only its `outputs`, which are the whole results, mean anything.
        sent: Which of them go to a device.
        faults, overflowed, schemes: As for a `Reader`.
    """

    def __init__(
        self,
        context: Context,
        options: ReadOptions,
        wanted: Outputs,
        *,
        scope: Scope,
        deliveries: Deliveries | None,
        budget: Budget | None,
    ) -> None:
        assert options.devices is not None
        self._devices = options.devices
        self._is_stream = deliveries is not None
        self._buffers = wanted.buffers or [None] * len(wanted.slots)
        self._round_bytes = min(max(options.threads * BYTES_PER_THREAD, FEWEST_BYTES), MOST_BYTES)

        tensors = wanted.tensors
        slots = wanted.slots
        boxes = wanted.boxes or Boxes.whole(tensors.shape[:, slots], tensors.ndim[slots])
        shape = boxes.result_shape()
        # Before they are cut up, since a stride of 0 can declare any number of chunks.
        charge(context.output_budget(), shape.prod(axis=0), WIDTHS[wanted.dtype])
        results = np.vstack([wanted.dtype, boxes.ndim, shape])
        self.sent = self._goes_to_device(wanted, boxes)
        self._chunks = self._cut(wanted, boxes)
        #: Each result's first chunk, and lastly the number of chunks.
        self._first_chunk = self._chunks.result.searchsorted(np.arange(len(slots) + 1))

        def chunk_deliveries(plan: Plan) -> list[int]:
            assert deliveries is not None
            return list(self._first_chunk[deliveries(plan._replace(outputs=results))].tolist())

        work = plan_outputs(
            context,
            options,
            self._chunk_outputs(wanted),
            scope=scope,
            deliveries=chunk_deliveries if deliveries else None,
            budget=budget,
        )
        results[0, self._chunks.result] = work.plan.outputs[0]  # The dtypes, as they were planned.
        self.plan = work.plan._replace(outputs=results)
        self._reader = Reader(context.backend, work, options.threads)
        self._chunk_bytes = work.plan.nbytes()
        aligned = -(-self._chunk_bytes // _ALIGNMENT) * _ALIGNMENT
        #: The bytes that each chunk takes of a staging buffer.
        self._staged_bytes = np.where(self.sent[self._chunks.result], aligned, 0)
        self._ring = _Ring(self._devices, min(int(self._staged_bytes.sum()), self._round_bytes))
        #: By the first result of each run, how to wait for its copies.
        self._arrivals: dict[int, Wait] = {}

        self.faults: dict[int, CheckpointError] = {}
        self.overflowed: set[int] = set()
        self.schemes: dict[int, Scheme] = {}
        self._collect_findings()

    def _goes_to_device(self, wanted: Outputs, boxes: Boxes) -> Array:
        """Return which results have a buffer on a device, or are to be made on one."""
        is_on_device = np.array([type(buffer) is DeviceBuffer for buffer in self._buffers], bool)
        if not self._devices.takes_all:
            return is_on_device
        is_new = np.array([buffer is None for buffer in self._buffers], bool)
        # What stays quantized is put together on the host.
        is_plain = NUMBERS[wanted.dtype] == wanted.dtype
        fits_numpy = np.maximum(boxes.ndim, wanted.tensors.ndim[wanted.slots]) <= NUMPY_AXES
        return np.asarray(is_on_device | (is_new & is_plain & fits_numpy))

    def _cut(self, wanted: Outputs, boxes: Boxes) -> _Chunks:
        """Return small chunks of the results that are sent, and one for each other result."""
        elements = self._round_bytes // CHUNKS_PER_ROUND // WIDTHS[wanted.dtype]
        most_elements = np.where(self.sent, elements, INT64_MAX)
        one_box_each = Joins(np.ones(len(wanted.slots), np.int64), boxes, 0 * boxes.shape)
        joins = wanted.joins or one_box_each
        result_of_box = joins.owners()

        # An empty box is cut as if it had one element, so that its record is still checked.
        has_elements = np.asarray(joins.boxes.shape.all(axis=0))
        padded = joins.boxes._replace(shape=np.where(has_elements, joins.boxes.shape, 1))
        strides = wanted.tensors.strides[:, wanted.slots[result_of_box]]
        box_of_piece, pieces, corner = chunked(padded, most_elements[result_of_box], strides)
        empty_shape = joins.boxes.shape[:, box_of_piece]
        pieces = pieces._replace(
            shape=np.where(has_elements[box_of_piece], pieces.shape, empty_shape)
        )
        result = result_of_box[box_of_piece]
        corner = corner + joins.corner[:, box_of_piece]

        # Each piece that is sent is a chunk. The pieces of any other result make one together.
        is_sent = self.sent[result]
        starts = np.flatnonzero(is_sent | (np.diff(result, prepend=-1) > 0))
        counts = np.diff(starts, append=len(result))
        return _Chunks(
            result=result[starts],
            corner=pieces.arranged(corner, 0)[:, starts],
            joins=Joins(counts, pieces, np.where(is_sent, 0, corner)),
        )

    def _chunk_outputs(self, wanted: Outputs) -> Outputs:
        """Return the chunks as the outputs of a plan."""
        result = self._chunks.result
        # Any array keeps a chunk from being mapped. It gets its real one in its round.
        buffers = [ABSENT if self.sent[at] else self._buffers[at] for at in result.tolist()]
        return Outputs(
            wanted.tensors,
            wanted.slots[result],
            dtype=wanted.dtype[result],
            boxes=self._chunks.joins.extents(),
            joins=self._chunks.joins,
            buffers=buffers,
        )

    def run(self, first: int, last: int, progress: Progress, share: int) -> list[Any]:
        """Return a range of the results, whose copies may go on until `settle(first)`."""
        results = {at: self._target(at) for at in range(first, last) if self.sent[at]}
        if self._is_stream and results:
            # These may have the memory of earlier results, which the caller has dropped but still
            # uses on some other stream of the device.
            self._devices.synchronize()
        low, high = self._first_chunk[[first, last]].tolist()
        sizes = self._chunk_bytes[low:high] + _ALIGNMENT
        bounds = [low + bound for bound in rounds(sizes, self._round_bytes)]
        try:
            with closing(read_ahead(self._read_round, bounds)) as read_rounds:
                for (start, end), read in zip(pairwise(bounds), read_rounds, strict=True):
                    self._send(read, results)
                    progress.advance(int(self._chunk_bytes[start:end].sum()))
        except BaseException:
            wait_for_copies = self._devices.mark()
            wait_for_copies()
            raise
        self._arrivals[first] = self._devices.mark()
        self._collect_findings()
        return [results[at] for at in range(first, last)]

    def settle(self, first: int) -> None:
        """Wait until the results of a run are on their devices."""
        wait_for_copies = self._arrivals.pop(first)
        wait_for_copies()

    def _target(self, at: int) -> Any:
        """Return what a result is sent to: the caller's buffer, or a new one."""
        buffer = self._buffers[at]
        if isinstance(buffer, DeviceBuffer):
            return buffer.target
        code, ndim, *shape = self.plan.outputs[:, at].tolist()
        return self._devices.empty(tuple(shape[:ndim]), NAMES[code])

    def _read_round(self, low: int, high: int, progress: Progress) -> _Round:
        """Read a range of the chunks, those for a device into the next staging buffer."""
        work = self._reader.work
        assert work.given is not None
        buffer = self._ring.acquire()
        staged_bytes = self._staged_bytes[low:high]
        starts = (staged_bytes.cumsum() - staged_bytes).tolist()
        outputs = work.plan.outputs[:, low:high]
        codes = outputs[0].tolist()
        shapes = list(unpadded(outputs[2:], outputs[1]))
        arrays = work.given[low:high]
        for at in np.flatnonzero(self.sent[self._chunks.result[low:high]]).tolist():
            arrays[at] = np.ndarray(shapes[at], carrier(NAMES[codes[at]]), buffer.array, starts[at])
        filled = self._reader.run(low, high, progress, 0, arrays)
        return _Round(range(low, high), buffer, starts, filled)

    def _send(self, read: _Round, results: dict[int, Any]) -> None:
        """Begin to copy a round's chunks to their targets. Those for the host are results."""
        for chunk, start, array in zip(read.chunks, read.starts, read.arrays, strict=True):
            result = int(self._chunks.result[chunk])
            if not self.sent[result]:
                results[result] = array
            # Where a chunk failed, the buffer still holds an earlier tensor's values.
            elif array.size and chunk not in self._reader.faults:
                extents = zip(self._chunks.corner[:, chunk].tolist(), array.shape, strict=False)
                place = tuple(slice(corner, corner + length) for corner, length in extents)
                read.buffer.send(start, results[result], place)
        self._ring.release(read.buffer)

    def _collect_findings(self) -> None:
        """Give the results what the reader has found out about their chunks."""
        result = self._chunks.result
        for chunk, error in sorted(self._reader.faults.items()):
            self.faults.setdefault(int(result[chunk]), error)
        self.overflowed.update(result[list(self._reader.overflowed)].tolist())
        while self._reader.schemes:
            chunk, scheme = self._reader.schemes.popitem()
            self.schemes[int(result[chunk])] = scheme
