"""Nested tensors. Their components' shapes are stored as tensors, so they are read at open."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base.errors import FAULTS, CorruptCheckpointError
from .._read.context import Context
from .._read.options import read_options
from .._read.request import Request
from .._table.columns import joined, of_views, tabulated
from .._table.records import (
    MAX_AXES,
    Jagged,
    Nested,
    Problem,
    Tensor,
    View,
    check_shape,
    checked_view,
)
from .._table.table import Columns, Table, settle
from .._table.vectors import vector


class _Row(NamedTuple):
    slot: int
    is_partial: bool


def expanded(context: Context, table: Table) -> Table:
    """Return the table with a row for each component of its nested tensors: `NAME.0` and so on."""
    tensors = table.columns().tensors
    splitter = _Splitter(context)
    added: list[Tensor] = []
    # As in `Table.components`: a range of the components' slots, or a list of the problem's.
    components: dict[int, Sequence[int]] = {}
    for slot in np.flatnonzero(tensors.special).tolist():
        if not getattr(tensors.specials[tensors.special[slot] - 1], "ragged", None):
            continue
        tensor = tensors.tensor(slot)
        first = len(tensors) + len(added)
        try:
            parts = splitter.split(tensor)
            components[slot] = range(first, first + len(parts))
        except FAULTS as error:
            parts = [tensor._replace(ragged=None, view=None, problem=Problem.of(error))]
            components[slot] = [first]
        added += parts

    rows = settle(_rows(context, table, components), lambda row: row.slot)
    names = list(rows)
    columns = Columns(
        tensors=joined([tensors, tabulated(added)]),
        slots=vector(row.slot for row in rows.values()),
        partial=vector(row.is_partial for row in rows.values()) > 0,
    )
    for slot, slots in components.items():
        columns.tensors.file[list(slots)] = tensors.file[slot]
    return table._replace(
        length=len(names), names=lambda: names, columns=lambda: columns, components=components
    )


def _rows(
    context: Context, table: Table, components: Mapping[int, Sequence[int]]
) -> Iterator[tuple[str, _Row]]:
    """Yield each name with its row, giving a nested tensor's components in its place."""
    name_count, name_text = context.name_budgets()
    _, slots, partial = table.columns()
    for name, slot, is_partial in zip(table.names(), slots.tolist(), partial.tolist(), strict=True):
        found = components.get(slot, [slot])
        name_count.spend(len(found))
        if not isinstance(found, range):
            yield name, _Row(found[0], is_partial)
            continue
        is_saved_alone = name == "tensor" and table.graph().is_one_tensor()
        prefix = "" if is_saved_alone else f"{name}."
        name_text.spend(len(prefix) * len(found))
        for position, component in enumerate(found):
            yield f"{prefix}{position}", _Row(component, is_partial)


class _Splitter:
    """Splits nested tensors into their components, within one set of limits for them all."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._output = context.output_budget()
        self._component_count, _ = context.name_budgets()

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Return a nested tensor's components, each a view of its buffer."""
        assert tensor.view is not None
        assert tensor.ragged is not None
        if isinstance(tensor.ragged, Nested):
            views = self._strided_views(tensor.view, tensor.ragged)
        else:
            views = self._jagged_views(tensor.view, tensor.ragged)
        return [
            tensor._replace(shape=view.shape, strides=view.strides, view=view, ragged=None)
            for view in views
        ]

    def _read_numbers(self, view: View) -> Any:
        """Return one of the tensors that describe the layout, as a list or a list of lists."""
        # An expanded view could declare millions of components in a few bytes.
        _require(math.prod(view.shape) <= view.record.size)
        request = Request(
            self._context,
            read_options(),
            tensors=of_views([view]),
            slots=vector([0]),
            name=lambda _: "layout",
            budget=self._output,
        )
        (array,) = request.load()
        return array.tolist()

    def _strided_views(self, buffer: View, layout: Nested) -> list[View]:
        count = layout.offsets.shape[0]
        _require(len(buffer.shape) == 1 and (buffer.strides == (1,) or buffer.shape[0] <= 1))
        _require(layout.sizes.shape == layout.strides.shape and layout.sizes.shape[0] == count)
        _require(layout.sizes.shape[1] <= MAX_AXES)
        self._component_count.spend(count)
        # The offsets come first: they bound the count even where the sizes have no columns.
        offsets = self._read_numbers(layout.offsets)
        shapes = map(tuple, self._read_numbers(layout.sizes))
        all_strides = map(tuple, self._read_numbers(layout.strides))
        views = []
        for offset, shape, strides in zip(offsets, shapes, all_strides, strict=True):
            check_shape(shape, strides)
            views.append(checked_view(buffer, buffer.dtype, offset, shape, strides))
        return views

    def _jagged_views(self, values: View, layout: Jagged) -> list[View]:
        count = layout.offsets.shape[0] - 1
        _require(count >= 0 and layout.axis < len(values.shape))
        _require(layout.lengths is None or layout.lengths.shape == (count,))
        self._component_count.spend(count)
        offsets = self._read_numbers(layout.offsets)
        starts = offsets[:-1]
        ends = offsets[1:]
        if layout.lengths is not None:
            lengths = self._read_numbers(layout.lengths)
            ends = [start + length for start, length in zip(starts, lengths, strict=True)]
        views = []
        box = [range(length) for length in values.shape]
        for start, end in zip(starts, ends, strict=True):
            _require(0 <= start <= end <= values.shape[layout.axis])
            box[layout.axis] = range(start, end)
            views.append(values.crop(box)._replace(strides=values.strides))
        return views


def _require(condition: bool) -> None:
    if not condition:
        raise CorruptCheckpointError("it is a nested tensor whose layout is malformed")
