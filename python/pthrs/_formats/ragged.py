"""Nested tensors. Their components' shapes are stored as tensors, so are read at open."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from .._base.errors import CorruptCheckpointError, UnsupportedError
from .._base.limits import Budget, exceeded
from .._model.nodes import meaning
from .._model.records import (
    MAX_AXES,
    Jagged,
    Nested,
    Problem,
    Tensor,
    View,
    check_shape,
    checked_view,
)
from .._model.table import Table
from .._model.walk import settle
from .._read.context import Context
from .._read.options import read_options
from .._read.reader import Reader, Request


class Splitter:
    """Splits nested tensors into their components, within the limits."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._reader = Reader(context, read_options({}))
        self._known: dict[Hashable, list[Tensor] | Tensor] = {}
        self._count = 0
        self.text = Budget("max_bytes", context.max_bytes, "the text of the tensors' names")

    def charge(self, count: int) -> None:
        limits = self._context.limits
        self._count += count
        if self._count > limits.max_tensors:
            raise exceeded("max_tensors", limits.max_tensors, "the number of tensor names")

    def split(self, tensor: Tensor) -> list[Tensor] | Tensor:
        """Its components, or the tensor with the problem that hides them."""
        known = self._known.get(tensor.identity)
        if known is None:
            try:
                if isinstance(tensor.ragged, Nested):
                    known = self._nested(tensor, tensor.ragged)
                else:
                    assert tensor.ragged is not None
                    known = self._jagged(tensor, tensor.ragged)
            except (CorruptCheckpointError, UnsupportedError) as error:
                known = tensor._replace(ragged=None, view=None, problem=Problem.of(error))
            self._known[tensor.identity] = known
        elif isinstance(known, list):
            self.charge(len(known))
        return known

    def _numbers(self, view: View) -> Any:
        # An expanded view could declare millions of components in a few bytes.
        _require(math.prod(view.shape) <= view.record.size)
        tensor = Tensor(None, view.dtype, view.shape, view.strides, view=view)
        (array,) = self._reader.run(self._reader.plan([Request("layout", tensor)]))
        assert array is not None
        return array.tolist()

    def _nested(self, tensor: Tensor, layout: Nested) -> list[Tensor]:
        buffer, count = tensor.view, layout.offsets.shape[0]
        assert buffer is not None
        _require(len(buffer.shape) == 1 and (buffer.strides == (1,) or buffer.shape[0] <= 1))
        _require(layout.sizes.shape == layout.strides.shape and layout.sizes.shape[0] == count)
        _require(layout.sizes.shape[1] <= MAX_AXES)
        self.charge(count)
        # The offsets come first: they bound the count even where the sizes have no columns.
        columns = map(self._numbers, (layout.offsets, layout.sizes, layout.strides))
        components = []
        for offset, sizes, strides in zip(*columns, strict=True):
            check_shape(tuple(sizes), tuple(strides))
            components.append(
                checked_view(buffer, buffer.dtype, offset, tuple(sizes), tuple(strides))
            )
        return _components(tensor, components)

    def _jagged(self, tensor: Tensor, layout: Jagged) -> list[Tensor]:
        values, count = tensor.view, layout.offsets.shape[0] - 1
        assert values is not None
        _require(count >= 0 and layout.axis < len(values.shape))
        _require(layout.lengths is None or layout.lengths.shape == (count,))
        self.charge(count)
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
    return [
        tensor._replace(
            identity=(tensor.identity, at),
            shape=view.shape,
            strides=view.strides,
            view=view,
            ragged=None,
        )
        for at, view in enumerate(views)
    ]


def expanded(splitter: Splitter, table: Table) -> Table:
    """The table with a row for each component of its nested tensors."""
    rows = []
    for name, tensor in table.rows():
        parts = splitter.split(tensor) if tensor.ragged else tensor
        if isinstance(parts, list):
            alone = name == "tensor" and isinstance(meaning(table.graph().root), Tensor)
            prefix = "" if alone else f"{name}."
            splitter.text.spend(len(prefix) * len(parts))
            rows += [(f"{prefix}{at}", part) for at, part in enumerate(parts)]
        else:
            splitter.charge(1)
            rows.append((name, parts))
    return table.with_rows(settle(rows, lambda tensor: tensor.identity).items())
