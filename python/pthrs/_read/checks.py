"""Which CRCs a call checks, and when. No other code decides that.

With `verify="auto"` a call checks each storage that it reads from. Where that takes more reading
than the call does anyway, it is done once for each open checkpoint, and is left out only if it
would defeat the call: for a mapping, and for a small part of a large or remote storage.
"""

from collections import deque
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from .._base.dtypes import Array
from .._io.sources import Source
from .._table.columns import Tensors
from .._table.plan import UNCHECKED, Parts
from .._table.records import DEFLATED, INT64_MAX
from .._table.slices import intersect
from .._table.vectors import any_set, are_distinct, distinct, firsts, grouped, spread

#: What a call is to the checkpoint, which decides what `verify="auto"` may leave unchecked.
#:
#: - "whole": it reads everything, or writes what it reads. Only mappings go unchecked.
#: - "part": it reads some tensors or slices. So do small parts of large or remote storages.
#: - "chunk": as "part", but calls that together cover a tensor check all its storages.
#: - "rank": other processes read the other slices, and each storage is left to one of them.
Scope: TypeAlias = Literal["whole", "part", "chunk", "rank"]

# Checking a local storage of this size takes a few milliseconds.
_ALWAYS_CHECKED_BYTES = 16 << 20
# A larger one is checked if that multiplies what is read by at most this.
_LOCAL_FACTOR = 16
# Multiples of this, less their whole parts, are spread evenly between 0 and 1.
_GOLDEN_RATIO = 0.6180339887498949
_MOST_BATCHES = 16


def least_checked_read(size: Any, remote: Any) -> Any:
    """Return how many bytes of a storage a "part" call must read for it to be checked.

    The arguments are a number and a boolean, or arrays of them, so choices are made by multiplying.
    """
    local_least = 1 + (size > _ALWAYS_CHECKED_BYTES) * ((size - 1) // _LOCAL_FACTOR)
    remote_least = 1 + size // 2
    return local_least + remote * (remote_least - local_least)


class _Batch(NamedTuple):
    """Records as columns: each one's position in `sources`, and its start there."""

    sources: list[Source]
    source: Array
    start: Array


class VerifiedRecords:
    """The records of one open checkpoint that have passed their CRCs.

    Threads share it with no lock, since a race only has a record checked again.
    """

    def __init__(self) -> None:
        self._starts: dict[Source, set[int]] = {}
        # Most checkpoints are loaded once and closed, so batches are indexed only when asked about.
        self._batches: deque[_Batch] = deque()

    def __bool__(self) -> bool:
        return bool(self._starts or self._batches)

    def add(self, source: Source, start: int) -> None:
        self._starts.setdefault(source, set()).add(start)

    def add_all(self, copies: Tensors, chosen: Array) -> None:
        """Add the records of the copies at these positions."""
        self._batches.append(_Batch(copies.sources, copies.source[chosen], copies.start[chosen]))
        if len(self._batches) > _MOST_BATCHES:
            self._index_batches()

    def has(self, source: Source, start: int) -> bool:
        if self._batches:
            self._index_batches()
        return start in self._starts.get(source, ())

    def has_each(self, copies: Tensors, chosen: Array) -> Array:
        """Return which copies are at one of these positions and have a record that has passed."""
        self._index_batches()
        passed = np.zeros(len(copies), bool)
        for number, positions in grouped(copies.source, chosen):
            starts = self._starts.get(copies.sources[number], set())
            passed[positions] = list(map(starts.__contains__, copies.start[positions].tolist()))
        return passed

    def _index_batches(self) -> None:
        with suppress(IndexError):  # Another thread may take the last one.
            while self._batches:
                batch = self._batches.popleft()
                for number, positions in grouped(batch.source, np.arange(len(batch.source))):
                    starts = self._starts.setdefault(batch.sources[number], set())
                    starts.update(batch.start[positions].tolist())


def least_checked_slice(
    tensors: Tensors, slot: int, verify: bool | None, verified: VerifiedRecords
) -> int:
    """Return how many bytes of its storage a slice of one tensor must hold for it to be checked.

    This is `due_by_default` for a "part" call with one copy.
    """
    if verify is False or not tensors.crc.item(slot):
        return INT64_MAX
    if verify or tensors.method.item(slot) == DEFLATED:
        return 0
    size: int = tensors.size.item(slot)
    source = tensors.sources[tensors.source.item(slot)]
    if verified.has(source, tensors.start.item(slot)):
        return size
    return int(least_checked_read(size, source.remote))


def holds_anchor(tensors: Tensors, slots: Array, parts: Parts) -> Array:
    """Return which of the parts of these tensors hold the anchor of their storage.

    A storage's anchor is one element of the first of these tensors, or of their pieces, that lies
    in it. Every process finds the same one, so of the calls that cover a tensor between them, one
    holds it. Anchors are scattered, so that ranks hold about as many each.
    """
    counts = tensors.piece_count[slots]
    sharded, number = spread(counts)
    stored = distinct(np.append(slots[counts == 0], tensors.first_piece[slots][sharded] + number))
    stored = stored[tensors.shape[:, stored].all(axis=0)]
    _, first_in_record = np.unique(tensors.record[stored], return_index=True)
    # A computed tensor may read records other than its own, such as those of its scales.
    has_anchor = tensors.special != 0
    has_anchor[stored[first_in_record]] = True

    shape = parts.tensors.shape
    fraction = (0.5 + parts.slots * _GOLDEN_RATIO) % 1
    anchors = np.minimum((fraction * shape).astype(np.int64), shape - 1)
    met, _ = intersect(parts.boxes, anchors, np.ones_like(anchors))
    return np.asarray(has_anchor[parts.slots] & met.shape.all(axis=0))


def due_by_default(
    copies: Tensors,
    scope: Scope,
    verified: VerifiedRecords,
    *,
    mapped: Array | None,
    anchored: Array | None,
) -> Array:
    """Return which copies have a record that `verify="auto"` checks.

    Args:
        mapped: Which of them are mapped instead of read, if any are.
        anchored: Which hold their storage's anchor, in the scopes that have those.
    """
    has_crc = copies.crc != 0
    if not any_set(has_crc) or (scope == "whole" and mapped is None and not verified):
        return np.asarray(has_crc)
    bytes_read = _bytes_read(copies, mapped)
    # A deflated record is inflated to its end, whatever is wanted of it.
    is_free = (bytes_read >= copies.size) | (copies.method == DEFLATED)
    if not any_set(~is_free):
        return np.asarray(has_crc)

    if scope == "whole":
        wanted = has_crc if mapped is None else bytes_read > 0
    elif scope == "rank":
        wanted = np.zeros(len(copies), bool)
    else:
        remote = np.array([source.remote for source in copies.sources])[copies.source]
        wanted = bytes_read >= least_checked_read(copies.size, remote)
    if anchored is not None:
        wanted = wanted | (np.isin(copies.record, copies.record[anchored]) & (bytes_read > 0))
    if verified:
        wanted = wanted & ~verified.has_each(copies, np.flatnonzero(wanted & ~is_free))
    return np.asarray(has_crc & (is_free | wanted))


def _bytes_read(copies: Tensors, mapped: Array | None) -> Array:
    """Return, for each copy, at most how many bytes of its record all the copies read."""
    held = copies.held()
    if mapped is not None:
        held = np.where(mapped, 0, held)
    if are_distinct(copies.record):
        return held
    # A view counts once, however many buffers receive it.
    _, record = np.unique(copies.record, return_inverse=True)
    start, _ = copies.spans()
    strides = abs(copies.strides) * (copies.shape > 1)
    is_first = firsts(record, start, held, copies.shape, strides) == np.arange(len(copies))
    return np.asarray(np.bincount(record, held * is_first)[record])


def schedule(copies: Tensors, due: Array, delivery: Array | None) -> Array:
    """Return `Plan.check` for some copies, given which have a record that is to be checked.

    `delivery` numbers the groups of copies whose results are handed over together, if there are
    several. A record's CRC is settled within the first group that uses it, so that nothing
    unchecked is handed over. Until then it keeps pace with the copies, so that a storage which is
    copied in several rounds is read only once.
    """
    if are_distinct(copies.record):
        return np.where(due, copies.size, UNCHECKED)
    numbers, record = np.unique(copies.record, return_inverse=True)
    if delivery is not None:
        first_delivery = np.full(len(numbers), delivery.max())
        np.minimum.at(first_delivery, record, delivery)
        due = due & (delivery == first_delivery[record])
    _, end = copies.spans()
    # Only a record's last copy takes the CRC to the end, where it is compared.
    check = np.where(due, np.minimum(end, copies.size - 1), UNCHECKED)
    last_copy = np.full(len(numbers), -1)
    np.maximum.at(last_copy, record[due], np.flatnonzero(due))
    last_copy = last_copy[last_copy >= 0]
    check[last_copy] = copies.size[last_copy]
    return check
