"""Sorting the files directly in one folder into sets of weights, by their names alone.

`inventory` applies this to a real folder, at every depth. Since only names count here, a writer
can also ask what a folder will hold once it has been written.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from .._io.folders import is_index
from . import weight_names
from .ranks import names as rank_names
from .saved_offsets import rank_of
from .weight_names import LIBRARIES, NUMBERED, SAFETENSORS, LibraryName, Stem

#: How a set is laid out.
#:
#: - library: a file, or an index and its shards, named as transformers, diffusers or peft do.
#: - distributed: torch.distributed.checkpoint's files, or safetensors with saved offsets.
#: - ranks: a torch file for each rank of a job.
#: - unzipped: the records of a torch ZIP.
#: - loose: a file, an index or a series of shards, under any other name.
#: - state: a trainer's optimizer, scheduler, random state or arguments.
#: - foreign: another framework's weights, which pthrs does not read.
Kind: TypeAlias = Literal[
    "library", "distributed", "ranks", "unzipped", "loose", "state", "foreign"
]
Format: TypeAlias = Literal["safetensors", "torch", "dcp", "other"]
#: What a set is to the folder's model.
#:
#: - model: the set that a load takes.
#: - component: a part that `model_index.json` or `modules.json` declares.
#: - alternative: the same weights as another set, in a form that the library tries later.
#: - variant, adapter: as the libraries use these words.
#: - checkpoint: an earlier save, as in `checkpoint-500/`.
#: - export: the model for another runtime.
#: - state: what a trainer needs to resume.
#: - other: weights of which nothing is known.
Role: TypeAlias = Literal[
    "model",
    "component",
    "alternative",
    "variant",
    "adapter",
    "checkpoint",
    "export",
    "state",
    "other",
]

#: The records of which one starts an unzipped checkpoint.
_FIRST_RECORDS = ("data.pkl", "archive_format", "serialized_state_dict.pt")
_DCP_METADATA = re.compile(r"(__\d+)?\.metadata")


class WeightSet(NamedTuple):
    """The files that make up one checkpoint in a folder."""

    #: `""`, or a path that ends in a slash. The names in `entries` and `files` are relative to it.
    subfolder: str
    kind: Kind
    format: Format
    #: What a loader starts from: one file or index, a distributed checkpoint's metadata, or every
    #: file where nothing lists them.
    entries: tuple[str, ...]
    #: All its files, entries first. Shards of its stem that no index names are among them.
    files: tuple[str, ...]
    #: If it has a library's names, the library and the variant.
    stem: Stem | None = None
    #: Whether `transformers_weights` in `config.json` names it.
    configured: bool = False
    role: Role = "other"

    @property
    def paths(self) -> list[str]:
        """Its files' names from the top of the folder."""
        return [self.subfolder + file for file in self.files]

    @property
    def member(self) -> str:
        """What `member=` takes to open it: a file's path, or a pattern for several."""
        names = self.entries or self.files
        if not names:
            return self.subfolder
        if len(names) == 1 or self.format == "dcp":
            return self.subfolder + names[0]
        prefix = _common_start(names).rstrip("0123456789")
        suffix = _common_start([name[len(prefix) :][::-1] for name in names])[::-1]
        return f"{self.subfolder}{prefix}*{suffix}"

    @property
    def is_named(self) -> bool:
        """Whether its names show it to be a model. A loose `.pt` file may be anything."""
        if self.kind == "ranks":
            return bool(rank_names.model_set(self.entries))
        return self.kind in ("library", "distributed", "unzipped")

    @property
    def is_indexed(self) -> bool:
        return len(self.entries) == 1 and is_index(self.entries[0])


def _common_start(texts: Sequence[str]) -> str:
    return os.path.commonprefix(list(texts))  # noqa: RUF071 - these are names, not paths


def one_file(subfolder: str, name: str, kind: Kind = "loose") -> WeightSet:
    """Return the set that is a single file, or an index whose shards are not known."""
    file_format = "other" if kind == "foreign" else _format_of(name)
    return WeightSet(subfolder, kind, file_format, entries=(name,), files=(name,))


def _format_of(name: str) -> Format:
    return "safetensors" if SAFETENSORS in name else "torch"


def sets_in(
    names: Sequence[str],
    configured: str | None = None,
    shards: Mapping[str, Sequence[str]] | None = None,
    subfolder: str = "",
) -> list[WeightSet]:
    """Return the sets among the names directly in a folder, those that a loader prefers first.

    Args:
        names: The folder's files, and its subfolders with their slashes.
        configured: What `transformers_weights` in its `config.json` says.
        shards: For each index that has been read, the files that it names.
        subfolder: Where the folder is in a larger one.
    """
    return _with_roles(_Sorter(subfolder, names, shards or {}).sort(configured))


class _Sorter:
    """Deals out a folder's files to sets, each step taking from what the earlier ones left."""

    def __init__(
        self, subfolder: str, names: Sequence[str], shards: Mapping[str, Sequence[str]]
    ) -> None:
        self._subfolder = subfolder
        self._names = set(names)
        self._shards = shards
        files = filter(_could_be_weights, names)
        self._unsorted = dict.fromkeys(sorted(files))

    def sort(self, configured: str | None) -> list[WeightSet]:
        self._drop_indexed_shards()
        models = [*self._configured(configured), *self._libraries(), *self._distributed()]
        models += self._unzipped(alone=not models)
        if not self._unsorted:
            return models
        state = self._single_files(weight_names.is_state_file, "state")
        foreign = self._single_files(weight_names.is_foreign, "foreign")
        ranks = self._ranks()
        return [*models, *self._saved_offsets(), *ranks, *self._loose(), *state, *foreign]

    def _take(self, test: Callable[[str], object]) -> tuple[str, ...]:
        """Remove the files that pass a test from those still to be sorted, and return them."""
        taken = tuple(filter(test, self._unsorted))
        self._discard(taken)
        return taken

    def _discard(self, names: Iterable[str]) -> None:
        for name in names:
            self._unsorted.pop(name, None)

    def _drop_indexed_shards(self) -> None:
        """A shard belongs to its index, and starts no set unless a library would start from it."""
        for shards in self._shards.values():
            self._discard(name for name in shards if not (is_index(name) or _is_entry_point(name)))

    def _starting_from(self, entry: str, kind: Kind, strays: Sequence[str] = ()) -> WeightSet:
        """Return the set of a file, or of an index with those of its shards that are there."""
        # A shard in a subfolder is not among the names, so it is taken on trust.
        listed = self._shards.get(entry, ())
        shards = [name for name in listed if name in self._names or "/" in name]
        files = tuple(dict.fromkeys([entry, *shards, *strays]))
        return one_file(self._subfolder, entry, kind)._replace(files=files)

    def _configured(self, name: str | None) -> list[WeightSet]:
        if name is None or name not in self._unsorted:
            return []
        self._discard([name])
        form = weight_names.parse_name(name)
        strays: Sequence[str] = ()
        if form and is_index(name):
            strays = self._take(lambda other: _is_shard_of(other, form))
        weights = self._starting_from(name, "library", strays)
        return [weights._replace(stem=Stem(), configured=True)]

    def _libraries(self) -> list[WeightSet]:
        """Return the sets under the libraries' names: default before variants, then as tried."""
        shards: defaultdict[LibraryName, list[str]] = defaultdict(list)
        entries: defaultdict[LibraryName, list[str]] = defaultdict(list)
        for name in self._unsorted:
            if form := weight_names.parse_name(name):
                if NUMBERED.search(name):
                    shards[form].append(name)
                elif name in form.stem.entry_points():
                    entries[form].append(name)

        found = []
        for form, names in entries.items():
            owner = next(filter(is_index, names), names[0])
            for name in names:
                strays = shards.pop(form, []) if name == owner else []
                found.append(self._starting_from(name, "library", strays)._replace(stem=form.stem))
        for weights in found:
            self._discard(weights.files)

        # Shards without their index are still the library's model, and opening them says what is
        # missing. But an index of another name may be theirs.
        bare_index = any(each.is_indexed and len(each.files) == 1 for each in found)
        if shards and not (bare_index or self._has_loose_index()):
            for form, names in shards.items():
                self._discard(names)
                found.append(self._group("library", names)._replace(stem=form.stem))
        return sorted(found, key=_library_order)

    def _has_loose_index(self) -> bool:
        indexes = filter(is_index, self._unsorted)
        return any(not weight_names.is_foreign(name) for name in indexes)

    def _group(self, kind: Kind, names: Sequence[str]) -> WeightSet:
        """Return the set of files that nothing lists."""
        files = tuple(names)
        return WeightSet(self._subfolder, kind, _format_of(files[0]), entries=files, files=files)

    def _distributed(self) -> list[WeightSet]:
        metadata = self._take(_DCP_METADATA.fullmatch)
        data = self._take(lambda name: name.endswith(".distcp"))
        if not (metadata or data):
            return []
        return [WeightSet(self._subfolder, "distributed", "dcp", metadata, metadata + data)]

    def _unzipped(self, *, alone: bool) -> list[WeightSet]:
        """Return the unzipped checkpoint. If it is `alone`, all the files are its records."""
        if not _is_unzipped(self._names):
            return []
        entries = self._take(_FIRST_RECORDS.__contains__)
        records = self._take(lambda name: alone or name in ("version", "byteorder"))
        return [WeightSet(self._subfolder, "unzipped", "torch", entries[:1], entries + records)]

    def _single_files(self, test: Callable[[str], bool], kind: Kind) -> list[WeightSet]:
        return [self._starting_from(name, kind) for name in self._take(test)]

    def _ranks(self) -> list[WeightSet]:
        candidates = [name for name in self._unsorted if name.endswith((".pt", ".pth"))]
        found = []
        for files in rank_names.sets(candidates).values():
            is_state = rank_names.is_state(files[0])
            # The one file of a job with one rank needs no merging.
            if is_state or len(files) > 1 or rank_names.model_set(files):
                self._discard(files)
                found.append(self._group("state" if is_state else "ranks", files))
        return found

    def _saved_offsets(self) -> list[WeightSet]:
        """Return the shards that are named by rank. As in torch, other safetensors join them."""
        if self._has_loose_index() or all(rank_of(name) is None for name in self._unsorted):
            return []
        return [self._group("distributed", self._take(lambda name: name.endswith(SAFETENSORS)))]

    def _loose(self) -> list[WeightSet]:
        names = self._take(weight_names.has_weights_suffix)
        found = [self._starting_from(name, "loose") for name in names if not NUMBERED.search(name)]
        for shards in weight_names.series_in(names).values():
            files = list(shards.values())
            found.append(self._group("loose", files)._replace(stem=Stem.of(files[:1])))
        return sorted(found, key=lambda weights: weights.entries)


def _could_be_weights(name: str) -> bool:
    if name.endswith("/") or weight_names.is_hidden(name):
        return False
    return not weight_names.is_other_file(name)


def _is_entry_point(name: str) -> bool:
    form = weight_names.parse_name(name)
    return form is not None and name in form.stem.entry_points()


def _is_shard_of(name: str, form: LibraryName) -> bool:
    return NUMBERED.search(name) is not None and weight_names.parse_name(name) == form


def _is_unzipped(names: Collection[str]) -> bool:
    """Any pickle may be called `data.pkl`, so that one takes another of torch's records too."""
    if "data.pkl" in names and any(name in names for name in ("version", "byteorder", ".data/")):
        return True
    return "archive_format" in names or "serialized_state_dict.pt" in names


def _library_order(weights: WeightSet) -> tuple[str, int, int]:
    assert weights.stem is not None
    tried = weights.stem.entry_points()
    entry = weights.entries[0]
    position = tried.index(entry) if entry in tried else len(tried)
    return weights.stem.variant or "", list(LIBRARIES).index(weights.stem.library), position


def preferred(sets: Sequence[WeightSet], variant: str | None = None) -> list[WeightSet]:
    """Return what a load would take among one folder's sets: one, none, or several rivals."""
    loose = [each for each in sets if each.kind in ("loose", "ranks") and not each.is_named]
    if variant is not None:
        return _first_of_each_library(sets, variant) or with_variant(sets, variant)

    if configured := [each for each in sets if each.configured]:
        return configured
    if libraries := _first_of_each_library(sets, None):
        return libraries
    for weights in sets:
        if weights.format == "dcp" or weights.kind == "unzipped":
            return [weights]

    named = [each for each in sets if each.is_named and each.kind != "library"]
    # No variant comes before another, nor before other weights: `model.vae.safetensors` must not
    # pass for the `model.ckpt` beside it.
    if variants := variants_of(sets):
        firsts = [each for name in variants for each in _first_of_each_library(sets, name)]
        return firsts + named + [each for each in loose if each.role != "alternative"]
    return named or loose


def with_variant(sets: Iterable[WeightSet], variant: str) -> list[WeightSet]:
    """Return the sets of any name that have a variant's tag, such as `lora.fp16.safetensors`."""
    tagged = (each for each in sets if each.kind in ("library", "loose"))
    return [each for each in tagged if weight_names.has_variant(each.entries[0], variant)]


def variants_of(sets: Iterable[WeightSet]) -> list[str]:
    """Return the variants that the libraries could load from among these sets."""
    stems = (each.stem for each in sets if each.kind == "library")
    return sorted({stem.variant for stem in stems if stem and stem.variant})


def _first_of_each_library(sets: Sequence[WeightSet], variant: str | None) -> list[WeightSet]:
    firsts: dict[Stem, WeightSet] = {}
    for weights in sets:
        is_usual = weights.kind == "library" and not weights.configured
        if is_usual and weights.stem and weights.stem.variant == variant:
            firsts.setdefault(weights.stem, weights)
    # An adapter is applied to the model beside it.
    models = [weights for stem, weights in firsts.items() if not stem.is_adapter]
    return models or list(firsts.values())


def _with_roles(sets: list[WeightSet]) -> list[WeightSet]:
    """Give each set the role that it has within its own folder."""
    has_model = any(each.is_named for each in sets)
    seen_stems: set[Stem | None] = set()
    result = []
    for weights in sets:
        role: Role = "other"
        if weights.kind == "state":
            role = "state"
        elif weights.kind == "foreign":
            role = "export"
        elif weights.stem is None:
            if has_model and weight_names.is_fsdp_copy(weights.files[0]):
                role = "alternative"
        elif weights.stem in seen_stems:
            role = "alternative"
        elif weights.stem.variant:
            role = "variant"
        elif weights.stem.is_adapter:
            role = "adapter"
        # Weights that a config names in place of the library's own may be any others.
        seen_stems.add(Stem.of(weights.entries[:1]))
        result.append(weights._replace(role=role))

    chosen = preferred(result)
    return [each._replace(role="model") if [each] == chosen else each for each in result]
