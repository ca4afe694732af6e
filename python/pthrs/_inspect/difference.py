"""How far apart two series of numbers are, whatever their dtypes."""

import math

import numpy as np

from .._base.dtypes import Array

_LARGEST_CASTABLE = math.nextafter(2.0**64, 0)


class Difference:
    """Counts the elements for which `|new - old| > atol + rtol * |old|`, and keeps the largest gap.

    NaN equals NaN and an infinity equals itself. Against anything else they are beyond every
    tolerance, with a gap of NaN or infinity.
    """

    def __init__(self, atol: float, rtol: float) -> None:
        self._atol, self._rtol = atol, rtol
        self.count = 0
        self.largest: float = 0

    def add(self, old: Array, new: Array) -> None:
        with np.errstate(all="ignore"):
            if old.dtype == new.dtype and np.array_equal(old, new):
                return
            gaps = _gaps(old, new)
            allowed = np.full(1, self._atol)
            if self._rtol:
                # Scaled first, since a complex magnitude may overflow where the tolerance does not.
                wide = old.astype(np.complex128 if old.dtype.kind == "c" else np.float64)
                allowed = allowed + np.abs(wide * self._rtol)
            if gaps.dtype.kind == "f":
                beyond = ~np.isfinite(gaps) | (
                    gaps > np.where(np.isfinite(old), allowed, self._atol)
                )
            elif gaps.dtype.kind == "u":
                whole = np.minimum(allowed, _LARGEST_CASTABLE).astype(np.uint64)
                beyond = (gaps > whole) & (allowed <= _LARGEST_CASTABLE)
            else:
                beyond = gaps > allowed
            (largest,) = gaps.max(keepdims=True).tolist()
        self.count += int(np.count_nonzero(beyond))
        if math.isnan(largest) or largest > self.largest:
            self.largest = largest


def _gaps(old: Array, new: Array) -> Array:
    """`|new - old|`: exact for integers, and otherwise zero only for equal values."""
    kinds = {old.dtype.kind, new.dtype.kind}
    if "c" in kinds:
        real, imag = _real_gaps(old.real, new.real), _real_gaps(old.imag, new.imag)
        return np.where(np.isnan(real + imag), np.nan, np.hypot(real, imag))
    if "f" in kinds:
        return _real_gaps(old, new)
    if np.result_type(old.dtype, new.dtype).kind == "f":
        # No NumPy integer holds the gap between a uint64 and a negative number.
        gaps: Array = np.abs(new.astype(object) - old.astype(object))
    else:
        # Unsigned subtraction wraps round to the true gap where a signed one would overflow.
        gaps = np.maximum(old, new).astype(np.uint64) - np.minimum(old, new).astype(np.uint64)
    return gaps


def _real_gaps(old: Array, new: Array) -> Array:
    (old, old_rest), (new, new_rest) = _as_floats(old), _as_floats(new)
    gaps: Array = np.abs((new - old) + (new_rest - old_rest))
    if np.isnan(gaps.max()):
        gaps[(np.isinf(old) & (old == new)) | (np.isnan(old) & np.isnan(new))] = 0
    return gaps


def _as_floats(values: Array) -> tuple[Array, Array | float]:
    """The nearest float64 values, and what that rounding took from 64-bit integers."""
    rounded = values.astype(np.float64)
    if values.dtype.kind == "f" or values.itemsize < 8:
        return rounded, 0.0
    high, low = (values >> 32) * 2.0**32, (values & 0xFFFFFFFF).astype(np.float64)
    return rounded, (high - rounded) + low
