"""Which CRCs a call checks, and when. No other code decides that."""

import numpy as np

from .._base.dtypes import Array
from .._table.columns import Tensors
from .._table.plan import UNCHECKED
from .._table.vectors import are_distinct, firsts


def checks(copies: Tensors, verify: bool | None, mapped: Array | None, deliveries: Array) -> Array:
    """`Plan.check` for these copies, of which some are `mapped` instead of read.

    A record's CRC is settled within the first of the `deliveries` that uses it, so that nothing
    unchecked is handed over. Until then it keeps pace with the copies, so that a storage which is
    copied in several rounds is read only once.
    """
    due = (copies.crc != 0) & (verify is not False)
    if not np.count_nonzero(due if verify or mapped is None else due & ~mapped):
        return np.full(len(copies), UNCHECKED, np.int64)
    held = copies.held() if mapped is None else copies.held() * ~mapped
    if are_distinct(copies.record):
        return np.where(due if verify else due & (held >= copies.size), copies.size, UNCHECKED)

    (low, high), (numbers, record) = copies.spans(), np.unique(copies.record, return_inverse=True)
    if verify is None:
        # A view counts once, however many buffers receive it.
        same = firsts(record, low, held, copies.shape, abs(copies.strides) * (copies.shape > 1))
        due &= np.bincount(record, held * (same == np.arange(len(same))))[record] >= copies.size
    earliest, last = np.full(len(numbers), deliveries.max()), np.full(len(numbers), -1)
    np.minimum.at(earliest, record, deliveries)
    due &= deliveries == earliest[record]
    np.maximum.at(last, record[due], np.flatnonzero(due))
    check = np.where(due, np.minimum(high, copies.size - 1), UNCHECKED)
    check[last[last >= 0]] = copies.size[last[last >= 0]]
    return check
