"""safetensors: a length, a JSON header, then row-major data with no gaps."""

from __future__ import annotations

import json
import math
from itertools import repeat
from typing import Any

import numpy as np

from ..._base.dtypes import CODES, DTYPES, WIDTHS, Array
from ..._base.errors import FAULTS, CorruptCheckpointError, UnsupportedError, quote
from ..._base.json_text import parse_object, unique
from ..._base.limits import Parsing, exceeded
from ..._io.sources import Source, cut_short
from ..._table.columns import Tensors, blank
from ..._table.records import INT64_MAX, MAX_AXES, Problem, broken, check_shape
from ..._table.table import Table, listed
from ..._table.vectors import dense_strides, padded, vector

_CODES = {d.safetensors: CODES[d.name] for d in DTYPES.values() if d.safetensors}
_HEADER = "the safetensors header"

Entries = list[dict[str, Any]]


def parse_safetensors(source: Source, start: int, end: int, parsing: Parsing) -> Table:
    length = int.from_bytes(source.read(start, 8), "little")
    data = start + 8 + length
    if data > end:
        raise cut_short(data)
    text, lapses = source.read(start + 8, length), []
    if b"\0" in text[len(bare := text.rstrip(b"\0 \t\r\n")) :]:
        text = bare
        lapses.append("its header is padded with NUL bytes")
    header = unique(parse_object(text, _HEADER, as_pairs=True), _HEADER)
    if not (metadata := header.pop("__metadata__", None)) and metadata not in (None, ()):
        lapses.append("its metadata is not a mapping")
    metadata = metadata or ()
    if type(metadata) is not tuple:
        raise CorruptCheckpointError("the safetensors metadata is not a mapping")
    if not all(type(value) is str for _, value in metadata):
        metadata = _as_text(text)
        lapses.append("its metadata has values that are not text, which are given as JSON")
    if len(header) > parsing.max_tensors:
        raise exceeded("max_tensors", parsing.max_tensors, "the number of tensor names")
    objects = [value if type(value) is tuple else () for value in header.values()]
    names, entries = list(header), list(map(dict, objects))
    for pairs in objects if sum(map(len, entries)) < sum(map(len, objects)) else ():
        unique(pairs, _HEADER)

    offsets = [n if n and len(n) == 2 else (1, 0) for n in _sizes(entries, "data_offsets")]
    begin, finish = np.array(offsets, np.int64).reshape(-1, 2).T
    if (reached := data + _tiled_length(names, begin, finish)) > end:
        raise cut_short(reached)
    if reached < end:
        lapses.append("bytes that its header does not list follow its data, and are ignored")
    tensors = _tensors(source, names, entries, data + begin, finish - begin)
    table = listed("safetensors", names, tensors)
    return table._replace(metadata=unique(metadata, _HEADER), lapses=lapses)


def _as_text(header: bytes) -> tuple[tuple[str, str], ...]:
    """A header's metadata, with JSON for each value that is not text."""
    values = parse_object(header, _HEADER)["__metadata__"].items()
    try:
        return tuple((key, v if type(v) is str else json.dumps(v)) for key, v in values)
    except RecursionError:
        raise CorruptCheckpointError("the safetensors metadata is nested too deeply") from None


def _sizes(entries: Entries, key: str) -> list[list[int] | None]:
    """Each entry's list of sizes under a key, if it has one."""
    values = map(dict.get, entries, repeat(key))
    lists: list[list[Any]] = [value if type(value) is list else [None] for value in values]
    return [
        n if set(map(type, n)) <= {int} and (not n or 0 <= min(n) <= max(n) <= INT64_MAX) else None
        for n in lists
    ]


def _tiled_length(names: list[str], begin: Array, end: Array) -> int:
    """The length of the data, all of which must belong to exactly one tensor."""
    for at in np.flatnonzero(end < begin)[:1]:
        raise CorruptCheckpointError(f"tensor {quote(names[at])} has no valid data_offsets")
    order = np.lexsort((end, begin))
    expected = np.append(0, end[order])
    for at in np.flatnonzero(begin[order] != expected[:-1])[:1]:
        how = "overlaps another" if begin[order[at]] < expected[at] else "follows a gap"
        name = quote(names[order[at]])
        raise CorruptCheckpointError(f"tensor {name} {how} in the safetensors data")
    return int(expected[-1])


def _tensors(
    source: Source, names: list[str], entries: Entries, start: Array, size: Array
) -> Tensors:
    labels, shapes = (
        [name.encode("utf-8", "surrogatepass") for name in names],
        _sizes(entries, "shape"),
    )
    codes = [
        code if type(code) is str else None for code in map(dict.get, entries, repeat("dtype"))
    ]
    shape, ndim = padded([s if s and len(s) <= MAX_AXES else () for s in shapes], 1)
    made = blank(len(names), len(shape), [source], b"".join(labels))
    made.start[:], made.end[:], made.size[:], made.packed[:] = start, start + size, size, size
    made.name_end[:], made.record[:] = vector(map(len, labels)).cumsum(), np.arange(len(names))
    made.name_start[1:], made.ndim[:], made.shape[:] = made.name_end[:-1], ndim, shape
    made.dtype[:] = [_CODES.get(code or "", -1) for code in codes]
    # Those that are not plainly sound are looked at one by one.
    doubtful = vector([-1 if sizes is None else len(sizes) for sizes in shapes]) != ndim
    doubtful |= np.log2(np.maximum(shape, 1)).sum(axis=0) > 52
    doubtful |= np.isin(made.dtype, [-1, _CODES["F4"]]) | (
        shape.prod(axis=0) * WIDTHS[made.dtype] != size
    )
    made.specials = specials = []
    for at in np.flatnonzero(doubtful).tolist():
        try:
            made.shape[: ndim[at], at] = _shape(codes[at], shapes[at], int(size[at]))
        except FAULTS as error:
            specials.append(broken(at, Problem.of(error)))
            made.special[at], made.dtype[at], made.ndim[at], made.shape[:, at] = (
                len(specials),
                0,
                0,
                1,
            )
    made.strides[:] = dense_strides(made.shape)
    return made


def _shape(code: str | None, shape: list[int] | None, size: int) -> list[int]:
    """One tensor's shape as torch has it, if nothing is wrong with it."""
    if shape is None:
        raise CorruptCheckpointError("its shape is not a list of sizes")
    if code is None:
        raise CorruptCheckpointError("it has no dtype")
    if code not in _CODES:
        raise UnsupportedError(f"its dtype {quote(code)} is unknown")
    if code == "F4":  # torch counts pairs of values, and safetensors single ones
        if not shape or shape[-1] % 2:
            raise UnsupportedError("its float4 values do not pair up along the last axis")
        shape = [*shape[:-1], shape[-1] // 2]
    check_shape(tuple(shape), tuple(shape))
    if math.prod(shape) * int(WIDTHS[_CODES[code]]) != size:
        raise CorruptCheckpointError(f"its {size} bytes do not fit its shape and dtype")
    return shape
