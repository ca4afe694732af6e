"""The layout of a file that `torch.save` would write."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import MappingProxyType

import numpy as np

from .._formats.weight_names import BIN
from .._graph.nodes import Dict, Node
from .._graph.pickler import SavedStorage, SavedTensor, dumps_tree
from .._table.records import Shape, row_major
from .._table.vectors import firsts
from .files import Layout
from .layout import FileFormat, Pieces, Shard, data_size
from .sharding import Piece
from .zip import ZipLayout, most_overhead

# Fixed, where torch uses the file's name, so that the bytes do not depend on that.
_ROOT = b"archive/"
# The opcodes around a name in a pickle, with the one that remembers it.
_NAME_OVERHEAD = 16


def torch_archive(
    pickled: bytes,
    storage_sizes: Iterable[int],
    other_records: Mapping[bytes, bytes] = MappingProxyType({}),
) -> Layout:
    """Return the layout of one save, whose storages have their positions as keys."""
    layout = Layout()
    archive = ZipLayout(layout)
    archive.add_bytes(_ROOT + b"data.pkl", pickled)
    archive.add_bytes(_ROOT + b"byteorder", b"little")
    for key, size in enumerate(storage_sizes):
        archive.add_gap(b"%bdata/%d" % (_ROOT, key), size)
    # There is no .format_version: given that, torch may assume the very offsets of its own writer.
    archive.add_bytes(_ROOT + b"version", b"3\n")
    for name, content in other_records.items():
        archive.add_bytes(_ROOT + name, content)
    archive.finish()
    return layout


def contiguous_tensor(dtype: str, shape: Shape, key: int) -> SavedTensor:
    """Return the node of a tensor that fills the storage `key`."""
    storage = SavedStorage(dtype, key, data_size(shape, dtype))
    return SavedTensor(storage, dtype, 0, shape, row_major(shape))


class TorchFile(FileFormat):
    """A dict of contiguous tensors."""

    name = "torch"
    suffix = BIN
    shares_tied = True

    def cost_per_file(self) -> int:
        # Its three records of its own may yet need more padding, and ZIP64 fields.
        return torch_archive(dumps_tree(Dict([])), ()).size + 3 * most_overhead("")

    def cost(self, piece: Piece, dtype: str) -> int:
        name_size = len(piece.name.encode("utf-8", "surrogatepass")) + _NAME_OVERHEAD
        return name_size + _unnamed_cost(dtype, piece.shape, len(self.tensors.names))

    def lay_out(self, pieces: Pieces) -> Shard:
        first_tied = firsts(self.tensors.tie[pieces.tensor])
        stored_positions, keys = np.unique(first_tied, return_inverse=True)
        entries: list[Node] = []
        for (piece, dtype), key in zip(self.tensors.each(pieces), keys.tolist(), strict=True):
            entries += piece.name, contiguous_tensor(dtype, piece.shape, key)
        stored = pieces.take(stored_positions)
        layout = torch_archive(dumps_tree(Dict(entries)), self.tensors.nbytes(stored).tolist())
        return Shard(layout, pieces, stored)


@lru_cache(maxsize=4096)
def _unnamed_cost(dtype: str, shape: Shape, largest_key: int) -> int:
    """Return a tensor's cost apart from its name. A policy asks about few shapes, many times."""
    pickled = dumps_tree(contiguous_tensor(dtype, shape, largest_key))
    record_overhead = most_overhead(f"archive/data/{largest_key}")
    return len(pickled) + record_overhead + data_size(shape, dtype)
