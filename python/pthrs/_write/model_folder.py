"""`rewrite` of a folder: its model's weights are rewritten, and its other files carried over."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from .._base.dtypes import FLOAT_TARGETS
from .._base.errors import UnsupportedError, Within, listing, printable, quote, warn
from .._base.json_text import parse_object
from .._base.limits import byte_limit
from .._base.patterns import refuse_unmatched
from .._catalogue import Catalogue, catalogue_of_set, new_context, open_catalogue
from .._checkpoint import AnySource, catalogue_of, opened
from .._dtype_policy import unmatched_dtype_patterns
from .._formats.inventory import Inventory, WeightSet
from .._formats.ranks.names import layout_of
from .._formats.resolve import Location, resolve
from .._formats.weight_names import CONFIG, MODULES, Stem, no_variant
from .._io.folders import Folder, split
from .._io.remote.urls import is_url
from .._read.context import Context
from .._read.options import OpenOptions
from .config import QUANTIZATION_FILES, Config, main_dtype, update_config
from .destination import Destination
from .flat import FileChoice, without_sharding_keys
from .options import COMPRESSED_SUFFIXES, WriteOptions
from .output import NewContent, Output, Target
from .overwrite import may_be_in, relative_path
from .pipeline import write
from .rewriting import PICKLE, EditedCheckpoint, Edits
from .sharding import KeepShards, MaxShardSize
from .source_files import SourceFiles, open_shard
from .ties import repeated_weights

# Meta's code loads one of these for each rank, so a merged model is the first.
_LLAMA_FILE = "consolidated.00.pth"


def rewrite_folder(
    source: AnySource,
    destination: Destination,
    opening: OpenOptions,
    edits: Edits,
    options: WriteOptions,
) -> list[Any] | None:
    """Rewrite a folder, or the subfolder that `member` names. Return None for any other source."""
    location: Any = source
    if (catalogue := catalogue_of(source)) is not None:
        with opened(source, opening):  # which refuses the keywords that come too late
            location = catalogue.location
        opening = catalogue.options._replace(root="auto" if catalogue.is_auto else None)
        root = catalogue.subroot if catalogue.is_auto else catalogue.root
        edits = edits._replace(root=".".join(filter(None, [root, edits.root])) or None)
    if not isinstance(location, str | os.PathLike):
        return None
    if not (is_url(location) or os.path.isdir(location) or os.path.isfile(location)):
        return None  # A pipe can be read only once.
    with closing(new_context(location, opening)) as context:
        with Within(context.label):
            resolved = resolve(context, location, opening.storage_options)
            folder = resolved.subfolder(opening.member) if opening.member else resolved.folder
        if folder is None or resolved.index is not None:
            return None
        prefix = f"{opening.member.strip('/')}/" if opening.member else resolved.top
        if prefix and not resolved.is_archive:
            location = f"{os.fsdecode(location).rstrip('/')}/{prefix}"
            prefix = ""
        plan = FolderRewrite(
            context,
            folder,
            destination,
            source=location,
            prefix=prefix,
            opening=opening,
            edits=edits,
            options=options,
        )
        return write(plan.output, destination, options, in_place=may_be_in(destination, location))


class FolderRewrite:
    """Plans what a folder becomes.

    Args:
        context: Holds the source open, if that is an archive.
        source, prefix: The folder's path or URL; or an archive's, and the folder's path in that.
    """

    def __init__(
        self,
        context: Context,
        folder: Folder,
        destination: Destination,
        *,
        source: Location,
        prefix: str,
        opening: OpenOptions,
        edits: Edits,
        options: WriteOptions,
    ) -> None:
        if not folder.listable:
            raise UnsupportedError(
                f"{context.label}: the server gives no listing, so the files beside the weights "
                "cannot be found; pthrs.convert writes the weights alone"
            )
        self._context = context
        self._label = context.label
        self._folder = folder
        self._destination = destination
        self._source = source
        self._prefix = prefix
        self._opening = opening
        self._edits = edits
        self._options = options
        self._in_place = relative_path(destination, source) == ""
        self._inventory = Inventory(folder, self._label)
        self._configs: dict[str, Config] = {}

    def output(self, sources: ExitStack) -> Output:
        """Open the weights on `sources`, and return all that is to be written."""
        with Within(self._label):
            self._files = SourceFiles(self._context, self._folder, avoiding=self._destination)
            # These can only be meant for files, which may be dropped for being unfit to open.
            paths = [each for each in self._edits.drop if "/" in each or self._files.has(each)]
            matched = self._files.drop(paths)
            patterns = tuple(each for each in self._edits.drop if each not in matched)
            self._sets = [
                weights
                for weights in self._inventory.sets()
                if not self._files.is_avoided(weights.subfolder)
            ]
            chosen = self._model_sets()
        edited = {weights: self._open(weights, patterns, sources) for weights in chosen}
        self._drop_files_and_require_matches(edited, patterns)
        edited = {weights: edited[weights] for weights in self._remaining(chosen)}

        targets = [self._target(weights, checkpoint) for weights, checkpoint in edited.items()]
        accounted = self._accounted_for(edited)
        others = [
            weights
            for weights in self._sets
            if weights.files and accounted.isdisjoint(weights.paths) and self._is_kept(weights)
        ]
        if self._edits.plain:
            plain_targets = self._plain_targets(others, accounted, sources)
            targets += plain_targets
            accounted.update(path for target in plain_targets for path in target.paths())
        self._warn_of_unchanged([each for each in others if accounted.isdisjoint(each.paths)])
        return self._with_other_files(targets, accounted)

    # Which weights

    def _model_sets(self) -> list[WeightSet]:
        """Return the sets that make up the model: no earlier checkpoint, and no trainer's state."""
        libraries = [weights for weights in self._sets if weights.kind == "library"]
        homes = {each.subfolder for each in libraries if each.role in ("model", "component")}
        chosen = [
            weights
            for weights in libraries
            if weights.role in ("model", "component", "adapter")
            or (weights.role == "variant" and (weights.subfolder in homes or not homes))
            # With no model at the top, each subfolder's is a part of what the folder holds.
            or (weights.role == "other" and (weights.subfolder in homes or not homes))
        ]
        if not chosen and all(each.role in ("checkpoint", "state") for each in self._sets):
            # A run that has not finished holds nothing but its checkpoints, so they are meant.
            chosen = [weights for weights in libraries if weights.role == "checkpoint"]
        if not chosen or any(s.role == "model" and s.kind != "library" for s in self._sets):
            model = self._inventory.choose(self._opening.variant)
            if self._files.is_avoided(model.subfolder):
                raise UnsupportedError(
                    f"its weights are in the destination; to change them there, give "
                    f"{quote(model.subfolder)} as the source too"
                )
            listed = (each for each in self._sets if each.member == model.member)
            chosen = [next(listed, model)]
        elif self._opening.variant:
            chosen = self._of_variant(chosen, self._opening.variant)
        return self._remaining(chosen)

    def _of_variant(self, sets: list[WeightSet], variant: str) -> list[WeightSet]:
        """Return what a pipeline loads when asked for a variant: that, wherever there is one."""
        having = {_home(each) for each in sets if _stem(each).variant == variant}
        if not having:
            raise no_variant(self._label, variant, [each.entries[0] for each in sets])
        return [
            weights
            for weights in sets
            if _stem(weights).variant == (variant if _home(weights) in having else None)
        ]

    def _is_kept(self, weights: WeightSet) -> bool:
        return not all(map(self._files.is_dropped, weights.paths))

    def _remaining(self, sets: Sequence[WeightSet]) -> list[WeightSet]:
        """Return the sets that `drop` has left. It may take all the files of one, or none."""
        remaining = [weights for weights in sets if not weights.files or self._is_kept(weights)]
        for weights in remaining:
            if dropped := list(filter(self._files.is_dropped, weights.paths)):
                raise ValueError(
                    f"{self._label}: drop takes {listing(dropped)}, but not the other files of "
                    f"{quote(weights.member)}"
                )
        if not remaining:
            raise ValueError(f"{self._label}: drop leaves none of its weights")
        return remaining

    def _is_beside_default(self, weights: WeightSet, among: Collection[WeightSet]) -> bool:
        """Return whether a set is a variant whose library loads other weights by default."""
        defaults = {_home(each) for each in among if each.stem and not each.stem.variant}
        return bool(_stem(weights).variant) and _home(weights) in defaults

    def _catalogue(self, weights: WeightSet, root: str | None, sources: ExitStack) -> Catalogue:
        options = self._opening._replace(
            root=root, variant=None, member=self._prefix + weights.member
        )
        if self._folder.is_archive:  # Its own context has to hold the archive's file.
            catalogue = open_catalogue(self._source, options)
        else:
            catalogue = catalogue_of_set(self._folder, weights, self._source, options)
        sources.enter_context(closing(catalogue.context))
        catalogue.label = f"{self._label.rstrip('/')}/{printable(weights.member)}"
        catalogue.context.label = catalogue.label
        return catalogue

    def _open(
        self, weights: WeightSet, drop: tuple[str, ...], sources: ExitStack
    ) -> EditedCheckpoint:
        catalogue = self._catalogue(weights, self._opening.root, sources)
        # A pattern that starts with a subfolder is for the weights there.
        read = self._options.read
        read = read._replace(patterns=_within(weights, read.patterns))
        is_chosen = _stem(weights).variant == self._opening.variant
        is_secondary = self._is_beside_default(weights, self._sets) and not is_chosen
        if is_secondary and _stem(weights).names_precision:
            read = read.with_dtype("stored")  # Its name says what its dtype is.
        edits = self._edits._replace(drop=_within(weights, drop))
        with Within(catalogue.label):
            options = self._options._replace(read=read)
            return EditedCheckpoint(catalogue, edits, options, in_place=self._in_place)

    def _drop_files_and_require_matches(
        self, edited: Mapping[WeightSet, EditedCheckpoint], drop: tuple[str, ...]
    ) -> None:
        """A pattern need match in only one checkpoint. One that matches in none tries the files."""
        dtype = self._options.read.patterns
        matched_drop: set[str] = set()
        matched_dtype: set[str] = set()
        for weights, checkpoint in edited.items():
            pairs = zip(drop, _within(weights, drop), strict=True)
            matched_drop.update(p for p, inner in pairs if inner not in checkpoint.unmatched_drops)
            read = self._options.read._replace(patterns=_within(weights, dtype))
            unmatched = unmatched_dtype_patterns(checkpoint.catalogue, read)
            pairs = zip(dtype, read.patterns, strict=True)
            matched_dtype.update(pattern for pattern, inner in pairs if inner not in unmatched)
        matched_drop |= self._files.drop([each for each in drop if each not in matched_drop])
        renames = [set(checkpoint.unmatched_renames()) for checkpoint in edited.values()]

        unmatched_by_keyword = {
            "nothing matches drop's": [each for each in drop if each not in matched_drop],
            "no tensor matches dtype's": [each for each in dtype if each not in matched_dtype],
            "no tensor matches rename's": sorted(set.intersection(*renames)),
        }
        for what, unmatched in unmatched_by_keyword.items():
            if unmatched:
                names = [name for checkpoint in edited.values() for name in checkpoint.catalogue]
                available = dict.fromkeys([*names, *self._files.paths()])
                refuse_unmatched(f"{self._label}: {what}", unmatched, available)

    # Each checkpoint's files

    def _target(self, weights: WeightSet, checkpoint: EditedCheckpoint) -> Target:
        catalogue = checkpoint.catalogue
        with Within(catalogue.label):
            if len(catalogue) and not checkpoint.has_tensors() and weights.kind == "library":
                raise ValueError(f"{catalogue.label}: drop leaves none of its tensors")
            if self._in_place and weights.kind in ("ranks", "unzipped"):
                raise UnsupportedError(
                    "ranks' files, or an unzipped checkpoint, cannot be replaced in their own "
                    "folder; write to another path"
                )
            if weights.format == "dcp" and not {*catalogue.context.files} <= {*weights.paths}:
                raise UnsupportedError(
                    "it is Megatron's, whose own loader would not read what pthrs writes; write "
                    "one .pt file, or use pthrs.convert"
                )
            # DeepSpeed's files stay where they are, and the merged model goes beside its config.
            subfolder = "" if weights.kind in ("ranks", "unzipped") else weights.subfolder
            config = self._config(subfolder)
            choice = self._file_choice(weights, checkpoint, config)
            contents = checkpoint.contents(choice)
            is_transformers = choice.stem.library == "transformers"
            if choice.format == "safetensors" and is_transformers and config.ties_embeddings:
                repeated = repeated_weights(catalogue, checkpoint.new_names, contents.dtypes())
                contents = checkpoint.contents(choice, without=repeated) if repeated else contents
            target = Target(
                contents,
                subfolder=subfolder,
                stem=choice.stem,
                mode=self._files.mode(weights.paths[0]),
                losses=partial(checkpoint.losses, contents, choice.format or "safetensors"),
            )
            checkpoint.add_notices(contents, target.plan.format)
            # A variant's dtype says nothing of the weights that load by default.
            written = self._sets if self._in_place or not self._opening.variant else ()
            if not (choice.stem.is_adapter or self._is_beside_default(weights, written)):
                asked = checkpoint.options.read.float_targets()
                update_config(config, target, dtype=main_dtype(target, among=asked))
                if catalogue.dequantized:
                    self._files.drop([subfolder + name for name in QUANTIZATION_FILES])
                if weights.configured and weights.entries[0] != target.plan.names()[-1]:
                    config.forget_weights_name()
        return target

    def _file_choice(
        self, weights: WeightSet, checkpoint: EditedCheckpoint, config: Config
    ) -> FileChoice:
        """Return a set's own format, names and shards, less what the call has asked to change."""
        table = checkpoint.catalogue.table
        saved_format = PICKLE if table.format == "pickle" else weights.format
        if table.format == "safetensors":
            saved_format = "safetensors"
        policy = self._options.policy
        if weights.kind != "library":
            file_format = self._options.format or (None if policy else saved_format)
            name = _LLAMA_FILE if layout_of(weights.files[0]) == "llama" else None
            if weights.kind == "loose" and len(weights.files) == 1:
                name = weights.files[0]
            if weights.format == "dcp" and not self._options.format:
                file_format = "dcp"
            keeps_name = file_format == saved_format and not policy
            return FileChoice(file_format, policy, single_name=name if keeps_name else None)

        saved_format = "torch" if saved_format == PICKLE else saved_format
        file_format = self._options.format or saved_format
        choice = FileChoice(file_format, policy, _stem(weights))
        if choice.is_distributed() or (type(policy) is MaxShardSize and policy.split):
            raise ValueError(
                f"{self._label}: it is a model folder, and its library would not load a "
                "distributed checkpoint; pthrs.convert writes the tensors alone as one"
            )
        if weights.configured and not weights.is_indexed and file_format == saved_format:
            choice = choice._replace(single_name=weights.entries[0])
        needs_one_file = self._loads_only_one_file(weights, file_format, config)
        if needs_one_file and policy is not None:
            size = sum(tensor.nbytes for tensor in checkpoint.catalogue.values())
            if not (type(policy) is MaxShardSize and size <= policy.size):
                warn(
                    f"{self._destination.label}: {quote(weights.member)} stays one file, since its "
                    "library would not load shards"
                )
            return choice._replace(policy=None)
        if weights.is_indexed:
            choice = choice._replace(index_template=self._index_template(weights, checkpoint))
            if policy is None and (file_format == saved_format or not needs_one_file):
                choice = self._with_same_shards(choice, weights, checkpoint)
        return choice

    def _loads_only_one_file(self, weights: WeightSet, file_format: str, config: Config) -> bool:
        library = _stem(weights).library
        # diffusers looks for an index of pickles only under use_safetensors=False.
        if library == "peft" or (library == "diffusers" and file_format == "torch"):
            return True
        parent, _ = split(weights.subfolder)
        is_module = any(self._files.has(each + MODULES) for each in (weights.subfolder, parent))
        return is_module and not config.is_of_transformers

    def _index_template(
        self, weights: WeightSet, checkpoint: EditedCheckpoint
    ) -> Mapping[str, object]:
        """Return the source's index, less what would no longer be true."""
        index = parse_object(self._files.read(weights.paths[0]), "the index")
        metadata = index.get("metadata")
        if isinstance(metadata, dict):
            catalogue = checkpoint.catalogue
            if len(checkpoint.new_names) < catalogue.table.length or catalogue.dequantized:
                metadata.pop("total_parameters", None)
            asked = checkpoint.options.read.dtype
            if "dtype" in metadata and asked in FLOAT_TARGETS:
                metadata["dtype"] = asked
        return {**index, "weight_map": {}}

    def _with_same_shards(
        self, choice: FileChoice, weights: WeightSet, checkpoint: EditedCheckpoint
    ) -> FileChoice:
        """Keep each tensor in the shard that it came from, under that shard's own metadata."""
        names = checkpoint.new_names
        tensors, slots, _ = checkpoint.catalogue.columns(list(names))
        numbers = tensors.file[slots].tolist()
        choice = choice._replace(policy=KeepShards(dict(zip(names.values(), numbers, strict=True))))
        has_text = checkpoint.catalogue.table.metadata.keys() - {"format"}
        if not has_text or self._options.metadata is not None:
            return choice
        by_number = {
            number: self._metadata_of(weights.subfolder + tensors.labels[number])
            for number in set(numbers)
            if weights.subfolder + tensors.labels[number] in weights.paths
        }
        merged = without_sharding_keys(checkpoint.catalogue.table.metadata)
        by_name = {name: by_number.get(n, merged) for name, n in zip(names, numbers, strict=True)}
        return choice._replace(shard_metadata=by_name)

    def _metadata_of(self, shard: str) -> Mapping[str, str]:
        with open_shard(self._context, self._folder, shard) as table:
            return without_sharding_keys(table.metadata)

    def _config(self, subfolder: str) -> Config:
        if subfolder not in self._configs:
            path = subfolder + CONFIG
            data = self._files.read(path) if self._files.has(path) else None
            self._configs[subfolder] = Config(path, data)
        return self._configs[subfolder]

    # The other files

    def _accounted_for(self, edited: Collection[WeightSet]) -> set[str]:
        """Return the paths of the weights that are rewritten, or that must not be copied."""
        accounted = set()
        for weights in edited:
            # DeepSpeed's files hold the optimizer too, which the merged model lacks.
            if layout_of(weights.files[0]) != "zero":
                accounted.update(weights.paths)
        if self._in_place:
            return accounted
        stems = {(weights.subfolder, weights.stem) for weights in edited if weights.stem}
        stale = []
        for weights in self._sets:
            if weights.stem and weights not in edited and self._is_kept(weights):
                if weights.role == "alternative" and (weights.subfolder, weights.stem) in stems:
                    stale += weights.paths
                elif self._opening.variant and any(weights.subfolder == each for each, _ in stems):
                    accounted.update(weights.paths)
        if stale:
            warn(f"{self._label}: left out {listing(stale)}, which its library does not load")
        return accounted.union(stale)

    def _plain_targets(
        self, sets: Sequence[WeightSet], accounted: Collection[str], sources: ExitStack
    ) -> list[Target]:
        """Return each of the folder's other pickles as plain data, under the name that it has."""
        targets = []
        read = self._options.read.with_dtype("stored")
        options = self._options._replace(format="torch", policy=None, metadata=None, read=read)
        for weights in sets:
            if weights.format == "dcp":
                raise UnsupportedError(
                    f"{self._label}: {quote(weights.member)} is a pickle that torch.distributed "
                    "cannot read as plain data; leave its folder out with drop="
                )
        for path in self._files.pickles(without=accounted):
            if path.endswith(COMPRESSED_SUFFIXES):
                raise UnsupportedError(
                    f"{self._label}: {quote(path)} is a compressed pickle, which plain cannot "
                    "write; decompress it, or leave it out with drop="
                )
            subfolder, name = split(path)
            one_file = WeightSet(subfolder, "loose", "torch", (name,), (name,))
            catalogue = self._catalogue(one_file, None, sources)
            with Within(catalogue.label):
                checkpoint = EditedCheckpoint(
                    catalogue, Edits(plain=True), options, in_place=self._in_place
                )
                is_pickle = catalogue.table.format == "pickle"
                choice = FileChoice(PICKLE if is_pickle else "torch", single_name=name)
                contents = checkpoint.contents(choice)
                mode = self._files.mode(path)
                targets.append(Target(contents, subfolder=subfolder, stem=None, mode=mode))
        return targets

    def _warn_of_unchanged(self, sets: Sequence[WeightSet]) -> None:
        """Tell of weights that the caller may have expected to change too."""
        options = self._options
        changes_weights = any(self._edits) or options.format or options.read.float_targets()
        if self._opening.variant:  # The call has asked to leave the library's other weights.
            sets = [weights for weights in sets if weights.kind != "library"]
        unchanged = [weights.member for weights in sets if weights.role == "other"]
        if changes_weights and unchanged:
            warn(
                f"{self._label}: {listing(unchanged)} will stay unchanged, since only the weights "
                "that a library loads are rewritten; rewrite those by their own paths"
            )

    def _with_other_files(self, targets: Sequence[Target], accounted: set[str]) -> Output:
        files = self._files
        new_contents = [
            NewContent(config.path, content, files.mode(config.path))
            for config in self._configs.values()
            if (content := config.edited()) is not None
        ]
        read = self._context.size or sum(
            target.contents.catalogue.context.size for target in targets
        )
        if self._in_place:
            output = Output(targets, new_contents=new_contents, dropped=files.dropped())
        else:
            with Within(self._label):
                output = files.carried_over(targets, new_contents, without=accounted)
            read += 0 if self._folder.is_archive else sum(file.size for file in output.copies)
        return output._replace(
            is_whole_model=not self._opening.variant,
            max_bytes=byte_limit(self._context.limits, read),
        )


def _stem(weights: WeightSet) -> Stem:
    return weights.stem or Stem()


def _home(weights: WeightSet) -> tuple[str, str]:
    """Return what the variants of one model share."""
    return weights.subfolder, _stem(weights).library


def _within(weights: WeightSet, patterns: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(pattern.removeprefix(weights.subfolder) for pattern in patterns)
