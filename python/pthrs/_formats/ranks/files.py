"""What every layout of ranks shares: opening the files, and holding them to one another."""

from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ..._base.dtypes import NAMES, Array
from ..._base.errors import CorruptCheckpointError, UnsupportedError, Within, listing, quote
from ..._base.limits import Budget, Cost
from ..._base.threads import default_threads, parallel_map
from ..._graph.edit import flatten
from ..._graph.nodes import Dict, Node, meaning
from ..._graph.walk import walk
from ..._table.columns import Tensors, joined
from ..._table.table import Columns, Graph, Path, Table, flat
from ..._table.vectors import firsts, vector
from ..copies import Differences, differing, fingerprints
from ..fields import FieldReader, excerpt
from ..pieces import MergedTensors, file_of, label_files, of_another_run
from ..shards import Shards
from . import names

T = TypeVar("T")

# A thread that opens a distant file mostly waits.
_REMOTE_THREADS = 16
# Enough of a ZIP's first record's name to hold its folder.
_LONGEST_ROOT = 300


class RankFile(NamedTuple):
    """What is kept of one file. Its parsed pickle is not, since a job may have thousands."""

    name: str
    tensors: Tensors
    globals: frozenset[str]
    skip_data: bool
    #: The name that it was saved under, for torch names the folder in a ZIP after the file.
    saved_as: str

    @classmethod
    def of(cls, name: str, table: Table) -> "RankFile":
        """Return what is to be kept of a table. Raises if it was saved as another rank's file."""
        tensors = table.columns().tensors
        stem = tensors.text[:_LONGEST_ROOT].partition(b"/data/")[0].decode("utf-8", "replace")
        saved_as = f"{stem}.{name.rpartition('.')[2]}"
        saved_rank = names.rank_in(saved_as)
        if saved_rank is not None and names.rank_in(name) not in (None, saved_rank):
            raise names.misnamed(name, saved_rank)
        return cls(name, tensors, frozenset(table.globals()), table.skip_data, saved_as)


class Parsed(NamedTuple, Generic[T]):
    """Some files, and what was read from each one's table."""

    files: list[RankFile]
    contents: list[T]


def parse_each(shards: Shards, files: Sequence[str], read: Callable[[str, Table], T]) -> Parsed[T]:
    """Parse files concurrently, and call `read` with each one's name and table."""
    shards.open(files)
    sources = [shards.span(file).source for file in files]
    if any(source.tuning.serial for source in sources):
        threads = 1
    else:
        threads = _REMOTE_THREADS if any(source.remote for source in sources) else default_threads()

    def parse(file: str) -> tuple[RankFile, T]:
        table = shards.parse(file)
        shards.steps.spend(table.length)
        return RankFile.of(file, table), read(file, table)

    unpacked = shards.context.unpacked
    earlier = len(unpacked)
    results = parallel_map(parse, files, threads, "pthrs-open")
    parsed = Parsed([file for file, _ in results], [content for _, content in results])
    # Another process finds a decompressed file by its position, which must not depend on a race.
    order = {source: at for at, file in enumerate(parsed.files) for source in file.tensors.sources}
    unpacked[earlier:] = sorted(unpacked[earlier:], key=lambda source: order.get(source, -1))
    return parsed


def within(file: str) -> Within:
    return Within(f"file {quote(file)}")


def slots_of(table: Table, wanted: Sequence[str]) -> Array:
    """Return the slot of each of these names, or -1."""
    slots = table.columns().slots
    if table.names() == wanted:
        return slots
    by_name = dict(zip(table.names(), slots.tolist(), strict=True))
    return vector(map(by_name.get, wanted, repeat(-1)))


def names_outside(table: Table, slots: Array) -> list[str]:
    """Return the names of the tensors that are not in these slots."""
    columns = table.columns()
    # The extra place takes the slots that are -1.
    is_known = np.zeros(len(columns.tensors) + 1, bool)
    is_known[slots] = True
    return [table.names()[row] for row in np.flatnonzero(~is_known[columns.slots]).tolist()]


class _Comparison(NamedTuple):
    """Matrices of the slots of tensors that should be equal, with a column for each name."""

    copies: Array
    originals: Array
    names: Sequence[str]
    may_be_buffer: Array


class Ranks:
    """The tensors of all the ranks' files.

    Most methods take a matrix of slots, with a row for each rank and a column for each name.

    Attributes:
        files: The files' names.
        stored: Their tensors, joined, each with its file and its rank.
    """

    def __init__(self, shards: Shards, files: Sequence[RankFile], ranks: Sequence[int]) -> None:
        self.context = shards.context
        self.memory = shards.context.parsing().memory
        self.files = [file.name for file in files]
        counts = vector(len(file.tensors) for file in files)
        axes = max(len(file.tensors.shape) for file in files)
        self.memory.spend(int(counts.sum()) * axes * Cost.AXIS)
        self.stored = joined([file.tensors for file in files])
        label_files(self.stored, self.files, vector(ranks), counts)
        self._rank_files = files
        self._first_slots = counts.cumsum() - counts
        self._comparisons: list[_Comparison] = []

    def slots(self, by_file: Sequence[Array], first_file: int = 0) -> Array:
        """Return slots in consecutive files as a matrix of slots in `stored`. -1 stays."""
        matrix = np.array(by_file, np.int64).reshape(len(by_file), -1)
        shifts = self._first_slots[first_file : first_file + len(by_file), None]
        return np.where(matrix < 0, -1, matrix + shifts)

    def file(self, slot: int) -> str:
        return file_of(self.stored, slot)

    def shape(self, slot: int) -> list[int]:
        return list(self.stored.shape[: self.stored.ndim[slot], slot].tolist())

    def merger(self, names: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> MergedTensors:
        """Return whole tensors of these names and shapes, to be given pieces of `stored`."""
        return MergedTensors(self.stored, names, shapes, self.memory)

    def require_all(self, slots: Array, names: Sequence[str]) -> None:
        """Raise unless each rank has each tensor."""
        if (slots < 0).any():
            rank, column = np.argwhere(slots < 0)[0]
            raise of_another_run(self.files[rank], f"it lacks the tensor {quote(names[column])}")

    def require_alike(self, slots: Array, names: Sequence[str]) -> None:
        """Raise unless each plain tensor has one shape and one dtype on all the ranks."""
        stored = self.stored
        unlike = (stored.shape[:, slots] != stored.shape[:, slots[:1]]).any(axis=0)
        for field in (stored.ndim, stored.dtype):
            unlike |= field[slots] != field[slots[:1]]
        is_plain = stored.special[slots] == 0
        unlike &= is_plain & is_plain[:1]
        if unlike.any():
            rank, column = np.argwhere(unlike)[0]
            first = slots[0, column]
            other = slots[rank, column]
            raise of_another_run(
                self.file(other),
                f"tensor {quote(names[column])} is {self._describe(other)} there, and "
                f"{self._describe(first)} in {quote(self.file(first))}",
            )

    def _describe(self, slot: int) -> str:
        return f"{NAMES[self.stored.dtype[slot]]} of shape {self.shape(slot)}"

    def fingerprints(self, slots: Array) -> Array:
        """Return numbers that are equal where one name's tensors are, or 0 where none is known."""
        stored = self.stored
        # With the offset, since views of one buffer have the same CRC.
        sums = np.where(stored.crc[slots] != 0, stored.crc[slots] + (stored.offset[slots] << 32), 0)
        unsummed = (sums == 0) & (stored.special[slots] == 0) & (stored.size[slots] > 0)
        if unsummed.any():
            sums[unsummed] = fingerprints(self.context, stored.take(slots[unsummed]))
        return sums

    def require_distinct(self, slots: Array) -> None:
        """Raise if two ranks hold the same values of all their parts, and may be one file twice."""
        if not slots.size:
            return
        sums = self.fingerprints(slots)
        first_alike = firsts(sums.T)
        for rank in np.flatnonzero(first_alike != np.arange(len(sums))).tolist():
            pair = [self.file(slots[first_alike[rank], 0]), self.file(slots[rank, 0])]
            saved_as = [file.saved_as for file in self._rank_files if file.name in pair]
            if sums[rank].any() and saved_as != pair:
                raise CorruptCheckpointError(
                    f"a rank is repeated: {listing(pair)} hold the same values"
                )

    def expect_copies(
        self,
        copies: Array,
        originals: Array,
        names: Sequence[str],
        *,
        may_be_buffer: Array | bool = False,
    ) -> None:
        """Note tensors that should equal those of lower ranks, for `finish` to compare.

        Args:
            originals: A row for each row of `copies`, or one for all.
            may_be_buffer: For each name or for all, whether ranks may rightly differ on it.
        """
        originals = np.broadcast_to(originals, copies.shape)
        lenient = np.broadcast_to(may_be_buffer, len(names))
        self._comparisons.append(_Comparison(copies, originals, names, lenient))

    def differences(self) -> Differences:
        """Compare all the copies at once, so that one allowance for reading covers them."""
        found = Differences(self.stored)
        if not self._comparisons:
            return found
        copies = np.concatenate([each.copies.ravel() for each in self._comparisons])
        originals = np.concatenate([each.originals.ravel() for each in self._comparisons])
        differs = differing(self.context, self.stored, copies, originals)
        ends = np.cumsum([each.copies.size for each in self._comparisons])
        for comparison, part in zip(self._comparisons, np.split(differs, ends[:-1]), strict=True):
            matrix = part.reshape(comparison.copies.shape)
            for column in np.flatnonzero(matrix.any(axis=0)).tolist():
                slot = comparison.copies[matrix[:, column].argmax(), column]
                lenient = comparison.may_be_buffer[column]
                found.add(comparison.names[column], slot, may_be_buffer=lenient)
        self._comparisons.clear()
        return found

    def finish(self, table: Table) -> Table:
        """Judge the copies that are left, and return the merged table with what its files say."""
        differences = self.differences()
        differences.raise_contradictions()
        differences.warn_of_buffers(self.context.label)
        mentioned = frozenset().union(*(file.globals for file in self._rank_files))
        return table._replace(
            globals=mentioned.copy,
            skip_data=any(file.skip_data for file in self._rank_files),
            ragged=any(getattr(special, "ragged", None) for special in self.stored.specials),
        )


class ExtraState(NamedTuple):
    """The values of a state dict that are not tensors, as `get_extra_state` gives.

    Attributes:
        keys: All the state dict's keys, in order.
        values: The node for each key whose value is no tensor.
        tensors: Each leaf within those values, with its name in the state dict if it has one.
    """

    keys: Sequence[str] = ()
    values: Mapping[str, Node] = {}
    tensors: Sequence[tuple[Node, str | None]] = ()


def read_extra_state(table: Table, path: Path, memory: Budget) -> ExtraState:
    """Return what the state dict at a path of text keys holds beside its tensors."""
    reader, (state_dict,) = excerpt(table, [path], memory)
    entries = reader.mapping(state_dict, "state dict") if type(state_dict) is Dict else {}
    if all(reader.slot(value) is not None for value in entries.values()):
        return ExtraState()

    # An excerpt lacks the calls that a writer needs to say these values again.
    graph = table.graph(None, True)
    reader = FieldReader(graph, memory)
    state_dict = meaning(graph.root)
    for key in path:
        state_dict = reader.mapping(state_dict, "state dict").get(str(key))
    saved = zip(map(meaning, state_dict.entries[::2]), state_dict.entries[1::2], strict=True)
    entries = {key: value for key, value in saved if type(key) is str}
    values = {key: node for key, node in entries.items() if reader.slot(meaning(node)) is None}

    prefix = "".join(f"{key}." for key in path)
    rows = zip(table.names(), table.columns().slots.tolist(), strict=True)
    name_of = {slot: name[len(prefix) :] for name, slot in rows if name.startswith(prefix)}
    inner = ((node, reader.slot(node)) for node in walk(list(values.values())))
    tensors = [(node, name_of.get(slot)) for node, slot in inner if slot is not None]
    return ExtraState(list(entries), values, tensors)


def state_dict_table(
    format: str, slots: Mapping[str, int], tensors: Tensors, extra: ExtraState
) -> Table:
    """Return the table of a flat state dict, whose structure also has its extra state."""
    columns = Columns(tensors, vector(slots.values()), np.zeros(len(slots), bool))
    table = flat(format, list(slots), lambda: columns)
    if not extra.values:
        return table

    def graph(*_: object) -> Graph:
        if any(name not in slots for _, name in extra.tensors):
            raise UnsupportedError(
                f"one of the values {listing(extra.values)} holds a tensor that has no name, and "
                "so cannot be merged; pthrs.load gives the others"
            )
        direct = set(extra.keys)
        leaves = {name: object() for name in slots if name in direct or not _is_in(name, extra)}
        nodes = {**leaves, **extra.values}
        ordered = {key: nodes[key] for key in extra.keys if key in nodes} | nodes
        named = [*((leaf, name) for name, leaf in leaves.items()), *extra.tensors]
        leaf_slots = vector(slots[name or ""] for _, name in named)
        return Graph(Dict(flatten(ordered.items())), None, [leaf for leaf, _ in named], leaf_slots)

    return table._replace(graph=graph)


def _is_in(name: str, extra: ExtraState) -> bool:
    """Return whether a tensor's name leads through one of the extra values."""
    while "." in name:
        name = name.rpartition(".")[0]
        if name in extra.values:
            return True
    return False
