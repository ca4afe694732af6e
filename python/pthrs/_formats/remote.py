"""From a URL to the contents found there."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from .._base.errors import NotACheckpointError
from .._io.folders import is_index
from .._io.remote.chains import locate
from .._io.remote.store import StoredFolder
from .._read.context import Context
from . import folder, single
from .dcp import rank_metadata


def examine(context: Context, url: str, options: Mapping[str, Any]) -> single.Contents | str:
    """What a URL holds, or else the path on this machine that it stands for."""
    store = locate(url, options, context.limits)
    if store.local:
        return store.path
    place = partial(StoredFolder, store, usual=folder.USUAL_NAMES, numbered=rank_metadata)
    parent, name = store.split(store.path)
    if not name or is_index(name):
        return folder.examine(context, place(parent), name or None)
    try:
        source = context.adopt(store.open(store.path))
        return single.examine(context, source, 0, source.size)
    except IsADirectoryError:
        pass
    except (FileNotFoundError, NotACheckpointError):
        # Over HTTP, a folder asked for without its slash is either not found or a page of links.
        if not store.listable:
            with suppress(OSError, NotACheckpointError):
                return folder.examine(context, place(store.path))
        raise
    return folder.examine(context, place(store.path))
