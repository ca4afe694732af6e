"""Files and folders on any fsspec file system."""

import asyncio
import os
import re
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from functools import partial
from typing import IO, Any, TypeVar
from urllib.parse import unquote

from ..._base.cancellation import POLL_SECONDS, cancelling_events, raise_if_cancelled
from ..._base.extras import require
from ..sources import Source, changed, from_path, spool
from .source import LARGEST_REQUEST, Chunks, RemoteSource
from .store import Store
from .urls import guarded, redacted

T = TypeVar("T")

# What S3, GCS, Azure, Hugging Face, SFTP, FTP and memory call a file's version.
_VERSION_FIELDS = (
    "ETag", "etag", "generation", "blob_id", "LastModified", "mtime", "modify", "created"
)  # fmt: skip

# Only these are used from several threads: each call is a request or a copy of its own. Many
# others share a cursor or a connection, and would mix up the answers.
_OBJECT_STORES = ("s3fs", "gcsfs", "adlfs")
_IN_PROCESS = ("fsspec.implementations.local", "fsspec.implementations.memory")

# An archive's member may be inflated from its start for each range, and a cache fills reliably
# only when a file is opened.
_READ_WHOLE = re.compile(
    r"(\A|::)(zip|tar|libarchive|simplecache|filecache|blockcache|cached)(::|://)"
)


# A child that collected its parent's session would unregister sockets from the selector that the
# two processes share, and the parent's next request would hang. So a child keeps them for good.
_in_use: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_inherited: list[list[Any]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _inherited.append([ref() for ref in _in_use.valuerefs()]),
        after_in_parent=lambda: _inherited and _inherited.pop(),
    )

# A lock for each process: one inherited through fork may be held by a thread that is gone.
_locks: dict[int, threading.RLock] = {}


def fsspec(module: str = "") -> Any:
    return require(f"fsspec.{module}".rstrip("."), extra="remote", purpose="reading a URL")


def _await(loop: Any, coroutine: Callable[[], Any]) -> Any:
    """Return its result from fsspec's event loop, unless this thread's work is cancelled."""
    if not cancelling_events() or loop is None:
        return fsspec("asyn").sync(loop, coroutine)
    future = asyncio.run_coroutine_threadsafe(coroutine(), loop)
    try:
        while not wait([future], POLL_SECONDS).done:
            raise_if_cancelled()
        return future.result()
    finally:
        future.cancel()


def shared_lock() -> threading.RLock:
    """Return the lock for every file system that is not known to be safe for threads.

    It is one for all, since fsspec shares instances, and even open files, between URLs.
    """
    return _locks.setdefault(os.getpid(), threading.RLock())


class PerProcess:
    """A file system, made anew in each process since fsspec's do not survive a fork."""

    def __init__(self, url: str, connect: Callable[[], Any]) -> None:
        self._url = url
        self._connect = connect
        self._by_process: dict[int, Any] = {}

    def __call__(self) -> Any:
        process = os.getpid()
        if (system := self._by_process.get(process)) is None:
            loops = fsspec("asyn")
            # Older releases leave a child with the parent's event loop, which nothing runs.
            if loops.iothread[0] is not None and not loops.iothread[0].is_alive():
                loops.reset_lock()
            system = self._by_process.setdefault(process, guarded(self._url, self._connect))
            _in_use[id(system)] = system
        return system

    def drop(self) -> None:
        """Connect again for the next use."""
        self._by_process.pop(os.getpid(), None)


def version_of(info: Mapping[str, Any]) -> str | None:
    """Return the mark for a file's content among what fsspec tells of it, if any."""
    return next((str(info[field]) for field in _VERSION_FIELDS if info.get(field)), None)


def chunks_of(file: IO[bytes]) -> Chunks:
    while chunk := file.read(LARGEST_REQUEST):
        yield chunk


def _local_path(path: str, url: str) -> str:
    """fsspec takes a `file://` URL for a path, so it is decoded only if there is no such file."""
    if os.path.lexists(path):
        return path
    url = re.sub(r"(?i)\A(\w+://)localhost/", r"\1/", url)
    return str(fsspec().core.strip_protocol(unquote(url, errors="surrogateescape")))


class FileSystem(Store):
    """Unless the file system is known to be safe for threads, its calls take turns."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        def connect() -> Any:
            system, path = locate(url, **options)
            paths.append(path)
            return system

        paths: list[str] = []
        self.url = url
        locate = fsspec().core.url_to_fs
        self.system = PerProcess(url, connect)
        with shared_lock():
            module = type(self.system()).__module__
            self.path = paths[0]
        self._is_object_store = module.partition(".")[0] in _OBJECT_STORES
        self.concurrent = "::" not in url and (self._is_object_store or module in _IN_PROCESS)
        self._reads_whole_files = _READ_WHOLE.search(url) is not None
        if (
            "::" not in url
            and not self._reads_whole_files
            and getattr(self.system(), "local_file", False)
        ):
            self.local = True
            self.path = _local_path(self.path, url)
        if not self.concurrent:
            server = url if "::" in url else "/".join(url.split("/")[:3])
            self.place = f"{server}{options.get('host', '')}{options.get('fo', '')}"

    def call(self, action: Callable[[Any], T]) -> T:
        """Return `action` of the fsspec file system, under the lock if it needs that."""
        if self.concurrent:
            return guarded(self.url, partial(action, self.system()))
        with shared_lock():
            raise_if_cancelled()
            try:
                return guarded(self.url, partial(action, self.system()))
            except FileNotFoundError:
                raise
            except BaseException:
                # The rest of this call's answer could be taken for the next one's.
                self.system.drop()
                raise

    def _ask(self, path: str, question: Callable[[Any], T]) -> T:
        """Make a call that must not be answered from the listings that fsspec remembers."""

        def afresh(system: Any) -> T:
            system.invalidate_cache(path)
            system.invalidate_cache(self.split(path)[0])
            return question(system)

        return self.call(afresh)

    def info(self, path: str) -> dict[str, Any]:
        return self._ask(path, lambda system: dict(system.info(path)))

    def names(self, path: str) -> list[str]:
        path = path.rstrip("/") or path
        entries = self._ask(path, lambda system: list(system.ls(path, detail=True)))
        names = {
            name.rpartition("/")[2] + ("/" if entry["type"] == "directory" else "")
            for entry in entries
            # An object store may list a placeholder for the folder itself, or for one in it.
            if (name := entry["name"].rstrip("/")) != path.rstrip("/")
        }
        return sorted(name for name in names if f"{name}/" not in names)

    def open(self, path: str) -> Source:
        info = self.info(path)
        # Some tools mark a folder with an empty object of its name.
        if info["type"] == "directory" or (
            self._is_object_store and info.get("size") == 0 and self.names(path)
        ):
            raise IsADirectoryError(f"{redacted(self.url)}: it is a folder")
        source = self._file(path, info)
        source.opener = partial(self.open, path)
        return source

    def _file(self, path: str, info: Mapping[str, Any]) -> Source:
        if self.local:
            return from_path(path)
        if info.get("size") is not None and not self._reads_whole_files:
            return _StoredFile(self, path, info)

        def download(system: Any) -> Source:
            with system.open(path, "rb") as file:
                return spool(chunks_of(file))

        source = self.call(download)
        source.version = version_of(info)
        return source


def _read(path: str, start: int, end: int, system: Any) -> bytes:
    if type(system).__module__.partition(".")[0] in _OBJECT_STORES:
        # By keyword: s3fs takes a version as its second argument.
        return bytes(_await(system.loop, partial(system._cat_file, path, start=start, end=end)))
    if system.async_impl or type(system).cat_file is not fsspec().AbstractFileSystem.cat_file:
        return bytes(system.cat_file(path, start=start, end=end))
    with system.open(path, "rb") as file:
        # What it would read ahead is lost when it closes.
        if type(getattr(file, "cache", None)) is fsspec().caching.ReadAheadCache:
            file.cache.blocksize = 0
        file.seek(start)
        return bytes(file.read(end - start))


class _PiecewiseSource(RemoteSource):
    """A file whose ranges each arrive all at once. Subclasses give `_piece` and `_revalidate`."""

    def __init__(self, url: str, info: Mapping[str, Any]) -> None:
        super().__init__(int(info["size"]), version_of(info))
        self._url = url

    def _piece(self, start: int, end: int) -> bytes:
        raise NotImplementedError

    def _fetch(self, start: int, end: int) -> Chunks:
        for at in range(start, end, LARGEST_REQUEST):
            length = min(LARGEST_REQUEST, end - at)
            try:
                data = self._piece(at, at + length)
            except OSError:
                self._revalidate()
                raise
            if len(data) != length:
                self._revalidate()
                url = redacted(self._url)
                raise OSError(f"{url}: asked for {length} bytes, but got {len(data)}")
            yield data


class _StoredFile(_PiecewiseSource):
    def __init__(self, store: FileSystem, path: str, info: Mapping[str, Any]) -> None:
        super().__init__(store.url, info)
        self._store = store
        self._path = path
        self.tuning = self.tuning._replace(serial=not store.concurrent)

    def _piece(self, start: int, end: int) -> bytes:
        return self._store.call(partial(_read, self._path, start, end))

    def _revalidate(self) -> None:
        info = self._store.info(self._path)
        if (info.get("size"), version_of(info)) != (self.size, self.version):
            raise changed()
