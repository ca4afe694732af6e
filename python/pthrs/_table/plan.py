"""What an engine is given to do, and the parts that it is made from."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._base.dtypes import WIDTHS, Array
from .columns import Tensors
from .slices import Boxes, intersect
from .vectors import rounds, spread

#: In `Plan.check`: no part of the CRC is due.
UNCHECKED = -1
_PAIRS_AT_ONCE = 1 << 18


class Plan(NamedTuple):
    """Arrays to produce, and the copies that fill them.

    Attributes:
        outputs: A column for each array: its dtype's code, its number of axes, and its sizes.
        dtypes: For each code in use, the NumPy dtype of a new array.
        copies: Views with their outputs' axes, whose strides may be negative. Each fills a box of
            its output from its `corner` on. One with no elements has only its record checked.
        output: Each copy's output, in order.
        check: For each copy, how far into its record the CRC must have got when the copy is done.
            The CRC is compared on reaching the end, and is carried over to later calls until then.
    """

    outputs: Array
    dtypes: list[np.dtype[Any] | None]
    copies: Tensors
    output: Array
    check: Array

    def nbytes(self) -> Array:
        """Each output's size."""
        sizes: Array = self.outputs[2:].prod(axis=0) * WIDTHS[self.outputs[0]]
        return sizes

    def part(self, first: int, last: int) -> Plan:
        """The plan for a range of the outputs, with columns of its own."""
        low, high = self.output.searchsorted([first, last]).tolist()
        copies, output = self.copies.between(low, high).compacted(), self.output[low:high] - first
        check = self.check[low:high].copy()
        return Plan(self.outputs[:, first:last], self.dtypes, copies, output, check)


class Parts(NamedTuple):
    """Boxes of stored tensors, each with its output and its corner there."""

    tensors: Tensors
    boxes: Boxes
    corner: Array
    output: Array

    def take(self, chosen: Array) -> Parts:
        tensors, boxes = self.tensors.take(chosen), self.boxes.take(chosen)
        return Parts(tensors, boxes, self.corner[:, chosen], self.output[chosen])

    def copies(self) -> Tensors:
        """The boxes as views with their outputs' axes."""
        tensors, boxes = self.tensors, self.boxes
        shape = boxes.arranged(boxes.shape, 1)
        copies, axes = tensors.widened(len(shape)), len(shape)
        copies.offset += (boxes.start * tensors.strides).sum(axis=0) * WIDTHS[tensors.dtype]
        copies.ndim[:], copies.shape[:axes], copies.shape[axes:] = boxes.ndim, shape, 1
        copies.strides[:axes] = boxes.arranged(tensors.strides * boxes.step, 0)
        copies.corner[:axes] = boxes.arranged(self.corner, 0)
        return copies

    def in_pieces(self, tensors: Tensors, slots: Array) -> Parts:
        """With each sharded tensor replaced by the pieces that it meets. `slots` are by output."""
        if not (counts := self.tensors.piece_count).any():
            return self
        first, found = np.where(counts, self.tensors.first_piece, slots[self.output]), []
        for low, high in pairwise(rounds(np.maximum(counts, 1), _PAIRS_AT_ONCE)):
            owner, number = spread(np.maximum(counts[low:high], 1))
            owner, piece = owner + low, first[owner + low] + number
            places = tensors.corner[:, piece], tensors.shape[:, piece]
            met = intersect(self.boxes.take(owner), *places)[0].shape.all(axis=0)
            found.append(np.vstack([owner, piece])[:, met | (counts[owner] == 0)])
        owner, piece = np.hstack(found)
        pieces = tensors.take(piece)
        boxes, corner = intersect(self.boxes.take(owner), pieces.corner, pieces.shape)
        return Parts(pieces, boxes, corner + self.corner[:, owner], self.output[owner])
