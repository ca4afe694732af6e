"""Tensors as lazy Dask arrays."""

from __future__ import annotations

import pickle
import uuid
import weakref
from functools import lru_cache
from typing import Any, TypeAlias

from ._base.dtypes import Array
from ._base.errors import CorruptCheckpointError, Within
from ._base.extras import require
from ._model.info import TensorInfo

#: `pthrs.Checkpoint`, whose module imports this one.
Checkpoint: TypeAlias = Any

_CHECKPOINTS_KEPT = 4

# For each checkpoint: a token that a later opening of its path will not share, and its versions.
_openings: weakref.WeakKeyDictionary[Checkpoint, tuple[str, object]] = weakref.WeakKeyDictionary()


def _versions(checkpoint: Checkpoint) -> object:
    """What tells a file from its replacement where no CRC does. Chunks must not mix the two."""
    if any(record.crc for record in checkpoint._catalogue.table.records()):
        return None
    return checkpoint._context.versions()


@lru_cache(_CHECKPOINTS_KEPT)
def _reopened(opening: tuple[str, object], reference: bytes) -> Checkpoint:
    """A worker parses a checkpoint once, not once for each chunk."""
    checkpoint: Checkpoint = pickle.loads(reference)
    if _versions(checkpoint) != opening[1]:
        checkpoint.close()
        raise CorruptCheckpointError(f"{checkpoint.source}: it changed after to_dask was called")
    return checkpoint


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
            held = _reopened(self._opening, self._reference())
        # Dask already runs a task on each core.
        chunk: Array = held.read(self._name, index=index, threads=1)
        return chunk


def _chunk_shape(info: TensorInfo, most: int) -> tuple[int, ...]:
    """At most this many elements, cut along the slowest axes so that each is one run of bytes."""
    chunk = list(info.shape)
    for axis in sorted(range(len(chunk)), key=lambda axis: (info.strides[axis], -axis)):
        chunk[axis] = max(1, min(chunk[axis], most))
        most //= chunk[axis]
    return info.shape if not info.numel else tuple(chunk)


def to_dask(checkpoint: Checkpoint, name: str) -> Any:
    arrays = require("dask.array", extra="dask", purpose="to_dask")
    dask = require("dask", extra="dask", purpose="to_dask")
    info = checkpoint.tensors[name]
    # Reading nothing gives the dtype, and raises and warns here rather than on a worker.
    sample = checkpoint.read(name, index=(slice(0),) * len(info.shape))
    with Within(checkpoint.source):
        # A stride of 0 can declare more chunks than a graph could hold.
        checkpoint._context.output_budget().spend(info.numel * sample.itemsize)
        if checkpoint not in _openings:
            _openings[checkpoint] = uuid.uuid4().hex, _versions(checkpoint)
    most = dask.utils.parse_bytes(dask.config.get("array.chunk-size")) // sample.itemsize
    return arrays.from_array(
        _Slices(checkpoint, info, sample),
        chunks=_chunk_shape(info, most),
        name=f"pthrs-{_openings[checkpoint][0]}{checkpoint._catalogue.rows[name]:x}",
        fancy=False,
        meta=sample,
    )
