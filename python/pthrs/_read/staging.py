"""Planning the steps that compute what no engine can copy: a bounded box of a tensor at a time.

A step's *ingredients* are the stored views that it needs, such as a box of integers and their
scales. They are the outputs of a second plan, which is run a few steps at a time.
"""

from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from .._base.dtypes import CODES, DTYPES, NAMES, NUMBERS, Array, carrier
from .._base.errors import FAULTS, CheckpointError
from .._io.sources import detached
from .._table.columns import Tensors, joined
from .._table.plan import UNCHECKED, Parts, Plan, can_convert
from .._table.records import PerChannel, Tensor, View
from .._table.slices import Boxes, chunked
from .._table.vectors import vector
from . import computed
from .computed import Step

# Working on this many at a time keeps the intermediate arrays small, and in cache.
_STEP_ELEMENTS = 1 << 18
#: In place of the axis that has a scale for each position, if an integer index took it away.
_INDEXED_AWAY = -1


class Staging(NamedTuple):
    """Steps in the order of their outputs, and a plan whose outputs are their ingredients."""

    steps: list[Step]
    #: The output that each step is for.
    output: Array
    plan: Plan
    #: Where each step's ingredients start among the plan's outputs, and where the last one's end.
    bounds: Array

    def owners(self) -> Array:
        """Return the output that each ingredient is for."""
        return self.output.repeat(np.diff(self.bounds))

    def part(self, first: int, last: int) -> "Staging":
        """Return the staging for a range of the outputs."""
        low, high = self.output.searchsorted([first, last]).tolist()
        bounds = self.bounds[low : high + 1]
        return Staging(
            steps=self.steps[low:high],
            output=self.output[low:high] - first,
            plan=self.plan.part(bounds[0], bounds[-1]),
            bounds=bounds - bounds[0],
        )


class Split(NamedTuple):
    """Parts, divided into those that an engine copies and those that steps compute."""

    copies: Tensors
    staging: Staging
    #: The position of the part that each copy, and each ingredient, is for.
    copied_parts: Array
    ingredient_parts: Array


class _PartStep(NamedTuple):
    part: int
    step: Step


@cache
def _engine_cannot_convert() -> Array:
    """Return a table with a row for each stored dtype's code, and a column for each target's."""
    return ~np.array([[can_convert(stored, target) for target in NAMES] for stored in NAMES])


def needs_compute(tensors: Tensors, target: Array) -> Array:
    """Return which tensors an engine may be unable simply to copy to these dtypes."""
    found: Array = tensors.special != 0
    if np.count_nonzero(tensors.dtype != target):
        found |= _engine_cannot_convert()[tensors.dtype, target]
    return found


def _channel_axis(tensor: Tensor, boxes: Boxes | None, at: int) -> int | None:
    """Return the result's axis that has a scale for each position, `_INDEXED_AWAY` or `None`."""
    scheme = tensor.quantization
    if not isinstance(scheme, PerChannel):
        return None
    if boxes is None or boxes.axes is None:
        return scheme.axis
    axes = boxes.axes[:, at].tolist()
    return int(axes.index(scheme.axis)) if scheme.axis in axes else _INDEXED_AWAY


def dequantize_undescribed(
    tensors: Tensors, boxes: Boxes | None, target: Array, buffers: Sequence[object] | None
) -> Array:
    """Return `target`, with floats for the new quantized results that no one scheme describes."""
    target = target.copy()
    for at in np.flatnonzero(NUMBERS[target] != target).tolist():
        if buffers is not None and buffers[at] is not None:
            continue
        tensor = tensors.tensor(at)
        if tensor.view is None or _channel_axis(tensor, boxes, at) == _INDEXED_AWAY:
            target[at] = CODES[DTYPES[tensor.dtype].default]
    return target


def plan_steps(
    parts: Parts, is_computed: Array, target: Array, faults: dict[int, CheckpointError]
) -> Split:
    """Look at each part that `needs_compute`, and plan either its steps or a copy after all.

    `target` has each part's dtype code. A piece that cannot be parsed adds to `faults`.
    """
    direct: dict[int, View] = {}
    derived: dict[int, Tensor] = {}
    steps: list[_PartStep] = []
    for at in np.flatnonzero(is_computed).tolist():
        try:
            tensor = parts.tensors.tensor(at)._replace(pieces=())
        except FAULTS as error:
            faults.setdefault(int(parts.output[at]), detached(error))
            continue
        if tensor.problem:  # It is a piece that has only now been parsed.
            faults.setdefault(int(parts.output[at]), tensor.problem.error())
            continue
        if tensor.view is None:  # It is sharded, and empty.
            continue
        array_dtype = NAMES[NUMBERS[target[at]]]
        is_empty = not parts.boxes.shape[:, at].all()
        if is_empty and tensor.recipe:  # Its view has another shape, so no box of it is a copy.
            continue
        if is_empty or computed.is_direct(tensor, array_dtype):
            direct[at] = tensor.view
        else:
            derived[at] = tensor
        stays_quantized = array_dtype != NAMES[target[at]]
        if stays_quantized:
            steps.append(_PartStep(at, _scheme_step(parts, at, tensor, array_dtype)))
    steps += _value_steps(parts, derived, target)
    steps.sort(key=attrgetter("part"))

    copies, copied_parts = _copies(parts, np.flatnonzero(~is_computed), direct)
    ingredients = [computed.ingredients(step) for _, step in steps]
    counts = vector(map(len, ingredients))
    step_parts = vector(part for part, _ in steps)
    ingredient_parts = step_parts.repeat(counts)
    views = [ingredient.view for each in ingredients for ingredient in each]
    codes = vector(CODES[ingredient.dtype] for each in ingredients for ingredient in each)

    # The two plans number their records alike, so that one CRC can be carried through both.
    both = joined([copies, parts.tensors.viewing(ingredient_parts, views)])
    both.renumber()
    staged = both.between(len(copies), len(both))
    plan = Plan(
        outputs=np.vstack([codes, staged.ndim, staged.shape]),
        dtypes=list(map(carrier, NAMES)),
        copies=staged,
        output=np.arange(len(staged)),
        check=np.full(len(staged), UNCHECKED),
    )
    bounds = np.append(0, counts).cumsum()
    staging = Staging([step for _, step in steps], parts.output[step_parts], plan, bounds)
    return Split(both.between(0, len(copies)), staging, copied_parts, ingredient_parts)


def _copies(parts: Parts, plain: Array, direct: dict[int, View]) -> tuple[Tensors, Array]:
    """Return the copies of the `plain` parts and of those with views, and each one's part."""
    positions = np.append(plain, vector(direct))
    order = positions.argsort()
    viewed = parts.tensors.viewing(vector(direct), list(direct.values()))
    stored = joined([parts.tensors.take(plain).compacted(), viewed]).take(order)
    return parts.take(positions[order])._replace(tensors=stored).copies(), positions[order]


def _scheme_step(parts: Parts, at: int, tensor: Tensor, array_dtype: str) -> Step:
    """Return the step that gathers the scales and zero points of a part that stays quantized."""
    scheme = tensor.quantization
    return Step(
        tensor=tensor,
        box=parts.boxes.box(at, len(tensor.shape)),
        target=array_dtype,
        place=None,
        axis=_channel_axis(tensor, parts.boxes, at),
        follows=isinstance(scheme, PerChannel) and bool(parts.corner[scheme.axis, at]),
    )


def _value_steps(parts: Parts, derived: dict[int, Tensor], target: Array) -> list[_PartStep]:
    """Return steps of a bounded size that compute the values of the parts at these positions."""
    positions = vector(derived)
    chosen = parts.take(positions)
    owners, boxes, corner = chunked(chosen.boxes, _STEP_ELEMENTS, chosen.tensors.strides)
    low = boxes.arranged(corner + chosen.corner[:, owners], 0)
    starts = low.T.tolist()
    stops = (low + boxes.result_shape()).T.tolist()
    steps = []
    for chunk, at in enumerate(positions[owners].tolist()):
        tensor = derived[at]
        box = boxes.box(chunk, len(tensor.shape))
        place = tuple(map(slice, starts[chunk], stops[chunk]))[: boxes.ndim[chunk]]
        steps.append(_PartStep(at, Step(tensor, box, NAMES[NUMBERS[target[at]]], place)))
    return steps
