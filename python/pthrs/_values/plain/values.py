"""The small values of Python, NumPy and torch: those that stay, and what the others become."""

import datetime
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from ..._backends.python.convert import convert
from ..._base.dtypes import DTYPES, carrier
from ..._base.limits import Cost
from ..._base.weights_only import is_allowed
from ..._graph.nodes import Call, Dict, Global, Node, meaning
from ..._table.records import INT64_MAX
from .. import numpy_values
from ..builder import _plain as decoded
from ..builder import _scalar as scalar
from ..numpy_values import short_text
from ..traits import function_name
from .job import Job, dotted

# The kinds that torch knows without a plug-in.
_DEVICES = ("cpu", "cuda", "meta", "mps", "xpu", "xla", "hpu", "ipu", "mtia", "maia", "lazy", "hip")
_LAYOUTS = ("strided", *(f"sparse_{kind}" for kind in ("coo", "csr", "csc", "bsr", "bsc")))
_GET_LAYOUT = "torch.serialization._get_layout"
_SCALAR = "numpy._core.multiarray.scalar"
_PUBLIC_NAMES = {
    _SCALAR: "numpy.generic",
    _GET_LAYOUT: "torch.layout",
    "numpy._core.multiarray._reconstruct": "numpy.ndarray",
    "numpy._core.numeric._frombuffer": "numpy.ndarray",
    "numpy.ma.core._mareconstruct": "numpy.ma.MaskedArray",
}


def public_name(name: str) -> str:
    """The type that a private function makes."""
    return _PUBLIC_NAMES.get(name, name)


def is_constant(symbol: Global) -> bool:
    """Whether it is a dtype or a quantization scheme."""
    named = symbol.module == "torch" and symbol.name[:1].islower() and symbol.name != "device"
    return named and is_allowed(str(symbol))


def accepted(job: Job, call: Call, name: str) -> Node:
    """A call that torch accepts, in the form that it does. Else `None`."""
    made = _accepted(job, call, name)
    return None if call.states or call.items or call.entries else made


def _accepted(job: Job, call: Call, name: str) -> Node:
    if name in ("builtins.complex", "builtins.bytearray"):
        found = scalar(call, job.memory)
        return _node(found) if type(found) is complex else found
    args = tuple(decoded(meaning(arg)) if short_text(arg) else arg for arg in call.args[:3])
    if name == "torch.Size" and type(sizes := call.meaning) in (tuple, list):
        job.charge(len(sizes))
        if all(type(size) is int and abs(size) <= INT64_MAX for size in sizes):
            made = Call(Global("torch", "Size"), (tuple(sizes),))
            made.meaning = made.args[0]
            return made
    if not (job.for_torch and args and type(args[0]) is str):
        return None
    if name == "torch.device" and args[0] in _DEVICES and _is_index(args[1:]):
        return Call(Global("torch", "device"), args)
    if name == _GET_LAYOUT and len(args) == 1 and args[0] in [f"torch.{n}" for n in _LAYOUTS]:
        return Call(Global(*name.rsplit(".", 1)), args)
    return None


def _is_index(args: tuple[Node, ...]) -> bool:
    return not args or (len(args) == 1 and type(args[0]) is int and 0 <= args[0] < 128)


def value(job: Job, call: Call, name: str) -> tuple[Node] | None:
    """What an object of a well-known class becomes, in a box. `None` if it is not of the form."""
    if name.startswith("numpy."):
        found = _numpy(job, call, name)
    elif call.states or call.items or call.entries:
        return None
    else:
        job.charge(len(call.args))
        args, found = [meaning(arg) for arg in call.args], None
        job.memory.spend(sum(len(arg) for arg in args if isinstance(arg, str | bytes)))
        rule = _path if name.startswith("pathlib.") and name.endswith("Path") else _RULES.get(name)
        with suppress(ValueError, OverflowError):
            found = rule and rule(name, args)
    return None if found is None else (found,)


def _path(name: str, args: list[Node]) -> Node:
    parts = list(map(decoded, args))
    if not all(type(part) is str for part in parts):
        return None
    return str((PureWindowsPath if "Windows" in name else PurePosixPath)(*parts))


def _span(name: str, args: list[Node]) -> Node:
    return Dict(["start", args[0], "stop", args[1], "step", args[2]]) if len(args) == 3 else None


def _device(name: str, args: list[Node]) -> Node:
    if not (args and short_text(args[0]) and _is_index(tuple(args[1:]))):
        return None
    return ":".join([short_text(args[0]), *map(str, args[1:])])


def _duration(args: list[Node]) -> datetime.timedelta:
    if len(args) != 3 or any(type(arg) is not int for arg in args):
        raise ValueError
    return datetime.timedelta(*args)


def _seconds(name: str, args: list[Node]) -> Node:
    duration = _duration(args)
    seconds = duration.total_seconds()
    return seconds if datetime.timedelta(seconds=seconds) == duration else None


def _moment(name: str, args: list[Node]) -> Node:
    """ISO 8601. The pickle has the fields as bytes, and then the time zone if there is one."""
    kind = name.partition(".")[2]
    if not 1 <= len(args) <= 2 or not isinstance(data := args[0], bytes):
        return None
    if len(data) != {"date": 4, "time": 6, "datetime": 10}[kind]:
        return None
    # The top bit of the month, or of a lone time's hour, marks a repeated hour.
    day = [data[0] << 8 | data[1], data[2] & 127, data[3]] * (kind != "time")
    hour = (
        [data[-6] & 127, *data[-5:-3], int.from_bytes(data[-3:], "big")] if kind != "date" else []
    )
    moment, zone = getattr(datetime, kind)(*day, *hour), args[1] if args[1:] else None
    if zone is None:
        return moment.isoformat()
    fixed = type(zone) is Call and function_name(zone.function) == "datetime.timezone"
    offset = meaning(zone.args[0]) if fixed and zone.args and hour else None
    if type(offset) is Call and function_name(offset.function) == "datetime.timedelta":
        return moment.replace(tzinfo=datetime.timezone(_duration([*offset.args[:4]]))).isoformat()
    return Dict([kind, moment.isoformat(), "tzinfo", zone])


_RULES: dict[str, Callable[[str, list[Node]], Node]] = {
    "builtins.range": _span,
    "builtins.slice": _span,
    "torch.device": _device,
    _GET_LAYOUT: lambda _, args: (len(args) == 1 and short_text(args[0])) or None,
    "datetime.timedelta": _seconds,
    **dict.fromkeys(("datetime.date", "datetime.time", "datetime.datetime"), _moment),
}


def _numpy(job: Job, call: Call, name: str) -> Node:
    """A dtype, a scalar, or an array of text, times or records."""
    found = numpy_values.value(call, job.memory)
    if found is None:
        return _narrow_float(call) if name == _SCALAR and len(call.args) == 2 else None
    if isinstance(found, np.dtype):
        return str(found)
    return _listed(job, np.asarray(found))


def _listed(job: Job, array: Any) -> Node:
    job.charge(max(1, array.ndim) * math.prod(filter(None, array.shape)), Cost.SCALAR)
    if array.dtype.names is not None:
        return Dict([x for name in array.dtype.names for x in (name, _listed(job, array[name]))])
    if array.dtype.kind in "Mm":
        return np.array([str(each) for each in array.flat], object).reshape(array.shape).tolist()
    if array.dtype.kind == "c":
        flat = np.empty(array.size, object)
        flat[:] = [_node(each) for each in array.ravel().tolist()]
        return flat.reshape(array.shape).tolist()
    return array.tolist()


def _node(number: complex) -> Call:
    return Call(Global("builtins", "complex"), (number.real, number.imag))


def _narrow_float(call: Call) -> float | None:
    """A scalar of ml_dtypes."""
    kind, data = map(meaning, call.args)
    module, _, name = dotted(kind.args[0] if type(kind) is Call and kind.args else None).partition(
        "."
    )
    if module != "ml_dtypes" or name not in DTYPES or DTYPES[name].kind != "float":
        return None
    if not isinstance(data, bytes) or len(data) != DTYPES[name].width:
        return None
    big_endian = type(kind.state) is tuple and ">" in map(short_text, kind.state[1:2])
    bits = np.frombuffer(data[::-1] if big_endian else data, carrier(name).newbyteorder("<"))
    return float(convert(bits, name, "float64")[0])
