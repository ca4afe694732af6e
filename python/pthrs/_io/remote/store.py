"""Files and folders on any fsspec file system."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from ..._base.extras import require
from ..folders import Folder
from ..sources import Source, changed, spool
from .source import MOST_REQUESTS, Chunks, RemoteSource
from .urls import guarded, redacted

T = TypeVar("T")

# fsspec returns a range all at once, so this much is in memory for each request under way.
_LARGEST_REQUEST = 8 << 20
# What the file systems for S3, GCS, Azure, Hugging Face, SFTP and memory call a file's version.
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "LastModified", "mtime", "created")

# A child that collected its parent's session would unregister sockets from the selector that the
# two processes share, and the parent's next request would hang. So a child keeps them for good.
_in_use: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_inherited: list[list[Any]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _inherited.append([ref() for ref in _in_use.valuerefs()]),
        after_in_parent=lambda: _inherited and _inherited.pop(),
    )


def fsspec() -> Any:
    return require("fsspec", extra="remote", purpose="reading a URL")


class Connection:
    """A file system, made anew in each process since fsspec's do not survive a fork."""

    def __init__(self, url: str, connect: Callable[[], Any]) -> None:
        self._url, self._connect = url, connect
        self._by_process: dict[int, Any] = {}

    def __call__(self) -> Any:
        process = os.getpid()
        if process not in self._by_process:
            loops = require("fsspec.asyn", extra="remote", purpose="reading a URL")
            # Older releases leave a child with the parent's event loop, which nothing runs.
            if loops.iothread[0] is not None and not loops.iothread[0].is_alive():
                loops.reset_lock()
            system = guarded(self._url, self._connect)
            self._by_process[process] = _in_use[id(system)] = system
        return self._by_process[process]


def in_parallel(action: Callable[[str], T], names: Sequence[str]) -> list[T]:
    pool = ThreadPoolExecutor(MOST_REQUESTS, "pthrs-open")
    try:
        return list(pool.map(action, names))
    finally:
        pool.shutdown(cancel_futures=True)


class RemoteFolder(Folder):
    def find_all(self, names: Sequence[str]) -> Iterator[Source | None]:
        return iter(in_parallel(self.find, names))


class Store:
    """The file system of a URL, and the path there that the URL stands for."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        locate = partial(fsspec().core.url_to_fs, url, **options)
        self.url, self.system = url, Connection(url, lambda: locate()[0])
        self._options = options
        self.system()
        self.path: str = guarded(url, locate)[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.url, self._options)

    def call(self, action: Callable[[Any], T]) -> T:
        return guarded(self.url, partial(action, self.system()))

    def afresh(self, path: str, action: Callable[[Any], T]) -> T:
        """A call that must not be answered from the listings that fsspec remembers."""
        self.call(lambda system: system.invalidate_cache(path))
        return self.call(action)

    def info(self, path: str) -> dict[str, Any]:
        return self.afresh(path, lambda system: dict(system.info(path)))

    def open(self, path: str, info: Mapping[str, Any] | None = None) -> Source:
        info = info or self.info(path)
        if info.get("size") is not None:
            return _StoredFile(self, path, info)

        def download(system: Any) -> Source:
            with system.open(path, "rb") as file:
                return spool(iter(lambda: file.read(_LARGEST_REQUEST), b""))

        return self.call(download)


def _version(info: Mapping[str, Any]) -> str | None:
    return next((str(info[field]) for field in _VERSION_FIELDS if info.get(field)), None)


class _StoredFile(RemoteSource):
    def __init__(self, store: Store, path: str, info: Mapping[str, Any]) -> None:
        super().__init__(int(info["size"]), _version(info))
        self._store, self._path, self.opener = store, path, partial(store.open, path)

    def _fetch(self, start: int, end: int) -> Chunks:
        for at in range(start, end, _LARGEST_REQUEST):
            yield self._range(at, min(at + _LARGEST_REQUEST, end))

    def _range(self, start: int, end: int) -> bytes:
        try:
            # By keyword: s3fs takes a version as its second argument.
            data = self._store.call(lambda fs: fs.cat_file(self._path, start=start, end=end))
        except OSError:
            self._revalidate()
            raise
        if len(data) != end - start:
            self._revalidate()
            raise OSError(
                f"{redacted(self._store.url)}: asked for {end - start} bytes, but got {len(data)}"
            )
        return bytes(data)

    def _revalidate(self) -> None:
        info = self._store.info(self._path)
        if (info.get("size"), _version(info)) != (self.size, self.version):
            raise changed()


class StoredFolder(RemoteFolder):
    """A folder on a file system that can list it."""

    def __init__(self, store: Store, path: str) -> None:
        self._store, self._prefix = store, path and path.rstrip("/") + "/"

    def names(self, below: str = "") -> list[str]:
        path = (self._prefix + below).rstrip("/")
        entries = self._store.afresh(path, lambda system: system.ls(path, detail=True))
        return sorted(
            name.rpartition("/")[2] + "/" * (entry["type"] == "directory")
            for entry in entries
            # An object store may list a placeholder for the folder itself.
            if (name := entry["name"].rstrip("/")) != path
        )

    def open(self, name: str) -> Source:
        info = self._store.info(self._prefix + name)
        if info["type"] == "directory":
            raise FileNotFoundError(f"{redacted(self._store.url)}: {name!r} is a folder")
        return self._store.open(self._prefix + name, info)
