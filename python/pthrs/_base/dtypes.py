"""torch's dtypes, and what each one becomes in NumPy and in the file formats."""

from functools import cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from .extras import require

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Kind: TypeAlias = Literal["float", "integer", "bool", "complex", "bits", "quantized"]


class DType(NamedTuple):
    """One row of the dtype table."""

    name: str
    width: int
    kind: Kind
    #: The NumPy dtype that holds its bits unchanged: itself where NumPy has it.
    carrier: str
    #: The dtype that a load gives when none is asked for.
    default: str
    #: `torch.<storage>Storage`, for dtypes that torch saves through a typed storage.
    storage: str | None = None
    safetensors: str | None = None
    #: Values in each byte, for the packed quantized types.
    packing: int = 1


def _native(name: str, width: int, kind: Kind, storage: str | None, code: str | None) -> DType:
    """Return the row of a dtype that NumPy has too. `code` is its name in safetensors."""
    return DType(name, width, kind, carrier=name, default=name, storage=storage, safetensors=code)


def _float8(name: str, code: str) -> DType:
    return DType(name, 1, "float", carrier="uint8", default="float32", safetensors=code)


DTYPES = {
    dtype.name: dtype
    for dtype in (
        _native("float64", 8, "float", "Double", "F64"),
        _native("float32", 4, "float", "Float", "F32"),
        _native("float16", 2, "float", "Half", "F16"),
        DType("bfloat16", 2, "float", "uint16", "float32", "BFloat16", "BF16"),
        _float8("float8_e4m3fn", "F8_E4M3"),
        _float8("float8_e5m2", "F8_E5M2"),
        _float8("float8_e4m3fnuz", "F8_E4M3FNUZ"),
        _float8("float8_e5m2fnuz", "F8_E5M2FNUZ"),
        _float8("float8_e8m0fnu", "F8_E8M0"),
        _native("int64", 8, "integer", "Long", "I64"),
        _native("int32", 4, "integer", "Int", "I32"),
        _native("int16", 2, "integer", "Short", "I16"),
        _native("int8", 1, "integer", "Char", "I8"),
        _native("uint64", 8, "integer", None, "U64"),
        _native("uint32", 4, "integer", None, "U32"),
        _native("uint16", 2, "integer", None, "U16"),
        _native("uint8", 1, "integer", "Byte", "U8"),
        _native("bool", 1, "bool", "Bool", "BOOL"),
        _native("complex128", 16, "complex", "ComplexDouble", None),
        _native("complex64", 8, "complex", "ComplexFloat", "C64"),
        DType("complex32", 4, "complex", "uint32", "complex64"),
        DType("float4_e2m1fn_x2", 1, "bits", "uint8", "float4_e2m1fn_x2", None, "F4"),
        DType("bits8", 1, "bits", "uint8", "bits8"),
        DType("bits1x8", 1, "bits", "uint8", "bits1x8"),
        DType("bits2x4", 1, "bits", "uint8", "bits2x4"),
        DType("bits4x2", 1, "bits", "uint8", "bits4x2"),
        DType("bits16", 2, "bits", "uint16", "bits16"),
        DType("qint8", 1, "quantized", "int8", "float32", "QInt8"),
        DType("quint8", 1, "quantized", "uint8", "float32", "QUInt8"),
        DType("qint32", 4, "quantized", "int32", "float32", "QInt32"),
        DType("quint4x2", 1, "quantized", "uint8", "float32", "QUInt4x2", packing=2),
        DType("quint2x4", 1, "quantized", "uint8", "float32", "QUInt2x4", packing=4),
    )
}

#: In columns a dtype is its position here, which is also its position in the crate.
NAMES = list(DTYPES)
CODES = {name: code for code, name in enumerate(NAMES)}
WIDTHS = np.array([dtype.width for dtype in DTYPES.values()], np.int64)
#: The code of the dtype that an array of each holds: for a quantized one, its integers.
NUMBERS = np.array([CODES[d.carrier if d.kind == "quantized" else d.name] for d in DTYPES.values()])
#: Whether an array of each needs no package but NumPy.
IN_NUMPY = np.array([d.carrier == n or d.kind in ("bits", "quantized") for n, d in DTYPES.items()])

#: The dtypes that any real number can be converted to.
FLOAT_TARGETS = ("float32", "float64", "float16", "bfloat16")
SHORT_NAMES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}

#: The dtype of a tensor too damaged to declare one.
UNKNOWN = "unknown"


def component_width(name: str) -> int:
    """Return how many bytes change order together. A complex number has two such parts."""
    dtype = DTYPES[name]
    return dtype.width // 2 if dtype.kind == "complex" else dtype.width


@cache
def carrier(name: str) -> np.dtype[Any]:
    """Return the NumPy dtype that holds this dtype's bits without any other package."""
    return np.dtype(DTYPES[name].carrier)


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return the dtype that users see, from ml_dtypes where NumPy has none."""
    if IN_NUMPY[CODES[name]]:
        return carrier(name)
    ml_dtypes = require("ml_dtypes", extra="dtypes", purpose=f"a {name} array")
    if not hasattr(ml_dtypes, name):
        raise ImportError(f"this ml_dtypes has no {name}: run `pip install --upgrade ml_dtypes`")
    result: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return result


def requested(dtype: object) -> str | None:
    """Return a dtype that a caller asks for, as `None`, `"stored"` or one of `FLOAT_TARGETS`."""
    if dtype is None or (isinstance(dtype, str) and dtype in ("stored", *FLOAT_TARGETS)):
        return dtype
    if isinstance(dtype, str) and dtype in SHORT_NAMES:
        return SHORT_NAMES[dtype]
    if type(dtype).__module__ == "torch":
        name = str(dtype).removeprefix("torch.")
    else:
        try:
            described = np.dtype(dtype)  # type: ignore[call-overload]
            name = described.name if described.isnative else UNKNOWN
        except (TypeError, ValueError, SyntaxError):
            name = UNKNOWN
    if name in FLOAT_TARGETS:
        return name
    raise ValueError(
        f"dtype must be None, 'stored', 'float32', 'float64', 'float16' or 'bfloat16', "
        f"not {dtype!r}"
    )


def result_dtype(stored: str, wanted: str | None, cast: str) -> str:
    """Return what a tensor stored as one dtype becomes under the `dtype` and `cast` keywords."""
    dtype = DTYPES[stored]
    if wanted == "stored":
        return dtype.carrier if dtype.kind == "quantized" else stored
    converts = dtype.kind in ("float", "quantized") or (
        cast == "all" and dtype.kind in ("integer", "bool")
    )
    return wanted if wanted is not None and converts else dtype.default


@cache
def result_codes(wanted: str | None, cast: str, raw: bool) -> Array:
    """Return `result_dtype` as a table from code to code.

    With `raw`, a dtype that is not converted stays as stored, even if NumPy lacks it.
    """
    codes = []
    for stored in NAMES:
        result = result_dtype(stored, wanted, cast)
        only_widened = wanted not in ("stored", result)
        codes.append(CODES[stored if raw and only_widened else result])
    return np.array(codes, np.int64)
