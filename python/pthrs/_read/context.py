"""What one open checkpoint holds on to: its backend, its limits and its sources."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from .._backends.protocol import Backend
from .._base.dtypes import Array
from .._base.limits import Budget, Limits, Parsing, byte_limit, exceeded
from .._io import inflate
from .._io.sources import BufferSource, Source, spool
from .._model.records import DEFLATED, Record, bare_record

S = TypeVar("S", bound=Source)


class Context:
    """Shared by the code that opens a checkpoint and the code that reads it.

    Attributes:
        label: The source, fit for a message.
        size: The bytes of the caller's own sources opened so far; `max_bytes` grows with it.
    """

    def __init__(self, label: str, backend: Backend, limits: Limits) -> None:
        self.label, self.backend, self.limits = label, backend, limits
        self.size = 0
        self.closed = False
        self._sources: list[Source] = []
        self._adopted: list[Source] = []
        self._inflated = 0

    @property
    def max_bytes(self) -> int:
        return byte_limit(self.limits, self.size)

    def parsing(self, roots: Sequence[str] = ()) -> Parsing:
        limits = self.limits
        left = self.max_bytes - self._inflated
        return Parsing(left, limits.max_objects, limits.max_tensors, limits.max_depth, roots)

    def output_budget(self) -> Budget:
        """What one reading call may produce."""
        if self.closed:
            raise ValueError("the checkpoint is closed")
        return Budget("max_bytes", self.max_bytes, "the bytes to produce")

    def name_budgets(self) -> tuple[Budget, Budget]:
        """How many names one table may have, and how much text."""
        count = Budget("max_tensors", self.limits.max_tensors, "the number of tensor names")
        return count, Budget("max_bytes", self.max_bytes, "the text of the tensors' names")

    def adopt(self, source: S) -> S:
        """Take on one of the caller's files, to be closed with the checkpoint."""
        self._sources.append(source)
        self._adopted.append(source)
        self.size += source.size
        return source

    def versions(self) -> tuple[Hashable, ...]:
        """What another process would find too, unless one of the files has been replaced."""
        return tuple((source.size, source.version) for source in self._adopted)

    def memory(self) -> list[Array]:
        """The caller's own bytes that are being read from."""
        return [source.handle() for source in self._adopted if isinstance(source, BufferSource)]

    def charge(self, nbytes: int, what: str = "the inflated data") -> None:
        """Count bytes that opening has produced against `max_bytes`."""
        self._inflated += nbytes
        if self._inflated > self.max_bytes:
            raise exceeded("max_bytes", self.max_bytes, what)

    def gunzip(self, source: Source, start: int, end: int) -> Source:
        """A gzip stream's content. One that looks like a bomb is measured before any is kept."""

        def charged(chunks: Iterable[bytes]) -> Iterator[bytes]:
            for chunk in chunks:
                self.charge(len(chunk))
                yield chunk

        chunks = charged(inflate.inflate_gzip(source, start, end))
        if inflate.gzip_may_exceed(source, start, end, self.max_bytes - self._inflated):
            for _ in chunks:
                pass
            chunks = inflate.inflate_gzip(source, start, end)
        self._sources.append(spool(chunks))
        return self._sources[-1]

    def unpack(self, record: Record) -> Record:
        """A record's content as a bare range, inflated if need be."""
        if record.method != DEFLATED:
            start = self.backend.content_start(record)
            return bare_record(record.source, record.name, start, record.size)
        self.charge(record.size)
        self._sources.append(spool(self.backend.chunks(record)))
        return bare_record(self._sources[-1], record.name, 0, record.size)

    def content(self, record: Record) -> bytes:
        """A small record's content, checked against its CRC."""
        self.charge(record.size if record.method == DEFLATED else 0)
        return b"".join(self.backend.chunks(record))

    def close(self) -> None:
        self.closed = True
        for source in self._sources:
            source.close()
