"""`mmap=True`: views of the file, where the stored bytes are the result."""

from __future__ import annotations

import numpy as np

from .._backends.protocol import Backend
from .._base.dtypes import NAMES, NUMBERS, WIDTHS, Array, component_width
from .._model.plan import Plan
from .._model.records import STORED
from .._model.vectors import grouped, vector

_ALIGNMENTS = vector(map(component_width, NAMES))


def map_outputs(
    backend: Backend, plan: Plan, eligible: Array, given: list[Array | None], for_torch: bool
) -> Array:
    """Put a view in `given` for each eligible output that can have one, and say which copies that
    spares. The rest, even if damaged, are left to be copied.
    """
    copies, output = plan.copies, plan.output
    wanted = (eligible & (np.bincount(output, minlength=len(eligible)) == 1))[output]
    wanted &= (copies.dtype == NUMBERS[plan.outputs[0, output]]) & (copies.method == STORED)
    wanted &= (copies.big_endian * WIDTHS[copies.dtype] <= 1) & copies.shape.all(axis=0)
    # An axis of length 1 keeps its stride too, unless that is absurd.
    strides = copies.strides * ((copies.shape > 1) | (copies.strides >> 40 == 0))
    if for_torch:
        wanted &= (strides >= 0).all(axis=0)
    mapped = np.zeros(len(copies), bool)
    for number, chosen in grouped(copies.source, wanted.nonzero()[0]):
        source, own = copies.sources[number], copies.take(chosen)
        low = int(own.start.min())
        mapping = source.map(backend.map_file, low, int(own.end.max()), for_torch)
        if mapping is None:
            continue
        starts = backend.locate(source, own)[0]
        offsets = starts - low + own.offset
        alignments = (WIDTHS if for_torch else _ALIGNMENTS)[own.dtype]
        fit = (starts >= 0) & ((mapping.__array_interface__["data"][0] + offsets) % alignments == 0)
        chosen = chosen[fit]
        axes = strides[: len(plan.outputs) - 2, chosen]
        views = plan.views(output[chosen], mapping, offsets[fit], axes)
        for at, view in zip(output[chosen].tolist(), views, strict=True):
            given[at] = view
        mapped[chosen] = True
    return mapped
