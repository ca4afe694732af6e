"""Bytes that can be read at any offset, from many threads: files, buffers and file objects."""

from __future__ import annotations

import errno
import io
import os
import stat
import threading
from collections.abc import Callable, Iterable
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from .._base.dtypes import Array
from .._base.errors import CheckpointError, CorruptCheckpointError

# A block stays in a core's L2 cache between being read, checked and converted.
_BLOCK = 256 << 10
# Copying a page costs about as much as one more system call.
_GAP = 4 << 10
_SPOOL_IN_MEMORY = 16 << 20


#: A backend's `map_file`.
MapFile: TypeAlias = Callable[[int, int, int, bool], Array]


class Tuning(NamedTuple):
    """How to run a plan."""

    threads: int
    #: The most to read at once, and the widest gap worth reading through.
    block: int
    gap: int
    #: Called now and then on the caller's thread with the fraction done. Raising stops the work.
    progress: Callable[[float], None] | None = None


def cut_short(offset: int) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"the file is truncated: it ends before byte {offset}; download or copy it again"
    )


def detached(error: CheckpointError) -> CheckpointError:
    """An error fit to keep: its traceback would hold a call's arrays and files in a cycle."""
    error.__traceback__ = error.__context__ = None
    return error


class Source:
    """A fixed number of bytes. Subclasses give `read_into`."""

    size: int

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

    def tuning(self, threads: int, nbytes: int) -> Tuning:
        """How best to read about `nbytes` from here."""
        return Tuning(threads, _BLOCK, _GAP)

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

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Any = os.close) -> None:
        close(self.number)


def open_descriptor(path: str) -> Descriptor:
    # Without O_NONBLOCK, opening a named pipe planted in a folder would wait for ever.
    flags = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
    return Descriptor(os.open(path, flags))


class FileSource(Source):
    """A regular file, read by position.

    Given `reopen`, a path, it holds no descriptor between calls, so that a folder may have more
    files than a process may keep open.
    """

    _seek_lock = threading.Lock()

    def __init__(self, descriptor: Descriptor, *, reopen: str | None = None) -> None:
        status = os.fstat(descriptor.number)
        self.size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        self._stamp = (status.st_size, status.st_mtime_ns, status.st_ino)
        self._file: Descriptor | str | None = reopen or descriptor
        self._mapping: Array | None = None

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
        with self._seek_lock, io.FileIO(number, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer)

    def map(self, map_file: MapFile, start: int, end: int, private: bool) -> Array | None:
        self.check_unchanged()
        descriptor = self.handle()
        mapping = self._mapping
        try:
            if private:
                return map_file(descriptor.number, start, end - start, True)
            if mapping is None:
                mapping = self._mapping = map_file(descriptor.number, 0, self.size, False)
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
        if (status.st_size, status.st_mtime_ns, status.st_ino) != self._stamp:
            how = "was truncated" if status.st_size < self.size else "changed"
            raise CorruptCheckpointError(f"the file {how} after it was opened; open it again")

    def close(self) -> None:
        self._file = self._mapping = None


class ObjectSource(Source):
    """A seekable binary file object, which is left at the position where it was found."""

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
                    data = file.read(min(len(buffer), _BLOCK << 4))
                    if not data:
                        raise cut_short(offset + len(buffer))
                    if len(data) > len(buffer):
                        raise OSError("the file object returned more bytes than were asked for")
                    buffer[: len(data)] = data
                    offset, buffer = offset + len(data), buffer[len(data) :]
            finally:
                file.seek(self._position)

    def tuning(self, threads: int, nbytes: int) -> Tuning:
        # Its reads take turns anyway, and in a compressed stream each step back starts over.
        return super().tuning(1, nbytes)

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

    with tempfile.TemporaryFile() as file:
        file.write(head)
        del head
        file.writelines(chunks)
        file.flush()
        return FileSource(Descriptor(os.dup(file.fileno())))


def _drain(file: IO[bytes]) -> Source:
    return spool(iter(lambda: file.read(_BLOCK), b""))


def from_path(path: str) -> Source:
    """The source for a path that is not a folder."""
    if stat.S_ISFIFO(os.stat(path).st_mode):
        with open(path, "rb") as pipe:
            return _drain(pipe)
    return FileSource(open_descriptor(path))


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
