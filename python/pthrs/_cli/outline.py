"""A saved structure cut down to a tree of bounded size, as text or for JSON."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pthrs import Global, Object, SparseTensor, TensorInfo

from .._base.errors import listing, quote
from .._inspect import parts
from .._inspect.parts import LONGEST_INTEGER_BITS, SEQUENCES
from .output import Screen, counted

#: The most levels that can be asked for, which keeps the recursion shallow.
DEEPEST = 100
_LONGEST_TEXT = 200
_BRIEF_ITEMS = 6
# A pickle can refer to a value again at no cost, and so double a structure at each level. This
# many entries are shown again, enough for the sharing in real files, and after that none.
_REPEATS = 5000


class Node(NamedTuple):
    """A value with the children that are shown, and the count of the rest."""

    value: Any
    children: Sequence[tuple[str, Node]] = ()
    omitted: int = 0
    #: Whether they are left out because they appear earlier.
    repeated: bool = False


def _clipped(text: str) -> str:
    return text[:_LONGEST_TEXT] + "..." * (len(text) > _LONGEST_TEXT)


def _key_text(key: Any) -> str:
    if isinstance(key, str):
        return _clipped(key)
    if isinstance(key, bytes):
        return _clipped(key[: _LONGEST_TEXT + 1].decode("utf-8", "replace"))
    # An object's repr is bounded whatever it holds.
    return _clipped(repr(Object("", (key.item() if isinstance(key, np.generic) else key,)))[2:-2])


def _children(value: Any, holders: list[Collection[Any]]) -> Iterator[tuple[Any, Any]]:
    unordered = isinstance(value, set | frozenset)
    return parts.children(value, [sorted(value, key=_key_text)] if unordered else holders)


def find(value: Any, path: str) -> Any:
    """The value at a dotted path. A key may hold dots, and a prefix of keys selects them all."""
    rest = path + "."
    while rest:
        children = {
            _key_text(key) + ".": item for key, item in _children(value, parts.holders(value) or [])
        }
        if steps := [key for key in children if rest.startswith(key)]:
            step = max(steps, key=len)
            value, rest = children[step], rest[len(step) :]
        elif under := {k[len(rest) : -1]: v for k, v in children.items() if k.startswith(rest)}:
            return under
        else:
            place = quote(path[: -len(rest)]) if len(rest) <= len(path) else "the top level"
            keys = listing(key[:-1] for key in children) or "nothing further"
            raise KeyError(f"nothing is saved as {quote(path)}; {place} holds {keys}")
    return value


def _bulk(value: Any) -> int:
    """About how many characters a value without children takes."""
    if isinstance(value, TensorInfo):
        return len(value.name) + len(value.shape)
    if isinstance(value, int):
        return value.bit_length() // 4
    return len(value) if isinstance(value, str | bytes | bytearray) else 0


class Outliner:
    """Keeps `items` children of each value, or all, down to `depth` levels."""

    def __init__(self, depth: int, items: int | None) -> None:
        self._depth, self._items = depth, items
        self._ancestors: set[int] = set()
        # Holding the values keeps their ids from being used again.
        self._seen: dict[int, Any] = {}
        self._repeats = _REPEATS

    def outline(self, value: Any) -> Node:
        if isinstance(value, np.generic):
            value = value.item()
        holders = parts.holders(value)
        if holders is None:
            cost = _bulk(value) // _LONGEST_TEXT
            return Node(value, repeated=cost > 0 and not self._admits([(value, cost)]))
        count = sum(map(len, holders))
        if id(value) in self._ancestors:
            return Node(value, omitted=count, repeated=True)
        if len(self._ancestors) >= self._depth:
            return Node(value, omitted=count)
        if not self._admits([(holder, len(holder)) for holder in holders]):
            return Node(value, omitted=count, repeated=True)
        entries = list(_children(value, holders))
        self._ancestors.add(id(value))
        children = [(_key_text(key), self.outline(item)) for key, item in entries[: self._items]]
        self._ancestors.remove(id(value))
        return Node(value, children, len(entries) - len(children))

    def _admits(self, shown: list[tuple[Any, int]]) -> bool:
        """Whether there is room to show these. Only those that were shown before cost any."""
        cost = sum(cost for part, cost in shown if id(part) in self._seen)
        if cost > self._repeats:
            return False
        self._repeats -= cost
        self._seen.update((id(part), part) for part, _ in shown)
        return True


def _tag(value: Any) -> dict[str, Any]:
    """What JSON says of a value that it has no type for."""
    if isinstance(value, TensorInfo):
        return {"$type": "tensor", "name": value.name, "shape": value.shape, "dtype": value.dtype}
    if isinstance(value, SparseTensor):
        return {"$type": "sparse", "layout": value.layout, "shape": value.shape}
    if isinstance(value, Object):
        return {"$type": "object", "$class": _clipped(value.type_name)}
    if isinstance(value, Global):
        return {"$type": "global", "name": _global_text(value)}
    if isinstance(value, int):
        return {"$type": "int", "hex": hex(value)}
    return {"$type": "bytes", "hex": bytes(value).hex()}


def _global_text(value: Global) -> str:
    return f"{_clipped(value.module)}.{_clipped(value.name)}"


def _is_plain(value: Any) -> bool:
    if isinstance(value, int):
        return value.bit_length() <= LONGEST_INTEGER_BITS
    return isinstance(value, str | float | complex | None)


def as_data(node: Node) -> Any:
    """Dicts, lists and scalars. The keys that pthrs adds start with a single `$`."""
    value = node.value
    rest = {"$repeated" if node.repeated else "$omitted": node.omitted or 1}
    if parts.holders(value) is None:
        return rest if node.repeated else value if _is_plain(value) else _tag(value)
    if isinstance(value, SEQUENCES):
        return [as_data(child) for _, child in node.children] + [rest] * bool(node.omitted)
    data = {} if isinstance(value, dict) else _tag(value)
    for position, (key, child) in enumerate(node.children):
        key = "$" * key.startswith("$") + key
        while key in data:
            key += f"#{position}"
        data[key] = as_data(child)
    return data | rest if node.omitted else data


def _label(node: Node) -> str:
    value = node.value
    if isinstance(value, (dict, *SEQUENCES)):
        return _inline(node) or f"{type(value).__name__} of {len(value):,}"
    if isinstance(value, Object):
        return _clipped(value.type_name)
    if isinstance(value, SparseTensor):
        return f"{value.layout} {list(value.shape)}"
    if isinstance(value, Global):
        return _global_text(value)
    if node.repeated:
        return "a long value"
    if isinstance(value, TensorInfo):
        return f"tensor {value.dtype} {list(value.shape)}"
    if isinstance(value, str | bytes | bytearray):
        return repr(value[:_LONGEST_TEXT]) + "..." * (len(value) > _LONGEST_TEXT)
    return repr(value) if _is_plain(value) else f"an integer of {value.bit_length():,} bits"


def _inline(node: Node) -> str | None:
    """A short list or tuple of scalars, on one line."""
    if not isinstance(node.value, list | tuple) or node.omitted:
        return None
    if not all(_is_plain(child.value) for _, child in node.children):
        return None
    text = ", ".join(_label(child) for _, child in node.children)
    if len(text) > 60:
        return None
    return f"[{text}]" if isinstance(node.value, list) else f"({text})"


def brief(value: Any) -> str:
    """On one line: a scalar, or the start of a list, tuple or set of them."""
    node = Outliner(1, _BRIEF_ITEMS).outline(value)
    if not isinstance(value, (dict, *SEQUENCES)):
        return _label(node)
    text = ", ".join(
        [*(_label(child) for _, child in node.children), *["..."] * bool(node.omitted)]
    )
    return ("[{}]" if type(value) is list else "({})" if type(value) is tuple else "{{{}}}").format(
        text
    )


def as_lines(screen: Screen, node: Node, head: str = "", indent: str = "") -> Iterator[str]:
    """A tree with a line for each value."""
    label = _label(node)
    if node.repeated:
        label += " (shown above)"
    elif node.omitted and not node.children:
        label += " ..."
    yield screen.line(head + label)
    if _inline(node):
        return
    for at, (key, child) in enumerate(node.children, 1):
        branch, below = screen.branch(at == len(node.children) and not node.omitted)
        yield from as_lines(screen, child, f"{indent}{branch}{key}: ", indent + below)
    if node.children and node.omitted:
        more = counted(node.omitted, "more item")
        yield screen.line(f"{indent}{screen.branch(True)[0]}... {more}")
