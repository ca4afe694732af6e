"""All that a pickle said, so that a writer can say it again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._base.dtypes import Array
from .._graph.nodes import Call, Node, effect_subject, meaning
from .._graph.walk import walk
from .columns import Tensors
from .table import Table


@dataclass(frozen=True, eq=False, repr=False)
class Lossless:
    """A graph that has every call as it was saved, each with its meaning.

    Its nodes may be shared with the table's other graphs, so they must never be changed.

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
        """Return the slot of the tensor or storage that a node stands for, if it stands for one."""
        return self._slots.get(id(meaning(node)))

    def effects_by_subject(self) -> dict[int, list[Call]]:
        """Return the effects by the id of the object that they act on, or else of `None`."""
        by_subject: dict[int, list[Call]] = {}
        for effect in self.effects:
            by_subject.setdefault(id(effect_subject(effect)), []).append(effect)
        return by_subject

    def set_apart(self) -> Iterator[tuple[Call, list[Node]]]:
        """Yield each effect that sets a state, with the nodes that only that state holds."""
        seen: set[int] = set()
        calls = [
            node for node in walk([self.root, self.constants], seen=seen) if type(node) is Call
        ]
        # On a cycle through a call's arguments, pickle makes it twice and throws one result away.
        kept = {(id(call.function), id(call.args[0])) for call in calls if call.args}
        for effect in self.effects:
            subject = effect_subject(effect)
            sets_state = len(effect.args) > 1 and subject is not None and id(subject) in seen
            if sets_state and (id(effect.function), id(subject)) not in kept:
                yield effect, list(walk(effect.args[1:], seen=seen))


def lossless(table: Table) -> Lossless:
    """Return a table's fullest graph. If it does not come from one pickle, its tensors are bare."""
    if table.lossless:
        return Lossless(*table.lossless())
    graph = table.graph()
    tensors = table.columns().tensors
    return Lossless(
        root=graph.root,
        constants=graph.constants,
        leaves=graph.leaves,
        slots=graph.slots,
        tensors=tensors,
        storages=np.zeros(len(tensors), bool),
        named=len(tensors),
    )
