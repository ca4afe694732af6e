"""From what a caller passes as a source to the file or the folder that it is."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..._base.limits import Limits
from ..._formats.dcp import rank_metadata
from ..._formats.folder import USUAL_NAMES
from ..._io.folders import Folder, LocalFolder, is_index
from ..._io.remote.urls import is_url
from ..._io.sources import BufferSource, Source, from_file_object, from_path
from .spans import Span, whole


class Directory(NamedTuple):
    folder: Folder
    #: The name of the index that the caller gave, to which the check is confined.
    index_name: str | None = None
    #: Where it is, if it is on this machine.
    path: str | None = None


class Watched(Folder):
    """A folder that notes which files are opened, and does not list those that are `hidden`."""

    def __init__(self, folder: Folder, hidden: Collection[str]) -> None:
        self._folder, self._hidden = folder, hidden
        self.listable = folder.listable
        self.names_opened: set[str] = set()

    def names(self, below: str = "") -> list[str]:
        return [name for name in self._folder.names(below) if below + name not in self._hidden]

    def look(self, below: str, expected: Sequence[str]) -> list[str]:
        return [n for n in self._folder.look(below, expected) if below + n not in self._hidden]

    def open(self, name: str) -> Source:
        source = self._folder.open(name)
        self.names_opened.add(name)
        return source


def leads_out(folder: str, name: str) -> bool:
    """Return whether a file is a link out of its folder, other than to a snapshot's blobs."""
    top = Path(os.path.realpath(folder))
    path = top / name
    if not path.is_symlink() or Path(os.path.realpath(path)).is_relative_to(top):
        return False
    # A blob may itself be a link, so links are followed only until one leaves the folder.
    while path.is_relative_to(top) and path.is_symlink() and path.exists():
        target = path.parent / path.readlink()
        path = Path(os.path.realpath(target.parent), target.name)
    target_folder = os.fspath(path.parent)
    snapshots = (above for above in (top, *top.parents) if above.name == "snapshots")
    return all(target_folder != os.path.realpath(above.parent / "blobs") for above in snapshots)


def resolve(location: Any, options: Mapping[str, Any], limits: Limits) -> Span | Directory:
    if is_url(location) and not isinstance(location := _remote(location, options, limits), str):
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


def _remote(url: str, options: Mapping[str, Any], limits: Limits) -> Span | Directory | str:
    from ..._io.remote.chains import locate
    from ..._io.remote.store import StoredFolder

    store = locate(url, options, limits)
    if store.local:
        return store.path
    place = partial(StoredFolder, store, usual=USUAL_NAMES, numbered=rank_metadata)
    parent, name = store.split(store.path)
    if not name or is_index(name):
        return Directory(place(parent), name or None)

    def is_folder() -> bool:
        # Over HTTP, a folder asked for without its slash is either not found or a page of links.
        with suppress(OSError):
            return not store.listable and bool(place(store.path).names())
        return False

    try:
        span = whole(store.open(store.path))
        if not (span.read(0, 64).lstrip().startswith(b"<") and is_folder()):
            return span
        span.source.close()
    except IsADirectoryError:
        pass
    except FileNotFoundError:
        if not is_folder():
            raise
    return Directory(place(store.path))
