"""Writing safetensors."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .._base.dtypes import DTYPES
from .._base.errors import UnsupportedError, quote
from .._model.info import TensorInfo
from .layout import Format, Layout, has_surrogate
from .plan import Piece, data_size

_METADATA = "__metadata__"
# The safetensors library reads no longer header.
_LONGEST_HEADER = 100_000_000
_ALIGNMENT = 8


def _json(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode("utf-8", "surrogatepass")


class Safetensors(Format):
    name = "safetensors"
    index_name = "model.safetensors.index.json"
    shard_pattern = "model-{:05}-of-{:05}.safetensors"

    def __init__(self, tensors: Mapping[str, TensorInfo], metadata: Mapping[str, str]) -> None:
        # transformers refuses a file whose metadata names no framework.
        super().__init__(tensors, dict(sorted({"format": "pt", **metadata}.items())))
        self._last_offset = sum(tensor.nbytes for tensor in tensors.values())

    @classmethod
    def objection(cls, tensor: TensorInfo, *, indexed: bool) -> str | None:
        code = DTYPES[tensor.dtype].safetensors
        if code is None or (code == "F4" and not tensor.shape):
            what = f"{tensor.dtype} scalars" if code else tensor.dtype
            return f"safetensors has no {what}; write format='torch', or leave it out with exclude="
        if tensor.name == _METADATA:
            return "safetensors reserves that name; give it another with rename="
        return super().objection(tensor, indexed=True)

    def _entry(self, piece: Piece, begin: int, end: int) -> dict[str, Any]:
        code, shape = DTYPES[self.tensors[piece.name].dtype].safetensors, list(piece.shape)
        if code == "F4" and shape:  # torch counts pairs of values, and safetensors single ones
            shape[-1] *= 2
        return {"dtype": code, "shape": shape, "data_offsets": [begin, end]}

    def per_file(self) -> int:
        return 8 + len(_json({_METADATA: self.metadata})) + _ALIGNMENT - 1

    def per_piece(self, piece: Piece) -> int:
        entry = _json({piece.name: self._entry(piece, self._last_offset, self._last_offset)})
        return len(entry) + data_size(piece, self.tensors[piece.name])

    def layout(self, pieces: Sequence[Piece]) -> Layout:
        for key, value in self.metadata.items():
            if has_surrogate(key + value):
                raise UnsupportedError(
                    f"the metadata under {quote(key)} is not valid Unicode; pass other metadata="
                )
        # The format allows no gaps, so only putting the widest first keeps every tensor aligned.
        stored = sorted(pieces, key=lambda piece: -DTYPES[self.tensors[piece.name].dtype].width)
        contents = [self.data(piece, checksummed=False) for piece in stored]
        entries: dict[str, Any] = {_METADATA: self.metadata} | {p.name: None for p in pieces}
        offset = 0
        for data in contents:
            entries[data.piece.name] = self._entry(data.piece, offset, offset + data.nbytes)
            offset += data.nbytes
        header = _json(entries)
        header += b" " * (-len(header) % _ALIGNMENT)
        if len(header) > _LONGEST_HEADER:
            raise UnsupportedError(
                f"the header would take {len(header)} bytes, and safetensors allows "
                f"{_LONGEST_HEADER}; write smaller shards, or format='torch'"
            )
        layout = Layout()
        layout.add(len(header).to_bytes(8, "little"), header, *contents)
        return layout
