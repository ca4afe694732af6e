"""Writing one laid-out file to disk."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import BinaryIO

from .._backends.protocol import Backend
from .._base.dtypes import Array
from .layout import Crc, Data, Layout

_BUFFER = 256 << 10
_WRITEBACK = 16 << 20


def write_file(
    path: str,
    layout: Layout,
    chunks: Iterator[Array],
    backend: Backend,
    advance: Callable[[int], None] | None = None,
) -> None:
    """Write a file and sync it. `chunks` gives each `Data` in turn, as one or more byte arrays.

    The file has a name of its own until it is whole, so an attempt that was given up for dead
    cannot spoil a later one.
    """
    attempt = f"{path}.{os.urandom(8).hex()}"
    crcs: dict[int, int] = {}
    with open(attempt, "xb", _BUFFER) as file:
        flushed = 0
        for segment in layout.segments:
            if isinstance(segment, Data):
                start = position = file.tell()
                crc = 0
                while position < start + segment.nbytes:
                    chunk = next(chunks)
                    if segment.checksummed:
                        crc = backend.crc32(chunk, crc)
                    position += file.write(chunk.data)
                    if position - flushed >= _WRITEBACK:
                        _start_writeback(file, flushed, position)
                        flushed = position
                    if advance:
                        advance(len(chunk))
                crcs[start] = crc
            elif isinstance(segment, Crc):
                file.write(crcs[segment.offset].to_bytes(4, "little"))
            else:
                file.write(segment)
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
