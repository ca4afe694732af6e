"""From what a caller passes as a source to the file or the folder that it is."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from ..._base.errors import warn
from ..._io.folders import Folder, LocalFolder, is_index
from ..._io.remote.urls import guarded, is_url, redacted
from ..._io.sources import BufferSource, Source, from_file_object, from_path
from .spans import Span, whole


class Directory(NamedTuple):
    folder: Folder
    #: The name of the index that the caller gave, to which the check is confined.
    index_name: str | None = None
    #: Where it is, if it is on this machine.
    path: str | None = None


class Below(Folder):
    """A folder or one of its subfolders, noting which files are opened."""

    def __init__(self, folder: Folder, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix
        self.listable = folder.listable
        self.names_opened: set[str] = set()

    def names(self, below: str = "") -> list[str]:
        return self._folder.names(self._prefix + below)

    def look(self, below: str, expected: Sequence[str]) -> list[str]:
        return self._folder.look(self._prefix + below, expected)

    def open(self, name: str) -> Source:
        source = self._folder.open(self._prefix + name)
        self.names_opened.add(self._prefix + name)
        return source


def resolve(location: Any, options: Mapping[str, Any]) -> Span | Directory:
    if is_url(location) and not isinstance(location := _remote(location, options), str):
        return location
    if isinstance(location, str | os.PathLike):
        path = os.fsdecode(location)
        if os.path.isdir(path):
            return Directory(LocalFolder(path), None, path)
        if is_index(path):
            parent, index = os.path.split(path)
            return Directory(LocalFolder(parent), index, parent)
        return whole(from_path(path))
    if hasattr(location, "read"):
        source, start = from_file_object(location)
        return whole(source).part(start)
    return whole(BufferSource(location))


def _remote(url: str, options: Mapping[str, Any]) -> Span | Directory | str:
    from ..._formats import dcp, folder
    from ..._io.remote.http import Client, HttpFolder, open_file
    from ..._io.remote.store import Store, StoredFolder

    if url.lower().startswith(("http://", "https://")):
        client, parts = Client(url, options), guarded(url, partial(urlsplit, url))
        place = partial(HttpFolder, client, usual=folder.USUAL_NAMES, numbered=dcp.rank_metadata)
        parent, _, name = parts.path.rpartition("/")
        if name and not is_index(name):
            return whole(open_file(client, url))
        if not name:
            warn(f"{redacted(url)}: HTTP cannot list a folder, so files may have been missed")
        return Directory(place(parts._replace(path=parent).geturl()), unquote(name) or None)
    store = Store(url, options)
    if getattr(store.system(), "local_file", False) and "::" not in url:
        return store.path
    if is_index(store.path):
        parent, _, index = store.path.rpartition("/")
        return Directory(StoredFolder(store, parent), index)
    if (info := store.info(store.path))["type"] == "directory":
        return Directory(StoredFolder(store, store.path))
    return whole(store.open(store.path, info))
