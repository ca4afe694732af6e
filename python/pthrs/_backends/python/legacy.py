"""The containers from before ZIP: the legacy stream, a plain pickle, and torch's TAR."""

from __future__ import annotations

from functools import partial

from ..._base.dtypes import DTYPES
from ..._base.errors import CorruptCheckpointError, UnsupportedError, quote
from ..._base.limits import Budget, Cost, Parsing
from ..._graph.nodes import Node, global_name
from ..._io.sources import Source
from ..._table.records import MAX_AXES, Record, Tensor, View, bare_record, flat_view
from ..._table.table import Table
from .interpreter import Interpreter, expect, integer, text_of
from .machine import Arena, Cursor
from .storages import (
    class_dtype,
    is_legacy_magic,
    read_legacy_stream,
    storage_dtype,
    storage_key,
    whole_storage,
    window,
)
from .table import tabulate
from .tensors import Layout, old_strided
from .vocabulary import interpret

# How a further pickle, legacy stream or ZIP would start.
_FURTHER_SAVES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"L1", b"PK")


def parse_stream(source: Source, start: int, end: int, parsing: Parsing) -> Table:
    """Parse the legacy stream or the plain pickle at the start of a range."""
    interpreter = Interpreter(parsing, interpret)
    cursor = Cursor(source, start, end)
    root = interpreter.arena.load(cursor)
    format = "pickle"
    after = cursor.position
    if is_legacy_magic(root):
        format = "legacy"
        root, records, after = read_legacy_stream(interpreter.arena, cursor)
        interpreter.find_storage = partial(_find_storage, records)
    interpreter.resolve_new()
    table = tabulate(format, interpreter, root)
    return table._replace(continues=end - after >= 2 and source.read(after, 2) in _FURTHER_SAVES)


def _find_storage(records: dict[bytes, Record], key: bytes) -> View:
    if key not in records:
        raise CorruptCheckpointError(f"its storage {quote(key)} is missing from the file")
    return flat_view(records[key])


def legacy_end(source: Source, start: int, end: int, opcodes: Budget, memory: Budget) -> int:
    """Return where the storages of the legacy stream in a range end."""
    arena = Arena(opcodes, memory)
    cursor = Cursor(source, start, end)
    arena.load(cursor)  # The magic number.
    return read_legacy_stream(arena, cursor).end


def parse_tar(storages: Record, tensors: Record, pickle: Record, parsing: Parsing) -> Table:
    """Parse torch's oldest format, from these three members of its TAR."""
    interpreter = Interpreter(parsing, interpret)
    _read_storages(interpreter, _cursor(storages))
    _read_tensors(interpreter, _cursor(tensors))
    root = interpreter.arena.load(_cursor(pickle))
    interpreter.resolve_new()
    return tabulate("tar", interpreter, root)


def _cursor(member: Record) -> Cursor:
    return Cursor(member.source, member.start, member.end)


def _fields(node: Node, count: int) -> tuple[Node, ...]:
    expect(type(node) is tuple and len(node) == count, f"{count} fields")
    return tuple(node)


def _known_storage(interpreter: Interpreter, node: Node) -> Tensor:
    storage = interpreter.tar_tensors.get(storage_key(node))
    if storage is None or storage.identity not in interpreter.storages:
        raise CorruptCheckpointError(f"the TAR has no storage {quote(storage_key(node))}")
    return storage


def _register(interpreter: Interpreter, key: bytes, tensor: Tensor) -> None:
    interpreter.memory.spend(Cost.CALL + len(tensor.shape) * Cost.AXIS)
    interpreter.tar_tensors[key] = tensor


def _read_storages(interpreter: Interpreter, cursor: Cursor) -> None:
    """Read a count, then each storage's description, length and bytes, then a list of views."""
    for _ in range(integer(interpreter.arena.load(cursor))):
        key, device, kind = _fields(interpreter.arena.load(cursor), 3)
        dtype = storage_dtype(kind)
        name = storage_key(key)
        size = cursor.number(8) * DTYPES[dtype].width
        data = flat_view(bare_record(cursor.source, name, cursor.position, size))
        cursor.skip(size)
        _register(
            interpreter, name, whole_storage(interpreter, data, dtype, text_of(device) or "cpu")
        )
    views = interpreter.arena.load(cursor)
    expect(type(views) is list, "a list of storage views")
    for view in views:
        key, root, offset, count = _fields(view, 4)
        part = window(
            interpreter, _known_storage(interpreter, root), integer(offset), integer(count)
        )
        _register(interpreter, storage_key(key), part)


def _read_tensors(interpreter: Interpreter, cursor: Cursor) -> None:
    """Read a count, then each tensor's description, axes, sizes, strides and offset."""
    for _ in range(integer(interpreter.arena.load(cursor))):
        key, storage_id, kind = _fields(interpreter.arena.load(cursor), 3)
        axes = cursor.number(8) & 0xFFFFFFFF  # The other four bytes are padding.
        if axes > MAX_AXES:
            raise UnsupportedError(f"a tensor has {axes} axes, and NumPy allows {MAX_AXES}")
        interpreter.note_axes(axes)
        shape = tuple(cursor.number(8, signed=True) for _ in range(axes))
        strides = tuple(cursor.number(8, signed=True) for _ in range(axes))
        offset = cursor.number(8, signed=True)
        if storage_id is None:
            dtype = class_dtype(global_name(kind), "Tensor")
            expect(dtype is not None, "a tensor class")
            storage = whole_storage(interpreter, interpreter.inline_storage(b""), dtype or "")
        else:
            storage = _known_storage(interpreter, storage_id)
        tensor = old_strided(interpreter, Layout(storage, offset, shape, strides))
        _register(interpreter, storage_key(key), tensor)
