"""FORWARD: see `weight_sets` and `inventory`."""

import re
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Literal, NamedTuple, TypeAlias

from .._base.errors import UnsupportedError, listing
from .._io.folders import is_index
from . import weight_names
from .ranks.names import MEGATRON, model_set
from .saved_offsets import rank_of
from .weight_names import Form

#: Gives the names in a subfolder, as `Folder.names` does.
Lister: TypeAlias = Callable[[str], Sequence[str]]

# Each listing of a distant folder is a request, and a local one may hold a data set.
MOST_LISTINGS = 200


class Choice(NamedTuple):
    """What one folder holds, its subfolders aside.

    A `library` model goes by a library's own names, and `loose` files by any. Either has several
    `files` if they are rivals, or else the pieces that only their headers can show them to be.
    """

    kind: Literal["library", "distributed", "ranks", "unzipped", "pipeline", "loose"]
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
    if is_unzipped(present) or (".data/" in present and not loose):  # which a package has
        return Choice("unzipped")
    variants = weight_names.variants_in(loose)
    tars = [name for name in names if weight_names.is_torch_tar(name)]
    if len(variants) == 1 and _is_alone(variants[0], loose + tars):
        return _library_model(present, variants[0])
    if "model_index.json" in present and any(name.endswith("/") for name in names):
        return Choice("pipeline", loose)
    if variants:  # None of them comes first, though only some may have an index.
        indexes = [name for name in loose if name.endswith(".index.json") and len(variants) == 1]
        return Choice("loose", indexes or loose + tars)
    if any(rank_of(name) is not None for name in loose):
        loose = [name for name in loose if name.endswith(".safetensors") or is_index(name)]
    indexes = list(filter(is_index, loose))
    if not indexes and (ranks := model_set(loose)):
        return Choice("ranks", ranks)
    files = indexes or loose or tars
    return Choice("loose", files) if files else None


def _is_alone(variant: str, files: Sequence[str]) -> bool:
    """Whether a variant has no rival, as `model.vae.safetensors` has in `model.ckpt`."""
    own = {f for f in files if (form := weight_names.own_form(f)) and form.variant == variant}
    others = [file for file in files if not (file in own or weight_names.is_companion(file))]
    return not others or (any(map(is_index, own)) and all(map(_is_shard, others)))


def _is_shard(name: str) -> bool:
    return weight_names.NUMBERED.search(name) is not None


def is_unzipped(names: Collection[str]) -> bool:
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


def subfolders(below: str, names: Sequence[str], skip: Callable[[str], bool]) -> list[str]:
    return [below + name for name in names if name.endswith("/") and not skip(name)]


def _holders(lister: Lister, top: str) -> tuple[dict[str, Choice], list[str]]:
    """The outermost subfolders that hold anything, and those not looked in."""
    skip = weight_names.is_never_weights
    found, pending = {}, deque(subfolders(top, lister(top), skip))
    for _ in range(MOST_LISTINGS):
        if not pending:
            break
        below = pending.popleft()
        if choice := choose(names := lister(below)):
            found[below] = choice
        else:
            pending.extend(subfolders(below, names, skip))
    return found, list(pending)


class Search(NamedTuple):
    """Where a folder's weights are: in one place, or in none, or in several."""

    places: dict[str, Choice]
    #: They are the parts of a pipeline, or there may be more. So even one is not the whole.
    partial: bool = False

    def settled(self) -> tuple[str, Choice] | None:
        return None if self.partial or len(self.places) != 1 else next(iter(self.places.items()))

    def refuse_megatron(self) -> None:
        """Raise if the places are Megatron's ranks."""
        own = [path for path in self.places if MEGATRON.search(path)]
        if len(own) > 1:
            files = (path + file for path in own for file in self.places[path].files)
            raise UnsupportedError(
                "it is a Megatron checkpoint, whose ranks only the model's code can join; with "
                f"member=, open one rank's part: {listing(files)}"
            )


def search(lister: Lister, below: str = "") -> Search:
    """The folder itself, if it holds weights, and else the subfolders that do."""
    own = choose(lister(below))
    places, unseen = ({below: own}, []) if own else _holders(lister, below)
    if not (places or unseen):
        near = [below, *subfolders(below, lister(below), weight_names.is_never_weights)]
        bare = [folder for folder in near if "data.pkl" in lister(folder)]
        places = dict.fromkeys([below] if below in bare else bare, Choice("unzipped"))
    found = Search(places, bool(places and unseen))
    if (place := found.settled()) and place[1].kind == "pipeline":
        if components := _holders(lister, place[0])[0]:
            return Search(components, partial=True)
        return Search({place[0]: Choice("loose", place[1].files)} if place[1].files else {})
    return found
