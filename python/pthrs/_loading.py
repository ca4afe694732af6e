"""The work behind a checkpoint's reading methods."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache
from itertools import compress, pairwise
from typing import Any

import numpy as np

from ._base.dtypes import NAMES, WIDTHS, Array
from ._base.errors import CheckpointError, Within, listing, warn
from ._base.limits import Budget
from ._base.progress import Progress
from ._catalogue import Catalogue
from ._model.columns import Tensors
from ._model.info import describe
from ._model.records import DEFLATED, INT64_MAX
from ._model.slices import Index
from ._model.table import SHARDING_INFO, Table
from ._model.vectors import firsts, vector
from ._read import planner
from ._read.buffers import Buffers
from ._read.context import Context
from ._read.options import ReadOptions
from ._read.reader import in_rounds
from ._read.request import Request

_ODDITIES = (
    "it was saved under skip_data, so its tensors hold zeros, not their values",
    "further saves follow in the same file; only the first was read",
    "it is one rank's shard, so may hold only parts of tensors; open its folder",
    "it holds no tensors; pthrs.load_object gives what it does hold",
)


def _oddities(table: Table, tensors_expected: bool = True) -> list[str]:
    empty = tensors_expected and not table.length
    found = table.skip_data, table.continues, SHARDING_INFO in table.metadata, empty
    return list(compress(_ODDITIES, found))


def warn_of_file(catalogue: Catalogue, *, tensors_expected: bool = True) -> None:
    """Say what is odd about the file as a whole."""
    for text in _oddities(catalogue.table, tensors_expected):
        warn(f"{catalogue.label}: {text}")


def warn_of_parts(catalogue: Catalogue, names: Sequence[str], rows: Array) -> None:
    if np.count_nonzero(partial := catalogue.table.columns().partial[rows]):
        warn(
            f"{catalogue.label}: the file holds only one rank's part of each DTensor: "
            f"{listing(compress(names, partial))}; "
            "save with torch.distributed.checkpoint to keep all"
        )


def load(
    context: Context,
    options: ReadOptions,
    catalogue: Catalogue,
    names: list[str],
    index: list[Index] | None,
    out: Buffers | None,
) -> tuple[list[Any], bool]:
    """The tensors with these names, and whether `None` stands for any that is left out."""
    (tensors, slots, _), rows = catalogue.table.columns(), catalogue.rows_of(names)
    request = Request(
        context, options, tensors, slots[rows], names.__getitem__, index=index, out=out
    )
    results, omitted = request.load(), request.omissions.valueless or request.omissions.skipped
    warn_of_file(catalogue)
    warn_of_parts(catalogue, names, rows)
    request.omissions.warn(context.label)
    return results, bool(omitted)


class Lookups:
    """One plan with an output for each tensor, so that reading one by name need not plan again.

    It leaves out the tensors whose reading takes more than the engine, or comes with a warning.
    """

    def __init__(self, context: Context, options: ReadOptions, catalogue: Catalogue) -> None:
        (tensors, slots, partial), names = catalogue.table.columns(), catalogue.names()
        rows = catalogue.rows_of(names)
        each = tensors.take(slots[rows])
        # Each is a call of its own: it is held to the limit, and has its CRC checked, by itself.
        each.record[:] = np.arange(len(each))
        width = WIDTHS[planner.targets(options.dtype, options.cast, options.raw)[each.dtype]]
        produced = each.shape.prod(axis=0, dtype=float) * width + each.size * (
            each.method == DEFLATED
        )
        ready = (produced <= min(context.max_bytes, INT64_MAX // (2 * len(each) + 1))) & ~partial[
            rows
        ]
        ready &= (each.special + each.piece_count == 0) & (each.ndim <= planner.NUMPY_AXES)
        ready &= np.array([not source.remote for source in tensors.sources] or [True])[each.source]
        ready &= not _oddities(catalogue.table)
        budget, chosen = Budget("max_bytes", INT64_MAX, ""), np.flatnonzero(ready)
        self._plan = planner.plan(context.backend, budget, options, each, chosen).plan
        self._outputs = dict(zip(compress(names, ready.tolist()), range(len(chosen)), strict=True))
        self._context, self._execute = context, context.backend.execute
        self._threads, self._wrap = options.threads, options.wrap

    def read(self, name: str) -> Any:
        """The tensor, or `None` if it takes a call of its own to read it or say what is wrong."""
        at = self._outputs.get(name)
        if at is None or self._context.closed:
            return None
        arrays, failures, sources = self._execute(
            self._plan, at, at + 1, None, None, self._threads, None
        )
        try:
            sources[0].check_unchanged()
            if self._wrap:
                arrays = self._wrap(NAMES[self._plan.outputs[0, at]], arrays, [None])
        except CheckpointError:
            return None
        return None if failures else arrays[0]


def in_file_order(tensors: Tensors, slots: Array) -> Array:
    """The order of some tensors by where their bytes start, a file at a time."""
    leading = np.where(tensors.piece_count[slots], tensors.first_piece[slots], slots)
    files = firsts(tensors.file[leading], tensors.source[leading])
    return np.lexsort((tensors.offset[leading], tensors.start[leading], files))


def stream(
    context: Context, options: ReadOptions, catalogue: Catalogue, names: list[str], keys: list[str]
) -> Iterator[tuple[str, Any]]:
    """Plan now, so that a bad call fails now, and give each key and result as it is asked for."""
    from ._read.streaming import read_ahead

    (tensors, slots, _), rows = catalogue.table.columns(), catalogue.rows_of(names)
    order = in_file_order(tensors, slots[rows])
    request = Request(
        context,
        options,
        tensors,
        slots[rows[order]],
        lambda at: names[order[at]],
        deliveries=lambda plan: in_rounds(plan.nbytes()),
    )
    # Tied names follow one another.
    ranked, bounds = request.outputs.argsort(kind="stable"), in_rounds(request.nbytes)
    outputs, positions = request.outputs[ranked], order[request.asked[ranked]]

    def pairs() -> Iterator[tuple[str, Any]]:
        with (
            Within(context.label),
            Progress(options.progress, int(request.nbytes.sum()), "Loading") as progress,
            closing(read_ahead(request.run, bounds)) as rounds,
        ):
            for first, last in pairwise(bounds):
                own = slice(*outputs.searchsorted([first, last]))
                results = request.deliver(first, next(rounds))
                ready = list(map(results.__getitem__, (outputs[own][::-1] - first).tolist()))
                del results
                progress.advance(int(request.nbytes[first:last].sum()))
                for key in map(keys.__getitem__, positions[own].tolist()):
                    if ready[-1] is None:
                        del ready[-1]
                    else:
                        yield key, ready.pop()
        request.omissions.warn(context.label)

    warn_of_parts(catalogue, names, rows)
    request.omissions.warn(context.label, skipped=False)
    warn_of_file(catalogue)
    return pairs()


def structure(context: Context, catalogue: Catalogue, options: ReadOptions | None) -> Any:
    """The saved object: with arrays, or given no options, with descriptions."""
    from ._structure.builder import Builder

    graph, (tensors, named, _) = catalogue.table.graph(), catalogue.table.columns()
    slots, places = graph.slots.tolist(), {}
    if components := catalogue.table.components:
        for at, parts in [(at, components[s]) for at, s in enumerate(slots) if s in components]:
            if isinstance(parts, range):
                places[at] = slice(len(slots), len(slots) + len(parts))
                slots += parts
            else:
                slots[at] = parts

    @cache
    def names() -> dict[int, str]:
        listed = catalogue.names()
        return dict(zip(named[catalogue.rows_of(listed)][::-1].tolist(), listed[::-1], strict=True))

    values, wanted = [None] * len(slots), np.delete(np.arange(len(slots)), list(places))
    if options is not None:
        read = vector(slots)[wanted]
        request = Request(
            context, options, tensors, read, lambda at: names().get(read[at], "<unnamed>")
        )
        for at, array in zip(wanted.tolist(), request.load(), strict=True):
            values[at] = array
        request.omissions.warn(context.label)

    @cache
    def described(slot: int) -> Any:
        return catalogue[names()[slot]] if slot in names() else describe("", tensors.tensor(slot))

    values = [
        described(s) if value is None else value for s, value in zip(slots, values, strict=True)
    ]
    for at, place in places.items():
        values[at] = values[place]  # type: ignore[call-overload]
    steps = Budget("max_objects", context.limits.max_objects, "hashing the structure's keys")
    output = Budget("max_bytes", context.max_bytes, "the bytes to produce")
    return Builder(graph.leaves, values, steps, output).build(graph)
