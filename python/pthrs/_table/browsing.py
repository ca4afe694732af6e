"""Reading the same field of very many saved values at once, without a Python object for each.

The metadata of a large job describes a million pieces. A `Browser` refers to its values by
handles, which are integers in NumPy arrays: a handle that is not negative is that very integer,
`NONE` is `None`, and any other stands for a value that only the browser knows.
"""

from itertools import chain
from typing import Any, Protocol

import numpy as np

from .._base.dtypes import Array
from .._graph.nodes import Call, Dict, Node, meaning
from .records import INT64_MAX
from .vectors import vector

NONE = -1


class Browser(Protocol):
    """Each method takes a vector of handles. A known call is always replaced by its meaning."""

    def root(self) -> Array:
        """Return the handle of the saved object, as a vector of one."""

    def states(self, objects: Array) -> Array:
        """Return each object's state, or `NONE` for what is not an object."""

    def lengths(self, containers: Array, mappings: bool) -> Array:
        """Return how many `children` each mapping, or else each sequence, has. Others give -1."""

    def children(self, containers: Array) -> Array:
        """Return the items of each sequence, or the keys and values of each mapping, in turn."""

    def lookup(self, mappings: Array, key: str) -> Array:
        """Return each mapping's value for a key, or `NONE`."""

    def texts(self, values: Array) -> tuple[Array, list[str]]:
        """Return each value's position among the distinct strings, or -1, and those strings."""

    def nodes(self, values: Array) -> list[Node]:
        """Return the values as nodes of a graph, in which tensors have no slots."""


class GraphBrowser:
    """A browser of nodes that have been built already."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._nodes: list[Node] = [None]
        self._handles = {id(None): NONE}

    def _handle(self, node: Node) -> int:
        node = meaning(node)
        if type(node) is int and 0 <= node <= INT64_MAX:
            return node
        if id(node) not in self._handles:
            self._nodes.append(node)
            self._handles[id(node)] = -len(self._nodes)
        return self._handles[id(node)]

    def nodes(self, values: Array) -> list[Node]:
        return [handle if handle >= 0 else self._nodes[-1 - handle] for handle in values.tolist()]

    def root(self) -> Array:
        return vector([self._handle(self._root)])

    def states(self, objects: Array) -> Array:
        nodes = self.nodes(objects)
        return vector(self._handle(node.state) if type(node) is Call else NONE for node in nodes)

    def lengths(self, containers: Array, mappings: bool) -> Array:
        nodes = self.nodes(containers)
        if mappings:
            return vector(len(node.entries) if type(node) is Dict else -1 for node in nodes)
        return vector(len(node) if type(node) in (tuple, list) else -1 for node in nodes)

    def children(self, containers: Array) -> Array:
        nodes = (node for node in self.nodes(containers) if type(node) in (Dict, tuple, list))
        lists = (node.entries if type(node) is Dict else node for node in nodes)
        return vector(map(self._handle, chain.from_iterable(lists)))

    def lookup(self, mappings: Array, key: str) -> Array:
        return vector(self._value_of(node, key) for node in self.nodes(mappings))

    def _value_of(self, mapping: Node, key: str) -> int:
        entries = mapping.entries if type(mapping) is Dict else []
        # Of keys that repeat, the last counts.
        for at in range(len(entries) - 2, -1, -2):
            saved_key = meaning(entries[at])
            if type(saved_key) is str and saved_key == key:
                return self._handle(entries[at + 1])
        return NONE

    def texts(self, values: Array) -> tuple[Array, list[str]]:
        positions: dict[str, int] = {}
        found = vector(
            positions.setdefault(node, len(positions)) if type(node) is str else -1
            for node in self.nodes(values)
        )
        return found, list(positions)


class NativeBrowser:
    """The Rust extension's browser, which takes and gives vectors as bytes."""

    def __init__(self, native: Any) -> None:
        self._native = native

    def root(self) -> Array:
        return vector([self._native.root()])

    def states(self, objects: Array) -> Array:
        return _unpacked(self._native.states(objects.tobytes()))

    def lengths(self, containers: Array, mappings: bool) -> Array:
        return _unpacked(self._native.lengths(containers.tobytes(), mappings))

    def children(self, containers: Array) -> Array:
        return _unpacked(self._native.children(containers.tobytes()))

    def lookup(self, mappings: Array, key: str) -> Array:
        return _unpacked(self._native.lookup(mappings.tobytes(), key))

    def texts(self, values: Array) -> tuple[Array, list[str]]:
        positions, strings = self._native.texts(values.tobytes())
        return _unpacked(positions), strings

    def nodes(self, values: Array) -> list[Node]:
        containers = self._native.nodes(values[values < 0].tobytes())[::-1]
        return [handle if handle >= 0 else containers.pop() for handle in values.tolist()]


def _unpacked(data: bytes) -> Array:
    return np.frombuffer(data, np.int64)
