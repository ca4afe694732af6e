"""Finding values by their dotted paths, and changing a graph along just those paths.

A value may be shared by several paths. A change copies the containers on the way to it, so the
other paths keep what they had. A cycle has endless paths, so the values that lead to each other
are copied together, and within that copy a change holds for every path.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from .._base.limits import Budget, Cost, Parsing
from .._graph import makers, steps
from .._graph.edit import replace, with_values
from .._graph.nodes import CONTAINERS, Call, Node, linked_nodes
from .._graph.steps import Field, Step
from .._graph.walk import Trail, find_cycles
from .._table.lossless import Lossless
from .._table.names import LONE_TENSOR, Describer, name_leaves
from .._table.records import Tensor

# What a trail and its entry among the paths take, besides the path's text.
_PATH_COST = 4 * Cost.STEP
# Besides its tables of hooks, every module has these attributes and needs them.
_MODULE_BOOKKEEPING = ("training", "_non_persistent_buffers_set", "_is_full_backward_hook")


def parent_paths(path: str) -> Iterator[str]:
    """Yield what comes before each dot of a path, shortest first."""
    return accumulate(path.split(".")[:-1], "{}.{}".format)


class _Frame(NamedTuple):
    """A value that the search for paths has entered.

    Attributes:
        prefix: What the paths under it start with.
        pending: The steps not yet taken, each with whether tensors' names come this way.
        entered: If it is on a cycle, the values of that which this path has entered.
    """

    node: Node
    trail: Trail | None
    prefix: str
    pending: Iterator[tuple[Step, bool]]
    entered: set[tuple[int, bool]]


class PathEditor:
    """Finds paths in a graph, gathers changes at their ends, and makes the changed graph.

    Args:
        names: The slot of each tensor's name, as `load` gives them.
        auto: The names are those of an automatic root, which leave out `_orig_mod`.
    """

    def __init__(
        self, graph: Lossless, names: Mapping[str, int], parsing: Parsing, *, auto: bool
    ) -> None:
        self._graph = graph
        self._names = names
        self._parsing = parsing
        self._auto = auto
        what = "the paths to its shared values"
        self._steps = Budget("max_objects", parsing.max_objects, what)
        self._memory = Budget("max_memory", parsing.memory.limit, what)
        self._effects = graph.effects_by_subject()
        self._cycles = find_cycles(graph.root, self._cycle_edges)
        self._edits = [_Edit(graph.root)]
        self._changes_a_cycle = False
        self._spelt_out: set[str] = set()
        #: What every path starts with.
        self.top_prefix = "" if graph.slot(graph.root) is None else f"{LONE_TENSOR}."

    def _cycle_edges(self, node: Node) -> list[Node]:
        """Return the nodes through which a node could lead back to itself."""
        found = [
            child
            for child in linked_nodes(node)
            if type(child) in CONTAINERS
            and (self._graph.slot(child) is None or makers.saved_attributes(child) is not None)
        ]
        return found + self._effects.get(id(node), []) if self._effects else found

    def find(self, paths: Collection[str], starts: Collection[str] = ()) -> dict[str, list[Trail]]:
        """Return the trails to these paths, and to all that begin with one of `starts`.

        Other paths that were met on the way are returned too. A tensor whose path was taken by
        another is under its name, with `#2` or the like.
        """
        parents = {f"{parent}." for path in (*paths, *starts) for parent in parent_paths(path)}
        self._spelt_out = parents.union(f"{path}." for path in paths)
        starts = tuple(set(starts))
        found: dict[str, list[Trail]] = {}
        root = self._graph.root
        ancestors = {id(root)}
        frames = [self._enter(root, None, self.top_prefix, is_named=True, entered=set())]
        while frames:
            frame = frames[-1]
            for step, is_named in frame.pending:
                trail = Trail(step, frame.trail)
                prefix = frame.prefix if step.name is None else f"{frame.prefix}{step.name}."
                if step.name is not None:
                    found.setdefault(prefix[:-1], []).append(trail)
                value = step.value
                if type(value) not in CONTAINERS or id(value) in ancestors:
                    continue
                if not (prefix in parents or prefix.startswith(starts) or step.name is None):
                    continue
                entered = frame.entered if self._share_a_cycle(frame.node, value) else set()
                if (id(value), is_named) not in entered:
                    entered.add((id(value), is_named))
                    ancestors.add(id(value))
                    frames.append(self._enter(value, trail, prefix, is_named, entered))
                    break
            else:
                ancestors.remove(id(frames.pop().node))
        self._separate_numbered(found)
        return found

    def _enter(
        self,
        node: Node,
        trail: Trail | None,
        prefix: str,
        is_named: bool,
        entered: set[tuple[int, bool]],
    ) -> _Frame:
        contents = steps.contents(node, self._steps)
        found = []
        if contents:
            found += [(step, is_named) for step in contents.steps]
            found += [
                (step, False)
                for step in contents.unnamed
                if not _is_bookkeeping(step) or f"{prefix}{step.name}." in self._spelt_out
            ]
        found += [(step, False) for step in steps.added_attributes(node, self._steps)]
        if self._auto:
            found = [(_without_compiled(step), named) for step, named in found]
        if found:
            text = sum(len(step.name or "") for step, _ in found)
            self._memory.spend(len(found) * (_PATH_COST + len(prefix)) + text)
        return _Frame(node, trail, prefix, iter(found), entered)

    def _share_a_cycle(self, one: Node, other: Node) -> bool:
        return id(one) in self._cycles and self._cycles[id(one)] == self._cycles.get(id(other))

    def _separate_numbered(self, found: dict[str, list[Trail]]) -> None:
        """Move the trails of the tensors whose names have a number from their paths to those."""
        for name, slot in self._names.items():
            path, mark, _ = name.rpartition("#")
            if mark and name not in found and self._names.get(path, slot) != slot and path in found:
                found[name] = [t for t in found[path] if self._graph.slot(t.step.value) == slot]
                found[path] = [t for t in found[path] if self._graph.slot(t.step.value) != slot]

    def tensor_trails(self, name: str, trails: Sequence[Trail]) -> list[Trail]:
        """Return those of the trails to a tensor's name that lead to that tensor."""
        return [t for t in trails if self._graph.slot(t.step.value) == self._names[name]]

    def change(self, trail: Trail, new: Node) -> None:
        """Put a node, or `REMOVED`, at the end of a trail."""
        *hops, last = (hop for step in trail.steps() for hop in step.hops())
        self._steps.spend(len(hops))
        edit = self._edits[0]
        for hop in hops:
            edit = self._edit_under(edit, hop)
        edit.values[last.field, last.position] = new
        self._changes_a_cycle |= edit.first is not None or id(edit.node) in self._cycles

    def _edit_under(self, parent: _Edit, hop: Step) -> _Edit:
        """Return the edit of the value that a hop leads to, which is made if there is none."""
        first = parent.first or parent
        if not self._share_a_cycle(parent.node, hop.value):
            place = (hop.field, hop.position)
            if place not in parent.children:
                parent.children[place] = _Edit(hop.value)
                self._edits.append(parent.children[place])
            return parent.children[place]
        self._changes_a_cycle = True
        if hop.value is first.node:
            return first
        return first.members.setdefault(id(hop.value), _Edit(hop.value, first))

    def changed_graph(self) -> Lossless:
        """Return the graph with all the changes.

        Raises:
            FixedFormError: A change lies within a value whose form cannot change.
        """
        effects = list(self._graph.effects)
        # A shared value that changes in the same way under several paths stays shared.
        copies: dict[Hashable, Node] = {}
        # Each edit comes before those under it, so in reverse it finds their results ready.
        for edit in reversed(self._edits):
            changes = [(member.node, member.changes()) for member in (edit, *edit.members.values())]
            signature = tuple((id(node), _signature(values)) for node, values in changes)
            if signature not in copies:
                new = {id(node): with_values(node, values) for node, values in changes if values}
                copies[signature] = self._copy(edit.node, new, effects)
            edit.result = copies[signature]
        return dataclasses.replace(self._graph, root=self._edits[0].result, effects=effects)

    def _copy(self, node: Node, new: Mapping[int, Node], effects: list[Call]) -> Node:
        """Return a node's changed copy. The copies of objects on its cycle add their effects."""
        if id(node) not in self._cycles:
            return new.get(id(node), node)
        on_cycle = [effect for effect in self._graph.effects if self._share_a_cycle(node, effect)]
        copied, *copied_effects = replace([node, *on_cycle], new, self._steps)
        effects += copied_effects
        return copied

    def names_around_cycles(self, changed: Lossless) -> tuple[dict[str, int], dict[str, int]]:
        """Return the slots of the tensors' names before and after, if a cycle has changed.

        Only then can a change have reached a path that was not named. Otherwise both are empty.
        """
        if not self._changes_a_cycle:
            return {}, {}
        return self._named_slots(self._graph), self._named_slots(changed)

    def _named_slots(self, graph: Lossless) -> dict[str, int]:
        slots = graph.slots.tolist()
        marks = {
            id(leaf): Tensor(slot, "", (), ())
            for leaf, slot in zip(graph.leaves, slots, strict=True)
        }
        describer = Describer(self._steps, marks)
        parsing = self._parsing._replace(memory=self._memory, roots=())
        named = name_leaves(describer.top(graph.root), describer.describe, parsing)
        return {name: mark.identity for name, mark in named.rows}


class _Edit:
    """The changes to one copy of a node.

    Attributes:
        values: The new values of some of its places.
        children: The edits of the values in other places.
        first: If it was reached along a cycle, the edit of the value at which that was entered.
        members: In such a first edit, by their nodes' ids, the others on its cycle.
        result: The copy, once it is made.
    """

    __slots__ = ("children", "first", "members", "node", "result", "values")

    def __init__(self, node: Node, first: _Edit | None = None) -> None:
        self.node = node
        self.first = first
        self.values: dict[tuple[Field, int], Node] = {}
        self.children: dict[tuple[Field, int], _Edit] = {}
        self.members: dict[int, _Edit] = {}
        self.result = node

    def changes(self) -> dict[tuple[Field, int], Node]:
        return {place: child.result for place, child in self.children.items()} | self.values


def _signature(values: Mapping[tuple[Field, int], Node]) -> Hashable:
    """Return something that is equal for the same changes."""
    return frozenset((at, new if type(new) is str else id(new)) for at, new in values.items())


def _is_bookkeeping(step: Step) -> bool:
    """Return whether a module needs an attribute to run at all, so that no glob should take it."""
    name = step.name or ""
    return name in _MODULE_BOOKKEEPING or (name.startswith("_") and "_hooks" in name)


def _without_compiled(step: Step) -> Step:
    """Return a step under the text that it has in the names of an automatic root."""
    if step.name is None or steps.COMPILED_STEP not in step.name:
        return step
    kept = [part for part in step.name.split(".") if part != steps.COMPILED_STEP]
    return step._replace(name=".".join(kept) if kept else None)
