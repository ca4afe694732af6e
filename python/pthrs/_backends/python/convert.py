"""Conversions between dtypes, on arrays of their bits, agreeing exactly with the Rust kernels."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from ..._base.dtypes import DTYPES, Array

_QUIET_NAN = 0x7FC00000
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F800000}
_WIDE_INTEGERS = ("int64", "int32", "uint64", "uint32", "uint16")
#: For each target, the dtypes that have finite values too large for it.
_WIDER_THAN = {
    "float32": ("float64",),
    "bfloat16": ("float64", "float32"),
    "float16": ("float64", "float32", "bfloat16", "float8_e8m0fnu", *_WIDE_INTEGERS),
}
# Exponent bits and bias.
_FLOAT8 = {
    "float8_e4m3fn": (4, 7),
    "float8_e5m2": (5, 15),
    "float8_e4m3fnuz": (4, 8),
    "float8_e5m2fnuz": (5, 16),
    "float8_e8m0fnu": (8, 127),
}


def convert(values: Array, stored: str, target: str) -> Array:
    """Return values in another dtype, rounded once to nearest even. Arrays are of `carrier`s."""
    if stored == target:
        return values
    if stored == "complex32":
        parts = convert(values.flatten().view(np.float16), "float16", "float32")
        return parts.view(np.complex64).reshape(values.shape)
    with np.errstate(all="ignore"):
        if DTYPES[stored].kind == "bool":
            values = values.view(np.uint8) != 0
        elif stored == "bfloat16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        elif stored == "float16":
            values = _float16_table()[values.view(np.uint16)]
        elif stored in _FLOAT8:
            values = _float8_table(stored)[values]
        if target in ("float32", "float64"):
            return values.astype(target, copy=False)
        single = values if values.dtype == np.float32 else _round_to_odd(values)
        return _to_float16(single) if target == "float16" else _to_bfloat16(single)


def overflowed(values: Array, stored: str, converted: Array, target: str) -> bool:
    """Return whether `convert` turned a finite value into an infinite one."""
    if stored not in _WIDER_THAN.get(target, ()):
        return False
    bits = converted.view(f"u{converted.itemsize}")
    without_sign = bits.dtype.type((1 << 8 * converted.itemsize - 1) - 1)
    infinite = bits & without_sign == _INFINITY_BITS[target]
    if not infinite.any():
        return False
    return bool(np.isfinite(convert(values[infinite], stored, "float64")).any())


@cache
def _float16_table() -> Array:
    """Return the float32 for each code. Signalling NaNs become quiet, as in F16C and torch."""
    codes = np.arange(1 << 16, dtype=np.uint32)
    with np.errstate(invalid="ignore"):
        widened = codes.astype(np.uint16).view(np.float16).astype(np.float32).view(np.uint32)
    is_nan = codes & 0x7FFF > _INFINITY_BITS["float16"]
    sign = (codes & 0x8000) << 16
    payload = (codes & 0x3FF) << 13
    return np.where(is_nan, sign | _QUIET_NAN | payload, widened).astype(np.uint32).view(np.float32)


@cache
def _float8_table(name: str) -> Array:
    """Return the float32 for each code of a float8 dtype."""
    if name == "float8_e5m2":  # It is the high byte of a float16.
        return _float16_table()[::256].copy()
    exponent_bits, bias = _FLOAT8[name]
    if name == "float8_e8m0fnu":
        values = [math.ldexp(1, code - bias) for code in range(255)] + [0.0]
        nans = {0xFF: _QUIET_NAN}
    else:
        fractions = 1 << (7 - exponent_bits)
        values = []
        for code in range(128):
            exponent, fraction = divmod(code, fractions)
            leading_one = 1 if exponent else 0
            values.append(math.ldexp(leading_one + fraction / fractions, max(exponent, 1) - bias))
        values += [-value for value in values]
        # Where zero has no sign, the code of negative zero is the only NaN.
        nans = {0x80: _QUIET_NAN} if name.endswith("uz") else {0x7F: 0x7FF00000, 0xFF: 0xFFF00000}
    table = np.array(values, np.float32)
    table.view(np.uint32)[list(nans)] = list(nans.values())
    return table


def _round_to_odd(values: Array) -> Array:
    """Return float32s whose last bit is set where inexact, so that rounding again is as once."""
    is_wide_integer = values.dtype.kind in "iu" and values.dtype.itemsize == 8
    exact = _with_sticky_bit(values) if is_wide_integer else values.astype(np.float64)
    rounded = exact.astype(np.float32)
    bits = rounded.view(np.uint32)
    truncated = bits - (np.abs(rounded) > np.abs(exact)).astype(np.uint32)
    is_inexact = (rounded != exact) & ~np.isnan(exact)
    return np.where(is_inexact, truncated | 1, bits).view(np.float32)


def _with_sticky_bit(integers: Array) -> Array:
    """Return float64s that narrow as these integers do: low bits that do not fit leave one set."""
    magnitude = np.abs(integers).astype(np.uint64)
    low_bits = np.uint64(0x7FF)
    sticky_bit = ((magnitude & low_bits) + low_bits) & np.uint64(0x800)
    is_too_long = magnitude >> np.uint64(53) != 0
    size = np.where(is_too_long, (magnitude & ~low_bits) | sticky_bit, magnitude).astype(np.float64)
    return np.where(integers < 0, -size, size)


def _to_float16(single: Array) -> Array:
    """Return float32s as float16s. A NaN becomes quiet, and keeps its sign."""
    bits = single.view(np.uint32)
    sign = (bits >> 16) & 0x8000
    payload = (bits >> 13) & 0x3FF
    nans = (sign | 0x7E00 | payload).astype(np.uint16)
    narrow = single.astype(np.float16).view(np.uint16)
    return np.where(np.isnan(single), nans, narrow).view(np.float16)


def _to_bfloat16(single: Array) -> Array:
    """Return float32s as the bits of bfloat16s. A NaN becomes quiet, and keeps its sign."""
    bits = single.view(np.uint32)
    high = bits >> 16
    # Just under a half is added, and the rest of it to an odd number, so ties go to even.
    rounded = (bits + (0x7FFF + (high & 1))) >> 16
    return np.where(np.isnan(single), high | 0x40, rounded).astype(np.uint16)
