"""How many threads a call may usefully run, threads that end with it, and counts they share."""

import math
import mmap
import os
import sys
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# Past this, memory bandwidth and the kernel's page allocator are the limit.
_MOST_THREADS = 16
# More address space than a thread's stack and first frames take.
_ROOM_PER_THREAD = 16 << 20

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
    """For a method that adds to a count which threads share. The GIL keeps `+=` whole for free."""
    if _HAS_GIL:
        return method

    @wraps(method)
    def in_turn(*args: P.args, **keywords: P.kwargs) -> T:
        with _COUNTING:
            return method(*args, **keywords)

    return in_turn


def default_threads() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, cgroup_quota("/") or _MOST_THREADS, _MOST_THREADS)


@cache
def cgroup_quota(filesystem_root: str) -> int | None:
    """The tightest CPU quota, in whole cores, of this process's cgroups and their ancestors."""
    mount = os.path.join(filesystem_root, "sys/fs/cgroup")
    quotas = []
    for line in _text(os.path.join(filesystem_root, "proc/self/cgroup")).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        steps = [step for step in group.split("/") if step]
        for depth in range(len(steps) + 1):
            if controllers:  # cgroup v1, whose short name is a link that may be missing
                linked = os.path.isdir(os.path.join(mount, "cpu"))
                folder = os.path.join(mount, "cpu" if linked else controllers, *steps[:depth])
                files = [f"{folder}/cpu.cfs_quota_us", f"{folder}/cpu.cfs_period_us"]
            else:
                files = [os.path.join(mount, *steps[:depth], "cpu.max")]
            words = [word for file in files for word in _text(file).split()]
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min(quotas, default=None)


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

    def start(self) -> None:
        """Apart from making it, so that a caller interrupted here can still stop and join it."""
        try:
            # A thread that has no memory to start in would be waited for for ever.
            mmap.mmap(-1, _ROOM_PER_THREAD).close()
            self._thread.start()
        except (OSError, RuntimeError):  # a limit, or the interpreter is shutting down
            self._run()

    def _run(self) -> None:
        try:
            self._function()
        except BaseException as error:
            self._error = error
        finally:
            del self._function  # which may refer to this worker's owner
            self._finished.set()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether it finished in time. If so, raises what the function raised, once."""
        if not self._finished.wait(seconds):
            return False
        try:
            if self._error is not None:
                raise self._error
        finally:
            self._error = None
        return True

    def join(self) -> None:
        """Wait for the thread to end, and forget any error."""
        if self._thread.ident not in (None, threading.get_ident()):
            self._thread.join()
        self._error = None
