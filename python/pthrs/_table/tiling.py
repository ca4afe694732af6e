"""Whether rectangular pieces hold every element of a tensor exactly once.

Comparing pieces in pairs takes quadratic time, and counting corners takes time exponential in the
axes. So each boundary along each axis gets a random number, and a box stands for the product, over
its axes, of the differences between its two ends. These products add up as the boxes do: the
pieces' sum equals the whole's if they tile it, and otherwise only with a chance under 2**-100.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._base.dtypes import Array
from .records import Shape

_PRIME = (1 << 127) - 1
# For columns, a product of two numbers must fit 64 bits. Several trials make up for that.
_SMALL_PRIME = (1 << 31) - 1
_TRIALS = 4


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


def untiled(shapes: Array, whole: Array, corner: Array, sizes: Array) -> Array:
    """Return, for many tensors at once, whether `find_flaw` would find anything.

    Args:
        shapes: A column for each tensor.
        whole, corner, sizes: For each piece, its tensor's position and its box there.
    """
    flawed = np.zeros(shapes.shape[1], bool)
    flawed[whole[(corner > shapes[:, whole] - sizes).any(axis=0)]] = True

    # The wholes come first, and count negatively.
    owner = np.append(np.arange(len(flawed)), whole)
    products = np.ones((_TRIALS, len(owner)), np.int64)
    products[:, : len(flawed)] = np.where(shapes.all(axis=0), -1, 0)
    for lengths, starts, extents in zip(shapes, corner, sizes, strict=True):
        if (extents == lengths[whole]).all():
            continue
        boundaries = np.concatenate([np.zeros_like(lengths), starts, lengths, starts + extents])
        positions = np.unique(boundaries, return_inverse=True)[1]
        low, high = positions.reshape(2, -1)
        for product in products:
            numbers = np.frombuffer(os.urandom(8 * (positions.max() + 1)), np.int64) % _SMALL_PRIME
            product *= numbers[high] - numbers[low]
            product %= _SMALL_PRIME
    for product in products:
        sums = np.zeros(len(flawed), np.int64)
        np.add.at(sums, owner, product)
        flawed |= sums % _SMALL_PRIME != 0
    return flawed


def lies_outside(shape: Shape, offsets: Shape, sizes: Shape) -> str:
    """Return the words for a piece that is not within its tensor."""
    return f"a piece of shape {list(sizes)} at {list(offsets)} lies outside {list(shape)}"


def _is_inside(shape: Shape, offsets: Shape, sizes: Shape) -> bool:
    if not len(offsets) == len(sizes) == len(shape):
        return False
    axes = zip(offsets, sizes, shape, strict=True)
    return all(0 <= start <= start + size <= length for start, size, length in axes)


def find_flaw(shape: Shape, pieces: Sequence[tuple[Shape, Shape]]) -> Flaw | None:
    """Return the first fault of `(offsets, shape)` pieces: a stray one, a gap or an overlap."""
    for position, (offsets, sizes) in enumerate(pieces):
        if not _is_inside(shape, offsets, sizes):
            return Flaw(lies_outside(shape, offsets, sizes), (position,))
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
    """Return the first position along an axis where the boxes' cross-sections do not cancel."""
    changes: defaultdict[int, int] = defaultdict(int)
    for box in boxes:
        changes[box.offsets[axis]] += box.weights[axis]
        changes[box.offsets[axis] + box.shape[axis]] -= box.weights[axis]
    return min((at for at, change in changes.items() if change % _PRIME), default=None)
