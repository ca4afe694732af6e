"""`mmap=True`: views of the file, where the stored bytes are the result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._base.dtypes import DTYPES, Array, component_width
from .._io.sources import Source, detached
from .._model.records import STORED, View

if TYPE_CHECKING:
    from .options import ReadOptions
    from .reader import Item, Reader


def is_candidate(item: Item, options: ReadOptions) -> bool:
    """Whether an item can be a view, if its source can be mapped and its bytes are aligned."""
    if not options.mmap or item.out is not None or len(item.parts) != 1 or not item.nbytes:
        return False
    (part,) = item.parts
    if not part.direct or item.channels or (options.torch_layouts and item.slice.reverses()):
        return False
    view, target = part.views[0]
    swapped = view.big_endian and DTYPES[target].width > 1
    return view.dtype == target and view.record.method == STORED and not swapped


def map_items(reader: Reader, items: Sequence[Item]) -> list[Array | None]:
    """A view for each item that can have one. The rest, even if damaged, are left to be copied."""
    backend, options = reader.context.backend, reader.options
    by_source: defaultdict[Source, list[tuple[int, View]]] = defaultdict(list)
    for at, item in enumerate(items):
        if is_candidate(item, options):
            view = item.parts[0].views[0][0]
            by_source[view.record.source].append((at, view))

    arrays: list[Array | None] = [None] * len(items)
    for source, wanted in by_source.items():
        records = [view.record for _, view in wanted]
        low, high = min(r.start for r in records), max(r.end for r in records)
        mapping = source.map(backend.map_file, low, high, options.copy_on_write)
        if mapping is None:
            continue
        address = mapping.__array_interface__["data"][0]
        for (at, view), start in zip(wanted, backend.locate(source, records), strict=True):
            item = items[at]
            if not isinstance(start, int):
                detached(start)
                continue
            offset = start - low + view.offset
            width = DTYPES[view.dtype].width
            alignment = width if options.torch_layouts else component_width(view.dtype)
            if (address + offset) % alignment:
                continue
            whole = item.parts[0].tensor.view
            assert whole is not None
            # An axis of length 1 keeps its stride too, unless that is absurd.
            strides = [
                (own or (kept if 0 < kept < 1 << 40 else 0)) * width
                for own, kept in zip(view.strides, whole.strides, strict=True)
            ]
            try:
                box: Array = np.ndarray(
                    view.shape, reader.array_dtype(item.target), mapping, offset, strides
                )
            except ValueError:  # more axes than this NumPy has
                continue
            arrays[at] = item.slice.shaped(box)
    return arrays
