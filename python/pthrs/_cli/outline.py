"""A saved structure cut down to a tree of bounded size, as text or for JSON."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pthrs import Global, Object, SparseTensor, TensorInfo

from .._base.errors import listing, quote
from .._graph.steps import key_step
from .._inspect.parts import LONGEST_INTEGER_BITS, SEQUENCES, SETS, children, containers_of
from .output import Screen, counted

#: The most levels that can be asked for, which keeps the recursion shallow.
DEEPEST = 100
_LONGEST_TEXT = 200
_LONGEST_INLINE_LIST = 60
_BRIEF_ITEMS = 6
# A pickle can refer to a value again at no cost, and so double a structure at each level. This
# many entries are shown again, enough for the sharing in real files, and after that none.
_REPEATED_ENTRIES = 5000
_COLLECTIONS = (dict, *SEQUENCES)


class Outline(NamedTuple):
    """A value with the children that are shown, and the count of the rest."""

    value: Any
    children: Sequence[tuple[str, Outline]] = ()
    omitted: int = 0
    #: Whether the rest are left out because they appear earlier.
    repeated: bool = False


# Finding a value


def find(value: Any, path: str) -> Any:
    """Return the value at a dotted path. A key may hold dots, and a prefix of keys gives them all.

    Raises:
        KeyError: Nothing is there. The message lists what the last value that was found holds.
    """
    # A dot after each step keeps `layers.1` from matching `layers.10`.
    rest = path + "."
    while rest:
        by_step = _children_by_step(value)
        matching = [step for step in by_step if rest.startswith(step + ".")]
        if matching:
            step = max(matching, key=len)
            value = by_step[step]
            rest = rest[len(step) + 1 :]
            continue
        longer = {step[len(rest) :]: by_step[step] for step in by_step if step.startswith(rest)}
        if longer:
            return longer
        reached = quote(path[: -len(rest)]) if len(rest) <= len(path) else "the top level"
        held = listing(by_step) or "nothing further"
        raise KeyError(f"nothing is saved as {quote(path)}; {reached} holds {held}")
    return value


def _children_by_step(value: Any) -> dict[str, Any]:
    """Return a value's children under their keys as shown, and as tensors' names spell those."""
    entries = _entries(value, containers_of(value) or [])
    by_step = {_key_text(key): child for key, child in entries}
    for position, (key, child) in enumerate(entries):
        by_step.setdefault(key_step(key, position), child)
    return by_step


def _entries(value: Any, containers: list[Collection[Any]]) -> list[tuple[Any, Any]]:
    if isinstance(value, SETS):
        containers = [sorted(value, key=_key_text)]
    return list(children(value, containers))


def _key_text(key: Any) -> str:
    if isinstance(key, str | bytes):
        return _clipped(key_step(key[: _LONGEST_TEXT + 1], position=0))
    # An object's repr is bounded whatever it holds, so the key is printed as one's argument.
    as_argument = repr(Object("", (_as_builtin(key),)))
    return _clipped(as_argument.removeprefix("<(").removesuffix(")>"))


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."


def _as_builtin(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


# Cutting it down


def outline_of(value: Any, *, depth: int, items: int | None) -> Outline:
    """Return a value with `items` children of each container, or all, down to `depth` levels."""
    return _Outliner(depth, items).outline(value)


class _Outliner:
    def __init__(self, depth: int, items: int | None) -> None:
        self._depth = depth
        self._items = items
        self._ancestors: set[int] = set()
        # Holding the values keeps their ids from being used again.
        self._shown: dict[int, Any] = {}
        self._repeats_left = _REPEATED_ENTRIES

    def outline(self, value: Any) -> Outline:
        value = _as_builtin(value)
        containers = containers_of(value)
        if containers is None:
            entries_worth = _printed_length(value) // _LONGEST_TEXT
            fits = not entries_worth or self._admit([(value, entries_worth)])
            return Outline(value, repeated=not fits)

        count = sum(map(len, containers))
        if id(value) in self._ancestors:
            return Outline(value, omitted=count, repeated=True)
        if len(self._ancestors) >= self._depth:
            return Outline(value, omitted=count)
        if not self._admit([(container, len(container)) for container in containers]):
            return Outline(value, omitted=count, repeated=True)
        entries = _entries(value, containers)
        self._ancestors.add(id(value))
        shown = [(_key_text(key), self.outline(child)) for key, child in entries[: self._items]]
        self._ancestors.remove(id(value))
        return Outline(value, shown, omitted=len(entries) - len(shown))

    def _admit(self, values_and_costs: list[tuple[Any, int]]) -> bool:
        """Return whether there is room to show these. Only those shown before cost any."""
        cost = sum(cost for value, cost in values_and_costs if id(value) in self._shown)
        if cost > self._repeats_left:
            return False
        self._repeats_left -= cost
        self._shown.update((id(value), value) for value, _ in values_and_costs)
        return True


def _printed_length(value: Any) -> int:
    """Return about how many characters a value without children takes."""
    if isinstance(value, TensorInfo):
        return len(value.name) + len(value.shape)
    if isinstance(value, int):
        return value.bit_length() // 4
    return len(value) if isinstance(value, str | bytes | bytearray) else 0


def _is_json_scalar(value: Any) -> bool:
    if isinstance(value, int):
        return value.bit_length() <= LONGEST_INTEGER_BITS
    return isinstance(value, str | float | complex | None)


def _global_text(value: Global) -> str:
    return f"{_clipped(value.module)}.{_clipped(value.name)}"


# For JSON


def as_data(outline: Outline) -> Any:
    """Return it as dicts, lists and scalars. The keys that pthrs adds start with a single `$`."""
    value = outline.value
    marker = "$repeated" if outline.repeated else "$omitted"
    if containers_of(value) is None:
        if outline.repeated:
            return {marker: 1}
        return value if _is_json_scalar(value) else _description(value)

    if isinstance(value, SEQUENCES):
        items = [as_data(child) for _, child in outline.children]
        if outline.omitted:
            items.append({marker: outline.omitted})
        return items

    data = {} if isinstance(value, dict) else _description(value)
    for position, (key, child) in enumerate(outline.children):
        if key.startswith("$"):
            key = "$" + key
        while key in data:
            key += f"#{position}"
        data[key] = as_data(child)
    if outline.omitted:
        data[marker] = outline.omitted
    return data


def _description(value: Any) -> dict[str, Any]:
    """Return what JSON says of a value that it has no type for."""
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


# As text


def as_lines(screen: Screen, outline: Outline, head: str = "", indent: str = "") -> Iterator[str]:
    """Yield a tree with a line for each value. `head` starts the first, `indent` the others."""
    label = _label(outline)
    if outline.repeated:
        label += " (shown above)"
    elif outline.omitted and not outline.children:
        label += " ..."
    yield screen.line(head + label)
    if _inline_list(outline):
        return
    for number, (key, child) in enumerate(outline.children, 1):
        branch = screen.branch(last=number == len(outline.children) and not outline.omitted)
        yield from as_lines(screen, child, f"{indent}{branch.head}{key}: ", indent + branch.indent)
    if outline.children and outline.omitted:
        more = counted(outline.omitted, "more item")
        yield screen.line(f"{indent}{screen.branch(last=True).head}... {more}")


def brief(value: Any) -> str:
    """Return one line for a scalar, or for the start of a list, tuple or set of them."""
    outline = outline_of(value, depth=1, items=_BRIEF_ITEMS)
    if not isinstance(value, _COLLECTIONS):
        return _label(outline)
    labels = [_label(child) for _, child in outline.children]
    if outline.omitted:
        labels.append("...")
    return _bracketed(value, ", ".join(labels))


def _label(outline: Outline) -> str:
    value = outline.value
    if isinstance(value, _COLLECTIONS):
        return _inline_list(outline) or f"{type(value).__name__} of {len(value):,}"
    if isinstance(value, Object):
        return _clipped(value.type_name)
    if isinstance(value, SparseTensor):
        return f"{value.layout} {list(value.shape)}"
    if isinstance(value, Global):
        return _global_text(value)
    if outline.repeated:
        return "a long value"
    if isinstance(value, TensorInfo):
        return f"tensor {value.dtype} {list(value.shape)}"
    if isinstance(value, str | bytes | bytearray):
        ellipsis = "..." if len(value) > _LONGEST_TEXT else ""
        return repr(value[:_LONGEST_TEXT]) + ellipsis
    return repr(value) if _is_json_scalar(value) else f"an integer of {value.bit_length():,} bits"


def _inline_list(outline: Outline) -> str | None:
    """Return a list or tuple of scalars on one line, if it is short enough."""
    if not isinstance(outline.value, list | tuple) or outline.omitted:
        return None
    if not all(_is_json_scalar(child.value) for _, child in outline.children):
        return None
    text = ", ".join(_label(child) for _, child in outline.children)
    return _bracketed(outline.value, text) if len(text) <= _LONGEST_INLINE_LIST else None


def _bracketed(collection: Any, text: str) -> str:
    if isinstance(collection, list):
        return f"[{text}]"
    return f"({text})" if isinstance(collection, tuple) else f"{{{text}}}"
