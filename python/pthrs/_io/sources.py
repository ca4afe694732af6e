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
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from .._base.dtypes import Array
from .._base.errors import CheckpointError, CorruptCheckpointError

# The most that is asked of a file object at once, and of one that cannot seek.
_LARGEST_READ = 4 << 20
_STREAM_READ = 256 << 10
_SPOOL_IN_MEMORY = 16 << 20
# Without O_NONBLOCK, opening a named pipe that lies in a folder would wait for ever.
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)

#: A backend's `map_file`: it takes a start, a length, and whether the mapping is copy-on-write.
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
    """Return the error for a file that should reach to this offset."""
    return CorruptCheckpointError(
        f"the file is truncated: it ends before byte {offset}; download or copy it again"
    )


def changed(how: str = "changed") -> CorruptCheckpointError:
    """Return the error for a file that is no longer what was opened."""
    return CorruptCheckpointError(f"the file {how} after it was opened; open it again")


def detached(error: CheckpointError) -> CheckpointError:
    """Return an error fit to keep: its traceback would hold a call's arrays and files."""
    error.__traceback__ = None
    error.__context__ = None
    return error


def _closed() -> ValueError:
    return ValueError("the checkpoint is closed")


class Source:
    """A fixed number of bytes. Subclasses give `size` and `read_into`."""

    size: int
    tuning = Tuning()
    #: With `size`, what tells it from a file that replaces it, as any process would see it.
    version: Hashable = None
    #: Opens it in another process, if that can be done.
    opener: Callable[[], Source] | None = None
    #: Each read of it is a request, so reads are worth announcing.
    remote = False
    #: The extension asks each handle for its system's file handle. Only a `Descriptor` has one.
    native = None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill a buffer of bytes completely, or raise."""
        raise NotImplementedError

    def read(self, offset: int, length: int) -> bytes:
        """Return exactly these bytes, or raise."""
        if offset + length > self.size:
            raise cut_short(offset + length)
        buffer = bytearray(length)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def handle(self) -> Descriptor | Array | Source:
        """Return the most direct way to the bytes. It stays valid while it is held."""
        return self

    def map(self, map_file: MapFile, start: int, end: int, private: bool) -> Array | None:
        """Return a range with no copy, read-only or else copy-on-write, if that is possible."""
        return None

    def check_unchanged(self) -> None:
        """Raise if what has been read may not be what was there at first."""

    def close(self) -> None:
        """Let go of the bytes. Reads under way finish."""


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
        end = offset + len(buffer)
        if end > self.size:
            raise cut_short(end)
        buffer[:] = self.handle().data[offset:end]

    def map(self, map_file: MapFile, start: int, end: int, private: bool) -> Array | None:
        return None if private else self.handle()[start:end]

    def close(self) -> None:
        self._bytes = None


class Descriptor:
    """An open file that closes with its last reference, so never under a thread that uses it.

    Attributes:
        number: The file descriptor.
        native: The same, or on Windows the handle behind it.
    """

    __slots__ = ("native", "number")
    #: The numbers of all that are open in this process.
    in_use: ClassVar[set[int]] = set()

    def __init__(self, number: int) -> None:
        self.number = number
        self.native = number
        self.in_use.add(number)
        if sys.platform == "win32":
            import msvcrt

            self.native = msvcrt.get_osfhandle(number)

    # `close` is bound here since the interpreter may have cleared `os` by the time that this runs.
    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        self.in_use.discard(self.number)
        close(self.number)


def open_descriptor(path: str) -> Descriptor:
    """Open a file for reading."""
    return Descriptor(os.open(path, _OPEN_FLAGS))


class Stamp(NamedTuple):
    """What changes when a file is written to or replaced. The extension reads it by position."""

    size: int
    modified_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)


class FileSource(Source):
    """A regular file, read by position.

    Args:
        path: By which another process can open it, if any.
        hold: Keep the descriptor. If not, the path is opened for each use, so that a folder may
            have more files than a process may keep open.
    """

    def __init__(self, descriptor: Descriptor, path: str = "", *, hold: bool = True) -> None:
        status = os.fstat(descriptor.number)
        self.size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        self.stamp = Stamp.of(status)
        self._file: Descriptor | str | None = descriptor if hold else path
        self._mapping: Array | None = None
        if not hold:
            self.tuning = Tuning(transient=True)
        if path:
            self.version = status.st_mtime_ns
            self.opener = partial(from_path, path)

    def handle(self) -> Descriptor:
        file = self._file
        if file is None:
            raise _closed()
        return open_descriptor(file) if isinstance(file, str) else file

    def read_into(self, offset: int, buffer: memoryview) -> None:
        descriptor = self.handle()
        while buffer:
            count = _read_some(descriptor.number, buffer, offset)
            if not count:
                raise cut_short(offset + len(buffer))
            offset += count
            buffer = buffer[count:]

    def map(self, map_file: MapFile, start: int, end: int, private: bool) -> Array | None:
        self.check_unchanged()
        descriptor = self.handle()
        mapping = self._mapping
        try:
            if private:
                return map_file(descriptor, start, end - start, True)
            if mapping is None:
                mapping = map_file(descriptor, 0, self.size, False)
        except OSError as error:
            if error.errno != errno.ENODEV:  # which says that this file system maps nothing
                raise
            return None
        self._mapping = mapping
        if self._file is None:  # Another thread has closed it meanwhile.
            self._mapping = None
        return mapping[start:end]

    def check_unchanged(self) -> None:
        descriptor = self.handle()
        now = Stamp.of(os.fstat(descriptor.number))
        if now != self.stamp:
            raise changed("was truncated" if now.size < self.size else "changed")

    def close(self) -> None:
        self._file = None
        self._mapping = None


def _read_some(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Fill the start of a buffer from an offset, and return how many bytes that was."""
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [buffer], offset)
    # On Windows every read moves the file's cursor, the engine's too, so none may rely on it.
    start = offset - offset % mmap.ALLOCATIONGRANULARITY
    end = offset + len(buffer)
    if end > os.fstat(descriptor).st_size:
        return 0
    with mmap.mmap(descriptor, end - start, access=mmap.ACCESS_READ, offset=start) as window:
        buffer[:] = window[offset - start :]
    return len(buffer)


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
        # A lock for each process: one inherited through fork may be held by a thread that is gone.
        self._locks: dict[int, threading.Lock] = {}

    def read_into(self, offset: int, buffer: memoryview) -> None:
        file = self._file
        if file is None:
            raise _closed()
        end = offset + len(buffer)
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            file.seek(offset)
            try:
                while buffer:
                    data = file.read(min(len(buffer), _LARGEST_READ))
                    if not data:
                        raise cut_short(end)
                    if len(data) > len(buffer):
                        raise OSError("the file object returned more bytes than were asked for")
                    buffer[: len(data)] = data
                    buffer = buffer[len(data) :]
            finally:
                file.seek(self._position)

    def close(self) -> None:
        self._file = None


class SparseSource(Source):
    """A file that was stored without its holes.

    Args:
        stored, start: Where its runs of data lie, end to end.
        runs: The offset and length of each in the whole file, in order. All else is zeros.
    """

    def __init__(
        self, stored: Source, start: int, runs: Sequence[tuple[int, int]], size: int
    ) -> None:
        self.size = size
        self.tuning = stored.tuning._replace(transient=False)
        self._stored = stored
        self._run_starts = [offset for offset, _ in runs]
        self._run_ends = [offset + length for offset, length in runs]
        lengths = (length for _, length in runs)
        self._stored_starts = list(itertools.accumulate(lengths, initial=start))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        end = offset + len(buffer)
        if end > self.size:
            raise cut_short(end)
        buffer[:] = bytes(len(buffer))
        for run in range(bisect_right(self._run_ends, offset), len(self._run_ends)):
            run_start = self._run_starts[run]
            if run_start >= end:
                break
            first = max(run_start, offset)
            last = min(self._run_ends[run], end)
            stored_at = self._stored_starts[run] + first - run_start
            self._stored.read_into(stored_at, buffer[first - offset : last - offset])

    def check_unchanged(self) -> None:
        self._stored.check_unchanged()


def spool(chunks: Iterable[bytes]) -> Source:
    """Make a stream seekable: in memory if it is short, and else in an unnamed temporary file."""
    chunks = iter(chunks)
    head = bytearray()
    for chunk in chunks:
        head += chunk
        if len(head) > _SPOOL_IN_MEMORY:
            break
    else:
        return BufferSource(head)
    import tempfile

    with _explaining_lack_of_room():
        file = tempfile.TemporaryFile("w+b", buffering=0)  # noqa: SIM115
    with file:
        _write_all(file, head)
        del head
        for chunk in chunks:
            _write_all(file, chunk)
        return FileSource(Descriptor(os.dup(file.fileno())))


def _write_all(file: IO[bytes], data: bytes | bytearray) -> None:
    rest = memoryview(data)
    with _explaining_lack_of_room():
        while rest:
            rest = rest[file.write(rest) :]


@contextmanager
def _explaining_lack_of_room() -> Iterator[None]:
    """Say where the room ran out, since a temporary file has no name for an error to give."""
    import tempfile

    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
            raise
        advice = "while copying the source to a temporary file; set TMPDIR to a folder with room"
        if error.errno == errno.EFBIG:
            advice += ", or raise the limit on a file's size"
        raise OSError(error.errno, f"{error.strerror}, {advice}", tempfile.gettempdir()) from None


def _drain(file: IO[bytes]) -> Source:
    """Return all that is left of a stream that cannot seek."""
    return spool(iter(partial(file.read, _STREAM_READ), b""))


def from_path(path: str, absolute: str = "", status: os.stat_result | None = None) -> Source:
    """Return the source for a path that is not a folder.

    Args:
        absolute: The path by which other processes open it, if that differs.
        status: The path's, if the caller has it already.
    """
    if stat.S_ISFIFO((status or os.stat(path)).st_mode):
        with open(path, "rb") as pipe:
            return _drain(pipe)
    return FileSource(open_descriptor(path), absolute or path)


def from_file_object(file: Any) -> tuple[Source, int]:
    """Return the source for a file object, and the offset at which the checkpoint starts."""
    if isinstance(file, io.TextIOBase):
        raise TypeError("the file is open in text mode; open it with 'rb'")
    is_seekable = file.seekable() if hasattr(file, "seekable") else hasattr(file, "seek")
    if not is_seekable:
        return _drain(file), 0
    if type(file) is io.BytesIO:
        return BufferSource(file.getvalue()), file.tell()
    # Exact types only: a wrapper such as GzipFile has the descriptor of other bytes than its own.
    raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file
    if type(raw) is io.FileIO and raw.readable() and hasattr(os, "preadv"):
        file.flush()
        return FileSource(Descriptor(os.dup(raw.fileno()))), file.tell()
    return ObjectSource(file), file.tell()
