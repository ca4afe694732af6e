"""All that a pickle said, so that a writer can say it again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._base.dtypes import Array
from .._graph.nodes import Call, Dict, Node, Set, meaning, reachable
from .columns import Tensors
from .table import Table


@dataclass(frozen=True, eq=False, repr=False)
class Lossless:
    """A graph that has every call as it was saved, each with its meaning. Nodes may be shared with
    the table's other graphs, so are never to be changed.

    Attributes:
        root, constants: The saved object, and a TorchScript archive's constants.
        leaves, slots: The nodes that stand for tensors and storages, and the slot of each.
        tensors: Their columns. Views of one storage have the same `record`.
        storages: For each slot, whether it is a storage.
        named: How many slots, from the first, are the same as in the table's columns.
        effects: The calls whose results were thrown away, as a state setter's is.
        protocol: The highest that the pickles declare.
    """

    root: Node
    constants: Node
    leaves: list[Node]
    slots: Array
    tensors: Tensors
    storages: Array
    named: int
    effects: Sequence[Call] = ()
    protocol: int = 2

    @cached_property
    def _slots(self) -> dict[int, int]:
        return dict(zip(map(id, self.leaves), self.slots.tolist(), strict=True))

    def slot(self, node: Node) -> int | None:
        """The slot of the tensor or storage that a node stands for, if it does."""
        return self._slots.get(id(meaning(node)))

    def set_apart(self) -> Iterator[tuple[Call, list[Node]]]:
        """Each effect that sets a state, with what the saved object does not hold of that state."""
        seen: set[int] = set()
        calls = (n for n in reachable([self.root, self.constants], seen) if type(n) is Call)
        # On a cycle through a call's arguments, pickle makes it twice and throws one result away.
        kept = {(id(call.function), id(call.args[0])) for call in calls if call.args}
        for effect in self.effects:
            subject = effect.args[0] if len(effect.args) > 1 else None
            is_object = type(subject) in (Call, Dict, list, Set) and id(subject) in seen
            if is_object and (id(effect.function), id(subject)) not in kept:
                yield effect, list(reachable(effect.args[1:], seen))


def lossless(table: Table) -> Lossless:
    """A table's fullest graph. Where it does not come from one pickle, its tensors are bare."""
    if table.lossless:
        return Lossless(*table.lossless())
    tensors = table.columns().tensors
    return Lossless(*table.graph(), tensors, np.zeros(len(tensors), bool), len(tensors))
