"""safetensors: a length, a JSON header, then row-major data with no gaps."""

from __future__ import annotations

import math

import numpy as np

from .._backends.protocol import Header
from .._base.dtypes import CODES, DTYPES, WIDTHS, Array
from .._base.errors import CorruptCheckpointError, UnsupportedError, quote
from .._base.json_text import unique
from .._base.limits import exceeded
from .._io.sources import Source, cut_short
from .._model.columns import Tensors, blank
from .._model.records import Problem, broken, check_shape
from .._model.table import Columns, Table, flat
from .._model.vectors import dense_strides, vector
from .._read.context import Context

_CODES = {d.safetensors: CODES[d.name] for d in DTYPES.values() if d.safetensors}


def parse(context: Context, source: Source, start: int, end: int) -> Table:
    """The safetensors file that fills a range."""
    length = int.from_bytes(source.read(start, 8), "little")
    data = start + 8 + length
    if data > end:
        raise cut_short(data)
    header = context.backend.safetensors_header(source.read(start + 8, length))
    names, most = header.names, context.limits.max_tensors
    if len(set(names)) < len(names):
        unique(list(zip(names, names, strict=True)), "the safetensors header")
    metadata = unique(header.metadata or (), "the safetensors metadata")
    if header.metadata is None or not all(isinstance(text, str) for text in metadata.values()):
        raise CorruptCheckpointError("the safetensors metadata is not a mapping of text")
    if len(names) > most:
        raise exceeded("max_tensors", most, "the number of tensor names")
    if (reached := data + _tiled_length(names, *header.columns[1:3])) > end:
        raise cut_short(reached)
    if reached < end:
        raise CorruptCheckpointError(f"{end - reached} unlisted bytes follow the safetensors data")
    tensors = _tensors(header, source, data)
    columns = Columns(tensors, np.arange(len(names)), np.zeros(len(names), bool))
    return flat("safetensors", names, lambda: columns)._replace(metadata=metadata)


def _tiled_length(names: list[str], begin: Array, end: Array) -> int:
    """The length of the data, all of which must belong to exactly one tensor."""
    for at in np.flatnonzero((begin < 0) | (end < begin))[:1]:
        raise CorruptCheckpointError(f"tensor {quote(names[at])} has no valid data_offsets")
    order = np.lexsort((end, begin))
    expected = np.append(0, end[order])
    for place in np.flatnonzero(begin[order] != expected[:-1])[:1]:
        how = "overlaps another" if begin[order[place]] < expected[place] else "follows a gap"
        raise CorruptCheckpointError(
            f"tensor {quote(names[order[place]])} {how} in the safetensors data"
        )
    return int(expected[-1])


def _tensors(header: Header, source: Source, data: int) -> Tensors:
    (name_end, begin, end, kind, ndim), shape = header.columns[:5], header.columns[5:]
    made = blank(len(ndim), len(shape), [source], header.text)
    made.start[:], made.end[:], made.record[:] = data + begin, data + end, np.arange(len(ndim))
    made.size[:] = made.packed[:] = end - begin
    made.name_start[1:], made.name_end[:] = name_end[:-1], name_end
    made.dtype[:] = vector(_CODES.get(code or "", -1) for code in header.dtypes)[kind]
    made.ndim[:], made.shape[:] = ndim, shape
    doubtful = (made.dtype < 0) | (ndim < 0) | (ndim > len(shape))
    if "F4" in header.dtypes:  # torch counts pairs of values, and safetensors single ones
        paired = np.flatnonzero((made.dtype == _CODES["F4"]) & ~doubtful)
        doubtful[paired] = (ndim[paired] == 0) | (shape[ndim[paired] - 1, paired] % 2 > 0)
        made.shape[ndim[paired] - 1, paired] //= 2
    with np.errstate(over="ignore"):
        room = np.maximum(made.shape, 1).prod(axis=0, dtype=float)
    doubtful |= (room > 1 << 52) | (made.shape.prod(axis=0) * WIDTHS[made.dtype] != made.size)
    made.specials = specials = []
    for at in np.flatnonzero(doubtful).tolist():
        try:
            sizes = [*shape[: ndim[at], at].tolist(), *[1] * (ndim[at] - len(shape))]
            _check(header.dtypes[kind[at]], sizes if ndim[at] >= 0 else None, made.size[at])
        except (CorruptCheckpointError, UnsupportedError) as error:
            specials.append(broken(at, Problem.of(error)))
            made.special[at], made.dtype[at], made.ndim[at], made.shape[:, at] = (
                len(specials),
                0,
                0,
                1,
            )
    made.strides[:] = dense_strides(made.shape)
    return made


def _check(code: str | None, shape: list[int] | None, size: int) -> None:
    """Raise what is wrong with one tensor, if anything is."""
    if shape is None:
        raise CorruptCheckpointError("its shape is not a list of sizes")
    if code is None:
        raise CorruptCheckpointError("it has no dtype")
    if code not in _CODES:
        raise UnsupportedError(f"its dtype {quote(code)} is unknown")
    if code == "F4":
        if not shape or shape[-1] % 2:
            raise UnsupportedError("its float4 values do not pair up along the last axis")
        shape[-1] //= 2
    check_shape(tuple(shape), tuple(shape))
    if math.prod(shape) * int(WIDTHS[_CODES[code]]) != size:
        raise CorruptCheckpointError(f"its {size} bytes do not fit its shape and dtype")
