"""ShardedTensors: every rank lists all the shards, and holds those that are placed on it."""

from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from ..._base.errors import CorruptCheckpointError, UnsupportedError, quote
from ..._graph.nodes import Call, Node, meaning
from ..._table.columns import Tensors
from ..._table.records import Problem, Shape
from ..._table.tiling import find_flaw
from ..._table.vectors import padded, vector
from .files import Ranks
from .names import foreign
from .pieces import Pieces, Wholes, charge
from .splits import Kind, Split, misfit, misfits
from .values import Values, count, malformed


class Layout(NamedTuple):
    #: The offsets and sizes of each shard, and the rank that it is placed on.
    boxes: tuple[tuple[Shape, Shape], ...]
    owners: tuple[int | None, ...]

    def most_on_a_rank(self) -> int:
        return max(Counter(self.owners).values(), default=1)


def _shard(values: Values, node: Node) -> tuple[tuple[Shape, Shape], int | None]:
    fields = values.fields(node, "shard")
    offsets, sizes = (
        values.counts(fields.get(f"shard_{f}"), "shard") for f in ("offsets", "sizes")
    )
    rank = values.fields(fields.get("placement"), "placement").get("_rank")
    return (offsets, sizes), None if rank is None else count(rank, "placement")


def part_names(
    values: Values, node: Call, split: Split, saved: Mapping[int | None, str], place: str | None
) -> list[str]:
    """What every file calls its parts, though this one may have none. They lie under `place`."""
    most = 0 if place is None else split.layout.most_on_a_rank()
    return [f"{place}0.{at}.tensor" for at in range(most)]


def read(values: Values, node: Call, tensors: Tensors) -> Split:
    if len(state := values.items(meaning(node.state), "state")) < 2:
        raise malformed("state")
    metadata = values.fields(state[1], "metadata")
    shape = values.shape(metadata.get("size"), "size")
    shards = [
        _shard(values, own) for own in values.items(metadata.get("shards_metadata"), "shards")
    ]
    layout = Layout(tuple(box for box, _ in shards), tuple(owner for _, owner in shards))
    numbers, position = {shard: at for at, shard in enumerate(shards)}, []
    for local in values.items(state[0], "local shards"):
        fields = values.fields(local, "local shard")
        if values.slot(fields.get("tensor")) is None:
            raise UnsupportedError("its shards are themselves distributed tensors")
        position.append(count(numbers.get(_shard(values, fields.get("metadata"))), "local shard"))
    if len(position) > layout.most_on_a_rank():
        raise malformed("local shards")
    group = values.fields(state[2], "group") if state[2:] and type(state[2]) is Call else {}
    rank, ranks = group.get("global_rank"), group.get("global_world_size")
    # Several shards on a rank may be in any order, and a smaller group may number its ranks anew.
    simple = layout.most_on_a_rank() == 1 and type(ranks) is int
    simple = simple and type(own := group.get("local_world_size")) is int and own == ranks
    kind = layout.owners if simple else id(node)
    return Split(
        shape, layout, kind, tuple(position), None if rank is None else count(rank, "rank")
    )


def place(ranks: Ranks, wholes: Wholes, kind: Kind) -> None:
    """Add the pieces of these tensors."""
    owners = kind.splits[0].layout.owners
    held = [(r, k, at) for r, own in enumerate(kind.positions) for k, at in enumerate(own or ())]
    rank, order, shard = padded(held, 0, 3)[0]
    holders = {at: number for number, (_, _, at) in reversed(list(enumerate(held)))}
    charge(ranks, len(kind.splits) * max(len(held), len(owners)), len(wholes.shapes))
    flaw, sound = cache(find_flaw), []
    for at, (whole, split) in enumerate(zip(kind.wholes.tolist(), kind.splits, strict=True)):
        filled = tuple(box for box in split.layout.boxes if 0 not in box[1])
        if found := flaw(split.shape, filled):
            text = f"file {quote(ranks.files[0])}: {found.text}"
            wholes.problems[whole] = Problem("corrupt", text)
        else:
            sound.append(at)
    for at in set(range(len(owners))) - set(holders):
        if any(0 not in kind.splits[own].layout.boxes[at][1] for own in sound):
            raise CorruptCheckpointError(
                f"rank {owners[at]} is missing: {quote(ranks.files[0])} places shards on it, "
                "which no file holds"
            )
    if not (sound and held):
        return

    # By axis, local shard and tensor.
    splits, titles = (
        [kind.splits[at] for at in sound],
        [wholes.titles[at] for at in kind.wholes[sound]],
    )
    axes, empty = len(wholes.shapes), ((), (0,))
    boxes = [split.layout.boxes[at] for at in shard.tolist() for split in splits]
    boxes = [empty if 0 in sizes else (offsets, sizes) for offsets, sizes in boxes]
    corner, shape = (
        padded([box[at] for box in boxes], at, axes)[0].reshape(axes, len(held), -1)
        for at in (0, 1)
    )
    slots = kind.slots[rank[:, None], vector(sound), order[:, None]]
    for number, at in np.argwhere(slots < 0)[:1].tolist():
        raise foreign(ranks.files[rank[number]], f"it lacks its shard of {quote(titles[at])}")
    ndim = vector(len(split.shape) for split in splits)
    for number, at in np.argwhere(misfits(ranks, slots, shape, ndim))[:1].tolist():
        raise misfit(ranks, titles[at], slots[number, at], shape[: ndim[at], number, at])
    leaders = vector(map(holders.__getitem__, shard.tolist()))
    leads = leaders == np.arange(len(held))
    ranks.compare(slots[~leads], slots[leaders[~leads]], titles)
    at, number = (shape.all(axis=0) & leads[:, None]).T.nonzero()
    placed = slots[number, at], corner[:, number, at], shape[:, number, at]
    wholes.add(Pieces.of(kind.wholes[sound][at], *placed))
