"""From an interpreted pickle to the table of its tensors."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from operator import attrgetter

from ..._graph.nodes import CONTAINERS, Call, Node, children, meaning
from ..._graph.walk import walk
from ..._table.columns import tabulated
from ..._table.names import Describer, may_have_leaves, name_leaves
from ..._table.records import Tensor
from ..._table.table import Table, of_objects, settle
from ..._table.vectors import vector
from .interpreter import Interpreter

_identity = attrgetter("identity")


def tabulate(format: str, interpreter: Interpreter, root: Node, constants: Node = None) -> Table:
    """Name the tensors of a saved object, and of a TorchScript archive's constants."""
    describer = Describer(
        interpreter.steps, attributes=interpreter.attributes, storages=interpreter.storages
    )
    arena = interpreter.arena
    symbols = set(arena.globals)
    needs_walk = may_have_leaves(interpreter.has_tensors, arena.longest_bytes, symbols)
    top = describer.top(root, constants) if needs_walk else None
    named = name_leaves(top, describer.describe, interpreter.parsing, interpreter.axes)
    rows = settle(named.rows, _identity)
    tops = [meaning(root), meaning(constants)] if interpreter.has_tensors else []
    saved = _tensors_among(walk(tops, _meant_children))
    mentioned = [str(symbol) for symbol in symbols]
    lossless = partial(
        _lossless,
        root=root,
        constants=constants,
        slotted={tensor.identity: tensor for tensor in (*saved, *rows.values())},
        storages=interpreter.storages,
        effects=arena.effects,
        protocol=arena.protocol,
    )
    leaves = [(tensor, tensor) for tensor in saved]
    return of_objects(format, rows, lambda: (root, constants), leaves)._replace(
        globals=lambda: mentioned,
        notes=named.notes.copy,
        discards=bool(arena.effects),
        root=named.root,
        rivals=named.rivals,
        lossless=lossless,
    )


def _meant_children(value: Node) -> Sequence[Node]:
    """Return what the children of a value stand for."""
    return [meaning(child) for child in children(value)] if type(value) in CONTAINERS else ()


def _tensors_among(nodes: Iterable[Node]) -> list[Tensor]:
    """Return the tensors in the order of their making, which is that of the crate's slots."""
    return sorted((node for node in nodes if type(node) is Tensor), key=_identity)


def _lossless(
    *,
    root: Node,
    constants: Node,
    slotted: dict[Hashable, Tensor],
    storages: set[object],
    effects: list[Call],
    protocol: int,
) -> tuple[object, ...]:
    """Return the fields of a `Lossless`. Its first slots are the table's, which are `slotted`."""
    leaves = _tensors_among(walk([root, constants, *effects]))
    tensors = slotted | {leaf.identity: leaf for leaf in leaves}
    slot_of = {identity: slot for slot, identity in enumerate(tensors)}
    slots = vector(slot_of[leaf.identity] for leaf in leaves)
    columns = tabulated(list(tensors.values()))
    is_storage = vector(identity in storages for identity in tensors) > 0
    return root, constants, leaves, slots, columns, is_storage, len(slotted), effects, protocol
