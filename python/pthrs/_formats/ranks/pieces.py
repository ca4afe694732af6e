"""Whole tensors made of boxes of the ranks' tensors, all of them at once."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._base.dtypes import NAMES, WIDTHS, Array
from ..._base.errors import quote
from ..._base.limits import Cost
from ..._table.columns import FIELDS, Tensors
from ..._table.records import INLINE, Problem, Shape, Tensor, broken, row_major
from ..._table.vectors import dense_strides, firsts, padded, spread
from .files import Ranks
from .names import foreign


class Pieces(NamedTuple):
    """Boxes that are not empty, in any order."""

    #: The position of the tensor that each is a part of, and the slot that holds its values.
    whole: Array
    slot: Array
    corner: Array
    shape: Array
    #: How many elements of that slot, a vector, come before the box's. -1 if it is the box.
    skipped: Array

    @classmethod
    def of(cls, whole: Array, slot: Array, corner: Array, shape: Array) -> "Pieces":
        """Stored tensors that are each one box."""
        return cls(whole, slot, corner, shape, np.full(len(slot), -1))

    def take(self, chosen: Array) -> "Pieces":
        return Pieces(*(column[..., chosen] for column in self))


def charge(ranks: Ranks, count: int, axes: int) -> None:
    """Count the columns of this many pieces against `max_memory`, before they are made."""
    ranks.memory.spend(count * (Cost.NAME + axes * Cost.AXIS))


def from_vector(
    ranks: Ranks, items: Array, shapes: Array, whole: Array, start: Array, length: Array, at: Array
) -> Pieces:
    """The boxes for ranges of flattened tensors, which may begin and end inside a row.

    The stored vectors in `items` are taken as one. `length` elements from `at` in that are those
    from `start` of the tensor whose shape is the column `whole` of `shapes`.
    """
    sizes = ranks.stored.shape[0, items]
    items, sizes = items[sizes > 0], sizes[sizes > 0]
    ends, kept = sizes.cumsum(), length > 0
    whole, start, length, at = whole[kept], start[kept], length[kept], at[kept]
    first, last = ends.searchsorted(at, "right"), ends.searchsorted(at + length, "left")
    charge(ranks, int((last - first + 1).sum()), len(shapes))
    owner, number = spread(last - first + 1)
    item = first[owner] + number
    # Where each item starts, counting from the first element of the tensor.
    origin = (ends - sizes)[item] + (start - at)[owner]
    low = np.maximum(origin, start[owner])
    high = np.minimum(origin + sizes[item], (start + length)[owner])
    whole, strides = whole[owner], dense_strides(shapes)

    # A range is the rest of a row, the rest of a plane, and so on, and then the reverse of that.
    found, axes = [], np.arange(len(shapes))[:, None]
    for axis in range(1 - len(shapes), len(shapes)):
        step = strides[abs(axis), whole]
        end = high // step * step
        if axis < 0:
            end = np.minimum(end, low + -low % strides[-axis - 1, whole])
        own = np.flatnonzero(end > low)
        charge(ranks, len(own), len(shapes))
        shape = shapes[:, whole[own]]
        corner = low[own] // strides[:, whole[own]] % shape
        shape = np.where(axes < abs(axis), 1, shape)
        shape[abs(axis)] = (end - low)[own] // step[own]
        found.append(Pieces(whole[own], items[item[own]], corner, shape, (low - origin)[own]))
        low = np.maximum(low, end)
    return Pieces(*map(np.hstack, zip(*found, strict=True)))


class Wholes:
    """The tensors to be put together. The caller sees to it that their pieces tile them.

    Attributes:
        shapes: A column for each, with as many axes as `Ranks.stored` or more.
        problems: Why some cannot be read, by position.
    """

    def __init__(self, ranks: Ranks, titles: Sequence[str], shapes: Sequence[Shape]) -> None:
        self._ranks, self.titles, self._shapes = ranks, titles, shapes
        charge(ranks, len(shapes), max(map(len, shapes), default=0))
        self.shapes, self._ndim = padded(shapes, 1, len(ranks.stored.shape))
        self.problems: dict[int, Problem] = {}
        none = self.shapes[:, :0]
        self._pieces = [Pieces.of(none[0], none[0], none, none)]

    def add(self, pieces: Pieces) -> None:
        self._pieces.append(pieces)

    def tensors(self, models: Array, copies: Array) -> Tensors:
        """Columns for the wholes, then for some stored tensors as they are, then for the pieces.

        A whole that is empty takes its dtype from its slot among the `models`, unless that is -1.
        """
        stored, count, axes = self._ranks.stored, len(self._ndim), len(self.shapes)
        pieces = self._sound(Pieces(*map(np.hstack, zip(*self._pieces, strict=True))))
        counts = np.bincount(pieces.whole, minlength=count)
        starts, models = counts.cumsum() - counts, models.copy()
        models[counts > 0] = pieces.slot[starts[counts > 0]]
        self._require_dtypes(pieces, models)
        charge(self._ranks, len(copies), axes)
        stored = stored if len(stored.shape) == axes else stored.widened(axes)
        if not len(stored):
            stored = stored.like(np.zeros((len(stored.data), 1), np.int64))
        made = stored.take(np.concatenate([models, copies, pieces.slot]))
        made.rank[count : count + len(copies)] = 0

        parts, flat = made.between(count + len(copies), len(made)), pieces.skipped >= 0
        parts.corner[:], parts.shape[:], strides = pieces.corner, pieces.shape, self._strides()
        if flat.any():
            parts.offset += pieces.skipped * flat * WIDTHS[parts.dtype]
            parts.ndim[:] = self._ndim[pieces.whole]
            parts.strides[:] = np.where(flat, strides[:, pieces.whole], parts.strides)

        wholes = made.between(0, count)
        dtype, device = wholes.dtype.copy(), wholes.device.copy()
        wholes.data[:FIELDS], wholes.dtype[:], wholes.device[:] = 0, dtype, device
        wholes.header[:], wholes.ndim[:] = INLINE, self._ndim
        wholes.shape[:], wholes.strides[:] = self.shapes, strides
        wholes.first_piece[:], wholes.piece_count[:] = count + len(copies) + starts, counts
        wholes.record[:] = stored.record.max() + 1 + _ties(wholes, parts, pieces.whole, starts)
        self._mark_problems(made, models)
        return made

    def _strides(self) -> Array:
        axes = np.arange(len(self.shapes))[:, None]
        return np.asarray(dense_strides(self.shapes) * (axes < self._ndim))

    def _sound(self, pieces: Pieces) -> Pieces:
        """In order, and without those of tensors that have a problem or get one from a piece."""
        ranks = self._ranks
        special = np.flatnonzero(ranks.stored.special[pieces.slot])
        for at in special[np.unique(pieces.whole[special], return_index=True)[1]].tolist():
            self.blame(int(pieces.whole[at]), int(pieces.slot[at]))
        position = (pieces.corner * dense_strides(self.shapes)[:, pieces.whole]).sum(axis=0)
        order = np.lexsort((position, pieces.whole))
        return pieces.take(order[~np.isin(pieces.whole[order], list(self.problems))])

    def blame(self, whole: int, slot: int) -> None:
        """Give a tensor the problem of a part that is not plain."""
        odd = Problem("unsupported", "its part is quantized, nested, conjugated or negated")
        problem = self._ranks.stored.tensor(slot).problem or odd
        text = f"file {quote(self._ranks.file(slot))}: {problem.text}"
        self.problems.setdefault(whole, problem._replace(text=text))

    def _require_dtypes(self, pieces: Pieces, models: Array) -> None:
        ranks, dtype = self._ranks, self._ranks.stored.dtype
        for at in np.flatnonzero(dtype[pieces.slot] != dtype[models[pieces.whole]])[:1].tolist():
            own, model = pieces.slot[at], models[pieces.whole[at]]
            raise foreign(
                ranks.file(own),
                f"tensor {quote(self.titles[pieces.whole[at]])} is {NAMES[dtype[own]]} there, "
                f"and {NAMES[dtype[model]]} in {quote(ranks.file(model))}",
            )

    def _mark_problems(self, made: Tensors, models: Array) -> None:
        unknown = Problem("unsupported", "it is empty, and no rank has a part that gives its dtype")
        problems: Mapping[int, Problem] = (
            dict.fromkeys(np.flatnonzero(models < 0).tolist(), unknown) | self.problems
        )
        specials = list(made.specials)
        for at, problem in problems.items():
            tensor, shape = broken(None, problem), self._shapes[at]
            if models[at] >= 0 and not self._ranks.stored.special[models[at]]:
                tensor = Tensor(None, NAMES[made.dtype[at]], shape, row_major(shape))
            specials.append(tensor._replace(problem=problem))
            made.special[at], made.dtype[at], made.ndim[at] = len(specials), 0, 0
            made.shape[:, at] = 1
        made.specials = specials


def _ties(wholes: Tensors, parts: Tensors, owner: Array, starts: Array) -> Array:
    """For each whole, the first that has the same views for pieces."""
    every, counts = np.arange(len(wholes)), wholes.piece_count
    if not len(parts):
        return every
    leading = np.minimum(starts, len(parts) - 1)
    first = firsts(parts.record[leading], parts.offset[leading], counts, wholes.shape)
    first = np.where(counts > 0, first, every)
    own = np.flatnonzero(first[owner] != owner)
    theirs = own + (starts[first] - starts)[owner[own]]
    fields = parts.record, parts.offset, parts.dtype, parts.shape, parts.strides, parts.corner
    odd = np.vstack([field[..., own] != field[..., theirs] for field in fields]).any(axis=0)
    first[owner[own[odd]]] = owner[own[odd]]
    return first
