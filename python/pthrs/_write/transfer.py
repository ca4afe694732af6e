"""Carrying tensors from an open checkpoint into laid-out files, a few megabytes at a time."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from .._base.dtypes import FLOAT_TARGETS, NAMES, WIDTHS, Array
from .._base.errors import CheckpointError
from .._base.limits import Budget, exceeded
from .._base.progress import Progress
from .._checkpoint import BaseCheckpoint
from .._read.context import Context
from .._read.options import ReadOptions
from .._read.overflow import narrows, overflowing
from .._read.planner import plan
from .._read.reader import Reader
from .._table.columns import Tensors
from .._table.records import INT64_MAX
from .._table.slices import Boxes, chunked
from .._table.vectors import dense_strides, vector
from . import layout
from .feed import Staged, write_shards
from .tasks import write_on

# Each chunk of a transposed tensor takes a pass over its storage, so those are larger.
_STRIDED_FACTOR = 4
#: For each dtype's code, the rule that gives it: its position among the targets, or the last.
_RULES = vector(FLOAT_TARGETS.index(name) if name in FLOAT_TARGETS else -1 for name in NAMES)


class Cargo(NamedTuple):
    """Boxes of tensors whose elements, in these dtypes, fill the files' gaps in turn."""

    tensors: Tensors
    slots: Array
    boxes: Boxes
    dtype: Array
    #: How many of them each file takes.
    counts: Sequence[int]


class Outcome(NamedTuple):
    """Boxes are given by position. With any fault, the files are of no use."""

    staged: Staged
    faults: dict[int, CheckpointError]
    overflowed: list[int]


def for_writing(options: ReadOptions) -> ReadOptions:
    """The output gets CRCs of its own or none, so damage that is not found now never will be."""
    checked = options.verify is not False
    return options._replace(dtype=options.dtype or "stored", verify=checked, raw=True)


def allow(context: Context, nbytes: int) -> None:
    if nbytes > (limit := min(context.max_bytes, INT64_MAX)):
        raise exceeded("max_bytes", limit, "the files to write")


def carry(
    checkpoint: BaseCheckpoint[Any],
    options: ReadOptions,
    cargo: Cargo,
    stage: Callable[[], Staged],
    executor: Executor | None,
    progress: Progress,
) -> Outcome:
    """Plan the reading, then `stage` the files and write them."""
    context, (tensors, slots, whole, dtype, counts) = checkpoint._context, cargo
    shape, stored = tensors.shape[:, slots], tensors.dtype[slots]
    strided = ((tensors.strides[:, slots] != dense_strides(shape)) & (shape > 1)).any(axis=0)
    most = layout.CHUNK_BYTES // np.maximum(WIDTHS[stored], WIDTHS[dtype])
    owners, boxes, _ = chunked(whole, most * _STRIDED_FACTOR**strided)
    bounds: list[int] = owners.searchsorted(np.cumsum([0, *counts])).tolist()
    rules: Any = {"patterns": FLOAT_TARGETS, "pattern_dtypes": FLOAT_TARGETS}
    options = options._replace(dtype="stored", cast="all", **rules)
    # Files that are written apart cannot carry a CRC from one to the next.
    wanted = tensors, slots[owners], boxes, None, None if executor is None else lambda _: bounds
    work = plan(context, options, *wanted, rules=_RULES[dtype[owners]])
    reader, staged = Reader(context.backend, work, options.threads), stage()
    narrowed, infinite = narrows(stored, dtype)[owners], list[int]()
    if not reader.faults and executor is None:
        infinite = write_shards(reader, staged, narrowed, options.skip, progress.advance)
    elif not reader.faults and executor is not None:
        shards = staged, bounds, narrowed
        infinite = write_on(executor, checkpoint, reader, *shards, options.skip, progress)
    faults = {int(owners[at]): error for at, error in sorted(reader.faults.items())[::-1]}
    if faults or not infinite:
        return Outcome(staged, faults, [])

    # Read again the boxes that came out with infinities, to see which had none before.
    suspects, budget = np.sort(infinite), Budget("max_bytes", INT64_MAX, "")
    options, own = options.with_dtype("float64")._replace(verify=False), owners[suspects]
    work = plan(context, options, tensors, slots[own], boxes.take(suspects), budget=budget)
    found = overflowing(Reader(context.backend, work, options.threads), dtype[own])
    return Outcome(staged, {}, own[found].tolist())
