"""Writing safetensors."""

import json
from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import Any

import numpy as np

from .._base.dtypes import CODES, DTYPES, NAMES, WIDTHS
from .._base.errors import UnsupportedError, quote
from .._table.vectors import unpadded
from .layout import Format, Layout, Listing, Pieces, has_surrogate
from .naming import SAFETENSORS
from .plan import Piece, data_size

_METADATA = "__metadata__"
# The safetensors library reads no longer header.
_LONGEST_HEADER = 100_000_000
_ALIGNMENT = 8
_CODES = [dtype.safetensors for dtype in DTYPES.values()]
_FLOAT4 = _CODES.index("F4")


def _entries(names: Iterable[str], codes: list[int], shapes: Any, spans: Any) -> list[str]:
    """The header's member for each tensor, given where its data begins and ends."""
    # torch counts pairs of float4 values, and safetensors single ones.
    pairs = zip(codes, shapes, strict=True)
    sizes = [(*s[:-1], 2 * s[-1]) if code == _FLOAT4 and s else s for code, s in pairs]
    texts = map(",".join, map(map, repeat(str), sizes))
    rows = zip(map(json.encoder.encode_basestring, names), codes, texts, *spans, strict=True)
    return [
        f'{name}:{{"dtype":"{_CODES[code]}","shape":[{shape}],"data_offsets":[{begin},{end}]}}'
        for name, code, shape, begin, end in rows
    ]


class Safetensors(Format):
    name = "safetensors"
    suffix = SAFETENSORS

    def __init__(self, listing: Listing, metadata: Mapping[str, str]) -> None:
        # transformers refuses a file whose metadata names no framework.
        super().__init__(listing, dict(sorted({"format": "pt", **metadata}.items())))
        opening = json.dumps({_METADATA: self.metadata}, ensure_ascii=False, separators=(",", ":"))
        self._opening = opening[:-1]
        self._last_offset = int(listing.nbytes(listing.whole()).sum())

    @classmethod
    def objections(cls, listing: Listing, *, indexed: bool) -> dict[int, str]:
        found = super().objections(listing, indexed=True)
        if _METADATA in listing.names:
            why = "safetensors reserves that name; give it another with rename="
            found[listing.names.index(_METADATA)] = why
        absent = np.array([code is None for code in _CODES])[listing.dtype]
        scalars = (listing.dtype == _FLOAT4) & (listing.ndim == 0)
        advice = "write format='torch', or leave it out with exclude="
        for at in np.flatnonzero(absent | scalars).tolist():
            what = NAMES[listing.dtype[at]] + " scalars" * bool(scalars[at])
            found[at] = f"safetensors has no {what}; {advice}"
        return found

    def per_file(self) -> int:
        return 8 + len(self._opening.encode("utf-8", "surrogatepass")) + _ALIGNMENT

    def per_piece(self, piece: Piece, dtype: str) -> int:
        last = [[self._last_offset]] * 2
        (entry,) = _entries([piece.name], [CODES[dtype]], [piece.shape], last)
        return len(entry.encode("utf-8", "surrogatepass")) + 2 + data_size(piece.shape, dtype)

    def layout(self, pieces: Pieces) -> tuple[Layout, Pieces]:
        for key, value in self.metadata.items():
            if has_surrogate(key + value):
                raise UnsupportedError(
                    f"the metadata under {quote(key)} is not valid Unicode; pass other metadata="
                )
        # The format allows no gaps, so only putting the widest first keeps every tensor aligned.
        listing, codes = self.listing, self.listing.dtype[pieces.tensor]
        order, sizes = (-WIDTHS[codes]).argsort(kind="stable"), listing.nbytes(pieces)
        ends = np.empty_like(sizes)
        ends[order] = sizes[order].cumsum()
        names = map(listing.names.__getitem__, pieces.tensor.tolist())
        shapes = unpadded(pieces.shape, listing.ndim[pieces.tensor])
        entries = _entries(names, codes.tolist(), shapes, np.array([ends - sizes, ends]).tolist())
        header = ",".join([self._opening, *entries]).encode() + b"}"
        header += b" " * (-len(header) % _ALIGNMENT)
        if len(header) > _LONGEST_HEADER:
            raise UnsupportedError(
                f"the header would take {len(header)} bytes, and safetensors allows "
                f"{_LONGEST_HEADER}; write smaller shards, or format='torch'"
            )
        layout = Layout()
        layout.add(len(header).to_bytes(8, "little"), header, int(sizes.sum()))
        return layout, pieces.take(order)
