"""Writing a conversion's shards as one task each on an executor."""

import errno
import io
import os
import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import count, pairwise
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

from .. import _backends
from .._base.dtypes import Array
from .._base.errors import CheckpointError
from .._base.progress import Progress
from .._checkpoint import BaseCheckpoint
from .._io.sources import BufferSource, Source, changed
from .._read.planner import Work
from .._read.reader import Reader
from .._reference import reopened
from .feed import Staged, write_shards

#: A reader's `faults` and `failures`, and what `write_shards` gave.
_Outcome: TypeAlias = tuple[dict[int, CheckpointError], dict[int, CheckpointError], list[int]]


def check_executor(executor: object) -> None:
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            "executor must be a concurrent.futures.Executor, such as a Dask client's "
            f"get_executor(), not {type(executor).__name__}"
        )


def _opened(opener: Callable[[], Source], identity: tuple[int, object]) -> Source:
    # Tasks open it at different times, and their shards must not mix two saves.
    if ((source := opener()).size, source.version) != identity:
        raise changed()
    return source


def _sources(checkpoint: BaseCheckpoint[Any]) -> list[Source]:
    """Those that every opening gives in this order. Pieces not yet parsed lie in the last ones."""
    return [*checkpoint._catalogue.table.columns().tensors.sources, *checkpoint._unpacked]


def _derived(opening: bytes, pickled: bytes, number: int) -> Source:
    return _sources(reopened(opening, pickled))[number]


def _sender(checkpoint: BaseCheckpoint[Any]) -> Callable[[Work], bytes]:
    """Pickles work so that only a task opens its sources, and no scheduler that passes it on."""
    reference = os.urandom(16), pickle.dumps(checkpoint)
    numbers = dict(zip(_sources(checkpoint), count()))

    class Pickler(pickle.Pickler):
        def reducer_override(self, source: Any) -> Any:
            if not isinstance(source, Source):
                return NotImplemented
            if source.opener:
                return _opened, (source.opener, (source.size, source.version))
            # What opening the checkpoint inflates or parses can be had only by opening it again.
            if source in numbers:
                return _derived, (*reference, numbers[source])
            return BufferSource, (source.read(0, source.size),)

    def send(work: Work) -> bytes:
        Pickler(file := io.BytesIO()).dump(work)
        return file.getvalue()

    return send


class _Task:
    """One shard. It is a plain class so that no executor looks inside it, and safe to repeat."""

    def __init__(
        self, work: Work | bytes, staged: Staged, stop: threading.Event, *settings: Any
    ) -> None:
        self.work, self.staged, self.settings = work, staged, settings
        self.stop = stop if isinstance(work, Work) else None


def write_shard(task: _Task) -> _Outcome:
    if not os.path.isdir(staging := os.path.dirname(task.staged[0][0])):
        advice = "a worker cannot see the destination; put it on a file system that all share"
        raise FileNotFoundError(errno.ENOENT, advice, staging)
    narrowed, backend, threads, thorough = task.settings
    work = pickle.loads(task.work) if isinstance(task.work, bytes) else task.work
    reader = Reader(_backends.choose(backend), work, threads)
    infinite = write_shards(reader, task.staged, narrowed, thorough, stop=task.stop)
    return reader.faults, reader.failures, infinite


def _next_from(finished: SimpleQueue[Future[_Outcome]]) -> Future[_Outcome]:
    # A wait with no end would sleep through a Ctrl-C that came just before it.
    while True:
        with suppress(Empty):
            return finished.get(timeout=0.05)


def write_on(
    executor: Executor,
    checkpoint: BaseCheckpoint[Any],
    reader: Reader,
    staged: Staged,
    bounds: Sequence[int],
    narrowed: Array,
    thorough: bool,
    progress: Progress,
) -> list[int]:
    """As `write_shards`. A task carries its part of the work, and no tensor data passes through."""
    send = None if isinstance(executor, ThreadPoolExecutor) else _sender(checkpoint)
    settings = checkpoint._keywords["backend"], reader.threads, thorough
    futures: dict[Future[_Outcome], tuple[int, int]] = {}
    infinite: list[int] = []
    # One for all, so that it reaches a task whose `submit` was interrupted too.
    stop, finished = threading.Event(), SimpleQueue[Future[_Outcome]]()
    try:
        for shard, (first, last) in zip(staged, pairwise(bounds), strict=True):
            work, own = reader.work.part(first, last), narrowed[first:last]
            task = _Task(send(work) if send else work, [shard], stop, own, *settings)
            futures[future := executor.submit(write_shard, task)] = first, work.plan.nbytes().sum()
            future.add_done_callback(finished.put)
        for future in map(_next_from, [finished] * len(futures)):
            (faults, failures, found), (first, nbytes) = future.result(), futures[future]
            # Only the first task to read a storage checks it.
            reader.blame(failures)
            reader.faults.update((first + at, error) for at, error in faults.items())
            if faults and not thorough:
                return []
            infinite += (first + at for at in found)
            progress.advance(int(nbytes))
    finally:
        running = [future for future in futures if not future.done() and not future.cancel()]
        stop.set()
        wait(running)
    for path, layout in staged:
        if os.path.getsize(path) != layout.size:
            raise OSError(errno.EIO, "a worker's shard has the wrong length", path)
    return infinite
