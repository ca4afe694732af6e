"""One buffer under several names, as in `out=model.state_dict()` with tied weights."""

from itertools import pairwise

import numpy as np

from .._base.dtypes import Array
from .._base.errors import Namer, Within, quote
from .._base.progress import Progress
from .._table.columns import Tensors
from .._table.slices import Boxes, chunked
from .context import Context
from .options import ReadOptions
from .planner import charge, plan
from .reader import Reader, in_rounds

#: Elements compared at once.
_BLOCK = 1 << 20


def filled_once(
    context: Context,
    options: ReadOptions,
    tensors: Tensors,
    slots: Array,
    first: Array,
    name: Namer,
) -> Array:
    """The slots, with one for all the tensors that share a buffer and have the same values.

    `first` is the buffers' `twins`. safetensors cannot tie tensors, so it repeats them. Any that
    differ keep their slots, and are then refused for overlapping.
    """
    later = np.flatnonzero(first != np.arange(len(slots)))
    ties, slots = tensors.ties(slots), slots.copy()
    for at in (later if ties is None else later[ties[later] != ties[first[later]]]).tolist():
        with Within(f"tensors {quote(name(first[at]))} and {quote(name(at))}"):
            if _equal(context, options, tensors, slots[[first[at], at]]):
                slots[at] = slots[first[at]]
    return slots


def _equal(context: Context, options: ReadOptions, tensors: Tensors, pair: Array) -> bool:
    """Whether two tensors can be read and have the same bits, by a block of each at a time."""
    both = tensors.take(pair)
    kinds = np.vstack([both.dtype, both.ndim, both.shape])
    if (kinds[:, 0] != kinds[:, 1]).any() or any(tensors.tensor(at).problem for at in pair):
        return False
    one = both.between(0, 1)
    charge(context.output_budget(), one.shape.prod(axis=0))
    _, blocks, _ = chunked(Boxes.at(0 * one.shape, one.shape, one.ndim), _BLOCK, one.strides)
    count = len(blocks.ndim)
    # Quantized tensors are compared by their values, since their scales may differ.
    options = options.with_dtype(None)._replace(mmap=False, raw=not both.special.any())
    works = [plan(context, options, tensors, pair[[at] * count], blocks) for at in range(2)]
    readers, quiet = (
        [Reader(context.backend, w, options.threads) for w in works],
        Progress(None, 0, ""),
    )
    for low, high in pairwise(in_rounds(works[0].plan.nbytes())):
        same = all(map(_same_bits, *(reader.run(low, high, quiet, 0) for reader in readers)))
        for error in (error for reader in readers for error in reader.faults.values()):
            raise error
        if not same:
            return False
    return True


def _same_bits(one: Array, other: Array) -> bool:
    return np.array_equal(one.reshape(-1).view(np.uint8), other.reshape(-1).view(np.uint8))
