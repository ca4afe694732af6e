"""Writing pickles of classes that are not installed, in opcodes that `weights_only` accepts."""

import pickle
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple


class Name(NamedTuple):
    """A global."""

    module: str
    name: str


class Call(NamedTuple):
    function: Name
    args: tuple[Any, ...]


class Instance(NamedTuple):
    """An object made without calling `__init__`, and then given its state."""

    kind: Name
    state: Any


class Persistent(NamedTuple):
    identifier: tuple[Any, ...]


class Items(NamedTuple):
    """A dictionary whose keys need not be hashable here."""

    pairs: Iterable[tuple[Any, Any]]


def dumps(value: Any) -> bytes:
    """Protocol 2. The bytes depend on the value alone, not on which of its parts are shared."""
    pickler = _Pickler()
    pickler.put(value)
    return pickle.PROTO + b"\x02" + pickler.out + pickle.STOP


class _Pickler:
    def __init__(self) -> None:
        self.out = bytearray()
        self._memo: dict[str | Name, bytes] = {}

    def put(self, value: Any) -> None:
        out, kind = self.out, type(value)
        if kind is int:
            out += _integer(value)
        elif kind is Name or isinstance(value, str):
            self._put_once(value)
        elif kind is tuple:
            self._put_marked(value, pickle.TUPLE)
        elif kind is list:
            out += pickle.EMPTY_LIST
            self._put_marked(value, pickle.APPENDS)
        elif kind is dict or kind is Items:
            out += pickle.EMPTY_DICT
            pairs = value.items() if kind is dict else value.pairs
            self._put_marked((part for pair in pairs for part in pair), pickle.SETITEMS)
        elif kind is Call:
            self.put(value.function)
            self.put(value.args)
            out += pickle.REDUCE
        elif kind is Instance:
            self.put(value.kind)
            out += pickle.EMPTY_TUPLE + pickle.NEWOBJ
            self.put(value.state)
            out += pickle.BUILD
        elif kind is Persistent:
            self.put(value.identifier)
            out += pickle.BINPERSID
        elif kind is float:
            out += pickle.BINFLOAT + struct.pack(">d", value)
        elif kind is bool:
            out += pickle.NEWTRUE if value else pickle.NEWFALSE
        elif value is None:
            out += pickle.NONE
        else:
            raise TypeError(f"a {kind.__name__} cannot be pickled here")

    def _put_marked(self, items: Iterable[Any], opcode: bytes) -> None:
        self.out += pickle.MARK
        for item in items:
            self.put(item)
        self.out += opcode

    def _put_once(self, value: str | Name) -> None:
        if (slot := self._memo.get(value)) is not None:
            self.out += pickle.LONG_BINGET + slot
            return
        if isinstance(value, str):
            text = value.encode("utf-8", "surrogatepass")
            self.out += pickle.BINUNICODE + struct.pack("<I", len(text)) + text
        else:
            self.out += pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
        slot = self._memo[value] = struct.pack("<I", len(self._memo))
        self.out += pickle.LONG_BINPUT + slot


def _integer(value: int) -> bytes:
    """A size, which is never negative."""
    if value < 1 << 8:
        return pickle.BININT1 + bytes([value])
    if value < 1 << 31:
        return pickle.BININT + struct.pack("<i", value)
    return pickle.LONG1 + b"\x08" + struct.pack("<q", value)
