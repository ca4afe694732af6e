"""Shards that a Hugging Face index joins into one checkpoint.

The index maps each key of the state dict to a file. Most keys are one tensor's name, but a key of
a torch shard may hold anything: extra state, or a tuple of packed weights.
"""

import re
from collections.abc import Sequence
from itertools import chain, compress, repeat
from typing import NamedTuple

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

#: In place of a position in the index, for a key that it omits.
_OMITTED = -1


def weight_map(shards: Shards, index: str) -> dict[str, str]:
    """Return each key's file, by the plain form of its name."""
    what = f"the index {quote(index)}"
    files = parse_object(shards.read(index), what).get("weight_map")
    if not isinstance(files, dict) or not set(map(type, files.values())) <= {str}:
        raise CorruptCheckpointError(f"{what} has no weight_map from names to files")
    with Within(what):
        plain = {file: confined(file) for file in dict.fromkeys(files.values())}
    if all(file == name for file, name in plain.items()):
        return files
    return {key: plain[file] for key, file in files.items()}


def parse(shards: Shards, index: str) -> Table:
    """Return the shards' tensors in the index's order, and then those that it omits.

    A shard that is missing or damaged becomes the problem of each key that the index puts there.
    """
    file_of_key = weight_map(shards, index)
    positions = dict(zip(file_of_key, range(len(file_of_key)), strict=True))
    parsed, problems = _parse_shards(shards, file_of_key, positions)

    is_lost = np.ones(len(file_of_key), bool)
    for shard in parsed:
        is_lost[shard.positions[shard.is_home]] = False
        is_lost[[positions[key] for key in shard.nested]] = False
    lost = list(compress(file_of_key, is_lost.tolist())) if is_lost.any() else []
    shards.names.spend(len(lost))

    # Every shard's rows in turn, and then a row for each key that is lost.
    rows = _Rows(
        names=[*chain.from_iterable(shard.table.names() for shard in parsed), *lost],
        positions=np.concatenate([*(shard.positions for shard in parsed), np.flatnonzero(is_lost)]),
        is_home=np.concatenate([*(shard.is_home for shard in parsed), np.ones(len(lost), bool)]),
        columns=_joined_columns(parsed, [problems[file_of_key[key]] for key in lost]),
    )
    _warn_of_disagreements(shards.context.label, rows)

    has_nested = any(shard.nested for shard in parsed)
    names, kept = _in_index_order(rows, len(positions), may_repeat=has_nested)
    columns = Columns(rows.columns.tensors, rows.columns.slots[kept], rows.columns.partial[kept])
    table = inherit(flat("huggingface", names, lambda: columns), [shard.table for shard in parsed])
    table = table._replace(ragged=any(shard.table.ragged for shard in parsed))
    if not has_nested:
        return table

    def graph(*_: object) -> Graph:
        keys = [*chain.from_iterable(shard.keys for shard in parsed), *lost]
        plain = [
            _Entry(int(rows.positions[row]), name, int(rows.columns.slots[row]))
            for name, row in zip(names, kept.tolist(), strict=True)
            if keys[row] == rows.names[row]
        ]
        return _nested_graph(parsed, plain, positions)

    return table._replace(graph=graph)


class _Shard:
    """One file that an index names, matched against the index.

    Args:
        key_positions: Each key's position in the index.
        expected: For each position there, whether the index puts that key in this file.

    Attributes:
        keys: For each row of the table, the key that it is saved under.
        positions: For each row, its key's position in the index, or `_OMITTED`.
        is_home: For each row, whether the index puts it in this file.
        nested: The expected keys that hold something other than one tensor, with their nodes.
        graph: The file's graph, if there are such keys.
    """

    def __init__(
        self, shards: Shards, file: str, key_positions: dict[str, int], expected: Array
    ) -> None:
        self.file = file
        self.table = shards.parse(file)
        with Within(f"file {quote(file)}"):
            self.offsets = saved_offsets.offsets_in(self.table) or {}
        shards.count(self.table)
        self.keys = self.table.names()
        self.nested: dict[str, Node] = {}
        self.graph: Graph | None = None
        self._match(key_positions, expected)
        if np.count_nonzero(self.is_home) < np.count_nonzero(expected):
            unmatched = set(compress(key_positions, expected.tolist())).difference(self.keys)
            self._find_nested(unmatched)
            self._match(key_positions, expected)

    def _match(self, key_positions: dict[str, int], expected: Array) -> None:
        self.positions = vector(map(key_positions.get, self.keys, repeat(_OMITTED)))
        self.is_home = expected[self.positions] & (self.positions != _OMITTED)

    def _find_nested(self, unmatched: set[str]) -> None:
        """Look for keys that are no tensor's name among those of the saved mapping itself."""
        graph = self.table.graph(None, True)
        root = meaning(graph.root)
        entries = pairs(root.entries) if type(root) is Dict else ()
        self.nested = {key: node for key, node in entries if type(key) is str and key in unmatched}
        if self.nested:
            self.graph = graph
        key_lengths = set(map(len, self.nested))

        def key_of(name: str) -> str:
            for dot in re.finditer(r"\.", name):
                if dot.start() in key_lengths and name[: dot.start()] in self.nested:
                    return name[: dot.start()]
            return name

        self.keys = [
            name if is_home else key_of(name)
            for name, is_home in zip(self.keys, self.is_home, strict=True)
        ]


def _parse_shards(
    shards: Shards, file_of_key: dict[str, str], positions: dict[str, int]
) -> tuple[list[_Shard], dict[str, Problem]]:
    """Return the shards that can be parsed, and for each file why a key would be absent there."""
    files = sorted(set(file_of_key.values()))
    numbers = {file: number for number, file in enumerate(files)}
    file_numbers = vector(map(numbers.__getitem__, file_of_key.values()))
    parsed = []
    problems = {}
    for number, file in enumerate(shards.in_turn(files)):
        try:
            parsed.append(_Shard(shards, file, positions, expected=file_numbers == number))
            problem = Problem("corrupt", f"the index puts it in {quote(file)}, which lacks it")
        except FAULTS as error:
            advice = shards.advice()
            problem = Problem.of(error)._replace(text=str(error).removesuffix(advice) + advice)
        problems[file] = problem
    return parsed, problems


class _Rows(NamedTuple):
    """All the shards' rows. The arrays are as those of `_Shard`."""

    names: list[str]
    positions: Array
    is_home: Array
    columns: Columns


def _warn_of_disagreements(label: str, rows: _Rows) -> None:
    is_omitted = rows.positions == _OMITTED
    is_copy = ~rows.is_home & ~is_omitted
    if is_copy.any():
        names = listing(compress(rows.names, is_copy.tolist()))
        warn(f"{label}: ignored copies in other shards than the index names: {names}")
    if is_omitted.any():  # transformers loads those too.
        names = listing(compress(rows.names, is_omitted.tolist()))
        warn(f"{label}: included tensors that the shards hold but the index omits: {names}")


def _in_index_order(rows: _Rows, key_count: int, *, may_repeat: bool) -> tuple[list[str], Array]:
    """Return the unique names of the rows to keep, and those rows. Omitted ones come last."""
    is_omitted = rows.positions == _OMITTED
    kept = np.flatnonzero(rows.is_home | is_omitted)
    order = np.where(is_omitted, key_count, rows.positions)
    kept = kept[order[kept].argsort(kind="stable")]
    names = list(map(rows.names.__getitem__, kept.tolist()))
    if not may_repeat and rows.is_home.all():
        return names, kept
    unique = settle(zip(names, kept.tolist(), strict=True), rows.columns.slots.__getitem__)
    return list(unique), vector(unique.values())


def _first_slots(parsed: Sequence[_Shard]) -> list[int]:
    """Return where each shard's slots start once they are joined, and then where they all end."""
    counts = [len(shard.table.columns().tensors) for shard in parsed]
    starts: list[int] = np.cumsum([0, *counts]).tolist()
    return starts


def _joined_columns(parsed: Sequence[_Shard], lost: Sequence[Problem]) -> Columns:
    """Return columns with the shards' rows, and then a row for each problem of a lost key."""
    parts = [shard.table.columns() for shard in parsed]
    starts = _first_slots(parsed)
    stored_count = starts[-1]
    slots = [part.slots + start for part, start in zip(parts, starts, strict=False)]
    slots.append(stored_count + np.arange(len(lost)))
    partial = np.concatenate([*(part.partial for part in parts), np.zeros(len(lost), bool)])

    problems = list(lost)
    for shard, shard_slots in zip(parsed, slots, strict=False):
        for row, offsets in enumerate(shard.offsets.values()):
            if any(offsets):
                shard_slots[row] = stored_count + len(problems)
                text = "holds only one piece of it, which an index cannot express"
                problems.append(Problem("corrupt", f"{quote(shard.file)} {text}"))

    failed = [tabulated([broken(None, problem) for problem in problems])] if problems else []
    tensors = joined([part.tensors for part in parts] + failed)
    shard_numbers = np.arange(len(parts)).repeat(np.diff(starts))
    tensors.file[:stored_count] = len(tensors.labels) + shard_numbers
    tensors.labels = [*tensors.labels, *(shard.file for shard in parsed)]
    return Columns(tensors, np.concatenate(slots), partial)


class _Entry(NamedTuple):
    """A key that holds one tensor."""

    position: int
    name: str
    slot: int


def _nested_graph(
    parsed: Sequence[_Shard], plain: Sequence[_Entry], positions: dict[str, int]
) -> Graph:
    """Return the state dict in the index's order, where some keys hold more than one tensor."""
    leaves: list[Node] = [object() for _ in plain]
    slots = [vector(entry.slot for entry in plain)]
    entries = [
        (len(positions) if entry.position == _OMITTED else entry.position, entry.name, leaf)
        for entry, leaf in zip(plain, leaves, strict=True)
    ]
    for shard, first_slot in zip(parsed, _first_slots(parsed), strict=False):
        if shard.graph:
            entries += [(positions[key], key, node) for key, node in shard.nested.items()]
            leaves += shard.graph.leaves
            slots.append(shard.graph.slots + first_slot)
    entries.sort(key=lambda entry: entry[0])
    keys_and_values = [part for _, key, node in entries for part in (key, node)]
    return Graph(Dict(keys_and_values), None, leaves, np.concatenate(slots))
