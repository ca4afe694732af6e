"""Folders of files, wherever they are."""

import errno
import os
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, suppress
from typing import NamedTuple, TypeVar

from .._base.errors import CheckpointError, CorruptCheckpointError, UnsupportedError, quote
from .sources import Descriptor, FileSource, Source, changed, open_descriptor

T = TypeVar("T")

_MOST_HELD_OPEN = 1024
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)


def is_index(name: str) -> bool:
    """Whether a path is that of an index, or of a variant's, such as `*.index.fp16.json`."""
    return re.search(r"\.index(\.[\w-]+)?\.json\Z", name) is not None


def absolute(path: str) -> str:
    """The same file from any working folder. `abspath` would undo `link/..` without the link."""
    if os.name == "nt" or ".." not in path.split("/"):
        return os.path.abspath(path)
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def confined(name: str) -> str:
    """A name that one file gives for another, in its plain form, if it stays in the folder."""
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
    fault: tuple[type[CheckpointError], str] | None = None

    @classmethod
    def failed(cls, error: CheckpointError) -> "Span":
        return cls(Source(), 0, 0, None, (type(error), str(error)))

    def sound(self) -> "Span":
        if self.fault:
            raise self.fault[0](self.fault[1])
        return self

    def checked(self) -> tuple[Source, int, int]:
        if self.check:
            self.check()
        return self.sound()[:3]


class Folder:
    """Files by relative name, with forward slashes. Subclasses give `names` and `open`."""

    #: `names` gives all that there are. Otherwise only `look` can tell what is there.
    listable = True

    def names(self, below: str = "") -> list[str]:
        """What is directly in the folder, or in its subfolder `below`. Folders end in a slash."""
        raise NotImplementedError

    def look(self, below: str, expected: Sequence[str]) -> list[str]:
        """As `names`, asking for each of the `expected` ones where there is no listing."""
        return self.names(below)

    def identity(self, name: str) -> Hashable:
        """What the names of one file have in common."""
        return name

    def links(self, below: str, avoided: str) -> Iterator[tuple[str, str, "Folder"]]:
        """The links to folders in `below`: the name of each, its target's name, and its target.

        Those that lead to the subfolder `avoided`, or to one that holds it, are omitted.
        """
        return iter(())

    def open(self, name: str) -> Source:
        """A file's bytes. Raises `FileNotFoundError` if there is no such file."""
        raise NotImplementedError

    def find(self, name: str) -> Source | None:
        """A file's bytes, if there is such a file."""
        try:
            return self.open(name)
        except OSError as error:
            if isinstance(error, FileNotFoundError) or error.errno in _NO_SUCH_FILE:
                return None
            raise

    def each(self, action: Callable[[str], T], names: Sequence[str]) -> Iterator[T]:
        """The result for each name, which a distant folder works out side by side."""
        return map(action, names)

    def spans(
        self, names: Sequence[str], adopt: Callable[[Source], Source]
    ) -> Iterator[Span | None]:
        """Where these files are. Each source that is opened for them is given to `adopt`."""
        for source in self.each(self.find, names):
            yield None if source is None else Span(adopt(source), 0, source.size)

    def check_in_place(self, name: str, source: Source) -> None:
        """Raise if a file that was opened has lost its name to another, where that can be seen."""

    def head(self, name: str, length: int) -> bytes:
        """A file's first bytes."""
        with closing(self.open(name)) as source:
            return source.read(0, min(length, source.size))


class LocalFolder(Folder):
    """A folder on this machine. Links to files are followed, and links to folders are not."""

    def __init__(self, path: str) -> None:
        self._path = absolute(path)

    def names(self, below: str = "") -> list[str]:
        with os.scandir(os.path.join(self._path, below)) as entries:
            return sorted(
                e.name + ("/" if e.is_dir(follow_symlinks=False) else "") for e in entries
            )

    def identity(self, name: str) -> Hashable:
        return os.path.realpath(os.path.join(self._path, name))

    def links(self, below: str, avoided: str) -> Iterator[tuple[str, str, Folder]]:
        paths = []
        with suppress(OSError), os.scandir(os.path.join(self._path, below)) as entries:
            paths = sorted(e.path for e in entries if e.is_symlink() and os.path.isdir(e.path))
        for path in paths:
            target, own = map(os.path.realpath, (path, os.path.join(self._path, avoided)))
            if not os.path.join(own, "").startswith(os.path.join(target, "")):
                yield os.path.basename(path), os.path.basename(target), LocalFolder(target)

    def check_in_place(self, name: str, source: Source) -> None:
        try:
            status = os.stat(os.path.join(self._path, name))
        except FileNotFoundError:
            raise changed() from None
        if isinstance(source, FileSource) and status.st_ino != source.stamp[2]:
            raise changed()

    def open(self, name: str) -> Source:
        parent = self._path
        for step in name.split("/")[:-1]:
            parent = os.path.join(parent, step)
            if os.path.islink(parent):
                raise _outside(name)
            if not os.path.isdir(parent):
                break
        path = os.path.join(self._path, name)
        # A held descriptor outlives its file's deletion or replacement, but there are few of them.
        limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 512
        hold = len(Descriptor.in_use) < min(limit // 4, _MOST_HELD_OPEN)
        source = FileSource(open_descriptor(path), path, hold=hold)
        if not source.size and os.path.islink(path) and os.path.isdir(path):
            raise UnsupportedError(f"{quote(name)} is a link to a folder; open it by its own path")
        return source
