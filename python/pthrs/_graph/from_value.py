"""From values in memory to a graph, with identity and cycles kept, and no recursion."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any, Generic, TypeVar

from .data import Data, plain_containers
from .nodes import Dict, Global, Node, Set

#: What a subclass passes down from a value to those within it.
Scope = TypeVar("Scope")

_LITERALS = frozenset((type(None), bool, int, float, str, bytes, bytearray, Global))
# Smaller containers cost less to give nodes than to test.
_SHORTEST_DATA = 32
# In place of a node, for a container that lies within a `Data`.
_WITHIN_DATA = (None, None)


class GraphBuilder(ABC, Generic[Scope]):
    """Gives each value one node. It knows Python's own containers, and a subclass all else.

    A mutable node starts empty and is filled later, which is how cycles close.
    """

    def __init__(self) -> None:
        #: By a value's id: its node, and the value itself, so that no other can take that id.
        self._made: dict[int, tuple[Node, Any]] = {}
        self._unfilled: list[tuple[Callable[[Any, Any, Scope], None], Node, Any, Scope]] = []

    @abstractmethod
    def convert(self, value: Any, scope: Scope) -> Node:
        """Return the node for any other value. What may nest deeply must go through `defer`."""

    def may_be_data(self) -> bool:
        """Return whether plain data may become a `Data` leaf, with no nodes for its parts."""
        return False

    def build(self, value: Any, scope: Scope) -> Node:
        """Return a value's whole graph."""
        root = self.node(value, scope)
        unfilled = self._unfilled
        while unfilled:
            fill, shell, source, shell_scope = unfilled.pop()
            waiting = len(unfilled)
            fill(shell, source, shell_scope)
            # The first child is to be filled first, so that values are met in the pickle's order.
            unfilled[waiting:] = unfilled[waiting:][::-1]
        return root

    def defer(
        self, fill: Callable[[Any, Any, Scope], None], shell: Node, source: Any, scope: Scope
    ) -> Node:
        """Return an empty node, for which `fill(shell, source, scope)` will be called."""
        self._unfilled.append((fill, shell, source, scope))
        return shell

    def node(self, value: Any, scope: Scope) -> Node:
        if type(value) in _LITERALS:
            return value
        if id(value) not in self._made:
            if type(value) is tuple:
                self._make_tuples(value, scope)
            else:
                self._made[id(value)] = (self._start(value, scope), value)
        made = self._made[id(value)]
        return Data(value) if made is _WITHIN_DATA else made[0]

    def nodes(self, values: Iterable[Any], scope: Scope) -> list[Node]:
        return [value if type(value) in _LITERALS else self.node(value, scope) for value in values]

    def entries(self, pairs: Iterable[tuple[Any, Any]], scope: Scope) -> list[Node]:
        """Return the nodes of keys and values in turn."""
        return self.nodes(chain.from_iterable(pairs), scope)

    def _start(self, value: Any, scope: Scope) -> Node:
        kind = type(value)
        if kind is set or kind is frozenset:
            return self.defer(self.fill_set, Set([], frozen=kind is frozenset), value, scope)
        if kind is not list and kind is not dict:
            return self.convert(value, scope)
        if len(value) >= _SHORTEST_DATA and self.may_be_data():
            containers = plain_containers(value, taken=self._made.keys())
            if containers is not None:
                self._made.update(dict.fromkeys(containers, _WITHIN_DATA))
                return Data(value)
        if kind is list:
            return self.defer(self.fill_list, [], value, scope)
        return self.defer(self.fill_dict, Dict([]), value, scope)

    def _make_tuples(self, top: tuple[Any, ...], scope: Scope) -> None:
        """Make a tuple's node, after those of the tuples inside it."""
        path = [(top, iter(top))]
        while path:
            value, items = path[-1]
            for item in items:
                if type(item) is tuple and id(item) not in self._made:
                    path.append((item, iter(item)))
                    break
            else:
                path.pop()
                self._made[id(value)] = (tuple(self.nodes(value, scope)), value)

    def fill_list(self, shell: list[Node], items: Iterable[Any], scope: Scope) -> None:
        shell += self.nodes(items, scope)

    def fill_dict(self, shell: Dict, mapping: Mapping[Any, Any], scope: Scope) -> None:
        shell.entries = self.entries(mapping.items(), scope)

    def fill_set(self, shell: Set, members: Iterable[Any], scope: Scope) -> None:
        # The order of text in a set differs from one process to the next.
        text = sorted(member for member in members if type(member) is str)
        others = [member for member in members if type(member) is not str]
        shell.items = self.nodes([*text, *others], scope)
