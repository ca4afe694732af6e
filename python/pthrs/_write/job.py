"""One checkpoint's rewrite, in steps, so that a folder's can all be planned first."""

from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from .._base.errors import UnsupportedError, listing, missing, quote, warn
from .._catalogue import Catalogue
from .._checkpoint import BaseCheckpoint
from .._graph.nodes import Dict, meaning
from .._notices import warn_of_file, warn_of_parts
from .._read.options import ReadOptions, flag, read_options
from .._selection import globbed
from .._table.lossless import Lossless, lossless
from . import losses
from .conversion import Conversion
from .dropping import dropped
from .editing import without
from .feed import Staged
from .output import Draft, Output
from .places import keyed, some_paths
from .retyping import names_by_slot, sparing_counters
from .rooting import at_root
from .sites import Survey
from .structured import Structured
from .transfer import for_writing


class Changes(NamedTuple):
    options: ReadOptions
    drop: tuple[str, ...] = ()
    plain: bool = False
    #: For a checkpoint that was opened without one. `"auto"` must be given to `open`.
    root: str | None = None


def changes_of(arguments: Mapping[str, Any]) -> Changes:
    """Those among the arguments of `rewrite`, checked."""
    drop, root = arguments["drop"], arguments["root"]
    given = () if drop is None else [drop] if isinstance(drop, str) else drop
    paths = list(given) if isinstance(given, Iterable) else [given]
    for path in paths:
        if not isinstance(path, str):
            raise TypeError(f"drop takes paths or patterns as text, not {path!r}")
    if not (root is None or isinstance(root, str)):
        raise TypeError(f"root must be a str or None, not {root!r}")
    options, plain = for_writing(read_options(**arguments)), flag("plain", arguments["plain"])
    return Changes(options, tuple(dict.fromkeys(paths)), plain, root)


class Job:
    """An open checkpoint with changes made to its graph. Only `write` reads its storages.

    Attributes:
        unmatched: The patterns of `drop` and of `dtype` that match nothing here.
    """

    def __init__(self, checkpoint: BaseCheckpoint[Any], changes: Changes) -> None:
        self._checkpoint, self._changes, self._label = checkpoint, changes, checkpoint.source
        table = checkpoint._catalogue.table
        if table.format in losses.PROGRAMS:
            raise UnsupportedError(
                f"it is a program ({table.format}), whose code pthrs cannot write; "
                "pthrs.convert writes its tensors"
            )
        if table.skip_data:
            raise UnsupportedError("it was saved under skip_data, so its tensors have no values")
        self._catalogue, self._whole = self._rooted(lossless(table))
        self._dropped = dropped(self._whole.root, changes.drop)
        self._edited = without(self._whole, self._dropped.steps)
        self._options = sparing_counters(changes.options, self._catalogue)
        patterns = changes.options.patterns
        found = globbed(self._catalogue.rows if self._catalogue else (), patterns)
        self._idle = [pattern for pattern, names in zip(patterns, found, strict=True) if not names]
        self.unmatched = [*self._dropped.unmatched, *self._idle]

    def _rooted(self, graph: Lossless) -> tuple[Catalogue | None, Lossless]:
        """The names under the root, unless there is no tensor there, and the graph from it."""
        opened, top = self._checkpoint._catalogue, graph.root
        root = opened.root or (None if self._changes.root == "auto" else self._changes.root)
        top = at_root(opened, top, root)
        catalogue = opened if opened.root or not root else None
        if catalogue is None:
            with suppress(KeyError):
                catalogue = Catalogue(opened.context, opened.table, root)
        return catalogue, replace(graph, root=top)

    def require_matches(self, unmatched: Collection[str] | None = None) -> None:
        """Raise for the patterns of `drop` that match nothing, and warn of those of `dtype`."""
        unmatched = self.unmatched if unmatched is None else unmatched
        if wrong := [path for path in self._dropped.unmatched if path in unmatched]:
            what = f"{self._label}: nothing matches drop's {' or '.join(map(quote, wrong))}"
            raise missing(what, wrong, some_paths(self._whole.root))
        if idle := [pattern for pattern in self._idle if pattern in unmatched]:
            what = f"{self._label}: no tensor matches dtype's {' or '.join(map(quote, idle))}"
            warn(missing(what, idle, self._catalogue or ()).args[0])

    @cached_property
    def _graph(self) -> Lossless:
        if not self._changes.plain:
            return self._edited
        from .._values.plain import plain

        return plain(self._edited, self._checkpoint._context)

    @cached_property
    def _structured(self) -> Structured:
        plain = self._changes.plain
        return Structured(self._checkpoint, self._catalogue, self._options, self._graph, plain)

    @cached_property
    def _names(self) -> list[str]:
        """Those of the tensors that `drop` does not name."""
        names = self._catalogue.names() if self._catalogue else []
        cover = self._dropped.patterns.cover
        return [name for name in names if not cover(name)] if self._changes.drop else names

    def dtypes(self) -> dict[str, str]:
        """The dtype that each tensor which is kept will have, by name."""
        dtypes = self._structured.dtypes()
        return {name: dtypes[name] for name in self._names if name in dtypes}

    def draft(self, output: Output, without: Collection[str] = ()) -> Draft:
        """Lay out the files. A flat output leaves out the tensors that `without` names too."""
        self._work: Structured | Conversion
        if output.is_one_torch_file:
            self._work, draft = self._structured, self._structured.draft(output)
            self._warn_of_shared()
        else:
            self._work = self._flat(output, without)
            draft = self._work.draft()
            self._warn_of_nesting(draft)
        lost = losses.of_header(self._checkpoint, draft) + losses.of_records(self._checkpoint)
        if lost:
            warn(f"{self._label}: the output has no place for {' and '.join(lost)}")
        return draft

    def _flat(self, output: Output, without: Collection[str]) -> Conversion:
        if lost := losses.beyond_leaves(self._graph):
            raise UnsupportedError(
                f"only one torch file can keep {lost[0]}; write that, leave the rest out with "
                "drop= or root=, or use pthrs.convert, which writes the tensors alone"
            )
        catalogue, unwanted = self._catalogue, set(without)
        if catalogue is None:
            raise KeyError(f"{self._label}: no tensor has a name under that root")
        names = [name for name in self._names if name not in unwanted]
        return Conversion(self._checkpoint, catalogue, self._options, names, names, output)

    def _warn_of_nesting(self, draft: Draft) -> None:
        graph = self._graph
        if (
            draft.format.name == self._checkpoint.format == "dcp"
            or graph.slot(graph.root) is not None
        ):
            return
        is_mapping = type(meaning(graph.root)) is Dict
        nested = [step.name for step in keyed(graph.root) if graph.slot(step.value) is None]
        if nested or not is_mapping:
            where = f" under {listing(nested)}" if nested else ""
            warn(
                f"{self._label}: the nesting{where} becomes dotted names; only one torch file "
                "keeps it"
            )

    def _warn_of_shared(self) -> None:
        """A value goes from the container that holds it, whichever other paths lead there."""
        if not self._dropped.steps or self._catalogue is None:
            return
        graph, wanted = self._edited, set(self._names)
        left = Survey(graph).tensors if self._changes.plain else self._structured.slots
        gone = [n for at, n in names_by_slot(self._catalogue, graph).items() if at not in left]
        if others := [name for names in gone for name in names if name in wanted]:
            warn(
                f"{self._label}: drop also removes {listing(others)}, since those names lead "
                "through a value that it changes"
            )

    def write(
        self, draft: Draft, staging: ExitStack, executor: Executor | None
    ) -> tuple[Draft, Staged]:
        return self._work.write(draft, staging, executor)

    def warn(self) -> None:
        self._work.warn()
        if isinstance(self._work, Structured):
            warn_of_file(self._checkpoint._catalogue, tensors_expected=False)
            if self._changes.plain and self._catalogue and self._names:
                # As plain values, one rank's parts no longer say that they are.
                partial = self._catalogue.columns(self._names).partial
                warn_of_parts(self._catalogue, self._names, partial)
