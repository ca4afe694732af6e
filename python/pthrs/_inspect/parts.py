"""The children of a value in `Checkpoint.structure()`, under the keys by which people know them.

Unlike the steps of tensors' names, these reach all that was saved: the members of sets too, and
every attribute of a module.
"""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

from .._graph.steps import MODULE_PARTS
from .._values.objects import Object, is_module, split_state
from .._values.sparse import SparseTensor

SETS = (set, frozenset)
SEQUENCES = (list, tuple, *SETS)
#: Python may refuse to print an integer of more than 640 digits.
LONGEST_INTEGER_BITS = 2000


def containers_of(value: Any) -> list[Collection[Any]] | None:
    """Return the collections that hold a value's children, or `None` if it cannot have any."""
    if isinstance(value, (dict, *SEQUENCES)):
        return [value]
    if isinstance(value, SparseTensor):
        return [value.parts]
    if isinstance(value, Object):
        containers = [value.args, value.list_items, value.dict_items, *_state_containers(value)]
        return [container for container in containers if container]
    return None


def children(value: Any, containers: list[Collection[Any]]) -> Iterator[tuple[Any, Any]]:
    """Yield each child in a value's containers, with its key or its position."""
    positions = itertools.count()
    module_state = value.state if is_module(value) else None
    for container in containers:
        if not isinstance(container, dict):
            for child in container:
                yield next(positions), child
        elif container is module_state:
            yield from _plain_attributes(container)
        else:
            yield from container.items()


def _state_containers(value: Object) -> list[Any]:
    state = value.state
    if is_module(value) and isinstance(state, dict):
        parts = (state.get(name) for name in MODULE_PARTS)
        return [state, *(part for part in parts if isinstance(part, dict))]
    if attributes_and_slots := split_state(state):
        return list(attributes_and_slots)
    if isinstance(state, dict | list | tuple | None):
        return [state]
    return [{"state": state}]


def _plain_attributes(module_state: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield a module's attributes, less its dozen empty hook tables and its `MODULE_PARTS`."""
    for name, attribute in module_state.items():
        is_empty_table = isinstance(attribute, dict | set) and not attribute
        is_part = name in MODULE_PARTS and isinstance(attribute, dict)
        if not (is_empty_table or is_part):
            yield name, attribute
