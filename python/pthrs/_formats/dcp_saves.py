"""The `torch.save` archives that lie end to end in a distributed checkpoint's data files."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Self, TypeVar

from .._base import errors
from .._base.errors import FAULTS, CorruptCheckpointError, UnsupportedError, quote
from .._io.folders import Span
from .._read.context import Context
from .._table.records import DEFLATED, Problem, Record, Shape, Tensor, bare_record
from .._table.table import Table
from .dcp_metadata import Place
from .shards import Shards

T = TypeVar("T")

_ZSTD = r"stream\.zstd/1(\.[0-9.]*)?"


class Save(NamedTuple):
    """What is kept of one archive: a table for each of a million pieces would be too much."""

    tensor: Tensor | None
    globals: frozenset[str]
    records: Sequence[Record]


class Piece(NamedTuple):
    """A piece that has not been parsed, with the places where ranks saved it."""

    saves: "Saves"
    copies: Sequence[Place]
    dtype: str
    shape: Shape

    def __call__(self) -> Tensor:
        return self.saves.piece(self.copies, self.dtype, self.shape)

    def prepare(self, pieces: Sequence[Self]) -> None:
        self.saves.prepare([place for piece in pieces for place in piece.copies])


def rank_of(file: str) -> int | None:
    """The rank that wrote a data file, if its name tells."""
    match = re.fullmatch(r"__([0-9]{1,9})_[0-9]+\.distcp", file)
    return int(match[1]) if match else None


class Saves:
    """Parses each archive when it is first needed."""

    def __init__(self, shards: Shards, places: Iterable[Place]) -> None:
        self._shards = shards
        self._places = sorted(set(places), key=lambda p: (p.file, p.span.start, p.span.stop))
        self._known: dict[Place, Save | Problem] = {}
        self._globals: dict[frozenset[str], frozenset[str]] = {}
        # With spans that overlap, a small file could take any time to parse.
        for one, following in pairwise(self._places):
            if one.file == following.file and following.span.start < one.span.stop:
                raise CorruptCheckpointError(
                    f"the metadata has entries that overlap at byte {following.span.start} "
                    f"of {quote(one.file)}"
                )
        shards.open(place.file for place in self._places)
        self._is_remote = shards.is_remote()
        # A zstd frame can only be read from its start, so all are unpacked now, into one source.
        packed = [place for place in self._places if re.fullmatch(_ZSTD, place.transform or "")]
        spans = shards.context.keep_all(partial(self._unpack, p) for p in packed) if packed else []
        self._unpacked = dict(zip(packed, spans, strict=True))

    def _unpack(self, place: Place) -> Iterator[bytes]:
        source, start, end, *_ = self._shards.span(place.file, place.span)
        with errors.Within(f"file {quote(place.file)}"):
            yield from self._shards.context.decompressed("zstd", source, start, end)

    def check(self, place: Place) -> Span:
        """Where an archive is, unless something is known to be wrong without reading it."""
        if place in self._unpacked:
            return self._unpacked[place].sound()
        span = self._shards.span(place.file, place.span)
        if place.transform is not None:
            raise UnsupportedError(
                f"it was saved through the extension {quote(place.transform)}; "
                "save it again without that"
            )
        return span

    def parse(self, place: Place) -> Table:
        span = self.check(place)
        try:
            table = self._shards.parse(place.file, span)
        except (errors.LimitError, UnsupportedError):
            raise
        except errors.CheckpointError as error:
            # The metadata says that an archive is here, so anything else is damage.
            raise CorruptCheckpointError(f"{error} (at byte {place.span.start})") from None
        # A piece's attributes mean nothing to the whole.
        first, *others = table.names() or [""]
        alone = first == "tensor" and all(name.startswith("tensor.") for name in others)
        alone &= not table.skip_data
        names = frozenset(table.globals())
        names, records = self._globals.setdefault(names, names), table.records().records()
        self._known[place] = Save(table.tensor(0) if alone else None, names, records)
        return table

    def _save(self, place: Place) -> Save:
        if place not in self._known:
            try:
                self._shards.names.spend(max(0, self.parse(place).length - 1))
            except FAULTS as error:
                self._known[place] = Problem.of(error)
        known = self._known[place]
        if isinstance(known, Problem):
            raise known.error()
        return known

    def ahead(self, items: Sequence[T], places: Callable[[T], Iterable[Place]]) -> Iterator[T]:
        """Items whose `places` are about to be parsed."""

        def parts(item: T) -> Iterator[tuple[str, range]]:
            return (p[:2] for p in places(item) if p.transform is None and p not in self._known)

        return self._shards.ahead(items, parts)

    def prepare(self, places: Sequence[Place]) -> None:
        """Parse now, together, what would take requests one after another."""
        for place in self.ahead(places, lambda place: [place]) if self._is_remote else ():
            with suppress(*FAULTS):
                self._save(place)

    def sound(self) -> Iterator[Save]:
        """Every archive that can be parsed. The others are some tensor's problem."""
        self.prepare(self._places)
        for place in self._places:
            try:
                yield self._save(place)
            except FAULTS:
                continue

    def tensor(self, place: Place) -> Tensor:
        tensor, where = self._save(place).tensor, f"its piece in {quote(place.file)}"
        if tensor is None or tensor.ragged:
            raise CorruptCheckpointError(f"{where} is not one tensor with values")
        if tensor.problem:
            raise errors.prefixed(where, tensor.problem.error())
        return tensor

    def piece(self, copies: Sequence[Place], dtype: str, shape: Shape) -> Tensor:
        """The tensor that one rank or several saved, if it is the one declared."""
        tensor = self.tensor(copies[0])
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise CorruptCheckpointError(
                f"its piece in {quote(copies[0].file)} is {tensor.dtype}{list(tensor.shape)}, "
                f"but the metadata says {dtype}{list(shape)}"
            )
        if (other := self.dissenter(copies)) is not None:
            files = errors.listing([copies[0].file, other.file])
            why = f"ranks saved different values of it, in {files}, so it is ambiguous"
            raise CorruptCheckpointError(why)
        return tensor

    def dissenter(self, copies: Sequence[Place]) -> Place | None:
        """A copy that differs from the first."""
        first = self._checksums(copies[0]) if len(copies) > 1 else None
        return next((copy for copy in copies[1:] if self._checksums(copy) != first), None)

    def _checksums(self, place: Place) -> list[tuple[int, int]]:
        source, start, end, *_ = self.check(place)
        whole = bare_record(source, b"", start, end - start)
        return [
            (record.size, checksum(self._shards.context, record))
            for record in self._save(place).records or [whole]
            if not record.name.endswith(b"/serialization_id")
        ]


def checksum(context: Context, record: Record) -> int:
    """A record's CRC, worked out if it has none."""
    crc = record.crc
    if not crc:
        context.charge(record.size if record.method == DEFLATED else 0)
        for chunk in context.backend.chunks(record):
            crc = context.backend.crc32(chunk, crc)
    return crc
