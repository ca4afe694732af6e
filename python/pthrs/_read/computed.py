"""Tensors whose values are computed from what is stored: quantized, negated, conjugated, cast."""

from typing import Any, NamedTuple

import numpy as np

from .._backends.protocol import Backend
from .._base.dtypes import CODES, DTYPES, FLOAT_TARGETS, Array, carrier, component_width
from .._base.errors import UnsupportedError
from .._io.sources import BufferSource
from .._table.columns import of_views
from .._table.plan import UNCHECKED, Plan
from .._table.records import PerChannel, PerTensor, Tensor, View, bare_record, row_major
from .._table.slices import Box
from .._table.vectors import vector


class Step(NamedTuple):
    """A box of a tensor to compute, and its `place` in an output of the `target` dtype.

    With no place it only gathers the scheme of an output that stays quantized along `axis`.
    If it `follows`, the output's earlier steps have gathered that of the channels before these.
    """

    tensor: Tensor
    box: Box
    target: str
    place: tuple[slice, ...] | None
    axis: int | None = None
    follows: bool = False


class Scheme(NamedTuple):
    """How an output's integers map to values: by a scale and a zero point, or by arrays of them."""

    scale: Any
    zero_point: Any
    axis: int | None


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
    return tensor.value_dtype() == tensor.view.dtype


def ingredients(step: Step) -> list[tuple[View, str]]:
    """The views to read for a step, each with the dtype to read it as."""
    tensor, box, target, place = step[:4]
    view = tensor.view
    assert view is not None
    if place is None:
        return _channels(tensor, box)
    if tensor.quantization and (packing := DTYPES[tensor.dtype].packing) > 1:
        _, low, high = _packed_run(tensor, box)
        needed = [(view.crop([range(low // packing, high // packing + 1)]), view.dtype)]
    else:
        needed = [(view.crop(box), view.dtype)]
    return needed if DTYPES[target].kind == "integer" else needed + _channels(tensor, box)


def _channels(tensor: Tensor, box: Box) -> list[tuple[View, str]]:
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


def scheme_of(step: Step, parts: list[Array], earlier: Scheme | None) -> Scheme:
    """From the arrays read for the `ingredients` of a step with no place."""
    scheme = step.tensor.quantization
    if earlier and step.follows:
        parts = list(map(np.append, earlier[:2], parts))
    scale, zero_point = scheme if isinstance(scheme, PerTensor) else parts
    return Scheme(scale, zero_point, step.axis)


def derive(backend: Backend, step: Step, parts: list[Array], output: Array) -> None:
    """Fill a step's place in its output, from the arrays read for its `ingredients`."""
    tensor, box, target, place = step[:4]
    assert tensor.view is not None
    # Only axes of length 1 come or go, so this is a view.
    out = output[(*(place or ()), ...)].reshape(tuple(map(len, box)))  # type: ignore[arg-type]
    scheme, values, dtype = tensor.quantization, parts[0], tensor.view.dtype
    if scheme:
        values = _unpack(tensor, box, values) if DTYPES[tensor.dtype].packing > 1 else values
        if DTYPES[target].kind != "integer":
            values, dtype = _dequantize(scheme, values, parts[1:]), "float32"
    else:
        _flip_signs(values, dtype, tensor.negative, tensor.conjugate)
        if (declared := tensor.value_dtype()) != dtype:
            cast = np.empty(values.shape, carrier(declared))
            assign(backend, values, dtype, declared, cast)
            values, dtype = cast, declared
    assign(backend, values, dtype, target, out)


def assign(backend: Backend, values: Array, dtype: str, target: str, out: Array) -> None:
    """Convert an array in memory into `out`, as a backend would where it can."""
    if dtype == target:
        out.view(values.dtype)[...] = values
        return
    if can_convert(dtype, target):
        source = BufferSource(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
        record = bare_record(source, b"", 0, source.size)
        copies = of_views([View(record, dtype, 0, out.shape, row_major(out.shape))])
        outputs = np.vstack([[CODES[target]], copies.ndim, copies.shape])
        plan = Plan(outputs, [], copies, vector([0]), vector([UNCHECKED]))
        backend.execute(plan, 0, 1, [out], None, 1, None)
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


def _packed_run(tensor: Tensor, box: Box) -> list[int]:
    """Where among a packed tensor's values a box has its first, its lowest and its highest."""
    steps = row_major(tensor.shape)
    ends = [(s[0] * n, *sorted((s[0] * n, s[-1] * n))) for s, n in zip(box, steps, strict=True)]
    return [sum(end[which] for end in ends) for which in range(3)]


def _box_strides(box: Box, steps: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(s.step * step if len(s) > 1 else 0 for s, step in zip(box, steps, strict=True))


def _unpack(tensor: Tensor, box: Box, packed: Array) -> Array:
    packing = DTYPES[tensor.dtype].packing
    bits = 8 // packing
    values = packed[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)
    values &= np.uint8((1 << bits) - 1)
    first, low, _ = _packed_run(tensor, box)
    skipped = first - low + low % packing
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
        shape = (-1,) + (1,) * (integers.ndim - scheme.axis - 1)
        scales, zero_points = (factor.reshape(shape) for factor in factors)
        values: Array = integers.astype(np.float32)
        np.subtract(values, zero_points, out=values, dtype=np.float32)
        values *= scales
        return values
