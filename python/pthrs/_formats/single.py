"""Opening one file, by its content: a checkpoint, or a bundle of them."""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from .._backends.protocol import Archive
from .._base import errors
from .._base.errors import FAULTS, CorruptCheckpointError, UnsupportedError, Within, quote
from .._io.inflate import GZIP_MAGIC
from .._io.sources import Source
from .._model.columns import Tensors
from .._model.records import DEFLATED, Record
from .._model.table import Table
from .._read.context import Context
from . import foreign

_HEAD = 1024
_ZIP_MAGIC = b"PK\x03\x04"
_LONGEST_SAFETENSORS_HEADER = 100_000_000
_LEGACY_TEXT = b"L119547037146038801333356"
_LEGACY_BINARY = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_PROTOCOLS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
# Protocols 0 and 1 have no signature: these are the opcodes that start a container or an object.
_EARLY_PICKLES = (b"(", b"}", b"]", b"c")
# Their first entry in the memo, which Python 3 numbers 0 and Python 2's cPickle 1.
_FIRST_MEMO = rb"(\n|[(\n][dlt])p[01]\n|q[\0\1]"
# A record that shows a ZIP to be torch's, in whatever order it was zipped again.
_TORCH_RECORD = (
    rb"(^|[/\\])(data\.pkl|constants\.pkl|version|byteorder|archive_format|data[/\\][0-9]+"
    rb"|\.format_version|\.storage_alignment|serialization_id)$"
)

Opener = Callable[[Sequence[str]], Table]


class Contents(NamedTuple):
    """The ways to open a file, each given the keys that an automatic root may enter."""

    #: The checkpoint that it is, if it is one.
    whole: Opener | None
    #: The checkpoints that it holds.
    members: Mapping[str, Opener]
    #: Any other entry, which can still be asked for by name.
    others: Mapping[str, Opener] = {}
    #: All the records of the ZIP that it is.
    records: Callable[[], Tensors] | None = None

    def open(self, label: str, member: str | None, roots: Sequence[str]) -> Table:
        if not isinstance(member, str | None):
            raise TypeError(f"member must be a str or None, not {member!r}")
        table = self._parse(label, member, roots)
        return table._replace(records=self.records) if self.records else table

    def _parse(self, label: str, member: str | None, roots: Sequence[str]) -> Table:
        if member is None and self.whole is not None:
            return self.whole(roots)
        if member is None and len(self.members) > 1:
            raise errors.CheckpointError(
                f"it holds {len(self.members)} checkpoints; choose one with member=: "
                f"{errors.listing(self.members)}"
            )
        name = next(iter(self.members)) if member is None else member
        opener = self.members.get(name) or self.others.get(name)
        if opener is None:
            raise errors.missing(f"{label}: no member {quote(name)}", name, list(self.members))
        with Within(f"member {quote(name)}"):
            return opener(roots)


def open_range(
    context: Context, source: Source, start: int, end: int, roots: Sequence[str] = ()
) -> Table:
    """The checkpoint that fills a range, which may not be a bundle."""
    return examine(context, source, start, end, bundles=False).open(context.label, None, roots)


def examine(
    context: Context, source: Source, start: int, end: int, *, bundles: bool = True
) -> Contents:
    """Find out what fills a range, parsing no pickle yet."""
    backend, head = context.backend, source.read(start, min(_HEAD, end - start))
    if head.startswith(GZIP_MAGIC) and not _is_safetensors(head):
        source = context.gunzip(source, start, end)
        start, end, head = 0, source.size, source.read(0, min(_HEAD, source.size))

    if _is_safetensors(head):
        parse = partial(backend.parse_safetensors, source, start, end)
        return Contents(lambda _: parse(context.parsing()), {})
    if head.startswith((_ZIP_MAGIC, b"PK\x05\x06")):
        archive = backend.zip_archive(source, start, end)
        contents = torch_layout(context, archive)
        if contents is None:
            return _bundle(context, archive, "ZIP", bundles)
        return contents._replace(records=archive.records)
    if _is_tar(head):
        archive = backend.tar_archive(source, start, end)
        if all(map(archive.find, (b"storages", b"tensors", b"pickle"))):
            return Contents(lambda roots: archive.parse_tar(context.parsing(roots)), {})
        # It may be an unzipped checkpoint's folder, packed again.
        return torch_layout(context, archive) or _bundle(context, archive, "TAR", bundles)
    if head.startswith((*_PROTOCOLS, _LEGACY_TEXT, *_EARLY_PICKLES)):
        return Contents(partial(_open_stream, context, source, start, end, head), {})
    if head and any(magic.startswith(head) for magic in (_ZIP_MAGIC, _PROTOCOLS[0], _LEGACY_TEXT)):
        raise CorruptCheckpointError("the file is truncated; download or copy it again")
    raise foreign.unrecognised(head)


def _is_safetensors(head: bytes) -> bool:
    length = int.from_bytes(head[:8], "little")
    return head[8:9] == b"{" and 2 <= length <= _LONGEST_SAFETENSORS_HEADER


def _is_tar(head: bytes) -> bool:
    """By the header's checksum, since the oldest TARs have no signature."""
    digits = head[148:156].partition(b"\0")[0].strip(b" ")
    if len(head) < 512 or not digits or digits.strip(b"01234567"):
        return False
    return int(digits, 8) == sum(head[:148]) + 8 * ord(" ") + sum(head[156:512])


def _open_stream(
    context: Context, source: Source, start: int, end: int, head: bytes, roots: Sequence[str]
) -> Table:
    try:
        return context.backend.parse_stream(source, start, end, context.parsing(roots))
    except FAULTS:
        # A line of text can start as those pickles do, but does not go on as they do.
        if head.startswith(_EARLY_PICKLES) and not re.search(_FIRST_MEMO, head):
            raise foreign.unrecognised(head) from None
        raise


def _folders_with(archive: Archive, name: bytes) -> list[bytes]:
    paths = (b"/" + record.name.replace(b"\\", b"/") for record in archive.records().records())
    return [path[1 : -len(name)] for path in paths if path.endswith(b"/" + name)]


def torch_layout(context: Context, archive: Archive) -> Contents | None:
    """The checkpoint that an archive's records make up, if they do."""
    found = archive.roots()
    roots = [r for r in found if archive.find(r + b"version") or archive.find(r + b".data/version")]
    if len(roots) > 1:
        names = errors.listing(root.decode("utf-8", "replace") for root in roots)
        raise CorruptCheckpointError(
            f"it has several checkpoints' records ({names}), so it is ambiguous"
        )
    if not roots:
        if other := _without_data_pkl(context, archive):
            return other
        if len(found) != 1 or any(
            _starts_as_checkpoint(context, r) for r in archive.records().records()
        ):
            return None
    root = (roots or found)[0]
    return Contents(lambda keys: archive.parse(root, context.parsing(keys)), {})


def _without_data_pkl(context: Context, archive: Archive) -> Contents | None:
    from . import pt2

    if roots := _folders_with(archive, b".data/extern_modules"):
        return _package(context, archive, roots[0])
    if roots := _folders_with(archive, b"archive_format"):
        root = roots[0]

        def program(name: bytes, keys: Sequence[str]) -> Table:
            return pt2.parse(context, archive, root, name)

        programs = {_text(name): partial(program, name) for name in pt2.models(archive, root)}
        return _one_or_several(programs, "a .pt2 archive with no exported program")
    if pt2.is_early_layout(archive):
        return Contents(lambda _: pt2.parse(context, archive, b"", None), {})
    if any(archive.find(root + b"version") for root in _folders_with(archive, b"model.json")):
        raise UnsupportedError(
            "it is TorchScript in the model.json format of torch 1.0 to 1.2; "
            "load it with torch 1.3 or 1.4 and save it again"
        )
    return None


def _package(context: Context, archive: Archive, root: bytes) -> Contents:
    def parse(name: bytes, keys: Sequence[str]) -> Table:
        return archive.parse_package(root, name, context.parsing(keys))

    pickles = {
        _text(record.name[len(root) :]): partial(parse, record.name)
        for record in archive.records().records()
        if not _text(record.name[len(root) :]).startswith(".data/")
        and _head(context, record).startswith(_PROTOCOLS)
    }
    return _one_or_several(pickles, "a torch.package with no pickle")


def _one_or_several(members: Mapping[str, Opener], otherwise: str) -> Contents:
    if not members:
        raise UnsupportedError(f"it is {otherwise}")
    return Contents(next(iter(members.values())) if len(members) == 1 else None, members)


def _text(name: bytes) -> str:
    return name.replace(b"\\", b"/").decode("utf-8", "surrogateescape").removeprefix("./")


def _head(context: Context, record: Record) -> bytes:
    """A record's first bytes, or none if they cannot be had."""
    with suppress(UnsupportedError, zlib.error):
        start = context.backend.content_start(record)
        data = record.source.read(start, min(record.packed, 4 * _HEAD))
        if record.method == DEFLATED:
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, _HEAD)
        return data[:_HEAD]
    return b""


def _is_torchs_header(header: bytes) -> bool:
    """Given what follows a local header's signature."""
    after = 26 + int.from_bytes(header[22:24], "little")
    # torch's writer pads every record with an extra field of its own.
    return header.startswith(b"FB", after) or bool(re.search(_TORCH_RECORD, header[26:after]))


def _starts_as_checkpoint(context: Context, record: Record) -> bool:
    head = _head(context, record)
    if head.startswith(_ZIP_MAGIC):
        return any(map(_is_torchs_header, head.split(_ZIP_MAGIC)))
    framed = head.startswith(_PROTOCOLS) and _LEGACY_BINARY in head[:24]
    return framed or head.startswith(_LEGACY_TEXT)


def _open_member(context: Context, record: Record, roots: Sequence[str]) -> Table:
    plain = context.unpack(record)
    table = open_range(context, plain.source, plain.start, plain.end, roots)
    inner = table.records()
    own = inner.crc[inner.size > 0].tolist()
    if record.crc and record.method != DEFLATED and not (own and all(own)):
        # The member lacks checksums of its own, so the bundle's is the only one.
        for _ in context.backend.chunks(record):
            pass
    return table


def _bundle(context: Context, archive: Archive, kind: str, allowed: bool) -> Contents:
    records = archive.records().records()
    entries: dict[str, Opener] = {}
    members: dict[str, Opener] = {}
    for record in records if allowed else ():
        name = _text(record.name)
        if name in entries:
            raise CorruptCheckpointError(
                f"it has a duplicate entry {quote(name)}, so it is ambiguous"
            )
        entries[name] = partial(_open_member, context, record)
        if _starts_as_checkpoint(context, record):
            members[name] = entries[name]

    def refuse(roots: Sequence[str]) -> Table:
        raise foreign.other_archive(kind, records)

    return Contents(None if members else refuse, members, entries)
