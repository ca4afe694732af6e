"""Noticing finite values that a narrower dtype made infinite.

What is about to be written is searched for infinities. Only where it has any is the source looked
at again, to tell those that were saved from those that are new.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from .._base.dtypes import CODES, DTYPES, NAMES, Array
from .._base.errors import listing, warn
from .._base.progress import Progress
from .._table.vectors import grouped
from .reader import Reader, in_rounds

#: The bits of each narrow dtype's infinity, and the least magnitude that rounds to it.
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F800000}
_TOO_LARGE = {"float16": 65520.0, "bfloat16": 2.0**128 - 2.0**119, "float32": 2.0**128 - 2.0**103}
_LIMITS = np.array([_TOO_LARGE.get(name, np.inf) for name in NAMES])
#: The dtypes that hold such magnitudes.
_WIDER = {
    "float32": ["float64"],
    "bfloat16": ["float64", "float32", *(n for n, d in DTYPES.items() if d.kind == "quantized")],
}
_WIDER["float16"] = [
    *_WIDER["bfloat16"],
    *("bfloat16", "float8_e8m0fnu", "int64", "int32", "uint64", "uint32", "uint16"),
]
# Two passes are made over each block, the second in the L2 cache.
_BLOCK = 256 << 10


@cache
def _pairs() -> Array:
    table = np.zeros((len(NAMES), len(NAMES)), bool)
    for target, wider in _WIDER.items():
        table[[CODES[name] for name in wider], CODES[target]] = True
    return table


def narrows(stored: Array, target: Array) -> Array:
    """For pairs of dtype codes, whether the conversion can overflow."""
    result: Array = _pairs()[stored, target]
    return result


def with_infinities(data: Array, starts: Array, watched: Array, dtype: str) -> Array:
    """Which of the `watched` arrays hold an infinity, of those that lie end to end in some bytes.

    The watched ones have this dtype, and none is empty. `starts` has the last one's end too.
    """
    width, found = DTYPES[dtype].width, [watched[:0]]
    # Arrays of other dtypes may leave them at any alignment.
    for phase in np.unique(starts[watched] % width).tolist():
        own = watched[starts[watched] % width == phase]
        low, high = starts[own[0]], starts[own[-1] + 1]
        bits, sign = data[low:high].view(f"u{width}"), 1 << 8 * width - 1
        if may_be_infinite(bits, dtype):
            edges = (np.stack([starts[own], starts[own + 1]], 1).ravel()[:-1] - low) // width
            infinite = (bits == _INFINITY[dtype]) | (bits == _INFINITY[dtype] | sign)
            found.append(own[np.logical_or.reduceat(infinite, edges)[::2]])
    return np.concatenate(found)


def may_be_infinite(values: Array, dtype: str) -> bool:
    """Whether any in a flat array is infinite or NaN, found with no other array of its size."""
    width, infinity = values.itemsize, _INFINITY[dtype]
    bits, signed = values.view(f"u{width}"), values.view(f"i{width}")
    step, sign = _BLOCK // width, 1 << 8 * width - 1
    return any(
        signed[at : at + step].max() >= infinity or bits[at : at + step].max() >= infinity | sign
        for at in range(0, len(bits), step)
    )


def too_large(values: Array, dtype: str) -> Array:
    """Which float64 values are finite, but would not be in this dtype. It takes their signs."""
    np.abs(values, out=values)
    with np.errstate(invalid="ignore"):
        result: Array = (values >= _TOO_LARGE[dtype]) & (values < np.inf)
    return result


def overflowing(reader: Reader, targets: Array) -> Array:
    """Which of a reader's outputs, all float64 and none empty, overflow in their dtypes."""
    sizes, found = reader.work.plan.nbytes(), []
    for first, last in pairwise(in_rounds(sizes)):
        arrays = reader.run(first, last, Progress(None, 0, ""), 0)
        values = np.concatenate(arrays, axis=None) if last - first > 1 else arrays[0].reshape(-1)
        starts = (sizes[first:last].cumsum() - sizes[first:last]) // values.itemsize
        np.abs(values, out=values)
        values[~np.isfinite(values)] = 0
        found.append(np.maximum.reduceat(values, starts) >= _LIMITS[targets[first:last]])
    for error in reader.faults.values():
        raise error
    return np.concatenate(found)


def warn_of_overflow(label: str, names: Sequence[str], targets: Array, overflowed: Array) -> None:
    """One warning for each dtype. There is a dtype's code and a flag for each name."""
    for code, own in grouped(targets, np.flatnonzero(overflowed)):
        dtype, which = NAMES[code], listing(map(names.__getitem__, own.tolist()))
        advice = "dtype='bfloat16' has more range" if dtype == "float16" else "keep a wider dtype"
        warn(f"{label}: finite values too large for {dtype} became infinite in {which}; {advice}")
