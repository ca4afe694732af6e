"""The members of a TAR, with PAX and GNU long names and sizes.

`tarfile` will not do: on hostile headers it recurses, loops or backtracks without bound.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .._base.errors import CorruptCheckpointError
from .._base.limits import Budget, Cost
from .sources import Source, cut_short

BLOCK = 512
_LONGEST_EXTENSION = 1 << 20
_SPARSE = b"GNU.sparse."

# The fields of a header.
_NAME = slice(0, 100)
_SIZE = slice(124, 136)
_CHECKSUM = slice(148, 156)
_KIND = slice(156, 157)
_TARGET = slice(157, 257)
_MAGIC = slice(257, 263)
_PREFIX = slice(345, 500)
# In GNU's sparse format these bytes say that another block of the map of holes follows.
_HEADER_MAP_CONTINUES = 482
_BLOCK_MAP_CONTINUES = 504

# The kinds of header that say more about the next member, and GNU's kind of sparse file.
_PAX = b"x"
_PAX_GLOBAL = b"g"
_LONG_NAME = b"L"
_LONG_TARGET = b"K"
_GNU_SPARSE = b"S"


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
        return self.kind in (b"0", b"\0", b"7")

    def is_link(self) -> bool:
        return self.kind in (b"1", b"2")

    def is_sparse(self) -> bool:
        return self.kind == _GNU_SPARSE or bool(self.sparse)


@dataclass
class _Extensions:
    """What the extension headers before a member have said of it."""

    name: bytes = b""
    target: bytes = b""
    size: int | None = None
    sparse: list[tuple[bytes, bytes]] = field(default_factory=list)

    def read(self, kind: bytes, content: bytes) -> None:
        if kind == _LONG_NAME:
            self.name = _text(content)
        elif kind == _LONG_TARGET:
            self.target = _text(content)
        else:
            lines = _pax_fields(content)
            fields = dict(lines)
            self.name = fields.get(b"path", self.name)
            self.target = fields.get(b"linkpath", self.target)
            if b"size" in fields:
                self.size = decimal(fields[b"size"])
            self.sparse += [(k[len(_SPARSE) :], v) for k, v in lines if k.startswith(_SPARSE)]


def members(source: Source, start: int, end: int, memory: Budget) -> Iterator[Member]:
    """Yield the members of the TAR that fills a range."""

    def block(at: int) -> bytes:
        if at + BLOCK > end:
            raise cut_short(at + BLOCK)
        memory.spend(BLOCK * Cost.DIRECTORY_BYTE)
        return source.read(at, BLOCK)

    header_at = start
    extensions = _Extensions()
    # A TAR ends with a block of zeros, so one that stops short of it has lost members.
    while any(header := block(header_at)):
        _check_sum(header)
        kind = header[_KIND]
        is_extension = kind in (_PAX, _PAX_GLOBAL, _LONG_NAME, _LONG_TARGET)
        size = number(header[_SIZE]) if is_extension or extensions.size is None else extensions.size
        data_at = header_at + BLOCK
        map_continues = kind == _GNU_SPARSE and header[_HEADER_MAP_CONTINUES]
        while map_continues:
            map_continues = block(data_at)[_BLOCK_MAP_CONTINUES]
            data_at += BLOCK
        if data_at + size > end:
            raise cut_short(data_at + size)

        if not is_extension:
            yield Member(
                kind=kind,
                name=dict(extensions.sparse).get(b"name") or extensions.name or _name(header),
                start=data_at,
                size=size,
                target=extensions.target or _text(header[_TARGET]),
                sparse=extensions.sparse,
                header=header_at,
            )
            extensions = _Extensions()
        elif kind != _PAX_GLOBAL:
            if size > _LONGEST_EXTENSION:
                raise damaged()
            memory.spend(size * Cost.DIRECTORY_BYTE)
            extensions.read(kind, source.read(data_at, size))
        header_at = data_at + size + -size % BLOCK


def _check_sum(header: bytes) -> None:
    """Raise unless a header has the sum of its bytes, in which that field counts as spaces."""
    stored = header[_CHECKSUM]
    if number(stored) != sum(header) - sum(stored) + len(stored) * ord(" "):
        raise damaged()


def damaged() -> CorruptCheckpointError:
    return CorruptCheckpointError("a header of the TAR is damaged")


def _text(padded: bytes) -> bytes:
    return padded.partition(b"\0")[0]


def _name(header: bytes) -> bytes:
    prefix = _text(header[_PREFIX]) if header[_MAGIC] == b"ustar\0" else b""
    return (prefix + b"/" if prefix else b"") + _text(header[_NAME])


def number(stored: bytes) -> int:
    """Return a header's numeric field, which is octal text or, after a marker, binary."""
    if stored[0] == 0x80:
        return int.from_bytes(stored[1:], "big")
    digits = _text(stored).strip(b" ")
    if digits.strip(b"01234567"):
        raise damaged()
    return int(digits or b"0", 8)


def decimal(digits: bytes) -> int:
    """Return a number of a PAX field."""
    if not digits.isdigit() or len(digits) > 18:
        raise damaged()
    return int(digits)


def _pax_fields(content: bytes) -> list[tuple[bytes, bytes]]:
    """Return the keys and values of lines `LENGTH KEY=VALUE`, whose lengths count all of them."""
    fields = []
    at = 0
    while at < len(content):
        space = content.find(b" ", at)
        after = at + decimal(content[at:space] if space >= 0 else b"")
        if not space + 1 < after <= len(content):
            raise damaged()
        key, _, value = content[space + 1 : after - 1].partition(b"=")
        fields.append((key, value))
        at = after
    return fields
