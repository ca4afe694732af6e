"""The files of an output, worked out before any is written, and what each format provides."""

from __future__ import annotations

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from .._base.dtypes import DTYPES, NAMES, WIDTHS, Array
from .._base.limits import exceeded
from .._formats.weight_names import Stem
from .._table.columns import Tensors
from .._table.records import INT64_MAX, Shape
from .._table.slices import Boxes
from .._table.vectors import unpadded
from .files import Layout
from .sharding import Piece


class TensorList(NamedTuple):
    """Named tensors as they will be written, in columns.

    Attributes:
        dtype: A dtype's code for each.
        shape: A row for each axis, padded with ones beyond `ndim`.
        tie: Equal for tensors that will have the same bytes because they are tied.
    """

    names: list[str]
    dtype: Array
    ndim: Array
    shape: Array
    tie: Array

    def whole(self) -> Pieces:
        """Return one piece for each tensor."""
        return Pieces(np.arange(len(self.names)), np.zeros_like(self.shape), self.shape)

    def nbytes(self, pieces: Pieces) -> Array:
        """Return the bytes of each piece's elements."""
        sizes: Array = pieces.shape.prod(axis=0) * WIDTHS[self.dtype[pieces.tensor]]
        return sizes

    def each(self, pieces: Pieces) -> Iterator[tuple[Piece, str]]:
        """Yield the pieces as objects, each with its dtype."""
        ndim = self.ndim[pieces.tensor]
        names = [self.names[position] for position in pieces.tensor.tolist()]
        dtypes = [NAMES[code] for code in self.dtype[pieces.tensor].tolist()]
        objects = map(Piece, names, unpadded(pieces.offsets, ndim), unpadded(pieces.shape, ndim))
        return zip(objects, dtypes, strict=True)


class Pieces(NamedTuple):
    """Rectangles of tensors, in columns. `tensor` has positions in a `TensorList`."""

    tensor: Array
    offsets: Array
    shape: Array

    def take(self, chosen: Array | slice) -> Pieces:
        return Pieces(self.tensor[chosen], self.offsets[:, chosen], self.shape[:, chosen])


class OutputFile(NamedTuple):
    name: str
    layout: Layout


class Shard(NamedTuple):
    """A file of named tensors.

    Attributes:
        pieces: Those that it holds.
        stored: Those whose elements fill its gaps, in that order. Tied ones may be stored once.
        ranges: The offset and length of each piece, for a format whose index gives them.
    """

    layout: Layout
    pieces: Pieces
    stored: Pieces
    ranges: Sequence[tuple[int, int]] = ()


class TensorSlices(NamedTuple):
    """Boxes of a source's tensors whose elements, row-major, fill the gaps of some files in turn.

    Attributes:
        slots, boxes, dtype: For each slice: its tensor, its box, and the code of its new dtype.
        may_overflow: For each slice, whether the caller accepts that finite values become infinite.
        counts: How many slices each file takes.
    """

    tensors: Tensors
    slots: Array
    boxes: Boxes
    dtype: Array
    may_overflow: Array
    counts: Sequence[int]


class Index(NamedTuple):
    """The file that makes shards one checkpoint.

    Attributes:
        content: Gives its bytes, for shards whose names have a given prefix.
    """

    name: str
    content: Callable[[str], bytes]


class OutputPlan(NamedTuple):
    """The files that one checkpoint becomes, and the data that fills them."""

    format: str
    files: list[OutputFile]
    data: TensorSlices
    shard_index: Index | None = None

    def names(self) -> list[str]:
        """Return the files' names. The last is the entry, which a loader starts from."""
        names = [file.name for file in self.files]
        return [*names, self.shard_index.name] if self.shard_index else names

    def size(self) -> int:
        """Return the bytes of all the files."""
        index_size = len(self.shard_index.content("")) if self.shard_index else 0
        return index_size + sum(file.layout.size for file in self.files)

    def data_size(self) -> int:
        """Return the bytes of tensor data."""
        return int((self.data.boxes.shape.prod(axis=0) * WIDTHS[self.data.dtype]).sum())


def require_within_limit(nbytes: int, max_bytes: int) -> None:
    """Raise if an output would pass `max_bytes`, so that a small file cannot fill a disk."""
    limit = min(max_bytes, INT64_MAX)
    if nbytes > limit:
        raise exceeded("max_bytes", limit, "the files to write")


def data_size(shape: Shape, dtype: str) -> int:
    return math.prod(shape) * DTYPES[dtype].width


def has_surrogate(text: str) -> bool:
    """Return whether text has a lone surrogate, which a pickle can hold and UTF-8 cannot."""
    return not text.isascii() and re.search("[\ud800-\udfff]", text) is not None


class FileFormat(ABC):
    """How one format stores a list of tensors. Shards have a Hugging Face index by default.

    Attributes:
        shares_tied: Tied tensors in one file are stored once.
        holds_pieces: A tensor may be split between files.
    """

    name: ClassVar[str]
    suffix: ClassVar[str]
    shares_tied: ClassVar[bool] = False
    holds_pieces: ClassVar[bool] = False

    def __init__(self, tensors: TensorList) -> None:
        self.tensors = tensors

    def objections(self, *, indexed: bool) -> dict[int, str]:
        """Return why the format cannot hold some of the tensors, by position."""
        names = self.tensors.names
        if not (indexed and has_surrogate("".join(names))):
            return {}
        reason = "its name is not valid Unicode, which JSON needs; give it another with rename="
        return {position: reason for position, name in enumerate(names) if has_surrogate(name)}

    def cost_per_file(self) -> int:
        """Return at most the bytes that a file takes beyond the cost of its pieces."""
        return 0

    @abstractmethod
    def cost(self, piece: Piece, dtype: str) -> int:
        """Return at most the bytes that a piece adds to a file."""

    @abstractmethod
    def lay_out(self, pieces: Pieces) -> Shard:
        """Return the file that holds these pieces."""

    def further_shards(self) -> list[Shard]:
        """Return the files that it needs beyond those of the tensors."""
        return []

    def shard_names(self, stem: Stem, count: int) -> list[str]:
        return [stem.shard(self.suffix, position, count) for position in range(count)]

    def index_name(self, stem: Stem) -> str:
        return stem.index_name(self.suffix)

    def index(self, shards: Mapping[str, Shard], template: Mapping[str, object]) -> bytes:
        """Return the index of shards with these names. `template` has further keys for it."""
        file_names = [""] * len(self.tensors.names)
        total_size = 0
        for file_name, shard in shards.items():
            total_size += int(self.tensors.nbytes(shard.stored).sum())
            for position in shard.pieces.tensor.tolist():
                file_names[position] = file_name
        metadata = template.get("metadata")
        metadata = metadata if isinstance(metadata, dict) else {}
        content = {
            **template,
            "metadata": {**metadata, "total_size": total_size},
            "weight_map": dict(zip(self.tensors.names, file_names, strict=True)),
        }
        return json.dumps(content, indent=2).encode() + b"\n"
