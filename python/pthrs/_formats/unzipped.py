"""A torch ZIP that has been unpacked into a folder."""

from collections.abc import Iterator

from .._io.folders import Folder
from .._read.context import Context
from .._table.columns import of_records
from .._table.records import bare_record
from .single import Contents, torch_layout


def _files(folder: Folder, below: str) -> Iterator[str]:
    pending = [below]
    while pending:
        below = pending.pop()
        for name in folder.names(below):
            if name.endswith("/"):
                pending.append(below + name)
            else:
                yield below + name


def examine(context: Context, folder: Folder, below: str) -> Contents | None:
    """The checkpoint that the files under `below` make up, if they do."""
    names, records = list(_files(folder, below)), []
    for name, span in zip(names, context.spans(folder, names), strict=True):
        if span is not None:
            source, start, end = span.checked()
            encoded = name.encode("utf-8", "surrogateescape")
            records.append(bare_record(source, encoded, start, end - start))
    return torch_layout(context, context.backend.archive(of_records(records))) if records else None
