"""NumPy's arrays. Numeric ones are tensors, those of objects are lists, and the rest stay inert."""

from __future__ import annotations

import math

from ..._base.dtypes import DTYPES
from ..._base.errors import UnsupportedError, quote
from ..._base.limits import Cost
from ..._graph.nodes import Call, Node, OldText
from ..._table.records import Shape, Tensor, check_shape, checked_view, row_major
from .interpreter import Handler, Interpreter, expect, qualified, text_of

_OBJECT = "object"
_CODES = {
    "b1": "bool",
    **{f"i{bits // 8}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits // 8}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits // 8}": f"float{bits}" for bits in (16, 32, 64)},
    "c8": "complex64",
    "c16": "complex128",
    "O4": _OBJECT,
    "O8": _OBJECT,
}


def _element(words: Interpreter, node: Node) -> tuple[str | None, bool]:
    """An array's dtype, or `None` if it holds no numbers, and whether it is big-endian."""
    call = words.resolve(node)
    if type(call) is not Call or qualified(words.resolve(call.function)) != "numpy.dtype":
        return None, False
    expect(len(call.args) >= 1 and type(call.state) is tuple and len(call.state) > 1, "a dtype")
    big_endian = text_of(call.state[1]) == ">"
    code = text_of(call.args[0])
    if code is not None:
        if code not in _CODES and code[:1] in ("f", "c"):
            raise UnsupportedError(f"its NumPy dtype {quote(code)} differs between machines")
        return _CODES.get(code), big_endian
    module, _, name = qualified(words.resolve(call.args[0])).rpartition(".")
    if module != "ml_dtypes":
        return None, False
    if name not in DTYPES:
        raise UnsupportedError(f"its dtype {quote(name)} is unknown")
    return name, big_endian


def _numbers(
    words: Interpreter, data: Node, dtype: str, big_endian: bool, shape: Shape, axes: Shape
) -> Tensor:
    """An array stored in row-major order with this shape, then transposed by `axes`."""
    payload = words.resolve(data)
    if type(payload) is Call and qualified(words.resolve(payload.function)) == "builtins.bytearray":
        payload = words.resolve(payload.args[0]) if payload.args else b""
    expect(type(payload) in (bytes, bytearray, OldText), "an array's bytes")
    check_shape(shape, shape)
    expect(sorted(axes) == list(range(len(shape))), "an order of axes")
    expect(math.prod(shape) * DTYPES[dtype].width == len(payload), "as many bytes as elements")
    steps = row_major(shape)
    shape, strides = tuple(shape[axis] for axis in axes), tuple(steps[axis] for axis in axes)
    storage = words.inline(payload)._replace(big_endian=big_endian)
    view = checked_view(storage, dtype, 0, shape, strides)
    return Tensor(words.identity(), dtype, shape, strides, "cpu", view)


def _ordered(shape: Shape, fortran: Node) -> tuple[Shape, Shape]:
    expect(type(fortran) in (bool, int), "an order")
    axes = tuple(range(len(shape)))
    return (shape[::-1], axes[::-1]) if fortran else (shape, axes)


def _from_state(words: Interpreter, call: Call, state: Node) -> Node:
    if type(state) is not tuple or len(state) != 5:
        return call
    dtype, big_endian = _element(words, state[2])
    if dtype is None:
        return call
    shape = words.sizes(state[1])
    if dtype != _OBJECT:
        return _numbers(words, state[4], dtype, big_endian, *_ordered(shape, state[3]))
    # Objects are listed in row-major order, whatever order the array had in memory.
    items = words.copy(words.sequence(state[4]))
    check_shape(shape, shape)
    expect(math.prod(shape) == len(items), "as many objects as elements")
    for length in shape[:0:-1] if items else ():
        words.steps.spend(len(items))
        words.hold(len(items) // length * Cost.CONTAINER)
        items = [items[at : at + length] for at in range(0, len(items), length)]
    return items


def _from_buffer(words: Interpreter, call: Call, args: tuple[Node, ...]) -> Node:
    expect(len(args) >= 4, "a buffer, a dtype, a shape and an order")
    dtype, big_endian = _element(words, args[1])
    if dtype is None or dtype == _OBJECT:
        return call
    shape, order = words.sizes(args[2]), text_of(args[3])
    if order == "K" and len(args) > 4:
        return _numbers(words, args[0], dtype, big_endian, shape, words.sizes(args[4]))
    expect(order in ("C", "F"), "an order")
    return _numbers(words, args[0], dtype, big_endian, *_ordered(shape, order == "F"))


def _masked(words: Interpreter, call: Call, args: tuple[Node, ...]) -> Node:
    """A masked array stays an object, and gains the items `data` and `mask`."""
    if type(state := call.state) is not tuple or len(state) != 7:
        return call
    dtype, big_endian = _element(words, state[2])
    if dtype is not None and dtype != _OBJECT:
        layout = _ordered(words.sizes(state[1]), state[3])
        words.hold(2 * Cost.CALL)
        data = _numbers(words, state[4], dtype, big_endian, *layout)
        mask = _numbers(words, state[5], "bool", False, *layout)
        call = words.restated(call, call.function, call.args)
        call.entries, call.keywords = ["data", data, "mask", mask], 0
    return call


def _with_state(words: Interpreter, call: Call, args: tuple[Node, ...]) -> Node:
    """A function, its arguments, and the state of the array that they make."""
    return _from_state(words, call, args[2] if len(args) > 2 else None)


HANDLERS: dict[str, Handler] = {
    "numpy._core.multiarray._reconstruct": lambda words, call, _: _from_state(
        words, call, call.state
    ),
    "numpy._core.numeric._frombuffer": _from_buffer,
    "dill._dill._create_array": _with_state,
    "dill.dill._create_array": _with_state,
    "numpy.ma.core._mareconstruct": _masked,
    "jax._src.array._reconstruct_array": _with_state,
    "jax._src.device_array.reconstruct_device_array": _with_state,
}
