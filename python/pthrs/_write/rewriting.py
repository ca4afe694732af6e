"""`rewrite` of one checkpoint: its graph with the call's edits, in a format that holds it all."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

from .._base.errors import UnsupportedError, listing, quote, warn
from .._base.limits import Budget
from .._base.patterns import Rename, refuse_unmatched, renamed, unmatched_keys
from .._catalogue import Catalogue
from .._dtype_policy import for_dtype, require_dtype_matches
from .._edits.dropping import drop
from .._edits.nesting import other_values
from .._edits.renaming import rename
from .._edits.roots import at_root, some_paths
from .._formats.weight_names import is_hidden
from .._graph.nodes import Dict, Node, meaning
from .._graph.steps import entry_steps
from .._graph.walk import walk
from .._table.lossless import Lossless, lossless
from .._table.table import Path
from .config import config_for_new_weights
from .contents import Contents
from .dcp import SavedValue
from .destination import Destination
from .flat import FileChoice, FlatContents
from .losses import (
    LATER_SAVES,
    PROGRAMS,
    describe_places,
    lost_from_shards,
    lost_metadata,
    lost_records,
    require_not_one_rank,
)
from .options import ARCHIVE_SUFFIXES, COMPRESSED_SUFFIXES, PICKLE_SUFFIXES, WriteOptions
from .output import Output, Target
from .overwrite import file_choice
from .structured import GraphContents, added_records

#: What `FileChoice.format` is for a pickle that is no torch file.
PICKLE = "pickle"
# PyTorch's own flattening of a distributed checkpoint recurses, so goes no deeper than this.
_DEEPEST_ITEM = 200


class Edits(NamedTuple):
    """What `rewrite` is to change, apart from dtypes. `root` is beyond the catalogue's own."""

    root: str | None = None
    drop: tuple[str, ...] = ()
    rename: Rename | None = None
    plain: bool = False


class EditedCheckpoint:
    """An open checkpoint with edits made to its graph. None of its storages has been read.

    Args:
        in_place: The output may replace the source.

    Attributes:
        catalogue: The source's tensors under the root.
        unmatched_drops: The patterns of `drop` that match nothing here.
    """

    def __init__(
        self, catalogue: Catalogue, edits: Edits, options: WriteOptions, *, in_place: bool
    ) -> None:
        table = catalogue.table
        if table.format in PROGRAMS:
            raise UnsupportedError(
                f"it is a program ({table.format}), whose code pthrs cannot write; "
                "pthrs.convert writes its tensors"
            )
        if table.skip_data:
            raise UnsupportedError("it was saved under skip_data, so its tensors have no values")
        self._edits = edits
        self.options = options
        self._in_place = in_place
        self._opened = for_dtype(catalogue, options.read, keep_structure=True)
        self.catalogue = self._opened
        self._names: Mapping[str, int] = {}
        # A root may hold values and no tensor.
        with suppress(KeyError):
            self.catalogue = self._opened.under(edits.root) if edits.root else self._opened
            names = self.catalogue.names()
            self._names = dict(
                zip(names, self.catalogue.columns(names).slots.tolist(), strict=True)
            )
        self._all_names = self._names
        self._dropped_graph: Lossless | None = None
        self.unmatched_drops: list[str] = []
        if edits.drop:
            parsing = self.catalogue.context.parsing()
            dropped = drop(self._rooted, edits.drop, self._names, parsing, auto=catalogue.is_auto)
            self._dropped_graph = dropped.graph
            self._names = dropped.names
            self.unmatched_drops = dropped.unmatched

    @cached_property
    def _rooted(self) -> Lossless:
        """The graph from the root, with nothing dropped."""
        opened = self._opened
        edits = self._edits
        graph = at_root(
            lossless(opened.table),
            opened.root,
            label=opened.label,
            auto=opened.is_auto,
            wrappers=opened.wrappers,
        )
        return at_root(graph, edits.root, label=opened.label) if edits.root else graph

    def paths(self) -> list[str]:
        """Return some of the paths that `drop` could have named, for a message."""
        return some_paths(self._rooted.root)

    def has_tensors(self) -> bool:
        return bool(self._names)

    def unmatched_renames(self) -> list[str]:
        return unmatched_keys(self._edits.rename, self._all_names)

    def require_matches(self) -> None:
        """Raise `KeyError` for a pattern or a key that matches nothing."""
        label = self.catalogue.label
        if self.unmatched_drops:
            refuse_unmatched(f"{label}: nothing matches drop's", self.unmatched_drops, self.paths())
        unmatched = self.unmatched_renames()
        refuse_unmatched(f"{label}: no tensor matches rename's", unmatched, self._all_names)
        require_dtype_matches(self.catalogue, self.options.read)

    @cached_property
    def new_names(self) -> dict[str, str]:
        """For each tensor that remains, its name in the source and then in the output."""
        names = list(self._names)
        return dict(zip(names, renamed(names, self._edits.rename), strict=True))

    def contents(self, choice: FileChoice, *, without: frozenset[str] = frozenset()) -> Contents:
        """Return what goes in the chosen files. A flat format leaves out the names `without`."""
        if choice.format in ("torch", PICKLE) and choice.policy is None:
            self.options.require_place_for_metadata(choice.format)
            return self._graph_contents(
                self._edited_graph(compact=True),
                file_name=choice.single_name or choice.stem.single(".bin"),
                as_pickle=choice.format == PICKLE,
            )
        require_not_one_rank(self.catalogue, list(self._names))
        names = {old: new for old, new in self.new_names.items() if old not in without}
        if choice.is_distributed() and type(meaning(self._rooted.root)) is Dict:
            graph = self._edited_graph()
            values = self._values_of(graph)
            names = _outside_of(names, values)
            return FlatContents(self.catalogue, names, choice, self.options, values, nesting=graph)
        graph = self._made_plain(self._dropped_graph or self._rooted)
        if places := other_values(graph):
            raise UnsupportedError(
                f"only one torch file can keep {describe_places(places)}; write that, leave the "
                "rest out with drop= or root=, or use pthrs.convert, which writes the tensors alone"
            )
        if graph.slot(graph.root) is None:
            self._warn_of_nesting(graph)
        elif not names:
            raise KeyError(f"{self.catalogue.label}: no tensor has a name under that root")
        return FlatContents(self.catalogue, names, choice, self.options)

    def _edited_graph(self, *, compact: bool = False) -> Lossless:
        """Return the graph with every edit. If `compact`, only what needs nodes has them."""
        opened = self._opened
        is_unedited = not (opened.root or opened.is_auto or any(self._edits))
        if compact and is_unedited and opened.table.compact:
            return Lossless(*opened.table.compact(False))
        graph = self._dropped_graph or self._rooted
        if self._edits.rename is not None:
            parsing = self.catalogue.context.parsing()
            graph = rename(graph, self.new_names, self._names, parsing, auto=self._opened.is_auto)
        return self._made_plain(graph)

    def _made_plain(self, graph: Lossless) -> Lossless:
        if not self._edits.plain:
            return graph
        from .._values.plain import plain

        # As plain values, one rank's parts would no longer say that they are.
        require_not_one_rank(self.catalogue, list(self._names))
        return plain(graph, self.catalogue.context, in_place=self._in_place)

    def _graph_contents(
        self, graph: Lossless, *, file_name: str = "", as_pickle: bool = False
    ) -> GraphContents:
        return GraphContents(
            self.catalogue,
            graph,
            self.options,
            names=self._names,
            file_name=file_name,
            as_pickle=as_pickle,
            is_plain=self._edits.plain,
            other_records=added_records(self.catalogue),
        )

    def _values_of(self, graph: Lossless) -> list[SavedValue]:
        """Return the items of a distributed checkpoint that are not tensors."""
        limit = self.catalogue.context.limits.max_objects
        budget = Budget("max_objects", limit, "the items of the distributed checkpoint")
        every_item = list(_items(graph, budget))
        if self._edits.drop:
            self._require_unshifted(graph, every_item)
        items = [(path, node) for path, node in every_item if graph.slot(node) is None]
        if not items:
            return []
        whole = self._graph_contents(graph)
        return [SavedValue(path, whole.of_value(node)) for path, node in items]

    def _require_unshifted(self, graph: Lossless, items: list[tuple[Path, Node]]) -> None:
        """Raise if `drop` has moved tensors up a list, so that they would part from its values."""
        slots = {self.new_names[name]: slot for name, slot in self._names.items()}
        for path, node in items:
            slot = graph.slot(node)
            is_in_list = any(type(step) is int for step in path)
            if slot is not None and is_in_list and slots.get(".".join(map(str, path))) != slot:
                raise UnsupportedError(
                    "drop would move the later items of a list, which a distributed checkpoint "
                    "finds by their positions; drop all of the list, or write one .pt file"
                )

    def _warn_of_nesting(self, graph: Lossless) -> None:
        steps = entry_steps(graph.root)
        nested = [step.name or "" for step in steps if graph.slot(step.value) is None]
        if nested or type(meaning(graph.root)) is not Dict:
            where = f" under {listing(nested)}" if nested else ""
            warn(
                f"{self.catalogue.label}: the nesting{where} becomes dotted names; only one torch "
                "file or a distributed checkpoint keeps it"
            )

    def without_a_place(self, contents: Contents, format: str) -> list[str]:
        """Return, in words, what the source's container holds that this format cannot."""
        lost = lost_metadata(self.catalogue, format, self.options)
        lost += lost_from_shards(self.catalogue)
        return lost + lost_records(self.catalogue) if isinstance(contents, FlatContents) else lost

    def add_notices(self, contents: Contents, format: str) -> None:
        """Have the contents warn of what stays behind in the source."""
        if lost := self.without_a_place(contents, format):
            contents.notices.append(f"the output has no place for {' and '.join(lost)}")
        if self.catalogue.table.continues:
            contents.notices.append(LATER_SAVES)

    def losses(self, contents: Contents, format: str) -> list[str]:
        """Return, in words, what the source holds that these contents do not."""
        losses = self.without_a_place(contents, format)
        if self._opened.is_auto and self._opened.root:
            losses.append(f"all that is outside {quote(self._opened.root)}, which root= can name")
        return losses


def _items(graph: Lossless, budget: Budget) -> Iterator[tuple[Path, Node]]:
    """Yield the saved object's items, as `torch.distributed.checkpoint` flattens it.

    It enters every mapping, and every list that leads through lists to a mapping or a tensor.
    """

    def list_items(node: Node) -> Sequence[Node]:
        return meaning(node) if type(meaning(node)) is list else ()

    def is_entered(node: Node) -> bool:
        inner = walk([node], list_items, budget=budget)
        return any(type(meaning(n)) is Dict or graph.slot(n) is not None for n in inner)

    pending: list[tuple[Path, Node]] = [((), graph.root)]
    while pending:
        path, node = pending.pop()
        budget.spend(1 + len(path))
        if len(path) > _DEEPEST_ITEM:
            raise UnsupportedError("it is nested too deeply for a distributed checkpoint")
        children: list[tuple[str | int, Node]]
        if type(meaning(node)) is Dict:
            children = [(step.name or "", step.value) for step in entry_steps(node)]
        elif list_items(node) and is_entered(node):
            children = list(enumerate(list_items(node)))
        else:
            yield path, node
            continue
        pending += [((*path, step), child) for step, child in reversed(children)]


def _outside_of(names: Mapping[str, str], values: Sequence[SavedValue]) -> dict[str, str]:
    """Return the names, less those of tensors that are saved within one of these values."""
    value_names = {value.name for value in values}

    def is_inside(name: str) -> bool:
        return not value_names.isdisjoint(accumulate(name.split("."), "{}.{}".format))

    return {old: new for old, new in names.items() if not is_inside(new)} if values else {**names}


def rewritten_output(
    checkpoint: EditedCheckpoint, destination: Destination, options: WriteOptions
) -> Output:
    """Return the output of `rewrite` for one checkpoint."""
    checkpoint.require_matches()
    catalogue = checkpoint.catalogue
    _require_nothing_beside(catalogue)
    file_format: str | None = options.format
    if file_format is None and options.policy is None:
        file_format = _format_like_source(catalogue, destination)
    choice = file_choice(destination, options, catalogue, file_format)
    contents = checkpoint.contents(choice)
    target = Target(contents, stem=choice.stem)
    target.losses = partial(checkpoint.losses, contents, target.plan.format)
    checkpoint.add_notices(contents, target.plan.format)
    return Output([target], new_contents=config_for_new_weights(destination, target))


def _require_nothing_beside(catalogue: Catalogue) -> None:
    """Raise if the source is an archive whose other files one checkpoint could not keep."""
    found = catalogue.opened
    if not (found and found.resolved.is_archive and found.weight_set) or catalogue.options.member:
        return
    folder = found.resolved.root
    assert folder is not None
    paths = (below + name for below, names in folder.walk() for name in names)
    read = {*found.weight_set.paths, *catalogue.context.files}
    others = [
        path
        for path in paths
        if not (path.endswith("/") or path in read or any(map(is_hidden, path.split("/"))))
        and not path.startswith("__MACOSX/")
    ]
    if others:
        raise UnsupportedError(
            f"the archive also holds {listing(others)}, which one file cannot keep; write to a "
            f"folder, or name the weights alone with member={found.weight_set.member!r}"
        )


def _format_like_source(catalogue: Catalogue, destination: Destination) -> str:
    """Return the format for a destination whose suffix names none."""
    saved_format = catalogue.table.format
    if destination.file_name is not None:
        suffix = os.path.splitext(destination.file_name)[1].lower()
        keeps_suffix = suffix == os.path.splitext(catalogue.label)[1].lower()
        # torch.save is often given a name that ends in .tar, .zip or .pkl.
        is_archive = bool(catalogue.opened and catalogue.opened.resolved.is_archive)
        if suffix in COMPRESSED_SUFFIXES or (suffix in ARCHIVE_SUFFIXES and is_archive):
            raise UnsupportedError(
                f"pthrs writes no compressed files or archives, which {suffix} would promise; "
                "write a folder or a .pt file, and pack that"
            )
        is_pickle = saved_format == "pickle" if keeps_suffix else suffix in PICKLE_SUFFIXES
        if is_pickle:
            return PICKLE
    if saved_format in ("safetensors", "huggingface"):
        return "safetensors"
    return "dcp" if saved_format == "dcp" and destination.is_folder else "torch"
