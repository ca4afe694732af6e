"""Meta's `consolidated.NN.pth`. The files do not say how they were cut, so the names decide."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._base.dtypes import Array
from ..._base.errors import CorruptCheckpointError, UnsupportedError, listing, quote
from ..._base.json_text import parse_object
from ..._table.columns import Tensors
from ..._table.records import Problem, Shape
from ..._table.table import Table
from ..._table.vectors import vector
from ..pieces import Pieces, known_dtypes, of_another_run
from ..shards import Shards
from . import names
from .files import Ranks, names_outside, parse_each, read_extra_state, slots_of, state_dict_table
from .parts import QUERIES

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
    """The sizes in `params.json`."""

    dim: int
    #: The rows of all the queries, and of one head.
    query_rows: int
    head_rows: int
    kv_heads: int


class _Join(NamedTuple):
    """The axis along which a weight is joined, and how many ranks in a row hold each part."""

    axis: int
    repeats: int


def _read_params(shards: Shards) -> Params:
    fields = parse_object(shards.read(names.LLAMA_PARAMS), quote(names.LLAMA_PARAMS))

    def size(key: str, default: int | None = None) -> int:
        value = default if fields.get(key) is None else fields[key]
        if type(value) is not int or not 0 < value < 1 << 31:
            raise CorruptCheckpointError(f"{quote(names.LLAMA_PARAMS)} has no valid {key}")
        return value

    dim = size("dim")
    heads = size("n_heads")
    head_rows = size("head_dim", default=dim // heads)
    return Params(dim, head_rows * heads, head_rows, size("n_kv_heads", default=heads))


def require_ranks(shards: Shards, files: Sequence[str], first: Table) -> Params:
    """Return the params, if the queries in the first file show that these are all the ranks."""
    params = _read_params(shards)
    if QUERIES not in first.names():
        raise UnsupportedError(
            f"file {quote(files[0])}: it has no {quote(QUERIES)}, so it is not a Llama whose "
            "parts can be joined by their names"
        )
    shape = first.tensor(first.names().index(QUERIES)).shape
    if shape[1:] != (params.dim,) or not shape[0] or params.query_rows % shape[0]:
        raise CorruptCheckpointError(
            f"file {quote(files[0])}: its {quote(QUERIES)} has shape {list(shape)}, which is no "
            f"rank's part of the {[params.query_rows, params.dim]} in {quote(names.LLAMA_PARAMS)}"
        )
    says = f"by the dim in {quote(names.LLAMA_PARAMS)} the model"
    names.numbered(files, params.query_rows // shape[0], says)
    return params


def parse(shards: Shards, files: Sequence[str]) -> Table:
    """Return the model that these files hold between them."""
    files = names.numbered(files)
    shards.open([*files, names.LLAMA_PARAMS])
    head = parse_each(shards, files[:1], lambda _, table: table)
    first = head.contents[0]
    shards.count(first)
    params = require_ranks(shards, files, first)
    weights = first.names()

    def find_weights(file: str, table: Table) -> Array:
        slots = slots_of(table, weights)
        if others := names_outside(table, slots):
            raise of_another_run(file, f"it has {listing(others)}, unlike {quote(files[0])}")
        shards.steps.spend(len(weights))
        return slots

    rest = parse_each(shards, files[1:], find_weights)
    ranks = Ranks(shards, head.files + rest.files, range(len(files)))
    slots = ranks.slots([first.columns().slots, *rest.contents])
    ranks.require_all(slots, weights)
    ranks.require_alike(slots, weights)

    fingerprints = ranks.fingerprints(slots) if len(files) > 1 else np.ones_like(slots)
    is_alike = ((fingerprints == fingerprints[0]) & (fingerprints != 0)).all(axis=0)
    is_copy = np.ones(len(weights), bool)
    if len(files) > 1:
        shapes = map(ranks.shape, slots[0].tolist())
        is_copy[:] = list(map(_is_copy, weights, shapes, is_alike.tolist()))
    copied = np.flatnonzero(is_copy)
    cut = np.flatnonzero(~is_copy)
    ranks.expect_copies(slots[1:, copied], slots[:1, copied], [weights[at] for at in copied])

    cut_names = [weights[at] for at in cut]
    tensors = _merge(ranks, params, cut_names, slots[:, cut], is_alike[cut], slots[0, copied])
    merged_slots = dict(zip(weights, np.append(cut, copied).argsort().tolist(), strict=True))
    extra = read_extra_state(first, (), ranks.memory)
    table = state_dict_table("llama", merged_slots, tensors, extra)
    return ranks.finish(table._replace(notes=list(first.notes()).copy))


def _is_copy(name: str, shape: Sequence[int], is_alike: bool) -> bool:
    """Return whether every rank holds all of a tensor."""
    if len(shape) > 1 or _WEIGHT.fullmatch(name):
        return False
    if _COPY.fullmatch(name):
        return True
    # A bias or a weight's scales may start alike on all the ranks, though they were cut.
    beside_a_weight = _WEIGHT.match(f"{name.rpartition('.')[0]}.weight") is not None
    may_follow_rows = beside_a_weight and shape not in ([], [1])
    return is_alike and not may_follow_rows and not name.endswith("bias")


def _join_of(ranks: Ranks, params: Params, name: str, part: Sequence[int]) -> _Join | None:
    """Return how a weight is joined, or `None` if its name does not tell."""
    match = _WEIGHT.fullmatch(name)
    if match is None or len(part) != 2:
        return None
    kind = match[1] or match[2]
    count = len(ranks.files)
    # Llama 3 cuts its embedding by rows, and earlier releases by columns.
    embedding_by_columns = kind == "tok_embeddings" and part[1] != params.dim
    axis = 1 if embedding_by_columns or kind in ("wo", "w2") else 0
    repeats = 1
    if kind in ("wk", "wv") and count > params.kv_heads and part[0] == params.head_rows:
        repeats = count // params.kv_heads

    # What the params say of the whole, along the axis and across it.
    along = None
    across = params.dim
    if kind in ("wq", "wo"):
        along = params.query_rows
    elif kind in ("wk", "wv"):
        along = params.head_rows * params.kv_heads
    elif embedding_by_columns:
        along = params.dim
        across = part[0]
    if part[1 - axis] != across or (along and part[axis] * count != along * repeats):
        raise CorruptCheckpointError(
            f"file {quote(ranks.files[0])}: tensor {quote(name)} has shape {list(part)} on each "
            f"of {count} ranks, which does not fit {quote(names.LLAMA_PARAMS)}"
        )
    return _Join(axis, repeats)


def _merge(
    ranks: Ranks, params: Params, weights: list[str], slots: Array, is_alike: Array, copies: Array
) -> Tensors:
    """Return columns for the weights that were cut, and then for the `copies`."""
    joins = []
    shapes: list[Shape] = []
    for name, slot in zip(weights, slots[0].tolist(), strict=True):
        shape = ranks.shape(slot)
        join = _join_of(ranks, params, name, shape)
        if join:
            shape[join.axis] *= len(slots) // join.repeats
        joins.append(join)
        shapes.append(tuple(shape))

    merged = ranks.merger(weights, shapes)
    for whole, (name, join) in enumerate(zip(weights, joins, strict=True)):
        if ranks.stored.special[slots[0, whole]]:
            merged.inherit_problem(whole, slots[0, whole])
        # The params give the attention's sizes, and so prove how it was cut.
        elif join is None or (is_alike[whole] and ".attention." not in name):
            text = f"file {quote(ranks.files[0])}: {_ALIKE if join else _UNKNOWN}"
            merged.problems[whole] = Problem("unsupported", text)

    axis = vector(join.axis if join else 0 for join in joins)
    repeats = vector(join.repeats if join else 1 for join in joins)
    # These have a row for each rank.
    part, repetition = np.divmod(np.arange(len(slots))[:, None], repeats)
    ranks.expect_copies(slots, np.take_along_axis(slots, part * repeats, axis=0), weights)
    ranks.require_distinct(slots)

    sizes = ranks.stored.shape[:, slots[0]]
    wholes, rows = ((repetition == 0) & sizes.all(axis=0)).T.nonzero()
    is_join_axis = np.arange(len(sizes))[:, None] == axis[wholes]
    corner = is_join_axis * part[rows, wholes] * sizes[:, wholes]
    merged.add(Pieces.of(wholes, slots[rows, wholes], corner, sizes[:, wholes]))
    return merged.columns(known_dtypes(ranks.stored, slots[0]), copies)
