"""The files of a TAR that has links or sparse members, which the backends do not list."""

import posixpath
from collections.abc import Mapping

from .._base.errors import UnsupportedError, quote
from .._base.limits import Budget, Cost
from .._io.sources import Source, SparseSource
from .._io.tar import BLOCK, Member, damaged, decimal, members, number
from .._read.context import Context
from .._table.records import Record, bare_record

_MOST_LINKS = 40  # in a row, as on Linux
_LONGEST_LINE = 20

# The kinds of header.
_HARD_LINK = b"1"
_SYMBOLIC_LINK = b"2"
_GNU_SPARSE = b"S"
# In GNU's own sparse format: the fields of the header, and how much of each further block is map.
_SPARSE_MAP = slice(386, 482)
_SPARSE_SIZE = slice(483, 495)
_CONTINUED_MAP = 504


class DanglingLink(Source):
    """What a link holds that leaves the archive. It is an error only to whoever reads it."""

    size = 1

    def __init__(self, link: Member) -> None:
        self._link = link

    def read_into(self, offset: int, buffer: memoryview) -> None:
        raise UnsupportedError(
            f"entry {quote(self._link.name)} is a link to {quote(self._link.target)}, which is no "
            "file in the archive; pack it again with `tar --dereference`"
        )


def list_records(context: Context, source: Source, start: int, end: int) -> list[Record]:
    """Return a record for each file and link, in order. Holes and links count as inflated data."""
    listed: list[Member] = []
    by_path: dict[bytes, Member] = {}
    # Members may share a name, so each is known by where its header is.
    files: dict[int, Record] = {}
    memory = context.parsing().memory
    for member in members(source, start, end, memory):
        path = _normalized(member.name)
        # tar makes a file that it is given twice a link to itself.
        if member.kind == _HARD_LINK and path in by_path and _normalized(member.target) == path:
            continue
        if member.is_sparse():
            content = _with_holes(source, member, memory)
            context.unpacked.append(content)
            context.charge(content.size, "the TAR's sparse members")
            files[member.header] = bare_record(content, member.name, 0, content.size)
        elif member.is_file():
            files[member.header] = bare_record(source, member.name, member.start, member.size)
        elif not member.is_link():
            continue
        listed.append(member)
        by_path[path] = member

    targets = {link.header: _target(link, by_path) for link in listed if link.header not in files}

    def linked_record(link: Member) -> Record:
        header: int | None = link.header
        for _ in range(_MOST_LINKS):
            if header not in targets:
                break
            header = targets[header]
        if header not in files:
            return bare_record(DanglingLink(link), link.name, 0, DanglingLink.size)
        context.charge(files[header].size, "the TAR's linked members")
        return files[header]._replace(name=link.name)

    return [files.get(member.header) or linked_record(member) for member in listed]


def _normalized(path: bytes) -> bytes:
    return posixpath.normpath(path.lstrip(b"/"))


def _target(link: Member, by_path: Mapping[bytes, Member]) -> int | None:
    """Return where the header is of the member that a link names, if there is one."""
    if link.kind == _SYMBOLIC_LINK:
        folder = posixpath.dirname(_normalized(link.name))
        path = posixpath.normpath(posixpath.join(folder, link.target))
    else:
        path = _normalized(link.target)
    return by_path[path].header if path in by_path else None


# Sparse members. A map is a flat list of numbers: the offset and length of each run of data.


def _with_holes(source: Source, member: Member, memory: Budget) -> Source:
    """Return a sparse member's content, in any of GNU's four formats for its map."""
    fields = dict(member.sparse)
    start = member.start
    end = member.start + member.size
    if member.kind == _GNU_SPARSE:
        headers = source.read(member.header, start - member.header)
        size = number(headers[_SPARSE_SIZE])
        numbers = _map_in_headers(headers)
    else:
        size = decimal(fields.get(b"realsize") or fields.get(b"size", b""))
        if b"map" in fields:  # version 0.1
            numbers = [decimal(digits) for digits in fields[b"map"].split(b",")]
        elif b"major" not in fields:  # version 0.0
            numbers = [decimal(v) for key, v in member.sparse if key in (b"offset", b"numbytes")]
        elif (fields[b"major"], fields.get(b"minor")) == (b"1", b"0"):
            numbers, start = _map_in_data(source, start, end, memory)
        else:
            raise UnsupportedError(f"entry {quote(member.name)} is sparse in an unknown format")

    if len(numbers) % 2:
        raise damaged()
    runs = list(zip(numbers[::2], numbers[1::2], strict=True))
    bounds = [bound for offset, length in runs for bound in (offset, offset + length)] + [size]
    if bounds != sorted(bounds) or sum(length for _, length in runs) != end - start:
        raise damaged()
    return SparseSource(source, start, runs, size)


def _map_in_headers(headers: bytes) -> list[int]:
    """Return a map that has four runs in the header, and 21 in each block after it."""
    continued = (headers[at : at + _CONTINUED_MAP] for at in range(BLOCK, len(headers), BLOCK))
    runs = headers[_SPARSE_MAP] + b"".join(continued)
    numbers = []
    for position in range(0, len(runs), 24):
        offset = runs[position : position + 12]
        length = runs[position + 12 : position + 24]
        if length[0]:  # Unused places are zeros.
            numbers += [number(offset), number(length)]
    return numbers


def _map_in_data(source: Source, start: int, end: int, memory: Budget) -> tuple[list[int], int]:
    """Return a map that starts a member's data, and where the block after it starts.

    It is text: the count of runs and then the map, a number on each line.
    """
    numbers: list[int] = []
    unfinished_line = b""
    position = start
    while not numbers or len(numbers) <= 2 * numbers[0]:
        if position + BLOCK > end or len(unfinished_line) > _LONGEST_LINE:
            raise damaged()
        memory.spend(BLOCK * Cost.JSON_BYTE)
        *lines, unfinished_line = (unfinished_line + source.read(position, BLOCK)).split(b"\n")
        numbers += map(decimal, lines)
        position += BLOCK
    return numbers[1 : 1 + 2 * numbers[0]], position
