"""The inert values of a parsed pickle, as either backend hands them over.

A node is `None`, a bool, int, float, str, bytes, bytearray, tuple or list, one of the classes
here, or a leaf that stands for a tensor. Nothing in a graph is ever hashed or compared, so a
hostile file cannot make building one slow or deep.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

Node: TypeAlias = Any

# The opcodes that make a call.
REDUCE = ord("R")
NEWOBJ = 0x81
NEWOBJ_EX = 0x92
#: OBJ, which stands for INST too, since they do the same.
INST = ord("o")
#: BINPERSID, which stands for PERSID too.
PERSISTENT = ord("Q")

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
    """A class, function or constant that the file names. It was never imported.

    Attributes:
        module: The module's name, as the file spells it.
        name: Its name in that module.
    """

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"

    def __repr__(self) -> str:
        return f"Global({str(self)!r})"


def modern_name(symbol: Global) -> str:
    """Return `module.name` as today's Python, torch and NumPy spell it."""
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
        self.items = items
        self.frozen = frozen


class Sparse(NamedTuple):
    """A sparse tensor, with its dense parts by name."""

    layout: str
    shape: tuple[int, ...]
    parts: tuple[tuple[str, Node], ...]


class Call:
    """A call that was not made, and all that the pickle did to its result.

    A persistent id has `None` for its `function` and the id as its only argument.

    Attributes:
        items, entries: What was appended to it, and the keys and values set on it, in turn.
        keywords: How many of `entries`, from the first, are keyword arguments instead.
        states: What each BUILD gave it. `state` is the last, or `None`.
        meaning: The node that a known call stands for, and otherwise the call itself. One that
            only says which class an object has stands for a call of that class.
    """

    __slots__ = ("_meaning", "args", "entries", "function", "items", "keywords", "opcode", "states")

    def __init__(self, function: Node, args: tuple[Node, ...], opcode: int = REDUCE) -> None:
        self.function = function
        self.args = args
        self.opcode = opcode
        self.items: list[Node] = []
        self.entries: list[Node] = []
        self.keywords = 0
        self.states: list[Node] = []
        # Boxed, since a call can stand for None and must not refer to itself.
        self._meaning: tuple[Node] | None = None

    @property
    def state(self) -> Node:
        return self.states[-1] if self.states else None

    @state.setter
    def state(self, node: Node) -> None:
        self.states = [] if node is None else [node]

    @property
    def meaning(self) -> Node:
        return self if self._meaning is None else self._meaning[0]

    @meaning.setter
    def meaning(self, node: Node) -> None:
        self._meaning = None if node is self else (node,)


class Unread:
    """A leaf that has no slot, being no part of the saved structure: a storage, for one."""

    __slots__ = ()


#: The types of node that hold other nodes.
CONTAINERS = frozenset((tuple, list, Dict, Set, Sparse, Call))


def meaning(node: Node) -> Node:
    """Return what a node stands for."""
    return node.meaning if type(node) is Call else node


def global_name(node: Node) -> str:
    """Return the modern `module.name` of the global that a node stands for, or `""`."""
    symbol = meaning(node)
    return modern_name(symbol) if type(symbol) is Global else ""


def called_name(node: Node) -> str:
    """Return the modern `module.name` of the function or class that a node calls, or `""`."""
    return global_name(node.function) if type(node) is Call else ""


def effect_subject(effect: Call) -> Node:
    """Return the object that a call whose result was thrown away acts on, or `None`."""
    first = effect.args[0] if effect.args else None
    return first if type(first) in (Call, Dict, list, Set) else None


def pairs(entries: list[Node]) -> Iterator[tuple[Node, Node]]:
    """Return the keys with their values."""
    return zip(entries[::2], entries[1::2], strict=True)


def children(node: Node) -> Sequence[Node]:
    """Return what a value is built from. For a call: its arguments, items, entries and state."""
    kind = type(node)
    if kind is tuple or kind is list:
        return node  # type: ignore[no-any-return]
    if kind is Dict:
        return node.entries  # type: ignore[no-any-return]
    if kind is Set:
        return node.items  # type: ignore[no-any-return]
    if kind is Call:
        return [node.args, node.items, node.entries, node.state]
    return [part for _, part in node.parts] if kind is Sparse else ()


def saved_parts(node: Node) -> Sequence[Node]:
    """Return the nodes that a node is pickled from, in the pickle's order."""
    if type(node) is Call:
        return [node.function, node.args, *node.items, *node.entries, *node.states]
    return children(node)


def linked_nodes(node: Node) -> Sequence[Node]:
    """Return every node that a node refers to: its saved parts, and a known call's meaning."""
    if type(node) is Call and node.meaning is not node:
        return [*saved_parts(node), node.meaning]
    return saved_parts(node)
