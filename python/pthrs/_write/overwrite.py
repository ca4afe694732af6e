"""What an output replaces in its destination. This is the one place that may decide on a deletion.

`overwrite=True` replaces the output that was asked for, and no more: one file, or in a folder one
set of weights for each that is written. A call that would destroy anything else is refused.
"""

import errno
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import closing
from itertools import compress

from .._base.errors import CheckpointError, UnsupportedError, listing, quote
from .._catalogue import Catalogue, new_context
from .._checkpoint import AnySource, catalogue_of
from .._dtype_policy import is_optimizer_state
from .._edits.nesting import other_values
from .._formats.inventory import Inventory, WeightSet, index_shards, preferred, sets_in
from .._formats.opening import open_set
from .._formats.resolve import origin_of, reference
from .._formats.weight_names import CONFIG, Stem, has_weights_suffix, is_trainer_state
from .._io.folders import Folder, is_index
from .._read.options import OpenOptions
from .commit import Change
from .destination import Destination, exists_error
from .flat import FileChoice
from .options import WriteOptions
from .output import Output, Target

_ANOTHER_PATH = "write to another path"


def relative_path(destination: Destination, source: object, within: str = "") -> str | None:
    """Return the path that a source, or a name `within` it, has in the destination, if any.

    It is empty for the destination's folder itself. The source may be a `Catalogue`.
    """
    if isinstance(source, Catalogue):
        origin = source.opened.origin if source.opened else None
        location = source.location
    else:
        origin = origin_of(source)
        location = reference(source)
    if origin and origin.path is None:  # a file object with no name
        path = destination.file_name and destination.full_path(destination.file_name)
        return destination.file_name if path and origin.is_at(path) else None
    location = origin.path if origin else location
    if location is None:
        return None
    if within:
        folder = os.path.dirname(location) if is_index(location) else location.rstrip("/")
        location = f"{folder}/{within.rstrip('/')}"
    return destination.relative(location)


def _is_in_archive(catalogue: Catalogue) -> bool:
    found = catalogue.opened
    return bool(found and (found.resolved.is_archive or (found.origin and found.origin.in_archive)))


def _files_read_from(destination: Destination, catalogue: Catalogue) -> list[str]:
    """Return the source's paths in the destination. An empty one says that it is the folder."""
    files = [] if _is_in_archive(catalogue) else catalogue.context.files
    paths = (relative_path(destination, catalogue, name) for name in ("", *files))
    return [path for path in dict.fromkeys(paths) if path is not None]


def may_be_in(destination: Destination, source: AnySource) -> bool:
    """Return whether a source is the destination, or lies directly in it."""
    path = relative_path(destination, catalogue_of(source) or source)
    return path is not None and "/" not in path


def require_free_name(destination: Destination, *, allowed: bool) -> None:
    """Raise if the destination is a file that exists, and overwriting is not `allowed`."""
    name = destination.file_name
    if name and not allowed and destination.kind(name) == "file":
        raise exists_error(destination.full_path(name), "the file exists")


def file_choice(
    destination: Destination, options: WriteOptions, catalogue: Catalogue, file_format: str | None
) -> FileChoice:
    """Return how to spread one checkpoint over files. In its own folder, it keeps its stem."""
    read = _files_read_from(destination, catalogue) if destination.is_folder else []
    stem = Stem.of([path for path in read if "/" not in path]) or Stem()
    return FileChoice(
        file_format,
        options.policy,
        stem,
        single_name=destination.file_name,
        always_indexed=options.policy is not None and not stem.is_adapter,
    )


class Overwrite:
    """Works out the change that an output makes, from what is in the destination at the time.

    Making one refuses a call that would lose something. `change` is asked again at the commit.
    """

    def __init__(self, destination: Destination, output: Output, *, allowed: bool) -> None:
        self._destination = destination
        self._output = output
        self._allowed = allowed
        self._read = {
            target: _files_read_from(destination, target.contents.catalogue)
            for target in output.targets
        }
        # Known by the time that the sources are closed.
        self._is_state: dict[Target, bool] = {}
        self._is_bare_model: dict[Target, bool] = {}
        self.expected = self._decide()
        replaced_sources = [
            target for target, read in self._read.items() if set(read) & {*self.expected.removed}
        ]
        for target in replaced_sources:
            self._require_nothing_lost(target)
            self._require_as_opened(target)
        # In place, everything that goes must still be what it was when the source was read.
        watched = self.expected.removed if replaced_sources else ()
        self._stamps = {path: destination.stamp(path) for path in watched}

    def change(self) -> Change:
        """Return the change to make now. Raise if the source that it replaces has changed."""
        for path, stamp in self._stamps.items():
            if self._destination.stamp(path) != stamp:
                raise self._changed_error(path)
        change = self._decide()
        if self._stamps and (new := set(change.removed) - self._stamps.keys()):
            raise self._changed_error(min(new))
        return change

    # The source's own files

    def _require_nothing_lost(self, target: Target) -> None:
        catalogue = target.contents.catalogue
        losses = target.losses()
        if catalogue.table.continues:
            losses.append("the saves after the first")
        if _is_in_archive(catalogue):
            losses.append("the archive that it is in")
        elif len(catalogue.context.files) > 1 and not self._destination.is_folder:
            losses.append("the checkpoint that this file is one part of")
        if losses:
            raise UnsupportedError(
                f"{catalogue.label}: writing it in place would lose {' and '.join(losses)}; "
                f"{_ANOTHER_PATH}"
            )

    def _require_as_opened(self, target: Target) -> None:
        """Raise if a newer file has taken the name of one that the source was opened from."""
        catalogue = target.contents.catalogue
        versions = set(catalogue.context.versions())
        if catalogue.location is None:
            return  # A file object has no version, and was matched to the path by identity.
        for path in self._read[target]:
            stamp = self._destination.stamp(path)
            if stamp and stamp[:2] not in versions and not is_index(path):
                raise self._changed_error(path)

    def _changed_error(self, path: str) -> OSError:
        advice = "it changed while it was being rewritten, so it is left as it is; call again"
        return OSError(errno.EBUSY, advice, str(self._destination.full_path(path)))

    # Deciding

    def _decide(self) -> Change:
        output = self._output
        destination = self._destination
        folder = destination.folder() if destination.is_folder else None
        removed = list(output.dropped)
        entries: list[str] = []
        shadowed: set[str] = set()
        predecessors: dict[str, str] = {}
        by_subfolder = defaultdict(list)
        for target in output.targets:
            by_subfolder[target.subfolder].append(target)
        for subfolder, targets in by_subfolder.items():
            if folder and (not subfolder or destination.kind(subfolder[:-1]) == "folder"):
                read = {path for target in targets for path in self._read[target]}
                place = _Place(folder, subfolder, without=output.dropped, read=read)
                entries += place.entries()
                for target, replaced in self._replaced_sets(place, targets).items():
                    paths = [path for each in replaced for path in each.paths]
                    removed += paths
                    loaded_paths = replaced[0].paths if replaced else ()
                    shadowed.update(set(paths).difference(loaded_paths))
                    predecessors |= dict.fromkeys(target.paths(), paths[0]) if paths else {}
            entries += [target.paths()[-1] for target in targets]

        beside = [*output.other_paths(), *(link.path for link in output.links)]
        added = [*beside, *(path for target in output.targets for path in target.paths())]
        if folder or not destination.is_folder:
            self._require_folders(added)
            removed += [path for path in added if self._is_taken(path)]
        empty_folders = [
            each.path for each in output.subfolders if not (folder and destination.kind(each.path))
        ]
        first = output.targets[0]
        is_one_set = len(output.targets) == 1 and not first.subfolder
        return Change(
            added=[*filter(None, empty_folders), *added],
            removed=list(dict.fromkeys(removed)),
            entries=entries,
            shadowed=shadowed,
            predecessors=predecessors,
            weights_only=is_one_set and not (beside or output.dropped or any(empty_folders)),
            interim_index=first.plan.shard_index.content if first.plan.shard_index else None,
        )

    def _is_taken(self, path: str) -> bool:
        """Return whether a new file replaces one. Raise if what is there may not be replaced."""
        destination = self._destination
        kind = destination.kind(path)
        if kind is None:
            return False
        shown = str(destination.full_path(path))
        is_link = any(link.path == path for link in self._output.links)
        if kind == "folder" or (kind == "folder link" and not is_link):
            advice = f"it is a folder; name a file, or add {os.sep} or pass a policy to write in it"
            raise IsADirectoryError(errno.EISDIR, advice, shown)
        if kind == "special":
            raise OSError(errno.EINVAL, "the destination is not a regular file", shown)
        if not self._allowed:
            raise exists_error(shown, "the file exists")
        if not destination.is_folder and Stem.of([path]):
            self._require_model(self._output.targets[0], replacing=path)
        return True

    def _require_folders(self, added: Sequence[str]) -> None:
        """Raise if something else is where a subfolder has to be."""
        needed = {each.path for each in self._output.subfolders if each.path}
        needed.update(path.rpartition("/")[0] for path in added if "/" in path)
        for path in sorted(needed):
            # A link may lead to a folder that other models share.
            if self._destination.kind(path) not in (None, "folder"):
                advice = "it is in the way of a folder; move it away"
                raise FileExistsError(errno.EEXIST, advice, str(self._destination.full_path(path)))

    def _replaced_sets(
        self, place: "_Place", targets: Sequence[Target]
    ) -> dict[Target, list[WeightSet]]:
        """Return the sets of one subfolder that make way for each of its targets."""
        replaced = {target: self._replaced_by(place, target) for target in targets}
        going = [each for sets in replaced.values() for each in sets]
        if going and not self._allowed:
            names = listing(name for each in going for name in each.files)
            raise exists_error(
                self._destination.full_path(place.subfolder),
                f"the folder holds a checkpoint ({names})",
            )
        new_names = [name for target in targets for name in target.plan.names()]
        staying = [each for each in place.sets if each not in going]
        for target in targets:
            if target.stem is not None:
                self._require_loaded(place, target, staying, new_names)
        is_in_place = any(self._read.values())
        if self._output.is_whole_model and not is_in_place:
            self._require_none_of([each for each in staying if each.kind == "library"], place)
        return replaced

    def _replaced_by(self, place: "_Place", target: Target) -> list[WeightSet]:
        if target.stem is None:
            return []
        read = {path.removeprefix(place.subfolder) for path in self._read[target]}
        is_default = target.stem == Stem()
        named = [s for s in place.sets if s.stem == target.stem or (s.configured and is_default)]
        distributed = [s for s in place.sets if s.kind == "distributed"]
        # A file that is only one of the folder's, such as last.ckpt, stays beside the new weights.
        candidates = place.sets if "" in self._read[target] else named + distributed
        for weight_set in candidates:
            if not read.isdisjoint(weight_set.files):
                self._require_replaceable(weight_set, read, place)
                return [weight_set]

        if target.plan.format == "dcp":
            replaced = distributed or named
        else:
            replaced = named or [s for s in distributed if is_default and place.has_weights_only(s)]
        if self._allowed and (model := next((s for s in replaced if s in named), None)):
            path = place.subfolder + model.files[0]
            self._require_model(target, replacing=path)
            # Weights with no config, in some other folder, may be this call's earlier output.
            if not self._output.is_whole_model and (place.has_config or read):
                self._require_bare_model(target, replacing=path)
        return replaced

    def _require_replaceable(self, source: WeightSet, read: set[str], place: "_Place") -> None:
        """Raise unless the new weights hold all that the source's set of files does."""
        label = self._destination.label
        if source.kind in ("ranks", "unzipped"):
            raise UnsupportedError(
                f"{label}: ranks' files, or an unzipped checkpoint, cannot be replaced in their "
                f"own folder; {_ANOTHER_PATH}"
            )
        if unread := [name for name in source.files if name not in read and not is_index(name)]:
            raise UnsupportedError(
                f"{label}: writing it in place would delete weights that were not read "
                f"({listing(place.subfolder + name for name in unread)}); move those away, or "
                f"{_ANOTHER_PATH}"
            )

    def _require_model(self, target: Target, *, replacing: str) -> None:
        """Raise if a trainer's state is about to take the place of a model."""
        catalogue = target.contents.catalogue
        if target not in self._is_state:
            names = [
                os.path.basename(path)
                for path in catalogue.context.files or [catalogue.location or ""]
            ]
            by_name = all(map(is_trainer_state, names))
            of_optimizer = is_optimizer_state(catalogue)
            self._is_state[target] = by_name or bool(len(of_optimizer) and of_optimizer.all())
        if self._is_state[target]:
            raise UnsupportedError(
                f"{catalogue.label}: it is a trainer's state, and would replace the model in "
                f"{quote(replacing)}; to change the file itself, give its path as the destination"
            )

    def _require_bare_model(self, target: Target, *, replacing: str) -> None:
        """Raise if a model is about to be replaced by a checkpoint that would not load as one."""
        contents = target.contents
        catalogue = contents.catalogue
        if catalogue.opened is None:
            return  # The caller has put these values together.
        if target not in self._is_bare_model:
            written = contents.dtypes().keys()
            state = compress(catalogue.rows, is_optimizer_state(catalogue))
            has_more = contents.has_other_values() or not written.isdisjoint(state)
            self._is_bare_model[target] = bool(written) and not has_more
        if not self._is_bare_model[target]:
            raise UnsupportedError(
                f"{catalogue.label}: it is not a model's weights alone, and would replace the "
                f"model in {quote(replacing)}; pick out its model with root=, or give a file's "
                "path as the destination"
            )

    def _require_loaded(
        self, place: "_Place", target: Target, staying: list[WeightSet], new_names: list[str]
    ) -> None:
        """Raise if weights that stay would be written over, or be read in the new ones' place."""
        assert target.stem is not None
        kept_names = [name for each in staying for name in each.files]
        config_changes = place.subfolder + CONFIG in self._output.other_paths()
        configured = None if config_changes else place.configured
        after = sets_in(sorted({*kept_names, *new_names}), configured)
        if target.stem != Stem():
            after = [each for each in after if each.stem == target.stem]
        first = preferred(after, target.stem.variant)
        shadowing = {name for each in first for name in each.entries if name not in new_names}
        in_the_way = shadowing | set(new_names)
        self._require_none_of([s for s in staying if not in_the_way.isdisjoint(s.files)], place)

    def _require_none_of(self, sets: Sequence[WeightSet], place: "_Place") -> None:
        if sets:
            names = listing(place.subfolder + each.files[0] for each in sets)
            raise UnsupportedError(
                f"{self._destination.label}: it also holds {names}, which was not read, and would "
                "be lost or be loaded in place of the new weights; move that away, or "
                f"{_ANOTHER_PATH}"
            )


class _Place:
    """The weights that are directly in one subfolder of the destination.

    Args:
        without: Paths to take for absent.
        read: Paths that the source was read from.
    """

    def __init__(
        self, folder: Folder, subfolder: str, *, without: Collection[str], read: Collection[str]
    ) -> None:
        self._folder = folder
        self.subfolder = subfolder
        names = [name for name in folder.names(subfolder) if subfolder + name not in without]

        def is_shard(name: str) -> bool:
            """An index may name any file, so its word alone must not get one deleted."""
            return subfolder + name in read or (has_weights_suffix(name) and "/" not in name)

        shards = {
            index: list(filter(is_shard, index_shards(folder, subfolder + index)))
            for index in filter(is_index, names)
        }
        self.has_config = CONFIG in names
        self.configured = Inventory(folder).configured(subfolder)
        self.sets = sets_in(names, self.configured, shards, subfolder)

    def entries(self) -> list[str]:
        """Return the paths that loaders start from, the most preferred last."""
        loadable = [each for each in self.sets if each.kind in ("library", "distributed", "loose")]
        return [self.subfolder + name for each in reversed(loadable) for name in each.entries]

    def has_weights_only(self, weight_set: WeightSet) -> bool:
        """Return whether a set is no training run's: it has no optimizer, and only tensors."""
        with closing(new_context("", OpenOptions())) as context:
            try:
                table = open_set(context, self._folder, weight_set)
                has_values = other_values(table.graph(), None, outside_root=False)
                return not (has_values or is_optimizer_state(Catalogue(context, table)).any())
            except CheckpointError:
                return False
