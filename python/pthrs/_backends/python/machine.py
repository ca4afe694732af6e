"""The pickle machine: every opcode of protocols 0 to 5, with no way to import or call."""

from __future__ import annotations

import pickle
import re
import struct
from collections.abc import Callable
from typing import NoReturn

from ..._base.errors import CorruptCheckpointError, UnsupportedError
from ..._base.limits import Budget, Cost
from ..._graph import nodes
from ..._graph.nodes import Call, Dict, Global, Node, OldText, Set
from ..._io.sources import Source

# Reads start small, since a pickle may be a few bytes before gigabytes of storages.
_FIRST_READ = 512
_LONGEST_READ = 256 << 10
_LONGEST_GLOBAL = 1000
_INTEGER = re.compile(rb"[+-]?[0-9]{1,4300}")
_FLOAT = re.compile(rb"(?i)[+-]?(inf|infinity|nan|([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?)")
_ESCAPE = re.compile(rb"(?s)\\(x[0-9a-fA-F]{2}|[0-7]{1,3}|.|$)")
_ESCAPED = dict(zip(b"\\'\"abfnrtv", b"\\'\"\a\b\f\n\r\t\v", strict=True))
# The opcodes that make a float, a string or a four-byte integer; a container, a global or a long
# integer; and a call. `src/pickle/machine.rs` has the same lists.
_COST_BY_OPCODE = {
    **dict.fromkeys(b"JGFIUT\x8c\x8dXCB\x8e\x96SV", Cost.SCALAR),
    **dict.fromkeys(b"\x85\x86\x87t]}\x8fld\x91c\x93\x82\x83\x84L\x8a\x8b", Cost.CONTAINER),
    **dict.fromkeys(b"R\x81\x92ioPQ", Cost.CALL),
}
#: What each opcode counts towards `max_memory`.
_COSTS = [_COST_BY_OPCODE.get(opcode, Cost.OPCODE) for opcode in range(256)]


class Cursor:
    """Buffered reading through a range of a source."""

    def __init__(self, source: Source, start: int, end: int) -> None:
        self.source = source
        self.end = end
        self._seek(start)

    def _seek(self, position: int) -> None:
        self._buffer = b""
        #: The buffer's offset in the source, and the position within the buffer.
        self._base = position
        self._at = 0
        self._read_size = _FIRST_READ

    @property
    def position(self) -> int:
        return self._base + self._at

    def need(self, length: int) -> None:
        """Raise unless so many bytes are left."""
        if length > self.end - self.position:
            raise CorruptCheckpointError(
                f"the pickle data is truncated: at byte {self.position} it needs {length} bytes, "
                f"and {self.end - self.position} are left"
            )

    def skip(self, length: int) -> None:
        self.need(length)
        self._seek(self.position + length)

    def take(self, length: int) -> bytes:
        if self._at + length > len(self._buffer):
            self._refill(length)
        self._at += length
        return self._buffer[self._at - length : self._at]

    def _refill(self, length: int) -> None:
        """Make the buffer start at the position, and hold at least so many bytes."""
        self.need(length)
        kept = self._buffer[self._at :]
        self._base = self.position
        self._at = 0
        wanted = min(max(length, self._read_size), self.end - self._base)
        self._buffer = kept + self.source.read(self._base + len(kept), wanted - len(kept))
        self._read_size = min(self._read_size * 8, _LONGEST_READ)

    def number(self, width: int, *, signed: bool = False) -> int:
        return int.from_bytes(self.take(width), "little", signed=signed)

    def line(self, memory: Budget) -> bytes:
        """Return the bytes up to the next newline, which is passed too."""
        parts = []
        while (newline := self._buffer.find(b"\n", self._at)) < 0:
            parts.append(self.take(len(self._buffer) - self._at))
            memory.spend(len(parts[-1]) * Cost.DECODED_BYTE)
            self._refill(1)
        memory.spend((newline - self._at) * Cost.DECODED_BYTE)
        parts.append(self.take(newline - self._at))
        self._at += 1
        return b"".join(parts)


class Arena:
    """What the pickles of one checkpoint have built.

    Attributes:
        effects: The calls whose results were popped.
        protocol: The highest that any has declared.
        longest_bytes: The length of the longest binary data.
    """

    def __init__(self, opcodes: Budget, memory: Budget) -> None:
        self.opcodes = opcodes
        self.memory = memory
        self.calls: list[Call] = []
        self.globals: list[Global] = []
        self.effects: list[Call] = []
        self.protocol = 0
        self.longest_bytes = 0

    def note_bytes(self, data: bytes) -> bytes:
        """Take note of binary data that is about to become a node, and return it."""
        self.longest_bytes = max(self.longest_bytes, len(data))
        return data

    def load(self, cursor: Cursor) -> Node:
        """Run one pickle, and leave the cursor after it."""
        return _Machine(self, cursor).run()


class _Machine:
    """The state of one running pickle."""

    def __init__(self, arena: Arena, cursor: Cursor) -> None:
        self.arena = arena
        self.cursor = cursor
        self.stack: list[Node] = []
        self.marks: list[int] = []
        self.memo: dict[int, Node] = {}

    def run(self) -> Node:
        take = self.cursor.take
        spend_opcodes = self.arena.opcodes.spend
        spend_memory = self.arena.memory.spend
        while True:
            opcode = take(1)
            spend_opcodes(1)
            spend_memory(_COSTS[opcode[0]])
            if (produce := _VALUES.get(opcode)) is not None:
                self.stack.append(produce(self))
            elif (act := _ACTIONS.get(opcode)) is not None:
                act(self)
            elif opcode == pickle.STOP:
                return self.pop()
            else:
                self.fail(f"unknown opcode 0x{opcode[0]:02x}")

    def fail(self, why: str) -> NoReturn:
        raise CorruptCheckpointError(
            f"the pickle is damaged before byte {self.cursor.position}: {why}"
        )

    # The stack and the memo

    def floor(self) -> int:
        """Return the latest mark, below which nothing may be popped."""
        return self.marks[-1] if self.marks else 0

    def top(self) -> Node:
        if len(self.stack) <= self.floor():
            self.fail("the stack is empty")
        return self.stack[-1]

    def pop(self) -> Node:
        self.top()
        return self.stack.pop()

    def pop_several(self, count: int) -> list[Node]:
        if len(self.stack) - count < self.floor():
            self.fail("the stack is empty")
        items = self.stack[-count:]
        del self.stack[-count:]
        return items

    def pop_marked(self) -> list[Node]:
        """Remove the latest mark, and return the values above it."""
        if not self.marks:
            self.fail("a mark is missing")
        mark = self.marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def discard(self) -> None:
        """Pop a value, or else a mark. A call is kept as an effect, since it would have run."""
        if len(self.stack) <= self.floor():
            self.pop_marked()
        elif type(node := self.stack.pop()) is Call:
            self.arena.effects.append(node)

    def memo_index(self) -> int:
        index = self.integer(self.line())
        if not 0 <= index < 1 << 63:
            self.fail("a memo index is out of range")
        return index

    def put(self, index: int) -> None:
        self.memo[index] = self.top()

    def get(self, index: int) -> Node:
        if index not in self.memo:
            self.fail(f"memo entry {index} was never stored")
        return self.memo[index]

    # Literals

    def counted(self, width: int) -> bytes:
        """Read a length of this many bytes, and return the bytes that it counts."""
        length = self.cursor.number(width)
        self.cursor.need(length)
        self.arena.memory.spend(length)
        return self.cursor.take(length)

    def binary(self, width: int) -> bytes:
        return self.arena.note_bytes(self.counted(width))

    def line(self) -> bytes:
        return self.cursor.line(self.arena.memory)

    def binary_integer(self, width: int) -> int:
        data = self.counted(width)
        self.arena.memory.spend(len(data) * Cost.DECODED_BYTE)
        return int.from_bytes(data, "little", signed=True)

    def integer(self, digits: bytes) -> int:
        if not _INTEGER.fullmatch(digits):
            self.fail("an integer is malformed")
        return int(digits)

    def integer_or_bool(self) -> int:
        line = self.line()
        return line == b"01" if line in (b"00", b"01") else self.integer(line)

    def real(self) -> float:
        line = self.line()
        if not _FLOAT.fullmatch(line):
            self.fail("a float is malformed")
        return float(line)

    def text(self, data: bytes, encoding: str = "utf-8") -> str:
        try:
            return data.decode(encoding, "surrogatepass")
        except UnicodeDecodeError:
            self.fail("a string is not valid text")

    def quoted(self) -> OldText:
        """Read a Python 2 string as protocol 0 saves it, in quotes and with escapes."""
        line = self.line()
        if len(line) < 2 or line[0] != line[-1] or line[0] not in b"'\"":
            self.fail("a string lacks its quotes")
        return OldText(self.arena.note_bytes(_ESCAPE.sub(self.unescape, line[1:-1])))

    def unescape(self, match: re.Match[bytes]) -> bytes:
        code = match[1]
        if code in (b"", b"x"):
            self.fail("a string has a broken escape")
        if code[0] == ord("x"):
            return bytes([int(code[1:], 16)])
        if code[0] in b"01234567":
            return bytes([int(code, 8) & 0xFF])
        return bytes([_ESCAPED[code[0]]]) if code[0] in _ESCAPED else match[0]

    # Containers

    def paired(self, entries: list[Node]) -> list[Node]:
        if len(entries) % 2:
            self.fail("a key has no value")
        return entries

    def append(self, items: list[Node]) -> None:
        target = self.top()
        if type(target) not in (list, Call):
            self.fail("items are appended to something that is not a list")
        (target if type(target) is list else target.items).extend(items)

    def set_items(self, entries: list[Node]) -> None:
        target = self.top()
        if type(target) not in (Dict, Call):
            self.fail("items are set on something that is not a mapping")
        target.entries.extend(self.paired(entries))

    def add(self, items: list[Node]) -> None:
        target = self.top()
        if type(target) is not Call and (type(target) is not Set or target.frozen):
            self.fail("members are added to something that is not a set")
        target.items.extend(items)

    # Globals and calls, all inert

    def named(self, module: Node, name: Node) -> Global:
        if type(module) is not str or type(name) is not str:
            self.fail("a global's name is not text")
        length = len((module + name).encode("utf-8", "surrogatepass"))
        if length > _LONGEST_GLOBAL:
            self.fail("a global's name is too long")
        self.arena.memory.spend(length)
        self.arena.globals.append(Global(module, name))
        return self.arena.globals[-1]

    def named_by_lines(self) -> Global:
        module = self.text(self.line())
        return self.named(module, self.text(self.line()))

    def extension(self, width: int) -> Global:
        """Return a stand-in for a global that is known only by its number in `copyreg`."""
        return self.named("copyreg", f"extension_{self.cursor.number(width)}")

    def call(self, opcode: int, function: Node, args: Node, keywords: Node = None) -> Call:
        if type(function) not in (Global, Call):
            self.fail("something that is not a class or a function is called")
        # TorchScript once passed an enum's value bare.
        call = self.record(Call(function, args if type(args) is tuple else (args,), opcode))
        if type(keywords) is Dict:
            self.arena.opcodes.spend(len(keywords.entries))
            self.arena.memory.spend(len(keywords.entries) * Cost.OPCODE)
            call.entries = keywords.entries.copy()
            call.keywords = len(keywords.entries)
        return call

    def record(self, call: Call) -> Call:
        self.arena.calls.append(call)
        return call

    def persistent(self, key: Node) -> Call:
        return self.record(Call(None, (key,), nodes.PERSISTENT))

    def instance(self) -> Call:
        items = self.pop_marked()
        return self.call(nodes.INST, items[0] if items else None, tuple(items[1:]))

    def build(self) -> None:
        state = self.pop()
        if type(self.top()) is not Call:
            self.fail("state is given to something that is not an object")
        self.top().states.append(state)

    def protocol(self) -> None:
        if (version := self.cursor.number(1)) > 5:
            raise UnsupportedError(f"pickle protocol {version} is unknown")
        self.arena.protocol = max(self.arena.protocol, version)

    def out_of_band(self) -> NoReturn:
        raise UnsupportedError("the pickle keeps its buffers out of band, so not in this file")


#: The opcodes that push one value, each with a function that returns it.
_VALUES: dict[bytes, Callable[[_Machine], Node]] = {
    pickle.NONE: lambda m: None,
    pickle.NEWTRUE: lambda m: True,
    pickle.NEWFALSE: lambda m: False,
    pickle.INT: _Machine.integer_or_bool,
    pickle.BININT: lambda m: m.cursor.number(4, signed=True),
    pickle.BININT1: lambda m: m.cursor.number(1),
    pickle.BININT2: lambda m: m.cursor.number(2),
    pickle.LONG: lambda m: m.integer(m.line().removesuffix(b"L")),
    pickle.LONG1: lambda m: m.binary_integer(1),
    pickle.LONG4: lambda m: m.binary_integer(4),
    pickle.FLOAT: _Machine.real,
    pickle.BINFLOAT: lambda m: struct.unpack(">d", m.cursor.take(8))[0],
    pickle.STRING: _Machine.quoted,
    pickle.BINSTRING: lambda m: OldText(m.binary(4)),
    pickle.SHORT_BINSTRING: lambda m: OldText(m.binary(1)),
    pickle.UNICODE: lambda m: m.text(m.line(), "raw-unicode-escape"),
    pickle.SHORT_BINUNICODE: lambda m: m.text(m.counted(1)),
    pickle.BINUNICODE: lambda m: m.text(m.counted(4)),
    pickle.BINUNICODE8: lambda m: m.text(m.counted(8)),
    pickle.SHORT_BINBYTES: lambda m: m.binary(1),
    pickle.BINBYTES: lambda m: m.binary(4),
    pickle.BINBYTES8: lambda m: m.binary(8),
    pickle.BYTEARRAY8: lambda m: bytearray(m.binary(8)),
    pickle.EMPTY_TUPLE: lambda m: (),
    pickle.TUPLE1: lambda m: tuple(m.pop_several(1)),
    pickle.TUPLE2: lambda m: tuple(m.pop_several(2)),
    pickle.TUPLE3: lambda m: tuple(m.pop_several(3)),
    pickle.TUPLE: lambda m: tuple(m.pop_marked()),
    pickle.EMPTY_LIST: lambda m: [],
    pickle.LIST: _Machine.pop_marked,
    pickle.EMPTY_DICT: lambda m: Dict([]),
    pickle.DICT: lambda m: Dict(m.paired(m.pop_marked())),
    pickle.EMPTY_SET: lambda m: Set([], frozen=False),
    pickle.FROZENSET: lambda m: Set(m.pop_marked(), frozen=True),
    pickle.DUP: _Machine.top,
    pickle.GET: lambda m: m.get(m.memo_index()),
    pickle.BINGET: lambda m: m.get(m.cursor.number(1)),
    pickle.LONG_BINGET: lambda m: m.get(m.cursor.number(4)),
    pickle.GLOBAL: _Machine.named_by_lines,
    pickle.STACK_GLOBAL: lambda m: m.named(*m.pop_several(2)),
    pickle.EXT1: lambda m: m.extension(1),
    pickle.EXT2: lambda m: m.extension(2),
    pickle.EXT4: lambda m: m.extension(4),
    pickle.REDUCE: lambda m: m.call(nodes.REDUCE, *m.pop_several(2)),
    pickle.NEWOBJ: lambda m: m.call(nodes.NEWOBJ, *m.pop_several(2)),
    pickle.NEWOBJ_EX: lambda m: m.call(nodes.NEWOBJ_EX, *m.pop_several(3)),
    pickle.INST: lambda m: m.call(nodes.INST, m.named_by_lines(), tuple(m.pop_marked())),
    pickle.OBJ: _Machine.instance,
    pickle.PERSID: lambda m: m.persistent(m.text(m.line())),
    pickle.BINPERSID: lambda m: m.persistent(m.pop()),
    pickle.NEXT_BUFFER: _Machine.out_of_band,
}

#: The opcodes that push nothing.
_ACTIONS: dict[bytes, Callable[[_Machine], object]] = {
    pickle.PROTO: _Machine.protocol,
    pickle.FRAME: lambda m: m.cursor.need(m.cursor.number(8)),
    pickle.MARK: lambda m: m.marks.append(len(m.stack)),
    pickle.POP: _Machine.discard,
    pickle.POP_MARK: _Machine.pop_marked,
    pickle.PUT: lambda m: m.put(m.memo_index()),
    pickle.BINPUT: lambda m: m.put(m.cursor.number(1)),
    pickle.LONG_BINPUT: lambda m: m.put(m.cursor.number(4)),
    pickle.MEMOIZE: lambda m: m.put(len(m.memo)),
    pickle.APPEND: lambda m: m.append(m.pop_several(1)),
    pickle.APPENDS: lambda m: m.append(m.pop_marked()),
    pickle.SETITEM: lambda m: m.set_items(m.pop_several(2)),
    pickle.SETITEMS: lambda m: m.set_items(m.pop_marked()),
    pickle.ADDITEMS: lambda m: m.add(m.pop_marked()),
    pickle.BUILD: _Machine.build,
    pickle.READONLY_BUFFER: _Machine.top,
}
