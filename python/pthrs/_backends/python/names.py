"""Replaced by `_graph/steps.py` and `_table/names.py`."""
# FORWARD

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..._base.limits import Budget
from ..._graph.nodes import (
    Call,
    Dict,
    Global,
    Node,
    OldText,
    Set,
    Sparse,
    children,
    meaning,
    pairs,
)
from ..._graph.nodes import global_name as qualified
from ..._table.records import Tensor
from ..._table.table import Note
from .interpreter import Interpreter
from .walk import Attribute, Fork, Leaf

Entry = tuple[str, Node]

_SCRIPT_OBJECT = "torch.ScriptObject"
_COMPILED_MODULE = "torch._dynamo.eval_frame.OptimizedModule"
DTENSORS = (
    "torch.distributed.tensor.DTensor",
    "torch.distributed.tensor._api.DTensor",
    "torch.distributed._tensor.DTensor",
    "torch.distributed._tensor.api.DTensor",
)
SHARDED_TENSORS = (
    "torch.distributed._shard.sharded_tensor.api.ShardedTensor",
    "torch.distributed._shard.sharded_tensor.ShardedTensor",
    "torch.distributed._sharded_tensor.api.ShardedTensor",
    "torch.distributed._sharded_tensor.ShardedTensor",
)
_MASKED_ARRAY = "numpy.ma.core._mareconstruct"
_LONGEST_INTEGER_BITS = 2040
# How far into an argument a storage is looked for.
_INNER_ARGUMENTS = 16
_SHORTEST_CHECKPOINT = 48
# How a pickle, an archive, compressed data or a safetensors file would start.
_SIGNATURES = rb"(?s)\x80[\x02-\x05]|L119|PK\x03\x04|\x1f\x8b|BZh|\xfd7z|....\0\0\0\0\{"


def _may_be_checkpoint(data: bytes | bytearray) -> bool:
    if len(data) < _SHORTEST_CHECKPOINT:
        return False
    return bool(re.match(_SIGNATURES, data)) or (data[0] in b"(}]c" and data.endswith(b"."))


def _key_step(key: object, position: int) -> str:
    """The step in a dotted name for a mapping's key."""
    if type(key) is str:
        return key
    if isinstance(key, bytes):
        return key.decode("utf-8", "replace")
    if key is None or type(key) in (float, bool):
        return repr(key)
    if type(key) is int and key.bit_length() <= _LONGEST_INTEGER_BITS:
        return repr(key)
    return str(position)


def _key_length(key: Node) -> int:
    if type(key) is str:
        return len(key) if key.isascii() else len(key.encode("utf-8", "surrogatepass"))
    if type(key) is int and not -(1 << 63) <= key < 1 << 63:
        return key.bit_length() if key.bit_length() <= _LONGEST_INTEGER_BITS else 0
    return len(key) if isinstance(key, bytes) else 0


def _class(node: Node) -> str:
    return qualified(meaning(node.function)) if type(node) is Call else ""


def _same_key(key: Node, position: int) -> Hashable:
    """Equal for the keys that a dict would take to be one."""
    if type(key) is OldText:
        try:
            return key.decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            return ("text", bytes(key))
    if type(key) is str or key is None:
        return key
    if type(key) is bytes:
        return ("bytes", key)
    if type(key) is float and key == key and not (key.is_integer() and abs(key) < 2**63):
        return ("float", repr(key))
    # As text, so that numbers chosen to collide in a hash do not.
    if type(key) in (int, bool, float) and key == key and int(key).bit_length() <= 2040:
        return ("integer", str(int(key)))
    return ("other", position)


class Saved(NamedTuple):
    """The saved object, and the constants of a TorchScript archive."""

    root: Node
    constants: Node = None


class Steps:
    """The naming rules. `leaves` has, by id, other nodes that stand for tensors."""

    def __init__(
        self,
        budget: Budget,
        leaves: Mapping[int, Tensor] | None = None,
        words: Interpreter | None = None,
    ) -> None:
        self._budget, self._leaves = budget, leaves or {}
        self._states, self._storages = (words.attributes, words.storages) if words else ({}, set())

    def keyed(self, entries: list[Node]) -> list[Entry]:
        """A key that repeats keeps its first place and its last value, as in a dict."""
        found: dict[Hashable, Entry] = {}
        for given, value in pairs(entries):
            key = meaning(given)
            self._budget.spend(1 + _key_length(key) // 64)
            same = _same_key(key, len(found))
            step = found[same][0] if same in found else _key_step(key, len(found))
            found[same] = (step, meaning(value))
        return list(found.values())

    def positional(self, items: Sequence[Node], first: int = 0) -> list[Entry]:
        self._budget.spend(len(items))
        return [(str(at), meaning(item)) for at, item in enumerate(items, first)]

    def attributes(self, state: Node) -> list[Entry] | None:
        """A state that is a dict, or a dict and slots."""
        if type(state) is Dict:
            return self.keyed(state.entries)
        if type(state) is tuple and len(state) == 2:
            own, slots = map(meaning, state)
            if type(slots) is Dict and (own is None or type(own) is Dict):
                return self.keyed(own.entries if own else []) + self.keyed(slots.entries)
        return None

    def module(self, attributes: list[Entry]) -> list[Entry] | None:
        fields = dict(attributes)
        parameters, buffers = fields.get("_parameters"), fields.get("_buffers")
        children, transient = fields.get("_modules"), fields.get("_non_persistent_buffers_set")
        if type(parameters) is not Dict or type(children) is not Dict:
            return None
        members = transient.items if type(transient) is Set else []
        skipped = {step for step, _ in self.keyed([x for name in members for x in (name, None)])}
        kept = self.keyed(buffers.entries) if type(buffers) is Dict else []
        own = self.keyed(parameters.entries) + [entry for entry in kept if entry[0] not in skipped]
        own += [entry for entry in attributes if _class(entry[1]) == _SCRIPT_OBJECT]
        return self.without_attributes(own) + self.keyed(children.entries)

    def without_attributes(self, steps: list[Entry]) -> list[Entry]:
        """As `state_dict()` leaves them out, but with a note of those that are tensors."""
        for at, (step, node) in enumerate(steps[:]):
            if type(node) is Tensor and id(node) in self._states:
                steps[at] = step, Leaf(node)
                found = self.attributes(meaning(self._states[id(node)])) or ()
                if any(type(value) is Tensor for _, value in found):
                    steps.append((step, Leaf(Note("attributes", ""))))
        return steps

    def call(self, call: Call) -> Fork:
        kind, state = _class(call), meaning(call.state)
        if kind == _SCRIPT_OBJECT and type(state) in (tuple, list) and state:
            return Fork("other", [(None, meaning(state[0]))])
        if kind == _MASKED_ARRAY and call.entries:
            return Fork("other", self.keyed(call.entries))
        attributes = self.attributes(state)
        if attributes is not None and (steps := self.module(attributes)) is not None:
            return Fork("module", steps)
        if kind == _COMPILED_MODULE and call.args:
            return Fork("module", [("_orig_mod", meaning(call.args[0]))])
        if kind in DTENSORS and attributes is not None:
            return Fork("other", list(self.local_part(attributes)))
        if attributes is None:
            sequence = type(state) in (tuple, list)
            attributes = self.positional(state) if sequence else [("state", state)]
        steps = self.positional(call.args) + self.positional(call.items, len(call.args))
        steps += self.keyed(call.entries) + attributes
        note = Note("part", "") if kind in SHARDED_TENSORS else self.raw_storage(call)
        noted = [*steps, (None, Leaf(note))] if note else steps
        return Fork("mapping" if call.entries else "other", noted)

    def raw_storage(self, call: Call) -> Note | None:
        """A storage among a call's arguments, or just inside one, as when they are passed on."""

        def is_storage(node: Node) -> bool:
            return type(node := meaning(node)) is Tensor and node.identity in self._storages

        if any(map(is_storage, call.args)):
            return Note("storage", "", _class(call))
        held = (
            children(arg) for arg in map(meaning, call.args) if type(arg) in (tuple, list, Dict)
        )
        inner = (item for items in held for item in items[:_INNER_ARGUMENTS])
        if any(map(is_storage, inner)):
            passed = type(call.args[0]) is Global
            return Note("storage", "", qualified(call.args[0]) if passed else _class(call))
        return None

    def attributed(self, tensor: Node, steps: Sequence[tuple[str | None, Node]]) -> Fork:
        """A tensor's own steps, and then its attributes."""
        found = self.attributes(meaning(self._states.get(id(tensor)))) or ()
        return Fork("other", [*steps, *((step, Attribute(node)) for step, node in found)])

    def local_part(self, attributes: list[Entry]) -> Iterator[Entry]:
        for step, node in attributes:
            if step == "_local_tensor":
                value = self._leaves.get(id(node), node)
                yield step, Leaf(value._replace(partial=True)) if type(value) is Tensor else value

    def describe(self, node: Node) -> Leaf | Fork | None:
        if type(node := self._leaves.get(id(node), node)) is Tensor:
            leaf = Leaf(node)
            return self.attributed(node, [(None, leaf)]) if id(node) in self._states else leaf
        if type(node) is Leaf:
            return node
        if type(node) is Dict:
            return Fork("mapping", self.keyed(node.entries))
        if type(node) in (tuple, list):
            return Fork("other", self.positional(node))
        if type(node) is Call:
            return self.call(node)
        if type(node) is Sparse:
            return self.attributed(node, node.parts)
        if type(node) is Saved:
            root = meaning(node.root)
            step = "tensor" if type(root) is Tensor and id(root) in self._states else None
            named = [(f"c{at}", value) for at, value in self.positional(node.constants or ())]
            return Fork("other", [(step, root), ("CONSTANTS", Fork("mapping", named))])
        if type(node) is Fork:
            return node
        if isinstance(node, bytes | bytearray) and _may_be_checkpoint(node):
            return Leaf(Note("bytes", "", data=node))
        return None
