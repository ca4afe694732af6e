"""Recovering the whole tensors of a file that was cut short.

The backends parse only whole files, so they are shown a mended one: the real bytes, then zeros in
place of those that were lost, and for a ZIP a new directory. Every tensor in the resulting table
is then pointed back at the real file, or given a problem if any of its bytes is not there.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from .._base.dtypes import DTYPES
from .._base.errors import CheckpointError, CorruptCheckpointError, LimitError
from .._base.limits import Budget
from .._graph.nodes import Call, global_name
from .._graph.walk import walk
from .._io import magic
from .._io.sources import Source, cut_short
from .._read.context import Context
from .._table.columns import Tensors, of_records, tabulated
from .._table.lossless import lossless
from .._table.records import (
    STORED,
    Problem,
    Record,
    Tensor,
    View,
    bare_record,
)
from .._table.table import Columns, Table

_LOST = Problem("corrupt", "the file is truncated, and ends before this tensor does")
# Where the whole file's length is not known before it is parsed, it is taken to be this.
_ENDLESS = 1 << 60
# A parser reads ahead by less than this. A longer read past the cut is for bytes that it needs.
_READ_AHEAD = 4 << 20
# How far into a ZIP its pickle is looked for, merely to word an error.
_SEARCHED_FOR_ADVICE = 64 << 20
_LARGEST_BLOCK = 4 << 20

_LOCAL_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_DESCRIPTOR = b"PK\x07\x08"
# A descriptor has the record's CRC and its two sizes, in 64 bits or in 32.
_DESCRIPTORS = (struct.Struct("<4xIQQ"), struct.Struct("<4xIII"))
_DIRECTORY_ENTRY = struct.Struct("<4s4xHH4xIIIHH10xI")
_HAS_DESCRIPTOR = 8
_IN_ZIP64_FIELD = 0xFFFFFFFF


class Damaged(NamedTuple):
    """A range that a backend has refused as corrupt, perhaps only because it is cut short."""

    context: Context
    source: Source
    start: int
    end: int
    error: CorruptCheckpointError

    def read(self, offset: int, length: int) -> bytes:
        """Return as many of these bytes as the range has."""
        if offset >= self.end:
            return b""
        return self.source.read(offset, min(length, self.end - offset))

    def is_cut_short(self) -> bool:
        """Return whether the backend found the end missing, and not some other fault."""
        return "is truncated" in str(self.error)

    def with_advice(self) -> CorruptCheckpointError:
        """Return the error for a caller who has not asked to skip what is lost."""
        return CorruptCheckpointError(
            f'{self.error}, or pass errors="skip" to recover the tensors that are whole'
        )


class _MendedSource(Source):
    """A source's bytes up to `cut`, then zeros, and then `tail` as its last bytes."""

    def __init__(self, source: Source, cut: int, size: int, tail: bytes = b"") -> None:
        self.size = size
        self._source = source
        self._cut = cut
        self._tail = tail

    def read_into(self, offset: int, buffer: memoryview) -> None:
        end = offset + len(buffer)
        tail_start = self.size - len(self._tail)
        if min(end, tail_start) - max(offset, self._cut) > _READ_AHEAD:
            raise cut_short(end)
        buffer[:] = bytes(len(buffer))
        if offset < self._cut:
            self._source.read_into(offset, buffer[: self._cut - offset])
        if end > tail_start:
            first = max(offset, tail_start)
            buffer[first - offset :] = self._tail[first - tail_start : end - tail_start]


# Formats that say at their start where everything is


def recover_by_header(file: Damaged, parse: Callable[[Source, int], Table]) -> Table:
    """Return the table of a safetensors file or a legacy stream, or raise why there is none.

    Args:
        parse: Parses the file in another source, given where it ends there.
    """
    if not file.is_cut_short():
        raise file.error
    mended = _MendedSource(file.source, file.end, _ENDLESS)
    try:
        table = parse(mended, _ENDLESS)
    except CheckpointError:
        raise file.error from None
    if not file.context.salvage:
        raise file.with_advice()
    return _pointed_at_file(table._replace(lapses=()), file, mended, unchecked_from=file.end)


# ZIPs, which say that only at their end


class LocalHeader(NamedTuple):
    """What stands before each record of a ZIP. torch leaves the CRC and the sizes zero there."""

    name: bytes
    start: int
    content_start: int
    flags: int
    method: int
    crc: int
    packed: int
    size: int


def local_header(read: Callable[[int, int], bytes], start: int) -> LocalHeader | None:
    """Return the local header at an offset, if a whole one is there. `read` may come up short."""
    fixed = read(start, _LOCAL_HEADER.size)
    if len(fixed) < _LOCAL_HEADER.size or not fixed.startswith(magic.ZIP):
        return None
    _, flags, method, crc, packed, size, name_size, extra_size = _LOCAL_HEADER.unpack(fixed)
    rest = read(start + len(fixed), name_size + extra_size)
    if len(rest) < name_size + extra_size:
        return None
    extra = rest[name_size:]
    if _IN_ZIP64_FIELD in (packed, size) and extra.startswith(b"\x01\0") and len(extra) >= 20:
        size, packed = struct.unpack_from("<QQ", extra, 4)
    content_start = start + len(fixed) + len(rest)
    return LocalHeader(rest[:name_size], start, content_start, flags, method, crc, packed, size)


class _Scanned(NamedTuple):
    """A record that was found from the front of a ZIP. If it is cut short, `end` is `None`."""

    header: LocalHeader
    end: int | None


def recover_zip(file: Damaged) -> Callable[[Sequence[str]], Table]:
    """Return a parser for the torch ZIP that a file starts as, or raise why there is none."""
    # A ZIP that has its directory and was refused for it, as an ambiguous one is, stays refused.
    if not file.is_cut_short():
        raise file.error
    end = file.end if file.context.salvage else min(file.end, file.start + _SEARCHED_FOR_ADVICE)
    records = []
    for record in _scan(file._replace(end=end)):
        records.append(record)
        if not file.context.salvage and _is_pickle(record):
            break
    pickles = [record.header.name for record in records if _is_pickle(record)]
    if len(pickles) != 1:
        raise file.error
    if not file.context.salvage:
        raise file.with_advice()
    root = pickles[0].removesuffix(b"data.pkl")
    return lambda roots: _parse_zip(file, records, root, roots)


def _is_pickle(record: _Scanned) -> bool:
    name = b"/" + record.header.name
    return record.end is not None and name.endswith(b"/data.pkl")


def _scan(file: Damaged) -> Iterator[_Scanned]:
    """Yield the records from the start of a ZIP, up to its directory or to the one that is cut."""
    steps = Budget("max_objects", file.context.limits.max_objects, "the search for whole records")
    position: int | None = file.start
    while position is not None and (header := local_header(file.read, position)):
        steps.spend(1)
        if header.flags & _HAS_DESCRIPTOR:
            record = _up_to_descriptor(file, header, steps)
        else:
            end = header.content_start + header.packed
            record = _Scanned(header, end if end <= file.end else None)
        yield record
        position = record.end


def _up_to_descriptor(file: Damaged, header: LocalHeader, steps: Budget) -> _Scanned:
    """Find a record's descriptor: the first that gives its own distance from the header."""
    for position in _find_all(file, _DESCRIPTOR, header.content_start):
        steps.spend(1)
        data = file.read(position, _DESCRIPTORS[0].size)
        for layout in _DESCRIPTORS:
            if len(data) < layout.size:
                continue
            crc, packed, size = layout.unpack_from(data)
            fits = packed == position - header.content_start
            if fits and (size == packed or header.method != STORED):
                complete = header._replace(crc=crc, packed=packed, size=size)
                return _Scanned(complete, position + layout.size)
    return _Scanned(header, None)


def _find_all(file: Damaged, signature: bytes, position: int) -> Iterator[int]:
    """Yield each offset of a signature. Blocks start small, since most records are."""
    block_size = 4 << 10
    while position < file.end:
        block = file.read(position, block_size + len(signature) - 1)
        found = block.find(signature)
        while found >= 0:
            yield position + found
            found = block.find(signature, found + 1)
        position += block_size
        block_size = min(2 * block_size, _LARGEST_BLOCK)


def _parse_zip(
    file: Damaged, records: Sequence[_Scanned], root: bytes, roots: Sequence[str]
) -> Table:
    headers = [record.header for record in records if record.end is not None]
    end = max(record.end or 0 for record in records)
    table, mended = _parse_with_directory(file, headers, end, root, roots)
    if table.format != "torchscript" and any(n.startswith("__torch__") for n in table.globals()):
        raise file.error  # Its constants are lost, and not even their names are known.
    whole = of_records([each._replace(source=file.source) for each in table.records().records()])

    last = records[-1]
    if last.end is None and (header := _completed(file, last.header, headers, table, root)):
        declared_end = header.content_start + header.size
        table, mended = _parse_with_directory(file, [*headers, header], declared_end, root, roots)
    table = table._replace(records=lambda: whole)
    return _pointed_at_file(table, file, mended, unchecked_from=end)


def _completed(
    file: Damaged, cut: LocalHeader, whole: Sequence[LocalHeader], table: Table, root: bytes
) -> LocalHeader | None:
    """Return the header of the storage that the cut runs through, with the size that it had.

    Views of its first part may be whole, as the layers in a flat buffer are.
    """
    storages = root + b"data/"
    if cut.method != STORED or not cut.name.startswith(storages):
        return None
    size = _declared_size(file.context, table, cut.name.removeprefix(storages))
    # If the file goes on after where the storage should end, it is damaged in some other way.
    if size is None or cut.content_start + size + _DESCRIPTORS[0].size <= file.end:
        return None
    if any(header.name.startswith(storages) and header.size for header in whole):
        return cut._replace(crc=0, packed=size, size=size)
    # A save under `skip_data` is known by its storages' lack of CRCs, and here there is no other
    # storage to tell by. So one that starts with data is given a CRC, which is never checked.
    has_data = any(file.read(cut.content_start, min(size, _LARGEST_BLOCK)))
    return cut._replace(crc=1, packed=size, size=size) if has_data else None


def _declared_size(context: Context, table: Table, key: bytes) -> int | None:
    """Return how many bytes the pickle says that a storage has."""
    widths = {f"{dtype.storage}Storage": dtype.width for dtype in DTYPES.values() if dtype.storage}
    widths["UntypedStorage"] = 1
    steps = Budget("max_objects", context.limits.max_objects, "the search for a storage's size")
    for node in walk([lossless(table).root], budget=steps):
        is_persistent_id = type(node) is Call and node.function is None
        match node.args[0] if is_persistent_id else None:
            case ("storage", storage_class, str(found), _, int(length), *_) if length >= 0:
                width = widths.get(global_name(storage_class).rpartition(".")[2])
                if width and found.encode("utf-8", "replace") == key:
                    return length * width if length * width < _ENDLESS else None
    return None


def _parse_with_directory(
    file: Damaged, headers: Sequence[LocalHeader], end: int, root: bytes, roots: Sequence[str]
) -> tuple[Table, Source]:
    """Parse the ZIP as if it had just these records, and their directory began at `end`."""
    context = file.context
    directory = _directory(headers, file.start, end)
    mended = _MendedSource(file.source, min(file.end, end), end + len(directory), directory)
    try:
        archive = context.backend.zip_archive(mended, file.start, mended.size, context.parsing())
        table = archive.parse(root, context.parsing(roots))
    except LimitError:
        raise
    except CheckpointError:
        raise file.error from None
    return table._replace(records=archive.records), mended


def _directory(headers: Sequence[LocalHeader], start: int, end: int) -> bytes:
    """Return a ZIP64 directory with its end records, for a ZIP whose records fill a range."""
    entries = bytearray()
    for header in headers:
        extra = struct.pack("<HHQQQ", 1, 24, header.size, header.packed, header.start - start)
        entries += _DIRECTORY_ENTRY.pack(
            b"PK\x01\x02",
            header.flags,
            header.method,
            header.crc,
            _IN_ZIP64_FIELD,
            _IN_ZIP64_FIELD,
            len(header.name),
            len(extra),
            _IN_ZIP64_FIELD,
        )
        entries += header.name + extra
    count = len(headers)
    offset = end - start
    zip64_end = struct.pack("<4sQ12xQQQQ", b"PK\x06\x06", 44, count, count, len(entries), offset)
    locator = struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + len(entries), 1)
    classic_end = magic.ZIP_END + struct.pack("<8xII2x", _IN_ZIP64_FIELD, _IN_ZIP64_FIELD)
    return bytes(entries) + zip64_end + locator + classic_end


# From the mended file back to the real one


def _pointed_at_file(table: Table, file: Damaged, mended: Source, unchecked_from: int) -> Table:
    """Return a mended file's table with each tensor in the real file, or else marked as lost.

    Args:
        unchecked_from: Records that start here or later have no CRC, whatever they say.
    """

    def real_record(record: Record) -> Record:
        if record.end <= file.end and record.start < unchecked_from:
            return record._replace(source=file.source)
        content_start = min(record.end - record.size, file.end)
        size = min(record.size, file.end - content_start)
        return bare_record(file.source, record.name, content_start, size)

    def real_view(view: View) -> View:
        if view.record.source is not mended:  # It lies in the pickle.
            return view
        record = real_record(view.record)
        if view.offset + view.extent() > record.size:
            raise _LOST.error()
        return view._replace(record=record)

    def with_real_views(fields: Any) -> Any:
        """Return a tensor, its quantization or its nested layout, with each view replaced."""
        if fields is None:
            return None
        views = {name: value for name, value in fields._asdict().items() if type(value) is View}
        return fields._replace(**{name: real_view(view) for name, view in views.items()})

    def real_tensor(tensor: Tensor) -> Tensor:
        try:
            real: Tensor = with_real_views(tensor)
            return real._replace(
                quantization=with_real_views(tensor.quantization),
                ragged=with_real_views(tensor.ragged),
            )
        except CorruptCheckpointError:
            return tensor._replace(view=None, ragged=None, quantization=None, problem=_LOST)

    def real_tensors(tensors: Tensors) -> Tensors:
        return tabulated([real_tensor(tensors.tensor(slot)) for slot in range(len(tensors))])

    return _with_tensors(table, real_tensors)


def _with_tensors(table: Table, change: Callable[[Tensors], Tensors]) -> Table:
    """Return a table whose columns, and those of its fuller graphs, have been changed."""

    @cache
    def columns() -> Columns:
        saved = table.columns()
        return saved._replace(tensors=change(saved.tensors))

    def changing(fields_of: Callable[..., tuple[Any, ...]] | None) -> Any:
        def fields(*arguments: Any) -> tuple[Any, ...]:
            assert fields_of is not None
            return tuple(change(f) if isinstance(f, Tensors) else f for f in fields_of(*arguments))

        return fields if fields_of else None

    return table._replace(
        columns=columns, lossless=changing(table.lossless), compact=changing(table.compact)
    )
