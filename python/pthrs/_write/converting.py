"""`convert`: which tensors make a whole model, and what writing only those would lose."""

from itertools import compress, filterfalse
from typing import NamedTuple

import numpy as np

from .._base.errors import UnsupportedError, listing
from .._catalogue import Catalogue
from .._edits.nesting import other_values
from .._graph.nodes import Sparse, meaning
from .._graph.walk import walk
from .._notices import passed_over
from .._table.lossless import lossless
from .options import WriteOptions
from .rewriting import PROGRAMS, describe_places, lost_metadata, lost_records, require_not_one_rank


class WholeModel(NamedTuple):
    """The names to write, and what the caller is to be told of the rest."""

    names: list[str]
    notices: list[str]


def whole_model(catalogue: Catalogue, names: list[str], *, listed: bool, skip: bool) -> WholeModel:
    """Return what to write of these tensors. Raise if they would only look like a whole model.

    Args:
        listed: The caller chose the tensors by `names`, and so has said what to leave out.
        skip: The caller accepts a warning of what cannot be written.
    """
    notices = []
    if skip and (parts := list(compress(names, catalogue.columns(names).partial))):
        notices.append(f"left out {listing(parts)}, each only one rank's part of a DTensor")
        names = list(filterfalse(set(parts).__contains__, names))
    require_not_one_rank(catalogue, names)
    if sparse := _sparse_parts(catalogue, names):
        notices.append(
            f"left out {listing(sparse)}, which are parts of sparse tensors whose sizes a flat "
            "file has no place for"
        )
        names = [name for name in names if name not in sparse]
    if not listed:
        notices += passed_over(catalogue, names)
        if catalogue.opened and (modules := catalogue.opened.declared_left_out()):
            members = listing(module.member for module in modules)
            notices.append(f"left out {members}, which the folder declares as a part of the model")
    if notices and not skip:
        raise UnsupportedError(
            f"the output would not be the whole model: convert would have {notices[0]}. "
            "pthrs.rewrite keeps all of it, and errors='skip' writes the rest"
        )
    if catalogue.table.continues:
        notices.append("further saves follow in the same file; only the first was read")
    if catalogue.opened and not catalogue.table.length:
        notices.append("it holds no tensors; pthrs.rewrite keeps what it does hold")
    return WholeModel(names, notices)


def _sparse_parts(catalogue: Catalogue, names: list[str]) -> dict[str, None]:
    """Return those of these names that are the indices or values of a sparse tensor."""
    if not any("sparse" in name for name in catalogue.table.globals()):
        return {}
    graph = lossless(catalogue.table)
    sparse = (meaning(node) for node in walk([graph.root]) if type(meaning(node)) is Sparse)
    slots = [graph.slot(part) for tensor in sparse for _, part in tensor.parts]
    is_part = np.isin(catalogue.columns(names).slots, [slot for slot in slots if slot is not None])
    return dict.fromkeys(names[position] for position in np.flatnonzero(is_part).tolist())


def conversion_losses(
    catalogue: Catalogue, format: str, options: WriteOptions, *, listed: bool
) -> list[str]:
    """Return, in words, what the source holds beyond the tensors, and the call has not named."""
    if catalogue.table.format in PROGRAMS:
        return ["its code"]
    losses = lost_metadata(catalogue, format, options) + lost_records(catalogue)
    if not listed:
        # What is outside the root counts only if pthrs chose the root, and not the caller.
        graph = catalogue.table.graph()
        if places := other_values(graph, catalogue.root, outside_root=catalogue.is_auto):
            losses.insert(0, f"{describe_places(places)}, which pthrs.rewrite keeps")
    return losses
