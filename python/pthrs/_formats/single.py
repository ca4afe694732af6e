"""Opening one file, by its content: a checkpoint, or a bundle of them."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from .._backends.protocol import Archive
from .._base import errors
from .._base.errors import FAULTS, CorruptCheckpointError, UnsupportedError, Within, quote
from .._io.sources import Source
from .._read.context import Context
from .._table.columns import Tensors, of_records
from .._table.records import DEFLATED, Record
from .._table.table import Table
from . import foreign, signatures
from .signatures import EARLY_PICKLES, FIRST_MEMO, HEAD, LEGACY_TEXT, PROTOCOLS, ZIP_MAGIC

# How much of a pickle that cannot be parsed is searched for the cause.
_SEARCHED = 16 << 20
_MODEL_FILE = rb"\.safetensors|\.metadata|model[\w.-]{0,80}\.bin"

Opener = Callable[[Sequence[str]], Table]


class Packed(NamedTuple):
    """A ZIP or TAR that may have been made of a folder."""

    records: Mapping[str, Record]
    #: The checkpoint that its records make up, if that has not been ruled out.
    layout: Callable[[], "Contents | None"]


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
    packed: Packed | None = None

    def open(self, label: str, member: str | None, roots: Sequence[str]) -> Table:
        """The checkpoint that the caller asked for."""
        table = self.parse(label, member, roots)
        if table.lapses:
            errors.warn(f"{label}: safetensors itself refuses this: {'; '.join(table.lapses)}")
        return table

    def parse(self, label: str, member: str | None, roots: Sequence[str]) -> Table:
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
    return examine(context, source, start, end, bundles=False).parse(context.label, None, roots)


def examine(
    context: Context, source: Source, start: int, end: int, *, bundles: bool = True
) -> Contents:
    """Find out what fills a range, parsing no pickle yet."""
    backend, head = context.backend, source.read(start, min(HEAD, end - start))
    if (kind := signatures.compression(head)) and not signatures.is_safetensors(head):
        source = context.keep(context.decompressed(kind, source, start, end))
        start, end, head = 0, source.size, source.read(0, min(HEAD, source.size))

    if signatures.is_safetensors(head):
        context.hold_json(min(int.from_bytes(head[:8], "little"), end - start))
        parse = partial(backend.parse_safetensors, source, start, end)
        return Contents(lambda _: parse(context.parsing()), {})
    if head.startswith((ZIP_MAGIC, b"PK\x05\x06")):
        archive = backend.zip_archive(source, start, end, context.parsing())
        return _examine_archive(context, archive, "ZIP", bundles, signatures.is_padded(head[4:]))
    if signatures.is_tar(head):
        return _examine_tar(context, source, start, end, bundles)
    if head.startswith((*PROTOCOLS, LEGACY_TEXT, *EARLY_PICKLES)):
        return Contents(partial(_open_stream, context, source, start, end, head), {})
    if head and any(magic.startswith(head) for magic in (ZIP_MAGIC, PROTOCOLS[0], LEGACY_TEXT)):
        raise CorruptCheckpointError("the file is truncated; download or copy it again")
    raise foreign.unrecognised(head)


def _open_stream(
    context: Context, source: Source, start: int, end: int, head: bytes, roots: Sequence[str]
) -> Table:
    try:
        table = context.backend.parse_stream(source, start, end, context.parsing(roots))
    except FAULTS:
        if foreign.names_joblib(source.read(start, min(end - start, _SEARCHED))):
            raise foreign.joblib() from None
        # A line of text can start as those pickles do, but does not go on as they do.
        if head.startswith(EARLY_PICKLES) and not re.search(FIRST_MEMO, head):
            raise foreign.unrecognised(head) from None
        raise
    # joblib's arrays are outside the pickle, even where they happen not to break it.
    if table.format == "pickle" and not foreign.JOBLIB_ARRAYS.isdisjoint(table.globals()):
        raise foreign.joblib()
    return table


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
        and context.head(record, HEAD).startswith(PROTOCOLS)
    }
    return _one_or_several(pickles, "a torch.package with no pickle")


def _one_or_several(members: Mapping[str, Opener], otherwise: str) -> Contents:
    if not members:
        raise UnsupportedError(f"it is {otherwise}")
    return Contents(next(iter(members.values())) if len(members) == 1 else None, members)


def _text(name: bytes) -> str:
    return name.replace(b"\\", b"/").decode("utf-8", "surrogateescape").removeprefix("./")


def _starts_as_checkpoint(context: Context, record: Record) -> bool:
    return signatures.is_torchs(context.head(record, HEAD))


def check_unless_summed(table: Table, check: Callable[[], object]) -> None:
    """Check an entry's CRC if the checkpoint in it lacks its own, so that that is the only one."""
    inner = table.records()
    own = inner.crc[inner.size > 0]
    if not (len(own) and own.all()):
        check()


def _open_member(context: Context, record: Record, roots: Sequence[str]) -> Table:
    plain = context.unpack(record)
    table = open_range(context, plain.source, plain.start, plain.end, roots)
    if record.crc and record.method != DEFLATED:
        check_unless_summed(table, lambda: sum(map(len, context.backend.chunks(record))))
    context.files.append(_text(record.name))
    return table


def duplicate(name: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"it has a duplicate entry {quote(name)}, so it is ambiguous")


def _examine_tar(context: Context, source: Source, start: int, end: int, bundles: bool) -> Contents:
    try:
        archive = context.backend.tar_archive(source, start, end, context.parsing())
    except UnsupportedError:
        from .tar_members import records

        archive = context.backend.archive(of_records(records(context, source, start, end)))
        return _examine_archive(context, archive, "TAR", bundles)
    if all(map(archive.find, (b"storages", b"tensors", b"pickle"))):
        return Contents(lambda roots: archive.parse_tar(context.parsing(roots)), {})
    return _examine_archive(context, archive, "TAR", bundles)


def _examine_archive(
    context: Context, archive: Archive, kind: str, bundles: bool, by_torch: bool = False
) -> Contents:
    """A torch ZIP, or its unzipped folder packed again, or else a bundle."""

    def layout() -> Contents | None:
        found = torch_layout(context, archive)
        return found._replace(records=archive.records) if found and kind == "ZIP" else found

    # A model's folder may hold a `data.pkl` too, and then the rule for folders decides.
    doubtful = bundles and not by_torch and re.search(_MODEL_FILE, archive.records().text)
    if not doubtful and (contents := layout()):
        return contents
    records = archive.records().records()
    entries: dict[str, Record] = {}
    for record in records if bundles else ():
        if entries.setdefault(name := _text(record.name), record) is not record:
            raise duplicate(name)
    openers = {name: partial(_open_member, context, record) for name, record in entries.items()}
    members = {n: openers[n] for n in entries if _starts_as_checkpoint(context, entries[n])}

    def refuse(roots: Sequence[str]) -> Table:
        raise foreign.other_archive(kind, records)

    packed = Packed(entries, layout if doubtful else lambda: None)
    return Contents(None if members else refuse, members, openers, packed=packed)
