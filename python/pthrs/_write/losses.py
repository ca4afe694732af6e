"""What a source holds that an output would not, in words for a refusal or a warning."""

from .._base.errors import UnsupportedError, listing, quote
from .._catalogue import Catalogue
from .._edits.nesting import other_values
from .._formats.weight_names import SAFETENSORS
from .._io.folders import is_index
from .flat import without_sharding_keys
from .options import WriteOptions
from .source_files import open_shard
from .structured import added_records

#: The formats whose tensors come with the code that uses them.
PROGRAMS = ("torchscript", "pt2", "package")
LATER_SAVES = "further saves follow in the same file; only the first was read"


def require_not_one_rank(catalogue: Catalogue, names: list[str]) -> None:
    """Raise if any of these tensors is only one rank's part of a whole."""
    if part := catalogue.rank_part(names):
        raise UnsupportedError(str(part))


def describe_places(places: list[str]) -> str:
    """Return words for the places that `other_values` gives."""
    if "" in places:
        return "the saved object's class and settings"
    return f"what it holds under {listing(places)}"


def lost_metadata(catalogue: Catalogue, format: str, options: WriteOptions) -> list[str]:
    """Return words for the header's text, unless the output has it or the call gave its own."""
    keys = sorted(without_sharding_keys(catalogue.table.metadata).keys() - {"format"})
    if keys and format != "safetensors" and options.metadata is None:
        return [f"its metadata ({listing(keys)}), which metadata={{}} leaves out"]
    return []


def lost_records(catalogue: Catalogue) -> list[str]:
    """Return words for what another program has added to a torch ZIP."""
    names = [name.decode("utf-8", "replace") for name in added_records(catalogue)]
    return [f"the entries that torch does not read ({listing(names)})"] if names else []


def lost_from_shards(catalogue: Catalogue) -> list[str]:
    """Return words for what indexed torch shards hold besides tensors, which alone are read."""
    found = catalogue.opened
    if not (found and found.weight_set and found.weight_set.is_indexed and found.resolved.root):
        return []
    for path in catalogue.context.files:
        if is_index(path) or path.endswith(SAFETENSORS):
            continue
        with open_shard(catalogue.context, found.resolved.root, path) as table:
            if places := other_values(table.graph()):
                return [f"the other values in {quote(path)} ({listing(places)})"]
    return []


def conversion_losses(
    catalogue: Catalogue, format: str, options: WriteOptions, *, listed: bool
) -> list[str]:
    """Return, in words, what the source holds beyond the tensors, and the call has not named."""
    if catalogue.table.format in PROGRAMS:
        return ["its code"]
    losses = lost_metadata(catalogue, format, options) + lost_records(catalogue)
    if not listed:
        losses += lost_from_shards(catalogue)
        # What is outside the root counts only if pthrs chose the root, and not the caller.
        graph = catalogue.table.graph()
        if places := other_values(graph, catalogue.root, outside_root=catalogue.is_auto):
            losses.insert(0, f"{describe_places(places)}, which pthrs.rewrite keeps")
    return losses
