"""What one open checkpoint holds on to: its backend, its limits and its sources."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from .._backends.protocol import Backend
from .._base.dtypes import Array
from .._base.errors import FAULTS, UnsupportedError
from .._base.limits import Budget, Cost, Limits, Memory, Parsing, byte_limit, exceeded
from .._base.threads import counting
from .._io.folders import Folder, Span
from .._io.sources import BufferSource, Source, spool
from .._table.records import DEFLATED, Record, bare_record
from .checks import VerifiedRecords

S = TypeVar("S", bound=Source)


class Context:
    """Shared by the code that opens a checkpoint and the code that reads it.

    Attributes:
        label: The source, fit for a message.
        size: The bytes of the caller's own sources opened so far; `max_bytes` grows with it.
        member, variant: What the caller asked for in a folder or an archive.
        files: The files chosen there so far.
        salvage: Whether a file that is cut short opens, with a problem for each tensor it lost.
        unpacked: The sources made from the caller's, which no other process can open by itself.
        verified: The records whose CRCs have been checked, so need not be again.
    """

    def __init__(self, label: str, backend: Backend, limits: Limits) -> None:
        self.label = label
        self.backend = backend
        self.limits = limits
        self.size = 0
        self.member: str | None = None
        self.variant: str | None = None
        self.salvage = False
        self.files: list[str] = []
        self.unpacked: list[Source] = []
        self.verified = VerifiedRecords()
        self.closed = False
        self._adopted: list[Source] = []
        self._inflated = 0
        self._memory = Memory(limits)

    # Limits

    @property
    def max_bytes(self) -> int:
        return byte_limit(self.limits, self.size)

    def parsing(self, roots: Sequence[str] = ()) -> Parsing:
        """Return the limits on the next parse, in which an automatic root may enter `roots`."""
        return Parsing(
            max_bytes=self.max_bytes - self._inflated,
            max_objects=self.limits.max_objects,
            max_tensors=self.limits.max_tensors,
            max_depth=self.limits.max_depth,
            memory=self._memory,
            roots=roots,
        )

    def sibling(self) -> "Context":
        """Return a context for a checkpoint inside this one, with what is left of the limits."""
        other = Context(self.label, self.backend, self.limits)
        other.size = self.size
        other._inflated = self._inflated
        other._memory = self._memory
        other.salvage = self.salvage
        return other

    def apart(self, inflating: int) -> "Context":
        """Return a context with limits of its own, for work that may pass them and be given up.

        Args:
            inflating: The most bytes that it may inflate.
        """
        most = min(self.max_bytes, inflating)
        other = Context(self.label, self.backend, replace(self.limits, max_bytes=most))
        other._memory.allow_for(self.size)
        return other

    def output_budget(self) -> Budget:
        """Return the budget of what one reading call may produce. Raises if it is closed."""
        if self.closed:
            raise ValueError("the checkpoint is closed")
        return Budget("max_bytes", self.max_bytes, "the bytes to produce")

    def name_budgets(self) -> tuple[Budget, Budget]:
        """Return the budgets of one table's names: their number, and their text."""
        count = Budget("max_tensors", self.limits.max_tensors, "the number of tensor names")
        return count, Budget("max_bytes", self.max_bytes, "the text of the tensors' names")

    # The caller's files

    @counting
    def adopt(self, source: S) -> S:
        """Take on one of the caller's files, to be closed with the checkpoint."""
        self._adopted.append(source)
        self.size += source.size
        self._memory.allow_for(source.size)
        return source

    def spans(self, folder: Folder, names: Sequence[str]) -> list[Span | None]:
        """Open and adopt these files of a folder. `None` stands for one that it lacks."""
        spans = list(folder.spans(names, self.adopt))
        self.files += [name for name, span in zip(names, spans, strict=True) if span]
        return spans

    def versions(self) -> tuple[Hashable, ...]:
        """Return each file's size and version, by which another process notices a change."""
        return tuple((source.size, source.version) for source in self._adopted)

    def memory(self) -> list[Array]:
        """Return the caller's buffers that are being read from, which no result may overlap."""
        return [source.handle() for source in self._adopted if isinstance(source, BufferSource)]

    # What opening unpacks

    @counting
    def charge(self, nbytes: int, what: str = "the inflated data") -> None:
        """Count bytes that opening has produced against `max_bytes`."""
        self._inflated += nbytes
        if self._inflated > self.max_bytes:
            raise exceeded("max_bytes", self.max_bytes, what)

    def hold_json(self, nbytes: int) -> None:
        """Count JSON that is about to be parsed against `max_memory`."""
        self._memory.spend(nbytes * Cost.JSON_BYTE)

    def charged(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the chunks, charging for each."""
        for chunk in chunks:
            self.charge(len(chunk))
            yield chunk

    def keep(self, chunks: Iterable[bytes]) -> Source:
        """Store unpacked bytes as a source, which is closed with the checkpoint."""
        source = spool(chunks)
        self.unpacked.append(source)
        return source

    def keep_all(self, streams: Iterable[Callable[[], Iterable[bytes]]]) -> list[Span]:
        """Store many streams in one source, and return the span of each, or else its fault."""
        places: list[Span | range] = []

        def joined() -> Iterator[bytes]:
            position = 0
            for stream in streams:
                start = position
                try:
                    for chunk in stream():
                        position += len(chunk)
                        yield chunk
                    places.append(range(start, position))
                except FAULTS as error:
                    places.append(Span.failed(error))

        source = self.keep(joined())
        return [Span(source, at.start, at.stop) if isinstance(at, range) else at for at in places]

    def decompressed(self, kind: str, source: Source, start: int, end: int) -> Iterable[bytes]:
        """Return a compressed range's content, in chunks."""
        from .._io.decompress import Streams

        content = Streams(kind, source, start, end, self._memory.limit)
        if not content.may_exceed(self.max_bytes - self._inflated):
            return self.charged(content)
        # It may be a bomb, so it is measured before any of it is stored.
        for _ in self.charged(content):
            pass
        return content

    def unpack(self, record: Record) -> Record:
        """Return a record's content as a bare range, inflated if need be."""
        if record.method != DEFLATED:
            start = self.backend.content_start(record)
            return bare_record(record.source, record.name, start, record.size)
        self.charge(record.size)
        return bare_record(self.keep(self.backend.chunks(record)), record.name, 0, record.size)

    def head(self, record: Record, length: int) -> bytes:
        """Return a record's first bytes, or none if they cannot be had."""
        with suppress(UnsupportedError):
            start = self.backend.content_start(record)
            if record.method != DEFLATED:
                return record.source.read(start, min(record.packed, length))
            from .._io.decompress import inflate_head

            # Deflating makes no data this many times longer.
            return inflate_head(record.source.read(start, min(record.packed, 4 * length)), length)
        return b""

    def content(self, record: Record) -> bytes:
        """Return a small record's content, checked against its CRC."""
        self.charge(record.size if record.method == DEFLATED else 0)
        self.hold_json(record.size)
        return b"".join(self.backend.chunks(record))

    def close(self) -> None:
        """Close every source. Nothing more can be read."""
        self.closed = True
        for source in (*self._adopted, *self.unpacked):
            source.close()
