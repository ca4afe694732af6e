"""The steps of dotted paths through a graph: to any value, and with the place that holds it."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, islice
from typing import Literal, NamedTuple

from .._backends.python.names import _key_step
from .._graph.nodes import Call, Dict, Global, Node, Sparse, meaning, modern_name, pairs

_MEMBERS = ("_parameters", "_buffers", "_modules")
#: These pass a tensor's attributes as their fourth argument.
_ATTRIBUTED = ("_rebuild_parameter_with_state", "_rebuild_from_type_v2", "_rebuild_from_type")
_COMPILED = "torch._dynamo.eval_frame.OptimizedModule"
_MOST_PATHS, _LONGEST_PATH = 200_000, 200


class Step(NamedTuple):
    """A value, which is at this position among the items, keys, arguments or state of `holder`."""

    name: str
    value: Node
    holder: Node
    among: Literal["items", "entries", "args", "state", "parts"]
    position: int


def function_of(node: Node) -> str:
    """The `module.name` that a node calls, or nothing."""
    function = meaning(node.function) if type(node) is Call else None
    return modern_name(function) if type(function) is Global else ""


def steps(node: Node) -> Iterator[Step]:
    """Those that names take, and those to what has no name, as a module's other attributes."""
    what = meaning(node)
    if type(what) is Call:
        return _of_object(node, what)
    if type(what) in (list, tuple):
        return _positional(node, "items", what)
    own: Iterator[Step] = keyed(node)
    if type(what) is Sparse:
        own = (Step(name, part, node, "parts", 0) for name, part in what.parts)
    if type(node) is not Call:
        return own
    attributed = len(node.args) == 4 and function_of(node).endswith(_ATTRIBUTED)
    return chain(own, _attributes(node.args[3] if attributed else node.state) or ())


def keyed(node: Node) -> Iterator[Step]:
    """The steps into a mapping, or into the items set on an object."""
    what = meaning(node)
    for at, (key, value) in enumerate(pairs(what.entries) if type(what) in (Dict, Call) else ()):
        yield Step(_key_step(meaning(key), at), value, node, "entries", at)


def _positional(holder: Node, among: str, items: Sequence[Node], first: int = 0) -> Iterator[Step]:
    for at, item in enumerate(items):
        yield Step(str(first + at), item, holder, among, at)  # type: ignore[arg-type]


def _attributes(state: Node) -> list[Step] | None:
    """Those of a state that is a dict, or a dict and slots."""
    parts = state if type(state) is tuple and len(state) == 2 else (None, state)
    own, slots = map(meaning, parts)
    if type(slots) is Dict and (own is None or type(own) is Dict):
        return [step for part in parts for step in keyed(part)]
    return None


def _of_object(node: Call, what: Call) -> Iterator[Step]:
    attributes = _attributes(what.state)
    members = {s.name: s.value for s in attributes or () if s.name in _MEMBERS}
    if attributes and "_parameters" in members and "_modules" in members:
        yield from chain.from_iterable(map(keyed, members.values()))
        yield from (step for step in attributes if step.name not in members)
        return
    if function_of(what) == _COMPILED and what.args:
        yield Step("_orig_mod", what.args[0], node, "args", 0)
        return
    yield from _positional(node, "args", what.args)
    yield from _positional(node, "items", what.items, len(what.args))
    yield from keyed(node)
    if attributes is not None:
        yield from attributes
    elif type(what.state) in (tuple, list):
        yield from _positional(node, "state", what.state)
    elif what.state is not None:
        yield Step("state", what.state, node, "state", -1)


def some_paths(root: Node) -> list[str]:
    """A path to each value, nearest first, and those of its starts that end at a dot."""
    paths, seen, pending = dict[str, None](), {id(root)}, deque([("", root)])
    while pending and len(seen) + len(paths) < _MOST_PATHS:
        prefix, node = pending.popleft()
        for step in islice(steps(node), _MOST_PATHS // 10):
            if len(prefix) + len(step.name) <= _LONGEST_PATH:
                starts = accumulate(step.name.split("."), "{}.{}".format)
                paths.update((prefix + start, None) for start in starts)
                if id(step.value) not in seen:
                    seen.add(id(step.value))
                    pending.append((f"{prefix}{step.name}.", step.value))
    return list(paths)
