"""The layout of a `torch.distributed.checkpoint` folder: a save for each item, and `.metadata`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from .._edits.nesting import loadable
from .._formats.weight_names import Stem
from .._graph.nodes import NEWOBJ, Call, Dict, Global, Node
from .._graph.pickler import dumps, dumps_tree
from .._table.records import Shape
from .._table.table import Path
from .files import Layout
from .layout import FileFormat, Pieces, Shard, TensorList, data_size
from .sharding import Piece
from .torch_file import contiguous_tensor, torch_archive
from .zip import ALIGNMENT

_METADATA_MODULE = "torch.distributed.checkpoint.metadata"
_STORAGE_INFO = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")
_STRIDED = Call(Global("torch.serialization", "_get_layout"), ("torch.strided",))
_CONTIGUOUS = Call(Global(_METADATA_MODULE, "_MEM_FORMAT_ENCODING"), (0,))


class SavedValue(NamedTuple):
    """An item that is no tensor, such as an epoch or a learning rate, as a whole torch file."""

    path: Path
    content: bytes

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))


class Distributed(FileFormat):
    """`paths` gives, for each tensor, the keys and list positions by which a loader nests it."""

    name = "dcp"
    suffix = ".distcp"
    holds_pieces = True

    def __init__(
        self, tensors: TensorList, paths: Callable[[], list[Path]], values: Sequence[SavedValue]
    ) -> None:
        super().__init__(tensors)
        self._paths = paths
        self._values = values

    def objections(self, *, indexed: bool) -> dict[int, str]:
        return {}

    def cost(self, piece: Piece, dtype: str) -> int:
        size = _piece_archive(dtype, piece.shape).size
        return size + -size % ALIGNMENT

    def lay_out(self, pieces: Pieces) -> Shard:
        layout = Layout()
        ranges = []
        for piece, dtype in self.tensors.each(pieces):
            archive = _piece_archive(dtype, piece.shape)
            layout.add_bytes(bytes(-layout.size % ALIGNMENT))
            ranges.append((layout.size, archive.size))
            layout.add_layout(archive)
        return Shard(layout, pieces, pieces, ranges)

    def further_shards(self) -> list[Shard]:
        """Return the file of the values that are not tensors, if there are any."""
        if not self._values:
            return []
        layout = Layout()
        ranges = []
        for value in self._values:
            ranges.append((layout.size, len(value.content)))
            layout.add_bytes(value.content)
        no_pieces = self.tensors.whole().take(slice(0))
        return [Shard(layout, no_pieces, no_pieces, ranges)]

    def shard_names(self, stem: Stem, count: int) -> list[str]:
        return [f"__{position}_0{self.suffix}" for position in range(count)]

    def index_name(self, stem: Stem) -> str:
        return ".metadata"

    def index(self, shards: Mapping[str, Shard], template: Mapping[str, object]) -> bytes:
        chunks: dict[str, list[Call]] = {name: [] for name in self.tensors.names}
        storage_data: list[tuple[Node, Node]] = []
        for file_name, shard in shards.items():
            keys = []
            for piece, _ in self.tensors.each(shard.pieces):
                offsets = _size(piece.offsets)
                number = len(chunks[piece.name])
                keys.append(_record("MetadataIndex", fqn=piece.name, index=number, offset=offsets))
                chunks[piece.name].append(_chunk(piece.offsets, piece.shape))
            if shard.ranges and not keys:
                keys = [_record("MetadataIndex", fqn=v.name, index=None) for v in self._values]
            for key, (offset, length) in zip(keys, shard.ranges, strict=True):
                place = {"relative_path": file_name, "offset": offset, "length": length}
                storage_data.append((key, _instance(_STORAGE_INFO, _mapping(place.items()))))

        items = {
            piece.name: _tensor_metadata(dtype, piece.shape, chunks[piece.name])
            for piece, dtype in self.tensors.each(self.tensors.whole())
        }
        items |= {value.name: _record("BytesStorageMetadata") for value in self._values}
        paths = loadable([*self._paths(), *(value.path for value in self._values)])
        metadata = _record(
            "Metadata",
            state_dict_metadata=_mapping(items.items()),
            planner_data=_mapping(zip(items, paths, strict=True)),
            storage_data=_mapping(storage_data),
            storage_meta=None,
            version="1.0.0",
        )
        return dumps(metadata)


@lru_cache(maxsize=4096)
def _piece_archive(dtype: str, shape: Shape) -> Layout:
    """Return the save of one piece, which is the same for all of a dtype and shape."""
    pickled = dumps_tree(contiguous_tensor(dtype, shape, key=0))
    return torch_archive(pickled, [data_size(shape, dtype)])


def _instance(kind: Global, state: Node) -> Call:
    instance = Call(kind, (), NEWOBJ)
    instance.state = state
    return instance


def _mapping(items: Iterable[tuple[Node, Node]]) -> Dict:
    return Dict([part for item in items for part in item])


def _record(kind: str, **fields: Node) -> Call:
    """Return an instance of one of the dataclasses that `.metadata` is made of."""
    return _instance(_metadata_class(kind), _mapping(fields.items()) if fields else None)


@lru_cache(maxsize=4096)
def _size(sizes: Shape) -> Call:
    """Return a `torch.Size`. Equal ones are one node, and so are pickled once."""
    return Call(Global("torch", "Size"), (sizes,))


@lru_cache(maxsize=4096)
def _chunk(offsets: Shape, shape: Shape) -> Call:
    return _record("ChunkStorageMetadata", offsets=_size(offsets), sizes=_size(shape))


@cache
def _properties(dtype: str) -> Call:
    # dtype, layout, requires_grad, memory_format and pin_memory.
    state = (Global("torch", dtype), _STRIDED, False, _CONTIGUOUS, False)
    return _instance(_metadata_class("TensorProperties"), state)


@cache
def _metadata_class(name: str) -> Global:
    return Global(_METADATA_MODULE, name)


def _tensor_metadata(dtype: str, shape: Shape, chunks: list[Call]) -> Call:
    return _record(
        "TensorStorageMetadata", properties=_properties(dtype), size=_size(shape), chunks=chunks
    )
