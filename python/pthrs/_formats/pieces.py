"""Putting whole tensors together from pieces, all at once and in columns.

Distributed checkpoints, safetensors shards with saved offsets and every trainer's ranks do it here.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._base.dtypes import NAMES, WIDTHS, Array
from .._base.errors import CorruptCheckpointError, listing, quote
from .._base.limits import Budget, Cost
from .._table.columns import FIELDS, Tensors, blank
from .._table.records import INLINE, Problem, Shape, Tensor, broken, row_major
from .._table.tiling import find_flaw, untiled
from .._table.vectors import dense_strides, firsts, grouped, padded, spread, unpadded

#: In place of a dtype's code.
UNKNOWN_DTYPE = -1

_NOT_PLAIN = Problem("unsupported", "its part is quantized, nested, conjugated or negated")
_NO_DTYPE = Problem("unsupported", "it is empty, and no rank has a part that gives its dtype")


class Pieces(NamedTuple):
    """Boxes of whole tensors, with a column for each. None is empty, and any order will do.

    Attributes:
        whole: The position of the tensor that it is a part of.
        slot: The stored tensor that holds its values.
        corner, shape: Where it lies in the whole, with a row for each axis.
        skipped: If the stored tensor is a flat vector, how many of its elements come before the
            box's. Otherwise -1, and the stored tensor is the box.
    """

    whole: Array
    slot: Array
    corner: Array
    shape: Array
    skipped: Array

    @classmethod
    def of(cls, whole: Array, slot: Array, corner: Array, shape: Array) -> "Pieces":
        """Return the pieces for stored tensors that are each one box."""
        return cls(whole, slot, corner, shape, skipped=np.full(len(slot), -1))

    @classmethod
    def joined(cls, parts: Sequence["Pieces"]) -> "Pieces":
        """Return the pieces of all the parts in turn."""
        if len(parts) == 1:
            return parts[0]
        return cls._make(np.hstack(columns) for columns in zip(*parts, strict=True))

    def take(self, chosen: Array) -> "Pieces":
        return Pieces._make(column[..., chosen] for column in self)


class FlatRanges(NamedTuple):
    """Ranges of flattened tensors, which may begin and end inside a row. All count elements.

    Attributes:
        whole: The position of the tensor that each is a part of.
        start, length: The range in that tensor, flattened.
        stored_at: Where the range starts in the stored vectors, taken as one.
    """

    whole: Array
    start: Array
    length: Array
    stored_at: Array


def file_of(stored: Tensors, slot: int) -> str:
    """Return the name of the file that holds a stored tensor."""
    return stored.labels[int(stored.file[slot])]


def label_files(stored: Tensors, files: Sequence[str], ranks: Array, counts: Array) -> None:
    """Record the file and the rank, or -1, of joined columns that have `counts` of each file."""
    stored.file[:] = len(stored.labels) + np.arange(len(files)).repeat(counts)
    stored.rank[:] = (ranks + 1).repeat(counts)
    stored.labels = [*stored.labels, *files]


def known_dtypes(stored: Tensors, slots: Array) -> Array:
    """Return the dtypes of stored tensors. Those that are not plain, and slot -1, have none."""
    known = np.append(np.where(stored.special, UNKNOWN_DTYPE, stored.dtype), UNKNOWN_DTYPE)
    return np.asarray(known[slots])


def of_another_run(file: str, cause: str) -> CorruptCheckpointError:
    """Return the error for a rank's file that contradicts the others."""
    return CorruptCheckpointError(
        f"file {quote(file)}: it does not fit the other ranks, and may be from another run: {cause}"
    )


class MergedTensors:
    """Whole tensors that are being put together from stored ones.

    A caller adds all the pieces, has the tiling checked unless it worked the boxes out itself,
    and then takes the columns.

    Attributes:
        shapes: A column for each whole, with at least as many axes as the stored tensors have.
        problems: Why some of the wholes cannot be read, by position.
    """

    def __init__(
        self, stored: Tensors, names: Sequence[str], shapes: Sequence[Shape], memory: Budget
    ) -> None:
        self.names = names
        self.problems: dict[int, Problem] = {}
        self._stored = stored
        self._memory = memory
        self._shape_tuples = shapes
        axes = max(map(len, shapes), default=0)
        memory.spend(len(shapes) * (Cost.NAME + axes * Cost.AXIS))
        self.shapes, self.ndim = padded(shapes, 1, len(stored.shape))
        self._pieces: list[Pieces] = []

    def reserve(self, count: int) -> None:
        """Count the columns of this many pieces against `max_memory`, before they are made."""
        self._memory.spend(count * (Cost.NAME + len(self.shapes) * Cost.AXIS))

    def add(self, pieces: Pieces) -> None:
        """Add pieces. Axes that their matrices lack are taken to have length 1."""
        if missing := len(self.shapes) - len(pieces.shape):
            below = ((0, missing), (0, 0))
            corner = np.pad(pieces.corner, below)
            shape = np.pad(pieces.shape, below, constant_values=1)
            pieces = pieces._replace(corner=corner, shape=shape)
        self._pieces.append(pieces)

    def add_ranges(self, vectors: Array, ranges: FlatRanges) -> None:
        """Add the boxes that make up ranges, whose values are in the slots of these vectors."""
        sizes = self._stored.shape[0, vectors]
        vectors = vectors[sizes > 0]
        sizes = sizes[sizes > 0]
        ends = sizes.cumsum()
        whole, start, length, stored_at = (column[ranges.length > 0] for column in ranges)

        # Cut each range where it passes from one stored vector to the next.
        first = ends.searchsorted(stored_at, "right")
        last = ends.searchsorted(stored_at + length, "left")
        self.reserve(int((last - first + 1).sum()))
        owner, number = spread(last - first + 1)
        vector = first[owner] + number
        # Where the vector starts, counting from the first element of the whole tensor.
        origin = (ends - sizes)[vector] + (start - stored_at)[owner]
        low = np.maximum(origin, start[owner])
        high = np.minimum(origin + sizes[vector], (start + length)[owner])
        self._add_boxes(whole[owner], vectors[vector], origin, low, high)

    def _add_boxes(self, whole: Array, slot: Array, origin: Array, low: Array, high: Array) -> None:
        """Add the elements from `low` to `high` of flattened tensors, as rectangular boxes.

        Such a range is the rest of a row, then the rest of a plane, and so on outwards. It ends
        with as many whole planes as fit, then whole rows, and so on inwards.
        """
        strides = dense_strides(self.shapes)
        axes = range(len(self.shapes))
        outwards = [(axis, True) for axis in reversed(axes[1:])]
        inwards = [(axis, False) for axis in axes]
        for axis, is_a_rest in outwards + inwards:
            step = strides[axis, whole]
            end = high // step * step
            if is_a_rest:
                next_boundary = low + -low % strides[axis - 1, whole]
                end = np.minimum(end, next_boundary)
            filled = np.flatnonzero(end > low)
            self.reserve(len(filled))
            shape = self.shapes[:, whole[filled]]
            corner = low[filled] // strides[:, whole[filled]] % shape
            shape[:axis] = 1
            shape[axis] = (end - low)[filled] // step[filled]
            self.add(Pieces(whole[filled], slot[filled], corner, shape, (low - origin)[filled]))
            low = np.maximum(low, end)

    def inherit_problem(self, whole: int, slot: int) -> None:
        """Give a whole tensor the problem of a stored one that is not plain."""
        problem = self._stored.tensor(slot).problem or _NOT_PLAIN
        text = f"file {quote(file_of(self._stored, slot))}: {problem.text}"
        self.problems.setdefault(whole, problem._replace(text=text))

    def check_tiling(self) -> None:
        """Give a problem to each tensor whose pieces stray outside it, overlap or leave a gap."""
        pieces = self._all_pieces()
        flawed = untiled(self.shapes, pieces.whole, pieces.corner, pieces.shape)
        flawed[list(self.problems)] = False
        by_whole = dict(grouped(pieces.whole, np.flatnonzero(flawed[pieces.whole])))
        for whole in np.flatnonzero(flawed).tolist():
            some = pieces.take(by_whole.get(whole, pieces.whole[:0]))
            ndim = self.ndim[some.whole]
            boxes = zip(unpadded(some.corner, ndim), unpadded(some.shape, ndim), strict=True)
            if flaw := find_flaw(self._shape_tuples[whole], list(boxes)):
                files = dict.fromkeys(file_of(self._stored, some.slot[at]) for at in flaw.pieces)
                cause = f", in {listing(files)}" if files else "; a shard may be missing"
                self.problems[whole] = Problem("corrupt", flaw.text + cause)

    def columns(self, dtypes: Array, copies: Array) -> Tensors:
        """Return columns for the wholes, then for some stored tensors, and then for the pieces.

        Args:
            dtypes: For each whole, the dtype that it has if it has no pieces, or `UNKNOWN_DTYPE`.
            copies: The slots of the stored tensors that are to be given as they are.
        """
        pieces = self._sound_pieces()
        counts = np.bincount(pieces.whole, minlength=len(self.ndim))
        starts = counts.cumsum() - counts
        first_slots = np.zeros(len(counts), np.int64)
        first_slots[counts > 0] = pieces.slot[starts[counts > 0]]
        self._require_one_dtype(pieces, first_slots)

        self.reserve(len(copies))
        stored = self._stored
        if not len(stored):
            stored = stored.like(blank(1, len(self.shapes), []).data)
        elif len(stored.shape) < len(self.shapes):
            stored = stored.widened(len(self.shapes))
        made = stored.take(np.concatenate([first_slots, copies, pieces.slot]))
        first_piece = len(counts) + len(copies)
        made.rank[len(counts) : first_piece] = 0
        parts = made.between(first_piece, len(made))
        self._describe_pieces(parts, pieces)

        wholes = made.between(0, len(counts))
        dtypes = np.where(counts > 0, wholes.dtype, dtypes)
        self._describe_wholes(wholes, dtypes)
        wholes.first_piece[:] = first_piece + starts
        wholes.piece_count[:] = counts
        # Wholes that have one record are tied, so they get numbers that no stored tensor has.
        wholes.record[:] = stored.record.max() + 1 + _ties(wholes, parts, pieces.whole, starts)
        self._mark_problems(made, dtypes)
        return made

    def _all_pieces(self) -> Pieces:
        if not self._pieces:
            none = self.shapes[:, :0]
            return Pieces.of(whole=none[0], slot=none[0], corner=none, shape=none)
        self._pieces = [Pieces.joined(self._pieces)]
        return self._pieces[0]

    def _sound_pieces(self) -> Pieces:
        """Return the pieces in order, without those of tensors that have or inherit a problem."""
        pieces = self._all_pieces()
        # Any other kind of special entry stands for pieces that are parsed when they are read.
        is_odd = np.array([False, *(type(entry) is Tensor for entry in self._stored.specials)])
        odd = np.flatnonzero(is_odd[self._stored.special[pieces.slot]])
        for whole, positions in grouped(pieces.whole, odd):
            self.inherit_problem(whole, int(pieces.slot[positions[0]]))
        is_sound = np.ones(len(self.ndim), bool)
        is_sound[list(self.problems)] = False
        first_element = (pieces.corner * dense_strides(self.shapes)[:, pieces.whole]).sum(axis=0)
        order = np.lexsort((first_element, pieces.whole))
        return pieces.take(order[is_sound[pieces.whole[order]]])

    def _require_one_dtype(self, pieces: Pieces, first_slots: Array) -> None:
        stored = self._stored
        differs = stored.dtype[pieces.slot] != stored.dtype[first_slots[pieces.whole]]
        if differs.any():
            whole = pieces.whole[differs.argmax()]
            slot = pieces.slot[differs.argmax()]
            first = first_slots[whole]
            raise of_another_run(
                file_of(stored, slot),
                f"the pieces of tensor {quote(self.names[whole])} differ in dtype: "
                f"{NAMES[stored.dtype[slot]]} there, and {NAMES[stored.dtype[first]]} in "
                f"{quote(file_of(stored, first))}",
            )

    def _strides(self) -> Array:
        is_an_axis = np.arange(len(self.shapes))[:, None] < self.ndim
        return np.asarray(dense_strides(self.shapes) * is_an_axis)

    def _describe_pieces(self, parts: Tensors, pieces: Pieces) -> None:
        """Turn copies of the stored tensors' columns into views of the pieces."""
        parts.corner[:] = pieces.corner
        parts.shape[:] = pieces.shape
        in_vector = pieces.skipped >= 0
        if in_vector.any():
            parts.offset += pieces.skipped * in_vector * WIDTHS[parts.dtype]
            parts.ndim[:] = self.ndim[pieces.whole]
            parts.strides[:] = np.where(in_vector, self._strides()[:, pieces.whole], parts.strides)

    def _describe_wholes(self, wholes: Tensors, dtypes: Array) -> None:
        """Turn copies of their first pieces' columns into those of the wholes."""
        device = wholes.device.copy()
        wholes.data[:FIELDS] = 0
        wholes.device[:] = device
        wholes.dtype[:] = dtypes
        wholes.header[:] = INLINE
        wholes.ndim[:] = self.ndim
        wholes.shape[:] = self.shapes
        wholes.strides[:] = self._strides()
        wholes.corner[:] = 0

    def _mark_problems(self, made: Tensors, dtypes: Array) -> None:
        problems = dict.fromkeys(np.flatnonzero(dtypes == UNKNOWN_DTYPE).tolist(), _NO_DTYPE)
        specials = list(made.specials)
        for whole, problem in (problems | self.problems).items():
            if dtypes[whole] == UNKNOWN_DTYPE:
                specials.append(broken(None, problem))
            else:
                shape = self._shape_tuples[whole]
                dtype = NAMES[dtypes[whole]]
                specials.append(Tensor(None, dtype, shape, row_major(shape), problem=problem))
            made.special[whole] = len(specials)
            made.dtype[whole] = 0
            made.ndim[whole] = 0
            made.shape[:, whole] = 1
        made.specials = specials


def _ties(wholes: Tensors, parts: Tensors, owner: Array, starts: Array) -> Array:
    """Return, for each whole, the first whose pieces are the very same views."""
    itself = np.arange(len(wholes))
    if not len(parts):
        return itself
    counts = wholes.piece_count
    leading = np.minimum(starts, len(parts) - 1)
    candidate = firsts(parts.record[leading], parts.offset[leading], counts, wholes.shape)
    candidate = np.where(counts > 0, candidate, itself)

    # Their first pieces are the same. All the others must be too.
    doubtful = np.flatnonzero(candidate[owner] != owner)
    counterpart = doubtful + (starts[candidate] - starts)[owner[doubtful]]
    fields = (parts.record, parts.offset, parts.dtype, parts.shape, parts.strides, parts.corner)
    differences = [field[..., doubtful] != field[..., counterpart] for field in fields]
    untied = owner[doubtful[np.vstack(differences).any(axis=0)]]
    candidate[untied] = untied
    return candidate
