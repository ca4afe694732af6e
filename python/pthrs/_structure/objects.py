"""The inert values that stand for classes, functions and objects that a file refers to."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._backends.python.names import (
    COMPILED_MODULE,
    DTENSORS,
    LONGEST_INTEGER_BITS,
    SCRIPT_OBJECT,
    key_step,
)
from .._base.errors import printable
from .._base.limits import Limits, Parsing, byte_limit
from .._model.walk import Fork, Leaf, name_leaves, settle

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

    __slots__ = ("__weakref__", "args", "dict_items", "list_items", "state", "type_name")
    __module__ = "pthrs"

    def __init__(self, type_name: str, args: tuple[Any, ...] = (), state: Any = None) -> None:
        self.type_name = type_name
        self.args = args
        self.state = state
        self.list_items: list[Any] = []
        self.dict_items: dict[Any, Any] = {}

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
        fork = _describe(self)
        if not isinstance(fork, Fork) or fork.kind != "module":
            raise TypeError(f"the saved {printable(self.type_name)} is not a module")
        limits = Limits()
        bounds = byte_limit(limits, 0), limits.max_objects, limits.max_tensors, limits.max_depth
        return settle(name_leaves(self, _describe, Parsing(*bounds)).rows, id)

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


def _keyed(mapping: Any) -> list[tuple[str, Any]]:
    items = mapping.items() if isinstance(mapping, dict) else ()
    return [(key_step(key, position), value) for position, (key, value) in enumerate(items)]


def _positional(items: Any) -> list[tuple[str, Any]]:
    return [(str(position), item) for position, item in enumerate(items)]


def _describe(value: Any) -> Leaf | Fork | None:
    """The naming rules, for values that have been built."""
    from .._model.info import TensorInfo
    from .sparse import SparseTensor

    if isinstance(value, np.ndarray | TensorInfo):
        return Leaf(value)
    if isinstance(value, SparseTensor):
        return Fork("other", list(value.parts.items()))
    if isinstance(value, dict):
        return Fork("mapping", _keyed(value))
    if isinstance(value, list | tuple):
        return Fork("other", _positional(value))
    if not isinstance(value, Object):
        return None
    state, fields = value.state, value._attributes()
    if value.type_name == SCRIPT_OBJECT and isinstance(state, list | tuple) and state:
        return Fork("other", [(None, state[0])])
    if fields and all(isinstance(fields.get(name), dict) for name in ("_parameters", "_modules")):
        skipped = fields.get("_non_persistent_buffers_set")
        skipped = skipped if isinstance(skipped, set | frozenset) else ()
        steps = _keyed(fields["_parameters"])
        steps += [entry for entry in _keyed(fields.get("_buffers")) if entry[0] not in skipped]
        steps += [
            e
            for e in _keyed(fields)
            if isinstance(e[1], Object) and e[1].type_name == SCRIPT_OBJECT
        ]
        return Fork("module", steps + _keyed(fields["_modules"]))
    if value.type_name == COMPILED_MODULE and value.args:
        return Fork("module", [("_orig_mod", value.args[0])])
    if fields is not None and value.type_name in DTENSORS:
        return Fork("other", [("_local_tensor", fields.get("_local_tensor"))])
    steps = _positional([*value.args, *value.list_items]) + _keyed(value.dict_items)
    if fields is None and not isinstance(state, list | tuple):
        return Fork("other", [*steps, ("state", state)])
    return Fork("other", steps + (_positional(state) if fields is None else _keyed(fields)))


def _brief(value: Any, depth: int) -> str:
    """A repr of bounded length and depth, in which text from the file cannot act on a terminal."""
    if isinstance(value, np.ndarray):
        return f"array({value.dtype.name}{list(value.shape)})"
    if isinstance(value, str | bytes | bytearray):
        return repr(value[:_REPR_TEXT]) + "..." * (len(value) > _REPR_TEXT)
    if isinstance(value, int) and value.bit_length() > LONGEST_INTEGER_BITS:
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
