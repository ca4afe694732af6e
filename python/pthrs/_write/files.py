"""Writing one laid-out file to disk."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import BinaryIO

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
    with open(attempt, "xb", _BUFFER) as file:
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
        os.fsync(file.fileno())
    os.replace(attempt, path)


def write_bytes(path: str, content: bytes) -> None:
    with open(path, "xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _start_writeback(file: BinaryIO, start: int, end: int) -> None:
    """Have the disk work while the copy goes on, instead of all at the final sync."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)
