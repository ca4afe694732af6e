"""NumPy's basic indexing, and cutting into chunks, for any number of tensors at once."""

from __future__ import annotations

from types import EllipsisType
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np

from .._base.dtypes import Array
from .vectors import spread

_Item: TypeAlias = SupportsIndex | slice | EllipsisType | None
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
    shape: Array
    #: The result's number of axes.
    ndim: Array
    #: The stored axis of each of the result's, or -1 for a new one. `None` if they are the same.
    axes: Array | None = None

    @classmethod
    def at(cls, start: Array, shape: Array, ndim: Array) -> Boxes:
        return cls(start, np.ones(shape.shape, np.int64), shape, ndim)

    def take(self, chosen: Array) -> Boxes:
        taken: list[Any] = [each if each is None else each.take(chosen, axis=-1) for each in self]
        return Boxes(*taken)

    def arranged(self, matrix: Array, new: int) -> Array:
        """Values for the stored axes, as values for the result's."""
        if self.axes is None:
            return matrix
        return np.where(self.axes < 0, new, matrix[self.axes, np.arange(len(self.ndim))])

    def box(self, at: int, ndim: int) -> Box:
        axes = np.array([self.start[:ndim, at], self.step[:ndim, at], self.shape[:ndim, at]]).T
        return tuple(range(start, start + n * step, step) for start, step, n in axes.tolist())


def intersect(boxes: Boxes, corner: Array, shape: Array) -> tuple[Boxes, Array]:
    """The part of each box inside a piece: as a box of the piece, and its corner in the box."""
    start, step = boxes.start, boxes.step
    low, high = corner - start, corner + shape - 1 - start
    first = np.maximum(-(-np.where(step > 0, low, high) // step), 0)
    last = np.minimum(np.where(step > 0, high, low) // step, boxes.shape - 1)
    count = np.maximum(last - first + 1, 0)
    return boxes._replace(start=start + first * step - corner, shape=count), first


def chunk_shapes(shape: Array, strides: Array, most: Any) -> Array:
    """Shapes of at most `most` elements, each as compact under its strides as can be."""
    chunks, every = shape.copy(), np.arange(shape.shape[1])
    for axis in len(shape) - 1 - np.argsort(abs(strides[::-1]), axis=0, kind="stable"):
        chunks[axis, every] = taken = np.maximum(np.minimum(shape[axis, every], most), 1)
        most = most // taken
    return chunks


def chunked(boxes: Boxes, most: Any, strides: Array | None = None) -> tuple[Array, Boxes, Array]:
    """Boxes cut into chunks: for each chunk its box's position, itself, and its corner there.

    Without strides, the chunks' elements follow one another in row-major order.
    """
    sizes = chunk_shapes(boxes.shape, 0 * boxes.shape if strides is None else strides, most)
    counts = -(-boxes.shape // sizes)
    owners, number = spread(counts.prod(axis=0))
    whole, corner = boxes.take(owners), sizes[:, owners]
    for axis in reversed(range(len(sizes))):
        number, position = np.divmod(number, counts[axis, owners])
        corner[axis] *= position
    shape = np.minimum(sizes[:, owners], whole.shape - corner)
    return owners, whole._replace(start=whole.start + corner * whole.step, shape=shape), corner
