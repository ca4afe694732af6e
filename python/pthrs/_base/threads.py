"""Threads: how many a call may usefully run, and how it runs them.

No thread outlives its call, so there is no pool to shut down and nothing to mend after `fork`.
`concurrent.futures` would not do: it fails where no thread can be started, and is slow to import.
"""

import math
import mmap
import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, wraps
from itertools import count
from typing import ParamSpec, TypeVar

from .cancellation import cancelled_by, cancelling_events

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")

# Past this, memory bandwidth and the kernel's page allocator are the limit.
_MOST_THREADS = 16
# More address space than a thread's stack and first frames take.
_ROOM_PER_THREAD = 16 << 20
_SECONDS_BETWEEN_LOOKS = 0.05

_HAS_GIL: bool = getattr(sys, "_is_gil_enabled", lambda: True)()
_COUNTING = threading.RLock()
if not _HAS_GIL and hasattr(os, "register_at_fork"):
    # So that a child never inherits it from a thread that is gone.
    os.register_at_fork(
        before=_COUNTING.acquire,
        after_in_parent=_COUNTING.release,
        after_in_child=_COUNTING.release,
    )


def counting(method: Callable[P, T]) -> Callable[P, T]:
    """Make safe a method that adds to a count which threads share. With a GIL it already is."""
    if _HAS_GIL:
        return method

    @wraps(method)
    def locked(*args: P.args, **keywords: P.kwargs) -> T:
        with _COUNTING:
            return method(*args, **keywords)

    return locked


def default_threads() -> int:
    """Return the cores that this process may use, by its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, cgroup_quota("/") or _MOST_THREADS, _MOST_THREADS)


@cache
def cgroup_quota(filesystem_root: str) -> int | None:
    """Return the tightest CPU quota, in whole cores, of this process's cgroups and those above."""
    mount = os.path.join(filesystem_root, "sys/fs/cgroup")
    quotas = []
    for line in _text(os.path.join(filesystem_root, "proc/self/cgroup")).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        steps = [step for step in group.split("/") if step]
        for depth in range(len(steps) + 1):
            files = _quota_files(mount, controllers, steps[:depth])
            words = [word for file in files for word in _text(file).split()]
            # A group without a quota has "max" or -1 there.
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                quota, period = map(int, words)
                quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def _quota_files(mount: str, controllers: str, group: list[str]) -> list[str]:
    """Return the files that hold a cgroup's quota and its period. Version 2 has no controllers."""
    if not controllers:
        return [os.path.join(mount, *group, "cpu.max")]
    # The short name is a link, which may be missing.
    has_link = os.path.isdir(os.path.join(mount, "cpu"))
    folder = os.path.join(mount, "cpu" if has_link else controllers, *group)
    return [f"{folder}/cpu.cfs_quota_us", f"{folder}/cpu.cfs_period_us"]


def _text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


class Worker:
    """A function under way on a thread of its own, or done at once if no thread can be had."""

    def __init__(self, function: Callable[[], object], name: str) -> None:
        self._error: BaseException | None = None
        # An interrupted `Thread.join` takes its thread for finished, so waiting uses this.
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name)
        self._function = function
        self._cancel = threading.Event()
        # Whatever cancels the thread that made it cancels this one too.
        self._cancelling = (*cancelling_events(), self._cancel)

    def start(self) -> None:
        """Start it. This is a step of its own, so that a caller interrupted here can still join."""
        try:
            # A thread that has no memory to start in would be waited for for ever.
            mmap.mmap(-1, _ROOM_PER_THREAD).close()
            self._thread.start()
        except (OSError, RuntimeError):  # a limit, or the interpreter is shutting down
            self._run()

    def _run(self) -> None:
        try:
            with cancelled_by(*self._cancelling):
                self._function()
        except BaseException as error:
            self._error = error
        finally:
            del self._function  # which may refer to this worker's owner
            self._finished.set()

    def wait(self, seconds: float | None = None) -> bool:
        """Return whether it finished in time. If so, raise what the function raised, once."""
        if not self._finished.wait(seconds):
            return False
        try:
            if self._error is not None:
                raise self._error
        finally:
            self._error = None
        return True

    def join(self) -> None:
        """Cancel any wait of its for a server, wait for it to end, and forget any error."""
        self._cancel.set()
        if self._thread.ident not in (None, threading.get_ident()):
            self._thread.join()
        self._error = None


def run_on_threads(
    work: Callable[[], object],
    threads: int,
    name: str,
    stop: threading.Event,
    while_waiting: Callable[[], object] | None = None,
) -> None:
    """Call `work` on this thread and on `threads - 1` others, and wait until all have returned.

    Args:
        work: Takes tasks from a queue of the caller's, until none is left or `stop` is set.
        stop: Set here as soon as any thread raises or this one is interrupted, and at the end.
        while_waiting: Called every so often on this thread, once it has no task left.
    """

    def work_or_stop() -> None:
        try:
            work()
        except BaseException:
            stop.set()
            raise

    workers = [Worker(work_or_stop, name) for _ in range(threads - 1)]
    try:
        for worker in workers:
            worker.start()
        work()
        for worker in workers:
            while not worker.wait(_SECONDS_BETWEEN_LOOKS):
                if while_waiting:
                    while_waiting()
    finally:
        stop.set()
        for worker in workers:
            worker.join()


def parallel_map(
    function: Callable[[Item], T], items: Sequence[Item], threads: int, name: str
) -> list[T]:
    """Return `function` of each item, in order, or raise the error of the earliest that fails."""
    results: dict[int, T] = {}
    errors: dict[int, Exception] = {}
    positions = count()
    stop = threading.Event()

    def work() -> None:
        while not stop.is_set() and (position := next(positions)) < len(items):
            try:
                results[position] = function(items[position])
            except Exception as error:
                errors[position] = error
                stop.set()

    try:
        run_on_threads(work, min(threads, len(items)), name, stop)
        if errors:
            raise errors[min(errors)]
    finally:
        errors.clear()  # Their tracebacks refer to this frame.
    return [results[position] for position in range(len(items))]
