"""Meta's `consolidated.NN.pth`. The files do not say how they were cut, so the names decide."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._base.dtypes import Array
from ..._base.errors import CorruptCheckpointError, UnsupportedError, listing, quote
from ..._base.json_text import parse_object
from ..._table.records import Problem, Shape
from ..._table.table import Columns, Table, flat
from ..._table.vectors import vector
from ..shards import Shards
from . import names
from .files import Ranks, each, others_in, slots_of
from .parts import QUERIES
from .pieces import Pieces, Wholes
from .values import excerpt

_WEIGHT = re.compile(
    r"(?:layers\.[0-9]+\.(?:attention|feed_forward)\.(w[qkvo123])|(output|tok_embeddings))\.weight"
)
_COPY = re.compile(r"(.*[._])?(norm\.(weight|bias)|rope\.freqs)")
_UNKNOWN = (
    "Llama's files do not say how a tensor was cut, and its name is none of those whose rule is "
    "known; errors='skip' leaves it out"
)
_ALIKE = (
    "every rank holds the same values of it, so it was not cut as Llama's are, or a rank is "
    "repeated; errors='skip' leaves it out"
)


class Params(NamedTuple):
    dim: int
    #: The rows of all the queries, and of one head.
    queries: int
    head: int
    kv_heads: int


def read_params(shards: Shards) -> Params:
    fields = parse_object(shards.read(names.LLAMA_PARAMS), quote(names.LLAMA_PARAMS))

    def size(key: str, default: int | None = None) -> int:
        value = default if fields.get(key) is None else fields[key]
        if type(value) is not int or not 0 < value < 1 << 31:
            raise CorruptCheckpointError(f"{quote(names.LLAMA_PARAMS)} has no valid {key}")
        return value

    dim, heads = size("dim"), size("n_heads")
    head = size("head_dim", dim // heads)
    return Params(dim, head * heads, head, size("n_kv_heads", heads))


def require_ranks(shards: Shards, files: Sequence[str], table: Table) -> Params:
    """Raise unless the queries in the first file's table make up the model's on these ranks."""
    params = read_params(shards)
    if QUERIES not in table.names():
        raise UnsupportedError(
            f"file {quote(files[0])}: it has no {quote(QUERIES)}, so it is not a Llama whose "
            "parts can be joined by their names"
        )
    shape = table.tensor(table.names().index(QUERIES)).shape
    if shape[1:] != (params.dim,) or not shape[0] or params.queries % shape[0]:
        raise CorruptCheckpointError(
            f"file {quote(files[0])}: its {quote(QUERIES)} has shape {list(shape)}, which is no "
            f"rank's part of the {[params.queries, params.dim]} in {quote(names.LLAMA_PARAMS)}"
        )
    says = f"by the dim in {quote(names.LLAMA_PARAMS)} the model"
    names.numbered(files, params.queries // shape[0], says)
    return params


def parse(shards: Shards, files: Sequence[str]) -> Table:
    shards.open([*(files := names.numbered(files)), names.LLAMA_PARAMS])
    ((head, first),) = each(shards, files[:1], lambda _, table: table)
    shards.count(first)
    params, titles = require_ranks(shards, files, first), first.names()

    def look(file: str, table: Table) -> Array:
        if others := others_in(table, slots := slots_of(table, titles)):
            raise names.foreign(file, f"it has {listing(others)}, unlike {quote(files[0])}")
        shards.steps.spend(len(titles))
        return slots

    rest = each(shards, files[1:], look)
    ranks = Ranks(shards, [head, *(rank for rank, _ in rest)], range(len(files)))
    slots = ranks.slots([first.columns().slots, *(own for _, own in rest)])
    ranks.require_all(slots, titles)
    ranks.require_alike(slots, titles)
    table = _merged(ranks, titles, slots, params)
    values, (saved,) = excerpt(first, [()], ranks.memory)
    table = table._replace(notes=list(first.notes()).copy)
    return ranks.finished(table, values.beside_tensors(saved))


def _cut(ranks: Ranks, title: str, part: Shape, params: Params) -> tuple[int, int] | None:
    """The axis along which a weight is joined, and how many ranks in a row hold each part."""
    if (match := _WEIGHT.fullmatch(title)) is None or len(part) != 2:
        return None
    kind, count = match[1] or match[2], len(ranks.files)
    axis = int(kind in ("wo", "w2") or (kind == "tok_embeddings" and part[1] != params.dim))
    repeats = 1
    if kind in ("wk", "wv") and count > params.kv_heads and part[0] == params.head:
        repeats = count // params.kv_heads
    keys = params.head * params.kv_heads
    joined = {"wq": params.queries, "wo": params.queries, "wk": keys, "wv": keys}.get(kind)
    across = params.dim
    if kind == "tok_embeddings" and axis:
        joined, across = params.dim, part[0]
    if part[1 - axis] != across or (joined and part[axis] * count != joined * repeats):
        raise CorruptCheckpointError(
            f"file {quote(ranks.files[0])}: tensor {quote(title)} has shape {list(part)} on each "
            f"of {count} ranks, which does not fit {quote(names.LLAMA_PARAMS)}"
        )
    return axis, repeats


def _merged(ranks: Ranks, titles: list[str], slots: Array, params: Params) -> Table:
    count, sums = len(slots), ranks.sums(slots)
    alike = ((sums == sums[0]) & (sums != 0)).all(axis=0).tolist()
    copies: list[int] = []
    cuts: dict[int, tuple[int, int] | None] = {}
    shapes: list[Shape] = []
    for at, title in enumerate(titles):
        part = ranks.shape(slots[0, at])
        # A bias or a weight's scales may start alike on all ranks, though they were cut.
        goes_with_rows = part not in ([], [1]) and _WEIGHT.match(
            f"{title.rpartition('.')[0]}.weight"
        )
        doubtful = goes_with_rows or title.endswith("bias")
        is_copy = _COPY.fullmatch(title) or (alike[at] and not doubtful)
        if count == 1 or (is_copy and len(part) < 2 and not _WEIGHT.fullmatch(title)):
            copies.append(at)
            continue
        cuts[at] = cut = _cut(ranks, title, tuple(part), params)
        if cut:
            part[cut[0]] *= count // cut[1]
        shapes.append(tuple(part))

    wholes, own = Wholes(ranks, [titles[at] for at in cuts], shapes), slots[:, list(cuts)]
    for at, (column, cut) in enumerate(cuts.items()):
        if ranks.stored.special[own[0, at]]:
            wholes.blame(at, own[0, at])
        elif cut is None or (alike[column] and ".attention." not in titles[column]):
            # The params give the attention's sizes, and so prove how it was cut.
            cause = _ALIKE if cut else _UNKNOWN
            wholes.problems[at] = Problem("unsupported", f"file {quote(ranks.files[0])}: {cause}")
    axis, repeats = np.array([cut or (0, 1) for cut in cuts.values()], np.int64).reshape(-1, 2).T
    number, spare = np.divmod(np.arange(count)[:, None], repeats)
    ranks.compare(own, np.take_along_axis(own, number * repeats, axis=0), wholes.titles)
    ranks.compare(slots[:, copies], slots[[0] * count][:, copies], [titles[at] for at in copies])
    ranks.require_distinct(own)
    shape = ranks.stored.shape[:, own[0]]
    at, rank = ((spare == 0) & shape.all(axis=0)).T.nonzero()
    corner = (np.arange(len(shape))[:, None] == axis[at]) * number[rank, at] * shape[:, at]
    wholes.add(Pieces.of(at, own[rank, at], corner, shape[:, at]))
    tensors = wholes.tensors(own[0], slots[0, copies])
    columns = Columns(tensors, vector([*cuts, *copies]).argsort(), np.zeros(len(titles), bool))
    return flat("llama", titles, lambda: columns)
