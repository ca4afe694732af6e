"""What the calls that made a tensor say of it, beyond its values."""

from typing import Literal, NamedTuple, TypeAlias

from .._graph.nodes import Call, Global, Node, meaning, modern_name

Kind: TypeAlias = Literal["tensor", "parameter", "storage", "ndarray"]

# Real files wrap a tensor three or four times.
_DEEPEST_WRAPPING = 32
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_VARIABLES = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
_SUBCLASSES = (
    "torch._tensor._rebuild_from_type",
    "torch._tensor._rebuild_from_type_v2",
    "fastai.torch_core._rebuild_from_type",
)
_ARRAY_MODULES = ("numpy.", "dill.", "jax.")
#: Which argument is `requires_grad`.
_REQUIRES_GRAD = {
    "torch._utils._rebuild_tensor_v2": 4,
    "torch._utils._rebuild_tensor_v3": 4,
    "torch._utils._rebuild_meta_tensor_no_storage": 3,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": 3,
    "torch._utils._rebuild_device_tensor_from_numpy": 3,
    "torch._utils._rebuild_xla_tensor": 3,
    "torch_npu.utils.storage._rebuild_npu_tensor": 4,
    "fastai.torch_core._fa_rebuild_tensor": 5,
}


class Traits(NamedTuple):
    kind: Kind = "tensor"
    requires_grad: bool = False
    #: Its attributes: each a dict, or a dict and slots. Later ones replace earlier.
    states: tuple[Node, ...] = ()
    #: The arguments of the innermost call.
    args: tuple[Node, ...] = ()


def function_name(function: Node) -> str:
    """A global's `module.name` as it is spelt today, or nothing."""
    function = meaning(function)
    return modern_name(function) if type(function) is Global else ""


def _argument(args: tuple[Node, ...], at: int) -> Node:
    return args[at] if at < len(args) else None


def _is_on(flag: Node) -> bool:
    return type(flag) in (bool, int) and bool(flag)


def traits(node: Node) -> Traits:
    """Of a node that stands for a tensor, dense or not. A bare leaf has none."""
    kind: Kind = "tensor"
    flag: bool | None = None
    states: tuple[Node, ...] = ()
    name, args = "", ()
    for _ in range(_DEEPEST_WRAPPING):
        if type(node) is not Call:
            break
        name, args = function_name(node.function), node.args
        if node.function is None:
            # The TAR format has ids for tensors too, which only their slots tell apart.
            return Traits("storage" if args and type(args[0]) is tuple else kind, bool(flag))
        if name in _SUBCLASSES and len(args) == 4 and type(args[2]) is tuple:
            name, args, states = function_name(args[0]), args[2], (args[3], *states)
        if name in _PARAMETERS:
            own, states = _argument(args, 1), (_argument(args, 3), *states)
        elif name == "torch._utils._rebuild_nested_tensor":
            node = _argument(args, 0)
            continue
        elif name in _VARIABLES:
            own, args = _variable(name, args, node.state)
        else:
            break
        kind = kind if name.endswith("Variable") else "parameter"
        flag, node = _is_on(own) if flag is None else flag, _argument(args, 0)
    if name.startswith(_ARRAY_MODULES) and kind == "tensor":
        kind = "ndarray"
    elif name == "torch.storage._load_from_bytes" or name.endswith("Storage"):
        kind = "storage"
    if flag is None:
        flag = name in _REQUIRES_GRAD and _is_on(_argument(args, _REQUIRES_GRAD[name]))
    return Traits(kind, flag, tuple(state for state in states if state is not None), args)


def _variable(name: str, args: tuple[Node, ...], state: Node) -> tuple[Node, tuple[Node, ...]]:
    """`requires_grad`, and the arguments that start with the data, as torch 0.x saved those."""
    if type(state) is tuple and len(state) == 5:
        return state[3], state
    if type(state) is tuple and len(state) == 3:
        return state[0], args
    return args[1] if len(args) > 1 else name.endswith("Parameter"), args
