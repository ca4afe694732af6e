"""Named tensors of an open checkpoint, on their way to a flat output."""

from concurrent.futures import Executor
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np

from .._base.dtypes import DTYPES, Array
from .._base.errors import CheckpointError, UnsupportedError, quote
from .._base.progress import Progress
from .._catalogue import Catalogue
from .._checkpoint import BaseCheckpoint
from .._notices import warn_of_file, warn_of_notes
from .._read.options import ReadOptions
from .._read.overflow import warn_of_overflow
from .._read.planner import targets, tied
from .._read.request import Omissions
from .._selection import rules_of
from .._table.records import Tensor
from . import layout
from .feed import Staged
from .losses import SHARDING_KEYS
from .nesting import saved_paths
from .output import Draft, Output
from .transfer import Cargo, allow, carry


class Conversion:
    """`old` are names in the `catalogue`, and `new` what to call them."""

    def __init__(
        self,
        source: BaseCheckpoint[Any],
        catalogue: Catalogue,
        options: ReadOptions,
        old: list[str],
        new: list[str],
        to: Output,
    ) -> None:
        self._checkpoint, self._options, self._old, self._output = source, options, old, to
        self._omissions, self._catalogue = Omissions(options.skip), catalogue
        tensors, slots, parts = catalogue.columns(old)
        self._tensors, self._slots, self._kept = tensors, slots, np.ones(len(old), bool)
        rules = rules_of(None, catalogue.rows, old, options.patterns) if options.patterns else None
        as_stored = options.keeps_stored(rules, len(old))
        doubtful = (tensors.special[slots] > 0) | parts | catalogue.table.skip_data
        for key in np.flatnonzero(doubtful).tolist():
            if error := self._objection(old[key], catalogue.tensor(old[key]), as_stored[key]):
                self._leave_out(key, error)
        dtype = targets(options, tensors.dtype[slots], rules)
        keys, ties, ndim = np.arange(len(old)), tensors.ties(slots), tensors.ndim[slots]
        columns = dtype, ndim, tensors.shape[:, slots], tied(ties, dtype), keys
        self._listing = layout.Listing(new, *columns, lambda key: tensors.origin(slots[key]))
        if catalogue.table.format == "dcp":
            paths = cache(partial(saved_paths, catalogue, slots.tolist(), new))
            self._listing = self._listing._replace(paths=paths)
        self._overflowed = np.zeros(len(old), bool)

    def _objection(self, name: str, tensor: Tensor, as_stored: bool) -> CheckpointError | None:
        """Why a tensor cannot be read, or why its copy would only look right."""
        if tensor.problem and tensor.problem.kind != "valueless":
            return tensor.problem.error()
        why = tensor.problem.text if tensor.problem else None
        if not why and self._catalogue.table.skip_data:
            why = "the file was saved under skip_data, so it has no values"
        if not why and tensor.partial:
            # Skipping these would leave next to nothing of a model.
            return UnsupportedError(
                "it is only one rank's part of a DTensor or ShardedTensor; convert the folder of "
                "a distributed checkpoint, which saving with torch.distributed.checkpoint gives"
            )
        if why:
            return UnsupportedError(f"{why}; errors='skip' leaves such tensors out")
        # A bare storage of a quantized dtype has no scale to lose.
        scaled = tensor.quantization is not None or tensor.view is None
        if as_stored and scaled and DTYPES[tensor.dtype].kind == "quantized":
            raise UnsupportedError(
                f"tensor {quote(name)}: it is quantized, and its integers alone would lose "
                "their scale; pass a dtype such as 'float32' to write its values"
            )
        return None

    def _leave_out(self, key: int, error: CheckpointError) -> None:
        self._omissions.fail(self._old[key], error)
        self._kept[key] = False

    def draft(self) -> Draft:
        output, listing = self._output, self._listing.take(np.flatnonzero(self._kept))
        metadata = output.metadata
        if metadata is None:
            inherited = self._checkpoint.metadata
            metadata = {key: text for key, text in inherited.items() if key not in SHARDING_KEYS}
        allow(self._checkpoint._context, output.least_size(listing))
        draft = output.draft(listing, metadata, self._leave_out)
        allow(self._checkpoint._context, output.size(draft))
        return draft

    def _cargo(self, draft: Draft) -> tuple[Cargo, Array]:
        """The files' data, and the key of each of its boxes."""
        listing, pieces = draft.format.listing, draft.stored()
        keys, counts = listing.key[pieces.tensor], [len(s.stored.tensor) for s in draft.shards]
        boxes, dtype = listing.boxes(pieces), listing.dtype[pieces.tensor]
        return Cargo(self._tensors, self._slots[keys], boxes, dtype, counts), keys

    def write(
        self, draft: Draft, staging: ExitStack, executor: Executor | None
    ) -> tuple[Draft, Staged]:
        """Stage the output. Damage shows only on reading, so to skip it is to start over."""
        total, ties = int(draft.format.listing.nbytes(draft.stored()).sum()), self._listing.tie
        with Progress(self._options.progress, total, "Converting") as progress:
            while True:
                (cargo, keys), stage = (
                    self._cargo(draft),
                    partial(self._output.stage, draft, staging),
                )
                job = self._checkpoint, self._options, cargo
                staged, faults, overflowed = carry(*job, stage, executor, progress)
                # With the names tied to them, of which a torch file reads only the first.
                if not faults:
                    self._overflowed = np.isin(ties, ties[keys[overflowed]]) & self._kept
                    return draft, staged
                staging.close()
                causes = {ties[keys[at]]: why for at, why in sorted(faults.items())[::-1]}
                for key in np.flatnonzero(np.isin(ties, list(causes)) & self._kept).tolist():
                    self._leave_out(key, causes[ties[key]])
                draft = self.draft()

    def warn(self) -> None:
        catalogue = self._catalogue
        if not catalogue.table.skip_data:  # else the list of those skipped says so
            warn_of_file(catalogue)
        warn_of_notes(catalogue, self._old)
        self._omissions.warn(catalogue.label)
        warn_of_overflow(catalogue.label, self._old, self._listing.dtype, self._overflowed)
