"""Writing one laid-out file to disk."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from .._backends.protocol import Backend
from .._base.dtypes import Array
from .layout import Layout

_BUFFER = 256 << 10
_WRITEBACK = 16 << 20


class Feed:
    """Arrays of bytes as one stream. Each is needed only until the next is taken."""

    def __init__(self, chunks: Iterator[Array]) -> None:
        self._chunks, self._left = chunks, memoryview(b"")

    def take(self, length: int) -> Iterator[memoryview]:
        while length:
            left = self._left or next(self._chunks).data
            self._left, length = left[length:], max(0, length - len(left))
            yield left[: len(left) - len(self._left)]


class _NewFile(io.FileIO):
    """A file whose errors name a path, which those of writing to a descriptor do not."""

    def __init__(self, path: str, known_as: str) -> None:
        self._known_as = known_as
        with self._named():
            super().__init__(path, "xb")

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = self._known_as
            raise

    def write(self, data: Any, /) -> int:
        with self._named():
            return super().write(data)

    def sync(self) -> None:
        with self._named():
            os.fsync(self.fileno())


def write_file(
    path: str,
    layout: Layout,
    feed: Feed,
    backend: Backend,
    advance: Callable[[int], None] | None = None,
) -> None:
    """Write a file, filling its gaps from the feed, and sync it.

    The file has a name of its own until it is whole, so an attempt that was given up for dead
    cannot spoil a later one.
    """
    attempt, frame = f"{path}.{os.urandom(8).hex()}", memoryview(bytearray(layout.frame))
    with io.BufferedWriter(raw := _NewFile(attempt, path), _BUFFER) as file:
        framed = position = flushed = 0
        for number, (place, length) in enumerate(layout.gaps):
            position += file.write(frame[framed:place])
            framed, crc = place, 0
            for chunk in feed.take(length):
                if number in layout.crcs:
                    crc = backend.crc32(chunk, crc)
                position += file.write(chunk)
                if position - flushed >= _WRITEBACK:
                    _start_writeback(file, flushed, position)
                    flushed = position
                if advance:
                    advance(len(chunk))
            for at in layout.crcs.get(number, ()):
                frame[at : at + 4] = crc.to_bytes(4, "little")
        file.write(frame[framed:])
        assert file.tell() == layout.size
        file.flush()
        raw.sync()
    os.replace(attempt, path)


def write_bytes(path: str, content: bytes) -> None:
    with io.BufferedWriter(raw := _NewFile(path, path)) as file:
        file.write(content)
        file.flush()
        raw.sync()


def sync_folder(path: str) -> None:
    # Windows and some network file systems cannot.
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _start_writeback(file: BinaryIO, start: int, end: int) -> None:
    """Have the disk work while the copy goes on, instead of all at the final sync."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)
