"""A file that is fetched by ranges, with a small cache for the scattered reads of parsing."""

import io
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

from ..sources import Source, Tuning, cut_short

#: Enough for most safetensors headers, and for the pickle of several hundred tensors.
HEAD = 64 << 10
# About what arrives in the time that one more request takes.
GAP = 256 << 10

_LEAST_AHEAD = 16 << 10
_MOST_AHEAD = 8 << 20
_EXTENTS_KEPT = 8
_CHUNK = 1 << 20
#: What one of several requests may ask for, and so hold in memory.
LARGEST_REQUEST = 8 << 20

Chunks = Generator[bytes, None, None]


class Extent(NamedTuple):
    """Bytes that have been fetched."""

    start: int
    data: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.data)


def copy_from(extents: Iterable[Extent], offset: int, buffer: memoryview) -> int:
    """Copy from the extent that holds an offset, if one does. Returns the bytes copied."""
    for extent in extents:
        if extent.start <= offset < extent.end:
            part = memoryview(extent.data)[offset - extent.start :][: len(buffer)]
            buffer[: len(part)] = part
            return len(part)
    return 0


class RemoteSource(Source):
    """Subclasses give `_fetch` and `_revalidate`.

    There are no locks, which a fork could leave held: shared state is only ever replaced whole.
    """

    tuning = Tuning(1 << 20, GAP)
    remote = True
    #: A range is cut into requests of at least this size, at offsets that `grain` divides.
    least_request = 2 << 20
    grain = 1

    def __init__(self, size: int, version: str | None, head: bytes = b"") -> None:
        self.size = size
        #: The server's mark for this content, such as an ETag, if it gives one.
        self.version = version
        self._cache: tuple[Extent, ...] = (Extent(0, head),)
        self._ahead = _LEAST_AHEAD
        self._closed = False
        # The same object, unless bytes have arrived since the file was last seen unchanged.
        self._arrived = self._validated = object()

    def _fetch(self, start: int, end: int) -> Chunks:
        """Yield exactly these bytes, a chunk at a time."""
        raise NotImplementedError

    def _revalidate(self) -> None:
        """Ask whether the file is still the one opened, and raise if not."""
        raise NotImplementedError

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the checkpoint is closed")

    def stream(self, start: int, end: int) -> Chunks:
        """Yield a range, a chunk at a time, fetching only what the cache lacks at its two ends."""
        self._check_open()
        if end > self.size:
            raise cut_short(end)
        cache = sorted(self._cache, key=lambda extent: extent.start)
        for extent in cache:
            if extent.start <= start < min(extent.end, end):
                yield extent.data[start - extent.start : end - extent.start]
                start = min(extent.end, end)
        last = next((e for e in cache if start < e.start < end <= e.end), None)
        stop = last.start if last else end
        if start < stop:
            with closing(self._fetch(start, stop)) as chunks:
                for chunk in chunks:
                    self._arrived = object()
                    yield chunk
        if last:
            yield last.data[: end - stop]

    def _fetch_into(self, start: int, buffer: memoryview) -> None:
        """Fill a buffer with the bytes from an offset on."""
        for chunk in self._fetch(start, start + len(buffer)):
            buffer[: len(chunk)] = chunk
            buffer = buffer[len(chunk) :]

    def stream_into(self, start: int, buffer: memoryview) -> None:
        """Fill a buffer, fetching only what the cache lacks at its two ends, and keeping none."""
        self._check_open()
        cache = self._cache
        while count := copy_from(cache, start, buffer):
            start += count
            buffer = buffer[count:]
        for extent in cache:
            if start < extent.start < start + len(buffer) <= extent.end:
                copy_from([extent], extent.start, buffer[extent.start - start :])
                buffer = buffer[: extent.start - start]
        if buffer:
            self._fetch_into(start, buffer)
            self._arrived = object()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._check_open()
        if offset + len(buffer) > self.size:
            raise cut_short(offset + len(buffer))
        while count := copy_from(self._cache, offset, buffer):
            offset = offset + count
            buffer = buffer[count:]
        if len(buffer) > _MOST_AHEAD:
            self.stream_into(offset, buffer)
        elif buffer:
            copy_from([self._read_ahead(offset, len(buffer))], offset, buffer)

    def _read_ahead(self, offset: int, length: int) -> Extent:
        """Fetch more than is asked for, and ever more while reads follow one another."""
        cache = self._cache
        follows = offset == cache[0].end
        ahead = min(2 * self._ahead, _MOST_AHEAD) if follows else _LEAST_AHEAD
        self._ahead = ahead
        end = min(offset + length + ahead, self.size)
        extent = Extent(offset, b"".join(self.stream(offset, end)))
        # A large extent serves only the reads that come straight after it.
        self._cache = (extent, *(e for e in cache if len(e.data) <= GAP))[:_EXTENTS_KEPT]
        return extent

    def remember(self, extents: Sequence[Extent]) -> None:
        """Keep what a `RecordingSource` has fetched, for the reads that come next."""
        small = (extent for extent in self._cache if len(extent.data) <= GAP)
        self._cache = (*extents, *islice(small, _EXTENTS_KEPT))

    def whole(self) -> Chunks:
        """Yield all of one version of the file, for a caller that has used none of it yet."""
        yield from self.stream(0, self.size)
        self.check_unchanged()

    def check_unchanged(self) -> None:
        self._check_open()
        arrived = self._arrived
        if arrived is not self._validated:
            self._revalidate()
            self._validated = arrived

    def close(self) -> None:
        self._closed = True
        self._cache = (Extent(0, b""),)


class RecordingSource(RemoteSource):
    """Reads a file for one thread, and notes what that `fetched` without touching its cache."""

    def __init__(self, source: RemoteSource) -> None:
        super().__init__(source.size, None)
        self._source = source
        self._cache = source._cache
        self.fetched = list[Extent]()

    def _fetch(self, start: int, end: int) -> Chunks:
        return self._source.stream(start, end)

    def _read_ahead(self, offset: int, length: int) -> Extent:
        extent = super()._read_ahead(offset, length)
        self.fetched.append(extent)
        return extent


def chunks_between(source: Source, start: int, end: int) -> Chunks:
    if isinstance(source, RemoteSource):
        yield from source.stream(start, end)
    else:
        for at in range(start, end, _CHUNK):
            yield source.read(at, min(_CHUNK, end - at))


class SourceFile(io.RawIOBase):
    """A source as a file object, with a cursor that nothing else moves."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + (0, self._at, self._source.size)[whence]
        if at < 0:
            raise OSError("cannot seek to before the start of the file")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(self._source.size - self._at, 0)]
        if view:
            self._source.read_into(self._at, view)
        self._at += len(view)
        return len(view)
