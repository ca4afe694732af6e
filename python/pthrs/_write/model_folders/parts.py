"""One model's weights on their way from a folder to its rewrite."""

import json
import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import ExitStack
from typing import Any

from ..._base.dtypes import FLOAT_TARGETS
from ..._base.errors import Within, printable, quote, warn
from ..._base.json_text import parse_object
from ..._checkpoint import Checkpoint
from ..._io.folders import is_index
from ..._selection import globbed, rules_of
from ..guards import remove
from ..job import Changes, Job
from ..layout import Layout
from ..output import Draft, Output
from ..plan import Policy
from ..policies import MaxShardSize
from ..publishing import FolderDestination, Index
from . import ties
from .config import Config
from .destination import Staged
from .sharding import AsSaved
from .weights import Weights


class _Output(Output):
    """Weights that are written straight into a subfolder of the staged model folder."""

    def __init__(
        self, staging: str, label: str, weights: Weights, format: str, policy: Any, metadata: Any
    ) -> None:
        super().__init__(os.path.join(staging, weights.below, ""), format, policy, metadata, True)
        assert isinstance(self._place, FolderDestination)
        self.label, self._place.stem = printable(os.path.join(label, weights.below)), weights.stem
        #: What to call them if they are one file, in place of their library's name.
        self.own_name: str | None = None
        self._stem = weights.stem

    def draft(self, *arguments: Any, **keywords: Any) -> Draft:
        draft = super().draft(*arguments, **keywords)
        if len(draft.shards) > 1:
            return draft
        name = self.own_name or self._stem.single(draft.format.suffix)
        return Draft(draft.format, [draft.shards[0]._replace(file=name)], None)

    def stage(self, draft: Draft, stack: ExitStack) -> list[tuple[str, Layout]]:
        staged = [(self._path + shard.file, shard.layout) for shard in draft.shards]
        for path, _ in staged:
            stack.callback(remove, path)
        return staged


class Part:
    """Open weights, and what is to become of them.

    Attributes:
        read: The names of the files that they are in.
        notes: The `metadata` of their index, to carry over to the new one.
    """

    def __init__(self, weights: Weights, checkpoint: Checkpoint, changes: Changes) -> None:
        self.weights, self.checkpoint = weights, checkpoint
        self.notes: dict[str, Any] = {}
        self._advance: Callable[[float], None] | None = None
        # A pattern that starts with a subfolder is for the weights there.
        patterns = tuple(each.removeprefix(weights.below) for each in changes.options.patterns)
        self._options = changes.options._replace(patterns=patterns, progress=self._report)
        with self._within():
            self.job = Job(checkpoint, changes._replace(options=self._options))
            self._dtypes = self.job.dtypes()
        # They are named from the place that was opened, which is where the first one's name starts.
        files = checkpoint.files or (weights.entry,)
        self.read = [name[len(files[0]) - len(weights.entry) :] for name in files]

    def _within(self) -> Within:
        return Within(self.checkpoint.source)

    def _report(self, done: int, total: int) -> None:
        if self._advance:
            self._advance(done / max(total, 1))

    def matches(self, pattern: str) -> bool:
        """Whether a key of `dtype` names any of its tensors."""
        own = pattern.removeprefix(self.weights.below)
        return any(globbed(self.checkpoint._catalogue.rows, [own]))

    def unread(self) -> list[str]:
        return [name for name in self.weights.family if name not in self.read]

    def keep_notes(self, index: bytes) -> None:
        """Take from their index what will still be true."""
        notes = parse_object(index, "the index").get("metadata")
        self.notes = notes if isinstance(notes, dict) else {}
        if len(self._dtypes) < len(self.checkpoint) or self.checkpoint.root:
            self.notes.pop("total_parameters", None)
        if "dtype" in self.notes:
            self.notes["dtype"] = self.main_dtype() or self.notes["dtype"]

    def main_dtype(self) -> str | None:
        """The dtype that most of the model will have, if that is one that was asked for."""
        asked = self._options.float_targets()
        tensors, sizes = self.checkpoint.tensors, Counter[str]()
        for name, dtype in self._dtypes.items() if asked else ():
            if dtype in FLOAT_TARGETS:
                sizes[dtype] += tensors[name].numel
        return next((dtype for dtype, _ in sizes.most_common(1) if dtype in asked), None)

    def plan(
        self,
        staging: str,
        label: str,
        config: Config,
        in_modules: bool,
        format: str | None,
        policy: Policy | None,
        metadata: Any,
    ) -> None:
        """Lay out the files. `in_modules` says that the folder is of sentence-transformers."""
        weights, library = self.weights, self.weights.stem.library
        own = "safetensors" if self._is_safetensors() else "torch"
        format = format or own
        if len(self.checkpoint) and not self._dtypes:
            raise ValueError(f"{self.checkpoint.source}: drop leaves none of its tensors")
        one_file = (
            library == "peft"
            # It looks for an index of pickles only under use_safetensors=False.
            or (library == "diffusers" and format == "torch")
            or (in_modules and not config.is_of_transformers)
        )
        used = None if one_file else policy
        if policy is None and is_index(weights.entry) and (format == own or not one_file):
            used = AsSaved(self.checkpoint)
        self._output = _Output(staging, label, weights, format, used, metadata)
        if weights.named and format == own and not is_index(weights.entry):
            self._output.own_name = weights.entry
        with self._within():
            tied = (
                self._tied(config) if (format, library) == ("safetensors", "transformers") else []
            )
            self._draft = self.job.draft(self._output, without=tied)
        self.size = self._output.size(self._draft)
        fits = type(policy) is MaxShardSize and self.size <= policy.size
        if one_file and policy is not None and not fits:
            warn(
                f"{printable(label)}: {quote(weights.path)} stays one file, since its library "
                "would not load shards"
            )

    def _tied(self, config: Config) -> list[str]:
        if (declared := config.ties_embeddings) is False:
            return []
        # In a flat file each name of a tensor has a dtype of its own.
        names, options = list(self._dtypes), self._options
        rules = rules_of(None, self.checkpoint._catalogue.rows, names, options.patterns)
        asked = map(options.by_rule().__getitem__, rules.tolist())
        return ties.repeated(self.checkpoint, dict(zip(names, asked, strict=True)), bool(declared))

    def _is_safetensors(self) -> bool:
        if is_index(self.weights.entry):
            return ".safetensors" in self.weights.entry
        return self.checkpoint.format == "safetensors"

    def write(
        self, staging: ExitStack, executor: Executor | None, advance: Callable[[float], None] | None
    ) -> None:
        self._advance = advance
        with self._within():
            self._draft, _ = self.job.write(
                self._draft, staging.enter_context(ExitStack()), executor
            )
            self.job.warn()

    def _index_content(self, renamed: Callable[[str], str]) -> bytes:
        index = json.loads(self._draft.index_content(renamed))
        index["metadata"] = self.notes | index["metadata"]
        return json.dumps(index, indent=2).encode() + b"\n"

    def staged(self) -> Staged:
        draft, weights = self._draft, self.weights
        index = Index(draft.index_name, self._index_content) if draft.index_name else None
        shards, old = [shard.file for shard in draft.shards], [*self.read, *self.unread()]
        return Staged(weights.below, weights.stem, shards, index, old)
