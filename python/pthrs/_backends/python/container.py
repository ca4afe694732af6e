"""Archives of named records, and the layouts that torch gives them."""

from __future__ import annotations

from collections.abc import Sequence

from ..._base.errors import CorruptCheckpointError, quote
from ..._base.limits import Budget, Parsing
from ..._graph.nodes import Node
from ..._io.sources import BufferSource
from ..._table.columns import Tensors, of_records
from ..._table.records import DEFLATED, Record, View, flat_view
from ..._table.table import Table
from . import legacy
from .interpreter import expect
from .machine import Cursor
from .record import check_readable, chunks, content_start
from .table import tabulate
from .vocabulary import Vocabulary


def _folded(name: bytes) -> bytes:
    """torch ignores case, and Windows tools write backslashes."""
    return name.replace(b"\\", b"/").lower()


class Archive:
    """Records by name."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = [record for record in records if not _folded(record.name).endswith(b"/")]
        # None marks names that differ only in case: harmless, unless one of them is needed.
        self._by_name: dict[bytes, Record | None] = {}
        seen = set()
        for record in self._records:
            if record.name in seen:
                raise CorruptCheckpointError(
                    f"the archive has a duplicate entry {quote(record.name)}, so it is ambiguous"
                )
            seen.add(record.name)
            name = _folded(record.name)
            self._by_name[name] = None if name in self._by_name else record

    def records(self) -> Tensors:
        return of_records(self._records)

    def find(self, name: bytes) -> Record | None:
        record = self._by_name.get(_folded(name))
        if record is None and _folded(name) in self._by_name:
            raise CorruptCheckpointError(
                f"the archive has duplicate entries for {quote(name)}, so it is ambiguous"
            )
        return record

    def require(self, name: bytes) -> Record:
        record = self.find(name)
        if record is None:
            raise CorruptCheckpointError(f"entry {quote(name)} is missing")
        return record

    def optional(self, name: bytes) -> Record | None:
        """A record whose absence changes the result, so must not be mere damage to its name."""
        record, wanted = self.find(name), _folded(name)
        for other in self._records if record is None else ():
            if len(other.name) == len(name):
                pairs = zip(_folded(other.name), wanted, strict=True)
                if sum(one != another for one, another in pairs) == 1:
                    content_start(other.source.read, other)
        return record

    def roots(self) -> list[bytes]:
        return [
            record.name[: -len(b"data.pkl")]
            for record in self._records
            if (b"/" + _folded(record.name)).endswith(b"/data.pkl")
        ]

    def parse(self, root: bytes, parsing: Parsing) -> Table:
        reader = _Reader(self, root, parsing)
        # torch 1.4 kept its storages under another name.
        saved = reader.load(self.require(root + b"data.pkl"), [b"data/", b"tensors/"])
        record = self.optional(root + b"constants.pkl")
        if record is None:
            return reader.table("zip", saved)
        constants = reader.load(record, [b"constants/"])
        expect(type(constants) is tuple, "a tuple of constants")
        return reader.table("torchscript", saved, constants)

    def parse_package(self, root: bytes, pickle: bytes, parsing: Parsing) -> Table:
        reader = _Reader(self, root, parsing)
        saved = reader.load(self.require(pickle), [b".data/"], b".storage")
        return reader.table("package", saved)

    def parse_tar(self, parsing: Parsing) -> Table:
        storages, tensors, pickle = map(self.require, (b"storages", b"tensors", b"pickle"))
        return legacy.parse_tar(storages, tensors, pickle, parsing)


class _Reader:
    """The pickles under one root, with their storages."""

    def __init__(self, archive: Archive, root: bytes, parsing: Parsing) -> None:
        self._archive, self._root = archive, root
        self._words = Vocabulary(parsing)
        self._inflated = Budget("max_bytes", parsing.max_bytes, "the inflated pickle")
        self._pickle_has_crc = False
        self._storages_have_crcs: set[bool] = set()
        record = archive.optional(root + b"byteorder")
        order = b"little" if record is None else self._content(record)
        if order not in (b"little", b"big"):
            raise CorruptCheckpointError(f"its byteorder is {quote(order)}, not little or big")
        self._big_endian = order == b"big"

    def _content(self, record: Record) -> bytes:
        check_readable(record)
        self._inflated.spend(record.size if record.method == DEFLATED else 0)
        self._words.hold(record.size)
        return b"".join(chunks(record))

    def load(self, pickle: Record, folders: list[bytes], suffix: bytes = b"") -> Node:
        def find(key: bytes) -> View:
            names = [self._root + folder + key + suffix for folder in folders]
            record = next(filter(None, map(self._archive.find, names)), None)
            if record is None:
                raise CorruptCheckpointError(f"its storage, entry {quote(names[0])}, is missing")
            check_readable(record)
            if record.size:
                self._storages_have_crcs.add(record.crc != 0)
            return flat_view(record, big_endian=self._big_endian)

        content = self._content(pickle)
        self._pickle_has_crc |= pickle.crc != 0
        saved = self._words.arena.load(Cursor(BufferSource(content), 0, len(content)))
        self._words.find_storage = find
        try:
            self._words.resolve_new()
        finally:
            self._words.find_storage = None  # a cycle would keep a dropped checkpoint's file open
        return saved

    def table(self, format: str, saved: Node, constants: Node = None) -> Table:
        table = tabulate(format, self._words, saved, constants)
        return table._replace(
            skip_data=self._pickle_has_crc and self._storages_have_crcs == {False}
        )
