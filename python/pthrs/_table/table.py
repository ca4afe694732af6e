"""What parsing a checkpoint gives: its named tensors, and the rest on request."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import chain, repeat, starmap
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from .._base.dtypes import Array
from .._graph.nodes import Dict, Node, meaning
from .browsing import Browser
from .columns import Tensors, joined, tabulated
from .records import INLINE, Problem, Tensor
from .vectors import vector

#: The key under which a safetensors header gives the offsets of its pieces.
SHARDING_INFO = "DCP_SHARDING_INFO"

T = TypeVar("T")
#: Nodes, each with the tensor that it stands for.
Leaves: TypeAlias = Sequence[tuple[Node, Tensor]]
#: The keys and positions that lead from the saved object to a value.
Path: TypeAlias = tuple[str | int, ...]


class Graph(NamedTuple):
    """The saved object, a TorchScript archive's constants, and the tensors in them."""

    root: Node
    constants: Node
    #: The nodes that stand for tensors, and the slot of each.
    leaves: list[Node]
    slots: Array

    def is_one_tensor(self) -> bool:
        """Return whether the saved object is a tensor by itself."""
        return any(meaning(self.root) is leaf for leaf in self.leaves)


class Columns(NamedTuple):
    """Every saved tensor, and for each name its slot and whether it is one rank's part."""

    tensors: Tensors
    slots: Array
    partial: Array


class Note(NamedTuple):
    """A place in the saved object that the names alone would pass over in silence."""

    #: - "storage": a storage that was given to an unknown `function`.
    #: - "bytes": `data` that may be a checkpoint.
    #: - "part": one rank's part of a ShardedTensor.
    #: - "attributes": tensors that are attributes of a tensor, and have no names.
    #: - "setter": a state with tensors that a `function` was to set.
    kind: Literal["storage", "bytes", "part", "attributes", "setter"]
    name: str
    function: str = ""
    data: bytes | bytearray | memoryview = b""

    def under(self, prefix: str) -> "Note":
        """Return this note as part of a larger object, in which its own is at `prefix`."""
        return self._replace(name=".".join(filter(None, (prefix, self.name))))


class Table(NamedTuple):
    """Tensors in saved order, under unique names. What costs anything is made when asked for."""

    #: The container's kind.
    format: str
    #: The number of names. A name's position among them is its *row*.
    length: int
    names: Callable[[], list[str]]
    columns: Callable[[], Columns]
    #: A known call may give way to its meaning, unless this is called as `graph(None, True)`.
    graph: Callable[..., Graph]
    #: Each `module.name` that the pickles mention.
    globals: Callable[[], Iterable[str]] = tuple
    notes: Callable[[], Iterable[Note]] = tuple
    #: The archive's records, those that hold no tensor included.
    records: Callable[[], Tensors] = cache(partial(joined, ()))
    #: The keys that an automatic root entered, which the names leave out, and the others it could.
    root: Sequence[str] = ()
    rivals: Sequence[str] = ()
    #: The file was saved without its storages' bytes.
    skip_data: bool = False
    #: Another save follows in the same file.
    continues: bool = False
    #: It may hold nested tensors that are not yet split.
    ragged: bool = False
    #: Its pickle throws a call's result away, so the `Lossless` graph may hold more than `graph`.
    discards: bool = False
    #: For the slot of each nested tensor, the range of its components', or a list of its problem's.
    components: Mapping[int, Sequence[int]] = {}
    #: A safetensors header's text.
    metadata: Mapping[str, str] = {}
    #: The harmless ways in which a safetensors file breaks its format's rules.
    lapses: Sequence[str] = ()
    #: The fields of its `Lossless` graph, if it comes from one pickle.
    lossless: Callable[[], tuple[Any, ...]] | None = None
    #: The same, with plain data already built and ordinary tensors as bare leaves. If its argument
    #: is true, it is only for building values, and cannot be pickled again.
    compact: Callable[[bool], tuple[Any, ...]] | None = None
    #: A way to look at the saved object that costs less than `graph`, if there is one.
    browse: Callable[[], Browser] | None = None
    #: A graph whose root lists what some paths lead to, or `None`, if that costs less than `graph`.
    excerpt: Callable[[Sequence[Path]], Graph] | None = None

    def tensor(self, row: int) -> Tensor:
        """Return the tensor that has the name in a row, as an object."""
        columns = self.columns()
        tensor = columns.tensors.tensor(columns.slots[row])
        return tensor._replace(partial=True) if columns.partial[row] else tensor

    def rows(self) -> list[tuple[str, Tensor]]:
        """Return every name with its tensor, which takes a Python step for each."""
        return [(name, self.tensor(row)) for row, name in enumerate(self.names())]


def without_values(table: Table) -> Table:
    """Return a table that was saved under `skip_data`, with a problem for each of its tensors.

    torch leaves holes in place of the storages, which would otherwise be read as zeros.
    """

    def columns() -> Columns:
        saved = table.columns()
        return saved._replace(tensors=_marked_unsaved(saved.tensors))

    def marking(fields_of: Callable[..., tuple[Any, ...]] | None) -> Any:
        """Return a function like `Table.lossless`, whose columns are marked too."""
        if fields_of is None:
            return None
        return lambda *arguments: tuple(
            _marked_unsaved(field) if isinstance(field, Tensors) else field
            for field in fields_of(*arguments)
        )

    return table._replace(
        skip_data=True,
        columns=cache(columns),
        lossless=marking(table.lossless),
        compact=marking(table.compact),
    )


def _marked_unsaved(tensors: Tensors) -> Tensors:
    problem = Problem("valueless", "it was saved under skip_data, so it has no values")
    marked = []
    for slot in range(len(tensors)):
        tensor = tensors.tensor(slot)
        # NumPy arrays are part of the pickle, so they are saved all the same.
        if tensor.view and tensor.view.record.size and tensor.view.record.header != INLINE:
            tensor = tensor._replace(view=None, ragged=None, problem=tensor.problem or problem)
        marked.append(tensor)
    return tabulated(marked)


def flat(format: str, names: list[str], columns: Callable[[], Columns]) -> Table:
    """Return the table of a format that has no structure but a mapping."""

    def graph(*_: object) -> Graph:
        leaves = list(starmap(object, repeat((), len(names))))
        entries = list(chain.from_iterable(zip(names, leaves, strict=True)))
        return Graph(Dict(entries), None, leaves, columns().slots)

    return Table(format, len(names), lambda: names, columns, graph)


def listed(format: str, names: list[str], tensors: Tensors) -> Table:
    """Return a flat table with a name for each slot."""
    columns = Columns(tensors, np.arange(len(names)), np.zeros(len(names), bool))
    return flat(format, names, lambda: columns)


def of_objects(
    format: str,
    rows: Mapping[str, Tensor],
    saved: Callable[[], tuple[Node, Node]] | None = None,
    leaves: Leaves = (),
) -> Table:
    """Return the table of tensors that are given as objects, by name.

    Args:
        saved: Gives the saved object and the constants, unless those are just a flat mapping.
        leaves: The nodes in that object which stand for tensors. These get the first slots.
    """
    leaf_tensors = [tensor for _, tensor in leaves]
    distinct = {tensor.identity: tensor for tensor in chain(leaf_tensors, rows.values())}
    slots: dict[Hashable, int] = {identity: slot for slot, identity in enumerate(distinct)}

    @cache
    def columns() -> Columns:
        tensors = tabulated([tensor._replace(partial=False) for tensor in distinct.values()])
        named = vector(slots[tensor.identity] for tensor in rows.values())
        return Columns(tensors, named, vector(tensor.partial for tensor in rows.values()) > 0)

    table = flat(format, list(rows), columns)
    table = table._replace(ragged=any(tensor.ragged for tensor in distinct.values()))
    if saved is None:
        return table
    nodes = [node for node, _ in leaves]
    leaf_slots = vector(slots[tensor.identity] for tensor in leaf_tensors)

    def graph(*_: object) -> Graph:
        root, constants = saved()
        return Graph(root, constants, nodes, leaf_slots)

    return table._replace(graph=graph)


def settle(rows: Iterable[tuple[str, T]], identity: Callable[[T], Hashable]) -> dict[str, T]:
    """Make names unique: the same object appears once, and another gets `#2`, `#3`, ..."""
    settled: dict[str, T] = {}
    last_number: dict[str, int] = {}
    # The objects that have been given a numbered name, with the name that they asked for.
    numbered: set[tuple[str, Hashable]] = set()
    for name, value in rows:
        unique = name
        if name in settled:
            key = identity(value)
            if key == identity(settled[name]) or (name, key) in numbered:
                continue
            numbered.add((name, key))
            while unique in settled:
                last_number[name] = last_number.get(name, 1) + 1
                unique = f"{name}#{last_number[name]}"
        settled[unique] = value
    return settled
