"""What a model folder's weight files are called, and which of them an overwrite replaces."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._formats.weight_names import LIBRARIES, entry_points, form_of
from .._io.folders import is_index

SAFETENSORS, BIN = ".safetensors", ".bin"
_HIDDEN = r"\.pthrs-[0-9a-f]{16}-"
METADATA = re.compile(r"(__[0-9]+)?\.metadata")
_RANKS_FILE = re.compile(
    rf"__[0-9]+_[0-9]+\.distcp|{_HIDDEN}__[0-9]+_[0-9]+"
    r"|shard-[0-9]+-model-[0-9]+-of-[0-9]+\.safetensors"
)
_WEIGHT_SUFFIXES = (SAFETENSORS, BIN, ".pt", ".pth")


class Stem(NamedTuple):
    """What the names of one set of weights share."""

    library: str = "transformers"
    variant: str | None = None

    @classmethod
    def of(cls, names: Iterable[str]) -> "Stem | None":
        """That of the first of these files to have a library's name."""
        forms = (f for f in map(form_of, names) if f and f".{f.suffix}" in (SAFETENSORS, BIN))
        return next((cls(form.library, form.variant) for form in forms), None)

    @property
    def is_adapter(self) -> bool:
        return self.library == "peft"

    def _parts(self, suffix: str) -> tuple[str, str]:
        base = LIBRARIES[self.library][suffix == BIN].removesuffix(suffix)
        return base, f".{self.variant}" if self.variant else ""

    def single(self, suffix: str) -> str:
        return "".join(self._parts(suffix)) + suffix

    def shard(self, suffix: str, position: int, count: int) -> str:
        return f"{''.join(self._parts(suffix))}-{position + 1:05}-of-{count:05}{suffix}"

    def shard_pattern(self, suffix: str) -> str:
        return rf"{re.escape(''.join(self._parts(suffix)))}-[0-9]+-of-[0-9]+{re.escape(suffix)}"

    def index_name(self, suffix: str) -> str:
        base, tag = self._parts(suffix)
        return f"{base}{suffix}.index{tag}.json"


def hidden(name: str, token: str) -> str:
    """A shard's name while the old weights may still need its own."""
    # Loaders go by the other suffixes, but take this one for a sign of a broken save.
    return f".pthrs-{token}-{name.removesuffix('.distcp')}"


def is_hidden(name: str) -> bool:
    return re.match(_HIDDEN, name) is not None


def usual_starts(names: Iterable[str], stem: Stem) -> list[str]:
    """Those of these files that the stem's library starts from, its favourite first."""
    return list(filter(set(names).__contains__, entry_points(*stem)))


def earlier_weights(
    folder: str, stem: Stem, read: Sequence[str], distributed: bool, configured: str | None
) -> list[str]:
    """The files of this stem, those `read` from there, and if `distributed` those that ranks save.

    So are the `configured` weights. They are in an order in which to remove them: first the files
    that a loader starts from, and of those its favourite last, so that nothing stale comes out from
    behind it.
    """
    with os.scandir(folder) as entries:
        names = sorted(entry.name for entry in entries if not entry.is_dir())
    usual = usual_starts(names, stem)
    starts = [name for name in read if is_index(name) and name in names and name not in usual]
    starts += [name for name in names if distributed and METADATA.fullmatch(name)]
    starts += reversed(usual)
    starts += [name for name in (configured,) if name in names and name is not None]
    starts = list(dict.fromkeys(reversed(starts)))[::-1]
    indexes = (os.path.join(folder, name) for name in starts if is_index(name))
    known = {*read, *(shard for index in indexes for shard in listed_shards(index))}
    shard = re.compile(f"({_HIDDEN})?({stem.shard_pattern(BIN)}|{stem.shard_pattern(SAFETENSORS)})")
    rest = (
        name
        for name in names
        if name in known or shard.fullmatch(name) or (distributed and _RANKS_FILE.fullmatch(name))
    )
    return list(dict.fromkeys([*starts, *rest]))


def listed_shards(index: str) -> list[str]:
    """The weight files that an index names. A damaged one names none."""
    if not os.path.isfile(index):
        return []
    try:
        with open(index, "rb") as file:
            names = json.load(file)["weight_map"].values()
        return [name for name in names if name.endswith(_WEIGHT_SUFFIXES)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []
