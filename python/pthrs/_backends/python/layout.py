"""The legacy stream's layout: five pickles, then each storage behind its element count."""

from __future__ import annotations

from ..._base.dtypes import DTYPES
from ..._base.errors import FAULTS, CorruptCheckpointError, quote
from ..._graph.nodes import Call, Node, OldText
from ..._io.sources import BufferSource, cut_short
from ..._table.records import COUNT_HEADER, Record
from .interpreter import Interpreter, expect
from .machine import Arena, Cursor
from .record import content_start
from .storages import StorageId, storage_key, whole_storage

_MAGIC = 0x1950A86A20F9469CFC6C
_VERSION = 1001


def is_magic(node: Node) -> bool:
    return type(node) is int and node == _MAGIC


def read_layout(arena: Arena, cursor: Cursor) -> tuple[Node, dict[bytes, Record], int]:
    """From just after the magic number: the saved object, its storages, and the stream's end."""
    version = arena.load(cursor)
    if type(version) is not int or version != _VERSION:
        raise CorruptCheckpointError(f"the legacy stream's version is not {_VERSION}")
    arena.load(cursor)  # The saving machine's byte order and type sizes affect nothing.
    root = arena.load(cursor)
    declared: dict[bytes, StorageId] = {}
    for call in arena.calls:
        if call.function is None and (found := StorageId.parse(call.args[0])):
            declared.setdefault(found.key, found)
    keys = arena.load(cursor)
    expect(type(keys) is list, "a list of storage keys")

    records, at = {}, cursor.position
    for key in map(storage_key, keys):
        if key not in declared or key in records:
            raise CorruptCheckpointError(f"storage {quote(key)} is unused or listed twice")
        count = declared[key].elements
        size = count * DTYPES[declared[key].dtype].width
        end = at + 8 + size
        if end > cursor.end:
            raise cut_short(end)
        records[key] = Record(cursor.source, key, at, end, size, size, COUNT_HEADER, elements=count)
        at = end
    return root, records, at


def embedded_storage(words: Interpreter, call: Call, args: tuple[Node, ...]) -> Node:
    """Under plain `pickle.dump`, each storage is a whole legacy stream of its own."""
    data: Node = words.resolve(args[0]) if len(args) == 1 else None
    expect(type(data) in (bytes, OldText), "bytes")

    def locate() -> tuple[StorageId, int, int] | None:
        arena, cursor = (
            Arena(words.arena.opcodes, words.arena.memory),
            Cursor(BufferSource(data), 0, len(data)),
        )
        try:
            expect(is_magic(arena.load(cursor)), "a legacy stream")
            root, records, _ = read_layout(arena, cursor)
            persistent = type(root) is Call and root.function is None
            found = StorageId.parse(root.args[0]) if persistent else None
            if found is None or found.key not in records or found.window:
                return None
            record = records[found.key]
            return found, content_start(cursor.source.read, record), record.size
        except FAULTS:
            return None
        finally:
            words.arena.globals += arena.globals

    located = words.once(data, locate)
    if located is None:
        raise CorruptCheckpointError("the storage embedded in its pickle is damaged")
    found, start, size = located
    return whole_storage(words, words.inline(data, start, size), found.dtype, found.device)
