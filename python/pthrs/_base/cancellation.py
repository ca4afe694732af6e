"""Ending a thread's wait for a server, once nobody wants its result.

Ctrl-C reaches only the main thread. Any other that may wait long does so in short spells, and
calls `raise_if_cancelled` between them.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

#: The longest that a wait goes on without looking whether it is cancelled.
POLL_SECONDS = 0.05

_thread = threading.local()


class Cancelled(BaseException):
    """Nobody wants this result. It is no `Exception`, so that nothing takes it for a failure."""


def cancelling_events() -> tuple[threading.Event, ...]:
    """Return the events that cancel this thread's work, to pass on to a thread that helps it."""
    return getattr(_thread, "events", ())


@contextmanager
def cancelled_by(*events: threading.Event) -> Iterator[None]:
    """Have this thread's waits raise `Cancelled` once any of these events is set."""
    outer = cancelling_events()
    _thread.events = outer + events
    try:
        yield
    finally:
        _thread.events = outer


def raise_if_cancelled() -> None:
    """Raise `Cancelled` if this thread's work is no longer wanted."""
    for event in cancelling_events():
        if event.is_set():
            raise Cancelled


def sleep(seconds: float) -> None:
    """Wait for this long, unless the work is cancelled first."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        raise_if_cancelled()
        time.sleep(min(left, POLL_SECONDS))


@contextmanager
def holding(lock: threading.RLock) -> Iterator[None]:
    """Hold a lock, unless the work is cancelled while it waits for it."""
    while not lock.acquire(timeout=POLL_SECONDS):
        raise_if_cancelled()
    try:
        yield
    finally:
        lock.release()
