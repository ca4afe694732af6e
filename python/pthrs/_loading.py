"""The work behind a checkpoint's reading methods: from names and keywords to named results."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from functools import cache
from itertools import chain, compress, count, islice, pairwise, repeat
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from ._base.dtypes import IN_NUMPY, NAMES, Array, carrier
from ._base.errors import CheckpointError, Within, listing
from ._base.limits import Budget
from ._base.patterns import Names, Rename, require_names
from ._base.progress import Progress
from ._base.threads import default_threads
from ._catalogue import Catalogue
from ._dtype_policy import for_dtype, reading_dtypes, require_dtype_matches
from ._notices import (
    is_quiet,
    warn_of_attributes,
    warn_of_setters,
    warn_of_tensors,
)
from ._read.buffers import ABSENT, Buffers, as_array, tie_equal_tensors
from ._read.checks import Scope, least_checked_slice
from ._read.options import ReadOptions
from ._read.planner import verified_records
from ._read.reader import in_rounds, read_ahead
from ._read.request import Request
from ._read.staging import needs_compute
from ._selection import rule_of, rules_of
from ._table.columns import Tensors
from ._table.info import describe
from ._table.records import DEFLATED, INT64_MAX
from ._table.slices import AnyIndex
from ._table.vectors import firsts, rises, vector

# A caller may pass new patterns for every tensor.
_MOST_DTYPE_CHOICES_KEPT = 16


def _scope(catalogue: Catalogue, options: ReadOptions, names: list[str], sliced: bool) -> Scope:
    """Return what a call that reads these tensors is to the checkpoint."""
    if getattr(options, "share_checks", False):
        return "rank"
    return "whole" if len(names) == len(catalogue) and not sliced else "part"


# Many tensors at once


def load_tensors(
    catalogue: Catalogue,
    options: ReadOptions,
    *,
    names: Names | None = None,
    exclude: Names | None = None,
    rename: Rename | None = None,
    index: Mapping[str, AnyIndex] | None = None,
    out: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Do the work of `Checkpoint.load`."""
    catalogue = for_dtype(catalogue, options)
    for keyword, given in (("index", index), ("out", out)):
        if not isinstance(given, Mapping | None):
            raise TypeError(f"{keyword} must map names to values, not be a {type(given).__name__}")
    if out and not all(map(catalogue.rows.__contains__, out)):
        out = _without_second_names(catalogue, options, out)
    if index or out:
        require_names(catalogue.label, catalogue.rows, chain(index or (), out or ()))
    chosen = _chosen_names(catalogue, names, exclude, out)
    keys = catalogue.renamed(chosen, rename)
    results, is_complete = _load(
        catalogue,
        options,
        chosen,
        index=list(map(index.get, chosen)) if index else None,
        out=list(map(out.get, chosen, repeat(ABSENT))) if out else None,
        scope=_scope(catalogue, options, chosen, sliced=bool(index)),
    )
    loaded = dict(zip(keys, results, strict=True))
    if is_complete:
        return loaded
    return {key: result for key, result in loaded.items() if result is not None}


def _chosen_names(
    catalogue: Catalogue, names: Names | None, exclude: Names | None, out: Mapping[str, Any] | None
) -> list[str]:
    """Return the names to load. With `out` and no `names`, they are its keys."""
    if names is None and out is not None:
        return list(out) if exclude is None else catalogue.select(list(out), exclude)
    if isinstance(names, Iterator):
        names = list(names)  # It is gone through twice.
    chosen = catalogue.select(names, exclude)
    unfilled = sorted(out.keys() - catalogue.select(names)) if out else []
    if unfilled:
        raise ValueError(f"out has buffers that names does not select: {listing(unfilled)}")
    return chosen


def _as_buffers(catalogue: Catalogue, options: ReadOptions, given: list[Any]) -> Buffers:
    if isinstance(given, _Converted):  # FORWARD
        return given.buffers
    convert = options.devices.as_array if options.devices else as_array
    return Buffers.of(catalogue.context.backend, given, convert)


def _without_second_names(
    catalogue: Catalogue, options: ReadOptions, out: Mapping[str, Any]
) -> dict[str, Any]:
    """Drop the names that the checkpoint lacks, where it fills their buffers by other names."""
    twins = _as_buffers(catalogue, options, list(out.values())).twins().tolist()
    twin_of = dict(zip(out, twins, strict=True))
    filled = {twin for name, twin in twin_of.items() if name in catalogue}
    return {name: out[name] for name in out if name in catalogue or twin_of[name] not in filled}


class _Loaded(NamedTuple):
    #: One for each name. `None` stands for a tensor that is left out.
    results: list[Any]
    is_complete: bool


def _load(
    catalogue: Catalogue,
    options: ReadOptions,
    names: list[str],
    *,
    index: list[AnyIndex] | None,
    out: list[Any] | None,
    scope: Scope,
    is_lookup: bool = False,
    is_forward: bool = False,  # FORWARD
) -> _Loaded:
    """Read the tensors with exactly these names in one request, and issue the call's warnings."""
    context = catalogue.context
    tensors, slots, _ = catalogue.columns(names)
    require_dtype_matches(catalogue, options)
    dtypes = reading_dtypes(catalogue, options, names)
    buffers = _as_buffers(catalogue, options, out) if out else None
    with nullcontext() if is_forward else Within(catalogue.label):
        if buffers and len(names) > 1:
            twins = buffers.twins()
            if not rises(twins):
                slots = tie_equal_tensors(
                    context, options, tensors, slots, twins, names.__getitem__
                )
        request = Request(
            context,
            options,
            tensors,
            slots,
            names.__getitem__,
            dtype=dtypes.codes,
            as_stored=dtypes.stored_by_request,
            may_overflow=dtypes.explicit.item,
            index=index,
            out=buffers,
            scope=scope,
        )
        results = request.load()
        is_complete = not (request.omissions.valueless or request.omissions.skipped)
        warn_of_tensors(catalogue, names, lookup=is_lookup)
        request.omissions.warn(catalogue.label)
    if out:
        # The caller gets back its own objects, and not the arrays that stood for them.
        results = [
            result if buffer is ABSENT or result is None else buffer
            for result, buffer in zip(results, out, strict=True)
        ]
    return _Loaded(results, is_complete)


# One tensor


def read_tensor(
    catalogue: Catalogue,
    options: ReadOptions,
    name: str,
    index: AnyIndex = None,
    out: Any = None,
    scope: Scope = "part",
) -> Any:
    """Do the work of `Checkpoint.read` and of a lookup."""
    needs_plan = options.mmap or options.progress or (options.devices and options.devices.in_use)
    if out is None and scope == "part" and not needs_plan:
        result = _plain_tensors(catalogue, options).read(name, index, options)
        if result is not None:
            return result
    catalogue = for_dtype(catalogue, options)
    catalogue.require(name)
    (result,), _ = _load(
        catalogue,
        options._replace(skip=False),
        [name],
        index=None if index is None else [index],
        out=None if out is None else [out],
        scope=scope,
        is_lookup=True,
    )
    return result


class _PlainTensors:
    """The tensors that the engine alone can read in some dtypes, with nothing to warn of.

    Planning takes a hundred NumPy calls, which is little for many tensors but most of the cost of
    one. So what does not depend on the index is settled here for all of them, once.
    """

    def __init__(self, catalogue: Catalogue, options: ReadOptions) -> None:
        catalogue = for_dtype(catalogue, options)
        require_dtype_matches(catalogue, options)
        names = catalogue.names()
        self._context = context = catalogue.context
        self._max_bytes = min(context.max_bytes, INT64_MAX)
        self._tensors, slots, partial = catalogue.columns(names)
        codes = reading_dtypes(catalogue, options, names).codes

        chosen = self._tensors.take(slots)
        is_plain = ~(partial | needs_compute(chosen, codes)) & (chosen.piece_count == 0)
        is_plain &= (chosen.method != DEFLATED) | (chosen.size <= self._max_bytes // 2)
        if not options.raw:
            # A dtype that NumPy lacks needs an extra, which only its own tensors may ask for.
            is_plain &= IN_NUMPY[codes]
        if not is_quiet(catalogue) or any(source.remote for source in chosen.sources):
            is_plain[:] = False
        entries = zip(slots[is_plain].tolist(), codes[is_plain].tolist(), strict=True)
        #: The slot of each, and the code of its result's dtype.
        self._entries = dict(zip(compress(names, is_plain.tolist()), entries, strict=True))

    def read(self, name: str, index: Any, options: ReadOptions) -> Any:
        """Return a tensor or a slice, or `None` if it takes a plan to read it or to say why not."""
        entry = self._entries.get(name)
        context = self._context
        if entry is None or context.closed:
            return None
        slot, code = entry
        tensors = self._tensors
        verified = verified_records(context)
        check_from = least_checked_slice(tensors, slot, options.verify, verified)
        target = (code, carrier(NAMES[code]))
        try:
            found = context.backend.read_tensor(
                tensors, slot, index, target, check_from, self._max_bytes, options.threads
            )
            if found is None:
                return None
            array, was_checked = found
            if was_checked:
                verified.add(tensors.sources[tensors.source.item(slot)], tensors.start.item(slot))
            return options.wrap(NAMES[code], [array], [None])[0] if options.wrap else array
        except CheckpointError:
            return None


def _plain_tensors(catalogue: Catalogue, options: ReadOptions) -> _PlainTensors:
    dtypes = (options.dtype, options.patterns, options.pattern_dtypes, options.cast, options.raw)
    by_dtypes: dict[Hashable, _PlainTensors] = catalogue.cache.setdefault(_PlainTensors, {})
    plain = by_dtypes.get(dtypes)
    if plain is None:
        if len(by_dtypes) >= _MOST_DTYPE_CHOICES_KEPT:
            by_dtypes.clear()
        plain = by_dtypes[dtypes] = _PlainTensors(catalogue, options)
    return plain


# Streams


def stream_tensors(
    catalogue: Catalogue,
    options: ReadOptions,
    *,
    names: Names | None = None,
    exclude: Names | None = None,
    rename: Rename | None = None,
    in_file_order: bool = True,
) -> Iterator[tuple[str, Any]]:
    """Do the work of `Checkpoint.stream`. It plans at once, so that a bad call fails at once.

    Unless they are `in_file_order`, the pairs come in the order of `names`.
    """
    catalogue = for_dtype(catalogue, options)
    chosen = catalogue.select(names, exclude)
    keys = catalogue.renamed(chosen, rename)
    with Within(catalogue.label):
        return _stream(catalogue, options, chosen, keys, in_file_order)


def _stream(
    catalogue: Catalogue,
    options: ReadOptions,
    names: list[str],
    keys: list[str],
    in_file_order: bool,
) -> Iterator[tuple[str, Any]]:
    tensors, slots, _ = catalogue.columns(names)
    require_dtype_matches(catalogue, options)
    dtypes = reading_dtypes(catalogue, options, names)
    order = _file_order(tensors, slots) if in_file_order else np.arange(len(names))
    request = Request(
        catalogue.context,
        options,
        tensors,
        slots[order],
        lambda position: names[order[position]],
        dtype=dtypes.codes[order],
        may_overflow=dtypes.explicit[order].item,
        share_ties=in_file_order,
        scope=_scope(catalogue, options, names, sliced=False),
        deliveries=lambda plan: in_rounds(plan.nbytes()),
    )
    warn_of_tensors(catalogue, names)
    request.omissions.warn(catalogue.label, skipped=False)
    return _pairs(catalogue.label, options, request, list(map(keys.__getitem__, order.tolist())))


def _file_order(tensors: Tensors, slots: Array) -> Array:
    """Return the order that goes through the files in turn, by where each tensor's bytes start."""
    leading = np.where(tensors.piece_count[slots], tensors.first_piece[slots], slots)
    file = firsts(tensors.file[leading], tensors.source[leading])
    return np.lexsort((tensors.offset[leading], tensors.start[leading], file))


def _pairs(
    label: str, options: ReadOptions, request: Request, keys: list[str]
) -> Iterator[tuple[str, Any]]:
    """Yield each result of a request under its position's key, a round being read ahead."""
    # Tied names follow one another.
    by_output = request.outputs.argsort(kind="stable")
    outputs = request.outputs[by_output]
    positions = request.asked[by_output]
    bounds = in_rounds(request.nbytes)
    with (
        Within(label),
        Progress(options.progress, int(request.nbytes.sum()), "Loading") as progress,
        closing(read_ahead(request.run, bounds)) as rounds,
    ):
        for first, last in pairwise(bounds):
            low, high = outputs.searchsorted([first, last]).tolist()
            results = request.deliver(first, next(rounds))
            # Each is popped as it is yielded, so that the caller's reference is the only one.
            stack = list(map(results.__getitem__, (outputs[low:high][::-1] - first).tolist()))
            del results
            progress.advance(int(request.nbytes[first:last].sum()))
            for key in map(keys.__getitem__, positions[low:high].tolist()):
                if stack[-1] is None:
                    del stack[-1]
                else:
                    yield key, stack.pop()
    request.omissions.warn(label)


# FORWARD: everything from here on.


def load(
    options: ReadOptions, catalogue: Catalogue, names: list[str], index: Any, out: Any, lookup: bool
) -> tuple[list[Any], bool]:
    scope = "part" if lookup else _scope(catalogue, options, names, bool(index))
    out = out and _Converted(out)
    loaded = _load(
        catalogue,
        options,
        names,
        index=index,
        out=out,
        scope=scope,
        is_lookup=lookup,
        is_forward=True,
    )
    return loaded.results, not loaded.is_complete


def stream(options: ReadOptions, catalogue: Catalogue, names: list[str], keys: list[str]) -> Any:
    return _stream(catalogue, options, names, keys, True)


class Lookups:
    def __init__(self, options: ReadOptions, catalogue: Catalogue) -> None:
        self._plain = _PlainTensors(catalogue, options)
        self._options = options._replace(threads=default_threads())

    def read(self, name: str, threads: int = 0) -> Any:
        options = self._options._replace(threads=threads) if threads else self._options
        return self._plain.read(name, None, options)


class _Converted(list[Any]):
    def __init__(self, buffers: Buffers) -> None:
        super().__init__(buffers.arrays)
        self.buffers = buffers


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
