"""The first rank's state dict, which gives the names and which the other ranks are held to."""

from collections import Counter
from collections.abc import Hashable, Sequence
from types import ModuleType

from ..._backends.python.names import DTENSORS, Steps
from ..._backends.python.walk import name_leaves
from ..._base.errors import FAULTS, prefixed, quote
from ..._graph.nodes import Call, Node, meaning
from ..._table.lossless import lossless
from ..._table.records import Problem, Tensor
from ..._table.table import Graph, Table, settle
from ..._table.vectors import vector
from ..shards import Shards
from . import dtensor, sharded_tensor
from .files import others_in, slots_of
from .graphs import Replacing, Way, is_distributed, outermost
from .splits import Split
from .values import Values, class_of

_UNNAMED = Problem("unsupported", "its parts have no name of their own to be found by")


def module_of(node: Call) -> ModuleType:
    """That which reads and places this kind of tensor."""
    return dtensor if class_of(node) in DTENSORS else sharded_tensor


class FirstRank:
    """Its tensors are numbered: the distributed ones, and then the plain ones.

    Attributes:
        rows: The number of each name.
        titles, splits: Each distributed tensor's name, and what it says or else its problem.
        kinds: The module for each kind, its tensors' numbers, and the way to the first of those.
        plain: The slots of the plain tensors, of which those with names come first.
        wanted: The names to look for in each file: those of each distributed tensor's parts, from
            its place in `starts` on, and from the last of those places the plain tensors'.
        passed: The names in its file that are not wanted: of tensors' attributes, and of the parts
            of tensors that have a problem.
    """

    def __init__(self, shards: Shards, file: str, table: Table, roots: Sequence[str]) -> None:
        shards.count(table)
        self.file = file
        graph, (self._tensors, slots, _) = lossless(table), table.columns()
        self._saved = dict(zip(slots[::-1].tolist(), table.names()[::-1], strict=True))
        parsing = shards.context.parsing(roots)
        self._values, found = Values(graph, parsing.memory), list(outermost(graph.root))
        trails = [trail for node, trail in found if is_distributed(node)]
        nodes = [node for node, _ in found if is_distributed(node)]
        placed = [(node, slot) for node, _ in found if (slot := graph.slot(node)) is not None]
        placed.sort(key=lambda leaf: leaf[1] not in self._saved)

        # The walk names the tensors by marks that have their numbers.
        tensors = [*nodes, *(node for node, _ in placed)]
        marks = {id(node): Tensor(at, "", (), ()) for at, node in enumerate(tensors)}
        self.named = name_leaves(graph.root, Steps(shards.steps, marks).describe, parsing)
        rows = [(name, mark.identity) for name, mark in self.named.rows]
        self.rows: dict[str, int] = settle(rows, lambda number: number)
        names = {number: name for name, number in reversed(rows)}
        self.titles = [names.get(at, "<unnamed>") for at in range(len(nodes))]
        self.plain = [slot for _, slot in placed]

        prefix, uses = "".join(f"{s}." for s in self.named.root), Counter(n for n, _ in set(rows))
        # Where the file has each one. Saved alone, it has no name there.
        places = [
            f"{prefix}{names[at]}." * (node is not meaning(graph.root)) if at in names else None
            for at, node in enumerate(nodes)
        ]
        self.splits: list[Split | Problem] = []
        self.wanted: list[str] = []
        self.starts = [0]
        for node, title, place in zip(nodes, self.titles, places, strict=True):
            self._add(node, place if uses[title] == 1 else None)
        self.wanted += [self._saved[slot] for slot in self.plain if slot in self._saved]

        # With the shape in it, a rank of a model that has one size changed is noticed.
        kinds: dict[Hashable, list[int]] = {}
        for at, split in enumerate(self.splits):
            if isinstance(split, Split):
                kinds.setdefault((module_of(nodes[at]), split.kind, split.shape), []).append(at)
        self.kinds = [
            (module_of(nodes[own[0]]), own, Way.of(trails[own[0]], parsing.memory))
            for own in kinds.values()
        ]
        leaves = [object() for _ in tensors]
        root = Replacing(dict(zip(map(id, tensors), leaves, strict=True))).run(graph.root)
        self.graph = Graph(root, None, leaves, vector(range(len(leaves))))
        self.passed = others_in(table, slots_of(table, self.wanted))
        pairs = zip(places, self.splits, strict=True)
        self._refused = {place for place, split in pairs if isinstance(split, Problem)}
        del self._values, self._saved

    def strangers(self, names: Sequence[str]) -> list[str]:
        """Those of another file's unwanted names that nothing here accounts for."""
        if not names:
            return []
        # A refused tensor's parts differ from rank to rank, and lie at most four steps below it.
        passed, steps = set(self.passed), range(1, 5)
        return [
            name
            for name in names
            if name not in passed
            and self._refused.isdisjoint(f"{name.rsplit('.', n)[0]}." for n in steps)
        ]

    def _add(self, node: Node, place: str | None) -> None:
        try:
            module = module_of(node)
            split = module.read(self._values, node, self._tensors)
            parts = module.part_names(self._values, node, split, self._saved, place)
        except FAULTS as error:
            split, parts = Problem.of(prefixed(f"file {quote(self.file)}", error)), []
        self.splits.append(split if parts or isinstance(split, Problem) else _UNNAMED)
        self.wanted += parts
        self.starts.append(len(self.wanted))
