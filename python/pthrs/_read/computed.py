"""Tensors whose values are computed from what is stored: quantized, negated, conjugated, cast."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._backends.protocol import Backend, Job
from .._base.dtypes import DTYPES, FLOAT_TARGETS, Array, carrier, component_width
from .._base.errors import UnsupportedError
from .._io.sources import BufferSource
from .._model.records import (
    PerChannel,
    PerTensor,
    Shape,
    Tensor,
    View,
    bare_record,
    reach,
    row_major,
)
from .._model.slices import Box

# Working a block at a time keeps the intermediate arrays small, and in cache.
_BLOCK_ELEMENTS = 1 << 18


def value_dtype(tensor: Tensor) -> str:
    """Its dtype, except that a quantized storage with no scale is only integers."""
    dtype = DTYPES[tensor.dtype]
    bare = dtype.kind == "quantized" and not (tensor.quantization or tensor.pieces)
    return dtype.carrier if bare else dtype.name


def can_convert(stored: str, target: str) -> bool:
    """Whether a backend converts one dtype to the other."""
    real = DTYPES[stored].kind in ("float", "integer", "bool")
    widened = (stored, target) == ("complex32", "complex64")
    return stored == target or widened or (real and target in FLOAT_TARGETS)


def is_direct(tensor: Tensor, target: str) -> bool:
    """Whether a backend can produce the result straight from the tensor's view."""
    assert tensor.view is not None
    if tensor.conjugate or tensor.negative or not can_convert(tensor.view.dtype, target):
        return False
    if tensor.quantization:
        return target == tensor.view.dtype and DTYPES[tensor.dtype].packing == 1
    return value_dtype(tensor) == tensor.view.dtype


def works_in_place(tensor: Tensor, target: str, out: Array) -> bool:
    """Whether only signs change, so that the stored values can be read straight into `out`."""
    assert tensor.view is not None
    same = not tensor.quantization and tensor.view.dtype == tensor.dtype == target
    return same and out.flags.c_contiguous and out.flags.aligned and out.dtype == carrier(target)


def ingredients(tensor: Tensor, box: Box, target: str) -> list[tuple[View, str]]:
    """The views to read for a box of a derived tensor, each with the dtype to read it as."""
    view, scheme = tensor.view, tensor.quantization
    assert view is not None
    if scheme and (packing := DTYPES[tensor.dtype].packing) > 1:
        first, count = _packed_run(tensor, box)
        box_of_bytes = (range(first // packing, -(-(first + count) // packing) if count else 0),)
        needed = [(view.crop(box_of_bytes), view.dtype)]
    else:
        needed = [(view.crop(box), view.dtype)]
    return needed if DTYPES[target].kind == "integer" else needed + channels(tensor, box)


def channels(tensor: Tensor, box: Box) -> list[tuple[View, str]]:
    """The scales and zero points for a box, if it has one of each for every channel."""
    scheme = tensor.quantization
    if not isinstance(scheme, PerChannel):
        return []
    exact = DTYPES[scheme.zero_points.dtype].kind == "integer"
    span = (box[scheme.axis],)
    return [
        (scheme.scales.crop(span), "float64" if exact else "float32"),
        (scheme.zero_points.crop(span), scheme.zero_points.dtype if exact else "float32"),
    ]


def derive(
    backend: Backend, tensor: Tensor, box: Box, parts: list[Array], target: str, out: Array
) -> None:
    """Fill `out` from the arrays read for `ingredients`."""
    assert tensor.view is not None
    scheme, stored, declared = tensor.quantization, parts[0], value_dtype(tensor)
    factors = []
    if isinstance(scheme, PerChannel):
        shape = (-1,) + (1,) * (out.ndim - scheme.axis - 1)
        factors = [np.broadcast_to(part.reshape(shape), out.shape) for part in parts[1:]]
    if not scheme:
        _flip_signs(stored, tensor.view.dtype, tensor.negative, tensor.conjugate)
    elif DTYPES[tensor.dtype].packing > 1:
        stored = _unpack(tensor, box, stored)
    if stored is out:
        return

    for block in _blocks(out.shape):
        values, dtype = stored[block], tensor.view.dtype
        if scheme and DTYPES[target].kind != "integer":
            values, dtype = _dequantize(scheme, values, [f[block] for f in factors]), "float32"
        elif not scheme and declared != dtype:
            cast = np.empty(values.shape, carrier(declared))
            assign(backend, values, dtype, declared, cast)
            values, dtype = cast, declared
        assign(backend, values, dtype, target, out[block])


def _blocks(shape: Shape) -> Iterator[tuple[Any, ...]]:
    """Indices that cut an array into views of a bounded size."""
    if math.prod(shape) <= _BLOCK_ELEMENTS:
        yield (...,)
        return
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= _BLOCK_ELEMENTS)
    step = _BLOCK_ELEMENTS // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))


def assign(backend: Backend, values: Array, dtype: str, target: str, out: Array) -> None:
    """Convert an array in memory into `out`, as a backend would where it can."""
    if can_convert(dtype, target):
        source = BufferSource(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
        view = View(
            bare_record(source, b"", 0, source.size), dtype, 0, out.shape, row_major(out.shape)
        )
        backend.execute(source, [Job(view, target, out)], [], source.tuning(1, source.size))
        return
    if (wider := DTYPES[dtype].default) != dtype:
        widened = np.empty(values.shape, carrier(wider))
        assign(backend, values, dtype, wider, widened)
        values = widened
    if DTYPES[target].carrier != target:
        raise UnsupportedError(f"{dtype} cannot be converted to {target}")
    if values.dtype.kind == "c" and DTYPES[target].kind != "complex":
        raise UnsupportedError(f"{dtype} cannot be converted to {target}")
    with np.errstate(all="ignore"):
        converted = values.astype(target)
        if DTYPES[target].kind != "complex" and not np.array_equal(converted, values):
            raise UnsupportedError(f"its {dtype} values do not all fit {target}")
    out.view(target)[...] = converted


def _flip_signs(values: Array, dtype: str, negative: bool, conjugate: bool) -> None:
    kind = DTYPES[dtype].kind
    if kind == "integer" and negative:
        np.negative(values, out=values)
    elif kind == "complex" or (kind == "float" and DTYPES[dtype].width > 1):
        width = component_width(dtype)
        bits = values.reshape(-1).view(f"u{width}")
        sign = bits.dtype.type(1 << 8 * width - 1)
        if negative:
            bits ^= sign
        if conjugate and kind == "complex":
            bits[1::2] ^= sign
    elif negative:
        raise UnsupportedError(f"it is a negated {dtype} tensor, which torch cannot read either")


def _packed_run(tensor: Tensor, box: Box) -> tuple[int, int]:
    """The first value of a box in a packed tensor, and how many values reach to its last."""
    steps = row_major(tensor.shape)
    first = sum(span.start * step for span, step in zip(box, steps, strict=True))
    return first, reach(tuple(map(len, box)), _box_strides(box, steps))


def _box_strides(box: Box, steps: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(s.step * step if len(s) > 1 else 0 for s, step in zip(box, steps, strict=True))


def _unpack(tensor: Tensor, box: Box, packed: Array) -> Array:
    packing = DTYPES[tensor.dtype].packing
    bits = 8 // packing
    values = packed[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)
    values &= np.uint8((1 << bits) - 1)
    skipped = _packed_run(tensor, box)[0] % packing
    strides = _box_strides(box, row_major(tensor.shape))
    return np.ndarray(tuple(map(len, box)), np.uint8, values, skipped, strides)


def _dequantize(scheme: PerTensor | PerChannel, integers: Array, factors: list[Array]) -> Array:
    """In the same steps and precisions as torch's `dequantize`, so with the same roundings."""
    with np.errstate(all="ignore"):
        if isinstance(scheme, PerTensor):
            small = integers.itemsize == 1 and abs(scheme.zero_point) < 1 << 23
            shifted = np.subtract(
                integers, scheme.zero_point, dtype=np.float32 if small else np.int64
            )
            return np.asarray(shifted.astype(np.float32, copy=False) * np.float32(scheme.scale))
        scales, zero_points = factors
        values: Array = integers.astype(np.float32)
        np.subtract(values, zero_points, out=values, dtype=np.float32)
        values *= scales
        return values
