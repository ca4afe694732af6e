"""One reading call: from the tensors asked for to their results, their errors and warnings."""

from itertools import repeat
from typing import TYPE_CHECKING, Any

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
from .context import Context
from .joining import resolve
from .options import ReadOptions
from .planner import Deliveries, plan, targets
from .reader import Reader

if TYPE_CHECKING:
    from .relay import Relay


class Omissions:
    """What a call leaves out."""

    def __init__(self, skip: bool) -> None:
        self._skip = skip
        self.valueless: list[str] = []
        self.skipped: list[tuple[str, CheckpointError]] = []

    def fail(self, name: str, error: CheckpointError) -> None:
        """Raise a tensor's error, or note it under `errors="skip"`."""
        if not self._skip:
            raise prefixed(f"tensor {quote(name)}", error) from None
        self.skipped.append((name, error))

    def readable(self, tensors: Tensors, slots: Array, name: Namer, out: Any = None) -> Array:
        """The positions of the tensors that have no problem. The others are noted, or raised."""
        kept = np.ones(len(slots), bool)
        for at in tensors.special[slots].nonzero()[0].tolist() if tensors.specials else ():
            if problem := tensors.tensor(slots[at]).problem:
                kept[at], buffered = False, out and out.arrays[at] is not ABSENT
                if problem.kind == "valueless" and not buffered:
                    self.valueless.append(name(at))
                else:
                    self.fail(name(at), problem.error())
        return kept.nonzero()[0]

    def warn(self, label: str, *, skipped: bool = True) -> None:
        """Issue one warning for each cause noted since the last time."""
        if names := dict.fromkeys(self.valueless):
            self.valueless = []
            errors.warn(f"{label}: left out meta or uninitialized tensors: {errors.listing(names)}")
        if skipped and self.skipped:
            causes = [f"tensor {quote(name)}: {error}" for name, error in self.skipped]
            errors.warn(f"{label}: skipped {len(causes)} tensor(s): {errors.abridge(causes, '; ')}")


class Request:
    """Plans all that a call asks for, so that a limit or a bad argument refuses before any work.

    `index`, `out` and `rules` have an entry for each slot. Without `chunks`, which are boxes that
    must each have an output, tied tensors share one if their results have the same dtype.

    Attributes:
        asked, outputs: The positions of the tensors that have no problem, and the output of each.
        count, nbytes: The number of outputs, and their sizes.
    """

    def __init__(
        self,
        context: Context,
        options: ReadOptions,
        tensors: Tensors,
        slots: Array,
        name: Namer,
        *,
        index: list[AnyIndex] | None = None,
        out: Buffers | None = None,
        chunks: Boxes | None = None,
        deliveries: Deliveries | None = None,
        budget: Budget | None = None,
        rules: Array | None = None,
    ) -> None:
        backend, boxes, joins = context.backend, chunks, None
        self.omissions, self._options, self._name = Omissions(options.skip), options, name
        self._length, self.asked = len(slots), self.omissions.readable(tensors, slots, name, out)
        asked = chosen = self.asked
        if len(asked) < len(slots):
            slots, out = slots[asked], out and out.take(asked)
            index = index and list(map(index.__getitem__, asked.tolist()))
            rules = None if rules is None else rules[asked]

        def named(at: int) -> str:
            return name(int(chosen[at]))

        if index:
            stored = tensors.shape[:, slots], tensors.ndim[slots]
            boxes, joins = resolve(backend, index, *stored, named)
        self.outputs = np.arange(len(slots))
        if chunks is None and len(slots) > 1 and (ties := tensors.ties(slots)) is not None:
            keys = [*(boxes or ()), *(out[1:] if out else ()), joins.keys() if joins else None]
            if rules is not None:
                target = targets(options, tensors.dtype[slots], rules)
                # A buffer's own dtype overrules the pattern's.
                keys.append(np.where(out.dtype < 0, target, -1) if out else target)
            ties = firsts(ties, *(key for key in keys if key is not None)) if keys else ties
            first = np.flatnonzero(ties == self.outputs)
            self.outputs, slots, chosen = first.searchsorted(ties), slots[first], asked[first]
            boxes, out = boxes and boxes.take(first), out and out.take(first)
            rules, joins = None if rules is None else rules[first], joins and joins.take(first)
        given = None
        if out:
            ndim = boxes.ndim if boxes else tensors.ndim[slots]
            shape = boxes.arranged(boxes.shape, 1) if boxes else tensors.shape[:, slots]
            bits = options.keeps_stored(rules, len(slots))
            codes = out.targets(ndim, shape, tensors.dtype[slots], bits, named)
            out.check_disjoint(backend, context.memory(), named)
            given = [None if array is ABSENT else array for array in out.arrays], codes
        self._buffered = given[1] >= 0 if given else np.zeros(len(slots), bool)
        wanted = tensors, slots, boxes, given
        self.reader: Reader | Relay
        if options.devices and options.devices.in_use and len(slots):
            from . import relay

            self.reader = relay.Relay(context, options, *wanted, deliveries, budget, rules, joins)
            self._buffered |= self.reader.sent
        else:
            work = plan(context, options, *wanted, deliveries, budget, rules, joins)
            self.reader = Reader(backend, work, options.threads)
        self.count, self.nbytes = len(slots), self.reader.plan.nbytes()
        if not options.skip:
            self.report(0, self.count)

    def run(self, first: int, last: int, progress: Progress) -> list[Array]:
        return self.reader.run(first, last, progress, int(self.nbytes[first:last].sum()))

    def report(self, first: int, last: int) -> list[int]:
        """Raise or note the faults of a range of the outputs, and give those that have one."""
        failed = [at for at in list(self.reader.faults) if first <= at < last]
        for at in np.flatnonzero(np.isin(self.outputs, failed)).tolist() if failed else ():
            self.omissions.fail(self._name(self.asked[at]), self.reader.faults[self.outputs[at]])
        return failed

    def deliver(self, first: int, results: list[Any]) -> list[Any]:
        """Arrays from this output on, as the caller gets them. `None` stands for a skipped one."""
        last, reader, wrap = first + len(results), self.reader, self._options.wrap
        if not isinstance(reader, Reader):
            reader.settle(first)
        if wrap:
            wanted = ~self._buffered[first:last]
            wanted[[at - first for at in list(reader.faults) if first <= at < last]] = False
            for code, own in grouped(reader.plan.outputs[0, first:last], wanted.nonzero()[0]):
                outputs = (own + first).tolist()
                arrays = list(map(results.__getitem__, own.tolist()))
                try:
                    schemes = list(map(reader.schemes.pop, outputs, repeat(None)))
                    for at, tensor in zip(outputs, wrap(NAMES[code], arrays, schemes), strict=True):
                        results[at - first] = tensor
                except UnsupportedError as error:
                    reader.faults.update(dict.fromkeys(outputs, detached(error)))
        for at in self.report(first, last):
            results[at - first] = None
        return results

    def load(self) -> list[Any]:
        """A result for each tensor asked for, or `None` for one that is left out."""
        total = int(self.nbytes.sum())
        with Progress(self._options.progress, total, "Loading") as progress:
            results = self.deliver(0, self.reader.run(0, self.count, progress, total))
        if self.count == self._length:
            return results
        outputs = np.full(self._length, -1)
        outputs[self.asked] = self.outputs
        return list(map([*results, None].__getitem__, outputs.tolist()))
