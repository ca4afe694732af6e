"""What the calls in a pickle stand for: the table of known globals, and Python's own values."""

from __future__ import annotations

from ..._base.errors import FAULTS, CorruptCheckpointError
from ..._graph.nodes import Call, Dict, Global, Node, Set, Sparse
from ..._table.records import Problem, Tensor, broken
from . import arrays, storages, tensors
from .interpreter import Handler, Interpreter, expect, qualified, text_of

# dill fetches built-in types by a call. These are the ones whose own calls have a meaning.
_DILL_TYPES = ("set", "frozenset", "bytes", "bytearray", "complex", "dict", "list")


def _mapping(words: Interpreter, call: Call, args: tuple[Node, ...]) -> Node:
    entries: list[Node] = []
    if args and type(given := words.resolve(args[0])) is Dict:
        entries = words.copy(given.entries)
    elif args:
        for pair in words.copy(words.sequence(args[0])):
            expect(len(words.sequence(pair)) == 2, "a pair")
            entries += words.sequence(pair)
    return Dict(entries + call.entries)


def _members(words: Interpreter, call: Call, args: tuple[Node, ...]) -> list[Node]:
    return (words.copy(words.sequence(args[0])) if args else []) + call.items


def _first_argument(words: Interpreter, call: Call, args: tuple[Node, ...]) -> Node:
    expect(len(args) >= 1, "an argument")
    return words.resolve(args[0])


def _encode(words: Interpreter, call: Call, args: tuple[Node, ...]) -> Node:
    expect(len(args) == 2 and type(args[0]) is str, "text")
    expect(text_of(args[1]) in ("latin1", "latin-1"), "Latin-1")

    def encode() -> bytes | None:
        words.hold(2 * len(args[0]))
        try:
            return bytes(args[0], "latin1")
        except UnicodeEncodeError:
            return None

    encoded = words.once(args[0], encode)
    expect(encoded is not None, "Latin-1")
    words.arena.note_bytes(encoded or b"")
    return encoded


def _load_type(words: Interpreter, call: Call, args: tuple[Node, ...]) -> Node:
    name = text_of(args[0]) if args else None
    return Global("builtins", name) if name in _DILL_TYPES else call


def _with_class(words: Interpreter, call: Call, args: tuple[Node, ...]) -> Node:
    """A call of the class that is its first argument."""
    expect(len(args) >= 1 and type(words.resolve(args[0])) in (Global, Call), "a class")
    return words.restated(call, args[0], tuple(words.copy(args[1:])))


def _reconstructor(words: Interpreter, call: Call, args: tuple[Node, ...]) -> Node:
    """Protocols 0 and 1 pass an object's built-in part after its class and its base."""
    expect(len(args) == 3, "a class, a base and a value")
    part = words.resolve(args[2])
    call = _with_class(words, call, args[:1])
    if type(part) is Dict:
        call.entries = words.copy(part.entries) + call.entries
    elif type(part) is list:
        call.items = words.copy(part) + call.items
    elif type(part) in (Tensor, Sparse):
        call.args = (args[2],)  # the call that makes it, which a writer needs
    elif part is not None:
        call.args = part if type(part) is tuple else (part,)
    return call


# Calls that only say which class an object has.
_CONSTRUCTORS: dict[str, Handler] = {
    "copyreg._reconstructor": _reconstructor,
    "copyreg.__newobj__": _with_class,
}

# With arguments of another form, these stay the inert calls that they are.
_VALUES: dict[str, Handler] = {
    "builtins.dict": _mapping,
    "collections.OrderedDict": _mapping,
    "collections.Counter": _mapping,
    "collections.defaultdict": lambda words, call, args: Dict(call.entries),
    "builtins.list": _members,
    "collections.deque": _members,
    "builtins.set": lambda *given: Set(_members(*given), frozen=False),
    "builtins.frozenset": lambda *given: Set(_members(*given), frozen=True),
    "builtins.bytes": lambda words, call, args: call if args else b"",
    "_codecs.encode": _encode,
    "dill._dill._load_type": _load_type,
    "dill.dill._load_type": _load_type,
    "torch.Size": _first_argument,
    "torch.jit._pickle.build_intlist": _first_argument,
    "torch.jit._pickle.build_doublelist": _first_argument,
    "torch.jit._pickle.build_boollist": _first_argument,
    "torch.jit._pickle.build_tensorlist": _first_argument,
    "torch.jit._pickle.restore_type_tag": _first_argument,
}

# With arguments of another form, these are tensors with a problem.
_TENSORS: dict[str, Handler] = {**tensors.HANDLERS, **arrays.HANDLERS}


class Vocabulary(Interpreter):
    """Gives each call its meaning."""

    def tensor_handler(self, function: Node) -> Handler | None:
        name = qualified(self.resolve(function))
        return _TENSORS.get(name) or tensors.class_handler(name)

    def interpret(self, call: Call) -> Node:
        if call.function is None:
            return self._as_tensor(storages.persistent, call)
        if constructor := _CONSTRUCTORS.get(qualified(self.resolve(call.function))):
            call = self._as_value(constructor, call)
        if handler := self.tensor_handler(call.function):
            return self._as_tensor(handler, call)
        if handler := _VALUES.get(qualified(self.resolve(call.function))):
            return self._as_value(handler, call)
        return call

    def _as_value(self, handler: Handler, call: Call) -> Node:
        try:
            return handler(self, call, call.args)
        except CorruptCheckpointError:
            return call

    def _as_tensor(self, handler: Handler, call: Call) -> Node:
        try:
            return handler(self, call, call.args)
        except FAULTS as error:
            return broken(self.identity(), Problem.of(error))
