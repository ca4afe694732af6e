"""What a checkpoint holds beside its tensors, as simple values under dotted names.

A simple value is a scalar, text, bytes or a `Global`; a list, tuple or set of those; or an empty
dict. All else is taken apart, so that no comparison recurses or meets a cycle.
"""

import cmath
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._base.errors import Within
from .._base.limits import Budget, Cost, Memory
from .._checkpoint import BaseCheckpoint
from .._graph.nodes import Global
from .._table.info import TensorInfo
from .._values.objects import Object
from .._values.sparse import SparseTensor
from .parts import LONGEST_INTEGER_BITS, SEQUENCES, children, holders

_SCALARS = (str, int, float, complex, bytes, bytearray, Global, np.generic, type(None))
_SETS = (set, frozenset)


def saved_values(checkpoint: BaseCheckpoint[Any], header: bool) -> dict[str, Any]:
    """Those of the whole structure, and a safetensors header's text under `__metadata__`."""
    context = checkpoint._context
    memory = Memory(context.limits)
    memory.allow_for(context.size)
    walk = _Walk(memory, Budget("max_objects", context.limits.max_objects, "naming the values"))
    with Within(checkpoint.source):
        walk.run(checkpoint.structure())
        if header and checkpoint.metadata:
            walk.run({"__metadata__": checkpoint.metadata})
    return walk.values


def same(old: Any, new: Any) -> bool:
    """Whether two simple values have the same types and are equal. NaN equals NaN."""
    if type(old) is not type(new):
        return False
    if isinstance(old, _SETS):
        return sorted(map(_spelt, old)) == sorted(map(_spelt, new))
    if isinstance(old, SEQUENCES):
        return len(old) == len(new) and all(map(same, old, new))
    if isinstance(old, complex) and cmath.isnan(old):
        return same(old.real, new.real) and same(old.imag, new.imag)
    return bool(old == new or (old != old and new != new))


def _native(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _spelt(scalar: Any) -> str:
    """Text that no other scalar has."""
    long = isinstance(scalar, int) and scalar.bit_length() > LONGEST_INTEGER_BITS
    return hex(scalar) if long else repr(_native(scalar))


def _is_flat(value: Any) -> bool:
    return isinstance(value, SEQUENCES) and all(isinstance(item, _SCALARS) for item in value)


def _size(scalar: Any) -> int:
    if isinstance(scalar, Global):
        return len(scalar.module) + len(scalar.name)
    if isinstance(scalar, int):
        return scalar.bit_length() // 4
    return len(scalar) if isinstance(scalar, str | bytes | bytearray) else 0


class _Walk:
    """Names a shared value under every path to it, and pays for it each time.

    One that holds a cycle is named where it is first reached, and elsewhere stands for that name.
    """

    def __init__(self, memory: Budget, steps: Budget) -> None:
        self._memory, self._steps = memory, steps
        self.values: dict[str, Any] = {}
        self._clashes: Counter[str] = Counter()

    def run(self, top: Any) -> None:
        entered: dict[int, str] = {}
        cycles = 0
        # For each value on the way down: what its children's names start with, those that are
        # left, and the cycles that had been met before it.
        path: list[tuple[Any, str, Iterator[tuple[str, Any]], int]] = []
        path.append((None, "", iter([("", top)]), cycles))
        while path:
            parent, prefix, pending, earlier = path[-1]
            for step, value in pending:
                self._steps.spend(1)
                self._memory.spend(Cost.NAME + Cost.DECODED_BYTE * (len(prefix) + len(step)))
                name, is_top = prefix + step, len(path) == 1
                if id(value) in entered:
                    cycles += 1
                    self._keep(name, f"<the value at {entered[id(value)] or 'the top'}>")
                elif isinstance(value, _SCALARS) or _is_flat(value):
                    self._keep("value" if is_top else name, value)
                elif isinstance(value, dict) and not value and not is_top:
                    self._keep(name, value)
                elif not isinstance(value, TensorInfo):
                    entered[id(value)] = name
                    path.append((value, "" if is_top else f"{name}.", self._parts(value), cycles))
                    break
            else:
                path.pop()
                if path and cycles == earlier:
                    del entered[id(parent)]

    def _pay(self, value: Any) -> None:
        """For what it takes to compare or to print a simple value."""
        items = value if isinstance(value, SEQUENCES) else [value]
        self._memory.spend(Cost.SCALAR * len(items) + Cost.DECODED_BYTE * sum(map(_size, items)))

    def _keep(self, name: str, value: Any) -> None:
        self._pay(value)
        free = name
        while free in self.values:
            self._clashes[name] += 1
            free = f"{name}#{self._clashes[name] + 1}"
        flat = isinstance(value, SEQUENCES)
        self.values[free] = type(value)(map(_native, value)) if flat else _native(value)

    def _parts(self, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, SparseTensor):
            yield from (("layout", value.layout), ("shape", value.shape))
            return
        if isinstance(value, Object):
            yield "__class__", value.type_name
        if isinstance(value, _SETS):
            value = sorted(value, key=self._rank)
        parts = holders(value) or []
        self._memory.spend(Cost.SCALAR * sum(map(len, parts)))
        for position, (key, item) in enumerate(children(value, parts)):
            if (step := self._text(key)) is None:
                yield f"{position}.__key__", key
            yield str(position) if step is None else step, item

    def _text(self, key: Any) -> str | None:
        """A simple value as a step of a name."""
        if isinstance(key, str):
            return key
        self._pay(key)
        if isinstance(key, bytes):
            return key.decode("utf-8", "backslashreplace")
        if isinstance(key, _SCALARS):
            return _spelt(key)
        return f"({', '.join(map(_spelt, key))})" if type(key) is tuple and _is_flat(key) else None

    def _rank(self, member: Any) -> tuple[str, str]:
        """Where a set's member goes, as far as a glance can tell. A set has no order of its own."""
        kind, key = (member.type_name, member.args) if isinstance(member, Object) else ("", member)
        self._pay(kind)
        return kind, self._text(key) or ""
