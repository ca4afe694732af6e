"""`convert` and `save`: a source's tensors alone, if they make a whole model."""

from functools import partial
from itertools import compress, filterfalse
from typing import NamedTuple

import numpy as np

from .._base.errors import UnsupportedError, Within, listing
from .._base.patterns import Names, Rename
from .._catalogue import Catalogue
from .._dtype_policy import for_dtype, require_dtype_matches
from .._graph.nodes import Sparse, meaning
from .._graph.walk import walk
from .._notices import passed_over
from .._table.lossless import lossless
from .config import config_for_new_weights
from .destination import Destination
from .flat import FlatContents
from .like import BaseModel
from .losses import LATER_SAVES, conversion_losses, require_not_one_rank
from .options import WriteOptions
from .output import Output, Target
from .overwrite import file_choice


def tensors_output(
    source: Catalogue,
    destination: Destination,
    options: WriteOptions,
    base: BaseModel | None,
    *,
    names: Names | None = None,
    exclude: Names | None = None,
    rename: Rename | None = None,
) -> Output:
    """Return the output of `save` or `convert`."""
    with Within(source.label):
        catalogue = for_dtype(source, options.read)
        require_dtype_matches(catalogue, options.read)
        chosen = catalogue.select(names, exclude)
        # An automatic root is only a guess at where the model is.
        is_placed = bool(catalogue.root and not catalogue.is_auto) or rename is not None
        is_found = bool(base and base.shapes is not None) and not is_placed
        if base and is_found:
            new_names = base.find_model(catalogue, chosen)
        else:
            new_names = dict(zip(chosen, catalogue.renamed(chosen, rename), strict=True))
        if base and not is_found and not is_placed:
            base.require_unwrapped(catalogue, chosen)
        listed = names is not None
        model = _whole_model(catalogue, list(new_names), listed=listed, skip=options.read.skip)
        if len(model.names) < len(new_names):
            new_names = {name: new_names[name] for name in model.names}

        if base:
            output = base.output(catalogue, new_names, is_found=is_found)
            (target,) = output.targets
        else:
            choice = file_choice(destination, options, catalogue, options.format)
            target = Target(FlatContents(catalogue, new_names, choice, options), stem=choice.stem)
            output = Output([target], new_contents=config_for_new_weights(destination, target))
        target.contents.notices += model.notices
        target.losses = partial(
            conversion_losses, source, target.plan.format, options, listed=listed
        )
        return output


class _WholeModel(NamedTuple):
    """The names to write, and what the caller is to be told of the rest."""

    names: list[str]
    notices: list[str]


def _whole_model(
    catalogue: Catalogue, names: list[str], *, listed: bool, skip: bool
) -> _WholeModel:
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
            f"the output would not be the whole model ({notices[0]}). "
            "pthrs.rewrite keeps all of it, and errors='skip' writes the rest"
        )
    if catalogue.table.continues:
        notices.append(LATER_SAVES)
    if catalogue.opened and not catalogue.table.length:
        notices.append("it holds no tensors; pthrs.rewrite keeps what it does hold")
    return _WholeModel(names, notices)


def _sparse_parts(catalogue: Catalogue, names: list[str]) -> dict[str, None]:
    """Return those of these names that are the indices or values of a sparse tensor."""
    table = catalogue.as_saved().table
    if not any("sparse" in name for name in table.globals()):
        return {}
    graph = lossless(table)
    sparse = (meaning(node) for node in walk([graph.root]) if type(meaning(node)) is Sparse)
    slots = [graph.slot(part) for tensor in sparse for _, part in tensor.parts]
    is_part = np.isin(catalogue.columns(names).slots, [slot for slot in slots if slot is not None])
    return dict.fromkeys(names[position] for position in np.flatnonzero(is_part).tolist())
