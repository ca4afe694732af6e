"""What a checkpoint holds beside its tensors, as simple values under dotted names.

A simple value is a scalar, text, bytes or a `Global`; a list, tuple or set of those; or an empty
dict. All else is taken apart, so that no comparison recurses or meets a cycle.
"""

import cmath
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._base.errors import Within
from .._base.limits import Budget, Cost, Memory
from .._catalogue import Catalogue
from .._graph.nodes import Global, meaning
from .._graph.steps import key_step
from .._graph.walk import walk_steps
from .._saved_object import describe_saved_object
from .._table.info import TensorInfo
from .._table.table import Columns, settle
from .._table.vectors import vector
from .._values.objects import Object
from .._values.sparse import SparseTensor
from .parts import LONGEST_INTEGER_BITS, SEQUENCES, SETS, children, containers_of

_SCALARS = (str, int, float, complex, bytes, bytearray, Global, np.generic, type(None))


class SavedValues(NamedTuple):
    by_name: dict[str, Any]
    #: Some tensors in the structure have no name, as a module's non-persistent buffers have none.
    has_unnamed_tensors: bool


def saved_values(catalogue: Catalogue, *, header: bool) -> SavedValues:
    """Return the values of the whole structure, whatever the root.

    With `header`, a safetensors header's text is among them, under `__metadata__`.
    """
    flattener = _Flattener(catalogue)
    with Within(catalogue.label):
        flattener.add(describe_saved_object(catalogue))
        if header and catalogue.table.metadata:
            flattener.add({"__metadata__": dict(catalogue.table.metadata)})
    return SavedValues(flattener.values, flattener.met_unnamed_tensor)


def with_unnamed_tensors(catalogue: Catalogue) -> Catalogue:
    """Return a catalogue that also lists, by their paths, the tensors that `load` leaves out."""
    table = catalogue.table
    columns = table.columns()
    graph = table.graph()
    slot_by_leaf = dict(zip(map(id, graph.leaves), graph.slots.tolist(), strict=True))
    rows = list(zip(table.names(), columns.slots.tolist(), strict=True))
    named_slots = {slot for _, slot in rows}
    text = catalogue.context.output_budget()
    with Within(catalogue.label):
        for trail in walk_steps(graph.root):
            slot = slot_by_leaf.get(id(meaning(trail.step.value)))
            if slot is not None and slot not in named_slots and slot not in table.components:
                steps = trail.steps()
                text.spend(sum(Cost.STEP + len(step.name or "") for step in steps))
                rows.append((trail.path(), slot))

    slot_by_name = settle(rows, identity=lambda slot: slot)
    names = list(slot_by_name)
    partial = np.append(columns.partial, np.zeros(len(names) - table.length, bool))
    extended = Columns(columns.tensors, vector(slot_by_name.values()), partial)
    table = table._replace(length=len(names), names=lambda: names, columns=lambda: extended)
    return Catalogue(catalogue.context, table)


def are_same(old: Any, new: Any) -> bool:
    """Return whether two simple values have the same types and are equal. NaN equals NaN."""
    if type(old) is not type(new):
        return False
    if isinstance(old, SETS):
        return sorted(map(_spelling, old)) == sorted(map(_spelling, new))
    if isinstance(old, SEQUENCES):
        return len(old) == len(new) and all(map(are_same, old, new))
    if isinstance(old, complex) and cmath.isnan(old):
        return are_same(old.real, new.real) and are_same(old.imag, new.imag)
    return bool(old == new or (old != old and new != new))


class _Level(NamedTuple):
    """A value that is being taken apart."""

    value: Any
    #: What its children's names start with.
    prefix: str
    remaining: Iterator[tuple[str, Any]]
    #: How many cycles had been met when it was entered.
    cycles_before: int


class _Flattener:
    """Names a shared value under every path to it, and charges the limits each time.

    One that holds a cycle is named where it is first reached, and elsewhere stands for that name.
    """

    def __init__(self, catalogue: Catalogue) -> None:
        limits = catalogue.context.limits
        self._memory = Memory(limits)
        self._memory.allow_for(catalogue.context.size)
        self._steps = Budget("max_objects", limits.max_objects, "naming the values")
        self._name_clashes: Counter[str] = Counter()
        self.values: dict[str, Any] = {}
        self.met_unnamed_tensor = False

    def add(self, top: Any) -> None:
        """Add all the simple values in a structure."""
        if _is_simple(top):
            self._keep("value", top)
            return
        # By id, the names of the values on the way down, and of those that hold a cycle.
        entered = {id(top): ""}
        cycles = 0
        levels = [_Level(top, "", self._children(top), cycles)]
        while levels:
            level = levels[-1]
            for step, value in level.remaining:
                name = level.prefix + step
                self._steps.spend(1)
                self._memory.spend(Cost.NAME + Cost.DECODED_BYTE * len(name))
                if isinstance(value, TensorInfo):
                    self.met_unnamed_tensor |= not value.name
                elif id(value) in entered:
                    cycles += 1
                    self._keep(name, f"<the value at {entered[id(value)] or 'the top'}>")
                elif _is_simple(value) or (isinstance(value, dict) and not value):
                    self._keep(name, value)
                else:
                    entered[id(value)] = name
                    levels.append(_Level(value, f"{name}.", self._children(value), cycles))
                    break
            else:
                levels.pop()
                if cycles == level.cycles_before:
                    del entered[id(level.value)]

    def _keep(self, name: str, value: Any) -> None:
        self._charge_for(value)
        free_name = name
        while free_name in self.values:
            self._name_clashes[name] += 1
            free_name = f"{name}#{self._name_clashes[name] + 1}"
        if isinstance(value, SEQUENCES):
            self.values[free_name] = type(value)(map(_as_builtin, value))
        else:
            self.values[free_name] = _as_builtin(value)

    def _charge_for(self, value: Any) -> None:
        """Charge for what it takes to compare or to print a simple value."""
        scalars = value if isinstance(value, SEQUENCES) else [value]
        characters = sum(map(_length, scalars))
        self._memory.spend(Cost.SCALAR * len(scalars) + Cost.DECODED_BYTE * characters)

    def _children(self, value: Any) -> Iterator[tuple[str, Any]]:
        """Yield a value's children, each with its step."""
        if isinstance(value, SparseTensor):
            yield "layout", value.layout
            yield "shape", value.shape
            return
        if isinstance(value, Object):
            yield "__class__", value.type_name
        if isinstance(value, SETS):
            value = sorted(value, key=self._sort_key)
        containers = containers_of(value) or []
        self._memory.spend(Cost.SCALAR * sum(map(len, containers)))
        for position, (key, child) in enumerate(children(value, containers)):
            step = self._step_for(key)
            if step is None:
                step = str(position)
                yield f"{step}.__key__", key
            yield step, child

    def _step_for(self, key: Any) -> str | None:
        """Return a key as a step of a name, or `None` if no text can stand for it."""
        if isinstance(key, str):
            return key
        self._charge_for(key)
        if isinstance(key, bytes):
            step = key_step(key, position=0)
            return step if step.encode() == key else None
        if isinstance(key, _SCALARS):
            return _spelling(key)
        # `load` numbers these, but then a mapping's order would count as a change.
        if type(key) is tuple and _is_simple(key):
            return f"({', '.join(map(_spelling, key))})"
        return None

    def _sort_key(self, member: Any) -> tuple[str, str]:
        """Return where a set's member goes, as far as its class and its arguments tell."""
        if not isinstance(member, Object):
            return "", self._step_for(member) or ""
        self._charge_for(member.type_name)
        return member.type_name, self._step_for(member.args) or ""


def _is_simple(value: Any) -> bool:
    if isinstance(value, SEQUENCES):
        return all(isinstance(item, _SCALARS) for item in value)
    return isinstance(value, _SCALARS)


def _as_builtin(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _spelling(scalar: Any) -> str:
    """Return text that no other scalar has."""
    if isinstance(scalar, int) and scalar.bit_length() > LONGEST_INTEGER_BITS:
        return hex(scalar)
    return repr(_as_builtin(scalar))


def _length(scalar: Any) -> int:
    """Return about how many characters a scalar takes, beyond the few that any does."""
    if isinstance(scalar, Global):
        return len(scalar.module) + len(scalar.name)
    if isinstance(scalar, int):
        return scalar.bit_length() // 4
    return len(scalar) if isinstance(scalar, str | bytes | bytearray) else 0
