"""A file worked out to the byte before any of it is written, and what each format provides."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from .._model.info import TensorInfo
from .plan import Piece, data_size


class Data(NamedTuple):
    """The place of a piece's elements, row-major. `checksummed` says that a `Crc` needs them."""

    piece: Piece
    nbytes: int
    checksummed: bool


class Crc(NamedTuple):
    """The place of the four-byte CRC of the `Data` that starts at `offset`."""

    offset: int


class Layout:
    """A file as a run of known bytes, tensor data and checksums."""

    def __init__(self) -> None:
        self.segments: list[bytes | Data | Crc] = []
        self.size = 0
        #: The offset and length of each piece, for a format whose index gives them.
        self.ranges: dict[Piece, tuple[int, int]] = {}

    def add(self, *segments: bytes | Data | Crc) -> None:
        for segment in segments:
            self.segments.append(segment)
            if isinstance(segment, bytes):
                self.size += len(segment)
            else:
                self.size += segment.nbytes if isinstance(segment, Data) else 4

    def data(self) -> list[Data]:
        return [segment for segment in self.segments if isinstance(segment, Data)]


class Shard(NamedTuple):
    """One file of a folder."""

    file: str
    pieces: Sequence[Piece]
    layout: Layout


def has_surrogate(text: str) -> bool:
    return not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text)


class Format(ABC):
    """How one format stores these tensors. A folder has a Hugging Face index, unless overridden."""

    name: ClassVar[str]
    index_name: ClassVar[str]
    shard_pattern: ClassVar[str]
    shares_tied: ClassVar[bool] = False
    holds_splits: ClassVar[bool] = False

    def __init__(self, tensors: Mapping[str, TensorInfo], metadata: Mapping[str, str]) -> None:
        self.tensors, self.metadata = tensors, metadata

    @classmethod
    def objection(cls, tensor: TensorInfo, *, indexed: bool) -> str | None:
        """Why the format cannot hold a tensor, if it cannot."""
        if indexed and has_surrogate(tensor.name):
            return "its name is not valid Unicode, which JSON needs; give it another with rename="
        return None

    def per_file(self) -> int:
        """At most the bytes that a file takes beyond the sum of `per_piece`."""
        return 0

    @abstractmethod
    def per_piece(self, piece: Piece) -> int:
        """At most the bytes that a piece adds to a file."""

    @abstractmethod
    def layout(self, pieces: Sequence[Piece]) -> Layout:
        """The file that holds these pieces."""

    def shard_name(self, position: int, count: int) -> str:
        return self.shard_pattern.format(position + 1, count)

    def index(self, shards: Sequence[Shard]) -> bytes:
        """The file that makes the shards one checkpoint."""
        files = {piece.name: shard.file for shard in shards for piece in shard.pieces}
        content = {
            "metadata": {"total_size": sum(d.nbytes for s in shards for d in s.layout.data())},
            "weight_map": {name: files[name] for name in self.tensors},
        }
        return json.dumps(content, indent=2).encode() + b"\n"

    def data(self, piece: Piece, *, checksummed: bool) -> Data:
        return Data(piece, data_size(piece, self.tensors[piece.name]), checksummed)


class Cost:
    """A policy's `cost`: at most the bytes that a piece takes, in whichever of these formats."""

    def __init__(self, *formats: Format) -> None:
        self._formats = formats
        self.per_file = max(format.per_file() for format in formats)

    def __call__(self, piece: Piece) -> int:
        plain = Piece(piece.name, tuple(map(int, piece.offsets)), tuple(map(int, piece.shape)))
        return self.per_file + max(format.per_piece(plain) for format in self._formats)
