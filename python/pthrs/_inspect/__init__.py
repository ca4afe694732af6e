"""Looking at whole checkpoints: `check`, `stats` and `diff`."""

from collections.abc import Iterable, Iterator, Set
from typing import Any


def flatten_sources(arguments: Iterable[Any], *, caller: str) -> list[Any]:
    """Return the sources among a call's arguments, each of which is a source or a list of them."""
    sources = []
    for argument in arguments:
        is_collection = isinstance(argument, list | tuple | Set | Iterator)
        # A file object is an iterator too.
        if is_collection and not hasattr(argument, "read"):
            sources.extend(argument)
        else:
            sources.append(argument)
    if not sources:
        raise ValueError(f"{caller} needs at least one source")
    return sources
