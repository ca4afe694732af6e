"""NumPy's basic indexing, and cutting into chunks, for any number of tensors at once."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from types import EllipsisType, NoneType
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np

from .._base.dtypes import Array
from .._base.errors import quote
from .records import INT64_MAX
from .vectors import spread, vector

_Item: TypeAlias = SupportsIndex | slice | EllipsisType | None
Index: TypeAlias = _Item | tuple[_Item, ...]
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
        axes = zip(
            *(each[:ndim, at].tolist() for each in self[:3] if each is not None), strict=True
        )
        return tuple(range(start, start + count * step, step) for start, step, count in axes)


def resolve(
    indices: Sequence[Index], shape: Array, ndim: Array, name: Callable[[int], str]
) -> Boxes:
    """Integers, slices, `...` and new axes. A bare `None` means the whole tensor."""
    items = [i if isinstance(i, tuple) else () if i is None else (i,) for i in indices]
    # Indices of one form are worked out together.
    forms: defaultdict[tuple[int, tuple[type, ...]], list[int]] = defaultdict(list)
    kinds = map(tuple, map(map, repeat(type), items))
    for at, form in enumerate(zip(ndim.tolist(), kinds, strict=True)):
        forms[form].append(at)
    boxes = Boxes.at(np.zeros(shape.shape, np.int64), shape.copy(), ndim.copy())
    results = []
    for form, members in forms.items():
        chosen = vector(members) if len(forms) > 1 else slice(None)
        try:
            columns = zip(*map(items.__getitem__, members), strict=True)
            results.append((chosen, _narrow(boxes, chosen, *form, list(columns))))
        except (IndexError, TypeError, ValueError) as error:
            for at in members if len(members) > 1 else ():
                resolve([indices[at]], shape[:, [at]], ndim[[at]], lambda _: name(at))  # noqa: B023
            raise type(error)(f"index for {quote(name(members[0]))}: {error}") from None
    if all(axes == list(range(form[0])) for form, (_, axes) in zip(forms, results, strict=True)):
        return boxes
    order = np.full((max(1, *(len(axes) for _, axes in results)), len(ndim)), -1)
    for chosen, axes in results:
        order[: len(axes), chosen], boxes.ndim[chosen] = vector(axes)[:, None], len(axes)
    return boxes._replace(axes=order)


def _narrow(
    boxes: Boxes, chosen: Any, ndim: int, kinds: tuple[type, ...], columns: list[tuple[Any, ...]]
) -> list[int]:
    """Apply indices whose items have these types. Gives the result's axes."""
    spare = ndim - len(kinds) + kinds.count(NoneType) + kinds.count(EllipsisType)
    if kinds.count(EllipsisType) > 1:
        raise IndexError("an index can have only one ellipsis")
    if spare < 0:
        shape = tuple(boxes.shape[:ndim, chosen][:, 0].tolist())
        raise IndexError(f"too many indices for a tensor of shape {shape}")
    axis, axes = 0, []
    for kind, items in zip(kinds, columns, strict=True):
        if kind is NoneType:
            axes.append(-1)
        elif kind is EllipsisType:
            axes += range(axis, axis + spare)
            axis += spare
        else:
            lengths = boxes.shape[axis, chosen].tolist()
            found = _ranges(items, lengths) if kind is slice else _positions(items, lengths, axis)
            boxes.start[axis, chosen], boxes.step[axis, chosen], boxes.shape[axis, chosen] = found
            axes += [axis] * (kind is slice)
            axis += 1
    return [*axes, *range(axis, ndim)]


def _ranges(items: Sequence[slice], lengths: list[int]) -> tuple[Any, Any, Any]:
    numbers = list(chain.from_iterable(map(slice.indices, items, lengths)))
    try:
        start, stop, step = vector(numbers).reshape(-1, 3).T
    except OverflowError:
        start, stop, step = (
            vector(max(-INT64_MAX, min(n, INT64_MAX)) for n in numbers).reshape(-1, 3).T
        )
    count = np.maximum(-((start - stop) // step), 0)
    return start * (count > 0), np.where(count > 1, step, 1), count


def _positions(items: Sequence[Any], lengths: list[int], axis: int) -> tuple[Any, Any, Any]:
    first = items[0]
    arrays = any(map(getattr, items, repeat("ndim"), repeat(0)))
    if arrays or isinstance(first, bool | np.bool_) or not hasattr(first, "__index__"):
        raise TypeError(
            f"index takes integers, slices, ... and None, not {type(first).__name__}; "
            "read a slice and index the array further"
        )
    try:
        return vector(map(operator.getitem, map(range, lengths), items)), 1, 1
    except IndexError:
        raise IndexError(
            f"index {operator.index(first)} is out of bounds for axis {axis} with size {lengths[0]}"
        ) from None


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
