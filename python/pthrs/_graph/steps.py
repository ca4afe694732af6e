"""The dotted steps through a saved object. `src/names/steps.rs` has the same rules.

A tensor's name is the steps that lead to it, joined with dots. Each step also says which place
holds its value, so that an edit can change that place.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from .._base.limits import Budget
from . import makers
from .nodes import Call, Dict, Node, OldText, Set, Sparse, called_name, meaning, pairs

SCRIPT_OBJECT = "torch.ScriptObject"
COMPILED_MODULE = "torch._dynamo.eval_frame.OptimizedModule"
DTENSORS = (
    "torch.distributed.tensor.DTensor",
    "torch.distributed.tensor._api.DTensor",
    "torch.distributed._tensor.DTensor",
    "torch.distributed._tensor.api.DTensor",
)
SHARDED_TENSORS = (
    "torch.distributed._shard.sharded_tensor.api.ShardedTensor",
    "torch.distributed._shard.sharded_tensor.ShardedTensor",
    "torch.distributed._sharded_tensor.api.ShardedTensor",
    "torch.distributed._sharded_tensor.ShardedTensor",
)
#: The attributes in which a module keeps its parameters, buffers and children.
MODULE_PARTS = ("_parameters", "_buffers", "_modules")
#: The step from a `torch.compile` wrapper to the module that it wraps.
COMPILED_STEP = "_orig_mod"

# A longer integer would take too long to write in decimal.
_LONGEST_INTEGER_BITS = 2040
# A key costs one more step for each so many bytes, since it is hashed wherever it is used.
_KEY_BYTES_PER_STEP = 64

#: The part of a node that holds a value. `"attributes"` is the state of a tensor or of a container
#: such as `OrderedDict`, and `"parts"` are those of a sparse tensor. Only edits refer to `"keys"`.
Field: TypeAlias = Literal["items", "entries", "keys", "args", "state", "attributes", "parts"]
Kind: TypeAlias = Literal[
    "mapping", "sequence", "sparse", "module", "script_object", "masked_array", "dtensor", "object"
]


class Step(NamedTuple):
    """One step from a node to a value in it.

    Attributes:
        name: Its text in a dotted name, or `None` if the value stands in its parent's place.
        value: The value as it was saved. `meaning` gives what that stands for.
        holder: The node, as it was saved, that holds the value directly.
        field, position: Where in the holder it is. Among entries, a position counts pairs.
        via: The step to the holder, if that is only a part of the node that was entered, as an
            object's state and a module's `_parameters` are.
    """

    name: str | None
    value: Node
    holder: Node
    field: Field
    position: int
    via: Step | None = None

    def hops(self) -> list[Step]:
        """Return the steps of `via` and then this one, from the node that was entered."""
        return [*self.via.hops(), self] if self.via else [self]


class Contents(NamedTuple):
    """What a node holds.

    Attributes:
        steps: The steps that tensors' names take, in saved order.
        unnamed: The steps that names do not take, such as a module's other attributes.
    """

    kind: Kind
    steps: list[Step]
    unnamed: Sequence[Step] = ()


def contents(node: Node, budget: Budget | None = None) -> Contents | None:
    """Return what a container or an object holds, or `None` for a scalar, a set or a tensor.

    The budget is charged for each step, just as the crate charges it.
    """
    value = meaning(node)
    kind = type(value)
    if kind is Dict:
        return Contents("mapping", entry_steps(node, budget))
    if kind is tuple or kind is list:
        return Contents("sequence", _numbered(node, "items", value, budget))
    if kind is Call:
        return _object_contents(node, budget)
    if kind is Sparse:
        parts = enumerate(value.parts)
        return Contents("sparse", [Step(name, x, node, "parts", at) for at, (name, x) in parts])
    return None


def all_steps(node: Node, budget: Budget | None = None) -> list[Step]:
    """Return the step to every value in a node: first those that names take, then the others."""
    found = contents(node, budget)
    steps = [*found.steps, *found.unnamed] if found else []
    return steps + added_attributes(node, budget)


def added_attributes(node: Node, budget: Budget | None = None) -> list[Step]:
    """Return the steps to the attributes of a tensor, or of a container such as `OrderedDict`."""
    if type(node) is not Call or type(node.meaning) is Call:
        return []
    is_container = type(node.meaning) in (Dict, list, Set)
    state = node.state if is_container else makers.saved_attributes(node)
    if state is None:
        return []
    return attribute_steps(state, budget, Step(None, state, node, "attributes", 0)) or []


def entry_steps(node: Node, budget: Budget | None = None, via: Step | None = None) -> list[Step]:
    """Return the steps into a mapping, or to the entries that were set on an object.

    A key that repeats keeps its first place and its last value, as in a dict.
    """
    mapping = meaning(node)
    if type(mapping) not in (Dict, Call) or not mapping.entries:
        return []
    if budget:
        budget.spend(len(mapping.entries) // 2)
    steps: dict[Hashable, Step] = {}
    for position, (key, value) in enumerate(pairs(mapping.entries)):
        if type(key) is not str:
            key = meaning(key)
        if budget and (surcharge := _key_bytes(key) // _KEY_BYTES_PER_STEP):
            budget.spend(surcharge)
        if type(key) is str:
            steps[key] = Step(key, value, node, "entries", position, via)
            continue
        identity = key_identity(key, position)
        name = steps[identity].name if identity in steps else key_step(key, len(steps))
        steps[identity] = Step(name, value, node, "entries", position, via)
    return list(steps.values())


def attribute_dicts(state: Node) -> list[Dict] | None:
    """Return the dicts of a state that is a dict, or a dict and slots. For any other, `None`."""
    state = meaning(state)
    if type(state) is Dict:
        return [state]
    if type(state) is not tuple or len(state) != 2:
        return None
    attributes = meaning(state[0])
    slots = meaning(state[1])
    if type(slots) is not Dict:
        return None
    if attributes is None:
        return [slots]
    return [attributes, slots] if type(attributes) is Dict else None


def attribute_steps(
    state: Node, budget: Budget | None = None, via: Step | None = None
) -> list[Step] | None:
    """Return the steps into a state that is a dict, or a dict and slots. For any other, `None`."""
    if attribute_dicts(state) is None:
        return None
    if type(meaning(state)) is Dict:
        return entry_steps(state, budget, via)
    steps = []
    for position, part in enumerate(meaning(state)):
        steps += entry_steps(part, budget, Step(None, part, state, "items", position, via))
    return steps


def module_part(step: Step) -> str | None:
    """Return which of a module's `MODULE_PARTS` holds a step's value, if any does."""
    return step.via.name if step.via else None


def key_step(key: object, position: int) -> str:
    """Return the step in a dotted name for a mapping's key, which is at this position."""
    if type(key) is str:
        return key
    if isinstance(key, bytes):
        return key.decode("utf-8", "replace")
    if key is None or type(key) in (float, bool):
        return repr(key)
    if type(key) is int and key.bit_length() <= _LONGEST_INTEGER_BITS:
        return repr(key)
    return str(position)


def key_identity(key: Node, position: int) -> Hashable:
    """Return something that is equal for the keys that a dict would take to be one."""
    if type(key) is str or key is None:
        return key
    if type(key) is OldText:
        try:
            return key.decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            return ("text", bytes(key))
    if type(key) is bytes:
        return ("bytes", key)
    # Numbers become text, so that those chosen to collide in a hash do not.
    if type(key) is float and key == key:
        is_integer = key.is_integer() and abs(key) < 2**63
        return ("integer", str(int(key))) if is_integer else ("float", repr(key))
    if type(key) in (int, bool) and key.bit_length() <= _LONGEST_INTEGER_BITS:
        return ("integer", str(int(key)))
    return ("other", position)


def _key_bytes(key: Node) -> int:
    """Return the length by which the crate charges for a key."""
    if type(key) is str:
        return len(key) if key.isascii() else len(key.encode("utf-8", "surrogatepass"))
    if type(key) is int and not -(1 << 63) <= key < 1 << 63:
        return key.bit_length() if key.bit_length() <= _LONGEST_INTEGER_BITS else 0
    return len(key) if isinstance(key, bytes) else 0


def _numbered(
    holder: Node,
    field: Field,
    values: Sequence[Node],
    budget: Budget | None,
    *,
    first: int = 0,
    via: Step | None = None,
) -> list[Step]:
    """Return a step for each value, named by its position counted from `first`."""
    if budget and values:
        budget.spend(len(values))
    return [Step(str(first + at), value, holder, field, at, via) for at, value in enumerate(values)]


def _object_contents(node: Call, budget: Budget | None) -> Contents:
    call = node.meaning
    name = called_name(call)
    state = meaning(call.state)
    state_is_sequence = type(state) in (tuple, list)
    to_state = Step(None, call.state, node, "state", 0)

    if name == SCRIPT_OBJECT and state_is_sequence and state:
        return Contents("script_object", [Step(None, state[0], call.state, "items", 0, to_state)])
    if name == makers.MASKED_ARRAY and call.entries:
        return Contents("masked_array", entry_steps(node, budget))
    attributes = attribute_steps(call.state, budget, to_state)
    if attributes and (module := _module_contents(attributes, budget)):
        return module
    if name == COMPILED_MODULE and call.args:
        return Contents("module", [Step(COMPILED_STEP, call.args[0], node, "args", 0)])
    if name in DTENSORS and attributes is not None:
        local = [step for step in attributes if step.name == "_local_tensor"]
        others = [step for step in attributes if step.name != "_local_tensor"]
        return Contents("dtensor", local, others)

    steps = _numbered(node, "args", call.args, budget)
    steps += _numbered(node, "items", call.items, budget, first=len(call.args))
    steps += entry_steps(node, budget)
    if attributes is not None:
        steps += attributes
    elif state_is_sequence:
        steps += _numbered(call.state, "items", state, budget, via=to_state)
    elif state is not None:
        steps.append(to_state._replace(name="state"))
    return Contents("object", steps)


def _module_contents(attributes: list[Step], budget: Budget | None) -> Contents | None:
    """Return a module's contents in the order of `state_dict()`, or `None` if it is no module."""
    by_name = {step.name: step for step in attributes}
    parts = {
        name: by_name[name]
        for name in MODULE_PARTS
        if name in by_name and type(meaning(by_name[name].value)) is Dict
    }
    if "_parameters" not in parts or "_modules" not in parts:
        return None

    def members(part: str) -> list[Step]:
        return entry_steps(parts[part].value, budget, parts[part]) if part in parts else []

    transient = set(_member_names(by_name.get("_non_persistent_buffers_set"), budget))
    steps = members("_parameters")
    unnamed: list[Step] = []
    for buffer in members("_buffers"):
        if buffer.name in transient:
            unnamed.append(buffer)
        else:
            steps.append(buffer)
    for attribute in attributes:
        if called_name(meaning(attribute.value)) == SCRIPT_OBJECT:
            steps.append(attribute)
        elif attribute.name not in parts:
            unnamed.append(attribute)
    return Contents("module", steps + members("_modules"), unnamed)


def _member_names(to_set: Step | None, budget: Budget | None) -> Iterator[str | None]:
    """Yield the members of a set, each spelt as it would be as a mapping's key."""
    members = meaning(to_set.value) if to_set else None
    if type(members) is Set and members.items:
        as_keys = Dict([part for member in members.items for part in (member, None)])
        yield from (step.name for step in entry_steps(as_keys, budget))
