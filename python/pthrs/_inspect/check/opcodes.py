"""A pickle's opcodes, cut apart by the sizes that `pickletools` gives.

`pickletools.genops` will not do: it stops at arguments that `pickle.load` accepts, holds each
argument whole, and ignores frames.
"""

import codecs
import pickletools
import re
from collections.abc import Callable, Iterator
from functools import cache

from .spans import Span, Work

#: A longer argument stays in its source.
LONGEST_ARGUMENT = 4 << 10

_FIRST_READ, _LONGEST_READ = 512, 256 << 10
_LONGEST_HEADER = 9
_LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_FIXED, _COUNTED, _LINE = range(3)


def _layout(opcode: pickletools.OpcodeInfo) -> tuple[str, int, int]:
    size = opcode.arg.n if opcode.arg else 0
    if size in _LENGTH_WIDTHS:
        return opcode.name, _COUNTED, _LENGTH_WIDTHS[size]
    return (opcode.name, _FIXED, size) if size >= 0 else (opcode.name, _LINE, 0)


_LAYOUTS = {ord(opcode.code): _layout(opcode) for opcode in pickletools.opcodes}
_ESCAPE = re.compile(rb"""(?s)\\(?:([4-7][0-7]{2})|[\n\\'"abfnrtvx0-7]|(.))""")
_NOTABLE = ("STOP", "FRAME", "STACK_GLOBAL", "EXT1", "EXT2", "EXT4")


class Damage(Exception):
    """No unpickler would get past this point."""


@cache
def _dull_run() -> Callable[[bytes, int], re.Match[bytes] | None]:
    """Matches opcodes that name no global and hold no pickle, far faster than a loop can."""
    widths: dict[int, bytes] = {}
    for code, (name, form, width) in _LAYOUTS.items():
        if form == _FIXED and name not in _NOTABLE:
            widths[width] = widths.get(width, b"") + re.escape(bytes([code]))
    fixed = [b"[%b]%b" % (codes, b"." * width) for width, codes in sorted(widths.items())]
    texts = (b"%b\0\0\0[ -~]{%d}" % (re.escape(bytes([size])), size) for size in range(256))
    pattern = b"(?:%b|X(?:%b)){0,1024}" % (b"|".join(fixed), b"|".join(texts))
    return re.compile(pattern, re.DOTALL).match


class Opcodes:
    """Each opcode's name and argument. The first line of `GLOBAL` or `INST` comes as `MODULE`.

    Attributes:
        position: Where the last opcode ended.
        wanted: The position that was needed, if the data ended before it.
        misframed: An opcode disagrees with its frame, so unpicklers differ on what follows.
        unpaid: The steps since the last read, which are not yet charged.

    Unless `strict`, a frame that runs past the end is ignored. An unpickler either stops at it or
    reads straight on, and in arbitrary bytes nearly every frame is such.
    """

    def __init__(self, span: Span, work: Work, *, skimming: bool, strict: bool) -> None:
        self._span, self._work, self._skimming = span, work, skimming
        self.position, self.wanted, self.misframed = span.start, 0, False
        self.unpaid, self._strict = 0, strict

    def __iter__(self) -> Iterator[tuple[str, bytes | Span]]:
        span, work, skim = self._span, self._work, self._skimming and _dull_run()
        data, base, at, length, frame_end = b"", span.start, 0, _FIRST_READ, 0
        while True:
            if skim and (run := skim(data, at)) and run.end() > at:
                self.unpaid += (run.end() - at) // 8
                at = run.end()
            if at + _LONGEST_HEADER > len(data) and base + len(data) < span.end:
                work.step(self.unpaid)
                base, at, self.unpaid = base + at, 0, 0
                data, length = span.read(base, length), min(8 * length, _LONGEST_READ)
            if at >= len(data):
                raise self._truncated(base + at + 1)
            if (layout := _LAYOUTS.get(data[at])) is None:
                raise Damage(f"0x{data[at]:02x} is no opcode")
            name, form, width = layout
            framed = base + at < frame_end
            self.unpaid += 1
            argument: bytes | Span = data[at + 1 : at + 1 + width]
            at += 1 + width
            if framed and base + at > frame_end:
                self.misframed = True
            if at > len(data):
                raise self._truncated(base + at)
            if form == _COUNTED:
                size = int.from_bytes(data[at - width : at], "little")
                argument, at = self._argument(data, base, at, size), at + size
            elif form == _LINE:
                argument, at = self._line(data, base, at)
                if name in ("GLOBAL", "INST"):
                    yield "MODULE", argument
                    argument, at = self._line(data, base, at)
            self.position = base + at
            if framed and (self.position > frame_end or name == "FRAME"):
                self.misframed = True
            if name == "FRAME":
                frame_end = self.position + int.from_bytes(data[at - 8 : at], "little")
                if frame_end > span.end and not self._strict:
                    frame_end = 0
            elif name == "STOP" and self.position < min(frame_end, span.end):
                self.misframed = True
            yield name, argument

    def _truncated(self, wanted: int) -> Damage:
        self.wanted = wanted
        return Damage("it is truncated")

    def _argument(self, data: bytes, base: int, at: int, size: int) -> bytes | Span:
        start = base + at
        if start + size > self._span.end:
            raise self._truncated(start + size)
        if size > LONGEST_ARGUMENT:
            return self._span.part(start, start + size)
        return data[at : at + size] if at + size <= len(data) else self._span.read(start, size)

    def _line(self, data: bytes, base: int, at: int) -> tuple[bytes | Span, int]:
        if (stop := data.find(b"\n", at)) < 0:
            if base + at >= self._span.end:
                raise self._truncated(base + at + 1)
            # At the end of the data, Python's own unpickler takes the last byte for the newline.
            newlines = self._span.part(base + at).find_all(b"\n", self._work)
            if (stop := next(newlines, -1)) < 0:
                self.wanted, stop = self._span.end + 1, self._span.end - 1
            stop -= base
        return self._argument(data, base, at, stop - at), stop + 1


def start_of(argument: bytes | Span) -> bytes:
    if isinstance(argument, bytes):
        return argument
    return argument.read(argument.start, LONGEST_ARGUMENT)


def decoded(data: bytes, encoding: str) -> str:
    if encoding != "unicode-escape":
        return data.decode(encoding, "replace")
    if b"\\" not in data:
        return data.decode("latin-1")
    plain = _ESCAPE.sub(_unremarkable, data.rstrip(b"\\"))
    return codecs.escape_decode(plain, "replace")[0].decode("latin-1")


def _unremarkable(escape: re.Match[bytes]) -> bytes:
    """The same escape, in a form that Python decodes without a warning."""
    large, meaningless = escape.groups()
    return b"\\%03o" % (int(large, 8) & 255) if large else b"\\" * bool(meaningless) + escape[0]
