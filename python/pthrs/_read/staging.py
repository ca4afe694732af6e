"""Planning the steps that compute what no engine can copy: a bounded box of a tensor at a time."""

from typing import NamedTuple

import numpy as np

from .._base.dtypes import CODES, DTYPES, NAMES, NUMBERS, Array, carrier
from .._base.errors import FAULTS, CheckpointError
from .._io.sources import detached
from .._table.columns import Tensors, joined
from .._table.plan import Parts, Plan
from .._table.records import PerChannel, Tensor, View
from .._table.slices import Boxes, chunked
from .._table.vectors import vector
from . import computed
from .computed import Step

# Working this many at a time keeps the intermediate arrays small, and in cache.
_STEP_ELEMENTS = 1 << 18


class Staging(NamedTuple):
    """Steps in the order of their `output`, and a plan whose outputs are their ingredients."""

    steps: list[Step]
    output: Array
    plan: Plan
    #: Where each step's ingredients start, and where the last one's end.
    bounds: Array

    def owners(self) -> Array:
        """The output that each ingredient is for."""
        return self.output.repeat(np.diff(self.bounds))

    def part(self, first: int, last: int) -> "Staging":
        """That of a range of the outputs."""
        low, high = self.output.searchsorted([first, last]).tolist()
        bounds, output = self.bounds[low : high + 1], self.output[low:high] - first
        plan = self.plan.part(bounds[0], bounds[-1])
        return Staging(self.steps[low:high], output, plan, bounds - bounds[0])


def _channel_axis(tensor: Tensor, boxes: Boxes | None, at: int) -> int | None:
    """The result's axis that has a scale for each position, or -1 if an integer took it."""
    if not isinstance(scheme := tensor.quantization, PerChannel):
        return None
    if boxes is None or boxes.axes is None:
        return scheme.axis
    return next(iter(np.flatnonzero(boxes.axes[:, at] == scheme.axis).tolist()), -1)


def settle_quantized(tensors: Tensors, boxes: Boxes | None, target: Array) -> None:
    """Have those results dequantized that were to stay quantized, but that no scheme describes."""
    for at in np.flatnonzero(NUMBERS[target] != target).tolist():
        tensor = tensors.tensor(at)
        if tensor.view is None or _channel_axis(tensor, boxes, at) == -1:
            target[at] = CODES[DTYPES[tensor.dtype].default]


def set_apart(
    parts: Parts, odd: Array, target: Array, faults: dict[int, CheckpointError]
) -> tuple[Tensors, Array, Staging]:
    """The copies and their outputs, and steps for those of the `odd` parts that need them."""
    direct: dict[int, View] = {}
    derived: dict[int, Tensor] = {}
    steps: list[tuple[int, Step]] = []
    for at in np.flatnonzero(odd).tolist():
        try:
            tensor = parts.tensors.tensor(at)._replace(pieces=())
        except FAULTS as error:
            faults.setdefault(int(parts.output[at]), detached(error))
            continue
        if tensor.view is None:  # it is sharded, and empty
            continue
        numbers = NAMES[NUMBERS[target[at]]]
        if computed.is_direct(tensor, numbers) or not parts.boxes.shape[:, at].all():
            direct[at] = tensor.view
        else:
            derived[at] = tensor
        if numbers != NAMES[target[at]]:
            box = parts.boxes.box(at, len(tensor.shape))
            axis = _channel_axis(tensor, parts.boxes, at)
            scheme = tensor.quantization
            follows = isinstance(scheme, PerChannel) and bool(parts.corner[scheme.axis, at])
            steps.append((at, Step(tensor, box, numbers, None, axis, follows)))
    steps = sorted(steps + _chunks(parts, derived, target), key=lambda step: step[0])

    plain, found = np.flatnonzero(~odd), parts.tensors.viewing(vector(direct), [*direct.values()])
    copied, origins = np.append(plain, vector(direct)), vector(at for at, _ in steps)
    stored = joined([parts.tensors.take(plain).compacted(), found]).take(copied.argsort())
    kept = parts.take(np.sort(copied))._replace(tensors=stored)
    wanted = [computed.ingredients(step) for _, step in steps]
    counts, views = vector(map(len, wanted)), [view for each in wanted for view, _ in each]
    both = joined([kept.copies(), parts.tensors.viewing(origins.repeat(counts), views)])
    both.renumber()
    staged, every = both.between(len(copied), len(both)), np.arange(len(views))
    codes = vector(CODES[dtype] for each in wanted for _, dtype in each)
    outputs, bounds = np.vstack([codes, staged.ndim, staged.shape]), np.append(0, counts)
    plan = Plan(outputs, list(map(carrier, NAMES)), staged, every, every)
    staging = Staging([step for _, step in steps], parts.output[origins], plan, bounds.cumsum())
    return both.between(0, len(copied)), kept.output, staging


def _chunks(parts: Parts, derived: dict[int, Tensor], target: Array) -> list[tuple[int, Step]]:
    """Steps of a bounded size that compute some of the parts, each with its part's position."""
    positions = vector(derived)
    some = parts.take(positions)
    owners, boxes, corner = chunked(some.boxes, _STEP_ELEMENTS, some.tensors.strides)
    low = boxes.arranged(corner + some.corner[:, owners], 0)
    places = zip(low.T.tolist(), (low + boxes.arranged(boxes.shape, 1)).T.tolist(), strict=True)
    steps = []
    for chunk, (at, ends) in enumerate(zip(positions[owners].tolist(), places, strict=True)):
        tensor, place = derived[at], tuple(map(slice, *ends))[: boxes.ndim[chunk]]
        box = boxes.box(chunk, len(tensor.shape))
        steps.append((at, Step(tensor, box, NAMES[NUMBERS[target[at]]], place)))
    return steps
