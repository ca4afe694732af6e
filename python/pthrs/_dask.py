"""Tensors as lazy Dask arrays."""

import pickle
import uuid
import weakref
from typing import Any, TypeAlias

from ._base.dtypes import Array
from ._base.errors import Within
from ._base.extras import require
from ._reference import reopened
from ._table.info import TensorInfo
from ._table.slices import chunk_shapes
from ._table.vectors import padded

#: `pthrs.Checkpoint`, whose module imports this one.
Checkpoint: TypeAlias = Any

_openings: weakref.WeakKeyDictionary[Checkpoint, str] = weakref.WeakKeyDictionary()


class _Slices:
    """A tensor that is read a slice at a time, here or in the process to which it is sent."""

    def __init__(self, checkpoint: Checkpoint, info: TensorInfo, sample: Array) -> None:
        self.shape, self.ndim, self.dtype = info.shape, len(info.shape), sample.dtype
        self._name, self._opening = info.name, _openings[checkpoint]
        self._checkpoint: Checkpoint | bytes = checkpoint

    def _reference(self) -> bytes:
        held = self._checkpoint
        return held if isinstance(held, bytes) else pickle.dumps(held)

    def __getstate__(self) -> dict[str, Any]:
        # Left pickled, since the scheduler unpickles tasks too and may not reach the file.
        return {**vars(self), "_checkpoint": self._reference()}

    def __getitem__(self, index: Any) -> Array:
        held = self._checkpoint
        if isinstance(held, bytes) or (held._context.closed and held._reference is not None):
            held = reopened(self._opening, self._reference())
        # Dask already runs a task on each core.
        chunk: Array = held.read(self._name, index=index, threads=1)
        return chunk


def to_dask(checkpoint: Checkpoint, name: str) -> Any:
    arrays = require("dask.array", extra="dask", purpose="to_dask")
    dask = require("dask", extra="dask", purpose="to_dask")
    info = checkpoint.tensors[name]
    # Reading nothing gives the dtype, and raises and warns here rather than on a worker.
    sample = checkpoint.read(name, index=(slice(0),) * len(info.shape))
    with Within(checkpoint.source):
        # A stride of 0 can declare more chunks than a graph could hold.
        checkpoint._context.output_budget().spend(info.numel * sample.itemsize)
    opening = _openings.setdefault(checkpoint, uuid.uuid4().hex)
    most = dask.utils.parse_bytes(dask.config.get("array.chunk-size")) // sample.itemsize
    shape, strides = padded([info.shape], 1)[0], padded([info.strides], 0)[0]
    chunk = chunk_shapes(shape, strides, most)[: len(info.shape), 0]
    return arrays.from_array(
        _Slices(checkpoint, info, sample),
        chunks=tuple(chunk.tolist()) if info.numel else info.shape,
        name=f"pthrs-{opening}{checkpoint._catalogue.rows[name]:x}",
        fancy=False,
        meta=sample,
    )
