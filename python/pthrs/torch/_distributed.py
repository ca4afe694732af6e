"""Which part of a DTensor this rank holds."""

import sys
from itertools import pairwise
from typing import Any

import torch

from .._base.errors import quote
from .._table.slices import AnyIndex


def is_dtensor(value: object) -> bool:
    # Importing the module takes a second, and whoever has a DTensor has done so.
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor that holds this rank's values."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


class Shares:
    """Has torch cut a row of positions as it cut each tensor, so that no rule is copied here."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], list[slice]] = {}

    def index(self, name: str, tensor: torch.Tensor) -> AnyIndex:
        """The index that takes this rank's part of the whole."""
        if any(placement.is_partial() for placement in tensor.placements):
            raise TypeError(
                f"the model's {quote(name)} is a partial DTensor, which has no one part"
            )
        runs = [self._runs(tensor, axis) for axis in range(tensor.ndim)]
        index = tuple(own[0] for own in runs)
        # Cutting an axis twice, as FSDP after tensor parallelism does, may leave several runs.
        broken = [axis for axis, own in enumerate(runs) if len(own) > 1]
        if len(broken) > 1:
            raise TypeError(f"the model's {quote(name)} is strided along several axes")
        parts = [(*index[:axis], run, *index[axis + 1 :]) for axis in broken for run in runs[axis]]
        return parts or index

    def _runs(self, tensor: torch.Tensor, axis: int) -> list[slice]:
        from torch.distributed.tensor import Replicate, distribute_tensor

        cuts = tuple(p if getattr(p, "dim", -1) == axis else Replicate() for p in tensor.placements)
        if all(cut.is_replicate() for cut in cuts):
            return [slice(None)]
        mesh, length = tensor.device_mesh, tensor.shape[axis]
        if (key := (mesh, cuts, length)) not in self._known:
            row = torch.arange(length, device="cpu").view(*[1] * axis, length)
            # With no source rank, each rank cuts its own row and nothing is sent.
            held = distribute_tensor(row, mesh, cuts, src_data_rank=None).to_local().flatten().cpu()
            bounds = [0, *((held.diff() != 1).nonzero().flatten() + 1).tolist(), len(held)]
            found = [slice(int(held[a]), int(held[b - 1]) + 1) for a, b in pairwise(bounds) if b]
            self._known[key] = found or [slice(0)]
        return self._known[key]
