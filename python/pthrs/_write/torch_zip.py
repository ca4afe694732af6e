"""What `torch.save` writes for a storage, a tensor, and a flat dictionary of tensors."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from .._base.dtypes import DTYPES
from .._graph.nodes import PERSISTENT, Call, Dict, Global
from .._graph.pickler import dumps_tree
from .._table.records import Shape, row_major
from .._table.vectors import firsts
from . import zip
from .layout import Format, Layout, Pieces
from .naming import BIN
from .plan import Piece, data_size

# Fixed, where torch uses the file's name, so that the bytes do not depend on that.
_ROOT = "archive/"
_HOOKS = Global("collections", "OrderedDict")
_UNTYPED = Global("torch.storage", "UntypedStorage")
_TYPED = {n: Global("torch", f"{d.storage}Storage") for n, d in DTYPES.items() if d.storage}
_META = Global("torch._utils", "_rebuild_meta_tensor_no_storage")
_V2, _V3 = (Global("torch._utils", f"_rebuild_tensor_v{version}") for version in (2, 3))


def saved_storage(dtype: str | None, key: int, nbytes: int, device: str = "cpu") -> Call:
    """The persistent id of a storage, which without a dtype is one of bytes."""
    kind = _TYPED.get(dtype or "", _UNTYPED)
    count = nbytes if kind is _UNTYPED else nbytes // DTYPES[dtype or ""].width
    return Call(None, (("storage", kind, str(key), device, count),), PERSISTENT)


def no_hooks() -> Call:
    """Each tensor needs its own, or a hook on one would be on all."""
    return Call(_HOOKS, ())


def saved_view(
    storage: Call,
    dtype: str,
    offset: int,
    shape: Shape,
    strides: Shape,
    requires_grad: bool = False,
) -> Call:
    view = (storage, offset, shape, strides, requires_grad, no_hooks())
    return Call(_V2, view) if dtype in _TYPED else Call(_V3, (*view, Global("torch", dtype)))


def saved_meta(dtype: str, shape: Shape, strides: Shape) -> Call:
    return Call(_META, (Global("torch", dtype), shape, strides, False))


def saved_tensor(dtype: str, shape: Shape, key: int) -> Call:
    """A contiguous tensor that fills the storage `key`."""
    storage = saved_storage(dtype, key, data_size(shape, dtype))
    return saved_view(storage, dtype, 0, shape, row_major(shape))


def add_archive(layout: Layout, pickled: bytes | int, storages: Iterable[int]) -> None:
    """Add one save to a file. A number is a gap of that size. Storages are keyed by position."""
    # No .format_version: given that, torch may assume the very offsets of its own writer.
    head: list[tuple[str, bytes | int]] = [("data.pkl", pickled), ("byteorder", b"little")]
    data = ((f"data/{key}", size) for key, size in enumerate(storages))
    records = chain(head, data, [("version", b"3\n")])
    zip.add_zip(layout, ((_ROOT + name, content) for name, content in records))


class TorchZip(Format):
    name = "torch"
    suffix = BIN
    shares_tied = True

    def per_file(self) -> int:
        # Its own records may yet need more padding, and ZIP64 fields.
        slack = 3 * zip.most_overhead("")
        return self.layout(self.listing.whole().take(slice(0)))[0].size + slack

    def per_piece(self, piece: Piece, dtype: str) -> int:
        key = len(self.listing.names)
        pickled = dumps_tree((piece.name, saved_tensor(dtype, piece.shape, key)))
        overhead = zip.most_overhead(f"{_ROOT}data/{key}")
        return len(pickled) + overhead + data_size(piece.shape, dtype)

    def layout(self, pieces: Pieces) -> tuple[Layout, Pieces]:
        first, keys = np.unique(firsts(self.listing.tie[pieces.tensor]), return_inverse=True)
        saved = (
            (piece.name, saved_tensor(dtype, piece.shape, int(keys[at])))
            for at, (piece, dtype) in enumerate(self.listing.each(pieces))
        )
        layout, stored = Layout(), pieces.take(first)
        pickled = dumps_tree(Dict(list(chain.from_iterable(saved))))
        add_archive(layout, pickled, self.listing.nbytes(stored).tolist())
        return layout, stored


def one_archive(pickled: bytes | int, storages: Iterable[int]) -> Layout:
    add_archive(layout := Layout(), pickled, storages)
    return layout
