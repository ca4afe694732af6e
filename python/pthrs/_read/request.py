"""One reading call: from the tensors asked for to their results, their errors and warnings."""

from collections.abc import Callable
from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._base import errors
from .._base.dtypes import NAMES, Array
from .._base.errors import CheckpointError, Namer, UnsupportedError, prefixed, quote
from .._base.limits import Budget
from .._base.progress import Progress
from .._io.sources import detached
from .._table.columns import Tensors
from .._table.slices import AnyIndex, Boxes
from .._table.vectors import firsts, grouped
from .buffers import ABSENT, Buffers
from .checks import Scope
from .context import Context
from .joining import Joins, resolve
from .options import ReadOptions, Wrap
from .planner import Deliveries, Outputs, plan_outputs, targets
from .reader import Reader

if TYPE_CHECKING:
    from .device_reader import DeviceReader


class Omissions:
    """The tensors that a call leaves out.

    Attributes:
        valueless: For those that were saved without values, the reason by name.
        skipped: The names and errors of those that `errors="skip"` passed over.
    """

    def __init__(self, skip: bool) -> None:
        self._skip = skip
        self.valueless: dict[str, str] = {}
        self.skipped: list[tuple[str, CheckpointError]] = []

    def fail(self, name: str, error: CheckpointError) -> None:
        """Raise a tensor's error, or note it under `errors="skip"`."""
        if not self._skip:
            raise prefixed(f"tensor {quote(name)}", error) from None
        self.skipped.append((name, error))

    def readable(
        self, tensors: Tensors, slots: Array, name: Namer, out: Buffers | None = None
    ) -> Array:
        """Return the positions of the tensors that have no problem, and note or raise the rest."""
        if not tensors.specials:
            return np.arange(len(slots))
        is_readable = np.ones(len(slots), bool)
        for at in tensors.special[slots].nonzero()[0].tolist():
            problem = tensors.tensor(slots[at]).problem
            if not problem:
                continue
            is_readable[at] = False
            # A buffer that was silently left unfilled would pass for the tensor.
            has_buffer = out is not None and out.arrays[at] is not ABSENT
            if problem.kind == "valueless" and not has_buffer:
                self.valueless[name(at)] = problem.text
            else:
                self.fail(name(at), problem.error())
        return is_readable.nonzero()[0]

    def warn(self, label: str, *, skipped: bool = True) -> None:
        """Issue a warning of the valueless tensors noted since the last, and one of the skipped."""
        if self.valueless:
            names = errors.listing(self.valueless)
            reasons = "; ".join(dict.fromkeys(self.valueless.values()))
            self.valueless = {}
            errors.warn(f"{label}: left out tensors without values: {names} ({reasons})")
        if skipped and self.skipped:
            causes = [f"tensor {quote(name)}: {error}" for name, error in self.skipped]
            errors.warn(f"{label}: skipped {len(causes)} tensor(s): {errors.abridge(causes, '; ')}")


class _Entries(NamedTuple):
    """What a call asks of each tensor, while they are narrowed down to one for each output."""

    #: Each one's position among all that the call asked for.
    positions: Array
    slots: Array
    dtype: Array
    as_stored: Array | None
    out: Buffers | None
    boxes: Boxes | None
    joins: Joins | None = None

    def take(self, chosen: Array) -> "_Entries":
        return _Entries(
            positions=self.positions[chosen],
            slots=self.slots[chosen],
            dtype=self.dtype[chosen],
            as_stored=None if self.as_stored is None else self.as_stored[chosen],
            out=self.out.take(chosen) if self.out else None,
            boxes=self.boxes.take(chosen) if self.boxes else None,
            joins=self.joins.take(chosen) if self.joins else None,
        )

    def first_alike(self, ties: Array) -> Array:
        """Return for each the first that is tied to it and asks for the very same result."""
        keys = [ties]
        if self.out:
            # A buffer's own dtype overrules the one asked for.
            asked = np.where(self.out.dtype < 0, self.dtype, -1)
            keys += [asked, self.out.dtype, self.out.layout]
        else:
            keys.append(self.dtype)
        if self.boxes:
            keys += [field for field in self.boxes if field is not None]
        if self.joins:
            keys.append(self.joins.keys())
        return firsts(*keys)


class Request:
    """Plans all that a call asks for, so that a limit or a bad argument refuses before any work.

    A tensor's *position* is its place in `slots`, and every other array and list given has an entry
    for each. Tied tensors share an *output* if they ask for the same result.

    Args:
        name: Gives a position's name, for messages.
        dtype: The code of each result's dtype. By default it is as `options.dtype` says.
        as_stored: Which are asked for as their stored bits, which a buffer must then hold.
        may_overflow: Says whether a position's finite values may become infinite. By default that
            is an error.
        index: What to take of each.
        out: The buffers to fill.
        chunks: In place of `index`, boxes that must each have an output of their own.
        share_ties: If false, tied tensors are each read, so that outputs are in the order asked.
        scope, deliveries, budget: As for `plan_outputs`.

    Attributes:
        asked: The positions of the tensors that have no problem.
        outputs: The output of each of those.
        count: The number of outputs.
        nbytes: Each output's size.
    """

    def __init__(
        self,
        context: Context,
        options: ReadOptions,
        tensors: Tensors,
        slots: Array,
        name: Namer,
        *,
        dtype: Array | None = None,
        as_stored: Array | None = None,
        may_overflow: Callable[[int], bool] | None = None,
        index: list[AnyIndex] | None = None,
        out: Buffers | None = None,
        chunks: Boxes | None = None,
        share_ties: bool = True,
        scope: Scope = "whole",
        deliveries: Deliveries | None = None,
        budget: Budget | None = None,
    ) -> None:
        self._options = options
        self._name = name
        self._may_overflow = may_overflow
        self._length = len(slots)
        self.omissions = Omissions(options.skip)
        self.asked = self.omissions.readable(tensors, slots, name, out)

        if dtype is None:
            dtype = targets(options, tensors.dtype[slots])
        entries = _Entries(np.arange(len(slots)), slots, dtype, as_stored, out, chunks)
        if len(self.asked) < len(slots):
            entries = entries.take(self.asked)
        if index:
            entries = self._with_boxes(context, tensors, entries, index)
        self.outputs = np.arange(len(self.asked))
        if share_ties and chunks is None and len(self.asked) > 1:
            entries = self._without_repeats(tensors, entries)
        self.count = len(entries.slots)

        wanted = Outputs(tensors, entries.slots, entries.dtype, entries.boxes, entries.joins)
        #: Which outputs are already what the caller gets, so are not to be wrapped.
        self._is_final = np.zeros(self.count, bool)
        if entries.out:
            wanted = self._with_buffers(context, wanted, entries)
            self._is_final = entries.out.dtype >= 0
        self.reader: Reader | DeviceReader
        if options.devices and options.devices.in_use and self.count:
            from . import device_reader

            self.reader = device_reader.DeviceReader(
                context, options, wanted, scope=scope, deliveries=deliveries, budget=budget
            )
            self._is_final |= self.reader.sent
        else:
            work = plan_outputs(
                context, options, wanted, scope=scope, deliveries=deliveries, budget=budget
            )
            self.reader = Reader(context.backend, work, options.threads)
        self.nbytes = self.reader.plan.nbytes()
        if not options.skip:
            self.report(0, self.count)

    # Planning

    def _namer(self, entries: _Entries) -> Namer:
        name = self._name
        return lambda at: name(int(entries.positions[at]))

    def _with_boxes(
        self, context: Context, tensors: Tensors, entries: _Entries, index: list[AnyIndex]
    ) -> _Entries:
        if len(entries.positions) < len(index):
            index = list(map(index.__getitem__, entries.positions.tolist()))
        if not index:
            return entries
        shape = tensors.shape[:, entries.slots]
        ndim = tensors.ndim[entries.slots]
        boxes, joins = resolve(context.backend, index, shape, ndim, self._namer(entries))
        return entries._replace(boxes=boxes, joins=joins)

    def _without_repeats(self, tensors: Tensors, entries: _Entries) -> _Entries:
        """Return one entry for each result, and point `outputs` at those."""
        ties = tensors.ties(entries.slots)
        if ties is None:
            return entries
        first_alike = entries.first_alike(ties)
        kept = np.flatnonzero(first_alike == self.outputs)
        self.outputs = kept.searchsorted(first_alike)
        return entries.take(kept)

    def _with_buffers(self, context: Context, wanted: Outputs, entries: _Entries) -> Outputs:
        """Check the caller's buffers, and return outputs that fill them in their dtypes."""
        out = entries.out
        assert out is not None
        tensors = wanted.tensors
        name = self._namer(entries)
        if wanted.boxes:
            out.check_fit(wanted.boxes.ndim, wanted.boxes.result_shape(), name)
        else:
            out.check_fit(tensors.ndim[wanted.slots], tensors.shape[:, wanted.slots], name)
        as_stored = entries.as_stored
        if as_stored is None:
            as_stored = np.full(self.count, self._options.dtype == "stored")
        dtype = out.result_dtypes(tensors.dtype[wanted.slots], wanted.dtype, as_stored, name)
        out.check_disjoint(context.backend, context.memory(), name)
        return wanted._replace(dtype=dtype, buffers=out.given())

    # Running

    def load(self) -> list[Any]:
        """Return a result for each position, or `None` for a tensor that is left out."""
        total = int(self.nbytes.sum())
        with Progress(self._options.progress, total, "Loading") as progress:
            results = self.deliver(0, self.reader.run(0, self.count, progress, total))
        if self.count == self._length:
            return results
        left_out = len(results)
        results.append(None)
        outputs = np.full(self._length, left_out)
        outputs[self.asked] = self.outputs
        return list(map(results.__getitem__, outputs.tolist()))

    def run(self, first: int, last: int, progress: Progress) -> list[Array]:
        """Read a range of the outputs, which are then to be passed to `deliver`."""
        return self.reader.run(first, last, progress, int(self.nbytes[first:last].sum()))

    def deliver(self, first: int, results: list[Any]) -> list[Any]:
        """Turn the arrays from this output on into what the caller gets, or `None` if skipped."""
        last = first + len(results)
        if not isinstance(self.reader, Reader):
            self.reader.settle(first)
        if self.reader.overflowed:
            self._refuse_overflows(first, last)
        if self._options.wrap:
            self._wrap(self._options.wrap, first, results)
        for output in self.report(first, last):
            results[output - first] = None
        return results

    def report(self, first: int, last: int) -> list[int]:
        """Raise or note the faults of a range of the outputs, and return those that have one."""
        failed = self._failed(first, last)
        if failed:
            for position, output in self._users_of(failed):
                self.omissions.fail(self._name(position), self.reader.faults[output])
        return failed

    def overflowed(self) -> list[int]:
        """Return the positions of the tensors in which a finite value has become infinite."""
        return [position for position, _ in self._users_of(list(self.reader.overflowed))]

    def _failed(self, first: int, last: int) -> list[int]:
        # A copy, since the next round may be adding to it on another thread.
        return [output for output in list(self.reader.faults) if first <= output < last]

    def _users_of(self, outputs: list[int]) -> list[tuple[int, int]]:
        """Return the position and the output of each tensor that has one of these outputs."""
        users = np.isin(self.outputs, outputs)
        return list(zip(self.asked[users].tolist(), self.outputs[users].tolist(), strict=True))

    def _refuse_overflows(self, first: int, last: int) -> None:
        """Give a fault to the outputs in a range that overflowed, unless they were allowed to."""
        overflowed = [output for output in list(self.reader.overflowed) if first <= output < last]
        for position, output in self._users_of(overflowed):
            if not (self._may_overflow and self._may_overflow(position)):
                dtype = NAMES[self.reader.plan.outputs[0, output]]
                self.reader.faults.setdefault(output, _overflow_error(self._name(position), dtype))

    def _wrap(self, wrap: Wrap, first: int, results: list[Any]) -> None:
        """Replace the arrays from this output on by torch tensors, a dtype at a time."""
        last = first + len(results)
        reader = self.reader
        is_wanted = ~self._is_final[first:last]
        for output in self._failed(first, last):
            is_wanted[output - first] = False
        for code, chosen in grouped(reader.plan.outputs[0, first:last], is_wanted.nonzero()[0]):
            places = chosen.tolist()
            outputs = (chosen + first).tolist()
            arrays = list(map(results.__getitem__, places))
            schemes = list(map(reader.schemes.pop, outputs, repeat(None)))
            try:
                wrapped = wrap(NAMES[code], arrays, schemes)
            except UnsupportedError as error:
                reader.faults.update(dict.fromkeys(outputs, detached(error)))
                continue
            for place, tensor in zip(places, wrapped, strict=True):
                results[place] = tensor


def _overflow_error(name: str, dtype: str) -> UnsupportedError:
    advice = "read it in a wider dtype"
    if dtype == "float16":
        advice += " (bfloat16 has more range)"
    if not dtype.startswith("complex"):
        advice += f", or allow that by naming it, as in dtype={{{quote(name)}: {dtype!r}}}"
    return UnsupportedError(
        f"it has finite values too large for {dtype}, which would become infinite; {advice}"
    )
