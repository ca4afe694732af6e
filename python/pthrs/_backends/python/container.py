"""Archives of named records, and the layouts that torch gives them."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from ..._base.errors import CorruptCheckpointError, quote
from ..._base.limits import Budget, Parsing
from ..._graph.nodes import Node
from ..._io.sources import BufferSource
from ..._table.columns import Tensors, of_records
from ..._table.records import DEFLATED, Record, View, flat_view
from ..._table.table import Table, without_values
from . import legacy
from .interpreter import Interpreter, expect
from .machine import Cursor
from .record import check_readable, chunks, content_start
from .table import tabulate
from .vocabulary import interpret


def _folded(name: bytes) -> bytes:
    """Return a name as it is compared: torch ignores case, and Windows tools write backslashes."""
    return name.replace(b"\\", b"/").lower()


class Archive:
    """The records of a ZIP or a TAR, by name."""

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
        """Return the record of this name, if there is one."""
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
        """As `find`, for a record whose absence changes the result.

        That absence must not be mere damage to its name in the directory. So a record whose name
        differs in one byte has its local header checked, which raises if the two names disagree.
        """
        record = self.find(name)
        if record is None:
            wanted = _folded(name)
            for other in self._records:
                is_as_long = len(other.name) == len(wanted)
                if is_as_long and sum(map(operator.ne, _folded(other.name), wanted)) == 1:
                    content_start(other.source.read, other)
        return record

    def roots(self) -> list[bytes]:
        """Return each folder that has a `data.pkl`, with its slash."""
        return [
            record.name[: -len(b"data.pkl")]
            for record in self._records
            if (b"/" + _folded(record.name)).endswith(b"/data.pkl")
        ]

    def parse(self, root: bytes, parsing: Parsing) -> Table:
        """Parse what `torch.save` or `torch.jit.save` wrote under a root."""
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
        """Parse one of the pickles of a `torch.package`."""
        reader = _Reader(self, root, parsing)
        saved = reader.load(self.require(pickle), [b".data/"], b".storage")
        return reader.table("package", saved)

    def parse_tar(self, parsing: Parsing) -> Table:
        """Parse torch's oldest format."""
        storages, tensors, pickle = map(self.require, (b"storages", b"tensors", b"pickle"))
        return legacy.parse_tar(storages, tensors, pickle, parsing)


class _Reader:
    """Reads the pickles under one root, and finds their storages."""

    def __init__(self, archive: Archive, root: bytes, parsing: Parsing) -> None:
        self._archive = archive
        self._root = root
        self._interpreter = Interpreter(parsing, interpret)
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
        self._interpreter.memory.spend(record.size)
        return b"".join(chunks(record))

    def load(self, pickle: Record, folders: list[bytes], suffix: bytes = b"") -> Node:
        """Run and interpret a pickle whose storages are in the first of `folders` to have them."""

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
        saved = self._interpreter.arena.load(Cursor(BufferSource(content), 0, len(content)))
        self._interpreter.find_storage = find
        try:
            self._interpreter.resolve_new()
        finally:
            # A cycle would keep a dropped checkpoint's file open.
            self._interpreter.find_storage = None
        return saved

    def table(self, format: str, saved: Node, constants: Node = None) -> Table:
        """Return the table of what `load` gave."""
        table = tabulate(format, self._interpreter, saved, constants)
        # Under `skip_data` torch reserves room for the storages, and so gives only those no CRC.
        skipped_data = self._pickle_has_crc and self._storages_have_crcs == {False}
        return without_values(table) if skipped_data else table
