"""Plain data, which Python's own code can build and pickle without a node for each value."""

from collections.abc import Set
from itertools import chain, compress
from typing import Any

_SCALARS = frozenset((type(None), bool, int, float, str))
_CONTAINERS = frozenset((list, tuple, dict))
# Python's pickler recurses, so deeper values get nodes.
_MAX_DEPTH = 16


class Data:
    """A leaf that holds a list, tuple or dict of plain data, as the value itself.

    Plain data is `None`, booleans, numbers and text, in lists, tuples and dicts. Any container in
    it that can also be reached another way is in a `Data` there too.
    """

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def plain_containers(top: Any, taken: Set[int]) -> set[int] | None:
    """Return the ids of the containers in a value, if it is plain data and none of them is `taken`.

    It goes a level at a time, so that no Python code runs for each item.
    """
    found: set[int] = set()
    level = [top]
    for _ in range(_MAX_DEPTH):
        distinct = dict(zip(map(id, level), level, strict=True))
        distinct.pop(id(()), None)
        if not taken.isdisjoint(distinct.keys()):
            return None
        found.update(distinct)
        level = list(distinct.values())
        dicts = compress(level, map({dict}.__contains__, map(type, level)))
        items = [*chain.from_iterable(level), *chain.from_iterable(map(dict.values, dicts))]
        kinds = set(map(type, items)) - _SCALARS
        if not kinds:
            return found
        if not kinds <= _CONTAINERS:
            return None
        level = list(compress(items, map(_CONTAINERS.__contains__, map(type, items))))
    return None
