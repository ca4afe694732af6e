"""What a call must say, because its result would otherwise look whole and not be."""

import re
from collections.abc import Iterable
from contextlib import closing
from itertools import compress

import numpy as np

from ._base.dtypes import Array
from ._base.errors import CheckpointError, LimitError, abridge, listing, quote, warn
from ._catalogue import Catalogue
from ._formats import single
from ._formats.ranks import parts
from ._io.sources import BufferSource
from ._read.context import Context
from ._table.table import SHARDING_INFO, Note, Table

_ODDITIES = (
    "it was saved under skip_data, so its tensors hold zeros, not their values",
    "further saves follow in the same file; only the first was read",
    "it is one rank's shard, so may hold only parts of tensors; open its folder",
    "it holds no tensors; pthrs.load_object gives what it does hold",
)
_NOTES = {
    "storage": "raw storages are given in place of tensors, since only a function that pthrs does "
    "not know could shape them: {}; pthrs.load_object gives its arguments",
    "bytes": "left out bytes that hold a checkpoint, or may and are too large to look into: {}; "
    "in Python, load_object gives the bytes and load reads them",
    "part": "the file holds only one rank's part of each ShardedTensor: {}",
    "attributes": "left out tensors that are attributes of tensors, at {}; they are read where "
    "torch.save is given a mapping of tensors, such as dict(model.named_parameters())",
    "setter": "left out the state that a function was to give to an object in {}; "
    "rewrite and load_object keep it with plain=True",
}
# The modules that every pickle of tensors names, and the signatures of what would hide those.
_MAY_HOLD_TENSORS = rb"torch|numpy|data_offsets|PK\x03\x04|\x1f\x8b\x08|BZh|\xfd7zXZ"
_HELD_TENSORS = rb"data\.pkl|_rebuild_|data_offsets"
# They save functions and classes by value, and fill those in with setters.
_DEFINERS = ("cloudpickle.", "dill.")
_MOST_INFLATED = 32 << 20
_DEEPEST_BYTES = 8
# So that `max_memory` bounds the number of looks too.
_COST_OF_A_LOOK = 8 << 10


def oddities(table: Table, tensors_expected: bool = True) -> list[str]:
    empty = tensors_expected and not table.length
    found = table.skip_data, table.continues, SHARDING_INFO in table.metadata, empty
    return list(compress(_ODDITIES, found))


def warn_of_file(catalogue: Catalogue, *, tensors_expected: bool = True) -> None:
    """Say what is odd about the file as a whole."""
    for text in oddities(catalogue.table, tensors_expected):
        warn(f"{catalogue.label}: {text}")
    if part := flat_part(catalogue):
        warn(
            f"{catalogue.label}: the file holds only one rank's part of {part}; "
            + way_to_whole(catalogue)
        )


def flat_part(catalogue: Catalogue) -> str:
    """What the file is one rank's part of, where no tensor in it says that it is a part."""
    return parts.whole_of(catalogue.context, catalogue.table)


def way_to_whole(catalogue: Catalogue) -> str:
    return parts.advice(catalogue.context)


def warn_of_parts(catalogue: Catalogue, names: list[str], partial: Array) -> None:
    if partial.any():
        found = listing(compress(names, partial))
        warn(
            f"{catalogue.label}: the file holds only one rank's part of each DTensor: "
            f"{found}; {way_to_whole(catalogue)}"
        )


def warn_of_attributes(catalogue: Catalogue, placed: Array) -> None:
    """Say which tensors have a name, but none of these slots in the saved structure."""
    names = catalogue.names()
    if (left := ~np.isin(catalogue.columns(names).slots, placed)).any():
        warn(
            f"{catalogue.label}: left out tensors that are attributes of tensors, since an array "
            f"cannot hold them: {listing(compress(names, left))}; pthrs.load gives them"
        )


def warn_of_notes(catalogue: Catalogue, names: list[str], *, lookup: bool = False) -> None:
    """Warn of the places that these names are in or, given all names or none, of every one.

    No name leads to bytes, so they are warned of whatever is selected, except in a `lookup`.
    """
    if catalogue.notes is None:
        candidates = catalogue.under_root(catalogue.table.notes())
        with closing(catalogue.context.apart(_MOST_INFLATED)) as context:
            catalogue.notes = _confirmed(context, candidates) + _setters(catalogue.table, True)
    notes = [note for note in catalogue.notes if not (lookup and note.kind == "bytes")]
    if notes and 0 < len(names) < len(catalogue):
        # A place's own tensors are at most three steps below it.
        above = {"", *(name.rsplit(".", steps)[0] for name in names for steps in range(4))}
        notes = [note for note in notes if note.name in above or note.kind == "bytes"]
    _warn_of(catalogue, notes)


def warn_of_setters(catalogue: Catalogue) -> None:
    """Say which states the saved structure lacks, whether they hold tensors or not."""
    _warn_of(catalogue, _setters(catalogue.table, False))


def _setters(table: Table, tensors_only: bool) -> list[Note]:
    """The functions that a pickle calls in place of `__setstate__`."""
    if not table.discards:
        return []
    from ._table.lossless import lossless
    from ._values.traits import function_name

    graph, found = lossless(table), dict[str, None]()
    for effect, given in graph.set_apart():
        function = function_name(effect.function)
        maker = function_name(getattr(effect.args[0], "function", None))
        is_code = function.startswith(_DEFINERS) or maker.startswith(_DEFINERS)
        if not (tensors_only or is_code) or any(graph.slot(node) is not None for node in given):
            found[function] = None
    return [Note("setter", "", function) for function in found]


def _warn_of(catalogue: Catalogue, notes: Iterable[Note]) -> None:
    places: dict[str, list[str]] = {}
    for note in notes:
        place = quote(note.name) if note.name else "the saved object"
        called = f" ({quote(note.function)})" if note.function else ""
        places.setdefault(note.kind, []).append(place + called)
    for kind, found in places.items():
        advice = f"; {way_to_whole(catalogue)}" if kind == "part" else ""
        warn(f"{catalogue.label}: {_NOTES[kind].format(abridge(found))}{advice}")


def _confirmed(context: Context, notes: Iterable[Note], depth: int = 0) -> list[Note]:
    """Without the bytes that turn out to hold no tensor."""
    notes, verdicts = list(notes), dict[int, bool]()
    for note in notes:
        if note.kind == "bytes" and id(note.data) not in verdicts:
            verdicts[id(note.data)] = _holds_tensors(context, note.data, depth)
    kept = (note for note in notes if note.kind != "bytes" or verdicts[id(note.data)])
    return [note._replace(data=b"") for note in kept]


def _holds_tensors(context: Context, data: bytes | bytearray | memoryview, depth: int) -> bool:
    """True too for what is too large or too deep to tell, and for a damaged checkpoint."""
    if not re.search(_MAY_HOLD_TENSORS, data):
        return False
    try:
        context.parsing().memory.spend(_COST_OF_A_LOOK)
        source = BufferSource(data)
        contents = single.examine(context, source, 0, source.size)
        if contents.members or depth >= _DEEPEST_BYTES:
            return True
        table = contents.open(context.label, None, ())
        return bool(table.length or _confirmed(context, table.notes(), depth + 1))
    except CheckpointError as error:
        return isinstance(error, LimitError) or bool(re.search(_HELD_TENSORS, data))
