"""The files of a TAR that has links or sparse members, which the backends do not list."""

import posixpath
from collections.abc import Iterator, Mapping

from .._backends.python.tar import BLOCK, Member, damaged, decimal, members, number
from .._base.errors import UnsupportedError, quote
from .._base.limits import Budget, Cost
from .._io.sources import Source
from .._io.sparse import SparseSource
from .._read.context import Context
from .._table.records import Record, bare_record

_MOST_LINKS = 40  # in a row, as on Linux
_LONGEST_LINE = 20


class DanglingLink(Source):
    """What a link that leaves the archive holds. It is an error only to whoever reads it."""

    size = 1

    def __init__(self, link: Member) -> None:
        self._link = link

    def read_into(self, offset: int, buffer: memoryview) -> None:
        raise UnsupportedError(
            f"entry {quote(self._link.name)} is a link to {quote(self._link.target)}, which is no "
            "file in the archive; pack it again with `tar --dereference`"
        )


def list_records(context: Context, source: Source, start: int, end: int) -> list[Record]:
    """Every file and link, in order. Holes and linked bytes count as inflated data."""
    listed: list[Member] = []
    by_path: dict[bytes, Member] = {}
    files: dict[int, Record] = {}
    memory = context.parsing().memory
    for member in members(source, start, end, memory):
        path = _plain(member.name)
        # tar makes a file that it is given twice a link to itself.
        if member.kind == b"1" and path in by_path and _plain(member.target) == path:
            continue
        if member.is_sparse():
            context.unpacked.append(whole := _expanded(source, member, memory))
            context.charge(whole.size, "the TAR's sparse members")
            files[member.header] = bare_record(whole, member.name, 0, whole.size)
        elif member.is_file():
            files[member.header] = bare_record(source, member.name, member.start, member.size)
        elif not member.is_link():
            continue
        listed.append(member)
        by_path[path] = member

    steps = {link.header: _next(link, by_path) for link in listed if link.header not in files}

    def record(member: Member) -> Record:
        at = member.header
        for _ in range(_MOST_LINKS):
            at = steps.get(at, at)
        if at not in files:
            return bare_record(DanglingLink(member), member.name, 0, DanglingLink.size)
        context.charge(files[at].size, "the TAR's linked members")
        return files[at]._replace(name=member.name)

    return [files.get(member.header) or record(member) for member in listed]


def _plain(path: bytes) -> bytes:
    return posixpath.normpath(path.lstrip(b"/"))


def _next(link: Member, by_path: Mapping[bytes, Member]) -> int:
    """Where the header is of the member that a link names, or -1."""
    target = _plain(link.target)
    if link.kind == b"2":
        folder = posixpath.dirname(_plain(link.name))
        target = posixpath.normpath(posixpath.join(folder, link.target))
    return by_path[target].header if target in by_path else -1


def _expanded(source: Source, member: Member, memory: Budget) -> Source:
    fields, start, end = dict(member.sparse), member.start, member.start + member.size
    if member.kind == b"S":
        blocks = source.read(member.header, start - member.header)
        size, numbers = number(blocks[483:495]), list(_map_in_headers(blocks))
    else:
        size = decimal(fields.get(b"realsize") or fields.get(b"size", b""))
        if b"map" in fields:
            numbers = list(map(decimal, fields[b"map"].split(b",")))
        elif b"major" not in fields:
            numbers = [decimal(v) for key, v in member.sparse if key in (b"offset", b"numbytes")]
        elif (fields[b"major"], fields.get(b"minor")) == (b"1", b"0"):
            numbers, start = _map_in_data(source, start, end, memory)
        else:
            raise UnsupportedError(f"entry {quote(member.name)} is sparse in an unknown format")
    runs = list(zip(numbers[::2], numbers[1::2], strict=False))
    bounds = [bound for offset, length in runs for bound in (offset, offset + length)] + [size]
    if len(numbers) % 2 or bounds != sorted(bounds) or start + sum(numbers[1::2]) != end:
        raise damaged()
    return SparseSource(source, start, runs, size)


def _map_in_headers(blocks: bytes) -> Iterator[int]:
    """Offsets and lengths: four pairs in the header, and 21 in each block after it."""
    rest = (blocks[at : at + 504] for at in range(BLOCK, len(blocks), BLOCK))
    pairs = blocks[386:482] + b"".join(rest)
    for at in range(0, len(pairs), 24):
        if pairs[at + 12]:
            yield from (number(pairs[at : at + 12]), number(pairs[at + 12 : at + 24]))


def _map_in_data(source: Source, at: int, end: int, memory: Budget) -> tuple[list[int], int]:
    """Offsets and lengths, a line each after their count, and where the next block starts."""
    numbers: list[int] = []
    rest = b""
    while not numbers or len(numbers) <= 2 * numbers[0]:
        if at + BLOCK > end or len(rest) > _LONGEST_LINE:
            raise damaged()
        memory.spend(BLOCK * Cost.JSON_BYTE)
        *lines, rest = (rest + source.read(at, BLOCK)).split(b"\n")
        numbers += map(decimal, lines)
        at += BLOCK
    return numbers[1 : 1 + 2 * numbers[0]], at
