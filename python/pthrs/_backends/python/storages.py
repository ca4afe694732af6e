"""Storages: persistent ids, storage classes, and storages embedded in a pickle."""

from __future__ import annotations

import struct
from typing import NamedTuple

from ..._base.dtypes import DTYPES
from ..._base.errors import (
    FAULTS,
    CorruptCheckpointError,
    NotACheckpointError,
    UnsupportedError,
    quote,
)
from ..._graph.nodes import Call, Global, Node
from ..._table.records import MAX_AXES, Problem, Shape, Tensor, View, checked_view, row_major
from .interpreter import Interpreter, bytes_of, expect, integer, qualified, text_of
from .record import entry_name

META = Problem("valueless", "it is a meta tensor, saved without values")

# TorchScript also names classes after the dtypes that Python has no typed storage for.
_CLASS_DTYPES = {
    **{name: name for name in DTYPES},
    **{dtype.storage.lower(): name for name, dtype in DTYPES.items() if dtype.storage},
    "complexhalf": "complex32",
    "untyped": "uint8",
    "_untyped": "uint8",
}


def class_dtype(name: str, suffix: str) -> str | None:
    """The dtype of a class such as `torch.FloatStorage` or `torch.cuda.HalfTensor`."""
    module, _, kind = name.rpartition(".")
    if module in ("torch", "torch.cuda", "torch.storage") and kind.endswith(suffix):
        return _CLASS_DTYPES.get(kind.removesuffix(suffix).lower()) if kind.isascii() else None
    return None


def storage_dtype(node: Node) -> str:
    expect(type(node) is Global, "a storage class")
    dtype = class_dtype(qualified(node), "Storage")
    if dtype is None:
        raise UnsupportedError(f"its storage class {quote(qualified(node))} is unknown")
    return dtype


def storage_key(node: Node) -> bytes:
    key = str(integer(node)).encode() if type(node) is int else bytes_of(node)
    expect(key is not None, "a storage key")
    return key or b""


class StorageId(NamedTuple):
    """The persistent id of a storage."""

    dtype: str
    key: bytes
    device: str
    elements: int
    #: The offset and length of the part of it that is meant.
    window: tuple[int, int] | None

    @classmethod
    def parse(cls, value: Node) -> StorageId | None:
        if type(value) is not tuple or not value or text_of(value[0]) != "storage":
            return None
        expect(len(value) >= 5, "five fields in a storage's id")
        dtype, key, count = storage_dtype(value[1]), storage_key(value[2]), integer(value[4])
        expect(count >= 0, "a storage's length")
        window = None
        if len(value) > 5 and value[5] is not None:
            expect(type(value[5]) is tuple and len(value[5]) == 3, "a storage view")
            window = (integer(value[5][1]), integer(value[5][2]))
        return cls(dtype, key, text_of(value[3]) or "cpu", count, window)


def whole_storage(words: Interpreter, data: View, dtype: str, device: str = "cpu") -> Tensor:
    """A storage, which is also a tensor with one axis."""
    shape = (data.extent() // DTYPES[dtype].width,)
    view = checked_view(data, dtype, 0, shape, (1,))
    return _storage(words, Tensor(None, dtype, shape, (1,), device, view))


def window(words: Interpreter, storage: Tensor, offset: int, count: int) -> Tensor:
    """A storage that is part of another."""
    assert storage.view is not None
    expect(count >= 0, "a storage's length")
    view = checked_view(storage.view, storage.dtype, offset, (count,), (1,))
    return _storage(words, storage._replace(shape=(count,), view=view))


def _storage(words: Interpreter, tensor: Tensor) -> Tensor:
    identity = words.identity()
    words.storages.add(identity)
    return tensor._replace(identity=identity)


def persistent(words: Interpreter, call: Call, args: tuple[Node, ...]) -> Node:
    (value,) = args
    if (found := StorageId.parse(value)) is not None:
        return _referenced(words, found)
    if type(value) is tuple:
        if len(value) == 4 and text_of(value[0]) == "module":
            return words.resolve(value[1])
        if len(value) == 4 and text_of(value[0]) == "reduce_package" and type(value[3]) is tuple:
            return words.restated(call, value[2], value[3])
        if len(value) == 3 and type(value[0]) is Global:
            return value[0]
    elif words.keyed:
        key = storage_key(value)
        if key not in words.keyed:
            raise CorruptCheckpointError(f"the TAR has no tensor or storage {quote(key)}")
        return words.keyed[key]
    return call


def _referenced(words: Interpreter, found: StorageId) -> Tensor:
    if words.find_storage is None:
        raise NotACheckpointError(
            "it is a pickle whose storages are kept elsewhere, such as a checkpoint's data.pkl; "
            "load the whole checkpoint, or the folder that it was unzipped to"
        )
    lost = Tensor(None, found.dtype, (found.elements,), (1,), found.device)
    if found.device == "meta":  # TorchScript writes an empty record for it
        return _storage(words, lost._replace(problem=META))
    try:
        data = words.find_storage(found.key)
        declared = found.elements * DTYPES[found.dtype].width
        if declared != data.record.size:
            raise CorruptCheckpointError(
                f"its storage, {entry_name(data.record)}, has {data.record.size} bytes, "
                f"but the pickle says {declared}"
            )
    except FAULTS as error:
        return _storage(words, lost._replace(problem=Problem.of(error)))
    storage = whole_storage(words, data, found.dtype, found.device)
    return window(words, storage, *found.window) if found.window else storage


def listed(words: Interpreter, node: Node, dtype: str) -> View:
    """Numbers given as nested lists, as the earliest torch pickled them."""
    shape: Shape = ()
    level = [node]
    while level and type(level[0]) in (list, tuple):
        expect(len(shape) < MAX_AXES, "fewer axes")
        shape += (len(level[0]),)
        expect(all(type(row) in (list, tuple) and len(row) == shape[-1] for row in level), "rows")
        words.steps.spend(len(level) * shape[-1])
        level = [item for row in level for item in row]
    expect(bool(shape), "a list")
    code = {"float64": "d", "float32": "f", "int64": "q", "int32": "i", "int16": "h"}
    code |= {"int8": "b", "uint8": "B"}
    if dtype not in code:
        raise UnsupportedError(f"it gives {dtype} values as a list")
    numbers = [n if type(n) is float and code[dtype] in "df" else integer(n) for n in level]
    try:
        data = struct.pack(f"<{len(numbers)}{code[dtype]}", *numbers)
    except (struct.error, OverflowError):
        raise CorruptCheckpointError(f"its values do not fit {dtype}") from None
    words.widen(len(shape))
    return checked_view(words.inline(data), dtype, 0, shape, row_major(shape))
