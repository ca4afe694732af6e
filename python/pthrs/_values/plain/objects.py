"""Any object as a container of what it saved, and a module as its state dict.

The values in those containers are still the source's, and are made plain afterwards.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..._base.errors import quote
from ..._base.limits import Cost, exceeded
from ..._graph import makers, nodes, steps
from ..._graph.edit import flatten
from ..._graph.nodes import Call, Dict, Node, OldText, called_name, meaning, pairs
from ..._graph.steps import Step
from ..._table.table import settle
from ..builder import decoded
from . import scalars
from .conversion import Conversion, collections_dict, distinct_keys

_SCALARS = (str, bytes, OldText, int, float)


class _States(NamedTuple):
    """An object's states: the attributes that they set, and those that are something else."""

    attributes: dict[str, Node]
    others: list[Node]


def _sort_states(conversion: Conversion, states: Iterable[Node]) -> _States:
    found = _States({}, [])
    for state in states:
        if meaning(state) is None:
            continue
        dicts = steps.attribute_dicts(state)
        entries = [part for each in dicts or () for part in each.entries]
        conversion.charge(1 + len(entries), 2 * Cost.STEP)
        named = [(decoded(key), value) for key, value in pairs(entries)]
        if dicts is not None and all(type(key) is str for key, _ in named):
            found.attributes.update(named)
        else:
            found.others.append(state)
    return found


def attributes(conversion: Conversion, states: Sequence[Node]) -> Dict:
    """Return these states as one dict whose keys are text."""
    return Dict(_merged(conversion, [], _sort_states(conversion, states)))


def _merged(conversion: Conversion, entries: list[Node], states: _States) -> list[Node]:
    """Return entries, then attributes, then other states, of which none replaces an earlier one."""
    added = [*states.attributes.items(), *(("state", state) for state in states.others)]
    if not (entries or states.others):
        return flatten(added)
    # A dict with access by attribute may save each of its values as both.
    held = {key: value for key, value in pairs([*map(decoded, entries)]) if type(key) is str}
    added = [(key, value) for key, value in added if not _holds(held, key, value)]
    keys = [*held, *(key for key, _ in added)]
    keys = distinct_keys(conversion, keys, [at >= len(held) for at in range(len(keys))]) or []
    renamed = zip(keys[len(held) :], (value for _, value in added), strict=True)
    return [*entries, *flatten(renamed)]


def _holds(mapping: dict[str, Node], key: str, value: Node) -> bool:
    if key not in mapping:
        return False
    held = mapping[key]
    value = decoded(value)
    return held is value or (type(held) is type(value) and type(held) in _SCALARS and held == value)


def _all_states(conversion: Conversion, call: Call) -> list[Node]:
    """Return an object's states, with those that a function was called to set."""
    states = list(call.states)
    unused = []
    for effect in conversion.effects.pop(id(call), ()):
        if len(effect.args) == 3 and called_name(effect) == "builtins.setattr":
            states.append(Dict(list(effect.args[1:])))
        elif len(effect.args) == 2:
            states.append(effect.args[1])
        else:
            unused.append(effect)
    conversion.effects[id(call)] = unused
    return states


def object_contents(conversion: Conversion, call: Call, name: str) -> Node:
    """Return what stands for an object that is no module."""
    if name == makers.MASKED_ARRAY and call.entries and type(call.state) is tuple:
        fill = call.state[-1]
        return Dict(call.entries if fill is None else [*call.entries, "fill_value", fill])
    if (value := scalars.well_known_value(conversion, call, name)) is not None:
        return value
    conversion.charge(len(call.args) + len(call.items) + len(call.entries), 4 * Cost.STEP)
    states = _sort_states(conversion, _all_states(conversion, call))
    if _is_omegaconf_node(states.attributes):
        return _omegaconf_value(states.attributes, name)

    # An object that saved only one thing becomes that thing.
    part_count = bool(call.args) + bool(call.items) + len(states.others)
    if part_count == 1 and not (states.attributes or call.entries):
        if call.items:
            return call.items
        if states.others and type(meaning(states.others[0])) in (tuple, list, Dict):
            return states.others[0]
        if call.args and (call.opcode == nodes.NEWOBJ or id(call) in conversion.allocated):
            # It is a subclass of text or of a number, or else of a tuple.
            is_scalar = len(call.args) == 1 and type(meaning(call.args[0])) in _SCALARS
            return call.args[0] if is_scalar else call.args
        if _is_enum(conversion, call, name):
            return call.args[0]
    return _as_mapping(conversion, call, name, states)


def _is_enum(conversion: Conversion, call: Call, name: str) -> bool:
    """An enum is saved as its class, called with its value."""
    is_class = name.rpartition(".")[2].lstrip("_")[:1].isupper()
    return is_class and len(call.args) == 1 and not conversion.is_tensor(call.args[0])


def _is_omegaconf_node(fields: dict[str, Node]) -> bool:
    has_value = "_content" in fields or "_val" in fields
    return has_value and "_metadata" in fields and "_parent" in fields


def _omegaconf_value(fields: dict[str, Node], name: str) -> Node:
    """Return an OmegaConf node's value, with its interpolations as they were written."""
    if "_content" not in fields:
        return fields["_val"]
    content = fields["_content"]
    return tuple(content) if name.endswith(".TupleConfig") and type(content) is list else content


def _as_mapping(conversion: Conversion, call: Call, name: str, states: _States) -> Node:
    """Return a mapping of an object's arguments and items by position, entries and attributes."""
    kept_apart = _take_bookkeeping(conversion, name, states.attributes) if call.entries else []
    positional = (*call.args, *call.items)
    if positional and any(type(meaning(key)) is not str for key in call.entries[::2]):
        entries = ["args", positional, "items", Dict(call.entries)]
    else:
        entries = flatten(enumerate(positional)) + call.entries
    entries = _merged(conversion, entries, states)
    if kept_apart:
        return collections_dict("OrderedDict", entries, Dict(kept_apart))
    return Dict(entries)


def _take_bookkeeping(conversion: Conversion, name: str, fields: dict[str, Node]) -> list[Node]:
    """Remove the attributes that a mapping keeps about itself, and return those to keep apart.

    They would be out of place among its entries: a state dict's `_metadata`, or whether yacs has
    frozen a config. A torch file can hold them as the attributes of an `OrderedDict`.
    """
    special = [key for key in fields if key.startswith("__") and key.endswith("__")]
    if conversion.for_torch:
        keys = [key for key in ("_metadata", *special) if key in fields]
        # Copying and pickling would look up such a method on the mapping itself.
        unsafe = [key for key in keys if hasattr(dict, key) or key.endswith(("copy__", "state__"))]
        return flatten((key, fields.pop(key)) for key in keys if key not in unsafe)
    for key in special:
        conversion.note_loss(f"the attribute {quote(key)} of {quote(name)}")
        del fields[key]
    return []


class StateDicts:
    """Gives a module's tensors the names that `pthrs.load` gives them."""

    def __init__(self, conversion: Conversion) -> None:
        self._conversion = conversion
        self._members: dict[int, list[Step] | None] = {}

    def members(self, node: Node) -> list[Step] | None:
        """Return the steps to a module's tensors and children, or `None` for anything else."""
        call = meaning(node)
        if type(call) is not Call:
            return None
        if id(call) not in self._members:
            self._members[id(call)] = self._find_members(call)
        return self._members[id(call)]

    def _find_members(self, call: Call) -> list[Step] | None:
        if steps.attribute_dicts(call.state) is None and called_name(call) != steps.COMPILED_MODULE:
            return None
        found = steps.contents(call, self._conversion.steps)
        if found is None:
            return None
        self._conversion.memory.spend((len(found.steps) + len(found.unnamed)) * 2 * Cost.STEP)
        if found.kind != "module":
            return None
        return [step for step in found.steps if meaning(step.value) is not None]

    def named_tensors(self, top: Call) -> dict[str, Node]:
        """Return a module's tensors. A child that is its own ancestor is passed over."""
        limits = self._conversion.limits
        rows: list[tuple[str, Node]] = []
        path: list[tuple[str, Node, Iterator[Step]]] = [("", top, iter(self.members(top) or ()))]
        ancestors = {id(top)}
        while path:
            prefix, module, pending = path[-1]
            for step in pending:
                name = prefix + (step.name or "")
                self._conversion.charge(1, Cost.NAME + len(name))
                members = self.members(step.value)
                child = meaning(step.value)
                if members is None:
                    rows.append((name, step.value))
                elif id(child) not in ancestors:
                    if len(path) >= limits.max_depth:
                        raise exceeded("max_depth", limits.max_depth, "the nesting of modules")
                    ancestors.add(id(child))
                    path.append((f"{name}.", child, iter(members)))
                    break
            else:
                ancestors.remove(id(module))
                path.pop()
        return settle(rows, id)
