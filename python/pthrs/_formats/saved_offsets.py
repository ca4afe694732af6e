"""safetensors shards whose headers say where each piece lies, as torch.distributed writes them."""

import re
from collections.abc import Mapping
from itertools import chain

import numpy as np

from .._base.dtypes import Array
from .._base.errors import FAULTS, CorruptCheckpointError, Within, listing, quote
from .._base.json_text import parse_object, sizes
from .._base.limits import Cost
from .._table.columns import Tensors, joined
from .._table.records import MAX_AXES, Problem, Shape, check_shape
from .._table.table import SHARDING_INFO, Columns, Table, flat
from .._table.vectors import padded, unpadded, vector
from .pieces import MergedTensors, Pieces, file_of, known_dtypes, label_files
from .shards import Shards, inherit


def rank_of(file: str) -> int | None:
    """Return the rank that wrote a shard, if its name tells."""
    match = re.fullmatch(r"shard-0*([1-9][0-9]{0,8})-.*\.safetensors", file)
    return int(match[1]) - 1 if match else None


def offsets_in(table: Table) -> dict[str, Shape] | None:
    """Return where each of a file's tensors starts, if its header says."""
    if SHARDING_INFO not in table.metadata:
        return None
    info = parse_object(table.metadata[SHARDING_INFO], SHARDING_INFO)
    offsets = {}
    for name in table.names():
        fields = info.get(name)
        saved = fields.get("saved_offsets") if isinstance(fields, dict) else None
        offsets[name] = sizes(saved, f"the saved_offsets of tensor {quote(name)}")
    return offsets


def parse(shards: Shards, tables: Mapping[str, Table]) -> Table:
    """Return the tensors that the pieces in these files make up."""
    ranks = [rank_of(file) for file in tables]
    _require_every_rank({rank for rank in ranks if rank is not None})
    memory = shards.context.parsing().memory
    shards.steps.spend(sum(table.length for table in tables.values()))
    piece_names = list(chain.from_iterable(table.names() for table in tables.values()))
    positions = {name: at for at, name in enumerate(dict.fromkeys(piece_names))}
    shards.names.spend(len(positions))
    names = list(positions)

    # There is a slot for each piece, in the order of `piece_names`.
    parts = [table.columns().tensors.take(table.columns().slots) for table in tables.values()]
    offsets = list(chain.from_iterable(map(_piece_offsets, tables, tables.values(), parts)))
    axes = max(*(len(part.shape) for part in parts), max(map(len, offsets), default=0))
    memory.spend(len(offsets) * axes * Cost.AXIS)
    stored = joined(parts).widened(axes)
    numbers = vector(-1 if rank is None else rank for rank in ranks)
    label_files(stored, list(tables), numbers, counts=vector(map(len, parts)))
    whole = vector(map(positions.__getitem__, piece_names))
    corner, offset_counts = padded(offsets, 0, axes)
    first_slots = np.unique(whole, return_index=True)[1]

    problems = _misfits(stored, whole, first_slots, offset_counts)
    shapes = _extents(stored, whole, first_slots, corner, problems)
    merged = MergedTensors(stored, names, shapes, memory)
    for slot in np.flatnonzero(stored.special).tolist():
        merged.inherit_problem(int(whole[slot]), slot)
    merged.problems = problems | merged.problems
    # A rank with no share of a tensor saves an empty piece.
    filled = np.flatnonzero(stored.shape.all(axis=0))
    merged.add(Pieces.of(whole[filled], filled, corner[:, filled], stored.shape[:, filled]))
    merged.check_tiling()

    dtypes = known_dtypes(stored, np.where(np.isin(whole, list(problems)), -1, range(len(whole))))
    tensors = merged.columns(dtypes[first_slots], copies=vector([]))
    columns = Columns(tensors, np.arange(len(names)), np.zeros(len(names), bool))
    return inherit(flat("safetensors", names, lambda: columns), list(tables.values()))


def _require_every_rank(ranks: set[int]) -> None:
    """Raise if the files' names skip a rank, since no header lists the tensors that it saved."""
    for rank in range(len(ranks)):
        if rank not in ranks:
            raise CorruptCheckpointError(
                f"rank {rank} is missing: no file's name starts with 'shard-{rank + 1:05}'. Copy "
                "its files into the folder or, if it saved nothing, number the others without a gap"
            )


def _piece_offsets(file: str, table: Table, pieces: Tensors) -> list[Shape]:
    """Return where each of a file's tensors starts. A file that does not say holds whole ones."""
    with Within(f"file {quote(file)}"):
        offsets = offsets_in(table)
    if offsets is None:
        return [(0,) * ndim for ndim in pieces.ndim.tolist()]
    # One more than a tensor can have is enough to show that there are too many.
    return [saved[: MAX_AXES + 1] for saved in offsets.values()]


def _misfits(
    stored: Tensors, whole: Array, first_slots: Array, offset_counts: Array
) -> dict[int, Problem]:
    """Return a problem for each tensor whose pieces and offsets differ in their number of axes."""
    texts: dict[int, str] = {}
    for slot in np.flatnonzero(offset_counts != stored.ndim).tolist():
        file = quote(file_of(stored, slot))
        texts.setdefault(int(whole[slot]), f"its offsets in {file} do not fit its shape")
    for slot in np.flatnonzero(stored.ndim != stored.ndim[first_slots[whole]]).tolist():
        files = listing([file_of(stored, first_slots[whole[slot]]), file_of(stored, slot)])
        texts.setdefault(int(whole[slot]), f"its pieces in {files} differ in number of axes")
    return {position: Problem("corrupt", text) for position, text in texts.items()}


def _extents(
    stored: Tensors, whole: Array, first_slots: Array, corner: Array, problems: dict[int, Problem]
) -> list[Shape]:
    """Return how far each tensor's pieces reach, since no file declares its shape.

    A tensor that would be impossibly large is added to the problems, and gets no axes.
    """
    # Unsigned, because an offset and a size may each take 63 bits.
    ends = corner.astype(np.uint64) + stored.shape.astype(np.uint64)
    extents = np.zeros((len(corner), len(first_slots)), np.uint64)
    for extent, end in zip(extents, ends, strict=True):
        np.maximum.at(extent, whole, end)
    shapes = list(unpadded(extents, stored.ndim[first_slots]))
    for position, shape in enumerate(shapes):
        try:
            check_shape(shape, shape)
        except FAULTS as error:
            problems.setdefault(position, Problem.of(error))
            shapes[position] = ()
    return shapes
