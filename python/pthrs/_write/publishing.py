"""Making output appear whole or not at all.

Everything is first written into a hidden staging folder on the destination's file system. One
rename then publishes it: of the file, of a new folder, or of the index of a folder that exists.
"""

import errno
import os
import shutil
import stat
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import NamedTuple, TypeAlias

from .._base.errors import listing, printable, quote
from . import succession
from .files import sync_folder, write_bytes
from .guards import exclusive, remove, staging, uninterrupted
from .naming import Stem, earlier_weights, hidden, is_hidden

_Step: TypeAlias = Callable[[], object]


class Index(NamedTuple):
    name: str
    #: Gives its bytes, given the name that each shard has for now.
    content: Callable[[Callable[[str], str]], bytes]


def _entries(paths: Sequence[str]) -> set[str]:
    """Each path with its folder's links resolved, and with its own resolved too."""
    own = (os.path.join(os.path.realpath(folder), n) for folder, n in map(os.path.split, paths))
    return {*own, *map(os.path.realpath, paths)}


def exists_error(path: str, what: str) -> FileExistsError:
    return FileExistsError(errno.EEXIST, f"{what}; pass overwrite=True to replace it", path)


def _error(number: int, path: str, advice: str = "") -> OSError:
    return OSError(number, os.strerror(number) + advice, path)


class FileDestination:
    """One file. A link is replaced, not written through: in a cache, others share its target."""

    def __init__(self, path: str, overwrite: bool) -> None:
        self._given, self._overwrite = path, overwrite
        parent, self.name = os.path.split(path)
        self._parent = os.path.realpath(parent)
        self._path = os.path.join(self._parent, self.name)

    def check(self) -> None:
        if os.path.isdir(self._path):
            advice = f"; name a file, or to write into the folder add {os.sep} or pass a policy"
            raise _error(errno.EISDIR, self._given, advice)
        if not os.path.isdir(self._parent):
            raise _error(errno.ENOENT, self._given)
        if os.path.exists(self._path) and not os.path.isfile(self._path):
            raise OSError(errno.EINVAL, "the destination is not a regular file", self._given)
        if os.path.lexists(self._path) and not self._overwrite:
            raise exists_error(self._given, "the file exists")

    def replaces(self, read: Sequence[str]) -> bool:
        """Whether it is one of these files."""
        return self._path in _entries(read)

    def stage(self, stack: ExitStack) -> str:
        return stack.enter_context(staging(self._parent, self.name, self._given))

    def publish(self, staged: str) -> None:
        self.check()
        if self._overwrite:
            with suppress(OSError):  # a private file stays private
                os.chmod(staged, stat.S_IMODE(os.stat(self._path).st_mode))
            os.replace(staged, self._path)
        else:
            _link(staged, self._path, os.rename)
        sync_folder(self._parent)


class FolderDestination:
    """A folder of shards and their index, which may hold other files too.

    Attributes:
        stem: That of the files to write, and so of those to replace.
    """

    def __init__(self, path: str, overwrite: bool, source: str | None, distributed: bool) -> None:
        self._given, self._overwrite, self._distributed = path, overwrite, distributed
        self._path = os.path.realpath(path)
        self._is_source = source is not None and os.path.realpath(source) == self._path
        self._read: list[str] = []
        self._kept_stem = False
        self.stem = Stem()

    def check(self) -> None:
        if not os.path.lexists(self._path):
            return
        if not os.path.isdir(self._path):
            raise _error(errno.ENOTDIR, self._given, "; shards are written to a folder")
        if not self._overwrite and (earlier := self._weights()):
            raise exists_error(self._given, f"the folder holds a checkpoint ({listing(earlier)})")

    def steady(self) -> AbstractContextManager[None]:
        """If it is the source too, keep other writers from it, so that it opens as one save."""
        in_place = self._is_source and self._overwrite and os.path.isdir(self._path)
        return exclusive(self._path) if in_place else nullcontext()

    def keep_stem(self, read: Sequence[str]) -> None:
        """If these are the folder's own weights. Another model must not take an adapter's place."""
        if self._overwrite and (stem := Stem.of(self._here(read))):
            self.stem = stem if stem == succession.own_stem(self._path) else self.stem

    def succeed(self, read: Sequence[str], plain: bool, unzipped: bool) -> None:
        """Take the place and the stem of those that lie here, of the files read from a folder.

        Without `overwrite`, only a source given as a `plain` path is in the way.
        """
        here = self._here(read)
        if not here or not (plain or (self._overwrite and not unzipped)):
            return
        if unzipped:
            # Nothing tells its records from the other files there.
            raise ValueError(
                "ranks' files, or an unzipped checkpoint, cannot be rewritten in their own folder; "
                "write to another path"
            )
        self._read = here
        if stem := Stem.of(here):
            self.stem, self._kept_stem = stem, True
        self.check()

    def _here(self, paths: Sequence[str]) -> list[str]:
        places = map(os.path.split, paths)
        return [name for folder, name in places if os.path.realpath(folder) == self._path]

    def unread(self, read: Sequence[str], member: bool) -> list[str]:
        """If those read are its own, the other weights that would go. Refuses a folder's rivals."""
        if not (self.replaces(read) or (Stem.of(self._here(read)) and self._overwrite)):
            return []
        here, going = self._here(list(_entries(read))), self._weights()
        names = succession.unread(self._path, going, here)
        # Hidden shards show that an overwrite was stopped while it was removing these.
        settled = any(map(is_hidden, going)) or (self._configured() in here and not member)
        if self._read and not settled and succession.rivals(names, here, self.stem):
            raise ValueError(
                f"{printable(self._given)}: converting it in place would delete weights that were "
                f"not read ({listing(names)}); move those away, or write to another path"
            )
        return names

    def doubts(self, new: Sequence[str]) -> list[str]:
        """Why the folder would not load as these files, the last of which loaders start from."""
        if not os.path.isdir(self._path):
            return []
        found = []
        if (name := self._configured()) and name != new[-1]:
            stays = not self._overwrite and os.path.lexists(os.path.join(self._path, name))
            fate = "will be read in place of the new weights" if stays else "will not be there"
            found.append(
                f"config.json has transformers_weights {quote(name)}, which {fate}; remove that key"
            )
        # A variant or an adapter that keeps its name is read as it was before.
        if name or not self._kept_stem or new[-1].endswith(".metadata"):
            found += filter(None, [succession.overshadowed(self._path, self._weights(), new)])
        return found

    def _configured(self) -> str | None:
        """The weights that the config names, unless a variant or the like is all that changes."""
        name = succession.configured(self._path)
        apart = self._kept_stem and self.stem not in (Stem(), Stem.of([name or ""]))
        return None if apart else name

    def replaces(self, read: Sequence[str]) -> bool:
        """Whether any of these files is among those to be replaced."""
        earlier = self._weights() if self._overwrite and os.path.isdir(self._path) else []
        paths = [os.path.join(self._path, name) for name in earlier]
        return bool(paths) and not _entries(read).isdisjoint(paths)

    def stage(self, stack: ExitStack) -> str:
        # A folder that exists may be a mount point, or the only place that can be written. Those
        # that do not are made only on publishing, so that a failure leaves none.
        nearest = self._path
        while not os.path.lexists(nearest) and nearest != os.path.dirname(nearest):
            nearest = os.path.dirname(nearest)
        return stack.enter_context(staging(nearest, os.path.basename(self._path), self._given))

    def publish(self, staged: str, shards: Sequence[str], index: Index | None) -> None:
        """Put staged shards in place with their index, or one file without."""
        if index:
            write_bytes(os.path.join(staged, index.name), index.content(str))
        if not os.path.lexists(self._path) and self.create(staged):
            return
        with exclusive(self._path), uninterrupted():
            self.check()
            if index:
                self._merge(staged, shards, index)
            else:
                self._switch(os.path.join(staged, shards[0]), shards[0], [], [])

    def create(self, staged: str) -> bool:
        """Make the staging folder the destination, unless another process has just made that."""
        sync_folder(staged)
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        try:
            os.rename(staged, self._path)
        except OSError:
            if not os.path.isdir(self._path):
                raise
            return False
        sync_folder(os.path.dirname(self._path))
        return True

    def _merge(self, staged: str, shards: Sequence[str], index: Index) -> None:
        """Replace a folder's weights so that, at every step, the old or the new ones are whole.

        The new shards may need the old ones' names. So they come in under hidden names, with an
        index of those; then the old files go, and the shards and a final index take their place.
        """
        hide, here = partial(hidden, token=os.urandom(8).hex()), partial(os.path.join, self._path)
        write_bytes(interim := os.path.join(staged, hide(index.name)), index.content(hide))
        moves = [(os.path.join(staged, name), here(hide(name))) for name in shards]
        # Without links, only a copy keeps the interim index true, which is worth it for weights
        # that have taken the place of others.
        otherwise = _copy if self._weights() else os.rename
        sync = partial(sync_folder, self._path)
        steps = [partial(_link, here(hide(name)), here(name), otherwise) for name in shards]
        steps += sync, partial(os.replace, os.path.join(staged, index.name), here(index.name)), sync
        steps += (partial(remove, path) for _, path in moves)
        self._switch(interim, index.name, moves, steps)

    def _switch(
        self,
        staged: str,
        name: str,
        moves: Sequence[tuple[str, str]],
        afterwards: Sequence[_Step],
    ) -> None:
        """Make the `moves`, put in place the file that loaders start from, and remove the old.

        A failure before that file is in place undoes the moves. After it, the rest is still done.
        """
        earlier = [os.path.join(self._path, old) for old in self._weights() if old != name]
        sync = partial(sync_folder, self._path)
        steps = deque[_Step]([sync, *(partial(remove, old) for old in earlier), sync, *afterwards])
        try:
            for source, path in moves:
                os.rename(source, path)
            sync()
            os.replace(staged, os.path.join(self._path, name))
            _take(steps)
        except BaseException:
            if os.path.exists(staged):
                steps = deque(partial(remove, path) for _, path in moves)
            with suppress(OSError):
                _take(steps)
            raise

    def _weights(self) -> list[str]:
        """The files of the checkpoint that is there now, in the order in which to remove them."""
        distributed = self._distributed or self.stem == Stem()
        configured = self._configured() if self._overwrite else None
        return earlier_weights(self._path, self.stem, self._read, distributed, configured)


def _take(steps: deque[_Step]) -> None:
    """Take steps in turn, leaving one that fails to be tried again."""
    while steps:
        steps[0]()
        steps.popleft()


def _link(source: str, path: str, otherwise: Callable[[str, str], None]) -> None:
    """Give a file a second name that is free, where the file system has links."""
    try:
        os.link(source, path)
    except FileExistsError:
        raise
    except OSError:
        otherwise(source, path)


def _copy(source: str, path: str) -> None:
    shutil.copyfile(source, path)
    with open(path, "r+b") as file:
        os.fsync(file.fileno())
