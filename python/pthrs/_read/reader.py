"""Doing planned work, all at once or a round at a time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from .._backends.protocol import Backend
from .._base.dtypes import DTYPES, Array
from .._base.errors import (
    CheckpointError,
    CorruptCheckpointError,
    UnsupportedError,
    prefixed,
    quote,
)
from .._base.progress import Progress
from .._io.sources import Source, detached
from .._model.plan import UNCHECKED, Plan
from .._model.records import BARE, DEFLATED, STORED
from .._model.vectors import grouped, rises, rounds
from . import computed, content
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
        self.backend, self.work, self._threads = backend, work, threads
        self.faults = dict(work.faults)
        self.failures: dict[int, CheckpointError] = {}
        self.schemes: dict[int, computed.Scheme] = {}
        self._sums: dict[int, tuple[int, int]] = {}
        self._remote = False
        # For deflated records that several copies share: how many are left, whether the CRC is
        # due, and the content while later calls need it.
        self._uses: dict[int, int] = {}
        self._checked: set[int] = set()
        self._inflated: dict[int, Source | None] = {}
        deflated = []
        for plan in filter(None, (work.plan, work.staging)):
            copies = plan.copies
            sources = map(copies.sources.__getitem__, set(copies.source.tolist()))
            self._remote |= any(source.remote for source in sources)
            if np.count_nonzero(which := copies.method == DEFLATED):
                deflated.append(copies.record[which])
                self._checked.update(copies.record[which & (plan.check != UNCHECKED)].tolist())
        if deflated and not rises(records := np.concatenate(deflated)):
            self._uses = Counter(records.tolist())

    def run(
        self,
        first: int,
        last: int,
        progress: Progress,
        share: int,
        given: list[Array] | None = None,
    ) -> list[Array]:
        """The outputs, which make up `share` of the progress. Those with faults mean nothing."""
        work = self.work
        low, high = work.step_output.searchsorted([first, last]).tolist() if work.steps else (0, 0)
        steps = [step for step in work.steps[low:high] if step.place is not None]
        later = sum(math.prod(map(len, s.box)) * DTYPES[s.target].width for s in steps)
        buffers = given or (work.given and work.given[first:last])
        arrays = self._execute(work.plan, first, last, buffers, progress, share - later)
        if work.staging and low < high:
            bounds = work.staged_step.searchsorted(range(low, high + 1))
            totals = np.append(0, work.staging.part(bounds[0], bounds[-1]).nbytes().cumsum())
            for start, end in pairwise(in_rounds(np.diff(totals[bounds - bounds[0]]))):
                share = later * (end - start) // (high - low)
                self._compute(
                    low + start, bounds[start : end + 1].tolist(), arrays, first, progress, share
                )
        return arrays

    def _compute(
        self,
        step: int,
        bounds: list[int],
        arrays: list[Array],
        first: int,
        progress: Progress,
        share: int,
    ) -> None:
        """Do the steps from this one on, whose ingredients have these bounds."""
        work = self.work
        assert work.staging is not None
        staged = self._execute(work.staging, bounds[0], bounds[-1], None, progress, share)
        for at, (start, end) in enumerate(pairwise(bounds), step):
            output, parts = int(work.step_output[at]), staged[start - bounds[0] : end - bounds[0]]
            try:
                if work.steps[at].place is None:
                    self.schemes[output] = computed.scheme_of(work.steps[at], parts)
                elif output not in self.faults:
                    computed.derive(self.backend, work.steps[at], parts, arrays[output - first])
            except UnsupportedError as error:
                self.faults[output] = detached(error)

    def _execute(
        self, plan: Plan, first: int, last: int, given: Any, progress: Progress, share: int
    ) -> list[Array]:
        threads = self._threads
        if self._uses or self._remote:
            plan, first, last = plan.part(first, last), 0, last - first
        touched = list(plan.copies.sources) if self._uses else []
        if self._uses:
            self._inflate(plan, progress)
        if self._remote:
            from .fetching import reroute

            threads = reroute(plan, self._sums, threads)
        report = progress.partial(share)
        arrays, failures, sources = self.backend.execute(
            plan, first, last, given, self._sums, threads, report
        )
        # After failures too: those that are skipped must not hide a change from the rest.
        for source in touched or sources:
            source.check_unchanged()
        self.blame(dict(failures))
        progress.advance(share)
        return arrays

    def _inflate(self, plan: Plan, progress: Progress) -> None:
        """Have copies read from a temporary file, if later calls need their record too."""
        copies = plan.copies
        for number, own in grouped(copies.record, np.flatnonzero(copies.method == DEFLATED)):
            self._uses[number] -= len(own)
            if self._uses[number] and number not in self._inflated:
                (record,) = copies.take(own[:1]).records()
                record = record if number in self._checked else record._replace(crc=0)
                try:
                    plain = content.unpacked(self.backend, record, progress.partial(0))
                    self._inflated[number] = plain.source
                except (CorruptCheckpointError, UnsupportedError) as error:
                    self._inflated[number] = None
                    self.blame({number: detached(error)})
            if number in self._inflated:
                source = (
                    self._inflated[number] if self._uses[number] else self._inflated.pop(number)
                )
                copies.header[own], copies.method[own], plan.check[own] = BARE, STORED, UNCHECKED
                copies.start[own] = 0
                copies.end[own] = copies.size[own] = copies.packed[own] = (
                    source.size if source else 0
                )
                if source:
                    copies.source[own] = len(copies.sources)
                    copies.sources.append(source)
                else:
                    copies.ndim[own], copies.shape[0, own] = 1, 0

    def blame(self, failures: Mapping[int, CheckpointError]) -> None:
        """Give a fault to every output that needs one of these records, naming its shard."""
        new, work = list(failures.keys() - self.failures.keys()), self.work
        self.failures = {**failures, **self.failures}
        for plan in filter(None, (work.plan, work.staging)) if new else ():
            copies = plan.copies
            outputs = plan.output if plan is work.plan else work.step_output[work.staged_step]
            for at in np.flatnonzero(np.isin(copies.record, new)).tolist():
                error, file = failures[copies.record[at]], copies.labels[copies.file[at]]
                error = prefixed(f"file {quote(file)}", error) if file else error
                self.faults.setdefault(int(outputs[at]), error)
