"""The policies that come with pthrs."""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .._base.errors import listing, warn
from .._read.options import flag
from .._table.info import TensorInfo
from .plan import Piece, Plan, whole

_SIZE = re.compile(r"\s*([0-9]+)(?:\.([0-9]+))?\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)
# More than any file system holds comfortably in a folder: the size was meant in another unit.
_MOST_SHARDS = 1_000_000


def _parse_size(size: object) -> int:
    if isinstance(size, str):
        if not (match := _SIZE.fullmatch(size)):
            raise ValueError(f"size must be like '5GB', '512 MiB' or '1000', not {size!r}")
        units, decimals, prefix, binary = match.groups("")
        scale = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
        nbytes: int = int(units + decimals) * scale // 10 ** len(decimals)
    elif isinstance(size, float) and size.is_integer():
        nbytes = int(size)
    elif hasattr(size, "__index__") and not isinstance(size, bool):
        nbytes = size.__index__()
    else:
        raise TypeError(f"size must be a whole number of bytes or text like '5GB', not {size!r}")
    if nbytes < 1:
        raise ValueError(f"size must be at least one byte, not {size!r}")
    return nbytes


@dataclass(frozen=True, init=False)
class MaxShardSize:
    """Tensors in order, in files of at most `size` bytes, headers included.

    Args:
        size: Bytes, or text such as `"5GB"` (powers of 1000) or `"512 MiB"` (powers of 1024).
        split: Cut tensors so as to fill each shard, which makes a distributed checkpoint.
            Otherwise a tensor larger than `size` gets its own file, with a warning.
    """

    __module__ = "pthrs"

    size: int
    split: bool

    def __init__(self, size: int | float | str, *, split: bool = False) -> None:
        object.__setattr__(self, "size", _parse_size(size))
        object.__setattr__(self, "split", flag("split", split))

    @property
    def description(self) -> str:
        return f"shards of at most {self.size} bytes" + (", splitting tensors" * self.split)

    def __call__(self, tensors: Sequence[TensorInfo], cost: Callable[[Piece], int]) -> Plan:
        packer = _Packer(self.size, cost)
        if self.split:
            packer.refuse_too_many(tensors)
        for tensor in tensors:
            if self.split:
                packer.cut(whole(tensor))
            else:
                packer.keep_whole(tensor)
        if packer.oversize:
            what = "one element" if self.split else "the whole tensor"
            warn(
                f"{what} with its headers does not fit in a shard of {self.size} bytes, and gets "
                f"a larger file of its own, for {listing(packer.oversize)}"
            )
        return packer.shards


def _span(piece: Piece, axis: int, start: int, length: int) -> Piece:
    """A run of a piece's slices along an axis."""
    name, offsets, shape = piece
    return Piece(
        name,
        (*offsets[:axis], offsets[axis] + start, *offsets[axis + 1 :]),
        (*shape[:axis], length, *shape[axis + 1 :]),
    )


class _Packer:
    """Fills one shard after another."""

    def __init__(self, size: int, cost: Callable[[Piece], int]) -> None:
        self.shards: Plan = []
        self.oversize: dict[str, None] = {}
        # The part of each piece's cost that a file pays only once, where the writer says.
        self._once: int = getattr(cost, "per_file", 0)
        self._bound = cost
        self._capacity = size - self._once
        self._room = -1
        self._storages: set[str] = set()

    def _cost(self, piece: Piece) -> int:
        return self._bound(piece) - self._once

    def _add(self, piece: Piece, cost: int) -> None:
        if cost > self._room:
            self.shards.append([])
            self._room, self._storages = self._capacity, set()
        if cost > self._capacity:
            self.oversize[piece.name] = None
        self.shards[-1].append(piece)
        self._room -= cost

    def keep_whole(self, tensor: TensorInfo) -> None:
        piece = whole(tensor)
        cost = self._cost(piece)
        storage = tensor.name if tensor.alias_of is None else tensor.alias_of
        if storage in self._storages and cost - tensor.nbytes <= self._room:
            cost -= tensor.nbytes
        self._add(piece, cost)
        self._storages.add(storage)

    def refuse_too_many(self, tensors: Sequence[TensorInfo]) -> None:
        count = 0.0
        for tensor in (tensor for tensor in tensors if tensor.numel):
            width = tensor.nbytes // tensor.numel
            header = self._cost(whole(tensor)._replace(shape=(1,) * len(tensor.shape))) - width
            count += tensor.nbytes / max(self._capacity - header, width)
        if count > _MOST_SHARDS:
            raise ValueError(
                f"shards of {self._capacity + self._once} bytes would make about {count:,.0f} "
                "files; give a larger size, such as '2GB'"
            )

    def _fitting(self, piece: Piece, axis: int, room: int) -> int:
        """How many of a piece's first slices along an axis fit in `room`."""
        # An element takes at least a byte.
        most = min(piece.shape[axis], room * piece.shape[axis] // math.prod(piece.shape))
        return bisect_right(
            range(1, most + 1), room, key=lambda length: self._cost(_span(piece, axis, 0, length))
        )

    def cut(self, piece: Piece) -> None:
        cost = self._cost(piece)
        axes = [axis for axis, length in enumerate(piece.shape) if length > 1]
        if cost <= self._room or not axes or 0 in piece.shape:
            self._add(piece, cost)
            return
        choices = []
        for axis in axes:
            if later := self._fitting(piece, axis, self._capacity):
                first = self._fitting(piece, axis, self._room)
                count = bool(first) - (first - piece.shape[axis]) // later
                choices.append((not first, count, axis))
        if choices:
            self._cut_along(piece, min(choices)[2])
            return
        # No slice fits in a shard. Taking the shortest axis apart leaves the finest cuts for later.
        axis = min(axes, key=piece.shape.__getitem__)
        for start in range(piece.shape[axis]):
            self.cut(_span(piece, axis, start, 1))

    def _cut_along(self, piece: Piece, axis: int) -> None:
        while left := piece.shape[axis]:
            length = self._fitting(piece, axis, self._room)
            length = length or self._fitting(piece, axis, self._capacity) or 1
            part = _span(piece, axis, 0, length)
            self._add(part, self._cost(part))
            piece = _span(piece, axis, length, left - length)


@dataclass(frozen=True)
class ShardByDevice:
    """One shard for each device (`cuda:0`, `cpu`) or distributed rank that saved the tensors."""

    __module__ = "pthrs"

    @property
    def description(self) -> str:
        return "one shard for each device or rank"

    def __call__(self, tensors: Sequence[TensorInfo], cost: Callable[[Piece], int]) -> Plan:
        ranks: defaultdict[int, list[Piece]] = defaultdict(list)
        devices: defaultdict[str, list[Piece]] = defaultdict(list)
        for tensor in tensors:
            if not tensor.pieces or all(piece.rank is None for piece in tensor.pieces):
                devices[tensor.device].append(whole(tensor))
                continue
            for offsets, shape, _, rank in tensor.pieces:
                shard = devices[tensor.device] if rank is None else ranks[rank]
                shard.append(Piece(tensor.name, offsets, shape))
        # Shorter names first puts cuda:2 before cuda:10.
        return [ranks[rank] for rank in sorted(ranks)] + [
            devices[device] for device in sorted(devices, key=lambda name: (len(name), name))
        ]
