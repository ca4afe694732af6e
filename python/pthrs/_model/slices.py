"""NumPy's basic indexing, as a range along each stored axis."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np

from .._base.dtypes import Array
from .records import Shape

_Item: TypeAlias = SupportsIndex | slice | EllipsisType | None
Index: TypeAlias = _Item | tuple[_Item, ...]
#: An ascending range along each axis.
Box: TypeAlias = tuple[range, ...]


class Slice(NamedTuple):
    """An index, worked out against a shape."""

    box: Box
    #: The result's shape.
    shape: Shape
    #: The indices that turn an array of the box's shape into the result, and back.
    forward: tuple[Any, ...] = ()
    backward: tuple[Any, ...] = ()

    @classmethod
    def whole(cls, shape: Shape) -> Slice:
        return cls(tuple(map(range, shape)), shape)

    def shaped(self, box: Array) -> Array:
        """The result, as a view of an array whose axes are the box's."""
        view: Array = box[(*self.forward, ...)] if self.forward else box
        return view

    def aligned(self, result: Array) -> Array:
        """A view of the result whose axes are the box's."""
        view: Array = result[(*self.backward, ...)] if self.backward else result
        return view

    def follow(self, axis: int) -> tuple[int, slice] | None:
        """The result's axis for a stored one, and its direction. `None` if an integer took it."""
        if not self.forward:
            return axis, slice(None)
        at = [at for at, item in enumerate(self.forward) if item is not None][axis]
        if not isinstance(self.forward[at], slice):
            return None
        return sum(not isinstance(item, int) for item in self.forward[:at]), self.forward[at]

    def reverses(self) -> bool:
        return any(isinstance(item, slice) and item.step < 0 for item in self.forward)


def resolve(index: Index, shape: Shape) -> Slice:
    """Integers, slices, `...` and new axes. A bare `None` means the whole tensor."""
    if index is None:
        return Slice.whole(shape)
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    spare = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of shape {shape}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * spare

    box: list[range] = []
    result: list[int] = []
    forward: list[Any] = []
    backward: list[Any] = []
    for item in items:
        if item is None:
            result.append(1)
            forward.append(None)
            backward.append(0)
        elif isinstance(item, slice):
            span = range(shape[len(box)])[item]
            box.append(span if span.step > 0 else span[::-1])
            result.append(len(span))
            forward.append(slice(None, None, 1 if span.step > 0 else -1))
            backward.append(forward[-1])
        else:
            position = _position(item, len(box), shape[len(box)])
            box.append(range(position, position + 1))
            forward.append(0)
            backward.append(None)
    return Slice(tuple(box), tuple(result), tuple(forward), tuple(backward))


def _position(item: Any, axis: int, length: int) -> int:
    if (
        isinstance(item, bool | np.bool_)
        or getattr(item, "ndim", 0) > 0
        or not hasattr(item, "__index__")
    ):
        raise TypeError(
            f"index takes integers, slices, ... and None, not {type(item).__name__}; "
            "read a slice and index the array further"
        )
    position = operator.index(item)
    if not -length <= position < length:
        raise IndexError(f"index {position} is out of bounds for axis {axis} with size {length}")
    return position % length


def intersect(
    box: Box, offsets: Sequence[int], shape: Shape
) -> tuple[Box, tuple[slice, ...]] | None:
    """The part of a box inside a piece: within the piece, and within the box. `None` if none is."""
    inside, places = [], []
    for span, offset, length in zip(box, offsets, shape, strict=True):
        first = max(0, -((span.start - offset) // span.step))
        last = min(len(span), -((span.start - offset - length) // span.step))
        if first >= last:
            return None
        part = span[first:last]
        inside.append(range(part.start - offset, part[-1] - offset + 1, part.step))
        places.append(slice(first, last))
    return tuple(inside), tuple(places)
