"""What the sharded formats share: their files, one set of limits, and tensors made of pieces."""

from collections.abc import Iterable, Sequence

import numpy as np

from .._base.errors import CorruptCheckpointError, Within, listing, quote
from .._base.limits import Budget
from .._io.folders import Folder
from .._io.sources import Source
from .._model.columns import joined
from .._model.records import DEFLATED, Problem, Shape, StoredPiece, Tensor, check_shape, row_major
from .._model.table import SHARDING_INFO, Table
from .._model.tiling import find_flaw
from .._read.context import Context
from .single import open_range


class Shards:
    """A folder's files, each opened once, and what parsing them has cost in all."""

    def __init__(self, context: Context, folder: Folder) -> None:
        self.context, self._folder = context, folder
        self._sources: dict[str, Source | None] = {}
        self.names, steps = context.name_budgets()[0], context.limits.max_objects
        self.steps = Budget("max_objects", steps, "the steps taken to list the shards")

    def open(self, files: Iterable[str]) -> None:
        """Open these files together. One that is missing is an error only when it is needed."""
        new = [file for file in dict.fromkeys(files) if file not in self._sources]
        for file, source in zip(new, self._folder.find_all(new), strict=True):
            self._sources[file] = source and self.context.adopt(source)

    def require(self, file: str) -> None:
        """Open a file that the caller named, so that its absence is a `FileNotFoundError`."""
        self._sources[file] = self.context.adopt(self._folder.open(file))

    def source(self, file: str) -> Source:
        self.open([file])
        source = self._sources[file]
        if source is None:
            raise CorruptCheckpointError(
                f"the file {quote(file)} is missing; download or copy it again"
            )
        return source

    def parse(self, file: str, span: range | None = None, roots: Sequence[str] = ()) -> Table:
        """The checkpoint that fills a file, or a span of it."""
        source = self.source(file)
        start, end = (0, source.size) if span is None else (span.start, span.stop)
        with Within(f"file {quote(file)}"):
            table = open_range(self.context, source, start, end, roots)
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
        skip_data=any(part.skip_data for part in parts),
        continues=any(part.continues for part in parts),
        globals=lambda: {name for part in parts for name in part.globals()},
        records=lambda: joined([part.records() for part in parts]),
    )
