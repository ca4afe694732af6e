"""The saved structure, built from a graph of nodes without recursion."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress, count
from typing import Any

import numpy as np

from .._base.errors import CorruptCheckpointError
from .._base.limits import Budget
from .._graph import nodes
from .._graph.nodes import Call, Dict, Node, OldText, Set, Sparse, Unread, children, meaning
from .._table.lossless import Lossless
from .._table.records import Tensor
from .._table.table import Graph
from .making import SCALARS, Recorder
from .numpy_values import short_text
from .objects import UNREAD, Object
from .sparse import SparseTensor

# Hashing a tuple recurses in C, over every path through it.
_HEAVIEST_KEY = 1000
_SCALAR_CODES = {
    f"{kind}{width}"
    for kinds, widths in (("b", (1,)), ("iu", (1, 2, 4, 8)), ("f", (2, 4, 8)), ("c", (8, 16)))
    for width in widths
    for kind in kinds
}


def _type_name(call: Call) -> str:
    function = meaning(call.function)
    if function is None:
        return "persistent_id"
    if type(function) is nodes.Global:
        return nodes.modern_name(function)
    # dill and cloudpickle define a class by a call that has its name among the arguments.
    if type(function) is Call:
        args = map(meaning, function.args[:4])
        return next((arg for arg in args if type(arg) is str and len(arg) < 200), "<unknown>")
    return "<unknown>"


def _scalar(call: Call, output: Budget) -> Any:
    """The number or string that a call makes, if it is one of the few that do. Else `None`."""
    name, args = _type_name(call), [meaning(arg) for arg in call.args[:3]]
    if name not in ("builtins.complex", "builtins.bytearray", "numpy._core.multiarray.scalar"):
        return None
    # One long payload can be given to any number of calls.
    output.spend(sum(len(arg) for arg in args if isinstance(arg, str | bytes)))
    if name == "builtins.complex":
        return complex(*args) if [type(arg) for arg in args] == [float, float] else None
    if name == "builtins.bytearray":
        return _bytearray(args)
    if len(args) == 2 and type(args[0]) is Call and isinstance(args[1], bytes):
        dtype, data = args
        if dtype.args and type(dtype.state) is tuple and len(dtype.state) > 1:
            return _numpy_scalar(short_text(dtype.args[0]), short_text(dtype.state[1]) == ">", data)
    return None


def _bytearray(args: list[Node]) -> bytearray | None:
    if len(args) == 2 and type(args[0]) is str and short_text(args[1]) == "latin-1":  # Python 2
        with suppress(UnicodeEncodeError):
            return bytearray(args[0], "latin-1")
    return bytearray(*args) if [type(arg) for arg in args] in ([], [bytes]) else None


def _numpy_scalar(code: str, big_endian: bool, data: bytes) -> Any:
    if code in _SCALAR_CODES and len(data) == int(code[1:]):
        return np.frombuffer(data, "<>"[big_endian] + code)[0]
    if code.startswith("U"):
        return data.decode("utf-32-be" if big_endian else "utf-32-le", "replace").rstrip("\0")
    return None


def _plain(node: Node) -> Node:
    """Python 2's strings are text where they can be, as torch reads them."""
    if type(node) is not OldText:
        return node
    try:
        return node.decode("utf-8")
    except UnicodeDecodeError:
        return bytes(node)


class Builder:
    """Builds each node once, so that identity and cycles are kept. Leaves become their `values`."""

    #: The kinds of node that are not their own values.
    _kinds: frozenset[type] = frozenset(
        (tuple, list, Dict, Set, Call, Sparse, OldText, Tensor, Unread)
    )

    def __init__(
        self, leaves: list[Node], values: list[Any], steps: Budget, output: Budget
    ) -> None:
        self._steps, self._output = steps, output
        self._max_bytes, self._has_leaves = output.left, bool(leaves)
        self._built: dict[int, Any] = dict(zip(map(id, leaves), values, strict=False))
        #: The cost of hashing each tuple and frozenset built, or `None` if that must not be done.
        self._weights: dict[int, int | None] = {}
        self._unfilled: list[tuple[Node, Any]] = []
        #: Objects whose making is yet to be recorded, each with the call as it was saved.
        self._unrecorded: list[tuple[Call, Object]] = []

    def build(self, graph: Graph | Lossless) -> Any:
        root = self._value(graph.root)
        constants = self._value(graph.constants) or ()
        recorder = Recorder(self._value)
        while self._unfilled or self._unrecorded:
            if self._unfilled:
                self._fill(*self._unfilled.pop())
            else:
                saved, made = self._unrecorded.pop()
                made._as_saved = recorder.making(saved, made.type_name)
        if constants and isinstance(root, Object):
            root.dict_items["CONSTANTS"] = {f"c{at}": value for at, value in enumerate(constants)}
        return root

    def _value(self, node: Node) -> Any:
        """A node's value. Mutable ones start empty, and are filled later."""
        saved, node = node, meaning(node)
        if type(node) not in self._kinds:
            return self._built.get(id(node), node)
        if id(node) not in self._built:
            if _is_immutable(node):
                self._freeze(node)
            else:
                made = self._built[id(node)] = self._start(node)
                if type(made) is Object and type(node) is Call:
                    self._unrecorded.append((saved, made))
        return self._built[id(node)]

    def _values(self, items: Sequence[Node]) -> list[Any]:
        """As `_value` for each, but with no call for a tensor or a scalar."""
        kinds = set(map(type, items))
        if kinds <= SCALARS or not (self._has_leaves or kinds & self._kinds):
            return list(items)
        values = list(map(self._built.get, map(id, items), items))
        built = map(self._kinds.__contains__, map(type, items)) if kinds & self._kinds else ()
        for at in compress(count(), built):
            values[at] = self._value(items[at])
        return values

    def _start(self, node: Node) -> Any:
        if type(node) is OldText:
            return _plain(node)
        if type(node) in (Tensor, Unread):
            return Object(UNREAD)
        if type(node) is Sparse:
            parts = {name: self._value(part) for name, part in node.parts}
            return SparseTensor(node.layout, node.shape, parts, self._max_bytes)
        shell: Any
        if type(node) is Call:
            if (scalar := _scalar(node, self._output)) is not None:
                return scalar
            shell = Object(_type_name(node))
        else:
            shell = [] if type(node) is list else {} if type(node) is Dict else set()
        self._unfilled.append((node, shell))
        return shell

    def _freeze(self, top: Node) -> None:
        """Build a tuple or frozenset, after those inside it."""
        path, inside = [(top, iter(children(top)))], {id(top)}
        while path:
            node, pending = path[-1]
            for child in map(meaning, pending):
                if _is_immutable(child) and id(child) not in self._built:
                    if id(child) in inside:
                        raise CorruptCheckpointError("the pickle puts a frozenset inside itself")
                    inside.add(id(child))
                    path.append((child, iter(children(child))))
                    break
            else:
                path.pop()
                values = self._values(children(node))
                built = tuple(values) if type(node) is tuple else frozenset(self._keys(values))
                weights = [self._weight(value) for value in built]
                weight = None if None in weights else 1 + sum(filter(None, weights))
                self._weights[id(built)] = weight if weight and weight <= _HEAVIEST_KEY else None
                self._built[id(node)] = built

    def _weight(self, value: Any) -> int | None:
        if type(value) in (tuple, frozenset):
            return self._weights[id(value)]
        if type(value) is int:
            return 1 + value.bit_length() // 512
        return 1 if isinstance(value, Hashable) else None

    def _keys(self, values: list[Any]) -> Iterable[Any]:
        if set(map(type, values)) != {str}:
            return self._mixed_keys(values)
        self._steps.spend(sum(map(len, values)) // 64)
        return values

    def _mixed_keys(self, values: list[Any]) -> Iterator[Any]:
        """Values as keys. One that cannot be hashed, such as an array, is put in an `Object`."""
        collisions: Counter[int] = Counter()
        for value in values:
            weight = self._weight(value)
            if weight is None:
                value = Object("key", (value,))
            elif type(value) not in (str, bytes):
                # Numbers can be chosen to share a hash, and each such key is compared with all.
                code = hash(value)
                collisions[code] += 1
                self._steps.spend(weight * collisions[code])
            else:
                self._steps.spend(len(value) // 64)
            yield value

    def _mapping(self, entries: list[Node]) -> Iterator[tuple[Any, Any]]:
        return zip(self._keys(self._values(entries[::2])), self._values(entries[1::2]), strict=True)

    def _fill(self, node: Node, shell: Any) -> None:
        if type(node) is list:
            shell.extend(self._values(node))
        elif type(node) is Dict:
            shell.update(self._mapping(node.entries))
        elif type(node) is Set:
            shell.update(self._keys(self._values(node.items)))
        else:
            shell.args, shell.state = self._value(node.args), self._value(node.state)
            shell.list_items.extend(self._values(node.items))
            shell.dict_items.update(self._mapping(node.entries))


def _is_immutable(node: Node) -> bool:
    return type(node) is tuple or (type(node) is Set and node.frozen)
