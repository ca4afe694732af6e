"""Files in which each rank saved its state dict, with DTensors or ShardedTensors in it.

Only the first rank's whole graph is built. Of the others it takes their columns, and one tensor of
each kind and shape to tell which parts they hold.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._base.dtypes import Array
from ..._base.errors import listing, quote, warn
from ..._base.limits import Budget, Cost
from ..._table.records import Problem, Shape
from ..._table.table import Columns, Note, Table
from ..._table.vectors import vector
from ..shards import Shards
from . import names
from .files import Rank, Ranks, each, others_in, slots_of, within
from .first_rank import FirstRank, module_of
from .graphs import is_distributed
from .pieces import Wholes
from .splits import Kind, Split
from .values import excerpt


class _Held(NamedTuple):
    """What one rank has: a slot for each wanted name, a position for each kind, and its number."""

    slots: Array
    positions: list[Shape | None]
    rank: int | None


def parse(shards: Shards, files: Sequence[str], roots: Sequence[str]) -> Table:
    """The state dict that these files hold between them."""
    by_name = names.verl_order(files)
    shards.open(files := by_name or names.in_order(files))
    memory = shards.context.parsing().memory
    first, found = _survey(shards, files, roots, memory)
    numbers = _numbers(files, [held.rank for _, held in found], by_name is not None)
    if numbers != sorted(numbers):
        files = [file for _, file in sorted(zip(numbers, files, strict=True))]
        (first, found), numbers = _survey(shards, files, roots, memory), sorted(numbers)

    ranks = Ranks(shards, [rank for rank, _ in found], numbers)
    slots = ranks.slots([held.slots for _, held in found])
    shapes = [split.shape if isinstance(split, Split) else () for split in first.splits]
    wholes, starts = Wholes(ranks, first.titles, shapes), vector(first.starts)
    wholes.problems = {at: s for at, s in enumerate(first.splits) if isinstance(s, Problem)}
    models = np.full(len(shapes), -1)
    for at, (module, own, _) in enumerate(first.kinds):
        parts = slots[:, starts[own, None] + np.arange(starts[own[0] + 1] - starts[own[0]])]
        splits = [split for n in own if isinstance(split := first.splits[n], Split)]
        positions = [held.positions[at] for _, held in found]
        module.place(ranks, wholes, Kind(vector(own), splits, positions, parts))
        models[own] = parts[..., 0].max(axis=0)

    copies, titles = slots[:, starts[-1] :], first.wanted[starts[-1] :]
    ranks.require_all(copies, titles)
    ranks.require_alike(copies, titles)
    ranks.compare(copies[1:], np.broadcast_to(copies[:1], copies[1:].shape), titles)
    if not shapes and len(files) > 1 and _cannot_tell(ranks, copies):
        warn(
            f"{shards.context.label}: nothing in {listing(files)} says how tensors were cut, and "
            "no CRCs show them to be copies; those of the first file are given"
        )
    tensors = wholes.tensors(models, vector(first.plain))
    rows, graph = list(first.rows), first.graph
    columns = Columns(tensors, vector(first.rows.values()), np.zeros(len(rows), bool))
    table = Table("ranks", len(rows), lambda: rows, lambda: columns, lambda *_: graph)
    named = first.named._replace(rows=[])
    notes = named.notes + _attributes(first)
    return ranks.finished(table._replace(notes=notes.copy, root=named.root, rivals=named.rivals))


def _survey(
    shards: Shards, files: Sequence[str], roots: Sequence[str], memory: Budget
) -> tuple[FirstRank, list[tuple[Rank, _Held]]]:
    def look_at_first(file: str, table: Table) -> tuple[FirstRank, _Held]:
        with within(file):
            first = FirstRank(shards, file, table, roots)
        splits = [
            split for _, own, _ in first.kinds if isinstance(split := first.splits[own[0]], Split)
        ]
        return first, _held(slots_of(table, first.wanted), splits)

    ((rank, (first, held)),) = each(shards, files[:1], look_at_first)
    return first, [(rank, held), *each(shards, files[1:], partial(_look, first, memory))]


def _held(slots: Array, splits: Sequence[Split]) -> _Held:
    ranks = (split.rank for split in splits if split.rank is not None)
    return _Held(slots, [split.position for split in splits], next(ranks, None))


def _look(first: FirstRank, memory: Budget, file: str, table: Table) -> _Held:
    memory.spend(len(first.wanted) * Cost.STEP)
    slots = slots_of(table, first.wanted)
    if others := first.strangers(others_in(table, slots)):
        raise names.foreign(file, f"it has {listing(others)}, unlike {quote(first.file)}")
    values, nodes = excerpt(table, [way.path for _, _, way in first.kinds], memory)
    splits = []
    for (module, own, way), start in zip(first.kinds, nodes, strict=True):
        memory.spend(len(way.rest) * Cost.STEP)
        title, node, expected = quote(first.titles[own[0]]), way.onward(start), first.splits[own[0]]
        if not (is_distributed(node) and module_of(node) is module):
            raise names.foreign(file, f"it lacks its part of the tensor {title}")
        with within(file):
            splits.append(split := module.read(values, node, table.columns().tensors))
        if split[:2] != expected[:2]:
            how = "cut otherwise" if split.shape == expected[0] else f"of shape {list(split.shape)}"
            raise names.foreign(
                file, f"tensor {title} is {how} there, unlike in {quote(first.file)}"
            )
    return _held(slots, splits)


def _numbers(files: Sequence[str], declared: Sequence[int | None], by_name: bool) -> list[int]:
    """Each file's rank: the one that it declares, and where files declare none their order."""
    known: dict[int, str] = {}
    for at, (file, rank) in enumerate(zip(files, declared, strict=True)):
        if rank is not None and by_name and rank != at:
            raise names.misnamed(file, rank)
        if rank is not None and known.setdefault(rank, file) != file:
            raise names.repeated(rank, known[rank], file)
    return list(known if len(known) == len(files) else range(len(files)))


def _cannot_tell(ranks: Ranks, copies: Array) -> bool:
    return bool(((ranks.sums(copies) == 0) & ranks.stored.shape[:, copies].all(axis=0)).any())


def _attributes(first: FirstRank) -> list[Note]:
    """A note for each plain tensor's attribute that has a name in its file, and none here."""
    prefix, plain = (
        "".join(f"{step}." for step in first.named.root),
        first.wanted[first.starts[-1] :],
    )
    owners = set(plain)
    own = (name for name in first.passed if name.rpartition(".")[0] in owners)
    return [Note("attributes", name[len(prefix) :]) for name in own if name.startswith(prefix)]
