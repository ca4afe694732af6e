"""`torch.distributed.checkpoint` folders: flattened items, nested again by the planner's paths."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

from .._backends.python.names import Steps
from .._backends.python.walk import Fork, Leaf, name_leaves
from .._base import errors
from .._base.dtypes import DTYPES
from .._base.errors import FAULTS, CorruptCheckpointError, UnsupportedError, Within, quote
from .._base.limits import Budget, exceeded
from .._graph.nodes import Dict, Node, meaning
from .._table.columns import of_records
from .._table.records import Problem, Record, Shape, StoredPiece, Tensor, bare_record, broken
from .._table.table import Graph, Leaves, Note, Table, of_objects, settle
from .dcp_metadata import Declared, Item, Path, Place, read_items
from .dcp_saves import Piece, Saves, checksum, rank_of
from .shards import Shards, assembled, inherit

METADATA = ".metadata"

Tree = dict[str | int, Any]


def rank_metadata(rank: int) -> str:
    """The file that a rank writes when ranks save without coordinating."""
    return f"__{rank}{METADATA}"


def metadata_files(names: Sequence[str]) -> list[str]:
    """The files that describe the distributed checkpoint that these belong to."""
    matches = (re.fullmatch(r"__([0-9]{1,9})\.metadata", name) for name in names)
    ranks = {int(match[1]) for match in matches if match}
    if not ranks:
        if METADATA not in names:
            raise missing_metadata(METADATA)
        return [METADATA]
    if METADATA in names:
        both = errors.listing([METADATA, rank_metadata(min(ranks))])
        raise CorruptCheckpointError(
            f"it holds both {both}, from different saves, so it is ambiguous; remove the older"
        )
    last = max(*ranks, 0, *(rank_of(name) or 0 for name in names))
    if (absent := next((rank for rank in range(last + 1) if rank not in ranks), None)) is not None:
        raise missing_metadata(rank_metadata(absent))
    return [rank_metadata(rank) for rank in sorted(ranks)]


def missing_metadata(file: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"the file {quote(file)} is missing: the save did not finish, or a copy left it out"
    )


def parse(shards: Shards, files: Sequence[str], roots: Sequence[str]) -> Table:
    """The checkpoint that these metadata files describe between them."""
    tables: list[Table] = []
    listed: dict[str, list[Item]] = {}
    for file in shards.in_turn(files):
        table = shards.parse(file)
        with Within(f"file {quote(file)}"):
            for name, item in read_items(table.graph().root, shards.steps).items():
                listed.setdefault(name, []).append(item)
        # Only the names are kept, since the pickle of a large job takes much memory.
        facts = set(table.globals()).copy, partial(of_records, [_summed(shards, file)])
        tables.append(of_objects(table.format, {})._replace(globals=facts[0], records=facts[1]))

    saves = Saves(shards, _places(item for items in listed.values() for item in items))
    notes: list[Note] = []
    items, leaves = _items(shards, saves, listed, tables, notes)
    tree = _nest(shards, ((listed[name][0].path, node) for name, node in items.items()))
    rules = Steps(shards.steps, {id(node): tensor for node, tensor in leaves})
    named = name_leaves(tree, partial(_describe, rules), shards.context.parsing(roots))
    rows = settle(named.rows, lambda tensor: tensor.identity)
    saved = cache(lambda: _graph(tree, shards.steps))
    table = inherit(of_objects("dcp", rows, saved, leaves), tables)
    root = "".join(f"{step}." for step in named.root)
    notes = [n._replace(name=n.name[len(root) :]) for n in notes if n.name.startswith(root)]
    table = table._replace(notes=notes.copy)
    eager, table = table.globals, table._replace(root=named.root, rivals=named.rivals)
    return table._replace(globals=lambda: set(eager()).union(*(s.globals for s in saves.sound())))


def _summed(shards: Shards, file: str) -> Record:
    """A metadata file with its CRC, which tells one save from the next without parsing pieces."""
    source, start, end, *_ = shards.span(file)
    record = bare_record(source, file.encode(), start, end - start)
    return record._replace(crc=checksum(shards.context, record))


def _places(items: Iterable[Item]) -> Iterator[Place]:
    for _, value in items:
        if isinstance(value, Place):
            yield value
        elif isinstance(value, Declared):
            yield from (chunk.place for chunk in value.chunks)


def _whole(items: Iterable[Item]) -> list[Place]:
    """Where ranks saved an item that is not cut into pieces."""
    return [item.value for item in items if isinstance(item.value, Place)]


def _items(
    shards: Shards,
    saves: Saves,
    listed: dict[str, list[Item]],
    tables: list[Table],
    notes: list[Note],
) -> tuple[dict[str, Node], Leaves]:
    """Each item's node, and the tensors in them. Those saved whole add to `tables` and `notes`."""
    nodes: dict[str, Node] = {}
    values: dict[Place, Node] = {}
    leaves: list[tuple[Node, Tensor]] = []
    disputed = []
    for name in saves.ahead(list(listed), lambda name: _whole(listed[name])):
        accounts = [item.value for item in listed[name]]
        places = _whole(listed[name])
        try:
            if len(places) < len(accounts):
                shards.names.spend(1)
                nodes[name] = _tensor(saves, name, accounts)
                continue
            if places[0] not in values:
                tables.append(table := saves.parse(places[0]))
                shards.count(table)
                graph, tensors = table.graph(None, True), table.columns().tensors
                for leaf, slot in zip(graph.leaves, graph.slots.tolist(), strict=True):
                    leaves.append((leaf, tensors.tensor(slot)._replace(identity=(places[0], slot))))
                values[places[0]] = graph.root
                notes += [note.under(name) for note in _notes(table, graph)]
            nodes[name] = values[places[0]]
            if saves.dissenter(places):
                disputed.append(name)
        except FAULTS as error:
            nodes[name] = broken(name, Problem.of(error))
    if disputed:
        errors.warn(
            f"{shards.context.label}: ranks saved different values of {errors.listing(disputed)}; "
            "those of the lowest rank are given"
        )
    own = [(n, n) for name, n in nodes.items() if type(n) is Tensor and n.identity == name]
    return nodes, leaves + own


def _notes(table: Table, graph: Graph) -> list[Note]:
    """An item's own, and one for each tensor that has a name there but no place in its graph."""
    placed = set(graph.slots.tolist())
    rows = zip(table.names(), table.columns().slots.tolist(), strict=True)
    return [*table.notes(), *(Note("attributes", name) for name, at in rows if at not in placed)]


def _tensor(saves: Saves, name: str, accounts: list[Declared | Place | Problem]) -> Tensor:
    """A tensor, from what each metadata file says of it."""
    copies: dict[tuple[Shape, Shape], list[Place]] = {}
    kinds: set[tuple[str | None, Shape]] = set()
    for account in accounts:
        if isinstance(account, Problem):
            raise account.error()
        if isinstance(account, Declared):
            kinds.add((account.dtype, account.shape))
            for offsets, sizes, place in account.chunks:
                copies.setdefault((offsets, sizes), []).append(place)
        if isinstance(account, Place) or len(kinds) > 1:
            raise CorruptCheckpointError("ranks disagree on its shape or dtype, so it is ambiguous")
    ((dtype, shape),) = kinds
    if dtype is None:
        if not copies:
            raise CorruptCheckpointError("the metadata gives neither its dtype nor any piece")
        dtype = saves.tensor(next(iter(copies.values()))[0]).dtype

    pieces = []
    for (offsets, sizes), places in copies.items():
        (file, span, _), stored = places[0], Piece(saves, places, dtype, sizes)
        pieces.append(StoredPiece(offsets, sizes, file, rank_of(file), stored, span.start))
    tensor = assembled(name, dtype, shape, pieces)
    try:
        for places in copies.values():
            saves.check(places[0])
    except FAULTS as error:
        return tensor._replace(problem=Problem.of(error))
    if DTYPES[dtype].kind == "quantized" and not tensor.problem and pieces:
        # Scales are saved with each piece, and the metadata does not repeat them.
        if len(pieces) > 1:
            raise UnsupportedError("it is quantized and in several pieces")
        return pieces[0].resolve()._replace(identity=name, pieces=tensor.pieces)
    return tensor


def _nest(shards: Shards, leaves: Iterable[tuple[Path, Node]]) -> Tree:
    tree: Tree = {}
    deepest = shards.context.limits.max_depth
    for path, leaf in leaves:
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
        branch[path[-1]] = leaf
    return tree


def _is_list(branch: Tree) -> bool:
    return bool(branch) and all(type(step) is int for step in branch)


def _describe(rules: Steps, value: Tree | Node) -> Leaf | Fork | None:
    if not isinstance(value, dict):
        return rules.describe(value)
    if _is_list(value):
        return Fork("other", [(str(at), meaning(value[at])) for at in sorted(value)])
    return Fork("mapping", [(str(key), meaning(child)) for key, child in value.items()])


def _graph(tree: Tree, steps: Budget) -> tuple[Node, None]:
    pending: list[tuple[Tree, Node]] = []

    def node(value: Tree | Node) -> Node:
        if not isinstance(value, dict):
            return value
        pending.append((value, [] if _is_list(value) else Dict([])))
        return pending[-1][1]

    root = node(tree)
    while pending:
        branch, shell = pending.pop()
        if type(shell) is list:
            # Flattening drops empty mappings, and torch leaves `None` in their places too.
            length = int(max(branch)) + 1
            steps.spend(length - len(branch))
            shell.extend(node(branch.get(at)) for at in range(length))
        else:
            shell.entries.extend(x for key, child in branch.items() for x in (key, node(child)))
    return root, None
