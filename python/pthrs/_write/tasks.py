"""Writing a conversion's shards: here, or as one task each on an executor."""

from __future__ import annotations

import errno
import os
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed, wait
from contextlib import ExitStack, closing
from typing import TypeAlias

from .._base.errors import CorruptCheckpointError
from .._checkpoint import Checkpoint
from .._model.records import Record
from .._read.options import ReadOptions
from .feed import Feed
from .files import write_file
from .layout import Layout

Staged: TypeAlias = Sequence[tuple[str, Layout]]
#: Each written name's name in the source.
Origins: TypeAlias = Mapping[str, str]
#: Why tensors, by their names in the source, were skipped.
Failures: TypeAlias = dict[str, str]


def _feed(checkpoint: Checkpoint, options: ReadOptions, origins: Origins, staged: Staged) -> Feed:
    tensors = {name: checkpoint._catalogue.tensor(name) for name in origins.values()}
    pieces = (data.piece for _, layout in staged for data in layout.data())
    renamed = (piece._replace(name=origins[piece.name]) for piece in pieces)
    return Feed(checkpoint._context, options, ((piece, tensors[piece.name]) for piece in renamed))


def write_here(
    checkpoint: Checkpoint,
    options: ReadOptions,
    origins: Origins,
    staged: Staged,
    advance: Callable[[int], None] | None,
    checked_elsewhere: Collection[int] = (),
) -> Failures:
    """Write shards one after another. If any tensor was skipped, they are of no use."""
    feed = _feed(checkpoint, options, origins, staged)
    with closing(feed.chunks(checked_elsewhere)) as chunks:
        for path, layout in staged:
            write_file(path, layout, chunks, checkpoint._context.backend, advance)
    return feed.failures


class _Reference:
    """A source, kept pickled so that only a task opens it, and no scheduler that passes it on."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._pickled = pickle.dumps(checkpoint)
        self._versions = checkpoint._context.versions()

    def open(self, stack: ExitStack) -> Checkpoint:
        checkpoint: Checkpoint = stack.enter_context(pickle.loads(self._pickled))
        # Tasks open it at different times, and their shards must not mix two saves.
        if checkpoint._context.versions() != self._versions:
            raise CorruptCheckpointError("it changed during the call; convert it again")
        return checkpoint


class _Task:
    """One shard. It is a plain class so that no executor looks inside it, and safe to repeat."""

    def __init__(
        self,
        source: Checkpoint | _Reference,
        options: ReadOptions,
        origins: Origins,
        shard: tuple[str, Layout],
        checked_elsewhere: Collection[int],
    ) -> None:
        self.source, self.options, self.origins = source, options, origins
        self.shard, self.checked_elsewhere = shard, checked_elsewhere


def write_shard(task: _Task) -> Failures:
    staging = os.path.dirname(task.shard[0])
    if not os.path.isdir(staging):
        advice = "a worker cannot see the destination; put it on a file system that all share"
        raise FileNotFoundError(errno.ENOENT, advice, staging)
    with ExitStack() as stack:
        checkpoint = task.source
        if isinstance(checkpoint, _Reference):
            checkpoint = checkpoint.open(stack)
        return write_here(
            checkpoint, task.options, task.origins, [task.shard], None, task.checked_elsewhere
        )


def write_on(
    executor: Executor,
    checkpoint: Checkpoint,
    options: ReadOptions,
    origins: Origins,
    staged: Staged,
    advance: Callable[[int], None],
) -> Failures:
    """As `write_here`. Each worker opens the source itself, so no tensor data passes through."""
    source = checkpoint if isinstance(executor, ThreadPoolExecutor) else _Reference(checkpoint)
    options = options._replace(progress=None)
    seen: set[Record] = set()
    futures: dict[Future[Failures], Layout] = {}
    failures: Failures = {}
    try:
        for shard in staged:
            own = {data.piece.name: origins[data.piece.name] for data in shard[1].data()}
            # The first task to read a storage checks it. To skip, each must know for itself.
            records = [] if options.skip else _feed(checkpoint, options, own, [shard]).records
            elsewhere = [at for at, record in enumerate(records) if record in seen]
            seen.update(records)
            task = _Task(source, options, own, shard, elsewhere)
            futures[executor.submit(write_shard, task)] = shard[1]
        for future in as_completed(futures):
            failures |= future.result()
            advance(sum(data.nbytes for data in futures[future].data()))
    finally:
        wait([future for future in futures if not future.done() and not future.cancel()])
    for path, layout in staged:
        if os.path.getsize(path) != layout.size:
            raise OSError(errno.EIO, "a worker's shard has the wrong length", path)
    return failures
