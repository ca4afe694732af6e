"""A file worked out to the byte before any of it is written, and what each format provides."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from .._base.dtypes import NAMES, WIDTHS, Array
from .._table.info import TensorInfo
from .._table.records import row_major
from .._table.slices import Boxes
from .._table.vectors import firsts, unpadded
from .naming import Stem
from .plan import Piece

#: The most of a tensor to hold at once: enough that the Python work for each is lost in copying.
CHUNK_BYTES = 8 << 20


class Listing(NamedTuple):
    """The tensors as they will be written."""

    names: list[str]
    dtype: Array
    ndim: Array
    shape: Array
    #: Equal for tied weights.
    tie: Array
    #: The caller's number for each.
    key: Array
    #: Gives the device and the pieces that a key's tensor was saved with.
    origin: Callable[[int], tuple[str, Any]] = lambda _: ("cpu", ())
    #: Gives, by key, the keys and list positions that spell each name, if the source had any.
    paths: Callable[[], Sequence[tuple[str | int, ...]]] | None = None

    def take(self, chosen: Array) -> Listing:
        columns: list[Any] = [each[..., chosen] for each in cast(Any, self[1:6])]
        names = list(map(self.names.__getitem__, chosen.tolist()))
        return Listing._make([names, *columns, self.origin, self.paths])

    def whole(self) -> Pieces:
        return Pieces(np.arange(len(self.names)), 0 * self.shape, self.shape)

    def nbytes(self, pieces: Pieces) -> Array:
        sizes: Array = pieces.shape.prod(axis=0) * WIDTHS[self.dtype[pieces.tensor]]
        return sizes

    def boxes(self, pieces: Pieces) -> Boxes:
        return Boxes.at(pieces.offsets, pieces.shape, self.ndim[pieces.tensor])

    def each(self, pieces: Pieces) -> Iterator[tuple[Piece, str]]:
        """The pieces as objects, each with its dtype."""
        ndim, names = self.ndim[pieces.tensor], map(self.names.__getitem__, pieces.tensor.tolist())
        made = map(Piece, names, unpadded(pieces.offsets, ndim), unpadded(pieces.shape, ndim))
        return zip(made, map(NAMES.__getitem__, self.dtype[pieces.tensor].tolist()), strict=True)

    def described(self, shares_tied: bool) -> dict[str, TensorInfo]:
        """What a policy is given, with `alias_of` only where the format will share them."""
        tensors, leaders = {}, firsts(self.tie).tolist()
        for at, ((name, _, shape), dtype) in enumerate(self.each(self.whole())):
            device, pieces = self.origin(self.key[at])
            alias = self.names[leaders[at]] if shares_tied and leaders[at] != at else None
            facts: Any = {"name": name, "shape": shape, "dtype": dtype, "strides": row_major(shape)}
            tensors[name] = TensorInfo(**facts, device=device, pieces=pieces, alias_of=alias)
        return tensors


class Pieces(NamedTuple):
    """Rectangles of a listing's tensors."""

    tensor: Array
    offsets: Array
    shape: Array

    def take(self, chosen: Array | slice) -> Pieces:
        return Pieces(self.tensor[chosen], self.offsets[:, chosen], self.shape[:, chosen])


class Crc(NamedTuple):
    """The place of the four-byte CRC of the layout's data with this number."""

    data: int


class Layout:
    """A file as its known bytes, and the gaps between them where tensor data goes.

    Attributes:
        frame: All but the data, with zeros for CRCs.
        gaps: For each run of data: where in the frame it goes, and its length.
        crcs: For the number of a run of data, where in the frame its CRC goes.
        ranges: The offset and length of each piece, for a format whose index gives them.
    """

    def __init__(self) -> None:
        self.frame, self.size = bytearray(), 0
        self.gaps: list[tuple[int, int]] = []
        self.crcs: dict[int, tuple[int, ...]] = {}
        self.ranges: list[tuple[int, int]] = []

    def add(self, *segments: bytes | int | Crc) -> None:
        """Add bytes, a run of data of some length, or a CRC."""
        for segment in segments:
            if isinstance(segment, Crc):
                self.crcs[segment.data] = (*self.crcs.get(segment.data, ()), len(self.frame))
                segment = bytes(4)
            if isinstance(segment, int):
                self.gaps.append((len(self.frame), segment))
                self.size += segment
            else:
                self.frame += segment
                self.size += len(segment)


class Shard(NamedTuple):
    """One file: the pieces that it holds, and those whose elements fill its gaps, row-major."""

    file: str
    pieces: Pieces
    layout: Layout
    stored: Pieces


def has_surrogate(text: str) -> bool:
    return not text.isascii() and re.search("[\ud800-\udfff]", text) is not None


class Format(ABC):
    """How one format stores these tensors. A folder has a Hugging Face index, unless overridden."""

    name: ClassVar[str]
    suffix: ClassVar[str]
    shares_tied: ClassVar[bool] = False
    holds_splits: ClassVar[bool] = False

    def __init__(self, listing: Listing, metadata: Mapping[str, str]) -> None:
        self.listing, self.metadata = listing, metadata

    @classmethod
    def objections(cls, listing: Listing, *, indexed: bool) -> dict[int, str]:
        """Why the format cannot hold some tensors, by position."""
        if not (indexed and has_surrogate("".join(listing.names))):
            return {}
        why = "its name is not valid Unicode, which JSON needs; give it another with rename="
        return {at: why for at, name in enumerate(listing.names) if has_surrogate(name)}

    def per_file(self) -> int:
        """At most the bytes that a file takes beyond the sum of `per_piece`."""
        return 0

    @abstractmethod
    def per_piece(self, piece: Piece, dtype: str) -> int:
        """At most the bytes that a piece adds to a file."""

    @abstractmethod
    def layout(self, pieces: Pieces) -> tuple[Layout, Pieces]:
        """The file that holds these pieces, and those that it stores, in its order."""

    def file_names(self, stem: Stem, count: int, indexed: bool) -> tuple[list[str], str | None]:
        """Those of a folder's shards, and of its index. Only a lone shard can do without one."""
        if count == 1 and not indexed:
            return [stem.single(self.suffix)], None
        shards = [stem.shard(self.suffix, position, count) for position in range(count)]
        return shards, stem.index_name(self.suffix)

    def index(self, shards: Sequence[Shard]) -> bytes:
        """The file that makes the shards one checkpoint."""
        files, listing = np.zeros(len(self.listing.names), np.int64), self.listing
        for number, shard in enumerate(shards):
            files[shard.pieces.tensor] = number
        names = map([shard.file for shard in shards].__getitem__, files.tolist())
        content = {
            "metadata": {"total_size": sum(int(listing.nbytes(s.stored).sum()) for s in shards)},
            "weight_map": dict(zip(listing.names, names, strict=True)),
        }
        return json.dumps(content, indent=2).encode() + b"\n"


class Cost:
    """A policy's `cost`: at most the bytes that a piece takes, in whichever of these formats."""

    def __init__(self, tensors: Mapping[str, TensorInfo], *formats: Format) -> None:
        self._tensors, self._formats = tensors, formats
        self.per_file = max(format.per_file() for format in formats)

    def __call__(self, piece: Piece) -> int:
        plain = Piece(piece.name, tuple(map(int, piece.offsets)), tuple(map(int, piece.shape)))
        dtype = self._tensors[piece.name].dtype
        return self.per_file + max(format.per_piece(plain, dtype) for format in self._formats)
