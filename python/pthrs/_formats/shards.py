"""What the formats of several files share: opening those files, and one set of limits for all."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from .._base.dtypes import CODES, Array
from .._base.errors import FAULTS, CorruptCheckpointError, Within, quote
from .._base.limits import Budget
from .._io.folders import Folder, Span
from .._read.context import Context
from .._read.reader import read_unchecked
from .._table.columns import Tensors, joined
from .._table.records import DEFLATED
from .._table.table import SHARDING_INFO, Table
from .file import check_unless_summed, open_range

T = TypeVar("T")


class Shards:
    """A folder's files, each opened once, and what parsing them has cost in all.

    Attributes:
        below: The subfolder that the files are in, which is empty or ends in a slash.
        files: Each file that has been asked for, by its name there. A missing one has `None`.
        names, steps: What is left of `max_tensors` and of `max_objects`.
        advice: Gives what to add to the error for a file that is missing or cut short.
    """

    def __init__(
        self, context: Context, folder: Folder, below: str = "", advice: Callable[[], str] = str
    ) -> None:
        self.advice = advice
        self.context = context
        self.below = below
        self.files: dict[str, Span | None] = {}
        self.names = context.name_budgets()[0]
        max_objects = context.limits.max_objects
        self.steps = Budget("max_objects", max_objects, "the steps taken to list the shards")
        self._folder = folder

    def open(self, files: Iterable[str]) -> None:
        """Open these files together. One that is missing is an error only when it is needed."""
        new = [file for file in dict.fromkeys(files) if file not in self.files]
        if not new:
            return
        spans = self.context.spans(self._folder, [self.below + file for file in new])
        # An overwrite replaces the index first. So while the file that was opened first is still
        # in its place, the new ones are of the same save.
        index, index_span = next(iter(self.files.items()), ("", None))
        if index_span:
            self._folder.check_in_place(self.below + index, index_span.source)
        self.files.update(zip(new, spans, strict=True))

    def require(self, file: str) -> None:
        """Open a file that the caller named, so that its absence is a `FileNotFoundError`."""
        source = self.context.adopt(self._folder.open(self.below + file))
        self.files[file] = Span(source, 0, source.size)
        self.context.files.append(self.below + file)

    def has(self, file: str) -> bool:
        """Return whether the folder has a file, without opening it."""
        with suppress(FileNotFoundError, PermissionError):
            return file in self._folder.look(self.below, [file])
        return False

    def span(self, file: str, part: range | None = None) -> Span:
        """Return where a file's bytes are, or those of a part of it."""
        self.open([file])
        span = self.files[file]
        if span is None:
            raise CorruptCheckpointError(
                f"the file {quote(file)} is missing; download or copy it again{self.advice()}"
            )
        if part is None or span.fault:
            return span.sound()
        if span.start + part.stop > span.end:
            raise CorruptCheckpointError(
                f"the file {quote(file)} is truncated: it ends before byte {part.stop}; "
                f"download or copy it again{self.advice()}"
            )
        return span._replace(start=span.start + part.start, end=span.start + part.stop)

    def is_remote(self) -> bool:
        return any(span and span.source.remote for span in self.files.values())

    def ahead(
        self, items: Sequence[T], parts: Callable[[T], Iterable[tuple[str, range | None]]]
    ) -> Iterator[T]:
        """Yield items whose `parts` of files are about to be parsed, prefetching remote ones."""
        if not self.is_remote():
            return iter(items)
        from .prefetch import prefetch_headers

        def spans(item: T) -> Iterator[Span]:
            for file, part in parts(item):
                with suppress(*FAULTS):
                    yield self.span(file, part)

        return prefetch_headers(self.context.backend, items, spans)

    def in_turn(self, files: Sequence[str]) -> Iterator[str]:
        """Open these files together, and yield each when it is ready to be parsed."""
        self.open(files)
        return self.ahead(files, lambda file: [(file, None)])

    def read(self, file: str) -> bytes:
        """Return the content of a file of JSON."""
        source, start, end = self.span(file).checked()
        self.context.hold_json(end - start)
        return source.read(start, end - start)

    def parse(self, file: str, span: Span | None = None, roots: Sequence[str] = ()) -> Table:
        """Return the checkpoint that fills a file, or a span that comes from it."""
        span = span or self.span(file)
        with Within(f"file {quote(file)}"):
            table = open_range(self.context, span.source, span.start, span.end, roots)
            if span.check:
                check_unless_summed(table, span.check)
            # A backend bounds what one parse inflates, but not what all of them do.
            records = table.records()
            deflated = np.flatnonzero(records.method == DEFLATED)
            for record in records.take(deflated).records() if len(deflated) else ():
                if record.name.lower().endswith(b".pkl"):
                    self.context.charge(record.size)
        return table

    def count(self, table: Table) -> None:
        """Count one table's names against the limits."""
        self.names.spend(table.length)
        text = "".join(table.names())
        self.context.charge(len(text), "the text of the tensors' names")
        self.steps.spend(text.count(".") + table.length)


def inherit(whole: Table, parts: Sequence[Table]) -> Table:
    """Return a folder's table with what its files' tables say. The first header's value wins."""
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


def read_arrays(context: Context, views: Tensors, dtype: str | None = None) -> list[Array | None]:
    """Return the values of plain views, with no CRC checked, or `None` for one that fails."""
    codes = None if dtype is None else np.full(len(views), CODES[dtype])
    arrays, faults = read_unchecked(context, views, codes)
    return [None if at in faults else array for at, array in enumerate(arrays)]
