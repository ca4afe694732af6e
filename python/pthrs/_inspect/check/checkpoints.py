"""Opening what `check` finds as `load` would, to look for damage and for missing files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from ..._backends import python as python_backend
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
from ..._formats import file, nested, weight_names
from ..._formats.archive import ArchiveFolder
from ..._formats.inventory import Inventory, index_shards
from ..._formats.opening import open_resolved, open_set
from ..._formats.ranks.names import FIRST_LLAMA, layout_of, matching, rank_in
from ..._formats.resolve import Resolved
from ..._formats.weight_sets import WeightSet, preferred, sets_in
from ..._graph.steps import DTENSORS, SHARDED_TENSORS
from ..._io.folders import Folder, is_index
from ..._io.sources import Source
from ..._notices import warn_of_file
from ..._read.context import Context
from ..._read.options import ReadOptions
from ..._read.verifying import verify
from ..._table.columns import Tensors
from ..._table.records import DEFLATED, Record
from ..._table.table import Table
from .findings import Findings, cause_of, place_within
from .spans import Budgets, Span

#: The names in each of a folder's subfolders, parents first.
Listings = Mapping[str, Sequence[str]]

# In these formats, a record that is a storage is never unpickled as well.
_FORMATS_WITH_STORAGES = ("zip", "torchscript", "package")
# A storage's record is named by a number, or ends in `.storage`.
_STORAGE_NAME_ENDINGS = np.frombuffer(b"0123456789e", np.uint8)
# The files of these have been verified one by one, and together show little more.
_SHARDED_FORMATS = ("huggingface", "safetensors")
_DAMAGE = (CorruptCheckpointError, UnsupportedError, LimitError, OSError)


class CheckpointVerifier:
    """Opens and verifies the checkpoints of one source, and adds their faults to the findings.

    Attributes:
        budgets: Those of the file that is being examined.
        refusal: What the source is instead of a checkpoint, if opening it has said so.
        members: The programs or pickles in the source that `member` could choose.
        files_opened: The files that opening a folder's checkpoints has read.
    """

    def __init__(self, context: Context, options: ReadOptions, findings: Findings) -> None:
        self._source_context = context
        self._options = options
        self._findings = findings
        self.backend = context.backend
        self.refusal: str | None = None
        self.members: set[str] = set()
        self.files_opened: set[str] = set()
        self.start_file(size=0)

    def start_file(self, size: int) -> None:
        """Renew the limits. All the checkpoints in one file share them."""
        self.budgets = Budgets(self._source_context.limits, size)
        self._file_context = self._new_context(size)
        # An archive's members are parsed again as sets, which must not count twice.
        self._sets_context = self._new_context(size)
        # After a limit, each of many members might take as long to meet it again.
        self._met_a_limit = False

    def _new_context(self, size: int = 0) -> Context:
        """Return a context with the limits of a file of this size, and no sources."""
        source_context = self._source_context
        context = Context(source_context.label, self.backend, source_context.limits)
        stand_in = Source()
        stand_in.size = size
        context.adopt(stand_in)
        return context

    # One file

    def verify_file(
        self, span: Span, place: str, *, required: bool, is_lone_source: bool
    ) -> list[Table]:
        """Verify the checkpoints that a range opens as, and return them.

        That it is no checkpoint is a finding only if it is `required` to be one.
        """
        findings = self._findings
        tables: list[Table] = []
        if self._met_a_limit:
            return tables
        with closing(self._file_context.sibling()) as context:
            try:
                for table in self._parse_file(context, span, place):
                    tables.append(table)
                    findings.opened = True
                    if is_lone_source:
                        # `check` does go on to any further saves.
                        catalogue = Catalogue(context, table._replace(continues=False))
                        warn_of_file(catalogue, tensors_expected=False)
                    self._verify_table(context, table, place, self.budgets)
            except NotACheckpointError as error:
                if not place:
                    self.refusal = str(error)
                if required and is_lone_source:
                    findings.fail(str(error))
                elif required:
                    findings.add_problem(place, str(error))
            except CheckpointError as error:
                self._met_a_limit = isinstance(error, LimitError)
                if place or tables or isinstance(error, CorruptCheckpointError):
                    findings.add_problem(place, str(error))
                else:
                    findings.fail(str(error))
        return tables

    def _parse_file(self, context: Context, span: Span, place: str) -> Iterator[Table]:
        """Yield the checkpoint that a range is, or each program or pickle that it holds."""
        contents = file.examine(context, span.source, span.start, span.end, bundles=False)
        if not place:
            self.members.update(contents.members)
        label = place_within(context.label, place) if place else context.label
        for member in [None] if contents.whole else contents.members:
            table = contents.parse(label, member, ())
            yield nested.expanded(context, table) if table.ragged else table

    def _verify_table(self, context: Context, table: Table, place: str, budgets: Budgets) -> None:
        if table.lapses:
            text = f"safetensors itself refuses this: {'; '.join(table.lapses)}"
            self._findings.add_problem(place, text)
        records = table.records()
        try:
            verify(context, self._options, table)
        except LimitError:
            raise
        except CheckpointError as error:
            self._findings.add_problem(place, str(error))
        budgets.tensors.spend(table.length)
        budgets.verified.spend(sum(records.size[records.method == DEFLATED].tolist()))

    def list_zip(self, span: Span) -> Tensors:
        """Return the records of the ZIP that fills a range."""
        parsing = self._file_context.parsing()._replace(memory=self.budgets.memory)
        return self.backend.zip_archive(span.source, span.start, span.end, parsing).records()

    def legacy_end(self, span: Span, tables: list[Table]) -> int:
        """Return where the storages of the legacy stream at the start of a range end."""
        for table in tables:
            tensors = table.columns().tensors
            if span.end in tensors.end[_stored_in(span, tensors)]:
                return span.end
        return python_backend.legacy_end(
            span.source, span.start, span.end, self.budgets.opcodes, self.budgets.memory
        )

    # Several files

    def ranks_pattern(self) -> str | None:
        """Return the `member`, if the files that it chose hold ranks' parts of tensors."""
        has_parts = any(map(self._findings.has_global, DTENSORS + SHARDED_TENSORS))
        return self._source_context.member if has_parts else None

    def verify_folder(
        self, resolved: Resolved, listings: Listings, is_chosen: Callable[[str], bool]
    ) -> None:
        """Look for what only a folder's files together can show, such as a missing shard."""
        folder = resolved.root
        assert folder is not None
        variant = self._source_context.variant
        # A damaged file would be reported again with each set that it is in.
        quiet = bool(self._findings.problem_count)
        verified = []
        for weights in _multi_file_sets(folder, listings, variant, self.ranks_pattern()):
            if all(map(is_chosen, weights.paths)):
                parse = partial(open_set, folder=folder, weight_set=weights)
                with closing(self._new_context()) as context:
                    self._verify_set(context, parse, weights.subfolder, quiet=quiet, required=True)
                    self.files_opened.update(context.files)
                verified.append((weights.subfolder, weights.entries))

        models = preferred(sets_in(listings.get("", ())), variant)
        model_is_verified = len(models) == 1 and ("", models[0].entries) in verified
        if self._source_context.member is None and not model_is_verified:
            with closing(self._new_context()) as context:
                self._verify_as_loaded(context, resolved)
                self.files_opened.update(context.files)

    def verify_archive_sets(self, span: Span, place: str, is_chosen: Callable[[str], bool]) -> None:
        """As `verify_folder`, for a ZIP or a TAR, but stop at the first set that is broken."""
        problems_before = self._findings.problem_count
        variant = self._source_context.variant
        with closing(self._sets_context.sibling()) as context:
            contents = file.examine(context, span.source, span.start, span.end)
            if contents.packed is None:
                return
            records = contents.packed.records
            folder = ArchiveFolder(context, records)
            listings = {}
            for subfolder, names in folder.walk():
                self.budgets.spend_steps(len(names) * (1 + len(subfolder) // 64))
                listings[subfolder] = names
            ranks_pattern = None if place else self.ranks_pattern()
            for weights in _multi_file_sets(folder, listings, variant, ranks_pattern):
                if all(map(is_chosen, weights.paths)):
                    parse = partial(open_set, folder=folder, weight_set=weights)
                    where = place_within(place, weights.subfolder) if weights.subfolder else place
                    self._verify_set(context, parse, where, quiet=False, required=True)
                if self._findings.problem_count > problems_before:
                    return
            # Each archive in a file may have its members read again, and by several indexes.
            read_again = sum(records[name].size for name in context.files if name in records)
            self.budgets.searched.spend(read_again)
            if variant is not None and not place:
                self._verify_as_loaded(context, Resolved(root=folder, contents=contents))

    def _verify_as_loaded(self, context: Context, resolved: Resolved) -> None:
        """Verify the weights that `load` would choose, if it would choose any."""
        self._verify_set(
            context,
            lambda context: open_resolved(context, resolved).table,
            place="",
            quiet=bool(self._findings.problem_count),
            required=False,
        )

    def _verify_set(
        self,
        context: Context,
        parse: Callable[[Context], Table],
        place: str,
        *,
        quiet: bool,
        required: bool,
    ) -> None:
        """Open several files as one checkpoint, and verify it.

        Args:
            quiet: Report no damage.
            required: That they are no checkpoint is a finding, even if no index says that they are.
        """
        findings = self._findings
        context.variant = self._source_context.variant
        # The warnings would be of weights that are left out, and `check` leaves out none.
        with silenced():
            try:
                table = parse(context)
                findings.opened = True
                has_faults = table.columns().tensors.special.any()
                if not quiet and (has_faults or table.format not in _SHARDED_FORMATS):
                    self._verify_table(context, table, place, Budgets(context.limits, context.size))
                findings.add_new_globals(table.globals(), place)
            except (CheckpointError, OSError) as error:
                if required or isinstance(error, _DAMAGE) or any(map(is_index, context.files)):
                    if not quiet:
                        findings.add_problem(place, cause_of(error))
                else:
                    self.refusal = str(error)  # It has no weights, or several sets.
            except KeyError as error:  # It lacks the variant.
                findings.fail(error.args[0].removeprefix(f"{context.label}: "))


def _stored_in(span: Span, tensors: Tensors) -> Array:
    """Return which of the tensors lie in the same source as a range."""
    numbers = [number for number, source in enumerate(tensors.sources) if source is span.source]
    return np.asarray(np.isin(tensors.source, numbers) & (tensors.piece_count == 0))


def records_beside_storages(span: Span, table: Table) -> list[Record]:
    """Return the records of a checkpoint's archive that hold something other than a tensor."""
    records = table.records()
    if table.format not in _FORMATS_WITH_STORAGES:
        return records.records()
    tensors = table.columns().tensors
    holds_tensor = np.isin(records.start, tensors.start[_stored_in(span, tensors)])
    last_characters = np.frombuffer(records.text, np.uint8)[records.name_end - 1]
    is_storage = holds_tensor & np.isin(last_characters, _STORAGE_NAME_ENDINGS)
    return records.take(np.flatnonzero(~is_storage)).records()


def may_belong_to_set(path: str) -> bool:
    """Return whether a file of this name may be one of several that make up a checkpoint."""
    name = path[-255:].replace("\\", "/").rpartition("/")[2]
    if weight_names.is_hidden(name):
        return False
    if is_index(name) or name.endswith((".metadata", ".distcp")) or _is_shard(name):
        return True
    return rank_in(name) is not None or layout_of(name) == "zero"


def _is_shard(name: str) -> bool:
    """Return whether a file is a numbered shard of weights. Data sets number their files too."""
    if weight_names.NUMBERED.search(name) is None or weight_names.is_hidden(name):
        return False
    return name.endswith(weight_names.SAFETENSORS) or weight_names.parse_name(name) is not None


def _multi_file_sets(
    folder: Folder, listings: Listings, variant: str | None, ranks_pattern: str | None
) -> Iterator[WeightSet]:
    """Yield each set of files that must open together.

    Downloads often take every JSON file but one form of the weights. So another form of the model
    that would be loaded may be an index without any shards, or all its shards without an index.
    """
    inventory = Inventory(folder)
    # The files that a set has claimed. An index may name some in its subfolders.
    claimed: set[str] = set()
    for subfolder, names in listings.items():
        named_ranks = _ranks_matching(ranks_pattern, subfolder, names)
        if named_ranks:
            yield named_ranks
        if not any(map(may_belong_to_set, names)):
            continue
        indexes = [name for name in names if is_index(name) and not weight_names.is_hidden(name)]
        shards = {index: index_shards(folder, subfolder + index) for index in indexes}
        sets = sets_in(names, shards=shards, subfolder=subfolder)
        models = preferred(sets, variant) or preferred(sets)

        for weights in sets:
            if weights.is_indexed and weights.kind != "foreign":
                index = weights.entries[0]
                has_no_shards = 0 < len(shards[index]) == len(inventory.missing(weights))
                claimed.update(subfolder + shard for shard in shards[index])
                is_spare = has_no_shards and _is_other_form(index, models)
                if not is_spare and inventory.sniff([weights], most=None):
                    yield weights
            elif weights.kind == "distributed" or (weights.kind == "ranks" and not named_ranks):
                is_claimed = not claimed.isdisjoint(weights.paths)
                claimed.update(weights.paths)
                if weights.is_named and not is_claimed:
                    yield weights
            # Only its tensors show whether it is the whole model, or the first of several ranks.
            elif weights.entries == (FIRST_LLAMA,):
                yield weights

        for series, by_number in weight_names.series_in(filter(_is_shard, names)).items():
            files = tuple(by_number.values())
            is_library_shard = weight_names.parse_name(files[0]) is not None
            needs_index = is_library_shard and not _is_other_form(files[0], models)
            weights = WeightSet(subfolder, "loose", "other", entries=files, files=files)
            if (needs_index or len(files) < series.total) and claimed.isdisjoint(weights.paths):
                yield weights


def _is_other_form(name: str, models: Sequence[WeightSet]) -> bool:
    """Return whether a file is of a model's library, but not where that library would start."""
    parsed = weight_names.parse_name(name)
    if parsed is None or any(name in model.entries for model in models):
        return False
    return any(model.stem and model.stem.library == parsed.stem.library for model in models)


def _ranks_matching(pattern: str | None, subfolder: str, names: Sequence[str]) -> WeightSet | None:
    """Return the ranks' files in a subfolder that the caller's pattern matches, if any."""
    if pattern is None:
        return None
    parent, slash, name_pattern = pattern.rpartition("/")
    if parent + slash != subfolder or name_pattern in names:
        return None
    file_names = [name for name in names if not name.endswith("/")]
    files = tuple(matching(name_pattern, file_names))
    return WeightSet(subfolder, "ranks", "torch", entries=files, files=files) if files else None
