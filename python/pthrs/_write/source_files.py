"""The files of a source folder, of which all but the weights are carried over to the output."""

import os
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from .._base.errors import UnsupportedError, Within, listing, quote, warn
from .._base.patterns import find_matches
from .._formats import file as single_file
from .._formats.inventory import head_of
from .._io import magic
from .._io.folders import Entry, Folder, confined, split
from .._io.sources import changed
from .._read.context import Context
from .._table.table import Table
from .destination import Destination
from .files import TEMPORARY
from .options import COMPRESSED_SUFFIXES, PICKLE_SUFFIXES, format_of_suffix
from .output import CopiedFile, Link, NewContent, Output, Subfolder, Target

# It has the old weights, which would no longer be those of the files beside it.
_GIT_HISTORY = ".git"
_COPY_BYTES = 8 << 20


class SourceFiles:
    """All that a folder holds, at any depth, less what is dropped. No path ends in a slash.

    Args:
        avoiding: A destination, which is no part of the source if it lies inside that.
    """

    def __init__(self, context: Context, folder: Folder, *, avoiding: Destination) -> None:
        self._context = context
        self._folder = folder
        self._entries: dict[str, Entry] = {}
        self._subfolders: list[str] = []
        #: What is there but cannot or should not be copied.
        self._passed_over: list[str] = []
        self._avoided: list[str] = []
        self._dropped: set[str] = set()

        def skip(subfolder: str) -> bool:
            path = subfolder.removesuffix("/")
            _, name = split(path)
            if name == _GIT_HISTORY:
                self._passed_over.append(path)
            elif folder.path and avoiding.relative(os.path.join(folder.path, path)) == "":
                self._avoided.append(subfolder)
            elif not _is_temporary(name):
                self._subfolders.append(path)
                return False
            return True

        for entry in folder.entries(skip):
            path = entry.name.removesuffix("/")
            # The path will be joined to the destination's.
            if folder.path is None and confined(path) != path:
                raise UnsupportedError(f"a file is called {quote(path)}")
            if entry.kind in ("file", "folder link"):
                if not _is_temporary(split(path)[1]):
                    self._entries[path] = entry
            else:
                self._passed_over.append(path)
        for path in self._subfolders:
            if folder.path is None and confined(path) != path:
                raise UnsupportedError(f"a folder is called {quote(path)}")

    def paths(self) -> list[str]:
        """Return those of all the files and folders, dropped or not."""
        return list(dict.fromkeys([*self._entries, *self._subfolders, *self._passed_over]))

    def has(self, path: str) -> bool:
        """Return whether there is such a file, or a link, and it has not been dropped."""
        return path in self._entries and path not in self._dropped

    def is_avoided(self, subfolder: str) -> bool:
        return subfolder.startswith(tuple(self._avoided))

    def drop(self, patterns: Sequence[str]) -> set[str]:
        """Leave out what these patterns name, and return those that named anything."""
        if not patterns:
            return set()
        paths = self.paths()
        plain = [pattern.removeprefix("./").removesuffix("/") for pattern in patterns]
        found = find_matches(plain, dict.fromkeys(paths), separator="/")
        self._dropped.update(path for matches in found for path in matches)
        for path in sorted(paths):
            if _parent(path) in self._dropped:
                self._dropped.add(path)
        return {pattern for pattern, matches in zip(patterns, found, strict=True) if matches}

    def is_dropped(self, path: str) -> bool:
        return path in self._dropped

    def dropped(self) -> list[str]:
        """Return the outermost of the paths that were dropped."""
        return sorted(path for path in self._dropped if _parent(path) not in self._dropped)

    def mode(self, path: str) -> int | None:
        """Return the permissions for a path's copy, so that what is private stays so."""
        if self._folder.path is None:
            return None
        return os.stat(os.path.join(self._folder.path, path)).st_mode & 0o777 | stat.S_IWUSR

    def read(self, path: str) -> bytes:
        """Return the content of a JSON file."""
        self._require_inside([path])
        self._context.hold_json(self._entries[path].size)
        return b"".join(self._blocks(path))

    def pickles(self, *, without: Collection[str]) -> list[str]:
        """Return the files that are torch files or pickles, by their names or their first bytes."""

        def is_pickle(path: str) -> bool:
            base, suffix = os.path.splitext(path)
            if suffix in COMPRESSED_SUFFIXES:
                return base.endswith(PICKLE_SUFFIXES) or format_of_suffix(base) == "torch"
            if suffix in PICKLE_SUFFIXES:
                return True
            head = head_of(self._folder, path, magic.SNIFF_BYTES)
            is_torch_or_pickle = magic.is_torch(head) or head.startswith(magic.PICKLE_PROTOCOLS)
            return not magic.is_safetensors(head) and is_torch_or_pickle

        paths = [path for path in self._entries if self.has(path) and path not in without]
        found = list(filter(is_pickle, paths))
        self._require_inside(found)
        return found

    def carried_over(
        self,
        targets: Sequence[Target],
        new_contents: Sequence[NewContent],
        *,
        without: Collection[str],
    ) -> Output:
        """Return an output of these weights and contents, and all else but the paths `without`."""
        replaced = {file.path for file in new_contents}
        replaced.update(path for target in targets for path in target.paths())
        entries = [
            entry
            for path, entry in self._entries.items()
            if not (path in without or path in replaced or path in self._dropped)
        ]
        files = [entry for entry in entries if entry.kind == "file"]
        self._require_inside([entry.name for entry in files])
        links = [entry for entry in entries if entry.kind == "folder link"]
        self._warn(outward_links=[entry.name for entry in links if entry.leads_out])
        # A folder that held only weights which are left out, or are merged elsewhere, goes too.
        emptied = {_parent(path) for path in without} - {_parent(e.name) for e in entries}
        emptied -= {target.subfolder.removesuffix("/") for target in targets}
        left_out = {*self._dropped, *self._passed_over, *filter(None, emptied)}
        subfolders = [
            Subfolder(path, self.mode(path))
            for path in ("", *self._subfolders)
            if path not in left_out
        ]
        return Output(
            targets,
            copies=[
                CopiedFile(entry.name, entry.size, self._blocks(entry.name), self.mode(entry.name))
                for entry in files
            ],
            new_contents=new_contents,
            links=[Link(entry.name, self._link_target(entry)) for entry in links],
            subfolders=subfolders,
        )

    def _require_inside(self, paths: Sequence[str]) -> None:
        """Raise for a link out of the folder. Its target may be private, and the output public."""
        if outward := [path for path in paths if self._entries[path].leads_out]:
            raise UnsupportedError(
                f"{listing(outward)} would be copied from outside the folder, through a link; "
                "leave that out with drop=, or if it belongs there, first copy the folder with "
                "`cp -L -r`"
            )

    def _link_target(self, link: Entry) -> str:
        """Return what the copy of a link to a folder should say: relative, if it stays inside."""
        assert self._folder.path is not None
        path = os.path.join(os.path.realpath(self._folder.path), link.name)
        target = os.path.realpath(path)
        return target if link.leads_out else os.path.relpath(target, os.path.dirname(path))

    def _warn(self, *, outward_links: Sequence[str]) -> None:
        label = self._context.label
        if outward_links:
            warn(
                f"{label}: {listing(outward_links)} will stay links to other folders, whose "
                "weights are not rewritten; rewrite those by their own paths"
            )
        if passed_over := sorted(set(self._passed_over) - self._dropped):
            warn(
                f"{label}: left out {listing(passed_over)}; git's history, broken links, special "
                "files and folders that may not be read are not copied"
            )

    def _blocks(self, path: str) -> Iterator[bytes]:
        """Yield a file's bytes, checked against its archive's CRC if it has one."""
        with ExitStack() as stack, Within(f"file {quote(path)}"):
            (span,) = self._folder.spans(
                [path], lambda opened: stack.enter_context(closing(opened))
            )
            if span is None:
                raise changed("was removed")
            source, start, end = span.checked()
            for offset in range(start, end, _COPY_BYTES):
                yield source.read(offset, min(_COPY_BYTES, end - offset))
            source.check_unchanged()


@contextmanager
def open_shard(context: Context, folder: Folder, path: str) -> Iterator[Table]:
    """Open one shard by itself, for what it has that the joined checkpoint lacks."""
    with closing(context.sibling()) as shard_context:
        (span,) = shard_context.spans(folder, [path])
        if span is None:
            raise changed("was removed")
        yield single_file.open_range(shard_context, span.source, span.start, span.end)


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _is_temporary(name: str) -> bool:
    """Return whether a name is that of a writer's lock or staging folder."""
    return name.startswith(TEMPORARY)
