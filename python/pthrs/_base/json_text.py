"""JSON from a file, read strictly."""

import json
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from .errors import CorruptCheckpointError, quote


def unique(pairs: Sequence[tuple[str, Any]], what: str) -> dict[str, Any]:
    """Return an object's members as a dict. A repeated key is an error, since readers differ."""
    found = dict(pairs)
    if len(found) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        key = max(counts, key=counts.__getitem__)
        raise CorruptCheckpointError(f"{what} has a duplicate key {quote(key)}, so it is ambiguous")
    return found


def parse_object(data: bytes | str, what: str, *, as_pairs: bool = False) -> Any:
    """Parse a JSON object. With `as_pairs`, it and each one inside it is a tuple of its members."""
    make_object = tuple if as_pairs else partial(unique, what=what)
    try:
        value = json.loads(data, object_pairs_hook=make_object)
    except CorruptCheckpointError:
        raise
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict | tuple):
        raise CorruptCheckpointError(f"{what} is not a JSON object")
    return value


def sizes(value: object, what: str) -> tuple[int, ...]:
    """Check that a value is a list of 64-bit integers that are not negative, and return them."""
    if isinstance(value, list) and all(type(n) is int and 0 <= n < 1 << 63 for n in value):
        return tuple(value)
    raise CorruptCheckpointError(f"{what} is not a list of sizes")
