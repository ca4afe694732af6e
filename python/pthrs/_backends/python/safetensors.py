"""safetensors: a length, a JSON header, then row-major data with no gaps."""

from __future__ import annotations

import json
import math
from itertools import repeat
from typing import Any, TypeAlias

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

_CODES = {dtype.safetensors: CODES[name] for name, dtype in DTYPES.items() if dtype.safetensors}
_NO_CODE = -1
_HEADER = "the safetensors header"
# Offsets that end before they begin, for an entry that has no valid ones.
_INVALID_OFFSETS = (1, 0)
# With more elements than 2 to this power, a product of 64-bit columns may overflow.
_MOST_ELEMENT_BITS = 52

#: What the header says of each tensor.
Entries: TypeAlias = list[dict[str, Any]]
#: A JSON object as it is parsed, so that repeated keys can be seen.
Pairs: TypeAlias = tuple[tuple[str, Any], ...]


def parse_safetensors(source: Source, start: int, end: int, parsing: Parsing) -> Table:
    """Parse the safetensors file in a range. Harmless breaches of the format become `lapses`."""
    length = int.from_bytes(source.read(start, 8), "little")
    data_start = start + 8 + length
    if data_start > end:
        raise cut_short(data_start)
    lapses: list[str] = []
    text = source.read(start + 8, length)
    unpadded = text.rstrip(b"\0 \t\r\n")
    if b"\0" in text[len(unpadded) :]:
        text = unpadded
        lapses.append("its header is padded with NUL bytes")
    header = unique(parse_object(text, _HEADER, as_pairs=True), _HEADER)
    metadata = _metadata(header.pop("__metadata__", None), text, lapses)
    if len(header) > parsing.max_tensors:
        raise exceeded("max_tensors", parsing.max_tensors, "the number of tensor names")
    names = list(header)
    entries = _entries(header)

    offsets = [
        pair if pair and len(pair) == 2 else _INVALID_OFFSETS
        for pair in _lists_of_sizes(entries, "data_offsets")
    ]
    begins, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    data_end = data_start + _data_length(names, begins, ends)
    if data_end > end:
        raise cut_short(data_end)
    if data_end < end:
        lapses.append("bytes that its header does not list follow its data, and are ignored")
    tensors = _tensors(source, names, entries, start=data_start + begins, size=ends - begins)
    table = listed("safetensors", names, tensors)
    return table._replace(metadata=unique(metadata, _HEADER), lapses=lapses)


def _metadata(value: Any, header: bytes, lapses: list[str]) -> Pairs:
    """Return the header's `__metadata__` as text, and add to `lapses` what is odd about it."""
    if not value:
        if value not in (None, ()):
            lapses.append("its metadata is not a mapping")
        return ()
    if type(value) is not tuple:
        raise CorruptCheckpointError("the safetensors metadata is not a mapping")
    if all(type(item) is str for _, item in value):
        return value
    lapses.append("its metadata has values that are not text, which are given as JSON")
    # It is parsed again, so that the objects in it are dicts and not pairs.
    items = parse_object(header, _HEADER)["__metadata__"].items()
    try:
        return tuple((key, item if type(item) is str else json.dumps(item)) for key, item in items)
    except RecursionError:
        raise CorruptCheckpointError("the safetensors metadata is nested too deeply") from None


def _entries(header: dict[str, Any]) -> Entries:
    """Return each tensor's entry as a dict, which is empty if it was no object."""
    objects = [value if type(value) is tuple else () for value in header.values()]
    entries = list(map(dict, objects))
    if sum(map(len, entries)) < sum(map(len, objects)):
        for pairs in objects:
            unique(pairs, _HEADER)  # It raises for the key that repeats.
    return entries


def _lists_of_sizes(entries: Entries, key: str) -> list[list[int] | None]:
    """Return each entry's value under a key, or `None` where that is not a list of sizes."""
    # One expression, so that the number of Python calls does not grow with the entries.
    return [
        value
        if type(value) is list
        and set(map(type, value)) <= {int}
        and (not value or 0 <= min(value) <= max(value) <= INT64_MAX)
        else None
        for value in map(dict.get, entries, repeat(key))
    ]


def _data_length(names: list[str], begins: Array, ends: Array) -> int:
    """Return the length of the data, each byte of which must belong to exactly one tensor."""
    invalid = np.flatnonzero(ends < begins)
    if invalid.size:
        raise CorruptCheckpointError(f"tensor {quote(names[invalid[0]])} has no valid data_offsets")
    order = np.lexsort((ends, begins))
    expected = np.append(0, ends[order])
    misplaced = np.flatnonzero(begins[order] != expected[:-1])
    if misplaced.size:
        first = order[misplaced[0]]
        how = "overlaps another" if begins[first] < expected[misplaced[0]] else "follows a gap"
        raise CorruptCheckpointError(f"tensor {quote(names[first])} {how} in the safetensors data")
    return int(expected[-1])


def _tensors(
    source: Source, names: list[str], entries: Entries, *, start: Array, size: Array
) -> Tensors:
    """Return the columns of tensors whose bytes lie at these offsets."""
    shapes = _lists_of_sizes(entries, "shape")
    given_dtypes = map(dict.get, entries, repeat("dtype"))
    dtypes = [dtype if type(dtype) is str else None for dtype in given_dtypes]
    shape, ndim = padded([sizes if sizes and len(sizes) <= MAX_AXES else () for sizes in shapes], 1)

    record_names = [name.encode("utf-8", "surrogatepass") for name in names]
    tensors = blank(len(names), len(shape), [source], b"".join(record_names))
    tensors.record[:] = np.arange(len(names))
    tensors.name_end[:] = vector(map(len, record_names)).cumsum()
    tensors.name_start[1:] = tensors.name_end[:-1]
    tensors.start[:] = start
    tensors.end[:] = start + size
    tensors.size[:] = size
    tensors.packed[:] = size
    tensors.ndim[:] = ndim
    tensors.shape[:] = shape
    tensors.dtype[:] = [_CODES.get(dtype or "", _NO_CODE) for dtype in dtypes]

    # Those that are not plainly sound are looked at one by one.
    doubtful = vector([-1 if sizes is None else len(sizes) for sizes in shapes]) != ndim
    doubtful |= np.log2(np.maximum(shape, 1)).sum(axis=0) > _MOST_ELEMENT_BITS
    doubtful |= np.isin(tensors.dtype, [_NO_CODE, _CODES["F4"]])
    doubtful |= shape.prod(axis=0) * WIDTHS[tensors.dtype] != size
    tensors.specials = specials = []
    for at in np.flatnonzero(doubtful).tolist():
        try:
            tensors.shape[: ndim[at], at] = _checked_shape(dtypes[at], shapes[at], int(size[at]))
        except FAULTS as error:
            specials.append(broken(at, Problem.of(error)))
            tensors.special[at] = len(specials)
            tensors.dtype[at] = 0
            tensors.ndim[at] = 0
            tensors.shape[:, at] = 1
    tensors.strides[:] = dense_strides(tensors.shape)
    return tensors


def _checked_shape(dtype: str | None, shape: list[int] | None, size: int) -> list[int]:
    """Return one tensor's shape as torch has it, or raise what is wrong with the tensor."""
    if shape is None:
        raise CorruptCheckpointError("its shape is not a list of sizes")
    if dtype is None:
        raise CorruptCheckpointError("it has no dtype")
    if dtype not in _CODES:
        raise UnsupportedError(f"its dtype {quote(dtype)} is unknown")
    if dtype == "F4":  # torch counts pairs of values, and safetensors single ones.
        if not shape or shape[-1] % 2:
            raise UnsupportedError("its float4 values do not pair up along the last axis")
        shape = [*shape[:-1], shape[-1] // 2]
    check_shape(tuple(shape), tuple(shape))
    if math.prod(shape) * int(WIDTHS[_CODES[dtype]]) != size:
        raise CorruptCheckpointError(f"its {size} bytes do not fit its shape and dtype")
    return shape
