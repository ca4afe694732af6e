"""What the loader makes of a range: its damage, and which of its bytes are only tensors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from ..._backends.python.layout import read_layout
from ..._backends.python.machine import Arena, Cursor
from ..._backends.python.names import DTENSORS, SHARDED_TENSORS
from ..._base.dtypes import Array
from ..._base.errors import (
    CheckpointError,
    CorruptCheckpointError,
    LimitError,
    NotACheckpointError,
    UnsupportedError,
    silenced,
)
from ..._catalogue import Catalogue
from ..._formats import archives, single
from ..._formats.ragged import expanded
from ..._io.folders import Folder, is_index
from ..._io.sources import Source
from ..._notices import warn_of_file
from ..._read.context import Context
from ..._read.options import ReadOptions
from ..._read.verifying import verify
from ..._table.columns import Tensors
from ..._table.records import DEFLATED, Record
from ..._table.table import Table
from .findings import Findings, inside, worded
from .sets import Survey
from .spans import Span, Work

# In these, a record that is a storage is never unpickled as well.
_WITH_STORAGES = ("zip", "torchscript", "package")
_DAMAGE = (CorruptCheckpointError, UnsupportedError, LimitError, OSError)
_STORAGE_ENDINGS = np.frombuffer(b"0123456789e", np.uint8)  # of a number, or of `.storage`


class Loader:
    """Opens and verifies the checkpoints of one source."""

    def __init__(
        self, asked: Context, options: ReadOptions, found: Findings, member: str | None
    ) -> None:
        self._member = member
        self.label, self.backend, self.limits = asked.label, asked.backend, asked.limits
        self.variant, self._options, self._found = asked.variant, options, found
        self._file = self._sets = asked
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
        self._file, self._sets = self._context(size), self._context(size)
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
                    table = contents.parse(
                        inside(self.label, place) if place else self.label, member, ()
                    )
                    tables.append(table := expanded(context, table) if table.ragged else table)
                    self._found.opened = True
                    if table.lapses:
                        text = f"safetensors itself refuses this: {'; '.join(table.lapses)}"
                        self._found.add_problem(place, text)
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

    def ranks(self) -> str | None:
        """The `member`, if what it chose are ranks' parts. Any other pattern only confines."""
        parts = any(map(self._found.has_global, DTENSORS + SHARDED_TENSORS))
        return self._member if parts else None

    def survey(self, folder: Folder, listings: Mapping[str, Sequence[str]]) -> Survey:
        return Survey(folder, listings, self._context, self.variant, self.ranks())

    def together(
        self, parse: Callable[[Context], Table], place: str, *, quiet: bool, required: bool
    ) -> None:
        """What only a folder's files together can show, such as a missing shard.

        It is `quiet` where a damaged file has been reported already. That they are no one
        checkpoint is a finding only if they are `required` to be, or an index says that they are.
        """
        with closing(self._context()) as context:
            self._together(context, parse, place, quiet=quiet, required=required)

    def _together(
        self,
        context: Context,
        parse: Callable[[Context], Table],
        place: str,
        *,
        quiet: bool = False,
        required: bool = False,
    ) -> None:
        found, context.variant = self._found, self.variant
        # The warnings would be of weights left out, and none are.
        with silenced():
            try:
                table = parse(context)
                found.opened = True
                # Sound shards have been verified one by one.
                sharded = table.format in ("huggingface", "safetensors")
                if not quiet and (not sharded or table.columns().tensors.special.any()):
                    self.verify(context, table, place, Work(self.limits, context.size))
                found.add_missed(table.globals(), place)
            except (CheckpointError, OSError) as error:
                if not (
                    required or isinstance(error, _DAMAGE) or any(map(is_index, context.files))
                ):
                    self.refusal = str(error)  # It has no weights, or several sets.
                elif not quiet:
                    found.add_problem(place, worded(error))
            except KeyError as error:  # It lacks the variant.
                found.fail(error.args[0].removeprefix(f"{self.label}: "))

    def packed_sets(
        self, span: Span, place: str, work: Work, chosen: Callable[[str], bool]
    ) -> None:
        """`together`, for each set of files in an archive, up to the first that is broken."""
        faults = self._found.faults
        with closing(self._sets.sibling()) as context:
            contents = single.examine(context, *span)
            if (packed := contents.packed) is None:
                return
            folder = archives.ArchiveFolder(context, packed.records)
            listings, pending = {}, [""]
            while pending:
                below = pending.pop()
                listings[below] = names = folder.names(below)
                work.step(len(names) * (1 + len(below) // 64))
                pending += [below + name for name in names if name.endswith("/")]
            ranks = None if place else self.ranks()
            for files in Survey(folder, listings, self._sets.sibling, self.variant, ranks).sets():
                if all(map(chosen, files.paths())):
                    where = inside(place, files.below) if files.below else place
                    self._together(
                        context, partial(files.parse, folder=folder), where, required=True
                    )
                if self._found.faults > faults:
                    return
            # Each archive in a file may have its members read again, and by several indexes.
            again = filter(None, map(packed.records.get, context.files))
            work.searched.spend(sum(record.size for record in again))
            if self.variant is not None and not place:
                whole = archives.examine(context, contents, packed)
                self._together(context, lambda _: whole.parse(self.label, None, ()), place)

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
    numbers = [number for number, source in enumerate(tensors.sources) if source is span.source]
    return np.asarray(np.isin(tensors.source, numbers) & (tensors.piece_count == 0))


def beside_storages(span: Span, table: Table) -> list[Record]:
    """The records of a checkpoint's archive that hold something other than a tensor."""
    records, tensors = table.records(), table.columns().tensors
    if table.format not in _WITH_STORAGES:
        return records.records()
    ending = np.frombuffer(records.text, np.uint8)[records.name_end - 1]
    used = np.isin(records.start, tensors.start[_lying_in(span, tensors)])
    return records.take(np.flatnonzero(~(used & np.isin(ending, _STORAGE_ENDINGS)))).records()
