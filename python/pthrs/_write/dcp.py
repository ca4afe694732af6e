"""Writing a `torch.distributed.checkpoint` folder: a save for each piece, and `.metadata`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from .._model.info import TensorInfo
from .._model.records import Shape
from .layout import Data, Format, Layout, Shard
from .pickling import Call, Instance, Items, Name, dumps
from .plan import Piece, data_size
from .torch_zip import add_archive, saved_tensor
from .zip import ALIGNMENT

_PACKAGE = "torch.distributed.checkpoint"
_METADATA = f"{_PACKAGE}.metadata"
_STORAGE_INFO = Name(f"{_PACKAGE}.filesystem", "_StorageInfo")
_STRIDED = Call(Name("torch.serialization", "_get_layout"), ("torch.strided",))
_CONTIGUOUS = Call(Name(_METADATA, "_MEM_FORMAT_ENCODING"), (0,))


def _object(kind: str, **state: Any) -> Instance:
    return Instance(Name(_METADATA, kind), state)


def _size(sizes: Shape) -> Call:
    return Call(Name("torch", "Size"), (sizes,))


def _add_piece(layout: Layout, data: Data, dtype: str) -> None:
    layout.add(bytes(-layout.size % ALIGNMENT))
    start = layout.size
    add_archive(layout, saved_tensor(dtype, data.piece.shape, 0), [data])
    layout.ranges[data.piece] = start, layout.size - start


@lru_cache(maxsize=4096)
def _stored_size(dtype: str, shape: Shape, nbytes: int) -> int:
    """A policy asks about the same few shapes again and again."""
    layout = Layout()
    _add_piece(layout, Data(Piece("", (), shape), nbytes, True), dtype)
    return layout.size + -layout.size % ALIGNMENT


class Distributed(Format):
    name = "dcp"
    index_name = ".metadata"
    holds_splits = True

    @classmethod
    def objection(cls, tensor: TensorInfo, *, indexed: bool) -> str | None:
        return None

    def per_piece(self, piece: Piece) -> int:
        tensor = self.tensors[piece.name]
        return _stored_size(tensor.dtype, piece.shape, data_size(piece, tensor))

    def layout(self, pieces: Sequence[Piece]) -> Layout:
        layout = Layout()
        for piece in pieces:
            _add_piece(layout, self.data(piece, checksummed=True), self.tensors[piece.name].dtype)
        return layout

    def shard_name(self, position: int, count: int) -> str:
        return f"__{position}_0.distcp"

    def index(self, shards: Sequence[Shard]) -> bytes:
        chunks: dict[str, list[Instance]] = {name: [] for name in self.tensors}
        places = []
        for shard in shards:
            for (name, offsets, shape), (start, length) in shard.layout.ranges.items():
                corner = _size(offsets)
                key = _object("MetadataIndex", fqn=name, index=len(chunks[name]), offset=corner)
                place = {"relative_path": shard.file, "offset": start, "length": length}
                places.append((key, Instance(_STORAGE_INFO, place)))
                chunks[name].append(
                    _object("ChunkStorageMetadata", offsets=corner, sizes=_size(shape))
                )
        return dumps(
            _object(
                "Metadata",
                state_dict_metadata={
                    name: _described(tensor, chunks[name]) for name, tensor in self.tensors.items()
                },
                planner_data={name: (name,) for name in self.tensors},
                storage_data=Items(places),
                storage_meta=None,
                version="1.0.0",
            )
        )


def _described(tensor: TensorInfo, chunks: list[Instance]) -> Instance:
    state = (Name("torch", tensor.dtype), _STRIDED, False, _CONTIGUOUS, False)
    properties = Instance(Name(_METADATA, "TensorProperties"), state)
    return _object(
        "TensorStorageMetadata", properties=properties, size=_size(tensor.shape), chunks=chunks
    )
