"""Policies, which decide the pieces of tensors that go in each shard, and the check of a plan."""

from __future__ import annotations

import math
import operator
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from .._base.errors import listing, quote, warn
from .._read.options import flag
from .._table.info import TensorInfo
from .._table.records import Shape
from .._table.tiling import find_flaw

_SIZE = re.compile(r"\s*([0-9]+)(?:\.([0-9]+))?\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)
# More than any file system holds comfortably in a folder: the size was meant in another unit.
_MOST_SHARDS = 1_000_000


class Piece(NamedTuple):
    """A rectangular part of a tensor, for a policy to put in a shard.

    Attributes:
        name: The tensor's name.
        offsets: Where the piece starts along each axis.
        shape: Its sizes.
    """

    name: str
    offsets: Shape
    shape: Shape


Piece.__module__ = "pthrs"

Shards: TypeAlias = list[list[Piece]]
#: Gives at most the bytes that a piece takes in a file, headers included.
Cost: TypeAlias = Callable[[Piece], int]


class Policy(Protocol):
    """Decides which pieces of which tensors go in each shard."""

    @property
    def description(self) -> str:
        """What it does, in a few words, for messages."""

    def __call__(self, tensors: Sequence[TensorInfo], cost: Cost, /) -> Iterable[Iterable[Piece]]:
        """Return the shards. No file is larger than the sum of the `cost` of its pieces."""


def whole_piece(tensor: TensorInfo) -> Piece:
    return Piece(tensor.name, (0,) * len(tensor.shape), tensor.shape)


def describe_policy(policy: Policy) -> str:
    """Return a name for a policy in a message. It may be a plain function."""
    name = getattr(policy, "description", None) or getattr(policy, "__name__", None)
    return f"the policy {str(name or type(policy).__name__)!r}"


# The policies that come with pthrs


@dataclass(frozen=True, init=False)
class MaxShardSize:
    """Puts tensors, in order, in files of at most `size` bytes, headers included.

    Args:
        size: Bytes, or text such as `"5GB"` (powers of 1000) or `"512 MiB"` (powers of 1024). It
            does not bound the index or `.metadata`.
        split: Cut tensors so as to fill each shard, along the axes that need the fewest pieces.
            That always makes a distributed checkpoint. Without it, a tensor larger than `size` gets
            its own file, with a warning.
    """

    __module__ = "pthrs"

    size: int
    split: bool

    def __init__(self, size: int | float | str, *, split: bool = False) -> None:
        object.__setattr__(self, "size", _parse_size(size))
        object.__setattr__(self, "split", flag("split", split))

    @property
    def description(self) -> str:
        text = f"shards of at most {self.size} bytes"
        return f"{text}, splitting tensors" if self.split else text

    def __call__(self, tensors: Sequence[TensorInfo], cost: Cost) -> Shards:
        packer = _Packer(self.size, cost)
        if self.split:
            packer.refuse_too_many_shards(tensors)
        for tensor in tensors:
            if self.split:
                packer.add_split(whole_piece(tensor))
            else:
                packer.add_whole(tensor)
        if packer.oversize:
            what = "one element" if self.split else "the whole tensor"
            warn(
                f"{what} with its headers does not fit in a shard of {self.size} bytes, and gets "
                f"a larger file of its own, for {listing(packer.oversize)}"
            )
        return packer.shards


@dataclass(frozen=True)
class ShardByDevice:
    """One shard for each device (`cuda:0`, `cpu`) or distributed rank that saved the tensors."""

    __module__ = "pthrs"

    @property
    def description(self) -> str:
        return "one shard for each device or rank"

    def __call__(self, tensors: Sequence[TensorInfo], cost: Cost) -> Shards:
        by_rank: defaultdict[int, list[Piece]] = defaultdict(list)
        by_device: defaultdict[str, list[Piece]] = defaultdict(list)
        for tensor in tensors:
            if all(piece.rank is None for piece in tensor.pieces):
                by_device[tensor.device].append(whole_piece(tensor))
                continue
            for piece in tensor.pieces:
                shard = by_device[tensor.device] if piece.rank is None else by_rank[piece.rank]
                shard.append(Piece(tensor.name, piece.offsets, piece.shape))
        # Shorter names first puts cuda:2 before cuda:10.
        devices = sorted(by_device, key=lambda name: (len(name), name))
        return [by_rank[rank] for rank in sorted(by_rank)] + [by_device[name] for name in devices]


class KeepShards:
    """Keeps each tensor with those that it shared a file with, given a number for each name's."""

    description = "the source's shards"

    def __init__(self, file_numbers: Mapping[str, int]) -> None:
        self._file_numbers = file_numbers

    def __call__(self, tensors: Sequence[TensorInfo], cost: Cost, /) -> Shards:
        shards = defaultdict(list)
        for tensor in tensors:
            shards[self._file_numbers.get(tensor.name, 0)].append(whole_piece(tensor))
        return [shards[number] for number in sorted(shards)]


def _parse_size(size: object) -> int:
    if isinstance(size, str):
        match = _SIZE.fullmatch(size)
        if not match:
            raise ValueError(f"size must be like '5GB', '512 MiB' or '1000', not {size!r}")
        units, decimals, prefix, is_binary = match.groups("")
        base = 1024 if is_binary else 1000
        exponent = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        nbytes: int = int(units + decimals) * base**exponent // 10 ** len(decimals)
    elif isinstance(size, float) and size.is_integer():
        nbytes = int(size)
    elif hasattr(size, "__index__") and not isinstance(size, bool):
        nbytes = size.__index__()
    else:
        raise TypeError(f"size must be a whole number of bytes or text like '5GB', not {size!r}")
    if nbytes < 1:
        raise ValueError(f"size must be at least one byte, not {size!r}")
    return nbytes


def _narrow(piece: Piece, axis: int, start: int, length: int) -> Piece:
    """Return a run of a piece's slices along an axis, as `torch.narrow` does."""
    offsets = list(piece.offsets)
    shape = list(piece.shape)
    offsets[axis] += start
    shape[axis] = length
    return Piece(piece.name, tuple(offsets), tuple(shape))


class _Packer:
    """Fills one shard after another.

    Attributes:
        oversize: The names of the tensors that made a shard too large, as an ordered set.
    """

    def __init__(self, size: int, cost: Cost) -> None:
        self.shards: Shards = []
        self.oversize: dict[str, None] = {}
        self._size = size
        self._full_cost = cost
        # The part of each piece's cost that a file pays only once, where the writer says.
        self._per_file: int = getattr(cost, "per_file", 0)
        self._capacity = size - self._per_file
        # What is left of the last shard, and the storages that it holds. There is none yet.
        self._room = -1
        self._storages: set[str] = set()

    def _cost(self, piece: Piece) -> int:
        return self._full_cost(piece) - self._per_file

    def _add(self, piece: Piece, cost: int) -> None:
        if cost > self._room:
            self.shards.append([])
            self._room = self._capacity
            self._storages = set()
        if cost > self._capacity:
            self.oversize[piece.name] = None
        self.shards[-1].append(piece)
        self._room -= cost

    def add_whole(self, tensor: TensorInfo) -> None:
        """Add a tensor. One that is tied to another in the same shard costs only its headers."""
        piece = whole_piece(tensor)
        cost = self._cost(piece)
        storage = tensor.name if tensor.alias_of is None else tensor.alias_of
        if storage in self._storages and cost - tensor.nbytes <= self._room:
            cost -= tensor.nbytes
        self._add(piece, cost)
        self._storages.add(storage)

    def refuse_too_many_shards(self, tensors: Sequence[TensorInfo]) -> None:
        """Estimate how many shards splitting would make, and raise if that is absurd."""
        count = 0.0
        for tensor in tensors:
            if tensor.numel:
                width = tensor.nbytes // tensor.numel
                one_element = whole_piece(tensor)._replace(shape=(1,) * len(tensor.shape))
                header = self._cost(one_element) - width
                count += tensor.nbytes / max(self._capacity - header, width)
        if count > _MOST_SHARDS:
            raise ValueError(
                f"shards of {self._size} bytes would make about {count:,.0f} files; give a larger "
                "size, such as '2GB'"
            )

    def add_split(self, piece: Piece) -> None:
        """Add a piece, cut along whichever axis fills the last shard and makes fewest pieces."""
        cost = self._cost(piece)
        axes = [axis for axis, length in enumerate(piece.shape) if length > 1]
        if cost <= self._room or not axes or 0 in piece.shape:
            self._add(piece, cost)
            return
        choices = []
        for axis in axes:
            per_shard = self._slices_that_fit(piece, axis, self._capacity)
            if per_shard:
                in_last_shard = self._slices_that_fit(piece, axis, self._room)
                later_pieces = -(-(piece.shape[axis] - in_last_shard) // per_shard)
                wastes_room = in_last_shard == 0
                choices.append((wastes_room, later_pieces, axis))
        if choices:
            _, _, best_axis = min(choices)
            self._split_along(piece, best_axis)
            return
        # No slice fits in a shard. Taking the shortest axis apart leaves the finest cuts for later.
        axis = min(axes, key=lambda axis: piece.shape[axis])
        for start in range(piece.shape[axis]):
            self.add_split(_narrow(piece, axis, start, 1))

    def _split_along(self, piece: Piece, axis: int) -> None:
        while piece.shape[axis]:
            length = (
                self._slices_that_fit(piece, axis, self._room)
                or self._slices_that_fit(piece, axis, self._capacity)
                or 1
            )
            part = _narrow(piece, axis, 0, length)
            self._add(part, self._cost(part))
            piece = _narrow(piece, axis, length, piece.shape[axis] - length)

    def _slices_that_fit(self, piece: Piece, axis: int, room: int) -> int:
        """Return how many of a piece's first slices along an axis fit in `room` bytes."""
        # An element takes at least a byte.
        most = min(piece.shape[axis], room * piece.shape[axis] // math.prod(piece.shape))
        lengths = range(1, most + 1)
        return bisect_right(lengths, room, key=lambda n: self._cost(_narrow(piece, axis, 0, n)))


# Checking what a policy returns


def apply_policy(policy: Policy, tensors: Mapping[str, TensorInfo], cost: Cost) -> Shards:
    """Return a policy's shards, less what is empty. Raise unless each element is in one piece."""
    given = _as_list(policy, policy(tuple(tensors.values()), cost))
    shards = [_as_list(policy, shard) for shard in given]
    try:
        return _checked_shards(shards, tensors)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{describe_policy(policy)} gave a bad plan: {error}") from None


def _checked_shards(given: list[list[object]], tensors: Mapping[str, TensorInfo]) -> Shards:
    pieces_by_name: dict[str, list[Piece]] = {}
    shards: Shards = []
    for given_shard in given:
        shard = []
        for item in given_shard:
            piece = _checked_piece(item, tensors)
            tensor = tensors[piece.name]
            if 0 not in piece.shape:
                shard.append(piece)
            elif not tensor.numel and piece.name not in pieces_by_name:
                shard.append(whole_piece(tensor))  # An empty tensor must still be listed, once.
            pieces_by_name.setdefault(piece.name, []).append(piece)
        if shard:
            shards.append(shard)
    if absent := [name for name in tensors if name not in pieces_by_name]:
        raise ValueError(f"it leaves out {listing(absent)}")
    for name, pieces in pieces_by_name.items():
        boxes = [(piece.offsets, piece.shape) for piece in pieces]
        if flaw := find_flaw(tensors[name].shape, boxes):
            raise ValueError(f"tensor {quote(name)}: {flaw.text}")
    return shards


def _as_list(policy: Policy, given: object) -> list[object]:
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
    name = tensors[given.name].name
    try:
        offsets = tuple(map(operator.index, given.offsets))
        shape = tuple(map(operator.index, given.shape))
    except TypeError:
        raise TypeError(
            f"the offsets and shape of a piece of {quote(name)} are not all integers"
        ) from None
    return Piece(name, offsets, shape)
