"""From a URL to the contents found there."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

from .._base.errors import NotACheckpointError
from .._io.folders import is_index
from .._io.remote.store import Store, StoredFolder
from .._io.remote.urls import guarded
from .._io.sources import Source
from .._read.context import Context
from . import folder, single
from .dcp import rank_metadata


def examine(context: Context, url: str, options: Mapping[str, Any]) -> single.Contents | str:
    """What a URL holds, or else the path on this machine that it stands for."""
    if url.lower().startswith(("http://", "https://")):
        return _over_http(context, url, options)
    store = Store(url, options)
    if getattr(store.system(), "local_file", False) and "::" not in url:
        return store.path
    return _in_store(context, store)


def _file(context: Context, source: Source) -> single.Contents:
    return single.examine(context, context.adopt(source), 0, source.size)


def _in_store(context: Context, store: Store) -> single.Contents:
    if is_index(store.path):
        parent, _, index = store.path.rpartition("/")
        return folder.examine(context, StoredFolder(store, parent), index)
    info = store.info(store.path)
    if info["type"] == "directory":
        return folder.examine(context, StoredFolder(store, store.path))
    return _file(context, store.open(store.path, info))


def _over_http(context: Context, url: str, options: Mapping[str, Any]) -> single.Contents:
    from .._io.remote.http import Client, HttpFolder, open_file

    client, parts = Client(url, options), guarded(url, partial(urlsplit, url))
    place = partial(HttpFolder, client, usual=folder.USUAL_NAMES, numbered=rank_metadata)
    parent, _, name = parts.path.rpartition("/")
    if not name or is_index(name):
        above = place(parts._replace(path=parent).geturl())
        return folder.examine(context, above, unquote(name) or None)
    try:
        return _file(context, open_file(client, url))
    except (FileNotFoundError, NotACheckpointError):
        # Asked for without its slash, a folder is either not found or a page of links.
        with suppress(OSError, NotACheckpointError):
            return folder.examine(context, place(url))
        raise
