"""Cutting a piece into runs that are small enough to hold."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from .plan import Piece

#: Large enough that the Python work for each is lost in the copying.
CHUNK_BYTES = 8 << 20


def chunk_indices(piece: Piece, most: int) -> Iterator[tuple[slice, ...]]:
    """Indices into the tensor, of at most `most` elements each, that give a piece row-major."""
    if 0 in piece.shape:
        return
    spans = []
    for start, length in zip(piece.offsets[::-1], piece.shape[::-1], strict=True):
        step, end = max(1, min(length, most)), start + length
        spans.append([slice(at, min(at + step, end)) for at in range(start, end, step)])
        most //= length
    yield from itertools.product(*reversed(spans))
