"""Operations on columns of integers that NumPy has no one call for.

A matrix has a row for each field or axis, and a column for each thing described.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from operator import getitem

import numpy as np

from .._base.dtypes import Array


def vector(numbers: Iterable[int]) -> Array:
    return np.fromiter(numbers, np.int64)


def padded(tuples: Sequence[Sequence[int]], padding: int, rows: int = 1) -> tuple[Array, Array]:
    """A matrix of at least `rows` rows with a column for each tuple, and their lengths."""
    lengths = vector(map(len, tuples))
    matrix = np.full((lengths.max(initial=rows), len(tuples)), padding, np.int64)
    matrix.T[np.arange(len(matrix)) < lengths[:, None]] = vector(chain.from_iterable(tuples))
    return matrix, lengths


def unpadded(matrix: Array, lengths: Array) -> Iterator[tuple[int, ...]]:
    """The reverse of `padded`."""
    return map(getitem, zip(*matrix.tolist(), strict=True), map(slice, lengths.tolist()))  # type: ignore[arg-type]


def spread(counts: Array) -> tuple[Array, Array]:
    """For groups of these sizes in a row: each member's group, and its position there."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (counts.cumsum() - counts)[groups]


def rises(numbers: Array) -> bool:
    return len(numbers) < 2 or not np.count_nonzero(numbers[1:] <= numbers[:-1])


def are_distinct(numbers: Array) -> bool:
    return rises(numbers) or rises(np.sort(numbers))


def distinct(positions: Array) -> Array:
    """Each position once, in order. `np.unique` would spend 10 ms on importing `numpy.ma`."""
    return np.bincount(positions).nonzero()[0]


def firsts(*keys: Array) -> Array:
    """For each column, the first that equals it in all of these vectors and matrices."""
    matrix = np.vstack(keys)
    order = np.lexsort(matrix)
    new = np.ones(len(order), bool)
    new[1:] = np.diff(matrix[:, order]).any(axis=0)
    found = np.empty_like(order)
    found[order] = order[new][new.cumsum() - 1]
    return found


def rounds(weights: Array, most: int) -> list[int]:
    """The bounds of runs that each weigh no more than `most`, or else have one member."""
    totals, bounds = weights.cumsum(), [0]
    while (first := bounds[-1]) < len(weights):
        fitting = totals.searchsorted(totals[first] - weights[first] + most, "right")
        bounds.append(max(int(fitting), first + 1))
    return bounds


def dense_strides(shape: Array) -> Array:
    """The strides, in elements, of row-major tensors of these shapes."""
    strides = np.ones_like(shape)
    strides[:-1] = np.maximum(shape[:0:-1], 1).cumprod(axis=0)[::-1]
    return strides


def grouped(keys: Array, chosen: Array) -> Iterator[tuple[int, Array]]:
    """Each key that the chosen positions have, with the positions that have it."""
    chosen = chosen[keys[chosen].argsort(kind="stable")]
    own = keys[chosen]
    bounds = [0, *((own[1:] != own[:-1]).nonzero()[0] + 1).tolist(), len(own)]
    return ((int(own[first]), chosen[first:last]) for first, last in pairwise(bounds) if last)
