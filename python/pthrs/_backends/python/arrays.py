"""NumPy's arrays. Numeric ones are tensors, those of objects are lists, and the rest stay inert."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..._base.dtypes import DTYPES
from ..._base.errors import UnsupportedError, quote
from ..._base.limits import Cost
from ..._graph.makers import Maker
from ..._graph.nodes import Call, Node, OldText
from ..._table.records import Shape, Tensor, check_shape, checked_view, row_major
from .interpreter import Interpreter, expect, text_of

_OBJECT = "object"
_DTYPES_BY_CODE = {
    "b1": "bool",
    **{f"i{bits // 8}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits // 8}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits // 8}": f"float{bits}" for bits in (16, 32, 64)},
    "c8": "complex64",
    "c16": "complex128",
    "O4": _OBJECT,
    "O8": _OBJECT,
}


class _Element(NamedTuple):
    dtype: str
    big_endian: bool


class _Order(NamedTuple):
    """An array is stored in row-major order with this shape, and then transposed by `axes`."""

    shape: Shape
    axes: Shape

    @classmethod
    def of(cls, shape: Shape, is_fortran: Node) -> _Order:
        expect(type(is_fortran) in (bool, int), "an order")
        axes = tuple(range(len(shape)))
        return cls(shape[::-1], axes[::-1]) if is_fortran else cls(shape, axes)


def reconstructed(
    interpreter: Interpreter, call: Call, maker: Maker, args: tuple[Node, ...]
) -> Node:
    """Interpret an array as NumPy saves it before protocol 5, with everything in its state."""
    return _from_state(interpreter, call, call.state)


def foreign(interpreter: Interpreter, call: Call, maker: Maker, args: tuple[Node, ...]) -> Node:
    """Interpret a function, its arguments, and the state of the array that they make."""
    return _from_state(interpreter, call, args[2] if len(args) > 2 else None)


def from_buffer(interpreter: Interpreter, call: Call, maker: Maker, args: tuple[Node, ...]) -> Node:
    """Interpret an array as NumPy saves it under protocol 5."""
    expect(len(args) >= 4, "a buffer, a dtype, a shape and an order")
    element = _element(interpreter, args[1])
    if element is None or element.dtype == _OBJECT:
        return call
    shape = interpreter.sizes(args[2])
    letter = text_of(args[3])
    if letter == "K" and len(args) > 4:
        order = _Order(shape, interpreter.sizes(args[4]))
    else:
        expect(letter in ("C", "F"), "an order")
        order = _Order.of(shape, letter == "F")
    return _numbers(interpreter, args[0], element, order)


def masked(interpreter: Interpreter, call: Call, maker: Maker, args: tuple[Node, ...]) -> Call:
    """Interpret a masked array. It stays an object, and gains the entries `data` and `mask`."""
    if type(call.state) is not tuple or len(call.state) != 7:
        return call
    _version, shape, dtype, is_fortran, data_bytes, mask_bytes, _fill = call.state
    element = _element(interpreter, dtype)
    if element is None or element.dtype == _OBJECT:
        return call
    order = _Order.of(interpreter.sizes(shape), is_fortran)
    interpreter.memory.spend(2 * Cost.CALL)
    data = _numbers(interpreter, data_bytes, element, order)
    mask = _numbers(interpreter, mask_bytes, _Element("bool", big_endian=False), order)
    array = interpreter.restated(call, call.function, call.args)
    array.entries = ["data", data, "mask", mask]
    array.keywords = 0
    return array


def _from_state(interpreter: Interpreter, call: Call, state: Node) -> Node:
    if type(state) is not tuple or len(state) != 5:
        return call
    _version, sizes, dtype, is_fortran, data = state
    element = _element(interpreter, dtype)
    if element is None:
        return call
    shape = interpreter.sizes(sizes)
    if element.dtype == _OBJECT:
        return _nested_lists(interpreter, data, shape)
    return _numbers(interpreter, data, element, _Order.of(shape, is_fortran))


def _element(interpreter: Interpreter, node: Node) -> _Element | None:
    """Read a `numpy.dtype`. Return `None` unless it is of numbers or of objects."""
    call = interpreter.resolve(node)
    if type(call) is not Call or interpreter.name_of(call.function) != "numpy.dtype":
        return None
    expect(len(call.args) >= 1 and type(call.state) is tuple and len(call.state) > 1, "a dtype")
    big_endian = text_of(call.state[1]) == ">"
    code = text_of(call.args[0])
    if code in _DTYPES_BY_CODE:
        return _Element(_DTYPES_BY_CODE[code], big_endian)
    if code is not None:
        if code.startswith(("f", "c")):
            raise UnsupportedError(f"its NumPy dtype {quote(code)} differs between machines")
        return None
    module, _, name = interpreter.name_of(call.args[0]).rpartition(".")
    if module != "ml_dtypes":
        return None
    if name not in DTYPES:
        raise UnsupportedError(f"its dtype {quote(name)} is unknown")
    return _Element(name, big_endian)


def _numbers(interpreter: Interpreter, data: Node, element: _Element, order: _Order) -> Tensor:
    """Return the tensor of an array's bytes."""
    payload = interpreter.resolve(data)
    if type(payload) is Call and interpreter.name_of(payload.function) == "builtins.bytearray":
        payload = interpreter.resolve(payload.args[0]) if payload.args else b""
    expect(type(payload) in (bytes, bytearray, OldText), "an array's bytes")
    check_shape(order.shape, order.shape)
    expect(sorted(order.axes) == list(range(len(order.shape))), "an order of axes")
    size = math.prod(order.shape) * DTYPES[element.dtype].width
    expect(size == len(payload), "as many bytes as elements")
    stored_strides = row_major(order.shape)
    shape = tuple(order.shape[axis] for axis in order.axes)
    strides = tuple(stored_strides[axis] for axis in order.axes)
    storage = interpreter.inline_storage(payload)._replace(big_endian=element.big_endian)
    view = checked_view(storage, element.dtype, 0, shape, strides)
    return Tensor(interpreter.new_identity(), element.dtype, shape, strides, "cpu", view)


def _nested_lists(interpreter: Interpreter, data: Node, shape: Shape) -> list[Node]:
    """Return an array's objects, which are listed in row-major order whatever its own order."""
    items = interpreter.copied(interpreter.sequence(data))
    check_shape(shape, shape)
    expect(math.prod(shape) == len(items), "as many objects as elements")
    if not items:
        return items
    for length in reversed(shape[1:]):
        interpreter.steps.spend(len(items))
        interpreter.memory.spend(len(items) // length * Cost.CONTAINER)
        items = [items[at : at + length] for at in range(0, len(items), length)]
    return items
