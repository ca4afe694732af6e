"""What the loader makes of a range: its damage, and which of its bytes are only tensors."""

import warnings
from collections.abc import Callable
from contextlib import closing

import numpy as np

from ..._backends.python.layout import read_layout
from ..._backends.python.machine import Arena, Cursor
from ..._base.dtypes import Array
from ..._base.errors import (
    CheckpointError,
    CheckpointWarning,
    CorruptCheckpointError,
    LimitError,
    NotACheckpointError,
    UnsupportedError,
)
from ..._catalogue import Catalogue
from ..._formats import archives, single
from ..._formats.ragged import expanded
from ..._io.sources import Source
from ..._model.columns import Tensors
from ..._model.records import DEFLATED, Record
from ..._model.table import Table
from ..._notices import warn_of_file
from ..._read.context import Context
from ..._read.options import ReadOptions
from ..._read.verifying import verify
from .results import Findings, inside, worded
from .spans import Span, Work

# In these, a record that is a storage is never unpickled as well.
_WITH_STORAGES = ("zip", "torchscript", "package")
_STORAGE_ENDINGS = np.frombuffer(b"0123456789e", np.uint8)  # of a number, or of `.storage`


class Loader:
    """Opens and verifies the checkpoints of one source."""

    def __init__(self, asked: Context, options: ReadOptions, found: Findings) -> None:
        self.label, self.backend, self.limits = asked.label, asked.backend, asked.limits
        self._variant, self._options, self._found = asked.variant, options, found
        self._file = asked
        #: What the source is instead of a checkpoint.
        self.refusal: str | None = None
        #: The programs or pickles that the source lets one choose by `member`.
        self.members: set[str] = set()

    def _context(self, size: int = 0) -> Context:
        """With the limits of a file of this size, which it does not own."""
        context, file = Context(self.label, self.backend, self.limits), Source()
        file.size = size
        context.adopt(file)
        return context

    def begin(self, size: int) -> Work:
        """Start on a file, whose checkpoints all share one `max_memory`."""
        self._file = self._context(size)
        return Work(self.limits, size)

    def examine(
        self, span: Span, place: str, work: Work, *, required: bool = False, alone: bool = False
    ) -> list[Table]:
        """The checkpoints that a range opens as, whose faults become findings.

        That it is no checkpoint is one only if it is `required` to be.
        """
        tables: list[Table] = []
        if work.loader_stopped:
            return tables
        with closing(self._file.sibling()) as context:
            try:
                contents = single.examine(context, *span, bundles=False)
                if not place:
                    self.members.update(contents.members)
                for member in [None] if contents.whole else contents.members:
                    table = contents.open(
                        inside(self.label, place) if place else self.label, member, ()
                    )
                    tables.append(table := expanded(context, table) if table.ragged else table)
                    self._found.opened = True
                    if alone:
                        catalogue = Catalogue(context, table._replace(continues=False), None)
                        warn_of_file(catalogue, tensors_expected=False)
                    self.verify(context, table, place, work)
            except NotACheckpointError as error:
                self.refusal = self.refusal if place else str(error)
                if required and alone:
                    self._found.fail(str(error))
                elif required:
                    self._found.add_problem(place, str(error))
            except CheckpointError as error:
                work.loader_stopped = isinstance(error, LimitError)
                if place or tables or isinstance(error, CorruptCheckpointError):
                    self._found.add_problem(place, str(error))
                else:
                    self._found.fail(str(error))
        return tables

    def together(
        self,
        examine: Callable[[Context], single.Contents],
        place: str,
        size: int = 0,
        *,
        quiet: bool,
    ) -> None:
        """What only a folder's files together can show, such as a missing shard.

        It is `quiet` where a damaged file has been reported already.
        """
        found = self._found
        # The warnings would be of weights left out, and none are.
        unwarned = warnings.catch_warnings(action="ignore", category=CheckpointWarning)
        with closing(self._context(size)) as context, unwarned:
            context.variant = None if place else self._variant
            try:
                table = examine(context).parse(self.label, None, ())
                found.opened = True
                # Sound shards have been verified one by one.
                sharded = table.format in ("huggingface", "safetensors")
                if not quiet and (not sharded or table.columns().tensors.special.any()):
                    self.verify(context, table, place, Work(self.limits, context.size))
                found.add_missed(table.globals(), place)
            except (CorruptCheckpointError, UnsupportedError, LimitError, OSError) as error:
                if not quiet:
                    found.add_problem(place, worded(error))
            except CheckpointError as error:  # It has no weights, or several sets.
                self.refusal = self.refusal if place else str(error)
            except KeyError as error:  # It lacks the variant.
                found.fail(error.args[0].removeprefix(f"{self.label}: "))

    def packed_folder(self, span: Span, place: str, work: Work, *, quiet: bool) -> None:
        """`together`, for the files of an archive."""

        def examine(context: Context) -> single.Contents:
            contents = single.examine(context, *span)
            return (
                archives.examine(context, contents, contents.packed)
                if contents.packed
                else contents
            )

        self.together(examine, place, work.size, quiet=quiet)

    def verify(self, context: Context, table: Table, place: str, work: Work) -> None:
        records = table.records()
        try:
            verify(context, self._options, table)
        except (LimitError, MemoryError):
            raise
        except CheckpointError as error:
            self._found.add_problem(place, str(error))
        work.tensors.spend(table.length)
        work.verified.spend(sum(records.size[records.method == DEFLATED].tolist()))

    def legacy_end(self, span: Span, work: Work, tables: list[Table]) -> int:
        """Where the storages of a legacy stream end."""
        for table in tables:
            tensors = table.columns().tensors
            if span.end in tensors.end[_lying_in(span, tensors)]:
                return span.end
        arena, cursor = Arena(work.opcodes, work.memory), Cursor(*span)
        arena.load(cursor)
        return read_layout(arena, cursor)[2]


def _lying_in(span: Span, tensors: Tensors) -> Array:
    own = np.array([source is span.source for source in tensors.sources], bool)
    return np.asarray(own[tensors.source] & (tensors.piece_count == 0))


def beside_storages(span: Span, table: Table) -> list[Record]:
    """The records of a checkpoint's archive that hold something other than a tensor."""
    records, tensors = table.records(), table.columns().tensors
    if table.format not in _WITH_STORAGES:
        return records.records()
    ending = np.frombuffer(records.text, np.uint8)[records.name_end - 1]
    used = np.isin(records.start, tensors.start[_lying_in(span, tensors)])
    return records.take(np.flatnonzero(~(used & np.isin(ending, _STORAGE_ENDINGS)))).records()
