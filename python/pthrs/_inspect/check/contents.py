"""Every pickle in one file, through whatever it is packed in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ..._backends.python.record import content_start
from ..._backends.python.zip import list_records
from ..._base.errors import FAULTS, UnsupportedError
from ..._table.columns import of_records
from ..._table.records import DEFLATED, Record
from ..._table.table import Table
from . import arrays, compression, literals, sets, signatures, tars, zips
from .findings import Findings, inside
from .loader import Loader, beside_storages
from .pickles import Scan
from .spans import Span, Work, spooled

_HEAD = 512
_DEEPEST = 16
_SHORTEST_PICKLE = 4  # that names a global
_STEPS_FOR_A_PART = 64
_LEGACY_PICKLES = 5
_ELEMENT_WIDTHS = (1, 2, 4, 8, 16)
_JOBLIB_ARRAY = "joblib.numpy_pickle.NumpyArrayWrapper"


class Part(NamedTuple):
    """What is known of some bytes before looking at them."""

    place: str
    name: str = ""
    depth: int = 0
    #: Its name is that of a checkpoint, a pickle or an array.
    expected: bool = False
    #: It is the whole of a source that was given alone, so must be one of those too.
    alone: bool = False
    #: It is a value in a pickle, so may be any data at all.
    literal: bool = False
    #: A save precedes it in the same file.
    follows: bool = False
    #: What precedes it is surely a checkpoint, a pickle, an array or an archive.
    trailing: bool = False
    #: It is the content of a compressed file, whose name it keeps.
    unpacked: bool = False

    def member(self, name: str) -> "Part":
        expected = signatures.names_a_checkpoint(name)
        place, depth = inside(self.place, name), self.depth + 1
        return Part(place, name, depth, expected, literal=self.literal)


def _is_evident(scan: Scan, span: Span, part: Part) -> bool:
    binary = part.name.endswith(".bin") or not signatures.is_text(span.read(span.start, _HEAD))
    return scan.is_evident(expected=part.expected, binary=binary)


def _is_padding(span: Span, work: Work) -> bool:
    return not any(block.strip(b"\0\t\n\r ") for _, block in span.blocks(work))


class Examiner:
    """Each method that takes a range examines what starts there, and says where that ends.

    `chosen` says which members of the source itself to examine.
    """

    def __init__(
        self, loader: Loader, found: Findings, work: Work, chosen: Callable[[str], bool]
    ) -> None:
        self._loader, self._found, self._work, self._chosen = loader, found, work, chosen
        self._recognised = False

    @contextmanager
    def _reporting(self, part: Part) -> Iterator[None]:
        try:
            yield
        except FAULTS as error:
            self._found.add_problem(part.place, str(error))

    def file(self, span: Span, part: Part) -> None:
        """A file, which may hold several saves in a row."""
        deepest = min(_DEEPEST, self._work.limits.max_depth)
        if part.depth > deepest:
            self._found.add_problem(part.place, f"it is nested more than {deepest} deep")
            return
        if span.size < _SHORTEST_PICKLE and not (part.expected or part.alone):
            return
        rest: Span | None = span
        with self._reporting(part):
            while rest is not None:
                self._recognised = False
                end = self._save(rest, part)
                rest = rest.part(end) if end is not None and end < rest.end else None
                part = part._replace(
                    follows=True, trailing=self._recognised, expected=False, alone=False
                )

    def _save(self, span: Span, part: Part) -> int | None:
        """Loaders choose differently among the formats that the same bytes fit, so try each."""
        self._work.step(_STEPS_FOR_A_PART)
        head, end = span.read(span.start, _HEAD), None
        if tarred := len(head) == _HEAD and tars.starts_one(head):
            with self._reporting(part):
                end = self._tar(span, part)
        if head.startswith(signatures.ZIP):
            end, self._recognised = self._zip(span, part), True
            return end
        if head.startswith(signatures.EMPTY_ZIP):
            self._found.opened |= part.name.lower().endswith(".npz")
            self._recognised = True
            return span.start + 22 + int.from_bytes(head[20:22], "little")
        if tensors := signatures.is_safetensors(head) and not part.literal:
            end = self._safetensors(span, part) or end
        known = True
        if head.startswith(signatures.NPY):
            end = self._array(span, part)
        elif (unpacked := compression.unpack(head, span, self._work)) is not None:
            end = self._compressed(unpacked, part)
        elif signatures.LEGACY.match(head):
            end, self._recognised = self._legacy(span, part), True
            return end
        else:
            known = tarred or tensors
        scan = self._pickle(span, part._replace(expected=part.expected and not known))
        if not known:
            end = self._other(span, part, head, scan)
        elif scan.end is not None and end is None:
            end = scan.end
        if end is None and not part.literal:
            self._appended_zip(span, part)
        self._recognised = known or _is_evident(scan, span, part)
        return end

    def _safetensors(self, span: Span, part: Part) -> int | None:
        for table in self._load(span, part):
            header_end = span.start + 8 + int.from_bytes(span.read(span.start, 8), "little")
            end = int(table.columns().tensors.end.max(initial=header_end))
            if end < span.end:
                return end
        return None

    def _load(self, span: Span, part: Part, *, required: bool = False) -> list[Table]:
        if part.literal:
            return []
        return self._loader.examine(
            span, part.place, self._work, required=required, alone=part.alone
        )

    def _other(self, span: Span, part: Part, head: bytes, scan: Scan) -> int | None:
        """A plain pickle, or a file in no known format."""
        if (what := signatures.opaque(head)) and not (part.literal or part.alone):
            self._found.add_problem(part.place, f"it cannot be examined: it is {what}")
        elif part.alone or (part.expected and not scan.is_evident(expected=True)):
            self._merge(self._load(span, part, required=True), part)
        elif part.literal or _is_evident(scan, span, part):
            pass
        elif part.trailing and scan.end is None and not _is_padding(span, self._work):
            text = f"it cannot be examined: {span.size:,} bytes in no known format follow its end"
            self._found.add_problem(part.place, text)
        elif signatures.names_packed_data(part.name) and not (part.follows or part.unpacked):
            text = "it cannot be examined: it is packed in an unknown way; unpack it first"
            self._found.add_problem(part.place, text)
        return scan.end

    def _merge(self, tables: list[Table], part: Part) -> None:
        """Only the loader can find the pickles that lie between raw tensors."""
        for table in tables:
            self._found.add_missed(table.globals(), part.place)

    # Pickles

    def _pickle(self, span: Span, part: Part) -> Scan:
        scan, found = (
            Scan(span, self._work, follows=part.follows, strict=part.expected),
            self._found,
        )
        try:
            scan.run()
        finally:
            if evident := _is_evident(scan, span, part):
                found.add_globals(scan.globals, part.place)
            else:
                found.add_imports_in_text(scan.globals, part.place)
        if evident:
            found.pickles += 1
            found.opened |= scan.end is not None
        if scan.opcodes.misframed:
            found.add_problem(part.place, "unpicklers would read the pickle in different ways")
        elif _JOBLIB_ARRAY in scan.globals:
            text = "it cannot be examined: joblib has put arrays between the pickle's opcodes"
            found.add_problem(part.place, text)
        elif evident and scan.damage:
            found.add_problem(part.place, scan.damage)
        for literal in scan.literals if evident or scan.end is not None else ():
            if (content := literals.content(literal, self._work)) is not None:
                place = inside(part.place, f"bytes before {literal.end}")
                self.file(content, Part(place, depth=part.depth + 1, literal=True))
        return scan

    def _legacy(self, span: Span, part: Part) -> int | None:
        tables, at = self._load(span, part), span.start
        for _ in range(_LEGACY_PICKLES):
            end = self._pickle(span.part(at), part._replace(expected=True, follows=False)).end
            if end is None:
                return None
            at = end
        self._merge(tables, part)
        count = int.from_bytes(span.read(at, 8), "little")
        # Under plain `pickle.dump`, each storage is a legacy stream of its own.
        if part.literal and span.end - at - 8 in (count * width for width in _ELEMENT_WIDTHS):
            return None
        return self._loader.legacy_end(span, self._work, tables)

    def _array(self, span: Span, part: Part) -> int | None:
        size, start = None, arrays.data_start(span)
        with self._reporting(part):
            size = arrays.data_size(span, self._work)
            self._found.opened = True
        if size is not None:
            return start + size
        return self._pickle(span.part(start), part._replace(expected=True)).end

    # Archives

    def _compressed(self, unpacked: compression.Unpacked, part: Part) -> int | None:
        if unpacked.damage:
            self._found.add_problem(part.place, unpacked.damage)
        self.file(
            unpacked.content, part._replace(depth=part.depth + 1, trailing=False, unpacked=True)
        )
        return None if unpacked.damage else unpacked.end

    def _member(self, content: Span, name: str, archive: Part) -> None:
        self.file(content, archive.member(name))

    def _together(self, span: Span, part: Part, faults: int) -> None:
        """The checkpoints that span several members, unless one has been reported as damaged."""
        if self._found.faults == faults and not part.literal:
            chosen = (lambda _: True) if part.place else self._chosen
            self._loader.packed_sets(span, part.place, self._work, chosen)

    def _tar(self, span: Span, part: Part) -> int:
        members, tables = tars.Members(span, self._work), list[Table]()
        faults, sharded = self._found.faults, False
        for name, content in members:
            sharded = sharded or sets.may_belong(name)
            self._found.add_file_name(name)
            # torch unpickles this member's first parts before it looks for the others.
            if name == "storages" and not tables:
                tables = self._load(span, part, required=True)
                if not any(table.format == "tar" for table in tables):
                    self._found.add_problem(part.place, "its member 'storages' cannot be examined")
            elif name.rpartition("/")[2] == "data.pkl" and not tables:
                tables = self._load(span, part)
            if content.size and (part.place or self._chosen(name)):
                self._member(content, name, part)
        self._merge(tables, part)
        if sharded or self._loader.ranks():
            self._together(span, part, faults)
        for name in members.links_out:
            if part.place or self._chosen(name):
                self._found.add_problem(inside(part.place, name), "it is a link out of the archive")
        return members.end

    def _zip(self, span: Span, part: Part) -> int | None:
        # A distributed checkpoint's files are ZIPs in a row, which its metadata tells apart.
        pieces, work = part.name.endswith(".distcp"), self._work
        archive = None if pieces else zips.last(span, work)
        if archive is None or archive.start != span.start:
            archive = zips.first(span, work)
            if not (pieces and archive):
                self._load(span, part)  # for its words
                self._found.add_problem(part.place, "the ZIP is damaged, or others follow it")
        if archive is None:
            self._salvage(span, part)
            return None
        tables = [] if pieces else self._load(archive, part)
        try:
            records = (
                beside_storages(archive, tables[0])
                if tables
                else list_records(*archive, work.memory)
            )
        except FAULTS as error:
            self._found.add_problem(part.place, str(error))
            self._salvage(archive, part)
            return archive.end
        faults, sharded = self._found.faults, False
        # The smallest come first, so that a limit leaves the least unseen.
        for record in sorted(records, key=lambda record: record.size):
            name = record.name.decode("utf-8", "replace")
            sharded = sharded or sets.may_belong(name)
            self._found.add_file_name(name)
            if record.size + record.packed and (part.place or tables or self._chosen(name)):
                self._record(archive, record, name, part, verified=bool(tables))
        self._merge(tables, part)
        if (sharded or self._loader.ranks()) and not tables:
            self._together(archive, part, faults)
        for gap in zips.unlisted(archive, tables[0].records() if tables else of_records(records)):
            text = f"the ZIP holds {gap.size:,} bytes that its directory does not list"
            self._found.add_problem(part.place, text)
            self._salvage(gap, part)
        return archive.end

    def _record(self, span: Span, record: Record, name: str, part: Part, verified: bool) -> None:
        backend = self._loader.backend
        try:
            if record.method in (zips.BZIP2, zips.LZMA):
                content = zips.unpacked(span, record, self._work)
            elif record.method == DEFLATED:
                content = spooled(backend.chunks(record), self._work)
            else:
                start = content_start(record.source.read, record)
                content = span.part(start, start + record.size)
                for chunk in backend.chunks(record) if record.crc and not verified else ():
                    self._work.searched.spend(len(chunk))
        except FAULTS as error:
            if not verified or isinstance(error, UnsupportedError):
                self._found.add_problem(inside(part.place, name), str(error))
            content = zips.salvaged(span.part(span.start, record.end), record.start, self._work)[1]
        self._member(content, name, part)

    def _salvage(self, span: Span, part: Part) -> None:
        """Whatever lies behind a local header. The ZIP is a finding already."""
        for at in zips.local_headers(span, self._work):
            name, content, bounded = zips.salvaged(span, at, self._work)
            # A stored ZIP's own headers are among those being searched for.
            if bounded or content.read(content.start, 4) != signatures.ZIP:
                with self._reporting(part):
                    self._salvaged(content, part.member(name), bounded)

    def _salvaged(self, content: Span, part: Part, bounded: bool) -> None:
        if bounded:
            self.file(content, part)
        elif part.depth <= _DEEPEST:
            self._save(content, part._replace(literal=True))

    def _appended_zip(self, span: Span, part: Part) -> None:
        """Most ZIP readers start from the end, and so skip anything before."""
        if (archive := zips.last(span, self._work)) is None:
            return
        start = max(archive.start, span.start)
        if span.read(start, 4) == signatures.ZIP:
            self.file(span.part(start), part._replace(depth=part.depth + 1, follows=True))
            return
        self._found.add_problem(part.place, "a ZIP is hidden behind other data")
        with suppress(*FAULTS):
            self._salvage(span, part)
