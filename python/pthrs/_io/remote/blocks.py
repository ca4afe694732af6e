"""A remote file, of which each block is kept on this machine once it has been fetched."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from ..._base.errors import CorruptCheckpointError
from ..sources import Source, changed
from .source import Chunks, RemoteSource, chunks_between

_BLOCK = 1 << 20
_BLOCKS_AT_ONCE = 8


def keep(path: str, chunks: Iterable[bytes]) -> None:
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


class Kept(NamedTuple):
    """Which file a copy or its blocks are of, and when that was so."""

    size: int
    version: str
    since: float

    def age(self) -> float:
        return time.time() - self.since

    def describes(self, source: Source) -> bool:
        return (self.size, self.version) == (source.size, repr(source.version))


class Blocks(RemoteSource):
    """The `origin` is opened only when a block is missing. `note` is the file that holds `kept`."""

    grain = _BLOCK

    def __init__(self, note: str, kept: Kept, origin: Callable[[], Source], serial: bool) -> None:
        super().__init__(kept.size, kept.version)
        self.tuning = self.tuning._replace(serial=serial)
        self._note, self._kept, self._origin = note, kept, origin

    def _file(self, offset: int) -> str:
        # By the time too, so that a reader of one version never finds the blocks of the next.
        return os.path.join(f"{self._note}.blocks", f"{self._kept.since}-{offset // _BLOCK}")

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
        """The first of these blocks. The missing ones that follow it come in the same request."""
        start, there = offsets[0], (at for at in offsets[1:] if os.path.exists(self._file(at)))
        end, origin = next(there, min(offsets[-1] + _BLOCK, self.size)), self._origin()
        try:
            if not self._kept.describes(origin):
                raise changed()
            data = b"".join(chunks_between(origin, start, end))
            origin.check_unchanged()
        except CorruptCheckpointError:
            with suppress(FileNotFoundError):
                os.remove(self._note)
            raise
        for at in range(0, len(data), _BLOCK):
            keep(self._file(start + at), [data[at : at + _BLOCK]])
        return data[:_BLOCK]

    def _revalidate(self) -> None:
        """Each block was checked before it was kept."""
