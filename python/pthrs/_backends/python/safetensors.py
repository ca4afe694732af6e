"""The JSON header of a safetensors file, in any form."""

from __future__ import annotations

from itertools import repeat
from typing import Any

import numpy as np

from ..._base.json_text import parse_object, unique
from ..._model.records import INT64_MAX, MAX_AXES
from ..._model.vectors import padded, vector
from ..protocol import Header

_WHAT = "the safetensors header"


def _sizes(entries: list[dict[str, Any]], key: str) -> list[list[int] | None]:
    """Each entry's list of sizes under a key, if it has one."""
    lists: list[list[Any]] = [
        value if type(value) is list else [None] for value in map(dict.get, entries, repeat(key))
    ]
    return [
        n if set(map(type, n)) <= {int} and (not n or 0 <= min(n) <= max(n) <= INT64_MAX) else None
        for n in lists
    ]


def safetensors_header(text: bytes) -> Header:
    members = unique(parse_object(text, _WHAT, as_pairs=True), _WHAT)
    metadata = members.pop("__metadata__", None) or ()
    objects = [value if type(value) is tuple else () for value in members.values()]
    entries = list(map(dict, objects))
    for pairs in objects if sum(map(len, entries)) < sum(map(len, objects)) else ():
        unique(pairs, _WHAT)

    offsets = [n if n and len(n) == 2 else (-1, -1) for n in _sizes(entries, "data_offsets")]
    shapes = _sizes(entries, "shape")
    dtypes = [
        code if type(code) is str else None for code in map(dict.get, entries, repeat("dtype"))
    ]
    numbers = {code: at for at, code in enumerate(dict.fromkeys(dtypes))}
    names = [name.encode("utf-8", "surrogatepass") for name in members]
    columns = (
        vector(map(len, names)).cumsum(),
        np.array(offsets, np.int64).reshape(-1, 2).T,
        vector(map(numbers.__getitem__, dtypes)),
        vector([-1 if shape is None else len(shape) for shape in shapes]),
        padded([shape if shape and len(shape) <= MAX_AXES else () for shape in shapes], 1)[0],
    )
    metadata = metadata if type(metadata) is tuple else None
    return Header(list(members), b"".join(names), list(numbers), np.vstack(columns), metadata)
