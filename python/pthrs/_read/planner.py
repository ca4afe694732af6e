"""From tensors, boxes and dtypes to the work that produces them, for all of them at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from .._backends.protocol import Backend
from .._base.dtypes import (
    CODES,
    DTYPES,
    NAMES,
    NUMBERS,
    WIDTHS,
    Array,
    carrier,
    numpy_dtype,
    result_dtype,
)
from .._base.errors import CheckpointError, CorruptCheckpointError, UnsupportedError
from .._base.limits import Budget
from .._io.sources import detached
from .._model.columns import Tensors, joined, of_views
from .._model.plan import UNCHECKED, Plan
from .._model.records import DEFLATED, INT64_MAX, PerChannel, Tensor, View
from .._model.slices import Boxes, chunked, intersect
from .._model.vectors import firsts, rises, rounds, spread, vector
from . import computed
from .checks import checks
from .computed import Step
from .options import ReadOptions

#: Gives the bounds of the runs of a plan's outputs that are handed over together.
Deliveries: TypeAlias = Callable[[Plan], Sequence[int]]

NUMPY_AXES = 32 if np.__version__.startswith("1.") else 64
_PAIRS_AT_ONCE = 1 << 18
_NOTHING = vector(())


class Work(NamedTuple):
    """A plan, and the steps that compute what no engine can copy into its outputs."""

    plan: Plan
    #: The arrays that there are already: the caller's, and mappings.
    given: list[Array | None] | None
    #: Why outputs cannot be produced, by position.
    faults: dict[int, CheckpointError]
    steps: Sequence[Step] = ()
    #: Reads the steps' ingredients.
    staging: Plan | None = None
    #: The output of each step, in order, and the step of each ingredient.
    step_output: Array = _NOTHING
    staged_step: Array = _NOTHING

    def part(self, first: int, last: int) -> Work:
        """The work for a range of the outputs, none of which is given or has a fault."""
        low, high = self.step_output.searchsorted([first, last]).tolist()
        start, end = self.staged_step.searchsorted([low, high]).tolist()
        staging = self.staging and self.staging.part(start, end)
        owners = self.step_output[low:high] - first, self.staged_step[start:end] - low
        return Work(self.plan.part(first, last), None, {}, self.steps[low:high], staging, *owners)


@cache
def targets(dtype: str | None, cast: str, raw: bool) -> Array:
    """For each stored dtype's code, that of the result."""
    pairs = ((stored, result_dtype(stored, dtype, cast)) for stored in NAMES)
    return vector(CODES[old if raw and dtype not in ("stored", new) else new] for old, new in pairs)


@cache
def _convertible(stored: int) -> int:
    """A bit for each dtype that an engine can make of this one."""
    return sum(computed.can_convert(NAMES[stored], new) << code for code, new in enumerate(NAMES))


def charge(budget: Budget, counts: Array, widths: Array | int = 1) -> None:
    """Count bytes to be produced, whose sum may be more than 64 bits hold."""
    total = int(np.multiply(counts, widths, dtype=float).sum())
    budget.spend(total)
    if total > INT64_MAX:
        raise MemoryError(f"the results would take {total} bytes")


class _Parts(NamedTuple):
    """Boxes of stored tensors, each with its output and its corner there."""

    tensors: Tensors
    boxes: Boxes
    corner: Array
    output: Array

    def take(self, chosen: Array) -> _Parts:
        tensors, boxes = self.tensors.take(chosen), self.boxes.take(chosen)
        return _Parts(tensors, boxes, self.corner[:, chosen], self.output[chosen])

    def copies(self) -> Tensors:
        """The boxes as views with their outputs' axes."""
        tensors, boxes = self.tensors, self.boxes
        shape = boxes.arranged(boxes.shape, 1)
        copies, axes = tensors.widened(len(shape)), len(shape)
        copies.offset += (boxes.start * tensors.strides).sum(axis=0) * WIDTHS[tensors.dtype]
        copies.ndim[:], copies.shape[:axes], copies.shape[axes:] = boxes.ndim, shape, 1
        copies.strides[:axes] = boxes.arranged(tensors.strides * boxes.step, 0)
        copies.corner[:axes] = boxes.arranged(self.corner, 0)
        return copies


def plan(
    backend: Backend,
    budget: Budget,
    options: ReadOptions,
    tensors: Tensors,
    slots: Array,
    boxes: Boxes | None = None,
    out: tuple[list[Array | None], Array] | None = None,
    deliveries: Deliveries | None = None,
) -> Work:
    """The work that gives an output for each slot, none of whose tensors has a problem.

    Each is whole or one of `boxes`. `out` has buffers for some, and the codes of their dtypes.
    """
    rows = tensors if len(slots) == len(tensors) and rises(slots) else tensors.take(slots)
    target, given = targets(options.dtype, options.cast, options.raw)[rows.dtype], None
    if options.raw and tensors.specials:
        _dequantize_where_no_scheme_fits(rows, boxes, target)
    codes = set((target if out is None else target[out[1] < 0]).tolist())
    dtypes: list[np.dtype[np.generic] | None] = [None] * len(NAMES)
    for code in codes:
        dtypes[code] = (carrier if options.raw else numpy_dtype)(NAMES[code])
    if out is not None:
        given, target = list(out[0]), np.where(out[1] < 0, target, out[1])
    ndim, shape = (
        (rows.ndim, rows.shape) if boxes is None else (boxes.ndim, boxes.arranged(boxes.shape, 1))
    )
    # A mapped view is charged for too: whoever walks it pays for every element.
    charge(budget, shape.prod(axis=0), WIDTHS[target])

    outputs, output = np.concatenate([target[None], ndim[None], shape]), np.arange(len(slots))
    work = Work(Plan(outputs, dtypes, rows, output, output), given, {})
    if max(len(shape), len(rows.shape)) > NUMPY_AXES:
        for at in np.flatnonzero(np.maximum(ndim, rows.ndim) > NUMPY_AXES).tolist():
            work.faults[at] = UnsupportedError(f"NumPy cannot make over {NUMPY_AXES} axes")
            outputs[1:3, at] = 1, 0
    irregular = (
        work.faults or np.count_nonzero(rows.piece_count) or _is_odd(rows, target) is not None
    )
    if boxes is not None or irregular:
        whole = np.zeros(rows.shape.shape, np.int64)
        parts = _Parts(rows, boxes or Boxes.at(whole, rows.shape, ndim), whole, output)
        if irregular:
            parts = parts.take(np.delete(output, list(work.faults)))
            work = _with_steps(work, _in_pieces(tensors, slots, parts), budget)
        else:
            work = work._replace(plan=work.plan._replace(copies=parts.copies()))
    return _with_checks(backend, budget, options, work, deliveries)


def _is_odd(tensors: Tensors, target: Array) -> Array | None:
    """Which of these an engine cannot simply copy to these dtypes, if any."""
    odd, converted = tensors.special != 0, tensors.dtype != target
    if np.count_nonzero(converted):
        for code in set(tensors.dtype[converted].tolist()):
            odd |= (tensors.dtype == code) & (_convertible(code) >> target & 1 == 0)
    return odd if np.count_nonzero(odd) else None


def _result_axis(boxes: Boxes | None, at: int, axis: int) -> int | None:
    """Where a stored axis is in a result, unless an integer took it."""
    if boxes is None or boxes.axes is None:
        return axis
    return next(iter(np.flatnonzero(boxes.axes[:, at] == axis).tolist()), None)


def _dequantize_where_no_scheme_fits(rows: Tensors, boxes: Boxes | None, target: Array) -> None:
    for at in np.flatnonzero(NUMBERS[target] != target).tolist():
        tensor = rows.tensor(at)
        axis = tensor.quantization.axis if isinstance(tensor.quantization, PerChannel) else None
        if tensor.view is None or (axis is not None and _result_axis(boxes, at, axis) is None):
            target[at] = CODES[DTYPES[tensor.dtype].default]


def _in_pieces(tensors: Tensors, slots: Array, parts: _Parts) -> _Parts:
    """The parts with each of a sharded tensor replaced by those of the pieces that it meets."""
    counts = parts.tensors.piece_count
    if not counts.any():
        return parts
    first = np.where(counts, parts.tensors.first_piece, slots[parts.output])
    found = []
    for low, high in pairwise(rounds(np.maximum(counts, 1), _PAIRS_AT_ONCE)):
        owner, number = spread(np.maximum(counts[low:high], 1))
        owner, piece = owner + low, first[owner + low] + number
        met, _ = intersect(
            parts.boxes.take(owner), tensors.corner[:, piece], tensors.shape[:, piece]
        )
        found.append(np.vstack([owner, piece])[:, met.shape.all(axis=0) | (counts[owner] == 0)])
    owner, piece = np.hstack(found)
    pieces = tensors.take(piece)
    boxes, corner = intersect(parts.boxes.take(owner), pieces.corner, pieces.shape)
    return _Parts(pieces, boxes, corner, parts.output[owner])


def _with_steps(work: Work, parts: _Parts, budget: Budget) -> Work:
    """The work with copies for these parts, and steps for those that have to be computed."""
    target = work.plan.outputs[0, parts.output]
    if (odd := _is_odd(parts.tensors, target)) is None:
        return work._replace(plan=work.plan._replace(copies=parts.copies(), output=parts.output))
    direct: dict[int, View] = {}
    derived: dict[int, Tensor] = {}
    steps: list[tuple[int, Step]] = []
    for at in np.flatnonzero(odd).tolist():
        try:
            tensor = parts.tensors.tensor(at)._replace(pieces=())
        except (CorruptCheckpointError, UnsupportedError) as error:
            work.faults.setdefault(int(parts.output[at]), detached(error))
            continue
        if tensor.view is None:  # it is sharded, and empty
            continue
        if computed.is_direct(tensor, numbers := NAMES[NUMBERS[target[at]]]):
            direct[at] = tensor.view
        else:
            derived[at] = tensor
        if numbers != NAMES[target[at]]:
            box, axis = parts.boxes.box(at, len(tensor.shape)), None
            if isinstance(scheme := tensor.quantization, PerChannel):
                budget.spend(16 * len(box[scheme.axis]))
                axis = _result_axis(parts.boxes, at, scheme.axis)
            steps.append((at, Step(tensor, box, numbers, None, axis)))
    steps = sorted(steps + _chunks(parts, derived, target), key=lambda step: step[0])

    def labelled(views: list[View], origins: Array) -> Tensors:
        made = of_views(views)
        made.labels, made.file[:] = parts.tensors.labels, parts.tensors.file[origins]
        return made.compacted()

    plain, origins = np.flatnonzero(~odd), vector(at for at, _ in steps)
    copied = np.concatenate([plain, vector(direct)])
    stored = [
        parts.tensors.take(plain).compacted(),
        labelled(list(direct.values()), vector(direct)),
    ]
    kept = parts.take(np.sort(copied))._replace(tensors=joined(stored).take(copied.argsort()))
    wanted = [computed.ingredients(step) for _, step in steps]
    staged_step, count = spread(vector(map(len, wanted)))[0], len(copied)
    staged = labelled([view for each in wanted for view, _ in each], origins[staged_step])
    both = joined([kept.copies(), staged])
    both.record[:] = firsts(both.source, both.start, both.end, both.crc)
    codes, every = vector(CODES[to] for each in wanted for _, to in each), np.arange(len(staged))
    outputs = np.vstack([codes, staged.ndim, staged.shape])
    staging = Plan(outputs, list(map(carrier, NAMES)), both.between(count, len(both)), every, every)
    plan = work.plan._replace(copies=both.between(0, count), output=kept.output)
    computing = [step for _, step in steps], staging, parts.output[origins], staged_step
    return Work(plan, work.given, work.faults, *computing)


def _chunks(parts: _Parts, derived: dict[int, Tensor], target: Array) -> list[tuple[int, Step]]:
    """Steps of a bounded size that compute some of the parts, each with its part's position."""
    positions = vector(derived)
    some = parts.take(positions)
    owners, boxes, corner = chunked(some.boxes, computed.STEP_ELEMENTS, some.tensors.strides)
    low = boxes.arranged(corner + some.corner[:, owners], 0)
    places = zip(low.T.tolist(), (low + boxes.arranged(boxes.shape, 1)).T.tolist(), strict=True)
    steps = []
    for chunk, (at, ends) in enumerate(zip(positions[owners].tolist(), places, strict=True)):
        tensor, place = derived[at], tuple(map(slice, *ends))[: boxes.ndim[chunk]]
        box = boxes.box(chunk, len(tensor.shape))
        steps.append((at, Step(tensor, box, NAMES[NUMBERS[target[at]]], place)))
    return steps


def _with_checks(
    backend: Backend,
    budget: Budget,
    options: ReadOptions,
    work: Work,
    deliveries: Deliveries | None,
) -> Work:
    """The work with its mappings and checks, which depend on what is left to be copied."""
    plan, staging, given, mapped = work.plan, work.staging, work.given, None
    copies, owners, count = plan.copies, plan.output, len(plan.output)
    if staging:
        copies = plan.copies.like(np.hstack([copies.data, staging.copies.data]))
        owners = np.concatenate([owners, work.step_output[work.staged_step]])
    if np.count_nonzero(deflated := copies.method == DEFLATED):
        _, once = np.unique(copies.record[deflated], return_index=True)
        charge(budget, copies.size[deflated][once])
    if options.mmap:
        from .mapping import map_outputs

        eligible = np.ones(plan.outputs.shape[1], bool)
        if given is not None:
            eligible[:] = [array is None for array in given]
        eligible[owners[count:]] = eligible[list(work.faults)] = False
        given, mapped = given or [None] * len(eligible), np.zeros(len(copies), bool)
        mapped[:count] = map_outputs(backend, plan, eligible, given, options.wrap is not None)
    groups = (
        0 * owners if deliveries is None else np.searchsorted(deliveries(plan), owners, "right")
    )
    check = checks(copies, options.verify, mapped, groups)
    plan = plan._replace(check=check[:count])
    if mapped is not None:
        kept = np.flatnonzero(~mapped[:count] | (plan.check != UNCHECKED))
        plan = Plan(plan.outputs, plan.dtypes, plan.copies.take(kept), owners[kept], check[kept])
        plan.copies.ndim[mapped[kept]], plan.copies.shape[0, mapped[kept]] = 1, 0
    staging = staging and staging._replace(check=check[count:])
    return Work(plan, given, work.faults, work.steps, staging, work.step_output, work.staged_step)
