"""The containers from before ZIP: the legacy stream, a plain pickle, and torch's TAR."""

from __future__ import annotations

from ..._base.dtypes import DTYPES
from ..._base.errors import CorruptCheckpointError, UnsupportedError, quote
from ..._base.limits import Budget, Cost, Parsing
from ..._graph.nodes import Node
from ..._io.sources import Source
from ..._table.records import MAX_AXES, Record, Tensor, View, bare_record, flat_view
from ..._table.table import Table
from .interpreter import expect, integer, qualified, text_of
from .layout import is_magic, read_layout
from .machine import Arena, Cursor
from .storages import class_dtype, storage_dtype, storage_key, whole_storage, window
from .table import tabulate
from .tensors import strided_v1
from .vocabulary import Vocabulary

# How a further pickle, legacy stream or ZIP would start.
_FURTHER_SAVES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"L1", b"PK")


def parse_stream(source: Source, start: int, end: int, parsing: Parsing) -> Table:
    words, cursor = Vocabulary(parsing), Cursor(source, start, end)
    root = words.arena.load(cursor)
    format, after = "pickle", cursor.position
    if is_magic(root):
        format = "legacy"
        root, records, after = read_layout(words.arena, cursor)

        def find(key: bytes) -> View:
            if key not in records:
                raise CorruptCheckpointError(f"its storage {quote(key)} is missing from the file")
            return flat_view(records[key])

        words.find_storage = find
    words.resolve_new()
    table = tabulate(format, words, root)
    return table._replace(continues=end - after >= 2 and source.read(after, 2) in _FURTHER_SAVES)


def legacy_end(source: Source, start: int, end: int, opcodes: Budget, memory: Budget) -> int:
    """Return where the storages of the legacy stream in a range end."""
    arena = Arena(opcodes, memory)
    cursor = Cursor(source, start, end)
    arena.load(cursor)  # The magic number.
    return read_layout(arena, cursor)[2]


def parse_tar(storages: Record, tensors: Record, pickle: Record, parsing: Parsing) -> Table:
    words = Vocabulary(parsing)
    _read_storages(words, _cursor(storages))
    _read_tensors(words, _cursor(tensors))
    root = words.arena.load(_cursor(pickle))
    words.resolve_new()
    return tabulate("tar", words, root)


def _cursor(member: Record) -> Cursor:
    return Cursor(member.source, member.start, member.end)


def _fields(node: Node, count: int) -> tuple[Node, ...]:
    expect(type(node) is tuple and len(node) == count, f"{count} fields")
    return tuple(node)


def _known_storage(words: Vocabulary, node: Node) -> Tensor:
    storage = words.keyed.get(storage_key(node))
    if storage is None or storage.identity not in words.storages:
        raise CorruptCheckpointError(f"the TAR has no storage {quote(storage_key(node))}")
    return storage


def _keep(words: Vocabulary, key: bytes, tensor: Tensor) -> None:
    words.hold(Cost.CALL + len(tensor.shape) * Cost.AXIS)
    words.keyed[key] = tensor


def _read_storages(words: Vocabulary, cursor: Cursor) -> None:
    for _ in range(integer(words.arena.load(cursor))):
        key, device, kind = _fields(words.arena.load(cursor), 3)
        dtype, name = storage_dtype(kind), storage_key(key)
        size = cursor.number(8) * DTYPES[dtype].width
        data = flat_view(bare_record(cursor.source, name, cursor.position, size))
        cursor.skip(size)
        _keep(words, name, whole_storage(words, data, dtype, text_of(device) or "cpu"))
    views = words.arena.load(cursor)
    expect(type(views) is list, "a list of storage views")
    for view in views:
        key, root, offset, count = _fields(view, 4)
        part = window(words, _known_storage(words, root), integer(offset), integer(count))
        _keep(words, storage_key(key), part)


def _read_tensors(words: Vocabulary, cursor: Cursor) -> None:
    for _ in range(integer(words.arena.load(cursor))):
        key, storage_id, kind = _fields(words.arena.load(cursor), 3)
        axes = cursor.number(8) & 0xFFFFFFFF
        if axes > MAX_AXES:
            raise UnsupportedError(f"a tensor has {axes} axes, and NumPy allows {MAX_AXES}")
        words.widen(axes)
        *layout, offset = (cursor.number(8, signed=True) for _ in range(2 * axes + 1))
        if storage_id is None:
            dtype = class_dtype(qualified(kind), "Tensor")
            expect(dtype is not None, "a tensor class")
            storage = whole_storage(words, words.inline(b""), dtype or "")
        else:
            storage = _known_storage(words, storage_id)
        shape, strides = tuple(layout[:axes]), tuple(layout[axes:])
        tensor = strided_v1(words, storage, offset, shape, strides)
        _keep(words, storage_key(key), tensor)
