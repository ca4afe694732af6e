"""Sparse tensors, which stay sparse unless asked."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._base.dtypes import Array
from .._base.errors import CorruptCheckpointError, UnsupportedError
from .._base.limits import exceeded
from .._table.records import Shape


def _require(condition: Any, what: str) -> None:
    if not condition:
        raise CorruptCheckpointError(f"the sparse tensor is malformed: {what}")


class SparseTensor:
    """A sparse tensor's parts, also reachable as attributes: `sparse.values`, `sparse.indices`.

    Attributes:
        layout: `sparse_coo`, `sparse_csr`, `sparse_csc`, `sparse_bsr` or `sparse_bsc`.
        shape: The dense shape.
        parts: The arrays by name: `indices` and `values`; or `crow_indices`, `col_indices` and
            `values`; or `ccol_indices`, `row_indices` and `values`.
    """

    def __init__(
        self, layout: str, shape: Shape, parts: dict[str, Any], max_bytes: int | None = None
    ) -> None:
        self.layout = layout
        self.shape = shape
        self.parts = parts
        self._max_bytes = max_bytes

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["parts"][name]
        except KeyError:
            raise AttributeError(f"this sparse tensor has no {name!r}") from None

    def __repr__(self) -> str:
        return f"SparseTensor({self.layout!r}, shape={self.shape})"

    def to_dense(self) -> Array:
        """The dense array, within the `max_bytes` of the call that loaded it. Duplicates add up."""
        if not all(isinstance(part, np.ndarray) for part in self.parts.values()):
            raise TypeError("this sparse tensor's values were not read; use pthrs.load_object")
        *indices, values = self.parts.values()
        size = math.prod(filter(None, self.shape)) * values.itemsize
        if self._max_bytes is not None and size > self._max_bytes:
            raise exceeded("max_bytes", self._max_bytes, f"the dense shape {list(self.shape)}")
        _require(all(index.dtype.kind == "i" for index in indices), "its indices are not integers")
        try:
            dense = np.zeros(self.shape, values.dtype)
        except ValueError as error:
            raise UnsupportedError(f"NumPy cannot make the dense array: {error}") from None
        if self.layout == "sparse_coo":
            _add_coordinates(dense, indices[0], values)
        else:
            _add_runs(dense, self.layout, indices[0], indices[1], values)
        return dense


# Both of these merge axes before adding, since `np.add.at` crashes on more than 32.


def _add_coordinates(dense: Array, indices: Array, values: Array) -> None:
    """Add the values of a tensor in coordinate layout to their places."""
    _require(indices.ndim == 2, "its indices are not a matrix")
    axes, count = indices.shape
    outer = dense.shape[:axes]
    inner = dense.shape[axes:]
    _require(axes <= dense.ndim and values.shape == (count, *inner), "its shapes disagree")
    for row, length in zip(indices, outer, strict=True):
        _require_within(row, length)
    if not values.size:
        return
    places = np.zeros(count, np.int64)
    for row, length in zip(indices, outer, strict=True):
        places *= length
        places += row
    width = math.prod(inner)
    _add(dense.reshape(-1, width), (places,), values.reshape(-1, width))


def _add_runs(dense: Array, layout: str, pointers: Array, plain: Array, values: Array) -> None:
    """Add the values of a tensor in a compressed layout to their places.

    Each row, or each column, is a run of values. `pointers` says where the runs start, and `plain`
    where in its run each value lies. An unblocked layout is taken as one with blocks of 1 by 1.
    """
    batch = pointers.shape[:-1]
    axes = len(batch)
    _require(pointers.ndim == plain.ndim > 0 and dense.ndim >= axes + 2, "its axes disagree")
    _require(batch == plain.shape[:-1] == dense.shape[:axes], "its batches disagree")
    rows, columns, *inner = dense.shape[axes:]
    blocked = layout in ("sparse_bsr", "sparse_bsc")
    by_column = layout in ("sparse_csc", "sparse_bsc")
    block = values.shape[axes + 1 : axes + 3] if blocked else (1, 1)
    _require(len(block) == 2 and all(block), "its blocks have no shape")
    _require(rows % block[0] == columns % block[1] == 0, "its blocks do not tile it")
    block_axes = block if blocked else ()
    _require(values.shape == (*plain.shape, *block_axes, *inner), "its shapes disagree")
    grid = rows // block[0], columns // block[1]
    runs, length = grid[::-1] if by_column else grid
    _require(pointers.shape[-1] == runs + 1, "it has the wrong number of runs")
    ends = (pointers[..., 0] == 0) & (pointers[..., -1] == plain.shape[-1])
    ordered = pointers[..., 1:] >= pointers[..., :-1]
    _require(ends.all() and ordered.all(), "its runs are out of order")
    _require_within(plain, length)
    if not values.size:
        return

    counts = np.diff(pointers).reshape(-1)
    matrix, run = np.divmod(np.repeat(np.arange(counts.size), counts), runs)
    place = (plain.reshape(-1), run) if by_column else (run, plain.reshape(-1))
    width = math.prod(inner)
    tiles = dense.reshape(-1, grid[0], block[0], grid[1], block[1], width).swapaxes(2, 3)
    _add(tiles, (matrix, *place), values.reshape(-1, *block, width))


def _require_within(indices: Array, length: int) -> None:
    inside = not indices.size or (int(indices.min()) >= 0 and int(indices.max()) < length)
    _require(inside, "an index is out of range")


def _add(dense: Array, index: tuple[Array, ...], values: Array) -> None:
    with np.errstate(all="ignore"):
        np.add.at(dense, index, values)
