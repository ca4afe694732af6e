"""The pickle writer: from graph nodes to bytes, with identity and cycles kept, and no recursion.

It writes protocol 2, in the opcodes that `weights_only` accepts, wherever the value allows. The
spelling is that of earlier releases, so that the same tensors always give the same file.
"""

import pickle
import re
import struct
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from types import MappingProxyType

from .._base.errors import UnsupportedError
from . import nodes
from .nodes import Call, Dict, Global, Node, OldText, Set, meaning

_ENCODE = Global("_codecs", "encode")
_SMALL = [pickle.BININT1 + bytes([number]) for number in range(256)]
_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}
# As text, more bytes than this may not fit a length of four bytes.
_LONGEST_ENCODED = (1 << 31) - 1
# A tuple or a call is started again for each cycle that leads back to it, which can be quadratic.
# Python's own pickler runs out of stack long before it has repeated this many items.
_MOST_REPEATED, _REPEAT = 1 << 20, 16

_Parts = Iterator[Node]


def dumps(
    root: Node,
    replaced: Mapping[int, Node] = MappingProxyType({}),
    effects: Sequence[Call] = (),
    *,
    restricted: bool = False,
) -> bytes:
    """A graph's pickle. Equal strings and globals are written once.

    Args:
        replaced: By a node's id, the node to write in its place.
        effects: Calls to make and discard, each after the object that it acts on.
        restricted: The graph holds only plain values, so a cycle through a tuple can be closed
            afterwards, with no POP.
    """
    data = (pickler := _Pickler(replaced, effects)).run(root)
    return _Pickler(replaced, (), deferring=True).run(root) if restricted and pickler.left else data


def dumps_tree(root: Node) -> bytes:
    """For a graph with no cycle, of which no two parts are to be one object once loaded."""
    return _Pickler({}, (), sharing=False).run(root)


def subject(effect: Call) -> Node:
    """The object that a discarded call acts on, or `None`."""
    first = effect.args[0] if effect.args else None
    return first if type(first) in (Call, Dict, list, Set) else None


def _integer(value: int) -> bytes:
    if 0 <= value < 256:
        return _SMALL[value]
    if -(1 << 31) <= value < 1 << 31:
        return pickle.BININT + struct.pack("<i", value)
    length = max((value + (value < 0)).bit_length() // 8 + 1, 8)
    data = value.to_bytes(length, "little", signed=True)
    return _counted(data, pickle.LONG1, "<B") if length < 256 else _counted(data, pickle.LONG4)


def _counted(data: bytes | bytearray, opcode: bytes, length: str = "<I") -> bytes:
    return opcode + struct.pack(length, len(data)) + data


def _text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    long = len(data) >> 32
    return _counted(data, pickle.BINUNICODE8, "<Q") if long else _counted(data, pickle.BINUNICODE)


class _Pickler:
    """Each kind of node has a generator, which writes its own opcodes and yields its children."""

    def __init__(
        self,
        replaced: Mapping[int, Node],
        effects: Sequence[Call],
        *,
        deferring: bool = False,
        sharing: bool = True,
    ) -> None:
        self._sharing = sharing
        self._out, self._protocol, self._replaced = bytearray(), 2, replaced
        #: Where each node ends, by its id; and for strings and globals, by value too.
        self._ends: dict[object, int] = {}
        #: The memo's number for the ends that get a PUT: those of literals, and those referred to.
        self._numbers: dict[int, bytes] = {}
        #: By id, so that no id is used twice. One that has no end yet is still being written.
        self._started: dict[int, Node] = {}
        self._repeated = 0
        #: Whether it had to discard the parts of a tuple or a call.
        self.left = False
        self._effects: dict[int, list[Call]] = {}
        for effect in effects:
            self._effects.setdefault(id(subject(effect)), []).append(effect)
        self._deferring, self._unfilled = deferring, list[Node]()
        self._arguments = set[int]()

    def run(self, root: Node) -> bytes:
        out, ends, replaced, path = self._out, self._ends, self._replaced, [self._whole(root)]
        while path:
            for node in path[-1]:
                if (kind := type(node)) is int and -(1 << 63) <= node < 1 << 63:
                    out += _integer(node)
                    continue
                kind = type(node := replaced.get(id(node), node))
                if kind is bool or node is None:
                    out += _CONSTANTS[node]
                elif kind is float:
                    out += pickle.BINFLOAT + struct.pack(">d", node)
                elif id(node) in ends:
                    self._get(node)
                elif kind in (str, Global, int, OldText):
                    self._literal(node)
                else:
                    path.append(self._start(node))
                    break
            else:
                path.pop()
        return self._with_puts()

    def _with_puts(self) -> bytes:
        parts: list[bytes | memoryview] = [pickle.PROTO + bytes([self._protocol])]
        out, done = memoryview(self._out), 0
        for end, number in sorted(self._numbers.items()):
            parts += out[done:end], pickle.LONG_BINPUT + number
            done = end
        return b"".join([*parts, out[done:], pickle.STOP])

    def _whole(self, root: Node) -> _Parts:
        yield root
        yield from self._after(None)
        # These stay on the stack, under the result.
        for node in self._unfilled:
            self._get(node)
            yield from self._fill(node)
        if self._unfilled:
            yield root

    def _number(self, end: int) -> bytes:
        if end not in self._numbers:
            self._numbers[end] = struct.pack("<I", len(self._numbers))
        return self._numbers[end]

    def _get(self, node: Node) -> None:
        self._out += pickle.LONG_BINGET + self._number(self._ends[id(node)])

    def _literal(self, node: Node) -> None:
        kind, self._started[id(node)] = type(node), node
        key = node if kind is str else (node.module, node.name) if kind is Global else id(node)
        if key in self._ends:
            self._ends[id(node)] = self._ends[key]
            return self._get(node)
        if kind is str:
            self._out += _text(node)
        elif kind is Global:
            self._out += self._global(node.module, node.name)
        elif kind is int:
            self._out += _integer(node)
        elif len(node) < 256:
            self._out += _counted(node, pickle.SHORT_BINSTRING, "<B")
        else:
            self._out += _counted(node, pickle.BINSTRING)
        self._ends[id(node)] = self._ends[key] = len(self._out)
        self._number(len(self._out))

    def _global(self, module: str, name: str) -> bytes:
        if module == "copyreg" and (code := re.fullmatch("extension_([0-9]{1,9})", name)):
            return pickle.EXT4 + struct.pack("<i", int(code[1]))
        if (module + name).isprintable() and "." not in name:
            return pickle.GLOBAL + f"{module}\n{name}\n".encode()
        # No earlier protocol looks up a class within a class.
        self._protocol = 4
        return _text(module) + _text(name) + pickle.STACK_GLOBAL

    def _start(self, node: Node) -> _Parts:
        if (writer := _WRITERS.get(type(node))) is None:
            raise TypeError(f"a {type(node).__name__} is not a node, so cannot be pickled")
        if id(node) in self._started:
            items = node if type(node) is tuple else getattr(node, "items", ())
            self._repeated += _REPEAT + len(items)
            if self._repeated > _MOST_REPEATED:
                raise UnsupportedError("too many of its cycles pass through tuples, sets or calls")
        if self._sharing:
            self._started[id(node)] = node
        return writer(self, node)

    def _close(self, node: Node, opcode: bytes, discard: bytes) -> bool:
        """Make a node from its parts. If a cycle through them has made it, discard them instead."""
        if made := id(node) in self._ends:
            self._out += discard
            self._get(node)
            self.left = True
        else:
            self._out += opcode
            if self._sharing:
                self._ends[id(node)] = len(self._out)
        return not made

    def _tuple(self, node: tuple[Node, ...]) -> _Parts:
        self._out += pickle.MARK
        yield from self._deferred(node) if self._deferring else node
        self._close(node, pickle.TUPLE, pickle.POP_MARK)

    def _deferred(self, node: tuple[Node, ...]) -> _Parts:
        """A tuple's items, with its lists and mappings empty for now, unless a call needs them."""
        for item in node:
            if id(node) in self._arguments:
                self._arguments.add(id(item))
            elif id(item) not in self._started and type(meaning(item)) in (list, Dict):
                self._started[id(item)] = item
                yield from self._container(item, later=True)
                continue
            yield item

    def _container(self, node: Node, later: bool = False) -> _Parts:
        if type(node) is Call:
            if not (yield from self._call(node)):
                return
        else:
            self._close(node, pickle.EMPTY_LIST if type(node) is list else pickle.EMPTY_DICT, b"")
        if later:
            self._unfilled.append(node)
        else:
            yield from self._fill(node)

    def _call(self, node: Call) -> Generator[Node, None, bool]:
        opcode, discard = bytes([node.opcode]), pickle.POP * 2
        if self._deferring:
            self._arguments.update(map(id, (node.args, *node.states)))
        if node.opcode == nodes.PERSISTENT:
            yield node.args[0]
            return self._close(node, pickle.BINPERSID, pickle.POP)
        if node.opcode == nodes.INST:
            self._out += pickle.MARK
            yield from (node.function, *node.args)
            return self._close(node, pickle.OBJ, pickle.POP_MARK)
        yield node.function
        if node.args or node.opcode == nodes.REDUCE:
            yield node.args
        else:
            self._out += pickle.EMPTY_TUPLE
        if node.opcode == nodes.NEWOBJ_EX:
            yield Dict(node.entries[: node.keywords])
            discard += pickle.POP
        return self._close(node, opcode, discard)

    def _fill(self, node: Node) -> _Parts:
        """All that is done to a list, a mapping or an object after it is made."""
        out, kind = self._out, type(node)
        items = node if kind is list else () if kind is Dict else node.items
        entries = () if kind is list else node.entries[0 if kind is Dict else node.keywords :]
        if items or kind is list:
            out += pickle.MARK
            yield from items
            out += pickle.ADDITEMS if type(meaning(node)) is Set else pickle.APPENDS
        if entries or kind is Dict:
            out += pickle.MARK
            yield from entries
            out += pickle.SETITEMS
        for state in node.states if kind is Call else ():
            yield state
            out += pickle.BUILD
        if self._effects:
            yield from self._after(node)

    def _after(self, node: Node) -> _Parts:
        for effect in self._effects.pop(id(node), ()):
            if id(effect) not in self._started:
                yield effect
                self._out += pickle.POP

    def _built_in(self, node: Node) -> _Parts:
        """What protocol 2 has no opcode for."""
        if type(node) is Set:
            yield Global("builtins", "frozenset" if node.frozen else "set")
            yield (list(node.items),)
        elif type(node) is bytearray:
            yield Global("builtins", "bytearray")
            yield (bytes(node),)
        elif len(node) <= _LONGEST_ENCODED:
            yield _ENCODE
            yield (node.decode("latin1"), "latin1")
        else:
            self._close(node, _counted(node, pickle.BINBYTES8, "<Q"), b"")
            return
        if self._close(node, pickle.REDUCE, pickle.POP * 2) and self._effects:
            yield from self._after(node)


_WRITERS: dict[type, Callable[[_Pickler, Node], _Parts]] = {
    tuple: _Pickler._tuple,
    **dict.fromkeys((list, Dict, Call), _Pickler._container),
    **dict.fromkeys((Set, bytes, bytearray), _Pickler._built_in),
}
