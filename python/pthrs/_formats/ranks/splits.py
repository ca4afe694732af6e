"""What a distributed tensor's pickle says, in the terms that its two kinds share."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._base.dtypes import Array
from ..._base.errors import CorruptCheckpointError, quote
from ..._table.records import Shape
from .files import Ranks
from .names import foreign


class Split(NamedTuple):
    """One tensor, as one rank saved it."""

    shape: Shape
    #: How it is cut, which every rank must agree on.
    layout: Any
    #: On every rank, tensors of one kind have the same `position`.
    kind: Hashable
    #: Which parts this rank has, or `None` if the tensor is not on it.
    position: Shape | None
    #: The rank that saved it, if it says.
    rank: int | None


class Kind(NamedTuple):
    """The tensors of one kind, on all the ranks."""

    #: Their positions among the wholes, and what the first rank says of each.
    wholes: Array
    splits: Sequence[Split]
    #: For each rank, its `Split.position`.
    positions: Sequence[Shape | None]
    #: The slots of the local tensors, or -1: by rank, by tensor, and by their order on the rank.
    slots: Array


def misfits(ranks: Ranks, slots: Array, shape: Array, ndim: Array) -> Array:
    """Which local tensors do not have the shape due. An empty one may have any that is empty."""
    stored = ranks.stored
    own = stored.shape[:, slots]
    odd = (own != shape[: len(own)]).any(axis=0) | (stored.ndim[slots] != ndim)
    odd = np.where(shape.all(axis=0), odd, own.all(axis=0))
    return np.asarray(odd & (stored.special[slots] == 0))


def misfit(ranks: Ranks, title: str, slot: int, due: Array) -> CorruptCheckpointError:
    return foreign(
        ranks.file(slot),
        f"its part of tensor {quote(title)} has shape {ranks.shape(slot)}, where the sizes in "
        f"{quote(ranks.files[0])} give {due.tolist()}",
    )
