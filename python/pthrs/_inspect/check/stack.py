"""What each opcode does to an unpickler's stack, of whose values only the text is followed.

Unpicklers differ in which numbers, memo indices and strings they take, so it stops at none.
"""

import pickletools
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from . import signatures
from .opcodes import LONGEST_ARGUMENT, Damage, Opcodes, decoded, start_of
from .spans import Span, Work, of_bytes
from .verdicts import COMPUTED

_LONGEST_NAME = 1000
_SHORTEST_TAR = 512
STEPS_FOR_A_PICKLE, _STEPS_FOR_A_GLOBAL = 32, 64
# A value that a global made or may have made, and so could be anything.
_FOREIGN = object()
# A value so malformed that it is more likely a line of text.
_DOUBTFUL = object()
# A tuple, list, dict or set that the pickle built.
_CONTAINER = object()
_NUMBER = re.compile(rb"(?i)[\s+-]*([0-9][0-9a-fxo_]*L?\s*)?")
_FLOAT = re.compile(rb"(?i)[\s\d_.e+-]*+(inf|infinity|nan)?\s*")

_BYTES = ("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8")
#: How each kind of text is encoded. Below protocol 3, bytes are written as text too.
_TEXT = {
    **dict.fromkeys(("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"), "utf-8"),
    **dict.fromkeys(("BINSTRING", "SHORT_BINSTRING"), "latin-1"),
    "UNICODE": "raw-unicode-escape",
    "STRING": "unicode-escape",
}
_CONTAINERS = (
    *("EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"),
    *("EMPTY_LIST", "LIST", "EMPTY_DICT", "DICT", "EMPTY_SET", "FROZENSET"),
)
_CALLS = ("REDUCE", "NEWOBJ", "NEWOBJ_EX", "OBJ")
_CHANGES = ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD", "READONLY_BUFFER")
# Whether each takes all down to a mark, how many values otherwise, and whether it gives one.
_EFFECTS = {
    op.name: (pickletools.markobject in op.stack_before, len(op.stack_before), bool(op.stack_after))
    for op in pickletools.opcodes
}
OPENERS = bytes(ord(op.code) for op in pickletools.opcodes if not op.stack_before) + b"i"


class Literal(NamedTuple):
    """Bytes or text in a pickle, which may be a file in its turn."""

    content: Span
    #: Of text, whose characters are then the bytes.
    encoding: str | None
    end: int


class Stack:
    """One pass over a pickle's opcodes, with the globals and literals that it has met.

    Attributes:
        end: The position after the pickle, once it has ended.
        damage: The first malformed argument.
        called, changed: Something that a global made has been called, or changed.
        gave_arguments: It was given arguments or a state that the pickle built for it.
    """

    def __init__(self, span: Span, work: Work, opcodes: Opcodes, *, follows: bool) -> None:
        self._span, self._work, self.opcodes, self._follows = span, work, opcodes, follows
        self.end: int | None = None
        self.damage: str | None = None
        self.globals: dict[str, None] = {}
        self.literals: list[Literal] = []
        self._stack: list[Any] = []
        self._below: list[list[Any]] = []
        self._memo: dict[int | bytes, Any] = {}
        self._module = ""
        self.called = self.changed = self.gave_arguments = self._odd_memo = False

    def note(self, damage: str) -> None:
        after = self.opcodes.position - self._span.start
        self.damage = self.damage or f"the pickle is damaged after byte {after}: {damage}"

    def follow(self, until: int) -> None:
        """Go on to the end, or to the first short opcode past a position."""
        opcodes = self.opcodes
        for name, argument in opcodes:
            _HANDLERS.get(name, Stack._plain)(self, name, argument)
            if self.end is not None or (opcodes.position > until and type(argument) is not Span):
                return

    def skim(self) -> bool:
        """Go to the end without the stack. False on meeting an opcode that needs it."""
        for name, argument in self.opcodes:
            if name in ("STACK_GLOBAL", "FRAME"):
                return False
            if name == "STOP":
                self.end = self.opcodes.position
                break
            if name in _BYTES or name in _TEXT or name in ("MODULE", "EXT1", "EXT2", "EXT4"):
                _HANDLERS[name](self, name, argument)
            elif name in ("GLOBAL", "INST"):
                self._global("GLOBAL", argument)
            self._stack.clear()
        return True

    # The stack

    def _take(self, count: int) -> list[Any]:
        if count > len(self._stack):
            raise Damage("the stack is empty")
        taken = self._stack[len(self._stack) - count :]
        del self._stack[len(self._stack) - count :]
        return taken

    def _top(self) -> Any:
        if not self._stack:
            raise Damage("the stack is empty")
        return self._stack[-1]

    def _take_marked(self) -> list[Any]:
        if not self._below:
            raise Damage("a mark is missing")
        taken, self._stack = self._stack, self._below.pop()
        return taken

    def _plain(self, name: str, _: Any) -> None:
        marked, count, gives = _EFFECTS[name]
        if count:
            self._take_marked() if marked else self._take(count)
        if gives:
            self._stack.append(_CONTAINER if name in _CONTAINERS else None)

    def _mark(self, name: str, _: Any) -> None:
        self._below.append(self._stack)
        self._stack = []

    def _pop(self, name: str, _: Any) -> None:
        self._stack.pop() if self._stack else self._take_marked()

    def _duplicate(self, name: str, _: Any) -> None:
        self._stack.append(self._top())

    def _stop(self, name: str, _: Any) -> None:
        self._top()
        self.end = self.opcodes.position

    def _change(self, name: str, _: Any) -> None:
        marked, count, _ = _EFFECTS[name]
        taken = self._take_marked() if marked else self._take(count - 1)
        if self._top() is _FOREIGN:
            self.changed = True
            self.gave_arguments |= marked or _CONTAINER in taken

    def _call(self, name: str, _: Any) -> None:
        marked, count, _ = _EFFECTS[name]
        taken = self._take_marked() if marked else self._take(count)
        if taken[:1] not in ([_FOREIGN], [_DOUBTFUL]):
            raise Damage("something that is not a class or a function is called")
        self.called = True
        # To Python's own unpickler, empty text is an empty list of arguments.
        self.gave_arguments |= marked or taken[1] is _CONTAINER or taken[1] == ""
        self._stack.append(_FOREIGN)

    def _persistent(self, name: str, argument: bytes | Span) -> None:
        if name == "BINPERSID":
            self._take(1)
        elif not start_of(argument).isascii():
            self.note("a persistent id is not ASCII")
            self._stack.append(_DOUBTFUL)
            return
        self._stack.append(_FOREIGN)

    # The memo

    def _index(self, name: str, argument: Any) -> int | bytes:
        if name not in ("GET", "PUT"):
            return int.from_bytes(argument, "little")
        digits = start_of(argument).partition(b"\0")[0]
        if len(digits) == LONGEST_ARGUMENT and _NUMBER.fullmatch(digits):
            self.opcodes.misframed = True
        key = digits
        with suppress(ValueError):
            key = b"%d" % int(digits)
        # Unpicklers differ on which spellings are the same index.
        self._odd_memo |= key != argument
        # Large numbers could be chosen to collide in the memo, as bytes cannot.
        if key.isdigit() and len(key) < 19:
            return int(key)
        self._work.memory.spend(len(key))
        self.note("a memo index is malformed")
        return key

    def _put(self, name: str, argument: Any) -> None:
        index = len(self._memo) if name == "MEMOIZE" else self._index(name, argument)
        self._memo[index] = self._top()
        self.opcodes.unpaid += 1

    def _get(self, name: str, argument: Any) -> None:
        # One unpickler keeps its memo from a pickle to the next.
        if (index := self._index(name, argument)) not in self._memo and not self._follows:
            raise Damage("a memo entry was never stored")
        self._stack.append(_FOREIGN if self._odd_memo else self._memo.get(index, _FOREIGN))

    # Literals

    def _number(self, name: str, argument: bytes | Span) -> None:
        digits = start_of(argument).partition(b"\0")[0]
        shape = _FLOAT if name == "FLOAT" else _NUMBER
        if malformed := len(digits) < LONGEST_ARGUMENT and not shape.fullmatch(digits):
            self.note("a number is malformed")
        self._stack.append(_DOUBTFUL if malformed else None)

    def _bytes(self, name: str, argument: bytes | Span) -> None:
        self._keep(argument, None)
        self._stack.append(None)

    def _text(self, name: str, argument: bytes | Span) -> None:
        encoding = _TEXT[name]
        if name == "STRING":
            if start_of(argument)[:1] not in (b"'", b'"'):
                self.note("a string lacks its quotes")
                self._stack.append(_DOUBTFUL)
                return
            if isinstance(argument, Span):
                argument = argument.part(argument.start + 1, argument.end - 1)
            else:
                argument = argument[1:-1]
        if isinstance(argument, Span):
            self._keep(argument, encoding)
            self._stack.append(_FOREIGN)
            return
        self._work.memory.spend(len(argument))
        text = decoded(argument, encoding)
        if not (text.isascii() and text.isprintable()):
            self._keep(text.encode("latin-1", "replace"), None)
        self._stack.append(text)

    def _keep(self, content: bytes | Span, encoding: str | None) -> None:
        """Note a literal, unless it is plain at a glance that no global is in it."""
        if isinstance(content, bytes):
            pickled = content[:1] in OPENERS and (b"\n" in content or b"\x93" in content)
            if not (pickled or len(content) >= _SHORTEST_TAR or signatures.is_container(content)):
                return
            self._work.memory.spend(len(content))
            content = of_bytes(content)
        self._work.step(STEPS_FOR_A_PICKLE)
        self.literals.append(Literal(content, encoding, self.opcodes.position - self._span.start))

    # Globals

    def _name(self, name: str) -> None:
        if (name := name[:_LONGEST_NAME]) not in self.globals:
            self._work.step(_STEPS_FOR_A_GLOBAL + len(name))
            self.globals[name] = None

    def _first_line(self, name: str, argument: bytes | Span) -> None:
        self._module = start_of(argument).decode("utf-8", "replace")
        if not self._module or "\0" in self._module:
            self._module = ""
            self.note("a module's name is malformed")

    def _global(self, name: str, argument: bytes | Span) -> None:
        if self._module:
            self._name(_joined(self._module, start_of(argument).decode("utf-8", "replace")))
        if name == "INST":
            self._take_marked()
            self.called = self.gave_arguments = True
        self._stack.append(_FOREIGN)

    def _stack_global(self, name: str, _: Any) -> None:
        parts = self._take(2)
        if None in parts or _CONTAINER in parts:
            raise Damage("a global's name is not text")
        # No unpickler that has this opcode makes text of a malformed argument.
        if _DOUBTFUL not in parts:
            self._name(COMPUTED if _FOREIGN in parts else _joined(*parts))
        self._stack.append(_FOREIGN)

    def _extension(self, name: str, argument: Any) -> None:
        self._name(f"copyreg.extension_{int.from_bytes(argument, 'little')}")
        self._stack.append(_FOREIGN)


def _joined(module: str, name: str) -> str:
    """The end of a name that is too long to keep could be anything."""
    return COMPUTED if len(module) + len(name) >= _LONGEST_NAME else f"{module}.{name}"


_HANDLERS: dict[str, Callable[[Stack, str, Any], None]] = {
    **dict.fromkeys(_BYTES, Stack._bytes),
    **dict.fromkeys(_TEXT, Stack._text),
    **dict.fromkeys(_CALLS, Stack._call),
    **dict.fromkeys(_CHANGES, Stack._change),
    **dict.fromkeys(("INT", "LONG", "FLOAT"), Stack._number),
    **dict.fromkeys(("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"), Stack._put),
    **dict.fromkeys(("GET", "BINGET", "LONG_BINGET"), Stack._get),
    **dict.fromkeys(("PERSID", "BINPERSID"), Stack._persistent),
    **dict.fromkeys(("EXT1", "EXT2", "EXT4"), Stack._extension),
    **dict.fromkeys(("GLOBAL", "INST"), Stack._global),
    "MODULE": Stack._first_line,
    "STACK_GLOBAL": Stack._stack_global,
    "MARK": Stack._mark,
    "POP": Stack._pop,
    "DUP": Stack._duplicate,
    "STOP": Stack._stop,
}
