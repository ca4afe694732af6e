"""Reading the few saved values that say how a checkpoint is laid out, and checking their types."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._base.errors import CorruptCheckpointError, UnsupportedError
from .._base.limits import Budget, Cost
from .._graph.nodes import Call, Dict, Node, meaning, pairs
from .._graph.steps import attribute_dicts
from .._table.lossless import Lossless
from .._table.records import INT64_MAX, MAX_AXES, Shape, check_shape
from .._table.table import Graph, Path, Table

T = TypeVar("T")

# A backend follows each path by itself, which for very many would take quadratic time.
_MOST_PATHS = 96


def malformed(what: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"it has no valid {what}")


def count(node: Node, what: str) -> int:
    """Return a saved integer that is not negative and fits 64 bits, or raise."""
    if type(node) is not int or not 0 <= node <= INT64_MAX:
        raise malformed(what)
    return node


def is_path_key(key: Node) -> bool:
    """Return whether both backends can follow a path through this key of a mapping."""
    return (type(key) is str and key.isascii()) or (type(key) is int and 0 <= key < 1 << 31)


class FieldReader:
    """Reads a graph's nodes as values of an expected type. `what` names one in an error.

    A pickle can use one value in many places, so each look at one is charged for.
    """

    def __init__(self, graph: Graph | Lossless, memory: Budget) -> None:
        self._memory = memory
        self._slots = dict(zip(map(id, graph.leaves), graph.slots.tolist(), strict=True))
        self._results: dict[int, Any] = {}

    def once(self, node: Node, read: Callable[[], T]) -> T:
        """Return what `read` gives for a node that many values share, calling it only once."""
        if id(node) not in self._results:
            self._results[id(node)] = read()
        result: T = self._results[id(node)]
        return result

    def slot(self, node: Node) -> int | None:
        """Return the slot of the tensor that a node is, if it is one."""
        return self._slots.get(id(node))

    def items(self, node: Node, what: str) -> list[Any]:
        """Return the items of a list or a tuple."""
        if type(node) not in (tuple, list):
            raise malformed(what)
        self._memory.spend(len(node) * Cost.STEP)
        return list(map(meaning, node))

    def counts(self, node: Node, what: str) -> Shape:
        """Return a sequence of what `count` accepts."""
        numbers = self.items(node, what)
        if not set(map(type, numbers)) <= {int}:
            raise malformed(what)
        count(min(numbers, default=0), what)
        count(max(numbers, default=0), what)
        return tuple(numbers)

    def shape(self, node: Node, what: str) -> Shape:
        """Return a shape that a tensor can have."""
        shape = self.counts(node, what)
        if len(shape) > MAX_AXES:
            raise UnsupportedError(f"it has {len(shape)} axes, and NumPy allows {MAX_AXES}")
        check_shape(shape, shape)
        return shape

    def mapping(self, node: Node, what: str) -> dict[str, Any]:
        """Return those entries of a mapping that have text for a key."""
        if type(node) is not Dict:
            raise malformed(what)
        entries = pairs(self.items(node.entries, what))
        return {key: value for key, value in entries if type(key) is str}

    def attributes(self, node: Node, what: str, positional: Sequence[str] = ()) -> dict[str, Any]:
        """Return an object's attributes and slots, and its arguments under `positional` names."""
        if type(node) is not Call:
            raise malformed(what)
        found = dict(zip(positional, map(meaning, node.args), strict=False))
        for part in attribute_dicts(node.state) or ():
            found |= self.mapping(part, what)
        return found


def excerpt(table: Table, paths: Sequence[Path], memory: Budget) -> tuple[FieldReader, list[Any]]:
    """Return a reader, and the node that each path leads to or `None`.

    Where the backend can, it builds no more of the graph than that takes.
    """
    if table.excerpt is not None and len(paths) <= _MOST_PATHS:
        graph = table.excerpt(paths)
        return FieldReader(graph, memory), list(map(meaning, graph.root))

    graph = table.graph()
    mappings: dict[int, dict[str | int, Node]] = {}

    def follow(node: Node, key: str | int) -> Node:
        if type(node) is Dict:
            if id(node) not in mappings:
                entries = pairs(list(map(meaning, node.entries)))
                mappings[id(node)] = {
                    saved: value for saved, value in entries if is_path_key(saved)
                }
            return mappings[id(node)].get(key)
        if type(node) in (tuple, list) and isinstance(key, int) and key < len(node):
            return meaning(node[key])
        return None

    found = []
    for path in paths:
        node = meaning(graph.root)
        for key in path:
            node = follow(node, key)
        found.append(node)
    return FieldReader(graph, memory), found
