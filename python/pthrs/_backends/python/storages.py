"""Storages: their classes and persistent ids, and how the legacy stream lays them out."""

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
from ..._graph.makers import Maker
from ..._graph.nodes import Call, Global, Node, OldText, global_name
from ..._io.sources import BufferSource, cut_short
from ..._table.records import (
    COUNT_HEADER,
    MAX_AXES,
    Problem,
    Record,
    Shape,
    Tensor,
    View,
    checked_view,
    row_major,
)
from .interpreter import Interpreter, bytes_of, expect, integer, text_of
from .machine import Arena, Cursor
from .record import content_start, entry_name

META = Problem("valueless", "it is a meta tensor, saved without values")

# TorchScript also names classes after the dtypes that Python has no typed storage for.
_CLASS_DTYPES = {
    **{name: name for name in DTYPES},
    **{dtype.storage.lower(): name for name, dtype in DTYPES.items() if dtype.storage},
    "complexhalf": "complex32",
    "untyped": "uint8",
    "_untyped": "uint8",
}
_STRUCT_CODES = {
    "float64": "d",
    "float32": "f",
    "int64": "q",
    "int32": "i",
    "int16": "h",
    "int8": "b",
    "uint8": "B",
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_VERSION = 1001


def class_dtype(name: str, suffix: str) -> str | None:
    """Return the dtype of a class such as `torch.FloatStorage` or `torch.cuda.HalfTensor`."""
    module, _, kind = name.rpartition(".")
    if module in ("torch", "torch.cuda", "torch.storage") and kind.endswith(suffix):
        return _CLASS_DTYPES.get(kind.removesuffix(suffix).lower()) if kind.isascii() else None
    return None


def storage_dtype(node: Node) -> str:
    """Return the dtype of a node that must be a class of storage."""
    expect(type(node) is Global, "a storage class")
    dtype = class_dtype(global_name(node), "Storage")
    if dtype is None:
        raise UnsupportedError(f"its storage class {quote(global_name(node))} is unknown")
    return dtype


def storage_key(node: Node) -> bytes:
    """Return a storage's key, which may have been saved as text or as an integer."""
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
        """Read `("storage", class, key, device, length, view)`. For any other id, `None`."""
        if type(value) is not tuple or not value or text_of(value[0]) != "storage":
            return None
        expect(len(value) >= 5, "five fields in a storage's id")
        dtype = storage_dtype(value[1])
        key = storage_key(value[2])
        count = integer(value[4])
        expect(count >= 0, "a storage's length")
        window = None
        if len(value) > 5 and value[5] is not None:
            expect(type(value[5]) is tuple and len(value[5]) == 3, "a storage view")
            window = (integer(value[5][1]), integer(value[5][2]))
        return cls(dtype, key, text_of(value[3]) or "cpu", count, window)


def whole_storage(interpreter: Interpreter, data: View, dtype: str, device: str = "cpu") -> Tensor:
    """Return a storage, which is also a tensor with one axis."""
    shape = (data.extent() // DTYPES[dtype].width,)
    view = checked_view(data, dtype, 0, shape, (1,))
    return _registered(interpreter, Tensor(None, dtype, shape, (1,), device, view))


def window(interpreter: Interpreter, storage: Tensor, offset: int, count: int) -> Tensor:
    """Return a storage that is part of another."""
    assert storage.view is not None
    expect(count >= 0, "a storage's length")
    view = checked_view(storage.view, storage.dtype, offset, (count,), (1,))
    return _registered(interpreter, storage._replace(shape=(count,), view=view))


def _registered(interpreter: Interpreter, tensor: Tensor) -> Tensor:
    """Return a tensor under a new identity, which is recorded as a storage's."""
    identity = interpreter.new_identity()
    interpreter.storages.add(identity)
    return tensor._replace(identity=identity)


def persistent(interpreter: Interpreter, call: Call) -> Node:
    """Return what a persistent id stands for. One of an unknown form stands for itself."""
    (value,) = call.args
    storage_id = StorageId.parse(value)
    if storage_id is not None:
        return _referenced(interpreter, storage_id)
    if type(value) is tuple:
        tag = text_of(value[0]) if len(value) == 4 else None
        if tag == "module":  # A class with its source, in the legacy stream.
            return interpreter.resolve(value[1])
        if tag == "reduce_package" and type(value[3]) is tuple:  # An object of torch.package.
            return interpreter.restated(call, value[2], value[3])
        if len(value) == 3 and type(value[0]) is Global:  # A class with its source, in the TAR.
            return value[0]
    elif interpreter.tar_tensors:
        key = storage_key(value)
        if key not in interpreter.tar_tensors:
            raise CorruptCheckpointError(f"the TAR has no tensor or storage {quote(key)}")
        return interpreter.tar_tensors[key]
    return call


def _referenced(interpreter: Interpreter, found: StorageId) -> Tensor:
    """Return the storage that an id refers to. If that cannot be read, it has a problem."""
    if interpreter.find_storage is None:
        raise NotACheckpointError(
            "it is a pickle whose storages are kept elsewhere, such as a checkpoint's data.pkl; "
            "load the whole checkpoint, or the folder that it was unzipped to"
        )
    unread = Tensor(None, found.dtype, (found.elements,), (1,), found.device)
    if found.device == "meta":  # TorchScript writes an empty record for it.
        return _registered(interpreter, unread._replace(problem=META))
    try:
        data = interpreter.find_storage(found.key)
        declared = found.elements * DTYPES[found.dtype].width
        if declared != data.record.size:
            raise CorruptCheckpointError(
                f"its storage, {entry_name(data.record)}, has {data.record.size} bytes, "
                f"but the pickle says {declared}"
            )
    except FAULTS as error:
        return _registered(interpreter, unread._replace(problem=Problem.of(error)))
    storage = whole_storage(interpreter, data, found.dtype, found.device)
    if found.window is None:
        return storage
    offset, count = found.window
    return window(interpreter, storage, offset, count)


def view_of_list(interpreter: Interpreter, node: Node, dtype: str) -> View:
    """Return a view of numbers given as nested lists, as the earliest torch pickled them."""
    shape: Shape = ()
    level = [node]
    while level and type(level[0]) in (list, tuple):
        expect(len(shape) < MAX_AXES, "fewer axes")
        shape += (len(level[0]),)
        expect(all(type(row) in (list, tuple) and len(row) == shape[-1] for row in level), "rows")
        interpreter.steps.spend(len(level) * shape[-1])
        level = [item for row in level for item in row]
    expect(bool(shape), "a list")
    code = _STRUCT_CODES.get(dtype)
    if code is None:
        raise UnsupportedError(f"it gives {dtype} values as a list")
    is_float = DTYPES[dtype].kind == "float"
    numbers = [item if is_float and type(item) is float else integer(item) for item in level]
    try:
        data = struct.pack(f"<{len(numbers)}{code}", *numbers)
    except (struct.error, OverflowError):
        raise CorruptCheckpointError(f"its values do not fit {dtype}") from None
    interpreter.note_axes(len(shape))
    return checked_view(interpreter.inline_storage(data), dtype, 0, shape, row_major(shape))


# The legacy stream: five pickles, then each storage behind its element count.


class LegacyStream(NamedTuple):
    """A legacy stream's saved object, its storages by key, and the offset at which it ends."""

    root: Node
    records: dict[bytes, Record]
    end: int


def is_legacy_magic(node: Node) -> bool:
    """Return whether a file's first pickle shows it to be a legacy stream."""
    return type(node) is int and node == _LEGACY_MAGIC


def read_legacy_stream(arena: Arena, cursor: Cursor) -> LegacyStream:
    """Read a legacy stream's pickles, from just after its magic number, and find its storages."""
    version = arena.load(cursor)
    if type(version) is not int or version != _LEGACY_VERSION:
        raise CorruptCheckpointError(f"the legacy stream's version is not {_LEGACY_VERSION}")
    arena.load(cursor)  # The saving machine's byte order and type sizes affect nothing.
    root = arena.load(cursor)
    declared: dict[bytes, StorageId] = {}
    for call in arena.calls:
        if found := _storage_id_in(call):
            declared.setdefault(found.key, found)
    keys = arena.load(cursor)
    expect(type(keys) is list, "a list of storage keys")

    records: dict[bytes, Record] = {}
    start = cursor.position
    for key in map(storage_key, keys):
        if key not in declared or key in records:
            raise CorruptCheckpointError(f"storage {quote(key)} is unused or listed twice")
        count = declared[key].elements
        size = count * DTYPES[declared[key].dtype].width
        end = start + 8 + size
        if end > cursor.end:
            raise cut_short(end)
        records[key] = Record(
            cursor.source, key, start, end, size, size, COUNT_HEADER, elements=count
        )
        start = end
    return LegacyStream(root, records, end=start)


def _storage_id_in(node: Node) -> StorageId | None:
    is_persistent = type(node) is Call and node.function is None
    return StorageId.parse(node.args[0]) if is_persistent else None


class _Embedded(NamedTuple):
    """A storage within bytes, and where its values lie in them."""

    id: StorageId
    start: int
    size: int


def embedded_storage(
    interpreter: Interpreter, call: Call, maker: Maker, args: tuple[Node, ...]
) -> Tensor:
    """Interpret a storage that plain `pickle.dump` saved, as a whole legacy stream in bytes."""
    data: Node = interpreter.resolve(args[0]) if len(args) == 1 else None
    expect(type(data) in (bytes, OldText), "bytes")
    found = interpreter.once(data, lambda: _locate_embedded(interpreter.arena, data))
    if found is None:
        raise CorruptCheckpointError("the storage embedded in its pickle is damaged")
    values = interpreter.inline_storage(data, found.start, found.size)
    return whole_storage(interpreter, values, found.id.dtype, found.id.device)


def _locate_embedded(outer: Arena, data: bytes) -> _Embedded | None:
    """Find the storage in a legacy stream of its own, within the outer pickle's limits."""
    arena = Arena(outer.opcodes, outer.memory)
    cursor = Cursor(BufferSource(data), 0, len(data))
    try:
        expect(is_legacy_magic(arena.load(cursor)), "a legacy stream")
        stream = read_legacy_stream(arena, cursor)
        found = _storage_id_in(stream.root)
        if found is None or found.key not in stream.records or found.window:
            return None
        record = stream.records[found.key]
        return _Embedded(found, content_start(cursor.source.read, record), record.size)
    except FAULTS:
        return None
    finally:
        outer.globals += arena.globals
