"""The statistics of a series of real numbers, gathered in one pass."""

import math
import sys
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from .._base.dtypes import Array
from .blocks import Block

BINS = 16
# Every float64 is a whole multiple of 2**-1074, so sums are kept as integers of that unit.
_UNIT_BITS = 1074
_LARGEST_FLOAT_IN_UNITS = int(sys.float_info.max) << _UNIT_BITS
# Beyond this power of two or below its inverse, the squares of floats would not fit in a float64.
_LARGEST_SAFE_EXPONENT = 400
# From this many values of one or two bytes, counting each bit pattern beats computing on each.
_COUNT_FROM = 1 << 14
_COUNTED_AT_ONCE = 1 << 18


class Histogram(NamedTuple):
    """Edges and counts as `numpy.histogram` means them."""

    edges: tuple[float, ...]
    counts: tuple[int, ...]


class Summary:
    """Counts NaNs and infinities, and gives the range, moments and histogram of the other values.

    The bins have a width that is a power of two, and start at its multiples. So when the range
    grows, whole bins merge, and the counts are exact without the range being known beforehand.
    """

    def __init__(self) -> None:
        self.finite = 0
        self.nan = 0
        self.inf = 0
        # These three are integers if the values are, and otherwise floats.
        self.min: Any = None
        self.max: Any = None
        self._bin_width: Any = 0
        #: The count in each bin, by its start divided by the width.
        self._bins: defaultdict[int, int] = defaultdict(int)
        # In units, and in square units.
        self._sum = 0
        self._sum_of_squares = 0

    def add(self, block: Block) -> None:
        if block.array.itemsize <= 2 and len(block.array) >= _COUNT_FROM:
            distinct, counts = _count_distinct(block)
            self._add_numbers(distinct.numbers(), counts)
        else:
            for run in block.runs():
                self._add_numbers(run.numbers(), None)

    def _add_numbers(self, values: Array, counts: Array | None) -> None:
        """Add values, each as many times as `counts` says, or else once."""
        if values.dtype.kind == "f":
            self._add_floats(values.astype(np.float64, copy=False), counts)
        else:
            wide = np.uint64 if values.dtype.kind == "u" else np.int64
            self._add_integers(values.astype(wide, copy=False), counts)

    def _add_integers(self, values: Array, counts: Array | None) -> None:
        low = values.min().item()
        high = values.max().item()
        self._extend_range(low, high, finest_width=1)
        pivot = _nearest_to_zero(low, high)
        deviations = values - values.dtype.type(pivot)
        # The halves of 64-bit integers can be summed without overflow.
        high_halves = _total((deviations >> 32).astype(np.int64), counts)
        low_halves = _total((deviations & 0xFFFFFFFF).astype(np.int64), counts)
        squares = _total(np.square(deviations.astype(np.float64)), counts)
        self._add_moments(
            count=_count(values, counts),
            pivot=_in_units(pivot),
            deviations=_in_units((high_halves << 32) + low_halves),
            squares=_in_units(squares, exponent=_UNIT_BITS),
        )
        self._add_to_bins(values // values.dtype.type(self._bin_width), counts)

    def _add_floats(self, values: Array, counts: Array | None) -> None:
        low = values.min().item()
        high = values.max().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            self.nan += _total(np.isnan(values), counts)
            self.inf += _total(np.isinf(values), counts)
            is_finite = np.isfinite(values)
            if is_finite.any():
                self._add_floats(values[is_finite], None if counts is None else counts[is_finite])
            return
        self._extend_range(low, high, finest_width=math.ulp(max(-low, high)))

        pivot = _nearest_to_zero(low, high)
        deviations = values - pivot if pivot else values
        _, exponent = math.frexp(max(high - pivot, pivot - low))
        if abs(exponent) > _LARGEST_SAFE_EXPONENT:
            deviations = np.ldexp(deviations, -exponent)
        else:
            exponent = 0
        self._add_moments(
            count=_count(values, counts),
            pivot=_in_units(pivot),
            deviations=_in_units(_total(deviations, counts), exponent),
            squares=_in_units(_total(np.square(deviations), counts), 2 * exponent + _UNIT_BITS),
        )

        bins = np.floor(values / self._bin_width)
        if self._bin_width > 1:
            # A tiny negative quotient underflows to zero, but belongs in the bin below.
            bins -= (bins == 0) & (values < 0)
        self._add_to_bins(bins, counts)

    def _add_moments(self, *, count: int, pivot: int, deviations: int, squares: int) -> None:
        """Add values, given the sums of their deviations from a pivot and of those squared."""
        self.finite += count
        self._sum += count * pivot + deviations
        self._sum_of_squares += count * pivot * pivot + 2 * pivot * deviations + squares

    def _extend_range(self, low: Any, high: Any, finest_width: Any) -> None:
        """Take in a range, and merge bins until it fits."""
        if self.finite:
            low = min(low, self.min)
            high = max(high, self.max)
        self.min = low
        self.max = high
        width = max(self._bin_width, finest_width)
        if isinstance(width, float) and (estimate := high / (4 * BINS) - low / (4 * BINS)):
            # Starting just below the answer saves some fifty doublings.
            width = max(width, math.ldexp(1, math.frexp(estimate)[1] - 1))
        while high // width - low // width >= BINS:
            width *= 2
        if self._bins and width != self._bin_width:
            doublings = math.frexp(width)[1] - math.frexp(self._bin_width)[1]
            merged: defaultdict[int, int] = defaultdict(int)
            for number, count in self._bins.items():
                merged[number >> doublings] += count
            self._bins = merged
        self._bin_width = width

    def _add_to_bins(self, bins: Array, counts: Array | None) -> None:
        """Count values, given the number of each one's bin."""
        first = int(self.min // self._bin_width)
        offsets = (bins - bins.dtype.type(first)).astype(np.intp)
        totals = np.bincount(offsets, counts).astype(np.int64, copy=False)
        for number, total in enumerate(totals.tolist(), first):
            self._bins[number] += total

    @property
    def mean(self) -> float | None:
        return self._sum / (self.finite << _UNIT_BITS) if self.finite else None

    @property
    def std(self) -> float | None:
        """The population's standard deviation, as `numpy.std` gives it."""
        if not self.finite:
            return None
        # This is the variance times the count squared. Its leading bits are enough for the root.
        spread = max(self.finite * self._sum_of_squares - self._sum * self._sum, 0)
        dropped_bits = max(spread.bit_length() // 2 - 64, 0)
        root = math.isqrt(spread >> 2 * dropped_bits) << dropped_bits
        return min(root // self.finite, _LARGEST_FLOAT_IN_UNITS) / (1 << _UNIT_BITS)

    def histogram(self) -> Histogram:
        """Return the histogram from the minimum to the maximum."""
        if not self.finite:
            return Histogram((), ())
        width = self._bin_width
        numbers = range(int(self.min // width), int(self.max // width) + 1)
        edges = (self.min, *[number * width for number in numbers[1:]], self.max)
        return Histogram(edges, tuple(map(self._bins.__getitem__, numbers)))


def _count_distinct(block: Block) -> tuple[Block, Array]:
    """Return the bit patterns that occur among values of one or two bytes, and how often."""
    bits = block.array.view(f"u{block.array.itemsize}")
    counts = np.zeros(1 << (8 * bits.itemsize), np.int64)
    for start in range(0, len(bits), _COUNTED_AT_ONCE):
        counted = np.bincount(bits[start : start + _COUNTED_AT_ONCE])
        counts[: len(counted)] += counted
    patterns = np.flatnonzero(counts)
    distinct = patterns.astype(bits.dtype).view(block.array.dtype)
    return Block(distinct, block.is_bfloat16), counts[patterns]


def _nearest_to_zero(low: Any, high: Any) -> Any:
    """Return the pivot for a range. Deviations from it neither overflow nor dwarf the spread."""
    return min(max(low, 0), high)


def _count(values: Array, counts: Array | None) -> int:
    return len(values) if counts is None else int(counts.sum())


def _total(values: Array, counts: Array | None) -> Any:
    """Return the sum of the values, each taken as many times as `counts` says, or else once."""
    return (values if counts is None else values * counts).sum().item()


def _in_units(number: float, exponent: int = 0) -> int:
    """Return `number * 2**exponent` as a whole number of units."""
    numerator, denominator = number.as_integer_ratio()
    shift = _UNIT_BITS + exponent - (denominator.bit_length() - 1)
    return numerator << shift if shift >= 0 else numerator >> -shift
