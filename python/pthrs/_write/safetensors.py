"""The layout of a safetensors file."""

import json
from collections.abc import Iterable, Mapping
from json.encoder import encode_basestring

import numpy as np

from .._base.dtypes import CODES, DTYPES, NAMES, WIDTHS
from .._base.errors import UnsupportedError, quote
from .._formats.weight_names import SAFETENSORS
from .._table.records import Shape
from .._table.vectors import unpadded
from .files import Layout
from .layout import FileFormat, Pieces, Shard, TensorList, data_size, has_surrogate
from .sharding import Piece

_METADATA = "__metadata__"
# The safetensors library reads no longer header.
_LONGEST_HEADER = 100_000_000
_ALIGNMENT = 8
#: By a dtype's code, what safetensors calls it, or None.
_DTYPE_NAMES = [dtype.safetensors for dtype in DTYPES.values()]
_FLOAT4 = _DTYPE_NAMES.index("F4")


class Safetensors(FileFormat):
    """`metadata` is the text for each file's header."""

    name = "safetensors"
    suffix = SAFETENSORS

    def __init__(self, tensors: TensorList, metadata: Mapping[str, str]) -> None:
        super().__init__(tensors)
        for key, value in metadata.items():
            if has_surrogate(key + value):
                raise UnsupportedError(
                    f"the metadata under {quote(key)} is not valid Unicode; pass other metadata="
                )
        # transformers refuses a file whose metadata names no framework.
        in_order = dict(sorted({"format": "pt", **metadata}.items()))
        text = json.dumps({_METADATA: in_order}, ensure_ascii=False, separators=(",", ":"))
        self._header_start = text.removesuffix("}")
        self._largest_offset = int(tensors.nbytes(tensors.whole()).sum())

    def objections(self, *, indexed: bool) -> dict[int, str]:
        tensors = self.tensors
        # The header is JSON too.
        reasons = super().objections(indexed=True)
        if _METADATA in tensors.names:
            reason = "safetensors reserves that name; give it another with rename="
            reasons[tensors.names.index(_METADATA)] = reason
        lacks_dtype = np.array([name is None for name in _DTYPE_NAMES])[tensors.dtype]
        is_float4_scalar = (tensors.dtype == _FLOAT4) & (tensors.ndim == 0)
        for position in np.flatnonzero(lacks_dtype | is_float4_scalar).tolist():
            dtype = NAMES[tensors.dtype[position]]
            what = f"{dtype} scalars" if is_float4_scalar[position] else dtype
            reasons[position] = (
                f"safetensors has no {what}; write format='torch', or leave it out with exclude="
            )
        return reasons

    def cost_per_file(self) -> int:
        return 8 + len(self._header_start.encode()) + _ALIGNMENT

    def cost(self, piece: Piece, dtype: str) -> int:
        offset = self._largest_offset
        entry = _header_entries([piece.name], [CODES[dtype]], [piece.shape], [offset], [offset])[0]
        return len(entry.encode("utf-8", "surrogatepass")) + 2 + data_size(piece.shape, dtype)

    def lay_out(self, pieces: Pieces) -> Shard:
        tensors = self.tensors
        codes = tensors.dtype[pieces.tensor]
        sizes = tensors.nbytes(pieces)
        # The format allows no gaps, so only putting the widest first keeps every tensor aligned.
        order = np.argsort(-WIDTHS[codes], kind="stable")
        ends = np.empty_like(sizes)
        ends[order] = sizes[order].cumsum()

        names = [tensors.names[position] for position in pieces.tensor.tolist()]
        shapes = unpadded(pieces.shape, tensors.ndim[pieces.tensor])
        starts = ends - sizes
        entries = _header_entries(names, codes.tolist(), shapes, starts.tolist(), ends.tolist())
        header = ",".join([self._header_start, *entries]).encode() + b"}"
        header += b" " * (-len(header) % _ALIGNMENT)
        if len(header) > _LONGEST_HEADER:
            raise UnsupportedError(
                f"the header would take {len(header)} bytes, and safetensors allows "
                f"{_LONGEST_HEADER}; write smaller shards, or format='torch'"
            )
        layout = Layout()
        layout.add_bytes(len(header).to_bytes(8, "little") + header)
        layout.add_gap(int(sizes.sum()))
        return Shard(layout, pieces, stored=pieces.take(order))


def _header_entries(
    names: Iterable[str],
    codes: Iterable[int],
    shapes: Iterable[Shape],
    starts: Iterable[int],
    ends: Iterable[int],
) -> list[str]:
    """Return the header's member for each tensor, whose data lies between a start and an end."""
    entries = []
    for name, code, shape, start, end in zip(names, codes, shapes, starts, ends, strict=True):
        sizes = list(shape)
        if code == _FLOAT4 and shape:
            # torch counts pairs of float4 values, and safetensors single ones.
            sizes[-1] *= 2
        shape_text = ",".join(map(str, sizes))
        entries.append(
            f'{encode_basestring(name)}:{{"dtype":"{_DTYPE_NAMES[code]}","shape":[{shape_text}],'
            f'"data_offsets":[{start},{end}]}}'
        )
    return entries
