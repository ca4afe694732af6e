"""The one rule for which files of a folder are weights, be it on disk, in an archive or at a URL.

`Inventory.sets` lists every set of weights, and `Inventory.choose` gives the one that a load takes:

1. Names that show a model win: a library's own, a distributed checkpoint's, a set of ranks' files,
   and the save that DeepSpeed's `latest` points to. The nearest the top comes first.
2. Failing those, the folder must hold just one set of loose weights, at whatever depth.

Hidden files and a trainer's state never count. `weight_sets` sorts each subfolder's names.
"""

import errno
import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple

from .._base.errors import (
    CheckpointError,
    LimitError,
    NotACheckpointError,
    UnsupportedError,
    listing,
    quote,
)
from .._io import magic
from .._io.folders import Folder, confined, is_index, split
from .._table.table import SHARDING_INFO
from . import weight_names
from .ranks import names as rank_names
from .weight_names import CONFIG, MODEL_INDEX, MODULES, NUMBERED, SAFETENSORS
from .weight_sets import Role, WeightSet, one_file, preferred, sets_in, variants_of, with_variant

__all__ = ["Inventory", "WeightSet", "index_shards", "preferred", "sets_in"]

# A local folder may hold a data set, and each listing of a remote one is a request.
_MOST_LISTINGS = 2000
_MOST_PAGES = 200
#: How many files of unknown names have their first bytes read. An archive has no such limit.
_MOST_SNIFFED = 1000
# A quantized model's config may list each of its modules.
_LONGEST_CONFIG = 16 << 20
_LONGEST_INDEX = 100 << 20
_LONGEST_HEADER_SEARCHED = 16 << 20
_SYSTEM_FAILURES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO)
_CONFIGURABLE = (SAFETENSORS, ".safetensors.index.json")


class Search(NamedTuple):
    """The sets that could be a folder's weights. The choice is clear if there is just one."""

    candidates: list[WeightSet]
    #: The subfolder that they were found in or under.
    home: str
    #: Whether they are a pipeline's components, or the search was cut short. Then even a single
    #: candidate is not the folder's model.
    partial: bool = False

    def choice(self) -> WeightSet | None:
        return self.candidates[0] if len(self.candidates) == 1 and not self.partial else None


class Inventory:
    """The sets of weights in a folder. Each subfolder is listed once, and only when needed.

    Args:
        label: How a `KeyError` names the folder.
    """

    def __init__(self, folder: Folder, label: str = "the folder") -> None:
        self.folder = folder
        self._label = label
        self._names: dict[str, list[str]] = {}
        self._by_name: dict[str, list[WeightSet]] = {}
        self._shards: dict[str, list[str]] = {}

    # One subfolder

    def names(self, subfolder: str = "") -> list[str]:
        """Return the names in a subfolder, or none if it is absent or may not be listed."""
        if subfolder not in self._names:
            try:
                self._names[subfolder] = self.folder.names(subfolder)
            except (PermissionError, FileNotFoundError, NotADirectoryError):
                if not subfolder:
                    raise
                self._names[subfolder] = []
        return self._names[subfolder]

    def visible_names(self, subfolder: str) -> list[str]:
        """Return the names in a subfolder that are not hidden."""
        return [name for name in self.names(subfolder) if not weight_names.is_hidden(name)]

    def configured(self, subfolder: str = "") -> str | None:
        """Return the weights that a subfolder's config names, whether or not they are there."""
        if CONFIG not in self.names(subfolder):
            return None
        return configured_weights(self.folder, subfolder)

    def sets_by_name(self, subfolder: str) -> list[WeightSet]:
        """Return a subfolder's own sets as their names show them, reading as little as may be."""
        if subfolder not in self._by_name:
            names = self.names(subfolder)
            sets = sets_in(names, subfolder=subfolder)
            if _config_could_matter(sets) and (configured := self.configured(subfolder)):
                sets = sets_in(names, configured, subfolder=subfolder)
            self._by_name[subfolder] = sets or self._package(subfolder)
        return self._by_name[subfolder]

    def _sets_by_index(self, subfolder: str) -> list[WeightSet]:
        """As `sets_by_name`, but with the config and every index read."""
        names = self.names(subfolder)
        indexes = filter(is_index, self.visible_names(subfolder))
        shards = {index: self._shards_of(subfolder + index) for index in indexes}
        sets = sets_in(names, self.configured(subfolder), shards, subfolder)
        return sets or self._package(subfolder)

    def _shards_of(self, index: str) -> list[str]:
        if index not in self._shards:
            self._shards[index] = index_shards(self.folder, index)
        return self._shards[index]

    def _package(self, subfolder: str) -> list[WeightSet]:
        """Return the unzipped `torch.package` in a subfolder, which only a hidden file shows."""
        if ".data/" not in self.names(subfolder):
            return []
        if "extern_modules" not in self.names(f"{subfolder}.data/"):
            return []
        return [one_file(subfolder, ".data/extern_modules", "unzipped")]

    def unnamed_files(self, subfolder: str) -> list[WeightSet]:
        """Return a set for each file whose name says nothing, as torch saves under any name."""
        sorted_files = {name for weights in self.sets_by_name(subfolder) for name in weights.files}
        return [
            one_file(subfolder, name)
            for name in self.visible_names(subfolder)
            if not (name.endswith("/") or name in sorted_files or weight_names.is_other_file(name))
            and not NUMBERED.search(name)  # A shard's index stands for it.
        ]

    def children(self, subfolder: str) -> list[str]:
        """Return the subfolders directly in a subfolder that could hold a model."""
        names = [name for name in self.visible_names(subfolder) if name.endswith("/")]
        return [subfolder + name for name in names if not weight_names.is_state_folder(name)]

    def missing(self, weights: WeightSet) -> list[str]:
        """Return the files that a set's index names and the folder lacks."""
        if not weights.is_indexed:
            return []
        shards = self._shards_of(weights.subfolder + weights.entries[0])
        by_parent = defaultdict(list)
        for shard in shards:
            parent, name = split(shard)
            by_parent[parent].append(name)
        absent = []
        for parent, names in by_parent.items():
            present = self.present(weights.subfolder + parent, names)
            absent += [parent + name for name in names if name not in present]
        return absent

    def present(self, subfolder: str, names: Sequence[str]) -> set[str]:
        """Return those of these files that a subfolder has, asking if there is no listing."""
        if self.folder.listable:
            return set(self.names(subfolder)).intersection(names)
        with suppress(FileNotFoundError, PermissionError):
            return set(self.folder.look(subfolder, names)).intersection(names)
        return set()

    # The one that a load takes

    def choose(self, variant: str | None = None, top: str = "") -> WeightSet:
        """Return the set that a load of the subfolder `top` takes.

        Raises:
            CheckpointError: It has no weights, or several sets with an equal claim.
            KeyError: It lacks the variant.
        """
        return self.decide(self.search(variant, top), top)

    def decide(self, search: Search, top: str) -> WeightSet:
        """Return the one set that a search of `top` found, or raise why there is none."""
        if choice := search.choice():
            return choice
        if search.candidates:
            raise _undecided(search)
        names = self.names(top)
        holding = f"it holds {listing(names)}" if names else "it is empty"
        if any(weights.kind == "state" for weights in self.sets_by_name(top)):
            holding += "; member= reads a trainer's state"
        raise NotACheckpointError(f"not a checkpoint: it is a folder with no weights; {holding}")

    def search(self, variant: str | None = None, top: str = "") -> Search:
        """Return the sets that could be the weights of the subfolder `top`."""
        search = self._search(top, variant)
        if variant is None or search.candidates:
            return search
        if self._search(top, None).candidates:
            raise weight_names.no_variant(self._label, variant, self.names(search.home))
        return search

    def _search(self, top: str, variant: str | None) -> Search:
        set_aside: list[str] = []  # the subfolders whose model wins only if there is nothing else
        others: list[str] = []
        level = [top]
        while level:
            if len(set_aside) + len(others) + len(level) > self._most_listings():
                found = self._models_in(set_aside) + self._loose_sets(others)
                found = found or self._models_in(level[: self._most_listings()])
                return Search(found, top, partial=True)
            self._list_together(level)
            homes = [subfolder for subfolder in level if self._is_home(subfolder)]
            if any(not self._is_set_aside(home, top) for home in homes):
                return self._search_homes(homes, top, variant)
            set_aside += homes
            level = sorted(set(level).difference(homes))
            others += level
            level = [child for subfolder in level for child in self.children(subfolder)]

        loose = self._loose_sets(others)
        if set_aside and not loose:
            return self._search_homes(set_aside, top, variant)
        candidates = loose + self._models_in(set_aside) or self._last_resort(others, top)
        return Search(with_variant(candidates, variant) if variant else candidates, top)

    def _most_listings(self) -> int:
        return _MOST_LISTINGS if self.folder.listable else _MOST_PAGES

    def _list_together(self, subfolders: Sequence[str]) -> None:
        """List these subfolders now, which a remote folder does concurrently."""
        if len(subfolders) > 1:
            list(self.folder.each(self.names, subfolders))

    def _is_home(self, subfolder: str) -> bool:
        """Return whether the names in a subfolder show that a model or a pipeline is there."""
        if any(weights.is_named for weights in self.sets_by_name(subfolder)):
            return True
        return bool(self._latest_save(subfolder) or self._pipeline_components(subfolder))

    def _is_set_aside(self, home: str, top: str) -> bool:
        """Return whether a model is less likely to be meant than loose weights elsewhere.

        An earlier checkpoint, an export or an unzipped copy must not pass for the weights above it.
        """
        kinds = {weights.kind for weights in self.sets_by_name(home)}
        if "library" not in kinds:
            return "unzipped" in kinds and home != top
        return any(map(weight_names.is_set_aside, _steps(home[len(top) :])))

    def _search_homes(self, homes: Sequence[str], top: str, variant: str | None) -> Search:
        """Return the candidates in the subfolders that are equally near the top."""
        if len(homes) > 1:
            return Search(self._models_in(homes), top, partial=True)
        (home,) = homes
        sets = self.sets_by_name(home)
        if not any(weights.is_named for weights in sets):
            if save := self._latest_save(home):
                return self._search_save(save, variant)
            return Search(self._pipeline_components(home), home, partial=True)
        candidates = preferred(sets, variant)
        if len(candidates) > 1:  # Some may be only shards of the others.
            candidates = preferred(self._sets_by_index(home), variant)
        return Search(candidates, home)

    def _models_in(self, subfolders: Iterable[str]) -> list[WeightSet]:
        """Return what each of these subfolders offers as its model."""
        found = []
        for subfolder in subfolders:
            if save := self._latest_save(subfolder):
                found += self._search_save(save, None).candidates
            else:
                found += preferred(self.sets_by_name(subfolder))
                found += self._pipeline_components(subfolder)
        return found

    def _latest_save(self, subfolder: str) -> str | None:
        """Return the subfolder that a `latest` file of DeepSpeed's points to."""
        if rank_names.LATEST not in self.names(subfolder):
            return None
        tag = rank_names.latest_tag(self.folder, subfolder)
        if tag is None:
            return None
        # Any file may be called so. It counts even if its save is gone, lest another be taken.
        save = f"{subfolder}{tag}/"
        saves = [save, *self.children(subfolder)[: self._most_listings()]]
        names = (name for each in saves for name in self.visible_names(each))
        is_deepspeed = any(rank_names.layout_of(name) == "zero" for name in names)
        return save if is_deepspeed or not self.folder.listable else None

    def _search_save(self, save: str, variant: str | None) -> Search:
        sets = self.sets_by_name(save)
        if not (variant or preferred(sets)):
            # Opening this says that the save is gone.
            return Search([WeightSet(save, "ranks", "torch", entries=(), files=())], save)
        return Search(preferred(sets, variant), save)

    def _pipeline_components(self, subfolder: str) -> list[WeightSet]:
        """Return the models in a diffusers pipeline's subfolders, if the subfolder is one."""
        if MODEL_INDEX not in self.names(subfolder):
            return []
        children = self.children(subfolder)[: self._most_listings()]
        return [weights for child in children for weights in preferred(self.sets_by_name(child))]

    def _loose_sets(self, subfolders: Sequence[str]) -> list[WeightSet]:
        """Return the loose weights in these subfolders, under whatever names."""
        named = []
        for subfolder in subfolders:
            sets = self.sets_by_name(subfolder)
            if len(sets) > 1 and any(weights.is_indexed for weights in sets):
                sets = self._sets_by_index(subfolder)
            named += [weights for weights in sets if weights.kind in ("loose", "ranks")]
        unnamed = [weights for subfolder in subfolders for weights in self.unnamed_files(subfolder)]
        if len(named) == 1 and not unnamed:
            return named
        confirmed = self._without_second_names(self._confirmed(named + unnamed))
        # A lone file that is no checkpoint is still opened, for an error that says what it is.
        return confirmed or (named if len(named) == 1 else [])

    def _confirmed(self, sets: Sequence[WeightSet]) -> list[WeightSet]:
        """Return the sets less those that are another's files or, by their content, no weights."""
        claimed: set[str] = set()
        for weights in sets:
            if weights.is_indexed:
                shards = self._shards_of(weights.subfolder + weights.entries[0])
                claimed.update(weights.subfolder + shard for shard in shards)
        sets = [
            weights
            for weights in sets
            if weights.kind != "loose" or weights.is_indexed or claimed.isdisjoint(weights.paths)
        ]
        sets = self.sniff(sets, self._most_sniffed(), _may_be_checkpoint)
        return self._join_saved_offsets(sets)

    def _most_sniffed(self) -> int | None:
        return None if self.folder.is_archive else _MOST_SNIFFED

    def sniff(
        self,
        sets: Sequence[WeightSet],
        most: int | None,
        test: Callable[[bytes], bool] = magic.is_checkpoint,
    ) -> list[WeightSet]:
        """Return the sets less the loose ones that, by their first bytes, are no weights.

        Args:
            most: How many files to read, those with a suffix of weights first. Of the rest, only
                those with such a suffix are kept.
            test: Decides for a file with such a suffix. Any other must start as a checkpoint does.
        """

        def is_weights(path: str) -> bool:
            if is_index(path):
                return b'"weight_map"' in head_of(self.folder, path, _LONGEST_CONFIG)
            head = head_of(self.folder, path, magic.SNIFF_BYTES)
            if weight_names.has_weights_suffix(path):
                return test(head)
            return magic.is_checkpoint(head)

        loose = [weights.paths[0] for weights in sets if weights.kind == "loose"]
        doubtful = [path for path in loose if not weight_names.is_surely_weights(path)]
        verdicts = {path: weight_names.has_weights_suffix(path) for path in doubtful}
        read = sorted(verdicts, key=lambda path: not verdicts[path])[:most]
        verdicts.update(zip(read, self.folder.each(is_weights, read), strict=True))
        return [each for each in sets if each.kind != "loose" or verdicts.get(each.paths[0], True)]

    def _without_second_names(self, sets: Sequence[WeightSet]) -> list[WeightSet]:
        """Return the sets less the loose files that are only links to earlier ones."""
        firsts: dict[object, WeightSet] = {}
        for weights in sets:
            is_file = weights.kind == "loose" and len(weights.files) == 1
            identity = self.folder.identity(weights.paths[0]) if is_file else weights
            firsts.setdefault(identity, weights)
        return list(firsts.values())

    def _join_saved_offsets(self, sets: Sequence[WeightSet]) -> list[WeightSet]:
        """Make one set of a subfolder's loose safetensors files, if they are pieces of tensors."""
        by_subfolder = defaultdict(list)
        for weights in sets:
            if weights.kind == "loose" and weights.entries[0].endswith(SAFETENSORS):
                by_subfolder[weights.subfolder].append(weights)

        joined: dict[WeightSet, WeightSet] = {}
        for subfolder, group in by_subfolder.items():
            files = tuple(name for weights in group for name in weights.files)
            paths = [subfolder + name for name in files[:_MOST_SNIFFED]]
            if len(group) > 1 and any(self.folder.each(self._has_saved_offsets, paths)):
                whole = WeightSet(subfolder, "distributed", "safetensors", files, files)
                joined.update(dict.fromkeys(group, whole))
        return list(dict.fromkeys(joined.get(weights, weights) for weights in sets))

    def _has_saved_offsets(self, path: str) -> bool:
        header_end = 8 + magic.safetensors_header_size(head_of(self.folder, path, 8))
        header = head_of(self.folder, path, min(header_end, _LONGEST_HEADER_SEARCHED))
        return SHARDING_INFO.encode() in header

    def _last_resort(self, subfolders: Sequence[str], top: str) -> list[WeightSet]:
        """Return a bare `data.pkl`, or else the checkpoints that are named as something else."""
        for near in ([top], self.children(top)):
            if bare := [subfolder for subfolder in near if "data.pkl" in self.names(subfolder)]:
                return [one_file(subfolder, "data.pkl", "unzipped") for subfolder in bare]
        misnamed = [
            one_file(subfolder, name)
            for subfolder in subfolders
            for name in self.visible_names(subfolder)
            if weight_names.is_other_file(name) or weight_names.is_foreign(name)
            if not weight_names.has_weights_suffix(name)
        ]
        return self.sniff(misnamed, self._most_sniffed())

    # All of them

    def sets(self) -> list[WeightSet]:
        """Return every set with its role: the nearest the top first, and then as loaders prefer."""
        sets: list[WeightSet] = []
        unzipped: list[str] = []

        def skip(subfolder: str) -> bool:
            return weight_names.is_hidden(split(subfolder)[1]) or split(subfolder)[0] in unzipped

        subfolders = []
        for subfolder, names in self.folder.walk(skip, on_error=_pass_over_if_closed):
            self._names.setdefault(subfolder, names)
            subfolders.append(subfolder)
            found = self._sets_by_index(subfolder)
            if [weights.kind for weights in found] == ["unzipped"]:
                unzipped.append(subfolder)
                sets.append(self._with_all_records(found[0]))
            else:
                sets += found + self.unnamed_files(subfolder)
        sets = self._confirmed(sets)

        search = self._search("", None)
        model = search.choice()
        if model and model.files and not any(_is_same_set(model, each) for each in sets):
            sets = [model, *(each for each in sets if each.paths != model.paths)]
        declared = tuple(path for subfolder in subfolders for path in self._declared(subfolder))
        return [_placed(weights, search, declared) for weights in sets]

    def sets_near(self, top: str) -> Iterator[WeightSet]:
        """Yield the sets under `top` as their names show them, until enough subfolders are seen."""
        pending = deque([top])
        for _ in range(self._most_listings()):
            if not pending:
                return
            subfolder = pending.popleft()
            yield from self.sets_by_name(subfolder)
            pending.extend(self.children(subfolder))

    def _with_all_records(self, weights: WeightSet) -> WeightSet:
        """Return an unzipped checkpoint with the files in its subfolders too."""
        walk = self.folder.subfolder(weights.subfolder).walk()
        files = [below + name for below, names in walk for name in names if not name.endswith("/")]
        return weights._replace(files=tuple(dict.fromkeys([*weights.entries, *files])))

    def _declared(self, subfolder: str) -> list[str]:
        """Return the subfolders that `model_index.json` or `modules.json` declares there."""
        names = self.names(subfolder)
        paths: list[object] = []
        if MODEL_INDEX in names:
            index = _read_json(self.folder, subfolder + MODEL_INDEX, _LONGEST_CONFIG)
            if isinstance(index, dict):
                paths += [name for name, value in index.items() if isinstance(value, list)]
        if MODULES in names or not self.folder.listable:
            modules = _read_json(self.folder, subfolder + MODULES, _LONGEST_CONFIG)
            if isinstance(modules, list):
                paths += [module.get("path") for module in modules if isinstance(module, dict)]
        plain = (self.folder.plain_name(path) for path in paths if isinstance(path, str))
        return [f"{subfolder}{path}/" for path in plain if path]

    def declared_beside(self, model: WeightSet, top: str = "") -> list[WeightSet]:
        """Return the weights of the other modules that are declared with a model under `top`."""
        ancestors = [top + path for path in _ancestors(model.subfolder[len(top) :])]
        declared = dict.fromkeys(path for each in ancestors for path in self._declared(each))
        others = [path for path in declared if not model.subfolder.startswith(path)]
        sets = [
            weights._replace(role="component")
            for path in others[: self._most_listings()]
            for weights in self.sets_near(path)
            if weights.role not in ("state", "export", "alternative")
        ]
        return self.sniff(sets, self._most_sniffed())


def _pass_over_if_closed(subfolder: str, error: OSError) -> None:
    """Raise the error from listing a subfolder, unless it is forbidden or has gone."""
    if not isinstance(error, PermissionError | FileNotFoundError):
        raise error


def _steps(subfolder: str) -> list[str]:
    """Return the name of each folder on the way to a subfolder, with its slash."""
    return [f"{step}/" for step in subfolder.split("/")[:-1]]


def _ancestors(subfolder: str) -> list[str]:
    """Return the top, each folder on the way to a subfolder, and the subfolder itself."""
    steps = _steps(subfolder)
    return ["".join(steps[:count]) for count in range(len(steps) + 1)]


def _is_same_set(one: WeightSet, other: WeightSet) -> bool:
    return (one.subfolder, one.kind, one.entries) == (other.subfolder, other.kind, other.entries)


def _config_could_matter(sets: Sequence[WeightSet]) -> bool:
    """Return whether a config could name other weights than the library would load without it."""
    return any(
        weights.entries[0].endswith(_CONFIGURABLE)
        for weights in sets
        if weights.entries and not (weights.kind == "library" and weights.role == "model")
    )


def _may_be_checkpoint(head: bytes) -> bool:
    """Return whether a file named as weights could be them, if only a bad copy of them."""
    if head.startswith((*magic.PICKLE_PROTOCOLS, magic.LFS_POINTER)):
        return True
    return magic.is_checkpoint(head) or magic.compression(head) in ("gzip", "bzip2", "xz")


def _placed(weights: WeightSet, search: Search, declared: tuple[str, ...]) -> WeightSet:
    """Return a set with the role that it has in the whole folder, and not just in its own."""
    model = search.choice()
    if model and _is_same_set(weights, model):
        return weights._replace(role="model")

    # The folders on the way to the model say nothing of the other sets in them.
    shared = [path for path in _ancestors(weights.subfolder) if search.home.startswith(path)]
    steps = _steps(weights.subfolder[len(shared[-1]) :])
    if any(map(weight_names.is_state_folder, steps)):
        weights = weights._replace(kind="state", role="state")

    role: Role = weights.role
    if any(map(weight_names.is_checkpoint_folder, steps)):
        role = "checkpoint"
    elif any(map(weight_names.is_step_folder, steps)):
        role = "state" if model and model.kind == "library" else "checkpoint"
    elif any(map(weight_names.is_export_folder, steps)):
        role = "export"
    elif any(map(weight_names.is_fsdp_copy, steps)):
        role = "alternative"
    elif role == "model" and weights.subfolder.startswith(declared):
        role = "component"
    elif role == "model":
        role = "adapter" if weights.stem and weights.stem.is_adapter else "other"
    return weights._replace(role=role)


def _undecided(search: Search) -> CheckpointError:
    """Return the error that lists the sets among which the caller must choose."""
    candidates = search.candidates
    megatron = [each for each in candidates if rank_names.MEGATRON.search(each.subfolder)]
    if len({weights.subfolder for weights in megatron}) > 1:
        return UnsupportedError(
            "it is a Megatron checkpoint, whose ranks only the model's code can join; with "
            f"member=, open one rank's part: {listing(each.member for each in megatron)}"
        )
    if search.partial:
        members = dict.fromkeys(each.subfolder or each.member for each in candidates)
        return NotACheckpointError(
            "not a checkpoint: its weights are in subfolders; with member=, open one of "
            + listing(members)
        )
    keywords = "variant= or member=" if variants_of(candidates) else "member="
    advice = f"choose one with {keywords}: {listing(each.member for each in candidates)}"
    pattern = re.sub("[0-9]+", "*", candidates[0].member, count=1)
    ranks = {pattern.replace("*", str(rank)) for rank in range(len(candidates))}
    if ranks == {weights.member for weights in candidates}:
        advice += f". If they are the ranks of one save, pass member={quote(pattern)}"
    return CheckpointError(f"it holds {len(candidates)} checkpoints, so it is ambiguous; {advice}")


def head_of(folder: Folder, name: str, length: int) -> bytes:
    """Return a file's first bytes, or none if it is absent, damaged or may not be read."""
    try:
        return folder.head(name, length)
    except (OSError, CheckpointError) as error:
        # Then the file may be sound, and the choice must not depend on the network or a limit.
        is_passing = isinstance(error, ConnectionError | TimeoutError | LimitError)
        if is_passing or getattr(error, "errno", None) in _SYSTEM_FAILURES:
            raise
        return b""


def starting_as_checkpoints(folder: Folder, paths: Sequence[str]) -> list[str]:
    """Return those of these files that are there, and start as a checkpoint does."""
    heads = folder.each(lambda path: head_of(folder, path, magic.SNIFF_BYTES), paths)
    return list(compress(paths, map(magic.is_checkpoint, heads)))


def _read_json(folder: Folder, name: str, longest: int) -> Any:
    """Return a JSON file's value, or `None` if it is absent, damaged or too long."""
    try:
        return json.loads(head_of(folder, name, longest))
    except (ValueError, RecursionError):
        return None


def read_config(folder: Folder, subfolder: str = "") -> dict[str, Any]:
    """Return a subfolder's `config.json`, or nothing if it is absent or damaged."""
    config = _read_json(folder, subfolder + CONFIG, _LONGEST_CONFIG)
    return config if isinstance(config, dict) else {}


def configured_weights(folder: Folder, subfolder: str = "") -> str | None:
    """Return the file that `transformers_weights` in a subfolder's config names, if any."""
    name = read_config(folder, subfolder).get("transformers_weights")
    return name if isinstance(name, str) and name.endswith(_CONFIGURABLE) else None


def index_shards(folder: Folder, index: str) -> list[str]:
    """Return the files that an index names, relative to it. A damaged one names none."""
    content = _read_json(folder, index, _LONGEST_INDEX)
    weight_map = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(weight_map, dict):
        return []
    names = dict.fromkeys(name for name in weight_map.values() if isinstance(name, str))
    try:
        return sorted(set(map(confined, names)))
    except CheckpointError:
        return []
