"""Tensors as lazy Dask arrays."""

import uuid
from typing import Any

from ._base.dtypes import Array
from ._base.errors import Within
from ._base.extras import require
from ._catalogue import Catalogue, Reference
from ._loading import read_tensor
from ._read.options import read_options
from ._table.info import TensorInfo
from ._table.slices import chunk_shapes
from ._table.vectors import padded


class _SlicedTensor:
    """A tensor that is read a slice at a time, here or in the process to which it is sent."""

    def __init__(self, catalogue: Catalogue, info: TensorInfo, sample: Array) -> None:
        self.shape = info.shape
        self.ndim = len(info.shape)
        self.dtype = sample.dtype
        self._name = info.name
        self._checkpoint: Catalogue | Reference = catalogue

    def __getstate__(self) -> dict[str, Any]:
        # Only a reference, since the scheduler unpickles tasks too and may not reach the file.
        checkpoint = self._checkpoint
        reference = checkpoint.reference() if isinstance(checkpoint, Catalogue) else checkpoint
        return {**vars(self), "_checkpoint": reference}

    def _open_catalogue(self) -> Catalogue:
        checkpoint = self._checkpoint
        if isinstance(checkpoint, Reference):
            return checkpoint.shared()
        if checkpoint.context.closed and checkpoint.location is not None:
            return checkpoint.reference().shared()
        return checkpoint

    def __getitem__(self, index: Any) -> Array:
        # Dask already runs a task on each core.
        options = read_options(threads=1)
        chunk: Array = read_tensor(
            self._open_catalogue(), options, self._name, index, scope="chunk"
        )
        return chunk


def to_dask(catalogue: Catalogue, name: str) -> Any:
    """Do the work of `Checkpoint.to_dask`."""
    arrays = require("dask.array", extra="dask", purpose="to_dask")
    dask = require("dask", extra="dask", purpose="to_dask")
    info = catalogue[name]
    # Reading nothing gives the dtype, and raises and warns here rather than on a worker.
    sample = read_tensor(catalogue, read_options(), name, (slice(0),) * len(info.shape))
    with Within(catalogue.label):
        # A stride of 0 can declare more chunks than a graph could hold.
        catalogue.context.output_budget().spend(info.numel * sample.itemsize)

    chunk_bytes = dask.utils.parse_bytes(dask.config.get("array.chunk-size"))
    shape, _ = padded([info.shape], 1)
    strides, _ = padded([info.strides], 0)
    chunk = chunk_shapes(shape, strides, chunk_bytes // sample.itemsize)[: len(info.shape), 0]
    # Dask takes arrays of the same name for the same array, which those of one opening are.
    opening = catalogue.cache.setdefault("dask name", uuid.uuid4().hex)
    return arrays.from_array(
        _SlicedTensor(catalogue, info, sample),
        chunks=tuple(chunk.tolist()) if info.numel else info.shape,
        name=f"pthrs-{opening}{catalogue.rows[name]:x}",
        fancy=False,
        meta=sample,
    )
