"""Opening the set of weights that a folder, its archive or its URL gives, or the `member` named."""

from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

from .._base import errors
from .._base.errors import (
    CheckpointError,
    CorruptCheckpointError,
    NotACheckpointError,
    Within,
    listing,
    quote,
)
from .._io.folders import Folder, is_index, split
from .._read.context import Context
from .._table.table import SHARDING_INFO, Table
from . import dcp, indexed, left_out, ranks, saved_offsets, weight_names
from .archive import ArchiveFolder, examine_unzipped
from .file import Contents
from .inventory import Inventory
from .left_out import LeftOut
from .ranks import names as rank_names
from .resolve import Resolved
from .shards import Shards
from .weight_names import SAFETENSORS
from .weight_sets import WeightSet, one_file, sets_in

# When the chosen set is incomplete, this many others are opened to see which are whole.
_MOST_ALTERNATIVES = 10


class Found(NamedTuple):
    """What was opened. The inventory and `top` are given if the set was pthrs's own choice."""

    table: Table
    weight_set: WeightSet | None
    inventory: Inventory | None = None
    top: str = ""


class FolderReader:
    """Opens what the caller asked for in one folder.

    Args:
        roots: The keys that an automatic root may enter.
    """

    def __init__(self, context: Context, resolved: Resolved, roots: Sequence[str]) -> None:
        assert resolved.root is not None
        self._context = context
        self._folder = resolved.root
        self._index = resolved.index
        self._packed = resolved.contents.packed if resolved.contents else None
        self._roots = roots
        self._inventory = Inventory(resolved.root, context.label)

    def open(self) -> Found:
        member = self._context.member
        if self._index is None:
            return self._open_choice("") if member is None else self._open_member(member)
        if member is not None:
            raise errors.missing(f"{self._context.label}: no member {quote(member)}", member, [])
        shards = Shards(self._context, self._folder)
        shards.require(self._index)
        return self._open_index(shards, self._index)

    def members(self) -> list[str]:
        """Return the name for `member=` of each set that can be read."""
        if self._index is not None:
            return []
        sets = [weights for weights in self._inventory.sets() if weights.kind != "foreign"]
        if [weights.kind for weights in sets] == ["unzipped"]:
            contents = examine_unzipped(self._context, self._folder, sets[0].subfolder)
            return list(contents.members) if contents else []
        if isinstance(self._folder, ArchiveFolder):
            positions = self._folder.packed_order()
            sets.sort(key=lambda weights: positions[weights.paths[0]])
        return [weights.member for weights in sets]

    # The folder's own choice

    def _open_choice(self, top: str) -> Found:
        context = self._context
        inventory = self._inventory
        search = inventory.search(context.variant, top)
        if not search.candidates and self._packed and not top:
            raise self._packed.no_checkpoint()
        chosen = inventory.decide(search, top)

        advice = cache(partial(self._name_whole_sets, chosen, top))
        shards = Shards(context, self._folder, chosen.subfolder, advice)
        try:
            table = parse_set(shards, self._folder, chosen, self._roots, inventory)
        except (CorruptCheckpointError, NotACheckpointError) as error:
            error.args = (str(error).removesuffix(advice()) + advice(),)
            raise
        if chosen.kind != "unzipped":
            self._warn(left_out.beside(inventory, top, chosen, shards.files, context.variant))

        # A folder's one file is reported as the folder, but an archive's torch file as itself.
        is_one_file = chosen.kind in ("library", "loose") and len(shards.files) == 1
        keeps_format = self._folder.is_archive and table.format != "safetensors"
        if is_one_file and not keeps_format and not _has_pieces(table):
            table = table._replace(format="huggingface")
        return Found(table, chosen, inventory, top)

    def _name_whole_sets(self, chosen: WeightSet, top: str) -> str:
        """Return the end of an error about the chosen set, naming the others that are whole."""
        others = (
            weights
            for weights in self._inventory.sets_near(top)
            if weights.kind not in ("state", "foreign") and weights.member != chosen.member
        )
        whole = [each.member for each in islice(others, _MOST_ALTERNATIVES) if self._is_whole(each)]
        if not whole:
            return ""
        return f". Or pass member= for other weights here that are whole: {listing(whole)}"

    def _is_whole(self, weights: WeightSet) -> bool:
        """Return whether a set opens with all its files and no damaged tensor."""
        with closing(self._context.sibling()) as context, errors.silenced():
            context.salvage = False
            shards = Shards(context, self._folder, weights.subfolder)
            try:
                table = parse_set(shards, self._folder, weights, (), self._inventory)
            except (CheckpointError, OSError):
                return False
            problems = (getattr(each, "problem", None) for each in table.columns().tensors.specials)
            is_damaged = any(problem and problem.kind == "corrupt" for problem in problems)
            return all(shards.files.values()) and not is_damaged

    def _warn(self, others: LeftOut) -> None:
        if where := others.describe():
            read = quote(self._context.files[0])
            errors.warn(f"{self._context.label}: read {read}, and left out the weights {where}")

    # What the caller named

    def _open_member(self, member: str) -> Found:
        path = self._folder.plain_name(member)
        found = None
        # A package's pickles are files too, but cannot be read without its other records.
        is_package = self._folder.listable and ".data/" in self._inventory.names()
        if is_package:
            found = self._open_unzipped_member(member)
        if found is None and path:
            with Within(f"member {quote(member)}"):
                found = self._open_path(path)
        if found is None and self._folder.listable and not is_package:
            found = self._open_unzipped_member(member)
        if found is None:
            raise self._no_member(member, split(path or "")[0])
        return found

    def _open_path(self, path: str) -> Found | None:
        """Open a file, a subfolder, or the files that a pattern matches, if there is any."""
        subfolder, name = split(path)
        inventory = self._inventory
        if inventory.present(subfolder, [name]):
            return self._open_file(subfolder, name)
        if self._folder.listable:
            if inventory.present(subfolder, [f"{name}/"]):
                return self._open_choice(f"{path}/")
            return self._open_pattern(subfolder, name, inventory.visible_names(subfolder))
        if series := rank_names.series(self._folder, subfolder, name):
            names = rank_names.probed(self._folder, subfolder, series)
            return self._open_pattern(subfolder, name, names)
        if inventory.names(f"{path}/"):
            return self._open_choice(f"{path}/")
        return self._open_pattern(subfolder, name, self._linked_names(subfolder))

    def _linked_names(self, subfolder: str) -> list[str]:
        with suppress(FileNotFoundError, PermissionError):
            return self._folder.look(subfolder, [])
        return []

    def _open_file(self, subfolder: str, name: str) -> Found:
        shards = Shards(self._context, self._folder, subfolder)
        if is_index(name):
            return self._open_index(shards, name)
        if name in (dcp.METADATA, dcp.rank_metadata(0), "data.pkl", "archive_format"):
            for weights in self._inventory.sets_by_name(subfolder):
                if weights.kind in ("distributed", "unzipped") and name in weights.entries:
                    table = parse_set(shards, self._folder, weights, self._roots, self._inventory)
                    return Found(table, weights)
        return Found(shards.parse(name, roots=self._roots), _set_of_file(subfolder, name))

    def _open_index(self, shards: Shards, index: str) -> Found:
        """Open an index that the caller named, beside which only its own shards could be missed."""
        table = indexed.parse(shards, index)
        self._warn(LeftOut(left_out.omitted_shards(self._folder, shards.below, shards.files)))
        return Found(table, _set_of_file(shards.below, index)._replace(files=tuple(shards.files)))

    def _open_pattern(self, subfolder: str, pattern: str, names: Sequence[str]) -> Found | None:
        """Open the files that a pattern matches: shards with saved offsets, or ranks' files."""
        matches = rank_names.matching(pattern, names)
        files = tuple(name for name in matches if not name.endswith("/"))
        if not files:
            return None
        shards = Shards(self._context, self._folder, subfolder)
        if len(files) > 1 and all(name.endswith(SAFETENSORS) for name in files):
            weights = WeightSet(subfolder, "distributed", "safetensors", files, files)
            return Found(_parse_unindexed(shards, files, self._roots), weights)
        weights = WeightSet(subfolder, "ranks", "torch", files, files)
        return Found(ranks.merge(shards, files, names, self._roots), weights)

    def _open_unzipped_member(self, member: str) -> Found | None:
        """Open a member of the unzipped package or `.pt2` archive that the folder is."""
        weights = self._inventory.search().choice()
        if weights is None or weights.kind != "unzipped":
            return None
        contents = examine_unzipped(self._context, self._folder, weights.subfolder)
        if contents is None or member not in contents.members:
            self._context.files.clear()
            return None
        return Found(contents.parse(self._context.label, member, self._roots), weights)

    def _no_member(self, member: str, subfolder: str) -> KeyError:
        if self._folder.listable:
            names = [subfolder + name for name in self._inventory.visible_names(subfolder)]
            names += [weights.member for weights in self._inventory.search().candidates]
        else:
            # With no links either, nothing shows that the folder exists, and this raises.
            names = [subfolder + name for name in self._folder.look(subfolder, [split(member)[1]])]
        what = f"{self._context.label}: no member {quote(member)}"
        return errors.missing(what, member, dict.fromkeys(names))


def _set_of_file(subfolder: str, name: str) -> WeightSet:
    """Return the set that a file or index is when it is opened by its name."""
    sets = sets_in([name], subfolder=subfolder)
    if sets and sets[0].kind in ("library", "state"):
        return sets[0]
    return one_file(subfolder, name)


def _has_pieces(table: Table) -> bool:
    return table.format == "safetensors" and bool(table.columns().tensors.piece_count.any())


def parse_set(
    shards: Shards,
    folder: Folder,
    weights: WeightSet,
    roots: Sequence[str],
    inventory: Inventory | None = None,
) -> Table:
    """Parse a set by its layout. Afterwards `shards.files` has the files that this read.

    If the folder has an `inventory` already, that saves listing it again.
    """
    if weights.kind == "unzipped":
        return _unzipped(shards.context, folder, weights).parse(shards.context.label, None, roots)
    if weights.format == "dcp":
        return dcp.parse(shards, dcp.metadata_files(weights.files), roots)
    if weights.is_indexed:
        return indexed.parse(shards, weights.entries[0])

    beside = (inventory or Inventory(folder)).visible_names(weights.subfolder)
    if weights.kind == "ranks" or (weights.kind == "state" and len(weights.entries) > 1):
        return ranks.merge(shards, weights.entries, beside, roots)
    table = _parse_unindexed(shards, weights.entries, roots)
    ranks.require_whole(shards, table, beside)
    return table


def _unzipped(context: Context, folder: Folder, weights: WeightSet) -> Contents:
    contents = examine_unzipped(context, folder, weights.subfolder)
    if contents is None:
        raise NotACheckpointError(
            f"not a checkpoint: it is a folder with no weights; {quote(weights.member)} is named "
            "as a record of a torch ZIP, but the other records are not there"
        )
    return contents


def _parse_unindexed(shards: Shards, files: Sequence[str], roots: Sequence[str]) -> Table:
    """Parse one file, or several whose headers say where their pieces lie."""
    tables: dict[str, Table] = {}
    if all(file.endswith(SAFETENSORS) for file in files):
        tables = {file: shards.parse(file, roots=roots) for file in shards.in_turn(files)}
        if any(SHARDING_INFO in table.metadata for table in tables.values()):
            _require_every_number(files)
            return saved_offsets.parse(shards, tables)
    if any(series.total > 1 for series in weight_names.series_in(files)):
        raise CorruptCheckpointError(
            f"the index (*.index.json) of the shards {listing(files)} is missing; "
            "download or copy it again"
        )
    if len(files) > 1:
        raise CheckpointError(
            f"it holds {len(files)} checkpoints, so it is ambiguous; choose one with member=: "
            + listing(shards.below + file for file in files)
        )
    return tables[files[0]] if tables else shards.parse(files[0], roots=roots)


def _require_every_number(files: Sequence[str]) -> None:
    """Raise if the names count the files, as `-00002-of-00003` does, and one is absent."""
    # One rank may have nothing to write under a number, so it is enough that any rank has it.
    found = weight_names.series_in(files)
    numbers = {number for shards in found.values() for number in shards}
    total = max((series.total for series in found), default=0)
    if len(numbers) < total:
        absent = next(number for number in range(1, total + 1) if number not in numbers)
        raise CorruptCheckpointError(
            f"the file '*-{absent:05}-of-{total:05}.safetensors' is missing; download or copy it "
            "again or, if nothing was saved under that number, number the others without a gap"
        )
