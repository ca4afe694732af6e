"""NumPy's `.npy` files, whose object arrays are pickles."""

import io
import math
import warnings

from numpy.lib import format as npy

from ..._base.errors import CorruptCheckpointError
from .spans import Span, Work

_LONGEST_HEADER = 1 << 20


def data_start(span: Span) -> int:
    head = span.read(span.start, 12)
    width = 2 if head[6:7] == b"\x01" else 4
    return span.start + 8 + width + int.from_bytes(head[8 : 8 + width], "little")


def data_size(span: Span, work: Work) -> int | None:
    """The bytes of the array's values, or `None` if they are pickled."""
    header = span.read(span.start, min(data_start(span) - span.start, _LONGEST_HEADER))
    work.step(2 * len(header.rstrip()))
    read = npy.read_array_header_1_0 if header[6:7] == b"\x01" else npy.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, _, dtype = read(io.BytesIO(header[8:]), _LONGEST_HEADER)
    except Exception:  # It evaluates a literal, which can fail in many ways.
        raise CorruptCheckpointError("the header of the .npy array is damaged") from None
    if dtype.hasobject:
        return None
    if not 0 <= (size := math.prod(shape) * dtype.itemsize) <= span.end - data_start(span):
        raise CorruptCheckpointError("the .npy array is truncated")
    return int(size)
