"""A ZIP or TAR read as the folder that it was made of, and the reverse: an unzipped checkpoint."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache, partial

from .._base.errors import CheckpointError
from .._io import magic
from .._io.folders import Entry, Folder, Span
from .._io.sources import Source
from .._read.context import Context
from .._table.columns import of_records
from .._table.records import DEFLATED, Record, bare_record
from .file import Contents, duplicate, torch_layout
from .tar_members import DanglingLink


class ArchiveFolder(Folder):
    """The entries of an archive. Read them by `spans`: they have no sources of their own."""

    is_archive = True

    def __init__(self, context: Context, records: Mapping[str, Record]) -> None:
        self._context = context
        self._records: dict[str, Record] = {}
        for name, record in records.items():
            if self._records.setdefault(self.plain_name(name), record) is not record:
                raise duplicate(name)
        self._sorted = sorted(self._records)

    def plain_name(self, name: str) -> str:
        steps = name.replace("\\", "/").split("/")
        return "/".join(step for step in steps if step not in ("", "."))

    def packed_order(self) -> dict[str, int]:
        """Return each file's position in the archive."""
        return {name: position for position, name in enumerate(self._records)}

    def names(self, below: str = "") -> list[str]:
        paths = self._sorted
        names = []
        position = bisect_left(paths, below)
        while position < len(paths) and paths[position].startswith(below):
            name, slash, _ = paths[position][len(below) :].partition("/")
            names.append(name + slash)
            position += 1
            if slash:  # Skip the rest of that subfolder: "0" is the character after the slash.
                position = bisect_left(paths, f"{below}{name}0", position)
        return names

    def entry(self, name: str) -> Entry:
        record = self._records[name]
        if isinstance(record.source, DanglingLink):
            return Entry(name, "broken link", leads_out=True)
        return Entry(name, size=record.size)

    def identity(self, name: str) -> Hashable:
        record = self._records.get(name)
        return (record.source, record.start) if record else name

    def head(self, name: str, length: int) -> bytes:
        record = self._records.get(name)
        if record is None:
            return b""
        if length > magic.SNIFF_BYTES:  # It is JSON, which a small archive can hold much of.
            self._context.hold_json(min(length, record.size))
        return self._context.head(record, length)

    def spans(
        self, names: Sequence[str], adopt: Callable[[Source], Source]
    ) -> Iterator[Span | None]:
        context = self._context
        records = [self._records.get(name) for name in names]
        deflated = [record for record in records if record and record.method == DEFLATED]
        context.charge(sum(record.size for record in deflated))
        streams = [partial(context.backend.chunks, record) for record in deflated]
        inflated = iter(context.keep_all(streams) if streams else ())
        for record in records:
            if record is None:
                yield None
            elif record.method == DEFLATED:
                yield next(inflated)
            else:
                yield self._stored_span(record)

    def _stored_span(self, record: Record) -> Span:
        """Return where an entry that is not compressed lies in the archive itself."""
        backend = self._context.backend

        @cache
        def check_crc() -> None:
            for _ in backend.chunks(record):
                pass

        try:
            start = backend.content_start(record)
        except CheckpointError as error:
            return Span.failed(error)
        return Span(record.source, start, start + record.size, check_crc if record.crc else None)


def examine_unzipped(context: Context, folder: Folder, subfolder: str) -> Contents | None:
    """Return the checkpoint that the files under a subfolder make up as its records, if they do."""
    paths = [
        subfolder + below + name
        for below, names in folder.subfolder(subfolder).walk()
        for name in names
        if not name.endswith("/")
    ]
    records = []
    for path, span in zip(paths, context.spans(folder, paths), strict=True):
        if span is not None:
            source, start, end = span.checked()
            name = path.encode("utf-8", "surrogateescape")
            records.append(bare_record(source, name, start, end - start))
    if not records:
        return None
    return torch_layout(context, context.backend.archive(of_records(records)))
