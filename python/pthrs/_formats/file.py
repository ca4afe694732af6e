"""Opening one file by its content: a checkpoint, or an archive that holds some."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from .._backends.protocol import Archive
from .._base import errors
from .._base.errors import FAULTS, CorruptCheckpointError, UnsupportedError, Within, quote
from .._io import magic
from .._io.sources import Source
from .._read.context import Context
from .._table.columns import Tensors, of_records
from .._table.records import Record
from .._table.table import Table
from . import foreign

#: Parses a checkpoint, given the keys that an automatic root may enter.
Parser: TypeAlias = Callable[[Sequence[str]], Table]

_READABLE_COMPRESSIONS = ("gzip", "bzip2", "xz")
_STREAM_SIGNATURES = (*magic.PICKLE_PROTOCOLS, magic.LEGACY_TEXT, *magic.EARLY_PICKLE_OPCODES)
_TORCH_TAR_MEMBERS = (b"storages", b"tensors", b"pickle")
# How much of a pickle that cannot be parsed is searched for the cause.
_SEARCHED_BYTES = 16 << 20
_WEIGHTS_SUFFIX = rb"\.(safetensors|metadata|bin|pt|ckpt)"


class Packed(NamedTuple):
    """A ZIP or TAR that is read as the folder that it was made of."""

    #: `"ZIP"` or `"TAR"`.
    kind: str
    records: Mapping[str, Record]
    #: Gives the one checkpoint that the records make up, if they do. `None` if they do not.
    as_checkpoint: Callable[[], "Contents | None"] | None = None

    def no_checkpoint(self) -> errors.NotACheckpointError:
        """Return the error for an archive that holds no weights."""
        return foreign.other_archive(self.kind, list(self.records))


class Contents(NamedTuple):
    """What a file holds, with none of its pickles parsed yet."""

    #: The checkpoint that the file is, if it is just one.
    whole: Parser | None
    #: The pickles of a `torch.package`, or the programs of a `.pt2` archive.
    members: Mapping[str, Parser] = {}
    #: Gives all the records of the ZIP that the file is.
    records: Callable[[], Tensors] | None = None
    packed: Packed | None = None

    def open(self, label: str, member: str | None, roots: Sequence[str]) -> Table:
        """As `parse`, with a warning if a safetensors file breaks its format's rules."""
        table = self.parse(label, member, roots)
        warn_of_lapses(label, table)
        return table

    def parse(self, label: str, member: str | None, roots: Sequence[str]) -> Table:
        """Parse one member, or with `None` the only checkpoint."""
        if member is not None:
            if member not in self.members:
                raise errors.missing(f"{label}: no member {quote(member)}", member, self.members)
            with Within(f"member {quote(member)}"):
                table = self.members[member](roots)
        elif self.whole is not None:
            table = self.whole(roots)
        else:
            raise errors.CheckpointError(
                f"it holds {len(self.members)} checkpoints; choose one with member=: "
                f"{errors.listing(self.members)}"
            )
        return table._replace(records=self.records) if self.records else table


def warn_of_lapses(label: str, table: Table) -> None:
    """Warn of the harmless ways in which a safetensors file breaks its format's rules."""
    if table.lapses:
        errors.warn(f"{label}: safetensors itself refuses this: {'; '.join(table.lapses)}")


def open_range(
    context: Context, source: Source, start: int, end: int, roots: Sequence[str] = ()
) -> Table:
    """Parse the checkpoint that fills a range. An archive of other files is an error there."""
    return examine(context, source, start, end, bundles=False).parse(context.label, None, roots)


def examine(
    context: Context, source: Source, start: int, end: int, *, bundles: bool = True
) -> Contents:
    """Find out what fills a range. With `bundles`, it may be an archive of other files."""
    head = source.read(start, min(magic.SNIFF_BYTES, end - start))
    if not (magic.is_safetensors(head) or head.startswith(magic.ZIP)):
        compression = magic.compression(head)
        if compression in _READABLE_COMPRESSIONS:
            source = context.keep(context.decompressed(compression, source, start, end))
            start = 0
            end = source.size
            head = source.read(0, min(magic.SNIFF_BYTES, end))

    # This comes first, since the length of its header can look like any other signature.
    if magic.is_safetensors(head):
        context.hold_json(min(magic.safetensors_header_size(head), end - start))
        return Contents(partial(_parse_safetensors, context, source, start, end))
    if head.startswith((magic.ZIP, magic.ZIP_END)):
        return _examine_zip(context, source, start, end, head, bundles=bundles)
    if magic.is_tar(head):
        return _examine_tar(context, source, start, end, bundles=bundles)
    if head.startswith(_STREAM_SIGNATURES):
        return Contents(partial(_parse_stream, context, source, start, end, head))
    if head and any(signature.startswith(head) for signature in (magic.ZIP, *_STREAM_SIGNATURES)):
        raise CorruptCheckpointError("the file is truncated; download or copy it again")
    raise foreign.unrecognised(head)


def _parse_safetensors(
    context: Context, source: Source, start: int, end: int, roots: Sequence[str]
) -> Table:
    def parse(source: Source, end: int) -> Table:
        return context.backend.parse_safetensors(source, start, end, context.parsing())

    try:
        return parse(source, end)
    except CorruptCheckpointError as error:
        from .salvage import Damaged, recover_by_header

        return recover_by_header(Damaged(context, source, start, end, error), parse)


def _parse_stream(
    context: Context, source: Source, start: int, end: int, head: bytes, roots: Sequence[str]
) -> Table:
    """Parse a legacy stream or a plain pickle."""

    def parse(source: Source, end: int) -> Table:
        return context.backend.parse_stream(source, start, end, context.parsing(roots))

    try:
        table = parse(source, end)
    except FAULTS as error:
        if isinstance(error, CorruptCheckpointError) and magic.is_legacy(head):
            from .salvage import Damaged, recover_by_header

            return recover_by_header(Damaged(context, source, start, end, error), parse)
        if foreign.names_joblib(source.read(start, min(end - start, _SEARCHED_BYTES))):
            raise foreign.joblib() from None
        if head.startswith(magic.EARLY_PICKLE_OPCODES) and not magic.has_pickle_memo(head):
            raise foreign.unrecognised(head) from None
        raise
    # joblib's arrays are outside the pickle, even where they happen not to break it.
    if table.format == "pickle" and not foreign.JOBLIB_ARRAYS.isdisjoint(table.globals()):
        raise foreign.joblib()
    return table


def _examine_zip(
    context: Context, source: Source, start: int, end: int, head: bytes, *, bundles: bool
) -> Contents:
    try:
        archive = context.backend.zip_archive(source, start, end, context.parsing())
    except CorruptCheckpointError as error:
        from .salvage import Damaged, recover_zip

        return Contents(recover_zip(Damaged(context, source, start, end, error)))
    by_torch = magic.is_written_by_torch(head)
    return _examine_archive(context, archive, "ZIP", bundles=bundles, by_torch=by_torch)


def _examine_tar(
    context: Context, source: Source, start: int, end: int, *, bundles: bool
) -> Contents:
    try:
        archive = context.backend.tar_archive(source, start, end, context.parsing())
    except UnsupportedError:  # It has links or sparse members.
        from .tar_members import list_records

        archive = context.backend.archive(of_records(list_records(context, source, start, end)))
    else:
        if all(archive.find(name) for name in _TORCH_TAR_MEMBERS):
            return Contents(lambda roots: archive.parse_tar(context.parsing(roots)))
    return _examine_archive(context, archive, "TAR", bundles=bundles, by_torch=False)


def _examine_archive(
    context: Context, archive: Archive, kind: str, *, bundles: bool, by_torch: bool
) -> Contents:
    """Tell a torch ZIP, or its unzipped folder packed again, from an archive of other files."""

    def as_checkpoint() -> Contents | None:
        contents = torch_layout(context, archive)
        if contents is None or kind != "ZIP":
            return contents
        return Contents(contents.whole, contents.members, archive.records)

    # A folder of weights may hold a `data.pkl` too, and then the rule for folders decides.
    may_be_folder = bundles and not by_torch and re.search(_WEIGHTS_SUFFIX, archive.records().text)
    if not may_be_folder and (contents := as_checkpoint()):
        return contents

    records: dict[str, Record] = {}
    for record in archive.records().records():
        name = _decoded(record.name)
        if name in records and bundles:
            raise duplicate(name)
        records[name] = record
    packed = Packed(kind, records, as_checkpoint if may_be_folder else None)

    def refuse(roots: Sequence[str]) -> Table:
        raise packed.no_checkpoint()

    return Contents(refuse, packed=packed if bundles else None)


def duplicate(name: str) -> CorruptCheckpointError:
    """Return the error for an archive with two entries of one name."""
    return CorruptCheckpointError(f"it has a duplicate entry {quote(name)}, so it is ambiguous")


def torch_layout(context: Context, archive: Archive) -> Contents | None:
    """Return the checkpoint that an archive's records make up, if they do."""
    with_pickle = archive.roots()
    roots = [root for root in with_pickle if _has_version(archive, root)]
    if len(roots) > 1:
        names = errors.listing(root.decode("utf-8", "replace") for root in roots)
        raise CorruptCheckpointError(
            f"it has several checkpoints' records ({names}), so it is ambiguous"
        )
    if not roots:
        if contents := _layout_without_data_pkl(context, archive):
            return contents
        # Any pickle may be called `data.pkl`, so it counts only if nothing else could be meant.
        if len(with_pickle) != 1 or holds_torch_file(context, archive.records().records()):
            return None
        roots = with_pickle
    return Contents(lambda keys: archive.parse(roots[0], context.parsing(keys)))


def _has_version(archive: Archive, root: bytes) -> bool:
    return bool(archive.find(root + b"version") or archive.find(root + b".data/version"))


def holds_torch_file(context: Context, records: Sequence[Record]) -> bool:
    """Return whether any of these records starts as a torch ZIP or a legacy stream does."""
    from .weight_names import is_hidden

    for record in records:
        if is_hidden(_decoded(record.name).rpartition("/")[2]):
            continue
        if magic.is_torch(context.head(record, magic.SNIFF_BYTES)):
            return True
    return False


def _layout_without_data_pkl(context: Context, archive: Archive) -> Contents | None:
    """Return the `torch.package` or the `.pt2` archive that an archive is, if either."""
    from . import pt2

    if roots := _folders_with(archive, b".data/extern_modules"):
        return _package(context, archive, roots[0])
    if roots := _folders_with(archive, b"archive_format"):
        return _exported_programs(context, archive, roots[0])
    if pt2.is_early_layout(archive):
        return Contents(lambda _: pt2.parse(context, archive, b"", None))
    if any(archive.find(root + b"version") for root in _folders_with(archive, b"model.json")):
        raise UnsupportedError(
            "it is TorchScript in the model.json format of torch 1.0 to 1.2; "
            "load it with torch 1.3 or 1.4 and save it again"
        )
    return None


def _folders_with(archive: Archive, name: bytes) -> list[bytes]:
    """Return the folders of an archive that hold a record of this name."""
    paths = (record.name.replace(b"\\", b"/") for record in archive.records().records())
    return [path.removesuffix(name) for path in paths if (b"/" + path).endswith(b"/" + name)]


def _package(context: Context, archive: Archive, root: bytes) -> Contents:
    def parse(pickle: bytes, roots: Sequence[str]) -> Table:
        return archive.parse_package(root, pickle, context.parsing(roots))

    pickles: dict[str, Parser] = {}
    for record in archive.records().records():
        name = _decoded(record.name[len(root) :])
        if name.startswith(".data/"):
            continue
        if context.head(record, magic.SNIFF_BYTES).startswith(magic.PICKLE_PROTOCOLS):
            pickles[name] = partial(parse, record.name)
    return _of_members(pickles, if_none="it is a torch.package with no pickle")


def _exported_programs(context: Context, archive: Archive, root: bytes) -> Contents:
    from . import pt2

    def parse(program: bytes, roots: Sequence[str]) -> Table:
        return pt2.parse(context, archive, root, program)

    programs = {_decoded(name): partial(parse, name) for name in pt2.programs(archive, root)}
    return _of_members(programs, if_none="it is a .pt2 archive with no exported program")


def _of_members(members: Mapping[str, Parser], *, if_none: str) -> Contents:
    if not members:
        raise UnsupportedError(if_none)
    only = next(iter(members.values())) if len(members) == 1 else None
    return Contents(only, members)


def _decoded(name: bytes) -> str:
    """Return a record's name as text, with forward slashes."""
    return name.replace(b"\\", b"/").decode("utf-8", "surrogateescape").removeprefix("./")


def check_unless_summed(table: Table, check: Callable[[], object]) -> None:
    """Check the CRC of an archive's entry, unless the checkpoint in it has CRCs of its own."""
    records = table.records()
    crcs = records.crc[records.size > 0]
    if not (len(crcs) and crcs.all()):
        check()
