"""From what a caller passes as `source` to the contents found there."""

import os
from collections.abc import Mapping, Sequence
from typing import IO, Any, TypeAlias

from .._base.errors import NotACheckpointError, printable
from .._io.folders import LocalFolder, absolute, is_index
from .._io.remote.urls import is_url, redacted
from .._io.sources import BufferSource, Source, from_file_object, from_path
from .._read.context import Context
from .._table.table import Table
from . import single

Location: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]"


def label(location: Any) -> str:
    """A name for the source in messages."""
    if is_url(location):
        return redacted(location)
    if isinstance(location, str | os.PathLike):
        return printable(os.fsdecode(location))
    name = getattr(location, "name", None)
    return label(name) if isinstance(name, str) else f"<{type(location).__name__}>"


def reference(location: Any) -> str | None:
    """What another process would open to get the same source, if anything."""
    if is_url(location):
        return str(location)
    return absolute(os.fsdecode(location)) if isinstance(location, str | os.PathLike) else None


def parse(
    context: Context, location: Any, storage_options: Mapping[str, Any] | None, roots: Sequence[str]
) -> Table:
    """The checkpoint that the caller asked for."""
    table = examine(context, location, storage_options).open(context.label, context.member, roots)
    if context.variant is not None:
        from .weight_names import require_variant

        require_variant(context.label, context.variant, context.files or [context.label])
    if table.ragged:
        from .ragged import expanded

        return expanded(context, table)
    return table


def examine(
    context: Context, location: Any, storage_options: Mapping[str, Any] | None
) -> single.Contents:
    """Open the source, which the context then owns, and find out what it holds."""
    contents = _examine(context, location, storage_options)
    if contents.packed is None:
        return contents
    from . import archives

    return archives.examine(context, contents, contents.packed)


def _examine(
    context: Context, location: Any, storage_options: Mapping[str, Any] | None
) -> single.Contents:
    source: Source
    start = 0
    if is_url(location):
        from . import remote

        location = remote.examine(context, location, storage_options or {})
        if isinstance(location, single.Contents):
            return location
    if isinstance(location, str | os.PathLike):
        path = os.fsdecode(location)
        if os.path.isdir(path) or is_index(path):
            return _examine_folder(context, path)
        source = from_path(path, absolute(path))
    elif _is_buffer(location):
        view = memoryview(location)
        source = BufferSource(view if view.c_contiguous else view.tobytes())
    elif hasattr(location, "read"):
        source, start = from_file_object(location)
    else:
        raise TypeError(
            "source must be a path, a URL, a bytes-like object or a binary file object, "
            f"not {type(location).__name__}"
        )
    context.adopt(source)
    if 0 < source.size <= start:
        raise NotACheckpointError(
            "not a checkpoint: it is empty from its current position; call seek(0) first"
        )
    return single.examine(context, source, min(start, source.size), source.size)


def _is_buffer(location: Any) -> bool:
    try:
        memoryview(location).release()
    except TypeError:
        return False
    return True


def _examine_folder(context: Context, path: str) -> single.Contents:
    from . import folder

    if os.path.isdir(path):
        return folder.examine(context, LocalFolder(path))
    parent, index = os.path.split(path)
    return folder.examine(context, LocalFolder(parent), index)
