"""The statistics of a series of real numbers, gathered in one pass."""

import math
from collections import Counter
from typing import Any

import numpy as np

from .._base.dtypes import Array

BINS = 16
# Every float64 is a whole multiple of 2**-1074, so sums are kept as integers of that unit.
_UNIT_BITS = 1074
# Scaling down by this keeps the sum of a run of the largest floats finite.
_HEADROOM_BITS = 64


class Summary:
    """Counts of NaN and infinities, and the range, mean and histogram of the other values.

    The bins have a width that is a power of two and start at its multiples. So when the range
    grows, whole bins merge, and the counts are exact without the range being known beforehand.
    """

    def __init__(self) -> None:
        self.finite = self.nan = self.inf = 0
        self.min: Any = None
        self.max: Any = None
        self._sum = 0
        self._width: Any = 0
        self._bins: Counter[int] = Counter()

    def add(self, values: Array) -> None:
        if values.dtype.kind == "f":
            with np.errstate(all="ignore"):
                self._add_floats(values.astype(np.float64, copy=False))
        else:
            self._add_integers(values.astype(np.uint64 if values.dtype.kind == "u" else np.int64))

    def _add_integers(self, values: Array) -> None:
        self._widen(values.min().item(), values.max().item(), 1)
        # The halves of 64-bit integers can be summed without overflow.
        total = (int((values >> 32).sum()) << 32) + int((values & 0xFFFFFFFF).sum())
        self._sum += total << _UNIT_BITS
        self._count(values // values.dtype.type(self._width))

    def _add_floats(self, values: Array) -> None:
        low, high = values.min().item(), values.max().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            self.nan += int(np.count_nonzero(np.isnan(values)))
            self.inf += int(np.count_nonzero(np.isinf(values)))
            values = values[np.isfinite(values)]
            if not values.size:
                return
            low, high = values.min().item(), values.max().item()
        self._widen(low, high, math.ulp(max(-low, high)))
        total, shift = values.sum().item(), _UNIT_BITS
        if not math.isfinite(total):
            total, shift = (values / 2.0**_HEADROOM_BITS).sum().item(), shift + _HEADROOM_BITS
        numerator, denominator = total.as_integer_ratio()
        self._sum += (numerator << shift) // denominator
        bins = np.floor(values / self._width)
        if self._width > 1:
            # A tiny negative quotient underflows to zero, but belongs in the bin below.
            bins -= (bins == 0) & (values < 0)
        self._count(bins)

    def _widen(self, low: Any, high: Any, finest: Any) -> None:
        """Take in a range, and merge bins until it fits."""
        if self.finite:
            low, high = min(low, self.min), max(high, self.max)
        self.min, self.max = low, high
        width = max(self._width, finest)
        if isinstance(width, float) and (rough := high / (4 * BINS) - low / (4 * BINS)):
            # Starting just below the answer saves some fifty doublings.
            width = max(width, math.ldexp(1, math.frexp(rough)[1] - 1))
        while high // width - low // width >= BINS:
            width *= 2
        if self._bins and width != self._width:
            doublings = math.frexp(width)[1] - math.frexp(self._width)[1]
            bins, self._bins = self._bins, Counter()
            for at, count in bins.items():
                self._bins[at >> doublings] += count
        self._width = width

    def _count(self, bins: Array) -> None:
        first = int(self.min // self._width)
        counts = np.bincount((bins - bins.dtype.type(first)).astype(np.intp))
        self._bins.update(dict(enumerate(counts.tolist(), first)))
        self.finite += bins.size

    @property
    def mean(self) -> float | None:
        if not self.finite:
            return None
        # Rounding in a run's sum could otherwise put the mean outside the range.
        low, high = (
            (numerator << _UNIT_BITS) // denominator * self.finite
            for numerator, denominator in (self.min.as_integer_ratio(), self.max.as_integer_ratio())
        )
        return float(min(max(self._sum, low), high) / (self.finite << _UNIT_BITS))

    def histogram(self) -> tuple[tuple[float, ...], tuple[int, ...]]:
        """Edges and counts as `numpy.histogram` means them, from the minimum to the maximum."""
        if not self.finite:
            return (), ()
        bins = range(int(self.min // self._width), int(self.max // self._width) + 1)
        edges = self.min, *(at * self._width for at in bins[1:]), self.max
        return edges, tuple(self._bins[at] for at in bins)
