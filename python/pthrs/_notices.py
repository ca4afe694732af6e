"""What a reading call must say, because its result would otherwise look whole and not be.

Reading stays open to inspection, so these are warnings: the result is what the file holds, under
honest names. The writers refuse instead, with the same words.
"""

import re
from collections.abc import Iterable
from contextlib import closing
from itertools import compress

import numpy as np

from ._base.dtypes import Array
from ._base.errors import CheckpointError, LimitError, abridge, listing, quote, warn
from ._catalogue import Catalogue
from ._formats import file
from ._graph.nodes import called_name
from ._io import magic
from ._io.sources import BufferSource
from ._read.context import Context
from ._table.table import Note, Table

#: By a note's kind, what the names pass over. The places go between the braces.
_PASSED_OVER = {
    "storage": "raw storages are given in place of tensors, since only a function that pthrs does "
    "not know could shape them: {}; pthrs.load_object gives its arguments",
    "bytes": "left out bytes that hold a checkpoint, or may and are too large to look into: {}; "
    "in Python, load_object gives the bytes and load reads them",
    "attributes": "left out tensors that are attributes of tensors, at {}; they are read where "
    "torch.save is given a mapping of tensors, such as dict(model.named_parameters())",
    "setter": "left out the state that a function was to give to an object in {}; "
    "rewrite and load_object keep it with plain=True",
}
# The tensors of a place that has a note are at most this many steps below it.
_STEPS_BELOW_A_NOTE = 3

# The modules that every pickle of tensors names, and the signatures of what would hide those.
_MAY_HOLD_TENSORS = rb"torch|numpy|data_offsets|" + magic.PACKED
# Bytes that do not parse, but have one of these, are a damaged checkpoint.
_HELD_TENSORS = rb"data\.pkl|_rebuild_|data_offsets"
_MOST_BYTES_INFLATED = 32 << 20
_DEEPEST_NESTING_OF_BYTES = 8
# Each look into bytes is charged, so that `max_memory` bounds the number of looks too.
_COST_OF_A_LOOK = 8 << 10

# These save functions and classes by value, and fill those in with setters.
_CODE_PICKLERS = ("cloudpickle.", "dill.")


def warn_of_tensors(catalogue: Catalogue, names: list[str], *, lookup: bool = False) -> None:
    """Issue every warning that is due when these tensors are read.

    Args:
        lookup: Whether one tensor is read by its name, so that nothing else is expected.
    """
    warn_of_file(catalogue)
    part = catalogue.rank_part(names)
    if part and part.names is not None:  # Any other part concerns the whole file.
        warn(f"{catalogue.label}: {part}")
    for text in passed_over(catalogue, names, lookup=lookup):
        warn(f"{catalogue.label}: {text}")


def is_quiet(catalogue: Catalogue) -> bool:
    """Return whether no lookup of a tensor comes with a warning."""
    if _about_file(catalogue, tensors_expected=True) or catalogue.rank_part():
        return False
    table = catalogue.as_saved().table
    return not table.discards and all(note.kind == "bytes" for note in table.notes())


# The file as a whole


def warn_of_file(catalogue: Catalogue, *, tensors_expected: bool = True) -> None:
    """Issue the warnings that concern the whole file, whatever is read from it."""
    for text in _about_file(catalogue, tensors_expected):
        warn(f"{catalogue.label}: {text}")


def _about_file(catalogue: Catalogue, tensors_expected: bool) -> list[str]:
    table = catalogue.table
    texts = []
    if table.skip_data:
        texts.append("it was saved under skip_data, so its tensors have no values")
    if table.continues:
        texts.append("further saves follow in the same file; only the first was read")
    if tensors_expected and not table.length:
        texts.append("it holds no tensors; pthrs.load_object gives what it does hold")
    part = catalogue.rank_part()
    if part and part.names is None and part.worth_a_warning:
        texts.append(str(part))
    return texts


# What the names pass over


def passed_over(catalogue: Catalogue, names: list[str], *, lookup: bool = False) -> list[str]:
    """Return, in words, what the names pass over in the places that these tensors are in.

    Given all names or none, every place counts. No name leads to bytes, so those count whatever
    is selected, except in a `lookup`.
    """
    notes = _confirmed_notes(catalogue)
    if lookup:
        notes = [note for note in notes if note.kind != "bytes"]
    if notes and 0 < len(names) < len(catalogue):
        depths = range(_STEPS_BELOW_A_NOTE + 1)
        places = {"", *(name.rsplit(".", depth)[0] for name in names for depth in depths)}
        notes = [note for note in notes if note.name in places or note.kind == "bytes"]
    return _worded(notes)


def warn_of_setters(catalogue: Catalogue) -> None:
    """Say which states the saved structure lacks, whether they hold tensors or not."""
    for text in _worded(_setters(catalogue.table, tensors_only=False)):
        warn(f"{catalogue.label}: {text}")


def warn_of_attributes(catalogue: Catalogue, placed: Array) -> None:
    """Say which tensors have a name, but no slot among those `placed` in the saved structure."""
    names = catalogue.names()
    is_left_out = ~np.isin(catalogue.columns(names).slots, placed)
    if is_left_out.any():
        warn(
            f"{catalogue.label}: left out tensors that are attributes of tensors, since an array "
            f"cannot hold them: {listing(compress(names, is_left_out))}; pthrs.load gives them"
        )


def _worded(notes: Iterable[Note]) -> list[str]:
    """Return one sentence for each kind of note."""
    places: dict[str, list[str]] = {}
    for note in notes:
        place = quote(note.name) if note.name else "the saved object"
        if note.function:
            place += f" ({quote(note.function)})"
        places.setdefault(note.kind, []).append(place)
    return [_PASSED_OVER[kind].format(abridge(found)) for kind, found in places.items()]


def _confirmed_notes(catalogue: Catalogue) -> list[Note]:
    """Return the notes under the root that turn out to hide tensors."""
    if _confirmed_notes not in catalogue.cache:
        candidates = catalogue.under_root(catalogue.table.notes())
        notes = [note for note in candidates if note.kind in _PASSED_OVER]
        if notes:
            with closing(catalogue.context.apart(_MOST_BYTES_INFLATED)) as context:
                notes = _without_idle_bytes(context, notes, depth=0)
        notes += _setters(catalogue.as_saved().table, tensors_only=True)
        catalogue.cache[_confirmed_notes] = notes
    confirmed: list[Note] = catalogue.cache[_confirmed_notes]
    return confirmed


def _setters(table: Table, *, tensors_only: bool) -> list[Note]:
    """Return a note for each function that the pickle calls in place of `__setstate__`."""
    if not table.discards:
        return []
    from ._table.lossless import lossless

    graph = lossless(table)
    functions: dict[str, None] = {}
    for effect, state in graph.set_apart():
        function = called_name(effect)
        maker = called_name(effect.args[0])
        defines_code = function.startswith(_CODE_PICKLERS) or maker.startswith(_CODE_PICKLERS)
        has_tensors = any(graph.slot(node) is not None for node in state)
        if has_tensors or not (tensors_only or defines_code):
            functions[function] = None
    return [Note("setter", "", function) for function in functions]


def _without_idle_bytes(context: Context, notes: Iterable[Note], depth: int) -> list[Note]:
    """Drop the notes of bytes that hold no tensor. Those that remain let go of their bytes."""
    notes = list(notes)
    # By identity, since any number of places may share the same bytes.
    holds_tensors: dict[int, bool] = {}
    for note in notes:
        if note.kind == "bytes" and id(note.data) not in holds_tensors:
            holds_tensors[id(note.data)] = _holds_tensors(context, note.data, depth)
    kept = (note for note in notes if note.kind != "bytes" or holds_tensors[id(note.data)])
    return [note._replace(data=b"") for note in kept]


def _holds_tensors(context: Context, data: bytes | bytearray | memoryview, depth: int) -> bool:
    """Return whether bytes hold tensors, or are too large, too deep or too damaged to tell."""
    if not re.search(_MAY_HOLD_TENSORS, data):
        return False
    try:
        context.parsing().memory.spend(_COST_OF_A_LOOK)
        source = BufferSource(data)
        contents = file.examine(context, source, 0, source.size)
        if contents.packed and file.holds_torch_file(context, [*contents.packed.records.values()]):
            return True
        if contents.members or depth >= _DEEPEST_NESTING_OF_BYTES:
            return True
        table = contents.open(context.label, None, ())
        return bool(table.length or _without_idle_bytes(context, table.notes(), depth + 1))
    except CheckpointError as error:
        return isinstance(error, LimitError) or bool(re.search(_HELD_TENSORS, data))
