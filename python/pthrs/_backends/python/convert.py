"""Conversions between dtypes, on arrays of their bits, agreeing exactly with the Rust kernels."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from ..._base.dtypes import CODES, DTYPES, Array
from ..._table.plan import can_overflow

_QUIET_NAN = 0x7FC00000
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F800000}
# Exponent bits and bias.
_FLOAT8 = {
    "float8_e4m3fn": (4, 7),
    "float8_e5m2": (5, 15),
    "float8_e4m3fnuz": (4, 8),
    "float8_e5m2fnuz": (5, 16),
    "float8_e8m0fnu": (8, 127),
}


def convert(values: Array, stored: str, target: str) -> Array:
    """Values in the carrier of one dtype, in that of another, rounded once to nearest even."""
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
    if not can_overflow(CODES[stored], CODES[target]):
        return False
    bits = converted.view(f"u{converted.itemsize}")
    without_sign = bits.dtype.type((1 << 8 * converted.itemsize - 1) - 1)
    infinite = bits & without_sign == _INFINITY_BITS[target]
    if not infinite.any():
        return False
    return bool(np.isfinite(convert(values[infinite], stored, "float64")).any())


@cache
def _float16_table() -> Array:
    """Widening quiets signalling NaNs, as F16C and torch do. NumPy does not."""
    bits = np.arange(1 << 16, dtype=np.uint32)
    with np.errstate(invalid="ignore"):
        wide = bits.astype(np.uint16).view(np.float16).astype(np.float32).view(np.uint32)
    nans = (bits & 0x8000) << 16 | _QUIET_NAN | (bits & 0x3FF) << 13
    return np.where(bits & 0x7FFF > 0x7C00, nans, wide).astype(np.uint32).view(np.float32)


@cache
def _float8_table(name: str) -> Array:
    if name == "float8_e5m2":
        return _float16_table()[::256].copy()
    exponent_bits, bias = _FLOAT8[name]
    if name == "float8_e8m0fnu":
        values = [math.ldexp(1, code - bias) for code in range(255)] + [0.0]
        nans = {0xFF: _QUIET_NAN}
    else:
        scale = 1 << (7 - exponent_bits)
        values = [
            math.ldexp(fraction / scale + (exponent > 0), max(exponent, 1) - bias)
            for exponent, fraction in (divmod(code, scale) for code in range(128))
        ]
        values += [-value for value in values]
        unsigned_zero = name.endswith("uz")
        nans = {0x80: _QUIET_NAN} if unsigned_zero else {0x7F: 0x7FF00000, 0xFF: 0xFFF00000}
    table = np.array(values, np.float32)
    table.view(np.uint32)[list(nans)] = list(nans.values())
    return table


def _round_to_odd(values: Array) -> Array:
    """To float32, setting the last bit where inexact, so that a second rounding is as the first."""
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        size = np.abs(values).astype(np.uint64)
        low = np.uint64(0x7FF)
        sticky = (size & ~low) | ((size & low) + low) & np.uint64(0x800)
        magnitude = np.where(size >> np.uint64(53) != 0, sticky, size).astype(np.float64)
        values = np.where(values < 0, -magnitude, magnitude)
    exact = values.astype(np.float64)
    rounded = exact.astype(np.float32)
    bits = rounded.view(np.uint32)
    odd = (bits - (np.abs(rounded) > np.abs(exact)).astype(np.uint32)) | 1
    return np.where((rounded != exact) & ~np.isnan(exact), odd, bits).view(np.float32)


def _to_float16(single: Array) -> Array:
    bits = single.view(np.uint32)
    nans = (bits >> 16 & 0x8000 | 0x7E00 | bits >> 13 & 0x3FF).astype(np.uint16)
    narrow = single.astype(np.float16).view(np.uint16)
    return np.where(np.isnan(single), nans, narrow).view(np.float16)


def _to_bfloat16(single: Array) -> Array:
    bits = single.view(np.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return np.where(np.isnan(single), bits >> 16 | 0x40, rounded).astype(np.uint16)
