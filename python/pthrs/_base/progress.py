"""Reporting how much of a call is done."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Self, TypeAlias

from .extras import require

Callback: TypeAlias = Callable[[int, int], object]
ProgressOption: TypeAlias = bool | Callback | None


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
        self._total, self._title, self._check = total, title, check
        self._callback: Callback | None = option if callable(option) else None
        self._stack = ExitStack() if option is True else nullcontext()
        self._done = self._reported = 0

    def __enter__(self) -> Self:
        if isinstance(self._stack, ExitStack):
            self._callback = _bar(self._stack, self._title)
        if self._callback:
            self._callback(0, self._total)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._stack:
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
        self._done += nbytes
        self._report(self._done)

    def partial(self, nbytes: int) -> Callable[[float], None] | None:
        """A reporter for the fraction done of the next `nbytes`, if anyone is listening."""
        if self._callback is None and self._check is None:
            return None
        return lambda fraction: self._report(self._done + int(fraction * nbytes))


def _bar(stack: ExitStack, title: str) -> Callback:
    """rich's bar where that is installed, else a line of text. Both only on a terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        return lambda done, total: None
    try:
        rich = require("rich.progress", extra="cli", purpose="a progress bar")
    except ModuleNotFoundError:
        stack.callback(lambda: print("\r\x1b[K", end="", file=sys.stderr, flush=True))

        def draw(done: int, total: int) -> None:
            filled = 20 * done // max(total, 1)
            line = f"\r{title} [{'#' * filled:<20}] {100 * done // max(total, 1):3}%"
            print(line, end="", file=sys.stderr, flush=True)

        return draw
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
