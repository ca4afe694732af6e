"""Reading tensors of any size in bounded memory, from one checkpoint or from two in step."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._base.dtypes import CODES, DTYPES, WIDTHS, Array
from .._base.errors import Within
from .._base.progress import Progress
from .._catalogue import Catalogue
from .._notices import warn_of_tensors
from .._read.options import ReadOptions
from .._read.planner import charge
from .._read.request import Omissions, Request
from .._table.columns import Tensors
from .._table.slices import Boxes, chunked
from .._table.vectors import rounds

#: The most elements that are read at once from each checkpoint.
BLOCK = 1 << 24
#: The elements to compute on at once, few enough that NumPy's temporaries stay in the cache.
RUN = 1 << 16
# Local tensors are read together only up to this many elements, which are then still in the cache.
_LOCAL_ROUND = 1 << 21
# An array takes about as much memory as this many elements, however few it has.
_ELEMENTS_PER_ARRAY = 64
_BFLOAT16 = CODES["bfloat16"]
#: For each stored dtype's code, that of the blocks.
_BLOCK_DTYPES = np.array(
    [CODES[dtype.name if dtype.name == "bfloat16" else dtype.default] for dtype in DTYPES.values()]
)


class Block(NamedTuple):
    """Some of a tensor's elements, in one dimension.

    NumPy has no bfloat16, and widening would double the memory to go through. So those values stay
    as their bits, in `uint16`, until they are needed as numbers.
    """

    array: Array
    is_bfloat16: bool = False

    def numbers(self) -> Array:
        """Return the elements in a dtype that NumPy can compute with."""
        if not self.is_bfloat16:
            return self.array
        bits = self.array.astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)

    def runs(self) -> Iterator["Block"]:
        """Yield it in parts of at most `RUN` elements."""
        for start in range(0, len(self.array), RUN):
            yield Block(self.array[start : start + RUN], self.is_bfloat16)


def first_of_ties(catalogues: Sequence[Catalogue], names: Sequence[str]) -> dict[str, str]:
    """Return, for each name, the first of those that are tied to it in every checkpoint."""
    first_names: dict[Hashable, str] = {}
    ties = []
    for catalogue in catalogues:
        tensors, slots, _ = catalogue.columns(list(names))
        firsts = tensors.ties(slots)
        ties.append(range(len(names)) if firsts is None else firsts.tolist())
    return {
        name: first_names.setdefault(tie, name)
        for name, tie in zip(names, zip(*ties, strict=True), strict=True)
    }


class _Selection(NamedTuple):
    """The tensors to read from one checkpoint."""

    catalogue: Catalogue
    tensors: Tensors
    #: The slot of each name.
    slots: Array
    #: The positions, among the names, of those that have values.
    readable: Array


def visit_blocks(
    catalogues: Sequence[Catalogue],
    names: list[str],
    visit: Callable[[str, list[Block]], None],
    options: ReadOptions,
) -> None:
    """Call `visit` with a name and the same block from each checkpoint, until all have been seen.

    Each tensor must have one shape in all the checkpoints. Those without values are passed over
    with a warning, and damaged ones are an error. During a visit, NumPy does not warn of NaNs or
    overflows.
    """
    axes = max(len(catalogue.table.columns().tensors.shape) for catalogue in catalogues)
    selections = [_select(catalogue, names, axes) for catalogue in catalogues]
    readable = np.intersect1d(selections[0].readable, selections[-1].readable)

    # The first checkpoint's layout decides how all are cut.
    first = selections[0].tensors.take(selections[0].slots[readable])
    wholes = Boxes.whole(first.shape, first.ndim)
    tensor_of_box, boxes, _ = chunked(wholes, BLOCK, first.strides)
    positions = readable[tensor_of_box]
    box_names = [names[position] for position in positions.tolist()]
    readers = [_BoxReader(each, positions, box_names, boxes, options) for each in selections]

    counts = boxes.shape.prod(axis=0)
    sizes = (counts * WIDTHS[first.dtype[tensor_of_box]]).tolist()
    is_remote = any(source.remote for each in selections for source in each.tensors.sources)
    round_size = BLOCK if is_remote else min(BLOCK, _LOCAL_ROUND)
    bounds = rounds(counts + _ELEMENTS_PER_ARRAY, round_size)
    # Until glibc has seen a large allocation freed, it hands each run's temporaries back to the
    # system, and faulting them in again takes three times as long as the arithmetic.
    np.empty(8 * RUN, np.float64)
    with Progress(options.progress, sum(sizes), "Reading") as progress:

        def visit_round(start: int, stop: int) -> None:
            rounds_read = [reader.read(start, stop) for reader in readers]
            for box in range(start, stop):
                with np.errstate(all="ignore"):
                    visit(box_names[box], [blocks[box - start] for blocks in rounds_read])
                progress.advance(sizes[box])

        for start, stop in pairwise(bounds):
            visit_round(start, stop)


def _select(catalogue: Catalogue, names: list[str], axes: int) -> _Selection:
    """Find the tensors, charge them to the limits, and give the warnings that a load would."""
    tensors, slots, _ = catalogue.columns(names)
    omissions = Omissions(skip=False)
    with Within(catalogue.label):
        readable = omissions.readable(tensors, slots, names.__getitem__)
        # Before they are cut up, since a stride of 0 can declare any number of blocks.
        counts = tensors.shape[:, slots].prod(axis=0)
        charge(catalogue.context.output_budget(), counts, WIDTHS[tensors.dtype[slots]])
    omissions.warn(catalogue.label)
    warn_of_tensors(catalogue, names)
    return _Selection(catalogue, tensors.widened(axes), slots, readable)


class _BoxReader:
    """Reads boxes of one checkpoint's tensors, with their CRCs checked, a round at a time."""

    def __init__(
        self,
        selection: _Selection,
        positions: Array,
        names: list[str],
        boxes: Boxes,
        options: ReadOptions,
    ) -> None:
        slots = selection.slots[positions]
        dtypes = _BLOCK_DTYPES[selection.tensors.dtype[slots]]
        self._label = selection.catalogue.label
        self._is_bfloat16: list[bool] = (dtypes == _BFLOAT16).tolist()
        with Within(self._label):
            self._request = Request(
                selection.catalogue.context,
                options._replace(verify=True, raw=True),
                selection.tensors,
                slots,
                names.__getitem__,
                dtype=dtypes,
                chunks=boxes,
            )

    def read(self, start: int, stop: int) -> list[Block]:
        with Within(self._label):
            arrays = self._request.run(start, stop, Progress(None, 0, ""))
            arrays = self._request.deliver(start, arrays)
        return [
            Block(array.reshape(-1), is_bfloat16)
            for array, is_bfloat16 in zip(arrays, self._is_bfloat16[start:stop], strict=True)
        ]
