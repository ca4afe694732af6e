"""Finding the weights that a folder's choice leaves out, so that they can be warned of."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from typing import NamedTuple

from .._base.errors import CheckpointError
from .._io.folders import Folder
from . import weight_names
from .choice import MOST_LISTINGS, Choice, Lister, choose, is_unzipped, subfolders
from .ranks.names import is_state
from .signatures import HEAD, is_checkpoint

MOST_PROBED = 32
_DEEPEST_BESIDE = 2


def _starts_as_checkpoint(folder: Folder, name: str) -> bool:
    with suppress(OSError, CheckpointError):
        return is_checkpoint(folder.head(name, HEAD))
    return False


def starting_as_checkpoints(folder: Folder, names: Sequence[str], below: str = "") -> list[str]:
    """Those of a subfolder's files that start as a checkpoint does."""
    answers = folder.each(lambda name: _starts_as_checkpoint(folder, below + name), names)
    return list(compress(names, answers))


class Chosen(NamedTuple):
    """What was read from the subfolder `below`, and the variant that the caller asked for."""

    below: str
    choice: Choice
    read: Collection[str]
    variant: str | None = None

    def covers(self, name: str) -> bool:
        """Whether a file in that subfolder was read, or is the same weights in another form."""
        if name in self.read:
            return True
        if self.choice.kind == "ranks" and is_state(name):
            return True
        if self.choice.form:
            return weight_names.is_alternative(name, self.choice.form, asked=bool(self.variant))
        tag = f".{self.variant}"
        return bool(self.variant) and any(name == file.replace(tag, "") for file in self.read)

    def makes_needless(self, subfolder: str) -> bool:
        """Earlier saves are of no interest beside a model, but `args.pt` may not be one."""
        test = (
            weight_names.is_companion if self.choice.is_model() else weight_names.is_never_weights
        )
        return test(subfolder)


def weights(
    folder: Folder, lister: Lister, top: str, chosen: Chosen
) -> tuple[list[str], list[str]]:
    """The files and subfolders under `top` that hold other weights, and the links to such."""
    walked, found = _walk(lister, top, chosen)
    files, names = _confirmed(folder, found), lister(chosen.below)
    if files:  # A link may be another name for a file that was read.
        read = {folder.identity(chosen.below + name) for name in chosen.read}
        files = [path for path in files if folder.identity(path) not in read]
    if chosen.choice.kind == "library" and "data.pkl" in names and is_unzipped(names):
        files.append(f"{chosen.below}data.pkl")
    return files, list(_links(folder, walked, chosen))


def _walk(lister: Lister, top: str, chosen: Chosen) -> tuple[list[str], list[str]]:
    """The folders that were looked in, and what their names suggest to be other weights."""
    place, walked, found = chosen.below, list[str](), list[str]()
    used = {place + name.partition("/")[0] + "/" for name in chosen.read if "/" in name}
    # The way to the chosen subfolder comes first, whatever it is called.
    way = [place[:end] for end in range(len(top), len(place)) if place[end - 1 : end] in ("", "/")]
    pending = deque([place, *way])
    while pending and len(walked) < MOST_LISTINGS:
        names = lister(below := pending.popleft())
        if not place.startswith(below) and (choice := choose(names)) and choice.is_model():
            found.append(below)
            continue
        walked.append(below)
        found += [below + name for name in _files(names, chosen, beside=below == place)]
        if not below.startswith(place) or below.count("/") - place.count("/") < _DEEPEST_BESIDE:
            inner = subfolders(below, names, chosen.makes_needless)
            pending.extend(name for name in inner if not (place.startswith(name) or name in used))
    return walked, found


def _files(names: Sequence[str], chosen: Chosen, *, beside: bool) -> list[str]:
    others = [name for name in names if weight_names.is_worth_a_look(name)]
    if beside:
        others = [name for name in others if not chosen.covers(name)]
    if chosen.choice.kind == "distributed":  # beside which trainers keep what they like
        return [n for n in others if n.endswith(".safetensors") or weight_names.variants_in([n])]
    return others + [name for name in names if name in (".metadata", "__0.metadata")]


def _confirmed(folder: Folder, found: Sequence[str]) -> list[str]:
    """Anything may be called `.bin`, and torch saves under any name."""
    likely = {path for path in found if weight_names.may_be_weights(path.rpartition("/")[2])}
    doubtful = dict.fromkeys(path for path in found if not weight_names.says_weights(path))
    probed = sorted(doubtful, key=lambda path: path not in likely)[:MOST_PROBED]
    seen = dict.fromkeys(probed, False) | dict.fromkeys(
        starting_as_checkpoints(folder, probed), True
    )
    kept = (p for p in found if p not in doubtful or seen.get(p, p in likely))
    return list(dict.fromkeys(kept))


def _links(folder: Folder, walked: Sequence[str], chosen: Chosen) -> Iterator[str]:
    for below in walked:
        for name, own_name, target in folder.links(below, chosen.below):
            needless = any(chosen.makes_needless(f"{n}/") for n in (name, own_name))
            if not needless and _holds_weights(target):
                yield below + name


def _holds_weights(folder: Folder) -> bool:
    def lister(below: str) -> Sequence[str]:
        with suppress(OSError):
            return folder.names(below)
        return []

    if (choice := choose(lister(""))) and choice.is_model():
        return True
    return bool(_confirmed(folder, _walk(lister, "", Chosen("", Choice("loose"), ()))[1]))
