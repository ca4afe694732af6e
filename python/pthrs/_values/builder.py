"""The saved structure, built from a graph of nodes without recursion."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress, count
from operator import is_
from typing import Any

import numpy as np

from .._base.errors import CorruptCheckpointError
from .._base.limits import Budget
from .._graph import nodes
from .._graph.data import Data
from .._graph.nodes import (
    Call,
    Dict,
    Global,
    Node,
    OldText,
    Set,
    Sparse,
    called_name,
    children,
    meaning,
)
from .._table.lossless import Lossless, lossless
from .._table.table import Graph, Table
from . import numpy_values
from .forms import Form, SavedDict, SavedList, SavedSize
from .numpy_values import short_text
from .objects import BOXED_KEY, UNREAD, Object, SavedCall, set_saved_call
from .sparse import SparseTensor

RECONSTRUCTOR = "copyreg._reconstructor"
NEW_OBJECT = "copyreg.__newobj__"
#: Hashing a tuple recurses in C, over every path through it, so a key may have only so many parts.
MOST_KEY_PARTS = 1000

#: The types of node that are their own values.
_LITERALS = frozenset((str, int, float, bool, type(None), bytes, bytearray))
_NUMBER_CODES = frozenset(
    ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
)
_SAVED_DICTS = ("collections.OrderedDict", "collections.Counter", "collections.defaultdict")
_BUILT_IN_CLASSES: dict[type, type] = {Dict: dict, list: list, tuple: tuple}
_MOST_AXES = 64
_LONGEST_CLASS_NAME = 200
_KEY_BYTES_PER_STEP = 64


def graph_for_values(table: Table) -> Lossless:
    """Return the cheapest graph from which a table's values can be built with all their forms."""
    if table.lossless and table.compact:
        return Lossless(*table.compact(True))
    return lossless(table)


def type_name(call: Call) -> str:
    """Return the name of the class or function that a call calls."""
    function = meaning(call.function)
    if function is None:
        return "persistent_id"
    if type(function) is Global:
        return nodes.modern_name(function)
    if type(function) is Call:
        # dill and cloudpickle define a class by a call that has its name among the arguments.
        for arg in map(meaning, function.args[:4]):
            if type(arg) is str and len(arg) < _LONGEST_CLASS_NAME:
                return arg
    return "<unknown>"


def decoded(node: Node) -> Node:
    """Return one of Python 2's strings as text if it is that, and any other node as it is."""
    if type(node) is not OldText:
        return node
    try:
        return node.decode("utf-8")
    except UnicodeDecodeError:
        return bytes(node)


def scalar(call: Call, budget: Budget) -> Any:
    """Return the complex number, bytearray or NumPy scalar that a call makes, or else `None`."""
    name = called_name(call)
    if name not in ("builtins.complex", "builtins.bytearray", numpy_values.SCALAR):
        return None
    args = [meaning(arg) for arg in call.args[:3]]
    # One long payload can be given to any number of calls.
    budget.spend(sum(len(arg) for arg in args if isinstance(arg, str | bytes)))
    if name == "builtins.complex":
        return complex(*args) if [type(arg) for arg in args] == [float, float] else None
    if name == "builtins.bytearray":
        return _bytearray(args)
    return _numpy_scalar(*args) if len(args) == 2 else None


def _bytearray(args: list[Node]) -> bytearray | None:
    if len(args) == 2 and type(args[0]) is str and short_text(args[1]) == "latin-1":  # Python 2
        with suppress(UnicodeEncodeError):
            return bytearray(args[0], "latin-1")
    return bytearray(*args) if [type(arg) for arg in args] in ([], [bytes]) else None


def _numpy_scalar(dtype: Node, data: Node) -> Any:
    """Return a number or text."""
    if type(dtype) is not Call or not dtype.args or not isinstance(data, bytes):
        return None
    if type(dtype.state) is not tuple or len(dtype.state) < 2:
        return None
    code = short_text(dtype.args[0])
    big_endian = short_text(dtype.state[1]) == ">"
    if code in _NUMBER_CODES and len(data) == int(code[1:]):
        return np.frombuffer(data, f">{code}" if big_endian else f"<{code}")[0]
    if code.startswith("U"):
        return data.decode("utf-32-be" if big_endian else "utf-32-le", "replace").rstrip("\0")
    return None


def _is_immutable(node: Node) -> bool:
    return type(node) is tuple or (type(node) is Set and node.frozen)


class Builder:
    """Builds each node once, so that identity and cycles are kept.

    A mutable value starts empty and is filled later. Subclasses build more through `known_call`,
    `leaf`, `sparse` and `symbol`.

    Args:
        leaves, values: Nodes whose values are known already, and those values.
        steps: Charged for hashing keys.
        output: Charged for the bytes of scalars.
        keep_forms: Whether containers remember the classes that they were saved as.
    """

    def __init__(
        self,
        leaves: Iterable[Node],
        values: Iterable[Any],
        steps: Budget,
        output: Budget,
        *,
        keep_forms: bool = False,
    ) -> None:
        self.steps = steps
        self.output = output
        #: By the id of its node, each value so far.
        self.built: dict[int, Any] = dict(zip(map(id, leaves), values, strict=False))
        self.keep_forms = keep_forms
        self._max_dense_bytes = output.left
        #: By id, the parts of each tuple and frozenset built, or `None` if it cannot be a key.
        self._key_parts: dict[int, int | None] = {}
        self._unfilled: list[tuple[Callable[[Any, Any], None], Any, Node]] = []

    def build(self, graph: Graph | Lossless) -> Any:
        """Return the saved object. One from TorchScript gets its constants as an item."""
        root = self.value(graph.root)
        constants = self.value(graph.constants) or ()
        self.finish()
        if constants and isinstance(root, Object):
            root.dict_items["CONSTANTS"] = {f"c{at}": value for at, value in enumerate(constants)}
        return root

    def value(self, node: Node) -> Any:
        """Return a node's value, which may be incomplete until `finish` is called."""
        if type(node) in _LITERALS:
            return node
        if id(node) not in self.built:
            self.built[id(node)] = self._start(node)
        return self.built[id(node)]

    def values(self, items: Sequence[Node]) -> list[Any]:
        """As `value` for each, but with no call for a literal or for what is built already."""
        if _LITERALS.issuperset(map(type, items)):
            return list(items)
        values = list(map(self.built.get, map(id, items), items))
        for at in list(compress(count(), map(is_, values, items))):
            if type(items[at]) not in _LITERALS:
                values[at] = self.value(items[at])
        return values

    def entries(self, entries: list[Node]) -> Iterator[tuple[Any, Any]]:
        """Return the keys and values of a mapping."""
        return zip(self._keys(self.values(entries[::2])), self.values(entries[1::2]), strict=True)

    def defer(self, fill: Callable[[Any, Any], None], shell: Any, node: Node) -> Any:
        """Return an empty value, for which `finish` will call `fill(shell, node)`."""
        self._unfilled.append((fill, shell, node))
        return shell

    def finish(self) -> None:
        """Fill all the values that have been started."""
        while self._unfilled:
            fill, shell, node = self._unfilled.pop()
            fill(shell, node)

    # What subclasses extend

    def known_call(self, call: Call) -> Any:
        """Return the value of a call as it was saved, or `None` to go by what it stands for."""
        meant = call.meaning
        if not self.keep_forms or type(meant) not in (Dict, list, tuple):
            return None
        name = called_name(call)
        if name in _SAVED_DICTS and type(meant) is Dict:
            return self.defer(self._fill_saved_dict, SavedDict(), call)
        if type(meant) is list and (name == "collections.deque" or numpy_values.object_array(call)):
            return self.defer(self._fill_saved_list, SavedList(), call)
        if name == "torch.Size" and type(meant) is tuple and len(meant) <= _MOST_AXES:
            return SavedSize(meant) if all(type(size) is int for size in meant) else None
        return None

    def leaf(self, node: Node) -> Any:
        """Return the value of a tensor that was not given."""
        return Object(UNREAD)

    def sparse(self, node: Sparse) -> Any:
        parts = {name: self.value(part) for name, part in node.parts}
        return SparseTensor(node.layout, node.shape, parts, self._max_dense_bytes)

    def symbol(self, node: Global) -> Any:
        return node

    # Starting and filling

    def _start(self, node: Node) -> Any:
        kind = type(node)
        if kind is Data:
            return node.value
        if kind is Call:
            return self._start_call(node)
        if kind is Dict:
            return self.defer(self._fill_dict, {}, node)
        if kind is list:
            return self.defer(self._fill_list, [], node)
        if _is_immutable(node):
            return self._build_immutable(node)
        if kind is Set:
            return self.defer(self._fill_set, set(), node)
        if kind is Global:
            return self.symbol(node)
        if kind is OldText:
            return decoded(node)
        if kind is Sparse:
            return self.sparse(node)
        return self.leaf(node)

    def _start_call(self, saved: Call) -> Any:
        known = self.known_call(saved)
        if known is not None:
            return known
        call = saved.meaning
        if type(call) is not Call:
            return self.value(call)
        if id(call) not in self.built:
            made = scalar(call, self.output)
            if made is None:
                made = self.defer(self._fill_object, Object(type_name(call)), saved)
            self.built[id(call)] = made
        return self.built[id(call)]

    def _build_immutable(self, top: Node) -> Any:
        """Build a tuple or a frozenset, after those inside it."""
        path = [(top, iter(children(top)))]
        entered = {id(top)}
        while path:
            node, items = path[-1]
            for child in map(meaning, items):
                if _is_immutable(child) and id(child) not in self.built:
                    if id(child) in entered:
                        raise CorruptCheckpointError("the pickle puts a frozenset inside itself")
                    entered.add(id(child))
                    path.append((child, iter(children(child))))
                    break
            else:
                path.pop()
                values = self.values(children(node))
                built = tuple(values) if type(node) is tuple else frozenset(self._keys(values))
                self._key_parts[id(built)] = self._parts_of_all(built)
                self.built[id(node)] = built
        return self.built[id(top)]

    def _fill_list(self, shell: list[Any], node: list[Node]) -> None:
        shell.extend(self.values(node))

    def _fill_dict(self, shell: dict[Any, Any], node: Dict) -> None:
        shell.update(self.entries(node.entries))

    def _fill_set(self, shell: set[Any], node: Set) -> None:
        shell.update(self._keys(self.values(node.items)))

    def _fill_saved_dict(self, shell: SavedDict, call: Call) -> None:
        self._fill_dict(shell, call.meaning)
        name = called_name(call)
        factory = call.args[:1] if name == "collections.defaultdict" else ()
        shell.form = Form(name, tuple(self.values(factory)), self.value(call.state))

    def _fill_saved_list(self, shell: SavedList, call: Call) -> None:
        self._fill_list(shell, call.meaning)
        if array := numpy_values.listed_array(call):
            shell.form = Form("numpy.ndarray", array.shape)
        else:
            args = ((), self.value(call.args[1])) if len(call.args) == 2 else ()
            shell.form = Form("collections.deque", args)

    def _fill_object(self, shell: Object, saved: Call) -> None:
        call = saved.meaning
        shell.args = self.value(call.args)
        shell.state = self.value(call.state)
        shell.list_items.extend(self.values(call.items))
        shell.dict_items.update(self.entries(call.entries))
        set_saved_call(shell, self._saved_call(saved, shell.type_name))

    def _saved_call(self, saved: Call, name: str) -> SavedCall:
        call = saved.meaning
        # A parameter that wraps the object stands for it too.
        while saved.args and type(saved.args[0]) is Call and saved.args[0].meaning is call:
            saved = saved.args[0]
        opcode = call.opcode
        outer = None
        if saved is not call:
            if called_name(saved) == NEW_OBJECT:
                opcode = nodes.NEWOBJ
            elif saved.function is None:
                opcode = nodes.REDUCE
            else:
                outer = (self._function(saved), self._outer_arguments(saved))
        return SavedCall(
            type_name=name,
            function=self._function(call),
            opcode=opcode,
            keywords=tuple(self.values(call.entries[: call.keywords : 2])),
            has_state=bool(call.states),
            earlier_states=tuple(self.values(call.states[:-1])),
            outer=outer,
        )

    def _outer_arguments(self, saved: Call) -> Any:
        if called_name(saved) != RECONSTRUCTOR:
            return self.value(saved.args)
        # The object holds its built-in part, so this only says which kind that is.
        kind = _BUILT_IN_CLASSES.get(type(meaning(saved.args[2])))
        return *self.values(saved.args[:2]), None if kind is None else kind()

    def _function(self, call: Call) -> Any:
        function = meaning(call.function)
        return function if type(function) is Global else self.value(function)

    # Keys

    def _parts_of(self, value: Any) -> int | None:
        """Return what it costs to hash a value, or `None` if that must not be done."""
        if type(value) in (tuple, frozenset):
            return self._key_parts.get(id(value))
        if isinstance(value, tuple):  # A size, which holds only integers.
            return 1 + len(value)
        if type(value) is int:
            return 1 + value.bit_length() // 512
        return 1 if isinstance(value, Hashable) else None

    def _parts_of_all(self, items: Iterable[Any]) -> int | None:
        total = 1
        for parts in map(self._parts_of, items):
            if parts is None or total + parts > MOST_KEY_PARTS:
                return None
            total += parts
        return total

    def _keys(self, values: list[Any]) -> Iterable[Any]:
        """Return values as keys. One that cannot be hashed, such as an array, gets an `Object`."""
        if not {str}.issuperset(map(type, values)):
            return self._mixed_keys(values)
        self.steps.spend(sum(map(len, values)) // _KEY_BYTES_PER_STEP)
        return values

    def _mixed_keys(self, values: list[Any]) -> Iterator[Any]:
        collisions: Counter[int] = Counter()
        for value in values:
            parts = self._parts_of(value)
            if parts is None:
                value = Object(BOXED_KEY, (value,))
            elif type(value) in (str, bytes):
                self.steps.spend(len(value) // _KEY_BYTES_PER_STEP)
            else:
                # Numbers can be chosen to share a hash, and each such key is compared with all.
                code = hash(value)
                collisions[code] += 1
                self.steps.spend(parts * collisions[code])
            yield value
