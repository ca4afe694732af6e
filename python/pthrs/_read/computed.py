"""Tensors whose values are computed from what is stored: quantized, negated, conjugated, cast.

`staging` cuts them into steps. This module says what a step must read, and does its arithmetic.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._backends.protocol import Backend
from .._base.dtypes import CODES, DTYPES, Array, carrier, component_width
from .._base.errors import UnsupportedError
from .._io.sources import BufferSource
from .._table.columns import of_buffer
from .._table.plan import UNCHECKED, Plan, can_convert
from .._table.records import PerChannel, PerTensor, Tensor, View, row_major
from .._table.slices import Box

# A float32 holds every integer below this, and the difference between any two of them.
_EXACT_IN_FLOAT32 = 1 << 23


class Step(NamedTuple):
    """A box of a tensor, whose values are to be computed or whose scheme is to be gathered."""

    tensor: Tensor
    box: Box
    #: The dtype of the output's array.
    target: str
    #: Where the values go in the output. `None` if the step gathers the output's `Scheme`.
    place: tuple[slice, ...] | None
    #: For a scheme, the output's axis that has a scale for each position, if one does.
    axis: int | None = None
    #: For a scheme, whether earlier steps have gathered that of the channels before these.
    follows: bool = False


class Ingredient(NamedTuple):
    """A view that a step needs, and the dtype to read it as."""

    view: View
    dtype: str


class Scheme(NamedTuple):
    """How an output's integers map to values: by a scale and a zero point, or by arrays of them."""

    scale: Any
    zero_point: Any
    axis: int | None


def is_direct(tensor: Tensor, target: str) -> bool:
    """Return whether an engine can produce the result straight from the tensor's view."""
    assert tensor.view is not None
    if tensor.recipe or tensor.conjugate or tensor.negative:
        return False
    if not can_convert(tensor.view.dtype, target):
        return False
    if tensor.quantization:
        return target == tensor.view.dtype and DTYPES[tensor.dtype].packing == 1
    return tensor.value_dtype() == tensor.view.dtype


def ingredients(step: Step) -> list[Ingredient]:
    """Return what a step must read: its stored elements, and then its scales and zero points."""
    tensor = step.tensor
    view = tensor.view
    assert view is not None
    if tensor.recipe:
        return list(map(Ingredient._make, tensor.recipe.ingredients(step.box)))
    if step.place is None:
        return _channel_ingredients(tensor, step.box)
    packing = DTYPES[tensor.dtype].packing
    if tensor.quantization and packing > 1:
        run = _packed_run(tensor, step.box)
        elements = view.crop([range(run.lowest // packing, run.highest // packing + 1)])
    else:
        elements = view.crop(step.box)
    needed = [Ingredient(elements, view.dtype)]
    if DTYPES[step.target].kind != "integer":
        needed += _channel_ingredients(tensor, step.box)
    return needed


def _channel_ingredients(tensor: Tensor, box: Box) -> list[Ingredient]:
    """Return the scales and zero points for a box, if it has one of each for every channel."""
    scheme = tensor.quantization
    if not isinstance(scheme, PerChannel):
        return []
    scales = scheme.scales.crop([box[scheme.axis]])
    zero_points = scheme.zero_points.crop([box[scheme.axis]])
    # These are the two forms that torch has.
    if DTYPES[zero_points.dtype].kind == "integer":
        return [Ingredient(scales, "float64"), Ingredient(zero_points, zero_points.dtype)]
    return [Ingredient(scales, "float32"), Ingredient(zero_points, "float32")]


def scheme_of(step: Step, arrays: list[Array], earlier: Scheme | None) -> Scheme:
    """Return an output's scheme so far, given the ingredients of a step that has no place."""
    scheme = step.tensor.quantization
    if isinstance(scheme, PerTensor):
        return Scheme(scheme.scale, scheme.zero_point, step.axis)
    # Copies, since the ingredients' memory is used again.
    scales, zero_points = (array.copy() for array in arrays)
    if earlier and step.follows:
        scales = np.append(earlier.scale, scales)
        zero_points = np.append(earlier.zero_point, zero_points)
    return Scheme(scales, zero_points, step.axis)


def compute(backend: Backend, step: Step, arrays: list[Array], output: Array) -> bool:
    """Fill a step's place in its output from its ingredients, which this may change.

    Returns whether a finite value was too large for the output's dtype.
    """
    tensor = step.tensor
    assert tensor.view is not None
    assert step.place is not None
    place: Any = (*step.place, ...)
    # Only axes of length 1 come or go, so this is a view.
    out = output[place].reshape(tuple(map(len, step.box)))
    values = arrays[0]
    dtype = tensor.view.dtype
    if tensor.recipe:
        convert = partial(assign, backend)
        values, dtype = tensor.recipe.compute(step.box, arrays, step.target, convert)
    elif tensor.quantization:
        if DTYPES[tensor.dtype].packing > 1:
            values = _unpack(tensor, step.box, values)
        if step.target == "float32":
            _dequantize(tensor.quantization, values, arrays[1:], out.view(np.float32))
            return False
        if DTYPES[step.target].kind != "integer":
            integers = values
            values = np.empty(integers.shape, np.float32)
            dtype = "float32"
            _dequantize(tensor.quantization, integers, arrays[1:], values)
    else:
        _flip_signs(values, dtype, negative=tensor.negative, conjugate=tensor.conjugate)
        declared = tensor.value_dtype()
        if declared != dtype:
            values = _converted(backend, values, dtype, declared)
            dtype = declared
    return assign(backend, values, dtype, step.target, out)


# Converting arrays in memory


def assign(backend: Backend, values: Array, dtype: str, target: str, out: Array) -> bool:
    """Convert an array in memory into `out`, as an engine would where it can.

    Both arrays may hold only the bits of their dtypes. Returns whether a finite value became
    infinite.

    Raises:
        UnsupportedError: The target cannot hold such values at all.
    """
    if dtype == target:
        out.view(values.dtype)[...] = values
        return False
    if can_convert(dtype, target):
        return _assign_by_engine(backend, values, dtype, target, out)
    wider = DTYPES[dtype].default
    if wider != dtype:
        values = _converted(backend, values, dtype, wider)
    to_complex = DTYPES[target].kind == "complex"
    if DTYPES[target].carrier != target or (values.dtype.kind == "c" and not to_complex):
        raise UnsupportedError(f"{dtype} cannot be converted to {target}")
    with np.errstate(all="ignore"):
        converted = values.astype(target)
        if not to_complex and not np.array_equal(converted, values):
            raise UnsupportedError(f"its {dtype} values do not all fit {target}")
    out.view(target)[...] = converted
    return to_complex and _complex_overflowed(values, converted)


def _complex_overflowed(values: Array, converted: Array) -> bool:
    real = np.isinf(converted.real) & np.isfinite(values.real)
    imaginary = np.isinf(converted.imag) & np.isfinite(values.imag)
    return bool((real | imaginary).any())


def _converted(backend: Backend, values: Array, dtype: str, target: str) -> Array:
    converted = np.empty(values.shape, carrier(target))
    assign(backend, values, dtype, target, converted)
    return converted


def _assign_by_engine(backend: Backend, values: Array, dtype: str, target: str, out: Array) -> bool:
    """Have the engine read an array as if it were a file."""
    source = BufferSource(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
    copies = of_buffer(source, dtype, out.shape)
    outputs = np.array([[CODES[target], out.ndim, *(out.shape or (1,))]], np.int64).T
    plan = Plan(outputs, [], copies, np.zeros(1, np.int64), np.full(1, UNCHECKED, np.int64))
    return bool(backend.execute(plan, 0, 1, [out], None, 1, None).overflowed)


# torch's encodings


def _flip_signs(values: Array, dtype: str, *, negative: bool, conjugate: bool) -> None:
    """Apply in place the flags by which torch negates or conjugates a view lazily."""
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


class _PackedRun(NamedTuple):
    """Where a box's elements lie among all of a packed tensor's, in row-major order."""

    first: int
    lowest: int
    highest: int


def _packed_run(tensor: Tensor, box: Box) -> _PackedRun:
    axes = list(zip(box, row_major(tensor.shape), strict=True))
    return _PackedRun(
        first=sum(span[0] * stride for span, stride in axes),
        lowest=sum(min(span[0], span[-1]) * stride for span, stride in axes),
        highest=sum(max(span[0], span[-1]) * stride for span, stride in axes),
    )


def _unpack(tensor: Tensor, box: Box, packed: Array) -> Array:
    """Return a box's integers, from the bytes that hold its `_packed_run`, low bits first."""
    packing = DTYPES[tensor.dtype].packing
    bits = 8 // packing
    values = packed[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)
    values &= np.uint8((1 << bits) - 1)
    run = _packed_run(tensor, box)
    skipped = run.first - run.lowest + run.lowest % packing
    strides = [
        span.step * stride if len(span) > 1 else 0
        for span, stride in zip(box, row_major(tensor.shape), strict=True)
    ]
    return np.ndarray(tuple(map(len, box)), np.uint8, values, skipped, strides)


def _dequantize(
    scheme: PerTensor | PerChannel, integers: Array, factors: list[Array], out: Array
) -> None:
    """Fill a float32 array in the steps and precisions of torch's `dequantize`, so as it rounds."""
    with np.errstate(all="ignore"):
        if isinstance(scheme, PerChannel):
            shape = (-1,) + (1,) * (integers.ndim - scheme.axis - 1)
            scales, zero_points = factors
            # torch multiplies in float64, but that rounds alike where the scales fit a float32.
            narrow_scales = scales.astype(np.float32)
            if np.array_equal(narrow_scales, scales):
                scales = narrow_scales
            out[...] = integers
            out -= zero_points.astype(np.float32).reshape(shape)
            out *= scales.reshape(shape)
            return
        if integers.itemsize == 1 and abs(scheme.zero_point) < _EXACT_IN_FLOAT32:
            out[...] = integers
            out -= np.float32(scheme.zero_point)
        else:
            out[...] = np.subtract(integers, scheme.zero_point, dtype=np.int64)
        out *= np.float32(scheme.scale)
