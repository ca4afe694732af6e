"""From a set of ranks' files to the module that knows their layout."""

from collections.abc import Sequence

from ..._base.errors import CheckpointError, CorruptCheckpointError, listing, quote
from ..._table.table import Table
from ..shards import Shards
from . import llama, names, state_dicts, zero


def parse(
    shards: Shards, files: Sequence[str], beside: Sequence[str], roots: Sequence[str]
) -> Table:
    """The one checkpoint that these files make up. `beside` is all that their folder has."""
    if not files:
        raise CorruptCheckpointError(
            f"{quote(names.LATEST)} names the folder {quote(shards.below)}, which is missing or "
            "holds no weights; open another save with member="
        )
    if len(found := names.sets(files)) > 1:
        raise CheckpointError(
            f"the files are of several sets ({listing(own[0] for own in found.values())}); "
            "choose one with a narrower pattern as member="
        )
    layouts = set(map(names.layout_of, files))
    if "zero" in layouts:
        # The two kinds of file belong together, whichever a pattern names.
        return zero.parse(
            shards, [name for name in beside if names.layout_of(name) == "zero"], beside
        )
    if layouts == {"llama"}:
        return llama.parse(shards, files)
    return state_dicts.parse(shards, files, roots)
