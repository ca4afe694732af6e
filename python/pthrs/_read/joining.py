"""Indices that are lists: several boxes of a tensor, side by side in one result."""

from __future__ import annotations

from itertools import chain, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from .._backends.protocol import Backend
from .._base.dtypes import Array
from .._base.errors import Namer, quote
from .._table.slices import AnyIndex, Boxes
from .._table.vectors import spread, vector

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


class Joins(NamedTuple):
    """The boxes that make up each result, in order. One whose index is no list has one box."""

    #: How many boxes each result has.
    counts: Array
    boxes: Boxes
    #: Where each box lies in its result, along the stored axes.
    corner: Array

    def owners(self) -> Array:
        """Return the result that each box is for."""
        return spread(self.counts)[0]

    def take(self, chosen: Array) -> Joins:
        """Return those of the results at some positions."""
        first_box = self.counts.cumsum() - self.counts
        owners, number = spread(self.counts[chosen])
        kept = first_box[chosen][owners] + number
        return Joins(self.counts[chosen], self.boxes.take(kept), self.corner[:, kept])

    def extents(self) -> Boxes:
        """Return for each result a box with its shape and axes. Where that starts means nothing."""
        last_box = self.counts.cumsum() - 1
        boxes = self.boxes.take(last_box)
        return boxes._replace(shape=self.corner[:, last_box] + boxes.shape)

    def keys(self) -> Array:
        """Return numbers that are equal for the results that are made of the same ranges."""
        ranges = np.vstack([self.boxes.start, self.boxes.step, self.boxes.shape]).T
        bounds = pairwise([0, *self.counts.cumsum().tolist()])
        seen: dict[bytes, int] = {}
        return vector([seen.setdefault(ranges[low:high].tobytes(), low) for low, high in bounds])


class _Lists:
    """How the parts of some indices, all in one row, are grouped into those indices."""

    def __init__(self, counts: Array, name: Namer) -> None:
        self._name = name
        self.counts = counts
        #: Each part's index, and each index's first part.
        self.owners, _ = spread(counts)
        self.first_part = counts.cumsum() - counts

    def any_part(self, marks: Array) -> Array:
        """Return for each index whether any of its parts is marked."""
        return np.asarray(np.logical_or.reduceat(marks, self.first_part, axis=-1))

    def varies(self, values: Array) -> Array:
        """Return for each index, and each row, whether its parts differ in these values."""
        return self.any_part(values != values[..., self.first_part[self.owners]])

    def refuse(self, is_wrong: Array, kind: type[Exception], reason: str) -> None:
        """Raise for the first index that is wrong, if any is."""
        if is_wrong.any():
            raise kind(f"index for {quote(self._name(int(is_wrong.argmax())))}: {reason}")


def resolve(
    backend: Backend, indices: list[AnyIndex], shape: Array, ndim: Array, name: Namer
) -> tuple[Boxes, Joins | None]:
    """Return each index as a box. If any is a list, those are only the `extents` of the joins."""
    given: list[Any] = indices
    if not any(map(issubclass, set(map(type, given)), repeat(list))):
        return backend.boxes(given, shape, ndim, name), None

    is_list = np.array(list(map(isinstance, given, repeat(list))))
    parts_by_index = [index if isinstance(index, list) else [index] for index in given]
    parts = list(chain.from_iterable(parts_by_index))
    lists = _Lists(vector(map(len, parts_by_index)), name)
    lists.refuse(lists.counts == 0, ValueError, "a list must have at least one slice")
    # To NumPy a list of integers, or of tuples of them, is an array of positions.
    has_slice = [slice in map(type, part if isinstance(part, tuple) else [part]) for part in parts]
    lists.refuse(is_list & lists.any_part(~np.array(has_slice)), TypeError, _NOT_SLICES)

    owners = lists.owners
    boxes = backend.boxes(parts, shape[:, owners], ndim[owners], lambda at: name(int(owners[at])))
    lengths = boxes.shape * _joining_axes(lists, boxes, shape, ndim)[:, owners]
    # A view with no stride can be so long that a few of it overflow.
    total = np.add.reduceat(lengths.sum(axis=0), lists.first_part, dtype=float)
    lists.refuse((lists.counts > 1) & (total >= 2.0**63), ValueError, "the result is too long")
    length_before = lengths.cumsum(axis=1) - lengths
    corner = length_before - length_before[:, lists.first_part[owners]]
    joins = Joins(lists.counts, boxes, corner)
    return joins.extents(), joins


def _joining_axes(lists: _Lists, boxes: Boxes, shape: Array, ndim: Array) -> Array:
    """Return a matrix that marks, for each index, the stored axis along which its parts join."""
    stored_axes = np.arange(len(shape))[:, None]
    if boxes.axes is None:
        is_in_result = stored_axes < ndim
    else:
        is_unlike = lists.varies(boxes.ndim) | lists.varies(boxes.axes).any(axis=0)
        lists.refuse(is_unlike, ValueError, _UNLIKE)
        is_in_result = (boxes.axes[:, None, lists.first_part] == stored_axes).any(axis=0)

    along = lists.varies(boxes.start) | lists.varies(boxes.step) | lists.varies(boxes.shape)
    has_several = along.sum(axis=0) > 1
    if has_several.any():
        axes = " and ".join(map(str, np.flatnonzero(along[:, has_several.argmax()]).tolist()))
        reason = f"the parts of a list differ along axes {axes}, but can be joined along only one"
        lists.refuse(has_several, ValueError, reason)
    lists.refuse((along & ~is_in_result).sum(axis=0) > 0, ValueError, _BY_INTEGER)
    # Parts that are all alike, as the empty shares of a last rank are, join where they are cut.
    is_cut = is_in_result & (boxes.shape[:, lists.first_part] != shape)
    along |= is_cut & ~along.any(axis=0)
    lists.refuse((lists.counts > 1) & (along.sum(axis=0) != 1), ValueError, _ALIKE)
    return along
