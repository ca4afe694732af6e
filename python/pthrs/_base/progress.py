"""Reporting how much of a call is done."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Self, TypeAlias

from .extras import require

Callback: TypeAlias = Callable[[int, int], object]
ProgressOption: TypeAlias = bool | Callback | None

_BAR_WIDTH = 20
_ERASE_LINE = "\r\x1b[K"


class Progress:
    """A context that passes on a count of bytes which only rises, and ends at the total.

    `check` is called whenever the work reports, and stops it by raising.
    """

    def __init__(
        self,
        option: ProgressOption,
        total: int,
        title: str,
        check: Callable[[], None] | None = None,
    ) -> None:
        self._total = total
        self._title = title
        self._check = check
        self._callback: Callback | None = option if callable(option) else None
        #: Takes the bar down at the end, if there is to be one.
        self._bar = ExitStack() if option is True else None
        self._done = 0
        self._reported = 0

    def __enter__(self) -> Self:
        if self._bar is not None:
            self._callback = _show_bar(self._bar, self._title)
        if self._callback:
            self._callback(0, self._total)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._bar or nullcontext():
            if kind is None:
                self._report(self._total)

    def _report(self, done: int) -> None:
        if self._check:
            self._check()
        done = min(done, self._total)
        if self._callback and done > self._reported:
            self._reported = done
            self._callback(done, self._total)

    def advance(self, nbytes: int) -> None:
        """Report that this many more bytes are done."""
        self._done += nbytes
        self._report(self._done)

    def partial(self, nbytes: int) -> Callable[[float], None] | None:
        """Return a reporter for the fraction done of the next `nbytes`, if anyone is listening."""
        if self._callback is None and self._check is None:
            return None
        return lambda fraction: self._report(self._done + int(fraction * nbytes))


def _show_bar(stack: ExitStack, title: str) -> Callback:
    """Show a bar until `stack` closes, and return what moves it. Only a terminal gets one."""
    if sys.stderr is None or not sys.stderr.isatty():
        return lambda done, total: None
    try:
        return _rich_bar(stack, title)
    except ModuleNotFoundError:
        return _text_bar(stack, title)


def _text_bar(stack: ExitStack, title: str) -> Callback:
    def draw(done: int, total: int) -> None:
        percent = 100 * done // max(total, 1)
        bar = "#" * (percent * _BAR_WIDTH // 100)
        print(f"\r{title} [{bar:<{_BAR_WIDTH}}] {percent:3}%", end="", file=sys.stderr, flush=True)

    stack.callback(lambda: print(_ERASE_LINE, end="", file=sys.stderr, flush=True))
    return draw


def _rich_bar(stack: ExitStack, title: str) -> Callback:
    rich = require("rich.progress", extra="cli", purpose="a progress bar")
    from rich.console import Console

    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.DownloadColumn(),
        rich.TransferSpeedColumn(),
    )
    console = Console(stderr=True)
    bar = rich.Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = stack.enter_context(bar).add_task(title)
    return lambda done, total: bar.update(task, completed=done, total=total)
