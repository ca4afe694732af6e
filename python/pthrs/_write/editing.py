"""Changing a graph without touching its nodes: all that leads to a change is copied."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace

from .._base.errors import quote
from .._graph import nodes
from .._graph.nodes import Call, Dict, Node, Set, meaning, pairs
from .._table.lossless import Lossless
from .places import Step, function_of

CONTAINERS = frozenset((tuple, list, Dict, Set, Call))
_ALLOCATORS = ("copyreg._reconstructor", "copyreg.__newobj__")


def saved_parts(node: Node) -> Sequence[Node]:
    """The nodes that a container is pickled from."""
    if type(node) is Call:
        return [node.function, node.args, *node.items, *node.entries, *node.states]
    return nodes.children(node)


def changed(graph: Lossless, changes: Mapping[int, Node]) -> Lossless:
    """The graph with these nodes, by id, in place of others. Their children are the old ones."""
    top = (graph.root, *graph.effects)
    olds: dict[int, Node] = {id(top): top}
    parents: defaultdict[int, list[int]] = defaultdict(list)
    pending: list[Node] = [top]
    while pending:
        key = id(node := pending.pop())
        node = changes.get(key, node)
        for child in (*saved_parts(node), meaning(node)):
            if child is not node and (type(child) in CONTAINERS or id(child) in changes):
                parents[id(child)].append(key)
                if id(child) not in olds:
                    olds[id(child)] = child
                    pending.append(child)
    stale = {key: changes[key] for key in changes if key in olds}
    keys = list(stale)
    for key in keys:
        for parent in parents[key]:
            if parent not in stale:
                stale[parent] = olds[parent]
                keys.append(parent)
    root, *effects = _copies(stale).get(id(top), top)
    return replace(graph, root=root, effects=effects)


def _copies(stale: Mapping[int, Node]) -> dict[int, Node]:
    """For each id, a copy of its node that refers to the other copies."""
    made = {key: copy(node) for key, node in stale.items() if type(node) is not tuple}

    def new(items: Iterable[Node]) -> list[Node]:
        return [made.get(id(item), item) for item in items]

    # Only tuples need their items first, and no cycle has only tuples.
    pending = [(key, False) for key in stale if key not in made]
    while pending:
        key, ready = pending.pop()
        if ready:
            made[key] = tuple(new(stale[key]))
        elif key not in made:
            pending += [(key, True), *((k, False) for k in map(id, stale[key]) if k in stale)]
    for node in made.values():
        if type(node) is list:
            node[:] = new(node)
        if type(node) in (Dict, Call):
            node.entries = new(node.entries)
        if type(node) in (Set, Call):
            node.items = new(node.items)
        if type(node) is Call:
            node.function, node.args, node.meaning = new((node.function, node.args, node.meaning))
            node.states = new(node.states)
    return made


def with_entries(mapping: Node, entries: list[Node]) -> Node:
    """A mapping of the same class and attributes, with other keys and values."""
    if type(mapping) is not Call:
        return Dict(entries)
    new = copy(mapping)
    # A Counter, and Python 2's OrderedDict, are given their items as an argument.
    if len(mapping.entries) != len(mapping.meaning.entries):
        new.args = ()
    new.entries, new.keywords, new.meaning = entries, 0, Dict(entries)
    return new


def without(graph: Lossless, gone: Iterable[Step]) -> Lossless:
    """The graph less these values. An argument or an item of a state leaves `None` in its place."""
    by_holder: defaultdict[int, list[Step]] = defaultdict(list)
    for step in gone:
        by_holder[id(step.holder)].append(step)
    changes = {key: _without(own) for key, own in by_holder.items()}
    return changed(graph, changes) if changes else graph


def _without(gone: Sequence[Step]) -> Node:
    holder, marks = gone[0].holder, {(step.among, step.position) for step in gone}
    what, function = meaning(holder), function_of(holder)

    def kept(among: str, items: Iterable[Node]) -> list[Node]:
        return [item for at, item in enumerate(items) if (among, at) not in marks]

    def blanked(among: str, items: Sequence[Node]) -> Node:
        each = (None if (among, at) in marks else item for at, item in enumerate(items))
        return type(items)(each)  # type: ignore[call-arg]

    def entries() -> list[Node]:
        return [part for pair in kept("entries", pairs(what.entries)) for part in pair]

    if type(what) is Dict:
        return with_entries(holder, entries())
    if type(holder) in (list, tuple):
        return type(holder)(kept("items", holder))
    if type(what) is list and function in ("collections.deque", "builtins.list"):
        new = Call(holder.function, ((), *holder.args[1:]) if holder.args else (), holder.opcode)
        new.items, new.states = kept("items", what), holder.states
        new.meaning = new.items.copy()
        return new
    if type(what) is not Call or not (what is holder or function in _ALLOCATORS):
        raise ValueError(
            f"drop cannot take {quote(gone[0].name)} out of what {quote(function)} makes; "
            "drop all of that, or none"
        )
    opcode = what.opcode if what is holder else nodes.NEWOBJ
    new = Call(what.function, blanked("args", what.args), opcode)
    new.items, new.entries, new.states = kept("items", what.items), entries(), list(what.states)
    new.keywords = 2 * len(kept("entries", range(what.keywords // 2)))
    if ("state", -1) in marks:
        new.states.pop()
    elif any(among == "state" for among, _ in marks):
        new.states[-1] = blanked("state", what.state)
    return new
