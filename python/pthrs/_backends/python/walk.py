"""Dotted names for the leaves of a graph, counted before they are built.

One depth-first pass (Tarjan's) finds the values that lie on cycles and condenses the graph to
the branches that lead to a leaf, each with its totals. Only then are the branches expanded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from ..._base.limits import Cost, Parsing, exceeded
from ..._table.table import Note

Kind: TypeAlias = Literal["mapping", "module", "other"]
#: A step of `None` leads to a value that stands in its parent's place.
Steps: TypeAlias = Sequence[tuple[str | None, Any]]

_SATURATED = 1 << 64


class Leaf(NamedTuple):
    """A tensor, or a `Note` that has yet to get its name."""

    value: Any


class Fork(NamedTuple):
    kind: Kind
    steps: Steps


class Attribute(NamedTuple):
    """One of a tensor's. Values within it are walked apart from the rest, and modules not at all,
    so that an attribute that refers back makes no cycle and costs no other name.
    """

    value: Any


class Named(NamedTuple):
    """Names, not yet unique, with their leaves; and the way that an automatic root took."""

    rows: list[tuple[str, Any]]
    root: list[str]
    rivals: list[str]
    notes: list[Note]


class _Branch:
    """A leaf, or steps that each lead to at least one."""

    __slots__ = ("depth", "edges", "kind", "leaf", "names", "steps", "tensors", "text")

    def __init__(self, kind: Kind, edges: list[tuple[str | None, _Branch]], leaf: Any = None):
        self.edges, self.leaf = edges, leaf
        tensors = int(not edges and type(leaf) is not Note)
        names, steps, text, depth = (0 if edges else 1), 0, 0, 0
        for step, child in edges:
            names += child.names
            tensors += child.tensors
            steps += 1 + child.steps
            length = 0 if step is None else len(step.encode("utf-8", "surrogatepass")) + 1
            text += child.text + child.names * length
            depth = max(depth, child.depth + (step is not None))
        # An automatic root enters only what holds a tensor.
        self.kind = kind if tensors else "other"
        self.tensors: int = min(tensors, _SATURATED)
        self.names: int = min(names, _SATURATED)
        self.steps: int = min(steps, _SATURATED)
        self.text: int = min(text, _SATURATED)
        self.depth: int = depth


class _Visit:
    """A value being walked, or walked already."""

    __slots__ = (
        "cyclic",
        "first_edges",
        "inside",
        "kind",
        "later",
        "later_edges",
        "lowest",
        "order",
        "pending",
        "step",
        "unsettled",
        "value",
    )

    def __init__(self, value: Any, order: int, step: str | None, fork: Fork, inside: bool) -> None:
        self.value = value  # held so that its id stays its own
        self.order = self.lowest = order
        self.step, self.kind, self.inside = step, fork.kind, inside
        self.pending = iter(() if inside and fork.kind == "module" else fork.steps)
        self.unsettled = True
        self.cyclic = False
        # What it leads to this time and, once they differ, on any later path.
        self.first_edges: list[tuple[str | None, _Branch]] = []
        self.later_edges: list[tuple[str | None, _Branch]] | None = None
        self.later: _Branch | None = None

    def add(self, step: str | None, first: _Branch | None, later: _Branch | None) -> None:
        if first is not later and self.later_edges is None:
            self.later_edges = self.first_edges.copy()
        if first is not None:
            self.first_edges.append((step, first))
        if later is not None and self.later_edges is not None:
            self.later_edges.append((step, later))

    def finish(self) -> _Branch | None:
        first = _Branch(self.kind, self.first_edges) if self.first_edges else None
        if not self.cyclic and self.later_edges is None:
            self.later = first
        elif not self.cyclic and self.later_edges:
            self.later = _Branch(self.kind, self.later_edges)
        return first


def _condense(root: Any, describe: Callable[[Any], Leaf | Fork | None]) -> _Branch | None:
    top = _Visit(None, -1, None, Fork("other", [(None, root)]), False)
    path, component = [top], []
    visits: dict[int, _Visit] = {}
    while True:
        visit = path[-1]
        for step, value in visit.pending:
            if inside := type(value) is Attribute:
                value = value.value
            inside |= visit.inside
            if (known := visits.get(key := 2 * id(value) + inside)) is not None:
                if known.unsettled:
                    visit.cyclic, visit.lowest = True, min(visit.lowest, known.order)
                else:
                    visit.add(step, known.later, known.later)
            elif isinstance(found := describe(value), Leaf):
                leaf = _Branch("other", [], found.value)
                visit.add(step, leaf, leaf)
            elif found is not None:
                child = visits[key] = _Visit(value, len(visits), step, found, inside)
                path.append(child)
                component.append(child)
                break
        else:
            if visit is top:
                return top.first_edges[0][1] if top.first_edges else None
            path.pop()
            visit.cyclic |= visit.lowest < visit.order or component[-1] is not visit
            if visit.lowest == visit.order:
                while visit.unsettled:
                    component.pop().unsettled = False
            path[-1].lowest = min(path[-1].lowest, visit.lowest)
            first = visit.finish()
            path[-1].add(visit.step, first, visit.later)


def _enter_root(branch: _Branch, keys: Sequence[str], named: Named) -> _Branch:
    while branch.kind == "mapping":
        children = {step: child for step, child in branch.edges[::-1] if child.kind != "other"}
        found = [key for key in keys if key in children]
        if not found:
            break
        named.rivals.extend(".".join([*named.root, key]) for key in found[1:])
        named.root.append(found[0])
        branch = children[found[0]]
    return branch


def _expand(branch: _Branch) -> Iterator[tuple[str, Any]]:
    steps: list[str] = []
    pending: list[tuple[int, str | None, _Branch]] = [(0, None, branch)]
    while pending:
        depth, step, branch = pending.pop()
        del steps[depth:]
        if step is not None:
            steps.append(step)
        if branch.edges:
            pending.extend((len(steps), *edge) for edge in reversed(branch.edges))
        else:
            yield ".".join(steps) if steps or not branch.tensors else "tensor", branch.leaf


def name_leaves(
    root: Any, describe: Callable[[Any], Leaf | Fork | None], parsing: Parsing, axes: int = 0
) -> Named:
    """Name every leaf. A value on a cycle is walked once, any other under every path to it."""
    named = Named([], [], [], [])
    branch = _condense(root, describe)
    if branch is None:
        return named
    # The keys that an automatic root enters are steps too, so they count towards the depth.
    if branch.depth > parsing.max_depth:
        raise exceeded("max_depth", parsing.max_depth, "the steps in a tensor's name")
    branch = _enter_root(branch, parsing.roots, named)
    if branch.tensors > parsing.max_tensors:
        raise exceeded("max_tensors", parsing.max_tensors, "the number of tensor names")
    if branch.steps > parsing.max_objects:
        raise exceeded("max_objects", parsing.max_objects, "the steps taken to name the tensors")
    if branch.text > parsing.max_bytes:
        raise exceeded("max_bytes", parsing.max_bytes, "the text of the tensors' names")
    parsing.memory.spend(branch.names * (Cost.NAME + axes * Cost.AXIS))
    parsing.memory.spend((branch.names - branch.tensors) * Cost.NOTE)
    parsing.memory.spend(branch.text * Cost.DECODED_BYTE)
    for name, leaf in _expand(branch):
        if type(leaf) is Note:
            named.notes.append(leaf._replace(name=name))
        else:
            named.rows.append((name, leaf))
    return named
