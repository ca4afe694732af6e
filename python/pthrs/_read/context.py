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
        salvage: Whether a file that is cut short opens, with a problem for each tensor it lost.
        files: Those chosen there so far.
        unpacked: The sources made from the caller's, which no other process can open by itself.
        verified: The records whose CRCs have been checked, so need not be again.
    """

    def __init__(self, label: str, backend: Backend, limits: Limits) -> None:
        self.label, self.backend, self.limits = label, backend, limits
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

    @property
    def max_bytes(self) -> int:
        return byte_limit(self.limits, self.size)

    def parsing(self, roots: Sequence[str] = ()) -> Parsing:
        limits = self.limits
        left = self.max_bytes - self._inflated
        counts = limits.max_objects, limits.max_tensors, limits.max_depth
        return Parsing(left, *counts, self._memory, roots)

    def sibling(self) -> "Context":
        """For a checkpoint inside this one: with no sources yet, and what is left of the limits."""
        other = Context(self.label, self.backend, self.limits)
        other.size, other._inflated, other._memory = self.size, self._inflated, self._memory
        other.salvage = self.salvage
        return other

    def apart(self, inflating: int) -> "Context":
        """As `sibling`, but with allowances of its own, for work that this one must outlast."""
        most = min(self.max_bytes, inflating)
        other = Context(self.label, self.backend, replace(self.limits, max_bytes=most))
        other._memory.allow_for(self.size)
        return other

    def output_budget(self) -> Budget:
        """What one reading call may produce."""
        if self.closed:
            raise ValueError("the checkpoint is closed")
        return Budget("max_bytes", self.max_bytes, "the bytes to produce")

    def name_budgets(self) -> tuple[Budget, Budget]:
        """How many names one table may have, and how much text."""
        count = Budget("max_tensors", self.limits.max_tensors, "the number of tensor names")
        return count, Budget("max_bytes", self.max_bytes, "the text of the tensors' names")

    @counting
    def adopt(self, source: S) -> S:
        """Take on one of the caller's files, to be closed with the checkpoint."""
        self._adopted.append(source)
        self.size += source.size
        self._memory.allow_for(source.size)
        return source

    def spans(self, folder: Folder, names: Sequence[str]) -> list[Span | None]:
        """Choose and take on those of these files that a folder has."""
        spans = list(folder.spans(names, self.adopt))
        self.files += [name for name, span in zip(names, spans, strict=True) if span]
        return spans

    def versions(self) -> tuple[Hashable, ...]:
        """What another process would find too, unless one of the files has been replaced."""
        return tuple((source.size, source.version) for source in self._adopted)

    def memory(self) -> list[Array]:
        """The caller's own bytes that are being read from."""
        return [source.handle() for source in self._adopted if isinstance(source, BufferSource)]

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
        for chunk in chunks:
            self.charge(len(chunk))
            yield chunk

    def keep(self, chunks: Iterable[bytes]) -> Source:
        """Unpacked bytes as a source, to be closed with the checkpoint."""
        self.unpacked.append(source := spool(chunks))
        return source

    def keep_all(self, streams: Iterable[Callable[[], Iterable[bytes]]]) -> list[Span]:
        """As `keep`, with one source for any number. A fault in one spares the others."""
        ends: list[Span | tuple[int, int]] = []

        def joined() -> Iterator[bytes]:
            at = 0
            for stream in streams:
                start = at
                try:
                    for chunk in stream():
                        at += len(chunk)
                        yield chunk
                    ends.append((start, at))
                except FAULTS as error:
                    ends.append(Span.failed(error))

        source = self.keep(joined())
        return [end if isinstance(end, Span) else Span(source, *end) for end in ends]

    def decompressed(self, kind: str, source: Source, start: int, end: int) -> Iterable[bytes]:
        """A compressed range's content. What looks like a bomb is measured before any is given."""
        from .._io.decompress import Streams

        content = Streams(kind, source, start, end, self._memory.limit)
        if not content.may_exceed(self.max_bytes - self._inflated):
            return self.charged(content)
        for _ in self.charged(content):
            pass
        return content

    def unpack(self, record: Record) -> Record:
        """A record's content as a bare range, inflated if need be."""
        if record.method != DEFLATED:
            start = self.backend.content_start(record)
            return bare_record(record.source, record.name, start, record.size)
        self.charge(record.size)
        return bare_record(self.keep(self.backend.chunks(record)), record.name, 0, record.size)

    def head(self, record: Record, length: int) -> bytes:
        """A record's first bytes, or none if they cannot be had."""
        with suppress(UnsupportedError):
            start = self.backend.content_start(record)
            if record.method != DEFLATED:
                return record.source.read(start, min(record.packed, length))
            from .._io.decompress import inflate_head

            # Deflating makes no data this many times longer.
            return inflate_head(record.source.read(start, min(record.packed, 4 * length)), length)
        return b""

    def content(self, record: Record) -> bytes:
        """A small record's content, checked against its CRC."""
        self.charge(record.size if record.method == DEFLATED else 0)
        self.hold_json(record.size)
        return b"".join(self.backend.chunks(record))

    def close(self) -> None:
        self.closed = True
        for source in (*self._adopted, *self.unpacked):
            source.close()
