"""What a policy is given and what it returns, and the check on what it returns."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from .._base.dtypes import DTYPES
from .._base.errors import listing, quote
from .._table.info import TensorInfo
from .._table.records import Shape
from .._table.tiling import find_flaw


class Piece(NamedTuple):
    """A rectangle of the tensor `name`: where it starts along each axis, and its sizes."""

    name: str
    offsets: Shape
    shape: Shape


Piece.__module__ = "pthrs"

Plan: TypeAlias = list[list[Piece]]


class Policy(Protocol):
    """Decides which pieces of which tensors go in each shard."""

    @property
    def description(self) -> str:
        """What it does, in a few words, for messages."""

    def __call__(
        self, tensors: Sequence[TensorInfo], cost: Callable[[Piece], int], /
    ) -> Iterable[Iterable[Piece]]:
        """The shards. No file is larger than the sum of the `cost` of its pieces."""


def whole(tensor: TensorInfo) -> Piece:
    return Piece(tensor.name, (0,) * len(tensor.shape), tensor.shape)


def data_size(shape: Shape, dtype: str) -> int:
    return math.prod(shape) * DTYPES[dtype].width


def describe_policy(policy: Policy) -> str:
    name = getattr(policy, "description", None) or getattr(policy, "__name__", None)
    return f"the policy {str(name or type(policy).__name__)!r}"


def checked_plan(
    policy: Policy, tensors: Mapping[str, TensorInfo], cost: Callable[[Piece], int]
) -> Plan:
    """The policy's shards, if each element is in exactly one piece, less what holds nothing."""
    given = policy(tuple(tensors.values()), cost)
    shards = [_listed(policy, shard) for shard in _listed(policy, given)]
    found: dict[str, list[Piece]] = {}
    plan: Plan = []
    try:
        for shard in shards:
            plan.append([])
            for piece in (_checked_piece(item, tensors) for item in shard):
                tensor, seen = tensors[piece.name], piece.name in found
                found.setdefault(piece.name, []).append(piece)
                if 0 not in piece.shape:
                    plan[-1].append(piece)
                elif not tensor.numel and not seen:
                    plan[-1].append(whole(tensor))
        if absent := [name for name in tensors if name not in found]:
            raise ValueError(f"it leaves out {listing(absent)}")
        for name, pieces in found.items():
            if flaw := find_flaw(tensors[name].shape, [piece[1:] for piece in pieces]):
                raise ValueError(f"tensor {quote(name)}: {flaw.text}")
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{describe_policy(policy)} gave a bad plan: {error}") from None
    return [shard for shard in plan if shard]


def _listed(policy: Policy, given: object) -> list[object]:
    if isinstance(given, Piece) or not isinstance(given, Iterable):
        raise TypeError(
            f"{describe_policy(policy)} must return shards that are each a list of pthrs.Piece, "
            f"but gave a {type(given).__name__} in place of a list"
        )
    return list(given)


def _checked_piece(given: object, tensors: Mapping[str, TensorInfo]) -> Piece:
    if not isinstance(given, Piece):
        raise TypeError(f"a shard holds a {type(given).__name__}, not a pthrs.Piece")
    if given.name not in tensors:
        raise ValueError(f"no tensor {quote(str(given.name))} is being written")
    tensor = tensors[given.name]
    try:
        offsets, shape = (tuple(map(operator.index, sizes)) for sizes in given[1:])
    except TypeError:
        raise TypeError(
            f"the offsets and shape of a piece of {quote(tensor.name)} are not all integers"
        ) from None
    return Piece(tensor.name, offsets, shape)
