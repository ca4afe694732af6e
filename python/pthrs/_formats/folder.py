"""Opening a folder as one checkpoint."""

from __future__ import annotations

from collections.abc import Iterator

from .._context import Context
from .._errors import NotACheckpointError, listing
from .._folders import Folder
from .._records import bare_record
from .single import Contents, torch_layout


def examine(context: Context, folder: Folder, index: str | None = None) -> Contents:
    """Find out what a folder holds. `index` is the name of its index, if the caller gave that."""
    names = folder.names()
    if (contents := _unzipped(context, folder, names)) is not None:
        return contents
    holding = f"it holds {listing(names)}" if names else "it is empty"
    raise NotACheckpointError(f"not a checkpoint: it is a folder with no weights; {holding}")


def _files(folder: Folder, below: str) -> Iterator[str]:
    pending = [below]
    while pending:
        below = pending.pop()
        for name in folder.names(below):
            if name.endswith("/"):
                pending.append(below + name)
            else:
                yield below + name


def _unzipped(context: Context, folder: Folder, names: list[str]) -> Contents | None:
    """A torch ZIP that has been unpacked, with or without its root folder."""
    markers = {"data.pkl", "archive_format"}
    if markers.intersection(names):
        roots = [""]
    else:
        roots = [n for n in names if n.endswith("/") and markers.intersection(folder.names(n))]
    records = []
    for name in (name for root in roots for name in _files(folder, root)):
        source = context.adopt(folder.open(name))
        records.append(bare_record(source, name.encode("utf-8", "surrogateescape"), 0, source.size))
    return torch_layout(context, context.backend.archive(records)) if records else None
