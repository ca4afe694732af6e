"""NumPy's values other than arrays of numbers, made from what was saved and never by a call.

Each function returns `None` for a call that is not of the form that NumPy saves.
"""

import math
import re
import sys
from typing import Any, NamedTuple

import numpy as np

from .. import _backends
from .._base.dtypes import Array
from .._base.errors import CheckpointError
from .._base.limits import Budget, Cost
from .._graph.nodes import Call, Dict, Node, called_name, meaning, pairs

SCALAR = "numpy._core.multiarray.scalar"
RECONSTRUCT = "numpy._core.multiarray._reconstruct"
FROM_BUFFER = "numpy._core.numeric._frombuffer"

_TYPE_CODE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|[Mm]8|O[48]|[SUV][0-9]{1,8}")
_TIME_UNIT = re.compile(r"[YMWDhms]|[munpfa]s")
_LONGEST_SHORT_TEXT = 31
_MOST_AXES = 32
_MOST_ELEMENTS = 1 << 40
# Records within records are followed by recursion.
_DEEPEST_RECORD = 8


def short_text(node: Node) -> str:
    """Return a short string of either Python, and `""` for anything else."""
    node = meaning(node)
    if not isinstance(node, str | bytes) or len(node) > _LONGEST_SHORT_TEXT:
        return ""
    return node if isinstance(node, str) else node.decode("utf-8", "replace")


def widened(bits: Array, stored: str, target: str) -> Array:
    """Return the values that a flat array of bits holds in a dtype that NumPy lacks."""
    from .._read import computed

    values = np.empty(bits.shape, target)
    computed.assign(_backends.choose(None), bits, stored, target, values)
    return values


# Dtypes


def dtype(node: Node, budget: Budget, depth: int = 0) -> np.dtype[Any] | None:
    """Return the dtype that a node makes, unless it comes from another package."""
    call = meaning(node)
    if called_name(call) != "numpy.dtype" or not call.args:
        return None
    state = call.state
    if type(state) is not tuple or len(state) < 2:
        return None
    if len(state) >= 6 and (state[2] is not None or state[3] is not None):
        return _compound_dtype(state, budget, depth + 1) if depth < _DEEPEST_RECORD else None
    code = short_text(call.args[0])
    if not _TYPE_CODE.fullmatch(code):
        return None
    if code[0] == "O":
        return np.dtype(object)
    if code[0] in "Mm":
        unit = _time_unit(state)
        if unit is None:
            return None
        code += unit
    byte_order = ">" if short_text(state[1]) == ">" else "<"
    return np.dtype(byte_order + code)


def _time_unit(state: tuple[Node, ...]) -> str | None:
    match state[8:]:
        case ((_, (unit, int(count), *_)),) if 0 < count < 1 << 31:
            if _TIME_UNIT.fullmatch(short_text(unit)):
                return f"[{count:d}{short_text(unit)}]"
    return None


def _compound_dtype(state: tuple[Node, ...], budget: Budget, depth: int) -> np.dtype[Any] | None:
    """Return the dtype of a record, or of a field that is an array."""
    subarray, names, fields, itemsize = state[2:6]
    description: Any
    if type(subarray) is tuple and len(subarray) == 2:
        element = dtype(subarray[0], budget, depth)
        shape = _shape(subarray[1])
        description = None if element is None or shape is None else (element, shape)
    elif type(names) is tuple and type(fields) is Dict and type(itemsize) is int:
        description = _record_fields(names, fields, budget, depth)
        if description is not None:
            description["itemsize"] = itemsize
    else:
        return None
    try:
        return None if description is None else np.dtype(description)
    except (TypeError, ValueError, OverflowError):
        return None


def _record_fields(
    names: tuple[Node, ...], fields: Dict, budget: Budget, depth: int
) -> dict[str, Any] | None:
    budget.spend((len(names) + len(fields.entries)) * Cost.CONTAINER)
    by_name = {key: field for key, field in pairs(fields.entries) if type(key) is str}
    formats = []
    offsets = []
    for name in names:
        field = by_name.get(name) if type(name) is str else None
        if type(field) is not tuple or len(field) < 2 or type(field[1]) is not int:
            return None
        field_dtype = dtype(field[0], budget, depth)
        if field_dtype is None:
            return None
        budget.spend(len(name) * Cost.DECODED_BYTE)
        formats.append(field_dtype)
        offsets.append(field[1])
    return {"names": list(names), "formats": formats, "offsets": offsets}


def _shape(node: Node) -> tuple[int, ...] | None:
    if type(node) is not tuple or len(node) > _MOST_AXES:
        return None
    if not all(type(length) is int and 0 <= length < _MOST_ELEMENTS for length in node):
        return None
    return node if math.prod(filter(None, node)) < _MOST_ELEMENTS else None


# Scalars and arrays


def value(call: Call, budget: Budget) -> Any:
    """Return a dtype, a scalar, or an array of text, times or records."""
    name = called_name(call)
    if name == SCALAR and len(call.args) == 2:
        found = _array(call.args[1], call.args[0], shape=(), fortran=False, budget=budget)
        return None if found is None else found[()]
    if name == FROM_BUFFER and len(call.args) == 4:
        data, kind, shape, order = call.args
        return _array(data, kind, shape, fortran=short_text(order) == "F", budget=budget)
    if name == RECONSTRUCT and type(call.state) is tuple and len(call.state) == 5:
        _, shape, kind, fortran, data = call.state
        return _array(data, kind, shape, fortran=bool(fortran), budget=budget)
    return dtype(call, budget)


def _array(data: Node, kind: Node, shape: Node, *, fortran: bool, budget: Budget) -> Array | None:
    element = dtype(kind, budget)
    data = meaning(data)
    if called_name(data) == "builtins.bytearray" and len(data.args) == 1:
        data = meaning(data.args[0])
    if element is None or element.hasobject or element.subdtype or _shape(shape) is None:
        return None
    count = math.prod(shape)
    if not isinstance(data, bytes | bytearray) or len(data) != count * element.itemsize:
        return None
    if not data and count > 1:
        return None
    # One long payload can be given to any number of calls.
    budget.spend(len(data))
    try:
        flat = np.frombuffer(bytearray(data), element) if data else np.zeros(count, element)
        array = flat.reshape(shape, order="F" if fortran else "C")
        return array if _has_valid_text(array, budget) else None
    except CheckpointError:
        raise
    except ValueError:  # With those of its fields, it has more or longer axes than NumPy allows.
        return None


def _has_valid_text(array: Array, budget: Budget) -> bool:
    """Return whether all its text is code points, since NumPy would make strings of any numbers."""
    if array.dtype.names is not None:
        return all(_has_valid_text(array[name], budget) for name in array.dtype.names)
    if array.dtype.kind != "U" or not array.nbytes:
        return True
    budget.spend(array.nbytes)
    code_points = np.frombuffer(array.tobytes(), f"{array.dtype.str[0]}u4")
    return bool(code_points.max() <= sys.maxunicode)


class ListedArray(NamedTuple):
    """An array that was saved as a list of its items, in row-major order."""

    shape: tuple[int, ...]
    items: list[Node]


def listed_array(call: Call) -> ListedArray | None:
    """Return an array of objects, of records that hold objects, or of text of any length."""
    if called_name(call) != RECONSTRUCT or type(call.state) is not tuple or len(call.state) != 5:
        return None
    shape = _shape(call.state[1])
    items = meaning(call.state[4])
    if shape is None or type(items) is not list or len(items) != math.prod(shape):
        return None
    return ListedArray(shape, items)


def object_array(call: Call) -> ListedArray | None:
    """Return an array of objects, unless it holds another: NumPy frees those by recursion."""
    found = listed_array(call) if type(call.meaning) is list else None
    if found is None:
        return None
    holds_array = any(type(item) is Call and type(item.meaning) is list for item in found.items)
    return None if holds_array else found
