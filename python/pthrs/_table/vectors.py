"""Operations on columns of integers that NumPy has no one call for.

A matrix has a row for each field or axis, and a column for each thing described.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from operator import getitem

import numpy as np

from .._base.dtypes import Array


def vector(numbers: Iterable[int]) -> Array:
    """Return these numbers as 64-bit integers, even if there are none."""
    return np.fromiter(numbers, np.int64)


def padded(tuples: Sequence[Sequence[int]], padding: int, rows: int = 1) -> tuple[Array, Array]:
    """Return a matrix of at least `rows` rows with a column for each tuple, and their lengths.

    `[(2, 3), (4,)]`, padded with 1, gives `[[2, 4], [3, 1]]` and `[2, 1]`.
    """
    lengths = vector(map(len, tuples))
    matrix = np.full((lengths.max(initial=rows), len(tuples)), padding, np.int64)
    is_given = np.arange(len(matrix)) < lengths[:, None]
    matrix.T[is_given] = vector(chain.from_iterable(tuples))
    return matrix, lengths


def unpadded(matrix: Array, lengths: Array) -> Iterator[tuple[int, ...]]:
    """Return each column as a tuple of its length: the reverse of `padded`."""
    columns = zip(*matrix.tolist(), strict=True)
    return map(getitem, columns, map(slice, lengths.tolist()))  # type: ignore[arg-type]


def spread(counts: Array) -> tuple[Array, Array]:
    """Return, for groups of these sizes in a row, each member's group and its position there.

    `[2, 0, 3]` gives `[0, 0, 2, 2, 2]` and `[0, 1, 0, 1, 2]`.
    """
    groups = np.repeat(np.arange(len(counts)), counts)
    group_starts = counts.cumsum() - counts
    return groups, np.arange(len(groups)) - group_starts[groups]


def any_set(numbers: Array) -> bool:
    """Return whether any is not zero. On a few, `ndarray.any` takes several times as long."""
    return bool(np.count_nonzero(numbers))


def rises(numbers: Array) -> bool:
    """Return whether each number is greater than the one before."""
    return len(numbers) < 2 or not np.count_nonzero(numbers[1:] <= numbers[:-1])


def are_distinct(numbers: Array) -> bool:
    """Return whether no number repeats."""
    return rises(numbers) or rises(np.sort(numbers))


def distinct(positions: Array) -> Array:
    """Return each position once, in order. `np.unique` would spend 10 ms importing `numpy.ma`."""
    return np.bincount(positions).nonzero()[0]


def firsts(*keys: Array) -> Array:
    """Return for each column the position of the first that equals it in all of these keys.

    A key is a vector or a matrix. `[7, 8, 7, 9, 8]` gives `[0, 1, 0, 3, 1]`.
    """
    matrix = np.vstack(keys)
    # The sort is stable, so each run of equal columns starts with the first of them.
    order = np.lexsort(matrix)
    starts_run = np.ones(len(order), bool)
    starts_run[1:] = np.diff(matrix[:, order]).any(axis=0)
    found = np.empty_like(order)
    found[order] = order[starts_run][starts_run.cumsum() - 1]
    return found


def rounds(weights: Array, most: int) -> list[int]:
    """Return the bounds of runs that each weigh no more than `most`, or else have one member.

    `[3, 3, 9, 1]`, with 6 at most, gives `[0, 2, 3, 4]`.
    """
    totals = weights.cumsum()
    bounds = [0]
    while bounds[-1] < len(weights):
        first = bounds[-1]
        weight_before = totals[first] - weights[first]
        end = int(totals.searchsorted(weight_before + most, "right"))
        bounds.append(max(end, first + 1))
    return bounds


def dense_strides(shape: Array) -> Array:
    """Return the strides, in elements, of row-major tensors of these shapes."""
    strides = np.ones_like(shape)
    strides[:-1] = np.maximum(shape[:0:-1], 1).cumprod(axis=0)[::-1]
    return strides


def grouped(keys: Array, chosen: Array) -> Iterator[tuple[int, Array]]:
    """Return each key that the chosen positions have, in order, with the positions that have it.

    Keys `[5, 4, 5, 4]` and positions `[0, 1, 2]` give `(4, [1])` and `(5, [0, 2])`.
    """
    chosen = chosen[keys[chosen].argsort(kind="stable")]
    sorted_keys = keys[chosen]
    changes = (sorted_keys[1:] != sorted_keys[:-1]).nonzero()[0] + 1
    bounds = [0, *changes.tolist(), len(chosen)] if len(chosen) else []
    return ((int(sorted_keys[first]), chosen[first:last]) for first, last in pairwise(bounds))
