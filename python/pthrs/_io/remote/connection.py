"""fsspec's objects, kept safe across `fork` and from other threads."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from ..._base.extras import require
from .lanes import check_wanted, dropping
from .urls import guarded

# A child that collected its parent's session would unregister sockets from the selector that the
# two processes share, and the parent's next request would hang. So a child keeps them for good.
_in_use: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_inherited: list[list[Any]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _inherited.append([ref() for ref in _in_use.valuerefs()]),
        after_in_parent=lambda: _inherited and _inherited.pop(),
    )

# A lock for each process: one inherited through fork may be held by a thread that is gone.
_locks: dict[int, threading.RLock] = {}

_POLL_SECONDS = 0.05


def fsspec(module: str = "") -> Any:
    return require(f"fsspec.{module}".rstrip("."), extra="remote", purpose="reading a URL")


def awaited(loop: Any, coroutine: Callable[[], Any]) -> Any:
    """Its result, from fsspec's event loop. A lane stops waiting once that is not wanted."""
    if dropping() is None or loop is None:
        return fsspec("asyn").sync(loop, coroutine)
    future = asyncio.run_coroutine_threadsafe(coroutine(), loop)
    try:
        while not wait([future], _POLL_SECONDS).done:
            check_wanted()
        return future.result()
    finally:
        future.cancel()


def turn() -> threading.RLock:
    """The lock for every file system that is not known to be safe for threads.

    It is one for all, since fsspec shares instances, and even open files, between URLs.
    """
    return _locks.setdefault(os.getpid(), threading.RLock())


class Connection:
    """A file system, made anew in each process since fsspec's do not survive a fork."""

    def __init__(self, url: str, connect: Callable[[], Any]) -> None:
        self._url, self._connect = url, connect
        self._by_process: dict[int, Any] = {}

    def __call__(self) -> Any:
        process = os.getpid()
        if (system := self._by_process.get(process)) is None:
            loops = fsspec("asyn")
            # Older releases leave a child with the parent's event loop, which nothing runs.
            if loops.iothread[0] is not None and not loops.iothread[0].is_alive():
                loops.reset_lock()
            system = self._by_process.setdefault(process, guarded(self._url, self._connect))
            _in_use[id(system)] = system
        return system

    def drop(self) -> None:
        """Connect again for the next use."""
        self._by_process.pop(os.getpid(), None)
