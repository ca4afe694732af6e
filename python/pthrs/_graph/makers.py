"""The functions that make tensors when a pickle is loaded, and where they keep their arguments.

To add one, add a row to `MAKERS` and a line to `src/torch/vocabulary.rs`. The second half of this
module builds such calls as `torch.save` writes them.
"""

from collections.abc import Iterator, Mapping
from copy import copy
from typing import Literal, NamedTuple, TypeAlias

from .._base.dtypes import DTYPES
from .nodes import Call, Global, Node, called_name, global_name

Kind: TypeAlias = Literal[
    "old_view",  # A view from before torch had scalars, when no sizes meant no elements.
    "view",
    "quantized",
    "parameter",
    "variable",  # A parameter or a variable, saved as an object.
    "subclass",  # Calls another maker, and gives the result a class and attributes.
    "wrapper",  # A subclass with no storage, whose values are among its attributes.
    "sparse",
    "nested",
    "jagged",
    "meta",
    "on_device",  # A copy of a tensor or an array, on a device that has no storages.
    "storage",
    "uninitialized",
    "ndarray",
    "ndarray_from_buffer",
    "foreign_array",  # JAX's, or NumPy's as dill saves it.
    "masked_array",
]


class Maker(NamedTuple):
    """What a function makes, and the position of each argument that it takes.

    Attributes:
        storage: The storage, which the offset, the sizes and the strides follow.
        inner: The tensor that it wraps or copies.
        metadata: The dict that says whether the values are negated or conjugated.
        attributes: The state to set on the result.
        equivalent: For a function that `weights_only` refuses, one of torch's that does the same.
        equivalent_args: The arguments to give to that one.
    """

    kind: Kind
    storage: int | None = None
    inner: int | None = None
    dtype: int | None = None
    requires_grad: int | None = None
    hooks: int | None = None
    metadata: int | None = None
    attributes: int | None = None
    equivalent: str | None = None
    equivalent_args: slice = slice(None)


TENSOR_V2 = "torch._utils._rebuild_tensor_v2"
TENSOR_V3 = "torch._utils._rebuild_tensor_v3"
QUANTIZED = "torch._utils._rebuild_qtensor"
PARAMETER = "torch._utils._rebuild_parameter"
PARAMETER_WITH_STATE = "torch._utils._rebuild_parameter_with_state"
FROM_TYPE = "torch._tensor._rebuild_from_type_v2"
SPARSE = "torch._utils._rebuild_sparse_tensor"
META = "torch._utils._rebuild_meta_tensor_no_storage"
ON_DEVICE = "torch._utils._rebuild_device_tensor_from_cpu_tensor"
MASKED_ARRAY = "numpy.ma.core._mareconstruct"

_ON_DEVICE = Maker("on_device", inner=0, dtype=1, requires_grad=3)
_FROM_ARRAY = _ON_DEVICE._replace(equivalent=ON_DEVICE, equivalent_args=slice(4))
_SUBCLASS = Maker("subclass", attributes=3)

MAKERS: Mapping[str, Maker] = {
    "torch._utils._rebuild_tensor": Maker("old_view", storage=0),
    TENSOR_V2: Maker("view", storage=0, requires_grad=4, hooks=5, metadata=6),
    TENSOR_V3: Maker("view", storage=0, requires_grad=4, hooks=5, dtype=6, metadata=7),
    QUANTIZED: Maker("quantized", storage=0, requires_grad=5, hooks=6),
    PARAMETER: Maker("parameter", inner=0, requires_grad=1, hooks=2),
    PARAMETER_WITH_STATE: Maker("parameter", inner=0, requires_grad=1, hooks=2, attributes=3),
    SPARSE: Maker("sparse"),
    "torch._utils._rebuild_sparse_csr_tensor": Maker(
        "sparse", equivalent=SPARSE, equivalent_args=slice(2)
    ),
    "torch._utils._rebuild_nested_tensor": Maker("nested", inner=0),
    META: Maker("meta", dtype=0, requires_grad=3),
    "torch._utils._rebuild_wrapper_subclass": Maker("wrapper"),
    ON_DEVICE: _ON_DEVICE,
    "torch._utils._rebuild_device_tensor_from_numpy": _FROM_ARRAY,
    "torch._utils._rebuild_xla_tensor": _FROM_ARRAY,
    "torch._tensor._rebuild_from_type": _SUBCLASS,
    FROM_TYPE: _SUBCLASS,
    "torch.nested._internal.nested_tensor._rebuild_njt": Maker("jagged"),
    "torch.storage._load_from_bytes": Maker("storage"),
    "torch.autograd.variable.Variable": Maker("variable", inner=0, requires_grad=1),
    "torch.nn.parameter.Parameter": Maker("variable", inner=0, requires_grad=1),
    "torch.nn.parameter.UninitializedParameter": Maker("uninitialized"),
    "torch.nn.parameter.UninitializedBuffer": Maker("uninitialized"),
    "torch_npu.utils.storage._rebuild_npu_tensor": Maker(
        "old_view", storage=0, requires_grad=4, equivalent=TENSOR_V2, equivalent_args=slice(6)
    ),
    "fastai.torch_core._rebuild_from_type": _SUBCLASS,
    "fastai.torch_core._fa_rebuild_tensor": Maker(
        "view",
        storage=1,
        requires_grad=5,
        hooks=6,
        metadata=7,
        equivalent=TENSOR_V2,
        equivalent_args=slice(1, 8),
    ),
    "fastai.torch_core._fa_rebuild_qtensor": Maker(
        "quantized",
        storage=1,
        requires_grad=6,
        hooks=7,
        equivalent=QUANTIZED,
        equivalent_args=slice(1, 8),
    ),
    "numpy._core.multiarray._reconstruct": Maker("ndarray"),
    "numpy._core.numeric._frombuffer": Maker("ndarray_from_buffer"),
    MASKED_ARRAY: Maker("masked_array"),
    "dill._dill._create_array": Maker("foreign_array"),
    "dill.dill._create_array": Maker("foreign_array"),
    "jax._src.array._reconstruct_array": Maker("foreign_array"),
    "jax._src.device_array.reconstruct_device_array": Maker("foreign_array"),
}

#: The kinds that make an array whose values are in the pickle.
ARRAY_KINDS = ("ndarray", "ndarray_from_buffer", "foreign_array")
#: Real files wrap a tensor three or four times.
DEEPEST_WRAPPING = 32
#: No maker takes more arguments than this.
MOST_ARGUMENTS = 32


class MakerCall(NamedTuple):
    """A function that a call makes a tensor with, and its arguments.

    `maker` is `None` if the function is not in `MAKERS`.
    """

    name: str
    maker: Maker | None
    args: tuple[Node, ...]

    @property
    def kind(self) -> Kind | None:
        return self.maker.kind if self.maker else None

    def argument(self, position: int | None) -> Node:
        """Return the argument at one of the maker's positions, or `None` if there is none."""
        return self.args[position] if position is not None and position < len(self.args) else None


def is_subclass_call(call: Call) -> bool:
    """Return whether a call is `from_type(function, class, arguments, attributes)`."""
    if len(call.args) != 4 or type(call.args[2]) is not tuple:
        return False
    return MAKERS.get(called_name(call)) is _SUBCLASS


def maker_call(call: Call) -> MakerCall:
    """Return the function that makes a call's tensor, whatever class that is then given."""
    if is_subclass_call(call):
        name = global_name(call.args[0])
        return MakerCall(name, MAKERS.get(name), call.args[2])
    name = called_name(call)
    return MakerCall(name, MAKERS.get(name), call.args)


def with_arguments(call: Call, new: Mapping[int, Node]) -> Call:
    """Return a copy of a tensor's call, with other arguments for its maker at some positions."""
    args = tuple(new.get(at, arg) for at, arg in enumerate(maker_call(call).args))
    changed = copy(call)
    changed.args = (*call.args[:2], args, call.args[3]) if is_subclass_call(call) else args
    return changed


def wrapped_tensor(call: Call) -> Node:
    """Return what a parameter or a variable wraps, or `None` for any other call."""
    made = maker_call(call)
    # Before torch 0.4 the data was the first of five items in the state.
    if made.kind == "variable" and type(call.state) is tuple and len(call.state) == 5:
        return call.state[0]
    return made.argument(0) if made.kind in ("parameter", "variable") else None


def layers(node: Node) -> Iterator[Call]:
    """Yield a tensor's call, and then each call that a parameter or a variable wraps in turn."""
    for _ in range(DEEPEST_WRAPPING):
        if type(node) is not Call:
            return
        yield node
        node = wrapped_tensor(node)


def attributes_position(call: Call) -> int | None:
    """Return which of a call's arguments holds the attributes of its tensor, if any does."""
    maker = MAKERS.get(called_name(call))
    position = maker.attributes if maker else None
    if position is None or position >= len(call.args) or call.args[position] is None:
        return None
    return position


def saved_attributes(node: Node) -> Node:
    """Return the state that holds a tensor's attributes, or `None`. The outermost counts."""
    for call in layers(node):
        position = attributes_position(call)
        if position is not None:
            return call.args[position]
    return None


def as_global(name: str) -> Global:
    """Return the node for a `module.name`."""
    module, _, attribute = name.rpartition(".")
    return Global(module, attribute)


_ORDERED_DICT = Global("collections", "OrderedDict")
_HAVE_TYPED_STORAGE = frozenset(name for name, dtype in DTYPES.items() if dtype.storage)
_TENSOR_V2 = as_global(TENSOR_V2)
_TENSOR_V3 = as_global(TENSOR_V3)
_PARAMETER = as_global(PARAMETER)


def no_hooks() -> Call:
    """Return an empty table of hooks. Each tensor needs its own, or they would share hooks."""
    return Call(_ORDERED_DICT, ())


def saved_view(
    storage: Call,
    dtype: str,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool = False,
) -> Call:
    """Return the call that makes a tensor of a storage."""
    args = (storage, offset, shape, strides, requires_grad, no_hooks())
    if dtype in _HAVE_TYPED_STORAGE:
        return Call(_TENSOR_V2, args)
    return Call(_TENSOR_V3, (*args, Global("torch", dtype)))


def saved_meta(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Call:
    """Return the call that makes a tensor with no values."""
    return Call(as_global(META), (Global("torch", dtype), shape, strides, False))


def saved_parameter(tensor: Node, requires_grad: bool) -> Call:
    """Return the call that makes a parameter of a tensor."""
    return Call(_PARAMETER, (tensor, requires_grad, no_hooks()))


def saved_size(shape: tuple[int, ...]) -> Call:
    """Return the call that makes a `torch.Size`."""
    return Call(Global("torch", "Size"), (shape,))


def saved_layout(layout: str) -> Call:
    """Return the call that gives a layout such as `sparse_coo`."""
    return Call(Global("torch.serialization", "_get_layout"), (f"torch.{layout}",))


def saved_sparse(layout: str, parts: tuple[Node, ...], shape: tuple[int, ...]) -> Call:
    """Return the call that makes a sparse tensor of its indices and values."""
    return Call(as_global(SPARSE), (saved_layout(layout), (*parts, saved_size(shape))))
