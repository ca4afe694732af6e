"""Putting a staged model folder in place.

A new folder appears with one rename. In one that exists, each model's weights are switched as
`convert` switches them, so that at every step the old or the new ones are whole.
"""

import errno
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from ..._base.errors import listing, printable, warn
from ..._formats.weight_names import own_form
from ..files import sync_folder, write_bytes
from ..guards import remove, uninterrupted
from ..naming import Stem, earlier_weights
from ..publishing import FolderDestination, Index, exists_error


class Staged(NamedTuple):
    """New weights in the subfolder `below`, and the source's files that they stand for."""

    below: str
    stem: Stem
    shards: Sequence[str]
    shard_index: Index | None
    old: Collection[str]

    def paths(self) -> list[str]:
        names = [*self.shards, self.shard_index.name] if self.shard_index else self.shards
        return [self.below + name for name in names]


class _OneStem(FolderDestination):
    """A folder in which only the files of one stem, and the `old` ones, are to be replaced."""

    def __init__(self, path: str, overwrite: bool, stem: Stem, old: Sequence[str]) -> None:
        super().__init__(path, overwrite, None, False)
        self.stem, self._read = stem, list(old)

    def _weights(self) -> list[str]:
        return earlier_weights(self._path, self.stem, self._read, False, None)


class Destination:
    """Where a model folder goes. Paths are relative to it."""

    def __init__(self, path: str, overwrite: bool, source: str | None) -> None:
        self._given, self._path, self._overwrite = path, os.path.realpath(path), overwrite
        self._top = FolderDestination(path, True, None, False)
        self.in_place = source == self._path
        self._top.check()
        if self.in_place and not overwrite:
            raise exists_error(path, "the destination is the source")

    def stage(self, stack: ExitStack) -> str:
        """The folder in which to build it. What is not published goes with the stack."""
        self._staging = self._top.stage(stack)
        stack.enter_context(self._naming())
        return self._staging

    @contextmanager
    def _naming(self) -> Iterator[None]:
        """Have an error about a staged file name the path that the caller knows."""
        try:
            yield
        except OSError as error:
            if isinstance(error.filename, str) and error.filename.startswith(self._staging):
                error.filename = self._known(os.path.relpath(error.filename, self._staging))
            raise

    def _known(self, path: str) -> str:
        return os.path.join(self._given, path)

    def _place(self, weights: Staged) -> _OneStem:
        old = list(weights.old) if self.in_place else []
        return _OneStem(self._known(weights.below), self._overwrite, weights.stem, old)

    def check(
        self, folders: Collection[str], weights: Sequence[Staged], others: Sequence[str]
    ) -> None:
        """Raise now for whatever would stop the publishing half-way."""
        if not os.path.isdir(self._path):
            return
        paths = [*others, *(path for each in weights for path in each.paths())]
        for below in folders:
            path = os.path.join(self._path, below).rstrip("/") or "/"
            # A link may lead to a folder that other models share.
            if os.path.islink(path) or (os.path.lexists(path) and not os.path.isdir(path)):
                why = "it is in the way of a folder; move it away"
                raise FileExistsError(errno.EEXIST, why, self._known(below))
        for path in dict.fromkeys(self._known(os.path.dirname(path)) for path in paths):
            if os.path.isdir(path) and not os.access(path, os.W_OK | os.X_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        for each in weights:
            self._place(each).check()
        for path in map(self._known, paths):
            if os.path.isdir(path) and not os.path.islink(path):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
            if os.path.lexists(path) and not self._overwrite:
                raise exists_error(path, "the file exists")

    def replaced(self, weights: Staged) -> list[str]:
        """The names of the files there that will make way for these weights."""
        there = os.path.isdir(self._known(weights.below))
        return self._place(weights)._weights() if there else []

    def warn_of_strangers(self, folders: Collection[str], weights: Sequence[Staged]) -> None:
        """Name the weights that will stay there though they are not the source's."""
        going = {each.below + name for each in weights for name in self.replaced(each)}
        there = (below for below in folders if os.path.isdir(self._known(below)))
        paths = (below + name for below in there for name in sorted(os.listdir(self._known(below))))
        if found := [p for p in paths if p not in going and own_form(os.path.basename(p))]:
            warn(
                f"{printable(self._given)}: it also holds {listing(found)}, which a library may "
                "load with the new weights or in their place; move that away"
            )

    def publish(
        self,
        folders: Collection[str],
        weights: Sequence[Staged],
        others: Sequence[str],
        dropped: Sequence[str],
    ) -> None:
        """Put all that was staged in place. In the source itself, remove what was `dropped`."""
        if not os.path.lexists(self._path) and self._create(folders, weights):
            return
        with uninterrupted():
            self.check(folders, weights, others)
            for below in folders:
                with suppress(FileExistsError):
                    os.mkdir(self._known(below))
            # Weights come last to a new place, so that they never lack the files beside them. In
            # their own, a config must not speak of them before they are there.
            self._move(() if self.in_place else others)
            for each in weights:
                self._switch(each)
            if self.in_place:
                self._move(others)
                for path in map(self._known, sorted(dropped, reverse=True)):
                    with suppress(FileNotFoundError):
                        shutil.rmtree(path) if path.endswith("/") else os.unlink(path)
            for below in folders:
                sync_folder(self._known(below))

    def _create(self, folders: Collection[str], weights: Sequence[Staged]) -> bool:
        indexes = {
            os.path.join(
                self._staging, each.below, each.shard_index.name
            ): each.shard_index.content(str)
            for each in weights
            if each.shard_index
        }
        for path, content in indexes.items():
            write_bytes(path, content)
        for below in folders:
            sync_folder(os.path.join(self._staging, below))
        if self._top.create(self._staging):
            return True
        for path in indexes:
            remove(path)
        return False

    def _move(self, paths: Sequence[str]) -> None:
        for path in paths:
            os.replace(os.path.join(self._staging, path), self._known(path))

    def _switch(self, weights: Staged) -> None:
        staged = os.path.join(self._staging, weights.below)
        self._place(weights).publish(staged, weights.shards, weights.shard_index)
        # An index may name files in a subfolder.
        for name in weights.old if self.in_place else ():
            if "/" in name:
                remove(self._known(weights.below + name))
