"""Boxes of tensors: what an index takes, what lies in a piece, and chunks of a bounded size.

As in `columns`, a matrix has a row for each axis and a column for each tensor.
"""

from __future__ import annotations

from types import EllipsisType
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np

from .._base.dtypes import Array
from .vectors import spread

_Item: TypeAlias = SupportsIndex | slice | EllipsisType | None
#: An index of NumPy's basic kind.
Index: TypeAlias = _Item | tuple[_Item, ...]
#: A list holds slices, or tuples with slices, whose results are joined.
AnyIndex: TypeAlias = Index | list[Any]
#: A range along each axis.
Box: TypeAlias = tuple[range, ...]


class Boxes(NamedTuple):
    """For each tensor, a range along each stored axis, and the axes of the result."""

    start: Array
    #: It may be negative.
    step: Array
    #: The number of positions in each range.
    shape: Array
    #: The result's number of axes. An integer index takes one away, and `None` adds one.
    ndim: Array
    #: The stored axis of each of the result's, or -1 for a new one. `None` if they are the same.
    axes: Array | None = None

    @classmethod
    def at(cls, start: Array, shape: Array, ndim: Array) -> Boxes:
        """Return the boxes with these corners and shapes that skip nothing."""
        return cls(start, np.ones(shape.shape, np.int64), shape, ndim)

    @classmethod
    def whole(cls, shape: Array, ndim: Array) -> Boxes:
        """Return the boxes that are all of tensors with these shapes."""
        return cls.at(np.zeros(shape.shape, np.int64), shape, ndim)

    def take(self, chosen: Array) -> Boxes:
        """Return a copy of those at some positions."""
        return Boxes(
            start=self.start.take(chosen, axis=1),
            step=self.step.take(chosen, axis=1),
            shape=self.shape.take(chosen, axis=1),
            ndim=self.ndim.take(chosen),
            axes=None if self.axes is None else self.axes.take(chosen, axis=1),
        )

    def arranged(self, matrix: Array, new: int) -> Array:
        """Return values for the stored axes as values for the result's, with `new` for new axes."""
        if self.axes is None:
            return matrix
        return np.where(self.axes < 0, new, matrix[self.axes, np.arange(len(self.ndim))])

    def result_shape(self) -> Array:
        """Return the shape of each result, padded with ones."""
        return self.arranged(self.shape, 1)

    def box(self, at: int, ndim: int) -> Box:
        """Return one, of a tensor with this many axes, as ranges."""
        starts = self.start[:ndim, at].tolist()
        steps = self.step[:ndim, at].tolist()
        counts = self.shape[:ndim, at].tolist()
        return tuple(
            range(start, start + count * step, step)
            for start, step, count in zip(starts, steps, counts, strict=True)
        )


def intersect(boxes: Boxes, corner: Array, shape: Array) -> tuple[Boxes, Array]:
    """Return the part of each box that lies in a piece with this corner and shape.

    It is given twice: as a box of the piece, and by its corner within the first box.
    """
    start = boxes.start
    step = boxes.step
    to_low_end = corner - start
    to_high_end = corner + shape - 1 - start
    # A range that runs backwards enters a piece at its high end.
    to_entry = np.where(step > 0, to_low_end, to_high_end)
    to_exit = np.where(step > 0, to_high_end, to_low_end)
    first = np.maximum(_divided_up(to_entry, step), 0)
    last = np.minimum(to_exit // step, boxes.shape - 1)
    count = np.maximum(last - first + 1, 0)
    return boxes._replace(start=start + first * step - corner, shape=count), first


def _divided_up(dividend: Array, divisor: Array) -> Array:
    return np.asarray(-(-dividend // divisor))


def chunk_shapes(shape: Array, strides: Array, most: Array | int) -> Array:
    """Return shapes of at most `most` elements, each as compact under its strides as can be."""
    chunks = shape.copy()
    tensors = np.arange(shape.shape[1])
    # Row n has each tensor's axis with the nth smallest stride. Of equal ones the later is first.
    innermost_first = len(shape) - 1 - np.argsort(abs(strides[::-1]), axis=0, kind="stable")
    room = most
    for axis in innermost_first:
        taken = np.maximum(np.minimum(shape[axis, tensors], room), 1)
        chunks[axis, tensors] = taken
        room = room // taken
    return chunks


class Chunks(NamedTuple):
    """Boxes that others were cut into."""

    #: The position of the box that each is part of.
    owners: Array
    boxes: Boxes
    #: Where each lies in that box.
    corner: Array


def chunked(boxes: Boxes, most: Array | int, strides: Array | None = None) -> Chunks:
    """Cut boxes into chunks of at most `most` elements. An empty box has none.

    With strides, each chunk is compact in its storage. Without, the chunks' elements follow one
    another in row-major order.
    """
    if strides is None:
        strides = np.zeros_like(boxes.shape)
    sizes = chunk_shapes(boxes.shape, strides, most)
    counts = _divided_up(boxes.shape, sizes)
    owners, number = spread(counts.prod(axis=0))
    # A chunk's number within its box, unravelled, is its position along each axis.
    corner = sizes[:, owners]
    for axis in reversed(range(len(sizes))):
        number, position = np.divmod(number, counts[axis, owners])
        corner[axis] *= position
    whole = boxes.take(owners)
    start = whole.start + corner * whole.step
    shape = np.minimum(sizes[:, owners], whole.shape - corner)
    return Chunks(owners, whole._replace(start=start, shape=shape), corner)
