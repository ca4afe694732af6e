"""The walk that converts each node once, so that identity and cycles are kept, with no recursion.

Lists and mappings are made first and get their values later, which is how cycles close. All else
needs its parts first, so its rule is a generator that yields a node and is sent the plain one.
"""

from collections.abc import Sequence
from operator import is_

from ..._base.errors import UnsupportedError, quote
from ..._base.limits import Cost
from ..._graph.nodes import Call, Dict, Global, Node, OldText, Set, meaning
from ..builder import _plain as decoded
from . import keys, tensors, values
from .job import ALLOCATORS, Job, class_name, dotted, mapping
from .modules import Modules
from .objects import attributes, contents
from .tensors import Rule

_FINAL = frozenset((str, float, bool, type(None), bytes, bytearray))
# The restricted unpickler lacks the opcode for an integer of over 255 bytes.
_LARGEST = 1 << 2039
_KEPT_MAPPINGS = ("collections.OrderedDict", "collections.Counter")
_RESULTS = {Dict: "dict", list: "list", tuple: "tuple", Set: "set", str: "text"}


def _is_final(node: Node) -> bool:
    return type(node) in _FINAL or (type(node) is int and -_LARGEST <= node < _LARGEST)


class Walk:
    def __init__(self, job: Job) -> None:
        self._job, self._modules = job, Modules(job)
        #: By id, each node converted. It is kept too, so that no other gets its id.
        self._done: dict[int, tuple[Node, Node]] = {}
        #: Lists whose nodes, at these positions, are still the source's.
        self._unfilled: list[tuple[list[Node], slice]] = []

    def run(self, root: Node) -> Node:
        result = self._convert(root)
        while self._unfilled:
            items, places = self._unfilled.pop()
            items[places] = [
                item if _is_final(item) else self._convert(item) for item in items[places]
            ]
        for subject, effects in self._job.effects.items():
            for effect in effects if subject in self._done or subject == id(None) else ():
                if id(effect) not in self._done:
                    self._job.lost(f"a call of {quote(class_name(effect))} whose result is unused")
        return result

    def _convert(self, top: Node) -> Node:
        done = self._done
        if id(top) in done:
            return done[id(top)][1]
        path, started, result = [(top, self._rule(top))], {id(top)}, None
        while path:
            try:
                node = path[-1][1].send(result)
            except StopIteration as end:
                node, result = path.pop()[0], end.value
                done[id(node)] = node, result
                continue
            if _is_final(node):
                result = node
            elif id(node) in done:
                result = done[id(node)][1]
            elif id(node) in started:
                raise UnsupportedError(
                    "it cannot be made plain: a value is part of itself through keys, sets or "
                    "arguments alone, and only a list or a dict's values can close a cycle"
                )
            else:
                started.add(id(node))
                path.append((node, self._rule(node)))
                result = None
        return result

    def _rule(self, node: Node) -> Rule:
        job, kind = self._job, type(node)
        if kind is tuple:
            items = yield from self._each(node)
            return node if all(map(is_, items, node)) else tuple(items)
        if kind is list:
            return self._later(list(node), slice(None))
        if kind is Dict:
            return (yield from self._mapping(node.entries))
        if kind is Set:
            return (yield from self._set(node))
        if kind is OldText:
            return decoded(node)
        if kind is int and not _is_final(node):
            job.changed("int of over 255 bytes", "hexadecimal text")
            return hex(node)
        if kind is Global and job.for_torch and values.is_constant(node):
            return node
        if name := dotted(node):
            job.changed(name, "its name")
            return name
        if kind is not Call:
            return node
        if job.is_tensor(node) or tensors.is_empty_nest(node):
            return (yield from tensors.converted(job, node))
        return (yield from self._call(node))

    def _each(self, nodes: Sequence[Node]) -> Rule:
        self._job.charge(len(nodes))
        items = list(nodes)
        for at, item in enumerate(items):
            if not _is_final(item):
                items[at] = yield item
        return items

    def _later(self, items: list[Node], places: slice) -> list[Node]:
        self._job.charge(len(items))
        self._unfilled.append((items, places))
        return items

    def _mapping(self, entries: list[Node]) -> Rule:
        job, entries, old = self._job, list(entries), entries[::2]
        if not set(map(type, old)) <= {str}:
            new = yield from self._each(old)
            for at, key in enumerate(new):
                if type(key) is Set:
                    job.charge(len(key.items))
                    job.changed("frozenset as a key", "tuple")
                    new[at] = tuple(key.items)
            # Each of Python 2's strings is one key with its text, and so on for bytes.
            same = (
                isinstance(key := meaning(a), bytes) or key is meaning(b)
                for a, b in zip(old, new, strict=True)
            )
            if (new := keys.distinct(job, new, [not each for each in same])) is None:
                job.changed("dict with an object for a key", "list of [key, value]")
                job.charge(len(old), Cost.CONTAINER)
                return [
                    self._later(entries[at : at + 2], slice(None))
                    for at in range(0, len(entries), 2)
                ]
            entries[::2] = new
        return Dict(self._later(entries, slice(1, None, 2)))

    def _set(self, node: Set) -> Rule:
        job, items = self._job, (yield from self._each(node.items))
        signatures = {keys.signature(job, item) for item in items}
        merged = len(signatures) < len(items) and not all(map(is_, items, node.items))
        if None in signatures or merged:
            job.changed("set of objects", "list")
            return items
        if node.frozen:
            job.changed("builtins.frozenset", "set")
        return Set(items, frozen=False)

    def _call(self, call: Call) -> Rule:
        job, what, name = self._job, call.meaning, class_name(call)
        if type(what) is Dict and name in _KEPT_MAPPINGS:
            # NumPy's mappings are dicts, which have no attributes.
            fields = attributes(job, call.states) if call.states and job.for_torch else None
            if type(made := (yield from self._mapping(what.entries))) is not Dict:
                if fields:
                    job.lost("the attributes of an OrderedDict with an object for a key")
                return made
            return mapping(name.partition(".")[2], made.entries, (yield fields))
        if (kept := values.accepted(job, call, name)) is not None:
            return kept
        if type(what) is not Call:
            made = yield what
            if type(what) in (Dict, list) and name not in ("builtins.dict", "builtins.list"):
                job.changed(values.public_name(name), _RESULTS[type(made)])
            return made
        if what is not call:
            if dotted(call.function) in ALLOCATORS:
                job.allocated.add(id(what))
            return (yield what)
        if (state := self._modules.state_dict(call)) is not None:
            job.changed(name, "its state dict, without its other attributes")
            return (yield state)
        made = yield contents(job, call, name)
        job.changed(values.public_name(name), _RESULTS.get(type(meaning(made)), "its value"))
        return made
