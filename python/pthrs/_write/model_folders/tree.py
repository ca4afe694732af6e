"""Everything in a source folder, be it on this machine, at a URL or in an archive."""

import os
import stat
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

from ..._base.errors import CheckpointError, UnsupportedError, listing, quote, warn
from ..._formats import locations
from ..._formats.archives import ArchiveFolder
from ..._io.folders import Folder, LocalFolder, confined, is_index
from ..._io.remote.urls import is_url
from ..._read.context import Context
from ..._selection import globbed

# Removing a staged folder recurses on its depth.
_DEEPEST = 100
# It has the old weights, which would no longer be those of the files beside it.
_HISTORY = ".git/"


def parent_of(path: str) -> str:
    """The folder that a file or folder is in."""
    return path[: path.rfind("/", 0, -1) + 1]


class Tree:
    """A folder and all that is under it. Paths are relative to it, and folders end in a slash.

    Attributes:
        folder, top: Where its files are read from, and what their names there start with.
        given, path: Where it is on this machine, if it is: as the caller said, and without links.
        files: The names of the files in each folder, parents first.
        links: Where each link to a folder leads.
        passed: What is there but cannot or should not be copied.
    """

    def __init__(self, folder: Folder, top: str, path: str | None, destination: str) -> None:
        self.folder, self.top = folder, top
        self.given, self.path = path or "", path and os.path.realpath(path)
        self.files: dict[str, list[str]] = {}
        self.links: dict[str, str] = {}
        self.passed: list[str] = []
        self._destination = os.path.realpath(destination)
        pending = deque([""])
        while pending:
            if (below := pending.popleft()).count("/") > _DEEPEST:
                raise UnsupportedError(f"its folders are nested more than {_DEEPEST} deep")
            names = [name for name in folder.names(top + below) if self._admit(below, name)]
            self.files[below] = [name for name in names if not name.endswith("/")]
            pending += [below + name for name in names if name.endswith("/")]

    def _admit(self, below: str, name: str) -> bool:
        if name.startswith(".pthrs-"):
            return False
        if name == _HISTORY:
            self.passed.append(below + name)
            return False
        if self.path is None:
            # The name will be joined to the destination.
            if confined(name) != name.removesuffix("/"):
                raise UnsupportedError(f"a file is called {quote(below + name)}")
            return True
        path = os.path.join(self.path, below + name)
        if os.path.realpath(path) == self._destination != self.path:
            return False
        mode = os.stat(path).st_mode if os.path.exists(path) else 0
        if stat.S_ISDIR(mode) and not name.endswith("/"):
            self.links[below + name] = os.path.realpath(path)
            return False
        if not (stat.S_ISREG(mode) or (stat.S_ISDIR(mode) and os.access(path, os.R_OK))):
            self.passed.append(below + name)
            return False
        return True

    def paths(self) -> list[str]:
        """Those of all the files."""
        return [below + name for below, names in self.files.items() for name in names]

    def size(self, path: str) -> int:
        if isinstance(self.folder, ArchiveFolder):
            return self.folder._records[self.top + path].size
        with closing(self.folder.open(self.top + path)) as source:
            return source.size

    def drop(self, patterns: Sequence[str]) -> tuple[list[str], list[str]]:
        """Forget the files and folders that these name. Gives those, and the other patterns.

        One with no slash must be a file's very name, or one meant for tensors could take files.
        """
        paths = dict.fromkeys([*self.paths(), *self.links, *self.passed, *list(self.files)[1:]])
        likely = [pattern for pattern in patterns if "/" in pattern or pattern in paths]
        found = globbed(paths, [pattern.removeprefix("./") for pattern in likely])
        matches = {pattern: own for pattern, own in zip(likely, found, strict=True) if own}
        gone = {path for own in matches.values() for path in own}
        for path in sorted(paths):
            if parent_of(path) in gone:
                gone.add(path)
        self.passed = [path for path in self.passed if path not in gone]
        self.links = {path: to for path, to in self.links.items() if path not in gone}
        self.files = {
            below: [name for name in names if below + name not in gone]
            for below, names in self.files.items()
            if below not in gone
        }
        return sorted(gone), [pattern for pattern in patterns if pattern not in matches]

    def link_text(self, link: str) -> tuple[str, bool]:
        """What a link's copy should say, and whether it leads out of the tree."""
        assert self.path is not None
        target = self.links[link]
        if os.path.join(target, "").startswith(os.path.join(self.path, "")):
            return os.path.relpath(target, os.path.dirname(os.path.join(self.path, link))), False
        return target, True

    def warn(self, label: str, in_place: bool) -> None:
        if outward := [link for link in self.links if self.link_text(link)[1]]:
            warn(
                f"{label}: {listing(outward)} will stay links to other folders, whose weights are "
                "not rewritten; rewrite those by their own paths"
            )
        if self.passed and not in_place:
            warn(
                f"{label}: left out {listing(self.passed)}; git's history, broken links, special "
                "files and folders that may not be read are not copied"
            )


def tree_of(
    context: Context, source: Any, options: Mapping[str, Any] | None, member: str, destination: str
) -> Tree | None:
    """The folder that a source is, or the subfolder `member`, if it is one that can be listed."""
    if not isinstance(source, str | os.PathLike) or is_index(path := os.fsdecode(source)):
        return None
    try:
        top = member and confined(member) + "/"
    except CheckpointError:
        return None
    folder: Folder | None = None
    if is_url(source):
        from ..._io.remote.chains import locate
        from ..._io.remote.store import StoredFolder

        store = locate(path, options or {}, context.limits)
        if store.local:
            return tree_of(context, store.path, None, member, destination)
        if store.listable:
            with suppress(FileNotFoundError, NotADirectoryError):
                try:
                    store.open(store.path).close()
                except IsADirectoryError:
                    folder = StoredFolder(store, store.path, (), str)
        elif path.endswith("/"):
            warn(f"{context.label}: the server gives no listing, so only the weights are written")
            return None
    elif os.path.isdir(path):
        path = os.path.join(path, top)
        return Tree(LocalFolder(path), "", path, destination) if os.path.isdir(path) else None
    elif not os.path.isfile(path):  # A pipe can be read only once.
        return None
    if folder is None:
        if (packed := locations.examine(context, source, options).packed) is None:
            return None
        folder = ArchiveFolder(context, packed.records)
        # An archive is usually made from outside its folder.
        if not top and len(names := [n for n in folder.names() if n != "__MACOSX/"]) == 1:
            top = names[0] if names[0].endswith("/") else ""
    with suppress(FileNotFoundError, NotADirectoryError):
        if not top or top.removeprefix(parent_of(top)) in folder.names(parent_of(top)):
            return Tree(folder, top, None, destination)
    return None
