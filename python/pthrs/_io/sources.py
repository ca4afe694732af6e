"""Bytes that can be read at any offset, from many threads: files, buffers and file objects."""

from __future__ import annotations

import errno
import io
import itertools
import mmap
import os
import stat
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import IO, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from .._base.dtypes import Array
from .._base.errors import CheckpointError, CorruptCheckpointError

_CHUNK = 4 << 20
_SPOOL_IN_MEMORY = 16 << 20


#: A backend's `map_file`.
MapFile: TypeAlias = Callable[["Descriptor", int, int, bool], Array]


class Tuning(NamedTuple):
    """How a source is best read."""

    #: The most to read at once: a block stays in a core's L2 cache until it has been converted.
    block: int = 256 << 10
    #: The widest gap worth reading through: copying a page costs about one more system call.
    gap: int = 4 << 10
    #: It is read by one thread, from start to end.
    serial: bool = False
    #: Its handle is scarce, so a thread takes one only while it reads.
    transient: bool = False


def cut_short(offset: int) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"the file is truncated: it ends before byte {offset}; download or copy it again"
    )


def changed(how: str = "changed") -> CorruptCheckpointError:
    return CorruptCheckpointError(f"the file {how} after it was opened; open it again")


def detached(error: CheckpointError) -> CheckpointError:
    """An error fit to keep: its traceback would hold a call's arrays and files in a cycle."""
    error.__traceback__ = error.__context__ = None
    return error


class Source:
    """A fixed number of bytes. Subclasses give `read_into`."""

    size: int
    tuning = Tuning()
    #: With `size`, what tells it from a file that replaces it, as any process would see it.
    version: Hashable = None
    #: Opens it in another process, if that can be done.
    opener: Callable[[], Source] | None = None
    #: Each read of it is a request, so reads are worth announcing.
    remote = False
    #: What a `Descriptor` has, and a source that is its own handle lacks.
    native = None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill a buffer of bytes completely, or raise."""
        raise NotImplementedError

    def read(self, offset: int, length: int) -> bytes:
        if offset + length > self.size:
            raise cut_short(offset + length)
        buffer = bytearray(length)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def handle(self) -> Descriptor | Array | Source:
        """The most direct way to the bytes. It stays valid while it is held."""
        return self

    def map(self, map_file: MapFile, start: int, end: int, private: bool) -> Array | None:
        """A range with no copy, read-only or copy-on-write, where that is possible."""
        return None

    def check_unchanged(self) -> None:
        """Raise if what has been read may not be what was there at first."""

    def close(self) -> None:
        """Let go of the bytes. Reads under way finish."""


def _closed() -> ValueError:
    return ValueError("the checkpoint is closed")


class BufferSource(Source):
    """Bytes in memory."""

    def __init__(self, data: Any) -> None:
        self._bytes: Array | None = np.frombuffer(memoryview(data).toreadonly(), np.uint8)
        self.size = len(self._bytes)

    def handle(self) -> Array:
        if self._bytes is None:
            raise _closed()
        return self._bytes

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset + len(buffer) > self.size:
            raise cut_short(offset + len(buffer))
        buffer[:] = self.handle().data[offset : offset + len(buffer)]

    def map(self, map_file: MapFile, start: int, end: int, private: bool) -> Array | None:
        return None if private else self.handle()[start:end]

    def close(self) -> None:
        self._bytes = None


class Descriptor:
    """An open file that closes with its last reference, so never under a thread using it."""

    __slots__ = ("native", "number")
    #: All that the process has, less those that are closed.
    in_use: ClassVar[set[int]] = set()

    def __init__(self, number: int) -> None:
        self.number = self.native = number
        self.in_use.add(number)
        if sys.platform == "win32":
            import msvcrt

            self.native = msvcrt.get_osfhandle(number)

    def __del__(self, close: Any = os.close) -> None:
        self.in_use.discard(self.number)
        close(self.number)


def open_descriptor(path: str) -> Descriptor:
    # Without O_NONBLOCK, opening a named pipe planted in a folder would wait for ever.
    flags = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
    return Descriptor(os.open(path, flags))


class FileSource(Source):
    """A regular file, read by position.

    Unless it is to `hold` its descriptor, it opens its path for each use, so that a folder may have
    more files than a process may keep open.
    """

    def __init__(self, descriptor: Descriptor, path: str = "", *, hold: bool = True) -> None:
        status = os.fstat(descriptor.number)
        self.size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        self.stamp = (status.st_size, status.st_mtime_ns, status.st_ino)
        self._file: Descriptor | str | None = descriptor if hold else path
        self._mapping: Array | None = None
        self.tuning = Tuning(transient=not hold)
        if path:
            self.version, self.opener = status.st_mtime_ns, partial(from_path, path)

    def handle(self) -> Descriptor:
        file = self._file
        if file is None:
            raise _closed()
        return open_descriptor(file) if isinstance(file, str) else file

    def read_into(self, offset: int, buffer: memoryview) -> None:
        descriptor = self.handle()
        while buffer:
            count = self._read_some(descriptor.number, offset, buffer)
            if not count:
                raise cut_short(offset + len(buffer))
            offset, buffer = offset + count, buffer[count:]

    def _read_some(self, number: int, offset: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(number, [buffer], offset)
        # On Windows every read moves the file's cursor, the engine's too, so none may rely on it.
        start, end = offset - offset % mmap.ALLOCATIONGRANULARITY, offset + len(buffer)
        if end > os.fstat(number).st_size:
            return 0
        with mmap.mmap(number, end - start, access=mmap.ACCESS_READ, offset=start) as window:
            buffer[:] = window[offset - start :]
        return len(buffer)

    def map(self, map_file: MapFile, start: int, end: int, private: bool) -> Array | None:
        self.check_unchanged()
        descriptor = self.handle()
        mapping = self._mapping
        try:
            if private:
                return map_file(descriptor, start, end - start, True)
            if mapping is None:
                mapping = self._mapping = map_file(descriptor, 0, self.size, False)
        except OSError as error:
            if error.errno != errno.ENODEV:  # which says that this file system maps nothing
                raise
            return None
        if self._file is None:  # closed meanwhile
            self._mapping = None
        return mapping[start:end]

    def check_unchanged(self) -> None:
        descriptor = self.handle()
        status = os.fstat(descriptor.number)
        if (status.st_size, status.st_mtime_ns, status.st_ino) != self.stamp:
            raise changed("was truncated" if status.st_size < self.size else "changed")

    def close(self) -> None:
        self._file = self._mapping = None


class ObjectSource(Source):
    """A seekable binary file object, which is left at the position where it was found."""

    # Its reads take turns anyway, and in a compressed stream each step back starts over.
    tuning = Tuning(serial=True)

    def __init__(self, file: IO[bytes]) -> None:
        self._file: IO[bytes] | None = file
        self._position = file.tell()
        file.seek(0, os.SEEK_END)
        self.size = file.tell()
        file.seek(self._position)
        self._locks: dict[int, threading.Lock] = {}

    def read_into(self, offset: int, buffer: memoryview) -> None:
        file = self._file
        if file is None:
            raise _closed()
        # A lock for each process: one inherited through fork may be held by a thread that is gone.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            file.seek(offset)
            try:
                while buffer:
                    data = file.read(min(len(buffer), _CHUNK))
                    if not data:
                        raise cut_short(offset + len(buffer))
                    if len(data) > len(buffer):
                        raise OSError("the file object returned more bytes than were asked for")
                    buffer[: len(data)] = data
                    offset, buffer = offset + len(data), buffer[len(data) :]
            finally:
                file.seek(self._position)

    def close(self) -> None:
        self._file = None


def spool(chunks: Iterable[bytes]) -> Source:
    """A stream made seekable: in memory if it is short, else in an unnamed temporary file."""
    chunks = iter(chunks)
    head = bytearray()
    for chunk in chunks:
        head += chunk
        if len(head) > _SPOOL_IN_MEMORY:
            break
    else:
        return BufferSource(head)
    import tempfile

    with _temporary(tempfile.TemporaryFile, "w+b", 0) as file:
        chunks = itertools.chain([head], chunks)  # type: ignore[list-item]
        del head
        for chunk in chunks:
            rest = memoryview(chunk)
            while rest:
                rest = rest[_temporary(file.write, rest) :]
        return FileSource(Descriptor(os.dup(file.fileno())))


def _temporary(action: Callable[..., Any], *arguments: Any) -> Any:
    """Make or write a temporary file, which has no name for an error to give."""
    import tempfile

    try:
        return action(*arguments)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
            raise
        advice = "while copying the source to a temporary file; set TMPDIR to a folder with room"
        if error.errno == errno.EFBIG:
            advice += ", or raise the limit on a file's size"
        raise OSError(error.errno, f"{error.strerror}, {advice}", tempfile.gettempdir()) from None


def _drain(file: IO[bytes]) -> Source:
    return spool(iter(lambda: file.read(_CHUNK >> 4), b""))


def from_path(path: str, absolute: str = "") -> Source:
    """The source for a path that is not a folder. Other processes open the `absolute` one."""
    if stat.S_ISFIFO(os.stat(path).st_mode):
        with open(path, "rb") as pipe:
            return _drain(pipe)
    return FileSource(open_descriptor(path), absolute or path)


def from_file_object(file: Any) -> tuple[Source, int]:
    """The source for a file object, and the offset at which the checkpoint starts."""
    if isinstance(file, io.TextIOBase):
        raise TypeError("the file is open in text mode; open it with 'rb'")
    if not (file.seekable() if hasattr(file, "seekable") else hasattr(file, "seek")):
        return _drain(file), 0
    if type(file) is io.BytesIO:
        return BufferSource(file.getvalue()), file.tell()
    # Exact types only: a wrapper such as GzipFile has the descriptor of other bytes than its own.
    raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file
    if type(raw) is io.FileIO and raw.readable() and hasattr(os, "preadv"):
        file.flush()
        return FileSource(Descriptor(os.dup(raw.fileno()))), file.tell()
    return ObjectSource(file), file.tell()
