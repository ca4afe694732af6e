"""`simplecache::`, `filecache::` and `blockcache::`, which keep copies on this machine.

Whatever is kept appears whole or not at all, so a broken download leaves nothing behind.
"""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from fsspec import AbstractFileSystem

from ..._base.errors import CorruptCheckpointError
from ..sources import Source, changed, from_path
from .filesystems import chunks_of, fsspec, shared_lock
from .source import Chunks, RemoteSource, SourceFile, chunks_between
from .store import Store
from .urls import guarded, has_credentials, redacted

T = TypeVar("T")

#: The subfolder of a cache for what fsspec has no place for.
_SUBFOLDER = ".pthrs"
_WHOLE = ("simplecache", "filecache")
# Failures that are the store's answer, and not a sign that it is out of reach.
_DEFINITE_ERRORS = (FileNotFoundError, IsADirectoryError, PermissionError)


_BLOCK = 1 << 20
_BLOCKS_AT_ONCE = 8


def _write_atomically(path: str, chunks: Iterable[bytes]) -> None:
    """Write a file that appears whole or not at all."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    unfinished = f"{path}.{os.urandom(8).hex()}.part"
    try:
        with open(unfinished, "xb") as file:
            file.writelines(chunks)
        os.replace(unfinished, path)
    finally:
        with suppress(FileNotFoundError):
            os.remove(unfinished)


class CacheEntry(NamedTuple):
    """Which file a copy or its blocks are of, and when that was so."""

    size: int
    version: str
    since: float

    def age(self) -> float:
        return time.time() - self.since

    def describes(self, source: Source) -> bool:
        return (self.size, self.version) == (source.size, repr(source.version))


class _BlockCachedFile(RemoteSource):
    """A file whose blocks are cached as they are fetched.

    The `origin` is opened only when a block is missing. `note` is the file that holds the `entry`.
    """

    grain = _BLOCK

    def __init__(
        self, note: str, entry: CacheEntry, origin: Callable[[], Source], serial: bool
    ) -> None:
        super().__init__(entry.size, entry.version)
        self.tuning = self.tuning._replace(serial=serial)
        self._note = note
        self._entry = entry
        self._origin = origin

    def _file(self, offset: int) -> str:
        # By the time too, so that a reader of one version never finds the blocks of the next.
        return os.path.join(f"{self._note}.blocks", f"{self._entry.since}-{offset // _BLOCK}")

    def _fetch(self, start: int, end: int) -> Chunks:
        offsets = range(start - start % _BLOCK, end, _BLOCK)
        for number, offset in enumerate(offsets):
            if (block := self._block(offset)) is None:
                block = self._download(offsets[number:][:_BLOCKS_AT_ONCE])
            yield block[max(start - offset, 0) : end - offset]

    def _block(self, offset: int) -> bytes | None:
        with suppress(FileNotFoundError), open(self._file(offset), "rb") as file:
            if len(block := file.read()) == min(_BLOCK, self.size - offset):
                return block
        return None

    def _download(self, offsets: range) -> bytes:
        """Return the first of these blocks. Missing ones that follow come in the same request."""
        start = offsets[0]
        cached = (offset for offset in offsets[1:] if os.path.exists(self._file(offset)))
        end = next(cached, min(offsets[-1] + _BLOCK, self.size))
        origin = self._origin()
        try:
            if not self._entry.describes(origin):
                raise changed()
            data = b"".join(chunks_between(origin, start, end))
            origin.check_unchanged()
        except CorruptCheckpointError:
            with suppress(FileNotFoundError):
                os.remove(self._note)
            raise
        for at in range(0, len(data), _BLOCK):
            _write_atomically(self._file(start + at), [data[at : at + _BLOCK]])
        return data[:_BLOCK]

    def _revalidate(self) -> None:
        """Each block was checked before it was kept."""


def _digest(*key: Any) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()


@cache
def _temporary_folder(_: str) -> str:
    """Return a folder for each key, which lasts as long as the process."""
    folder = tempfile.mkdtemp(prefix="pthrs-cache-")
    process = os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, True) if os.getpid() == process else None)
    return folder


class _WebPageError(OSError):
    """What came is a web page, such as one that asks to sign in, and must not be kept."""


def _is_page(source: Source) -> bool:
    head = source.read(0, min(source.size, 64)).lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    return head.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<?xml"))


class _Download(AbstractFileSystem):  # type: ignore[misc]
    """One file of a store, as the file system from which fsspec's cache is to get it."""

    cachable = False

    def __init__(self, fetch: Callable[[], Source], name: str, compression: str | None) -> None:
        super().__init__()
        self.source = cache(fetch)
        self.done = False
        self._method = fsspec().core.get_compression(name, compression)

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path

    def exists(self, path: str, **_: Any) -> bool:
        """If it does not, getting it says why."""
        return True

    def ukey(self, path: str) -> str:
        return _digest(self.source().size, self.source().version)

    def get_file(self, path: str, destination: str, **_: Any) -> None:
        source = self.source()
        if _is_page(source):
            raise _WebPageError
        if self._method:
            with fsspec().compression.compr[self._method](SourceFile(source), mode="rb") as file:
                _write_atomically(destination, _checked(chunks_of(file), source))
        elif isinstance(source, RemoteSource):
            _write_atomically(destination, source.whole())
        else:
            _write_atomically(destination, _checked(chunks_between(source, 0, source.size), source))
        self.done = True


def _checked(chunks: Chunks, source: Source) -> Chunks:
    yield from chunks
    source.check_unchanged()


class Cache(Store):
    """Whole files are kept by fsspec, which finds those that `fsspec.open` left, and the reverse.

    Its cache of blocks is not used: that takes a block whose download failed for one of zeros.
    """

    def __init__(
        self, url: str, kind: str, origin: Store, options: Mapping[str, Any], others: object
    ) -> None:
        """`others` are the origin's options."""
        self.url = url
        self._kind = kind
        self._origin = origin
        self.path = origin.path
        self.place = origin.place
        self.listable = origin.listable
        # Two downloads at once would each leave the other out of `filecache`'s record.
        self.concurrent = origin.concurrent and kind != "filecache"
        self._options = {
            **fsspec().config.conf.get(kind, {}),
            **options,
            "skip_instance_cache": True,
        }
        self._compression = self._options.pop("compression", None)
        if self._options.get("cache_storage", "TMP") == "TMP":
            self._options["cache_storage"] = _temporary_folder(_digest(kind, others))
        self._settings = guarded(url, partial(self._system, _Download(Source, "", None)))
        self._offline: OSError | None = None
        self._fetching = False
        #: The versions of the files that came from the cache, until the origin confirms them.
        self._unconfirmed: dict[str, str] = {}

    def _system(self, download: _Download) -> Any:
        return fsspec().filesystem(self._kind, fs=download, **self._options)

    def reads_in_order(self) -> bool:
        return self._origin.reads_in_order()

    def join(self, path: str, name: str) -> str:
        return self._origin.join(path, name)

    def split(self, path: str) -> tuple[str, str]:
        return self._origin.split(path)

    # Notes, which answer for the origin

    def _note_path(self, *key: Any) -> str:
        return os.path.join(self._settings.storage[-1], _SUBFOLDER, _digest(self.place, *key))

    def _write_note(self, value: T, *key: Any) -> T:
        with suppress(OSError):  # a cache that is only read
            _write_atomically(self._note_path(*key), [json.dumps(value).encode()])
        return value

    def _read_note(self, *key: Any) -> Any:
        """Return a note's value, or raise `LookupError` if there is no such note."""
        with suppress(OSError, ValueError), open(self._note_path(*key), "rb") as file:
            return json.load(file)
        raise LookupError

    def _ask_or_recall(self, ask: Callable[[str], Any], question: str, path: str) -> Any:
        """Return what the origin says or, when that is out of reach, what it said last."""
        if self._offline is None:
            try:
                return self._write_note(ask(path), question, path)
            except _DEFINITE_ERRORS:
                raise
            except OSError as error:
                self._offline = error
        with suppress(LookupError):
            return self._read_note(question, path)
        raise self._offline

    def names(self, path: str) -> list[str]:
        return list(self._ask_or_recall(self._origin.names, "names", self.join(path, "")))

    def exists(self, path: str) -> bool | None:
        answer: bool | None = self._ask_or_recall(self._origin.exists, "exists", path)
        return answer

    # Files

    def open(self, path: str) -> Source:
        try:
            source = self._open_copy(path) if self._kind in _WHOLE else self._open_blocks(path)
        except _DEFINITE_ERRORS:
            raise
        except OSError as error:
            if not os.path.exists(self._note_path("names", self.join(path, ""))):
                raise
            self._offline = error
            raise IsADirectoryError(f"{redacted(self.url)}: it is a folder") from None
        source.opener = partial(self.open, path)
        return source

    def _fetch(self, path: str) -> Source:
        source = self._origin.open(path)
        self._fetching = True
        self._confirm()
        return source

    def _may_reuse(self, path: str, entry: CacheEntry) -> bool:
        """Return whether a copy may be used."""
        with suppress(LookupError):
            if entry.since <= self._read_note("outdated", self.split(path)[0]):
                return False
        self._unconfirmed[path] = entry.version
        self._confirm()
        return True

    def _confirm(self) -> None:
        """Once anything is fetched, what was kept must be current, or shards of two saves mix."""
        if self._fetching and self._unconfirmed:
            # Or else each of the threads that get here would ask about every file.
            with shared_lock():
                self._confirm_each()

    def _confirm_each(self) -> None:
        for path, version in self._unconfirmed.copy().items():
            with suppress(FileNotFoundError):
                if repr(self._origin.open(path).version) == version:
                    self._unconfirmed.pop(path, None)
                    continue
            self._write_note(time.time(), "outdated", self.split(path)[0])
            raise CorruptCheckpointError(
                "it changed after part of it was cached, so that part is dropped; open it again"
            )

    def _record(self, source: Source, *key: Any) -> CacheEntry:
        return self._write_note(CacheEntry(source.size, repr(source.version), time.time()), *key)

    def _recorded(self, *key: Any) -> CacheEntry | None:
        with suppress(LookupError):
            return CacheEntry(*self._read_note(*key))
        return None

    def _open_copy(self, path: str) -> Source:
        download = _Download(partial(self._fetch, path), self.split(path)[1], self._compression)
        # fsspec goes by the path alone, which is the same in two archives or on two FTP servers.
        key = f"{_digest(self.place)}/{path}" if self.place else path
        # `filecache` records each key, and the other two options make a file's name of it.
        names_file = self._options.get("same_names") or self._options.get("cache_mapper")
        if has_credentials(key) and (self._kind == "filecache" or names_file):
            key = f"{_digest(key)}/{self.split(path)[1]}"
        try:
            with self._system(download).open(key, "rb") as file:
                copy = file.name
                entry = self._recorded("file", path)
            if entry and not download.done and not self._may_reuse(path, entry):
                download.get_file(key, copy)
        except _WebPageError:
            return download.source()
        if download.done:
            entry = self._record(download.source(), "file", path)
        source = from_path(copy)
        # The copy's own time would differ from one machine's cache to the next.
        source.version = entry and entry.version
        return source

    def _open_blocks(self, path: str) -> Source:
        origin = cache(partial(self._fetch, path))
        note = self._note_path("blocks", path)
        entry = self._recorded("blocks", path)
        expiry = self._settings.expiry
        due = self._settings.check_files or (entry and expiry and entry.age() > expiry)
        if entry is None or due or not self._may_reuse(path, entry):
            if _is_page(source := origin()):
                return source
            if not (entry and due and source.version is not None and entry.describes(source)):
                shutil.rmtree(f"{note}.blocks", ignore_errors=True)
                entry = self._record(source, "blocks", path)
        return _BlockCachedFile(note, entry, origin, self._origin.reads_in_order())
