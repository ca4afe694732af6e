"""What an engine is given to do."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._base.dtypes import WIDTHS, Array
from .columns import Tensors
from .vectors import dense_strides, unpadded

#: In `Plan.check`: no part of the CRC is due.
UNCHECKED = -1


class Plan(NamedTuple):
    """Arrays to produce, and the copies that fill them.

    Attributes:
        outputs: A column for each array: its dtype's code, its number of axes, and its sizes.
        dtypes: For each code in use, the NumPy dtype of a new array.
        copies: Views with their outputs' axes, whose strides may be negative. Each fills a box of
            its output from its `corner` on. One with no elements has only its record checked.
        output: Each copy's output, in order.
        check: For each copy, how far into its record the CRC must have got when the copy is done.
            The CRC is compared on reaching the end, and is carried over to later calls until then.
    """

    outputs: Array
    dtypes: list[np.dtype[Any] | None]
    copies: Tensors
    output: Array
    check: Array

    def nbytes(self) -> Array:
        """Each output's size."""
        sizes: Array = self.outputs[2:].prod(axis=0) * WIDTHS[self.outputs[0]]
        return sizes

    def part(self, first: int, last: int) -> Plan:
        """The plan for a range of the outputs, with columns of its own."""
        low, high = self.output.searchsorted([first, last]).tolist()
        copies, output = self.copies.between(low, high).compacted(), self.output[low:high] - first
        check = self.check[low:high].copy()
        return Plan(self.outputs[:, first:last], self.dtypes, copies, output, check)

    def views(
        self, outputs: Any, memory: Array, offsets: Array, strides: Any = None
    ) -> list[Array]:
        """Some outputs as arrays over bytes. Strides count elements, and default to row-major."""
        chosen = self.outputs[:, outputs]
        codes, ndim, shape = chosen[0], chosen[1], chosen[2:]
        steps = (dense_strides(shape) if strides is None else strides) * WIDTHS[codes]
        dtypes, memories = map(self.dtypes.__getitem__, codes.tolist()), [memory] * len(codes)
        where = memories, offsets.tolist(), unpadded(steps, ndim)
        make: Any = np.ndarray
        return list(map(make, unpadded(shape, ndim), dtypes, *where))
