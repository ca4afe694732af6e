"""The state and the argument readers that every handler of the vocabulary uses."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from ..._base.dtypes import DTYPES
from ..._base.errors import CorruptCheckpointError, UnsupportedError, quote
from ..._base.limits import Budget, Cost, Parsing
from ..._graph.nodes import Call, Dict, Global, Node, OldText, modern_name, pairs
from ..._io.sources import BufferSource
from ..._table.records import INLINE, INT64_MAX, MAX_AXES, Record, Shape, Tensor, View, flat_view
from .machine import Arena

T = TypeVar("T")
Handler: TypeAlias = "Callable[[Interpreter, Call, tuple[Node, ...]], Node]"

# Real files wrap a tensor three or four times.
_DEEPEST_WRAPPING = 32
_LONGEST_LABEL = 1000


def expect(condition: bool, what: str) -> None:
    if not condition:
        raise CorruptCheckpointError(f"its pickle is malformed: expected {what}")


def qualified(node: Node) -> str:
    """A global's `module.name` as today's Python, torch and NumPy spell it, or nothing."""
    return modern_name(node) if type(node) is Global else ""


def bytes_of(node: Node) -> bytes | None:
    """The bytes of a short string of either Python."""
    if type(node) not in (str, OldText) or len(node) > _LONGEST_LABEL:
        return None
    data = node.encode("utf-8", "surrogatepass") if type(node) is str else bytes(node)
    return data if len(data) <= _LONGEST_LABEL else None


def text_of(node: Node) -> str | None:
    """A short string of either Python."""
    data = bytes_of(node)
    return None if data is None else data.decode("utf-8", "replace")


def integer(node: Node) -> int:
    expect(type(node) is int and -INT64_MAX - 1 <= node <= INT64_MAX, "a 64-bit integer")
    return int(node)


class _Steps(Budget):
    """Each step takes memory too."""

    def __init__(self, parsing: Parsing) -> None:
        super().__init__("max_objects", parsing.max_objects, "the steps through the pickle")
        self._memory = parsing.memory

    def spend(self, amount: int) -> None:
        super().spend(amount)
        self._memory.spend(amount * Cost.STEP)


class Interpreter:
    """Works out each call's meaning once, on demand."""

    def __init__(self, parsing: Parsing) -> None:
        self.parsing = parsing
        opcodes = Budget("max_objects", parsing.max_objects, "the pickle's opcodes")
        self.arena, self.hold = Arena(opcodes, parsing.memory), parsing.memory.spend
        self.steps: Budget = _Steps(parsing)
        #: The most axes met so far.
        self.axes = 0
        #: By the id of each tensor that was saved with any state, that state.
        self.attributes: dict[int, Node] = {}
        #: The container's storage for a key, as bytes. It raises if there is none to read.
        self.find_storage: Callable[[bytes], View] | None = None
        #: What the bare keys of the TAR format stand for.
        self.keyed: dict[bytes, Tensor] = {}
        #: The identities of the tensors that are whole storages.
        self.storages: set[object] = set()
        self.has_tensors = False
        self._identities = itertools.count()
        self._done: set[int] = set()
        self._open: list[Call] = []
        self._restated: list[Call] = []
        self._calls = 0
        self._memo: dict[int, Any] = {}

    def interpret(self, call: Call) -> Node:
        raise NotImplementedError

    def tensor_handler(self, function: Node) -> Handler | None:
        """The handler for a function that makes a tensor."""
        raise NotImplementedError

    def resolve(self, node: Node) -> Node:
        """What a node stands for."""
        if type(node) is not Call:
            return node
        if id(node) not in self._done:
            if len(self._open) >= _DEEPEST_WRAPPING or node in self._open:
                raise CorruptCheckpointError("the pickle wraps a value in itself, or too deeply")
            self._open.append(node)
            try:
                node.meaning = self.interpret(node)
            finally:
                self._open.pop()
            self._done.add(id(node))
        return node.meaning

    def resolve_new(self) -> None:
        """Interpret every call parsed since the last time."""
        new, self._calls = self.arena.calls[self._calls :], len(self.arena.calls)
        for call in new:
            self.resolve(call)

    def restated(self, call: Call, function: Node, args: tuple[Node, ...]) -> Call:
        """A call for this one to stand for: of another function, but with the same done to it."""
        other = Call(function, args, call.opcode)
        other.items, other.entries, other.states = call.items, call.entries, call.states
        other.keywords = call.keywords
        # It stands for itself, and is kept so that no other call gets its id.
        self._done.add(id(other))
        self._restated.append(other)
        return other

    def widen(self, axes: int) -> None:
        """Note a tensor's axes. A table has room in every column for the most that any has."""
        if axes > self.axes:
            self.hold((axes - self.axes) * self._calls * Cost.AXIS)
            self.axes = axes

    def identity(self) -> int:
        self.has_tensors = True
        return next(self._identities)

    def once(self, payload: Node, work: Callable[[], T]) -> T:
        """Work on a string or bytes only once, however many calls share it."""
        if id(payload) not in self._memo:
            self._memo[id(payload)] = (payload, work())
        result: T = self._memo[id(payload)][1]
        return result

    def copy(self, items: Sequence[Node]) -> list[Node]:
        """Copying is charged for, since one list can be given to any number of calls."""
        self.steps.spend(len(items))
        return list(items)

    def inline(self, data: bytes | bytearray, start: int = 0, size: int | None = None) -> View:
        """A storage of its own, in bytes that came from the pickle."""
        size = len(data) if size is None else size
        name = str(self.identity()).encode()
        return flat_view(Record(BufferSource(data), name, start, start + size, size, size, INLINE))

    def sequence(self, node: Node) -> Sequence[Node]:
        items: Sequence[Node] = self.resolve(node)
        expect(type(items) in (tuple, list), "a tuple or a list")
        return items

    def sizes(self, node: Node) -> Shape:
        items = self.sequence(node)
        if len(items) > MAX_AXES:
            raise UnsupportedError(f"it has {len(items)} axes, and NumPy allows {MAX_AXES}")
        sizes = tuple(map(integer, items))
        self.widen(len(sizes))
        return sizes

    def fields(self, node: Node) -> dict[str | None, Node]:
        mapping = self.resolve(node)
        expect(type(mapping) is Dict, "a dict")
        return {text_of(key): value for key, value in pairs(self.copy(mapping.entries))}

    def dtype(self, node: Node) -> str:
        name = qualified(self.resolve(node))
        expect(name.startswith("torch."), "a dtype")
        if name.removeprefix("torch.") not in DTYPES:
            raise UnsupportedError(f"its dtype {quote(name)} is unknown")
        return name.removeprefix("torch.")

    def tensor(self, node: Node) -> Tensor:
        tensor: Tensor = self.resolve(node)
        expect(type(tensor) is Tensor, "a tensor")
        return tensor

    def plain_view(self, node: Node) -> View:
        """The view of a tensor whose stored values are its values."""
        tensor = self.tensor(node)
        if tensor.problem:
            raise tensor.problem.error()
        assert tensor.view is not None
        extras = tensor.negative or tensor.conjugate or tensor.quantization or tensor.ragged
        expect(not extras and tensor.dtype == tensor.view.dtype, "a plain tensor")
        return tensor.view
