"""Doing work a round at a time, with the next round under way meanwhile."""

import os
from collections.abc import Callable, Generator, Sequence
from functools import partial
from itertools import chain, pairwise
from threading import Event
from typing import TypeVar

from .._base.progress import Progress
from .._base.threads import Worker

T = TypeVar("T")


class Abandoned(Exception):
    """Nobody will take this round."""


def read_ahead(
    run: Callable[[int, int, Progress], T], bounds: Sequence[int], stop: Event | None = None
) -> Generator[T, None, None]:
    """What `run` gives for each round. Close it when done. Setting `stop` abandons it."""
    process, stopped, ahead, done = os.getpid(), stop or Event(), None, list[T]()

    def check() -> None:
        if stopped.is_set():
            raise Abandoned

    def work(first: int, last: int) -> None:
        done.append(run(first, last, Progress(None, 0, "", check)))

    try:
        for following in chain(pairwise(bounds), [None]):
            if process != os.getpid():
                raise RuntimeError("a stream cannot go on after fork; start another in the child")
            ready: list[T] = [done.pop()] if ahead and ahead.wait() else []
            if ahead := following and Worker(partial(work, *following), "pthrs-stream"):
                ahead.start()
            if ready:
                yield ready.pop()
    finally:
        if ahead:
            stopped.set()
            ahead.join()
