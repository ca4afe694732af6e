"""Reading planned items a round at a time, with the next round read ahead."""

from __future__ import annotations

import itertools
import os
from collections.abc import Generator, Iterator, Sequence

from .._base.dtypes import Array
from .._base.progress import Progress
from .._base.threads import Worker
from .._io.sources import Source
from .reader import Item, Reader

# Small tensors share a round, so that each is not a system call and a thread of its own.
_ROUND_BYTES = 16 << 20


class _Abandoned(Exception):
    """Nobody will take this round."""


def in_file_order(items: Sequence[Item]) -> list[Item]:
    """The items by where their bytes start, a source at a time."""
    sources: dict[Source, int] = {}

    def position(item: Item) -> tuple[int, int, int]:
        if not item.parts:
            return (0, 0, 0)
        view = item.parts[0].views[0][0]
        return sources.setdefault(view.record.source, len(sources)), view.record.start, view.offset

    return sorted(items, key=position)


def _rounds(items: Sequence[Item]) -> Iterator[list[Item]]:
    current: list[Item] = []
    size = 0
    for item in items:
        if current and size + item.nbytes > _ROUND_BYTES:
            yield current
            current, size = [], 0
        current.append(item)
        size += item.nbytes
    if current:
        yield current


class _Round:
    """One round, being read on a thread that ends with it."""

    def __init__(self, reader: Reader, items: list[Item]) -> None:
        self.items = items
        self._arrays: list[Array | None] = []
        self._abandoned = False
        self._process = os.getpid()
        self.worker = Worker(lambda: self._read(reader), "pthrs-stream")

    def _read(self, reader: Reader) -> None:
        with Progress(self._check, sum(item.nbytes for item in self.items), "") as progress:
            self._arrays = reader.run(self.items, progress)

    def _check(self, done: int, total: int) -> None:
        if self._abandoned:
            raise _Abandoned

    def take(self) -> list[tuple[Item, Array | None]]:
        if self._process != os.getpid():
            raise RuntimeError("a stream cannot go on after fork; start another in this process")
        self.worker.wait()
        arrays, self._arrays = self._arrays, []
        return list(zip(self.items, arrays, strict=True))

    def abandon(self) -> None:
        self._abandoned = True
        self.worker.join()


def read_ahead(reader: Reader, items: Sequence[Item]) -> Generator[tuple[Item, Array], None, None]:
    """Each item with its array, in the order given, less those skipped. Close it when done."""
    ahead: _Round | None = None
    try:
        for following in itertools.chain(_rounds(items), [None]):
            ready = ahead.take()[::-1] if ahead else []
            ahead = _Round(reader, following) if following else None
            if ahead:
                ahead.worker.start()
            while ready:
                item, array = ready.pop()
                if array is not None:
                    yield item, array
                del array
    finally:
        if ahead is not None:
            ahead.abandon()
