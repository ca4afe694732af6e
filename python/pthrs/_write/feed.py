"""A checkpoint's pieces as a stream of bytes, read ahead, with each CRC checked once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np

from .._backends.protocol import Job
from .._base.dtypes import DTYPES, Array, carrier
from .._base.errors import CheckpointError
from .._base.progress import Progress
from .._model.inflate import check_crc
from .._model.records import STORED, Record, Tensor, View, row_major
from .._read import computed
from .._read.context import Context
from .._read.options import ReadOptions
from .._read.reader import Item, Reader, Request
from .._read.streaming import read_ahead
from . import chunks
from .plan import Piece

# Each chunk of a transposed tensor takes a pass over its storage, so those are larger.
_STRIDED_FACTOR = 4
# From here on, picking out a tensor's stored pieces with NumPy beats trying each in turn.
_MANY_PIECES = 16


class Skipping(Reader):
    """A reader that keeps, under `errors="skip"`, why each tensor failed."""

    def __init__(self, context: Context, options: ReadOptions) -> None:
        super().__init__(context, options)
        self.failures: dict[str, str] = {}

    def fail(self, name: str, error: CheckpointError) -> None:
        if not self.options.skip:
            super().fail(name, error)
        self.failures.setdefault(name, str(error))


class Feed(Skipping):
    """Reads pieces, each given with its tensor, in the order that they will be written.

    A reader checks a whole storage as soon as it reads any of it, which for a large one means
    reading it twice. Nothing is published before the last chunk is read, so where chunks run
    through a storage from end to end, its CRC is carried from one to the next instead.

    Attributes:
        records: The storages that it reads, in order of first use.
    """

    def __init__(
        self, context: Context, options: ReadOptions, pieces: Iterable[tuple[Piece, Tensor]]
    ) -> None:
        super().__init__(context, options)
        self._items = [item for r in self._requests(pieces) for item in self.plan([r])]
        self.records = list(dict.fromkeys(r for item in self._items for r in item.records()))
        self._exempt: set[Record] = set()
        self._carried: dict[Item, View] = {}
        self._crcs: dict[Record, int] = {}
        # Fresh memory costs more than the copy that fills it, so buffers go round.
        self._spare: list[Array] = []
        self._lent: dict[Item, Array] = {}
        self._raw = np.empty(0, np.uint8)

    def _requests(self, pieces: Iterable[tuple[Piece, Tensor]]) -> Iterator[Request]:
        corners: dict[str, tuple[Array, Array]] = {}
        for piece, tensor in pieces:
            stored = computed.value_dtype(tensor)
            most = chunks.CHUNK_BYTES // max(DTYPES[d].width for d in (stored, self.target(stored)))
            if tensor.view and not tensor.quantization and not _is_contiguous(tensor.view):
                most *= _STRIDED_FACTOR
            if len(tensor.pieces) > _MANY_PIECES and piece.name not in corners:
                starts = np.array([part.offsets for part in tensor.pieces], np.int64)
                corners[piece.name] = starts, starts + [part.shape for part in tensor.pieces]
            for index in chunks.chunk_indices(piece, most):
                needed = tensor
                if piece.name in corners:
                    starts, ends = corners[piece.name]
                    met = (starts < [s.stop for s in index]) & (ends > [s.start for s in index])
                    near = tuple(tensor.pieces[at] for at in np.flatnonzero(met.all(axis=1)))
                    needed = tensor._replace(pieces=near)
                yield Request(piece.name, needed, index)

    def chunks(self, checked_elsewhere: Collection[int] = ()) -> Generator[Array, None, None]:
        """The bytes, each array valid until the next is asked for. Close it when done.

        `checked_elsewhere` has the positions of the `records` that another task will check.
        """
        self._exempt = {self.records[at] for at in checked_elsewhere}
        if not self.options.skip:
            self._choose_carried()
        with closing(read_ahead(self, self._items)) as arrays:
            for item, array in arrays:
                yield array
                if item in self._lent:
                    self._spare.append(self._lent.pop(item))

    def _wants_check(self, record: Record) -> bool:
        return record not in self._exempt and super()._wants_check(record)

    def _choose_carried(self) -> None:
        runs: defaultdict[Record, dict[Item, View]] = defaultdict(dict)
        reached: defaultdict[Record, int] = defaultdict(int)
        for item in self._items:
            if len(item.parts) == 1 and item.parts[0].direct:
                view = item.parts[0].views[0][0]
                if view.offset == reached[view.record] and _is_contiguous(view):
                    runs[view.record][item] = view
                    reached[view.record] += view.extent()
        for record, run in runs.items():
            if (
                len(run) > 1
                and reached[record] == record.size
                and record.method == STORED
                and self._wants_check(record)
                and not any(view.big_endian for view in run.values())
            ):
                self._carried.update(run)
                self._exempt.add(record)

    def run(self, items: Sequence[Item], progress: Progress | None = None) -> list[Array | None]:
        """Each item's bytes. Those of one that failed and was skipped mean nothing."""
        sizes = [item.nbytes + -item.nbytes % 64 for item in items]
        buffer = self._spare.pop() if self._spare else None
        if buffer is None or len(buffer) < sum(sizes):
            buffer = self.context.backend.empty((sum(sizes),), np.dtype(np.uint8))
        self._lent[items[-1]] = buffer
        results: list[Array | None] = []
        start = 0
        for item, size in zip(items, sizes, strict=True):
            data = buffer[start : start + item.nbytes]
            item.out = data.view(carrier(item.target)).reshape(item.slice.shape)
            results.append(data)
            start += size
            if item in self._carried:
                try:
                    self._carry(item, data, progress)
                except CheckpointError as error:
                    self.fail(item.names[0], error)
        super().run([item for item in items if item not in self._carried], progress)
        for item in items:
            item.out = None
        return results

    def _carry(self, item: Item, data: Array, progress: Progress | None) -> None:
        view, backend = self._carried[item], self.context.backend
        record, length, raw = view.record, view.extent(), data
        if view.dtype != item.target:
            if len(self._raw) < length:
                self._raw = backend.empty((length,), np.dtype(np.uint8))
            raw = self._raw[:length]
        job = Job(View(record, "uint8", view.offset, (length,), (1,)), "uint8", raw)
        for _, error in self.execute(record.source, [job], [], progress, item.nbytes):
            raise error
        self._crcs[record] = backend.crc32(raw, self._crcs.get(record, 0))
        if view.offset + length == record.size:
            check_crc(record, self._crcs[record])
        if raw is not data:
            assert item.out is not None
            computed.assign(backend, raw, view.dtype, item.target, item.out)


def _is_contiguous(view: View) -> bool:
    steps = zip(view.shape, view.strides, row_major(view.shape), strict=True)
    return all(length == 1 or stride == wanted for length, stride, wanted in steps)
