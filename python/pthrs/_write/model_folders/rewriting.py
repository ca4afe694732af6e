"""A model folder from end to end: every part is planned, then staged, and only then published."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from typing import Any

from ..._base.dtypes import FLOAT_TARGETS
from ..._base.errors import UnsupportedError, Within, listing, missing, quote, warn
from ..._base.limits import byte_limit, exceeded
from ..._base.progress import Progress
from ..._checkpoint import Checkpoint, new_context, opening
from ..._io.folders import is_index
from ..._io.remote.urls import is_url
from ..._read.context import Context
from ..._read.options import flag
from ..files import write_bytes
from ..job import Changes
from ..naming import is_hidden
from ..output import suffix_format
from ..policies import MaxShardSize
from . import config, copying, weights
from .config import Config
from .destination import Destination
from .parts import Part
from .tree import Tree, parent_of, tree_of
from .weights import Weights


def rewrite_folder(arguments: Mapping[str, Any], changes: Changes) -> list[Path] | None:
    """`rewrite` with these arguments, if they are from a model folder to a folder."""
    source, destination, member = (arguments[key] for key in ("source", "destination", "member"))
    # Arguments of the wrong kind get the errors that they do with any source.
    if not (isinstance(member, str | None) and isinstance(destination, str | os.PathLike)):
        return None
    path = os.fsdecode(destination)
    is_folder = arguments["policy"] is not None or path.endswith(("/", os.sep))
    is_file = os.path.isfile(path) or suffix_format(path)
    if not path or is_url(destination) or (is_file and not is_folder):
        return None
    if arguments["format"] is None:
        arguments = {**arguments, "format": suffix_format(path)}
    with closing(new_context(source, arguments["limits"], arguments["backend"])) as context:
        with Within(context.label):
            tree = tree_of(context, source, arguments["storage_options"], member or "", path)
            folder = tree and _Folder(context, tree, arguments, changes)
        return folder.rewrite(path) if folder and folder.weights else None


class _Folder:
    def __init__(
        self, context: Context, tree: Tree, arguments: Mapping[str, Any], changes: Changes
    ) -> None:
        self._context, self._tree, self._arguments = context, tree, arguments
        self._config = cache(self._read_config)
        self._found = weights.find(tree, self._config)
        self._dropped, values = tree.drop(changes.drop) if self._found else ([], [])
        self._changes = changes._replace(drop=tuple(values))
        if self._dropped:
            self._found = weights.find(tree, self._config)
            if not self._found:
                raise ValueError(f"{context.label}: drop leaves none of its weights")
        #: Those to rewrite. It has none if it is not a model folder.
        self.weights = self._found
        if self.weights and (variant := arguments["variant"]):
            self.weights = weights.of_variant(context.label, self._found, variant)
        self._secondary = weights.beside_default(self.weights)

    def _read_config(self, below: str) -> Config:
        there, path = config.NAME in self._tree.files[below], below + config.NAME
        return Config(path, copying.content(self._context, self._tree, path) if there else None)

    def rewrite(self, path: str) -> list[Path]:
        tree, arguments = self._tree, self._arguments
        self._check_format()
        destination = Destination(path, flag("overwrite", arguments["overwrite"]), tree.path)
        with ExitStack() as stack:
            with ExitStack() as reading:
                parts = [self._open(each, reading) for each in self.weights]
                self._require_matches(parts)
                staging = destination.stage(stack)
                for below in list(tree.files)[1:]:
                    os.mkdir(os.path.join(staging, below))
                edited = self._plan(parts, staging, path, destination.in_place)
                others = self._others(parts)
                kept = [] if destination.in_place else [*others, *tree.links]
                new = list(dict.fromkeys([*kept, *edited]))
                destination.check(tree.files, [part.staged() for part in parts], new)
                self._warn(parts, others, destination)
                self._write(parts, new, edited, staging, stack)
            # The sources are closed by now: Windows would not let them be replaced otherwise.
            staged = [part.staged() for part in parts]
            destination.publish(tree.files, staged, new, self._dropped)
        written = [*(name for each in staged for name in each.paths()), *new]
        return [Path(path, name) for name in written if name not in tree.links]

    def _check_format(self) -> None:
        format, policy = self._arguments["format"], self._arguments["policy"]
        if format == "dcp" or (type(policy) is MaxShardSize and policy.split):
            raise ValueError(
                f"{self._context.label}: it is a model folder, and its library would not load a "
                "distributed checkpoint; pthrs.convert writes the tensors alone as one"
            )

    def _open(self, weights: Weights, reading: ExitStack) -> Part:
        tree, source, changes = self._tree, self._arguments["source"], self._changes
        keywords = opening(self._arguments)
        keywords.update(variant=None, member=tree.top + weights.path)
        if tree.path is not None:
            source, keywords["member"] = os.path.join(tree.given, weights.path), None
        checkpoint = reading.enter_context(Checkpoint(source, **keywords))
        options = changes.options
        if weights.names_precision and weights.path in self._secondary:
            options = options.with_dtype("stored")
        elif options.dtype in FLOAT_TARGETS and self._config(weights.below).is_quantized:
            raise UnsupportedError(
                f"{checkpoint.source}: its config says that it is quantized, and one dtype for all "
                "would spoil its scales; give dtype patterns that name the tensors to convert"
            )
        return Part(weights, checkpoint, changes._replace(options=options))

    def _require_matches(self, parts: Sequence[Part]) -> None:
        """A pattern need match in only one of the folder's checkpoints."""
        label, changes = self._context.label, self._changes
        dropping = [set(part.job._dropped.unmatched) for part in parts]
        wrong = [path for path in changes.drop if all(path in each for each in dropping)]
        idle = [p for p in changes.options.patterns if not any(part.matches(p) for part in parts)]
        if not (wrong or idle):
            return
        names = dict.fromkeys(name for part in parts for name in part.checkpoint)
        if wrong:
            what = f"{label}: nothing matches drop's {' or '.join(map(quote, wrong))}"
            raise missing(what, wrong, [*names, *self._tree.paths()])
        what = f"{label}: no tensor matches dtype's {' or '.join(map(quote, idle))}"
        warn(missing(what, idle, names).args[0])

    def _plan(
        self, parts: Sequence[Part], staging: str, label: str, in_place: bool
    ) -> dict[str, bytes]:
        """Lay out the weights, and give the configs that have to change with them."""
        tree, keywords = self._tree, [self._arguments[k] for k in ("format", "policy", "metadata")]
        secondary = weights.beside_default(self._found) if in_place else self._secondary
        for part in parts:
            below, settings = part.weights.below, self._config(part.weights.below)
            in_modules = any(
                "modules.json" in tree.files[each] for each in (below, parent_of(below))
            )
            if is_index(part.weights.entry):
                part.keep_notes(copying.content(self._context, tree, part.weights.path))
            part.plan(staging, label, settings, in_modules, *keywords)
            if part.weights.stem.is_adapter or part.weights.path in secondary:
                continue
            if dtype := part.main_dtype():
                settings.set_dtype(dtype)
            if settings.weights_name == part.weights.entry and (
                part.weights.path not in part.staged().paths()
            ):
                settings.forget_weights_name()
        configs = (self._config(below) for below in dict.fromkeys(w.below for w in self.weights))
        return {each.path: text for each in configs if (text := each.edited()) is not None}

    def _others(self, parts: Sequence[Part]) -> list[str]:
        """The files that are no library's weights."""
        taken = {each.below + name for each in self._found for name in each.family}
        taken.update(part.weights.below + name for part in parts for name in part.read)
        return [path for path in self._tree.paths() if path not in taken]

    def _warn(self, parts: Sequence[Part], others: list[str], destination: Destination) -> None:
        tree, label, changes = self._tree, self._context.label, self._changes
        tree.warn(label, destination.in_place)
        unread = []
        for part in parts:
            names = destination.replaced(part.staged()) if destination.in_place else part.unread()
            unread += [part.weights.below + name for name in names if name not in part.read]
        if unread := [path for path in unread if not is_hidden(os.path.basename(path))]:
            fate = "rewriting it in place deletes" if destination.in_place else "left out"
            warn(f"{label}: {fate} {listing(unread)}, which the model's library does not load")
        if destination.in_place and (roots := {p.checkpoint.root or "" for p in parts} - {""}):
            warn(
                f"{label}: rewriting it in place loses all that is outside "
                f"{listing(sorted(roots))}; to keep that, write to another path"
            )
        if not destination.in_place:
            destination.warn_of_strangers(tree.files, [part.staged() for part in parts])
        asked = (self._arguments[key] for key in ("dtype", "format", "root", "plain"))
        if (changes.drop or any(asked)) and (
            same := copying.checkpoints_among(tree, others, changes.plain)
        ):
            warn(
                f"{label}: {listing(same)} will stay unchanged, since only the weights that a "
                "library loads are rewritten; rewrite those by their own paths"
            )

    def _write(
        self,
        parts: Sequence[Part],
        new: Sequence[str],
        edited: Mapping[str, bytes],
        staging: str,
        stack: ExitStack,
    ) -> None:
        context, tree = self._context, self._tree
        copies = [path for path in new if path not in edited and path not in tree.links]
        copied = sum(map(tree.size, copies))
        total = copied + sum(part.size for part in parts)
        # Only an archive has been taken on as a whole.
        read = context.size or copied + sum(part.checkpoint._context.size for part in parts)
        if total > (limit := byte_limit(context.limits, read)):
            raise exceeded("max_bytes", limit, f"{context.label}: the files to write")
        with Progress(self._changes.options.progress, total, "Rewriting") as progress:
            for part in parts:
                part.write(stack, self._arguments["executor"], progress.partial(part.size))
                progress.advance(part.size)
                for path in part.staged().shards:
                    staged = os.path.join(staging, part.weights.below, path)
                    copying.keep_mode(tree, part.weights.path, staged)
            for path in new:
                staged = os.path.join(staging, path)
                if path in tree.links:
                    os.symlink(tree.link_text(path)[0], staged, target_is_directory=True)
                    continue
                if path in edited:
                    write_bytes(staged, edited[path])
                else:
                    with Within(context.label):
                        copying.copy(context, tree, path, staging, progress.advance)
                copying.keep_mode(tree, path, staged)
