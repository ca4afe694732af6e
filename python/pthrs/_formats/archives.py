"""A ZIP or TAR that is not itself a checkpoint, read as the folder that it was made of."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial

from .._base.errors import CheckpointError, Within, quote
from .._io.folders import Folder, Span, is_index
from .._io.sources import Source
from .._read.context import Context
from .._table.records import DEFLATED, Record
from .._table.table import Table
from . import weight_names
from .choice import Choice, Search
from .folder import View
from .left_out import Chosen
from .single import Contents, Packed, duplicate


class ArchiveFolder(Folder):
    def __init__(self, context: Context, records: Mapping[str, Record]) -> None:
        self._context = context
        self._records: dict[str, Record] = {}
        for name, record in records.items():
            if self._records.setdefault(_path(name), record) is not record:
                raise duplicate(name)
        self._sorted = sorted(self._records)

    def names(self, below: str = "") -> list[str]:
        names, paths, at = [], self._sorted, bisect_left(self._sorted, below)
        while at < len(paths) and paths[at].startswith(below):
            name, slash, _ = paths[at][len(below) :].partition("/")
            names.append(name + slash)
            # "0" is the character after the slash.
            at = bisect_left(paths, f"{below}{name}0", at + 1) if slash else at + 1
        return names

    def identity(self, name: str) -> Hashable:
        record = self._records.get(name)
        return (record.source, record.start) if record else name

    def head(self, name: str, length: int) -> bytes:
        return self._context.head(self._records[name], length) if name in self._records else b""

    def spans(
        self, names: Sequence[str], adopt: Callable[[Source], Source]
    ) -> Iterator[Span | None]:
        context, records = self._context, list(map(self._records.get, names))
        deflated = [record for record in records if record and record.method == DEFLATED]
        context.charge(sum(record.size for record in deflated))
        inflated = iter(context.keep_all(partial(context.backend.chunks, r) for r in deflated))
        for record in records:
            if record is None:
                yield None
            else:
                yield next(inflated) if record.method == DEFLATED else self._stored(record)

    def _stored(self, record: Record) -> Span:
        def check() -> None:
            for _ in self._context.backend.chunks(record):
                pass

        try:
            start = self._context.backend.content_start(record)
        except CheckpointError as error:
            return Span.failed(error)
        return Span(record.source, start, start + record.size, cache(check) if record.crc else None)


def _path(name: str) -> str:
    return "/".join(step for step in name.split("/") if step not in ("", "."))


def examine(context: Context, bundle: Contents, packed: Packed) -> Contents:
    """What an archive holds, given the bundle that it is by the content of its entries."""
    view = View(context, ArchiveFolder(context, packed.records))
    found, member = view.search(""), context.member
    place = found.settled()
    if (not found.places or (place and place[1].kind == "unzipped")) and (own := packed.layout()):
        return own
    whole = partial(_whole, context, view, found, bundle, packed)
    bundle = bundle._replace(whole=whole)
    if member is None or (member in bundle.others and not _leads_on(member)):
        return bundle
    with suppress(KeyError):
        return bundle._replace(others=view.member(member).others)
    return bundle


def _leads_on(name: str) -> bool:
    """Whether a file stands for a checkpoint in those beside it."""
    return is_index(name) or name.endswith(".metadata")


def _whole(
    context: Context,
    view: View,
    found: Search,
    bundle: Contents,
    packed: Packed,
    roots: Sequence[str],
) -> Table:
    place, label = found.settled(), context.label
    # A link is another name for the same checkpoint.
    models = list(_distinct(packed, filter(_is_model, bundle.members)))
    alone = list(_distinct(packed, bundle.members))
    if place and place[1].kind == "library" and [*map(_path, alone)] == _paths(*place):
        named = False  # It keeps the format that it has as a member.
    else:
        named = found.partial or any(map(_is_named, found.places.values()))
    unnamed = not (alone or found.places) and view.by_content("")
    if (
        named
        or unnamed
        or context.variant is not None
        or (not models and _has_weights(found, alone))
    ):
        return view.contents(found, "").parse(label, None, roots)
    if len(chosen := models or alone) != 1:
        found.refuse_megatron()
        return bundle.parse(label, None, roots)
    with Within(f"member {quote(chosen[0])}"):
        table = bundle.members[chosen[0]](roots)
    view.warn(_left_out(view, found, _path(chosen[0])))
    return table


def _distinct(packed: Packed, names: Iterable[str]) -> Iterable[str]:
    firsts: dict[tuple[Source, int], str] = {}
    for name in names:
        firsts.setdefault((packed.records[name].source, packed.records[name].start), name)
    return firsts.values()


def _paths(below: str, choice: Choice) -> list[str]:
    return [below + file for file in choice.files]


def _is_model(name: str) -> bool:
    """Whether an entry is neither a trainer's state nor hidden."""
    *folders, file = _path(name).split("/")
    hidden = any(weight_names.is_never_weights(f"{step}/") for step in folders if step != "..")
    return not (hidden or weight_names.is_companion(file))


def _is_named(choice: Choice) -> bool:
    """Whether names say which weights to read, as they do not of loose files."""
    if choice.kind != "loose":
        return choice.kind != "unzipped"
    return any(is_index(f) or weight_names.NUMBERED.search(f) for f in choice.files)


def _has_weights(found: Search, checkpoints: Sequence[str]) -> bool:
    if checkpoints:
        return any(choice.files and choice.is_model() for choice in found.places.values())
    return any(choice.files for choice in found.places.values())


def _left_out(view: View, found: Search, path: str) -> list[str]:
    """The models beside the one checkpoint of a bundle."""
    folder, slash, name = path.rpartition("/")
    choice = found.places.get(folder + slash)
    if choice is None or choice.kind != "library":
        choice = Choice("loose", [name])
    return view.left_out("", Chosen(folder + slash, choice, {name}))[0]
