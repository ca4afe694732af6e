"""Nested tensors. Their components' shapes are stored as tensors, so are read at open."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._base.errors import FAULTS, CorruptCheckpointError
from .._read.context import Context
from .._read.options import read_options
from .._read.request import Request
from .._table import records
from .._table.columns import joined, of_views, tabulated
from .._table.records import MAX_AXES, Jagged, Nested, Problem, Tensor, View
from .._table.table import Columns, Table, settle
from .._table.vectors import padded, vector


class _Splitter:
    """Splits nested tensors into their components, within the limits."""

    def __init__(self, context: Context) -> None:
        self._context, self._output = context, context.output_budget()
        self._count, _ = context.name_budgets()

    def split(self, tensor: Tensor) -> list[Tensor] | Tensor:
        """Its components, or the tensor with the problem that hides them."""
        try:
            if isinstance(tensor.ragged, Nested):
                return self._nested(tensor, tensor.ragged)
            assert tensor.ragged is not None
            return self._jagged(tensor, tensor.ragged)
        except FAULTS as error:
            return tensor._replace(ragged=None, view=None, problem=Problem.of(error))

    def _numbers(self, view: View) -> Any:
        # An expanded view could declare millions of components in a few bytes.
        _require(math.prod(view.shape) <= view.record.size)
        wanted = of_views([view]), vector([0]), lambda _: "layout"
        (array,) = Request(self._context, read_options(), *wanted, budget=self._output).load()
        return array.tolist()

    def _nested(self, tensor: Tensor, layout: Nested) -> list[Tensor]:
        buffer, count = tensor.view, layout.offsets.shape[0]
        assert buffer is not None
        _require(len(buffer.shape) == 1 and (buffer.strides == (1,) or buffer.shape[0] <= 1))
        _require(layout.sizes.shape == layout.strides.shape and layout.sizes.shape[0] == count)
        _require(layout.sizes.shape[1] <= MAX_AXES)
        self._count.spend(count)
        # The offsets come first: they bound the count even where the sizes have no columns.
        columns = map(self._numbers, (layout.offsets, layout.sizes, layout.strides))
        components = []
        for offset, sizes, strides in zip(*columns, strict=True):
            axes = tuple(sizes), tuple(strides)
            records.check_shape(*axes)
            components.append(records.checked_view(buffer, buffer.dtype, offset, *axes))
        return _components(tensor, components)

    def _jagged(self, tensor: Tensor, layout: Jagged) -> list[Tensor]:
        values, count = tensor.view, layout.offsets.shape[0] - 1
        assert values is not None
        _require(count >= 0 and layout.axis < len(values.shape))
        _require(layout.lengths is None or layout.lengths.shape == (count,))
        self._count.spend(count)
        starts = self._numbers(layout.offsets)
        ends = starts[1:]
        if layout.lengths is not None:
            ends = [at + n for at, n in zip(starts, self._numbers(layout.lengths), strict=False)]
        components = []
        box = [range(length) for length in values.shape]
        for start, end in zip(starts, ends, strict=False):
            _require(0 <= start <= end <= values.shape[layout.axis])
            box[layout.axis] = range(start, end)
            components.append(values.crop(box)._replace(strides=values.strides))
        return _components(tensor, components)


def _require(condition: bool) -> None:
    if not condition:
        raise CorruptCheckpointError("it is a nested tensor whose layout is malformed")


def _components(tensor: Tensor, views: list[View]) -> list[Tensor]:
    return [tensor._replace(shape=v.shape, strides=v.strides, view=v, ragged=None) for v in views]


def expanded(context: Context, table: Table) -> Table:
    """The table with a row for each component of its nested tensors."""
    splitter, (tensors, slots, partial) = _Splitter(context), table.columns()
    added: list[Tensor] = []
    components: dict[int, Sequence[int]] = {}
    for slot in np.flatnonzero(tensors.special).tolist():
        if getattr(tensors.specials[tensors.special[slot] - 1], "ragged", None):
            parts, at = splitter.split(tensors.tensor(slot)), len(tensors) + len(added)
            components[slot] = range(at, at + len(parts)) if isinstance(parts, list) else [at]
            added += parts if isinstance(parts, list) else [parts]

    count, text = context.name_budgets()
    rows: list[tuple[str, tuple[int, bool]]] = []
    for name, slot, is_part in zip(table.names(), slots.tolist(), partial.tolist(), strict=True):
        count.spend(len(found := components.get(slot, [slot])))
        if isinstance(found, range):
            prefix = "" if name == "tensor" and table.graph().is_one_tensor() else f"{name}."
            text.spend(len(prefix) * len(found))
            rows += [(f"{prefix}{at}", (part, is_part)) for at, part in enumerate(found)]
        else:
            rows.append((name, (found[0], is_part)))
    settled = settle(rows, lambda row: row[0])
    names, (slots, partial) = list(settled), padded(list(settled.values()), 0, 2)[0]
    columns = Columns(joined([tensors, tabulated(added)]), slots, partial > 0)
    for slot, found in components.items():
        columns.tensors.file[list(found)] = tensors.file[slot]
    table = table._replace(length=len(names), components=components)
    return table._replace(names=lambda: names, columns=lambda: columns)
