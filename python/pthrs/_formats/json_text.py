"""JSON from a file, read strictly."""

from __future__ import annotations

import json
from typing import Any

from .._base.errors import CorruptCheckpointError, quote
from .._model.records import INT64_MAX, Shape


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has a duplicate key {quote(key)}, so it is ambiguous")
        found[key] = value
    return found


def parse_object(data: bytes | str, what: str) -> dict[str, Any]:
    """A JSON object in UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        value = json.loads(data, object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CorruptCheckpointError(f"{what} is not a JSON object")
    return value


def sizes(value: object, what: str) -> Shape:
    """A list of integers that are not negative."""
    if isinstance(value, list) and all(type(n) is int and 0 <= n <= INT64_MAX for n in value):
        return tuple(value)
    raise CorruptCheckpointError(f"{what} is not a list of sizes")
