"""Shards that a Hugging Face index joins into one checkpoint."""

import re
from collections.abc import Callable
from itertools import chain, compress, count, repeat

import numpy as np

from .._base.dtypes import Array
from .._base.errors import FAULTS, CorruptCheckpointError, Within, listing, quote, warn
from .._base.json_text import parse_object
from .._graph.nodes import Dict, Node, meaning, pairs
from .._io.folders import confined
from .._table.columns import joined, tabulated
from .._table.records import Problem, broken
from .._table.table import Columns, Graph, Table, flat, settle
from .._table.vectors import vector
from . import saved_offsets
from .shards import Shards, inherit


def weight_map(shards: Shards, index: str) -> dict[str, str]:
    """Each key's file."""
    what = f"the index {quote(index)}"
    files = parse_object(shards.read(index), what).get("weight_map")
    if not isinstance(files, dict) or not set(map(type, files.values())) <= {str}:
        raise CorruptCheckpointError(f"{what} has no weight_map from names to files")
    with Within(what):
        plain = {file: confined(file) for file in dict.fromkeys(files.values())}
    if all(file == name for file, name in plain.items()):
        return files
    return dict(zip(files, map(plain.__getitem__, files.values()), strict=True))


class _Shard:
    """One file that an index names.

    Attributes:
        keys, places: The key that each row is saved under, and its position in the index or -1.
        own: Whether the index puts each row here.
        nested: The listed keys that hold something other than one tensor, with their nodes.
    """

    def __init__(self, shards: Shards, file: str, positions: dict[str, int], listed: Array) -> None:
        self.file, self.table = file, shards.parse(file)
        with Within(f"file {quote(file)}"):
            self.offsets = saved_offsets.offsets_in(self.table) or {}
        shards.count(self.table)
        self.keys, self.nested = self.table.names(), dict[str, Node]()
        self.graph: Graph | None = None
        self._match(positions, listed)
        if np.count_nonzero(self.own) < np.count_nonzero(listed):
            self._nest(set(compress(positions, listed.tolist())).difference(self.keys))
            self._match(positions, listed)

    def _match(self, positions: dict[str, int], listed: Array) -> None:
        self.places = vector(map(positions.get, self.keys, repeat(-1)))
        self.own = listed[self.places] & (self.places >= 0)

    def _nest(self, wanted: set[str]) -> None:
        """Find the keys that hold extra state, or packed weights."""
        graph = self.table.graph(None, True)
        entries = pairs(root.entries) if type(root := meaning(graph.root)) is Dict else ()
        self.nested = {key: node for key, node in entries if type(key) is str and key in wanted}
        self.graph, lengths = graph if self.nested else None, set(map(len, self.nested))

        def key_of(name: str) -> str:
            ends = (dot.start() for dot in re.finditer(r"\.", name) if dot.start() in lengths)
            return next((name[:end] for end in ends if name[:end] in self.nested), name)

        self.keys = [n if own else key_of(n) for n, own in zip(self.keys, self.own, strict=True)]


def parse(shards: Shards, index: str, advice: Callable[[], str] = str) -> Table:
    """The files' tensors in the index's order, and then those that it omits."""
    files = weight_map(shards, index)
    numbers = dict(zip(sorted(set(files.values())), count()))
    positions, homes = dict(zip(files, count())), vector(map(numbers.__getitem__, files.values()))
    parsed: list[_Shard] = []
    lacks = "the index puts it in {}, which lacks it"
    problems = {file: Problem("corrupt", lacks.format(quote(file))) for file in numbers}
    for number, file in enumerate(shards.in_turn(list(numbers))):
        try:
            parsed.append(_Shard(shards, file, positions, homes == number))
        except FAULTS as error:
            problems[file] = Problem.of(error)._replace(text=f"{error}{advice()}")

    absent = np.ones(len(files), bool)
    for shard in parsed:
        absent[shard.places[shard.own]] = absent[[positions[key] for key in shard.nested]] = False
    lost = list(compress(files, absent.tolist())) if absent.any() else []
    shards.names.spend(len(lost))
    faults = [problems[files[key]] for key in lost]
    names = [*chain.from_iterable(shard.table.names() for shard in parsed), *lost]
    places = np.concatenate([*(shard.places for shard in parsed), np.flatnonzero(absent)])
    own = np.concatenate([*(shard.own for shard in parsed), np.ones(len(lost), bool)])
    whole, starts = _columns(parsed, faults)
    # transformers loads those that the index omits too.
    for which, what in (
        (~own & (places >= 0), "ignored copies in other shards than the index names"),
        (places < 0, "included tensors that the shards hold but the index omits"),
    ):
        if which.any():
            warn(f"{shards.context.label}: {what}: {listing(compress(names, which.tolist()))}")

    places[places < 0] = len(files)
    rows = np.flatnonzero(own | (places == len(files)))
    rows = rows[places[rows].argsort(kind="stable")]
    kept, nesting = list(map(names.__getitem__, rows.tolist())), any(s.nested for s in parsed)
    if nesting or not own.all():
        unique = settle(zip(kept, rows.tolist(), strict=True), whole.slots.__getitem__)
        kept, rows = list(unique), vector(unique.values())
    columns = Columns(whole.tensors, whole.slots[rows], whole.partial[rows])
    table = inherit(flat("huggingface", kept, lambda: columns), [shard.table for shard in parsed])

    def graph(*_: object) -> Graph:
        keys = [*chain.from_iterable(shard.keys for shard in parsed), *lost]
        leaves = {at: object() for at, row in enumerate(rows.tolist()) if keys[row] == names[row]}
        entries = [(places[rows[at]], kept[at], leaf) for at, leaf in leaves.items()]
        nodes, slots = list(leaves.values()), [columns.slots[list(leaves)]]
        for shard, start in zip(parsed, starts, strict=False):
            if shard.graph:
                entries += [(positions[key], key, node) for key, node in shard.nested.items()]
                nodes, slots = nodes + shard.graph.leaves, [*slots, shard.graph.slots + start]
        saved = [part for entry in sorted(entries, key=lambda e: e[0]) for part in entry[1:]]
        return Graph(Dict(saved), None, nodes, np.concatenate(slots))

    ragged = any(shard.table.ragged for shard in parsed)
    return table._replace(ragged=ragged, graph=graph if nesting else table.graph)


def _columns(parsed: list[_Shard], faults: list[Problem]) -> tuple[Columns, list[int]]:
    """The shards' rows and then one for each fault, and where each shard's slots start."""
    parts = [shard.table.columns() for shard in parsed]
    starts = np.cumsum([0, *(len(part.tensors) for part in parts)]).tolist()
    slots = [part.slots + start for part, start in zip(parts, starts, strict=False)]
    slots.append(starts[-1] + np.arange(len(faults)))
    partial = np.concatenate([*(part.partial for part in parts), np.zeros(len(faults), bool)])
    for shard, own in zip(parsed, slots, strict=False):
        for row in compress(count(), map(any, shard.offsets.values())):
            text = f"{quote(shard.file)} holds only one piece of it, which an index cannot express"
            own[row] = starts[-1] + len(faults)
            faults.append(Problem("corrupt", text))
    failed = [tabulated([broken(None, problem) for problem in faults])] if faults else []
    tensors = joined([part.tensors for part in parts] + failed)
    tensors.file[: starts[-1]] = len(tensors.labels) + np.arange(len(parts)).repeat(np.diff(starts))
    tensors.labels = [*tensors.labels, *(shard.file for shard in parsed)]
    return Columns(tensors, np.concatenate(slots), partial), starts
