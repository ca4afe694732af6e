"""Files in which each rank saved its state dict, with DTensors or ShardedTensors in it.

Only the first rank's whole graph is built: it gives the names, the nesting and the other values.
Of the other ranks it takes their columns, their step counts, and one distributed tensor of each
group to tell which parts they hold.
"""

import heapq
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._base.dtypes import Array
from ..._base.errors import FAULTS, CorruptCheckpointError, listing, prefixed, quote
from ..._base.limits import Budget, Cost
from ..._graph import makers
from ..._graph.edit import replace
from ..._graph.nodes import Call, Dict, Node, called_name, children, linked_nodes, meaning
from ..._graph.steps import Step, contents
from ..._graph.walk import Trail, walk, walk_steps
from ..._table.lossless import Lossless, lossless
from ..._table.names import Describer, name_leaves
from ..._table.records import Problem, Shape, Tensor
from ..._table.table import Columns, Graph, Note, Path, Table, settle
from ..._table.vectors import vector
from ..copies import is_step_count, is_step_key
from ..fields import FieldReader, excerpt, is_path_key
from ..pieces import MergedTensors, known_dtypes, of_another_run
from ..shards import Shards
from . import distributed, names
from .distributed import Distributed, Group, MeshLayout, is_distributed
from .files import Parsed, Ranks, names_outside, parse_each, slots_of, within

_UNNAMED = Problem("unsupported", "its parts have no name of their own to be found by")
# An optimizer may count its steps for each parameter. The outermost few counts tell as much.
_MOST_STEP_COUNTS = 16
_DEEPEST_STEP_COUNT = 8
_NUMPY_SCALAR = "numpy._core.multiarray.scalar"
_NUMPY_COUNTS = ("i2", "i4", "i8", "u2", "u4", "u8", "f4", "f8")
# The local tensors of a distributed one lie at most this many steps below it.
_DEEPEST_PART = 4


class _Address(NamedTuple):
    """Where a value is in every rank's file.

    Attributes:
        path: The keys and positions that lead through mappings and sequences, as an excerpt takes.
        rest: The names of the steps from there, through objects or other kinds of key.
    """

    path: Path
    rest: Sequence[str | None]

    @classmethod
    def of(cls, trail: Trail | None, memory: Budget) -> "_Address":
        steps = trail.steps() if trail else []
        memory.spend(len(steps) * Cost.STEP)
        path = []
        for step in steps:
            key = _path_key(step)
            if key is None:
                break
            path.append(key)
        return cls(tuple(path), [step.name for step in steps[len(path) :]])


def _path_key(step: Step) -> str | int | None:
    """Return the key or the position that a step takes, if an excerpt's path can have it."""
    holder = meaning(step.holder)
    if step.via is not None:
        return None
    if type(holder) is Dict:
        key = meaning(holder.entries[2 * step.position])
        return key if is_path_key(key) else None
    return step.position if type(holder) in (tuple, list) else None


class _Merged(NamedTuple):
    """A distributed tensor, as the first rank has it.

    Attributes:
        saved: What it says, or why it cannot be merged.
        local_names: What every file calls its local tensors.
        prefix: How the names under it start in a file, if it has a name of its own.
    """

    name: str
    saved: Distributed | Problem
    local_names: list[str]
    prefix: str | None


class _GroupLeader(NamedTuple):
    """The tensor that is read from every rank, for those in its group."""

    name: str
    saved: Distributed
    address: _Address
    #: The numbers of all the tensors in the group.
    members: list[int]


class _StepCount(NamedTuple):
    name: str
    value: int | float
    address: _Address


class _Holdings(NamedTuple):
    """What one rank has: a slot for each wanted name, a position for each group, and its number."""

    slots: Array
    positions: list[Shape | None]
    rank: int | None

    @classmethod
    def of(cls, slots: Array, leaders: Sequence[Distributed]) -> "_Holdings":
        declared = (saved.rank for saved in leaders if saved.rank is not None)
        return cls(slots, [saved.position for saved in leaders], next(declared, None))


class _FirstRank:
    """The first rank's state dict, to which the other ranks are held.

    Its tensors are numbered: first the distributed ones, and then the plain ones.

    Attributes:
        rows: The number of each name.
        graph: The saved object, with a leaf for each number.
        merged, groups: The distributed tensors, and the first of each group of them.
        plain_slots: The slots of the plain tensors, those with names first.
        plain_names, is_parameter: What the file calls those, and which were saved as parameters.
        wanted: The names to find in each file: all the local tensors', and then `plain_names`.
    """

    def __init__(self, shards: Shards, roots: Sequence[str], file: str, table: Table) -> None:
        shards.count(table)
        self.file = file
        parsing = shards.context.parsing(roots)
        graph = lossless(table)
        # Of several names for one slot, the first is kept.
        slots = table.columns().slots[::-1].tolist()
        name_of_slot = dict(zip(slots, reversed(table.names()), strict=True))

        values = list(walk([meaning(graph.root)], _children_outside_distributed))
        nodes = [node for node in values if is_distributed(node)]
        plain = [(node, slot) for node in values if (slot := graph.slot(node)) is not None]
        plain.sort(key=lambda leaf: leaf[1] not in name_of_slot)
        tensors = [*nodes, *(node for node, _ in plain)]

        # The walk names the tensors by stand-ins that have their numbers.
        marks = {id(node): Tensor(number, "", (), ()) for number, node in enumerate(tensors)}
        named = name_leaves(graph.root, Describer(shards.steps, marks).describe, parsing)
        rows = [(name, mark.identity) for name, mark in named.rows]
        self.rows: dict[str, int] = settle(rows, lambda number: number)
        self.named = named._replace(rows=[])
        self._prefix = "".join(f"{step}." for step in named.root)

        reader = FieldReader(graph, parsing.memory)
        unread = self._name_distributed(nodes, rows, graph.root)
        self.merged = [
            self._read(merged, reader, node, table, name_of_slot)
            for merged, node in zip(unread, nodes, strict=True)
        ]

        self.graph, parameters = _with_leaves(graph, tensors)
        self.plain_slots = vector(slot for _, slot in plain)
        with_names = [(node, name_of_slot[slot]) for node, slot in plain if slot in name_of_slot]
        self.plain_names = [name for _, name in with_names]
        self.is_parameter = np.array([id(node) in parameters for node, _ in with_names], bool)
        self.wanted = [name for merged in self.merged for name in merged.local_names]
        self.wanted += self.plain_names

        trails = list(walk_steps(graph.root, _steps_outside_distributed))
        self.groups = self._groups(nodes, trails, parsing.memory)
        self.step_counts = _step_counts(trails, parsing.memory)
        self.holdings = _Holdings.of(slots_of(table, self.wanted), [g.saved for g in self.groups])
        self._unwanted = dict.fromkeys(names_outside(table, self.holdings.slots))
        self._refused = {m.prefix for m in self.merged if isinstance(m.saved, Problem)}

    def _name_distributed(
        self, nodes: Sequence[Node], rows: Sequence[tuple[str, int]], root: Node
    ) -> list[_Merged]:
        """Return the distributed tensors with their names and prefixes, and nothing else yet."""
        first_names = {number: name for name, number in reversed(rows)}
        tensors_by_name = Counter(name for name, _ in set(rows))
        named = []
        for number, node in enumerate(nodes):
            name = first_names.get(number)
            if name is None or tensors_by_name[name] > 1:
                prefix = None
            elif node is meaning(root):
                prefix = ""
            else:
                prefix = f"{self._prefix}{name}."
            named.append(_Merged("<unnamed>" if name is None else name, _UNNAMED, [], prefix))
        return named

    def _read(
        self,
        merged: _Merged,
        reader: FieldReader,
        node: Call,
        table: Table,
        name_of_slot: dict[int, str],
    ) -> _Merged:
        """Return a distributed tensor with what its node says, or with its problem."""
        try:
            saved = distributed.read(reader, node, table.columns().tensors)
            local = distributed.local_names(reader, node, saved.layout, name_of_slot, merged.prefix)
        except FAULTS as error:
            return merged._replace(saved=Problem.of(prefixed(f"file {quote(self.file)}", error)))
        is_named = local and merged.name in self.rows
        return merged._replace(saved=saved, local_names=local) if is_named else merged

    def _groups(
        self, nodes: Sequence[Node], trails: Sequence[Trail], memory: Budget
    ) -> list[_GroupLeader]:
        trail_to = {id(meaning(trail.step.value)): trail for trail in reversed(trails)}
        groups: dict[Hashable, _GroupLeader] = {}
        for number, (node, merged) in enumerate(zip(nodes, self.merged, strict=True)):
            saved = merged.saved
            if isinstance(saved, Problem):
                continue
            # With the shape in the key, a rank of a model that has one size changed is noticed.
            key: Hashable = (isinstance(saved.layout, MeshLayout), saved.group_key, saved.shape)
            if key not in groups:
                address = _Address.of(trail_to.get(id(node)), memory)
                groups[key] = _GroupLeader(merged.name, saved, address, members=[])
            groups[key].members.append(number)
        return list(groups.values())

    def unexpected(self, unwanted: Sequence[str]) -> list[str]:
        """Return those of another file's unwanted names that nothing here accounts for."""

        def is_part_of_refused(name: str) -> bool:
            prefixes = (f"{name.rsplit('.', up)[0]}." for up in range(1, _DEEPEST_PART + 1))
            return not self._refused.isdisjoint(prefixes)

        return [n for n in unwanted if n not in self._unwanted and not is_part_of_refused(n)]

    def notes(self) -> list[Note]:
        """Return the walk's notes, and one for each attribute that a plain tensor loses."""
        plain = set(self.plain_names)
        attributes = (name for name in self._unwanted if name.rpartition(".")[0] in plain)
        inside = (name for name in attributes if name.startswith(self._prefix))
        return self.named.notes + [Note("attributes", name[len(self._prefix) :]) for name in inside]


def _children_outside_distributed(node: Node) -> Sequence[Node]:
    return () if is_distributed(node) else [meaning(child) for child in children(node)]


def _steps_outside_distributed(node: Node) -> Sequence[Step]:
    found = None if is_distributed(meaning(node)) else contents(node)
    return found.steps if found else ()


def _with_leaves(graph: Lossless, tensors: Sequence[Node]) -> tuple[Graph, set[int]]:
    """Return the graph with a new leaf for each of these, and the ids of those that are parameters.

    Each leaf's slot is the position of its tensor.
    """
    leaves = {id(node): object() for node in tensors}

    def links_outside_tensors(node: Node) -> Sequence[Node]:
        return () if id(meaning(node)) in leaves else linked_nodes(node)

    changes = {}
    parameters = set()
    for node in walk([graph.root], links_outside_tensors):
        if id(meaning(node)) in leaves:
            changes[id(node)] = leaves[id(meaning(node))]
            if any(makers.maker_call(call).kind == "parameter" for call in makers.layers(node)):
                parameters.add(id(meaning(node)))
    (root,) = replace([graph.root], changes)
    return Graph(root, None, list(leaves.values()), np.arange(len(leaves))), parameters


def _step_counts(trails: Sequence[Trail], memory: Budget) -> list[_StepCount]:
    """Return the outermost numbers that count steps or epochs."""
    depths = {id(None): 0}
    candidates = []
    for trail in trails:
        depths[id(trail)] = depth = depths[id(trail.before)] + 1
        value = _count(meaning(trail.step.value)) if depth <= _DEEPEST_STEP_COUNT else None
        if value is not None and is_step_key(trail.step.name or "") and is_step_count(trail.path()):
            candidates.append((trail, value))
    outermost = heapq.nsmallest(_MOST_STEP_COUNTS, candidates, key=lambda pair: depths[id(pair[0])])
    return [
        _StepCount(trail.path(), value, _Address.of(trail, memory)) for trail, value in outermost
    ]


def _count(node: Node) -> int | float | None:
    """Return the whole number that a node is, Python's or NumPy's, or `None`."""
    if called_name(node) == _NUMPY_SCALAR and len(node.args) == 2:
        node = _numpy_number(*map(meaning, node.args))
    if type(node) is float:
        return node if node.is_integer() else None
    return node if type(node) is int and node.bit_length() < 64 else None


def _numpy_number(dtype: Node, data: Node) -> object:
    """Return the number that NumPy saved as this dtype and these bytes, if it is a usual one."""
    code = meaning(dtype.args[0]) if called_name(dtype) == "numpy.dtype" and dtype.args else None
    if type(code) is not str or code not in _NUMPY_COUNTS or type(data) is not bytes:
        return None
    return np.frombuffer(data, f"<{code}").item() if len(data) == int(code[1]) else None


def parse(shards: Shards, files: Sequence[str], roots: Sequence[str]) -> Table:
    """Return the state dict that these files hold between them."""
    numbered_by_name = names.verl_order(files)
    files = numbered_by_name or names.in_order(files)
    first, parsed = _parse_files(shards, files, roots)
    declared = [holdings.rank for holdings in parsed.contents]
    numbers = _rank_numbers(files, declared, named_by_rank=numbered_by_name is not None)
    if numbers != sorted(numbers):
        files = [file for _, file in sorted(zip(numbers, files, strict=True))]
        first, parsed = _parse_files(shards, files, roots)

    ranks = Ranks(shards, parsed.files, sorted(numbers))
    slots = ranks.slots([holdings.slots for holdings in parsed.contents])
    merged, dtypes = _merge(ranks, first, parsed.contents, slots)
    _compare_plain_tensors(ranks, first, slots[:, len(first.wanted) - len(first.plain_names) :])

    tensors = merged.columns(dtypes, copies=first.plain_slots)
    tensor_names = list(first.rows)
    columns = Columns(tensors, vector(first.rows.values()), np.zeros(len(first.rows), bool))
    graph = first.graph
    table = Table(
        format="ranks",
        length=len(tensor_names),
        names=lambda: tensor_names,
        columns=lambda: columns,
        graph=lambda *_: graph,
        notes=first.notes().copy,
        root=first.named.root,
        rivals=first.named.rivals,
    )
    return ranks.finish(table)


def _parse_files(
    shards: Shards, files: Sequence[str], roots: Sequence[str]
) -> tuple[_FirstRank, Parsed[_Holdings]]:
    def read_first(file: str, table: Table) -> _FirstRank:
        with within(file):
            return _FirstRank(shards, roots, file, table)

    shards.open(files)
    head = parse_each(shards, files[:1], read_first)
    first = head.contents[0]
    memory = shards.context.parsing().memory
    rest = parse_each(shards, files[1:], partial(_read_holdings, first, memory))
    return first, Parsed(head.files + rest.files, [first.holdings, *rest.contents])


def _read_holdings(first: _FirstRank, memory: Budget, file: str, table: Table) -> _Holdings:
    """Return what a later rank holds. Raises if it contradicts the first."""
    memory.spend(len(first.wanted) * Cost.STEP)
    slots = slots_of(table, first.wanted)
    if unexpected := first.unexpected(names_outside(table, slots)):
        raise of_another_run(file, f"it has {listing(unexpected)}, unlike {quote(first.file)}")
    addresses = [leader.address for leader in first.groups]
    addresses += [step_count.address for step_count in first.step_counts]
    reader, nodes = _values_at(table, addresses, memory)

    for due, value in zip(first.step_counts, map(_count, nodes[len(first.groups) :]), strict=True):
        if value is not None and value != due.value:
            cause = f"its {quote(due.name)} is {value}, but {due.value} in {quote(first.file)}"
            raise of_another_run(file, cause)

    leaders = []
    for leader, node in zip(first.groups, nodes, strict=False):
        name = quote(leader.name)
        if not is_distributed(node):
            raise of_another_run(file, f"it lacks its part of the tensor {name}")
        with within(file):
            saved = distributed.read(reader, node, table.columns().tensors)
        if (saved.shape, saved.layout) != (leader.saved.shape, leader.saved.layout):
            same_shape = saved.shape == leader.saved.shape
            how = "cut otherwise" if same_shape else f"of shape {list(saved.shape)}"
            cause = f"tensor {name} is {how} there, unlike in {quote(first.file)}"
            raise of_another_run(file, cause)
        leaders.append(saved)
    return _Holdings.of(slots, leaders)


def _values_at(
    table: Table, addresses: Sequence[_Address], memory: Budget
) -> tuple[FieldReader, list[Node]]:
    """Return a reader, and the value at each address or `None`."""
    reader, starts = excerpt(table, [address.path for address in addresses], memory)
    entered: dict[int, dict[str | None, Node]] = {}
    values = []
    for address, node in zip(addresses, starts, strict=True):
        memory.spend(len(address.rest) * Cost.STEP)
        value = node
        for name in address.rest:
            if id(value) not in entered:
                steps = _steps_outside_distributed(value)
                memory.spend(len(steps) * Cost.STEP)
                entered[id(value)] = {step.name: step.value for step in reversed(steps)}
            value = meaning(entered[id(value)].get(name))
        values.append(value)
    return reader, values


def _rank_numbers(
    files: Sequence[str], declared: Sequence[int | None], *, named_by_rank: bool
) -> list[int]:
    """Return each file's rank: the one that it declares or, unless all do, its position."""
    file_of_rank: dict[int, str] = {}
    for position, (file, rank) in enumerate(zip(files, declared, strict=True)):
        if rank is None:
            continue
        if named_by_rank and rank != position:
            raise names.misnamed(file, rank)
        if file_of_rank.setdefault(rank, file) != file:
            raise names.repeated(rank, file_of_rank[rank], file)
    return list(file_of_rank if len(file_of_rank) == len(files) else range(len(files)))


def _merge(
    ranks: Ranks, first: _FirstRank, holdings: Sequence[_Holdings], slots: Array
) -> tuple[MergedTensors, Array]:
    """Return the distributed tensors with their pieces, and their dtypes in case they have none."""
    saved = [tensor.saved for tensor in first.merged]
    shapes = [() if isinstance(each, Problem) else each.shape for each in saved]
    merged = ranks.merger([tensor.name for tensor in first.merged], shapes)
    merged.problems = {at: each for at, each in enumerate(saved) if isinstance(each, Problem)}
    layouts = [None if isinstance(each, Problem) else each.layout for each in saved]

    local_counts = vector(len(tensor.local_names) for tensor in first.merged)
    first_columns = local_counts.cumsum() - local_counts
    any_local = np.full(len(saved), -1)
    for number, leader in enumerate(first.groups):
        members = vector(leader.members)
        columns = first_columns[members, None] + np.arange(local_counts[members[0]])
        group = Group(
            wholes=members,
            shape=leader.saved.shape,
            layouts=[layouts[member] for member in leader.members],
            positions=[each.positions[number] for each in holdings],
            slots=slots[:, columns],
        )
        distributed.place(ranks, merged, group)
        any_local[members] = group.slots[..., 0].max(axis=0)
    return merged, known_dtypes(ranks.stored, any_local)


def _compare_plain_tensors(ranks: Ranks, first: _FirstRank, slots: Array) -> None:
    """Hold every rank's plain tensors to the first rank's."""
    ranks.require_all(slots, first.plain_names)
    ranks.require_alike(slots, first.plain_names)
    # Beside distributed tensors, one that ranks differ on is a buffer. With none, it may be a part.
    may_be_buffer = ~first.is_parameter if first.merged else False
    ranks.expect_copies(slots[1:], slots[:1], first.plain_names, may_be_buffer=may_be_buffer)
    if not first.merged and (found := ranks.differences().contradictions):
        raise CorruptCheckpointError(
            f"ranks hold different values of {listing(found)} (see "
            f"{listing(dict.fromkeys(found.values()))}), and nothing in the files says how "
            "tensors were cut. To read one rank's, give its file's name as member="
        )
