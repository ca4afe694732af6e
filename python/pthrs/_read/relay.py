"""Producing results on a device, through a ring of a few buffers on the host.

Each such result is cut into chunks, which are the outputs of an ordinary plan. That runs in rounds,
each into the next buffer, while the device is still copying from the earlier ones.
"""

from contextlib import closing
from itertools import pairwise
from typing import Any, TypeAlias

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
from .devices import Devices, Elsewhere, Stage, Wait
from .joining import Joins
from .options import ReadOptions
from .planner import Deliveries, Outputs, charge, plan_outputs
from .reader import Reader, read_ahead

#: One is being read into, one is being handed to the device, and one is being copied from.
RING = 3
#: A buffer's size grows with the threads, so that each has work in every round.
BYTES_PER_THREAD, FEWEST_BYTES, MOST_BYTES = 4 << 20, 16 << 20, 64 << 20
#: Chunks are smaller than a buffer, so that rounds are nearly full.
CHUNKS_PER_ROUND = 4
_ALIGNMENT = 64

_Round: TypeAlias = tuple[int, list[int], list[Array]]


class Ring:
    """Buffers that take turns. Each is made when first needed."""

    def __init__(self, devices: Devices, nbytes: int) -> None:
        self._devices, self._nbytes, self._turn = devices, nbytes, -1
        self.stages: list[Stage] = []
        self._waits: dict[int, Wait] = {}

    def take(self) -> int:
        """The next buffer's position, once nothing is being copied from it."""
        self._turn = turn = (self._turn + 1) % RING
        if turn == len(self.stages):
            self.stages.append(self._devices.stage(self._nbytes))
        if wait := self._waits.pop(turn, None):
            wait()
        return turn

    def release(self, turn: int) -> None:
        """Note that all the copies from a buffer have begun."""
        self._waits[turn] = self._devices.mark()


class Relay:
    """As a `Reader` of the plan for these arguments, but giving targets for results on devices.

    The others are planned with them, whole, so that a storage which they share is checked once.

    Attributes:
        plan: Only its `outputs`, which are the whole results, mean anything.
        sent: Which of them go to a device.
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
        tensors, slots, target, boxes, joins, buffers = wanted
        self._devices, count = options.devices, len(slots)
        self._buffers = buffers or [None] * count
        is_new = np.array([buffer is None for buffer in self._buffers], bool)
        shape, ndim = tensors.shape[:, slots], tensors.ndim[slots]
        boxes = boxes or Boxes.at(0 * shape, shape, ndim)
        shape = boxes.arranged(boxes.shape, 1)
        # Before they are cut up, since a stride of 0 can declare any number of chunks.
        charge(context.output_budget(), shape.prod(axis=0), WIDTHS[target])
        outputs = np.vstack([target, boxes.ndim, shape])
        # What stays quantized is put together on the host.
        made = self._devices.takes_all & is_new & (NUMBERS[target] == target)
        self.sent = sent = np.array([type(b) is Elsewhere for b in self._buffers], bool) | made
        sent &= (np.maximum(boxes.ndim, ndim) <= NUMPY_AXES) | ~made

        self._most = min(max(options.threads * BYTES_PER_THREAD, FEWEST_BYTES), MOST_BYTES)
        most = np.where(sent, self._most // CHUNKS_PER_ROUND // WIDTHS[target], INT64_MAX)
        joins = joins or Joins(np.ones(count, np.int64), boxes, 0 * boxes.shape)
        owners, self._corner, chunks = _cut(joins, sent, most, tensors.strides[:, slots])
        self._owners, self._bounds = owners, owners.searchsorted(np.arange(count + 1))

        def delivered(chunked: Plan) -> list[int]:
            assert deliveries is not None
            whole = chunked._replace(outputs=outputs)
            return list(self._bounds[deliveries(whole)].tolist())

        # An array in `given` keeps a chunk from being mapped. It gets its real one in its round.
        given = [ABSENT if sent[at] else self._buffers[at] for at in owners.tolist()]
        pieces = Outputs(tensors, slots[owners], target[owners], chunks.extents(), chunks, given)
        by_chunk = delivered if deliveries else None
        work = plan_outputs(
            context, options, pieces, scope=scope, deliveries=by_chunk, budget=budget
        )
        outputs[0, owners] = work.plan.outputs[0]
        self.plan = work.plan._replace(outputs=outputs)
        self._reader = Reader(context.backend, work, options.threads)
        self._sizes = work.plan.nbytes()
        self._room = -(-self._sizes // _ALIGNMENT) * _ALIGNMENT * sent[owners]
        self._ring = Ring(self._devices, min(int(self._room.sum()), self._most))
        self._arrivals: dict[int, Wait] = {}
        self.faults: dict[int, CheckpointError] = {}
        self.overflowed: set[int] = set()
        self.schemes: dict[int, Scheme] = {}
        self._collect()

    def run(self, first: int, last: int, progress: Progress, share: int) -> list[Any]:
        """The results, whose copies may go on until `settle` is called with `first`."""
        results: dict[int, Any] = {}
        low, high = self._bounds[[first, last]].tolist()
        bounds = [low + at for at in rounds(self._sizes[low:high] + _ALIGNMENT, self._most)]
        try:
            with closing(read_ahead(self._fill, bounds)) as filled:
                for (start, end), done in zip(pairwise(bounds), filled, strict=True):
                    self._send(start, end, *done, results)
                    progress.advance(int(self._sizes[start:end].sum()))
        except BaseException:
            self._devices.mark()()
            raise
        self._arrivals[first] = self._devices.mark()
        self._collect()
        return [results[at] for at in range(first, last)]

    def settle(self, first: int) -> None:
        """Wait until the results of a run are on their devices."""
        self._arrivals.pop(first)()

    def _fill(self, low: int, high: int, progress: Progress) -> _Round:
        """Read a round of chunks. Gives its buffer, where each starts in that, and the arrays."""
        work, turn, room = self._reader.work, self._ring.take(), self._room[low:high]
        assert work.given is not None
        starts, given = (room.cumsum() - room).tolist(), work.given[low:high]
        codes, ndim, shape = np.split(work.plan.outputs[:, low:high], [1, 2])
        memory, shapes = self._ring.stages[turn].array, list(unpadded(shape, ndim[0]))
        for at in np.flatnonzero(self.sent[self._owners[low:high]]).tolist():
            given[at] = np.ndarray(shapes[at], carrier(NAMES[codes[0, at]]), memory, starts[at])
        return turn, starts, self._reader.run(low, high, progress, 0, given)

    def _send(
        self,
        low: int,
        high: int,
        turn: int,
        starts: list[int],
        arrays: list[Array],
        results: dict[int, Any],
    ) -> None:
        owners, corners = self._owners[low:high].tolist(), self._corner[:, low:high].T.tolist()
        for at, (owner, array) in enumerate(zip(owners, arrays, strict=True)):
            if owner not in results:
                results[owner] = self._target(owner) if self.sent[owner] else array
            # What a failed chunk's room holds is an earlier tensor's.
            if self.sent[owner] and array.size and low + at not in self._reader.faults:
                ends = zip(corners[at], array.shape, strict=False)
                place = tuple(slice(start, start + length) for start, length in ends)
                self._ring.stages[turn].send(starts[at], results[owner], place)
        self._ring.release(turn)

    def _target(self, at: int) -> Any:
        if isinstance(buffer := self._buffers[at], Elsewhere):
            return buffer.target
        code, ndim, *shape = self.plan.outputs[:, at].tolist()
        return self._devices.empty(tuple(shape[:ndim]), NAMES[code])

    def _collect(self) -> None:
        """Give the results what has been found out about their chunks."""
        for chunk, error in sorted(self._reader.faults.items()):
            self.faults.setdefault(int(self._owners[chunk]), error)
        self.overflowed.update(self._owners[list(self._reader.overflowed)].tolist())
        while self._reader.schemes:
            chunk, scheme = self._reader.schemes.popitem()
            self.schemes[int(self._owners[chunk])] = scheme


def _cut(joins: Joins, sent: Array, most: Array, strides: Array) -> tuple[Array, Array, Joins]:
    """Chunks of `most` elements of the results that are `sent`, and each other one whole.

    Gives each chunk's result, its corner there, and the boxes that make it up.
    """
    result, boxes = joins.owners(), joins.boxes
    # An empty box is one chunk, so that its record is still checked.
    full = np.asarray(boxes.shape.all(axis=0))
    solid = boxes._replace(shape=np.where(full, boxes.shape, 1))
    part, chunks, corner = chunked(solid, most[result], strides[:, result])
    chunks = chunks._replace(shape=np.where(full[part], chunks.shape, boxes.shape[:, part]))
    result, corner = result[part], corner + joins.corner[:, part]
    starts = np.flatnonzero(sent[result] | (np.diff(result, prepend=-1) > 0))
    made = Joins(np.diff(starts, append=len(result)), chunks, corner * ~sent[result])
    return result[starts], chunks.arranged(corner, 0)[:, starts], made
