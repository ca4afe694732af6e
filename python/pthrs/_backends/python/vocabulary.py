"""What each call in a pickle stands for: a tensor, one of Python's own values, or only itself."""

from __future__ import annotations

from ..._base.errors import FAULTS, CorruptCheckpointError
from ..._graph.nodes import Call, Dict, Global, Node, Set, Sparse
from ..._table.records import Problem, Tensor, broken
from . import storages, tensors
from .interpreter import Handler, Interpreter, expect, text_of

# dill fetches built-in types by a call. These are the ones whose own calls have a meaning.
_DILL_TYPES = ("set", "frozenset", "bytes", "bytearray", "complex", "dict", "list")


def interpret(interpreter: Interpreter, call: Call) -> Node:
    """Return a call's meaning.

    With arguments of an unexpected form, a maker of tensors gives a tensor with a problem, and any
    other call stays the inert call that it is.
    """
    if call.function is None:
        return _as_tensor(interpreter, call, maker=None)
    name = interpreter.name_of(call.function)
    if name in _CONSTRUCTORS:
        call = _as_value(interpreter, call, _CONSTRUCTORS[name])
        name = interpreter.name_of(call.function)
    if name in _VALUES:
        return _as_value(interpreter, call, _VALUES[name])
    if tensors.is_maker(name):
        return _as_tensor(interpreter, call, maker=name)
    return call


def _as_value(interpreter: Interpreter, call: Call, handler: Handler) -> Node:
    try:
        return handler(interpreter, call)
    except CorruptCheckpointError:
        return call


def _as_tensor(interpreter: Interpreter, call: Call, *, maker: str | None) -> Node:
    """Interpret a call of a maker or, with none, a persistent id."""
    try:
        if maker is None:
            return storages.persistent(interpreter, call)
        return tensors.make(interpreter, call, maker, call.args)
    except FAULTS as error:
        return broken(interpreter.new_identity(), Problem.of(error))


def _mapping(interpreter: Interpreter, call: Call) -> Dict:
    """Interpret `dict(mapping)`, `dict(pairs)` or `dict()`, and the entries then set on it."""
    given = interpreter.resolve(call.args[0]) if call.args else None
    entries: list[Node] = []
    if type(given) is Dict:
        entries = interpreter.copied(given.entries)
    elif call.args:
        for pair in interpreter.copied(interpreter.sequence(given)):
            expect(len(interpreter.sequence(pair)) == 2, "a pair")
            entries += interpreter.sequence(pair)
    return Dict(entries + call.entries)


def _members(interpreter: Interpreter, call: Call) -> list[Node]:
    """Return the items that a collection was made from, and those then added to it."""
    given = interpreter.copied(interpreter.sequence(call.args[0])) if call.args else []
    return given + call.items


def _first_argument(interpreter: Interpreter, call: Call) -> Node:
    expect(len(call.args) >= 1, "an argument")
    return interpreter.resolve(call.args[0])


def _encoded(interpreter: Interpreter, call: Call) -> Node:
    """Interpret `encode(text, "latin1")`, which is how protocol 2 saves bytes."""
    expect(len(call.args) == 2 and type(call.args[0]) is str, "text")
    text, encoding = call.args
    expect(text_of(encoding) in ("latin1", "latin-1"), "Latin-1")

    def encode() -> bytes | None:
        interpreter.memory.spend(2 * len(text))
        try:
            return interpreter.arena.note_bytes(bytes(text, "latin1"))
        except UnicodeEncodeError:
            return None

    encoded = interpreter.once(text, encode)
    expect(encoded is not None, "Latin-1")
    return encoded


def _dill_type(interpreter: Interpreter, call: Call) -> Node:
    name = text_of(call.args[0]) if call.args else None
    return Global("builtins", name) if name in _DILL_TYPES else call


def _call_of_class(interpreter: Interpreter, call: Call, args: tuple[Node, ...]) -> Call:
    """Return a call, with these arguments, of the class that is a call's first argument."""
    expect(bool(call.args) and type(interpreter.resolve(call.args[0])) in (Global, Call), "a class")
    return interpreter.restated(call, call.args[0], tuple(interpreter.copied(args)))


def _new_object(interpreter: Interpreter, call: Call) -> Call:
    return _call_of_class(interpreter, call, call.args[1:])


def _reconstructor(interpreter: Interpreter, call: Call) -> Call:
    """Interpret an object of protocol 0 or 1, whose built-in part follows its class and base."""
    expect(len(call.args) == 3, "a class, a base and a value")
    part = interpreter.resolve(call.args[2])
    made = _call_of_class(interpreter, call, ())
    if type(part) is Dict:
        made.entries = interpreter.copied(part.entries) + made.entries
    elif type(part) is list:
        made.items = interpreter.copied(part) + made.items
    elif type(part) in (Tensor, Sparse):
        made.args = (call.args[2],)  # The call that makes it, which a writer needs.
    elif part is not None:
        made.args = part if type(part) is tuple else (part,)
    return made


#: Calls that only say which class an object has.
_CONSTRUCTORS: dict[str, Handler] = {
    "copyreg._reconstructor": _reconstructor,
    "copyreg.__newobj__": _new_object,
}

_VALUES: dict[str, Handler] = {
    "builtins.dict": _mapping,
    "collections.OrderedDict": _mapping,
    "collections.Counter": _mapping,
    "collections.defaultdict": lambda interpreter, call: Dict(call.entries),
    "builtins.list": _members,
    "collections.deque": _members,
    "builtins.set": lambda interpreter, call: Set(_members(interpreter, call), frozen=False),
    "builtins.frozenset": lambda interpreter, call: Set(_members(interpreter, call), frozen=True),
    "builtins.bytes": lambda interpreter, call: call if call.args else b"",
    "_codecs.encode": _encoded,
    "dill._dill._load_type": _dill_type,
    "dill.dill._load_type": _dill_type,
    "torch.Size": _first_argument,
    "torch.jit._pickle.build_intlist": _first_argument,
    "torch.jit._pickle.build_doublelist": _first_argument,
    "torch.jit._pickle.build_boollist": _first_argument,
    "torch.jit._pickle.build_tensorlist": _first_argument,
    "torch.jit._pickle.restore_type_tag": _first_argument,
}
