"""The inert values that stand for classes, functions and objects that a file refers to."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._base.errors import printable
from .forms import SAVED_CONTAINERS, form_of

#: The `type_name` of what stands for a tensor that was not read.
UNREAD = "<unread tensor>"
#: The `type_name` of the object that holds a key which cannot be hashed.
BOXED_KEY = "key"

# Python may refuse to print a longer integer.
_LONGEST_INTEGER_BITS = 2040
_REPR_DEPTH = 3
_REPR_ITEMS = 10
_REPR_TEXT = 80


class SavedCall(NamedTuple):
    """What an `Object` remembers of the call that made it, so that it can be saved again.

    The object holds it as a bare tuple, so that its pickle names nothing private.

    Attributes:
        type_name: The object's, when it was loaded. If that has changed, `function` is ignored.
        keywords: The keys of `dict_items` that were keyword arguments.
        has_state: Whether it was given a state, even if that was `None`.
        earlier_states: Those that it was given before the last.
        outer: The function and arguments that were saved, if the object shows another call.
        forms: Only in a copy of an object: values in it, each followed by the fields of its `Form`.
    """

    type_name: str
    function: Any
    opcode: int
    keywords: tuple[Any, ...] = ()
    has_state: bool = False
    earlier_states: tuple[Any, ...] = ()
    outer: tuple[Any, tuple[Any, ...]] | None = None
    forms: tuple[tuple[Any, ...], ...] = ()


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

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """Return its slots. Copies of arrays lose their forms, so the object's copy lists them."""
        slots = {name: getattr(self, name) for name in _SHOWN_SLOTS}
        call = saved_call(self)
        if call is not None:
            forms = (*call.forms, *_forms_within(list(slots.values())))
            slots["_as_saved"] = tuple(call._replace(forms=forms))
        return None, slots

    def state_dict(self) -> dict[str, Any]:
        """A module's tensors, under the names that `pthrs.load` gives them."""
        from .naming import module_tensors

        tensors = module_tensors(self, Object)
        if tensors is None:
            raise TypeError(f"the saved {printable(self.type_name)} is not a module")
        return tensors

    def _namespaces(self) -> Iterator[dict[Any, Any]]:
        from .._graph.steps import MODULE_PARTS

        yield self.dict_items
        attributes = attributes_of(self) or {}
        yield attributes
        for name in MODULE_PARTS:
            if isinstance(attributes.get(name), dict):
                yield attributes[name]


_SHOWN_SLOTS = ("args", "dict_items", "list_items", "state", "type_name")


def saved_call(obj: Object) -> SavedCall | None:
    """Return how an object was saved, unless it was made by hand or pickled by an early release."""
    fields = getattr(obj, "_as_saved", None)
    return None if fields is None else SavedCall(*fields)


def set_saved_call(obj: Object, call: SavedCall) -> None:
    obj._as_saved = tuple(call)


def split_state(state: Any) -> tuple[dict[Any, Any], dict[Any, Any]] | None:
    """Return the attributes and the slots in a pickled state, if it is a dict, or those two."""
    if isinstance(state, dict):
        return state, {}
    if isinstance(state, tuple) and len(state) == 2:
        attributes, slots = state
        if isinstance(attributes, dict | None) and isinstance(slots, dict):
            return attributes or {}, slots
    return None


def attributes_of(obj: Object) -> dict[Any, Any] | None:
    """Return an object's state as one dict, if it is a dict, or a dict and slots."""
    parts = split_state(obj.state)
    if parts is None:
        return None
    attributes, slots = parts
    return attributes if attributes is obj.state else {**attributes, **slots}


def is_module(value: Any) -> bool:
    """Return whether a value stands for a `torch.nn.Module`."""
    attributes = attributes_of(value) if isinstance(value, Object) else None
    if attributes is None:
        return False
    return all(isinstance(attributes.get(name), dict) for name in ("_parameters", "_modules"))


def _forms_within(pending: list[Any]) -> Iterator[tuple[Any, ...]]:
    """Yield each value in these that has a form, with its fields. Objects are not entered."""
    seen: set[int] = set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if (form := form_of(value)) is not None:
            yield value, *form
            pending.append(form.state)
        if isinstance(value, dict):
            pending += value.values()
        elif type(value) in (list, tuple, *SAVED_CONTAINERS):
            pending += value


def _brief(value: Any, depth: int) -> str:
    """Return a repr of bounded size, in which text from the file cannot act on a terminal."""
    if isinstance(value, np.ndarray):
        return f"array({value.dtype.name}{list(value.shape)})"
    if isinstance(value, str | bytes | bytearray):
        return repr(value) if len(value) <= _REPR_TEXT else f"{value[:_REPR_TEXT]!r}..."
    if isinstance(value, int) and value.bit_length() > _LONGEST_INTEGER_BITS:
        return f"<integer of {value.bit_length()} bits>"
    if isinstance(value, Object):
        return f"<{printable(value.type_name)}({_brief_contents(value, depth)})>"
    if isinstance(value, list):
        return f"[{_brief_contents(value, depth)}]"
    if isinstance(value, tuple):
        comma = "," if depth and len(value) == 1 else ""
        return f"({_brief_contents(value, depth)}{comma})"
    if isinstance(value, dict | set | frozenset):
        return "{" + _brief_contents(value, depth) + "}"
    return repr(value)


def _brief_contents(value: Any, depth: int) -> str:
    if not depth:
        return "..."
    parts = list(itertools.islice(_brief_parts(value, depth - 1), _REPR_ITEMS + 1))
    if len(parts) > _REPR_ITEMS:
        parts[-1] = "..."
    return ", ".join(parts)


def _brief_parts(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (f"{_brief(key, depth)}: {_brief(item, depth)}" for key, item in value.items())
    elif isinstance(value, Object):
        yield from (_brief(item, depth) for item in itertools.chain(value.args, value.list_items))
        fields = attributes_of(value)
        if fields is None:
            fields = {} if value.state is None else {"state": value.state}
        for key, item in itertools.chain(value.dict_items.items(), fields.items()):
            is_name = isinstance(key, str) and len(key) <= _REPR_TEXT and key.isidentifier()
            yield f"{printable(key) if is_name else _brief(key, depth)}={_brief(item, depth)}"
    else:
        yield from (_brief(item, depth) for item in value)
