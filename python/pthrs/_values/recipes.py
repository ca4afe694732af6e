"""How to pickle an `Object` again: from what it holds now, and what it remembers of its making."""

from typing import Any, NamedTuple

import numpy as np

from .._base.errors import UnsupportedError, quote
from .._graph import nodes
from .._graph.nodes import Global
from .making import RECONSTRUCTOR, Form, Making
from .objects import UNREAD, Object
from .traits import function_name

_MASKED_ARRAY = "numpy.ma.core._mareconstruct"


class Recipe(NamedTuple):
    """A call, and what is then done to its result. With no `function` it is a persistent id."""

    function: Global | Object | None
    args: tuple[Any, ...]
    opcode: int
    keywords: dict[Any, Any]
    items: list[Any]
    entries: dict[Any, Any]
    states: tuple[Any, ...]


def _remembered(obj: Object) -> Making | None:
    """One that was made by hand, or pickled by an early release, remembers nothing."""
    fields = getattr(obj, "_as_saved", None)
    return None if fields is None else Making(*fields)


def _named(type_name: str) -> Global:
    if type_name == UNREAD:
        raise UnsupportedError(
            "an object was made from a tensor that load_object does not read; use pthrs.rewrite"
        )
    module, _, name = type_name.rpartition(".")
    if not (module and name):
        raise ValueError(f"an Object's type_name must be module.name, not {quote(type_name)}")
    return Global(module, name)


def _guessed(obj: Object) -> Making:
    """Pickle makes a class's instance without calling it, unless it has arguments to pass."""
    if obj.type_name == "persistent_id":
        return Making(obj.type_name, None, nodes.PERSISTENT, (), False, (), None, [])
    function = _named(obj.type_name)
    instance = function.name.lstrip("_")[:1].isupper() and not obj.args
    opcode = nodes.NEWOBJ if instance else nodes.REDUCE
    return Making(obj.type_name, function, opcode, (), False, (), None, [])


def recipe(obj: Object) -> Recipe:
    """The call that makes the real object."""
    made = _remembered(obj) or _guessed(obj)
    function = made.function if made.type_name == obj.type_name else _named(obj.type_name)
    args, entries = tuple(obj.args), dict(obj.dict_items)
    keywords = {key: entries.pop(key) for key in made.keywords if _is_key(key, entries)}
    states = (*made.earlier, obj.state) if made.built or obj.state is not None else ()
    opcode = nodes.NEWOBJ if made.opcode == nodes.NEWOBJ_EX and not keywords else made.opcode
    if obj.type_name == _MASKED_ARRAY and all(_is_array(entries.get(k)) for k in ("data", "mask")):
        states = (_masked_state(entries.pop("data"), entries.pop("mask"), obj.state),)
    elif made.outer and obj.type_name != _MASKED_ARRAY:
        kind, (function, given) = function, made.outer
        if function_name(function) == RECONSTRUCTOR:
            part = args if type(given[2]) is tuple else args[0] if args else given[2]
            args = kind, given[1], part
        elif function_name(function) == "torch._utils._rebuild_wrapper_subclass":
            args = kind, *given[1:]
        elif len(given) == 4 and "_rebuild_from_type" in function_name(function):
            args, states = (given[0], kind, given[2], obj.state), ()
        else:
            args = given
    return Recipe(function, args, opcode, keywords, list(obj.list_items), entries, states)


def _is_key(key: Any, entries: dict[Any, Any]) -> bool:
    return type(key) is str and key in entries


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def _masked_state(data: Any, mask: Any, state: tuple[Any, ...]) -> tuple[Any, ...]:
    """With the values that the object holds now, in place of the bytes that they came from."""
    order, code = data.dtype.str[0], data.dtype.str[1:]
    dtype = Object("numpy.dtype", (code, False, True), (3, order, None, None, None, -1, -1, 0))
    flags = np.broadcast_to(mask, data.shape).astype(bool)
    return state[0], data.shape, dtype, False, data.tobytes(), flags.tobytes(), state[6]


def forms(obj: Object) -> dict[int, Form]:
    """By id, the forms of the arrays and containers in an object, though not in another within it.

    A module's parameters are parameters even if they were put there after it was loaded.
    """
    made, found = _remembered(obj), {}
    attributes = obj._attributes() or {}
    if isinstance(parameters := attributes.get("_parameters"), dict) and "_modules" in attributes:
        for value in filter(_is_array, parameters.values()):
            found[id(value)] = Form("parameter", (value.dtype.kind not in "biu",))
        # Registering a hook takes a weak reference to its dict, which a plain one does not allow.
        for name, value in attributes.items() if made is None else ():
            if type(value) is dict and type(name) is str and "_hooks" in name:
                found[id(value)] = Form("collections.OrderedDict")
    # One array stands for every tensor that is the same view, of which one may be a parameter.
    for entry in sorted(made.forms if made else (), key=lambda entry: entry[1] == "parameter"):
        found[id(entry[0])] = Form(*entry[1:])
    return found
