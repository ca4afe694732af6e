"""Reading one tensor at a time, as lookups and model loaders do.

Planning takes a hundred NumPy calls, which is little for many tensors but most of the cost of one.
So what does not depend on the index is settled for all tensors once, and the backend does the rest.
"""

from itertools import compress, count
from typing import Any

import numpy as np

from .._base.dtypes import IN_NUMPY, NAMES, WIDTHS, Array, carrier
from .._base.errors import CheckpointError
from .._base.progress import Progress
from .._table.records import DEFLATED, INT64_MAX
from .._table.table import Columns
from .checks import least_checked_slice
from .context import Context
from .options import ReadOptions
from .planner import Outputs, plan_outputs
from .reader import Reader
from .staging import needs_compute

# A tiny tensor costs little but its system calls, which neighbours in one plan share. So after this
# many lookups in saved order, the next ones are read together, if as many fit in the bytes allowed.
_LEAST_RUN = 32
_MOST_BYTES_AHEAD = 1 << 20
_MOST_ARRAYS_AHEAD = 1024


class SingleReader:
    """Reads the local tensors that the engine alone can give in some dtypes, by name."""

    def __init__(
        self, context: Context, names: list[str], columns: Columns, dtype: Array, *, raw: bool
    ) -> None:
        """`columns` and `dtype` have an entry for each name, and `raw` is as in `ReadOptions`."""
        self._context = context
        self._max_bytes = min(context.max_bytes, INT64_MAX)
        self._tensors = columns.tensors
        named = columns.tensors.take(columns.slots)
        is_plain = ~(columns.partial | needs_compute(named, dtype)) & (named.piece_count == 0)
        inflated = np.where(named.method == DEFLATED, named.size, 0)
        is_plain &= inflated <= self._max_bytes // 2
        if not raw:
            # A dtype that NumPy lacks needs an extra, which only its own tensors may ask for.
            is_plain &= IN_NUMPY[dtype]
        if any(source.remote for source in named.sources):
            is_plain[:] = False

        # These have an entry for each plain tensor.
        self._positions = dict(zip(compress(names, is_plain.tolist()), count()))
        self._slots = columns.slots[is_plain]
        self._dtype = dtype[is_plain]
        nbytes = named.shape.prod(axis=0, dtype=float) * WIDTHS[dtype] + inflated
        self._bytes_so_far = nbytes[is_plain].cumsum()

        # Threads share these with no lock. An array is popped, so it is given out only once.
        self._run_options: ReadOptions | None = None
        self._run_start = 0
        self._run_end = 0
        self._ahead: dict[tuple[int, bool | None], Array] = {}

    def read(self, name: str, index: Any, options: ReadOptions) -> Any:
        """Return a tensor or a slice, or `None` if it takes a plan to read it or to say why not."""
        position = self._positions.get(name)
        if position is None or self._context.closed:
            return None
        try:
            array = self._ahead.pop((position, options.verify), None) if index is None else None
            if array is None:
                array = self._read_now(position, index, options)
                if index is None:
                    self._follow_run(position, options)
            if array is None or not options.wrap:
                return array
            return options.wrap(NAMES[self._dtype.item(position)], [array], [None])[0]
        except CheckpointError:
            return None

    def _read_now(self, position: int, index: Any, options: ReadOptions) -> Array | None:
        context = self._context
        tensors = self._tensors
        slot = self._slots.item(position)
        code = self._dtype.item(position)
        target = (code, carrier(NAMES[code]))
        check_from = least_checked_slice(tensors, slot, options.verify, context.verified)
        found = context.backend.read_tensor(
            tensors, slot, index, target, check_from, self._max_bytes, options.threads
        )
        if found is None:
            return None
        array, was_checked = found
        if was_checked:
            source = tensors.sources[tensors.source.item(slot)]
            context.verified.add(source, tensors.start.item(slot))
        return array

    def _follow_run(self, position: int, options: ReadOptions) -> None:
        """Note that a whole tensor was read, and read ahead if it continues a long run."""
        # A checkpoint's lookups all have the same options, and each call of `read` has its own.
        if position != self._run_end or options is not self._run_options:
            self._run_options = options
            self._run_start = position
        first = self._run_end = position + 1
        length = first - self._run_start
        if length < _LEAST_RUN:
            return
        bytes_allowed = self._bytes_so_far[position] + min(_MOST_BYTES_AHEAD, self._max_bytes)
        fitting = int(self._bytes_so_far.searchsorted(bytes_allowed, "right"))
        last = min(fitting, first + min(2 * length, _MOST_ARRAYS_AHEAD))
        if last - first < _LEAST_RUN:
            self._run_start = first
            return
        self._run_end = last
        outputs = Outputs(self._tensors, self._slots[first:last], self._dtype[first:last])
        work = plan_outputs(self._context, options, outputs, scope="part")
        reader = Reader(self._context.backend, work, options.threads)
        arrays = reader.run(0, last - first, Progress(None, 0, ""), 0)
        ahead = {(first + at, options.verify): array for at, array in enumerate(arrays)}
        # Those that failed are read again when they are asked for, to say why.
        for at in {*reader.faults, *reader.overflowed}:
            del ahead[first + at, options.verify]
        self._ahead = ahead
