"""Writing each file of an output as one task on an executor."""

import errno
import io
import os
import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import pairwise
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from .. import _backends
from .._base.dtypes import Array
from .._base.errors import CheckpointError
from .._catalogue import Catalogue, Reference
from .._io.sources import BufferSource, Source, changed
from .._read.options import ReadOptions
from .._read.planner import Work
from .._read.reader import Reader
from .copying import Chunks, FileToWrite, Problems, copy_to_files
from .files import LocalFile

# A wait with no end would sleep through a Ctrl-C that came just before it.
_POLL_SECONDS = 0.05


class _Task:
    """The writing of one file. It is safe to repeat, as Dask does when a worker dies.

    It is a plain class, so that no executor looks inside it.

    Attributes:
        work: The file's part of the read plan; pickled already if it goes to another process.
        stop: For a thread of this process, tells it to give up.
    """

    def __init__(
        self,
        work: Work | bytes,
        file: FileToWrite,
        *,
        may_overflow: Array,
        backend: str | None,
        options: ReadOptions,
        stop: threading.Event | None,
    ) -> None:
        self.work = work
        self.file = file
        self.may_overflow = may_overflow
        self.backend = backend
        self.threads = options.threads
        self.skip = options.skip
        self.stop = stop


class _Result(NamedTuple):
    """A task's problems, by the positions of its own outputs, and why whole records failed."""

    problems: Problems
    failed_records: dict[int, CheckpointError]


def copy_on_executor(
    executor: Executor,
    catalogue: Catalogue,
    chunks: Chunks,
    files: Sequence[FileToWrite],
    *,
    options: ReadOptions,
    advance: Callable[[int], None],
) -> Problems:
    """As `copy_to_files`. A task carries its part of the plan, and no tensor data passes here."""
    # This reads nothing. It spreads a record's failure to every output that needs the record.
    tally = Reader(catalogue.context.backend, chunks.work, options.threads)
    overflowed: set[int] = set()
    if tally.faults:
        return Problems(tally.faults, overflowed)
    is_local = isinstance(executor, ThreadPoolExecutor)
    pickled = None if is_local else _work_pickler(catalogue)
    # One for all, so that it reaches a task whose `submit` was interrupted too.
    stop = threading.Event()
    finished: SimpleQueue[Future[_Result]] = SimpleQueue()
    ranges: dict[Future[_Result], range] = {}
    sizes = chunks.work.plan.nbytes()
    try:
        for file, (first, last) in zip(files, pairwise(chunks.file_bounds), strict=True):
            work = chunks.work.part(first, last)
            task = _Task(
                pickled(work) if pickled else work,
                file,
                may_overflow=chunks.may_overflow[first:last],
                backend=catalogue.options.backend,
                options=options,
                stop=stop if is_local else None,
            )
            future = executor.submit(write_shard, task)
            ranges[future] = range(first, last)
            future.add_done_callback(finished.put)
        for _ in ranges:
            future = _next_finished(finished)
            problems, failed_records = future.result()
            outputs = ranges[future]
            # Only the first task to read a storage checks it.
            tally.blame(failed_records)
            tally.faults.update({outputs[at]: error for at, error in problems.faults.items()})
            overflowed.update(outputs[at] for at in problems.overflowed)
            if tally.faults and not options.skip:
                break
            advance(int(sizes[outputs.start : outputs.stop].sum()))
    finally:
        running = [future for future in ranges if not future.done() and not future.cancel()]
        stop.set()
        wait(running)
    problems = Problems(tally.faults, overflowed)
    if not problems:
        _require_whole(files)
    return problems


def write_shard(task: _Task) -> _Result:
    """Run one task, on a worker."""
    file = task.file.file
    if isinstance(file, LocalFile) and not os.path.isdir(os.path.dirname(file.path)):
        advice = (
            "a worker cannot see the destination; put it on a file system that all share, or give "
            "the URL of a store"
        )
        raise FileNotFoundError(errno.ENOENT, advice, file.label)
    work = pickle.loads(task.work) if isinstance(task.work, bytes) else task.work
    reader = Reader(_backends.choose(task.backend), work, task.threads)
    problems = copy_to_files(
        reader, [task.file], may_overflow=task.may_overflow, skip=task.skip, stop=task.stop
    )
    return _Result(problems, reader.failures)


def _next_finished(finished: SimpleQueue[Future[_Result]]) -> Future[_Result]:
    while True:
        with suppress(Empty):
            return finished.get(timeout=_POLL_SECONDS)


def _require_whole(files: Sequence[FileToWrite]) -> None:
    """Raise if a shared file system does not show all that the workers wrote."""
    for file, layout in files:
        if isinstance(file, LocalFile) and os.path.getsize(file.path) != layout.size:
            raise OSError(errno.EIO, "a worker's shard has the wrong length", file.label)


# Sending sources to other processes


def _work_pickler(catalogue: Catalogue) -> Callable[[Work], bytes]:
    """Return a function that pickles work, with a way to open each source in place of the source.

    Tasks carry the bytes, so that only a worker opens anything, and no scheduler in between.
    """
    reference = catalogue.reference()
    numbers = {source: number for number, source in enumerate(_sources_of(catalogue))}

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, Source):
                return NotImplemented
            if value.opener:
                return _open_source, (value.opener, value.size, value.version)
            # What opening the checkpoint inflates or parses can be had only by opening it again.
            if value in numbers:
                return _unpacked_source, (reference, numbers[value])
            return BufferSource, (value.read(0, value.size),)

    def pickled(work: Work) -> bytes:
        file = io.BytesIO()
        Pickler(file).dump(work)
        return file.getvalue()

    return pickled


def _sources_of(catalogue: Catalogue) -> list[Source]:
    """Return the sources that every opening of a checkpoint gives, in the same order."""
    return [*catalogue.table.columns().tensors.sources, *catalogue.unpacked]


def _open_source(opener: Callable[[], Source], size: int, version: object) -> Source:
    source = opener()
    # Tasks open it at different times, and their shards must not mix two saves.
    if (source.size, source.version) != (size, version):
        raise changed()
    return source


def _unpacked_source(reference: Reference, number: int) -> Source:
    return _sources_of(reference.shared())[number]
