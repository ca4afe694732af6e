"""From a URL to the contents found there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast
from urllib.parse import unquote, urlsplit

from ._backend import Backend
from ._context import Context
from ._errors import NotACheckpointError
from ._folders import is_index
from ._formats import folder, single
from ._remote_plan import RemoteBackend
from ._remote_store import Store, StoredFolder
from ._remote_urls import guarded
from ._sources import Source
from ._table import Table


def examine(context: Context, url: str, options: Mapping[str, Any]) -> single.Contents | str:
    """What a URL holds, or else the path on this machine that it stands for."""
    if url.lower().startswith(("http://", "https://")):
        find = partial(_over_http, context, url, options)
    else:
        store = Store(url, options)
        if getattr(store.system(), "local_file", False) and "::" not in url:
            return store.path
        find = partial(_in_store, context, store)
    context.backend = cast(Backend, RemoteBackend(context.backend))
    contents = find()
    return contents._replace(
        whole=contents.whole and partial(_by_rows, contents.whole),
        members={name: partial(_by_rows, opener) for name, opener in contents.members.items()},
        others={name: partial(_by_rows, opener) for name, opener in contents.others.items()},
    )


def _by_rows(opener: single.Opener, roots: Sequence[str]) -> Table:
    """The table without a backend's shortcut, which would read before requests are planned."""
    table = opener(roots)
    return table if type(table) is Table else table.with_rows(table.rows())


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
    from ._remote_http import Client, HttpFolder, open_file

    client, parts = Client(url, options), guarded(url, partial(urlsplit, url))
    parent, _, name = parts.path.rpartition("/")
    if not name or is_index(name):
        place = HttpFolder(client, parts._replace(path=parent).geturl())
        return folder.examine(context, place, unquote(name) or None)
    try:
        return _file(context, open_file(client, url))
    except (FileNotFoundError, NotACheckpointError):
        # Asked for without its slash, a folder is either not found or a page of links.
        with suppress(OSError, NotACheckpointError):
            return folder.examine(context, HttpFolder(client, url))
        raise
