"""The members of a TAR, with PAX and GNU long names and sizes.

`tarfile` will not do: on hostile headers it recurses, loops or backtracks without bound.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..._base.errors import CorruptCheckpointError, UnsupportedError
from ..._base.limits import Budget, Cost
from ..._io.sources import Source, cut_short
from ..._table.records import Record, bare_record

BLOCK = 512
_LONGEST_EXTENSION = 1 << 20
_SPARSE = b"GNU.sparse."


class Member(NamedTuple):
    """A header, with what its extensions say."""

    kind: bytes
    name: bytes
    #: Where its data is.
    start: int
    size: int
    #: What a link leads to.
    target: bytes
    #: The PAX fields that describe its holes, less their prefix, in order.
    sparse: list[tuple[bytes, bytes]]
    #: Where its header is. In GNU's own sparse format, its map goes on from there to its data.
    header: int

    def is_file(self) -> bool:
        return self.kind in b"0\x007"

    def is_link(self) -> bool:
        return self.kind in b"12"

    def is_sparse(self) -> bool:
        return self.kind == b"S" or bool(self.sparse)


def list_records(source: Source, start: int, end: int, memory: Budget) -> list[Record]:
    """The files of the TAR that fills a range, if each is one run of bytes."""
    records = []
    for member in members(source, start, end, memory):
        if member.is_link() or member.is_sparse():
            raise UnsupportedError("the TAR has links or sparse members")
        if member.is_file():
            records.append(bare_record(source, member.name, member.start, member.size))
    return records


def members(source: Source, start: int, end: int, memory: Budget) -> Iterator[Member]:
    def block(at: int) -> bytes:
        if at + BLOCK > end:
            raise cut_short(at + BLOCK)
        memory.spend(BLOCK * Cost.DIRECTORY_BYTE)
        return source.read(at, BLOCK)

    at, name, target, size = start, b"", b"", None
    sparse: list[tuple[bytes, bytes]] = []
    # A TAR ends with a block of zeros, so one that stops short of it has lost members.
    while any(header := block(at)):
        if number(header[148:156]) != sum(header[:148]) + 8 * ord(" ") + sum(header[156:]):
            raise damaged()
        kind, place, at = header[156:157], at, at + BLOCK
        extension = kind in b"xgLK"
        length = number(header[124:136]) if extension or size is None else size
        more = kind == b"S" and header[482]
        while more:
            more, at = block(at)[504], at + BLOCK
        if at + length > end:
            raise cut_short(at + length)
        if kind in b"xLK" and length > _LONGEST_EXTENSION:
            raise damaged()
        memory.spend(length * Cost.DIRECTORY_BYTE if kind in b"xLK" else 0)
        if kind == b"x":
            fields = dict(lines := _pax_fields(source.read(at, length)))
            name, target = fields.get(b"path", name), fields.get(b"linkpath", target)
            size = decimal(fields[b"size"]) if b"size" in fields else size
            sparse += [(k[len(_SPARSE) :], v) for k, v in lines if k.startswith(_SPARSE)]
        elif kind == b"L":
            name = _text(source.read(at, length))
        elif kind == b"K":
            target = _text(source.read(at, length))
        elif not extension:
            name = dict(sparse).get(b"name") or name or _name(header)
            yield Member(kind, name, at, length, target or _text(header[157:257]), sparse, place)
            name, target, size, sparse = b"", b"", None, []
        at += -(-length // BLOCK) * BLOCK


def damaged() -> CorruptCheckpointError:
    return CorruptCheckpointError("a header of the TAR is damaged")


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _name(header: bytes) -> bytes:
    prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else b""
    return (prefix + b"/" if prefix else b"") + _text(header[:100])


def number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = _text(field).strip(b" ")
    if digits.strip(b"01234567"):
        raise damaged()
    return int(digits or b"0", 8)


def decimal(digits: bytes) -> int:
    if not digits.isdigit() or len(digits) > 18:
        raise damaged()
    return int(digits)


def _pax_fields(content: bytes) -> list[tuple[bytes, bytes]]:
    """Each line is `LENGTH KEY=VALUE`, where the length counts the whole line."""
    fields, at = [], 0
    while at < len(content):
        space = content.find(b" ", at)
        after = at + decimal(content[at:space] if space >= 0 else b"")
        if not space + 1 < after <= len(content):
            raise damaged()
        key, _, value = content[space + 1 : after - 1].partition(b"=")
        fields.append((key, value))
        at = after
    return fields
