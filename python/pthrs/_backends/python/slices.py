"""NumPy's basic indexing, as a range along each stored axis."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from ..._base.dtypes import Array
from ..._base.errors import Namer, quote
from ..._table.records import Shape
from ..._table.slices import Boxes, Index
from ..._table.vectors import padded, unpadded


def boxes(indices: list[Index], shape: Array, ndim: Array, name: Namer) -> Boxes:
    found = []
    for at, (index, sizes) in enumerate(zip(indices, unpadded(shape, ndim), strict=True)):
        try:
            found.append(_resolve(index, sizes))
        except (IndexError, TypeError, ValueError) as error:
            raise type(error)(f"index for {quote(name(at))}: {error}") from None
    start = padded([[s.start if s else 0 for s in box] for box, _ in found], 0, len(shape))[0]
    step = padded([[s.step if len(s) > 1 else 1 for s in box] for box, _ in found], 1, len(shape))[
        0
    ]
    count = padded([list(map(len, box)) for box, _ in found], 1, len(shape))[0]
    axes, ndim = padded([axes for _, axes in found], -1)
    return Boxes(start, step, count, ndim, axes)


def _resolve(index: Index, shape: Shape) -> tuple[list[range], list[int]]:
    """The ranges, and the stored axis of each of the result's, or -1 for a new one."""
    items = list(index) if isinstance(index, tuple) else [] if index is None else [index]
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    spare = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of shape {shape}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * spare

    box: list[range] = []
    axes: list[int] = []
    for item in items:
        if item is None:
            axes.append(-1)
        elif isinstance(item, slice):
            axes.append(len(box))
            box.append(range(shape[len(box)])[item])
        else:
            position = _position(item, len(box), shape[len(box)])
            box.append(range(position, position + 1))
    return box, axes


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
