"""The inert values of a parsed pickle, as either backend hands them over.

A node is `None`, a bool, int, float, str, bytes, bytearray, tuple or list, one of the classes
here, or a leaf that stands for a tensor. Nothing in a graph is ever hashed or compared, so a
hostile file cannot make building one slow or deep.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from .records import Shape

Node: TypeAlias = Any

_RENAMED_MODULES = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "torch.tensor": "torch._tensor",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core._multiarray_umath": "numpy._core.multiarray",
    "numpy._core._multiarray_umath": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
}


@dataclass(frozen=True, slots=True, repr=False)
class Global:
    """A class, function or constant that the file names. It was never imported."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"

    def __repr__(self) -> str:
        return f"Global({str(self)!r})"


def modern_name(symbol: Global) -> str:
    """`module.name` as today's Python, torch and NumPy spell it."""
    return f"{_RENAMED_MODULES.get(symbol.module, symbol.module)}.{symbol.name}"


class OldText(bytes):
    """A Python 2 `str`: text or binary data, and only its use tells which."""

    __slots__ = ()


class Dict:
    """A mapping, as keys and values in turn. Keys may repeat and need not be hashable."""

    __slots__ = ("entries",)

    def __init__(self, entries: list[Node]) -> None:
        self.entries = entries


class Set:
    """A set's members, in saved order."""

    __slots__ = ("frozen", "items")

    def __init__(self, items: list[Node], frozen: bool) -> None:
        self.items, self.frozen = items, frozen


class Sparse(NamedTuple):
    """A sparse tensor, with its dense parts by name."""

    layout: str
    shape: Shape
    parts: tuple[tuple[str, Node], ...]


class Call:
    """A call that was not made, and all that the pickle did to its result.

    A persistent id has `None` for its `function` and the id as its only argument. `meaning` is
    the node that a known call stands for, and otherwise the call itself.
    """

    __slots__ = ("_meaning", "args", "entries", "function", "items", "state")

    def __init__(self, function: Node, args: tuple[Node, ...]) -> None:
        self.function = function
        self.args = args
        self.items: list[Node] = []
        self.entries: list[Node] = []
        self.state: Node = None
        # Boxed, since a call can stand for None and must not refer to itself.
        self._meaning: tuple[Node] | None = None

    @property
    def meaning(self) -> Node:
        return self if self._meaning is None else self._meaning[0]

    @meaning.setter
    def meaning(self, node: Node) -> None:
        self._meaning = None if node is self else (node,)


def meaning(node: Node) -> Node:
    """What a node stands for."""
    return node.meaning if type(node) is Call else node


def pairs(entries: list[Node]) -> Iterator[tuple[Node, Node]]:
    """Keys with their values."""
    return zip(entries[::2], entries[1::2], strict=True)


def children(node: Node) -> Sequence[Node]:
    """The nodes that its value is built from."""
    if type(node) in (tuple, list):
        return node  # type: ignore[no-any-return]
    if type(node) is Dict:
        return node.entries
    if type(node) is Set:
        return node.items
    if type(node) is Call:
        return [node.args, node.items, node.entries, node.state]
    return [part for _, part in node.parts] if type(node) is Sparse else ()
