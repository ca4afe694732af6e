"""From tensors, boxes and dtypes to the work that produces them, for all of them at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._backends.protocol import Backend
from .._base import dtypes
from .._base.dtypes import IN_NUMPY, NAMES, NUMBERS, WIDTHS, Array
from .._base.errors import CheckpointError, UnsupportedError
from .._base.limits import Budget
from .._table.columns import Tensors
from .._table.plan import UNCHECKED, Parts, Plan
from .._table.records import DEFLATED, INT64_MAX, NUMPY_AXES, STORED
from .._table.slices import Boxes
from .._table.vectors import any_set, grouped, rises
from . import checks
from .checks import Scope, VerifiedRecords
from .context import Context
from .joining import Joins
from .options import ReadOptions
from .staging import Staging, dequantize_undescribed, needs_compute, plan_steps

#: Gives the bounds of the runs of a plan's outputs that are handed over together.
Deliveries: TypeAlias = Callable[[Plan], Sequence[int]]
#: For each output, the array to fill, or `None` for a new one.
Given: TypeAlias = list[Array | None]


class Outputs(NamedTuple):
    """The arrays that a call wants. Every field but `tensors` has an entry for each."""

    tensors: Tensors
    #: The tensor that each comes from. None of those has a problem.
    slots: Array
    #: The code of each one's dtype.
    dtype: Array
    #: What each takes of its tensor, unless all are whole.
    boxes: Boxes | None = None
    #: The several boxes that make up each, if any has several. `boxes` are then their extents.
    joins: Joins | None = None
    #: The caller's arrays, if there are any.
    buffers: Given | None = None


class Work(NamedTuple):
    """A plan, with all that an engine does not do for it."""

    plan: Plan
    #: The steps that compute the values which the plan's copies do not give.
    staging: Staging | None
    #: The arrays that there are already: the caller's, and mappings.
    given: Given | None
    #: Why outputs cannot be produced, by position.
    faults: dict[int, CheckpointError]
    #: As in `ReadOptions`.
    concurrent: bool
    #: Where to note the records that pass their CRCs.
    verified: VerifiedRecords | None = None

    def part(self, first: int, last: int) -> "Work":
        """Return the work for a range of the outputs, none of which is given or has a fault.

        It refers to no other output's source, so that it can be sent to another process.
        """
        staging = self.staging.part(first, last) if self.staging else None
        return Work(self.plan.part(first, last), staging, None, {}, self.concurrent)


def targets(options: ReadOptions, stored: Array) -> Array:
    """Return the codes of the results' dtypes, for options that have no patterns."""
    assert not options.patterns
    return np.asarray(dtypes.result_codes(options.dtype, options.cast, options.raw)[stored])


def charge(budget: Budget, counts: Array, widths: Array | int = 1) -> None:
    """Count bytes to be produced, whose sum may be more than 64 bits hold."""
    total = int(np.multiply(counts, widths, dtype=float).sum())
    budget.spend(total)
    if total > INT64_MAX:
        raise MemoryError(f"the results would take {total} bytes")


def plan_outputs(
    context: Context,
    options: ReadOptions,
    outputs: Outputs,
    *,
    scope: Scope = "whole",
    deliveries: Deliveries | None = None,
    budget: Budget | None = None,
) -> Work:
    """Return the work that produces some outputs, having charged for it. No tensor is read.

    Args:
        options: Its `dtype` and `cast` play no part, since each output has its own dtype.
        scope: What `verify="auto"` may leave unchecked.
        deliveries: Needed if some outputs are handed over before all are read.
        budget: What the outputs count against, if not a call's usual allowance.
    """
    budget = budget or context.output_budget()
    tensors, slots, target, boxes = outputs[:4]
    is_all = len(slots) == len(tensors) and rises(slots)
    chosen = tensors if is_all else tensors.take(slots)
    if options.raw and tensors.specials:
        target = dequantize_undescribed(chosen, boxes, target, outputs.buffers)
    dtype_by_code = _numpy_dtypes(target, outputs.buffers, raw=options.raw)
    ndim = boxes.ndim if boxes else chosen.ndim
    shape = boxes.result_shape() if boxes else chosen.shape
    # A mapped view is charged for too: whoever walks it pays for every element.
    charge(budget, shape.prod(axis=0), WIDTHS[target])
    described = np.concatenate([target[None], ndim[None], shape])
    faults = _refuse_too_many_axes(described, chosen)

    # Whole, plain tensors are their own copies.
    copies = chosen
    output = np.arange(len(slots))
    staging = None
    anchored = None
    has_anchors = scope in ("chunk", "rank") and options.verify is None
    is_computed = needs_compute(chosen, target)
    if boxes or faults or has_anchors or any_set(chosen.piece_count) or any_set(is_computed):
        parts = _parts(outputs, chosen, list(faults))
        if has_anchors:
            anchored = checks.holds_anchor(tensors, slots, parts)
        if parts.tensors is not chosen:
            parts = parts._replace(tensors=parts.tensors.parsed(options.concurrent))
            is_computed = needs_compute(parts.tensors, target[parts.output])
        if any_set(is_computed):
            split = plan_steps(parts, is_computed, target[parts.output], faults)
            copies = split.copies
            output = parts.output[split.copied_parts]
            staging = split.staging
            if anchored is not None:
                anchored = anchored[np.append(split.copied_parts, split.ingredient_parts)]
        else:
            copies = parts.copies()
            output = parts.output

    plan = Plan(described, dtype_by_code, copies, output, np.full(len(copies), UNCHECKED))
    work = Work(plan, staging, outputs.buffers, faults, options.concurrent)
    return _add_checks(context, options, work, budget, scope, deliveries, anchored)


def _numpy_dtypes(target: Array, buffers: Given | None, *, raw: bool) -> list[np.dtype[Any] | None]:
    """Return `Plan.dtypes`. One that NumPy lacks needs an extra, unless buffers stand for it."""
    by_code: list[np.dtype[Any] | None] = [None] * len(NAMES)
    for code in np.bincount(target).nonzero()[0].tolist():
        if raw or IN_NUMPY[code]:
            by_code[code] = dtypes.carrier(NAMES[code])
        elif buffers is None or type(None) in _types_at(buffers, np.flatnonzero(target == code)):
            by_code[code] = dtypes.numpy_dtype(NAMES[code])
    return by_code


def _types_at(buffers: Given, positions: Array) -> set[type]:
    return set(map(type, map(buffers.__getitem__, positions.tolist())))


def _refuse_too_many_axes(described: Array, chosen: Tensors) -> dict[int, CheckpointError]:
    """Return a fault for each output that NumPy cannot make, and describe those as empty."""
    faults: dict[int, CheckpointError] = {}
    if max(len(described) - 2, len(chosen.shape)) > NUMPY_AXES:
        for at in np.flatnonzero(np.maximum(described[1], chosen.ndim) > NUMPY_AXES).tolist():
            faults[at] = UnsupportedError(f"NumPy cannot make over {NUMPY_AXES} axes")
            described[1, at] = 1
            described[2, at] = 0
    return faults


def _parts(outputs: Outputs, chosen: Tensors, failed: list[int]) -> Parts:
    """Return the boxes of stored tensors and pieces that make up all but the `failed` outputs.

    `chosen` has each output's tensor.
    """
    if outputs.joins:
        owners = outputs.joins.owners()
        boxes = outputs.joins.boxes
        corner = outputs.joins.corner
        parts = Parts(chosen.take(owners), outputs.slots[owners], boxes, corner, owners)
    else:
        corner = np.zeros(chosen.shape.shape, np.int64)
        boxes = outputs.boxes or Boxes.at(corner, chosen.shape, chosen.ndim)
        parts = Parts(chosen, outputs.slots, boxes, corner, np.arange(len(chosen)))
    if failed:
        parts = parts.take(np.flatnonzero(~np.isin(parts.output, failed)))
    return parts.in_pieces(outputs.tensors)


def _add_checks(
    context: Context,
    options: ReadOptions,
    work: Work,
    budget: Budget,
    scope: Scope,
    deliveries: Deliveries | None,
    anchored: Array | None,
) -> Work:
    """Return the work with its mappings, and its checks, which depend on what is left to copy."""
    plan = work.plan
    # The plan's copies come first in these, and then those of the steps' ingredients.
    copies, owners = _all_copies(work)
    count = len(plan.copies)
    _charge_for_inputs(budget, work, copies)
    mapped = None
    if options.mmap:
        given, mapped = _map_outputs(context.backend, work, owners, options.wrap is not None)
        work = work._replace(given=given)

    if options.verify is None:
        due = checks.due_by_default(
            copies, scope, context.verified, mapped=mapped, anchored=anchored
        )
    else:
        due = (copies.crc != 0) & options.verify
    if any_set(due):
        delivery = np.searchsorted(deliveries(plan), owners, "right") if deliveries else None
        check = checks.schedule(copies, due, delivery)
        plan.check[:] = check[:count]
        if work.staging:
            work.staging.plan.check[:] = check[count:]
        work = work._replace(verified=context.verified)
    if mapped is not None:
        work = work._replace(plan=_without_mapped(plan, mapped[:count], due[:count]))
    return work


def _all_copies(work: Work) -> tuple[Tensors, Array]:
    """Return the copies of a work's plan and then of its steps, and the output that each is for."""
    plan = work.plan
    if not work.staging:
        return plan.copies, plan.output
    copies = plan.copies.like(np.hstack([plan.copies.data, work.staging.plan.copies.data]))
    return copies, np.append(plan.output, work.staging.owners())


def _charge_for_inputs(budget: Budget, work: Work, copies: Tensors) -> None:
    """Count what has to be produced on the way to the outputs, and is not bounded by them."""
    if work.staging:
        # An empty result may still have any number of scales.
        is_empty = ~work.plan.outputs[2:, work.staging.owners()].all(axis=0)
        charge(budget, work.staging.plan.nbytes()[is_empty])
    deflated = copies.method == DEFLATED
    if any_set(deflated):
        _, once = np.unique(copies.record[deflated], return_index=True)
        charge(budget, copies.size[deflated][once])


def _map_outputs(
    backend: Backend, work: Work, owners: Array, for_torch: bool
) -> tuple[Given, Array]:
    """Make views of the files for the outputs whose stored bytes are their result.

    `owners` has the output of each of `_all_copies`. Returns the new `Work.given`, and which of
    those copies the views stand for. The rest, even if damaged, are left to be copied.
    """
    plan = work.plan
    copies = plan.copies
    given: Given = list(work.given or [None] * plan.outputs.shape[1])
    is_one_copy = np.bincount(owners, minlength=len(given)) == 1
    if work.given:
        is_one_copy &= [array is None for array in given]
    is_one_copy[list(work.faults)] = False

    mappable = is_one_copy[plan.output] & copies.shape.all(axis=0)
    mappable &= (copies.dtype == NUMBERS[plan.outputs[0, plan.output]]) & (copies.method == STORED)
    mappable &= (copies.big_endian == 0) | (WIDTHS[copies.dtype] == 1)
    if for_torch:
        mappable &= ((copies.strides >= 0) | (copies.shape == 1)).all(axis=0)

    spared = []
    for number, chosen in grouped(copies.source, mappable.nonzero()[0]):
        source = copies.sources[number]
        start = int(copies.start[chosen].min())
        mapping = source.map(backend.map_file, start, int(copies.end[chosen].max()), for_torch)
        if mapping is None:
            continue
        views = backend.map_views(plan, chosen, source, mapping, start, for_torch)
        outputs = plan.output[chosen].tolist()
        for copy, output, view in zip(chosen.tolist(), outputs, views, strict=True):
            if view is not None:
                given[output] = view
                spared.append(copy)
    mapped = np.zeros(len(owners), bool)
    mapped[spared] = True
    return given, mapped


def _without_mapped(plan: Plan, mapped: Array, due: Array) -> Plan:
    """Return a plan without the copies that mappings stand for.

    One whose record is checked stays, with no elements, so that a failure is traced to its output.
    """
    kept = np.flatnonzero(~mapped | due)
    copies = plan.copies.take(kept)
    copies.ndim[mapped[kept]] = 1
    copies.shape[0, mapped[kept]] = 0
    return Plan(plan.outputs, plan.dtypes, copies, plan.output[kept], plan.check[kept])
