"""`torch.distributed.checkpoint` folders: flattened items, nested again by the planner's paths."""

import re
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._base.dtypes import CODES, DTYPES, Array
from .._base.errors import (
    FAULTS,
    CorruptCheckpointError,
    UnsupportedError,
    Within,
    listing,
    quote,
    warn,
)
from .._base.limits import Budget, Limits, exceeded
from .._graph.nodes import Dict, Node, meaning, pairs
from .._table.browsing import GraphBrowser
from .._table.columns import Tensors, blank, joined, of_records, tabulated
from .._table.names import Describer, Fork, Leaf, name_leaves
from .._table.records import Problem, Tensor, bare_record
from .._table.table import Columns, Graph, Note, Table, listed, settle
from .._table.vectors import firsts, grouped, vector
from .copies import Differences, contradiction, differing, is_random_state, is_step_count
from .dcp_archives import Archives, checksum, rank_of
from .dcp_metadata import Entries, Item, Metadata, MetadataFile, Path, combine
from .pieces import UNKNOWN_DTYPE, MergedTensors, Pieces, file_of
from .shards import Shards, inherit

METADATA = ".metadata"
#: Megatron saves what is not sharded in this file, beside the rest.
COMMON_STATE = "common.pt"
_DEFAULT_MAX_OBJECTS = Limits().max_objects

#: Items by the steps of their paths. A value is a node, or another tree.
Tree: TypeAlias = dict[str | int, Any]


def rank_metadata(rank: int) -> str:
    """Return the name of the file that a rank writes when ranks save without coordinating."""
    return f"__{rank}{METADATA}"


def metadata_files(names: Sequence[str]) -> list[str]:
    """Return the files that describe the distributed checkpoint which these belong to."""
    matches = (re.fullmatch(r"__([0-9]{1,9})\.metadata", name) for name in names)
    ranks = {int(match[1]) for match in matches if match}
    if not ranks:
        if METADATA not in names:
            raise missing_metadata(METADATA)
        return [METADATA]
    if METADATA in names:
        both = listing([METADATA, rank_metadata(min(ranks))])
        raise CorruptCheckpointError(
            f"it holds both {both}, from different saves, so it is ambiguous; remove the older"
        )
    last = max(*ranks, *(rank_of(name) or 0 for name in names))
    for rank in range(last + 1):
        if rank not in ranks:
            raise missing_metadata(rank_metadata(rank))
    return [rank_metadata(rank) for rank in sorted(ranks)]


def missing_metadata(file: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"the file {quote(file)} is missing: the save did not finish, or a copy left it out"
    )


def parse(shards: Shards, files: Sequence[str], roots: Sequence[str]) -> Table:
    """Return the checkpoint that these metadata files describe between them."""
    metadata, tables = _read_metadata(shards, files)
    entries = metadata.entries
    archives = Archives(shards, entries.places, metadata.files, metadata.transforms)
    is_tensor = np.array([item.shape is not None for item in metadata.items.values()], bool)
    is_piece = is_tensor[entries.item]

    values = _Values(shards, archives)
    values.read(metadata.items, entries.item[~is_piece], archives.of_entry[~is_piece])
    items = _tensor_items(metadata.items, values)
    shards.names.spend(len(items))
    merger = _Merger(shards, archives, metadata.files, items)
    tensors = merger.merge(_pieces_of(items, metadata, is_piece), archives.of_entry[is_piece])

    # Each tensor is a leaf that has its slot for an identity.
    nodes: dict[str, Node] = {name: _mark(slot) for slot, name in enumerate(items)}
    leaves = {id(node): (node, slot) for slot, node in enumerate(nodes.values())}
    nodes |= values.nodes
    tree = _nest(shards, ((item.path, nodes[name]) for name, item in metadata.items.items()))
    if shards.has(COMMON_STATE):
        _add_common_state(tree, values.read_file(COMMON_STATE))
    tensors = values.append_tensors(tensors, leaves)

    table = inherit(_named_table(shards, tree, tensors, leaves, roots), tables + values.tables)
    prefix = "".join(f"{step}." for step in table.root)
    inside = (note for note in values.notes if note.name.startswith(prefix))
    notes = [note._replace(name=note.name.removeprefix(prefix)) for note in inside]
    parsed_globals = table.globals

    def all_globals() -> set[str]:
        return archives.globals(tensors.take(merger.unparsed_slots)).union(parsed_globals())

    return table._replace(notes=notes.copy, globals=all_globals)


def _tensor_items(items: dict[str, Item], values: "_Values") -> dict[str, Item]:
    """Return the tensors, and the values that could not be parsed, so that reading those raises."""
    return {
        name: item._replace(problem=values.problems[name]) if name in values.problems else item
        for name, item in items.items()
        if name not in values.nodes
    }


def _pieces_of(tensors: dict[str, Item], metadata: Metadata, is_piece: Array) -> Entries:
    """Return the entries that are pieces, each with its tensor's position for an `item`."""
    pieces = metadata.entries if is_piece.all() else metadata.entries.take(is_piece)
    position_of_item = np.cumsum([name in tensors for name in metadata.items], dtype=np.int64) - 1
    return pieces._replace(item=position_of_item[pieces.item])


def _read_metadata(shards: Shards, files: Sequence[str]) -> tuple[Metadata, list[Table]]:
    """Return what the files say, and for each a table of only its record and its globals."""
    parts = [_read_metadata_file(shards, file) for file in shards.in_turn(files)]
    metadata = combine([part for part, _ in parts], shards.context.parsing().memory)
    return metadata, [table for _, table in parts]


def _read_metadata_file(shards: Shards, file: str) -> tuple[MetadataFile, Table]:
    span = shards.span(file)
    size = span.end - span.start
    parsing = shards.context.parsing()
    if parsing.max_objects == _DEFAULT_MAX_OBJECTS and size > parsing.max_objects:
        # A job of a thousand ranks has more opcodes than the default allows, but fewer than bytes.
        with Within(f"file {quote(file)}"):
            roomier = parsing._replace(max_objects=size)
            table = shards.context.backend.parse_stream(*span.checked(), roomier)
    else:
        table = shards.parse(file)
    with Within(f"file {quote(file)}"):
        browser = table.browse() if table.browse else GraphBrowser(table.graph().root)
        part = MetadataFile(file, browser, parsing.memory)

    # Its CRC tells one save from the next without parsing any piece.
    record = bare_record(span.source, file.encode(), span.start, size)
    record = record._replace(crc=checksum(shards.context, record))
    empty = listed(table.format, [], blank(0, 1, []))
    mentioned = set(table.globals())
    return part, empty._replace(globals=mentioned.copy, records=partial(of_records, [record]))


class _Merger:
    """Puts a checkpoint's tensors together from pieces whose archives have not been parsed.

    Attributes:
        unparsed_slots: Those of the pieces, in the columns that `merge` gave.
    """

    def __init__(
        self, shards: Shards, archives: Archives, files: Sequence[str], items: dict[str, Item]
    ) -> None:
        self._context = shards.context
        self._archives = archives
        self._files = files
        self._names = list(items)
        self._items = list(items.values())
        self._problems = {at: item.problem for at, item in enumerate(self._items) if item.problem}
        self._fallback_source = shards.span(next(iter(shards.files))).source
        self.unparsed_slots = vector([])

    def merge(self, pieces: Entries, archive: Array) -> Tensors:
        """Return columns that start with the items. Each piece's `item` is its position there."""
        self._check_readable(pieces.item, archive)
        dtypes = self._dtypes(pieces.item, archive)
        shapes = [item.shape or () for item in self._items]
        stored = self._unparsed(pieces, archive, dtypes, vector(map(len, shapes)))
        first_copy = firsts(pieces.item, pieces.corner, pieces.shape)
        self._compare_copies(stored, pieces.item, first_copy)

        merged = MergedTensors(stored, self._names, shapes, self._context.parsing().memory)
        merged.problems = self._problems
        kept = np.flatnonzero(first_copy == np.arange(len(first_copy)))
        merged.reserve(len(kept))
        whole = pieces.item[kept]
        merged.add(Pieces.of(whole, kept, pieces.corner[:, kept], pieces.shape[:, kept]))
        merged.check_tiling()
        quantized = self._quantized(stored, whole, kept, dtypes)
        tensors = merged.columns(dtypes, copies=vector([]))
        self.unparsed_slots = np.arange(len(shapes), len(tensors))
        if not quantized:
            return tensors
        order = np.arange(len(tensors))
        order[list(quantized)] = len(tensors) + np.arange(len(quantized))
        return joined([tensors, tabulated(list(quantized.values()))]).take(order)

    def _fail(self, whole: int, error: CorruptCheckpointError | UnsupportedError) -> None:
        self._problems.setdefault(whole, Problem.of(error))

    def _check_readable(self, whole: Array, archive: Array) -> None:
        """Give a problem to each tensor that has a piece in a file which is missing or short."""
        unreadable = np.flatnonzero(self._archives.source[archive] < 0)
        for position, entries in grouped(whole, unreadable):
            try:
                self._archives.span(int(archive[entries[0]]))
            except FAULTS as error:
                self._fail(position, error)

    def _dtypes(self, whole: Array, archive: Array) -> Array:
        """Return each tensor's dtype: the declared one, or else that of its first piece."""
        dtypes = vector(CODES[item.dtype] if item.dtype else UNKNOWN_DTYPE for item in self._items)
        undeclared = dict(grouped(whole, np.flatnonzero(dtypes[whole] == UNKNOWN_DTYPE)))
        for position in np.flatnonzero(dtypes == UNKNOWN_DTYPE).tolist():
            try:
                if position not in undeclared:
                    raise CorruptCheckpointError(
                        "the metadata gives neither its dtype nor any piece"
                    )
                first = int(archive[undeclared[position][0]])
                dtypes[position] = CODES[self._archives.tensor(first).dtype]
            except FAULTS as error:
                self._fail(position, error)
        return dtypes

    def _unparsed(self, pieces: Entries, archive: Array, dtypes: Array, ndims: Array) -> Tensors:
        """Return a column for each piece, with all that the metadata says of it."""
        archives = self._archives
        # Even a tensor with no pieces refers to some source.
        stored = blank(len(archive), len(pieces.shape), archives.sources or [self._fallback_source])
        stored.specials = [archives]
        stored.special[:] = 1
        stored.elements[:] = stored.record[:] = archive
        stored.source[:] = np.maximum(archives.source[archive], 0)
        stored.start[:] = archives.start[archive]
        stored.dtype[:] = np.maximum(dtypes[pieces.item], 0)
        stored.ndim[:] = ndims[pieces.item]
        stored.shape[:] = pieces.shape
        stored.labels = ["", *self._files]
        stored.file[:] = 1 + archives.file[archive]
        ranks = vector(-1 if rank is None else rank for rank in map(rank_of, self._files))
        stored.rank[:] = 1 + ranks[archives.file[archive]]
        return stored

    def _compare_copies(self, stored: Tensors, whole: Array, first_copy: Array) -> None:
        """Judge the pieces that several ranks saved, as they do if they do not coordinate."""
        is_copy = stored.elements != stored.elements[first_copy]
        copies = np.flatnonzero(is_copy & ~np.isin(whole, list(self._problems)))
        if not len(copies):
            return
        slots = np.append(copies, first_copy[copies])
        parsed = self._archives.parse_pieces(stored.take(slots), concurrent=True)
        for at in np.flatnonzero(parsed.special).tolist():
            if problem := parsed.tensor(at).problem:
                self._problems.setdefault(int(whole[slots[at]]), problem)

        positions = np.arange(len(copies))
        differs = differing(self._context, parsed, positions, positions + len(copies))
        is_first = first_copy == np.arange(len(first_copy))
        is_sharded = np.bincount(whole[is_first], minlength=len(self._items)) > 1
        differences = Differences(parsed)
        for position, found in grouped(whole[copies], np.flatnonzero(differs)):
            name = self._names[position]
            may_be_buffer = bool(is_sharded.any() and not is_sharded[position])
            differences.add(name, found[0], may_be_buffer=may_be_buffer)
            if name in differences.contradictions:
                files = [file_of(parsed, found[0] + len(copies)), file_of(parsed, found[0])]
                text = (
                    f"ranks saved different values of it, in {listing(files)}, so it is ambiguous"
                )
                self._fail(position, CorruptCheckpointError(text))
        differences.warn_of_buffers(self._context.label)

    def _quantized(
        self, stored: Tensors, whole: Array, slots: Array, dtypes: Array
    ) -> dict[int, Tensor]:
        """Return the quantized tensors by position. Only their archives have their scales."""
        codes = [CODES[name] for name, dtype in DTYPES.items() if dtype.kind == "quantized"]
        found = {}
        for position, entries in grouped(whole, np.flatnonzero(np.isin(dtypes[whole], codes))):
            if len(entries) > 1:
                self._fail(position, UnsupportedError("it is quantized and in several pieces"))
            elif position not in self._problems:
                piece = self._archives.parse_pieces(stored.take(slots[entries]), concurrent=False)
                found[position] = piece.tensor(0)
        return found


class _Saved(NamedTuple):
    """A value that was saved whole."""

    table: Table
    graph: Graph


class _Values:
    """The items that are not tensors, each of which was saved whole and may hold tensors.

    Attributes:
        nodes, problems: By name, those that could be parsed, and why the others could not.
    """

    def __init__(self, shards: Shards, archives: Archives) -> None:
        self._shards = shards
        self._archives = archives
        self._saved: dict[int | str, _Saved] = {}
        self.nodes: dict[str, Node] = {}
        self.problems: dict[str, Problem] = {}
        self.notes: list[Note] = []

    @property
    def tables(self) -> list[Table]:
        return [saved.table for saved in self._saved.values()]

    def read(self, items: dict[str, Item], item: Array, archive: Array) -> None:
        """Parse the items at these positions. Several ranks may each have saved one."""
        names = list(items)
        by_item = grouped(item, np.arange(len(item)))
        copies = {names[position]: archive[entries].tolist() for position, entries in by_item}
        disputed: dict[str, str] = {}
        for name in self._archives.ahead(list(copies), copies.__getitem__):
            first, *others = copies[name]
            try:
                if first not in self._saved:
                    self._keep(first, self._archives.parse(first), name)
                if not is_random_state(name) and (file := self._file_that_differs(first, others)):
                    disputed[name] = file
                self.nodes[name] = self._saved[first].graph.root
            except FAULTS as error:
                self.problems[name] = Problem.of(error)

        if counts := [name for name in disputed if is_step_count(name)]:
            raise contradiction(counts, (disputed[name] for name in counts))
        if disputed:
            warn(
                f"{self._shards.context.label}: ranks saved different values of "
                f"{listing(disputed)}; those of the lowest rank are given"
            )

    def read_file(self, file: str) -> Node:
        """Parse a file of the folder, and return its saved object."""
        self._keep(file, self._shards.parse(file), "")
        return self._saved[file].graph.root

    def _keep(self, key: int | str, table: Table, name: str) -> None:
        self._shards.count(table)
        graph = table.graph(None, True)
        self._saved[key] = _Saved(table, graph)
        self.notes += [note.under(name) for note in table.notes()]
        if table.length:
            # A tensor's attribute has a name in its archive, but no place in the graph.
            placed = set(graph.slots.tolist())
            rows = zip(table.names(), table.columns().slots.tolist(), strict=True)
            lost = (inner for inner, slot in rows if slot not in placed)
            self.notes += [Note("attributes", inner).under(name) for inner in lost]

    def _file_that_differs(self, first: int, others: Sequence[int]) -> str | None:
        """Return the file of the first of the other archives whose value is not the first's."""
        for other in others:
            if self._archives.checksums(other) != self._archives.checksums(first):
                return self._archives.file_name(other)
        return None

    def append_tensors(self, tensors: Tensors, leaves: dict[int, tuple[Node, int]]) -> Tensors:
        """Return the columns with the values' tensors after them, and add those to `leaves`."""
        parts = [tensors]
        first_slot = len(tensors)
        for table, graph in self._saved.values():
            if graph.leaves:
                for leaf, slot in zip(graph.leaves, graph.slots.tolist(), strict=True):
                    leaves[id(leaf)] = (leaf, first_slot + slot)
                parts.append(table.columns().tensors)
                first_slot += len(parts[-1])
        return joined(parts) if len(parts) > 1 else tensors


def _mark(slot: int) -> Tensor:
    """Return a stand-in by which the naming walk knows a tensor."""
    return Tensor(slot, "", (), ())


def _nest(shards: Shards, items: Iterable[tuple[Path, Node]]) -> Tree:
    tree: Tree = {}
    deepest = shards.context.limits.max_depth
    for path, node in items:
        if len(path) > deepest:
            raise exceeded("max_depth", deepest, "the steps in a tensor's name")
        branch: Any = tree
        for step in path[:-1]:
            branch = branch.setdefault(step, {}) if type(branch) is dict else None
        if type(branch) is not dict or path[-1] in branch:
            raise CorruptCheckpointError(
                f"the planner_data puts {quote('.'.join(map(str, path)))} inside or around "
                "another value"
            )
        branch[path[-1]] = node
    return tree


def _add_common_state(tree: Tree, common: Node) -> None:
    """Add a mapping's values to a tree. Where both have a value, the sharded one stands."""
    pending = [(tree, meaning(common))]
    while pending:
        branch, mapping = pending.pop()
        entries = pairs(mapping.entries) if type(mapping) is Dict else ()
        saved = {meaning(key): value for key, value in entries if type(meaning(key)) is str}
        for key, value in saved.items():
            if key not in branch:
                branch[key] = value
            elif type(branch[key]) is dict:
                pending.append((branch[key], meaning(value)))


def _named_table(
    shards: Shards,
    tree: Tree,
    tensors: Tensors,
    leaves: dict[int, tuple[Node, int]],
    roots: Sequence[str],
) -> Table:
    """Return the table of a tree. `leaves` has, by id, each node that is a tensor and its slot."""
    marks = {key: _mark(slot) for key, (_, slot) in leaves.items()}
    describe = partial(_describe, Describer(shards.steps, marks))
    named = name_leaves(tree, describe, shards.context.parsing(roots))
    rows = settle(named.rows, lambda mark: mark.identity)
    names = list(rows)
    is_part = np.array([mark.partial for mark in rows.values()], bool)
    columns = Columns(tensors, vector(mark.identity for mark in rows.values()), is_part)

    @cache
    def graph() -> Graph:
        nodes = [node for node, _ in leaves.values()]
        slots = vector(slot for _, slot in leaves.values())
        return Graph(_as_nodes(tree, shards.steps), None, nodes, slots)

    return Table(
        format="dcp",
        length=len(names),
        names=lambda: names,
        columns=lambda: columns,
        graph=lambda *_: graph(),
        root=named.root,
        rivals=named.rivals,
        ragged=any(getattr(special, "ragged", None) for special in tensors.specials),
    )


def _is_list(branch: Tree) -> bool:
    return bool(branch) and all(type(step) is int for step in branch)


def _describe(describer: Describer, value: Tree | Node) -> Leaf | Fork | None:
    if type(value) is not dict:
        return describer.describe(value)
    if _is_list(value):
        return Fork("other", [(str(at), meaning(value[at])) for at in sorted(value)])
    return Fork("mapping", [(str(key), meaning(child)) for key, child in value.items()])


def _as_nodes(tree: Tree, steps: Budget) -> Node:
    """Return a tree as the mappings and lists of a graph."""
    unfilled: list[tuple[Tree, Node]] = []

    def node_for(value: Tree | Node) -> Node:
        if type(value) is not dict:
            return value
        container: Node = [] if _is_list(value) else Dict([])
        unfilled.append((value, container))
        return container

    root = node_for(tree)
    while unfilled:
        branch, container = unfilled.pop()
        if type(container) is list:
            # Flattening drops empty mappings, and torch leaves `None` in their places too.
            length = int(max(branch)) + 1
            steps.spend(length - len(branch))
            container.extend(node_for(branch.get(at)) for at in range(length))
        else:
            for key, child in branch.items():
                container.entries += [key, node_for(child)]
    return root
