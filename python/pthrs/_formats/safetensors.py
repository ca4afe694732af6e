"""safetensors: a length, a JSON header, then row-major data with no gaps."""

from __future__ import annotations

import math
from typing import Any

from .._base.dtypes import DTYPES
from .._base.errors import CorruptCheckpointError, UnsupportedError, quote
from .._base.limits import Parsing, exceeded
from .._io.sources import Source, cut_short
from .._model.records import (
    Problem,
    Record,
    Tensor,
    View,
    bare_record,
    broken,
    check_shape,
    row_major,
)
from .._model.table import Table
from .json_text import parse_object, sizes

_DTYPES = {dtype.safetensors: dtype for dtype in DTYPES.values() if dtype.safetensors}


def parse(source: Source, start: int, end: int, parsing: Parsing) -> Table:
    """The safetensors file that fills a range."""
    length = int.from_bytes(source.read(start, 8), "little")
    data = start + 8 + length
    if data > end:
        raise cut_short(data)
    header = parse_object(source.read(start + 8, length), "the safetensors header")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise CorruptCheckpointError("the safetensors metadata is not a mapping of text")
    if len(header) > parsing.max_tensors:
        raise exceeded("max_tensors", parsing.max_tensors, "the number of tensor names")

    records = [_record(source, data, name, fields) for name, fields in header.items()]
    at = data
    for record in sorted(records, key=lambda record: (record.start, record.end)):
        if record.start != at:
            how = "overlaps another" if record.start < at else "follows a gap"
            raise CorruptCheckpointError(
                f"tensor {quote(record.name)} {how} in the safetensors data"
            )
        at = record.end
    if at > end:
        raise cut_short(at)
    if at < end:
        raise CorruptCheckpointError(f"{end - at} unlisted bytes follow the safetensors data")

    table = Table("safetensors", zip(header, map(_tensor, records, header.values()), strict=True))
    table.metadata = metadata
    return table


def _record(source: Source, data: int, name: str, fields: Any) -> Record:
    given = fields.get("data_offsets") if isinstance(fields, dict) else None
    label = name.encode("utf-8", "surrogatepass")
    if type(given) is list and len(given) == 2:
        begin, end = given
        if type(begin) is int and type(end) is int and 0 <= begin <= end < 1 << 63:
            return bare_record(source, label, data + begin, end - begin)
    raise CorruptCheckpointError(f"tensor {quote(name)} has no valid data_offsets")


def _tensor(record: Record, fields: dict[str, Any]) -> Tensor:
    try:
        code, shape = fields.get("dtype"), sizes(fields.get("shape"), "its shape")
        if not isinstance(code, str):
            raise CorruptCheckpointError("it has no dtype")
        if code not in _DTYPES:
            raise UnsupportedError(f"its dtype {quote(code)} is unknown")
        dtype = _DTYPES[code]
        if code == "F4":  # torch counts pairs of values, and safetensors single ones
            if not shape or shape[-1] % 2:
                raise UnsupportedError("its float4 values do not pair up along the last axis")
            shape = (*shape[:-1], shape[-1] // 2)
        check_shape(shape, shape)
        if math.prod(shape) * dtype.width != record.size:
            raise CorruptCheckpointError(f"its {record.size} bytes do not fit its shape and dtype")
    except (CorruptCheckpointError, UnsupportedError) as error:
        return broken(record, Problem.of(error))
    strides = row_major(shape)
    return Tensor(
        record, dtype.name, shape, strides, "cpu", View(record, dtype.name, 0, shape, strides)
    )
