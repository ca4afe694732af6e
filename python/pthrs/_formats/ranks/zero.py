"""DeepSpeed ZeRO: a model's state dict, from the flat master weights of each rank's optimizer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._base.dtypes import Array
from ..._base.errors import CorruptCheckpointError, UnsupportedError, listing, quote, warn
from ..._table.records import Problem
from ..._table.table import Columns, Table, flat
from ..._table.vectors import spread, vector
from ..shards import Shards
from . import names
from .files import Ranks, each, slots_of
from .pieces import Wholes, charge, from_vector
from .zero_states import (
    Model,
    Optimizer,
    agree,
    listed_twice,
    read_model,
    read_optimizer,
    read_progress,
)

_REFUSED = (
    ("expert", "expert parallelism"),
    ("layer_", "pipeline parallelism"),
    ("mp_rank_", "tensor parallelism"),
)
_OFFLOADED = "offloaded_tensors/"
_PLACEHOLDER = "ZeRO stage 3 saved only a placeholder for it, since it is in no optimizer group"


def _sorted_out(files: Sequence[str], beside: Sequence[str]) -> tuple[list[str], list[str]]:
    """The optimizers' files and the model's."""
    optimizers = [file for file in files if names.ZERO_OPTIMIZER.fullmatch(file)]
    models = [f for f in files if names.ZERO_MODELS.fullmatch(f) or f == names.ZERO_MODEL]
    others = sorted(set(files).difference(optimizers, models))
    for word, what in _REFUSED if others else ():
        own = [file for file in others if word in file.replace("expp_rank", "expert")]
        if own := [file for file in own if file != "mp_rank_00_optim_states.pt"]:
            raise UnsupportedError(
                f"it was saved by DeepSpeed with {what}, and only the model's code can join "
                f"that: see {listing(own)}"
            )
    if _OFFLOADED in beside:
        raise UnsupportedError(
            f"DeepSpeed offloaded its weights to NVMe, and the files in {quote(_OFFLOADED)} do "
            "not say which values they hold"
        )
    if not optimizers:
        raise names.absent(0, names.SERIES[1].format(0), ", with its part of the master weights")
    return optimizers, models


def parse(shards: Shards, files: Sequence[str], beside: Sequence[str]) -> Table:
    """The model that these files of one tag hold. `beside` is all that their folder has."""
    optimizer_files, model_files = _sorted_out(files, beside)
    optimizer_files = names.numbered(optimizer_files)
    memory = shards.context.parsing().memory
    saved = each(shards, optimizer_files, lambda file, table: read_optimizer(file, table, memory))
    optimizers, first = [found for _, found in saved], saved[0][1]
    agree(optimizer_files, [optimizer.facts for optimizer in optimizers])
    names.numbered(optimizer_files, first.ranks, f"{quote(optimizer_files[0])} says that the run")

    if first.cuts_each:
        if not (model_files := [file for file in model_files if file != names.ZERO_MODEL]):
            raise names.absent(0, names.SERIES[3].format(0))
        model_files = names.numbered(model_files, first.ranks, "the run")
    else:
        model_files = [names.ZERO_MODEL]
    (head,) = each(shards, model_files[:1], lambda file, table: read_model(file, table, shards))
    model, wanted = head[1], [f"frozen_param_fragments.{name}" for name in head[1].fragments]
    rest = each(
        shards, model_files[1:], lambda _, t: (read_progress(t, memory), slots_of(t, wanted))
    )
    agree(model_files, [model.progress, *(progress for _, (progress, _) in rest)])
    every = [rank for rank, _ in (head, *rest, *saved)]
    ranks = Ranks(shards, every, [*range(len(model_files)), *range(first.ranks)])
    fragments = ranks.slots([vector(model.fragments.values()), *(own for _, (_, own) in rest)])
    masters = ranks.slots([optimizer.slots for optimizer in optimizers], len(model_files))
    ranks.require_all(fragments, wanted)
    _warn_of_renaming(shards.context.label, model)
    return ranks.finished(_merged(ranks, model, optimizers, masters, fragments), model.others)


def _warn_of_renaming(label: str, model: Model) -> None:
    """A hook may give a parameter another name in the state dict, and nothing pairs the two."""
    trained = {name: None for group in model.groups for name in group}
    known = {*trained, *model.frozen, *model.shared, *model.buffers}
    masters = [name for name in trained if name not in model.module]
    if masters and (unknown := [name for name in model.module if name not in known]):
        warn(
            f"{label}: the master weights {listing(masters)} have no place in the state dict, so "
            f"keep those names; if they are its {listing(unknown)}, rename them and leave those out"
        )


def _merged(
    ranks: Ranks, model: Model, optimizers: Sequence[Optimizer], masters: Array, fragments: Array
) -> Table:
    cuts_each, trained = optimizers[0].cuts_each, [*(p for g in model.groups for p in g.items())]
    cut = trained + [(name, model.frozen[name]) for name in model.fragments if cuts_each]
    if len(found := {name: at for at, (name, _) in enumerate(cut)}) < len(cut):
        raise listed_twice(ranks.files[0])
    rows = _Rows(model, found, len(cut), cuts_each)
    lost = [(name, ()) for name in rows.placeholders]
    wholes = Wholes(ranks, [name for name, _ in cut + lost], [shape for _, shape in cut + lost])
    wholes.problems = dict.fromkeys(
        range(len(cut), len(cut) + len(lost)), Problem("valueless", _PLACEHOLDER)
    )
    _require_vectors(ranks, masters, "master weights")
    sizes = wholes.shapes.prod(axis=0)
    if sizes.sum(dtype=float) > 2**62:
        raise CorruptCheckpointError(f"file {quote(ranks.files[0])}: its shapes are too large")
    if cuts_each:
        _require_vectors(ranks, fragments, "frozen weights")
        _stage_3(ranks, wholes, sizes[: len(trained)], masters, fragments, sizes[: len(cut)])
    else:
        _stages_1_and_2(ranks, wholes, sizes[: len(cut)], masters, model, optimizers)
    models = np.full(len(sizes), -1)
    models[: len(trained)] = masters[0, 0] if masters.size else -1
    models[len(trained) : len(cut)] = fragments[0, : len(cut) - len(trained)]
    tensors = wholes.tensors(models, vector(rows.copies))
    slots = rows.slots(len(sizes))
    columns = Columns(tensors, vector(slots.values()), np.zeros(len(slots), bool))
    return flat("zero", list(slots), lambda: columns)._replace(notes=model.notes.copy)


class _Copy(NamedTuple):
    """A position among the tensors that are taken as they are."""

    at: int


class _Rows:
    """Where each name of the state dict gets its values."""

    def __init__(self, model: Model, cut: dict[str, int], count: int, cuts_each: bool) -> None:
        self.copies: list[int] = []
        self.placeholders: list[str] = []
        known: dict[str, int | _Copy] = dict(cut)
        known |= {name: self._copy(at) for name, at in model.fragments.items() if name not in cut}
        # A module that is used twice has its second names only in `module`, as ties.
        tied: dict[int, set[int | _Copy]] = {}
        for name, (_, tie, _) in model.module.items():
            tied.setdefault(tie, set()).update([known[name]] if name in known else ())
        for name, (slot, tie, shape) in model.module.items():
            if name in known:
                continue
            original, is_empty = model.shared.get(name, name), 0 in shape
            is_placeholder = cuts_each and is_empty and name not in model.buffers
            # Before stage 3, DeepSpeed takes any two parameters with no elements for one.
            if original in known and (is_placeholder or not is_empty):
                known[name] = known[original]
            elif len(tied[tie]) == 1:
                (known[name],) = tied[tie]
            elif is_placeholder:
                known[name] = count + len(self.placeholders)
                self.placeholders.append(name)
            else:
                known[name] = self._copy(slot)
        aliases = (pair for pair in model.shared.items() if pair[0] not in known)
        known |= {alias: known[name] for alias, name in aliases if name in known}
        self._known = {name: known[name] for name in model.module} | known

    def _copy(self, slot: int) -> _Copy:
        self.copies.append(slot)
        return _Copy(len(self.copies) - 1)

    def slots(self, wholes: int) -> dict[str, int]:
        items = self._known.items()
        return {name: wholes + at.at if isinstance(at, _Copy) else at for name, at in items}


def _require_vectors(ranks: Ranks, slots: Array, what: str) -> None:
    stored = ranks.stored
    spaced = (stored.strides[0, slots] != 1) & (stored.shape[0, slots] > 1)
    for slot in slots[spaced | (stored.ndim[slots] != 1) | (stored.special[slots] > 0)][:1]:
        problem = stored.tensor(slot).problem or Problem("corrupt", "they are not a flat vector")
        text = f"file {quote(ranks.file(slot))}: its {what}: {problem.text}"
        raise problem._replace(text=text).error()


def _misfit(ranks: Ranks, slot: int, held: int, what: str, due: object) -> CorruptCheckpointError:
    return names.foreign(
        ranks.file(slot),
        f"it has {held} elements of {what}, where the sizes in {quote(ranks.files[0])} give {due}",
    )


def _stage_3(
    ranks: Ranks, wholes: Wholes, trained: Array, masters: Array, fragments: Array, sizes: Array
) -> None:
    """Every rank has the same share of each parameter, and the last shares are padded."""
    count, lengths = len(masters), ranks.stored.shape[0]
    shares = -(-sizes // count)
    held, due = lengths[masters].sum(axis=1), shares[: len(trained)].sum()
    for rank in np.flatnonzero(held != due)[:1].tolist():
        raise _misfit(ranks, masters[rank, 0], held[rank], "master weights", due)
    for rank, at in np.argwhere(lengths[fragments] != shares[len(trained) :])[:1].tolist():
        slot, what = fragments[rank, at], quote(wholes.titles[len(trained) + at])
        raise _misfit(ranks, slot, lengths[slot], what, shares[len(trained) + at])
    filled = -(-sizes // np.maximum(shares, 1))
    ranks.require_distinct(masters[: filled[: len(trained)].max(initial=0)])
    charge(ranks, int(filled.sum()), 0)
    whole, rank = spread(filled)
    start = rank * shares[whole]
    length = np.minimum(shares[whole], sizes[whole] - start)
    at = rank * shares.sum() + (shares.cumsum() - shares)[whole]
    items = np.hstack([masters, fragments]).reshape(-1)
    wholes.add(from_vector(ranks, items, wholes.shapes, whole, start, length, at))


def _stages_1_and_2(
    ranks: Ranks,
    wholes: Wholes,
    sizes: Array,
    masters: Array,
    model: Model,
    optimizers: Sequence[Optimizer],
) -> None:
    """A group's parameters lie back to back in one vector, which is cut into equal parts."""
    counts, gaps = list(map(len, model.groups)), optimizers[0].gaps
    if len(counts) != masters.shape[1] or (gaps and list(map(len, gaps)) != counts):
        raise names.foreign(ranks.files[1], f"its groups are not those of {quote(ranks.files[0])}")
    lengths, unit = ranks.stored.shape[0, masters], 2 * len(masters)
    taken = sizes + vector(gap for group in gaps for gap in group) if gaps else sizes
    at, first, origin, filled = np.zeros(len(sizes), np.int64), 0, 0, 0
    for group, count in enumerate(counts):
        own, held = slice(first, first + count), lengths[:, group]
        at[own] = origin + taken[own].cumsum() - taken[own]
        total, end = int(taken[own].sum()), int((at + sizes)[own].max(initial=origin)) - origin
        share, joined = -(-total // unit) * 2, int(held.sum())
        uneven = (held > held[0]) | ((held < held[0]) & (held.cumsum() < end))
        if uneven.any() or joined < end or -(-joined // unit) * 2 != share:
            due = np.clip(total - share * np.arange(len(held)), 0, share)
            rank = int(((held < due) | (held > share)).argmax())
            raise _misfit(ranks, masters[rank, group], held[rank], f"group {group}", due[rank])
        first, origin = first + count, origin + joined
        filled = max(filled, -(-end // max(share, 1)))
    ranks.require_distinct(masters[:filled])
    every = np.arange(len(sizes))
    pieces = from_vector(ranks, masters.T.reshape(-1), wholes.shapes, every, 0 * every, sizes, at)
    wholes.add(pieces)
