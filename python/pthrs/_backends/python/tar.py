"""The regular files of a TAR, with PAX and GNU long names and sizes.

`tarfile` will not do: on hostile headers it recurses, loops or backtracks without bound.
"""

from __future__ import annotations

from ..._base.errors import CorruptCheckpointError
from ..._io.sources import Source, cut_short
from ..._model.records import Record, bare_record

_BLOCK = 512
_LONGEST_EXTENSION = 1 << 20


def list_records(source: Source, start: int, end: int) -> list[Record]:
    """The files of the TAR that fills a range."""
    records: list[Record] = []
    name: bytes | None = None
    size: int | None = None
    at = start
    while True:
        # A TAR ends with a block of zeros, so one that stops short of it has lost members.
        if at + _BLOCK > end:
            raise cut_short(at + _BLOCK)
        header = source.read(at, _BLOCK)
        if not any(header):
            return records
        if _number(header[148:156]) != sum(header[:148]) + 8 * ord(" ") + sum(header[156:]):
            raise _damaged()
        kind = header[156:157]
        extension = kind in b"xgLK"
        length = _number(header[124:136]) if extension or size is None else size
        at += _BLOCK
        if at + length > end:
            raise cut_short(at + length)
        if kind in b"xL":
            if length > _LONGEST_EXTENSION:
                raise _damaged()
            content = source.read(at, length)
            fields = _pax_fields(content) if kind == b"x" else {b"path": _text(content)}
            name = fields.get(b"path", name)
            size = _decimal(fields[b"size"]) if b"size" in fields else size
        elif not extension:
            if kind in b"0\x007":
                records.append(bare_record(source, name or _name(header), at, length))
            name = size = None
        at += -(-length // _BLOCK) * _BLOCK


def _damaged() -> CorruptCheckpointError:
    return CorruptCheckpointError("a header of the TAR is damaged")


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _name(header: bytes) -> bytes:
    prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else b""
    return (prefix + b"/" if prefix else b"") + _text(header[:100])


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = _text(field).strip(b" ")
    if digits.strip(b"01234567"):
        raise _damaged()
    return int(digits or b"0", 8)


def _decimal(digits: bytes) -> int:
    if not digits.isdigit() or len(digits) > 18:
        raise _damaged()
    return int(digits)


def _pax_fields(content: bytes) -> dict[bytes, bytes]:
    """Each line is `LENGTH KEY=VALUE`, where the length counts the whole line."""
    fields, at = {}, 0
    while at < len(content):
        space = content.find(b" ", at)
        after = at + _decimal(content[at:space] if space >= 0 else b"")
        if not space + 1 < after <= len(content):
            raise _damaged()
        key, _, value = content[space + 1 : after - 1].partition(b"=")
        fields[key], at = value, after
    return fields
