"""DeepSpeed ZeRO: a model's state dict, from the flat master weights of each rank's optimizer."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ..._base.dtypes import CODES, WIDTHS, Array
from ..._base.errors import CorruptCheckpointError, UnsupportedError, listing, prefixed, quote, warn
from ..._read.context import Context
from ..._table.columns import Tensors, joined
from ..._table.records import Problem, Shape
from ..._table.table import Table
from ..._table.vectors import grouped, spread, vector
from ..copies import is_damaged, samples
from ..pieces import FlatRanges, MergedTensors, file_of, known_dtypes, of_another_run
from ..shards import Shards, read_arrays
from . import names
from .files import Ranks, parse_each, slots_of, state_dict_table
from .zero_states import (
    MODULE,
    Facts,
    ModelFile,
    OptimizerFile,
    listed_twice,
    needs_the_model,
    read_model,
    read_optimizer,
    read_progress,
    require_agreement,
)

_OFFLOADED = "offloaded_tensors/"
_PLACEHOLDER = Problem(
    "valueless", "ZeRO stage 3 saved only a placeholder for it, since it is in no optimizer group"
)
# A master weight contradicts the model's copy if they differ by this much of the largest value.
_TOLERANCE = 0.1
# float16 has no precision below this, so its copy of a tiny weight may be all zeros.
_NEGLIGIBLE = 1e-6
# Each sample from a distant file is a request, so only each file's largest pieces are compared.
_REMOTE_SAMPLES_PER_FILE = 4
_ELEMENTS_AT_ONCE = 1 << 21
# A copy in any other dtype is quantized, so its values mean nothing by themselves.
_FLOATS = [CODES[name] for name in ("float16", "bfloat16", "float32", "float64")]


class _Files(NamedTuple):
    """The files of one tag."""

    optimizers: list[str]
    models: list[str]
    #: Ulysses puts its ranks where tensor parallelism does in the names, but cuts no weight itself.
    is_sequence_parallel: bool


def _sort_files(files: Sequence[str], beside: Sequence[str]) -> _Files:
    """Return the files by their kind. Raises if only the model's code could join them."""
    optimizers = [file for file in files if names.ZERO_OPTIMIZER.fullmatch(file)]
    models = [file for file in files if names.is_zero_model(file)]
    # Without ZeRO, DeepSpeed saves its optimizer under the last of these names.
    others = sorted(set(files).difference(optimizers, models, ["mp_rank_00_optim_states.pt"]))
    if experts := [file for file in others if "expert" in file or "expp_rank" in file]:
        raise needs_the_model("expert", f": see {listing(experts)}")
    if layers := [file for file in others if "layer_" in file]:
        raise needs_the_model("pipeline", f": see {listing(layers)}")

    # With tensor parallelism each `mp_rank` has ZeRO's ranks again, starting from 0.
    further = [file for file in sorted(files) if names.model_parallel_rank(file)]
    further_ranks = {names.rank_in(file) for file in further if file in optimizers}
    first_ranks = {names.rank_in(file) for file in set(optimizers).difference(further)}
    is_sequence_parallel = bool(further_ranks) and further_ranks.isdisjoint({0, *first_ranks})
    if others or (further and not is_sequence_parallel):
        raise needs_the_model("tensor", f": see {listing(further or others)}")
    if _OFFLOADED in beside:
        raise UnsupportedError(
            f"DeepSpeed offloaded its weights to NVMe, and the files in {quote(_OFFLOADED)} do "
            "not say which values they hold"
        )
    if not optimizers:
        detail = ", with its part of the master weights"
        raise names.absent(0, names.FIRST_ZERO_OPTIMIZER, detail)
    return _Files(names.numbered(optimizers), models, is_sequence_parallel)


def _model_files(files: _Files, optimizer: OptimizerFile) -> list[str]:
    """Return the model's files in order: one for each rank at stage 3, and else usually one."""
    by_rank = [file for file in files.models if names.rank_in(file) is not None]
    if not optimizer.is_stage_3:
        return [
            names.ZERO_MODEL,
            *sorted(set(files.models).difference(by_rank, [names.ZERO_MODEL])),
        ]
    if not by_rank:
        raise names.absent(0, names.FIRST_ZERO_MODEL)
    return names.numbered(by_rank, optimizer.rank_count, "the run")


def parse(shards: Shards, files: Sequence[str], beside: Sequence[str]) -> Table:
    """Return the model that these files of one tag hold. `beside` is all that their folder has."""
    found = _sort_files(files, beside)
    memory = shards.context.parsing().memory
    optimizers = parse_each(shards, found.optimizers, lambda f, t: read_optimizer(f, t, memory))
    optimizer = optimizers.contents[0]
    require_agreement(found.optimizers, [each.facts for each in optimizers.contents])
    says = f"{quote(found.optimizers[0])} says that the run"
    names.numbered(found.optimizers, optimizer.rank_count, says)

    model_files = _model_files(found, optimizer)
    head = parse_each(shards, model_files[:1], lambda file, table: read_model(file, table, shards))
    model = head.contents[0]
    if model.parallel_size > 1 and not found.is_sequence_parallel:
        raise prefixed(f"file {quote(model_files[0])}", needs_the_model("tensor"))

    # A parameter that was frozen during training is in both lists, and its master weight counts.
    trained = {name for group in model.groups for name in group}
    frozen = [name for name in model.fragments if name not in trained]
    buffers = [name for name in model.module if name in model.buffers]
    wanted = [f"frozen_param_fragments.{name}" for name in frozen]
    wanted += [MODULE + name for name in buffers]

    def read_later_model(_: str, table: Table) -> tuple[Facts, Array]:
        return read_progress(table, memory), slots_of(table, wanted)

    rest = parse_each(shards, model_files[1:], read_later_model)
    require_agreement(model_files, [model.progress, *(progress for progress, _ in rest.contents)])

    numbers = [*range(len(model_files)), *range(optimizer.rank_count)]
    ranks = Ranks(shards, head.files + rest.files + optimizers.files, numbers)
    first_slots = [model.fragments[name] for name in frozen]
    first_slots += [model.module[name].slot for name in buffers]
    slots = ranks.slots([vector(first_slots), *(slots for _, slots in rest.contents)])
    ranks.require_all(slots, wanted)
    fragments, buffer_slots = np.hsplit(slots, [len(frozen)])
    ranks.expect_copies(buffer_slots[1:], buffer_slots[:1], buffers, may_be_buffer=True)
    if not optimizer.is_stage_3:
        # Before stage 3 a fragment is the whole parameter.
        ranks.expect_copies(fragments[1:], fragments[:1], frozen)
        frozen = []
        fragments = fragments[:, :0]
    masters = ranks.slots([each.masters for each in optimizers.contents], len(model_files))
    table = _merge(ranks, model, optimizer, masters, frozen, fragments)
    _warn_of_renaming(shards.context.label, model)
    return ranks.finish(table)


def _warn_of_renaming(label: str, model: ModelFile) -> None:
    """Warn if a hook gave a parameter another name in the state dict, which nothing pairs."""
    trained = [name for group in model.groups for name in group]
    known = {*trained, *model.frozen, *model.aliases, *model.buffers}
    masters = [name for name in trained if name not in model.module]
    unknown = [name for name in model.module if name not in known]
    if masters and unknown:
        warn(
            f"{label}: the master weights {listing(masters)} have no place in the state dict, so "
            f"keep those names; if they are its {listing(unknown)}, rename them and leave those out"
        )


def _merge(
    ranks: Ranks,
    model: ModelFile,
    optimizer: OptimizerFile,
    masters: Array,
    frozen: Sequence[str],
    fragments: Array,
) -> Table:
    """Return the state dict.

    Args:
        masters: The slots of the flat master weights, with a row for each rank.
        frozen, fragments: The frozen parameters that were cut too, and their slots by rank.
    """
    cut: dict[str, Shape] = {name: shape for group in model.groups for name, shape in group.items()}
    trained = list(cut)
    if len(trained) < sum(map(len, model.groups)):
        raise listed_twice(ranks.files[0])
    cut |= {name: model.frozen[name] for name in frozen}
    origins = _Origins(model, list(cut), is_stage_3=optimizer.is_stage_3)
    shapes = [*cut.values(), *[()] * len(origins.placeholders)]
    merged = ranks.merger([*cut, *origins.placeholders], shapes)
    merged.problems = dict.fromkeys(range(len(cut), len(shapes)), _PLACEHOLDER)

    _require_vectors(ranks, masters, "master weights")
    sizes = merged.shapes[:, : len(cut)].prod(axis=0)
    if sizes.sum(dtype=float) > 2**62:
        raise CorruptCheckpointError(f"file {quote(ranks.files[0])}: its shapes are too large")
    if optimizer.is_stage_3:
        _require_vectors(ranks, fragments, "frozen weights")
        _place_stage_3(ranks, merged, sizes, masters, fragments)
    else:
        _place_stages_1_and_2(ranks, merged, sizes, masters, model, optimizer.paddings)

    dtype_slots = np.full(len(shapes), -1)
    dtype_slots[: len(trained)] = masters[0, 0]
    dtype_slots[len(trained) : len(cut)] = fragments[0]
    tensors = merged.columns(known_dtypes(ranks.stored, dtype_slots), vector(origins.copies))
    if not optimizer.is_stage_3:
        _require_masters_near_copies(ranks, model, trained, tensors)
    table = state_dict_table("zero", origins.slots(), tensors, model.extra)
    return table._replace(notes=model.notes.copy)


class _Origin(NamedTuple):
    """Where a name gets its values: from a merged tensor, or from one that is given as stored."""

    kind: Literal["merged", "copy"]
    position: int


class _Origins:
    """Works out where each name of the state dict gets its values.

    Attributes:
        copies: The slots, in the first model's file, of the tensors that are given as stored.
        placeholders: The names that have no values. They follow those that were cut.
    """

    def __init__(self, model: ModelFile, cut: Sequence[str], *, is_stage_3: bool) -> None:
        self.copies: list[int] = []
        self.placeholders: list[str] = []
        self._cut_count = len(cut)
        known = {name: _Origin("merged", position) for position, name in enumerate(cut)}
        for name, slot in model.fragments.items():
            if name not in known:
                known[name] = self._copy(slot)

        # A module that is used twice has its second names only in the state dict, as ties.
        tied: dict[int, set[_Origin]] = {tensor.tie: set() for tensor in model.module.values()}
        for name, tensor in model.module.items():
            if name in known:
                tied[tensor.tie].add(known[name])

        for name, tensor in model.module.items():
            if name in known:
                continue
            first_name = model.aliases.get(name, name)
            is_empty = 0 in tensor.shape
            is_placeholder = is_stage_3 and is_empty and name not in model.buffers
            # Before stage 3, DeepSpeed takes any two parameters with no elements for one.
            if first_name in known and (is_placeholder or not is_empty):
                known[name] = known[first_name]
            elif len(tied[tensor.tie]) == 1:
                (known[name],) = tied[tensor.tie]
            elif not is_placeholder:
                known[name] = self._copy(tensor.slot)
            # `exclude_frozen_parameters` removes only a parameter's first name. The trainer meant
            # to leave out the others too.
            elif first_name in model.module:
                known[name] = _Origin("merged", len(cut) + len(self.placeholders))
                self.placeholders.append(name)

        for alias, name in model.aliases.items():
            if name in known:
                known.setdefault(alias, known[name])
        self._origins = {name: known[name] for name in model.module if name in known} | known

    def _copy(self, slot: int) -> _Origin:
        self.copies.append(slot)
        return _Origin("copy", len(self.copies) - 1)

    def slots(self) -> dict[str, int]:
        """Return each name's slot in the merged columns, in the state dict's order."""
        first = {"merged": 0, "copy": self._cut_count + len(self.placeholders)}
        return {name: first[kind] + position for name, (kind, position) in self._origins.items()}


def _require_vectors(ranks: Ranks, slots: Array, what: str) -> None:
    """Raise unless these are plain, contiguous tensors of one axis."""
    stored = ranks.stored
    has_gaps = (stored.strides[0, slots] != 1) & (stored.shape[0, slots] > 1)
    unfit = slots[has_gaps | (stored.ndim[slots] != 1) | (stored.special[slots] > 0)]
    if len(unfit):
        problem = stored.tensor(unfit[0]).problem or Problem(
            "corrupt", "they are not a flat vector"
        )
        raise prefixed(f"file {quote(ranks.file(unfit[0]))}: its {what}", problem.error())


def _wrong_length(
    ranks: Ranks, slot: int, what: str, held: int, due: int
) -> CorruptCheckpointError:
    return of_another_run(
        ranks.file(slot),
        f"it has {held} elements of {what}, where the sizes in {quote(ranks.files[0])} give {due}",
    )


def _place_stage_3(
    ranks: Ranks, merged: MergedTensors, sizes: Array, masters: Array, fragments: Array
) -> None:
    """Add the pieces. Every rank has an equal share of each parameter, the last ones padded."""
    lengths = ranks.stored.shape[0]
    shares = -(-sizes // len(masters))
    trained = len(sizes) - fragments.shape[1]
    held = lengths[masters].sum(axis=1)
    due = shares[:trained].sum()
    if (held != due).any():
        rank = (held != due).argmax()
        raise _wrong_length(ranks, masters[rank, 0], "master weights", held[rank], due)
    if (lengths[fragments] != shares[trained:]).any():
        rank, column = np.argwhere(lengths[fragments] != shares[trained:])[0]
        slot = fragments[rank, column]
        name = quote(merged.names[trained + column])
        raise _wrong_length(ranks, slot, name, lengths[slot], shares[trained + column])

    # How many ranks hold more of each parameter than padding.
    holders = -(-sizes // np.maximum(shares, 1))
    ranks.require_distinct(masters[: holders[:trained].max(initial=0)])
    merged.reserve(int(holders.sum()))
    whole, ranks_of_parts = spread(holders)
    start = ranks_of_parts * shares[whole]
    ranges = FlatRanges(
        whole=whole,
        start=start,
        length=np.minimum(shares[whole], sizes[whole] - start),
        stored_at=ranks_of_parts * shares.sum() + (shares.cumsum() - shares)[whole],
    )
    merged.add_ranges(np.hstack([masters, fragments]).reshape(-1), ranges)


def _place_stages_1_and_2(
    ranks: Ranks,
    merged: MergedTensors,
    sizes: Array,
    masters: Array,
    model: ModelFile,
    paddings: Sequence[Shape],
) -> None:
    """Add the pieces. A group's parameters lie back to back in one vector, cut into equal parts."""
    counts = [len(group) for group in model.groups]
    if len(counts) != masters.shape[1] or (paddings and list(map(len, paddings)) != counts):
        cause = f"its groups are not those of {quote(ranks.files[0])}"
        raise of_another_run(ranks.file(masters[0, 0]), cause)
    spans = sizes + vector(gap for group in paddings for gap in group) if paddings else sizes

    stored_at = np.zeros(len(sizes), np.int64)
    first_parameter = 0
    group_start = 0
    holders = 0
    for group, count in enumerate(counts):
        members = slice(first_parameter, first_parameter + count)
        offsets = spans[members].cumsum() - spans[members]
        stored_at[members] = group_start + offsets
        used = int((offsets + sizes[members]).max(initial=0))
        share = _checked_share(ranks, masters[:, group], group, int(spans[members].sum()), used)
        holders = max(holders, -(-used // max(share, 1)))
        first_parameter += count
        group_start += int(ranks.stored.shape[0, masters[:, group]].sum())
    ranks.require_distinct(masters[:holders])
    whole = np.arange(len(sizes))
    ranges = FlatRanges(whole, start=np.zeros_like(whole), length=sizes, stored_at=stored_at)
    merged.add_ranges(masters.T.reshape(-1), ranges)


def _checked_share(ranks: Ranks, slots: Array, group: int, total: int, used: int) -> int:
    """Return each rank's share of a group. Raises unless the ranks' vectors have such lengths.

    The group has `total` elements, and its last parameter ends after `used`. It is padded to a
    multiple of twice the number of ranks, but the last ranks may leave the padding out.
    """
    held = ranks.stored.shape[0, slots]
    unit = 2 * len(slots)
    share = -(-total // unit) * 2
    held_in_all = int(held.sum())
    is_uneven = (held > held[0]) | ((held < held[0]) & (held.cumsum() < used))
    if is_uneven.any() or held_in_all < used or -(-held_in_all // unit) * 2 != share:
        due = np.clip(total - share * np.arange(len(held)), 0, share)
        rank = ((held < due) | (held > share)).argmax()
        raise _wrong_length(ranks, slots[rank], f"group {group}", held[rank], due[rank])
    return share


def _require_masters_near_copies(
    ranks: Ranks, model: ModelFile, trained: Sequence[str], tensors: Tensors
) -> None:
    """Raise if a rank's master weights are far from the copy that the model's file has of them.

    Before stage 3 that file has every weight, usually in 16 bits. Each piece is sampled.
    """
    context = ranks.context
    stored = ranks.stored
    copy_slots = _comparable_copies(stored, model, trained, tensors)
    whole, number = spread(np.where(copy_slots < 0, 0, tensors.piece_count[: len(trained)]))
    masters = tensors.take(tensors.first_piece[whole] + number)
    if any(source.remote for source in stored.sources):
        chosen = _largest_in_each_file(masters)
        whole = whole[chosen]
        masters = masters.take(chosen)
    if not len(whole):
        return

    copies = stored.take(copy_slots[whole]).widened(len(masters.shape))
    copies.offset += (masters.corner * copies.strides).sum(axis=0) * WIDTHS[copies.dtype]
    copies.shape[:] = masters.shape

    far: dict[str, str] = {}
    is_sound: dict[int, bool] = {}
    for piece, gap in _wide_gaps(context, masters, copies).items():
        name = trained[whole[piece]]
        slot = copy_slots[whole[piece]]
        # A larger value elsewhere in the tensor may still excuse it.
        if name in far or _reaches(context, stored.between(slot, slot + 1), gap / _TOLERANCE):
            continue
        # Damage is for the read to report, since it may spare the other tensors.
        record = int(masters.record[piece])
        if record not in is_sound:
            is_sound[record] = not is_damaged(context, masters, piece)
        if is_sound[record] and not is_damaged(context, stored, slot):
            far[name] = file_of(masters, piece)
    if far:
        raise CorruptCheckpointError(
            f"the master weights of {listing(far)} in {listing(dict.fromkeys(far.values()))} are "
            f"far from their copies in {quote(ranks.files[0])}, so one of those files may be from "
            "another run. Opened alone, the model's file gives its own copies"
        )


def _comparable_copies(
    stored: Tensors, model: ModelFile, trained: Sequence[str], tensors: Tensors
) -> Array:
    """Return the slot of each trained parameter's plain copy in floating point, or -1."""
    shapes = {name: shape for group in model.groups for name, shape in group.items()}
    copies = ((model.module.get(name), shapes[name]) for name in trained)
    slots = vector(copy.slot if copy and copy.shape == shape else -1 for copy, shape in copies)
    is_comparable = np.isin(known_dtypes(stored, slots), _FLOATS)
    is_comparable &= np.isin(tensors.dtype[: len(trained)], _FLOATS)
    return np.where(is_comparable, slots, -1)


def _largest_in_each_file(pieces: Tensors) -> Array:
    largest_first = np.argsort(-pieces.shape.prod(axis=0), kind="stable")
    by_file = grouped(pieces.file, largest_first)
    chosen = (piece for _, ranked in by_file for piece in ranked[:_REMOTE_SAMPLES_PER_FILE])
    return np.sort(vector(chosen))


def _wide_gaps(context: Context, masters: Tensors, copies: Tensors) -> dict[int, float]:
    """Return, by position, how far apart the pairs of views are that rounding cannot explain.

    Only samples are read, and values that are not finite count as 0 on both sides.
    """
    boxes = samples(joined([masters, copies]))
    sizes = boxes.shape.prod(axis=0)
    arrays = read_arrays(context, boxes, "float64")
    filled = (
        np.full(size, np.nan) if array is None else array
        for array, size in zip(arrays, sizes.tolist(), strict=True)
    )
    # There is a row for the masters and one for the copies, with two samples of each view.
    values = np.concatenate(list(filled), axis=None).reshape(2, -1)
    values[:, ~np.isfinite(values).all(axis=0)] = 0
    starts = (sizes.cumsum() - sizes)[: 2 * len(masters) : 2]
    with np.errstate(over="ignore"):
        gaps = np.maximum.reduceat(abs(values[0] - values[1]), starts)
    largest = np.maximum.reduceat(abs(values).max(axis=0), starts)
    wide = np.flatnonzero((gaps > _NEGLIGIBLE) & (gaps > _TOLERANCE * largest))
    return dict(zip(wide.tolist(), gaps[wide].tolist(), strict=True))


def _reaches(context: Context, tensor: Tensors, magnitude: float) -> bool:
    """Return whether one tensor has a finite value this large, or cannot be read to tell."""
    rows = int(tensor.shape[0, 0])
    step = max(_ELEMENTS_AT_ONCE // int(tensor.shape[1:].prod()), 1)
    for start in range(0, rows, step):
        block = tensor.take(vector([0]))
        block.offset += start * block.strides[0] * WIDTHS[block.dtype]
        block.shape[0] = min(step, rows - start)
        (values,) = read_arrays(context, block, "float64")
        if values is None or (np.isfinite(values) & (abs(values) >= magnitude)).any():
            return True
    return False
