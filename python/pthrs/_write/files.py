"""One file of an output: its layout, the place where it is written, and the writing."""

import io
import os
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, NamedTuple, Protocol

from .._backends.protocol import Backend
from .._base.dtypes import Array

#: What the name of every temporary file, folder and lock starts with.
TEMPORARY = ".pthrs-"

_BUFFER_BYTES = 256 << 10
_WRITEBACK_BYTES = 16 << 20
_CRC = struct.Struct("<I")


def temporary_name() -> str:
    """Return a name that no other file has."""
    return TEMPORARY + os.urandom(8).hex()


class Gap(NamedTuple):
    """A run of tensor data that goes at `position` in a layout's frame.

    Attributes:
        crc_positions: The later places in the frame that take the CRC of the data.
    """

    position: int
    length: int
    crc_positions: Sequence[int]


class Layout:
    """A file worked out to the byte before any of it is written.

    Attributes:
        frame: All but the tensor data, with zeros for the CRCs of that.
        gaps: Where the data goes, in order.
        size: The length of the file.
    """

    def __init__(self) -> None:
        self.frame = bytearray()
        self.gaps: list[Gap] = []
        self.size = 0

    def add_bytes(self, data: bytes | bytearray) -> None:
        self.frame += data
        self.size += len(data)

    def add_gap(self, length: int, crc_positions: Sequence[int] = ()) -> None:
        """Leave room for data."""
        self.gaps.append(Gap(len(self.frame), length, crc_positions))
        self.size += length

    def add_layout(self, other: "Layout") -> None:
        """Add all of another file."""
        start = len(self.frame)
        for gap in other.gaps:
            crc_positions = [start + position for position in gap.crc_positions]
            self.gaps.append(Gap(start + gap.position, gap.length, crc_positions))
        self.frame += other.frame
        self.size += other.size


class ByteStream:
    """Arrays of bytes, joined into one stream. Each is needed only until the next is taken."""

    def __init__(self, chunks: Iterator[Array]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def take(self, length: int) -> Iterator[memoryview]:
        """Yield the next `length` bytes, in as many parts as they lie in."""
        while length:
            available = self._rest or next(self._chunks).data
            part = available[:length]
            self._rest = available[length:]
            length -= len(part)
            yield part


Write = Callable[[bytes | memoryview], object]


class NewFile(Protocol):
    """A place to write one file. It can be sent to a worker, and written again after a failure."""

    def create(self, size: int) -> AbstractContextManager[Write]:
        """Give the function that appends bytes. The file is whole once the context has ended."""


def write_file(
    file: NewFile,
    layout: Layout,
    data: ByteStream,
    *,
    backend: Backend,
    advance: Callable[[int], None] | None = None,
) -> None:
    """Write a laid-out file, filling its gaps from `data`. `advance` is told of each part."""
    frame = memoryview(bytearray(layout.frame))
    with file.create(layout.size) as write:
        written = 0
        for position, length, crc_positions in layout.gaps:
            write(frame[written:position])
            written = position
            crc = 0
            for chunk in data.take(length):
                if crc_positions:
                    crc = backend.crc32(chunk, crc)
                write(chunk)
                if advance:
                    advance(len(chunk))
            for start in crc_positions:
                _CRC.pack_into(frame, start, crc)
        write(frame[written:])


def write_bytes(file: NewFile, content: bytes) -> None:
    with file.create(len(content)) as write:
        write(content)


@dataclass(frozen=True)
class StreamFile:
    """A binary file object of the caller's, which is written from its position and left open."""

    stream: IO[bytes]

    @contextmanager
    def create(self, size: int) -> Iterator[Write]:
        def write(data: bytes | memoryview) -> None:
            rest = memoryview(data)
            while rest:
                count = self.stream.write(rest)
                # Only a raw stream may take a part. Some others return no count.
                rest = rest[count:] if isinstance(self.stream, io.RawIOBase) else rest[:0]

        yield write


@dataclass(frozen=True)
class LocalFile:
    """A file to write on this machine, and sync.

    Attributes:
        scratch: The folder in which it is until it is whole. A killed worker leaves a part there.
        label: The path that the caller knows it by, for errors.
        mode: Its permissions, if not the usual ones.
    """

    path: str
    scratch: str
    label: str
    mode: int | None = None

    @contextmanager
    def create(self, size: int) -> Iterator[Write]:
        # The file has a name of its own until it is whole, so that an attempt which was given up
        # for dead cannot spoil a later one.
        attempt = os.path.join(self.scratch, temporary_name())
        raw = _RawFile(attempt, self.label)
        try:
            with io.BufferedWriter(raw, _BUFFER_BYTES) as file:
                if self.mode is not None:
                    with suppress(OSError):  # Some file systems have no modes.
                        os.chmod(attempt, self.mode)
                yield file.write
                file.flush()
                raw.sync()
        except BaseException:
            with suppress(OSError):
                os.unlink(attempt)
            raise
        os.replace(attempt, self.path)


class _RawFile(io.FileIO):
    """A new file whose errors name a path, which those of writing to a descriptor do not."""

    def __init__(self, path: str, label: str) -> None:
        self._label = label
        self._position = 0
        self._written_back = 0
        with self._labelled():
            super().__init__(path, "xb")

    @contextmanager
    def _labelled(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = self._label
            raise

    def write(self, data: object, /) -> int:
        with self._labelled():
            count = super().write(data)  # type: ignore[arg-type]
        self._position += count
        if self._position - self._written_back >= _WRITEBACK_BYTES:
            self._start_writeback()
        return count

    def _start_writeback(self) -> None:
        """Have the disk work while the copy goes on, instead of all at the final sync."""
        if hasattr(os, "posix_fadvise"):
            length = self._position - self._written_back
            with suppress(OSError):
                os.posix_fadvise(self.fileno(), self._written_back, length, os.POSIX_FADV_DONTNEED)
        self._written_back = self._position

    def sync(self) -> None:
        with self._labelled():
            _sync(self.fileno())


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There, fsync leaves the data in the drive's cache. Network file systems have only fsync.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_folder(path: str) -> None:
    """Make a folder's list of names durable, which Windows and some network mounts cannot."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
