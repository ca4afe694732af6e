"""The small values of Python, NumPy and torch: those that stay, and what the others become.

Each rule returns `None` for a call that is not of the form that its class saves.
"""

import datetime
import math
from collections.abc import Callable
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from ..._base.dtypes import DTYPES, Array, carrier
from ..._base.limits import Cost
from ..._base.weights_only import is_allowed
from ..._graph import makers
from ..._graph.nodes import Call, Dict, Global, Node, called_name, meaning
from ..._table.records import INT64_MAX
from .. import numpy_values
from ..builder import decoded, scalar
from ..numpy_values import short_text
from .conversion import Conversion, dotted_name

# The kinds that torch knows without a plug-in.
_DEVICES = ("cpu", "cuda", "meta", "mps", "xpu", "xla", "hpu", "ipu", "mtia", "maia", "lazy", "hip")
_LAYOUTS = (
    "torch.strided",
    *(f"torch.sparse_{kind}" for kind in ("coo", "csr", "csc", "bsr", "bsc")),
)
_GET_LAYOUT = "torch.serialization._get_layout"
_PUBLIC_NAMES = {
    numpy_values.SCALAR: "numpy.generic",
    numpy_values.RECONSTRUCT: "numpy.ndarray",
    numpy_values.FROM_BUFFER: "numpy.ndarray",
    makers.MASKED_ARRAY: "numpy.ma.MaskedArray",
    _GET_LAYOUT: "torch.layout",
}
#: How many bytes each class of `datetime` packs its fields into.
_PACKED_LENGTHS = {"date": 4, "time": 6, "datetime": 10}


def public_name(name: str) -> str:
    """Return the type that a private function makes."""
    return _PUBLIC_NAMES.get(name, name)


# What `weights_only` accepts


def is_torch_constant(symbol: Global) -> bool:
    """Return whether it is a dtype or a quantization scheme."""
    is_value = symbol.module == "torch" and symbol.name[:1].islower() and symbol.name != "device"
    return is_value and is_allowed(str(symbol))


def accepted_call(conversion: Conversion, call: Call, name: str) -> Node:
    """Return a value that torch accepts, in the form that it accepts."""
    if call.states or call.items or call.entries:
        return None
    if name in ("builtins.complex", "builtins.bytearray"):
        value = scalar(call, conversion.memory)
        return _complex_node(value) if type(value) is complex else value
    if name == "torch.Size":
        return _size(conversion, call.meaning)
    if not conversion.for_torch or not call.args:
        return None
    text = short_text(call.args[0])
    if name == "torch.device" and text in _DEVICES and _is_device_index(call.args[1:3]):
        return Call(Global("torch", "device"), (text, *call.args[1:]))
    if name == _GET_LAYOUT and len(call.args) == 1 and text in _LAYOUTS:
        return makers.saved_layout(text.removeprefix("torch."))
    return None


def _size(conversion: Conversion, sizes: Node) -> Call | None:
    if type(sizes) not in (tuple, list):
        return None
    conversion.charge(len(sizes))
    if not all(type(size) is int and abs(size) <= INT64_MAX for size in sizes):
        return None
    call = makers.saved_size(tuple(sizes))
    call.meaning = call.args[0]
    return call


def _is_device_index(args: Any) -> bool:
    return not args or (len(args) == 1 and type(args[0]) is int and 0 <= args[0] < 128)


def _complex_node(number: complex) -> Call:
    return Call(Global("builtins", "complex"), (number.real, number.imag))


# Well-known classes


def well_known_value(conversion: Conversion, call: Call, name: str) -> Node:
    """Return what an object of one of Python's, torch's or NumPy's own classes becomes."""
    if name.startswith("numpy."):
        return _numpy_value(conversion, call, name)
    rule = _path if name.startswith("pathlib.") and name.endswith("Path") else _RULES.get(name)
    if rule is None or call.states or call.items or call.entries:
        return None
    conversion.charge(len(call.args))
    args = [meaning(arg) for arg in call.args]
    conversion.memory.spend(sum(len(arg) for arg in args if isinstance(arg, str | bytes)))
    try:
        return rule(name, args)
    except (ValueError, OverflowError):
        return None


def _path(name: str, args: list[Node]) -> Node:
    parts = list(map(decoded, args))
    if not all(type(part) is str for part in parts):
        return None
    return str(PureWindowsPath(*parts) if "Windows" in name else PurePosixPath(*parts))


def _range(name: str, args: list[Node]) -> Node:
    return Dict(["start", args[0], "stop", args[1], "step", args[2]]) if len(args) == 3 else None


def _device(name: str, args: list[Node]) -> Node:
    if not (args and short_text(args[0]) and _is_device_index(args[1:])):
        return None
    return ":".join([short_text(args[0]), *map(str, args[1:])])


def _layout(name: str, args: list[Node]) -> Node:
    return (short_text(args[0]) or None) if len(args) == 1 else None


def _timedelta(args: list[Node]) -> datetime.timedelta:
    if len(args) != 3 or any(type(arg) is not int for arg in args):
        raise ValueError("a timedelta is saved as three integers")
    return datetime.timedelta(*args)


def _seconds(name: str, args: list[Node]) -> Node:
    duration = _timedelta(args)
    seconds = duration.total_seconds()
    return seconds if datetime.timedelta(seconds=seconds) == duration else None


def _iso_8601(name: str, args: list[Node]) -> Node:
    """A date or a time is saved as its packed fields, and then its time zone if it has one."""
    kind = name.removeprefix("datetime.")
    if len(args) not in (1, 2) or not isinstance(args[0], bytes):
        return None
    if len(args[0]) != _PACKED_LENGTHS[kind]:
        return None
    moment = _unpacked(kind, args[0])
    zone = args[1] if len(args) == 2 else None
    if zone is None:
        return moment.isoformat()
    if kind != "date" and called_name(zone) == "datetime.timezone" and zone.args:
        offset = meaning(zone.args[0])
        if called_name(offset) == "datetime.timedelta":
            fixed_zone = datetime.timezone(_timedelta(list(offset.args[:4])))
            return moment.replace(tzinfo=fixed_zone).isoformat()
    return Dict([kind, moment.isoformat(), "tzinfo", zone])


def _unpacked(kind: str, data: bytes) -> Any:
    # The top bit of the month, or of a lone time's hour, marks an hour that the clocks repeat.
    fields = []
    if kind != "time":
        fields += [int.from_bytes(data[:2], "big"), data[2] & 127, data[3]]
    if kind != "date":
        time = data[-6:]
        fields += [time[0] & 127, time[1], time[2], int.from_bytes(time[3:], "big")]
    return getattr(datetime, kind)(*fields)


_RULES: dict[str, Callable[[str, list[Node]], Node]] = {
    "builtins.range": _range,
    "builtins.slice": _range,
    "torch.device": _device,
    _GET_LAYOUT: _layout,
    "datetime.timedelta": _seconds,
    "datetime.date": _iso_8601,
    "datetime.time": _iso_8601,
    "datetime.datetime": _iso_8601,
}


# NumPy


def _numpy_value(conversion: Conversion, call: Call, name: str) -> Node:
    """Return a dtype as text, a scalar as its value, and an array as lists."""
    value = numpy_values.value(call, conversion.memory)
    if isinstance(value, np.dtype):
        return str(value)
    if value is not None:
        return _as_lists(conversion, np.asarray(value))
    if name == numpy_values.SCALAR and len(call.args) == 2:
        return _ml_dtypes_scalar(meaning(call.args[0]), meaning(call.args[1]))
    listed = numpy_values.listed_array(call)
    return listed and _in_rows(conversion, listed.items, listed.shape)


def _as_lists(conversion: Conversion, array: Array) -> Node:
    """Return an array's values as nested lists. Records become a dict with lists for each field."""
    conversion.charge(max(1, array.ndim) * math.prod(filter(None, array.shape)), Cost.SCALAR)
    if array.dtype.names is not None:
        entries: list[Node] = []
        for field in array.dtype.names:
            entries += [field, _as_lists(conversion, array[field])]
        return Dict(entries)
    if array.dtype.kind in "Mm":
        return _in_rows(conversion, [str(moment) for moment in array.flat], array.shape)
    if array.dtype.kind == "c":
        numbers = [_complex_node(number) for number in array.ravel().tolist()]
        return _in_rows(conversion, numbers, array.shape)
    conversion.memory.spend(array.nbytes)
    return array.tolist()


def _in_rows(conversion: Conversion, items: list[Node], shape: tuple[int, ...]) -> Node:
    """Return items that are in row-major order as nested lists, or with no axes the one item."""
    conversion.charge(len(shape) * math.prod(filter(None, shape)), Cost.SCALAR)
    return np.fromiter(items, object, len(items)).reshape(shape).tolist()


def _ml_dtypes_scalar(dtype: Node, data: Node) -> float | None:
    if type(dtype) is not Call or not dtype.args:
        return None
    module, _, name = dotted_name(dtype.args[0]).partition(".")
    if module != "ml_dtypes" or name not in DTYPES or DTYPES[name].kind != "float":
        return None
    if not isinstance(data, bytes) or len(data) != DTYPES[name].width:
        return None
    is_big_endian = type(dtype.state) is tuple and ">" in map(short_text, dtype.state[1:2])
    bits = np.array([int.from_bytes(data, "big" if is_big_endian else "little")], carrier(name))
    return float(numpy_values.widened(bits, name, "float64")[0])
