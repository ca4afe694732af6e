"""Making output appear whole or not at all.

Everything is first written into a hidden staging folder on the destination's file system. One
rename then publishes it: of the file, of a new folder, or of the index of a folder that exists.
"""

import errno
import json
import os
import re
import shutil
import stat
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from .._base.errors import listing
from .._formats import huggingface
from .._io.folders import is_index
from .files import write_bytes

if sys.platform != "win32":
    import fcntl

# The files that a loader starts from, and those that it is then led to.
_ENTRY_POINT = re.compile(
    r"(model\.safetensors|pytorch_model\.bin)(\.index\.json)?|(__[0-9]+)?\.metadata"
)
_SHARD = re.compile(
    r"(\.pthrs-[0-9a-f]{16}-)?"
    r"((shard-[0-9]+-)?model-[0-9]+-of-[0-9]+\.safetensors"
    r"|pytorch_model-[0-9]+-of-[0-9]+\.bin|__[0-9]+_[0-9]+\.distcp)"
    r"|\.pthrs-[0-9a-f]{16}-__[0-9]+_[0-9]+"
)
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")

#: Gives an index's bytes, given the name that each shard has for now.
IndexContent = Callable[[Callable[[str], str]], bytes]


def _exists(path: str, what: str) -> FileExistsError:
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
        if not self.name or os.path.isdir(self._path):
            raise _error(errno.EISDIR, self._given, "; name a file, or pass a policy for a folder")
        if not os.path.isdir(self._parent):
            raise _error(errno.ENOENT, self._given)
        if os.path.exists(self._path) and not os.path.isfile(self._path):
            raise OSError(errno.EINVAL, "the destination is not a regular file", self._given)
        if os.path.lexists(self._path) and not self._overwrite:
            raise _exists(self._given, "the file exists")

    def stage(self, stack: ExitStack) -> str:
        return stack.enter_context(_staging(self._parent, self.name, self._given))

    def publish(self, staged: str) -> None:
        self.check()
        if self._overwrite:
            with suppress(OSError):  # a private file stays private
                os.chmod(staged, stat.S_IMODE(os.stat(self._path).st_mode))
            os.replace(staged, self._path)
        else:
            _link_or_move(staged, self._path)
        _sync_folder(self._parent)


class FolderDestination:
    """A folder of shards and their index, which may hold other files too."""

    def __init__(self, path: str, overwrite: bool, source: object) -> None:
        self._given, self._overwrite = path, overwrite
        self._path = os.path.realpath(path)
        self._is_source = (
            isinstance(source, str | os.PathLike) and os.path.realpath(source) == self._path
        )

    def check(self) -> None:
        if not os.path.lexists(self._path):
            return
        if not os.path.isdir(self._path):
            raise _error(errno.ENOTDIR, self._given, "; shards are written to a folder")
        if self._is_source and os.path.exists(os.path.join(self._path, "data.pkl")):
            # Its files would stay, and be read in place of the new ones.
            raise ValueError("an unzipped checkpoint cannot be rewritten in its own folder")
        if not self._overwrite and (earlier := self._weights()):
            raise _exists(self._given, f"the folder holds a checkpoint ({listing(earlier)})")

    def stage(self, stack: ExitStack) -> str:
        parent, name = os.path.split(self._path)
        # A folder that exists may be a mount point, or the only place that can be written.
        if os.path.isdir(self._path):
            parent = self._path
        os.makedirs(parent, exist_ok=True)
        return stack.enter_context(_staging(parent, name, self._given))

    def publish(
        self, staging: str, shards: Sequence[str], index: str, content: IndexContent
    ) -> None:
        """Put staged shards in place, with the index that `content` gives."""
        write_bytes(os.path.join(staging, index), content(str))
        if os.path.lexists(self._path):
            self._merge(staging, shards, index, content)
            return
        _sync_folder(staging)
        os.rename(staging, self._path)
        _sync_folder(os.path.dirname(self._path))

    def _merge(
        self, staging: str, shards: Sequence[str], index: str, content: IndexContent
    ) -> None:
        """Replace a folder's weights so that, at every step, the old or the new ones are whole.

        The new shards may need the old ones' names. So they come in under hidden names, with an
        index of those; then the old files go, and the shards and a final index take their place.
        """
        folder, prefix = self._path, f".pthrs-{os.urandom(8).hex()}-"

        def hide(name: str) -> str:
            # Loaders go by the other suffixes, but take this one for a sign of a broken save.
            return prefix + name.removesuffix(".distcp")

        interim = os.path.join(staging, hide(index))
        write_bytes(interim, content(hide))
        self.check()
        earlier = self._weights()
        hidden = [os.path.join(folder, hide(name)) for name in shards]
        try:
            for name, path in zip(shards, hidden, strict=True):
                os.rename(os.path.join(staging, name), path)
            _sync_folder(folder)
            os.replace(interim, os.path.join(folder, index))
        except BaseException:
            # An interrupt can arrive just after the index has been replaced.
            if os.path.exists(interim):
                _remove(hidden)
            raise
        _sync_folder(folder)
        _remove([os.path.join(folder, name) for name in earlier if name != index])
        for name, path in zip(shards, hidden, strict=True):
            _link_or_move(path, os.path.join(folder, name))
        _sync_folder(folder)
        os.replace(os.path.join(staging, index), os.path.join(folder, index))
        _sync_folder(folder)
        _remove(hidden)

    def _weights(self) -> list[str]:
        """The files of the checkpoint that is there now, those that loaders start from first."""
        with os.scandir(self._path) as entries:
            names = sorted(entry.name for entry in entries if not entry.is_dir())
        first = [name for name in names if _ENTRY_POINT.fullmatch(name)]
        # Under any other name, a file is known to be the folder's weights only by having been read.
        if self._is_source and not first:
            first = huggingface.candidates(names)
        listed = {
            shard
            for index in filter(is_index, first)
            for shard in _listed_shards(os.path.join(self._path, index))
        }
        rest = [name for name in names if _SHARD.fullmatch(name) or name in listed]
        return list(dict.fromkeys(first + rest))


def _listed_shards(index: str) -> list[str]:
    """The weight files that an index names. A damaged one names none."""
    if not os.path.isfile(index):
        return []
    try:
        with open(index, "rb") as file:
            names = json.load(file)["weight_map"].values()
        return [name for name in names if name.endswith(_WEIGHT_SUFFIXES)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []


def _remove(paths: Sequence[str]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            os.unlink(path)


def _link_or_move(source: str, path: str) -> None:
    """Give a file a name that is free, keeping its old one where the file system has links."""
    try:
        os.link(source, path)
    except FileExistsError:
        raise
    except OSError:
        os.rename(source, path)


def _sync_folder(path: str) -> None:
    # Windows and some network file systems cannot.
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _staging(parent: str, name: str, given: str) -> Iterator[str]:
    """A new hidden folder, locked for as long as this process lives, and removed afterwards."""
    prefix = f".pthrs-staging-{zlib.crc32(os.fsencode(name)):08x}-"
    _sweep(parent, prefix)
    path = os.path.join(parent, prefix + os.urandom(8).hex())
    try:
        os.mkdir(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, given) from None
    try:
        with _locked(path):
            yield path
    finally:
        # Renamed first, so that a task still running somewhere can add nothing more to it.
        with suppress(OSError):
            os.rename(path, path + "-done")
            path += "-done"
        shutil.rmtree(path, ignore_errors=True)


def _sweep(parent: str, prefix: str) -> None:
    """Remove what a killed process staged for the same destination."""
    with suppress(OSError):
        for name in os.listdir(parent):
            if name.startswith(prefix):
                with _locked(path := os.path.join(parent, name)) as abandoned:
                    if abandoned:
                        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _locked(folder: str) -> Iterator[bool]:
    """Try to lock a folder, and say whether that worked."""
    with ExitStack() as stack:
        held = False
        if sys.platform != "win32":
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held = True
        yield held
