"""NumPy's basic indexing, as a range along each stored axis."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from ..._base.dtypes import Array
from ..._base.errors import Namer, quote
from ..._table.records import Shape
from ..._table.slices import Boxes, Index
from ..._table.vectors import padded, unpadded


class ResolvedIndex(NamedTuple):
    """What an index takes of a tensor."""

    #: A range along each stored axis.
    box: list[range]
    #: For each axis of the result, its stored axis, or -1 for a new one.
    axes: list[int]


def boxes(indices: list[Index], shape: Array, ndim: Array, name: Namer) -> Boxes:
    """Return what each index takes of its tensor, as `Backend.boxes` describes."""
    starts = []
    steps = []
    lengths = []
    result_axes = []
    for at, (index, sizes) in enumerate(zip(indices, unpadded(shape, ndim), strict=True)):
        try:
            box, axes = resolve_index(index, sizes)
        except (IndexError, TypeError, ValueError) as error:
            raise type(error)(f"index for {quote(name(at))}: {error}") from None
        # A start or a step that selects nothing may be any number, even one beyond 64 bits.
        starts.append([span.start if span else 0 for span in box])
        steps.append([span.step if len(span) > 1 else 1 for span in box])
        lengths.append([len(span) for span in box])
        result_axes.append(axes)
    axes_matrix, result_ndim = padded(result_axes, -1)
    return Boxes(
        start=padded(starts, 0, len(shape))[0],
        step=padded(steps, 1, len(shape))[0],
        shape=padded(lengths, 1, len(shape))[0],
        ndim=result_ndim,
        axes=axes_matrix,
    )


def resolve_index(index: Index, shape: Shape) -> ResolvedIndex:
    """Return what an index takes of a tensor of this shape. A bare `None` takes it all."""
    box: list[range] = []
    axes: list[int] = []
    for item in _explicit_items(index, shape):
        axis = len(box)
        if item is None:
            axes.append(-1)
        elif isinstance(item, slice):
            axes.append(axis)
            box.append(range(shape[axis])[item])
        else:
            position = _position(item, axis, shape[axis])
            box.append(range(position, position + 1))
    return ResolvedIndex(box, axes)


def _explicit_items(index: Index, shape: Shape) -> list[Any]:
    """Return an index's items, with whole slices for its ellipsis or the axes that it omits."""
    if index is None:
        index = ()
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    omitted = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    if omitted < 0:
        raise IndexError(f"too many indices for a tensor of shape {shape}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * omitted
    return items


def _position(item: Any, axis: int, length: int) -> int:
    """Return an integer index as a position from the start."""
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
