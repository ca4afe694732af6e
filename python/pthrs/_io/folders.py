"""Folders of files, wherever they are.

A file's name is its path from the folder's top, with forward slashes. A subfolder's name ends in
a slash, and the top is `""`, so a subfolder's name and a name inside it can simply be added.
"""

import errno
import os
import re
import stat
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from .._base.errors import CheckpointError, CorruptCheckpointError, UnsupportedError, quote
from .sources import Descriptor, FileSource, Source, changed, open_descriptor

T = TypeVar("T")

EntryKind: TypeAlias = Literal["file", "folder link", "broken link", "special", "unreadable"]

_MOST_HELD_OPEN = 1024
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)
# No real folder comes near this, but a tiny archive can, and each level lengthens every name.
_DEEPEST = 100
# A server's pages may link to further folders without end.
_MOST_PAGES = 2000


def is_index(name: str) -> bool:
    """Return whether a name is that of an index, such as `*.index.json` or `*.index.fp16.json`."""
    return ".index." in name and re.search(r"\.index(\.[\w-]+)?\.json\Z", name) is not None


def split(name: str) -> tuple[str, str]:
    """Return the subfolder that a file or subfolder is in, and its name there."""
    cut = name.rfind("/", 0, -1) + 1
    return name[:cut], name[cut:]


def absolute(path: str) -> str:
    """Return a path that names the same file from any working folder."""
    if os.name == "nt" or ".." not in path.split("/"):
        return os.path.abspath(path)
    # `abspath` would cancel `link/..`, where the system goes to the parent of the link's target.
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def confined(name: str) -> str:
    """Return the plain form of a name that one file gives for another.

    Raises:
        CorruptCheckpointError: The name leads out of the folder, or no file can have it.
    """
    path = name.replace("\\", "/")
    steps = [step for step in path.split("/") if step not in ("", ".")]
    # Windows takes a colon for a drive, and ignores a step's trailing spaces.
    if path.startswith("/") or any(":" in step or not step.strip(". ") for step in steps):
        raise _outside(name)
    if not steps or re.search("[\0\ud800-\udfff]", name):
        raise CorruptCheckpointError(f"it names the file {quote(name)}, which cannot exist")
    return "/".join(steps)


def _outside(name: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"it names the file {quote(name)}, which is outside the folder")


class Span(NamedTuple):
    """Where a file's bytes are, or why they cannot be had."""

    source: Source
    start: int
    end: int
    #: Checks them all against their archive's CRC, if it has one that has not been checked.
    check: Callable[[], None] | None = None
    #: The class and text of the error that reading them gave.
    fault: tuple[type[CheckpointError], str] | None = None

    @classmethod
    def failed(cls, error: CheckpointError) -> "Span":
        """Return the span of a file that cannot be read."""
        return cls(Source(), 0, 0, fault=(type(error), str(error)))

    def sound(self) -> "Span":
        """Return the span itself, or raise its fault."""
        if self.fault:
            error_class, text = self.fault
            raise error_class(text)
        return self

    def checked(self) -> tuple[Source, int, int]:
        """Return the source, start and end, once the archive's CRC has been checked."""
        if self.check:
            self.check()
        self.sound()
        return self.source, self.start, self.end


class Entry(NamedTuple):
    """Something in a folder, other than a subfolder that can be listed."""

    name: str
    #: A link to a file is a `"file"`, and a pipe or a device is `"special"`.
    kind: EntryKind = "file"
    size: int = 0
    #: Whether it is a link to something outside the folder.
    leads_out: bool = False


class FolderLink(NamedTuple):
    """A link to a folder."""

    name: str
    #: The last step of the path that it leads to.
    target_name: str
    target: "Folder"


class Folder:
    """Files by name. Subclasses give `names`, and `open` or else `spans`, `head` and `entry`."""

    #: Whether `names` gives all that there are. If not, `look` can find others.
    listable = True
    #: Whether the files are the entries of a ZIP or a TAR.
    is_archive = False
    #: Where the folder is, if it is on this machine.
    path: str | None = None

    # Listing

    def names(self, below: str = "") -> list[str]:
        """Return the sorted names of what is directly in the subfolder `below`."""
        raise NotImplementedError

    def look(self, below: str, expected: Sequence[str]) -> list[str]:
        """As `names`, but where there is no listing, ask for each of the `expected` names."""
        return self.names(below)

    def walk(
        self,
        skip: Callable[[str], bool] | None = None,
        on_error: Callable[[str, OSError], object] | None = None,
    ) -> Iterator[tuple[str, list[str]]]:
        """Yield each subfolder with the names in it, the nearest the top first.

        Args:
            skip: Is given each subfolder's full name, and says not to enter it.
            on_error: Is told of each subfolder that cannot be listed. Without it, that raises.
        """
        pending = deque([""])
        listed = 0
        while pending:
            subfolder = pending.popleft()
            listed += 1
            if not self.listable and listed > _MOST_PAGES:
                raise UnsupportedError(f"its pages link to more than {_MOST_PAGES} folders")
            if subfolder.count("/") > _DEEPEST:
                raise UnsupportedError(f"its folders are nested more than {_DEEPEST} deep")
            try:
                names = self.names(subfolder)
            except OSError as error:
                if on_error is None or not subfolder:
                    raise
                on_error(subfolder, error)
                continue
            yield subfolder, names
            children = (subfolder + name for name in names if name.endswith("/"))
            pending.extend(child for child in children if not (skip and skip(child)))

    def entry(self, name: str) -> Entry:
        """Describe one of the files that `names` lists."""
        with closing(self.open(name)) as source:
            return Entry(name, size=source.size)

    def entries(self, skip: Callable[[str], bool] | None = None) -> list[Entry]:
        """Describe every file at every depth, and each subfolder that may not be listed."""
        unreadable = []

        def on_error(subfolder: str, error: OSError) -> None:
            if not isinstance(error, PermissionError):
                raise error
            unreadable.append(Entry(subfolder, "unreadable"))

        files = []
        for subfolder, names in self.walk(skip, on_error):
            files += [subfolder + name for name in names if not name.endswith("/")]
        return [*self.each(self.entry, files), *unreadable]

    def subfolder(self, name: str) -> "Folder":
        """Return one of the subfolders as a folder of its own."""
        return _Subfolder(self, name) if name else self

    def plain_name(self, name: str) -> str | None:
        """Return a name from the caller as `names` spells it, or `None` if no file can have it."""
        try:
            return confined(name)
        except CorruptCheckpointError:
            return None

    def identity(self, name: str) -> Hashable:
        """Return a value that is equal for the names of one file."""
        return name

    def links(self, below: str, avoided: str) -> list[FolderLink]:
        """Return the links to folders in `below`, but for those that lead to or above `avoided`."""
        return []

    # Reading

    def open(self, name: str) -> Source:
        """Return a file's bytes. Raises `FileNotFoundError` if there is no such file."""
        raise NotImplementedError

    def find(self, name: str) -> Source | None:
        """Return a file's bytes, or `None` if there is no such file."""
        try:
            return self.open(name)
        except OSError as error:
            if isinstance(error, FileNotFoundError) or error.errno in _NO_SUCH_FILE:
                return None
            raise

    def each(self, action: Callable[[str], T], names: Sequence[str]) -> Iterator[T]:
        """Return `action`'s result for each name. A remote folder runs the calls concurrently."""
        return map(action, names)

    def spans(
        self, names: Sequence[str], adopt: Callable[[Source], Source]
    ) -> Iterator[Span | None]:
        """Yield where each file is, or `None`. Each source that this opens is given to `adopt`."""
        for source in self.each(self.find, names):
            yield None if source is None else Span(adopt(source), 0, source.size)

    def head(self, name: str, length: int) -> bytes:
        """Return a file's first `length` bytes, or all that it has."""
        with closing(self.open(name)) as source:
            return source.read(0, min(length, source.size))

    def check_in_place(self, name: str, source: Source) -> None:
        """Raise if another file has taken the name of one that is open, where that can be seen."""


class _Subfolder(Folder):
    """Part of another folder."""

    def __init__(self, parent: Folder, prefix: str) -> None:
        self._parent = parent
        self._prefix = prefix
        self.listable = parent.listable
        self.is_archive = parent.is_archive

    def names(self, below: str = "") -> list[str]:
        return self._parent.names(self._prefix + below)

    def look(self, below: str, expected: Sequence[str]) -> list[str]:
        return self._parent.look(self._prefix + below, expected)

    def entry(self, name: str) -> Entry:
        return self._parent.entry(self._prefix + name)._replace(name=name)

    def identity(self, name: str) -> Hashable:
        return self._parent.identity(self._prefix + name)

    def open(self, name: str) -> Source:
        return self._parent.open(self._prefix + name)

    def each(self, action: Callable[[str], T], names: Sequence[str]) -> Iterator[T]:
        return self._parent.each(action, names)

    def spans(
        self, names: Sequence[str], adopt: Callable[[Source], Source]
    ) -> Iterator[Span | None]:
        return self._parent.spans([self._prefix + name for name in names], adopt)

    def head(self, name: str, length: int) -> bytes:
        return self._parent.head(self._prefix + name, length)


class LocalFolder(Folder):
    """A folder on this machine. Links to files are followed, and links to folders are not."""

    path: str

    def __init__(self, path: str) -> None:
        self.path = absolute(path)

    def _path_of(self, name: str) -> str:
        return os.path.join(self.path, name)

    def names(self, below: str = "") -> list[str]:
        with os.scandir(self._path_of(below)) as entries:
            return sorted(
                f"{entry.name}/" if entry.is_dir(follow_symlinks=False) else entry.name
                for entry in entries
            )

    def entry(self, name: str) -> Entry:
        path = self._path_of(name)
        is_link = os.path.islink(path)
        leads_out = is_link and self._leads_out(path)
        try:
            status = os.stat(path)
        except OSError as error:
            if not (is_link or isinstance(error, PermissionError)):
                raise
            return Entry(name, "broken link" if is_link else "unreadable", leads_out=leads_out)
        if stat.S_ISREG(status.st_mode):
            return Entry(name, "file", status.st_size, leads_out)
        kind: EntryKind = "folder link" if stat.S_ISDIR(status.st_mode) else "special"
        return Entry(name, kind, leads_out=leads_out)

    def _leads_out(self, link: str) -> bool:
        """Return whether a link ends outside the folder, other than in a Hugging Face cache."""
        top = os.path.realpath(self.path)
        if _is_within(os.path.realpath(link), top):
            return False
        # A blob may itself be a link, so links are followed only until one leaves the folder.
        path = _with_real_parent(link)
        while _is_within(path, top) and os.path.islink(path) and os.path.exists(path):
            path = _with_real_parent(os.path.join(os.path.dirname(path), os.readlink(path)))
        return os.path.dirname(path) not in _blob_folders(top)

    def subfolder(self, name: str) -> "LocalFolder":
        return LocalFolder(self._path_of(name))

    def identity(self, name: str) -> Hashable:
        return os.path.realpath(self._path_of(name))

    def links(self, below: str, avoided: str) -> list[FolderLink]:
        paths = []
        with suppress(OSError), os.scandir(self._path_of(below)) as entries:
            paths = sorted(entry.path for entry in entries if entry.is_symlink())
        found = []
        for path in filter(os.path.isdir, paths):
            target = os.path.realpath(path)
            if not _is_within(os.path.realpath(self._path_of(avoided)), target):
                name = os.path.basename(path)
                found.append(FolderLink(name, os.path.basename(target), LocalFolder(target)))
        return found

    def open(self, name: str) -> Source:
        self._refuse_links_on_the_way(name)
        path = self._path_of(name)
        hold = _may_hold_another_descriptor()
        source = FileSource(open_descriptor(path), path, hold=hold)
        if not source.size and os.path.islink(path) and os.path.isdir(path):
            raise UnsupportedError(f"{quote(name)} is a link to a folder; open it by its own path")
        return source

    def _refuse_links_on_the_way(self, name: str) -> None:
        parent = self.path
        for step in name.split("/")[:-1]:
            parent = os.path.join(parent, step)
            if os.path.islink(parent):
                raise _outside(name)
            if not os.path.isdir(parent):
                return

    def check_in_place(self, name: str, source: Source) -> None:
        try:
            status = os.stat(self._path_of(name))
        except FileNotFoundError:
            raise changed() from None
        if isinstance(source, FileSource) and status.st_ino != source.stamp.inode:
            raise changed()


def _is_within(path: str, folder: str) -> bool:
    """Return whether a path is a folder or lies under it. Neither may pass through links."""
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _with_real_parent(path: str) -> str:
    """Return a path with every link resolved but its last step."""
    parent, name = os.path.split(path)
    return os.path.join(os.path.realpath(parent), name)


def _blob_folders(folder: str) -> list[str]:
    """Return `REPOSITORY/blobs` for each `REPOSITORY/snapshots` that a folder is or lies in."""
    steps = folder.split(os.sep)
    repositories = [steps[:depth] for depth, step in enumerate(steps) if step == "snapshots"]
    return [os.path.realpath(os.sep.join([*repository, "blobs"])) for repository in repositories]


def _may_hold_another_descriptor() -> bool:
    """Return whether a file may stay open, so that it outlives its deletion or replacement.

    The process has few descriptors, and pthrs takes at most a quarter of them for folders.
    """
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 512
    return len(Descriptor.in_use) < min(limit // 4, _MOST_HELD_OPEN)
