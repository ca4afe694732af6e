"""Reading one tensor at a time, as lookups and model loaders do.

Planning takes a hundred NumPy calls, which is little for many tensors but most of the cost of one.
So what does not depend on the index is settled for all tensors once, and the backend does the rest.
"""

from itertools import compress, count
from typing import Any

import numpy as np

from .._backends.protocol import Target
from .._base.dtypes import CODES, FLOAT_TARGETS, IN_NUMPY, NAMES, WIDTHS, Array, carrier
from .._base.errors import CheckpointError
from .._table.plan import can_convert
from .._table.records import DEFLATED, INT64_MAX
from .._table.table import Columns
from .buffers import as_array, dtype_code
from .checks import least_checked_slice
from .context import Context
from .devices import DeviceBuffer
from .options import ReadOptions
from .request import Request
from .staging import needs_compute

_FLOAT_CODES = frozenset(CODES[name] for name in FLOAT_TARGETS)


class SingleReader:
    """Reads the local tensors that the engine alone can give in some dtypes, by name.

    Attributes:
        positions: The place of each such tensor among them, in saved order.
    """

    def __init__(
        self, context: Context, names: list[str], columns: Columns, dtype: Array, *, raw: bool
    ) -> None:
        """`columns` and `dtype` have an entry for each name, and `raw` is as in `ReadOptions`."""
        self._context = context
        self._max_bytes = min(context.max_bytes, INT64_MAX)
        self._is_in_memory = bool(context.memory())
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
        self._names = list(compress(names, is_plain.tolist()))
        self.positions = dict(zip(self._names, count()))
        self._slots = columns.slots[is_plain]
        self._dtype = dtype[is_plain]
        nbytes = named.shape.prod(axis=0, dtype=float) * WIDTHS[dtype] + inflated
        self._bytes_before = np.append(0, nbytes[is_plain]).cumsum()

    def read(self, name: str, index: Any, out: Any, options: ReadOptions) -> Any:
        """Return a tensor or a slice, or `None` if it takes a plan to read it or to say why not."""
        position = self.positions.get(name)
        if position is None or self._context.closed:
            return None
        code = self._dtype.item(position)
        try:
            if out is not None:
                return out if self._fill(position, index, out, options) else None
            array = self._read(position, index, code, carrier(NAMES[code]), options)
            if array is None or not options.wrap:
                return array
            return options.wrap(NAMES[code], [array], [None])[0]
        except CheckpointError:
            return None

    def _fill(self, position: int, index: Any, out: Any, options: ReadOptions) -> bool:
        """Read into a caller's buffer, and return whether that could be done."""
        array, held = (options.devices.as_array if options.devices else as_array)(out)
        # A plan checks that a buffer is no part of the checkpoint's own bytes.
        if isinstance(array, DeviceBuffer) or self._is_in_memory:
            return False
        code = CODES[held] if held else dtype_code(array.dtype)
        if code != self._dtype.item(position):
            stored = NAMES[self._tensors.dtype.item(self._slots.item(position))]
            is_convertible = code in _FLOAT_CODES and can_convert(stored, NAMES[code])
            if not is_convertible or "stored" in options.by_rule():
                return False
        return self._read(position, index, code, array, options) is not None

    def _read(
        self, position: int, index: Any, code: int, target: Target, options: ReadOptions
    ) -> Array | None:
        context = self._context
        tensors = self._tensors
        slot = self._slots.item(position)
        check_from = least_checked_slice(tensors, slot, options.verify, context.verified)
        found = context.backend.read_tensor(
            tensors, slot, index, code, target, check_from, self._max_bytes, options.threads
        )
        if found is None:
            return None
        array, was_checked = found
        if was_checked:
            source = tensors.sources[tensors.source.item(slot)]
            context.verified.add(source, tensors.start.item(slot))
        return array

    def end_within(self, first: int, nbytes: int) -> int:
        """Return the end of the longest range of positions from `first` that fits in some bytes."""
        allowed = self._bytes_before[first] + min(nbytes, self._max_bytes)
        return int(self._bytes_before.searchsorted(allowed, "right")) - 1

    def read_range(self, first: int, last: int, options: ReadOptions) -> dict[str, Any]:
        """Return the whole tensors at a range of positions, by name, less any that fail."""
        names = self._names[first:last]
        request = Request(
            self._context,
            options._replace(skip=True),
            self._tensors,
            self._slots[first:last],
            names.__getitem__,
            dtype=self._dtype[first:last],
            share_ties=False,
            scope="part",
        )
        results = dict(zip(names, request.load(), strict=True))
        for name, _ in request.omissions.skipped:
            del results[name]
        return results
