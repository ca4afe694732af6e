"""The parts of a saved value, under the keys by which people know them."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

from .._values.objects import Object
from .._values.sparse import SparseTensor

SEQUENCES = (list, tuple, set, frozenset)
#: Python may refuse to print an integer of more than 640 digits.
LONGEST_INTEGER_BITS = 2000
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


def holders(value: Any) -> list[Collection[Any]] | None:
    """The containers of a value's children, or `None` if it cannot have any."""
    if isinstance(value, (dict, *SEQUENCES)):
        return [value]
    if isinstance(value, SparseTensor):
        return [value.parts]
    if not isinstance(value, Object):
        return None
    state = value.state
    if _is_module(value):
        states = [state, *(state[p] for p in _MODULE_PARTS if isinstance(state.get(p), dict))]
    elif isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):
        states = list(state) if isinstance(state[0], dict | None) else [state]
    else:
        states = [state if isinstance(state, dict | list | tuple | None) else {"state": state}]
    return [h for h in (value.args, value.list_items, value.dict_items, *states) if h]


def _is_module(value: Any) -> bool:
    state = value.state if isinstance(value, Object) else None
    return isinstance(state, dict) and all(
        isinstance(state.get(part), dict) for part in ("_parameters", "_modules")
    )


def children(value: Any, containers: list[Collection[Any]]) -> Iterator[tuple[Any, Any]]:
    """Each child in a value's `holders`, with its key or position."""
    positions, module = itertools.count(), _is_module(value)
    for holder in containers:
        if module and isinstance(holder, dict) and holder is value.state:
            # Its parts follow under their own names, and its dozen empty hook tables say nothing.
            for key, item in holder.items():
                empty = isinstance(item, dict | set) and not item
                if not empty and not (key in _MODULE_PARTS and isinstance(item, dict)):
                    yield key, item
        elif isinstance(holder, dict):
            yield from holder.items()
        else:
            for item in holder:
                yield next(positions), item
