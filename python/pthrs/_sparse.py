"""Sparse tensors, which stay sparse unless asked."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ._dtypes import Array
from ._errors import CorruptCheckpointError
from ._limits import exceeded
from ._records import Shape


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

    __module__ = "pthrs"

    def __init__(
        self, layout: str, shape: Shape, parts: dict[str, Any], max_bytes: int | None = None
    ) -> None:
        self.layout, self.shape, self.parts = layout, shape, parts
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
        dense = np.zeros(self.shape, values.dtype)
        if self.layout == "sparse_coo":
            _require(indices[0].ndim == 2, "its indices are not a matrix")
            _scatter(dense, indices[0], values)
        else:
            self._expand(dense, indices[0], indices[1], values)
        return dense

    def _expand(self, dense: Array, pointers: Array, plain: Array, values: Array) -> None:
        batch = pointers.shape[:-1]
        axes = len(batch)
        _require(pointers.ndim == plain.ndim > 0 and dense.ndim >= axes + 2, "its axes disagree")
        _require(
            batch == plain.shape[:-1] == dense.shape[:axes] == values.shape[:axes],
            "its batches disagree",
        )
        rows, columns, *rest = dense.shape[axes:]
        if self.layout in ("sparse_bsr", "sparse_bsc"):
            block = values.shape[axes + 1 : axes + 3]
            _require(len(block) == 2 and all(block), "its blocks have no shape")
            _require(rows % block[0] == columns % block[1] == 0, "its blocks do not tile it")
            tiles = (rows // block[0], block[0], columns // block[1], block[1])
            dense = dense.reshape(*batch, *tiles, *rest).swapaxes(axes + 1, axes + 2)
        if self.layout in ("sparse_csc", "sparse_bsc"):
            dense = dense.swapaxes(axes, axes + 1)
        _require(pointers.shape[-1] == dense.shape[axes] + 1, "it has the wrong number of runs")
        for at in np.ndindex(batch):
            starts = pointers[at].astype(np.int64)
            ordered = starts[0] == 0 and (starts[1:] >= starts[:-1]).all()
            _require(ordered and starts[-1] == plain.shape[-1], "its runs are out of order")
            runs = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
            _scatter(dense[at], np.stack([runs, plain[at]]), values[at])


def _scatter(dense: Array, indices: Array, values: Array) -> None:
    axes, count = indices.shape
    _require(
        axes <= dense.ndim and values.shape == (count, *dense.shape[axes:]), "its shapes disagree"
    )
    for row, length in zip(indices, dense.shape, strict=False):
        _require(((row >= 0) & (row < length)).all(), "an index is out of range")
    np.add.at(dense[None], (np.zeros(count, np.intp), *indices), values)
