"""A pool of threads for concurrent requests. They end with the call that made it."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Generic, TypeVar

from ..._base.cancellation import POLL_SECONDS, cancelled_by, cancelling_events, raise_if_cancelled
from ..._base.threads import Worker

T = TypeVar("T")
Item = TypeVar("Item")

#: Threads only wait here, so their number has nothing to do with the cores'.
MOST_REQUESTS = 16
#: How many may be queued beyond the one that is awaited, so that a slow one idles no thread.
MOST_QUEUED = 64


class Task(Generic[T]):
    """A call that a pool makes. Setting `cancelled` ends its waits for a server."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.cancelled = threading.Event()
        self.finished = threading.Event()
        self._function = function
        self._error: BaseException | None = None

    def run(self) -> None:
        try:
            with cancelled_by(self.cancelled):
                raise_if_cancelled()
                self._result = self._function()
        except BaseException as error:
            self._error = error
        finally:
            self.finished.set()

    def result(self) -> T:
        """Wait for the call to end, and return or raise what it did."""
        while not self.finished.wait(POLL_SECONDS):
            raise_if_cancelled()
        if self._error is not None:
            raise self._error
        return self._result


class ThreadPool:
    """Runs tasks in the order that one thread submits them. Closing it cancels what is left."""

    def __init__(self, threads: int = MOST_REQUESTS) -> None:
        self._spare_threads = threads
        self._lock = threading.Lock()
        self._queue: deque[Task[Any]] = deque()
        self._workers: list[Worker] = []
        self._closed = threading.Event()
        self._cancelling = (*cancelling_events(), self._closed)

    def submit(self, function: Callable[[], T]) -> Task[T]:
        task = Task(function)
        with self._lock:
            self._queue.append(task)
            if not self._spare_threads:
                return task
            self._spare_threads -= 1
        for ended in [worker for worker in self._workers if worker.wait(0)]:
            ended.join()
            self._workers.remove(ended)
        self._workers.append(Worker(self._work, "pthrs-fetch"))
        self._workers[-1].start()
        return task

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._spare_threads += 1
                    return
                task = self._queue.popleft()
            with cancelled_by(*self._cancelling):
                task.run()

    def close(self) -> None:
        self._closed.set()
        for worker in self._workers:
            worker.join()


def concurrent_map(
    function: Callable[[Item], T], items: Sequence[Item], threads: int = MOST_REQUESTS
) -> list[T]:
    """Return `function` of each item, in order, or raise the error of the earliest that fails."""
    if min(threads, len(items)) < 2:
        return [function(item) for item in items]
    results = []
    tasks: deque[Task[T]] = deque()
    with closing(ThreadPool(threads)) as pool:
        for item in items:
            tasks.append(pool.submit(partial(function, item)))
            if len(tasks) == MOST_QUEUED:
                results.append(tasks.popleft().result())
        return results + [task.result() for task in tasks]
