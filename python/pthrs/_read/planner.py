"""From tensors, boxes and dtypes to the work that produces them, for all of them at once."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._backends.protocol import Backend
from .._base import dtypes
from .._base.dtypes import CODES, NAMES, NUMBERS, WIDTHS, Array
from .._base.errors import CheckpointError, UnsupportedError
from .._base.limits import Budget
from .._table.columns import Tensors
from .._table.plan import UNCHECKED, Parts, Plan
from .._table.records import DEFLATED, INT64_MAX, STORED
from .._table.slices import Boxes
from .._table.vectors import firsts, grouped, rises, vector
from .checks import checks
from .computed import can_convert
from .context import Context
from .joining import Joins
from .options import ReadOptions
from .staging import Staging, set_apart, settle_quantized

#: Gives the bounds of the runs of a plan's outputs that are handed over together.
Deliveries: TypeAlias = Callable[[Plan], Sequence[int]]
Given: TypeAlias = list[Array | None]

NUMPY_AXES = 32 if np.__version__.startswith("1.") else 64


class Work(NamedTuple):
    """A plan, with all that an engine does not do for it."""

    plan: Plan
    staging: Staging | None
    #: The arrays that there are already: the caller's, and mappings.
    given: Given | None
    #: Why outputs cannot be produced, by position.
    faults: dict[int, CheckpointError]
    #: As in `ReadOptions`.
    side_by_side: bool

    def part(self, first: int, last: int) -> "Work":
        """The work for a range of the outputs, none of which is given or has a fault."""
        staging = self.staging and self.staging.part(first, last)
        return Work(self.plan.part(first, last), staging, None, {}, self.side_by_side)


@cache
def _targets(dtype: str | None, cast: str, raw: bool) -> Array:
    """For each stored dtype's code, that of the result."""
    pairs = ((stored, dtypes.result_dtype(stored, dtype, cast)) for stored in NAMES)
    return vector(CODES[old if raw and dtype not in ("stored", new) else new] for old, new in pairs)


def targets(options: ReadOptions, stored: Array, rules: Array | None = None) -> Array:
    """The codes of the results' dtypes. Options with patterns need each tensor's rule."""
    if not options.patterns:
        return np.asarray(_targets(options.dtype, options.cast, options.raw)[stored])
    assert rules is not None
    table = np.array([_targets(dtype, options.cast, options.raw) for dtype in options.by_rule()])
    return np.asarray(table[rules, stored])


def tied(ties: Array | None, target: Array) -> Array:
    """For each tensor, the first that is tied to it and has the same dtype in the result."""
    return np.arange(len(target)) if ties is None else firsts(ties, target)


def charge(budget: Budget, counts: Array, widths: Array | int = 1) -> None:
    """Count bytes to be produced, whose sum may be more than 64 bits hold."""
    budget.spend(total := int(np.multiply(counts, widths, dtype=float).sum()))
    if total > INT64_MAX:
        raise MemoryError(f"the results would take {total} bytes")


def plan(
    context: Context,
    options: ReadOptions,
    tensors: Tensors,
    slots: Array,
    boxes: Boxes | None = None,
    out: tuple[Given, Array] | None = None,
    deliveries: Deliveries | None = None,
    budget: Budget | None = None,
    rules: Array | None = None,
    joins: Joins | None = None,
) -> Work:
    """The work that gives an output for each slot, none of whose tensors has a problem.

    Each is whole or one of `boxes`. `out` has buffers for some, and their dtypes' codes or -1.
    `rules` says which of the options' patterns decides each one's dtype. With `joins`, the
    outputs are made of those, and `boxes` are their extents.
    """
    budget = budget or context.output_budget()
    rows = tensors if len(slots) == len(tensors) and rises(slots) else tensors.take(slots)
    target, given = targets(options, rows.dtype, rules), None
    if options.raw and tensors.specials:
        settle_quantized(rows, boxes, target)
    kinds: list[Any] = [None] * len(NAMES)
    for code in set((target if out is None else target[out[1] < 0]).tolist()):
        kinds[code] = (dtypes.carrier if options.raw else dtypes.numpy_dtype)(NAMES[code])
    if out is not None:
        given, target = out[0], np.where(out[1] < 0, target, out[1])
    ndim, shape = (boxes.ndim, boxes.arranged(boxes.shape, 1)) if boxes else (rows.ndim, rows.shape)
    # A mapped view is charged for too: whoever walks it pays for every element.
    charge(budget, shape.prod(axis=0), WIDTHS[target])
    outputs, output = np.concatenate([target[None], ndim[None], shape]), np.arange(len(slots))

    copies, staging, faults = rows, None, dict[int, CheckpointError]()
    if max(len(shape), len(rows.shape)) > NUMPY_AXES:
        for at in np.flatnonzero(np.maximum(ndim, rows.ndim) > NUMPY_AXES).tolist():
            faults[at] = UnsupportedError(f"NumPy cannot make over {NUMPY_AXES} axes")
            outputs[1:3, at] = 1, 0
    odd, sharded = odd_ones(rows, target), np.count_nonzero(rows.piece_count)
    if boxes or faults or sharded or np.count_nonzero(odd):
        origin = np.zeros(rows.shape.shape, np.int64)
        parts = Parts(rows, boxes or Boxes.at(origin, rows.shape, ndim), origin, output)
        if joins:
            owners = joins.owners()
            parts = Parts(rows.take(owners), joins.boxes, joins.corner, owners)
        if faults or sharded:
            sound = np.flatnonzero(~np.isin(parts.output, list(faults)))
            parts = parts.take(sound).in_pieces(tensors, slots)
        if joins or faults or sharded:
            odd = odd_ones(parts.tensors, target[parts.output])
        if np.count_nonzero(odd):
            if options.side_by_side:
                parts.tensors.prepare(np.flatnonzero(odd))
            copies, output, staging = set_apart(parts, odd, target[parts.output], faults)
        else:
            copies, output = parts.copies(), parts.output
    unchecked = Plan(outputs, kinds, copies, output, output)
    work = Work(unchecked, staging, given, faults, options.side_by_side)
    return _with_checks(context.backend, budget, options, work, deliveries)


def odd_ones(tensors: Tensors, target: Array) -> Array:
    """Which of these an engine cannot simply copy to these dtypes."""
    odd: Array = tensors.special != 0
    pairs = (tensors.dtype * len(NAMES) + target)[tensors.dtype != target]
    for old, new in (divmod(pair, len(NAMES)) for pair in set(pairs.tolist())):
        if not can_convert(NAMES[old], NAMES[new]):
            odd |= (tensors.dtype == old) & (target == new)
    return odd


def _with_checks(
    backend: Backend, budget: Budget, options: ReadOptions, work: Work, bounds: Deliveries | None
) -> Work:
    """The work with its mappings, and its checks, which depend on what is left to be copied."""
    plan, staging, given, faults, _ = work
    copies, owners, count, mapped = plan.copies, plan.output, len(plan.output), None
    if staging:
        copies = copies.like(np.hstack([copies.data, staging.plan.copies.data]))
        owners = np.append(owners, staging.owners())
        # Any other step's ingredients are bounded by its result, but an empty one may have scales.
        charge(budget, staging.plan.nbytes()[~plan.outputs[2:, owners[count:]].all(axis=0)])
    if np.count_nonzero(deflated := copies.method == DEFLATED):
        _, once = np.unique(copies.record[deflated], return_index=True)
        charge(budget, copies.size[deflated][once])
    if options.mmap:
        given = given or [None] * plan.outputs.shape[1]
        wanted = np.bincount(owners, minlength=len(given)) == 1
        wanted &= [array is None for array in given] if work.given else True
        wanted[list(faults)], mapped = False, np.zeros(len(copies), bool)
        mapped[_map(backend, plan, wanted, given, options.wrap is not None)] = True
    groups = np.searchsorted(bounds(plan), owners, "right") if bounds else 0 * owners
    check = checks(copies, options.verify, mapped, groups)
    plan = plan._replace(check=check[:count])
    if mapped is not None:
        # Every view of a checked record keeps its copy, by which a failure is traced to it.
        checked = np.bincount(copies.record, check != UNCHECKED)[copies.record] > 0
        kept = (~mapped | checked)[:count].nonzero()[0]
        plan = Plan(plan.outputs, plan.dtypes, plan.copies.take(kept), owners[kept], check[kept])
        plan.copies.ndim[mapped[kept]], plan.copies.shape[0, mapped[kept]] = 1, 0
    staging = staging and staging._replace(plan=staging.plan._replace(check=check[count:]))
    return work._replace(plan=plan, staging=staging, given=given)


def _map(backend: Backend, plan: Plan, wanted: Array, given: Given, for_torch: bool) -> list[int]:
    """Put views of the files in `given`, where the stored bytes are a wanted output's result.

    Gives the copies that this spares. The rest, even if damaged, are left to be copied.
    """
    copies, output, spared = plan.copies, plan.output, []
    wanted = wanted[output] & (copies.dtype == NUMBERS[plan.outputs[0, output]])
    wanted &= (copies.method == STORED) & (copies.big_endian * WIDTHS[copies.dtype] <= 1)
    if for_torch:
        wanted &= ((copies.strides >= 0) | (copies.shape == 1)).all(axis=0)
    for number, own in grouped(copies.source, (wanted & copies.shape.all(axis=0)).nonzero()[0]):
        source, start = copies.sources[number], int(copies.start[own].min())
        mapping = source.map(backend.map_file, start, int(copies.end[own].max()), for_torch)
        if mapping is not None:
            views = backend.map_views(plan, own, source, mapping, start, for_torch)
            for copy, at, view in zip(own.tolist(), output[own].tolist(), views, strict=True):
                if view is not None:
                    given[at] = view
                    spared.append(copy)
    return spared
