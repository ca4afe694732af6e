"""How far apart two series of numbers are, whatever their dtypes."""

import math

import numpy as np

from .._base.dtypes import Array
from .blocks import Block

_LARGEST_FLOAT_IN_UINT64 = math.nextafter(2.0**64, 0)
# Below this many elements, NumPy's cost for each call outweighs the width of the arithmetic.
_SCREEN_FROM = 4096


class Difference:
    """Counts the elements for which `|new - old| > atol + rtol * |old|`, and keeps the largest gap.

    NaN equals NaN and an infinity equals itself. Against anything else they are beyond every
    tolerance, with a gap of NaN or infinity.
    """

    def __init__(self, *, atol: float, rtol: float) -> None:
        self._atol = atol
        self._rtol = rtol
        self.count = 0
        self.largest: float = 0

    def add(self, old: Block, new: Block) -> None:
        same_dtype = old.array.dtype == new.array.dtype and old.is_bfloat16 == new.is_bfloat16
        # Comparing as stored is quick, but a waste where the run before had differences.
        may_be_equal = same_dtype
        for old_run, new_run in zip(old.runs(), new.runs(), strict=True):
            if may_be_equal and (old_run.array == new_run.array).all():
                continue
            count = self._compare(old_run.numbers(), new_run.numbers())
            self.count += count
            may_be_equal = same_dtype and not count

    def _compare(self, old: Array, new: Array) -> int:
        """Keep the largest gap, and return how many are beyond the tolerance."""
        has_tolerance = self._atol or self._rtol
        if not has_tolerance and len(old) >= _SCREEN_FROM and _fit_float32(old, new):
            # A float32 subtraction rounds, but gives zero only for equal values, and keeps the
            # gaps in order. So only those that tie for the largest need to be worked out exactly.
            rounded = np.subtract(new, old, dtype=np.float32)
            np.abs(rounded, out=rounded)
            largest = rounded.max()
            if math.isfinite(largest):
                if largest and largest >= np.float32(self.largest):
                    ties = np.flatnonzero(rounded == largest)
                    self._keep_largest(_gaps(old[ties], new[ties]))
                return int(np.count_nonzero(rounded.view(np.uint32)))
        gaps = _gaps(old, new)
        self._keep_largest(gaps)
        beyond = self._is_beyond_tolerance(gaps, old) if has_tolerance else gaps != 0
        return int(np.count_nonzero(beyond))

    def _keep_largest(self, gaps: Array) -> None:
        (largest,) = gaps.max(keepdims=True).tolist()
        if math.isnan(largest) or largest > self.largest:
            self.largest = largest

    def _is_beyond_tolerance(self, gaps: Array, old: Array) -> Array:
        allowed = np.full(1, self._atol)
        if self._rtol:
            # Scaled first, since a complex magnitude may overflow where the tolerance does not.
            wide = old.astype(np.complex128 if old.dtype.kind == "c" else np.float64)
            allowed = np.where(np.isfinite(old), allowed + np.abs(wide * self._rtol), allowed)
        beyond: Array
        if gaps.dtype.kind == "f":
            beyond = ~np.isfinite(gaps) | (gaps > allowed)
        elif gaps.dtype.kind == "u":
            # Comparing with a float would round the gaps.
            whole = np.minimum(allowed, _LARGEST_FLOAT_IN_UINT64).astype(np.uint64)
            beyond = (gaps > whole) & (allowed <= _LARGEST_FLOAT_IN_UINT64)
        else:
            beyond = gaps > allowed
        return beyond


def _fit_float32(old: Array, new: Array) -> bool:
    return old.dtype.kind == new.dtype.kind == "f" and max(old.itemsize, new.itemsize) <= 4


def _gaps(old: Array, new: Array) -> Array:
    """Return `|new - old|`: exact for integers, and otherwise zero only for equal values."""
    kinds = {old.dtype.kind, new.dtype.kind}
    if "c" in kinds:
        real = _float_gaps(old.real, new.real)
        imag = _float_gaps(old.imag, new.imag)
        return np.where(np.isnan(real + imag), np.nan, np.hypot(real, imag))
    if "f" in kinds:
        return _float_gaps(old, new)
    gaps: Array
    if np.result_type(old.dtype, new.dtype).kind == "f":
        # No NumPy integer holds the gap between a uint64 and a negative number.
        gaps = np.abs(new.astype(object) - old.astype(object))
    else:
        # Unsigned subtraction wraps round to the true gap where a signed one would overflow.
        gaps = np.maximum(old, new).astype(np.uint64) - np.minimum(old, new).astype(np.uint64)
    return gaps


def _float_gaps(old: Array, new: Array) -> Array:
    gaps: Array = np.subtract(new, old, dtype=np.float64)
    if _is_64_bit_integer(new):
        gaps += _rounding_error(new)
    if _is_64_bit_integer(old):
        gaps -= _rounding_error(old)
    np.abs(gaps, out=gaps)
    if np.isnan(gaps.max()):
        gaps[(np.isinf(old) & (old == new)) | (np.isnan(old) & np.isnan(new))] = 0
    return gaps


def _is_64_bit_integer(values: Array) -> bool:
    return values.dtype.kind in "iu" and values.itemsize == 8


def _rounding_error(integers: Array) -> Array:
    """Return what 64-bit integers lose when they are rounded to float64."""
    high_halves = (integers >> 32) * 2.0**32
    low_halves = (integers & 0xFFFFFFFF).astype(np.float64)
    error: Array = (high_halves - integers.astype(np.float64)) + low_halves
    return error
