"""Arrays that are in memory: as the bytes of a file, and as NumPy pickles them."""

import numpy as np

from .._backends.protocol import Backend
from .._base.dtypes import CODES, Array, carrier
from .._graph.nodes import Call, Global
from .._read import computed
from .._read.overflow import may_be_infinite, narrows, too_large

# NumPy 2 moved these, but still answers to the names that NumPy 1 knows.
_RECONSTRUCT = Global("numpy.core.multiarray", "_reconstruct")


def converted(backend: Backend, values: Array, stored: str, target: str) -> tuple[Array, bool]:
    """A flat array of native bits in another dtype, and whether a finite value became infinite."""
    result = np.empty(values.shape, carrier(target))
    computed.assign(backend, values, stored, target, result)
    if narrows(np.array(CODES[stored]), np.array(CODES[target])) and may_be_infinite(
        result, target
    ):
        computed.assign(backend, values, stored, "float64", wide := np.empty(values.shape))
        return result, bool(too_large(wide, target).any())
    return result, False


def saved_array(values: Array, shape: tuple[int, ...], like: Call) -> Call:
    """A NumPy array of floats, of the class and in the spelling of one that was saved."""
    kind = Call(Global("numpy", "dtype"), (values.dtype.str[1:], False, True))
    kind.state = (3, "<", None, None, None, -1, -1, 0)
    if like.states:
        array = Call(like.function, like.args)
    else:
        array = Call(_RECONSTRUCT, (Global("numpy", "ndarray"), (0,), b"b"))
    array.state = (1, shape, kind, False, values.tobytes())
    return array
