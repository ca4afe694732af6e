"""The work behind a checkpoint's reading methods."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cache
from itertools import compress, count, islice, pairwise, repeat
from operator import is_
from typing import Any

import numpy as np

from ._base.dtypes import IN_NUMPY, NAMES, WIDTHS, Array
from ._base.errors import CheckpointError, Within
from ._base.limits import Budget
from ._base.progress import Progress
from ._base.threads import default_threads
from ._catalogue import Catalogue
from ._notices import (
    flat_part,
    oddities,
    warn_of_attributes,
    warn_of_file,
    warn_of_notes,
    warn_of_parts,
    warn_of_setters,
)
from ._read import planner
from ._read.buffers import Buffers
from ._read.options import ReadOptions
from ._read.reader import in_rounds
from ._read.request import Request
from ._selection import rule_of, rules_of
from ._table.info import describe
from ._table.records import DEFLATED, INT64_MAX
from ._table.vectors import firsts, rises, vector

_AHEAD_BYTES, _AHEAD_ARRAYS = 512 << 10, 256


def name_rules(catalogue: Catalogue, options: ReadOptions, names: Iterable[str]) -> Array | None:
    """The rule for the dtype of each name, with a warning of the patterns that match nothing."""
    if not options.patterns:
        return None
    return rules_of(catalogue.label, catalogue.rows, names, options.patterns)


def slot_rules(
    catalogue: Catalogue, options: ReadOptions, label: str | None, least: int = 0
) -> Array | None:
    """The rule for the dtype of each slot: the first pattern that matches any of its names.

    Without a name it counts as named `""`, which `*` matches. `label` is as for `rules_of`.
    A lossless graph has further slots, and `least` is its count.
    """
    if not options.patterns:
        return None
    tensors, slots, _ = catalogue.columns(names := catalogue.names())
    rules = np.full(max(len(tensors), least), rule_of("", catalogue.rows, options.patterns))
    rules[slots] = len(options.patterns)
    np.minimum.at(rules, slots, rules_of(label, catalogue.rows, names, options.patterns))
    return rules


def load(
    options: ReadOptions,
    catalogue: Catalogue,
    names: list[str],
    index: Any,
    out: Buffers | None,
    lookup: bool,
) -> tuple[list[Any], bool]:
    """The tensors with these names, and whether `None` stands for any that is left out."""
    context, (tensors, slots, partial) = catalogue.context, catalogue.columns(names)
    rules = name_rules(catalogue, options, names)
    if out and len(names) > 1 and not rises(first := out.twins()):
        from ._read.ties import filled_once

        slots = filled_once(context, options, tensors, slots, first, names.__getitem__)
    wanted = tensors, slots, names.__getitem__
    request = Request(context, options, *wanted, index=index, out=out, rules=rules)
    results, omitted = request.load(), request.omissions.valueless or request.omissions.skipped
    warn_of_file(catalogue)
    warn_of_parts(catalogue, names, partial)
    warn_of_notes(catalogue, names, lookup=lookup)
    request.omissions.warn(context.label)
    return results, bool(omitted)


class Lookups:
    """One plan with an output for each tensor, so that reading one by name need not plan again.

    It leaves out the tensors whose reading takes more than the engine, or comes with a warning.
    """

    def __init__(self, options: ReadOptions, catalogue: Catalogue) -> None:
        tensors, slots, partial = catalogue.columns(names := catalogue.names())
        context, each = catalogue.context, tensors.take(slots)
        # Each is a call of its own: it is held to the limit, and has its CRC checked, by itself.
        each.record[:] = np.arange(len(each))
        target = planner.targets(options, each.dtype)
        size = each.shape.prod(axis=0, dtype=float) * WIDTHS[target]
        size += each.size * (each.method == DEFLATED)
        ready = (size <= min(context.max_bytes, INT64_MAX // (2 * len(each) + 1))) & ~partial
        ready &= ~planner.odd_ones(each, target) & (each.ndim <= planner.NUMPY_AXES)
        # A dtype that NumPy lacks needs an extra, which only its own tensors may ask for.
        ready &= (each.piece_count == 0) & (options.raw or IN_NUMPY[target])
        ready &= not (oddities(catalogue.table) or any(s.remote for s in tensors.sources))
        ready &= not flat_part(catalogue)
        ready &= all(note.kind == "bytes" for note in catalogue.table.notes())
        budget, chosen = Budget("max_bytes", INT64_MAX, ""), np.flatnonzero(ready)
        self._plan = planner.plan(context, options, each, chosen, budget=budget).plan
        self._outputs = dict(zip(compress(names, ready.tolist()), count()))
        self._context, self._wrap, self._threads = context, options.wrap, default_threads()
        self._totals, self._run = (size + each.size)[chosen].cumsum(), (-1, -1)
        self._ahead: dict[int, Array] = {}

    def read(self, name: str, threads: int = 0) -> Any:
        """The tensor, or `None` if it takes a call of its own to read it or say what is wrong.

        Without `threads` it is a lookup. Lookups in order read ahead, further each time.
        """
        if (at := self._outputs.get(name)) is None or self._context.closed:
            return None
        try:
            if threads or (array := self._ahead.pop(at, None)) is None:
                (first, last), end = self._run, at + 1
                if at == last and not threads:
                    reach = self._totals.searchsorted(self._totals[at] + _AHEAD_BYTES, "right")
                    end = min(int(reach), at + min(2 * (last - first), _AHEAD_ARRAYS))
                self._run, threads = (at, end), threads or self._threads
                execute = self._context.backend.execute
                arrays, failures, doubtful = execute(self._plan, at, end, None, None, threads, None)
                for source in doubtful:
                    source.check_unchanged()
                if failures:
                    return None
                array, self._ahead = arrays[0], dict(enumerate(arrays[1:], at + 1))
            wrap = self._wrap
            return wrap(NAMES[self._plan.outputs[0, at]], [array], [None])[0] if wrap else array
        except CheckpointError:
            return None


def stream(
    options: ReadOptions, catalogue: Catalogue, names: list[str], keys: list[str]
) -> Iterator[tuple[str, Any]]:
    """Plan now, so that a bad call fails now, and give each key and result as it is asked for."""
    from ._read.streaming import read_ahead

    context, (tensors, slots, partial) = catalogue.context, catalogue.columns(names)
    # The order is by where the bytes start, a file at a time.
    leading = np.where(tensors.piece_count[slots], tensors.first_piece[slots], slots)
    files = firsts(tensors.file[leading], tensors.source[leading])
    order = np.lexsort((tensors.offset[leading], tensors.start[leading], files))
    wanted = tensors, slots[order], lambda at: names[order[at]]
    rules = name_rules(catalogue, options, map(names.__getitem__, order))
    request = Request(
        context, options, *wanted, deliveries=lambda plan: in_rounds(plan.nbytes()), rules=rules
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

    warn_of_parts(catalogue, names, partial)
    warn_of_notes(catalogue, names)
    request.omissions.warn(context.label, skipped=False)
    warn_of_file(catalogue)
    return pairs()


def structure(catalogue: Catalogue, options: ReadOptions | None, plain: bool = False) -> Any:
    """The saved object: with arrays, or given no options, with descriptions."""
    from ._values.builder import Builder

    context, table = catalogue.context, catalogue.table
    tensors, nested = table.columns().tensors, table.components
    simple = None
    if plain:
        from ._table.lossless import lossless
        from ._values.plain import plain as made_plain

        simple = made_plain(lossless(table), context, for_torch=False)
        tensors = simple.tensors
    else:
        warn_of_setters(catalogue)
    rules = slot_rules(catalogue, options, context.label, len(tensors)) if options else None

    @cache
    def names() -> dict[int, str]:
        named = catalogue.columns(catalogue.names()).slots
        return dict(zip(named[::-1].tolist(), catalogue.names()[::-1], strict=True))

    @cache
    def described(slot: int) -> Any:
        return catalogue[names()[slot]] if slot in names() else describe("", tensors.tensor(slot))

    def values(saved: Array) -> list[Any]:
        parts = (part for slot in saved.tolist() for part in nested.get(slot, [slot]))
        slots = vector(parts) if nested else saved
        found: list[Any] = [None] * len(slots)
        if options is not None:
            wanted = tensors, slots, lambda at: names().get(int(slots[at]), "<unnamed>")
            own = None if rules is None else rules[slots]
            found = (request := Request(context, options, *wanted, rules=own)).load()
            request.omissions.warn(context.label)
            if len(slots) < len(tensors):
                warn_of_attributes(catalogue, slots)
        for at in list(compress(count(), map(is_, found, repeat(None)))):
            found[at] = described(int(slots[at]))
        each, groups = iter(found), map(nested.get, saved.tolist())
        nests = ([*islice(each, len(g))] if type(g) is range else next(each) for g in groups)
        return list(nests) if nested else found

    graph = simple or table.graph(values)
    left = values(graph.slots) if graph.leaves else []
    steps = Budget("max_objects", context.limits.max_objects, "hashing the structure's keys")
    output = Budget("max_bytes", context.max_bytes, "the bytes to produce")
    return Builder(graph.leaves, left, steps, output).build(graph)
