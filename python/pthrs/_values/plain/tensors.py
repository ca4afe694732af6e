"""Tensors of every class and maker, as calls of the functions that torch accepts."""

from collections.abc import Generator
from operator import is_
from typing import TypeAlias

from ..._base.errors import CorruptCheckpointError
from ..._base.limits import Cost
from ..._base.weights_only import is_allowed
from ..._graph.nodes import Call, Dict, Global, Node, Sparse, meaning, pairs
from ..traits import function_name, traits
from .job import Job, class_name, dotted, mapping
from .objects import attributes

#: Yields nodes, is sent each one made plain, and returns a plain node.
Rule: TypeAlias = Generator[Node, Node, Node]

_UTILS = "torch._utils."
_PARAMETERS = (_UTILS + "_rebuild_parameter", _UTILS + "_rebuild_parameter_with_state")
_VARIABLES = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
_ON_DEVICE = "_rebuild_device_tensor_from_cpu_tensor"
#: For another maker, torch's own and the arguments that it takes.
_EQUIVALENTS = {
    "torch_npu.utils.storage._rebuild_npu_tensor": ("_rebuild_tensor_v2", slice(6)),
    "fastai.torch_core._fa_rebuild_tensor": ("_rebuild_tensor_v2", slice(1, 8)),
    "fastai.torch_core._fa_rebuild_qtensor": ("_rebuild_qtensor", slice(1, 8)),
    _UTILS + "_rebuild_xla_tensor": (_ON_DEVICE, slice(4)),
    _UTILS + "_rebuild_device_tensor_from_numpy": (_ON_DEVICE, slice(4)),
    _UTILS + "_rebuild_sparse_csr_tensor": ("_rebuild_sparse_tensor", slice(2)),
}
#: Which argument is `requires_grad`. The next, in all that have one, is the hooks.
_FLAGS = {
    _UTILS + "_rebuild_tensor_v2": 4,
    _UTILS + "_rebuild_tensor_v3": 4,
    _UTILS + "_rebuild_qtensor": 5,
    _UTILS + "_rebuild_meta_tensor_no_storage": 3,
    **dict.fromkeys(_PARAMETERS, 1),
}
_FROM_TYPE = Global("torch._tensor", "_rebuild_from_type_v2")
_MOST_ARGUMENTS = 32


def _call(function: Node, args: tuple[Node, ...], like: Call) -> Call:
    made = Call(Global(*function.rsplit(".", 1)) if type(function) is str else function, args)
    made.meaning = like.meaning
    return made


def _is_subclass(call: Call) -> bool:
    named = "._rebuild_from_type" in function_name(call.function)
    return named and len(call.args) == 4 and type(call.args[2]) is tuple


def _data(call: Call) -> Node:
    """What a parameter or a variable wraps."""
    whole = function_name(call.function) in _VARIABLES and type(call.state) is tuple
    return call.state[0] if whole and len(call.state) == 5 else call.args[0]


def is_empty_nest(call: Call) -> bool:
    """Whether it is a nested tensor with no components, which has no slot."""
    return type(call.meaning) is list and function_name(call.function).startswith(_UTILS)


def detached(job: Job, node: Node) -> Node:
    """A tensor as `state_dict()` gives it: no parameter, without attributes or a gradient."""
    while type(node) is Call and job.is_tensor(node) and node.args:
        job.charge(1, Cost.CALL)
        name = function_name(node.function)
        if name in _PARAMETERS or name in _VARIABLES:
            node = _data(node)
        elif _is_subclass(node):
            node = _call(node.args[0], node.args[2], node)
        elif 0 < (at := _FLAGS.get(name, 0)) < len(node.args) <= _MOST_ARGUMENTS:
            own = False, mapping("OrderedDict", [])
            args = (*node.args[:at], *own, *node.args[at + 2 :])[: len(node.args)]
            return _call(node.function, args, node)
        else:
            break
    return node


def converted(job: Job, call: Call) -> Rule:
    """The rule for a call that stands for a tensor or a storage."""
    graph, name, args = job.graph, function_name(call.function), call.args
    slot = graph.slot(call)
    special = slot is not None and graph.tensors.special[slot]
    problem = graph.tensors.tensor(slot).problem if special and slot is not None else None
    if not job.for_torch or (problem and problem.kind != "valueless"):
        # Whoever reads it says what is wrong with it.
        return call.meaning
    if call.function is None or (slot is not None and graph.storages[slot]):
        return call
    if len(args) > _MOST_ARGUMENTS:
        raise CorruptCheckpointError("its pickle gives a tensor more arguments than any takes")
    if _is_subclass(call):
        return (yield from _subclass(job, call))
    if name in _VARIABLES:
        return (yield from _variable(job, call))
    if name in _EQUIVALENTS:
        job.changed(name, "torch's own tensor")
        name, args = _UTILS + _EQUIVALENTS[name][0], args[_EQUIVALENTS[name][1]]
    elif not (is_allowed(name) and "._rebuild_" in name):
        if problem:
            job.changed(class_name(call), "None")
            return None
        if not name.startswith("torch."):
            job.changed("jax.Array" if name.startswith("jax.") else "numpy.ndarray", "tensor")
        return call.meaning
    return (yield from _rebuilt(job, call, name, list(args)))


def _attributes(job: Job, state: Node) -> Dict:
    """`mark_dynamic` leaves a set of objects, and fails on one that was made plain."""
    saved = list(pairs((fields := attributes(job, [state])).entries))
    if all(key != "_dynamo_dynamic_range" for key, _ in saved):
        return fields
    job.lost("tensors' hints for torch.compile")
    return Dict(
        [node for pair in saved if not str(pair[0]).startswith("_dynamo_") for node in pair]
    )


def _rebuilt(job: Job, call: Call, name: str, args: list[Node]) -> Rule:
    hooks = _FLAGS.get(name, len(args)) + 1
    if hooks < len(args) and type(held := meaning(args[hooks])) is Dict and held.entries:
        job.lost("tensors' backward hooks")
        args[hooks] = mapping("OrderedDict", [])
    if name == _PARAMETERS[1] and len(args) > 3:
        args[3] = _attributes(job, args[3])
    if type(call.meaning) is Sparse and type(args[0]) is Global:
        args[0] = Call(Global("torch.serialization", "_get_layout"), (str(args[0]),))
    made = yield tuple(args)
    if name in _PARAMETERS and made[0] is None:
        return None
    same = name == str(call.function) and not (call.items or call.entries or call.states)
    if same and len(made) == len(call.args) and all(map(is_, made, call.args)):
        return call
    return _call(name, made, call)


def _subclass(job: Job, call: Call) -> Rule:
    function, kind, args, state = call.args
    if not is_allowed(name := dotted(kind)) or not name.endswith((".Tensor", ".NestedTensor")):
        job.changed(name or "a tensor subclass", "tensor")
        kind = Global("torch", "Tensor")
    inner = yield _call(function, args, call)
    fields = yield _attributes(job, state)
    if not fields.entries:
        return inner
    if type(inner) is not Call:
        job.lost(f"the attributes of a {dotted(kind)}")
        return inner
    return _call(_FROM_TYPE, (inner.function, kind, inner.args, fields), call)


def _variable(job: Job, call: Call) -> Rule:
    """Before torch 0.4, parameters and variables were saved as objects."""
    saved, data = traits(call), (yield _data(call))
    if type(call.state) is tuple and len(call.state) == 5 and job.is_tensor(call.state[1]):
        job.lost("variables' gradients")
    if saved.kind != "parameter":
        job.changed(class_name(call), "tensor")
        return data
    return _call(_PARAMETERS[0], (data, saved.requires_grad, mapping("OrderedDict", [])), call)
