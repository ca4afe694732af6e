"""The few saved values that say how a tensor was cut, read from a graph's nodes."""

from collections.abc import Sequence
from typing import Any

from ..._base.errors import CorruptCheckpointError, UnsupportedError
from ..._base.limits import Budget, Cost
from ..._graph.nodes import Call, Dict, Global, Node, meaning, modern_name, pairs
from ..._table.lossless import Lossless
from ..._table.records import INT64_MAX, MAX_AXES, Shape, check_shape
from ..._table.table import Graph, Path, Table

# A backend follows each path by itself, which for very many would take quadratic time.
_MOST_PATHS = 64


def malformed(what: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"it has no valid {what}")


def class_of(node: Node) -> str:
    """The `module.name` of an object's class, or nothing."""
    function = meaning(node.function) if type(node) is Call else None
    return modern_name(function) if type(function) is Global else ""


def count(node: Node, what: str) -> int:
    if type(node) is not int or not 0 <= node <= INT64_MAX:
        raise malformed(what)
    return node


class Values:
    """A pickle can use one value in many places, so each look at one is charged for."""

    def __init__(self, graph: Graph | Lossless, memory: Budget) -> None:
        self._memory = memory
        self._slots = dict(zip(map(id, graph.leaves), graph.slots.tolist(), strict=True))

    def slot(self, node: Node) -> int | None:
        """That of the tensor which a node stands for."""
        return self._slots.get(id(node))

    def items(self, node: Node, what: str) -> list[Any]:
        if type(node) not in (tuple, list):
            raise malformed(what)
        self._memory.spend(len(node) * Cost.STEP)
        return list(map(meaning, node))

    def counts(self, node: Node, what: str) -> Shape:
        numbers = self.items(node, what)
        if not set(map(type, numbers)) <= {int}:
            raise malformed(what)
        count(min(numbers, default=0), what)
        count(max(numbers, default=0), what)
        return tuple(numbers)

    def shape(self, node: Node, what: str) -> Shape:
        if len(shape := self.counts(node, what)) > MAX_AXES:
            raise UnsupportedError(f"it has {len(shape)} axes, and NumPy allows {MAX_AXES}")
        check_shape(shape, shape)
        return shape

    def mapping(self, node: Node, what: str) -> dict[str, Any]:
        """The entries that have text for a key."""
        if type(node) is not Dict:
            raise malformed(what)
        return {k: value for k, value in pairs(self.items(node.entries, what)) if type(k) is str}

    def beside_tensors(self, node: Node) -> list[str]:
        """The keys of a state dict whose values are no tensors."""
        entries = self.mapping(node, "state dict") if type(node) is Dict else {}
        return [key for key, value in entries.items() if self.slot(value) is None]

    def fields(self, node: Node, what: str, positional: Sequence[str] = ()) -> dict[str, Any]:
        """An object's attributes and slots. Its arguments go by the `positional` names."""
        if type(node) is not Call:
            raise malformed(what)
        found = dict(zip(positional, map(meaning, node.args), strict=False))
        state = meaning(node.state)
        for part in map(meaning, state if type(state) is tuple and len(state) == 2 else [state]):
            found |= self.mapping(part, what) if type(part) is Dict else {}
        return found


def excerpt(table: Table, paths: Sequence[Path], memory: Budget) -> tuple[Values, list[Any]]:
    """The node that each path leads to, or `None`, with no more of the graph than that takes."""
    if table.excerpt is not None and len(paths) <= _MOST_PATHS:
        graph = table.excerpt(paths)
        return Values(graph, memory), list(map(meaning, graph.root))
    values = Values(graph := table.graph(), memory)
    mappings: dict[int, dict[str | int, Node]] = {}
    found = []
    for path in paths:
        node = meaning(graph.root)
        for step in path:
            if type(node) is Dict:
                if id(node) not in mappings:
                    entries = pairs(list(map(meaning, node.entries)))
                    mappings[id(node)] = {key: own for key, own in entries if is_step(key)}
                node = mappings[id(node)].get(step)
            else:
                fits = type(node) in (tuple, list) and isinstance(step, int) and step < len(node)
                node = meaning(node[step]) if fits else None
        found.append(node)
    return values, found


def is_step(key: Node) -> bool:
    """Whether a path can have this key."""
    return (type(key) is str and key.isascii()) or (type(key) is int and 0 <= key < 1 << 31)
