"""Finding the distributed tensors in one rank's graph, and putting whole ones in their places."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..._backends.python.names import DTENSORS, SHARDED_TENSORS
from ..._base.limits import Budget, Cost
from ..._graph.nodes import Call, Dict, Node, Set, Sparse, children, meaning
from ..._table.table import Path
from .values import class_of, is_step

#: A node's parent, its position among that one's `children`, and the parent's trail; or `None`.
Trail: TypeAlias = Any


def is_distributed(node: Node) -> bool:
    return class_of(node) in DTENSORS + SHARDED_TENSORS


def outermost(root: Node) -> Iterator[tuple[Node, Trail]]:
    """Each value in a graph once, in saved order, except those inside a distributed tensor."""
    pending: list[tuple[Node, Trail]] = [(root, None)]
    seen = set[int]()
    while pending:
        node, trail = pending.pop()
        if id(node := meaning(node)) not in seen:
            seen.add(id(node))
            yield node, trail
            inner = () if is_distributed(node) else children(node)
            pending += [(inner[at], (node, at, trail)) for at in reversed(range(len(inner)))]


class Way(NamedTuple):
    """Where a value is: at the end of a `path`, and from there by positions among `children`."""

    path: Path
    rest: Sequence[int]

    @classmethod
    def of(cls, trail: Trail, memory: Budget) -> "Way":
        steps = []
        while trail:
            memory.spend(Cost.STEP)
            parent, at, trail = trail
            steps.append((parent, at))
        path: list[str | int] = []
        while steps:
            parent, at = steps[-1]
            if type(parent) is Dict and at % 2 and is_step(meaning(parent.entries[at - 1])):
                path.append(meaning(parent.entries[at - 1]))
            elif type(parent) in (tuple, list):
                path.append(at)
            else:
                break
            steps.pop()
        return cls(tuple(path), [at for _, at in reversed(steps)])

    def onward(self, node: Node) -> Node:
        """From the end of the path to the value, or `None`."""
        for at in self.rest:
            inner = children(node)
            node = meaning(inner[at]) if at < len(inner) else None
        return node


class Replacing:
    """Changes a graph in place. `leaves` has, by id, what is to stand for some meanings."""

    def __init__(self, leaves: Mapping[int, Node]) -> None:
        self._leaves = leaves
        #: By id, each node that has been met and what it has become.
        self._met: dict[int, tuple[Node, Node]] = {}
        self._unchanged: list[Node] = []

    def run(self, root: Node) -> Node:
        root = self._new(root)
        while self._unchanged:
            node = self._unchanged.pop()
            if type(node) is Call:
                node.function, node.args = self._new(node.function), self._new(node.args)
                node.meaning, lists = (
                    self._new(node.meaning),
                    [node.items, node.entries, node.states],
                )
            else:
                lists = [children(node)]  # type: ignore[list-item]
            for own in lists:
                own[:] = map(self._new, own)
        return root

    def _new(self, top: Node) -> Node:
        """A tuple is made anew, after its items. It can hold only older tuples, so this ends."""
        pending = [top]
        while pending:
            if id(node := pending.pop()) in self._met:
                continue
            new = self._leaves.get(id(meaning(node)), node)
            if new is node and type(node) in (tuple, Sparse):
                if later := [own for own in children(node) if id(own) not in self._met]:
                    pending += node, *later
                    continue
                new = tuple(self._met[id(own)][1] for own in children(node))
                if type(node) is Sparse:
                    new = node._replace(parts=tuple(zip(dict(node.parts), new, strict=True)))
            elif new is node and type(node) in (list, Dict, Set, Call):
                self._unchanged.append(node)
            self._met[id(node)] = node, new
        return self._met[id(top)][1]
