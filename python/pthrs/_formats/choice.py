"""The rule for choosing a folder's weights. It sees only names, so it is the same everywhere."""

import re
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Literal, NamedTuple, TypeAlias

from .._io.folders import is_index
from . import weight_names
from .saved_offsets import rank_of
from .weight_names import Form

#: Gives the names in a subfolder, as `Folder.names` does.
Lister: TypeAlias = Callable[[str], Sequence[str]]

# Each listing of a distant folder is a request, and a local one may hold a data set.
_MOST_LISTINGS = 200
_DEEPEST_BESIDE = 2


class Choice(NamedTuple):
    """What one folder holds, its subfolders aside.

    A `library` model goes by a library's own names, and `loose` files by any. Either has several
    `files` if they are rivals, or else the pieces that only their headers can show them to be.
    """

    kind: Literal["library", "distributed", "unzipped", "pipeline", "loose"]
    files: Sequence[str] = ()
    form: Form | None = None

    def is_model(self) -> bool:
        """Whether its names show it to be weights, as a mere `.bin` or `.pt` does not."""
        return self.kind != "loose" or any(".safetensors" in f or is_index(f) for f in self.files)


def choose(names: Sequence[str], variant: str | None = None) -> Choice | None:
    """What to read among the names directly in a folder, if anything."""
    present = set(names)
    loose = [name for name in names if weight_names.may_be_weights(name)]
    if model := _library_model(present, variant):
        return model
    if variant is not None:
        loose = [name for name in loose if weight_names.has_variant(name, variant)]
        return Choice("loose", loose) if loose else None
    if own := [name for name in names if re.fullmatch(r"(__\d+)?\.metadata|.*\.distcp", name)]:
        # An overwrite that was stopped leaves hidden shards, and perhaps the old ranks' metadata.
        stopped = ".metadata" in own and any(re.match(r"\.pthrs-\w{16}-__", n) for n in names)
        return Choice("distributed", [".metadata"] if stopped else own)
    if _is_unzipped(present) or (".data/" in present and not loose):  # which a package has
        return Choice("unzipped")
    variants = weight_names.variants_in(loose)
    if len(variants) == 1:
        return _library_model(present, variants[0])
    if "model_index.json" in present and any(name.endswith("/") for name in names):
        return Choice("pipeline", loose)
    if variants:  # None of them comes first, though only some may have an index.
        return Choice("loose", loose)
    if any(rank_of(name) is not None for name in loose):
        loose = [name for name in loose if name.endswith(".safetensors") or is_index(name)]
    return Choice("loose", list(filter(is_index, loose)) or loose) if loose else None


def _is_unzipped(names: Collection[str]) -> bool:
    """Any pickle may be called `data.pkl`, so it takes another of torch's records too."""
    others = "version", "byteorder", ".data/"
    return "archive_format" in names or ("data.pkl" in names and any(n in names for n in others))


def _library_model(present: Collection[str], variant: str | None) -> Choice | None:
    found: dict[str, Form] = {}
    for library in weight_names.LIBRARIES:
        # An adapter is applied to the model beside it.
        if not (found and library == "peft"):
            entries = weight_names.entry_points(library, variant).items()
            found.update([entry for entry in entries if entry[0] in present][:1])
    return Choice("library", list(found), next(iter(found.values()))) if found else None


def _subfolders(below: str, names: Sequence[str], skip: Callable[[str], bool]) -> list[str]:
    return [below + name for name in names if name.endswith("/") and not skip(name)]


def _holders(
    lister: Lister, first: list[str], skip: Callable[[str], bool], deepest: int
) -> tuple[dict[str, Choice], list[str]]:
    """The outermost of these folders and theirs that hold anything, and those not looked in."""
    found, pending = {}, deque((below, 1) for below in first)
    for _ in range(_MOST_LISTINGS):
        if not pending:
            break
        below, depth = pending.popleft()
        if choice := choose(names := lister(below)):
            found[below] = choice
        elif depth < deepest:
            pending.extend((inner, depth + 1) for inner in _subfolders(below, names, skip))
    return found, [below for below, _ in pending]


class Search(NamedTuple):
    """Where a folder's weights are: in one place, or in none, or in several."""

    places: dict[str, Choice]
    #: They are the parts of a pipeline, or there may be more. So even one is not the whole.
    partial: bool = False

    def settled(self) -> tuple[str, Choice] | None:
        return None if self.partial or len(self.places) != 1 else next(iter(self.places.items()))


def search(lister: Lister, below: str = "") -> Search:
    """The folder itself, if it holds weights, and else the subfolders that do."""

    def inside(folder: str) -> tuple[dict[str, Choice], list[str]]:
        skip = weight_names.is_never_weights
        return _holders(lister, _subfolders(folder, lister(folder), skip), skip, _MOST_LISTINGS)

    own = choose(lister(below))
    places, unseen = ({below: own}, []) if own else inside(below)
    if not (places or unseen):
        near = [below, *_subfolders(below, lister(below), weight_names.is_never_weights)]
        bare = [folder for folder in near if "data.pkl" in lister(folder)]
        places = dict.fromkeys([below] if below in bare else bare, Choice("unzipped"))
    found = Search(places, bool(places and unseen))
    if (place := found.settled()) and place[1].kind == "pipeline":
        if components := inside(place[0])[0]:
            return Search(components, partial=True)
        return Search({place[0]: Choice("loose", place[1].files)} if place[1].files else {})
    return found


def files_left_out(names: Sequence[str], choice: Choice, read: Collection[str]) -> list[str]:
    """The files that may hold weights and were not read, less other forms of what was."""

    def is_alternative(name: str) -> bool:
        form = weight_names.form_of(name)
        return bool(form and choice.form and form[0] == choice.form[0] and form != choice.form)

    others = [n for n in names if weight_names.may_be_weights(n) and n not in read]
    if choice.kind == "distributed":  # beside which trainers keep what they like
        return [n for n in others if n.endswith(".safetensors") or weight_names.variants_in([n])]
    found = [n for n in others if not (weight_names.is_companion(n) or is_alternative(n))]
    found += [n for n in names if n.endswith((".pt.tar", ".pth.tar")) and n not in read]
    if choice.kind == "library":
        found += [name for name in names if re.fullmatch(r"(__0)?\.metadata", name)]
        found += ["data.pkl"] * ("data.pkl" in names and _is_unzipped(names))
    return found


def models_beside(lister: Lister, below: str, read: Collection[str]) -> list[str]:
    """The subfolders with models of their own, of which nothing was read."""
    skip = weight_names.is_companion
    used = {below + name.partition("/")[0] + "/" for name in read if "/" in name}
    first = [name for name in _subfolders(below, lister(below), skip) if name not in used]
    found = _holders(lister, first, skip, _DEEPEST_BESIDE)[0]
    return [place for place, choice in found.items() if choice.is_model()]
