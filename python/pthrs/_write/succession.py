"""The rule for reading a folder, applied to a destination as it is and as it will be."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress

from .._base.errors import CheckpointError, listing, quote
from .._base.json_text import parse_object
from .._formats.choice import choose
from .._formats.weight_names import form_of
from .._io.folders import LocalFolder, is_index
from .naming import METADATA, Stem, is_hidden, listed_shards, usual_starts

_LONGEST_CONFIG = 1 << 20


def own_stem(folder: str) -> Stem:
    """That of the weights that reading the folder gives."""
    choice = choose(LocalFolder(folder).names())
    return (Stem.of(choice.files) if choice and choice.kind == "library" else None) or Stem()


def configured(folder: str) -> str | None:
    """The weights that the folder's config has transformers load, and pthrs if they are there."""
    with suppress(OSError, CheckpointError):
        text = LocalFolder(folder).head("config.json", _LONGEST_CONFIG)
        name = parse_object(text, "the config").get("transformers_weights")
        if type(name) is str and name.endswith((".safetensors", ".safetensors.index.json")):
            return name
    return None


def unread(folder: str, going: Sequence[str], read: Collection[str]) -> list[str]:
    """Those of the files to be removed that may hold something that was not read."""

    def matters(name: str) -> bool:
        path = os.path.join(folder, name)
        if is_hidden(name) or not (os.path.isfile(path) and os.path.getsize(path)):
            return False
        shards = listed_shards(path) if is_index(name) else []
        return not (shards and all(shard in read or is_hidden(shard) for shard in shards))

    return [name for name in going if name not in read and matters(name)]


def rivals(names: Sequence[str], read: Collection[str], stem: Stem) -> list[str]:
    """The files that start another checkpoint than the one read, not its twin in another suffix."""
    suffixes = {form.suffix for form in map(form_of, read) if form}
    found = [] if any(map(METADATA.fullmatch, read)) else list(filter(METADATA.fullmatch, names))
    for name in usual_starts(names, stem):
        if (form := form_of(name)) and (not suffixes or form.suffix in suffixes):
            found.append(name)
    return found


def overshadowed(folder: str, going: Collection[str], new: Sequence[str]) -> str | None:
    """Why reading the folder would not give the new files, if it would not."""
    names = sorted({*LocalFolder(folder).names()}.difference(going).union(new))
    choice = choose(names)
    if others := [name for name in (choice.files if choice else ()) if name not in new]:
        return (
            f"it also holds {listing(others)}, so reading the folder will not give the new "
            f"weights; move that away, or read them with member={quote(new[-1])}"
        )
    return None
