"""Tables, trees and JSON, in which text from a file is only ever text.

These are drawn without rich, which takes longer to import than `pthrs ls` takes to run.
"""

import math
import os
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from errno import EINVAL
from typing import Any, NamedTuple, TextIO

from .._base.errors import printable

_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33}
# One huge cell must not make every row huge.
_WIDEST_COLUMN = 100
_GAP = "  "
# Where the second column starts, if the first is on a line of its own.
_NARROW_INDENT = 6


class Report(NamedTuple):
    """A command's result, for programs and for people. Only one of the two is used."""

    data: Any
    lines: Iterable[str]
    #: Whether to exit with status 1.
    finding: bool = False
    #: A failure that is reported after the result.
    error: str | None = None


class Row(NamedTuple):
    """A line of a table. The note follows the last cell."""

    cells: Sequence[str]
    note: str = ""
    style: str = ""


class Branch(NamedTuple):
    """What goes before a child in a tree, and before each line of that child's own children."""

    head: str
    indent: str


class Screen:
    """What a stream can show: its width, colours and characters."""

    def __init__(self, stream: TextIO | None) -> None:
        self._encoding = getattr(stream, "encoding", None) or "utf-8"
        #: The columns of the terminal, or `None` for a pipe or a file.
        self.width: int | None = None
        self._colour = False
        if stream is not None and stream.isatty():
            try:
                self.width = os.get_terminal_size(stream.fileno()).columns or 80
            except OSError:
                self.width = 80
            # Windows' older console prints escapes as they are.
            capable = sys.platform != "win32" or "WT_SESSION" in os.environ
            unwanted = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
            self._colour = capable and not unwanted

    def safe(self, text: str) -> str:
        """Return the text, escaping all that would act on a terminal or cannot be encoded."""
        text = printable(text)
        if text.isascii():
            return text
        return text.encode(self._encoding, "backslashreplace").decode(self._encoding)

    def either(self, fancy: str, plain: str) -> str:
        """Return the first text if the stream can encode it, and otherwise the second."""
        return fancy if self.safe(fancy) == fancy else plain

    def line(self, text: str, style: str = "") -> str:
        return self._styled(self.safe(text), style)

    def paragraph(self, text: str, style: str = "") -> list[str]:
        """Return the lines of some prose, broken between words on a terminal."""
        text = self.safe(text)
        if self.width is None or len(text) <= self.width:
            return [self._styled(text, style)]
        import textwrap

        lines = textwrap.wrap(text, self.width, break_long_words=False, break_on_hyphens=False)
        return [self._styled(line, style) for line in lines]

    def branch(self, *, last: bool) -> Branch:
        """Return the lines that lead to a child in a tree, or to the last one."""
        if last:
            return Branch(head=self.either("└─ ", "`- "), indent="   ")
        return Branch(head=self.either("├─ ", "|- "), indent=self.either("│  ", "|  "))

    def table(self, header: Sequence[str], align: str, rows: Iterable[Row]) -> Iterator[str]:
        """Yield the lines of a table, with `<` or `>` in `align` for each column.

        Nothing is cut short. A pipe gets one line for each row. On a terminal that is too narrow,
        a long first cell or note moves to a line of its own, and the last columns wrap.
        """
        rows = [
            Row([self.safe(cell) for cell in row.cells], self.safe(row.note), row.style)
            for row in [Row(header, style="bold"), *rows]
        ]
        widths = self._column_widths(rows)
        for row in rows:
            yield from self._row_lines(row, align, widths)

    def _column_widths(self, rows: list[Row]) -> list[int]:
        columns = zip(*(row.cells for row in rows), strict=True)
        widths = [min(max(map(_width, column)), _WIDEST_COLUMN) for column in columns]
        if self.width is None:
            return widths
        room_for_first = self.width - sum(len(_GAP) + width for width in widths[1:])
        if room_for_first < widths[0]:
            fitting = sum(_width(row.cells[0]) <= room_for_first for row in rows)
            # If most first cells get their own line, the rest is easier to follow near the left.
            if 2 * fitting <= len(rows):
                room_for_first = min(room_for_first, _NARROW_INDENT)
            widths[0] = max(room_for_first, 0)
        return widths

    def _row_lines(self, row: Row, align: str, widths: list[int]) -> Iterator[str]:
        room = self.width or math.inf
        cells = list(map(_padded, row.cells, align, widths))
        line = cells[0]
        if self.width and _width(line) > widths[0]:
            yield self._styled(line, row.style)
            line = " " * widths[0]
        for cell in cells[1:]:
            if line.strip() and _width(line + _GAP + cell) > room:
                yield self._styled(line.rstrip(), row.style)
                line = ""
            line += _GAP + cell
        if row.note and _width(line + _GAP + row.note) <= room:
            yield self._styled(line, row.style) + _GAP + self._styled(row.note, "dim")
            return
        if line.strip():
            yield self._styled(line.rstrip(), row.style)
        if row.note:
            yield _GAP + self._styled(row.note, "dim")

    def _styled(self, text: str, style: str) -> str:
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if style and self._colour else text


def _width(text: str) -> int:
    """Return how many terminal cells printable text takes."""
    if text.isascii():
        return len(text)
    width = 0
    for character in text:
        is_combining = unicodedata.category(character) in ("Mn", "Me")
        if not is_combining:
            width += 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
    return width


def _padded(text: str, align: str, width: int) -> str:
    padding = " " * (width - _width(text))
    return text + padding if align == "<" else padding + text


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def size_text(nbytes: int) -> str:
    """Return three digits and a decimal unit, the kind that `--max-shard-size 5GB` takes."""
    for power, unit in enumerate(("B", "kB", "MB", "GB", "TB", "PB", "EB")):
        if nbytes < 999.5 * 1000**power:  # More would be rounded to four digits.
            return f"{nbytes / 1000**power:.3g} {unit}"
    return "over 999 EB"


def number_text(value: float | None) -> str:
    """Return an integer in full, or four digits of a float."""
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.4g}"


def _json_value(value: Any) -> Any:
    if isinstance(value, float) and math.isnan(value):
        return "NaN"
    if isinstance(value, float) and math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, complex):
        return {"real": _json_value(value.real), "imag": _json_value(value.imag)}
    if isinstance(value, dict):
        return {key: _json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    return value


def as_json(data: Any) -> str:
    """Return one line of ASCII. JSON has no NaN or infinities, so those become strings."""
    import json

    return json.dumps(_json_value(data), allow_nan=False)


def emit(stream: TextIO | None, lines: Iterable[str]) -> None:
    """Write lines, stopping quietly if their reader has gone."""
    if stream is None:
        return
    try:
        for line in lines:
            stream.write(line + "\n")
        stream.flush()
    except OSError as error:
        # Python flushes again as it exits, and would complain of what is left in the buffer.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        # Windows reports a closed pipe as EINVAL.
        closed = isinstance(error, BrokenPipeError) or (os.name == "nt" and error.errno == EINVAL)
        if not closed and stream is not sys.stderr:
            raise
