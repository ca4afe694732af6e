"""Opening a folder as one checkpoint."""

from collections.abc import Iterator
from functools import partial

from .._base.errors import NotACheckpointError, listing
from .._io.folders import Folder
from .._model.columns import of_records
from .._model.records import bare_record
from .._read.context import Context
from . import dcp, huggingface
from .shards import Shards
from .single import Contents, torch_layout

#: What to look for where a folder cannot be listed.
USUAL_NAMES = [*huggingface.USUAL_NAMES, dcp.METADATA, dcp.rank_metadata(0)]

_UNZIPPED = {"data.pkl", "archive_format"}


def examine(context: Context, folder: Folder, index: str | None = None) -> Contents:
    """Find out what a folder holds. `index` is the name of its index, if the caller gave that."""
    shards = Shards(context, folder)
    if index is not None:
        shards.require(index)
        return Contents(partial(huggingface.parse, shards, [index]), {})
    names = folder.names()
    if _is_unzipped(folder, "", names):
        roots = [""]
    else:
        metadata, weights = dcp.metadata_files(names), huggingface.candidates(names)
        # Other files, such as a trainer's own state, often lie beside a distributed checkpoint.
        if metadata and (rivals := [name for name in weights if name in huggingface.USUAL_NAMES]):
            raise huggingface.ambiguous([metadata[0], *rivals])
        if metadata:
            return Contents(partial(dcp.parse, shards, metadata), {})
        if any(name.endswith(".distcp") for name in names):
            raise dcp.missing_metadata(dcp.METADATA)
        if weights:
            return Contents(partial(huggingface.parse, shards, weights), {})
        roots = [n for n in names if n.endswith("/") and _is_unzipped(folder, n, folder.names(n))]
    if (contents := _unzipped(context, folder, roots)) is not None:
        return contents
    if inner := [n for n in names if n.endswith("/") and set(folder.names(n)) & set(USUAL_NAMES)]:
        raise NotACheckpointError(
            f"not a checkpoint: its weights are in subfolders; open one of {listing(inner)}"
        )
    holding = f"it holds {listing(names)}" if names else "it is empty"
    raise NotACheckpointError(f"not a checkpoint: it is a folder with no weights; {holding}")


def _is_unzipped(folder: Folder, below: str, names: list[str]) -> bool:
    """Whether a torch ZIP's, a `.pt2` archive's or a torch.package's records are right here."""
    is_package = ".data/" in names and "extern_modules" in folder.names(f"{below}.data/")
    return is_package or not _UNZIPPED.isdisjoint(names)


def _files(folder: Folder, below: str) -> Iterator[str]:
    pending = [below]
    while pending:
        below = pending.pop()
        for name in folder.names(below):
            if name.endswith("/"):
                pending.append(below + name)
            else:
                yield below + name


def _unzipped(context: Context, folder: Folder, roots: list[str]) -> Contents | None:
    """A torch ZIP that has been unpacked, with or without its root folder."""
    records = []
    for name in (name for root in roots for name in _files(folder, root)):
        source = context.adopt(folder.open(name))
        records.append(bare_record(source, name.encode("utf-8", "surrogateescape"), 0, source.size))
    return torch_layout(context, context.backend.archive(of_records(records))) if records else None
