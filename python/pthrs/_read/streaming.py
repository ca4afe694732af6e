"""Doing work a round at a time, with the next round under way meanwhile."""

import itertools
import os
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Generic, TypeVar

from .._base.progress import Progress
from .._base.threads import Worker

T = TypeVar("T")


class Abandoned(Exception):
    """Nobody will take this round."""


class _Round(Generic[T]):
    """One round, on a thread that ends with it."""

    def __init__(
        self, run: Callable[[int, int, Progress], T], first: int, last: int, stop: threading.Event
    ) -> None:
        self._results: list[T] = []
        self._process, results = os.getpid(), self._results

        def check() -> None:
            if stop.is_set():
                raise Abandoned

        self.worker = Worker(
            lambda: results.append(run(first, last, Progress(None, 0, "", check))), "pthrs-stream"
        )

    def take(self) -> list[T]:
        if self._process != os.getpid():
            raise RuntimeError("a stream cannot go on after fork; start another in this process")
        self.worker.wait()
        return self._results


def read_ahead(
    run: Callable[[int, int, Progress], T],
    bounds: Sequence[int],
    stop: threading.Event | None = None,
) -> Generator[T, None, None]:
    """What `run` gives for each round. Close it when done. Setting `stop` abandons it."""
    ahead: _Round[T] | None = None
    stop = stop or threading.Event()
    try:
        for following in itertools.chain(itertools.pairwise(bounds), [None]):
            ready = ahead.take() if ahead else []
            ahead = _Round(run, *following, stop) if following else None
            if ahead:
                ahead.worker.start()
            if ready:
                yield ready.pop()
    finally:
        if ahead is not None:
            stop.set()
            ahead.worker.join()
