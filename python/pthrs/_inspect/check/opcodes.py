"""Cutting a pickle into its opcodes, by the sizes that `pickletools` gives.

`pickletools.genops` will not do: it stops at arguments that `pickle.load` accepts, holds each
argument whole, and ignores frames.
"""

import codecs
import pickletools
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

from .spans import Budgets, Span

#: An opcode's argument. One longer than `LONGEST_ARGUMENT` stays in its source, as a span.
Argument: TypeAlias = bytes | Span
LONGEST_ARGUMENT = 4 << 10

_FIRST_READ_BYTES = 512
_LARGEST_READ_BYTES = 256 << 10
_LONGEST_HEADER = 9  # an opcode and an eight-byte length
_SKIPPED_BYTES_PER_STEP = 8
_LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_NEVER_SKIPPED = ("STOP", "FRAME", "STACK_GLOBAL", "EXT1", "EXT2", "EXT4")
_ESCAPE = re.compile(rb"""(?s)\\(?:(?P<large>[4-7][0-7]{2})|[\n\\'"abfnrtvx0-7]|(?P<invalid>.))""")


class _Layout(NamedTuple):
    """How an opcode's argument is written."""

    name: str
    form: Literal["fixed", "counted", "line"]
    #: The bytes of a fixed argument, or of a counted one's length.
    width: int


def _layout(opcode: pickletools.OpcodeInfo) -> _Layout:
    size = opcode.arg.n if opcode.arg else 0
    if size in _LENGTH_WIDTHS:
        return _Layout(opcode.name, "counted", _LENGTH_WIDTHS[size])
    if size == pickletools.UP_TO_NEWLINE:
        return _Layout(opcode.name, "line", 0)
    return _Layout(opcode.name, "fixed", size)


_LAYOUTS = {ord(opcode.code): _layout(opcode) for opcode in pickletools.opcodes}


class DamagedPickle(Exception):
    """No unpickler would get past this point."""


@cache
def _skippable_opcodes() -> re.Pattern[bytes]:
    """Return a pattern for a run of opcodes that name no global and hold no pickle.

    Those are the ones of fixed size, and short printable text. Matching them is far faster than
    looping over them.
    """
    codes_by_width: dict[int, bytes] = defaultdict(bytes)
    for code, layout in _LAYOUTS.items():
        if layout.form == "fixed" and layout.name not in _NEVER_SKIPPED:
            codes_by_width[layout.width] += re.escape(bytes([code]))
    fixed = [b"[%b]%b" % (codes, b"." * width) for width, codes in sorted(codes_by_width.items())]
    texts = [b"%b\0\0\0[ -~]{%d}" % (re.escape(bytes([size])), size) for size in range(256)]
    return re.compile(b"(?:%b|X(?:%b)){0,1024}" % (b"|".join(fixed), b"|".join(texts)), re.DOTALL)


class OpcodeReader:
    """Yields each opcode's name and argument. The first line of `GLOBAL` or `INST` is `MODULE`.

    Args:
        skimming: Leave out the opcodes that can neither name a global nor hold a pickle.
        strict_frames: Heed a frame that runs past the end of the data. Otherwise it is ignored:
            an unpickler either stops at it or reads straight on, and in arbitrary bytes nearly
            every frame is such.

    Attributes:
        position: Where the last opcode ended.
        needed_end: If the data ran out, the position up to which it was needed. Otherwise 0.
        misframed: An opcode disagrees with its frame, so unpicklers differ on what follows.
        uncharged_steps: The steps taken since the last read, when they were last charged.
    """

    def __init__(
        self, span: Span, budgets: Budgets, *, skimming: bool, strict_frames: bool
    ) -> None:
        self._span = span
        self._budgets = budgets
        self._skimming = skimming
        self._strict_frames = strict_frames
        self.position = span.start
        self.needed_end = 0
        self.misframed = False
        self.uncharged_steps = 0

    def __iter__(self) -> Iterator[tuple[str, Argument]]:
        span = self._span
        skippable = _skippable_opcodes() if self._skimming else None
        # `buffer` holds the bytes from position `base`, and `offset` is the next opcode's in it.
        buffer = b""
        base = span.start
        offset = 0
        read_length = _FIRST_READ_BYTES
        frame_end = 0
        while True:
            if skippable and (run := skippable.match(buffer, offset)) and run.end() > offset:
                self.uncharged_steps += (run.end() - offset) // _SKIPPED_BYTES_PER_STEP
                offset = run.end()
            if offset + _LONGEST_HEADER > len(buffer) and base + len(buffer) < span.end:
                self.charge()
                base += offset
                offset = 0
                buffer = span.read(base, read_length)
                read_length = min(8 * read_length, _LARGEST_READ_BYTES)
            if offset >= len(buffer):
                raise self._truncated(base + offset + 1)
            layout = _LAYOUTS.get(buffer[offset])
            if layout is None:
                raise DamagedPickle(f"0x{buffer[offset]:02x} is no opcode")

            name, form, width = layout
            in_frame = base + offset < frame_end
            self.uncharged_steps += 1
            header = buffer[offset + 1 : offset + 1 + width]
            offset += 1 + width
            if in_frame and base + offset > frame_end:
                self.misframed = True
            if offset > len(buffer):
                raise self._truncated(base + offset)

            argument: Argument = header
            if form == "counted":
                size = int.from_bytes(header, "little")
                argument = self._argument(buffer, base, offset, size)
                offset += size
            elif form == "line":
                argument, offset = self._line(buffer, base, offset)
                if name in ("GLOBAL", "INST"):
                    yield "MODULE", argument
                    argument, offset = self._line(buffer, base, offset)
            self.position = base + offset

            if in_frame and (self.position > frame_end or name == "FRAME"):
                self.misframed = True
            if name == "FRAME":
                frame_end = self.position + int.from_bytes(header, "little")
                if frame_end > span.end and not self._strict_frames:
                    frame_end = 0
            elif name == "STOP" and self.position < min(frame_end, span.end):
                self.misframed = True
            yield name, argument

    def charge(self) -> None:
        """Charge the steps taken so far to the limits."""
        self._budgets.spend_steps(self.uncharged_steps)
        self.uncharged_steps = 0

    def _truncated(self, needed_end: int) -> DamagedPickle:
        self.needed_end = needed_end
        return DamagedPickle("it is truncated")

    def _argument(self, buffer: bytes, base: int, offset: int, size: int) -> Argument:
        """Return the `size` bytes at an offset in the buffer, which need not hold them all."""
        start = base + offset
        if start + size > self._span.end:
            raise self._truncated(start + size)
        if size > LONGEST_ARGUMENT:
            return self._span.part(start, start + size)
        if offset + size > len(buffer):
            return self._span.read(start, size)
        return buffer[offset : offset + size]

    def _line(self, buffer: bytes, base: int, offset: int) -> tuple[Argument, int]:
        """Return the line at an offset in the buffer, and the offset after its newline."""
        newline = buffer.find(b"\n", offset)
        if newline < 0:
            newline = self._next_newline(base + offset) - base
        return self._argument(buffer, base, offset, newline - offset), newline + 1

    def _next_newline(self, position: int) -> int:
        if position >= self._span.end:
            raise self._truncated(position + 1)
        for newline in self._span.part(position).find_all(b"\n", self._budgets):
            return newline
        # At the end of the data, Python's own unpickler takes the last byte for the newline.
        self.needed_end = self._span.end + 1
        return self._span.end - 1


def head_of(argument: Argument) -> bytes:
    """Return all of a short argument, or the start of a long one."""
    return argument if isinstance(argument, bytes) else argument.head(LONGEST_ARGUMENT)


def decode_text(data: bytes, encoding: str) -> str:
    """Decode a text argument as an unpickler would, but with no error and no warning."""
    if encoding != "unicode-escape":
        return data.decode(encoding, "replace")
    if b"\\" not in data:
        return data.decode("latin-1")
    respelt = _ESCAPE.sub(_respell_escape, data.rstrip(b"\\"))
    return codecs.escape_decode(respelt, "replace")[0].decode("latin-1")


def _respell_escape(escape: re.Match[bytes]) -> bytes:
    """Return the same escape in a form that Python decodes without a warning."""
    if escape["large"]:
        return b"\\%03o" % (int(escape["large"], 8) & 255)
    if escape["invalid"]:
        return b"\\" + escape[0]
    return escape[0]
