"""Requests made side by side, on threads that end with the call."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from ..._base.threads import Worker

T = TypeVar("T")
U = TypeVar("U")

#: Threads only wait here, so their number has nothing to do with the cores'.
MOST_REQUESTS = 16
#: How many may be asked for beyond the one that is awaited, so that a slow one holds up no lane.
MOST_QUEUED = 64

_own = threading.local()


class Dropped(BaseException):
    """Nobody wants this result. It is no `Exception`, so that nothing takes it for a failure."""


def dropping() -> threading.Event | None:
    """In a lane, what is set once its present job is no longer wanted."""
    return getattr(_own, "dropped", None)


def check_wanted() -> None:
    if (dropped := dropping()) and dropped.is_set():
        raise Dropped


class Job(Generic[T]):
    """A generator that a lane runs to its end. This gives its values as they come."""

    def __init__(self, values: Generator[T, None, None]) -> None:
        self._values, self._dropped = values, threading.Event()
        #: Each value in a tuple, and then an empty one.
        self._ready: SimpleQueue[tuple[T, ...]] = SimpleQueue()
        self._errors: list[BaseException] = []

    def run(self) -> None:
        outer, _own.dropped = dropping(), self._dropped
        try:
            with closing(self._values) as values:
                check_wanted()
                for value in values:
                    check_wanted()
                    self._ready.put((value,))
        except BaseException as error:
            if not self._dropped.is_set():
                self._errors.append(error)
        finally:
            _own.dropped = outer
            self._ready.put(())

    def __next__(self) -> T:
        if value := self._ready.get():
            return value[0]
        raise self._errors.pop() if self._errors else StopIteration

    def close(self) -> None:
        self._dropped.set()
        self._errors.clear()


class Lanes:
    """Runs jobs in the order that one thread gives them. Close every job, and then this."""

    def __init__(self, width: int = MOST_REQUESTS) -> None:
        self._free, self._lock = width, threading.Lock()
        self._waiting: deque[Job[Any]] = deque()
        self._workers: list[Worker] = []

    def start(self, job: Job[Any]) -> None:
        """Apart from making the job, so that a caller interrupted here can still close it."""
        with self._lock:
            self._waiting.append(job)
            if not self._free:
                return
            self._free -= 1
        for ended in [worker for worker in self._workers if worker.wait(0)]:
            ended.join()
            self._workers.remove(ended)
        self._workers.append(Worker(self._work, "pthrs-fetch"))
        self._workers[-1].start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._free += 1
                    return
                job = self._waiting.popleft()
            job.run()

    def close(self) -> None:
        for worker in self._workers:
            worker.join()


def _once(action: Callable[[], T]) -> Generator[T, None, None]:
    yield action()


def each(action: Callable[[U], T], items: Sequence[U], width: int = MOST_REQUESTS) -> list[T]:
    """The results in order. The error raised is the earliest item's, however they are timed."""
    if min(width, len(items)) < 2:
        return list(map(action, items))
    lanes, results, under_way = Lanes(width), list[T](), deque[Job[T]]()
    jobs = (Job(_once(partial(action, item))) for item in items)
    try:
        for _ in items:
            for job in islice(jobs, MOST_QUEUED - len(under_way)):
                under_way.append(job)
                lanes.start(job)
            results.append(next(under_way[0]))
            under_way.popleft()
        return results
    finally:
        for job in under_way:
            job.close()
        lanes.close()
