"""Doing planned work, all at once or a round at a time."""

from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from .._backends.protocol import Backend
from .._base.dtypes import Array
from .._base.errors import FAULTS, CheckpointError, UnsupportedError, prefixed, quote
from .._base.progress import Progress
from .._io.sources import BufferSource, Source, detached, spool
from .._table.plan import UNCHECKED, Plan
from .._table.records import BARE, DEFLATED, STORED
from .._table.vectors import grouped, rounds
from . import computed
from .planner import Work

#: What a round may hold, unless one tensor is larger.
ROUND_BYTES = 16 << 20
# An array takes about this much beyond its elements.
_ARRAY_BYTES = 256


def in_rounds(sizes: Array) -> list[int]:
    """The bounds of the rounds in which to produce arrays of these sizes."""
    return rounds(sizes + _ARRAY_BYTES, ROUND_BYTES)


class Reader:
    """Runs ranges of a work's outputs, in order.

    Attributes:
        faults: Why outputs failed, by position.
        failures: Why records failed, by number. Every output that needs one has a fault.
        schemes: Those of the outputs that stay quantized, by position.
    """

    def __init__(self, backend: Backend, work: Work, threads: int) -> None:
        self.backend, self.work, self.plan, self.threads = backend, work, work.plan, threads
        self.faults = dict(work.faults)
        self.failures: dict[int, CheckpointError] = {}
        self.schemes: dict[int, computed.Scheme] = {}
        self._sums: dict[int, tuple[int, int]] = {}
        self._remote = False
        # For deflated records that several copies share: how many are left, whether the CRC is
        # due, and the content while later calls need it.
        self._uses: Counter[int] = Counter()
        self._checked: set[int] = set()
        self._inflated: dict[int, Source] = {}
        self._plans = [(work.plan, work.plan.output)]
        self._plans += [(work.staging.plan, work.staging.owners())] if work.staging else []
        for plan, _ in self._plans:
            copies = plan.copies
            self._remote |= any(copies.sources[at].remote for at in set(copies.source.tolist()))
            if np.count_nonzero(deflated := copies.method == DEFLATED):
                self._uses.update(copies.record[deflated].tolist())
                self._checked.update(copies.record[deflated & (plan.check != UNCHECKED)].tolist())
        if max(self._uses.values(), default=0) < 2:
            self._uses.clear()

    def run(
        self, first: int, last: int, progress: Progress, share: int, given: Any = None
    ) -> list[Array]:
        """The outputs, which make up `share` of the progress. Those with faults mean nothing."""
        plan, staging, buffers, *_ = self.work
        given = given or (buffers and buffers[first:last])
        if not staging:
            return self._execute(plan, first, last, given, progress, share)
        steps, outputs, ingredients, bounds = staging.part(first, last)
        totals = np.append(0, ingredients.nbytes().cumsum())[bounds]
        later = min(share, int(totals[-1]))
        arrays = self._execute(plan, first, last, given, progress, share - later)
        for low, high in pairwise(in_rounds(np.diff(totals))):
            share = later * (high - low) // len(steps)
            staged = self._execute(ingredients, bounds[low], bounds[high], None, progress, share)
            for at in range(low, high):
                output, parts = int(outputs[at]), staged[slice(*bounds[at : at + 2] - bounds[low])]
                try:
                    if steps[at].place is None:
                        earlier = self.schemes.get(first + output)
                        self.schemes[first + output] = computed.scheme_of(steps[at], parts, earlier)
                    elif first + output not in self.faults:
                        computed.derive(self.backend, steps[at], parts, arrays[output])
                except UnsupportedError as error:
                    self.faults[first + output] = detached(error)
        return arrays

    def _execute(
        self, plan: Plan, first: int, last: int, given: Any, progress: Progress, share: int
    ) -> list[Array]:
        threads, touched, report = self.threads, [], progress.partial(share)
        if self._uses or self._remote:
            plan, first, last = plan.part(first, last), 0, last - first
            touched += plan.copies.sources
        if self._uses:
            self._inflate(plan, progress)
        if self._remote:
            from . import fetching

            side_by_side = self.work.side_by_side
            outcome = fetching.execute(
                self.backend, plan, given, self._sums, threads, side_by_side, report
            )
            fetching.check_unchanged(touched, side_by_side)
        else:
            outcome = self.backend.execute(plan, first, last, given, self._sums, threads, report)
            # After failures too: those that are skipped must not hide a change from the rest.
            for source in touched or outcome[2]:
                source.check_unchanged()
        self.blame(dict(outcome[1]))
        progress.advance(share)
        return outcome[0]

    def _inflate(self, plan: Plan, progress: Progress) -> None:
        """Have copies read from a temporary file, if later calls need their record too."""
        copies = plan.copies
        for number, own in grouped(copies.record, np.flatnonzero(copies.method == DEFLATED)):
            self._uses[number] -= len(own)
            if self._uses[number] and number not in self._inflated:
                (record,) = copies.take(own[:1]).records()
                record = record if number in self._checked else record._replace(crc=0)
                try:
                    self._inflated[number] = spool(self.backend.chunks(record, progress.partial(0)))
                except FAULTS as error:
                    self._inflated[number] = BufferSource(b"")
                    self.blame({number: detached(error)})
            if source := self._inflated.get(number):
                copies.header[own], copies.method[own], plan.check[own] = BARE, STORED, UNCHECKED
                copies.start[own], copies.source[own] = 0, len(copies.sources)
                copies.end[own] = copies.packed[own] = copies.size[own]
                copies.sources.append(source)
            if not self._uses[number]:
                self._inflated.pop(number, None)

    def blame(self, failures: Mapping[int, CheckpointError]) -> None:
        """Give a fault to every output that needs one of these records, naming its shard."""
        new, self.failures = [*failures.keys() - self.failures], {**failures, **self.failures}
        for plan, outputs in self._plans if new else ():
            copies = plan.copies
            for at in np.flatnonzero(np.isin(copies.record, new)).tolist():
                error, file = failures[copies.record[at]], copies.labels[copies.file[at]]
                error = prefixed(f"file {quote(file)}", error) if file else error
                self.faults.setdefault(int(outputs[at]), error)
