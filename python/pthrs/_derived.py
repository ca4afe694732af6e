"""Tensors whose values are computed from what is stored: quantized, negated, conjugated, cast."""

from __future__ import annotations

import numpy as np

from ._backend import Backend, Job
from ._dtypes import DTYPES, FLOAT_TARGETS, Array, carrier, component_width
from ._errors import UnsupportedError
from ._records import PerChannel, PerTensor, Tensor, View, bare_record, reach, row_major
from ._slicing import Box
from ._sources import BufferSource


def value_dtype(tensor: Tensor) -> str:
    """Its dtype, except that a quantized storage with no scale is only integers."""
    dtype = DTYPES[tensor.dtype]
    return dtype.carrier if dtype.kind == "quantized" and not tensor.quantization else dtype.name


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


def ingredients(tensor: Tensor, box: Box) -> list[tuple[View, str]]:
    """The views to read for a box of a derived tensor, each with the dtype to read it as."""
    view, scheme = tensor.view, tensor.quantization
    assert view is not None
    if scheme and (packing := DTYPES[tensor.dtype].packing) > 1:
        first, count = _packed_run(tensor, box)
        box_of_bytes = (range(first // packing, -(-(first + count) // packing)),)
        needed = [(view.crop(box_of_bytes), view.dtype)]
    else:
        needed = [(view.crop(box), view.dtype)]
    if isinstance(scheme, PerChannel):
        exact = DTYPES[scheme.zero_points.dtype].kind == "integer"
        channels = (box[scheme.axis],)
        needed.append((scheme.scales.crop(channels), "float64" if exact else "float32"))
        needed.append((scheme.zero_points.crop(channels), "float32"))
    return needed


def derive(
    backend: Backend, tensor: Tensor, box: Box, parts: list[Array], target: str, out: Array
) -> None:
    """Fill `out` from the arrays read for `ingredients`."""
    assert tensor.view is not None
    values, dtype = parts[0], tensor.view.dtype
    if tensor.quantization:
        if DTYPES[tensor.dtype].packing > 1:
            values = _unpack(tensor, box, values)
        if DTYPES[target].kind != "integer":
            values, dtype = _dequantize(tensor.quantization, values, parts[1:]), "float32"
    else:
        _flip_signs(values, dtype, tensor.negative, tensor.conjugate)
        if (declared := value_dtype(tensor)) != dtype:
            cast = np.empty(values.shape, carrier(declared))
            assign(backend, values, dtype, declared, cast)
            values, dtype = cast, declared
    assign(backend, values, dtype, target, out)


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
    values = (packed[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8((1 << bits) - 1)
    skipped = _packed_run(tensor, box)[0] % packing
    strides = _box_strides(box, row_major(tensor.shape))
    return np.ndarray(tuple(map(len, box)), np.uint8, values, skipped, strides)


def _dequantize(scheme: PerTensor | PerChannel, integers: Array, channels: list[Array]) -> Array:
    """In the same steps and precisions as torch's `dequantize`, so with the same roundings."""
    with np.errstate(all="ignore"):
        if isinstance(scheme, PerTensor):
            small = integers.itemsize == 1 and abs(scheme.zero_point) < 1 << 23
            shifted = np.subtract(
                integers, scheme.zero_point, dtype=np.float32 if small else np.int64
            )
            return np.asarray(shifted.astype(np.float32, copy=False) * np.float32(scheme.scale))
        shape = (-1,) + (1,) * (integers.ndim - scheme.axis - 1)
        scales, zero_points = (part.reshape(shape) for part in channels)
        values: Array = integers.astype(np.float32)
        values -= zero_points
        values *= scales
        return values
