"""A destination in an object store, or on any other file system that fsspec can write to.

A store may have no renames and no locks, but each upload appears whole or not at all. So files that
replace nothing are uploaded under their own names, a folder's index last. Those that change an
existing folder are uploaded under a hidden prefix, and moved while no entry file is there.
"""

import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from .._base.errors import UnsupportedError, quote
from .._base.extras import require
from .._formats.resolve import origin_of
from .._io.folders import Folder
from .._io.remote.urls import redacted
from .._io.sources import Source, from_file_object
from .commit import Change
from .destination import Destination, Kind, LocalDestination, Stage
from .files import NewFile, Write, temporary_name
from .locks import uninterrupted

_READ_ONLY_PROTOCOLS = ("http", "https")
# S3 allows 10,000 parts, so a larger file gets larger ones.
_PART_BYTES = 32 << 20
_MOST_PARTS = 9000


def _file_system(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """Return fsspec's file system for a URL, and the URL's path there."""
    core = require("fsspec.core", extra="remote", purpose="a URL as the destination")
    system, path = core.url_to_fs(url, **options)
    return system, path.rstrip("/")


@dataclass(frozen=True, repr=False)
class RemoteFile:
    """A file to upload, from whichever process writes it. `options` may hold credentials."""

    url: str
    options: Mapping[str, Any]
    path: str

    @contextmanager
    def create(self, size: int) -> Iterator[Write]:
        system, _ = _file_system(self.url, self.options)
        if _is_object_store(system):
            upload = _multipart_upload(system, self.path, size)
        else:
            upload = _upload_and_rename(system, self.path)
        with upload as write:
            yield write


def _is_object_store(system: Any) -> bool:
    """Return whether a file system is like S3's. fsspec has asynchronous ones for just those."""
    return bool(system.async_impl)


@contextmanager
def _multipart_upload(system: Any, path: str, size: int) -> Iterator[Write]:
    part_size = max(_PART_BYTES, size // _MOST_PARTS + 1)
    file = system.open(path, "wb", autocommit=False, block_size=part_size)
    try:
        yield file.write
        file.close()
        file.commit()
    except BaseException:
        with suppress(Exception):
            file.discard()
        # Or collecting the object would try to finish the upload.
        file.closed = True
        raise


@contextmanager
def _upload_and_rename(system: Any, path: str) -> Iterator[Write]:
    folder = posixpath.dirname(path)
    attempt = posixpath.join(folder, temporary_name())
    system.makedirs(folder, exist_ok=True)
    try:
        with system.open(attempt, "wb") as file:
            yield file.write
        system.mv(attempt, path)
    except BaseException:
        with suppress(OSError):
            system.rm_file(attempt)
        raise


class _RemoteFolder(Folder):
    """What is at a destination now, with no cache in between."""

    def __init__(self, system: Any, path: str) -> None:
        self._system = system
        self._path = path

    def names(self, subfolder: str = "") -> list[str]:
        self._system.invalidate_cache()
        path = posixpath.join(self._path, subfolder).rstrip("/")
        try:
            listed = self._system.ls(path, detail=True)
        except FileNotFoundError:
            return []
        names = []
        for item in listed:
            item_path = item["name"].rstrip("/")
            if item_path.strip("/") != path.strip("/"):
                slash = "/" if item["type"] == "directory" else ""
                names.append(posixpath.basename(item_path) + slash)
        return sorted(names)

    def open(self, name: str) -> Source:
        source, _ = from_file_object(self._system.open(posixpath.join(self._path, name), "rb"))
        return source


def remote_destination(
    url: str, *, is_folder: bool, overwrite: bool, options: Mapping[str, Any]
) -> Destination:
    """Return the destination at a URL, which may turn out to be on this machine."""
    origin = origin_of(url)
    if origin and origin.path and "::" not in url:
        return LocalDestination(origin.path, is_folder=is_folder, overwrite=overwrite)
    return RemoteDestination(url, is_folder=is_folder, options=options)


class RemoteDestination(Destination):
    def __init__(self, url: str, *, is_folder: bool, options: Mapping[str, Any]) -> None:
        self.label = redacted(url)
        self._protocol = url.partition("://")[0].lower()
        if self._protocol in _READ_ONLY_PROTOCOLS or "::" in url:
            raise ValueError(
                f"{self.label}: pthrs cannot write there; give a path, or the plain URL of a store "
                "such as s3://bucket/folder/"
            )
        self._url = url.rstrip("/") if is_folder else url.rpartition("/")[0]
        self._options = options
        self._system, path = _file_system(url, options)
        self._path = path if is_folder else posixpath.dirname(path)
        self.file_name = None if is_folder else posixpath.basename(path)
        self._given = url

    def folder(self) -> Folder | None:
        return _RemoteFolder(self._system, self._path)

    def kind(self, path: str) -> Kind | None:
        self._system.invalidate_cache()
        try:
            kind = self._system.info(self._stored_path(path))["type"]
        except FileNotFoundError:
            return None
        return "folder" if kind == "directory" else "file"

    def relative(self, location: str) -> str | None:
        # The last link of a chain says where the bytes are.
        url = location.rpartition("::")[2]
        # One store may have several protocols, as s3 and s3a are.
        known = self._system.protocol
        protocols = [self._protocol, *([known] if isinstance(known, str) else known)]
        if url.partition("://")[0].lower() not in protocols:
            return None
        path: str = self._system._strip_protocol(url).rstrip("/")
        if self.file_name is not None:
            return self.file_name if path == self._stored_path(self.file_name) else None
        return path[len(self._path) + 1 :] if f"{path}/".startswith(f"{self._path}/") else None

    def full_path(self, path: str) -> str:
        return f"{self._url}/{path}" if self.is_folder else self._given

    def _stored_path(self, path: str) -> str:
        return posixpath.join(self._path, path)

    @contextmanager
    def stage(self, change: Change) -> Iterator[Stage]:
        replaces_one_file = len(change.added) == 1 and change.removed == change.added
        is_hidden = bool(change.removed) and not replaces_one_file
        prefix = f"{temporary_name()}/" if is_hidden else ""
        upload = _Upload(self._system, self._path, prefix, change, self._remote_file)
        try:
            yield upload
        finally:
            with uninterrupted():
                upload.tidy_up()

    def _remote_file(self, stored_path: str) -> RemoteFile:
        return RemoteFile(self._given, self._options, stored_path)


class _Upload:
    """The files of one output. They are uploaded to `prefix` within the folder."""

    def __init__(
        self,
        system: Any,
        folder: str,
        prefix: str,
        expected: Change,
        remote_file: Callable[[str], RemoteFile],
    ) -> None:
        self._system = system
        self._folder = folder
        self._prefix = prefix
        self._expected = expected
        self._remote_file = remote_file
        #: What to remove if the output is given up.
        self._uploaded: set[str] = set()

    def _staged(self, path: str) -> str:
        return posixpath.join(self._folder, self._prefix + path)

    def file(self, path: str, mode: int | None = None) -> NewFile:
        staged = self._staged(path)
        if self._prefix or path not in self._expected.removed:
            self._uploaded.add(path)
        return self._remote_file(staged)

    def add_folder(self, path: str, mode: int | None) -> None:
        """An empty folder is left out, since most stores have none."""

    def add_link(self, path: str, target: str) -> None:
        raise UnsupportedError(
            f"{quote(path)} is a link to a folder, which a store cannot hold; drop it"
        )

    def discard(self, path: str) -> None:
        if path in self._uploaded:
            self._uploaded.remove(path)
            self._remove(self._staged(path))

    def commit(self, decide: Callable[[], Change]) -> None:
        if not self._prefix:
            self._uploaded.clear()
            return
        change = decide()
        added = [path for path in change.added if path in self._uploaded]
        # From here on the uploads may be the only whole model, so a failure leaves them.
        self._uploaded.clear()
        with uninterrupted():
            old_entries = [path for path in change.entries if path in change.removed]
            for path in dict.fromkeys([*old_entries, *change.removed]):
                self._remove(posixpath.join(self._folder, path))
            for path in sorted(added, key=lambda path: path in change.entries):
                target = posixpath.join(self._folder, path)
                # An object store needs no folders, and asking for one could make a bucket.
                if not _is_object_store(self._system):
                    self._system.makedirs(posixpath.dirname(target), exist_ok=True)
                self._system.mv(self._staged(path), target)
            self._remove(self._staged("").rstrip("/"))

    def tidy_up(self) -> None:
        """Remove what was uploaded and not committed, entry files first."""
        for path in sorted(self._uploaded, key=lambda path: path not in self._expected.entries):
            with suppress(OSError):
                self._remove(self._staged(path))
        self._system.invalidate_cache()

    def _remove(self, stored_path: str) -> None:
        self._system.invalidate_cache()
        with suppress(FileNotFoundError):
            if self._system.isdir(stored_path):
                self._system.rm(stored_path, recursive=True)
            else:
                self._system.rm_file(stored_path)
