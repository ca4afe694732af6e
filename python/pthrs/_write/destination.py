"""Where an output goes: a file or a folder on this machine, or a file object."""

import errno
import io
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any, Literal, Protocol, TypeAlias

from .._base.errors import UnsupportedError, printable
from .._io.folders import Folder, LocalFolder
from . import commit
from .commit import Change, Staging
from .files import NewFile, StreamFile

#: What every writer takes as its `destination`.
AnyDestination: TypeAlias = "str | os.PathLike[str] | IO[bytes]"
#: What is at a path. A link counts as a file unless it leads to a folder.
Kind: TypeAlias = Literal["file", "folder", "folder link", "special"]


class Stage(Protocol):
    """Takes an output's files, and shows none before the commit. Leaving its context tidies up."""

    def file(self, path: str, mode: int | None = None) -> NewFile:
        """Return the place to write one file."""

    def add_folder(self, path: str, mode: int | None) -> None: ...

    def add_link(self, path: str, target: str) -> None: ...

    def discard(self, path: str) -> None:
        """Forget a file that may have been written, in whole or in part."""

    def commit(self, decide: Callable[[], Change]) -> None:
        """Put the files in place, as `decide` says once no other writer can interfere."""


class Destination(ABC):
    """A folder, or one file in a folder. Paths are relative to that folder, with forward slashes.

    Attributes:
        label: The destination, fit for a message.
        file_name: The name of the file, or None if the output is the folder.
    """

    label: str
    file_name: str | None

    @property
    def is_folder(self) -> bool:
        return self.file_name is None

    @abstractmethod
    def folder(self) -> Folder | None:
        """Return the folder as it is now, or None if there is none."""

    @abstractmethod
    def kind(self, path: str) -> Kind | None:
        """Return what is at a path now, if anything."""

    @abstractmethod
    def relative(self, location: str) -> str | None:
        """Return the path that an absolute path or a URL has in the folder, if it is there.

        That of the folder itself is empty.
        """

    @abstractmethod
    def stage(self, change: Change) -> AbstractContextManager[Stage]:
        """Start an output that is expected to make this change."""

    @abstractmethod
    def full_path(self, path: str) -> Any:
        """Return a path as the caller would write it: a `Path`, or the text of a URL."""

    def stamp(self, path: str) -> tuple[int, ...] | None:
        """Return what tells a local file from a later one, starting with its size and time."""
        return None

    def temporary_folder(self) -> str | None:
        """Return a folder with room for the output, or None for the system's usual one."""
        return None

    def locked(self) -> AbstractContextManager[None]:
        """Keep other writers from the folder, having settled what a killed one left there."""
        return nullcontext()


def exists_error(path: object, what: str) -> FileExistsError:
    return FileExistsError(errno.EEXIST, f"{what}; pass overwrite=True to replace it", str(path))


class LocalDestination(Destination):
    """A path on this machine. A link to a file is replaced: in a cache, others share its target."""

    def __init__(self, path: str, *, is_folder: bool, overwrite: bool) -> None:
        self.label = printable(path)
        self._overwrite = overwrite
        self._given_folder = path if is_folder else os.path.dirname(path)
        self._folder = os.path.realpath(self._given_folder)
        self.file_name = None if is_folder else os.path.basename(path)
        if is_folder and os.path.lexists(self._folder) and not os.path.isdir(self._folder):
            advice = "it is not a folder, and shards are written to one"
            raise NotADirectoryError(errno.ENOTDIR, advice, path)
        if not is_folder and not os.path.isdir(self._folder):
            advice = f"there is no such folder to write {self.file_name!r} in; make it first"
            raise FileNotFoundError(errno.ENOENT, advice, self._given_folder)

    def folder(self) -> Folder | None:
        return LocalFolder(self._folder) if os.path.isdir(self._folder) else None

    def kind(self, path: str) -> Kind | None:
        full_path = os.path.join(self._folder, path)
        if not os.path.lexists(full_path):
            return None
        if os.path.isdir(full_path):
            return "folder link" if os.path.islink(full_path) else "folder"
        is_special = os.path.exists(full_path) and not os.path.isfile(full_path)
        return "special" if is_special else "file"

    def relative(self, location: str) -> str | None:
        # Folders and files are compared by identity, since some file systems ignore case.
        if self.file_name is not None:
            with suppress(OSError):
                status = os.lstat(os.path.join(self._folder, self.file_name))
                if any(os.path.samestat(status, get(location)) for get in (os.lstat, os.stat)):
                    return self.file_name
            return None
        parent, name = os.path.split(location)
        for path in (os.path.join(os.path.realpath(parent), name), os.path.realpath(location)):
            for ancestor in (Path(path), *Path(path).parents):
                with suppress(OSError):
                    if os.path.samefile(ancestor, self._folder):
                        return "/".join(Path(path).relative_to(ancestor).parts)
        return None

    def stage(self, change: Change) -> AbstractContextManager[Stage]:
        return Staging(
            self._folder,
            file_name=self.file_name,
            label=self._given_folder,
            overwrite=self._overwrite,
        )

    def full_path(self, path: str) -> Path:
        return Path(self._given_folder, path)

    def stamp(self, path: str) -> tuple[int, ...] | None:
        try:
            status = os.stat(os.path.join(self._folder, path))
        except OSError:
            return None
        is_file = stat.S_ISREG(status.st_mode)
        return (status.st_size, status.st_mtime_ns, status.st_ino) if is_file else None

    def temporary_folder(self) -> str:
        return commit.nearest_existing(self._folder)

    def locked(self) -> AbstractContextManager[None]:
        if self.is_folder and os.path.isdir(self._folder):
            return commit.locked(self._folder)
        return nullcontext()


class StreamDestination(Destination):
    """A binary file object. It is its own stage, so after a failure it holds a part of the file."""

    def __init__(self, stream: IO[bytes], label: str, *, is_folder: bool) -> None:
        if isinstance(stream, io.TextIOBase):
            raise TypeError("the destination is open in text mode; open it with 'wb'")
        if is_folder:
            raise ValueError("a file object holds one file; write a folder to a path or a URL")
        self.label = label
        self.file_name = "stream"
        self._stream = stream
        is_seekable = hasattr(stream, "seekable") and stream.seekable()
        self._start = stream.tell() if is_seekable else None

    def folder(self) -> None:
        return None

    def kind(self, path: str) -> None:
        return None

    def relative(self, location: str) -> str | None:
        try:
            is_source = os.path.samestat(os.fstat(self._stream.fileno()), os.stat(location))
        except (AttributeError, OSError, ValueError):
            return None
        if is_source:
            raise ValueError("the destination is the source's own file; give its path instead")
        return None

    def stage(self, change: Change) -> AbstractContextManager[Stage]:
        return nullcontext(self)

    def full_path(self, path: str) -> None:
        return None

    def file(self, path: str, mode: int | None = None) -> NewFile:
        return StreamFile(self._stream)

    def add_folder(self, path: str, mode: int | None) -> None:
        raise NotImplementedError

    def add_link(self, path: str, target: str) -> None:
        raise NotImplementedError

    def discard(self, path: str) -> None:
        if self._start is None:
            raise UnsupportedError(
                "a tensor is damaged or too large for its dtype, so the file has to start again, "
                "and the destination cannot seek; write to a path"
            )
        self._stream.seek(self._start)
        self._stream.truncate()

    def commit(self, decide: Callable[[], Change]) -> None:
        if hasattr(self._stream, "flush"):
            self._stream.flush()
