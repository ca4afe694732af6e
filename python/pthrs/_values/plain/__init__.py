"""`plain=True`: from any graph to one that `torch.load(weights_only=True)` accepts.

Each node is converted once, so that identity and cycles are kept, and with no recursion. Lists and
mappings are made first and get their values later, which is how cycles close. All else needs its
parts first, so its rule is a generator that yields a node and is sent the plain one.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import is_

from ..._base.errors import UnsupportedError, listing, quote, warn
from ..._base.limits import Cost
from ..._graph.edit import flatten
from ..._graph.nodes import Call, Dict, Global, Node, OldText, Set, meaning
from ..._graph.steps import all_steps
from ..._graph.walk import walk, walk_steps
from ..._read.context import Context
from ..._table.lossless import Lossless
from ..._table.vectors import vector
from ..builder import decoded
from . import scalars, tensors
from .conversion import (
    ALLOCATORS,
    Conversion,
    Rule,
    class_name,
    collections_dict,
    distinct_keys,
    dotted_name,
    key_signature,
)
from .objects import StateDicts, attributes, object_contents

_LITERALS = frozenset((str, float, bool, type(None), bytes, bytearray))
# The restricted unpickler lacks the opcode for an integer of over 255 bytes.
_INTEGER_BOUND = 1 << 2039
_ACCEPTED_MAPPINGS = ("collections.OrderedDict", "collections.Counter")
_TYPE_WORDS = {Dict: "dict", list: "list", tuple: "tuple", Set: "set", str: "text"}
_MOST_NAMED = 1000


def plain(
    graph: Lossless, context: Context, *, for_torch: bool = True, in_place: bool = False
) -> Lossless:
    """Return the graph with only plain values, and give one warning of all that differs.

    A bare leaf in the result is an ordinary tensor.

    Args:
        for_torch: Without it, dtypes and devices are text too, and every tensor is a bare leaf.
        in_place: The result is to replace its source, so a module, of which only the state dict
            is kept, is an `UnsupportedError`.
    """
    conversion = Conversion(graph, context, for_torch=for_torch)
    root, constants = _Converter(conversion).run((graph.root, graph.constants))
    used = set(map(id, walk([root, constants])))
    kept = vector(at for at, leaf in enumerate(graph.leaves) if id(leaf) in used)
    slots = graph.slots[kept]

    if conversion.has_modules:
        left_out = _names_left_out(conversion, set(slots.tolist()))
        if in_place:
            lost = f", among them the tensors {listing(left_out)}" if left_out else ""
            raise UnsupportedError(
                "plain keeps only a module's state dict, so in place the only copy of its other "
                f"attributes would be lost{lost}; write to another path"
            )
        if left_out:
            conversion.note_loss(f"the tensors {listing(left_out)}, which are in no state dict")
    if summary := conversion.summary():
        warn(f"{context.label}: plain {summary}")
    leaves = [graph.leaves[at] for at in kept.tolist()]
    return replace(graph, root=root, constants=constants, leaves=leaves, slots=slots, effects=())


def _names_left_out(conversion: Conversion, kept: set[int]) -> list[str]:
    """Return the paths of the source's tensors that have none of these slots."""
    graph = conversion.graph
    trails = walk_steps(graph.root, partial(all_steps, budget=conversion.steps))
    not_lost = {None, *kept}
    left_out = (trail for trail in trails if graph.slot(trail.step.value) not in not_lost)
    names = []
    for trail in islice(left_out, _MOST_NAMED):
        conversion.charge(sum(1 + len(step.name or "") // 64 for step in trail.steps()))
        names.append(trail.path())
    return names


def _is_plain_literal(node: Node) -> bool:
    if type(node) is int:
        return -_INTEGER_BOUND <= node < _INTEGER_BOUND
    return type(node) in _LITERALS


class _Converter:
    def __init__(self, conversion: Conversion) -> None:
        self._conversion = conversion
        self._state_dicts = StateDicts(conversion)
        #: By id, each node with its plain form. Holding the node keeps its id from being reused.
        self._converted: dict[int, tuple[Node, Node]] = {}
        #: Lists whose nodes, at these positions, are still the source's.
        self._unfilled: list[tuple[list[Node], slice]] = []

    def run(self, root: Node) -> Node:
        result = self._convert(root)
        while self._unfilled:
            items, places = self._unfilled.pop()
            items[places] = [
                item if _is_plain_literal(item) else self._convert(item) for item in items[places]
            ]
        self._note_unused_effects()
        return result

    def _note_unused_effects(self) -> None:
        for subject, effects in self._conversion.effects.items():
            if subject not in self._converted and subject != id(None):
                continue
            for effect in effects:
                if id(effect) not in self._converted:
                    name = quote(class_name(effect))
                    self._conversion.note_loss(f"a call of {name} whose result is unused")

    def _convert(self, top: Node) -> Node:
        """Run a node's rule, and those of the nodes that it asks for."""
        converted = self._converted
        if id(top) in converted:
            return converted[id(top)][1]
        path = [(top, self._rule(top))]
        started = {id(top)}
        result = None
        while path:
            node, rule = path[-1]
            try:
                wanted = rule.send(result)
            except StopIteration as finished:
                path.pop()
                result = finished.value
                converted[id(node)] = (node, result)
                continue
            if _is_plain_literal(wanted):
                result = wanted
            elif id(wanted) in converted:
                result = converted[id(wanted)][1]
            elif id(wanted) in started:
                raise UnsupportedError(
                    "it cannot be made plain: a value is part of itself through keys, sets or "
                    "arguments alone, and only a list or a dict's values can close a cycle"
                )
            else:
                started.add(id(wanted))
                path.append((wanted, self._rule(wanted)))
                result = None
        return result

    def _rule(self, node: Node) -> Rule:
        conversion = self._conversion
        kind = type(node)
        if kind is tuple:
            items = yield from self._convert_now(node)
            return node if all(map(is_, items, node)) else tuple(items)
        if kind is list:
            return self._convert_later(list(node))
        if kind is Dict:
            return (yield from self._mapping_rule(node.entries))
        if kind is Set:
            return (yield from self._set_rule(node))
        if kind is OldText:
            return decoded(node)
        if kind is int and not _is_plain_literal(node):
            conversion.note_change("int of over 255 bytes", "hexadecimal text")
            return hex(node)
        if kind is Global and conversion.for_torch and scalars.is_torch_constant(node):
            return node
        if name := dotted_name(node):
            conversion.note_change(name, "its name")
            return name
        if kind is not Call:
            return node
        if conversion.is_tensor(node) or tensors.is_empty_nested_tensor(node):
            return (yield from tensors.convert_tensor(conversion, node))
        return (yield from self._call_rule(node))

    def _convert_now(self, nodes: Sequence[Node]) -> Rule:
        self._conversion.charge(len(nodes))
        items = list(nodes)
        for at, item in enumerate(items):
            if not _is_plain_literal(item):
                items[at] = yield item
        return items

    def _convert_later(self, items: list[Node], places: slice = slice(None)) -> list[Node]:
        self._conversion.charge(len(items))
        self._unfilled.append((items, places))
        return items

    def _mapping_rule(self, saved: list[Node]) -> Rule:
        """Give a dict, or a list of pairs if a key can no longer be one."""
        conversion = self._conversion
        entries = list(saved)
        if not {str}.issuperset(map(type, entries[::2])):
            keys = yield from self._keys_rule(entries[::2])
            if keys is None:
                conversion.note_change("dict with an object for a key", "list of [key, value]")
                conversion.charge(len(entries) // 2, Cost.CONTAINER)
                starts = range(0, len(entries), 2)
                return [self._convert_later(entries[at : at + 2]) for at in starts]
            entries[::2] = keys
        return Dict(self._convert_later(entries, slice(1, None, 2)))

    def _keys_rule(self, saved: list[Node]) -> Rule:
        conversion = self._conversion
        keys = yield from self._convert_now(saved)
        for at, key in enumerate(keys):
            if type(key) is Set:
                conversion.charge(len(key.items))
                conversion.note_change("frozenset as a key", "tuple")
                keys[at] = tuple(key.items)
        # Each of Python 2's strings is one key with its text, and so on for bytes.
        changed = [
            not (isinstance(meaning(old), bytes) or meaning(old) is meaning(new))
            for old, new in zip(saved, keys, strict=True)
        ]
        return distinct_keys(conversion, keys, changed)

    def _set_rule(self, node: Set) -> Rule:
        conversion = self._conversion
        items = yield from self._convert_now(node.items)
        signatures = {key_signature(conversion, item) for item in items}
        would_merge = len(signatures) < len(items) and not all(map(is_, items, node.items))
        if None in signatures or would_merge:
            conversion.note_change("set of objects", "list")
            return items
        if node.frozen:
            conversion.note_change("builtins.frozenset", "set")
        return Set(items, frozen=False)

    def _call_rule(self, call: Call) -> Rule:
        conversion = self._conversion
        meant = call.meaning
        name = class_name(call)
        if type(meant) is Dict and name in _ACCEPTED_MAPPINGS:
            return (yield from self._accepted_mapping_rule(call, name))
        if (accepted := scalars.accepted_call(conversion, call, name)) is not None:
            return accepted
        if type(meant) is not Call:
            result = yield meant
            if type(meant) in (Dict, list) and name not in ("builtins.dict", "builtins.list"):
                conversion.note_change(scalars.public_name(name), _TYPE_WORDS[type(result)])
            return result
        if meant is not call:
            if dotted_name(call.function) in ALLOCATORS:
                conversion.allocated.add(id(meant))
            return (yield meant)
        if self._state_dicts.members(call) is not None:
            conversion.has_modules = True
            conversion.note_change(name, "its state dict, without its other attributes")
            named = self._state_dicts.named_tensors(call).items()
            entries = flatten((key, tensors.detached(conversion, node)) for key, node in named)
            return (yield collections_dict("OrderedDict", entries))
        result = yield object_contents(conversion, call, name)
        word = _TYPE_WORDS.get(type(meaning(result)), "its value")
        conversion.note_change(scalars.public_name(name), word)
        return result

    def _accepted_mapping_rule(self, call: Call, name: str) -> Rule:
        conversion = self._conversion
        # `load_object` gives NumPy's users a dict for it, which has no attributes.
        keeps_attributes = call.states and conversion.for_torch
        fields = attributes(conversion, call.states) if keeps_attributes else None
        result = yield from self._mapping_rule(call.meaning.entries)
        if type(result) is not Dict:
            if fields:
                conversion.note_loss("the attributes of an OrderedDict with an object for a key")
            return result
        plain_fields = yield fields
        return collections_dict(name.removeprefix("collections."), result.entries, plain_fields)
