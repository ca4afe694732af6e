"""One reading call: from tensors, slices and buffers to a plan, and from the plan to arrays."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._backends.protocol import Job
from .._base.dtypes import DTYPES, Array, carrier, numpy_dtype, result_dtype
from .._base.errors import (
    CheckpointError,
    CorruptCheckpointError,
    UnsupportedError,
    abridge,
    listing,
    prefixed,
    quote,
    warn,
)
from .._base.progress import Progress
from .._io.sources import Source, detached
from .._model import slices
from .._model.records import DEFLATED, PerChannel, Record, Tensor, View, sameness
from .._model.slices import Box, Index, Slice
from . import computed, content, mapping
from .buffers import Buffer, buffer_target, check_disjoint, placement
from .context import Context
from .options import ReadOptions

_FAULTS = (CorruptCheckpointError, UnsupportedError)


class Request(NamedTuple):
    """A tensor, or a slice of it, to read into a new array or into the caller's."""

    name: str
    tensor: Tensor
    where: Index = None
    out: Buffer | None = None


class Part(NamedTuple):
    """A box of one stored tensor, its place in the result, and the views to read for it."""

    tensor: Tensor
    box: Box
    place: tuple[slice, ...]
    direct: bool
    views: list[tuple[View, str]]
    #: The file of the piece that it is in, if the tensor is sharded.
    file: str | None = None


class Item:
    """One array to produce, for one request or for several that are tied."""

    __slots__ = ("channels", "keys", "names", "nbytes", "out", "parts", "slice", "target")

    def __init__(self, where: Slice, target: str, out: Array | None, parts: list[Part]) -> None:
        self.slice, self.target, self.out, self.parts = where, target, out, parts
        self.nbytes = math.prod(where.shape) * DTYPES[target].width
        #: The requests' positions and names.
        self.keys: list[int] = []
        self.names: list[str] = []
        #: The scales and zero points to read beside a result that stays quantized by channel.
        self.channels: Sequence[Job] = ()

    def views(self) -> list[View]:
        own = [view for part in self.parts for view, _ in part.views]
        return own + [job.view for job in self.channels] if self.channels else own

    def records(self) -> list[Record]:
        return [view.record for view in self.views()]

    def fault(self, failures: Mapping[Record, CheckpointError]) -> CheckpointError | None:
        """The first failure among its records, naming the shard where there is one."""
        for part in self.parts:
            for view, _ in part.views:
                if part.file and view.record in failures:
                    return prefixed(f"file {quote(part.file)}", failures[view.record])
        return next(filter(None, map(failures.get, self.records())), None)


class Reader:
    """Plans all of a call's requests first, then reads them at once or a few at a time.

    Planning everything first is what lets a limit refuse before any work, and lets a storage's
    CRC be checked exactly once when its views are read in several rounds.
    """

    def __init__(self, context: Context, options: ReadOptions) -> None:
        if context.closed:
            raise ValueError("the checkpoint is closed")
        self.context, self.options = context, options
        self._produced = 0
        self._coverage: Counter[Record] = Counter()
        self._covered: set[View] = set()
        self._uses: Counter[Record] = Counter()
        self._verdicts: dict[Record, CheckpointError | None] = {}
        self._unpacked: dict[Record, Record] = {}
        self._skipped: list[str] = []
        self._valueless: list[str] = []
        self._partial: list[str] = []

    # Planning

    def charge(self, nbytes: int) -> None:
        """Count bytes that the call will produce against `max_bytes`."""
        self._produced += nbytes
        self.context.output_budget().spend(self._produced)

    def target(self, stored: str) -> str:
        options = self.options
        target = result_dtype(stored, options.dtype, options.cast)
        return stored if options.keep_dtypes and options.dtype not in ("stored", target) else target

    def array_dtype(self, target: str) -> np.dtype[Any]:
        return carrier(target) if self.options.carriers else numpy_dtype(target)

    def plan(self, requests: Iterable[Request]) -> list[Item]:
        """An item for each array to produce. Tensors without values are left out, and noted."""
        items: dict[Hashable, Item] = {}
        for position, (name, tensor, index, out) in enumerate(requests):
            if tensor.problem:
                if tensor.problem.kind == "valueless":
                    self._valueless.append(name)
                else:
                    self.fail(name, tensor.problem.error())
                continue
            if tensor.partial:
                self._partial.append(name)
            try:
                where, stored = slices.resolve(index, tensor.shape), computed.value_dtype(tensor)
            except (IndexError, TypeError, ValueError) as error:
                raise type(error)(f"index for {quote(name)}: {error}") from None
            if out is None:
                target, array = self.target(stored), None
                if DTYPES[target].kind == "quantized" and not _keeps_scheme(tensor, where):
                    target = DTYPES[target].default
                self.array_dtype(target)
            else:
                target = buffer_target(name, out, where.shape, stored, self.options.dtype)
                array = out.array
            same = (
                sameness(tensor),
                (where.box, where.shape, repr(where.backward)) if index is not None else None,
                target,
                None if array is None else placement(array),
            )
            if same not in items:
                try:
                    items[same] = self._item(tensor, where, target, array)
                except _FAULTS as error:
                    self.fail(name, error)
                    continue
            items[same].keys.append(position)
            items[same].names.append(name)

        check_disjoint((item.names[0], item.out) for item in items.values() if item.out is not None)
        self.charge(sum(map(self._account, items.values())))
        return list(items.values())

    def _item(self, tensor: Tensor, where: Slice, target: str, out: Array | None) -> Item:
        item = Item(where, target, out, _parts(tensor, where.box, _numbers(target)))
        if DTYPES[target].kind == "quantized":
            wanted = computed.channels(tensor, where.box)
            self.charge(sum(view.shape[0] * DTYPES[dtype].width for view, dtype in wanted))
            item.channels = self._staging(wanted)
        return item

    def _account(self, item: Item) -> int:
        """Note what an item reads, and give what it produces."""
        mapped = mapping.is_candidate(item, self.options)
        # A view is charged for too: whoever walks it pays for every element.
        produced = item.nbytes
        for view in item.views():
            record = view.record
            if record.method == DEFLATED and record not in self._uses:
                produced += record.size
            self._uses[record] += 1
            if not mapped:
                self._cover(view)
        return produced

    def _cover(self, view: View) -> None:
        """Count a view as copied: once, however many buffers receive it."""
        if view not in self._covered:
            self._covered.add(view)
            self._coverage[view.record] += view.coverage()

    # Reading

    def run(self, items: Sequence[Item], progress: Progress | None = None) -> list[Array | None]:
        """Each item's array, or `None` for one that failed and was skipped."""
        failures: dict[Record, CheckpointError] = {}
        faults: dict[int, CheckpointError] = {}
        arrays: list[Array | None] = [None] * len(items)
        if self.options.mmap:
            arrays = mapping.map_items(self, items)
        jobs: list[Job] = []
        derived: list[tuple[int, Part, list[Array], Array]] = []
        for at, item in enumerate(items):
            if arrays[at] is not None:
                continue
            if mapping.is_candidate(item, self.options):
                self._cover(item.parts[0].views[0][0])
            try:
                result = arrays[at] = self._result(item)
                aligned = item.slice.aligned(result)
                for part in item.parts:
                    out = aligned[part.place] if part.place else aligned
                    if part.direct:
                        jobs.append(Job(*part.views[0], out))
                    elif computed.works_in_place(part.tensor, item.target, out):
                        jobs.append(Job(*part.views[0], out))
                        derived.append((at, part, [out], out))
                    else:
                        staged = self._staging(part.views)
                        jobs += staged
                        derived.append((at, part, [job.out for job in staged], out))
                jobs += item.channels
            except UnsupportedError as error:
                faults[at] = detached(error)

        records = [record for item in items for record in item.records()]
        self._uses.subtract(records)
        self._execute(
            jobs, dict.fromkeys(records), failures, progress, sum(i.nbytes for i in items)
        )

        for at, item in enumerate(items) if failures else ():
            if fault := item.fault(failures):
                faults[at] = fault
        # Each tensor's stored values are freed as its result fills.
        del jobs
        while derived:
            at, part, parts, out = derived.pop()
            try:
                if at not in faults and out.size:
                    target = _numbers(items[at].target)
                    computed.derive(self.context.backend, part.tensor, part.box, parts, target, out)
            except _FAULTS as error:
                faults[at] = detached(error)
        for at in sorted(faults):
            arrays[at] = None
            for name in items[at].names:
                self.fail(name, faults[at])
        return arrays

    def _staging(self, views: Iterable[tuple[View, str]]) -> list[Job]:
        return [Job(view, to, self._allocate(view.shape, carrier(to))) for view, to in views]

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        try:
            return self.context.backend.empty(shape, dtype)
        except ValueError as error:
            raise UnsupportedError(
                f"NumPy cannot make an array of shape {shape}: {error}"
            ) from None

    def _result(self, item: Item) -> Array:
        if item.out is not None:
            return item.out
        return self._allocate(item.slice.shape, self.array_dtype(item.target))

    def _wants_check(self, record: Record) -> bool:
        verify = self.options.verify
        return record.crc != 0 and (
            self._coverage[record] >= record.size if verify is None else verify
        )

    def _execute(
        self,
        jobs: list[Job],
        records: Iterable[Record],
        failures: dict[Record, CheckpointError],
        progress: Progress | None,
        nbytes: int,
    ) -> None:
        """Run jobs and the checks that their records are due, one source after another."""
        plans: defaultdict[Source, tuple[list[Job], list[Record]]] = defaultdict(lambda: ([], []))
        for record in records:
            if record.method == DEFLATED and self._uses[record] and record not in self._verdicts:
                self._unpack(record)
            if record in self._verdicts:
                if verdict := self._verdicts[record]:
                    failures[record] = verdict
            elif self._wants_check(record):
                plans[record.source][1].append(record)
                self._verdicts[record] = None
        deflated = {plain: record for record, plain in self._unpacked.items()}
        for job in jobs:
            record = job.view.record
            if record not in failures:
                if record in self._unpacked:
                    job = job._replace(view=job.view._replace(record=self._unpacked[record]))
                plans[job.view.record.source][0].append(job)
        self._unpacked = {r: plain for r, plain in self._unpacked.items() if self._uses[r]}

        total = max(1, sum(job.out.nbytes for job in jobs))
        for source, (own, checks) in plans.items():
            size = sum(job.out.nbytes for job in own)
            failed = self.execute(source, own, checks, progress, nbytes * size // total)
            for record, error in failed:
                record = deflated.get(record, record)
                failures[record] = self._verdicts[record] = error

    def execute(
        self,
        source: Source,
        jobs: Sequence[Job],
        checks: Sequence[Record],
        progress: Progress | None,
        share: int,
    ) -> list[tuple[Record, CheckpointError]]:
        """Run one source's plan, which makes up `share` of the call's progress."""
        extent = sum(job.view.coverage() for job in jobs) or sum(r.packed for r in checks)
        tuning = source.tuning(self.options.threads, extent)
        report = progress.partial(share) if progress else None
        failed = self.context.backend.execute(
            source, jobs, checks, tuning._replace(progress=report)
        )
        # After failures too: those that are skipped must not hide a change from the rest.
        source.check_unchanged()
        if progress:
            progress.advance(share)
        return failed

    def _unpack(self, record: Record) -> None:
        """Inflate, just once, a record that later rounds will read too."""
        check = self._wants_check(record)
        try:
            self._unpacked[record] = content.unpacked(self.context.backend, record, check=check)
            self._verdicts[record] = None
        except _FAULTS as error:
            self._verdicts[record] = detached(error)

    # Reporting

    @property
    def left_out(self) -> bool:
        return bool(self._valueless or self._skipped)

    def fail(self, name: str, error: CheckpointError) -> None:
        """Raise a tensor's error, or note it under `errors="skip"`."""
        where = f"tensor {quote(name)}"
        if not self.options.skip:
            raise prefixed(where, error) from None
        self._skipped.append(f"{where}: {error}")

    def warn(self, *, skipped: bool = True) -> None:
        """Issue one warning for each cause noted since the last time."""
        label = self.context.label
        if self._valueless:
            warn(f"{label}: left out meta or uninitialized tensors: {listing(self._valueless)}")
        if self._partial:
            warn(
                f"{label}: the file holds only one rank's part of each DTensor: "
                f"{listing(self._partial)}; save with torch.distributed.checkpoint to keep all"
            )
        self._valueless, self._partial = [], []
        if skipped and self._skipped:
            warn(f"{label}: skipped {len(self._skipped)} tensor(s): {abridge(self._skipped, '; ')}")
            self._skipped = []


def _numbers(target: str) -> str:
    """The dtype of a result's array, which for one that stays quantized is its integers."""
    dtype = DTYPES[target]
    return dtype.carrier if dtype.kind == "quantized" else target


def _keeps_scheme(tensor: Tensor, where: Slice) -> bool:
    """Whether one quantization scheme describes the result."""
    scheme = tensor.quantization
    if tensor.view is None:
        return False
    return not isinstance(scheme, PerChannel) or where.follow(scheme.axis) is not None


def _parts(tensor: Tensor, box: Box, target: str) -> list[Part]:
    if tensor.view is not None:
        part = _part(tensor, box, (), target)
        return [part._replace(file=tensor.pieces[0].file) if tensor.pieces else part]
    parts = []
    for piece in tensor.pieces:
        if (found := slices.intersect(box, piece.offsets, piece.shape)) is not None:
            stored = piece.resolve()
            if stored.problem:
                raise stored.problem.error()
            parts.append(_part(stored, *found, target)._replace(file=piece.file))
    return parts


def _part(tensor: Tensor, box: Box, place: tuple[slice, ...], target: str) -> Part:
    assert tensor.view is not None
    if computed.is_direct(tensor, target):
        return Part(tensor, box, place, True, [(tensor.view.crop(box), target)])
    return Part(tensor, box, place, False, computed.ingredients(tensor, box, target))
