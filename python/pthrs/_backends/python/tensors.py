"""The tensors that calls stand for, with a handler for each kind of maker in `_graph/makers.py`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from ..._base.dtypes import DTYPES
from ..._base.errors import CorruptCheckpointError, UnsupportedError, quote
from ..._graph.makers import MAKERS, Kind, Maker
from ..._graph.nodes import Call, Node, Sparse, global_name
from ..._table.records import (
    Jagged,
    Nested,
    PerChannel,
    PerTensor,
    Problem,
    Shape,
    Tensor,
    View,
    broken,
    check_shape,
    checked_view,
    row_major,
)
from . import arrays
from .interpreter import Interpreter, expect, integer, text_of
from .storages import META, class_dtype, embedded_storage, view_of_list, whole_storage

Args: TypeAlias = tuple[Node, ...]
#: Takes the call that was saved, a maker, and its arguments. These are not the call's own if that
#: gives the maker's result a subclass.
_Handler: TypeAlias = Callable[[Interpreter, Call, Maker, Args], Node]

_ROW_PARTS = ("crow_indices", "col_indices", "values")
_COLUMN_PARTS = ("ccol_indices", "row_indices", "values")
_SPARSE_PARTS: dict[str, tuple[str, ...]] = {
    "sparse_coo": ("indices", "values"),
    "sparse_csr": _ROW_PARTS,
    "sparse_bsr": _ROW_PARTS,
    "sparse_csc": _COLUMN_PARTS,
    "sparse_bsc": _COLUMN_PARTS,
}
_SCRIPT_LAYOUTS = {1: "sparse_coo", 2: "sparse_csr"}


def is_maker(name: str) -> bool:
    """Return whether a call of this function or class stands for a tensor or a storage."""
    return name in MAKERS or bool(class_dtype(name, "Storage") or class_dtype(name, "Tensor"))


def make(interpreter: Interpreter, call: Call, name: str, args: Args) -> Node:
    """Return what a maker would make of these arguments."""
    maker = MAKERS.get(name)
    if maker:
        return _HANDLERS[maker.kind](interpreter, call, maker, args)
    # torch 0.x pickled storages and tensors as calls of their classes.
    if dtype := class_dtype(name, "Storage"):
        return whole_storage(interpreter, _values_in_list(interpreter, args, dtype), dtype)
    return _tensor_of_class(interpreter, call, args, class_dtype(name, "Tensor") or "")


# Views of storages


class Layout(NamedTuple):
    """Where a tensor's elements lie in a storage. The offset and the strides count elements."""

    storage: Tensor
    offset: int
    shape: Shape
    strides: Shape


def _layout(interpreter: Interpreter, args: Args, *, start: int | None, least: int = 4) -> Layout:
    """Read a layout from four arguments, of at least so many from `start` on."""
    args = args[start:]
    expect(len(args) >= least, f"{least} arguments")
    storage = interpreter.tensor(args[0])
    expect(storage.problem is not None or storage.identity in interpreter.storages, "a storage")
    return Layout(storage, integer(args[1]), interpreter.sizes(args[2]), interpreter.sizes(args[3]))


def _strided(interpreter: Interpreter, layout: Layout, dtype: str) -> Tensor:
    """Return a view of a storage. A fault in the storage or in the bounds becomes its problem."""
    storage, offset, shape, strides = layout
    check_shape(shape, strides)
    view = None
    problem = storage.problem
    if storage.view is not None:
        try:
            view = checked_view(storage.view, dtype, offset, shape, strides)
        except CorruptCheckpointError as error:
            problem = Problem.of(error)
    return Tensor(interpreter.new_identity(), dtype, shape, strides, storage.device, view, problem)


def old_strided(interpreter: Interpreter, layout: Layout) -> Tensor:
    """Return a view from before torch had scalars, when no axes meant no elements."""
    if not layout.shape and not layout.strides and layout.storage.shape == (0,):
        layout = layout._replace(shape=(0,), strides=(1,))
    return _strided(interpreter, layout, layout.storage.dtype)


def _old_view(interpreter: Interpreter, call: Call, maker: Maker, args: Args) -> Tensor:
    return old_strided(interpreter, _layout(interpreter, args, start=maker.storage))


def _view(interpreter: Interpreter, call: Call, maker: Maker, args: Args) -> Tensor:
    if maker.dtype is None:
        layout = _layout(interpreter, args, start=maker.storage)
        dtype = layout.storage.dtype
    else:
        least = maker.dtype + 1 - (maker.storage or 0)
        layout = _layout(interpreter, args, start=maker.storage, least=least)
        dtype = interpreter.dtype(args[maker.dtype])
    tensor = _strided(interpreter, layout, dtype)
    metadata = _optional(args, maker.metadata)
    if metadata is None:
        return tensor
    flags = {name for name, value in interpreter.fields(metadata).items() if value is not False}
    if flags - {"conj", "neg"}:
        raise UnsupportedError("it has metadata that may change its values")
    return tensor._replace(conjugate="conj" in flags, negative="neg" in flags)


def _optional(args: Args, position: int | None) -> Node:
    return args[position] if position is not None and position < len(args) else None


def _quantized(interpreter: Interpreter, call: Call, maker: Maker, args: Args) -> Tensor:
    layout = _layout(interpreter, args, start=maker.storage, least=5)
    if layout.storage.problem:
        return _strided(interpreter, layout, layout.storage.dtype)
    dtype = DTYPES[layout.storage.dtype]
    expect(dtype.kind == "quantized", "a quantized storage")
    if dtype.packing == 1:
        tensor = _strided(interpreter, layout, dtype.name)
    else:
        tensor = _packed(interpreter, layout)
    parameters = args[maker.storage :][4]
    return tensor._replace(quantization=_quantization(interpreter, parameters, layout.shape))


def _packed(interpreter: Interpreter, layout: Layout) -> Tensor:
    """Return a tensor with several values in each byte. Its view is of those bytes."""
    storage, offset, shape, strides = layout
    dtype = DTYPES[storage.dtype]
    check_shape(shape, strides)
    axes = zip(shape, strides, row_major(shape), strict=True)
    is_dense = 0 in shape or all(length <= 1 or stride == dense for length, stride, dense in axes)
    if offset or not is_dense:
        raise UnsupportedError(f"it is a view of a {dtype.name} tensor, which torch misreads")
    byte_count = (math.prod(shape) + dtype.packing - 1) // dtype.packing
    as_bytes = _strided(interpreter, Layout(storage, 0, (byte_count,), (1,)), dtype.name)
    return as_bytes._replace(shape=shape, strides=strides)


def _quantization(interpreter: Interpreter, node: Node, shape: Shape) -> PerTensor | PerChannel:
    """Read `(scheme, scale, zero point)`, or `(scheme, scales, zero points, axis)`."""
    fields = interpreter.sequence(node)
    expect(len(fields) >= 3, "quantization parameters")
    scheme = interpreter.name_of(fields[0])
    if scheme == "torch.per_tensor_affine":
        scale = fields[1] if type(fields[1]) is float else float(integer(fields[1]))
        return PerTensor(scale, integer(fields[2]))
    if scheme not in ("torch.per_channel_affine", "torch.per_channel_affine_float_qparams"):
        raise UnsupportedError(f"its quantization scheme {quote(scheme)} is unknown")
    expect(len(fields) == 4 and 0 <= integer(fields[3]) < len(shape), "a channel axis")
    _, scales, zero_points, axis = fields

    def per_channel(numbers: Node, dtype_if_list: str) -> View:
        given = interpreter.resolve(numbers)
        if type(given) is list:
            view = view_of_list(interpreter, given, dtype_if_list)
        else:
            view = interpreter.plain_view(numbers)
        is_real = DTYPES[view.dtype].kind in ("float", "integer")
        expect(is_real and view.shape == (shape[axis],), "a number for each channel")
        return view

    return PerChannel(per_channel(scales, "float64"), per_channel(zero_points, "int64"), axis)


# Parameters and subclasses


def _wrapped(interpreter: Interpreter, args: Args) -> Node:
    """Return the tensor, of whatever kind, that is the first argument."""
    expect(len(args) >= 1, "a tensor")
    inner = interpreter.resolve(args[0])
    expect(type(inner) in (Tensor, Sparse, Call), "a tensor")
    return inner


def _note_attributes(interpreter: Interpreter, tensor: Node, state: Node) -> None:
    """Record a tensor's attributes, which may hold further tensors."""
    # A jagged tensor's attributes are its own values and offsets again.
    is_wanted = not tensor.ragged if type(tensor) is Tensor else type(tensor) is Sparse
    if is_wanted and state is not None:
        interpreter.attributes[id(tensor)] = state


def _parameter(interpreter: Interpreter, call: Call, maker: Maker, args: Args) -> Node:
    tensor = _wrapped(interpreter, args)
    _note_attributes(interpreter, tensor, _optional(args, maker.attributes))
    return tensor


def _variable(interpreter: Interpreter, call: Call, maker: Maker, args: Args) -> Node:
    """Before torch 0.4 the data was the first of five items in the state."""
    has_data_in_state = type(call.state) is tuple and len(call.state) == 5
    return _wrapped(interpreter, call.state if has_data_in_state else args)


def _subclass(interpreter: Interpreter, call: Call, maker: Maker, args: Args) -> Node:
    """Interpret `function(*arguments)`, given a class and attributes."""
    expect(len(args) == 4 and type(args[2]) is tuple, "a function, a class, arguments and state")
    function, subclass, arguments, state = args
    name = interpreter.name_of(function)
    kind = MAKERS[name].kind if name in MAKERS else None
    if kind == "wrapper":
        wrapper = interpreter.restated(call, subclass, ())
        wrapper.state = state
        return wrapper
    if not is_maker(name):
        return call
    expect(kind != "subclass", "a plain tensor")
    tensor = make(interpreter, call, name, arguments)
    _note_attributes(interpreter, tensor, state)
    return tensor


def _wrapper(interpreter: Interpreter, call: Call, maker: Maker, args: Args) -> Call:
    """A wrapper subclass is an object of its class, with its values in its state."""
    expect(len(args) >= 1, "a class")
    return interpreter.restated(call, args[0], ())


# Tensors with no storage of their own


def _on_device(interpreter: Interpreter, call: Call, maker: Maker, args: Args) -> Tensor:
    """Interpret a copy of a tensor or an array, which is cast to its dtype when read."""
    expect(len(args) >= 3, "data, a dtype and a device")
    tensor = interpreter.tensor(_optional(args, maker.inner))
    dtype = interpreter.dtype(_optional(args, maker.dtype))
    expect(not tensor.quantization and not tensor.ragged, "a plain tensor")
    device = text_of(args[2]) or "cpu"
    return tensor._replace(identity=interpreter.new_identity(), dtype=dtype, device=device)


def _meta(interpreter: Interpreter, call: Call, maker: Maker, args: Args) -> Tensor:
    expect(len(args) >= 3, "a dtype, sizes and strides")
    dtype = interpreter.dtype(_optional(args, maker.dtype))
    shape = interpreter.sizes(args[1])
    strides = interpreter.sizes(args[2])
    check_shape(shape, strides)
    return Tensor(interpreter.new_identity(), dtype, shape, strides, "meta", None, META)


def _uninitialized(interpreter: Interpreter, call: Call, maker: Maker, args: Args) -> Tensor:
    problem = Problem("valueless", "it is uninitialized: its lazy module was saved before use")
    return broken(interpreter.new_identity(), problem)


# Sparse and nested tensors


def _sparse(interpreter: Interpreter, call: Call, maker: Maker, args: Args) -> Sparse:
    """Interpret `(layout, (*parts, size))`, or TorchScript's `(number, size, flag, *parts)`."""
    expect(len(args) >= 2, "a layout and data")
    is_script = type(args[0]) is int
    layout = _SCRIPT_LAYOUTS.get(args[0], "") if is_script else _layout_name(interpreter, args[0])
    if layout not in _SPARSE_PARTS:
        raise UnsupportedError(f"its sparse layout {quote(layout)} is unknown")
    names = _SPARSE_PARTS[layout]
    data = (*args[3 : 3 + len(names)], args[1]) if is_script else interpreter.sequence(args[1])
    expect(len(data) > len(names), "indices, values and a size")
    parts = tuple((name, interpreter.tensor(part)) for name, part in zip(names, data, strict=False))
    shape = interpreter.sizes(data[len(names)])
    expect(all(length >= 0 for length in shape), "sizes")
    return Sparse(layout, shape, parts)


def _layout_name(interpreter: Interpreter, node: Node) -> str:
    """Read a layout, which is either a global or a call that looks one up by its name."""
    layout = interpreter.resolve(node)
    looked_up = text_of(layout.args[0]) if type(layout) is Call and len(layout.args) == 1 else None
    return (looked_up or global_name(layout)).removeprefix("torch.")


def _indices(interpreter: Interpreter, node: Node, axes: int) -> View:
    view = interpreter.plain_view(node)
    expect(view.dtype in ("int64", "int32") and len(view.shape) == axes, "a tensor of indices")
    return view


def _ragged(interpreter: Interpreter, values: Node, ragged: Nested | Jagged) -> Tensor:
    """Return a tensor of all the components' values, with how to split it."""
    tensor = interpreter.tensor(values)
    expect(not tensor.quantization and not tensor.ragged, "a plain tensor")
    identity = interpreter.new_identity()
    return tensor._replace(identity=identity, ragged=None if tensor.problem else ragged)


def _nested(interpreter: Interpreter, call: Call, maker: Maker, args: Args) -> Node:
    expect(len(args) == 4, "a buffer, sizes, strides and offsets")
    offsets = _indices(interpreter, args[3], axes=1)
    if offsets.shape == (0,):
        return []  # With no components, torch saves placeholders for the sizes.
    sizes = _indices(interpreter, args[1], axes=2)
    strides = _indices(interpreter, args[2], axes=2)
    return _ragged(interpreter, args[0], Nested(sizes, strides, offsets))


def _jagged(interpreter: Interpreter, call: Call, maker: Maker, args: Args) -> Tensor:
    expect(len(args) == 1, "a dict")
    fields = interpreter.fields(args[0])
    offsets = _indices(interpreter, fields.get("offsets"), axes=1)
    lengths = None
    if fields.get("lengths") is not None:
        lengths = _indices(interpreter, fields["lengths"], axes=1)
    axis = integer(fields.get("_ragged_idx", 1))
    expect(axis >= 1, "a ragged axis")
    return _ragged(interpreter, fields.get("values"), Jagged(offsets, lengths, axis - 1))


# The classes of torch 0.x


def _values_in_list(interpreter: Interpreter, args: Args, dtype: str) -> View:
    expect(len(args) <= 1, "a list")
    return view_of_list(interpreter, args[0] if args else [], dtype)


def _tensor_of_class(interpreter: Interpreter, call: Call, args: Args, dtype: str) -> Tensor:
    """Interpret a call such as `FloatTensor(values)`, unless its state makes it a view."""
    if call.state is not None:
        state = tuple(interpreter.copied(interpreter.sequence(call.state)))
        if not state or state[0] is not None:
            return old_strided(interpreter, _layout(interpreter, state, start=0))
    view = _values_in_list(interpreter, args, dtype)
    return Tensor(interpreter.new_identity(), dtype, view.shape, view.strides, "cpu", view)


_HANDLERS: dict[Kind, _Handler] = {
    "old_view": _old_view,
    "view": _view,
    "quantized": _quantized,
    "parameter": _parameter,
    "variable": _variable,
    "subclass": _subclass,
    "wrapper": _wrapper,
    "sparse": _sparse,
    "nested": _nested,
    "jagged": _jagged,
    "meta": _meta,
    "on_device": _on_device,
    "uninitialized": _uninitialized,
    "storage": embedded_storage,
    "ndarray": arrays.reconstructed,
    "ndarray_from_buffer": arrays.from_buffer,
    "foreign_array": arrays.foreign,
    "masked_array": arrays.masked,
}
