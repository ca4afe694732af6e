"""The `torch.save` archives that lie end to end in a distributed checkpoint's data files.

Each holds one piece of a tensor, or one other value, and is parsed when it is first needed. The
archives of pieces that have one shape and dtype differ only in their data and its checksums. So
one of them is parsed, and the others' remaining bytes are compared with its.
"""

import re
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from .._base.dtypes import CODES, NAMES, Array
from .._base.errors import (
    FAULTS,
    CheckpointError,
    CorruptCheckpointError,
    LimitError,
    UnsupportedError,
    Within,
    prefixed,
    quote,
)
from .._io.folders import Span
from .._io.sources import Source
from .._read.context import Context
from .._table.columns import Tensors, blank, joined, tabulated
from .._table.records import DEFLATED, STORED, Problem, Record, Tensor, bare_record, broken
from .._table.table import Table
from .._table.vectors import distinct, firsts, grouped, unpadded, vector
from .dcp_metadata import Places
from .shards import Shards, read_arrays

T = TypeVar("T")

_ZSTD = re.compile(r"stream\.zstd/1(\.[0-9.]*)?")
#: The record of a ZIP that tells one save from another, and that no parser reads.
_SERIALIZATION_ID = b"/serialization_id"
_UNPARSED = -1
# torch surrounds a tensor's data with about 1.5 kB. What has far more is parsed by itself.
_LONGEST_FRAME = 16 << 10
# Comparing some archives with a template costs about as much as parsing two or three.
_FEWEST_COMPARED = 4
_COMPARED_AT_ONCE = 4096
# In a ZIP: where a local header and a directory entry have the CRC, and the entry's three lengths.
_LOCAL_CRC = 14
_ENTRY_CRC = 16
_ENTRY = struct.Struct("<28xHHH12x")


def rank_of(file: str) -> int | None:
    """Return the rank that wrote a data file, if its name tells."""
    match = re.fullmatch(r"__([0-9]{1,9})_[0-9]+\.distcp", file)
    return int(match[1]) if match else None


def checksum(context: Context, record: Record) -> int:
    """Return a record's CRC, worked out if it has none."""
    crc = record.crc
    if not crc:
        context.charge(record.size if record.method == DEFLATED else 0)
        for chunk in context.backend.chunks(record):
            crc = context.backend.crc32(chunk, crc)
    return crc


class _Frame(NamedTuple):
    """The bytes of an archive before and after its tensor's data.

    Attributes:
        head: How many of them come before it.
        fixed: Which of them a parser looks at, other than the data's CRC.
        crc_at: Where among them the ZIP's directory has that CRC.
    """

    content: Array
    head: int
    fixed: Array
    crc_at: int
    #: Whether the archive has CRCs.
    is_summed: bool


class _Piece(NamedTuple):
    """What is kept of a parsed archive: a table for each of a million would be too much."""

    #: One column, whose special entry has the problem if there is one.
    columns: Tensors
    globals: frozenset[str] = frozenset()


class Archives:
    """The distinct archives of a checkpoint, in the order in which they lie.

    Attributes:
        of_entry: For each of the places that it was given, the number of its archive.
        sources: Those that the archives are in.
        file: For each archive, the position of its file's name.
        source, start: For each, the position of its source or -1 if it cannot be read, and where
            in that source it starts.
    """

    def __init__(
        self, shards: Shards, places: Places, files: Sequence[str], transforms: Sequence[str]
    ) -> None:
        self._shards = shards
        self._files = files
        self._transforms = transforms
        self._places, self.of_entry = _distinct_places(places, files)
        self.file = self._places.file
        shards.open(files[file] for file in distinct(self.file).tolist())
        self._is_remote = shards.is_remote()
        self._unpacked = self._unpack_all()
        self._locate()

        #: For each archive, the one whose parse stands for its own, and its data's CRC.
        self._parsed_as = np.full(len(self.file), _UNPARSED)
        self._crc = np.zeros(len(self.file), np.int64)
        self._pieces: dict[int, _Piece] = {}
        #: By length, dtype and shape: an archive that has been parsed, and its frame if it has one.
        self._templates: dict[Hashable, tuple[int, _Frame | None]] = {}
        self._checksums: dict[int, list[tuple[int, int]]] = {}
        self._distinct_globals: dict[frozenset[str], frozenset[str]] = {}

    def file_name(self, archive: int) -> str:
        return self._files[int(self.file[archive])]

    def _part(self, archive: int) -> range:
        start = int(self._places.start[archive])
        return range(start, start + int(self._places.length[archive]))

    def _unpack_all(self) -> dict[int, Span]:
        """Unpack all the zstd frames into one source, since one can only be read from its start."""
        is_zstd = np.array([bool(_ZSTD.fullmatch(text)) for text in self._transforms])
        packed = np.flatnonzero(is_zstd[self._places.transform]).tolist()
        if not packed:
            return {}
        spans = self._shards.context.keep_all(partial(self._unpack, archive) for archive in packed)
        return dict(zip(packed, spans, strict=True))

    def _unpack(self, archive: int) -> Iterator[bytes]:
        file = self.file_name(archive)
        span = self._shards.span(file, self._part(archive))
        with Within(f"file {quote(file)}"):
            yield from self._shards.context.decompressed("zstd", span.source, span.start, span.end)

    def _locate(self) -> None:
        """Work out for all the archives what `span` gives for one."""
        positions: dict[Source, int] = {}
        source = np.full(len(self._files), -1)
        start = np.zeros(len(self._files), np.int64)
        size = np.zeros(len(self._files), np.int64)
        self._has_outer_crcs = False
        for file, name in enumerate(self._files):
            span = self._shards.files.get(name)
            if span and not span.fault:
                source[file] = positions.setdefault(span.source, len(positions))
                start[file] = span.start
                size[file] = span.end - span.start
                self._has_outer_crcs |= span.check is not None

        places = self._places
        is_readable = (places.length <= size[self.file] - places.start) & (places.transform == 0)
        self.source = np.where(is_readable, source[self.file], -1)
        self.start = start[self.file] + places.start
        self._length = places.length.copy()
        for archive, span in self._unpacked.items():
            if not span.fault:
                self.source[archive] = positions.setdefault(span.source, len(positions))
                self.start[archive] = span.start
                self._length[archive] = span.end - span.start
        self.sources = list(positions)

    def span(self, archive: int) -> Span:
        """Return where an archive is. Raises if it is known to be unreadable."""
        if archive in self._unpacked:
            return self._unpacked[archive].sound()
        span = self._shards.span(self.file_name(archive), self._part(archive))
        if transform := self._transforms[self._places.transform[archive]]:
            raise UnsupportedError(
                f"it was saved through the extension {quote(transform)}; save it again without that"
            )
        return span

    def parse(self, archive: int) -> Table:
        """Return an archive's table, of which nothing is kept."""
        span = self.span(archive)
        try:
            return self._shards.parse(self.file_name(archive), span)
        except (LimitError, UnsupportedError):
            raise
        except CheckpointError as error:
            # The metadata says that an archive is here, so anything else is damage.
            raise CorruptCheckpointError(f"{error} (at byte {self._part(archive).start})") from None

    def ahead(self, items: Sequence[T], archives: Callable[[T], Iterable[int]]) -> Iterator[T]:
        """Yield items whose archives are about to be parsed, prefetching remote ones."""

        def parts(item: T) -> Iterator[tuple[str, range]]:
            for archive in archives(item):
                if not self._places.transform[archive]:
                    yield self.file_name(archive), self._part(archive)

        return self._shards.ahead(items, parts)

    def checksums(self, archive: int) -> list[tuple[int, int]]:
        """Return the size and the CRC of each record, which equal values' archives share."""
        if archive not in self._checksums:
            span = self.span(archive)
            whole = bare_record(span.source, b"", span.start, span.end - span.start)
            self._checksums[archive] = [
                (record.size, checksum(self._shards.context, record))
                for record in self.parse(archive).records().records() or [whole]
                if not record.name.endswith(_SERIALIZATION_ID)
            ]
        return self._checksums[archive]

    def tensor(self, archive: int) -> Tensor:
        """Return the tensor that a piece's archive holds. Raises if it holds none."""
        if self._parsed_as[archive] == _UNPARSED:
            self._parse_piece(archive)
        tensor = self._columns(vector([archive])).tensor(0)
        if tensor.problem:
            raise tensor.problem.error()
        return tensor

    def globals(self, pieces: Tensors) -> set[str]:
        """Return the names that all the archives mention. Those of `pieces` are the quickest."""
        self._parse_all(pieces, concurrent=True)
        self._parse_each(np.flatnonzero(self.source >= 0), concurrent=True)
        return set().union(*(piece.globals for piece in list(self._pieces.values())))

    def parse_pieces(self, pieces: Tensors, concurrent: bool) -> Tensors:
        """Return columns, in the same order, for what the files hold of these unparsed pieces.

        Each has the number of its archive as its `elements`. A piece that is not what the
        metadata declares gets a problem.
        """
        self._parse_all(pieces, concurrent)
        found = self._columns(pieces.elements).widened(len(pieces.shape))
        found.specials = specials = list(found.specials)
        axes = len(pieces.shape)
        is_as_declared = (found.dtype == pieces.dtype) & (found.ndim == pieces.ndim)
        is_as_declared &= (found.shape[:axes] == pieces.shape).all(axis=0)
        # The columns of a special tensor do not say all, so its object decides.
        for at in np.flatnonzero(~is_as_declared | (found.special != 0)).tolist():
            tensor = found.tensor(at)
            dtype = NAMES[pieces.dtype[at]]
            shape = tuple(pieces.shape[: pieces.ndim[at], at].tolist())
            if not tensor.problem and (tensor.dtype, tensor.shape) != (dtype, shape):
                text = (
                    f"its piece in {quote(self.file_name(pieces.elements[at]))} is "
                    f"{tensor.dtype}{list(tensor.shape)}, but the metadata says "
                    f"{dtype}{list(shape)}"
                )
                specials.append(broken(None, Problem("corrupt", text)))
                found.special[at] = len(specials)

        found.ndim[:] = pieces.ndim
        found.shape[:axes] = pieces.shape
        found.shape[axes:] = 1
        found.corner[:axes] = pieces.corner
        found.record[:] = pieces.elements
        found.rank[:] = pieces.rank
        found.file[:] = len(found.labels) + self.file[pieces.elements]
        found.labels = [*found.labels, *self._files]
        return found

    def _columns(self, archives: Array) -> Tensors:
        """Return the tensor of each of these archives, all of which have been parsed."""
        parsed_as = self._parsed_as[archives]
        templates = distinct(parsed_as)
        columns = joined([self._pieces[template].columns for template in templates.tolist()])
        columns = columns.take(templates.searchsorted(parsed_as))

        # One that was only compared has the same tensor at another place, with another CRC.
        moved = np.flatnonzero(parsed_as != archives)
        shift = self.start[archives[moved]] - self.start[parsed_as[moved]]
        columns.start[moved] += shift
        columns.end[moved] += shift
        columns.crc[moved] = self._crc[archives[moved]]
        # Records are told apart by their source's position, so no source may be listed twice.
        positions = {source: position for position, source in enumerate(columns.sources)}
        used = distinct(self.source[archives[moved]])
        renumbered = vector(positions.setdefault(self.sources[at], len(positions)) for at in used)
        columns.source[moved] = renumbered[used.searchsorted(self.source[archives[moved]])]
        columns.sources = list(positions)
        return columns

    def _parse_all(self, pieces: Tensors, concurrent: bool) -> None:
        """See to it that the archive of each of these pieces is parsed, or matches one that is."""
        unparsed = np.flatnonzero(self._parsed_as[pieces.elements] == _UNPARSED)
        if not len(unparsed):
            return
        # A distant archive costs its requests and little else, so each is simply parsed.
        if not self._is_remote:
            self._match_templates(pieces.take(unparsed))
        self._parse_each(np.sort(pieces.elements[unparsed]), concurrent)

    def _parse_each(self, archives: Array, concurrent: bool) -> None:
        left = dict.fromkeys(archives[self._parsed_as[archives] == _UNPARSED].tolist())
        for archive in self.ahead(list(left), lambda one: [one]) if concurrent else left:
            self._parse_piece(archive)

    def _match_templates(self, pieces: Tensors) -> None:
        """Parse one archive of each length, dtype and shape, and compare the others with it."""
        archives = pieces.elements
        length = self._length[archives]
        first_alike = firsts(length, pieces.dtype, pieces.ndim, pieces.shape)
        is_common = np.bincount(first_alike)[first_alike] >= _FEWEST_COMPARED
        chosen = np.flatnonzero(is_common & (self.source[archives] >= 0))
        for first, members in grouped(first_alike, chosen):
            (shape,) = unpadded(pieces.shape[:, [first]], pieces.ndim[[first]])
            key = (int(length[first]), int(pieces.dtype[first]), shape)
            alike = np.sort(archives[members])
            if key not in self._templates:
                template = int(alike[0])
                table = self._parse_piece(template)
                frame = self._frame_of(template, table) if table else None
                self._templates[key] = (template, frame)
                alike = alike[alike != template]
            template, frame = self._templates[key]
            if frame is None:
                continue
            for start in range(0, len(alike), _COMPARED_AT_ONCE):
                self._compare(alike[start : start + _COMPARED_AT_ONCE], template, frame)

    def _parse_piece(self, archive: int) -> Table | None:
        """Parse a piece's archive and keep its tensor. Return its table, unless it has a fault."""
        where = f"its piece in {quote(self.file_name(archive))}"
        mentioned: frozenset[str] = frozenset()
        table = None
        try:
            parsed = self.parse(archive)
            mentioned = frozenset(parsed.globals())
            columns = _lone_tensor(parsed, where)
            self._shards.names.spend(parsed.length - 1)
            table = parsed
        except FAULTS as error:
            columns = tabulated([broken(None, Problem.of(error))])
        mentioned = self._distinct_globals.setdefault(mentioned, mentioned)
        self._pieces[archive] = _Piece(columns, mentioned)
        self._parsed_as[archive] = archive
        return table

    def _frame_of(self, archive: int, table: Table) -> _Frame | None:
        """Return the frame of a ZIP whose tensor is plain and stored in it, and else `None`."""
        tensor = self._pieces[archive].columns
        if table.format != "zip" or table.length != 1 or tensor.special[0]:
            return None
        (data,) = tensor.records()
        span = self.span(archive)
        records = table.records().records()
        if data not in records or data.source is not span.source or data.method != STORED:
            return None
        if span.end - span.start - data.size > _LONGEST_FRAME:
            return None
        # An archive without CRCs has to be checked by the one that it was packed in.
        if self._has_outer_crcs and not all(record.crc for record in records if record.size):
            return None
        try:
            return _read_frame(self._shards.context, span, records, data)
        except FAULTS:
            return None

    def _compare(self, archives: Array, template: int, frame: _Frame) -> None:
        """Let a template's parse stand for those of the archives that have the same frame."""
        tail = len(frame.content) - frame.head
        ranges = blank(2 * len(archives), 1, self.sources)
        ranges.source[:] = self.source[archives].repeat(2)
        ranges.start[0::2] = self.start[archives]
        ranges.start[1::2] = self.start[archives] + self._length[archives] - tail
        ranges.size[0::2] = frame.head
        ranges.size[1::2] = tail
        ranges.end[:] = ranges.start + ranges.size
        ranges.packed[:] = ranges.shape[0] = ranges.size
        ranges.record[:] = np.arange(len(ranges))
        ranges.dtype[:] = CODES["uint8"]
        ranges.ndim[:] = ranges.strides[0] = 1
        arrays = [array for array in read_arrays(self._shards.context, ranges) if array is not None]
        if len(arrays) < len(ranges):
            return

        frames = np.concatenate(arrays).reshape(len(archives), -1)
        crcs = frames[:, frame.crc_at : frame.crc_at + 4].copy().view("<u4")[:, 0]
        frames ^= frame.content
        frames &= frame.fixed
        # A CRC of 0 among others marks a file that was saved without its data.
        matches = ~frames.any(axis=1) & ((crcs != 0) == frame.is_summed)
        self._crc[archives[matches]] = crcs[matches]
        self._parsed_as[archives[matches]] = template


def _distinct_places(places: Places, files: Sequence[str]) -> tuple[Places, Array]:
    """Return the distinct places in the order in which they lie, and each one's position there."""
    order = np.lexsort(places[::-1])
    places = places.take(order)
    is_new = np.zeros(len(order), bool)
    is_new[:1] = True
    for column in places:
        is_new[1:] |= column[1:] != column[:-1]
    positions = np.empty_like(order)
    positions[order] = is_new.cumsum() - 1
    places = places.take(is_new)

    # With archives that overlap, a small file could take any time to parse.
    overlaps = (np.diff(places.file) == 0) & (np.diff(places.start) < places.length[:-1])
    if overlaps.any():
        later = overlaps.argmax() + 1
        raise CorruptCheckpointError(
            f"the metadata has entries that overlap at byte {places.start[later]} "
            f"of {quote(files[places.file[later]])}"
        )
    return places, positions


def _lone_tensor(table: Table, where: str) -> Tensors:
    """Return the column of a piece's tensor, whose attributes mean nothing to the whole."""
    first, *others = table.names() or [""]
    is_alone = first == "tensor" and all(name.startswith("tensor.") for name in others)
    if not is_alone or table.skip_data or table.ragged:
        raise CorruptCheckpointError(f"{where} is not one tensor with values")
    tensors, slots, _ = table.columns()
    if tensors.special[slots[0]] and (problem := table.tensor(0).problem):
        raise prefixed(where, problem.error())
    return tensors.take(slots[:1])


def _read_frame(context: Context, span: Span, records: Sequence[Record], data: Record) -> _Frame:
    """Return the frame around one of the records of the ZIP that fills a span."""
    data_start = context.backend.content_start(data)
    data_end = data_start + data.size
    content = span.source.read(span.start, data_start - span.start)
    content += span.source.read(data_end, span.end - data_end)

    def position(offset: int) -> int:
        """Return where an offset in the source is in the frame."""
        return offset - span.start - (data.size if offset >= data_end else 0)

    fixed = np.full(len(content), 0xFF, np.uint8)
    crc_at = 0
    # The directory follows the last record, and lists them in the order that they have here.
    entry = position(max(record.end for record in records))
    for record in records:
        if record == data or record.name.endswith(_SERIALIZATION_ID):
            # Its content, the descriptor after that, and the two other places of its CRC.
            start = context.backend.content_start(record)
            fixed[position(start) : position(record.end)] = 0
            fixed[position(record.start) + _LOCAL_CRC :][:4] = 0
            fixed[entry + _ENTRY_CRC :][:4] = 0
        if record == data:
            crc_at = entry + _ENTRY_CRC
        entry += _ENTRY.size + sum(_ENTRY.unpack_from(content, entry))
    head = data_start - span.start
    return _Frame(np.frombuffer(content, np.uint8), head, fixed, crc_at, is_summed=data.crc != 0)
