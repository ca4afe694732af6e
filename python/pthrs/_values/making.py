"""What an `Object` remembers of its making, beyond what it shows, so that it can be saved again."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._graph import nodes
from .._graph.nodes import Call, Dict, Global, Node, Set, children, meaning
from .traits import function_name, traits

SCALARS = frozenset((str, int, float, bool, type(None)))
RECONSTRUCTOR = "copyreg._reconstructor"
_CONTAINERS = frozenset((tuple, list, Dict, Set))
_NOT_TENSORS = _CONTAINERS | SCALARS | {Call, Global, bytes, bytearray, nodes.OldText}
#: The containers that load as plainer ones, and how many of their arguments say more than items.
_CLASSES = {
    "collections.OrderedDict": 0,
    "collections.Counter": 0,
    "collections.defaultdict": 1,
    "collections.deque": 2,
    "torch.Size": 0,
}


class Form(NamedTuple):
    """What an array or a container was when it was saved.

    For an array or a sparse tensor, `kind` is `"parameter"` or `"tensor"`, with `requires_grad` as
    the one argument, or `"ndarray"` or `"storage"`. For a container it is the class, with the
    arguments that make an empty one and the state that it was given.
    """

    kind: str
    args: tuple[Any, ...] = ()
    state: Any = None


class Making(NamedTuple):
    """An `Object` holds it as a bare tuple, so that its pickle names nothing private."""

    type_name: str
    function: Any
    opcode: int
    #: The keys of `dict_items` that were keyword arguments.
    keywords: tuple[Any, ...]
    #: Whether it was given a state, and those that it was given before the last.
    built: bool
    earlier: tuple[Any, ...]
    #: The function and arguments of the call that was saved, if the object shows another.
    outer: tuple[Any, tuple[Any, ...]] | None
    #: Values in it, each followed by the fields of its `Form`.
    forms: list[tuple[Any, str, tuple[Any, ...], Any]]


class Recorder:
    """Works out the making of each object in one graph. `value` builds a node."""

    def __init__(self, value: Callable[[Node], Any]) -> None:
        self._value = value
        # What several objects share is searched once, for the first.
        self._searched: set[int] = set()
        self._entries: dict[int, tuple[Any, ...] | None] = {}

    def making(self, saved: Call, type_name: str) -> tuple[Any, ...]:
        call, value = saved.meaning, self._value
        # As when a parameter wraps it.
        while saved.args and type(saved.args[0]) is Call and saved.args[0].meaning is call:
            saved = saved.args[0]
        opcode, outer, name = call.opcode, None, function_name(saved.function)
        if saved is not call and name == "copyreg.__newobj__":
            opcode = nodes.NEWOBJ
        elif saved is not call and saved.function is None:
            opcode = nodes.REDUCE
        elif saved is not call:
            args = saved.args
            if name == RECONSTRUCTOR:
                # The object holds its built-in part, so this only says which kind that is.
                part = meaning(args[2])
                empty = {Dict: dict, list: list, tuple: tuple}.get(type(part))
                outer = self._function(saved), (*map(value, args[:2]), empty and empty())
            else:
                outer = self._function(saved), value(args)
        keywords = tuple(map(value, call.entries[: call.keywords : 2]))
        states = bool(call.states), tuple(map(value, call.states[:-1]))
        making = type_name, self._function(call), opcode, keywords, *states, outer
        return *making, self._forms([saved.args, call.args], call.items, call.entries, call.states)

    def _function(self, call: Call) -> Any:
        function = meaning(call.function)
        return function if type(function) is Global else self._value(function)

    def _forms(self, *pending: Any) -> list[tuple[Any, ...]]:
        found, groups, searched, entries = [], list(pending), self._searched, self._entries
        while groups:
            if SCALARS.issuperset(map(type, group := groups.pop())):
                continue
            for key, node in dict(zip(map(id, group), group, strict=True)).items():
                if type(node) is Call:
                    saved, node = node, node.meaning
                    if key not in entries:
                        form = self._form(saved, node)
                        entries[key] = form and (self._value(saved), *form)
                        if saved.states and type(node) is Dict:
                            groups.append(saved.states[-1:])
                    if entry := entries[key]:
                        found.append(entry)
                if type(node) in _CONTAINERS and id(node) not in searched:
                    searched.add(id(node))
                    groups.append(children(node))
        return found

    def _form(self, saved: Call, node: Node) -> tuple[Any, ...] | None:
        if type(node) not in _NOT_TENSORS:
            kind, requires_grad, _, _ = traits(saved)
            if kind in ("ndarray", "storage"):
                return kind, (), None
            return (kind, (requires_grad,), None) if requires_grad or kind != "tensor" else None
        if type(node) not in _CONTAINERS or (name := function_name(saved.function)) not in _CLASSES:
            return None
        args = saved.args[: _CLASSES[name]]
        if name == "collections.deque":
            args = ((), args[1]) if len(args) == 2 else ()
        state = self._value(saved.state) if saved.states else None
        return name, tuple(map(self._value, args)), state
