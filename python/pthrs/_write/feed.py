"""Writing shards from planned work, with the next round read while this one is written."""

import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from itertools import cycle, pairwise, repeat
from typing import Any, TypeAlias, cast

import numpy as np

from .._base.dtypes import NAMES, Array
from .._base.progress import Progress
from .._read.overflow import with_infinities
from .._read.reader import Reader, in_rounds
from .._read.streaming import Abandoned, read_ahead
from .._table.vectors import grouped, unpadded
from .files import Feed, write_file
from .layout import Layout

Staged: TypeAlias = Sequence[tuple[str, Layout]]


def write_shards(
    reader: Reader,
    staged: Staged,
    narrowed: Array,
    thorough: bool,
    advance: Callable[[int], None] | None = None,
    stop: threading.Event | None = None,
) -> list[int]:
    """Write files whose data is the reader's outputs, end to end.

    If the reader is left with faults the files are of no use, and unless `thorough` it stops there.
    Gives the positions of the outputs that hold an infinity, of those marked as `narrowed`.
    """
    plan, backend = reader.work.plan, reader.backend
    bounds, offsets = in_rounds(plan.nbytes()), np.append(0, plan.nbytes().cumsum())
    most = max((int(offsets[last] - offsets[first]) for first, last in pairwise(bounds)), default=0)
    # Fresh memory costs more than the copy that fills it, so two buffers take turns.
    buffers = cycle([backend.empty((most,), np.dtype(np.uint8)) for _ in range(2)])
    infinite: list[int] = []

    def run(first: int, last: int, progress: Progress) -> Array:
        buffer, starts = next(buffers), offsets[first : last + 1] - offsets[first]
        codes, ndim, shape = np.split(plan.outputs[:, first:last], [1, 2])
        dtypes, view = map(plan.dtypes.__getitem__, codes[0].tolist()), cast(Any, np.ndarray)
        views = map(view, unpadded(shape, ndim[0]), dtypes, repeat(buffer), starts.tolist())
        reader.run(first, last, progress, 0, list(views))
        if reader.faults and not thorough:
            raise Abandoned
        for code, watched in grouped(codes[0], np.flatnonzero(narrowed[first:last])):
            found = with_infinities(buffer, starts, watched, NAMES[code])
            infinite.extend((first + found).tolist())
        return buffer[: starts[-1]]

    with suppress(Abandoned), closing(read_ahead(run, bounds, stop)) as chunks:
        feed = Feed(chunks)
        for path, layout in staged:
            write_file(path, layout, feed, backend, advance)
    return infinite
