"""Writing a conversion's shards: here, or as one task each on an executor."""

from __future__ import annotations

import errno
import os
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed, wait
from contextlib import ExitStack, closing
from typing import TypeAlias

from .._checkpoint import Checkpoint
from .._errors import CorruptCheckpointError, quote
from .._info import TensorInfo
from .._options import ReadOptions
from .._records import Record
from .feed import Feed
from .files import write_file
from .layout import Layout

Staged: TypeAlias = Sequence[tuple[str, Layout]]
#: Each written name's tensor, as the source describes it.
Origins: TypeAlias = Mapping[str, TensorInfo]
#: Why tensors, by their names in the source, were skipped.
Failures: TypeAlias = dict[str, str]


def _feed(checkpoint: Checkpoint, options: ReadOptions, origins: Origins, staged: Staged) -> Feed:
    tensors = {info.name: checkpoint._catalogue.tensor(info.name) for info in origins.values()}
    pieces = (data.piece for _, layout in staged for data in layout.data())
    renamed = (piece._replace(name=origins[piece.name].name) for piece in pieces)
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


class _Task:
    """One shard. It is a plain class so that no executor looks inside it, and safe to repeat."""

    def __init__(
        self,
        source: Checkpoint | bytes,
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
        if isinstance(checkpoint, bytes):
            checkpoint = stack.enter_context(pickle.loads(checkpoint))
        assert isinstance(checkpoint, Checkpoint)
        for info in task.origins.values():
            found = checkpoint._catalogue.tensor(info.name) if info.name in checkpoint else None
            if not found or found.problem or (found.dtype, found.shape) != (info.dtype, info.shape):
                raise CorruptCheckpointError(f"tensor {quote(info.name)} changed during the call")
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
    # Pickled here, so that only a task opens the source, and no scheduler that passes it along.
    source = checkpoint if isinstance(executor, ThreadPoolExecutor) else pickle.dumps(checkpoint)
    options = options._replace(progress=None)
    seen: set[Record] = set()
    futures: dict[Future[Failures], Layout] = {}
    failures: Failures = {}
    stamp = _stamp(checkpoint)
    try:
        for shard in staged:
            own = {data.piece.name: _brief(origins[data.piece.name]) for data in shard[1].data()}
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
    if _stamp(checkpoint) != stamp:
        raise CorruptCheckpointError("it changed during the call, so the shards may disagree")
    for path, layout in staged:
        if os.path.getsize(path) != layout.size:
            raise OSError(errno.EIO, "a worker's shard has the wrong length", path)
    return failures


def _stamp(checkpoint: Checkpoint) -> list[tuple[int, int, int]]:
    """Which files the source's path leads to now. Tasks open it at different times."""
    path = checkpoint._reference
    if path is None or not os.path.exists(path):
        return []
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    files = {piece.file for info in checkpoint.tensors.values() for piece in info.pieces}
    paths = [path, *(os.path.join(folder, file) for file in sorted(files))]
    found = map(os.stat, filter(os.path.isfile, paths))
    return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in found]


def _brief(info: TensorInfo) -> TensorInfo:
    """Without its pieces, which every task would otherwise carry."""
    return TensorInfo(name=info.name, shape=info.shape, dtype=info.dtype, strides=info.strides)
