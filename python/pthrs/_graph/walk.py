"""Walks over a graph. None recurses, and each enters a node once, however many paths reach it.

Each takes a function that says where a node leads. That function prunes the walk by returning
nothing for a node. A budget, if one is given, is charged for each edge.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from .._base.limits import Budget
from .nodes import Node, linked_nodes
from .steps import Step, all_steps

Children: TypeAlias = Callable[[Node], Sequence[Node]]


class Trail(NamedTuple):
    """The last step to a value, and the trail to that step's node, or `None` at the root.

    Trails share their beginnings, so that deep nesting costs no more than wide.
    """

    step: Step
    before: Trail | None

    def steps(self) -> list[Step]:
        """Return all its steps, from the root."""
        steps = []
        trail: Trail | None = self
        while trail:
            steps.append(trail.step)
            trail = trail.before
        return steps[::-1]

    def path(self) -> str:
        """Return its dotted name."""
        return ".".join(step.name for step in self.steps() if step.name is not None)


def walk(
    tops: Sequence[Node],
    children: Children = linked_nodes,
    *,
    budget: Budget | None = None,
    seen: set[int] | None = None,
) -> Iterator[Node]:
    """Yield these nodes and all that they lead to, depth first and in order, parents first.

    Nodes whose ids are in `seen` are passed over, and the ids of the others are added to it. So
    `children` must return nodes of the graph, and no temporary ones, whose ids could be used again.
    """
    seen = set() if seen is None else seen
    pending = list(reversed(tops))
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        found = children(node)
        if found:
            if budget:
                budget.spend(len(found))
            pending += reversed(found)


def walk_children_first(
    tops: Iterable[Node],
    children: Children = linked_nodes,
    *,
    budget: Budget | None = None,
    seen: set[int] | None = None,
) -> Iterator[Node]:
    """As `walk`, but yield a node after its children, except those that close a cycle."""
    seen = set() if seen is None else seen
    path: list[tuple[Node, Iterator[Node]]] = [(None, iter(tops))]
    while path:
        for node in path[-1][1]:
            if id(node) not in seen:
                seen.add(id(node))
                found = children(node)
                if budget:
                    budget.spend(len(found))
                path.append((node, iter(found)))
                break
        else:
            node, _ = path.pop()
            if path:
                yield node


def walk_steps(
    root: Node, steps_of: Callable[[Node], Sequence[Step]] = all_steps
) -> Iterator[Trail]:
    """Yield a trail for each step under a root, depth first and in order.

    A value that several steps lead to is yielded for each of them, but entered only at the first.
    """
    seen = {id(root)}
    path: list[tuple[Trail | None, Iterator[Step]]] = [(None, iter(steps_of(root)))]
    while path:
        before, pending = path[-1]
        for step in pending:
            trail = Trail(step, before)
            yield trail
            if id(step.value) not in seen:
                seen.add(id(step.value))
                path.append((trail, iter(steps_of(step.value))))
                break
        else:
            path.pop()


def find_cycles(root: Node, children: Children = linked_nodes) -> dict[int, int]:
    """Return, by id, a number for each node on a cycle. Nodes that lead to each other share one.

    This is Kosaraju's algorithm: taken in the reverse of the order in which they were finished,
    each node's ancestors that have no number yet are those that it also leads to.
    """
    parents: dict[int, list[Node]] = {id(root): []}

    def children_noting_parent(node: Node) -> Sequence[Node]:
        found = children(node)
        for child in found:
            parents.setdefault(id(child), []).append(node)
        return found

    finished = list(walk_children_first([root], children_noting_parent))
    numbers: dict[int, int] = {}
    placed: set[int] = set()
    for number, node in enumerate(reversed(finished)):
        if any(id(parent) not in placed for parent in parents[id(node)]) and id(node) not in placed:
            members = walk([node], lambda member: parents[id(member)], seen=placed)
            numbers.update((id(member), number) for member in members)
        placed.add(id(node))
    return numbers
