"""Finding the weights that a folder's choice leaves out, so that opening it can warn of them."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from .._base.errors import listing
from .._io.folders import Folder, split
from . import inventory as inventories
from . import weight_names
from .inventory import Inventory
from .weight_sets import WeightSet, one_file, preferred

# Every load of a folder pays for this search, so it is shallower than the one for the choice.
_MOST_LISTINGS = 200
_MOST_SNIFFED = 32
_DEEPEST = 2


class LeftOut(NamedTuple):
    """Weights that were not read."""

    #: Files and subfolders, as `member=` takes them.
    members: Sequence[str]
    #: Links to other folders.
    links: Sequence[str] = ()

    def describe(self) -> str:
        """Return the end of a sentence about "the weights", or nothing if there are none."""
        parts = []
        if self.members:
            parts.append(f"in {listing(self.members)}; pass one as member= to read it")
        if self.links:
            parts.append(f"behind {listing(self.links)}; open a link to a folder by its own path")
        return ". It also left out those ".join(parts)


def omitted_shards(folder: Folder, subfolder: str, read: Collection[str]) -> list[str]:
    """Return the files that complete a series of shards that was read. This needs no listing."""
    names = weight_names.skipped_shards(read, _MOST_SNIFFED)
    return inventories.starting_as_checkpoints(folder, [subfolder + name for name in names])


def beside(
    inventory: Inventory, top: str, chosen: WeightSet, read: Collection[str], variant: str | None
) -> LeftOut:
    """Return the weights under `top` that a user might miss from the chosen set.

    Args:
        read: The files that opening it read, relative to its subfolder.
        variant: The one that the caller asked for.
    """
    search = _Search(inventory, chosen, read, variant)
    members = omitted_shards(inventory.folder, chosen.subfolder, read) + search.members(top)
    return LeftOut(list(dict.fromkeys(members)), search.links())


class _Search:
    def __init__(
        self, inventory: Inventory, chosen: WeightSet, read: Collection[str], variant: str | None
    ) -> None:
        self._inventory = inventory
        self._chosen = chosen
        self._read = {chosen.subfolder + name for name in read}
        self._variant = variant
        self._walked: list[str] = []

    def members(self, top: str) -> list[str]:
        """Return the subfolders that hold another model, and the other files of weights."""
        models, sets = self._walk(top)
        sets = [weights for weights in sets if not self._read.issuperset(weights.paths)]
        if not sets:
            return models
        paths = [
            path
            for weights in self._inventory.sniff(sets, _MOST_SNIFFED)
            for path in self._paths_to_name(weights)
            if path not in self._read
        ]
        if paths:  # A link may be another name for a file that was read.
            identity = self._inventory.folder.identity
            read = set(map(identity, self._read))
            paths = [path for path in paths if identity(path) not in read]
        return paths + models

    def _walk(self, top: str) -> tuple[list[str], list[WeightSet]]:
        """Return the subfolders that hold a model, and the sets of interest in the other ones."""
        home = self._chosen.subfolder
        pending = deque([home])
        while pending[-1] != top and pending[-1]:
            pending.append(split(pending[-1])[0])

        models: list[str] = []
        sets: list[WeightSet] = []
        while pending and len(self._walked) + len(models) < _MOST_LISTINGS:
            subfolder = pending.popleft()
            found = self._inventory.sets_by_name(subfolder)
            if not home.startswith(subfolder) and any(map(_is_model, preferred(found))):
                models.append(subfolder)
                continue
            self._walked.append(subfolder)
            sets += filter(self._is_of_interest, found + self._inventory.unnamed_files(subfolder))
            pending.extend(self._children(subfolder))
        return models, sets

    def _children(self, subfolder: str) -> Iterator[str]:
        home = self._chosen.subfolder
        if subfolder.startswith(home) and subfolder[len(home) :].count("/") >= _DEEPEST:
            return
        for child in self._inventory.children(subfolder):
            was_read = home.startswith(child) or any(path.startswith(child) for path in self._read)
            if not (was_read or weight_names.is_set_aside(split(child)[1])):
                yield child

    def _is_of_interest(self, weights: WeightSet) -> bool:
        chosen = self._chosen
        if weights.kind in ("state", "foreign") or weight_names.is_fsdp_copy(weights.files[0]):
            return False
        if weights.subfolder == chosen.subfolder:
            if weights.entries == chosen.entries:
                return chosen.kind == "library"  # which may have stray shards
            if self._is_same_model(weights):
                return False
        # Trainers keep whatever torch files they like beside a distributed checkpoint.
        return chosen.format != "dcp" or weights.format == "safetensors" or weights.is_named

    def _is_same_model(self, other: WeightSet) -> bool:
        """Return whether a set beside the chosen one is only another format or precision of it."""
        chosen = self._chosen
        stem = weight_names.Stem.of(chosen.entries[:1])
        if stem is None or other.stem is None:
            untagged = [name.replace(f".{self._variant}", "") for name in chosen.entries]
            return self._variant is not None and list(other.entries) == untagged
        if other.stem.library != stem.library:
            return False
        if other.stem.variant == stem.variant:
            return other.format != chosen.format
        asked_for = self._variant is not None or weight_names.is_same_model(stem.variant)
        return asked_for and weight_names.is_same_model(other.stem.variant)

    def _paths_to_name(self, weights: WeightSet) -> list[str]:
        if weights.format == "dcp" or weights.kind == "unzipped":
            return [weights.member]
        return weights.paths

    def links(self) -> list[str]:
        """Return the links to folders with weights, in the subfolders that `members` looked in."""
        found = []
        for subfolder in self._walked:
            for link in self._inventory.folder.links(subfolder, self._chosen.subfolder):
                names = (f"{link.name}/", f"{link.target_name}/")
                if not any(map(_is_never_missed, names)) and _holds_weights(link.target):
                    found.append(subfolder + link.name)
        return found


def _is_model(weights: WeightSet) -> bool:
    """Return whether a set stands for its subfolder, as a mere `.bin` or `.pt` file does not."""
    return weights.is_named or weights.format == "safetensors" or weights.is_indexed


def _is_never_missed(subfolder: str) -> bool:
    hidden = weight_names.is_hidden(subfolder)
    return hidden or weight_names.is_state_folder(subfolder) or weight_names.is_set_aside(subfolder)


def _holds_weights(folder: Folder) -> bool:
    nothing = one_file("", "")
    with suppress(OSError):
        return bool(_Search(Inventory(folder), nothing, (), None).members(""))
    return False
