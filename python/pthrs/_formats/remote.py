"""From a URL to the contents found there."""

from collections.abc import Mapping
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
    place = partial(
        StoredFolder,
        store,
        usual=folder.USUAL_NAMES,
        numbered=rank_metadata,
        wanted_next=[folder.CONFIG],
    )
    parent, name = store.split(store.path)
    if not name or is_index(name):
        return folder.examine(context, place(parent), name or None)
    try:
        source = context.adopt(store.open(store.path))
        return single.examine(context, source, 0, source.size)
    except IsADirectoryError:
        pass
    except (FileNotFoundError, PermissionError, NotACheckpointError):
        # Over HTTP, a folder asked for without its slash is not found, refused or a page of links.
        if not store.listable and (contents := _if_folder(context, place(store.path))):
            return contents
        raise
    return folder.examine(context, place(store.path))


def _if_folder(context: Context, place: StoredFolder) -> single.Contents | None:
    try:
        return folder.examine(context, place)
    except (ConnectionError, TimeoutError):
        raise
    except OSError:
        return None
    except NotACheckpointError as error:
        # Any page has links, so only finding weights shows it to be a folder's.
        if "member=" in str(error):
            raise
        return None
