"""NumPy's values other than arrays of numbers, made from what was saved and never by a call."""

import math
import re
import sys
from typing import Any

import numpy as np

from .._base.dtypes import Array
from .._base.limits import Budget
from .._graph.nodes import Call, Node, meaning
from .traits import function_name

_CODE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|[Mm]8|O[48]|[SU][0-9]{1,8}")
_UNIT = re.compile(r"[YMWDhms]|[munpfa]s")


def short_text(node: Node) -> str:
    """A short string of either Python, or nothing."""
    node = meaning(node)
    if not isinstance(node, str | bytes) or len(node) >= 32:
        return ""
    return node if isinstance(node, str) else node.decode("utf-8", "replace")


def dtype(node: Node) -> np.dtype[Any] | None:
    """The dtype that a node makes, unless it has fields or comes from another package."""
    call = meaning(node)
    if type(call) is not Call or function_name(call.function) != "numpy.dtype" or not call.args:
        return None
    code, state = short_text(call.args[0]), call.state
    if not _CODE.fullmatch(code) or type(state) is not tuple or len(state) < 2:
        return None
    if code[0] in "Mm":
        match state[8:]:
            case ((_, (unit, int(count), *_)),) if _UNIT.fullmatch(short_text(unit)):
                if not 0 < count < 1 << 31:
                    return None
                code += f"[{count:d}{short_text(unit)}]"
            case _:
                return None
    return np.dtype("O" if code[0] == "O" else "<>"[short_text(state[1]) == ">"] + code)


def _elements(kind: Node, data: Node, count: int, output: Budget) -> Array | None:
    found, data = dtype(kind), meaning(data)
    if found is None or found.hasobject or not isinstance(data, bytes):
        return None
    if len(data) != count * found.itemsize:
        return None
    # One long payload can be given to any number of calls.
    output.spend(len(data))
    if not data:
        return np.zeros(count, found) if count < 2 else None
    if found.kind == "U" and np.frombuffer(data, f"{found.str[0]}u4").max() > sys.maxunicode:
        return None
    return np.frombuffer(data, found).copy()


def _shape(node: Node) -> tuple[int, ...] | None:
    sound = type(node) is tuple and len(node) <= 32
    if not (sound and all(type(n) is int and 0 <= n < 1 << 40 for n in node)):
        return None
    return node if math.prod(filter(None, node)) < 1 << 40 else None


def value(call: Call, output: Budget) -> Any:
    """A dtype, a scalar, or an array of text or times. `None` for anything else."""
    name = function_name(call.function)
    if name == "numpy._core.multiarray.scalar" and len(call.args) == 2:
        found = _elements(call.args[0], call.args[1], 1, output)
        return None if found is None else found[0]
    if name != "numpy._core.multiarray._reconstruct":
        return dtype(call)
    match call.state:
        case (_, given, kind, fortran, data) if (shape := _shape(given)) is not None:
            found = _elements(kind, data, math.prod(shape), output)
            return None if found is None else found.reshape(shape, order="F" if fortran else "C")
    return None


def objects(call: Call) -> tuple[tuple[int, ...], list[Node]] | None:
    """The shape and the items, in row-major order, of an array of objects.

    NumPy frees arrays within arrays by recursion, so one that holds another of objects has none.
    """
    made = function_name(call.function) == "numpy._core.multiarray._reconstruct"
    if not (made and type(call.meaning) is list) or (shape := _shape(call.state[1])) is None:
        return None
    items = meaning(call.state[4])
    return None if any(map(_may_hold_objects, items)) else (shape, items)


def _may_hold_objects(node: Node) -> bool:
    return type(node) is Call and type(node.meaning) is list
