"""Files and folders on any fsspec file system."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, Any, TypeVar
from urllib.parse import unquote

from ..sources import Source, changed, from_path, spool
from .connection import Connection, awaited, fsspec, turn
from .lanes import check_wanted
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


def version_of(info: Mapping[str, Any]) -> str | None:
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
        self.url, locate = url, fsspec().core.url_to_fs
        self.system = Connection(url, connect)
        with turn():
            module, self.path = type(self.system()).__module__, paths[0]
        self._objects = module.partition(".")[0] in _OBJECT_STORES
        self.concurrent = "::" not in url and (self._objects or module in _IN_PROCESS)
        self._whole = _READ_WHOLE.search(url) is not None
        if "::" not in url and not self._whole and getattr(self.system(), "local_file", False):
            self.local, self.path = True, _local_path(self.path, url)
        if not self.concurrent:
            server = url if "::" in url else "/".join(url.split("/")[:3])
            self.place = f"{server}{options.get('host', '')}{options.get('fo', '')}"

    def call(self, action: Callable[[Any], T]) -> T:
        if self.concurrent:
            return guarded(self.url, partial(action, self.system()))
        with turn():
            check_wanted()
            try:
                return guarded(self.url, partial(action, self.system()))
            except FileNotFoundError:
                raise
            except BaseException:
                # The rest of this call's answer could be taken for the next one's.
                self.system.drop()
                raise

    def _ask(self, path: str, question: Callable[[Any], T]) -> T:
        """A call that must not be answered from the listings that fsspec remembers."""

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
            name.rpartition("/")[2] + "/" * (entry["type"] == "directory")
            for entry in entries
            # An object store may list a placeholder for the folder itself, or for one in it.
            if (name := entry["name"].rstrip("/")) != path.rstrip("/")
        }
        return sorted(name for name in names if f"{name}/" not in names)

    def open(self, path: str) -> Source:
        info = self.info(path)
        # Some tools mark a folder with an empty object of its name.
        if info["type"] == "directory" or (
            self._objects and info.get("size") == 0 and self.names(path)
        ):
            raise IsADirectoryError(f"{redacted(self.url)}: it is a folder")
        source = self._file(path, info)
        source.opener = partial(self.open, path)
        return source

    def _file(self, path: str, info: Mapping[str, Any]) -> Source:
        if self.local:
            return from_path(path)
        if info.get("size") is not None and not self._whole:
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
        return bytes(awaited(system.loop, partial(system._cat_file, path, start=start, end=end)))
    if system.async_impl or type(system).cat_file is not fsspec().AbstractFileSystem.cat_file:
        return bytes(system.cat_file(path, start=start, end=end))
    with system.open(path, "rb") as file:
        # What it would read ahead is lost when it closes.
        if type(getattr(file, "cache", None)) is fsspec().caching.ReadAheadCache:
            file.cache.blocksize = 0
        file.seek(start)
        return bytes(file.read(end - start))


class InPieces(RemoteSource):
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


class _StoredFile(InPieces):
    def __init__(self, store: FileSystem, path: str, info: Mapping[str, Any]) -> None:
        super().__init__(store.url, info)
        self._store, self._path = store, path
        self.tuning = self.tuning._replace(serial=not store.concurrent)

    def _piece(self, start: int, end: int) -> bytes:
        return self._store.call(partial(_read, self._path, start, end))

    def _revalidate(self) -> None:
        info = self._store.info(self._path)
        if (info.get("size"), version_of(info)) != (self.size, self.version):
            raise changed()
