"""The inert values that stand for classes, functions and objects that a file refers to."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._base.errors import printable
from .._base.limits import Budget, Limits, Parsing, byte_limit
from .._graph.nodes import Call, Dict, Global, Node, Set, Sparse
from .._table.info import TensorInfo
from .._table.records import Tensor
from .._table.table import settle
from .sparse import SparseTensor

#: The `type_name` of what stands for a tensor that is no part of the structure.
UNREAD = "<unread tensor>"
_LONGEST_INTEGER_BITS = 2040
_REPR_DEPTH, _REPR_ITEMS, _REPR_TEXT = 3, 10, 80


class Object:
    """An object, or the result of a call, that was never built: only what was saved of it.

    `obj["name"]` gives a saved item or attribute, and so does `obj.name` where that name is
    free. On a module they also reach its parameters, buffers and children.

    Attributes:
        type_name: The class or function, as `module.name`.
        args: The arguments of the call.
        state: What `__setstate__` would have received, usually a dict of attributes.
        list_items: The items appended to it.
        dict_items: The items set on it, and the call's keyword arguments.
    """

    # A pickle has them in this order, and so goes no deeper for the last: see `making.Making`.
    __slots__ = (
        "__weakref__",
        "_as_saved",
        "args",
        "dict_items",
        "list_items",
        "state",
        "type_name",
    )

    def __init__(self, type_name: str, args: tuple[Any, ...] = (), state: Any = None) -> None:
        self.type_name = type_name
        self.args = args
        self.state = state
        self.list_items: list[Any] = []
        self.dict_items: dict[Any, Any] = {}
        self._as_saved: tuple[Any, ...] | None = None

    def __getitem__(self, key: Any) -> Any:
        for fields in self._namespaces():
            if key in fields:
                return fields[key]
        count = len(self.args) + len(self.list_items)
        if type(key) is int and -count <= key < count:
            return [*self.args, *self.list_items][key]
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return any(key in fields for fields in self._namespaces())

    # Without this, `__getitem__` would make Python try 0, 1, 2... and meet a KeyError.
    __iter__ = None

    def __getattr__(self, name: str) -> Any:
        # A file must not be able to answer for protocols such as `__array_interface__`.
        special = name.startswith("__") and name.endswith("__")
        if special or name in Object.__slots__:
            raise AttributeError(name)
        if name not in self:
            raise AttributeError(f"the saved {printable(self.type_name)} has no {name!r}")
        return self[name]

    def __dir__(self) -> list[str]:
        saved = (key for fields in self._namespaces() for key in fields if isinstance(key, str))
        return [*super().__dir__(), *filter(str.isidentifier, saved)]

    def __repr__(self) -> str:
        return _brief(self, _REPR_DEPTH)

    def state_dict(self) -> dict[str, Any]:
        """A module's tensors, under the names that `pthrs.load` gives them."""
        from .._backends.python.names import Steps
        from .._backends.python.walk import name_leaves

        limits, tensors = Limits(), dict[int, Any]()
        root = _as_nodes(self, tensors)
        rules = Steps(Budget("max_objects", limits.max_objects, "the steps through the object"))
        if rules.call(root).kind != "module":
            raise TypeError(f"the saved {printable(self.type_name)} is not a module")
        bounds = byte_limit(limits, 0), limits.max_objects, limits.max_tensors, limits.max_depth
        memory = Budget("max_memory", 1 << 30, "the names")
        rows = name_leaves(root, rules.describe, Parsing(*bounds, memory)).rows
        return settle(((name, tensors[leaf.identity]) for name, leaf in rows), id)

    def _attributes(self) -> dict[Any, Any] | None:
        state = self.state
        if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):
            own = {} if state[0] is None else state[0]
            return {**own, **state[1]} if isinstance(own, dict) else None
        return state if isinstance(state, dict) else None

    def _namespaces(self) -> Iterator[dict[Any, Any]]:
        yield self.dict_items
        attributes = self._attributes() or {}
        yield attributes
        for name in ("_parameters", "_buffers", "_modules"):
            if isinstance(attributes.get(name), dict):
                yield attributes[name]


def _as_nodes(top: Any, tensors: dict[int, Any]) -> Node:
    """A value as the graph that it could have come from, for the rules that name a graph's.

    Its tensors are put in `tensors`, by identity.
    """
    made: dict[int, Node] = {}
    unfilled: list[Any] = []

    def node(value: Any) -> Node:
        if id(value) in made:
            return made[id(value)]
        if isinstance(value, np.ndarray | TensorInfo):
            tensors[id(value)] = value
            return Tensor(id(value), "", (), ())
        if isinstance(value, SparseTensor):
            return Sparse("", (), tuple((name, node(part)) for name, part in value.parts.items()))
        if isinstance(value, Object):
            shell: Node = Call(Global(*value.type_name.rpartition(".")[::2]), ())
        elif isinstance(value, dict | set | frozenset | list | tuple):
            sequence = isinstance(value, list | tuple)
            shell = [] if sequence else Dict([]) if isinstance(value, dict) else Set([], False)
        else:
            return value
        unfilled.append(value)
        return made.setdefault(id(value), shell)

    def entries(mapping: dict[Any, Any]) -> list[Node]:
        return [node(part) for entry in mapping.items() for part in entry]

    root = node(top)
    while unfilled:
        shell = made[id(value := unfilled.pop())]
        if isinstance(value, Object):
            state, shell.args = value.state, tuple(map(node, value.args))
            shell.items = list(map(node, value.list_items))
            shell.state = tuple(map(node, state)) if type(state) is tuple else node(state)
            shell.entries = entries(value.dict_items)
        elif isinstance(value, dict):
            shell.entries = entries(value)
        else:
            (shell.items if type(shell) is Set else shell).extend(map(node, value))
    return root


def _brief(value: Any, depth: int) -> str:
    """A repr of bounded length and depth, in which text from the file cannot act on a terminal."""
    if isinstance(value, np.ndarray):
        return f"array({value.dtype.name}{list(value.shape)})"
    if isinstance(value, str | bytes | bytearray):
        return repr(value[:_REPR_TEXT]) + "..." * (len(value) > _REPR_TEXT)
    if isinstance(value, int) and value.bit_length() > _LONGEST_INTEGER_BITS:
        return f"<integer of {value.bit_length()} bits>"
    if isinstance(value, Object):
        opening, closing = f"<{printable(value.type_name)}(", ")>"
    elif isinstance(value, dict | set | frozenset | list | tuple):
        opening, closing = "[]" if type(value) is list else "()" if type(value) is tuple else "{}"
    else:
        return repr(value)
    if not depth:
        return f"{opening}...{closing}"
    parts = list(itertools.islice(_parts(value, depth - 1), _REPR_ITEMS + 1))
    if type(value) is tuple and len(value) == 1:
        closing = ",)"
    return opening + ", ".join(parts[:_REPR_ITEMS] + ["..."] * (len(parts) > _REPR_ITEMS)) + closing


def _parts(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (f"{_brief(key, depth)}: {_brief(item, depth)}" for key, item in value.items())
    elif isinstance(value, Object):
        yield from (_brief(item, depth) for item in itertools.chain(value.args, value.list_items))
        fields = value._attributes()
        if fields is None:
            fields = {} if value.state is None else {"state": value.state}
        for key, item in itertools.chain(value.dict_items.items(), fields.items()):
            plain = isinstance(key, str) and len(key) <= _REPR_TEXT and key.isidentifier()
            yield f"{printable(key) if plain else _brief(key, depth)}={_brief(item, depth)}"
    else:
        yield from (_brief(item, depth) for item in value)
