"""Any number of tensors, with their records and pieces, as one matrix of integers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .._base.dtypes import CODES, NAMES, WIDTHS, Array
from .._io.sources import Source
from .info import PieceInfo, describe
from .records import INT64_MAX, Record, Shape, StoredPiece, Tensor, View, flat_view
from .vectors import are_distinct, firsts, padded, spread

#: The rows before those of the axes. `src/python/columns.rs` has the same order.
FIELDS = 22


class Tensors:
    """`data` has a column for each tensor, whose position is its slot. Each row is an attribute.

    Attributes:
        source, start, end, size, packed, header, method, crc, elements: Its `Record`, with the
            source as a position in `sources`.
        name_start, name_end: Where the record's name is in `text`.
        record: Equal for tensors in the same record.
        dtype, big_endian, offset, ndim: Its `View`, with the dtype as a code.
        shape, strides: A row for each axis, of which there is at least one. Spare ones have size 1.
        device, file: Positions in `labels`. An empty label is the CPU, or no file.
        first_piece, piece_count: The slots of the pieces that tile it, if it is sharded.
        corner, rank: Where a piece lies in the whole, and one more than the rank that saved it.
        special: For the few that need more than columns, one more than its position in `specials`.
            They have a problem, or computed values, or are pieces that have not been parsed.
    """

    def __init__(
        self,
        data: Array,
        sources: list[Source],
        text: bytes = b"",
        labels: Sequence[str] = ("",),
        specials: Sequence[Tensor | StoredPiece] = (),
    ) -> None:
        self.data, self.sources, self.text = data, sources, text
        self.labels, self.specials = labels, specials
        self.source, self.start, self.end, self.size, self.packed, self.header = data[:6]
        self.method, self.crc, self.elements, self.name_start, self.name_end = data[6:11]
        self.record, self.dtype, self.big_endian, self.offset, self.ndim, self.device = data[11:17]
        self.special, self.file, self.rank, self.first_piece, self.piece_count = data[17:FIELDS]
        axes = (len(data) - FIELDS) // 3
        self.shape, self.strides = data[FIELDS : FIELDS + axes], data[FIELDS + axes : -axes]
        self.corner = data[-axes:]

    def __len__(self) -> int:
        return len(self.record)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensors, (self.data, self.sources, self.text, self.labels, self.specials)

    def like(self, data: Array) -> Tensors:
        """Other columns that refer to the same sources, names and labels."""
        return Tensors(data, self.sources, self.text, self.labels, self.specials)

    def take(self, slots: Array) -> Tensors:
        """A copy of some. Pieces keep their slots here, so are to be looked up here."""
        return self.like(self.data.take(slots, axis=1))

    def between(self, first: int, last: int) -> Tensors:
        return self.like(self.data[:, first:last])

    def widened(self, axes: int) -> Tensors:
        """A copy with room for at least this many axes."""
        if axes <= (held := len(self.shape)):
            return self.like(self.data.copy())
        wide = self.like(np.zeros((FIELDS + 3 * axes, len(self)), np.int64))
        wide.data[:FIELDS], wide.shape[held:] = self.data[:FIELDS], 1
        wide.shape[:held], wide.strides[:held] = self.shape, self.strides
        wide.corner[:held] = self.corner
        return wide

    def compacted(self) -> Tensors:
        """A copy of plain tensors that refers to no source, name or label of any others."""
        lengths, copy = self.name_end - self.name_start, self.like(self.data.copy())
        owners, places = spread(lengths)
        copy.text = np.frombuffer(self.text, np.uint8)[self.name_start[owners] + places].tobytes()
        copy.name_end[:] = lengths.cumsum()
        copy.name_start[:] = copy.name_end - lengths
        sources, copy.source[:] = np.unique(self.source, return_inverse=True)
        files, copy.file[:] = np.unique(self.file, return_inverse=True)
        copy.sources = [self.sources[at] for at in sources.tolist()]
        copy.labels, copy.specials = [self.labels[at] for at in files.tolist()], ()
        copy.device[:] = copy.special[:] = 0
        return copy

    def viewing(self, slots: Array, views: Sequence[View]) -> Tensors:
        """Compact columns for views that come from these tensors, and so from their files."""
        made = of_views(views)
        made.labels, made.file[:] = self.labels, self.file[slots]
        return made.compacted()

    def renumber(self) -> None:
        """After a join, give one number to records that are the same bytes."""
        self.record[:] = firsts(self.source, self.start, self.end, self.crc)

    def held(self) -> Array:
        """At most how many bytes of its record each view holds."""
        reach, count = ((self.shape - 1) * abs(self.strides)).sum(axis=0) + 1, self.shape.prod(0)
        return np.asarray(np.minimum(reach * (count > 0), count) * WIDTHS[self.dtype])

    def spans(self) -> tuple[Array, Array]:
        """Where in its record each view starts and ends."""
        moves, full = (self.shape - 1) * self.strides, self.shape.all(axis=0)
        low = (self.offset + np.minimum(moves, 0).sum(axis=0) * WIDTHS[self.dtype]) * full
        return low, low + (abs(moves).sum(axis=0) + 1) * WIDTHS[self.dtype] * full

    def ties(self, slots: Array) -> Array | None:
        """For each of these, the first among them that is the same view. `None` if none repeats."""
        if not self.specials and are_distinct(self.record[slots]):
            return None
        some, numbers = self.take(slots), dict[Hashable, int]()
        for at in np.flatnonzero(some.special).tolist():
            t = self.tensor(slots[at])
            same = t.view and (t.view.dtype, t.dtype, t.conjugate, t.negative, t.quantization)
            some.special[at] = numbers.setdefault(same or t.identity, len(numbers) + 1)
        # The stride of an axis of length 1 says nothing.
        layout = some.offset, some.ndim, some.shape, some.strides * (some.shape > 1)
        return firsts(some.record, some.special, some.dtype, some.big_endian, *layout)

    def _record(self, column: list[int]) -> Record:
        return Record(self.sources[column[0]], self.text[column[9] : column[10]], *column[1:9])

    def records(self) -> list[Record]:
        return list(map(self._record, self.data[:11].T.tolist()))

    def _piece(self, slot: int) -> StoredPiece:
        stored = self.specials[self.special[slot] - 1] if self.special[slot] else None
        if isinstance(stored, StoredPiece):
            return stored
        tensor, file = self.tensor(slot)._replace(pieces=()), self.labels[self.file[slot]]
        offsets, rank = self.corner[: self.ndim[slot], slot].tolist(), int(self.rank[slot])
        return StoredPiece(tuple(offsets), tensor.shape, file, rank - 1 if rank else None, tensor)

    def origin(self, slot: int) -> tuple[str, tuple[PieceInfo, ...]]:
        """Where one was saved: its device and its pieces."""
        if self.special[slot] or self.piece_count[slot] or self.labels[self.file[slot]]:
            return (info := describe("", self.tensor(slot))).device, info.pieces
        return self.labels[self.device[slot]] or "cpu", ()

    def prepare(self, slots: Array) -> None:
        """Before `tensor` for each: the unparsed pieces among them may be fetched side by side."""
        specials = (self.specials[number - 1] for number in self.special[slots].tolist() if number)
        pieces = [s.stored for s in specials if isinstance(s, StoredPiece) and callable(s.stored)]
        if pieces:
            pieces[0].prepare(pieces)

    def tensor(self, slot: int) -> Tensor:
        """One, as an object whose identity is its slot. For a piece, this may parse and fail."""
        column = self.data[:, slot].tolist()
        code, big_endian, offset, ndim, device, special, file, _, first, count = column[12:FIELDS]
        if special:
            stored = self.specials[special - 1]
            tensor = stored.resolve() if isinstance(stored, StoredPiece) else stored
            tensor = tensor._replace(identity=int(slot))
        else:
            shape = tuple(column[FIELDS:][:ndim])
            strides = tuple(column[FIELDS + len(self.shape) :][:ndim])
            known = int(slot), NAMES[code], shape, strides, self.labels[device] or "cpu"
            if count:
                return Tensor(*known, pieces=tuple(map(self._piece, range(first, first + count))))
            view = View(self._record(column), NAMES[code], offset, shape, strides, bool(big_endian))
            tensor = Tensor(*known, view)
        if self.labels[file] and not (tensor.problem or tensor.ragged):
            whole = StoredPiece((0,) * ndim, tensor.shape, self.labels[file], None, tensor)
            return tensor._replace(pieces=(whole,))
        return tensor


def blank(count: int, axes: int, sources: list[Source], text: bytes = b"") -> Tensors:
    """Columns of zeros, to be filled."""
    return Tensors(np.zeros((FIELDS + 3 * axes, count), np.int64), sources, text)


def joined(parts: Sequence[Tensors]) -> Tensors:
    """The tensors of all the parts in turn, in new columns."""
    axes = max((len(part.shape) for part in parts), default=1)
    data = [(part if len(part.shape) == axes else part.widened(axes)).data for part in parts]
    whole = Tensors(np.hstack(data) if data else blank(0, axes, []).data, [])
    sources: dict[Source, int] = {}
    labels: list[str] = []
    specials: list[Tensor | StoredPiece] = []
    slots = records = text = 0
    for part in parts:
        own = whole.between(slots, slots + len(part))
        numbers = [sources.setdefault(source, len(sources)) for source in part.sources]
        own.source[:] = np.array(numbers or [0])[part.source]
        own.special[part.special > 0] += len(specials)
        own.first_piece += slots
        own.record += records
        own.name_start += text
        own.name_end += text
        own.device += len(labels)
        own.file += len(labels)
        slots, text = slots + len(part), text + len(part.text)
        records += part.record.max(initial=-1) + 1
        labels += part.labels
        specials += part.specials
    names = b"".join(part.text for part in parts)
    return Tensors(whole.data, list(sources), names, labels or [""], specials)


def tabulated(tensors: Sequence[Tensor]) -> Tensors:
    """Columns for these objects, in their order, and then for their pieces."""
    sources: dict[Source, int] = {}
    records: dict[Hashable, tuple[int, ...]] = {}
    labels, text = {"": 0}, bytearray()
    specials: list[Tensor | StoredPiece] = []
    fields: list[tuple[int, ...]] = []
    axes: list[tuple[Shape, Shape, Shape]] = []
    pending: list[tuple[Tensor, StoredPiece | None]] = [(tensor, None) for tensor in tensors]
    for tensor, piece in pending:
        view, key = tensor.view, tensor.view.record if tensor.view else len(fields)
        if key not in records:
            place = [0, piece.start if piece else 0, *[0] * 7, len(text)]
            if view:
                place[:9] = sources.setdefault(view.record.source, len(sources)), *view.record[2:]
                text += view.record.name
            # A number too large can only be a damaged size, and stays too large.
            records[key] = (*(min(n, INT64_MAX) for n in place), len(text), len(records))
        pieces = () if view or tensor.problem else tensor.pieces
        altered = tensor.problem or tensor.conjugate or tensor.negative or tensor.ragged
        plain = view.dtype == tensor.dtype if view else pieces
        special = bool(altered or not plain)
        if special:
            specials.append(piece if piece and callable(piece.stored) else tensor)
        dtype, shape = (0, ()) if tensor.problem else (CODES[tensor.value_dtype()], tensor.shape)
        device = labels.setdefault(tensor.device, len(labels))
        file = labels.setdefault(piece.file if piece else "", len(labels))
        rank = 0 if piece is None or piece.rank is None else piece.rank + 1
        stored = (dtype, view.big_endian, view.offset) if view else (dtype, 0, 0)
        where = file, rank, len(pending), len(pieces)
        fields.append((*records[key], *stored, len(shape), device, special * len(specials), *where))
        axes.append((shape, tensor.strides[: len(shape)], piece.offsets if piece else ()))
        for part in pieces:
            unparsed = Tensor(None, tensor.dtype, part.shape, ())
            pending.append((unparsed if callable(part.stored) else part.stored, part))
    blocks = [padded([each[at] for each in axes], at == 0)[0] for at in range(3)]
    made = blank(len(fields), len(blocks[0]), list(sources), bytes(text))
    made.data[:FIELDS].T[:] = fields or 0
    for rows, block in zip((made.shape, made.strides, made.corner), blocks, strict=True):
        rows[: len(block)] = block
    made.labels, made.specials = list(labels), specials
    return made


def of_views(views: Sequence[View]) -> Tensors:
    return tabulated([Tensor(None, v.dtype, v.shape, v.strides, view=v) for v in views])


def of_records(records: Sequence[Record]) -> Tensors:
    """Each as a tensor of bytes."""
    return of_views([flat_view(r)._replace(shape=(min(r.size, INT64_MAX),)) for r in records])
