"""Any number of tensors, with their records and pieces, as one matrix of integers.

Working on the matrix's rows takes a few NumPy calls however many tensors there are. `records` has
the same facts as an object for each tensor, for the rare ones that need more than numbers.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from .._base.dtypes import CODES, NAMES, WIDTHS, Array
from .._io.sources import Source
from .info import PieceInfo, describe
from .records import INT64_MAX, Record, Shape, StoredPiece, Tensor, View, flat_view, row_major
from .vectors import any_set, are_distinct, firsts, padded, spread, unpadded


class _Fields(NamedTuple):
    """The rows before those of the axes, in order. `src/python/columns.rs` has the same order."""

    # The tensor's `Record`. The source is a position in `Tensors.sources`.
    source: int
    start: int
    end: int
    size: int
    packed: int
    header: int
    method: int
    crc: int
    elements: int
    #: Where the record's name is in `Tensors.text`.
    name_start: int
    name_end: int
    #: A number that is equal for tensors in the same record.
    record: int
    # Its `View`, with the dtype as a code.
    dtype: int
    big_endian: int
    offset: int
    ndim: int
    #: A position in `Tensors.labels`. An empty label is the CPU.
    device: int
    #: 0 if the columns say all. Otherwise one more than a position in `Tensors.specials`.
    special: int
    #: The position in `Tensors.labels` of the file that it is in. An empty label is no file.
    file: int
    #: For a piece, one more than the rank that saved it, or 0 if that is not known.
    rank: int
    #: For a sharded tensor, the slots of the pieces that tile it.
    first_piece: int
    piece_count: int


FIELDS = len(_Fields._fields)
_RECORD_FIELDS = _Fields._fields.index("record")


class PieceParser(Protocol):
    """Stands in `Tensors.specials` for all the pieces that are parsed only when they are read."""

    def parse_pieces(self, pieces: Tensors, concurrent: bool) -> Tensors:
        """Return columns, in the same order, for what the files hold of these unparsed pieces.

        One that cannot be parsed becomes a tensor with a problem.
        """


#: A tensor with a problem or with computed values, or what parses a piece.
Special: TypeAlias = Tensor | PieceParser


class Tensors:
    """A matrix, `data`, with a column for each tensor. A column's position is its *slot*.

    Each of `_Fields` is a row, and an attribute that views it. Three blocks of rows follow, each
    with a row for every axis of the tensor that has most, and at least one:

    Attributes:
        shape: The sizes. Spare axes have size 1.
        strides: The strides, in elements.
        corner: Where a piece lies in its whole, or a copy in its output.
    """

    def __init__(
        self,
        data: Array,
        sources: list[Source],
        text: bytes = b"",
        labels: Sequence[str] = ("",),
        specials: Sequence[Special] = (),
    ) -> None:
        self.data = data
        self.sources = sources
        self.text = text
        self.labels = labels
        self.specials = specials
        (
            self.source,
            self.start,
            self.end,
            self.size,
            self.packed,
            self.header,
            self.method,
            self.crc,
            self.elements,
            self.name_start,
            self.name_end,
            self.record,
            self.dtype,
            self.big_endian,
            self.offset,
            self.ndim,
            self.device,
            self.special,
            self.file,
            self.rank,
            self.first_piece,
            self.piece_count,
        ) = data[:FIELDS]
        axes = (len(data) - FIELDS) // 3
        self.shape = data[FIELDS : FIELDS + axes]
        self.strides = data[FIELDS + axes : -axes]
        self.corner = data[-axes:]

    def __len__(self) -> int:
        return len(self.record)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensors, (self.data, self.sources, self.text, self.labels, self.specials)

    # Other columns

    def like(self, data: Array) -> Tensors:
        """Return other columns that refer to the same sources, names, labels and specials."""
        return Tensors(data, self.sources, self.text, self.labels, self.specials)

    def take(self, slots: Array) -> Tensors:
        """Return a copy of some. Their pieces keep their slots here, so are looked up here."""
        return self.like(self.data.take(slots, axis=1))

    def between(self, first: int, last: int) -> Tensors:
        """Return a range of the slots, sharing its memory with these."""
        return self.like(self.data[:, first:last])

    def widened(self, axes: int) -> Tensors:
        """Return a copy with room for at least this many axes."""
        present = len(self.shape)
        if axes <= present:
            return self.like(self.data.copy())
        wide = self.like(np.zeros((FIELDS + 3 * axes, len(self)), np.int64))
        wide.data[:FIELDS] = self.data[:FIELDS]
        wide.shape[:present] = self.shape
        wide.shape[present:] = 1
        wide.strides[:present] = self.strides
        wide.corner[:present] = self.corner
        return wide

    def compacted(self) -> Tensors:
        """Return a copy of plain tensors that refers to no source, name or label of any others."""
        copy = self.like(self.data.copy())
        name_lengths = self.name_end - self.name_start
        owners, places = spread(name_lengths)
        copy.text = np.frombuffer(self.text, np.uint8)[self.name_start[owners] + places].tobytes()
        copy.name_end[:] = name_lengths.cumsum()
        copy.name_start[:] = copy.name_end - name_lengths
        used_sources, copy.source[:] = np.unique(self.source, return_inverse=True)
        copy.sources = [self.sources[at] for at in used_sources.tolist()]
        used_files, copy.file[:] = np.unique(self.file, return_inverse=True)
        copy.labels = [self.labels[at] for at in used_files.tolist()]
        copy.device[:] = 0
        copy.special[:] = 0
        copy.specials = ()
        return copy

    def viewing(self, slots: Array, views: Sequence[View]) -> Tensors:
        """Return compact columns for views that come from these tensors, and so their files."""
        made = of_views(views)
        made.labels = self.labels
        made.file[:] = self.file[slots]
        return made.compacted()

    def parsed(self, concurrent: bool) -> Tensors:
        """Return these columns, with what their files hold in place of any unparsed pieces.

        The numbers in the result's `record` mean nothing outside it.
        """
        result = self
        for number, parser in enumerate(self.specials, 1):
            if isinstance(parser, Tensor):
                continue
            slots = np.flatnonzero(self.special == number)
            if len(slots):
                order = np.arange(len(self))
                order[slots] = len(self) + np.arange(len(slots))
                pieces = parser.parse_pieces(self.take(slots), concurrent)
                result = joined([result, pieces]).take(order)
        return result

    def renumber(self) -> None:
        """Give one number to records that are the same bytes, as is needed after a join."""
        self.record[:] = firsts(self.source, self.start, self.end, self.crc)

    # Measures

    def held(self) -> Array:
        """Return at most how many bytes of its record each view holds."""
        count = self.shape.prod(axis=0)
        reach = ((self.shape - 1) * abs(self.strides)).sum(axis=0) + 1
        # An empty view's strides may be absurd, and its reach any number.
        return np.asarray(np.minimum(reach * (count > 0), count) * WIDTHS[self.dtype])

    def spans(self) -> tuple[Array, Array]:
        """Return where in its record each view starts and ends. An empty one has 0 for both."""
        widths = WIDTHS[self.dtype]
        has_elements = self.shape.all(axis=0)
        moves = (self.shape - 1) * self.strides
        start = self.offset + np.minimum(moves, 0).sum(axis=0) * widths
        length = (abs(moves).sum(axis=0) + 1) * widths
        return start * has_elements, (start + length) * has_elements

    def ties(self, slots: Array) -> Array | None:
        """Return for each slot the position of the first that is the same view of the same record.

        Returns `None` if it is plain that none repeats.
        """
        has_special = bool(self.specials) and any_set(self.special[slots])
        if not has_special and are_distinct(self.record[slots]):
            return None
        chosen = self.take(slots)
        # Specials are tied if they compute their values in the same way.
        encodings: dict[Hashable, int] = {}
        for at in np.flatnonzero(chosen.special).tolist():
            key = _encoding(self.tensor(slots[at]))
            chosen.special[at] = encodings.setdefault(key, len(encodings) + 1)
        # The stride of an axis of length 1 says nothing.
        strides = chosen.strides * (chosen.shape > 1)
        return firsts(
            chosen.record,
            chosen.special,
            chosen.dtype,
            chosen.big_endian,
            chosen.offset,
            chosen.ndim,
            chosen.shape,
            strides,
        )

    # Objects

    def _record(self, column: Sequence[int]) -> Record:
        source, *place, name_start, name_end = column[:_RECORD_FIELDS]
        return Record(self.sources[source], self.text[name_start:name_end], *place)

    def records(self) -> list[Record]:
        """Return the record of each."""
        return list(map(self._record, self.data[:_RECORD_FIELDS].T.tolist()))

    def views(self) -> list[View]:
        """Return the view of each, where all are plain."""
        fields = zip(
            self.records(),
            map(NAMES.__getitem__, self.dtype.tolist()),
            self.offset.tolist(),
            unpadded(self.shape, self.ndim),
            unpadded(self.strides, self.ndim),
            map(bool, self.big_endian.tolist()),
            strict=True,
        )
        return list(map(View._make, fields))

    def origin(self, slot: int) -> tuple[str, tuple[PieceInfo, ...]]:
        """Return where one was saved: its device and its pieces."""
        if self.special[slot] or self.piece_count[slot] or self.labels[self.file[slot]]:
            info = describe("", self.tensor(slot))
            return info.device, info.pieces
        return self.labels[self.device[slot]] or "cpu", ()

    def tensor(self, slot: int) -> Tensor:
        """Return one as an object, whose identity is its slot. An unparsed piece gets parsed."""
        column = self.data[:, slot].tolist()
        fields = _Fields._make(column[:FIELDS])
        if fields.special:
            tensor = self._special_tensor(slot)._replace(identity=int(slot))
        else:
            dtype = NAMES[fields.dtype]
            shape = tuple(column[FIELDS:][: fields.ndim])
            strides = tuple(column[FIELDS + len(self.shape) :][: fields.ndim])
            device = self.labels[fields.device] or "cpu"
            if fields.piece_count:
                pieces = self._pieces(fields.first_piece, fields.first_piece + fields.piece_count)
                return Tensor(int(slot), dtype, shape, strides, device, pieces=pieces)
            record = self._record(column)
            view = View(record, dtype, fields.offset, shape, strides, bool(fields.big_endian))
            tensor = Tensor(int(slot), dtype, shape, strides, device, view)
        file = self.labels[fields.file]
        if not file or tensor.problem or tensor.ragged:
            return tensor
        # A tensor in one of a folder's files is described as its own only piece.
        resolve = partial(self.tensor, slot)
        only_piece = StoredPiece((0,) * fields.ndim, tensor.shape, file, None, resolve)
        return tensor._replace(pieces=(only_piece,))

    def _special_tensor(self, slot: int) -> Tensor:
        special = self.specials[int(self.special[slot]) - 1]
        if isinstance(special, Tensor):
            return special
        return special.parse_pieces(self.between(slot, slot + 1), False).tensor(0)

    def _pieces(self, first: int, last: int) -> tuple[StoredPiece, ...]:
        """Return the pieces in a range of slots, without parsing any."""
        pieces = self.between(first, last)
        fields = zip(
            unpadded(pieces.corner, pieces.ndim),
            unpadded(pieces.shape, pieces.ndim),
            map(self.labels.__getitem__, pieces.file.tolist()),
            [rank - 1 if rank else None for rank in pieces.rank.tolist()],
            [partial(self.tensor, slot) for slot in range(first, last)],
            strict=True,
        )
        return tuple(map(StoredPiece._make, fields))


def _encoding(tensor: Tensor) -> Hashable:
    """Return what is equal for special tensors that make the same values of the same bytes."""
    if tensor.view is None:
        return tensor.identity
    if tensor.recipe:
        return tensor.recipe
    return tensor.view.dtype, tensor.dtype, tensor.conjugate, tensor.negative, tensor.quantization


# Making columns


def blank(count: int, axes: int, sources: list[Source], text: bytes = b"") -> Tensors:
    """Return columns of zeros, to be filled."""
    return Tensors(np.zeros((FIELDS + 3 * axes, count), np.int64), sources, text)


def joined(parts: Sequence[Tensors]) -> Tensors:
    """Return the tensors of all the parts in turn, in new columns."""
    if not parts:
        return blank(0, 1, [])
    axes = max(len(part.shape) for part in parts)
    matrices = [part.data if len(part.shape) == axes else part.widened(axes).data for part in parts]
    whole = Tensors(np.hstack(matrices), [])
    source_numbers: dict[Source, int] = {}
    labels: list[str] = []
    specials: list[Special] = []
    first_slot = 0
    first_record = 0
    text_length = 0
    for part in parts:
        # Every field that is a position in something moves up by what the earlier parts put there.
        moved = whole.between(first_slot, first_slot + len(part))
        numbers = [source_numbers.setdefault(each, len(source_numbers)) for each in part.sources]
        moved.source[:] = np.array(numbers or [0])[part.source]
        moved.special[part.special > 0] += len(specials)
        moved.first_piece += first_slot
        moved.record += first_record
        moved.name_start += text_length
        moved.name_end += text_length
        moved.device += len(labels)
        moved.file += len(labels)
        first_slot += len(part)
        first_record += part.record.max(initial=-1) + 1
        text_length += len(part.text)
        labels += part.labels
        specials += part.specials
    text = b"".join(part.text for part in parts)
    return Tensors(whole.data, list(source_numbers), text, labels or [""], specials)


class _Tabulator:
    """Turns tensor objects into columns, one at a time."""

    def __init__(self) -> None:
        self._sources: dict[Source, int] = {}
        #: The fields up to `record`, for each record met so far.
        self._records: dict[Hashable, tuple[int, ...]] = {}
        self._text = bytearray()
        self._labels = {"": 0}
        self._specials: list[Special] = []
        #: For each tensor, the fields up to `special`. The rest stay 0.
        self._fields: list[tuple[int, ...]] = []
        self._shapes: list[Shape] = []
        self._strides: list[Shape] = []

    def add(self, tensor: Tensor) -> None:
        view = tensor.view
        special = 0
        if not _is_plain(tensor):
            self._specials.append(tensor)
            special = len(self._specials)
        shape = () if tensor.problem else tensor.shape
        dtype = 0 if tensor.problem else CODES[tensor.value_dtype()]
        big_endian = view.big_endian if view else False
        offset = view.offset if view else 0
        device = self._labels.setdefault(tensor.device, len(self._labels))
        record = self._record_fields(view)
        self._fields.append((*record, dtype, big_endian, offset, len(shape), device, special))
        self._shapes.append(shape)
        self._strides.append(tensor.strides[: len(shape)])

    def _record_fields(self, view: View | None) -> tuple[int, ...]:
        """Return the fields up to `record`. A tensor with no view gets an empty one of its own."""
        key = view.record if view else len(self._fields)
        if key not in self._records:
            name_start = len(self._text)
            if view:
                source, name, *numbers = view.record
                self._text += name
                # A number too large can only be a damaged size, and stays too large.
                place = [min(number, INT64_MAX) for number in numbers]
                source_number = self._sources.setdefault(source, len(self._sources))
            else:
                place = [0] * (len(Record._fields) - 2)
                source_number = 0
            number = len(self._records)
            self._records[key] = (source_number, *place, name_start, len(self._text), number)
        return self._records[key]

    def columns(self) -> Tensors:
        shape, _ = padded(self._shapes, 1)
        strides, _ = padded(self._strides, 0)
        made = blank(len(self._fields), len(shape), list(self._sources), bytes(self._text))
        if self._fields:
            made.data[: len(self._fields[0])].T[:] = self._fields
        made.shape[:] = shape
        made.strides[: len(strides)] = strides
        made.labels = list(self._labels)
        made.specials = self._specials
        return made


def _is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor's values are just the elements of its view."""
    if tensor.view is None or tensor.view.dtype != tensor.dtype or tensor.problem:
        return False
    return not (tensor.conjugate or tensor.negative or tensor.ragged or tensor.recipe)


def tabulated(tensors: Sequence[Tensor]) -> Tensors:
    """Return columns for these objects, in their order. None of them is sharded."""
    tabulator = _Tabulator()
    for tensor in tensors:
        tabulator.add(tensor)
    return tabulator.columns()


def of_views(views: Sequence[View]) -> Tensors:
    """Return columns with a plain tensor for each view."""
    return tabulated([Tensor(None, v.dtype, v.shape, v.strides, view=v) for v in views])


def of_records(records: Sequence[Record]) -> Tensors:
    """Return columns with each record as a tensor of bytes."""
    return of_views([flat_view(r)._replace(shape=(min(r.size, INT64_MAX),)) for r in records])


def of_buffer(source: Source, dtype: str, shape: Shape) -> Tensors:
    """Return a column for the row-major tensor that is all of a source."""
    made = blank(1, max(len(shape), 1), [source])
    made.end[0] = made.size[0] = made.packed[0] = source.size
    made.dtype[0] = CODES[dtype]
    made.ndim[0] = len(shape)
    made.shape[:, 0] = shape or 1
    made.strides[:, 0] = row_major(shape) or 0
    return made
