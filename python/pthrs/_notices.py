"""What a call must say, because its result would otherwise look whole and not be."""

from collections.abc import Iterable
from contextlib import closing
from itertools import compress

import numpy as np

from ._base.dtypes import Array
from ._base.errors import CheckpointError, LimitError, abridge, listing, quote, warn
from ._catalogue import Catalogue
from ._formats import single
from ._io.sources import BufferSource
from ._model.table import SHARDING_INFO, Note, Table
from ._read.context import Context

_ODDITIES = (
    "it was saved under skip_data, so its tensors hold zeros, not their values",
    "further saves follow in the same file; only the first was read",
    "it is one rank's shard, so may hold only parts of tensors; open its folder",
    "it holds no tensors; pthrs.load_object gives what it does hold",
)
_ONE_RANK = "save with torch.distributed.checkpoint to keep all, and open its folder"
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


def warn_of_parts(catalogue: Catalogue, names: list[str], partial: Array) -> None:
    if partial.any():
        parts = listing(compress(names, partial))
        warn(
            f"{catalogue.label}: the file holds only one rank's part of each DTensor: "
            f"{parts}; {_ONE_RANK}"
        )


def warn_of_attributes(catalogue: Catalogue, placed: Array) -> None:
    """Say which tensors have a name, but none of these slots in the saved structure."""
    names = catalogue.names()
    if (left := ~np.isin(catalogue.columns(names).slots, placed)).any():
        warn(
            f"{catalogue.label}: left out tensors that are attributes of tensors, since an array "
            f"cannot hold them: {listing(compress(names, left))}; pthrs.load gives them"
        )


def warn_of_notes(catalogue: Catalogue, names: list[str]) -> None:
    """Warn of the places that these names are in or, given all names or none, of every one."""
    if catalogue.notes is None:
        candidates = catalogue.under_root(catalogue.table.notes())
        with closing(catalogue.context.sibling()) as context:
            catalogue.notes = _confirmed(context, candidates)
    notes = catalogue.notes
    if notes and 0 < len(names) < len(catalogue):
        # A place's own tensors are at most three steps below it.
        above = {name.rsplit(".", steps)[0] for name in names for steps in (1, 2, 3)}
        notes = [note for note in notes if note.name in above or not note.name]
    places: dict[str, list[str]] = {"storage": [], "bytes": [], "part": []}
    for note in notes:
        place = quote(note.name) if note.name else "the saved object"
        places[note.kind].append(f"{place} ({quote(note.function)})" if note.function else place)
    texts = (
        "raw storages are given in place of tensors, since only a function that pthrs does not "
        "know could shape them: {}; pthrs.load_object gives its arguments",
        "left out checkpoints that are saved as bytes: {}; "
        "get the bytes with pthrs.load_object, and give them to pthrs.load",
        f"the file holds only one rank's part of each ShardedTensor: {{}}; {_ONE_RANK}",
    )
    for text, found in zip(texts, places.values(), strict=True):
        if found:
            warn(f"{catalogue.label}: {text.format(abridge(found))}")


def _confirmed(context: Context, notes: Iterable[Note], depth: int = 0) -> list[Note]:
    """Without the bytes that turn out to hold no tensor."""
    notes, verdicts = list(notes), dict[int, bool]()
    for note in notes:
        if note.kind == "bytes" and id(note.data) not in verdicts:
            verdicts[id(note.data)] = _holds_tensors(context, note, depth)
    kept = (note for note in notes if note.kind != "bytes" or verdicts[id(note.data)])
    return [note._replace(data=b"") for note in kept]


def _holds_tensors(context: Context, note: Note, depth: int) -> bool:
    """True too for what is too large or too deep to tell."""
    try:
        context.parsing().memory.spend(_COST_OF_A_LOOK)
        source = BufferSource(note.data)
        contents = single.examine(context, source, 0, source.size)
        if contents.members or depth >= _DEEPEST_BYTES:
            return True
        table = contents.open(context.label, None, ())
        return bool(table.length or _confirmed(context, table.notes(), depth + 1))
    except CheckpointError as error:
        return isinstance(error, LimitError)
