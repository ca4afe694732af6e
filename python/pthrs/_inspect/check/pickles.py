"""Finding the globals of one pickle, as far as any of Python's unpicklers would get with it.

The backends' pickle machines will not do: they refuse oddities that `pickle.load` accepts, and
whatever followed one would go unseen. Unpicklers differ in which numbers, memo indices and strings
they take, so this reader notes a malformed one and reads on.
"""

import codecs
import pickletools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ..._io import magic
from .common import NEVER_CALLED
from .containers import is_container, is_tar
from .opcodes import (
    LONGEST_ARGUMENT,
    Argument,
    DamagedPickle,
    OpcodeReader,
    decode_text,
    head_of,
)
from .spans import Budgets, Span
from .verdicts import COMPUTED, acts_on_import, is_listed_as_dangerous

_LONGEST_NAME = 1000
_SHORTEST_TAR = 512
_STEPS_PER_PICKLE = 32
_STEPS_PER_GLOBAL = 64
# Below this many bytes, following the stack costs less than preparing to skim.
_SKIM_FROM = 16 << 10
# torch's own protocol and the next. Later ones have frames, and name globals through the stack.
_SKIMMED_PROTOCOLS = (b"\x80\x02", b"\x80\x03")

_INTEGER = re.compile(rb"(?i)[\s+-]*([0-9][0-9a-fxo_]*L?\s*)?")
_FLOAT = re.compile(rb"(?i)[\s\d_.e+-]*+(inf|infinity|nan)?\s*")
_PLAUSIBLE_GLOBAL = re.compile(r"(?!copyreg\.extension_)[\w.<>-]+")

# The stack holds text as it is, these three marks, `_Class`, and `None` for any other value.
#: A global, or a value that one may have made, which could be anything.
_FOREIGN = object()
#: A tuple, list, dict or set that the pickle built.
_CONTAINER = object()
#: A value so malformed that it is more likely a line of text.
_MALFORMED = object()

_BYTES_OPCODES = ("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8")
#: The encoding of each kind of text. Below protocol 3, bytes are written as text too.
_TEXT_OPCODES = {
    "BINUNICODE": "utf-8",
    "SHORT_BINUNICODE": "utf-8",
    "BINUNICODE8": "utf-8",
    "BINSTRING": "latin-1",
    "SHORT_BINSTRING": "latin-1",
    "UNICODE": "raw-unicode-escape",
    "STRING": "unicode-escape",
}
_CONTAINER_OPCODES = frozenset(
    {"EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"}
    | {"EMPTY_LIST", "LIST", "EMPTY_DICT", "DICT", "EMPTY_SET", "FROZENSET"}
)
_CALL_OPCODES = ("REDUCE", "NEWOBJ", "NEWOBJ_EX", "OBJ")
_CHANGE_OPCODES = (
    "APPEND",
    "APPENDS",
    "SETITEM",
    "SETITEMS",
    "ADDITEMS",
    "BUILD",
    "READONLY_BUFFER",
)
_EXTENSION_OPCODES = ("EXT1", "EXT2", "EXT4")
#: The bytes that a pickle can start with: opcodes that need nothing on the stack, and `INST`, which
#: imports before it looks.
_FIRST_BYTES = bytes(ord(op.code) for op in pickletools.opcodes if not op.stack_before) + b"i"


class _Class(NamedTuple):
    """On the stack, a global in `NEVER_CALLED`. In all else it is as `_FOREIGN`."""

    name: str


class _StackEffect(NamedTuple):
    pops_to_mark: bool
    #: How many values it pops otherwise.
    pops: int
    pushes: bool


_EFFECTS = {
    opcode.name: _StackEffect(
        pops_to_mark=pickletools.markobject in opcode.stack_before,
        pops=len(opcode.stack_before),
        pushes=bool(opcode.stack_after),
    )
    for opcode in pickletools.opcodes
}


class Literal(NamedTuple):
    """Bytes or text in a pickle, which may be a file in its turn."""

    span: Span
    #: The encoding of text, whose characters are then the file's bytes. `None` for bytes.
    encoding: str | None
    #: Where it ends, counted from the start of the pickle.
    end: int


class PickleScan:
    """Reads one pickle, or data that may be one. Call `run` to fill in the attributes.

    Args:
        expected: Its name or its place suggests a pickle.
        follows_another: A pickle came before it, whose memo an unpickler may have kept.

    Attributes:
        globals: Each `module.name` met, in order.
        literals: The bytes and text that may hold another pickle.
        end: The position after the pickle, if it ends.
        damage: Why it does not end, or else its first malformed argument.
    """

    def __init__(
        self, span: Span, budgets: Budgets, *, expected: bool = False, follows_another: bool = False
    ) -> None:
        self._span = span
        self._budgets = budgets
        self._expected = expected
        self._follows_another = follows_another
        self._head = span.head(2)
        self._declares_protocol = self._head in magic.PICKLE_PROTOCOLS
        self._restart(skimming=False)

    def _restart(self, *, skimming: bool) -> None:
        """Go back to the first opcode, and forget all that was found."""
        strict_frames = self._expected or self._declares_protocol
        self.opcodes = OpcodeReader(
            self._span, self._budgets, skimming=skimming, strict_frames=strict_frames
        )
        self.globals: dict[str, None] = {}
        self.literals: list[Literal] = []
        self.end: int | None = None
        self.damage: str | None = None
        self._stack: list[Any] = []
        self._stacks_below_marks: list[list[Any]] = []
        self._memo: dict[int | bytes, Any] = {}
        self._memo_is_ambiguous = False
        self._module = ""
        #: For each class in `NEVER_CALLED`, the times that it was pushed and not taken by `NEWOBJ`.
        self._other_uses: Counter[str] = Counter()
        self._got_unknown_value = False
        # What has been done to foreign values, which tells a pickle from lines of text.
        self._called = False
        self._changed = False
        self._gave_arguments = False

    def run(self) -> None:
        """Read to the end or to the damage. After a `LimitError`, what was found remains."""
        if self._head[:1] not in _FIRST_BYTES:
            self.damage = "it is not a pickle"
            return
        self._budgets.spend_steps(_STEPS_PER_PICKLE)
        try:
            self._read()
        except DamagedPickle as error:
            self.damage = None
            self._note_damage(str(error))
        self.opcodes.charge()

    def is_pickle(self, *, binary: bool) -> bool:
        """Return whether this is a pickle, and not text or numbers that begin as one might.

        `binary` says that the data is known not to be text.
        """
        ended = self.end is not None
        if self._declares_protocol and (self._expected or ended):
            return True
        names = list(filter(_PLAUSIBLE_GLOBAL.fullmatch, self.globals))
        if not names:
            return self._expected and ended
        if self._declares_protocol or self._expected or binary:
            return True
        # Lines of words read as imports, and now and then as a call of one word with another. They
        # neither build arguments nor end as a pickle does.
        if self._gave_arguments or self.end == self._span.end or (ended and self._called):
            return True
        if any(map(acts_on_import, names)):
            return True
        used = self._called or self._changed or ended
        return used and any(map(is_listed_as_dangerous, names))

    def callable_classes(self) -> Collection[str]:
        """Return the classes in `NEVER_CALLED` that it may call, or hand to something that does."""
        if self._got_unknown_value:
            return NEVER_CALLED
        return [name for name, count in self._other_uses.items() if count]

    def _read(self) -> None:
        if self._head in _SKIMMED_PROTOCOLS:
            self._follow_stack(until=self._span.start + _SKIM_FROM)
            if self.end is not None:
                return
            self._restart(skimming=True)
            if self._skim():
                return
            self._restart(skimming=False)
        self._follow_stack(until=self._span.end)

    def _follow_stack(self, until: int) -> None:
        """Run opcodes to the end of the pickle, or to the first short one past a position."""
        opcodes = self.opcodes
        for name, argument in opcodes:
            _HANDLERS.get(name, PickleScan._on_other)(self, name, argument)
            if self.end is not None or (opcodes.position > until and type(argument) is not Span):
                return

    def _skim(self) -> bool:
        """Read to the end without keeping the stack. Return `False` if an opcode needs it."""
        for name, argument in self.opcodes:
            if name in ("STACK_GLOBAL", "FRAME"):
                return False
            if name == "STOP":
                self.end = self.opcodes.position
                break
            if name in ("GLOBAL", "INST"):
                self._on_global("GLOBAL", argument)
                if self._other_uses:
                    return False
            elif name in _SKIMMED_OPCODES:
                _HANDLERS[name](self, name, argument)
            self._stack.clear()
        return True

    def _note_damage(self, cause: str) -> None:
        if self.damage is None:
            offset = self.opcodes.position - self._span.start
            self.damage = f"the pickle is damaged after byte {offset}: {cause}"

    # The stack

    def _top(self) -> Any:
        if not self._stack:
            raise DamagedPickle("the stack is empty")
        return self._stack[-1]

    def _push(self, value: Any) -> None:
        """Push a value that may be a `_Class`."""
        if type(value) is _Class:
            self._other_uses[value.name] += 1
        self._stack.append(value)

    def _pop(self, count: int) -> list[Any]:
        first = len(self._stack) - count
        if first < 0:
            raise DamagedPickle("the stack is empty")
        values = self._stack[first:]
        del self._stack[first:]
        return values

    def _pop_to_mark(self) -> list[Any]:
        if not self._stacks_below_marks:
            raise DamagedPickle("a mark is missing")
        values = self._stack
        self._stack = self._stacks_below_marks.pop()
        return values

    def _on_other(self, name: str, argument: Argument) -> None:
        effect = _EFFECTS[name]
        if effect.pops_to_mark:
            self._pop_to_mark()
        elif effect.pops:
            self._pop(effect.pops)
        if effect.pushes:
            self._stack.append(_CONTAINER if name in _CONTAINER_OPCODES else None)

    def _on_mark(self, name: str, argument: Argument) -> None:
        self._stacks_below_marks.append(self._stack)
        self._stack = []

    def _on_pop(self, name: str, argument: Argument) -> None:
        if self._stack:
            self._stack.pop()
        else:
            self._pop_to_mark()

    def _on_duplicate(self, name: str, argument: Argument) -> None:
        self._push(self._top())

    def _on_stop(self, name: str, argument: Argument) -> None:
        self._top()
        self.end = self.opcodes.position

    def _on_change(self, name: str, argument: Argument) -> None:
        """Put items or a state into the value below them, which stays on the stack."""
        effect = _EFFECTS[name]
        given = self._pop_to_mark() if effect.pops_to_mark else self._pop(effect.pops - 1)
        if _is_foreign(self._top()):
            self._changed = True
            self._gave_arguments |= effect.pops_to_mark or _CONTAINER in given

    def _on_call(self, name: str, argument: Argument) -> None:
        effect = _EFFECTS[name]
        values = self._pop_to_mark() if effect.pops_to_mark else self._pop(effect.pops)
        if not (values and (_is_foreign(values[0]) or values[0] is _MALFORMED)):
            raise DamagedPickle("something that is not a class or a function is called")
        if name == "NEWOBJ" and type(values[0]) is _Class:
            self._other_uses[values[0].name] -= 1
        self._called = True
        # To Python's own unpickler, empty text is an empty list of arguments.
        self._gave_arguments |= effect.pops_to_mark or values[1] in (_CONTAINER, "")
        self._stack.append(_FOREIGN)

    def _on_persistent_id(self, name: str, argument: Argument) -> None:
        if name == "BINPERSID":
            self._pop(1)
        elif not head_of(argument).isascii():
            self._push_malformed("a persistent id is not ASCII")
            return
        self._stack.append(_FOREIGN)

    def _push_malformed(self, cause: str) -> None:
        self._note_damage(cause)
        self._stack.append(_MALFORMED)

    # The memo

    def _memo_key(self, name: str, argument: Argument) -> int | bytes:
        if name not in ("GET", "PUT"):
            return int.from_bytes(head_of(argument), "little")
        digits = head_of(argument).partition(b"\0")[0]
        if len(digits) == LONGEST_ARGUMENT and _INTEGER.fullmatch(digits):
            self.opcodes.misframed = True
        key = digits
        with suppress(ValueError):
            key = b"%d" % int(digits)
        # Unpicklers differ on which spellings are the same index.
        self._memo_is_ambiguous |= key != argument
        # Large numbers could be chosen to collide in the memo, as bytes cannot.
        if key.isdigit() and len(key) < 19:
            return int(key)
        self._budgets.memory.spend(len(key))
        self._note_damage("a memo index is malformed")
        return key

    def _on_put(self, name: str, argument: Argument) -> None:
        key = len(self._memo) if name == "MEMOIZE" else self._memo_key(name, argument)
        self._memo[key] = self._top()
        self.opcodes.uncharged_steps += 1

    def _on_get(self, name: str, argument: Argument) -> None:
        key = self._memo_key(name, argument)
        if key not in self._memo and not self._follows_another:
            raise DamagedPickle("a memo entry was never stored")
        if key in self._memo and not self._memo_is_ambiguous:
            self._push(self._memo[key])
        else:
            self._got_unknown_value = True
            self._stack.append(_FOREIGN)

    # Numbers, bytes and text

    def _on_number(self, name: str, argument: Argument) -> None:
        digits = head_of(argument).partition(b"\0")[0]
        syntax = _FLOAT if name == "FLOAT" else _INTEGER
        if len(digits) < LONGEST_ARGUMENT and not syntax.fullmatch(digits):
            self._push_malformed("a number is malformed")
        else:
            self._stack.append(None)

    def _on_bytes(self, name: str, argument: Argument) -> None:
        self._add_literal(argument, encoding=None)
        self._stack.append(None)

    def _on_text(self, name: str, argument: Argument) -> None:
        encoding = _TEXT_OPCODES[name]
        if name == "STRING":
            if not head_of(argument).startswith((b"'", b'"')):
                self._push_malformed("a string lacks its quotes")
                return
            argument = _without_quotes(argument)
        if isinstance(argument, Span):
            self._add_literal(argument, encoding)
            self._stack.append(_FOREIGN)
            return
        self._budgets.memory.spend(len(argument))
        text = decode_text(argument, encoding)
        if not (text.isascii() and text.isprintable()):
            self._add_literal(_as_bytes(text), encoding=None)
        self._stack.append(text)

    def _add_literal(self, content: Argument, encoding: str | None) -> None:
        if isinstance(content, bytes):
            if not _may_name_a_global(content):
                return
            self._budgets.memory.spend(len(content))
            content = Span.of_bytes(content)
        self._budgets.spend_steps(_STEPS_PER_PICKLE)
        self.literals.append(Literal(content, encoding, self.opcodes.position - self._span.start))

    # Globals

    def _add_global(self, name: str) -> Any:
        """Record a global, and return what stands for it on the stack."""
        if name not in self.globals:
            self._budgets.spend_steps(_STEPS_PER_GLOBAL + len(name))
            self.globals[name] = None
        return _Class(name) if name in NEVER_CALLED else _FOREIGN

    def _on_module(self, name: str, argument: Argument) -> None:
        self._module = head_of(argument).decode("utf-8", "replace")
        if not self._module or "\0" in self._module:
            self._module = ""
            self._note_damage("a module's name is malformed")

    def _on_global(self, name: str, argument: Argument) -> None:
        if not self._module:
            self._stack.append(_FOREIGN)
        else:
            attribute = head_of(argument).decode("utf-8", "replace")
            self._push(self._add_global(_full_name(self._module, attribute)))
        if name == "INST":  # which goes on to call it with the values above the mark
            self._pop_to_mark()
            self._called = True
            self._gave_arguments = True
            self._stack.append(_FOREIGN)

    def _on_stack_global(self, name: str, argument: Argument) -> None:
        parts = self._pop(2)
        if None in parts or _CONTAINER in parts:
            raise DamagedPickle("a global's name is not text")
        # No unpickler that has this opcode makes text of a malformed argument.
        if _MALFORMED in parts:
            self._stack.append(_FOREIGN)
        elif any(map(_is_foreign, parts)):
            self._push(self._add_global(COMPUTED))
        else:
            self._push(self._add_global(_full_name(module=parts[0], attribute=parts[1])))

    def _on_extension(self, name: str, argument: Argument) -> None:
        self._add_global(f"copyreg.extension_{int.from_bytes(head_of(argument), 'little')}")
        self._stack.append(_FOREIGN)


_HANDLERS: dict[str, Callable[[PickleScan, str, Argument], None]] = {
    **dict.fromkeys(_BYTES_OPCODES, PickleScan._on_bytes),
    **dict.fromkeys(_TEXT_OPCODES, PickleScan._on_text),
    **dict.fromkeys(_CALL_OPCODES, PickleScan._on_call),
    **dict.fromkeys(_CHANGE_OPCODES, PickleScan._on_change),
    **dict.fromkeys(_EXTENSION_OPCODES, PickleScan._on_extension),
    **dict.fromkeys(("INT", "LONG", "FLOAT"), PickleScan._on_number),
    **dict.fromkeys(("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"), PickleScan._on_put),
    **dict.fromkeys(("GET", "BINGET", "LONG_BINGET"), PickleScan._on_get),
    **dict.fromkeys(("PERSID", "BINPERSID"), PickleScan._on_persistent_id),
    **dict.fromkeys(("GLOBAL", "INST"), PickleScan._on_global),
    "MODULE": PickleScan._on_module,
    "STACK_GLOBAL": PickleScan._on_stack_global,
    "MARK": PickleScan._on_mark,
    "POP": PickleScan._on_pop,
    "DUP": PickleScan._on_duplicate,
    "STOP": PickleScan._on_stop,
}
#: Those whose handlers take nothing from the stack, and so can run while skimming.
_SKIMMED_OPCODES = frozenset({*_BYTES_OPCODES, *_TEXT_OPCODES, *_EXTENSION_OPCODES, "MODULE"})


def _is_foreign(value: Any) -> bool:
    return value is _FOREIGN or type(value) is _Class


def _full_name(module: str, attribute: str) -> str:
    """Return `module.attribute`, or `COMPUTED` if that is too long to keep whole."""
    if len(module) + len(attribute) >= _LONGEST_NAME:
        return COMPUTED
    return f"{module}.{attribute}"


def _without_quotes(argument: Argument) -> Argument:
    if isinstance(argument, Span):
        return argument.part(argument.start + 1, argument.end - 1)
    return argument[1:-1]


def _may_name_a_global(content: bytes) -> bool:
    """Return `False` if a glance shows that no pickle with a global is in these bytes."""
    # `GLOBAL` and `INST` need a newline, and 0x93 is `STACK_GLOBAL`.
    if content[:1] in _FIRST_BYTES and (b"\n" in content or b"\x93" in content):
        return True
    return len(content) >= _SHORTEST_TAR or is_container(content)


def literal_bytes(literal: Literal, budgets: Budgets) -> Span | None:
    """Return the bytes that a literal stands for.

    Return `None` for long text whose start shows that it is only data, as a large array's does.
    """
    span = literal.span
    if literal.encoding is None or literal.encoding == "latin-1":
        return span
    head = _as_bytes(decode_text(span.head(LONGEST_ARGUMENT), literal.encoding))
    if not (is_container(head) or is_tar(head)):
        scan = PickleScan(Span.of_bytes(head), budgets, expected=True)
        scan.run()
        may_continue = 0 < scan.opcodes.needed_end <= span.size
        if not (may_continue or scan.end or scan.globals or scan.opcodes.misframed):
            return None
    pieces = _decoded_pieces(span, literal.encoding, budgets)
    return Span.of_inflated(map(_as_bytes, pieces), budgets)


def _as_bytes(text: str) -> bytes:
    """Return the bytes that a pickle below protocol 3 writes as this text."""
    return text.encode("latin-1", "replace")


def _decoded_pieces(span: Span, encoding: str, budgets: Budgets) -> Iterator[str]:
    if encoding == "unicode-escape":  # which has no decoder that takes pieces
        budgets.memory.spend(span.size)
        yield decode_text(span.head(span.size), encoding)
        return
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    for _, block in span.blocks(budgets):
        yield decoder.decode(block)
