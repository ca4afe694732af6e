"""Checking the buffers that a caller passes as `out`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._backends.protocol import Backend
from .._base.dtypes import CODES, DTYPES, NAMES, WIDTHS, Array, result_dtype
from .._base.errors import Namer, quote
from .._table.vectors import are_distinct, dense_strides, firsts, spread, vector

#: Stands for the buffer of a tensor that has none.
ABSENT = np.empty(0, np.uint8)
#: Gives a caller's object as an array, and the dtype that it holds if the array's is another.
AsArray: TypeAlias = Callable[[Any], tuple[Array, str | None]]

_RANK = {"bool": 0, "integer": 0, "bits": 0, "float": 1, "quantized": 1, "complex": 2}
_NONE, _UNUSABLE = -1, -2


def as_array(out: Any) -> tuple[Array, str | None]:
    """A NumPy array, or any other object with a writable buffer."""
    try:
        return np.asarray(out if isinstance(out, np.ndarray) else memoryview(out)), None
    except TypeError:
        raise TypeError(f"out must be a writable array, not {type(out).__name__}") from None


class Buffers(NamedTuple):
    """For each tensor: an array, its dtype's code, and its column of the backend's `layouts`."""

    arrays: list[Array]
    dtype: Array
    layout: Array

    @classmethod
    def of(cls, backend: Backend, given: list[Any], convert: AsArray) -> Buffers:
        arrays, names = list(given), {}
        for at in [at for at, out in enumerate(given) if type(out) is not np.ndarray]:
            arrays[at], names[at] = convert(given[at])
        dtypes = list(map(attrgetter("dtype"), arrays))
        codes = {d: CODES.get(d.name, _UNUSABLE) if d.isnative else _UNUSABLE for d in set(dtypes)}
        dtype = vector(map(codes.__getitem__, dtypes))
        for at, name in names.items():
            dtype[at] = CODES[name] if name else dtype[at]
        dtype[vector(map(is_not, arrays, repeat(ABSENT))) == 0] = _NONE
        return cls(arrays, dtype, backend.layouts(arrays))

    def take(self, chosen: Array) -> Buffers:
        arrays = list(map(self.arrays.__getitem__, chosen.tolist()))
        return Buffers(arrays, self.dtype[chosen], self.layout[:, chosen])

    def twins(self) -> Array:
        """For each buffer, the first that is the same memory seen in the same way."""
        every, given = np.arange(len(self.dtype)), self.dtype >= 0
        if are_distinct(self.layout[0, given]):
            return every
        apart = np.where(given & _axes(self.layout)[0].all(axis=0), -1, every)
        return firsts(self.layout, self.dtype, apart)

    def targets(self, ndim: Array, shape: Array, stored: Array, bits: Array, name: Namer) -> Array:
        """The dtype to convert each result to, so that it fills its buffer; or -1.

        `bits` marks those that are asked for as they are stored.
        """
        given, (sizes, strides) = self.dtype != _NONE, _axes(self.layout)
        axes = min(len(shape), len(sizes))

        def refuse(wrong: Array, kind: type[Exception], why: Callable[[int], str]) -> None:
            for at in (wrong & given).nonzero()[0][:1].tolist():
                raise kind(f"out for {quote(name(at))} {why(at)}")

        def shapes(at: int) -> str:
            result = tuple(shape[: ndim[at], at].tolist())
            return f"has shape {self.arrays[at].shape}, but the result has shape {result}"

        other = (self.layout[2] != ndim) | (sizes[:axes] != shape[:axes]).any(axis=0)
        refuse(other, ValueError, shapes)
        refuse(self.layout[1] == 0, ValueError, lambda _: "is read-only")
        unusable = "has dtype {0.dtype}, which no tensor can be read as".format
        refuse(self.dtype == _UNUSABLE, TypeError, lambda at: unusable(self.arrays[at]))
        if np.count_nonzero((strides != dense_strides(sizes) * WIDTHS[self.dtype]) & (sizes > 1)):
            tangled = _overlap_themselves(sizes, strides, WIDTHS[self.dtype])
            refuse(tangled, ValueError, lambda _: "has elements that share memory")
        pairs, targets = (stored * len(NAMES) + self.dtype) * 2 + bits, np.full(len(given), _NONE)
        for pair in dict.fromkeys(pairs[given].tolist()):
            own, (old, new) = given & (pairs == pair), divmod(pair // 2, len(NAMES))
            first = int(own.argmax())
            targets[own] = CODES[_target(name(first), NAMES[old], NAMES[new], bits[first])]
        return targets

    def check_disjoint(self, backend: Backend, sources: list[Array], name: Namer) -> None:
        """Refuse buffers that overlap one another or a source: threads fill them in no order."""
        arrays, layout, widths = self.arrays, self.layout, WIDTHS[self.dtype]
        if sources:
            arrays, widths = arrays + sources, np.append(widths, [1] * len(sources))
            layout = backend.layouts(arrays)
        for one, other in _meeting(layout, widths) if len(arrays) > 1 else ():
            if not np.shares_memory(arrays[one], arrays[other]):
                continue
            if other >= len(self.arrays):
                raise ValueError(f"out for {quote(name(one))} overlaps the checkpoint's own bytes")
            problem = f"out for {quote(name(one))} overlaps out for {quote(name(other))}"
            if (layout[:, one] == layout[:, other]).all():
                problem += (
                    "; they are one buffer, but what is read for them differs, so leave one out"
                )
            raise ValueError(problem)


def _axes(layout: Array) -> Sequence[Array]:
    middle = (len(layout) + 3) // 2
    return layout[3:middle], layout[middle:]


def converts(stored: str, dtype: str) -> bool:
    """Whether a buffer of this dtype can take such values."""
    producible = DTYPES[dtype].carrier == dtype or dtype in ("bfloat16", stored)
    return producible and _RANK[DTYPES[dtype].kind] >= _RANK[DTYPES[stored].kind]


def _target(name: str, stored: str, dtype: str, as_stored: bool) -> str:
    what = f"out for {quote(name)} has dtype {dtype}"
    if as_stored or DTYPES[stored].kind == "bits":
        target = result_dtype(stored, "stored", "floats")
        if dtype != target and dtype != f"uint{8 * DTYPES[target].width}":
            raise TypeError(f"{what}, which cannot hold the bits of {stored}")
        return target
    if not converts(stored, dtype):
        advice = "pass dtype='stored' to receive the bits"
        raise TypeError(f"{what}, which {stored} cannot be converted to; {advice}")
    return dtype


def _overlap_themselves(sizes: Array, strides: Array, widths: Array) -> Array:
    order = abs(strides).argsort(axis=0), np.arange(len(widths))
    lengths, steps = sizes[order], abs(strides)[order]
    moves = (lengths - 1) * steps
    tight = (lengths > 1) & (steps < widths + moves.cumsum(axis=0) - moves)
    return np.asarray(tight.any(axis=0) & sizes.all(axis=0))


def clusters(low: Array, high: Array) -> tuple[Array, Array]:
    """The spans that others overlap, in order, and where each cluster of them starts."""
    order = low.argsort()
    joins = np.zeros(len(order) + 1, bool)
    joins[1:-1] = low[order][1:] < np.maximum.accumulate(high[order])[:-1]
    crowded = joins[:-1] | joins[1:]
    return order[crowded], np.flatnonzero(~joins[:-1][crowded])


def _meeting(layout: Array, widths: Array) -> Iterator[list[int]]:
    """The pairs of arrays that may share memory."""
    sizes, strides = _axes(layout)
    moves, full = (sizes - 1) * strides, np.flatnonzero(sizes.all(axis=0))
    low = layout[0] + np.minimum(moves, 0).sum(axis=0)
    length = abs(moves).sum(axis=0) + widths
    members, starts = clusters(low[full], (low + length)[full])
    if not len(members := full[members]):
        return
    # Columns of one fused buffer all span one another, but lie apart within a row.
    cluster, _ = spread(np.diff(starts, append=len(members)))
    steps = (strides * (sizes > 1))[:, members]
    period = np.maximum(np.gcd.reduceat(abs(steps).max(axis=0), starts), 1)[cluster]
    low, length, base = low[members], length[members], low[members[starts]][cluster]
    place = (low - base) % period
    within = (abs(moves[:, members]) * (steps % period != 0)).sum(axis=0) + widths[members]
    folds = np.logical_and.reduceat(place + within <= period, starts)[cluster]
    low, length = np.where(folds, base + place, low), np.where(folds, within, length)
    close, _ = clusters(low, low + length)
    ends = low[close].searchsorted((low + length)[close]).tolist()
    for at, end in enumerate(ends):
        for later in range(at + 1, end):
            yield sorted(members[close[[at, later]]].tolist())
