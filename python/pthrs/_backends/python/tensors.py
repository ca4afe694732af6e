"""torch's functions that rebuild tensors, a handler for each."""

from __future__ import annotations

import math
from functools import partial

from ..._base.dtypes import DTYPES
from ..._base.errors import CorruptCheckpointError, UnsupportedError, quote
from ..._graph.nodes import Call, Node, Sparse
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
from .interpreter import Handler, Interpreter, expect, integer, qualified, text_of
from .layout import embedded_storage
from .storages import META, class_dtype, listed, whole_storage

Args = tuple[Node, ...]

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


def _storage_argument(words: Interpreter, node: Node) -> Tensor:
    storage = words.tensor(node)
    expect(storage.problem is not None or storage.identity in words.storages, "a storage")
    return storage


def strided(
    words: Interpreter, storage: Tensor, dtype: str, offset: int, shape: Shape, strides: Shape
) -> Tensor:
    """A view of a storage. A fault in the storage or the bounds becomes its problem."""
    check_shape(shape, strides)
    tensor = Tensor(words.identity(), dtype, shape, strides, storage.device, None, storage.problem)
    if storage.view is None:
        return tensor
    try:
        return tensor._replace(view=checked_view(storage.view, dtype, offset, shape, strides))
    except CorruptCheckpointError as error:
        return tensor._replace(problem=Problem.of(error))


def strided_v1(
    words: Interpreter, storage: Tensor, offset: int, shape: Shape, strides: Shape
) -> Tensor:
    """Before torch had scalars, no axes meant no elements."""
    if not shape and not strides and storage.shape == (0,):
        shape, strides = (0,), (1,)
    return strided(words, storage, storage.dtype, offset, shape, strides)


def _base(words: Interpreter, args: Args, count: int) -> tuple[Tensor, int, Shape, Shape]:
    expect(len(args) >= count, f"{count} arguments")
    storage = _storage_argument(words, args[0])
    return storage, integer(args[1]), words.sizes(args[2]), words.sizes(args[3])


def _with_metadata(words: Interpreter, tensor: Tensor, metadata: Args) -> Tensor:
    if not metadata or metadata[0] is None:
        return tensor
    flags = {name for name, value in words.fields(metadata[0]).items() if value is not False}
    if flags - {"conj", "neg"}:
        raise UnsupportedError("it has metadata that may change its values")
    return tensor._replace(conjugate="conj" in flags, negative="neg" in flags)


def _rebuild_v1(words: Interpreter, call: Call, args: Args) -> Node:
    return strided_v1(words, *_base(words, args, 4))


def _rebuild_v2(words: Interpreter, call: Call, args: Args) -> Node:
    storage, offset, shape, strides = _base(words, args, 4)
    tensor = strided(words, storage, storage.dtype, offset, shape, strides)
    return _with_metadata(words, tensor, args[6:7])


def _rebuild_v3(words: Interpreter, call: Call, args: Args) -> Node:
    storage, offset, shape, strides = _base(words, args, 7)
    tensor = strided(words, storage, words.dtype(args[6]), offset, shape, strides)
    return _with_metadata(words, tensor, args[7:8])


def _wrapped(words: Interpreter, call: Call, args: Args) -> Node:
    """A parameter is the tensor, of whatever kind, that it wraps."""
    expect(len(args) >= 1, "a tensor")
    inner = words.resolve(args[0])
    expect(type(inner) in (Tensor, Sparse, Call), "a tensor")
    return inner


def _attributed(words: Interpreter, tensor: Node, state: Node) -> Node:
    """Note a tensor's attributes, which may hold further tensors."""
    # A jagged tensor's attributes are its own values and offsets again.
    wanted = not tensor.ragged if type(tensor) is Tensor else type(tensor) is Sparse
    if wanted and state is not None:
        words.attributes[id(tensor)] = state
    return tensor


def _with_state(words: Interpreter, call: Call, args: Args) -> Node:
    return _attributed(words, _wrapped(words, call, args), args[3] if len(args) > 3 else None)


def _variable(words: Interpreter, call: Call, args: Args) -> Node:
    state = call.state
    return _wrapped(words, call, state if type(state) is tuple and len(state) == 5 else args)


def _from_type(words: Interpreter, call: Call, args: Args) -> Node:
    """`function(*arguments)` as a subclass. A wrapper subclass has its values in its state."""
    expect(len(args) == 4 and type(args[2]) is tuple, "a function, a class, arguments and state")
    function, kind, arguments, state = args
    if qualified(words.resolve(function)) == "torch._utils._rebuild_wrapper_subclass":
        wrapper = _wrapper(words, call, (kind,))
        wrapper.state = state
        return wrapper
    handler = words.tensor_handler(function)
    if handler is None:
        return call
    expect(handler is not _from_type, "a plain tensor")
    return _attributed(words, handler(words, call, arguments), state)


def _wrapper(words: Interpreter, call: Call, args: Args) -> Node:
    expect(len(args) >= 1, "a class")
    return words.restated(call, args[0], ())


def _on_device(words: Interpreter, call: Call, args: Args) -> Node:
    """A tensor or array saved from a device with no storages, to be cast to its dtype."""
    expect(len(args) >= 3, "data, a dtype and a device")
    tensor, dtype = words.tensor(args[0]), words.dtype(args[1])
    expect(not tensor.quantization and not tensor.ragged, "a plain tensor")
    return tensor._replace(identity=words.identity(), dtype=dtype, device=text_of(args[2]) or "cpu")


def _meta(words: Interpreter, call: Call, args: Args) -> Node:
    expect(len(args) >= 3, "a dtype, sizes and strides")
    dtype, shape, strides = words.dtype(args[0]), words.sizes(args[1]), words.sizes(args[2])
    check_shape(shape, strides)
    return Tensor(words.identity(), dtype, shape, strides, "meta", None, META)


def _uninitialized(words: Interpreter, call: Call, args: Args) -> Node:
    problem = Problem("valueless", "it is uninitialized: its lazy module was saved before use")
    return broken(words.identity(), problem)


def _quantized(words: Interpreter, call: Call, args: Args) -> Node:
    storage, offset, shape, strides = _base(words, args, 5)
    if storage.problem:
        return strided(words, storage, storage.dtype, offset, shape, strides)
    dtype = DTYPES[storage.dtype]
    expect(dtype.kind == "quantized", "a quantized storage")
    if dtype.packing == 1:
        tensor = strided(words, storage, dtype.name, offset, shape, strides)
    else:
        check_shape(shape, strides)
        steps = zip(shape, strides, row_major(shape), strict=True)
        if offset or (0 not in shape and any(n > 1 and got != want for n, got, want in steps)):
            raise UnsupportedError(f"it is a view of a {dtype.name} tensor, which torch misreads")
        packed = strided(
            words, storage, dtype.name, 0, (-(-math.prod(shape) // dtype.packing),), (1,)
        )
        tensor = packed._replace(shape=shape, strides=strides)
    return tensor._replace(quantization=_quantization(words, args[4], shape))


def _quantization(words: Interpreter, node: Node, shape: Shape) -> PerTensor | PerChannel:
    fields = words.sequence(node)
    expect(len(fields) >= 3, "quantization parameters")
    scheme = qualified(words.resolve(fields[0]))
    if scheme == "torch.per_tensor_affine":
        scale = fields[1] if type(fields[1]) is float else float(integer(fields[1]))
        return PerTensor(scale, integer(fields[2]))
    if scheme not in ("torch.per_channel_affine", "torch.per_channel_affine_float_qparams"):
        raise UnsupportedError(f"its quantization scheme {quote(scheme)} is unknown")
    expect(len(fields) == 4 and 0 <= integer(fields[3]) < len(shape), "a channel axis")

    def channels(node: Node, listed_dtype: str) -> View:
        if type(given := words.resolve(node)) is list:
            view = listed(words, given, listed_dtype)
        else:
            view = words.plain_view(node)
        real = DTYPES[view.dtype].kind in ("float", "integer")
        expect(real and view.shape == (shape[fields[3]],), "a number for each channel")
        return view

    return PerChannel(channels(fields[1], "float64"), channels(fields[2], "int64"), fields[3])


def _sparse(words: Interpreter, call: Call, args: Args) -> Node:
    expect(len(args) >= 2, "a layout and data")
    if type(args[0]) is int:  # TorchScript: layout, size, requires_grad, parts
        layout = _SCRIPT_LAYOUTS.get(args[0], "")
    else:
        given = words.resolve(args[0])
        named = type(given) is Call and len(given.args) == 1 and text_of(given.args[0])
        layout = (named or qualified(given)).removeprefix("torch.")
    if layout not in _SPARSE_PARTS:
        raise UnsupportedError(f"its sparse layout {quote(layout)} is unknown")
    names = _SPARSE_PARTS[layout]
    count = len(names)
    data = (*args[3 : 3 + count], args[1]) if type(args[0]) is int else words.sequence(args[1])
    expect(len(data) > count, "indices, values and a size")
    parts = tuple((name, words.tensor(part)) for name, part in zip(names, data, strict=False))
    shape = words.sizes(data[count])
    expect(all(length >= 0 for length in shape), "sizes")
    return Sparse(layout, shape, parts)


def _indices(words: Interpreter, node: Node, axes: int) -> View:
    view = words.plain_view(node)
    expect(view.dtype in ("int64", "int32") and len(view.shape) == axes, "a tensor of indices")
    return view


def _ragged(words: Interpreter, values: Node, ragged: Nested | Jagged) -> Tensor:
    tensor = words.tensor(values)
    expect(not tensor.quantization and not tensor.ragged, "a plain tensor")
    return tensor._replace(identity=words.identity(), ragged=None if tensor.problem else ragged)


def _nested(words: Interpreter, call: Call, args: Args) -> Node:
    expect(len(args) == 4, "a buffer, sizes, strides and offsets")
    offsets = _indices(words, args[3], 1)
    if offsets.shape == (0,):  # With no components, torch saves placeholders for the sizes.
        return []
    sizes, strides = _indices(words, args[1], 2), _indices(words, args[2], 2)
    return _ragged(words, args[0], Nested(sizes, strides, offsets))


def _jagged(words: Interpreter, call: Call, args: Args) -> Node:
    expect(len(args) == 1, "a dict")
    fields = words.fields(args[0])
    offsets = _indices(words, fields.get("offsets"), 1)
    lengths = None if fields.get("lengths") is None else _indices(words, fields["lengths"], 1)
    axis = integer(fields.get("_ragged_idx", 1))
    expect(axis >= 1, "a ragged axis")
    return _ragged(words, fields.get("values"), Jagged(offsets, lengths, axis - 1))


def _old_storage(dtype: str, words: Interpreter, call: Call, args: Args) -> Node:
    expect(len(args) <= 1, "a list")
    return whole_storage(words, listed(words, args[0] if args else [], dtype), dtype)


def _old_tensor(dtype: str, words: Interpreter, call: Call, args: Args) -> Node:
    if call.state is not None:
        state = tuple(words.copy(words.sequence(call.state)))
        if not state or state[0] is not None:
            return _rebuild_v1(words, call, state)
    expect(len(args) <= 1, "a list")
    view = listed(words, args[0] if args else [], dtype)
    return Tensor(words.identity(), dtype, view.shape, view.strides, "cpu", view)


def class_handler(name: str) -> Handler | None:
    """The handler for calling a typed storage or tensor class, as torch 0.x pickled them."""
    if dtype := class_dtype(name, "Storage"):
        return partial(_old_storage, dtype)
    if dtype := class_dtype(name, "Tensor"):
        return partial(_old_tensor, dtype)
    return None


HANDLERS: dict[str, Handler] = {
    "torch._utils._rebuild_tensor": _rebuild_v1,
    "torch._utils._rebuild_tensor_v2": _rebuild_v2,
    "torch._utils._rebuild_tensor_v3": _rebuild_v3,
    "torch._utils._rebuild_parameter": _wrapped,
    "torch._utils._rebuild_parameter_with_state": _with_state,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_sparse_csr_tensor": _sparse,
    "torch._utils._rebuild_nested_tensor": _nested,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._utils._rebuild_wrapper_subclass": _wrapper,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _on_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _on_device,
    "torch._utils._rebuild_xla_tensor": _on_device,
    "torch._tensor._rebuild_from_type": _from_type,
    "torch._tensor._rebuild_from_type_v2": _from_type,
    "torch.nested._internal.nested_tensor._rebuild_njt": _jagged,
    "torch.storage._load_from_bytes": embedded_storage,
    "torch.autograd.variable.Variable": _variable,
    "torch.nn.parameter.Parameter": _variable,
    "torch.nn.parameter.UninitializedParameter": _uninitialized,
    "torch.nn.parameter.UninitializedBuffer": _uninitialized,
    "torch_npu.utils.storage._rebuild_npu_tensor": _rebuild_v1,
    "fastai.torch_core._rebuild_from_type": _from_type,
    "fastai.torch_core._fa_rebuild_tensor": lambda w, call, args: _rebuild_v2(w, call, args[1:8]),
    "fastai.torch_core._fa_rebuild_qtensor": lambda w, call, args: _quantized(w, call, args[1:8]),
}
