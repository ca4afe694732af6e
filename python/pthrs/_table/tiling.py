"""Whether rectangular pieces hold every element of a tensor exactly once.

Comparing pieces in pairs takes quadratic time, and counting corners takes time exponential in the
axes. So each boundary along each axis gets a random number, and a box stands for the product, over
its axes, of the differences between its two ends. These products add up as the boxes do: the
pieces' sum equals the whole's if they tile it, and otherwise only with a chance under 2**-120.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .records import Shape

_PRIME = (1 << 127) - 1


class Flaw(NamedTuple):
    """What is wrong with a tiling, and the positions of the pieces at fault, if any are."""

    text: str
    pieces: tuple[int, ...] = ()


class _Box(NamedTuple):
    #: `None` for the whole tensor, which counts negatively.
    position: int | None
    offsets: Shape
    shape: Shape
    #: For each axis, the product over the axes after it.
    weights: list[int]


def find_flaw(shape: Shape, pieces: Sequence[tuple[Shape, Shape]]) -> Flaw | None:
    """The first fault of these `(offsets, shape)` pieces: a stray one, a gap or an overlap."""
    for position, (offsets, sizes) in enumerate(pieces):
        if not len(offsets) == len(sizes) == len(shape) or not all(
            0 <= at <= at + n <= whole for at, n, whole in zip(offsets, sizes, shape, strict=True)
        ):
            text = f"a piece of shape {list(sizes)} at {list(offsets)} lies outside {list(shape)}"
            return Flaw(text, (position,))
    if 0 in shape or (len(pieces) == 1 and tuple(pieces[0][1]) == tuple(shape)):
        return None

    numbers: defaultdict[tuple[int, int], int] = defaultdict(lambda: int.from_bytes(os.urandom(16)))

    def box(position: int | None, offsets: Shape, sizes: Shape) -> _Box:
        weights = [-1 if position is None else 1]
        for axis in range(len(shape) - 1, 0, -1):
            side = numbers[axis, offsets[axis] + sizes[axis]] - numbers[axis, offsets[axis]]
            weights.append(weights[-1] * side % _PRIME)
        return _Box(position, offsets, sizes, weights[::-1])

    boxes = [box(None, (0,) * len(shape), shape)]
    boxes += [box(position, *piece) for position, piece in enumerate(pieces)]
    element: list[int] = []
    for axis in range(len(shape)):
        at = _first_imbalance(boxes, axis)
        if at is None:
            return None
        element.append(at)
        boxes = [b for b in boxes if 0 <= at - b.offsets[axis] < b.shape[axis]]
    holders = tuple(b.position for b in boxes if b.position is not None)
    if holders:
        return Flaw(f"its pieces overlap at element {element}", holders)
    return Flaw(f"its pieces leave a gap at element {element}")


def _first_imbalance(boxes: list[_Box], axis: int) -> int | None:
    """The first position along an axis where the boxes' cross-sections do not cancel."""
    changes: defaultdict[int, int] = defaultdict(int)
    for box in boxes:
        changes[box.offsets[axis]] += box.weights[axis]
        changes[box.offsets[axis] + box.shape[axis]] -= box.weights[axis]
    return min((at for at, change in changes.items() if change % _PRIME), default=None)
