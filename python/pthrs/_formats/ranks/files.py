"""Opening the ranks' files side by side, and keeping only their columns."""

import threading
from collections.abc import Callable, Sequence
from itertools import count, repeat
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..._base.dtypes import NAMES, WIDTHS, Array
from ..._base.errors import CorruptCheckpointError, Within, listing, quote, warn
from ..._base.limits import Cost
from ..._base.threads import Worker, default_threads
from ..._table.columns import Tensors, joined
from ..._table.table import Graph, Table
from ..._table.vectors import firsts, vector
from ..shards import Shards
from . import names

T = TypeVar("T")

# A thread that opens a distant file mostly waits.
_REMOTE_THREADS = 16


class Rank(NamedTuple):
    """What is kept of one file. Its parsed pickle is not, since a job may have thousands."""

    file: str
    tensors: Tensors
    globals: frozenset[str]
    skip_data: bool
    #: What its ZIP records that it was saved as: torch names the folder in it after the file.
    saved_as: str

    @classmethod
    def of(cls, file: str, table: Table) -> "Rank":
        tensors = table.columns().tensors
        stem = tensors.text[:300].partition(b"/data/")[0].decode("utf-8", "replace")
        saved_as = f"{stem}.{file.rpartition('.')[2]}"
        rank, own = names.rank_in(saved_as), names.rank_in(file)
        if None not in (rank, own) and rank != own:
            raise names.misnamed(file, rank or 0)
        return cls(file, tensors, frozenset(table.globals()), table.skip_data, saved_as)


def each(
    shards: Shards, files: Sequence[str], look: Callable[[str, Table], T]
) -> list[tuple[Rank, T]]:
    """Each file, and what a `look` at its table gave. The first file's error is the one raised."""
    shards.open(files)
    context, sources = shards.context, [shards.span(file).source for file in files]
    threads = _REMOTE_THREADS if any(source.remote for source in sources) else default_threads()
    threads = 1 if any(source.tuning.serial for source in sources) else min(threads, len(files))
    found: dict[int, tuple[Rank, T]] = {}
    failures: dict[int, Exception] = {}
    turns, stop, before = count(), threading.Event(), len(context.unpacked)

    def work() -> None:
        while not stop.is_set() and (at := next(turns)) < len(files):
            try:
                table = shards.parse(files[at])
                shards.steps.spend(table.length)
                found[at] = Rank.of(files[at], table), look(files[at], table)
            except Exception as error:
                failures[at] = error
                stop.set()

    workers = [Worker(work, "pthrs-open") for _ in range(threads - 1)]
    try:
        for worker in workers:
            worker.start()
        work()
        for worker in workers:
            worker.wait()
        if failures:
            raise failures[min(failures)]
    finally:
        stop.set()
        for worker in workers:
            worker.join()
        failures.clear()
    ranks = [found[at] for at in range(len(files))]
    # Another process finds a decompressed file by its position, which must not depend on a race.
    order = {source: at for at, (rank, _) in enumerate(ranks) for source in rank.tensors.sources}
    context.unpacked[before:] = sorted(context.unpacked[before:], key=lambda s: order.get(s, -1))
    return ranks


def within(file: str) -> Within:
    return Within(f"file {quote(file)}")


def slots_of(table: Table, wanted: Sequence[str]) -> Array:
    """The slot of each of these names, or -1."""
    slots = table.columns().slots
    if table.names() == wanted:
        return slots
    by_name = dict(zip(table.names(), slots.tolist(), strict=True))
    return vector(map(by_name.get, wanted, repeat(-1)))


def others_in(table: Table, slots: Array) -> list[str]:
    """The names of the tensors that are not in these slots."""
    known = np.zeros(len(table.columns().tensors) + 1, bool)
    known[slots] = True
    return [table.names()[row] for row in np.flatnonzero(~known[table.columns().slots]).tolist()]


class Ranks:
    """The files' tensors in one matrix, `stored`, where each has its file and its rank."""

    def __init__(self, shards: Shards, ranks: Sequence[Rank], numbers: Sequence[int]) -> None:
        self.context, self.files = shards.context, [rank.file for rank in ranks]
        self.memory, self._ranks = self.context.parsing().memory, ranks
        lengths = vector(len(rank.tensors) for rank in ranks)
        axes = max(len(rank.tensors.shape) for rank in ranks)
        self.memory.spend(int(lengths.sum()) * axes * Cost.AXIS)
        self.stored = stored = joined([rank.tensors for rank in ranks])
        stored.file[:] = len(stored.labels) + np.arange(len(ranks)).repeat(lengths)
        stored.rank[:] = (vector(numbers) + 1).repeat(lengths)
        stored.labels = [*stored.labels, *self.files]
        self._starts = lengths.cumsum() - lengths
        self._differing: dict[str, str] = {}

    def slots(self, own: Sequence[Array], first: int = 0) -> Array:
        """Rows of slots in each file from the `first` on, as slots in `stored`. -1 stays."""
        matrix = np.array(own, np.int64).reshape(len(own), -1)
        return np.where(matrix < 0, -1, matrix + self._starts[first : first + len(own), None])

    def file(self, slot: int) -> str:
        return self.stored.labels[int(self.stored.file[slot])]

    def shape(self, slot: int) -> list[int]:
        return self.stored.shape[: self.stored.ndim[slot], slot].tolist()  # type: ignore[no-any-return]

    def require_all(self, slots: Array, titles: Sequence[str]) -> None:
        """Each rank, a row, must have each tensor."""
        for rank, at in np.argwhere(slots < 0)[:1].tolist():
            raise names.foreign(self.files[rank], f"it lacks the tensor {quote(titles[at])}")

    def require_alike(self, slots: Array, titles: Sequence[str]) -> None:
        """Each column of slots must have one shape and dtype, as far as they are known."""
        stored, known = self.stored, self.stored.special[slots] == 0
        odd = (stored.shape[:, slots] != stored.shape[:, slots[:1]]).any(axis=0)
        for field in (stored.ndim, stored.dtype):
            odd |= field[slots] != field[slots[:1]]
        for rank, at in np.argwhere(odd & known & known[:1])[:1].tolist():
            first, own = slots[[0, rank], at].tolist()
            raise names.foreign(
                self.file(own),
                f"tensor {quote(titles[at])} is {self._kind(own)} there, and "
                f"{self._kind(first)} in {quote(self.file(first))}",
            )

    def _kind(self, slot: int) -> str:
        return f"{NAMES[self.stored.dtype[slot]]} of shape {self.shape(slot)}"

    def sums(self, slots: Array) -> Array:
        """For each, a CRC that covers its values and no others, or 0."""
        stored = self.stored
        size = stored.shape[:, slots].prod(axis=0) * WIDTHS[stored.dtype[slots]]
        return np.where(size == stored.size[slots], stored.crc[slots], 0)

    def compare(self, copies: Array, originals: Array, titles: Sequence[str]) -> None:
        """Note the copies, a row for each rank, whose CRCs are not those of their originals, or
        which view another part of the same bytes.
        """
        sums, expected = self.sums(copies), self.sums(originals)
        odd = (sums != expected) & (sums != 0) & (expected != 0)
        crc, offset = self.stored.crc, self.stored.offset
        moved = (offset[copies] != offset[originals]) & self.stored.shape[:, copies].all(axis=0)
        odd |= moved & (crc[copies] == crc[originals]) & (crc[copies] != 0)
        for at in np.flatnonzero(odd.any(axis=0)).tolist():
            self._differing[titles[at]] = self.file(copies[odd[:, at].argmax(), at])

    def require_distinct(self, slots: Array) -> None:
        """Rows of the ranks' own values must differ, unless the files say which ranks they are."""
        sums, telling = self.stored.crc[slots], self.stored.size[slots] > 0
        same = firsts(sums.T) if sums.size else np.arange(len(sums))
        for rank in np.flatnonzero(same != np.arange(len(same))).tolist():
            pair = [self.file(slots[at, 0]) for at in (same[rank], rank)]
            saved = [r.saved_as for r in self._ranks if r.file in pair]
            if sums[rank][telling[rank]].any() and saved != pair:
                raise CorruptCheckpointError(
                    f"a rank is repeated: {listing(pair)} hold the same values"
                )

    def finished(self, table: Table, left_out: Sequence[str] = ()) -> Table:
        """The merged table, with what its files say. Warns of the copies that differ.

        Whoever asks for its structure is warned of the keys whose values are `left_out`.
        """
        label, whole = self.context.label, table.graph

        def graph(*args: object) -> Graph:
            warn(f"{label}: left out what is not a tensor, under {listing(left_out)}")
            return whole(*args)

        table = table._replace(graph=graph) if left_out else table
        if self._differing:
            warn(
                f"{label}: ranks hold different values of "
                f"{listing(self._differing)}, which should be copies (see "
                f"{listing(dict.fromkeys(self._differing.values()))}); those of the lowest rank "
                "are given. Check that all the files are from one save"
            )
        mentioned: Any = frozenset().union(*(rank.globals for rank in self._ranks))
        skip_data = any(rank.skip_data for rank in self._ranks)
        ragged = any(getattr(special, "ragged", None) for special in self.stored.specials)
        return table._replace(globals=mentioned.copy, skip_data=skip_data, ragged=ragged)
