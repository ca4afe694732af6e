"""Folders of one file for each rank of a training job, read as whole tensors.

Every load asks `parts` about its file, so the layouts are imported only when one is merged.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..._base.errors import CheckpointError, CorruptCheckpointError, listing, quote
from ..._table.table import Table
from .parts import is_cut_llama

if TYPE_CHECKING:
    from ..shards import Shards


def merge(
    shards: Shards, files: Sequence[str], beside: Sequence[str], roots: Sequence[str]
) -> Table:
    """Return the one checkpoint that these files make up. `beside` is all that their folder has."""
    from . import llama, names, state_dicts, zero

    if not files:
        raise CorruptCheckpointError(
            f"{quote(names.LATEST)} names the folder {quote(shards.below)}, which is missing or "
            "holds no weights; open another save with member="
        )
    sets = names.sets(files)
    if len(sets) > 1:
        raise CheckpointError(
            f"the files are of several sets ({listing(found[0] for found in sets.values())}); "
            "choose one with a narrower pattern as member="
        )
    layouts = set(map(names.layout_of, files))
    if "zero" in layouts:
        # The two kinds of file belong together, whichever a pattern names.
        both_kinds = [name for name in beside if names.layout_of(name) == "zero"]
        return zero.parse(shards, both_kinds, beside)
    if layouts == {"llama"}:
        return llama.parse(shards, files)
    return state_dicts.parse(shards, files, roots)


def require_whole(shards: Shards, table: Table, beside: Sequence[str]) -> None:
    """Raise if a folder's one file, whose table this is, is the first of a Llama's ranks."""
    from . import names

    files = list(shards.files)
    if files == [names.FIRST_LLAMA] and names.LLAMA_PARAMS in beside and is_cut_llama(table):
        from .llama import require_ranks

        require_ranks(shards, files, table)
