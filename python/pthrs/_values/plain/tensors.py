"""Tensors of every class and maker, as calls of the functions that `weights_only` accepts."""

from operator import is_

from ..._base.errors import CorruptCheckpointError
from ..._base.limits import Cost
from ..._base.weights_only import is_allowed
from ..._graph import makers
from ..._graph.edit import flatten
from ..._graph.makers import MAKERS, MOST_ARGUMENTS, as_global
from ..._graph.nodes import Call, Dict, Global, Node, Sparse, called_name, meaning, pairs
from ..._table.records import Problem
from ..traits import traits
from .conversion import Conversion, Rule, class_name, collections_dict, dotted_name
from .objects import attributes


def _call_like(original: Call, function: Node, args: tuple[Node, ...]) -> Call:
    """Return another call that stands for the same tensor."""
    call = Call(function, args)
    call.meaning = original.meaning
    return call


def _no_hooks() -> Call:
    return collections_dict("OrderedDict", [])


def is_empty_nested_tensor(call: Call) -> bool:
    """Return whether it is a nested tensor with no components, which has no slot."""
    return type(call.meaning) is list and makers.maker_call(call).kind == "nested"


def detached(conversion: Conversion, node: Node) -> Node:
    """Return a tensor as `state_dict()` gives it: no parameter, with no attributes or gradient."""
    while type(node) is Call and conversion.is_tensor(node) and node.args:
        conversion.charge(1, Cost.CALL)
        if makers.is_subclass_call(node):
            node = _call_like(node, node.args[0], node.args[2])
        elif (inner := makers.wrapped_tensor(node)) is not None:
            node = inner
        else:
            maker = MAKERS.get(called_name(node))
            if maker is None or maker.requires_grad is None or len(node.args) > MOST_ARGUMENTS:
                return node
            cleared: dict[int, Node] = {maker.requires_grad: False}
            if maker.hooks is not None:
                cleared[maker.hooks] = _no_hooks()
            return makers.with_arguments(node, cleared)
    return node


def convert_tensor(conversion: Conversion, call: Call) -> Rule:
    """The rule for a call that stands for a tensor or a storage."""
    slot = conversion.graph.slot(call)
    problem = _problem(conversion, slot)
    if not conversion.for_torch or (problem and problem.kind != "valueless"):
        # Whoever reads a tensor with a problem says what is wrong with it.
        return call.meaning
    if call.function is None or (slot is not None and conversion.graph.storages[slot]):
        return call
    if len(call.args) > MOST_ARGUMENTS:
        raise CorruptCheckpointError("its pickle gives a tensor more arguments than any takes")
    if makers.is_subclass_call(call):
        return (yield from _convert_subclass(conversion, call))

    name, maker, args = makers.maker_call(call)
    if maker and maker.kind == "variable":
        return (yield from _convert_variable(conversion, call))
    if maker and maker.equivalent:
        conversion.note_change(name, "torch's own tensor")
        equivalent_args = args[maker.equivalent_args]
        return (yield from _convert_arguments(conversion, call, maker.equivalent, equivalent_args))
    if maker and is_allowed(name):
        return (yield from _convert_arguments(conversion, call, name, args))
    if problem:
        conversion.note_change(class_name(call), "None")
        return None
    if not name.startswith("torch."):
        array_class = "jax.Array" if name.startswith("jax.") else "numpy.ndarray"
        conversion.note_change(array_class, "tensor")
    return call.meaning


def _problem(conversion: Conversion, slot: int | None) -> Problem | None:
    tensors = conversion.graph.tensors
    return tensors.tensor(slot).problem if slot is not None and tensors.special[slot] else None


def _convert_arguments(
    conversion: Conversion, call: Call, name: str, saved: tuple[Node, ...]
) -> Rule:
    """The rule for a call of one of torch's own makers, with plain arguments and no hooks."""
    maker = MAKERS[name]
    args = list(saved)
    if maker.hooks is not None and maker.hooks < len(args):
        hooks = meaning(args[maker.hooks])
        if type(hooks) is Dict and hooks.entries:
            conversion.note_loss("tensors' backward hooks")
            args[maker.hooks] = _no_hooks()
    if maker.kind == "parameter" and maker.attributes is not None and maker.attributes < len(args):
        args[maker.attributes] = _tensor_attributes(conversion, args[maker.attributes])
    if type(call.meaning) is Sparse and type(args[0]) is Global:
        args[0] = makers.saved_layout(args[0].name)
    plain_args = yield tuple(args)
    if maker.kind == "parameter" and plain_args[0] is None:
        return None
    is_same_function = name == str(call.function) and len(plain_args) == len(call.args)
    was_changed_later = call.items or call.entries or call.states
    if is_same_function and not was_changed_later and all(map(is_, plain_args, call.args)):
        return call
    return _call_like(call, as_global(name), plain_args)


def _tensor_attributes(conversion: Conversion, state: Node) -> Dict:
    """`mark_dynamic` leaves a set of objects on a tensor, and fails on one that was made plain."""
    fields = attributes(conversion, [state])
    if "_dynamo_dynamic_range" not in fields.entries[::2]:
        return fields
    conversion.note_loss("tensors' hints for torch.compile")
    kept = (pair for pair in pairs(fields.entries) if not pair[0].startswith("_dynamo_"))
    return Dict(flatten(kept))


def _convert_subclass(conversion: Conversion, call: Call) -> Rule:
    function, subclass, args, state = call.args
    name = dotted_name(subclass)
    if not (is_allowed(name) and name.endswith((".Tensor", ".NestedTensor"))):
        conversion.note_change(name or "a tensor subclass", "tensor")
        subclass = Global("torch", "Tensor")
    inner = yield _call_like(call, function, args)
    fields = yield _tensor_attributes(conversion, state)
    if not fields.entries:
        return inner
    if type(inner) is not Call:
        conversion.note_loss(f"the attributes of a {dotted_name(subclass)}")
        return inner
    args = (inner.function, subclass, inner.args, fields)
    return _call_like(call, as_global(makers.FROM_TYPE), args)


def _convert_variable(conversion: Conversion, call: Call) -> Rule:
    """Before torch 0.4, parameters and variables were saved as objects."""
    saved = traits(call)
    data = yield makers.wrapped_tensor(call)
    if type(call.state) is tuple and len(call.state) == 5 and conversion.is_tensor(call.state[1]):
        conversion.note_loss("variables' gradients")
    if saved.kind != "parameter":
        conversion.note_change(class_name(call), "tensor")
        return data
    return _call_like(call, as_global(makers.PARAMETER), (data, saved.requires_grad, _no_hooks()))
