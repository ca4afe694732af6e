"""What the sharded formats share: their files, one set of limits, and tensors made of pieces."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from .._base.errors import FAULTS, CorruptCheckpointError, Within, listing, quote
from .._base.limits import Budget
from .._io.folders import Folder, Span
from .._read.context import Context
from .._table.columns import joined
from .._table.records import DEFLATED, Problem, Shape, StoredPiece, Tensor, check_shape, row_major
from .._table.table import SHARDING_INFO, Table
from .._table.tiling import find_flaw
from .single import check_unless_summed, open_range

T = TypeVar("T")


class Shards:
    """A folder's files, each opened once, and what parsing them has cost in all."""

    def __init__(self, context: Context, folder: Folder, below: str = "") -> None:
        self.context, self._folder, self.below = context, folder, below
        #: Each that has been asked for, by its name under `below`.
        self.files: dict[str, Span | None] = {}
        self.names, steps = context.name_budgets()[0], context.limits.max_objects
        self.steps = Budget("max_objects", steps, "the steps taken to list the shards")

    def open(self, files: Iterable[str]) -> None:
        """Open these files together. One that is missing is an error only when it is needed."""
        if new := [file for file in dict.fromkeys(files) if file not in self.files]:
            spans = self.context.spans(self._folder, [self.below + file for file in new])
            # An overwrite replaces the index first, so under the same one these are of one save.
            index, span = next(iter(self.files.items()), ("", None))
            if span:
                self._folder.check_in_place(self.below + index, span.source)
            self.files.update(zip(new, spans, strict=True))

    def require(self, file: str) -> None:
        """Open a file that the caller named, so that its absence is a `FileNotFoundError`."""
        source = self.context.adopt(self._folder.open(self.below + file))
        self.files[file] = Span(source, 0, source.size)
        self.context.files.append(self.below + file)

    def span(self, file: str, part: range | None = None) -> Span:
        """Where a file's bytes are, or those of a part of it."""
        self.open([file])
        if (span := self.files[file]) is None:
            raise CorruptCheckpointError(
                f"the file {quote(file)} is missing; download or copy it again"
            )
        if part is None or span.fault:
            return span.sound()
        if span.start + part.stop > span.end:
            raise CorruptCheckpointError(
                f"the file {quote(file)} is truncated: it ends before byte {part.stop}; "
                "download or copy it again"
            )
        return span._replace(start=span.start + part.start, end=span.start + part.stop)

    def is_remote(self) -> bool:
        return any(span and span.source.remote for span in self.files.values())

    def ahead(
        self, items: Sequence[T], parts: Callable[[T], Iterable[tuple[str, range | None]]]
    ) -> Iterator[T]:
        """Items whose `parts` of files are about to be parsed, which are fetched for together."""
        if not self.is_remote():
            return iter(items)
        from .scouting import ahead

        def spans(item: T) -> Iterator[Span]:
            for part in parts(item):
                with suppress(*FAULTS):
                    yield self.span(*part)

        return ahead(self.context.backend, items, spans)

    def in_turn(self, files: Sequence[str]) -> Iterator[str]:
        """Open these files, which are about to be parsed."""
        self.open(files)
        return self.ahead(files, lambda file: [(file, None)])

    def read(self, file: str) -> bytes:
        source, start, end = self.span(file).checked()
        self.context.hold_json(end - start)
        return source.read(start, end - start)

    def parse(self, file: str, span: Span | None = None, roots: Sequence[str] = ()) -> Table:
        """The checkpoint that fills a file, or a span that comes from it."""
        source, start, end, check, _ = span or self.span(file)
        with Within(f"file {quote(file)}"):
            table = open_range(self.context, source, start, end, roots)
            if check:
                check_unless_summed(table, check)
            # A backend bounds only the one parse.
            records = table.records()
            found = np.flatnonzero(records.method == DEFLATED)
            deflated = records.take(found).records() if len(found) else ()
            self.context.charge(sum(r.size for r in deflated if r.name.lower().endswith(b".pkl")))
        return table

    def count(self, table: Table) -> None:
        """Count one table's names."""
        self.names.spend(table.length)
        text = "".join(table.names())
        self.context.charge(len(text), "the text of the tensors' names")
        self.steps.spend(text.count(".") + table.length)


def assembled(name: str, dtype: str, shape: Shape, pieces: Iterable[StoredPiece]) -> Tensor:
    """The tensor that pieces make up. It has a problem unless they tile it."""
    check_shape(shape, shape)
    # A rank with no share of a tensor saves an empty piece, at offsets that mean nothing.
    kept = sorted((piece for piece in pieces if 0 not in piece.shape), key=lambda p: p.offsets)
    tensor = Tensor(name, dtype, shape, row_major(shape), pieces=tuple(kept))
    flaw = find_flaw(shape, [(piece.offsets, piece.shape) for piece in kept])
    if flaw is None:
        return tensor
    files = dict.fromkeys(kept[at].file for at in flaw.pieces)
    cause = f", in {listing(files)}" if files else "; a shard may be missing"
    return tensor._replace(problem=Problem("corrupt", flaw.text + cause))


def inherit(whole: Table, parts: Sequence[Table]) -> Table:
    """A folder's table, with what its files' tables say. Of headers that differ, the first wins."""
    headers = (entry for part in reversed(parts) for entry in part.metadata.items())
    return whole._replace(
        metadata={key: text for key, text in headers if key != SHARDING_INFO},
        lapses=list(dict.fromkeys(lapse for part in parts for lapse in part.lapses)),
        skip_data=any(part.skip_data for part in parts),
        continues=any(part.continues for part in parts),
        globals=lambda: {name for part in parts for name in part.globals()},
        notes=lambda: [note for part in (*parts, whole) for note in part.notes()],
        records=lambda: joined([part.records() for part in parts]),
    )
