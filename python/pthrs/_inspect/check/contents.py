"""Examining one file: every pickle in it, through whatever it is packed in."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ..._base.errors import FAULTS, UnsupportedError
from ..._io import magic
from ..._table.columns import Tensors
from ..._table.records import DEFLATED, Record
from ..._table.table import Table
from . import containers
from .checkpoints import CheckpointVerifier, may_belong_to_set, records_beside_storages
from .findings import Findings, place_within
from .pickles import PickleScan, literal_bytes
from .spans import Budgets, Span

_SNIFF_BYTES = 512
_DEEPEST_NESTING = 16
_SHORTEST_PICKLE_WITH_A_GLOBAL = 4
_STEPS_PER_PART = 64
_PICKLES_IN_LEGACY_STREAM = 5
_ELEMENT_WIDTHS = (1, 2, 4, 8, 16)
_PADDING = b"\0\t\n\r "
_JOBLIB_ARRAY = "joblib.numpy_pickle.NumpyArrayWrapper"
# In torch's oldest format, these members of a TAR have raw data between their pickles.
_MIXED_TAR_MEMBERS = ("storages", "tensors")

_LONGEST_FILE_NAME = 255
_CHECKPOINT_NAME = re.compile(
    r"(?i)(\.(pkl|pickle|dill|joblib|pth?(\.tar)?|pt2|ckpt|safetensors|npy|npz)"
    r"|(pytorch|adapter)_model[^/]*\.bin|(\A|[/\\])(__\d+)?\.metadata)"
    r"(\.(gz|bz2|xz|lzma))?\Z"
)
# Some of these formats have no signature, so the name is all that shows them.
_PACKED_NAME = re.compile(
    r"(?i)\.(zst|zstd|tzst|lz4|br|brotli|sz|snappy|lz|lzo|lzf|lzma|z|zz|zlib|deflate|blosc|blp"
    r"|gz|gzip|tgz|bz2|bz3|xz|zip|7z|rar|cpio)\Z"
)
# Text has none of these, whether it is UTF-8 or in an older code page.
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")


def _name_matches(pattern: re.Pattern[str], name: str) -> bool:
    # macOS keeps a file's attributes under its name, behind this prefix.
    if name.rpartition("/")[2].startswith("._"):
        return False
    return pattern.search(name[-_LONGEST_FILE_NAME:]) is not None


class Part(NamedTuple):
    """What is known of some bytes before looking at them."""

    place: str
    name: str = ""
    #: How many archives, compressed streams and pickles it is inside.
    depth: int = 0
    #: Its name or its place says that it is a checkpoint, a pickle or an array.
    expected: bool = False
    #: It is the whole of the only source, so it is an error if it is none of those.
    is_lone_source: bool = False
    #: It is a value in a pickle, so may be any data at all.
    is_literal: bool = False
    #: It is the content of a compressed file, whose name it keeps.
    is_decompressed: bool = False
    #: Something that ended precedes it in the same file.
    follows_another: bool = False
    #: That was surely a checkpoint, a pickle, an array or an archive, so other data is suspect.
    is_trailing: bool = False
    #: Its format puts raw data after its pickles, so other data is not suspect after all.
    has_raw_data: bool = False

    @classmethod
    def of_file(cls, place: str, name: str) -> Part:
        return cls(place, name, expected=_name_matches(_CHECKPOINT_NAME, name))

    def member(self, name: str) -> Part:
        """Return the part for one of this archive's members."""
        member = Part.of_file(place_within(self.place, name), name)
        return member._replace(depth=self.depth + 1, is_literal=self.is_literal)


class _Extent(NamedTuple):
    """What was found at the start of a range."""

    #: Where it ends, if that is known.
    end: int | None
    #: It is surely in a known format, and is not text or numbers that happen to fit one.
    recognised: bool = True


class FileExaminer:
    """Adds to the findings all that is in one file.

    Args:
        is_chosen: Says by name which members of the source itself to examine.
    """

    def __init__(
        self,
        verifier: CheckpointVerifier,
        findings: Findings,
        budgets: Budgets,
        is_chosen: Callable[[str], bool],
    ) -> None:
        self._verifier = verifier
        self._findings = findings
        self._budgets = budgets
        self._is_chosen = is_chosen

    def examine(self, span: Span, part: Part) -> None:
        """Examine a file or a member, which may hold several saves in a row."""
        deepest = min(_DEEPEST_NESTING, self._budgets.limits.max_depth)
        if part.depth > deepest:
            self._findings.add_problem(part.place, f"it is nested more than {deepest} deep")
            return
        if span.size < _SHORTEST_PICKLE_WITH_A_GLOBAL and not (
            part.expected or part.is_lone_source
        ):
            return
        with self._reporting_faults(part):
            extent = self._examine_start(span, part)
            while extent.end is not None and extent.end < span.end:
                part = part._replace(
                    expected=False,
                    is_lone_source=False,
                    follows_another=True,
                    is_trailing=extent.recognised and not part.has_raw_data,
                )
                extent = self._examine_start(span.part(extent.end), part)

    @contextmanager
    def _reporting_faults(self, part: Part) -> Iterator[None]:
        try:
            yield
        except FAULTS as error:
            self._findings.add_problem(part.place, str(error))

    def _cannot_examine(self, part: Part, reason: str) -> None:
        self._findings.add_problem(part.place, f"it cannot be examined: {reason}")

    def _examine_start(self, span: Span, part: Part) -> _Extent:
        """Examine what starts a range, in each format that it fits, since loaders differ."""
        self._budgets.spend_steps(_STEPS_PER_PART)
        head = span.head(_SNIFF_BYTES)
        extent: _Extent | None = None
        if containers.is_tar(head):
            extent = _Extent(end=None)
            with self._reporting_faults(part):
                extent = _Extent(self._examine_tar(span, part))
        if head.startswith(magic.ZIP):
            return _Extent(self._examine_zip(span, part))
        if head.startswith(magic.ZIP_END) and (end := containers.empty_zip_end(span)):
            self._findings.opened |= part.name.lower().endswith(".npz")
            return _Extent(end)
        if magic.is_safetensors(head) and not part.is_literal:
            end = self._examine_safetensors(span, part)
            extent = extent or _Extent(end)
        if head.startswith(magic.NPY):
            extent = _Extent(self._examine_npy(span, part))
        elif decompressed := containers.decompress(head, span, self._budgets):
            extent = self._examine_decompressed(decompressed, part)
        elif magic.is_legacy(head):
            return _Extent(self._examine_legacy(span, part))

        if extent is None:
            extent = self._examine_pickle(span, part)
            self._examine_unknown(span, part, head, extent)
        else:
            as_pickle = self._examine_pickle(span, part._replace(expected=False))
            if extent.end is None:
                extent = extent._replace(end=as_pickle.end)
        if extent.end is None and not part.is_literal:
            self._examine_appended_zip(span, part)
        return extent

    def _verify(self, span: Span, part: Part, *, required: bool = False) -> list[Table]:
        """Open the range as `load` would, and look for damage. Return its checkpoints."""
        if part.is_literal:
            return []
        return self._verifier.verify_file(
            span, part.place, required=required, is_lone_source=part.is_lone_source
        )

    def _add_globals_of(self, tables: list[Table], part: Part) -> None:
        """Add what the backend met, since only it can find the pickles between raw tensors."""
        for table in tables:
            self._findings.add_new_globals(table.globals(), part.place)

    def _examine_unknown(self, span: Span, part: Part, head: bytes, as_pickle: _Extent) -> None:
        """Report data in no container's format, unless it is a pickle or an ordinary file."""
        if part.is_literal:
            return
        opaque_format = magic.opaque(head)
        if opaque_format and not part.is_lone_source:
            self._cannot_examine(part, f"it is {opaque_format}")
        elif part.is_lone_source or (part.expected and not as_pickle.recognised):
            self._add_globals_of(self._verify(span, part, required=True), part)
        elif as_pickle.recognised:
            return
        elif part.is_trailing:
            if as_pickle.end is None and span.after_padding(self._budgets, _PADDING).size:
                self._cannot_examine(part, f"{span.size:,} bytes in no known format follow its end")
        elif _name_matches(_PACKED_NAME, part.name) and not (
            part.follows_another or part.is_decompressed
        ):
            self._cannot_examine(part, "it is packed in an unknown way; unpack it first")

    # Pickles, and the formats that are made of them

    def _examine_pickle(self, span: Span, part: Part) -> _Extent:
        findings = self._findings
        scan = PickleScan(
            span, self._budgets, expected=part.expected, follows_another=part.follows_another
        )
        try:
            scan.run()
        finally:
            is_pickle = scan.is_pickle(binary=bool(scan.globals) and _is_binary(span, part))
            if is_pickle:
                findings.add_globals(scan.globals, part.place)
            else:
                findings.add_imports_in_text(scan.globals, part.place)
            if is_pickle or part.is_trailing:
                findings.add_callable_classes(scan.callable_classes())
        if is_pickle:
            findings.pickles += 1
            findings.opened |= scan.end is not None

        if scan.opcodes.misframed:
            findings.add_problem(part.place, "unpicklers would read the pickle in different ways")
        elif _JOBLIB_ARRAY in scan.globals:
            self._cannot_examine(part, "joblib has put arrays between the pickle's opcodes")
        elif is_pickle and scan.damage:
            findings.add_problem(part.place, scan.damage)
        if is_pickle or scan.end is not None:
            self._examine_literals(scan, part)
        return _Extent(scan.end, recognised=is_pickle)

    def _examine_literals(self, scan: PickleScan, part: Part) -> None:
        for literal in scan.literals:
            content = literal_bytes(literal, self._budgets)
            if content is not None:
                place = place_within(part.place, f"bytes before {literal.end}")
                self.examine(content, Part(place, depth=part.depth + 1, is_literal=True))

    def _examine_legacy(self, span: Span, part: Part) -> int | None:
        """Examine torch's stream of five pickles and then storages. Return where it ends."""
        tables = self._verify(span, part)
        pickle_part = part._replace(expected=True, follows_another=False)
        position = span.start
        for _ in range(_PICKLES_IN_LEGACY_STREAM):
            end = self._examine_pickle(span.part(position), pickle_part).end
            if end is None:
                return None
            position = end
        self._add_globals_of(tables, part)
        if part.is_literal and _is_one_storage(span.part(position)):
            return None
        return self._verifier.legacy_end(span, tables)

    def _examine_npy(self, span: Span, part: Part) -> int | None:
        data_start = containers.npy_data_start(span)
        with self._reporting_faults(part):
            data_size = containers.npy_data_size(span, self._budgets)
            self._findings.opened = True
            if data_size is not None:
                return data_start + data_size
        return self._examine_pickle(span.part(data_start), part._replace(expected=True)).end

    def _examine_safetensors(self, span: Span, part: Part) -> int | None:
        """Verify a safetensors file. If other bytes follow its data, return where they start."""
        tables = self._verify(span, part)
        if not tables:
            return None
        header_end = span.start + 8 + int.from_bytes(span.head(8), "little")
        data_end = int(tables[0].columns().tensors.end.max(initial=header_end))
        return data_end if data_end < span.end else None

    # Archives

    def _examine_decompressed(self, decompressed: containers.Decompressed, part: Part) -> _Extent:
        if decompressed.damage:
            self._findings.add_problem(part.place, decompressed.damage)
        inner = part._replace(depth=part.depth + 1, is_decompressed=True, is_trailing=False)
        self.examine(decompressed.content, inner)
        return _Extent(None if decompressed.damage else decompressed.end)

    def _is_wanted(self, archive: Part, member_name: str) -> bool:
        """Return whether to examine a member. `member=` applies only to the source itself."""
        return bool(archive.place) or self._is_chosen(member_name)

    def _verify_sets(self, span: Span, part: Part, *, has_shards: bool) -> None:
        """Verify the checkpoints that span several members of an archive."""
        if not part.is_literal and (has_shards or self._verifier.ranks_pattern()):
            self._verifier.verify_archive_sets(
                span, part.place, lambda name: self._is_wanted(part, name)
            )

    def _examine_tar(self, span: Span, part: Part) -> int:
        findings = self._findings
        problems_before = findings.problem_count
        reader = containers.TarReader(span, self._budgets)
        tables: list[Table] = []
        has_shards = False
        for name, content, is_link_out in reader:
            findings.add_file_name(name)
            has_shards = has_shards or may_belong_to_set(name)
            if content.size and not tables:
                tables = self._verify_torch_tar(span, part, name)
            if not ((content.size or is_link_out) and self._is_wanted(part, name)):
                continue
            member = part.member(name)._replace(has_raw_data=name in _MIXED_TAR_MEMBERS)
            if is_link_out:
                findings.add_problem(member.place, "it is a link out of the archive")
            else:
                self.examine(content, member)
        self._add_globals_of(tables, part)
        if findings.problem_count == problems_before:
            self._verify_sets(span, part, has_shards=has_shards)
        return reader.end

    def _verify_torch_tar(self, span: Span, part: Part, member_name: str) -> list[Table]:
        """Verify a TAR as one checkpoint, if it has a member of this name that suggests one."""
        if member_name.rpartition("/")[2] == "data.pkl":
            return self._verify(span, part)
        if member_name != "storages":
            return []
        # torch unpickles this member's first parts before it looks for the others.
        tables = self._verify(span, part, required=True)
        if not any(table.format == "tar" for table in tables):
            self._findings.add_problem(part.place, "its member 'storages' cannot be examined")
        return tables

    def _examine_zip(self, span: Span, part: Part) -> int | None:
        # A distributed checkpoint's files are ZIPs in a row, which its metadata tells apart.
        is_dcp_file = part.name.endswith(".distcp")
        archive = None if is_dcp_file else containers.last_zip(span, self._budgets)
        if archive is None or archive.start != span.start:
            archive = containers.first_zip(span, self._budgets)
            if not (is_dcp_file and archive):
                self._verify(span, part)  # Its message, which is more exact, comes first.
                self._findings.add_problem(part.place, "the ZIP is damaged, or others follow it")
        if archive is None:
            self._salvage_zip(span, part)
            return None
        tables = [] if is_dcp_file else self._verify(archive, part)
        self._examine_zip_records(archive, part, tables)
        return archive.end

    def _examine_zip_records(self, archive: Span, part: Part, tables: list[Table]) -> None:
        """Examine all that is in a ZIP, but for the tensors of the checkpoints that it is."""
        findings = self._findings
        try:
            listed = tables[0].records() if tables else self._verifier.list_zip(archive)
        except FAULTS as error:
            findings.add_problem(part.place, str(error))
            self._salvage_zip(archive, part)
            return
        records = records_beside_storages(archive, tables[0]) if tables else listed.records()
        problems_before = findings.problem_count
        has_shards = False
        # The smallest come first, so that a limit leaves the least unseen.
        for record in sorted(records, key=lambda record: record.size):
            name = record.name.decode("utf-8", "replace")
            findings.add_file_name(name)
            has_shards = has_shards or may_belong_to_set(name)
            if (record.size or record.packed) and (tables or self._is_wanted(part, name)):
                member = part.member(name)
                content = self._record_content(archive, record, member, verified=bool(tables))
                self.examine(content, member)
        self._add_globals_of(tables, part)
        if not tables and findings.problem_count == problems_before:
            self._verify_sets(archive, part, has_shards=has_shards)
        self._examine_between_records(archive, listed, part)

    def _examine_between_records(self, archive: Span, records: Tensors, part: Part) -> None:
        """Examine what a ZIP holds outside its files, since some readers would find it."""
        for gap in containers.unlisted_ranges(archive, records):
            text = f"the ZIP holds {gap.size:,} bytes that its directory does not list"
            self._findings.add_problem(part.place, text)
            self._salvage_zip(gap, part)
        for folders in containers.folder_ranges(archive, records):
            for entry in containers.zip_entries(folders, self._budgets):
                if not containers.is_empty(entry):
                    place = place_within(part.place, entry.name)
                    self._findings.add_problem(place, "it is named as a folder, but holds data")
                self._salvage_entry(entry, part)

    def _record_content(self, archive: Span, record: Record, part: Part, *, verified: bool) -> Span:
        """Return a record's content, or what can be saved of it. Report it if it is damaged."""
        backend = self._verifier.backend
        try:
            if record.method in containers.ZIP_METHODS:
                return containers.decompress_record(archive, record, self._budgets)
            if record.method == DEFLATED:
                return Span.of_inflated(backend.chunks(record), self._budgets)
            start = backend.content_start(record)
            if record.crc and not verified:
                for chunk in backend.chunks(record):  # which checks the CRC
                    self._budgets.searched.spend(len(chunk))
            return archive.part(start, start + record.size)
        except FAULTS as error:
            if not verified or isinstance(error, UnsupportedError):
                self._findings.add_problem(part.place, str(error))
        up_to_record_end = archive.part(archive.start, record.end)
        entry = containers.zip_entry(up_to_record_end, record.start, self._budgets)
        return containers.salvage_entry(entry, self._budgets)

    def _salvage_zip(self, span: Span, part: Part) -> None:
        """Examine whatever lies behind each local header of a ZIP that is a finding already."""
        for entry in containers.zip_entries(span, self._budgets):
            self._salvage_entry(entry, part)

    def _salvage_entry(self, entry: containers.ZipEntry, archive: Part) -> None:
        member = archive.member(entry.name)
        if entry.method == DEFLATED:
            content = containers.salvage_entry(entry, self._budgets)
            if content.size:
                self.examine(content, member)
        # A stored ZIP's own headers are among those being searched for.
        elif member.depth <= _DEEPEST_NESTING and entry.content.head(4) != magic.ZIP:
            # Its end is not known, so only what starts it is examined.
            with self._reporting_faults(archive):
                self._examine_start(entry.content, member._replace(is_literal=True))

    def _examine_appended_zip(self, span: Span, part: Part) -> None:
        """Look for a ZIP at the end, since most ZIP readers skip anything before it."""
        archive = containers.last_zip(span, self._budgets)
        if archive is None:
            return
        rest = span.part(max(archive.start, span.start))
        if rest.head(4) == magic.ZIP:
            self.examine(rest, part._replace(depth=part.depth + 1, follows_another=True))
            return
        self._findings.add_problem(part.place, "a ZIP is hidden behind other data")
        with suppress(*FAULTS):
            self._salvage_zip(span, part)


def _is_binary(span: Span, part: Part) -> bool:
    return part.name.endswith(".bin") or bool(_CONTROL_CHARACTER.search(span.head(_SNIFF_BYTES)))


def _is_one_storage(span: Span) -> bool:
    """Return whether a range is just a count and that many elements.

    Under plain `pickle.dump`, each storage is a legacy stream of its own, which ends so.
    """
    count = int.from_bytes(span.head(8), "little")
    return any(span.size == 8 + count * width for width in _ELEMENT_WIDTHS)
