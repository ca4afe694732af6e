"""Any object, as a container of what it saved. The children are still the source's."""

from collections.abc import Iterable, Sequence

from ..._base.errors import quote
from ..._base.limits import Cost
from ..._graph import nodes
from ..._graph.nodes import Call, Dict, Node, OldText, meaning, pairs
from ..builder import _plain as decoded
from ..traits import function_name
from . import keys, values
from .job import Job, mapping

_MASKED_ARRAY = "numpy.ma.core._mareconstruct"
_SCALARS = (str, bytes, OldText, int, float)


def _dicts(state: Node) -> list[Dict] | None:
    """A state that is attributes: a dict, or a dict and slots."""
    state = meaning(state)
    parts = list(map(meaning, state)) if type(state) is tuple and len(state) == 2 else [state]
    if state is None or (type(parts[-1]) is Dict and (parts[0] is None or type(parts[0]) is Dict)):
        return [part for part in parts if part is not None]
    return None


def _fields(job: Job, states: Iterable[Node]) -> tuple[dict[str, Node], list[Node]]:
    """The attributes that these states set, and the states that are something else."""
    fields, others = dict[str, Node](), list[Node]()
    for state in states:
        dicts = _dicts(state)
        job.charge(1 + sum(len(each.entries) for each in dicts or ()), 2 * Cost.STEP)
        named = [
            (decoded(key), value) for each in dicts or () for key, value in pairs(each.entries)
        ]
        if dicts is None or any(type(key) is not str for key, _ in named):
            others.append(state)
        else:
            fields.update(named)
    return fields, others


def _joined(
    job: Job, entries: list[Node], fields: dict[str, Node], others: list[Node]
) -> list[Node]:
    """Entries, then attributes, then other states, of which none replaces an earlier one."""
    rows = [*fields.items(), *(("state", state) for state in others)]
    if not (entries or others):
        return [part for row in rows for part in row]
    # A dict with access by attribute may save each of its values as both.
    held = {key: value for key, value in pairs([*map(decoded, entries)]) if type(key) is str}
    rows = [(key, value) for key, value in rows if key not in held or not _same(held[key], value)]
    names = [*held, *(key for key, _ in rows)]
    names = keys.distinct(job, names, [at >= len(held) for at in range(len(names))]) or []
    own = zip(names[len(held) :], rows, strict=True)
    return [*entries, *(part for name, (_, value) in own for part in (name, value))]


def _same(one: Node, other: Node) -> bool:
    other = decoded(other)
    return one is other or (type(one) is type(other) and type(one) in _SCALARS and one == other)


def attributes(job: Job, states: Sequence[Node]) -> Dict:
    """These states as one dict whose keys are text."""
    return Dict(_joined(job, [], *_fields(job, states)))


def _states(job: Job, call: Call) -> list[Node]:
    """With those that a function was called to set."""
    states, unknown = list(call.states), []
    for effect in job.effects.pop(id(call), ()):
        if len(effect.args) == 3 and function_name(effect.function) == "builtins.setattr":
            states.append(Dict(list(effect.args[1:])))
        elif len(effect.args) == 2:
            states.append(effect.args[1])
        else:
            unknown.append(effect)
    job.effects[id(call)] = unknown
    return states


def contents(job: Job, call: Call, name: str) -> Node:
    """What stands for an object that is no module."""
    if name == _MASKED_ARRAY and call.entries and type(call.state) is tuple:
        fill = call.state[-1]
        return Dict(call.entries + ["fill_value", fill] * (fill is not None))
    if boxed := values.value(job, call, name):
        return boxed[0]
    job.charge(len(call.args) + len(call.items) + len(call.entries), 4 * Cost.STEP)
    fields, others = _fields(job, _states(job, call))
    args, items, entries = call.args, call.items, call.entries
    if {"_metadata", "_parent"} <= fields.keys() and (boxed := _configuration(fields, name)):
        return boxed[0]
    if not (fields or entries) and sum(map(bool, (args, items))) + len(others) == 1:
        if args and (boxed := _arguments(job, call, name)):
            return boxed[0]
        if items or (others and type(meaning(others[0])) in (tuple, list, Dict)):
            return items or others[0]
    metadata = fields.pop("_metadata", None) if entries and job.for_torch else None
    # Such a name is a mapping's note to itself, as whether yacs has frozen it.
    for key in [key for key in fields if entries and key[:2] == key[-2:] == "__"]:
        job.lost(f"the attribute {quote(key)} of {quote(name)}")
        del fields[key]
    positions = [part for pair in enumerate([*args, *items]) for part in pair]
    if positions and any(type(meaning(key)) is not str for key in entries[::2]):
        positions, entries = [], ["args", (*args, *items), "items", Dict(entries)]
    entries = _joined(job, positions + entries, fields, others)
    if metadata is None:
        return Dict(entries)
    return mapping("OrderedDict", entries, Dict(["_metadata", metadata]))


def _configuration(fields: dict[str, Node], name: str) -> tuple[Node] | None:
    """The value of an OmegaConf node, with its interpolations as they were written."""
    if "_content" not in fields:
        return (fields["_val"],) if "_val" in fields else None
    content = fields["_content"]
    return (tuple(content) if name.endswith(".TupleConfig") and type(content) is list else content,)


def _arguments(job: Job, call: Call, name: str) -> tuple[Node] | None:
    """The value of an object that saved only arguments, if its class is one that has a value."""
    args = call.args
    if call.opcode == nodes.NEWOBJ or id(call) in job.allocated:
        # A subclass of text or of a number; else of a tuple.
        return (args[0] if len(args) == 1 and type(meaning(args[0])) in _SCALARS else args,)
    # An enum is its class called with its value.
    is_class = name.rpartition(".")[2].lstrip("_")[:1].isupper()
    return args if is_class and len(args) == 1 and not job.is_tensor(args[0]) else None
