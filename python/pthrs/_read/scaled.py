"""The arithmetic that turns codes and their scales into weights, a box at a time.

Every scheme is `(code - zero point) * scale`, with a scale for each block of the weight. They
differ in the block's shape, and in how the numbers are stored. The product is taken in float32, as
transformers does, and then rounded as the scheme's own library would.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from .._base.dtypes import DTYPES, Array, carrier
from .._table.records import Assign, Shape, View

Box: TypeAlias = Sequence[range]

#: `int4` and `fp4` have two numbers in each byte, the low half first. `exponent` is E8M0: a byte
#: that stands for a power of two.
Encoding: TypeAlias = Literal["plain", "int4", "fp4", "exponent"]


def _pairs(halves: Sequence[float]) -> Array:
    """Return for each byte its two numbers as one item, so that one lookup gives both."""
    numbers = np.array(halves, np.float32)
    every_byte = np.arange(256)
    pairs = np.stack([numbers[every_byte & 15], numbers[every_byte >> 4]], axis=1)
    return pairs.view(np.uint64).reshape(256)


_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_PAIRS = {
    "int4": _pairs(range(-8, 8)),
    "fp4": _pairs([*_E2M1, *(-number for number in _E2M1)]),
}
_POWERS_OF_TWO = np.array([*(2.0 ** (byte - 127) for byte in range(255)), np.inf], np.float32)


class Numbers(NamedTuple):
    """An array of numbers as a file stores them.

    Attributes:
        view: The stored elements. Halves of bytes are packed along its last axis.
        transposed: Whether the view's last two axes are the array's in the other order.
    """

    view: View
    encoding: Encoding = "plain"
    transposed: bool = False

    def ingredient(self, box: Box) -> tuple[View, str]:
        """Return the elements that hold a box of the numbers, and the dtype to read them as."""
        if self.transposed:
            box = _swapped(box)
        if self.encoding == "plain":
            return self.view.crop(box), "float32"
        if self.encoding in _PAIRS:
            box = [*box[:-1], _blocks_under(box[-1], self._per_element())]
        return self.view.crop(box), self.view.dtype

    def decoded(self, box: Box, elements: Array) -> Array:
        """Return a box of the numbers as float32, given what was read for its `ingredient`."""
        if self.transposed:
            box = _swapped(box)
        if self.encoding == "plain":
            numbers = elements
        elif self.encoding == "exponent":
            numbers = np.asarray(_POWERS_OF_TWO[elements])
        else:
            packed = np.ascontiguousarray(elements, elements.dtype.newbyteorder("<")).view(np.uint8)
            # No byte is out of range, and this mode spares the test.
            numbers = _PAIRS[self.encoding].take(packed, mode="wrap").view(np.float32)
            span = box[-1]
            first_read = _blocks_under(span, self._per_element()).start * self._per_element()
            numbers = numbers[..., span.start - first_read :: span.step][..., : len(span)]
        return numbers.swapaxes(-1, -2) if self.transposed else numbers

    def _per_element(self) -> int:
        return 2 * DTYPES[self.view.dtype].width


class ScaledWeight(NamedTuple):
    """How to compute a quantized weight. It is the `Recipe` of a tensor in a table.

    Attributes:
        scales, zero_points: One for each block. The last block along an axis may be cut short.
        block: The block's length along each axis of the codes.
        precision: The dtype that the product is rounded to, before it becomes the one asked for.
        transposed: Whether the weight is the product with its last two axes in the other order.
    """

    codes: Numbers
    scales: Numbers
    zero_points: Numbers | None
    block: Shape
    precision: str = "float32"
    transposed: bool = False

    def ingredients(self, box: Box) -> list[tuple[View, str]]:
        """Return the codes, scales and zero points that a box of the weight needs."""
        if self.transposed:
            box = _swapped(box)
        blocks = list(map(_blocks_under, box, self.block))
        needed = [self.codes.ingredient(box), self.scales.ingredient(blocks)]
        if self.zero_points:
            needed.append(self.zero_points.ingredient(blocks))
        return needed

    def compute(
        self, box: Box, parts: list[Array], target: str, assign: Assign
    ) -> tuple[Array, str]:
        """Return a box of the weight and its dtype, given what was read for its `ingredients`."""
        if self.transposed:
            box = _swapped(box)
        blocks = list(map(_blocks_under, box, self.block))
        values = self.codes.decoded(box, parts[0])
        with np.errstate(all="ignore"):
            if self.zero_points:
                values -= self._for_each_element(self.zero_points.decoded(blocks, parts[2]), box)
            values *= self._for_each_element(self.scales.decoded(blocks, parts[1]), box)
        if self.transposed:
            values = values.swapaxes(-1, -2)
        if self.precision in ("float32", target):
            return values, "float32"
        rounded = np.empty(values.shape, carrier(self.precision))
        if assign(values, "float32", self.precision, rounded):
            # A weight that is too large for its scale's dtype is still better than an infinity.
            return values, "float32"
        return rounded, self.precision

    def _for_each_element(self, by_block: Array, box: Box) -> Array:
        """Spread a number for each block into an array that broadcasts against the box."""
        # The last axis goes first, while the array is small, since that one is copied by element.
        for axis in reversed(range(len(box))):
            span = box[axis]
            if by_block.shape[axis] == 1 or (self.block[axis] == 1 and span.step == 1):
                continue
            blocks = np.arange(span.start, span.stop, span.step) // self.block[axis]
            by_block = by_block.repeat(np.bincount(blocks - blocks.min()), axis)
            if span.step < 0:
                by_block = np.flip(by_block, axis)
        return by_block


def _blocks_under(span: range, length: int) -> range:
    """Return the blocks of this length from the lowest to the highest that a span touches."""
    low, high = sorted((span[0], span[-1]))
    return range(low // length, high // length + 1)


def _swapped(box: Box) -> Box:
    return [*box[:-2], box[-1], box[-2]]
