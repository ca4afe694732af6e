"""What an engine is given to do, and the parts that it is made from."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._base.dtypes import DTYPES, FLOAT_TARGETS, WIDTHS, Array
from .columns import Tensors
from .slices import Boxes, intersect
from .vectors import any_set, rounds, spread

#: In `Plan.check`: no part of the CRC is due.
UNCHECKED = -1
# Bounds the memory that it takes to try every box of a tensor against every piece of it.
_PAIRS_AT_ONCE = 1 << 18


def can_convert(stored: str, target: str) -> bool:
    """Return whether an engine converts one dtype to the other."""
    if stored == target or (stored, target) == ("complex32", "complex64"):
        return True
    return DTYPES[stored].kind in ("float", "integer", "bool") and target in FLOAT_TARGETS


class Plan(NamedTuple):
    """Arrays to produce, and the copies that fill them. `src/python/reading.rs` reads these."""

    #: A column for each array: its dtype's code, its number of axes, and then its sizes.
    outputs: Array
    #: For each code in use, the NumPy dtype of a new array.
    dtypes: list[np.dtype[Any] | None]
    #: Views with their outputs' axes, whose strides may be negative. Each fills a box of its output
    #: from its `corner` on. One with no elements has only its record checked.
    copies: Tensors
    #: Each copy's output, in order.
    output: Array
    #: For each copy, how far into its record the CRC must have got when the copy is done. The CRC
    #: is compared on reaching the end, and is carried over to later calls until then.
    check: Array

    def nbytes(self) -> Array:
        """Return each output's size."""
        sizes: Array = self.outputs[2:].prod(axis=0) * WIDTHS[self.outputs[0]]
        return sizes

    def part(self, first: int, last: int) -> Plan:
        """Return the plan for a range of the outputs, with columns of its own."""
        low, high = self.output.searchsorted([first, last]).tolist()
        return Plan(
            outputs=self.outputs[:, first:last],
            dtypes=self.dtypes,
            copies=self.copies.between(low, high).compacted(),
            output=self.output[low:high] - first,
            check=self.check[low:high].copy(),
        )


class Parts(NamedTuple):
    """Boxes of stored tensors, each of which fills part of an output."""

    #: Each one's tensor, and the slot that this has in the checkpoint's table.
    tensors: Tensors
    slots: Array
    boxes: Boxes
    #: Where each lies in its output, along the stored axes.
    corner: Array
    output: Array

    def take(self, chosen: Array) -> Parts:
        """Return a copy of those at some positions."""
        return Parts(
            tensors=self.tensors.take(chosen),
            slots=self.slots[chosen],
            boxes=self.boxes.take(chosen),
            corner=self.corner[:, chosen],
            output=self.output[chosen],
        )

    def copies(self) -> Tensors:
        """Return the boxes as views with their outputs' axes, for `Plan.copies`."""
        tensors = self.tensors
        boxes = self.boxes
        shape = boxes.result_shape()
        axes = len(shape)
        copies = tensors.widened(axes)
        copies.offset += (boxes.start * tensors.strides).sum(axis=0) * WIDTHS[tensors.dtype]
        copies.ndim[:] = boxes.ndim
        copies.shape[:axes] = shape
        copies.shape[axes:] = 1
        copies.strides[:axes] = boxes.arranged(tensors.strides * boxes.step, 0)
        copies.corner[:axes] = boxes.arranged(self.corner, 0)
        return copies

    def in_pieces(self, table: Tensors) -> Parts:
        """Return these, with each box of a sharded tensor replaced by boxes of its pieces.

        `table` has the tensors at `slots`, and their pieces.
        """
        if not any_set(self.tensors.piece_count):
            return self
        part, slots = self._pieces_met(table)
        pieces = table.take(slots)
        boxes, corner = intersect(self.boxes.take(part), pieces.corner, pieces.shape)
        return Parts(pieces, slots, boxes, corner + self.corner[:, part], self.output[part])

    def _pieces_met(self, table: Tensors) -> tuple[Array, Array]:
        """Return each pair of a part's position and the slot of a piece that its box meets.

        A tensor that is not sharded counts as its own piece, and as met even by an empty box.
        """
        is_sharded = self.tensors.piece_count > 0
        counts = np.maximum(self.tensors.piece_count, 1)
        first_slot = np.where(is_sharded, self.tensors.first_piece, self.slots)
        parts = []
        slots = []
        for low, high in pairwise(rounds(counts, _PAIRS_AT_ONCE)):
            part, number = spread(counts[low:high])
            part += low
            slot = first_slot[part] + number
            common, _ = intersect(
                self.boxes.take(part), table.corner[:, slot], table.shape[:, slot]
            )
            is_met = common.shape.all(axis=0) | ~is_sharded[part]
            parts.append(part[is_met])
            slots.append(slot[is_met])
        return np.concatenate(parts), np.concatenate(slots)
