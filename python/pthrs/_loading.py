"""The work behind a checkpoint's reading methods: from names and keywords to named results."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import chain, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from ._base.dtypes import Array
from ._base.errors import CheckpointError, Within, listing
from ._base.patterns import Names, Rename, require_names
from ._base.progress import Progress
from ._catalogue import Catalogue
from ._dtype_policy import (
    for_dtype,
    reading_dtypes,
    refuse_codes_in_floats,
    require_dtype_matches,
    weights_by_codes,
)
from ._notices import (
    is_quiet,
    warn_of_tensors,
)
from ._read.buffers import ABSENT, Buffers, as_array, tie_equal_tensors
from ._read.checks import Scope
from ._read.options import ReadOptions
from ._read.reader import in_rounds, read_ahead
from ._read.request import Request
from ._read.single import SingleReader
from ._table.columns import Tensors
from ._table.slices import AnyIndex
from ._table.vectors import firsts, rises

# A caller may pass new patterns for every tensor.
_MOST_DTYPE_CHOICES_KEPT = 16
# A tiny tensor costs little but its system calls, which neighbours in one plan share. So after this
# many lookups in saved order, the next ones are read together, if as many fit in the bytes allowed.
_LEAST_RUN = 32
_MOST_BYTES_AHEAD = 1 << 20
_MOST_TENSORS_AHEAD = 1024


def _scope(catalogue: Catalogue, options: ReadOptions, names: list[str], sliced: bool) -> Scope:
    """Return what a call that reads these tensors is to the checkpoint."""
    if options.share_checks:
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
) -> _Loaded:
    """Read the tensors with exactly these names in one request, and issue the call's warnings."""
    context = catalogue.context
    tensors, slots, _ = catalogue.columns(names)
    require_dtype_matches(catalogue, options)
    dtypes = reading_dtypes(catalogue, options, names)
    buffers = _as_buffers(catalogue, options, out) if out else None
    with Within(catalogue.label):
        if buffers:
            refuse_codes_in_floats(catalogue, names, buffers.dtype)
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
    """Do the work of `Checkpoint.read`."""
    needs_plan = options.mmap or options.progress or (options.devices and options.devices.in_use)
    fills_with_codes = out is not None and name in weights_by_codes(catalogue)
    if scope == "part" and not (needs_plan or options.share_checks or fills_with_codes):
        result = _single_reader(catalogue, options).read(name, index, out, options)
        if result is not None:
            return result
    return _read_by_plan(catalogue, options, name, index, out, scope)


def _read_by_plan(
    catalogue: Catalogue, options: ReadOptions, name: str, index: AnyIndex, out: Any, scope: Scope
) -> Any:
    catalogue = for_dtype(catalogue, options)
    catalogue.require(name)
    (result,), _ = _load(
        catalogue,
        options._replace(skip=False),
        [name],
        index=None if index is None else [index],
        out=None if out is None else [out],
        scope="rank" if options.share_checks else scope,
        is_lookup=True,
    )
    return result


def _single_reader(catalogue: Catalogue, options: ReadOptions) -> SingleReader:
    """Return the catalogue's reader for the dtypes asked for, making it on first use."""
    key = (options.dtype, options.patterns, options.pattern_dtypes, options.cast, options.raw)
    readers: dict[Hashable, SingleReader] = catalogue.cache.setdefault(SingleReader, {})
    reader = readers.get(key)
    if reader is None:
        catalogue = for_dtype(catalogue, options)
        require_dtype_matches(catalogue, options)
        # A read that comes with a warning is left to `_load`.
        names = catalogue.names() if is_quiet(catalogue) else []
        dtype = reading_dtypes(catalogue, options, names).codes
        columns = catalogue.columns(names)
        reader = SingleReader(catalogue.context, names, columns, dtype, raw=options.raw)
        if len(readers) >= _MOST_DTYPE_CHOICES_KEPT:
            readers.clear()
        readers[key] = reader
    return reader


class Lookups:
    """Does the work of `checkpoint[name]`, reading ahead in a run of tiny tensors.

    Threads share it with no lock. A tensor read ahead is popped, so it is given out only once.
    """

    def __init__(self, catalogue: Catalogue, options: ReadOptions) -> None:
        self._catalogue = catalogue
        self._options = options
        self._reader = _single_reader(catalogue, options)
        self._ahead: dict[str, Any] = {}
        # The reader's positions that have been read in order.
        self._run_start = 0
        self._run_end = 0

    def read(self, name: str) -> Any:
        """Return a whole tensor."""
        result = self._ahead.pop(name, None)
        if result is not None and not self._catalogue.context.closed:
            return result
        result = self._reader.read(name, None, None, self._options)
        if result is None:
            return _read_by_plan(self._catalogue, self._options, name, None, None, "part")
        position = self._reader.positions[name]
        if position != self._run_end:
            self._run_start = position
        self._run_end = position + 1
        if self._run_end - self._run_start >= _LEAST_RUN:
            self._read_ahead(position + 1)
        return result

    def _read_ahead(self, first: int) -> None:
        """Read up to twice as many tensors as the run has had, if enough of them fit."""
        count = min(2 * (first - self._run_start), _MOST_TENSORS_AHEAD)
        last = min(first + count, self._reader.end_within(first, _MOST_BYTES_AHEAD))
        if last - first < _LEAST_RUN:
            self._run_start = first
            return
        self._run_end = last
        # Whatever fails is read again when it is asked for, to say why.
        with suppress(CheckpointError):
            self._ahead = self._reader.read_range(first, last, self._options)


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
