"""Reading tensors of any size in bounded memory, from one checkpoint or from two in step."""

from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from .._base.dtypes import WIDTHS, Array
from .._base.errors import Within
from .._base.progress import Progress
from .._checkpoint import BaseCheckpoint
from .._notices import warn_of_file, warn_of_notes, warn_of_parts
from .._read.options import ReadOptions
from .._read.planner import charge
from .._read.request import Omissions, Request
from .._table.slices import Boxes, chunked
from .._table.vectors import rounds

#: Takes a name and the same run of its elements from each checkpoint.
Visitor: TypeAlias = Callable[..., None]

#: Elements read at once.
BLOCK = 1 << 24
#: Elements visited at once, few enough that the temporaries of arithmetic stay in the cache.
RUN = 1 << 15


def representatives(
    checkpoints: Sequence[BaseCheckpoint[Any]], names: Sequence[str]
) -> dict[str, str]:
    """For each name, the first of those that are tied to it in every checkpoint."""
    first: dict[Hashable, str] = {}
    chosen = {}
    for name in names:
        aliases = (checkpoint.tensors[name].alias_of for checkpoint in checkpoints)
        chosen[name] = first.setdefault(tuple(name if a is None else a for a in aliases), name)
    return chosen


def scan(
    checkpoints: Sequence[BaseCheckpoint[Any]],
    names: list[str],
    visit: Visitor,
    options: ReadOptions,
) -> None:
    """Visit every element of the tensors, which have one shape in all the checkpoints.

    Tensors without values are passed over with a warning, and damaged ones are an error.
    """
    options, columns, readable = options._replace(verify=True), [], []
    axes = max(len(each._catalogue.table.columns().tensors.shape) for each in checkpoints)
    for checkpoint in checkpoints:
        catalogue, omissions = checkpoint._catalogue, Omissions(False)
        tensors, slots, partial = catalogue.columns(names)
        with Within(checkpoint.source):
            readable.append(omissions.readable(tensors, slots, names.__getitem__))
            # Before they are cut up, since a stride of 0 can declare any number of blocks.
            counts, widths = tensors.shape[:, slots].prod(axis=0), WIDTHS[tensors.dtype[slots]]
            charge(checkpoint._context.output_budget(), counts, widths)
        warn_of_parts(catalogue, names, partial)
        warn_of_notes(catalogue, names)
        omissions.warn(checkpoint.source)
        warn_of_file(catalogue)
        columns.append((tensors.widened(axes), slots))

    kept = np.intersect1d(readable[0], readable[-1])
    first = columns[0][0].take(columns[0][1][kept])
    whole = Boxes.at(0 * first.shape, first.shape, first.ndim)
    owners, boxes, _ = chunked(whole, BLOCK, first.strides)
    counts, positions = boxes.shape.prod(axis=0), kept[owners]
    requests = []
    for checkpoint, (tensors, slots) in zip(checkpoints, columns, strict=True):
        with Within(checkpoint.source):
            wanted = tensors, slots[positions], lambda at: names[positions[at]]
            requests.append(Request(checkpoint._context, options, *wanted, chunks=boxes))

    def read(side: int, low: int, high: int) -> list[Array]:
        with Within(checkpoints[side].source):
            return requests[side].deliver(low, requests[side].run(low, high, Progress(None, 0, "")))

    sizes = counts * WIDTHS[first.dtype[owners]]
    with Progress(options.progress, int(sizes.sum()), "Reading") as progress:
        for low, high in pairwise(rounds(counts + 64, BLOCK)):
            sides = (read(side, low, high) for side in range(len(requests)))
            for at, blocks in enumerate(zip(*sides, strict=True), low):
                name, flat = names[positions[at]], [block.reshape(-1) for block in blocks]
                for start in range(0, counts[at], RUN):
                    visit(name, *(values[start : start + RUN] for values in flat))
                progress.advance(int(sizes[at]))
            del blocks, flat
