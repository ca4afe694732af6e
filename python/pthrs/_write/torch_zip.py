"""What `torch.save` writes for a flat dictionary of tensors."""

import math
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np

from .._base.dtypes import DTYPES
from .._model.records import Shape, row_major
from .._model.vectors import firsts
from . import zip
from .layout import Format, Layout, Pieces
from .naming import BIN
from .pickling import Call, Items, Name, Persistent, dumps
from .plan import Piece, data_size

# Fixed, where torch uses the file's name, so that the bytes do not depend on that.
_ROOT = "archive/"
_NO_HOOKS = Call(Name("collections", "OrderedDict"), ())


def saved_tensor(dtype: str, shape: Shape, key: int) -> Call:
    """A contiguous tensor that fills the storage `key`."""
    storage, count = DTYPES[dtype].storage, math.prod(shape)
    view = (0, shape, row_major(shape), False, _NO_HOOKS)
    if storage:
        typed = Persistent(("storage", Name("torch", f"{storage}Storage"), str(key), "cpu", count))
        return Call(Name("torch._utils", "_rebuild_tensor_v2"), (typed, *view))
    kind, nbytes = Name("torch.storage", "UntypedStorage"), count * DTYPES[dtype].width
    untyped = Persistent(("storage", kind, str(key), "cpu", nbytes))
    return Call(Name("torch._utils", "_rebuild_tensor_v3"), (untyped, *view, Name("torch", dtype)))


def add_archive(layout: Layout, saved: Any, storages: Iterable[int]) -> None:
    """Add one save to a file. The storages are given by their sizes, and keyed by position."""
    # No .format_version: given that, torch may assume the very offsets of its own writer.
    head: list[tuple[str, bytes | int]] = [("data.pkl", dumps(saved)), ("byteorder", b"little")]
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
        pickled = dumps((piece.name, saved_tensor(dtype, piece.shape, key)))
        overhead = zip.most_overhead(f"{_ROOT}data/{key}")
        return len(pickled) + overhead + data_size(piece.shape, dtype)

    def layout(self, pieces: Pieces) -> tuple[Layout, Pieces]:
        first, keys = np.unique(firsts(self.listing.tie[pieces.tensor]), return_inverse=True)
        saved = (
            (piece.name, saved_tensor(dtype, piece.shape, int(keys[at])))
            for at, (piece, dtype) in enumerate(self.listing.each(pieces))
        )
        layout, stored = Layout(), pieces.take(first)
        add_archive(layout, Items(saved), self.listing.nbytes(stored).tolist())
        return layout, stored
