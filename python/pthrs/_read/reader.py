"""Doing planned work: all at once, or a round at a time with the next under way meanwhile."""

import math
import os
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from threading import Event
from typing import NamedTuple, TypeVar

import numpy as np

from .._backends.protocol import Backend, Outcome, PartialCrcs
from .._base.dtypes import Array
from .._base.errors import FAULTS, CheckpointError, UnsupportedError, prefixed, quote
from .._base.progress import Progress
from .._base.threads import Worker, parallel_map
from .._io.sources import BufferSource, Source, detached, spool
from .._table.columns import Tensors
from .._table.plan import UNCHECKED, Plan
from .._table.records import BARE, DEFLATED, STORED
from .._table.vectors import any_set, distinct, grouped, rounds, unpadded
from . import computed
from .computed import Scheme, Step
from .context import Context
from .options import read_options
from .planner import Given, Outputs, Work, plan_outputs
from .staging import Staging

T = TypeVar("T")

#: What a round may hold, unless one tensor is larger.
ROUND_BYTES = 16 << 20
# An array takes about this much beyond its elements.
_ARRAY_BYTES = 256
_ALIGNMENT = 64
# Smaller steps spend their time in the interpreter, for which threads would only compete.
_LEAST_PARALLEL_STEP = 1 << 15
# Computing this many takes several times as long as starting a thread.
_ELEMENTS_PER_THREAD = 1 << 19


def in_rounds(sizes: Array) -> list[int]:
    """Return the bounds of the rounds in which to produce arrays of these sizes."""
    return rounds(sizes + _ARRAY_BYTES, ROUND_BYTES)


class _ReadyStep(NamedTuple):
    """A step whose ingredients have been read, with its output's position and array."""

    step: Step
    ingredients: list[Array]
    output: int
    array: Array


class Reader:
    """Runs ranges of a work's outputs, in order. What is wrong with an output is noted, not raised.

    Attributes:
        faults: Why outputs failed, by position.
        failures: Why records failed, by number. Every output that needs one has a fault.
        overflowed: The outputs in which a finite value became infinite.
        schemes: Those of the outputs that stay quantized, by position.
    """

    def __init__(self, backend: Backend, work: Work, threads: int) -> None:
        self.backend = backend
        self.work = work
        self.plan = work.plan
        self.threads = threads
        self.faults = dict(work.faults)
        self.failures: dict[int, CheckpointError] = {}
        self.overflowed: set[int] = set()
        self.schemes: dict[int, Scheme] = {}
        self._partial_crcs: PartialCrcs = {}
        plans = [work.plan, work.staging.plan] if work.staging else [work.plan]
        self._is_remote = any(map(_reads_remotely, plans))
        self._inflater = None
        if any(map(_inflates, plans)):
            self._inflater = _SharedInflater(backend, plans)

    def run(
        self, first: int, last: int, progress: Progress, share: int, given: Given | None = None
    ) -> list[Array]:
        """Return a range of the outputs. Those with faults hold nothing of use.

        Args:
            share: How much of the progress they make up.
            given: The arrays to fill, in place of the work's own.
        """
        if not given and self.work.given:
            given = self.work.given[first:last]
        staging = self.work.staging.part(first, last) if self.work.staging else None
        steps_share = min(share, int(staging.plan.nbytes().sum())) if staging else 0
        outcome = self._execute(self.plan, first, last, given, progress, share - steps_share)
        self.overflowed.update(outcome.overflowed)
        if staging:
            self._run_steps(staging, first, outcome.arrays, progress, steps_share)
        return outcome.arrays

    def _run_steps(
        self, staging: Staging, first: int, arrays: list[Array], progress: Progress, share: int
    ) -> None:
        """Compute what is missing from the outputs from `first` on, in rounds of a few steps."""
        bounds = staging.bounds.tolist()
        outputs = staging.output.tolist()
        room = -(-staging.plan.nbytes() // _ALIGNMENT) * _ALIGNMENT
        offsets = np.append(0, room.cumsum())
        round_bounds = in_rounds(np.diff(offsets[staging.bounds]))
        # Fresh memory costs more than the copy that fills it, so the rounds share one buffer.
        largest_round = np.diff(offsets[staging.bounds[round_bounds]]).max(initial=0)
        scratch = self.backend.empty((int(largest_round),), np.dtype(np.uint8))
        for low, high in pairwise(round_bounds):
            start = bounds[low]
            end = bounds[high]
            given = _arrays_in(scratch, staging.plan, start, offsets[start:end] - offsets[start])
            round_share = share * (high - low) // len(staging.steps)
            read = self._execute(staging.plan, start, end, given, progress, round_share).arrays
            ready = []
            for at in range(low, high):
                step = staging.steps[at]
                output = first + outputs[at]
                ingredients = read[bounds[at] - start : bounds[at + 1] - start]
                if step.place is None:
                    earlier = self.schemes.get(output)
                    self.schemes[output] = computed.scheme_of(step, ingredients, earlier)
                elif output not in self.faults:
                    ready.append(_ReadyStep(step, ingredients, output, arrays[outputs[at]]))
            self._compute_in_parallel(ready)

    def _compute_in_parallel(self, steps: list[_ReadyStep]) -> None:
        """Give each thread a stretch of the steps, so that each touches pages of its own."""
        elements = sum(math.prod(map(len, ready.step.box)) for ready in steps)
        if elements < len(steps) * _LEAST_PARALLEL_STEP:
            self._compute(steps)
            return
        threads = max(1, min(self.threads, elements // _ELEMENTS_PER_THREAD))
        cuts = [len(steps) * thread // threads for thread in range(threads + 1)]
        stretches = [steps[low:high] for low, high in pairwise(cuts)]
        parallel_map(self._compute, stretches, threads, "pthrs-compute")

    def _compute(self, steps: list[_ReadyStep]) -> None:
        for step, ingredients, output, array in steps:
            try:
                if computed.compute(self.backend, step, ingredients, array):
                    self.overflowed.add(output)
            except UnsupportedError as error:
                self.faults.setdefault(output, detached(error))

    def _execute(
        self, plan: Plan, first: int, last: int, given: Given | None, progress: Progress, share: int
    ) -> Outcome:
        """Have the engine run a range of a plan, and note what it found out about the records."""
        if self._is_remote or (self._inflater and self._inflater.is_needed):
            outcome = self._execute_redirected(plan.part(first, last), given, progress, share)
            outcome = outcome._replace(overflowed=[first + at for at in outcome.overflowed])
        else:
            report = progress.partial(share)
            crcs = self._partial_crcs
            outcome = self.backend.execute(plan, first, last, given, crcs, self.threads, report)
            # After failures too: those that are skipped must not hide a change from the rest.
            for source in outcome.sources_to_check:
                source.check_unchanged()
        if outcome.failures:
            self.blame(dict(outcome.failures))
        self._note_verified(plan, first, last)
        progress.advance(share)
        return outcome

    def _execute_redirected(
        self, plan: Plan, given: Given | None, progress: Progress, share: int
    ) -> Outcome:
        """Run all of a plan whose sources may be swapped for fetched or inflated ones."""
        sources = list(plan.copies.sources)
        report = progress.partial(share)
        crcs = self._partial_crcs
        if self._inflater and self._inflater.is_needed:
            self.blame(self._inflater.redirect(plan, progress))
        if self._is_remote:
            from . import fetching

            concurrent = self.work.concurrent
            outcome = fetching.execute(
                self.backend, plan, given, crcs, self.threads, concurrent, report
            )
            fetching.check_unchanged(sources, concurrent)
            return outcome
        count = plan.outputs.shape[1]
        outcome = self.backend.execute(plan, 0, count, given, crcs, self.threads, report)
        for source in sources:
            source.check_unchanged()
        return outcome

    def _note_verified(self, plan: Plan, first: int, last: int) -> None:
        """Remember the records whose CRCs a range of a plan has compared and found right."""
        if self.work.verified is None:
            return
        low, high = plan.output.searchsorted([first, last]).tolist()
        passed = plan.check[low:high] == plan.copies.size[low:high]
        if self.failures:
            passed &= ~np.isin(plan.copies.record[low:high], list(self.failures))
        self.work.verified.add_all(plan.copies, low + passed.nonzero()[0])

    def blame(self, failures: Mapping[int, CheckpointError]) -> None:
        """Give a fault to every output that needs one of these records, naming its shard."""
        new = {number: error for number, error in failures.items() if number not in self.failures}
        if not new:
            return
        self.failures.update(new)
        users = [(self.plan.copies, self.plan.output)]
        if self.work.staging:
            users.append((self.work.staging.plan.copies, self.work.staging.owners()))
        for copies, outputs in users:
            for at in np.flatnonzero(np.isin(copies.record, list(new))).tolist():
                error = new[copies.record[at]]
                file = copies.labels[copies.file[at]]
                if file:
                    error = prefixed(f"file {quote(file)}", error)
                self.faults.setdefault(int(outputs[at]), error)


def _arrays_in(buffer: Array, plan: Plan, first: int, offsets: Array) -> Given:
    """Return arrays for a plan's outputs from `first` on, at these offsets in a buffer of bytes."""
    outputs = plan.outputs[:, first : first + len(offsets)]
    fields = zip(
        outputs[0].tolist(), unpadded(outputs[2:], outputs[1]), offsets.tolist(), strict=True
    )
    return [np.ndarray(shape, plan.dtypes[code], buffer, offset) for code, shape, offset in fields]


def _reads_remotely(plan: Plan) -> bool:
    sources = plan.copies.sources
    return any(sources[number].remote for number in distinct(plan.copies.source).tolist())


def _inflates(plan: Plan) -> bool:
    return any_set(plan.copies.method == DEFLATED)


class _SharedInflater:
    """Inflates only once a deflated record that the copies of several rounds read.

    Attributes:
        is_needed: Whether any deflated record has several copies.
    """

    def __init__(self, backend: Backend, plans: list[Plan]) -> None:
        self._backend = backend
        # All three are by a record's number.
        self._copies_left: Counter[int] = Counter()
        self._crc_due: set[int] = set()
        self._inflated: dict[int, Source] = {}
        for plan in plans:
            records = plan.copies.record
            deflated = plan.copies.method == DEFLATED
            self._copies_left.update(records[deflated].tolist())
            self._crc_due.update(records[deflated & (plan.check != UNCHECKED)].tolist())
        self.is_needed = max(self._copies_left.values(), default=0) > 1

    def redirect(self, plan: Plan, progress: Progress) -> dict[int, CheckpointError]:
        """Point a round's copies at temporary files, where later rounds need their records too.

        Returns the errors of the records that could not be inflated.
        """
        copies = plan.copies
        failures = {}
        for number, users in grouped(copies.record, np.flatnonzero(copies.method == DEFLATED)):
            self._copies_left[number] -= len(users)
            if self._copies_left[number] and number not in self._inflated:
                (record,) = copies.take(users[:1]).records()
                if number not in self._crc_due:
                    record = record._replace(crc=0)
                try:
                    chunks = self._backend.chunks(record, progress.partial(0))
                    self._inflated[number] = spool(chunks)
                except FAULTS as error:
                    self._inflated[number] = BufferSource(b"")
                    failures[number] = detached(error)
            if number in self._inflated:
                _read_from(plan, users, self._inflated[number])
            if not self._copies_left[number]:
                self._inflated.pop(number, None)
        return failures


def _read_from(plan: Plan, chosen: Array, content: Source) -> None:
    """Have some copies read their record's content from a source that holds nothing else."""
    copies = plan.copies
    copies.source[chosen] = len(copies.sources)
    copies.sources.append(content)
    copies.header[chosen] = BARE
    copies.method[chosen] = STORED
    copies.start[chosen] = 0
    copies.end[chosen] = copies.packed[chosen] = copies.size[chosen]
    plan.check[chosen] = UNCHECKED


def read_unchecked(
    context: Context, tensors: Tensors, dtype: Array | None = None
) -> tuple[list[Array], dict[int, CheckpointError]]:
    """Read a few small views while a checkpoint is being opened, checking no CRC.

    `dtype` has a code for each, and is the stored one by default. An array of a dtype that NumPy
    lacks holds its bits. Returns the arrays, and the faults by position.
    """
    options = read_options(verify=False)._replace(raw=True)
    outputs = Outputs(tensors, np.arange(len(tensors)), tensors.dtype if dtype is None else dtype)
    reader = Reader(context.backend, plan_outputs(context, options, outputs), options.threads)
    return reader.run(0, len(tensors), Progress(None, 0, ""), 0), reader.faults


class Abandoned(Exception):
    """Nobody will take this round."""


def read_ahead(
    run: Callable[[int, int, Progress], T], bounds: Sequence[int], stop: Event | None = None
) -> Generator[T, None, None]:
    """Yield what `run` gives for each round, while another thread runs the next.

    Close the generator when done. Setting `stop` abandons the round that is under way.
    """
    process = os.getpid()
    stopped = stop or Event()
    # Results pass through this list, so that no variable keeps one alive after it is yielded.
    finished: list[T] = []

    def raise_if_stopped() -> None:
        if stopped.is_set():
            raise Abandoned

    def run_round(first: int, last: int) -> None:
        finished.append(run(first, last, Progress(None, 0, "", raise_if_stopped)))

    rounds = list(pairwise(bounds))
    if not rounds:
        return
    # The caller has nothing to do until the first round is read, so that one takes no thread.
    run_round(*rounds[0])
    worker = None
    try:
        for next_round in [*rounds[1:], None]:
            if process != os.getpid():
                raise RuntimeError("a stream cannot go on after fork; start another in the child")
            if worker:
                worker.wait()
            ready = [finished.pop()]
            worker = Worker(partial(run_round, *next_round), "pthrs-stream") if next_round else None
            if worker:
                worker.start()
            yield ready.pop()
    finally:
        if worker:
            stopped.set()
            worker.join()
