"""Lenient readers of what a pickle can be packed in: compression, TAR, ZIP and `.npy`.

The backends refuse a damaged container as a whole. Other loaders run whatever comes before the
damage, so these readers give as much as they can.
"""

import io
import itertools
import math
import posixpath
import struct
import tarfile
import warnings
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ..._base.errors import CorruptCheckpointError, LimitError
from ..._io import magic
from ..._io.decompress import Decompressor
from ..._table.columns import Tensors
from ..._table.records import DEFLATED, Record
from .spans import Budgets, Span

_CHUNK_BYTES = 1 << 20


def is_container(head: bytes) -> bool:
    """Return whether bytes start as a ZIP, an array, compressed data or an opaque file does."""
    if head.startswith((magic.ZIP, magic.NPY)):
        return True
    return bool(magic.compression(head) or magic.opaque(head))


# Compression

#: Whether Zstandard can be read depends on what is installed, and a verdict must not.
_DECOMPRESSED_KINDS = ("gzip", "bzip2", "xz", "zlib", "lzma")
# Numbers often start as these kinds do, but never go on so for this many bytes.
_WEAKLY_SIGNED_KINDS = ("zlib", "lzma")
_CONVINCING_BYTES = 512
_SMALLEST_PIECE = 16
_LARGEST_PIECE = 256 << 10
# A stream's last bytes hold its checksum.
_TRAILER_BYTES = 64


class Decompressed:
    """The content of the compressed streams that follow one another at the start of a range.

    Attributes:
        content: All that could be decompressed.
        end: Where the streams end.
        damage: Why they could not be decompressed to their end.
    """

    def __init__(self, kind: str, span: Span, budgets: Budgets) -> None:
        self._span = span
        self._budgets = budgets
        self.end = span.start
        self.damage: str | None = None
        self.content = Span.of_inflated(self._streams(kind), budgets)

    def _streams(self, first_kind: str) -> Iterator[bytes]:
        kind: str | None = first_kind
        try:
            while kind:
                yield from self._stream(kind)
                rest = self._span.part(self.end).after_padding(self._budgets)
                self.end = rest.start
                kind = None if first_kind == "deflate" else _compression_of(rest.head(16))
        except CorruptCheckpointError as error:
            self.damage = str(error)

    def _stream(self, kind: str) -> Iterator[bytes]:
        start = self.end
        decompressor = Decompressor(kind, self._budgets.memory.left)
        while not decompressor.eof:
            self._budgets.spend_steps(4)
            data = self._next_piece(kind, start) if decompressor.needs_input else b""
            yield decompressor.decompress(data, _CHUNK_BYTES)
        self.end -= len(decompressor.unused_data)

    def _next_piece(self, kind: str, stream_start: int) -> bytes:
        """Read more input, but little: a decompressor that meets damage gives nothing for a call.

        A piece is a small share of what has gone before, and the trailer comes a byte at a time.
        """
        length = max((self.end - stream_start) // 16, _SMALLEST_PIECE)
        before_trailer = self._span.end - self.end - _TRAILER_BYTES
        length = max(min(length, _LARGEST_PIECE, before_trailer), 1)
        self._budgets.searched.spend(length)
        data = self._span.read(self.end, length)
        if not data:
            raise CorruptCheckpointError(f"the {kind} stream is truncated")
        self.end += len(data)
        return data


def _compression_of(head: bytes) -> str | None:
    kind = magic.compression(head)
    return kind if kind in _DECOMPRESSED_KINDS else None


def decompress(head: bytes, span: Span, budgets: Budgets) -> Decompressed | None:
    """Return the content of a range that starts with `head`, or `None` if it is not compressed."""
    kind = _compression_of(head)
    if kind is None:
        return None
    decompressed = Decompressed(kind, span, budgets)
    if kind in _WEAKLY_SIGNED_KINDS and decompressed.end - span.start < _CONVINCING_BYTES:
        if not decompressed.content.size:
            return None
        decompressed.damage = None
    return decompressed


# TAR


def is_tar(head: bytes) -> bool:
    """Return whether `tarfile`, through which torch and other loaders read, takes this header."""
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


class TarMember(NamedTuple):
    """A file or a link in a TAR. A link's content is empty."""

    name: str
    content: Span
    is_link_out: bool = False


class _MeteredFile:
    """A file whose reads are charged, which bounds `tarfile`'s loops and its backtracking."""

    def __init__(self, span: Span, budgets: Budgets) -> None:
        self._span = span
        self._budgets = budgets
        self._position = 0
        #: What is read is a header, whose parsing can take quadratic time.
        self.reading_headers = True

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, length: int) -> bytes:
        if length < 0 or self._position < 0:
            raise tarfile.ReadError("a size is negative")
        length = max(0, min(length, self._span.size - self._position))
        parsing_steps = length * length // 2048 if self.reading_headers else 0
        self._budgets.spend_steps(32 + parsing_steps)
        data = self._span.read(self._span.start + self._position, length)
        self._position += length
        return data


class TarReader:
    """Yields a TAR's members as `tarfile` sees them, up to any damage, for which it raises.

    After iterating, `end` is where the archive and its padding end.
    """

    def __init__(self, span: Span, budgets: Budgets) -> None:
        self._span = span
        self._budgets = budgets
        self.end = span.end

    def __iter__(self) -> Iterator[TarMember]:
        try:
            yield from self._members()
        except (LimitError, OSError, MemoryError):
            raise
        except Exception as error:  # On hostile headers it raises all kinds.
            how = "truncated" if "end of data" in str(error) else f"damaged ({error})"
            raise CorruptCheckpointError(f"the TAR is {how}") from None

    def _members(self) -> Iterator[TarMember]:
        span = self._span
        file = _MeteredFile(span, self._budgets)
        archive: Any = tarfile.TarFile(fileobj=file)  # type: ignore[arg-type]
        while (member := archive.next()) is not None:
            archive.members.clear()  # which would otherwise keep every header
            self._budgets.spend_steps(len(archive.pax_headers))
            if member.issym() or member.islnk():
                yield TarMember(member.name, span.part(span.end), _is_link_out(member))
            elif member.issparse():
                file.reading_headers = False
                read = partial(archive.extractfile(member).read, _CHUNK_BYTES)
                content = Span.of_inflated(iter(read, b""), self._budgets)
                file.reading_headers = True
                yield TarMember(member.name, content)
            # `tarfile` reads a member of an unknown type as a regular file.
            elif member.isreg() or member.type not in tarfile.SUPPORTED_TYPES:
                start = span.start + member.offset_data
                yield TarMember(member.name, span.part(start, start + max(member.size, 0)))

        end = span.start + archive.offset
        block = span.read(end, tarfile.BLOCKSIZE)
        if len(block) < tarfile.BLOCKSIZE:
            raise tarfile.ReadError("end of data")
        if any(block):
            raise tarfile.ReadError("a bad header")
        self.end = span.part(end).after_padding(self._budgets).start


def _is_link_out(link: tarfile.TarInfo) -> bool:
    # A hard link's target is named from the top of the archive.
    start = posixpath.dirname(link.name) if link.issym() else ""
    target = posixpath.normpath(posixpath.join(start, link.linkname))
    return target.partition("/")[0] in ("", "..")


# ZIP

#: The methods of compression that `zipfile` reads and the backends do not.
ZIP_METHODS = {12: "bzip2", 14: "lzma"}

_DIRECTORY = b"PK\x01\x02"
_END_RECORD = struct.Struct("<12xIIH")  # the directory's size and offset, and the comment's length
_ZIP64_END_RECORD = struct.Struct("<40xQQ")  # the directory's size and offset
_ZIP64_LOCATOR_SIZE = 20
_LOCAL_HEADER = struct.Struct("<8xH16xHH")  # the method, and the lengths of the name and the extra
_LONGEST_TAIL = _END_RECORD.size + 0xFFFF
_LONGEST_DATA_DESCRIPTOR = 24
# Local headers within this many bytes share one read.
_HEADER_WINDOW = 64 << 10


class ZipEntry(NamedTuple):
    """What a local header says. The content runs to the end of the range that was searched."""

    name: str
    method: int
    content: Span


def empty_zip_end(span: Span) -> int | None:
    """Return where the ZIP at the start of a range ends, if it has no records and no comment."""
    empty = magic.ZIP_END.ljust(_END_RECORD.size, b"\0")
    return span.start + len(empty) if span.head(len(empty)) == empty else None


def first_zip(span: Span, budgets: Budgets) -> Span | None:
    """Return the ZIP at the start of a range, whatever follows it."""
    for position in span.find_all(magic.ZIP_END, budgets):
        archive = _zip_ending_at(span, position, budgets)
        if archive is not None and archive.start == span.start:
            return archive
    return None


def last_zip(span: Span, budgets: Budgets) -> Span | None:
    """Return the ZIP that a reader who starts from the end would find."""
    start = max(span.start, span.end - _LONGEST_TAIL)
    offset = span.read(start, _LONGEST_TAIL).rfind(magic.ZIP_END)
    return _zip_ending_at(span, start + offset, budgets) if offset >= 0 else None


def _zip_ending_at(span: Span, position: int, budgets: Budgets) -> Span | None:
    """Return the ZIP whose end record is here. It may claim to start before the range does."""
    record = span.read(position, _END_RECORD.size)
    if len(record) < _END_RECORD.size:
        return None
    size, offset, comment_length = _END_RECORD.unpack(record)
    directory_end = position
    zip64_position = position - _ZIP64_LOCATOR_SIZE - _ZIP64_END_RECORD.size
    if zip64_position >= span.start:
        record = span.read(zip64_position, _ZIP64_END_RECORD.size)
        if record.startswith(b"PK\x06\x06"):
            size, offset = _ZIP64_END_RECORD.unpack(record)
            directory_end = zip64_position
    directory_start = directory_end - size
    if not size or directory_start < span.start or span.read(directory_start, 4) != _DIRECTORY:
        return None
    budgets.spend_steps(size // 8)  # for listing it
    end = position + _END_RECORD.size + comment_length
    return Span(span.source, directory_start - offset, min(end, span.end))


def zip_entry(span: Span, position: int, budgets: Budgets) -> ZipEntry:
    """Return what the local header at a position says, without checking it."""
    header = span.read(position, _LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
    method, name_length, extra_length = _LOCAL_HEADER.unpack(header)
    budgets.spend_steps(64 + name_length)
    name_start = position + _LOCAL_HEADER.size
    name = span.read(name_start, name_length).decode("utf-8", "replace")
    return ZipEntry(name, method, span.part(name_start + name_length + extra_length))


def zip_entries(span: Span, budgets: Budgets) -> Iterator[ZipEntry]:
    """Yield an entry for all that looks like a local header in a range."""
    for position in span.find_all(magic.ZIP, budgets):
        yield zip_entry(span, position, budgets)


def salvage_entry(entry: ZipEntry, budgets: Budgets) -> Span:
    """Return as much of an entry's content as can be had."""
    packed = entry.content
    kind = "deflate" if entry.method == DEFLATED else ZIP_METHODS.get(entry.method)
    if kind is None:
        return packed
    if kind == "lzma":
        # The .lzma format has the same five bytes of settings, then a size that may be unknown.
        header = packed.read(packed.start + 4, 5) + b"\xff" * 8
        blocks = (block for _, block in packed.part(packed.start + 9).blocks(budgets))
        packed = Span.of_inflated(itertools.chain([header], blocks), budgets)
    return Decompressed(kind, packed, budgets).content


def decompress_record(archive: Span, record: Record, budgets: Budgets) -> Span:
    """Return the content of a record under one of `ZIP_METHODS`, checked against its CRC."""
    entry = zip_entry(archive.part(record.start, record.end), record.start, budgets)
    content = salvage_entry(entry, budgets)
    crc = 0
    for _, block in content.blocks(budgets):
        crc = zlib.crc32(block, crc)
    if content.size != record.size or crc != record.crc:
        raise CorruptCheckpointError("its compressed data is damaged")
    return content


def folder_ranges(archive: Span, records: Tensors) -> list[Span]:
    """Return the ranges of a ZIP's entries for folders, which the backends do not list."""
    starts = np.append(archive.start, np.sort(records.end))
    ends = np.append(np.sort(records.start), archive.end)
    ranges = (archive.part(int(starts[at]), int(ends[at])) for at in np.flatnonzero(starts < ends))
    return [span for span in ranges if span.head(4) != _DIRECTORY]


def is_empty(entry: ZipEntry) -> bool:
    """Return whether the next header follows an entry too soon for it to hold anything much."""
    room = _LONGEST_DATA_DESCRIPTOR + 2  # Nothing takes two bytes when it is deflated.
    following = entry.content.head(room + 4)
    return len(following) <= room or magic.ZIP in following or _DIRECTORY in following


def unlisted_ranges(archive: Span, records: Tensors) -> list[Span]:
    """Return the ranges between a ZIP's records that its directory does not account for."""
    name_lengths = records.name_end - records.name_start
    content_ends = records.start + _LOCAL_HEADER.size + name_lengths + records.packed
    # Only a local header gives the length of its extra field, which may fill the room that is left.
    roomy = np.flatnonzero(records.end - content_ends > _LONGEST_DATA_DESCRIPTOR)
    if not len(roomy):
        return []
    roomy = roomy[np.argsort(records.start[roomy])]
    windows = records.start[roomy] // _HEADER_WINDOW
    for group in np.split(roomy, np.flatnonzero(np.diff(windows)) + 1):
        fields = records.start[group] + _LOCAL_HEADER.size - 2
        first = int(fields[0])
        window = np.frombuffer(archive.read(first, int(fields[-1]) + 2 - first), np.uint8)
        low_bytes = window[fields - first]
        high_bytes = window[fields - first + 1].astype(np.int64)
        content_ends[group] += low_bytes + 256 * high_bytes
    gaps = np.flatnonzero(records.end - content_ends > _LONGEST_DATA_DESCRIPTOR)
    return [archive.part(int(content_ends[gap]), int(records.end[gap])) for gap in gaps]


# NumPy's `.npy`, whose object arrays are pickles

_LONGEST_NPY_HEADER = 1 << 20


def npy_data_start(span: Span) -> int:
    """Return where the values of the array at the start of a range begin."""
    head = span.head(12)
    length_width = 2 if _is_npy_version_1(head) else 4
    header_length = int.from_bytes(head[8 : 8 + length_width], "little")
    return span.start + 8 + length_width + header_length


def npy_data_size(span: Span, budgets: Budgets) -> int | None:
    """Return how many bytes the array's values take, or `None` if they are pickled."""
    data_start = npy_data_start(span)
    header = span.head(min(data_start - span.start, _LONGEST_NPY_HEADER))
    budgets.spend_steps(2 * len(header.rstrip()))
    parse = npy.read_array_header_1_0 if _is_npy_version_1(header) else npy.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, _, dtype = parse(io.BytesIO(header[8:]), _LONGEST_NPY_HEADER)
    except Exception:  # It evaluates a literal, which can fail in many ways.
        raise CorruptCheckpointError("the header of the .npy array is damaged") from None
    if dtype.hasobject:
        return None
    size = int(math.prod(shape) * dtype.itemsize)
    if not 0 <= size <= span.end - data_start:
        raise CorruptCheckpointError("the .npy array is truncated")
    return size


def _is_npy_version_1(head: bytes) -> bool:
    return head[6:7] == b"\x01"
