"""Changing a graph. Its nodes may be shared with other graphs, so every change makes copies."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy

from .._base.errors import quote
from .._base.limits import Budget
from . import makers
from .nodes import (
    CONTAINERS,
    NEWOBJ,
    Call,
    Dict,
    Node,
    Set,
    Sparse,
    called_name,
    linked_nodes,
    meaning,
    pairs,
)
from .steps import Field, key_identity
from .walk import walk, walk_children_first

#: In place of a new value, this takes the old one out of its container.
REMOVED = object()

_MAPPING_CLASSES = (
    "builtins.dict",
    "collections.OrderedDict",
    "collections.Counter",
    "collections.defaultdict",
)
_LIST_CLASSES = ("builtins.list", "collections.deque")
# These only allocate an object of the class that is their first argument.
_ALLOCATORS = ("copyreg._reconstructor", "copyreg.__newobj__")


class FixedFormError(ValueError):
    """A call makes its value of data whose form cannot change, as a sparse tensor's does.

    Its text names that value, for the caller's own message.
    """

    def __init__(self, node: Node) -> None:
        made_by = called_name(node)
        super().__init__(f"what {quote(made_by)} makes" if made_by else "a sparse tensor")


def replace(
    tops: Sequence[Node], changes: Mapping[int, Node], budget: Budget | None = None
) -> list[Node]:
    """Return these nodes with others, given by the old ones' ids, wherever those occur in them.

    All that leads to a change is copied, cycles included, and the rest is shared. The children of
    a replacement are replaced too, so a replacement can refer to itself by the old node.
    """
    parents: defaultdict[int, list[Node]] = defaultdict(list)

    def children_noting_parent(node: Node) -> list[Node]:
        linked = linked_nodes(changes.get(id(node), node))
        found = [child for child in linked if type(child) in CONTAINERS or id(child) in changes]
        for child in found:
            parents[id(child)].append(node)
        return found

    reached = walk(tops, children_noting_parent, budget=budget)
    replaced = [node for node in reached if id(node) in changes]
    ancestors = walk(replaced, lambda node: parents[id(node)])
    copies = _linked_copies({id(node): changes.get(id(node), node) for node in ancestors})
    return [copies.get(id(top), top) for top in tops]


def _linked_copies(originals: Mapping[int, Node]) -> dict[int, Node]:
    """Return a copy of each node, under the same id, that refers to the other copies."""
    copies: dict[int, Node] = {}
    frozen = []
    for key, node in originals.items():
        if type(node) in (tuple, Sparse):
            frozen.append(key)
        else:
            copies[key] = copy(node) if type(node) in CONTAINERS else node

    def relinked(nodes: Iterable[Node]) -> list[Node]:
        return [copies.get(id(node), node) for node in nodes]

    # What cannot be filled later is made after its items. No cycle has only such nodes.
    keys = {key: key for key in frozen}

    def frozen_children(key: int) -> list[int]:
        return [keys[id(child)] for child in linked_nodes(originals[key]) if id(child) in keys]

    for key in walk_children_first(frozen, frozen_children):
        node = originals[key]
        if type(node) is tuple:
            copies[key] = tuple(relinked(node))
        else:
            parts = tuple((name, copies.get(id(part), part)) for name, part in node.parts)
            copies[key] = node._replace(parts=parts)

    for node in copies.values():
        if type(node) is list:
            node[:] = relinked(node)
        if type(node) in (Dict, Call):
            node.entries = relinked(node.entries)
        if type(node) in (Set, Call):
            node.items = relinked(node.items)
        if type(node) is Call:
            node.function, node.args, node.meaning = relinked(
                (node.function, node.args, node.meaning)
            )
            node.states = relinked(node.states)
    return copies


def flatten(items: Iterable[tuple[Node, Node]]) -> list[Node]:
    """Return keys and values in turn, as the `entries` of a node have them."""
    return [part for pair in items for part in pair]


def with_entries(mapping: Node, entries: list[Node]) -> Node:
    """Return a mapping of the same class and attributes, with other keys and values."""
    return _with_meaning(mapping, Dict(entries))


def with_values(holder: Node, changes: Mapping[tuple[Field, int], Node]) -> Node:
    """Return a copy of a node with other values in some places, which are those of its steps.

    An item or an entry can also be `REMOVED`.

    Raises:
        FixedFormError: No call like the saved one could make the result.
    """
    by_field: defaultdict[Field, dict[int, Node]] = defaultdict(dict)
    for (field, position), value in changes.items():
        by_field[field][position] = value
    attributes = by_field.pop("attributes", None)
    if by_field:
        holder = _with_meaning(holder, _changed_value(holder, by_field))
    return _with_attributes(holder, attributes[0]) if attributes else holder


def _changed_value(holder: Node, by_field: defaultdict[Field, dict[int, Node]]) -> Node:
    """Return a changed copy of what a node stands for."""
    value = meaning(holder)
    if type(value) is Dict:
        return Dict(_changed_entries(value.entries, by_field))
    if type(value) in (list, tuple):
        return type(value)(_changed_items(value, by_field["items"]))
    if type(value) is not Call:
        raise FixedFormError(holder)
    call = copy(value)
    call.args = tuple(_changed_items(value.args, by_field["args"]))
    call.items = _changed_items(value.items, by_field["items"])
    call.entries = _changed_entries(value.entries, by_field)
    call.keywords = len(_changed_entries(value.entries[: value.keywords], by_field))
    if by_field["state"]:
        state = by_field["state"][0]
        call.states = value.states[:-1] if state is None else [*value.states[:-1], state]
    return call


def _changed_items(items: Sequence[Node], changes: Mapping[int, Node]) -> list[Node]:
    changed = (changes.get(position, item) for position, item in enumerate(items))
    return [item for item in changed if item is not REMOVED]


def _changed_entries(
    entries: list[Node], by_field: defaultdict[Field, dict[int, Node]]
) -> list[Node]:
    """Return the entries with changes, which apply to each repetition of a key."""
    identities = [key_identity(meaning(key), at) for at, key in enumerate(entries[::2])]

    def by_identity(changes: dict[int, Node]) -> dict[Hashable, Node]:
        return {identities[at]: new for at, new in changes.items() if at < len(identities)}

    keys = by_identity(by_field["keys"])
    values = by_identity(by_field["entries"])
    changed = (
        (keys.get(identity, key), values.get(identity, value))
        for identity, (key, value) in zip(identities, pairs(entries), strict=True)
    )
    return flatten(pair for pair in changed if pair[1] is not REMOVED)


def _with_meaning(node: Node, value: Node) -> Node:
    """Return a node that is saved in the same way as this one, but stands for another value."""
    # A call such as a parameter's stands for its first argument, so the change is made there.
    wrappers = []
    while type(node) is Call and node.meaning is not node and _wraps_its_meaning(node):
        wrappers.append(node)
        node = makers.maker_call(node).args[0]
    new = value if meaning(node) is node else _call_for(node, value)
    for wrapper in reversed(wrappers):
        new = makers.with_arguments(wrapper, {0: new})
        new.meaning = value
    return new


def _wraps_its_meaning(call: Call) -> bool:
    args = makers.maker_call(call).args
    return bool(args) and meaning(args[0]) is call.meaning


def _call_for(saved: Call, value: Node) -> Call:
    """Return a call like a saved one, whose meaning is this value."""
    made = makers.maker_call(saved)
    call = copy(saved)
    call.meaning = value
    if type(value) is Dict and made.name in _MAPPING_CLASSES:
        # A Counter, and Python 2's OrderedDict, are given their items as an argument.
        if made.name != "collections.defaultdict":
            call.args = ()
        call.entries = value.entries
        call.keywords = 0
    elif type(value) is list and made.name in _LIST_CLASSES:
        call.args = ((), *saved.args[1:]) if saved.args else ()
        call.items = value
    elif type(value) is list and made.kind == "ndarray":
        call.state = _object_array_state(saved, value)
    elif type(value) is Call and made.kind == "wrapper" and makers.is_subclass_call(saved):
        call.args = (*saved.args[:3], value.state)
    elif type(value) is Call and made.name in _ALLOCATORS:
        call = value
        call.opcode = NEWOBJ
    else:
        raise FixedFormError(saved)
    return call


def _object_array_state(saved: Call, rows: list[Node]) -> tuple[Node, ...]:
    """Return the state of a NumPy array of objects, which has all its rows' items in one list."""
    *layout, old_items = saved.state
    shape = meaning(layout[1])
    items = rows
    for _ in shape[1:]:
        items = [item for row in items for item in row]
    if len(items) != len(meaning(old_items)):
        raise FixedFormError(saved)
    return (*layout, list(items))


def _with_attributes(node: Call, state: Node) -> Call:
    """Return a tensor, or a container such as `OrderedDict`, with other attributes."""
    if type(node.meaning) in (Dict, list, Set):
        container = copy(node)
        container.states = [*node.states[:-1], state]
        return container
    wrappers: list[Call] = []
    for call in makers.layers(node):
        position = makers.attributes_position(call)
        if position is not None:
            new = copy(call)
            new.args = (*call.args[:position], state, *call.args[position + 1 :])
            for wrapper in reversed(wrappers):
                new = makers.with_arguments(wrapper, {0: new})
            return new
        wrappers.append(call)
    raise FixedFormError(node)
