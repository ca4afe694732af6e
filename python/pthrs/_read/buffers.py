"""Checking the buffers that a caller passes as `out`, all of them at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import compress, count, pairwise, repeat
from operator import attrgetter, is_, is_not
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._backends.protocol import Backend
from .._base.dtypes import CODES, DTYPES, NAMES, WIDTHS, Array, result_dtype
from .._base.errors import Namer, Within, quote
from .._base.progress import Progress
from .._table.columns import Tensors
from .._table.slices import Boxes, chunked
from .._table.vectors import are_distinct, dense_strides, distinct, firsts, spread, vector
from .context import Context
from .options import ReadOptions
from .planner import Given, Outputs, charge, plan_outputs, targets
from .reader import Reader, in_rounds

#: Stands for the buffer of a tensor that has none.
ABSENT = np.empty(0, np.uint8)
#: Gives a caller's object as an array, and the dtype that it holds if the array's is another.
AsArray: TypeAlias = Callable[[Any], tuple[Array, str | None]]

# In place of a dtype's code: there is no buffer, or no tensor can be read as its dtype.
_NO_BUFFER = -1
_UNUSABLE = -2
# Values can be converted to a kind that is no lower than their own.
_KIND_ORDER = {"bool": 0, "integer": 0, "bits": 0, "float": 1, "quantized": 1, "complex": 2}
_ELEMENTS_COMPARED_AT_ONCE = 1 << 20


def as_array(out: Any) -> tuple[Array, str | None]:
    """The `AsArray` for a NumPy array, or any other object with a writable buffer."""
    try:
        return np.asarray(out if isinstance(out, np.ndarray) else memoryview(out)), None
    except TypeError:
        raise TypeError(f"out must be a writable array, not {type(out).__name__}") from None


@lru_cache
def dtype_code(dtype: np.dtype[Any]) -> int:
    """Return the code of a buffer's dtype, which is negative if no tensor can be read as that."""
    return CODES.get(dtype.name, _UNUSABLE) if dtype.isnative else _UNUSABLE


class _Layouts(NamedTuple):
    """The rows of what a backend's `layouts` gives. Strides are in bytes."""

    address: Array
    writable: Array
    ndim: Array
    shape: Array
    strides: Array

    @classmethod
    def of(cls, matrix: Array) -> _Layouts:
        axes = (len(matrix) - 3) // 2
        return cls(matrix[0], matrix[1], matrix[2], matrix[3 : 3 + axes], matrix[3 + axes :])


class Buffers(NamedTuple):
    """The buffer for each of some tensors."""

    #: `ABSENT` for a tensor that has none.
    arrays: list[Array]
    #: The code of the dtype that each holds, which is negative if it is absent or of no use.
    dtype: Array
    #: What the backend's `layouts` gives for them.
    layout: Array

    @classmethod
    def of(cls, backend: Backend, given: list[Any], convert: AsArray) -> Buffers:
        """Return the caller's objects as buffers."""
        arrays = list(given)
        held_dtypes = {}
        for at in compress(count(), map(is_not, map(type, given), repeat(np.ndarray))):
            arrays[at], held_dtypes[at] = convert(given[at])
        dtype = vector(map(dtype_code, map(attrgetter("dtype"), arrays)))
        for at, held in held_dtypes.items():
            if held:
                dtype[at] = CODES[held]
        dtype[list(compress(count(), map(is_, arrays, repeat(ABSENT))))] = _NO_BUFFER
        return cls(arrays, dtype, backend.layouts(arrays))

    def take(self, chosen: Array) -> Buffers:
        """Return those at some positions."""
        arrays = list(map(self.arrays.__getitem__, chosen.tolist()))
        return Buffers(arrays, self.dtype[chosen], self.layout[:, chosen])

    def given(self) -> Given:
        """Return the arrays, with `None` for those that are absent."""
        arrays: Given = list(self.arrays)
        for at in np.flatnonzero(self.dtype == _NO_BUFFER).tolist():
            arrays[at] = None
        return arrays

    def twins(self) -> Array:
        """Return for each buffer the first that is the same memory, seen in the same way."""
        layouts = _Layouts.of(self.layout)
        positions = np.arange(len(self.dtype))
        is_usable = self.dtype >= 0
        if are_distinct(layouts.address[is_usable]):
            return positions
        # An absent or empty buffer is nobody's twin, so it gets a key of its own.
        apart = np.where(is_usable & layouts.shape.all(axis=0), -1, positions)
        return firsts(self.layout, self.dtype, apart)

    def check_fit(self, ndim: Array, shape: Array, name: Namer) -> None:
        """Refuse any buffer that cannot be filled with a result of its tensor's shape."""
        layouts = _Layouts.of(self.layout)
        is_given = self.dtype != _NO_BUFFER
        axes = min(len(shape), len(layouts.shape))
        misshapen = (layouts.ndim != ndim) | (layouts.shape[:axes] != shape[:axes]).any(axis=0)
        at = _first(is_given & misshapen)
        if at is not None:
            raise ValueError(
                f"out for {quote(name(at))} has shape {self.arrays[at].shape}, "
                f"but the result has shape {tuple(shape[: ndim[at], at].tolist())}"
            )
        at = _first(is_given & (layouts.writable == 0))
        if at is not None:
            raise ValueError(f"out for {quote(name(at))} is read-only")
        at = _first(self.dtype == _UNUSABLE)
        if at is not None:
            raise TypeError(
                f"out for {quote(name(at))} has dtype {self.arrays[at].dtype}, "
                "which no tensor can be read as"
            )
        at = _first(is_given & _overlap_themselves(layouts, WIDTHS[self.dtype]))
        if at is not None:
            raise ValueError(f"out for {quote(name(at))} has elements that share memory")

    def result_dtypes(self, stored: Array, asked: Array, as_stored: Array, name: Namer) -> Array:
        """Return the code of each result's dtype: what fills its buffer, or else the one `asked`.

        `as_stored` marks the tensors whose stored bits are wanted.
        """
        result = asked.copy()
        # There are few combinations, so each is looked at once.
        combination = (stored * len(NAMES) + self.dtype) * 2 + as_stored
        combination[self.dtype == _NO_BUFFER] = -1
        groups = [combination == each for each in distinct(combination[combination >= 0])]
        for members in sorted(groups, key=lambda members: int(members.argmax())):
            at = int(members.argmax())
            held = NAMES[self.dtype[at]]
            dtype = _dtype_that_fills(name(at), NAMES[stored[at]], held, bool(as_stored[at]))
            result[members] = CODES[dtype]
        return result

    def check_disjoint(self, backend: Backend, sources: list[Array], name: Namer) -> None:
        """Refuse buffers that overlap one another or a source: threads fill them in no order."""
        arrays = self.arrays + sources
        if len(arrays) < 2:
            return
        layout = backend.layouts(arrays) if sources else self.layout
        widths = np.append(WIDTHS[self.dtype], np.ones(len(sources), np.int64))
        for one, other in _pairs_that_may_overlap(_Layouts.of(layout), widths):
            if one >= len(self.arrays) or not np.shares_memory(arrays[one], arrays[other]):
                continue
            if other >= len(self.arrays):
                raise ValueError(f"out for {quote(name(one))} overlaps the checkpoint's own bytes")
            problem = f"out for {quote(name(one))} overlaps out for {quote(name(other))}"
            if (layout[:, one] == layout[:, other]).all():
                problem += (
                    "; they are one buffer, but the checkpoint holds different values for them; "
                    "untie them (in transformers, set tie_word_embeddings=False in the config)"
                )
            raise ValueError(problem)


def _first(marks: Array) -> int | None:
    """Return the position of the first that is true, if any is."""
    return int(marks.argmax()) if np.count_nonzero(marks) else None


# Dtypes


def converts(stored: str, dtype: str) -> bool:
    """Return whether a buffer of this dtype can take such values."""
    can_be_made = DTYPES[dtype].carrier == dtype or dtype in ("bfloat16", stored)
    return can_be_made and _KIND_ORDER[DTYPES[dtype].kind] >= _KIND_ORDER[DTYPES[stored].kind]


def _dtype_that_fills(name: str, stored: str, held: str, as_stored: bool) -> str:
    """Return the dtype to read a tensor as, for a buffer that holds `held`, or refuse that."""
    what = f"out for {quote(name)} has dtype {held}"
    if as_stored or DTYPES[stored].kind == "bits":
        target = result_dtype(stored, "stored", "floats")
        if held not in (target, f"uint{8 * DTYPES[target].width}"):
            raise TypeError(f"{what}, which cannot hold the bits of {stored}")
        return target
    if not converts(stored, held):
        advice = "pass dtype='stored' to receive the bits"
        raise TypeError(f"{what}, which {stored} cannot be converted to; {advice}")
    return held


# Overlaps


def _overlap_themselves(layouts: _Layouts, widths: Array) -> Array:
    """Return which arrays have an axis that steps within the extent of the axes inside it."""
    is_long = layouts.shape > 1
    if not np.count_nonzero((layouts.strides != dense_strides(layouts.shape) * widths) & is_long):
        return np.zeros(len(widths), bool)
    order = abs(layouts.strides).argsort(axis=0)
    lengths = np.take_along_axis(layouts.shape, order, axis=0)
    steps = np.take_along_axis(abs(layouts.strides), order, axis=0)
    moves = (lengths - 1) * steps
    inner_extent = widths + moves.cumsum(axis=0) - moves
    is_too_tight = (lengths > 1) & (steps < inner_extent)
    return np.asarray(is_too_tight.any(axis=0) & layouts.shape.all(axis=0))


def clusters(low: Array, high: Array) -> tuple[Array, Array]:
    """Find the spans that overlap others.

    Returns their positions, in the order of their starts, and where among those each cluster of
    overlapping spans begins.
    """
    order = low.argsort()
    overlaps_earlier = np.zeros(len(order), bool)
    overlaps_earlier[1:] = low[order][1:] < np.maximum.accumulate(high[order])[:-1]
    is_in_cluster = overlaps_earlier.copy()
    is_in_cluster[:-1] |= overlaps_earlier[1:]
    return order[is_in_cluster], np.flatnonzero(~overlaps_earlier[is_in_cluster])


def _pairs_that_may_overlap(layouts: _Layouts, widths: Array) -> Iterator[list[int]]:
    """Yield the sorted positions of each two arrays that may share memory."""
    moves = (layouts.shape - 1) * layouts.strides
    low = layouts.address + np.minimum(moves, 0).sum(axis=0)
    length = abs(moves).sum(axis=0) + widths
    filled = np.flatnonzero(layouts.shape.all(axis=0))
    members, starts = clusters(low[filled], (low + length)[filled])
    if not len(members):
        return
    members = filled[members]
    low = low[members]
    length = length[members]

    # Columns of one fused buffer all span one another, but lie apart within a row. So where all of
    # a cluster's arrays fit within the step that they have in common, only one row is compared.
    cluster, _ = spread(np.diff(starts, append=len(members)))
    steps = (layouts.strides * (layouts.shape > 1))[:, members]
    row_length = np.maximum(np.gcd.reduceat(abs(steps).max(axis=0), starts), 1)[cluster]
    cluster_low = low[starts][cluster]
    start_in_row = (low - cluster_low) % row_length
    moves_in_row = abs(moves[:, members]) * (steps % row_length != 0)
    length_in_row = moves_in_row.sum(axis=0) + widths[members]
    fits_row = np.logical_and.reduceat(start_in_row + length_in_row <= row_length, starts)[cluster]
    low = np.where(fits_row, cluster_low + start_in_row, low)
    high = low + np.where(fits_row, length_in_row, length)

    close, _ = clusters(low, high)
    for at, end in enumerate(low[close].searchsorted(high[close]).tolist()):
        for later in range(at + 1, end):
            yield sorted(members[close[[at, later]]].tolist())


# One buffer under several names, as in `out=model.state_dict()` with tied weights


def tie_equal_tensors(
    context: Context,
    options: ReadOptions,
    tensors: Tensors,
    slots: Array,
    twins: Array,
    name: Namer,
) -> Array:
    """Return the slots, with one for all the tensors that share a buffer and have equal values.

    `twins` is what `Buffers.twins` gave. safetensors cannot tie tensors, so it repeats them. Any
    that differ keep their slots, and are then refused for overlapping.
    """
    later = np.flatnonzero(twins != np.arange(len(slots)))
    ties = tensors.ties(slots)
    if ties is not None:
        later = later[ties[later] != ties[twins[later]]]
    slots = slots.copy()
    for at in later.tolist():
        first = twins[at]
        with Within(f"tensors {quote(name(first))} and {quote(name(at))}"):
            if _have_equal_bits(context, options, tensors, slots[[first, at]]):
                slots[at] = slots[first]
    return slots


def _have_equal_bits(context: Context, options: ReadOptions, tensors: Tensors, pair: Array) -> bool:
    """Return whether two tensors can be read and are the same, comparing a block at a time."""
    both = tensors.take(pair)
    traits = np.vstack([both.dtype, both.ndim, both.shape])
    if (traits[:, 0] != traits[:, 1]).any() or any(tensors.tensor(at).problem for at in pair):
        return False
    one = both.between(0, 1)
    charge(context.output_budget(), one.shape.prod(axis=0))
    blocks = chunked(Boxes.whole(one.shape, one.ndim), _ELEMENTS_COMPARED_AT_ONCE, one.strides)
    # Quantized tensors are compared by their values, since their scales may differ.
    options = options.with_dtype(None)._replace(mmap=False, raw=not both.special.any())
    readers = []
    for slot in pair:
        slots = np.full(len(blocks.owners), slot)
        outputs = Outputs(tensors, slots, targets(options, tensors.dtype[slots]), blocks.boxes)
        work = plan_outputs(context, options, outputs, scope="part")
        readers.append(Reader(context.backend, work, options.threads))

    quiet = Progress(None, 0, "")
    is_equal = True
    for first, last in pairwise(in_rounds(readers[0].plan.nbytes())):
        ones, others = (reader.run(first, last, quiet, 0) for reader in readers)
        for reader in readers:
            for error in reader.faults.values():
                raise error
        is_equal = all(map(_same_bytes, ones, others))
        del ones, others
        if not is_equal:
            break
    return is_equal


def _same_bytes(one: Array, other: Array) -> bool:
    return np.array_equal(one.reshape(-1).view(np.uint8), other.reshape(-1).view(np.uint8))
