"""Taking a source or a checkpoint that is open already."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

from .._base.errors import listing
from .._checkpoint import BaseCheckpoint, Checkpoint
from .._formats.locations import Location

Subject: TypeAlias = "Location | BaseCheckpoint[Any]"


@contextmanager
def opened(keywords: Mapping[str, Any], *sources: Subject) -> Iterator[list[BaseCheckpoint[Any]]]:
    """Open with these keywords the sources that are not open, and close only those."""
    given = [name for name, value in keywords.items() if value is not None]
    if given and all(isinstance(source, BaseCheckpoint) for source in sources):
        raise TypeError(f"the checkpoint is open already; pass {listing(given)} to open instead")
    with ExitStack() as stack:
        yield [
            source
            if isinstance(source, BaseCheckpoint)
            else stack.enter_context(Checkpoint(source, **keywords))
            for source in sources
        ]
