"""Indices that are lists: several boxes of a tensor, side by side in one result."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from .._backends.protocol import Backend
from .._base.dtypes import Array
from .._base.errors import Namer, quote
from .._table.slices import AnyIndex, Boxes
from .._table.vectors import spread, vector


class Joins(NamedTuple):
    """The boxes that make up each result, in order. One whose index is no list has one box.

    Attributes:
        counts: How many boxes each result has.
        corner: Where each box lies in its result, along the stored axes.
    """

    counts: Array
    boxes: Boxes
    corner: Array

    def owners(self) -> Array:
        """The result that each box is for."""
        return spread(self.counts)[0]

    def take(self, chosen: Array) -> Joins:
        owners, number = spread(self.counts[chosen])
        own = (self.counts.cumsum() - self.counts)[chosen][owners] + number
        return Joins(self.counts[chosen], self.boxes.take(own), self.corner[:, own])

    def extents(self) -> Boxes:
        """For each result, a box with its shape and axes. Where that starts means nothing."""
        last = self.counts.cumsum() - 1
        boxes = self.boxes.take(last)
        return boxes._replace(shape=self.corner[:, last] + boxes.shape)

    def keys(self) -> Array:
        """Numbers that are equal for the results that are made of the same ranges."""
        ranges, bounds = np.vstack(self.boxes[:3]).T, pairwise([0, *self.counts.cumsum().tolist()])
        seen: dict[bytes, int] = {}
        return vector([seen.setdefault(ranges[a:b].tobytes(), a) for a, b in bounds])


def resolve(
    backend: Backend, indices: list[AnyIndex], shape: Array, ndim: Array, name: Namer
) -> tuple[Boxes, Joins | None]:
    """Each index as a box. If any is a list, those are only the `extents` of the joins."""
    given: list[Any] = indices
    if not any(map(issubclass, set(map(type, given)), repeat(list))):
        return backend.boxes(given, shape, ndim, name), None

    def refuse(wrong: Array, kind: type[Exception], why: Callable[[int], str]) -> None:
        for at in np.flatnonzero(wrong)[:1].tolist():
            raise kind(f"index for {quote(name(at))}: {why(at)}")

    listed = np.array(list(map(isinstance, given, repeat(list))))
    lists = [index if isinstance(index, list) else [index] for index in given]
    counts, parts = vector(map(len, lists)), list(chain.from_iterable(lists))
    refuse(counts == 0, ValueError, lambda _: "a list must have at least one slice")
    owners, first = spread(counts)[0], counts.cumsum() - counts

    def in_any_part(marks: Array) -> Array:
        return np.asarray(np.logical_or.reduceat(marks, first, axis=-1))

    def varies(matrix: Array) -> Array:
        return in_any_part(matrix != matrix[..., first[owners]])

    # To NumPy a list of integers, or of tuples of them, is an array of positions.
    sliced = [slice in map(type, part if isinstance(part, tuple) else [part]) for part in parts]
    refuse(listed & in_any_part(~np.array(sliced)), TypeError, lambda _: _NOT_SLICES)
    boxes = backend.boxes(parts, shape[:, owners], ndim[owners], lambda at: name(int(owners[at])))
    if boxes.axes is not None:
        refuse(varies(boxes.ndim) | varies(boxes.axes).any(axis=0), ValueError, lambda _: _UNLIKE)

    along = varies(boxes.start) | varies(boxes.step) | varies(boxes.shape)
    refuse(along.sum(axis=0) > 1, ValueError, lambda at: _several(along[:, at]))
    stored = np.arange(len(shape))[:, None]
    kept = stored < ndim if boxes.axes is None else (boxes.axes[:, None, first] == stored).any(0)
    refuse((along & ~kept).sum(axis=0) > 0, ValueError, lambda _: _BY_INTEGER)
    # Parts that are all alike, as the empty shares of a last rank are, join where they are cut.
    cut = kept & (boxes.shape[:, first] != shape)
    along |= cut & ~along.any(axis=0)
    refuse((counts > 1) & (along.sum(axis=0) != 1), ValueError, lambda _: _ALIKE)

    lengths = boxes.shape * along[:, owners]
    # A view with no stride can be so long that a few of it overflow.
    total = np.add.reduceat(lengths.sum(axis=0), first, dtype=float)
    refuse((counts > 1) & (total >= 2.0**63), ValueError, lambda _: "the result is too long")
    before = lengths.cumsum(axis=1) - lengths
    joins = Joins(counts, boxes, before - before[:, first[owners]])
    return joins.extents(), joins


def _several(along: Array) -> str:
    axes = " and ".join(map(str, np.flatnonzero(along).tolist()))
    return f"the parts of a list differ along axes {axes}, but can be joined along only one"


_NOT_SLICES = (
    "each part of a list must be a slice, or a tuple with one; "
    "to pick position i, write slice(i, i + 1)"
)
_UNLIKE = "the parts of a list must have their integers and their None in the same places"
_BY_INTEGER = (
    "the parts of a list differ in an integer, which leaves no axis to join them along; "
    "write slice(i, i + 1) for it"
)
_ALIKE = "the parts of a list are all the same, so nothing says along which axis to join them"
