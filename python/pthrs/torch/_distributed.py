"""Which part of a DTensor this rank holds."""

import math
import sys
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from .._base.dtypes import Array
from .._base.errors import quote
from .._table.slices import AnyIndex


class _Cut(NamedTuple):
    """How one dimension of a device mesh shards an axis of a tensor.

    Attributes:
        ranks, rank: The size of that dimension, and this rank's place along it.
        split_factor: Into how many parts other cuts have already divided the axis.
    """

    ranks: int
    rank: int
    split_factor: int


def is_dtensor(value: object) -> bool:
    """Return whether a value is a DTensor."""
    # Importing the module takes a second, and whoever has a DTensor has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_on_other_ranks(tensor: torch.Tensor) -> bool:
    """Return whether it is a DTensor whose mesh leaves this rank out."""
    return is_dtensor(tensor) and tensor.device_mesh.get_coordinate() is None


def is_another_ranks(saved: object, tensor: torch.Tensor) -> bool:
    """Return whether both are DTensors, whose parts lie at different places in their wholes."""
    if not (isinstance(saved, torch.Tensor) and is_dtensor(saved) and is_dtensor(tensor)):
        return False
    if is_on_other_ranks(saved) or is_on_other_ranks(tensor):
        return is_on_other_ranks(saved) != is_on_other_ranks(tensor)
    return any(_cuts(saved, axis) != _cuts(tensor, axis) for axis in range(tensor.ndim))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return the plain tensor that holds this rank's values."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def local_index(key: str, tensor: torch.Tensor) -> AnyIndex:
    """Return the index that takes this rank's part of a DTensor's whole value."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise TypeError(f"the model's {quote(key)} is a partial DTensor, which has no one part")
    runs = [_local_runs(length, _cuts(tensor, axis)) for axis, length in enumerate(tensor.shape)]
    index = tuple(axis_runs[0] for axis_runs in runs)
    strided_axes = [axis for axis, axis_runs in enumerate(runs) if len(axis_runs) > 1]
    if not strided_axes:
        return index
    if len(strided_axes) > 1:
        raise TypeError(f"the model's {quote(key)} is strided along several axes")
    (axis,) = strided_axes
    return [(*index[:axis], run, *index[axis + 1 :]) for run in runs[axis]]


def _cuts(tensor: torch.Tensor, axis: int) -> tuple[_Cut, ...]:
    """Return the cuts along one axis, in the order of the mesh's dimensions."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    return tuple(
        _Cut(mesh.size(dim), int(coordinate[dim]), int(getattr(placement, "split_factor", 1)))
        for dim, placement in enumerate(tensor.placements)
        if getattr(placement, "dim", None) == axis
    )


@lru_cache(256)
def _local_runs(length: int, cuts: tuple[_Cut, ...]) -> tuple[slice, ...]:
    """Return the runs of positions along an axis that these cuts leave this rank.

    FSDP after tensor parallelism is first in the mesh, but cuts what the other left. The order
    matters where parts are uneven, and `distribute_tensor` does not cut those as FSDP does.
    """
    in_order: list[_Cut] = []
    for cut in reversed(cuts):
        parts_so_far = [math.prod(c.ranks for c in in_order[:n]) for n in range(len(in_order) + 1)]
        if cut.split_factor in parts_so_far:
            in_order.insert(parts_so_far.index(cut.split_factor), cut._replace(split_factor=1))
        else:
            in_order.insert(0, cut)

    positions = np.arange(length)
    for cut in in_order:
        parts = (_chunk(positions, cut.split_factor, n) for n in range(cut.split_factor))
        positions = np.concatenate([_chunk(part, cut.ranks, cut.rank) for part in parts])
    if not len(positions):
        return (slice(0, 0),)
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    return tuple(slice(int(run[0]), int(run[-1]) + 1) for run in runs)


def _chunk(positions: Array, count: int, which: int) -> Array:
    """Return one of `count` chunks as `torch.chunk` cuts them: the last are short or empty."""
    size = -(-len(positions) // count)
    return positions[which * size : (which + 1) * size]
