"""The pickle writer: from graph nodes to bytes, with identity and cycles kept, and no recursion.

It writes protocol 2, in the opcodes that `weights_only` accepts, wherever the value allows. The
same graph always gives the same bytes.
"""

import io
import pickle
import re
import struct
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from .._base.dtypes import DTYPES
from .._base.errors import UnsupportedError
from . import nodes
from .data import Data
from .nodes import Call, Dict, Global, Node, OldText, Set, effect_subject, meaning

_SMALL_INTEGERS = [pickle.BININT1 + bytes([number]) for number in range(256)]
_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}
_SHORT_TUPLES = (pickle.EMPTY_TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
_STORAGE_CLASSES = {name: f"{d.storage}Storage" for name, d in DTYPES.items() if d.storage}
# As text, more bytes than this may not fit a length of four bytes.
_LONGEST_ENCODED = (1 << 31) - 1
# A tuple or a call is started again for each cycle that leads back to it, which can be quadratic.
# Python's own pickler runs out of stack long before it has repeated this many items.
_MOST_REPEATED_ITEMS = 1 << 20
_ITEMS_PER_RESTART = 16

#: Writes a node's opcodes, and yields each child at the place where that is to be written.
_Writer: TypeAlias = Iterator[Node]


class SavedStorage(NamedTuple):
    """A leaf for the persistent id of the storage `key`. Without a dtype it is one of bytes."""

    dtype: str | None
    key: int
    nbytes: int
    device: str = "cpu"


class SavedTensor(NamedTuple):
    """A leaf for a dense tensor, which is written as `torch.save` writes one."""

    storage: SavedStorage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool = False


def dumps(
    root: Node,
    replaced: Mapping[int, Node] = MappingProxyType({}),
    effects: Sequence[Call] = (),
    *,
    restricted: bool = False,
) -> bytes:
    """Return a graph's pickle. Equal strings and globals are written once.

    Args:
        replaced: By a node's id, the node to write in its place.
        effects: Calls to make and discard, each after the object that it acts on.
        restricted: Write no POP, which `weights_only` lacks. The graph must hold only plain values,
            so that a cycle through a tuple can be closed afterwards.
    """
    pickler = _Pickler(replaced, effects)
    data = pickler.run(root)
    if restricted and pickler.has_popped:
        return _Pickler(replaced, (), fill_last=True).run(root)
    return data


def dumps_tree(root: Node) -> bytes:
    """Return the pickle of a graph with no cycle, of which no two parts are to load as one."""
    return _Pickler({}, (), keep_identity=False).run(root)


def _integer(value: int) -> bytes:
    if 0 <= value < 1 << 8:
        return _SMALL_INTEGERS[value]
    if 0 <= value < 1 << 16:
        return pickle.BININT2 + struct.pack("<H", value)
    if -(1 << 31) <= value < 1 << 31:
        return pickle.BININT + struct.pack("<i", value)
    magnitude = ~value if value < 0 else value
    data = value.to_bytes(magnitude.bit_length() // 8 + 1, "little", signed=True)
    if len(data) < 256:
        return _counted(pickle.LONG1, "<B", data)
    return _counted(pickle.LONG4, "<I", data)


@lru_cache(maxsize=1024)
def _integers(values: tuple[int, ...]) -> bytes:
    """Return the opcodes for a shape or strides, of which a model has few that differ."""
    items = b"".join(_integer(int(value)) for value in values)
    if len(values) < len(_SHORT_TUPLES):
        return items + _SHORT_TUPLES[len(values)]
    return pickle.MARK + items + pickle.TUPLE


def _counted(opcode: bytes, length_format: str, data: bytes | bytearray) -> bytes:
    return opcode + struct.pack(length_format, len(data)) + data


def _text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    if len(data) < 1 << 32:
        return _counted(pickle.BINUNICODE, "<I", data)
    return _counted(pickle.BINUNICODE8, "<Q", data)


def _old_text(value: OldText) -> bytes:
    if len(value) < 256:
        return _counted(pickle.SHORT_BINSTRING, "<B", value)
    return _counted(pickle.BINSTRING, "<I", value)


def _memo_opcode(short: bytes, long: bytes, number: int) -> bytes:
    return short + bytes([number]) if number < 256 else long + struct.pack("<I", number)


class _Output:
    """A pickle's opcodes. A value gets its PUT only once something refers back to it.

    Attributes:
        opcodes: All but the PUTs and the plain data, which `finish` inserts.
        ends: For each value that can be referred to, where its opcodes end. The key is a node's id,
            or the text of a string, or the module and the name of a global.
    """

    def __init__(self) -> None:
        self.opcodes = bytearray()
        self.ends: dict[Hashable, int] = {}
        self._protocol = 2
        #: By where a value ends, the GET that refers to it. Their order is that of their numbers.
        self._gets: dict[int, bytes] = {}
        self._data: list[tuple[int, Data]] = []
        #: For each kind of tensor written, its opcodes before and after its storage's key.
        self._templates: dict[Hashable, tuple[bytearray, bytearray]] = {}

    def refer(self, key: Hashable) -> bool:
        """Write a reference to a value, if that has been written. Return whether it has."""
        end = self.ends.get(key)
        if end is None:
            return False
        if end not in self._gets:
            self._gets[end] = _memo_opcode(pickle.BINGET, pickle.LONG_BINGET, len(self._gets))
        self.opcodes += self._gets[end]
        return True

    def define(self, key: Hashable, opcodes: bytes) -> None:
        """Write a value's last opcodes, after which it can be referred to."""
        self.opcodes += opcodes
        self.ends[key] = len(self.opcodes)

    def text(self, value: str) -> None:
        if not self.refer(value):
            self.define(value, _text(value))

    def symbol(self, module: str, name: str) -> None:
        key = (module, name)
        if self.refer(key):
            return
        if module == "copyreg" and (code := re.fullmatch("extension_([0-9]{1,9})", name)):
            self.define(key, pickle.EXT4 + struct.pack("<i", int(code[1])))
        elif (module + name).isprintable() and "." not in name:
            self.define(key, pickle.GLOBAL + f"{module}\n{name}\n".encode())
        else:
            # No earlier protocol looks up a class within a class.
            self._protocol = 4
            self.define(key, _text(module) + _text(name) + pickle.STACK_GLOBAL)

    def storage(self, storage: SavedStorage) -> slice:
        """Write a storage's persistent id, and return where in the opcodes its key is."""
        dtype, key, count, device = storage
        self.opcodes += pickle.MARK
        self.text("storage")
        if dtype in _STORAGE_CLASSES:
            self.symbol("torch", _STORAGE_CLASSES[dtype])
            count //= DTYPES[dtype].width
        else:
            self.symbol("torch.storage", "UntypedStorage")
        key_start = len(self.opcodes)
        self.opcodes += _text(str(key))
        key_place = slice(key_start, len(self.opcodes))
        self.text(device)
        self.opcodes += _integer(count) + pickle.TUPLE + pickle.BINPERSID
        return key_place

    def tensor(self, tensor: SavedTensor) -> None:
        """Write a tensor. Most in a model differ from an earlier one only in their key."""
        storage = tensor.storage
        likeness = (storage.dtype, storage.nbytes, storage.device, tensor[1:])
        if template := self._templates.get(likeness):
            before_key, after_key = template
            self.opcodes += before_key + _text(str(storage.key)) + after_key
            return
        start = len(self.opcodes)
        defined = len(self.ends)
        key = self._spell_tensor(tensor)
        # A template may refer to globals and text, but not define them.
        if len(self.ends) == defined:
            self._templates[likeness] = (self.opcodes[start : key.start], self.opcodes[key.stop :])

    def _spell_tensor(self, tensor: SavedTensor) -> slice:
        storage, dtype, offset, shape, strides, requires_grad = tensor
        is_typed = dtype in _STORAGE_CLASSES
        self.symbol("torch._utils", "_rebuild_tensor_v2" if is_typed else "_rebuild_tensor_v3")
        self.opcodes += pickle.MARK
        key_place = self.storage(storage)
        self.opcodes += _integer(offset) + _integers(shape) + _integers(strides)
        self.opcodes += _CONSTANTS[requires_grad]
        # Each tensor needs its own dict of hooks, or a hook on one would be on all.
        self.symbol("collections", "OrderedDict")
        self.opcodes += pickle.EMPTY_TUPLE + pickle.REDUCE
        if not is_typed:
            self.symbol("torch", dtype)
        self.opcodes += pickle.TUPLE + pickle.REDUCE
        return key_place

    def data(self, node: Data) -> None:
        self._data.append((len(self.opcodes), node))

    def finish(self) -> bytes:
        """Return the whole pickle."""
        insertions = [
            (end, _memo_opcode(pickle.BINPUT, pickle.LONG_BINPUT, number))
            for number, end in enumerate(self._gets)
        ]
        insertions += self._pickled_data()
        # The sort is stable, so a value's PUT stays ahead of the data that follows that value.
        insertions.sort(key=lambda insertion: insertion[0])
        parts: list[bytes | memoryview] = [pickle.PROTO + bytes([self._protocol])]
        opcodes = memoryview(self.opcodes)
        done = 0
        for position, inserted in insertions:
            parts.append(opcodes[done:position])
            parts.append(inserted)
            done = position
        return b"".join([*parts, opcodes[done:], pickle.STOP])

    def _pickled_data(self) -> Iterator[tuple[int, bytes]]:
        """Yield each `Data`'s place and opcodes. They have one memo, so keep what they share."""
        if not self._data:
            return
        file = io.BytesIO()
        pickler = pickle.Pickler(file, protocol=2)
        # Each of these lists takes a number in its memo, so that none of ours is used again.
        pickler.dump([[] for _ in self._gets])
        for position, node in self._data:
            file.seek(0)
            file.truncate()
            pickler.dump(node.value)
            yield position, file.getvalue()[2:-1]  # without PROTO and STOP


class _Pickler:
    """Writes one graph, with a stack of generators in place of recursion.

    Args:
        keep_identity: Whether a node that is met again is referred to, or written again.
        fill_last: Leave the lists and mappings in tuples empty until all else has been written.
            A cycle through a tuple then needs no POP.

    Attributes:
        has_popped: Whether a cycle made it discard the parts of a tuple or a call.
    """

    def __init__(
        self,
        replaced: Mapping[int, Node],
        effects: Sequence[Call],
        *,
        keep_identity: bool = True,
        fill_last: bool = False,
    ) -> None:
        self.has_popped = False
        self._replaced = replaced
        self._keep_identity = keep_identity
        self._fill_last = fill_last
        self._output = _Output()
        #: By id. Holding the nodes keeps their ids from being used again.
        self._started: dict[int, Node] = {}
        self._repeated_items = 0
        #: By the id of the object that they act on.
        self._effects: dict[int, list[Call]] = {}
        for effect in effects:
            self._effects.setdefault(id(effect_subject(effect)), []).append(effect)
        #: For `fill_last`: the containers left empty, and the ids of what calls need complete.
        self._unfilled: list[Node] = []
        self._arguments: set[int] = set()

    def run(self, root: Node) -> bytes:
        output = self._output
        replaced = self._replaced
        writers = [self._write_root(root)]
        while writers:
            for node in writers[-1]:
                if type(node) is int and -(1 << 63) <= node < 1 << 63:
                    output.opcodes += _integer(node)
                    continue
                node = replaced.get(id(node), node)
                kind = type(node)
                if kind is str:
                    output.text(node)
                elif kind is bool or node is None:
                    output.opcodes += _CONSTANTS[node]
                elif kind is float:
                    output.opcodes += pickle.BINFLOAT + struct.pack(">d", node)
                elif kind is Global:
                    output.symbol(node.module, node.name)
                elif kind is tuple and not node:
                    output.opcodes += pickle.EMPTY_TUPLE
                elif output.refer(id(node)):
                    continue
                elif kind in _WRITERS:
                    writers.append(self._start(node))
                    break
                else:
                    self._write_leaf(node)
            else:
                writers.pop()
        return output.finish()

    def _write_leaf(self, node: Node) -> None:
        output = self._output
        kind = type(node)
        if kind is Data:
            output.data(node)
            return
        if kind is SavedTensor:
            output.tensor(node)
        elif kind is SavedStorage:
            output.storage(node)
        elif kind is int:
            output.opcodes += _integer(node)
        elif kind is OldText:
            output.opcodes += _old_text(node)
        else:
            raise TypeError(f"a {kind.__name__} is not a node, so cannot be pickled")
        if self._keep_identity:
            self._started[id(node)] = node
            output.define(id(node), b"")

    def _emit(self, opcodes: bytes) -> None:
        self._output.opcodes += opcodes

    def _start(self, node: Node) -> _Writer:
        if id(node) in self._started:
            items = node if type(node) is tuple else getattr(node, "items", ())
            self._repeated_items += _ITEMS_PER_RESTART + len(items)
            if self._repeated_items > _MOST_REPEATED_ITEMS:
                raise UnsupportedError("too many of its cycles pass through tuples, sets or calls")
        if self._keep_identity:
            self._started[id(node)] = node
        return _WRITERS[type(node)](self, node)

    def _make(self, node: Node, opcode: bytes, discard: bytes = b"") -> bool:
        """Make a node from its parts on the stack, and return `True`.

        If a cycle through those parts has made it already, `discard` them and return `False`.
        """
        if id(node) in self._output.ends:
            self._emit(discard)
            self._output.refer(id(node))
            self.has_popped = True
            return False
        if self._keep_identity:
            self._output.define(id(node), opcode)
        else:
            self._emit(opcode)
        return True

    def _write_root(self, root: Node) -> _Writer:
        yield root
        yield from self._write_effects(None)
        # These stay on the stack, so the root is written again to be on top.
        for node in self._unfilled:
            self._output.refer(id(node))
            yield from self._write_contents(node)
        if self._unfilled:
            yield root

    def _write_tuple(self, node: tuple[Node, ...]) -> _Writer:
        is_short = len(node) < len(_SHORT_TUPLES)
        if not is_short:
            self._emit(pickle.MARK)
        yield from self._write_items_empty(node) if self._fill_last else node
        if is_short:
            self._make(node, _SHORT_TUPLES[len(node)], discard=pickle.POP * len(node))
        else:
            self._make(node, pickle.TUPLE, discard=pickle.POP_MARK)

    def _write_items_empty(self, node: tuple[Node, ...]) -> _Writer:
        """Write a tuple's items, with its lists and mappings empty unless a call needs them."""
        for item in node:
            if id(node) in self._arguments:
                self._arguments.add(id(item))
            elif id(item) not in self._started and type(meaning(item)) in (list, Dict):
                self._started[id(item)] = item
                if (yield from self._write_empty(item)):
                    self._unfilled.append(item)
                continue
            yield item

    def _write_container(self, node: Node) -> _Writer:
        if (yield from self._write_empty(node)):
            yield from self._write_contents(node)

    def _write_empty(self, node: Node) -> Generator[Node, None, bool]:
        """Make a list, a mapping or an object. Return whether it is yet to get its contents."""
        if type(node) is not Call:
            return self._make(node, pickle.EMPTY_LIST if type(node) is list else pickle.EMPTY_DICT)
        if self._fill_last:
            self._arguments.update(map(id, (node.args, *node.states)))
        if node.opcode == nodes.PERSISTENT:
            yield node.args[0]
            return self._make(node, pickle.BINPERSID, discard=pickle.POP)
        if node.opcode == nodes.INST:
            self._emit(pickle.MARK)
            yield node.function
            yield from node.args
            return self._make(node, pickle.OBJ, discard=pickle.POP_MARK)
        yield node.function
        yield node.args
        if node.opcode == nodes.NEWOBJ_EX:
            yield Dict(node.entries[: node.keywords])
            return self._make(node, pickle.NEWOBJ_EX, discard=pickle.POP * 3)
        return self._make(node, bytes([node.opcode]), discard=pickle.POP * 2)

    def _write_contents(self, node: Node) -> _Writer:
        """Write all that is done to a list, a mapping or an object after it is made."""
        items: Sequence[Node] = ()
        entries: Sequence[Node] = ()
        states: Sequence[Node] = ()
        if type(node) is list:
            items = node
        elif type(node) is Dict:
            entries = node.entries
        else:
            items = node.items
            entries = node.entries[node.keywords :]
            states = node.states
        if items:
            self._emit(pickle.MARK)
            yield from items
            self._emit(pickle.ADDITEMS if type(meaning(node)) is Set else pickle.APPENDS)
        if entries:
            self._emit(pickle.MARK)
            yield from entries
            self._emit(pickle.SETITEMS)
        for state in states:
            yield state
            self._emit(pickle.BUILD)
        if self._effects:
            yield from self._write_effects(node)

    def _write_effects(self, node: Node) -> _Writer:
        for effect in self._effects.pop(id(node), ()):
            if id(effect) not in self._started:
                yield effect
                self._emit(pickle.POP)

    def _write_as_call(self, node: Node) -> _Writer:
        """Write a set or bytes, for which protocol 2 has no opcode."""
        if type(node) is Set:
            self._output.symbol("builtins", "frozenset" if node.frozen else "set")
            yield (list(node.items),)
        elif type(node) is bytearray:
            self._output.symbol("builtins", "bytearray")
            yield (bytes(node),)
        elif len(node) <= _LONGEST_ENCODED:
            self._output.symbol("_codecs", "encode")
            yield (node.decode("latin1"), "latin1")
        else:
            self._make(node, _counted(pickle.BINBYTES8, "<Q", node))
            return
        if self._make(node, pickle.REDUCE, discard=pickle.POP * 2) and self._effects:
            yield from self._write_effects(node)


_WRITERS: dict[type, Callable[[_Pickler, Node], _Writer]] = {
    tuple: _Pickler._write_tuple,
    list: _Pickler._write_container,
    Dict: _Pickler._write_container,
    Call: _Pickler._write_container,
    Set: _Pickler._write_as_call,
    bytes: _Pickler._write_as_call,
    bytearray: _Pickler._write_as_call,
}
