"""Writing a `torch.distributed.checkpoint` folder: a save for each piece, and `.metadata`."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain

from .._graph.nodes import NEWOBJ, Call, Dict, Global, Node
from .._graph.pickler import dumps_tree
from .._table.records import Shape
from .layout import Format, Layout, Listing, Pieces, Shard
from .naming import Stem
from .nesting import loadable
from .plan import Piece, data_size
from .torch_zip import add_archive, saved_tensor
from .zip import ALIGNMENT

_PACKAGE = "torch.distributed.checkpoint"
_METADATA = f"{_PACKAGE}.metadata"
_STORAGE_INFO = Global(f"{_PACKAGE}.filesystem", "_StorageInfo")
_STRIDED = Call(Global("torch.serialization", "_get_layout"), ("torch.strided",))
_CONTIGUOUS = Call(Global(_METADATA, "_MEM_FORMAT_ENCODING"), (0,))


def _instance(kind: Global, state: Node) -> Call:
    made = Call(kind, (), NEWOBJ)
    made.state = state
    return made


def _mapping(items: Iterable[tuple[Node, Node]]) -> Dict:
    return Dict(list(chain.from_iterable(items)))


def _object(kind: str, **state: Node) -> Call:
    return _instance(Global(_METADATA, kind), _mapping(state.items()))


def _size(sizes: Shape) -> Call:
    return Call(Global("torch", "Size"), (sizes,))


def _add_piece(layout: Layout, dtype: str, shape: Shape) -> None:
    layout.add(bytes(-layout.size % ALIGNMENT))
    start = layout.size
    add_archive(layout, dumps_tree(saved_tensor(dtype, shape, 0)), [data_size(shape, dtype)])
    layout.ranges.append((start, layout.size - start))


@lru_cache(maxsize=4096)
def _stored_size(dtype: str, shape: Shape) -> int:
    """A policy asks about the same few shapes again and again."""
    layout = Layout()
    _add_piece(layout, dtype, shape)
    return layout.size + -layout.size % ALIGNMENT


class Distributed(Format):
    name = "dcp"
    holds_splits = True

    @classmethod
    def objections(cls, listing: Listing, *, indexed: bool) -> dict[int, str]:
        return {}

    def per_piece(self, piece: Piece, dtype: str) -> int:
        return _stored_size(dtype, piece.shape)

    def layout(self, pieces: Pieces) -> tuple[Layout, Pieces]:
        layout = Layout()
        for piece, dtype in self.listing.each(pieces):
            _add_piece(layout, dtype, piece.shape)
        return layout, pieces

    def file_names(self, stem: Stem, count: int, indexed: bool) -> tuple[list[str], str | None]:
        return [f"__{position}_0.distcp" for position in range(count)], ".metadata"

    def _paths(self) -> Iterable[tuple[str | int, ...]]:
        """Where each tensor goes when a loader nests them again."""
        if self.listing.paths is None:
            return zip(self.listing.names)
        return loadable(list(map(self.listing.paths().__getitem__, self.listing.key.tolist())))

    def index(self, shards: Sequence[Shard]) -> bytes:
        chunks: dict[str, list[Call]] = {name: [] for name in self.listing.names}
        places = []
        for shard in shards:
            pieces = zip(self.listing.each(shard.pieces), shard.layout.ranges, strict=True)
            for ((name, offsets, shape), _), (start, length) in pieces:
                corner = _size(offsets)
                key = _object("MetadataIndex", fqn=name, index=len(chunks[name]), offset=corner)
                place = {"relative_path": shard.file, "offset": start, "length": length}
                places.append((key, _instance(_STORAGE_INFO, _mapping(place.items()))))
                chunks[name].append(
                    _object("ChunkStorageMetadata", offsets=corner, sizes=_size(shape))
                )
        return dumps_tree(
            _object(
                "Metadata",
                state_dict_metadata=_mapping(
                    (name, _described(dtype, shape, chunks[name]))
                    for (name, _, shape), dtype in self.listing.each(self.listing.whole())
                ),
                planner_data=_mapping(zip(self.listing.names, self._paths(), strict=True)),
                storage_data=_mapping(places),
                storage_meta=None,
                version="1.0.0",
            )
        )


def _described(dtype: str, shape: Shape, chunks: list[Call]) -> Call:
    state = (Global("torch", dtype), _STRIDED, False, _CONTIGUOUS, False)
    properties = _instance(Global(_METADATA, "TensorProperties"), state)
    return _object("TensorStorageMetadata", properties=properties, size=_size(shape), chunks=chunks)
