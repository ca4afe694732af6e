"""Folders of files, wherever they are."""

from __future__ import annotations

import os
from typing import Protocol

from ._sources import FileSource, Source, open_descriptor

# A held descriptor outlives its file's deletion or replacement, but processes get few of them.
_MOST_HELD_OPEN = 64


class Folder(Protocol):
    """Files by relative name, with forward slashes."""

    def names(self, below: str = "") -> list[str]:
        """What is directly in the folder, or in its subfolder `below`. Folders end in a slash."""

    def open(self, name: str) -> Source:
        """A file's bytes. Raises `FileNotFoundError` if there is no such file."""


class LocalFolder:
    """A folder on this machine. Links to files are followed, and links to folders are not."""

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        self._opened = 0

    def names(self, below: str = "") -> list[str]:
        with os.scandir(os.path.join(self._path, below)) as entries:
            return sorted(
                e.name + ("/" if e.is_dir(follow_symlinks=False) else "") for e in entries
            )

    def open(self, name: str) -> Source:
        path = os.path.join(self._path, name)
        self._opened += 1
        reopen = path if self._opened > _MOST_HELD_OPEN else None
        return FileSource(open_descriptor(path), reopen=reopen)
