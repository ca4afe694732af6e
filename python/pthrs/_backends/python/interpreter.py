"""The interpreter's state, and the readers of arguments that every handler of a call uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from ..._base.dtypes import DTYPES
from ..._base.errors import CorruptCheckpointError, UnsupportedError, quote
from ..._base.limits import Budget, Cost, Parsing
from ..._graph.makers import DEEPEST_WRAPPING
from ..._graph.nodes import Call, Dict, Node, OldText, global_name, pairs
from ..._io.sources import BufferSource
from ..._table.records import INLINE, INT64_MAX, MAX_AXES, Record, Shape, Tensor, View, flat_view
from .machine import Arena

T = TypeVar("T")
#: Returns the node that a call stands for.
Handler: TypeAlias = "Callable[[Interpreter, Call], Node]"

# No key, device or other label is longer, so longer strings are never copied or decoded.
_LONGEST_LABEL = 1000


def expect(condition: bool, what: str) -> None:
    """Raise unless the pickle has `what` where it should."""
    if not condition:
        raise CorruptCheckpointError(f"its pickle is malformed: expected {what}")


def bytes_of(node: Node) -> bytes | None:
    """Return the bytes of a short string of Python 2 or 3, or `None` for anything else."""
    if type(node) not in (str, OldText) or len(node) > _LONGEST_LABEL:
        return None
    data = node.encode("utf-8", "surrogatepass") if type(node) is str else bytes(node)
    return data if len(data) <= _LONGEST_LABEL else None


def text_of(node: Node) -> str | None:
    """Return the text of a short string of Python 2 or 3, or `None` for anything else."""
    data = bytes_of(node)
    return None if data is None else data.decode("utf-8", "replace")


def integer(node: Node) -> int:
    """Return a node that must be a 64-bit integer."""
    expect(type(node) is int and -INT64_MAX - 1 <= node <= INT64_MAX, "a 64-bit integer")
    return int(node)


class _StepBudget(Budget):
    """`max_objects`, for steps that each count towards `max_memory` too."""

    def __init__(self, parsing: Parsing) -> None:
        super().__init__("max_objects", parsing.max_objects, "the steps through the pickle")
        self._memory = parsing.memory

    def spend(self, amount: int) -> None:
        super().spend(amount)
        self._memory.spend(amount * Cost.STEP)


class Interpreter:
    """Works out the meaning of each call in a checkpoint's pickles, once, with `interpret`.

    Attributes:
        arena: What the pickles have built.
        memory, steps: The budgets to charge for what is held, and for each value that is visited.
        axes: The most that any tensor has had so far.
        has_tensors: Whether any tensor or storage has been made.
        attributes: By the id of each tensor that was saved with a state, that state.
        storages: The identities of the tensors that are whole storages.
        find_storage: Returns the container's storage for a key, as bytes, or raises. It is `None`
            where the container has no storages.
        tar_tensors: The tensors and storages of the TAR format, by the keys that its pickle uses.
    """

    def __init__(self, parsing: Parsing, interpret: Handler) -> None:
        opcodes = Budget("max_objects", parsing.max_objects, "the pickle's opcodes")
        self.parsing = parsing
        self.arena = Arena(opcodes, parsing.memory)
        self.memory = parsing.memory
        self.steps: Budget = _StepBudget(parsing)
        self.axes = 0
        self.attributes: dict[int, Node] = {}
        self.storages: set[object] = set()
        self.find_storage: Callable[[bytes], View] | None = None
        self.tar_tensors: dict[bytes, Tensor] = {}
        self._interpret = interpret
        self._identities = 0
        self._calls_taken = 0
        self._resolved: set[int] = set()
        self._in_progress: list[Call] = []
        self._restated: list[Call] = []
        self._results: dict[int, tuple[Node, Any]] = {}

    @property
    def has_tensors(self) -> bool:
        return self._identities > 0

    def resolve(self, node: Node) -> Node:
        """Return what a node stands for, interpreting it first if need be."""
        if type(node) is not Call:
            return node
        if id(node) not in self._resolved:
            if len(self._in_progress) >= DEEPEST_WRAPPING or node in self._in_progress:
                raise CorruptCheckpointError("the pickle wraps a value in itself, or too deeply")
            self._in_progress.append(node)
            try:
                node.meaning = self._interpret(self, node)
            finally:
                self._in_progress.pop()
            self._resolved.add(id(node))
        return node.meaning

    def resolve_new(self) -> None:
        """Interpret every call that was parsed since the last time."""
        new = self.arena.calls[self._calls_taken :]
        self._calls_taken += len(new)
        for call in new:
            self.resolve(call)

    def restated(self, call: Call, function: Node, args: tuple[Node, ...]) -> Call:
        """Return a call for another to stand for: of a new function, with the same done to it."""
        other = Call(function, args, call.opcode)
        other.items = call.items
        other.entries = call.entries
        other.keywords = call.keywords
        other.states = call.states
        # It stands for itself, and is kept so that no other call gets its id.
        self._resolved.add(id(other))
        self._restated.append(other)
        return other

    def note_axes(self, axes: int) -> None:
        """Charge for a tensor's axes, since every tensor gets room for the most that any has."""
        if axes > self.axes:
            self.memory.spend((axes - self.axes) * self._calls_taken * Cost.AXIS)
            self.axes = axes

    def new_identity(self) -> int:
        """Return a number that tells a new tensor from all the others."""
        self._identities += 1
        return self._identities - 1

    def once(self, payload: Node, work: Callable[[], T]) -> T:
        """Return the result of work on a string or bytes, done once however many calls share it."""
        if id(payload) not in self._results:
            self._results[id(payload)] = (payload, work())
        result: T = self._results[id(payload)][1]
        return result

    def copied(self, items: Sequence[Node]) -> list[Node]:
        """Return a copy, which is charged for, since one list can be given to many calls."""
        self.steps.spend(len(items))
        return list(items)

    def inline_storage(
        self, data: bytes | bytearray, start: int = 0, size: int | None = None
    ) -> View:
        """Return a new storage in bytes that came from the pickle."""
        size = len(data) if size is None else size
        name = str(self.new_identity()).encode()
        return flat_view(Record(BufferSource(data), name, start, start + size, size, size, INLINE))

    # Each of these reads an argument of one kind, and raises if it is of another.

    def sequence(self, node: Node) -> Sequence[Node]:
        items: Sequence[Node] = self.resolve(node)
        expect(type(items) in (tuple, list), "a tuple or a list")
        return items

    def sizes(self, node: Node) -> Shape:
        items = self.sequence(node)
        if len(items) > MAX_AXES:
            raise UnsupportedError(f"it has {len(items)} axes, and NumPy allows {MAX_AXES}")
        sizes = tuple(map(integer, items))
        self.note_axes(len(sizes))
        return sizes

    def fields(self, node: Node) -> dict[str | None, Node]:
        mapping = self.resolve(node)
        expect(type(mapping) is Dict, "a dict")
        return {text_of(key): value for key, value in pairs(self.copied(mapping.entries))}

    def dtype(self, node: Node) -> str:
        name = self.name_of(node)
        expect(name.startswith("torch."), "a dtype")
        if name.removeprefix("torch.") not in DTYPES:
            raise UnsupportedError(f"its dtype {quote(name)} is unknown")
        return name.removeprefix("torch.")

    def tensor(self, node: Node) -> Tensor:
        tensor: Tensor = self.resolve(node)
        expect(type(tensor) is Tensor, "a tensor")
        return tensor

    def plain_view(self, node: Node) -> View:
        """Return the view of a tensor whose stored values must be its values."""
        tensor = self.tensor(node)
        if tensor.problem:
            raise tensor.problem.error()
        assert tensor.view is not None
        is_encoded = tensor.negative or tensor.conjugate or tensor.quantization or tensor.ragged
        expect(not is_encoded and tensor.dtype == tensor.view.dtype, "a plain tensor")
        return tensor.view

    def name_of(self, node: Node) -> str:
        """Return the `module.name` of the global that a node stands for, or `""`."""
        return global_name(self.resolve(node))
