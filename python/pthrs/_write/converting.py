"""Rewriting a checkpoint's tensors, a few megabytes at a time."""

from __future__ import annotations

import os
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from .._base.dtypes import DTYPES, WIDTHS, Array
from .._base.errors import CheckpointError, UnsupportedError, Within, listing, quote, warn
from .._base.limits import Budget, Limits, exceeded
from .._base.progress import Progress, ProgressOption
from .._checkpoint import BaseCheckpoint, Checkpoint, opening
from .._formats.locations import Location
from .._io.folders import is_index
from .._loading import name_rules
from .._model.records import INT64_MAX, Tensor
from .._model.slices import Boxes, chunked
from .._model.table import SHARDING_INFO
from .._model.vectors import dense_strides
from .._notices import warn_of_file, warn_of_notes
from .._read.options import Cast, Errors, ReadOptions, Verify, read_options
from .._read.planner import Work, plan, targets, tied
from .._read.reader import Reader
from .._read.request import Omissions
from .._selection import Names, Rename, renamed
from . import layout
from .feed import Staged, write_shards
from .losses import beyond_tensors
from .nesting import saved_paths
from .origin import Origin, origin_of
from .output import Draft, FormatName, Output
from .overflow import narrows, overflowing, warn_of_overflow
from .plan import Policy
from .safetensors import Safetensors
from .tasks import write_on

# These say where a shard's tensors lie in the whole, which is not true of the output.
_SHARDING_KEYS = (SHARDING_INFO, "DCP_VERSION")
# Each chunk of a transposed tensor takes a pass over its storage, so those are larger.
_STRIDED_FACTOR = 4


def convert(
    source: Location | BaseCheckpoint[Any],
    destination: str | os.PathLike[str],
    *,
    names: Names | None = None,
    exclude: Names | None = None,
    rename: Rename | None = None,
    root: str | None = None,
    member: str | None = None,
    variant: str | None = None,
    limits: Limits | None = None,
    backend: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    dtype: Any = None,
    cast: Cast = "floats",
    verify: Verify = "auto",
    errors: Errors = "raise",
    threads: int | None = None,
    progress: ProgressOption = None,
    format: FormatName | None = None,
    policy: Policy | None = None,
    metadata: Mapping[str, str] | None = None,
    overwrite: bool = False,
    executor: Executor | None = None,
) -> list[Path]:
    """Write a checkpoint's tensors in another format, dtype or sharding. Returns the paths written.

    No tensor has to fit in memory, and the output appears whole or not at all.

    Args:
        source: As for `load`, or an open `Checkpoint`, which is left open.
        names, exclude, rename, root, member, variant, limits, backend, storage_options, cast,
            threads, progress: As for `load`.
        destination, format, policy, overwrite: As for `save`.
        dtype: By default, tensors keep their stored dtypes. Quantized ones need a floating one.
            A mapping's patterns are matched before `rename`.
        metadata: Text for each safetensors header. By default, the source's.
        verify: Unless `False`, the CRC of every storage read from is checked.
        errors: `"skip"` leaves out, with a warning, what is damaged or cannot be written.
        executor: Runs one task for each shard. Its workers must see the source and destination.

    Raises:
        FileExistsError: There is an earlier output, and `overwrite` is not set.
        UnsupportedError: A tensor has no values, or only part of them, or the format cannot hold
            its name or dtype.
    """
    options, keywords = read_options(**locals()), opening(locals())
    # The output gets CRCs of its own or none, so damage that is not found now never will be.
    checked = options.verify is not False
    options = options._replace(dtype=options.dtype or "stored", verify=checked, raw=True)
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            "executor must be a concurrent.futures.Executor, such as a Dask client's "
            f"get_executor(), not {type(executor).__name__}"
        )
    is_open = isinstance(source, BaseCheckpoint)
    if is_open and (given := [name for name, value in keywords.items() if value is not None]):
        raise TypeError(f"the checkpoint is open already; pass {listing(given)} to open instead")
    origin = origin_of(source, destination)
    output = Output(
        destination, format, policy, metadata, overwrite, origin.path if origin else None
    )

    with ExitStack() as staging:
        with ExitStack() as reading:
            if isinstance(source, BaseCheckpoint):
                checkpoint = source
            else:
                with output.steady():
                    checkpoint = reading.enter_context(Checkpoint(source, **keywords))
            reading.enter_context(Within(checkpoint.source))
            facts = checkpoint.files, checkpoint.format, checkpoint._keywords["member"] is not None
            replaces = origin and output.follow(origin, *facts)
            chosen = checkpoint._select(names, exclude)
            conversion = _Conversion(checkpoint, options, chosen, renamed(chosen, rename), output)
            draft = conversion.draft()
            output.review(draft)
            if origin and replaces:
                conversion.warn_of_losses(draft, origin, names is not None)
            draft, staged = conversion.write(draft, staging, executor)
            # Before publishing, so that a warning made an error leaves nothing behind.
            conversion.warn()
        # The source is closed by now: Windows would not let it be replaced otherwise.
        return output.publish(draft, staged)


class _Conversion:
    """The chosen tensors of an open checkpoint, on their way to an output."""

    def __init__(
        self,
        source: BaseCheckpoint[Any],
        options: ReadOptions,
        old: list[str],
        new: list[str],
        to: Output,
    ) -> None:
        self._checkpoint, self._options, self._old, self._output = source, options, old, to
        self._omissions, catalogue = Omissions(options.skip), source._catalogue
        tensors, slots, parts = catalogue.columns(old)
        self._tensors, self._slots, self._kept = tensors, slots, np.ones(len(old), bool)
        self._rules = name_rules(catalogue, options, old)
        as_stored = options.keeps_stored(self._rules, len(old))
        doubtful = (tensors.special[slots] > 0) | parts | catalogue.table.skip_data
        for key in np.flatnonzero(doubtful).tolist():
            if error := self._objection(old[key], catalogue.tensor(old[key]), as_stored[key]):
                self._leave_out(key, error)
        dtype = targets(options, tensors.dtype[slots], self._rules)
        keys, ties, ndim = np.arange(len(old)), tensors.ties(slots), tensors.ndim[slots]
        columns = dtype, ndim, tensors.shape[:, slots], tied(ties, dtype), keys
        self._listing = layout.Listing(new, *columns, lambda key: tensors.origin(slots[key]))
        if catalogue.table.format == "dcp":
            paths = cache(partial(saved_paths, catalogue, slots.tolist(), new))
            self._listing = self._listing._replace(paths=paths)
        self._narrowed = narrows(tensors.dtype[slots], dtype)
        self._overflowed = np.zeros(len(old), bool)

    def _objection(self, name: str, tensor: Tensor, as_stored: bool) -> CheckpointError | None:
        """Why a tensor cannot be read, or why its copy would only look right."""
        if tensor.problem and tensor.problem.kind != "valueless":
            return tensor.problem.error()
        why = tensor.problem.text if tensor.problem else None
        if not why and self._checkpoint._catalogue.table.skip_data:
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
            metadata = {key: text for key, text in inherited.items() if key not in _SHARDING_KEYS}
        self._allow(output.least_size(listing))
        draft = output.draft(listing, metadata, self._leave_out)
        self._allow(output.size(draft))
        return draft

    def _allow(self, nbytes: int) -> None:
        if nbytes > (limit := min(self._checkpoint._context.max_bytes, INT64_MAX)):
            raise exceeded("max_bytes", limit, "the files to write")

    def _plan(self, draft: Draft, apart: bool) -> tuple[Work, Array, Boxes, list[int]]:
        """The work that gives the files' data, each output's key and box, and the shards' bounds.

        Shards that are written `apart` cannot carry a CRC from one to the next.
        """
        listing, pieces, context = draft.format.listing, draft.stored(), self._checkpoint._context
        keys, tensors = listing.key[pieces.tensor], self._tensors
        slots = self._slots[keys]
        shape, codes = tensors.shape[:, slots], (tensors.dtype[slots], listing.dtype[pieces.tensor])
        strided = ((tensors.strides[:, slots] != dense_strides(shape)) & (shape > 1)).any(axis=0)
        most = layout.CHUNK_BYTES // WIDTHS[np.array(codes)].max(axis=0) * _STRIDED_FACTOR**strided
        owners, boxes, _ = chunked(listing.boxes(pieces), most)
        ends = np.cumsum([0, *(len(shard.stored.tensor) for shard in draft.shards)])
        bounds: list[int] = owners.searchsorted(ends).tolist()
        wanted = tensors, slots[owners], boxes, None, (lambda _: bounds) if apart else None
        rules = None if self._rules is None else self._rules[keys[owners]]
        return plan(context, self._options, *wanted, rules=rules), keys[owners], boxes, bounds

    def write(
        self, draft: Draft, staging: ExitStack, executor: Executor | None
    ) -> tuple[Draft, Staged]:
        """Stage the output. Damage shows only on reading, so to skip it is to start over."""
        options, skip = self._options, self._options.skip
        total = int(draft.format.listing.nbytes(draft.stored()).sum())
        with Progress(options.progress, total, "Converting") as progress:
            while True:
                work, keys, boxes, bounds = self._plan(draft, executor is not None)
                reader = Reader(self._checkpoint._context.backend, work, options.threads)
                staged, narrowed = self._output.stage(draft, staging), self._narrowed[keys]
                if not reader.faults and executor is None:
                    infinite = write_shards(reader, staged, narrowed, skip, progress.advance)
                elif not reader.faults and executor is not None:
                    shards = staged, bounds, narrowed
                    infinite = write_on(executor, self._checkpoint, reader, *shards, skip, progress)
                if not reader.faults:
                    if infinite:
                        suspects = np.sort(infinite)
                        self._find_overflow(keys[suspects], boxes.take(suspects))
                    return draft, staged
                staging.close()
                # With the names tied to them, of which a torch file reads only the first.
                ties = self._listing.tie
                causes = {ties[keys[at]]: why for at, why in sorted(reader.faults.items())[::-1]}
                for key in np.flatnonzero(np.isin(ties, list(causes)) & self._kept).tolist():
                    self._leave_out(key, causes[ties[key]])
                draft = self.draft()

    def _find_overflow(self, keys: Array, boxes: Boxes) -> None:
        """Read again the boxes that came out with infinities, to see which had none before."""
        context, ties = self._checkpoint._context, self._listing.tie
        options = self._options.with_dtype("float64")._replace(verify=False)
        budget = Budget("max_bytes", INT64_MAX, "")
        work = plan(context, options, self._tensors, self._slots[keys], boxes, budget=budget)
        reader = Reader(context.backend, work, options.threads)
        found = overflowing(reader, self._listing.dtype[keys])
        self._overflowed = np.isin(ties, ties[keys[found]]) & self._kept

    def warn_of_losses(self, draft: Draft, origin: Origin, listed: bool) -> None:
        """Say what the source has that the output, which will replace it, has not."""
        checkpoint = self._checkpoint
        lost = beyond_tensors(checkpoint._catalogue, checkpoint._keywords["root"] == "auto")
        header = sorted(checkpoint.metadata.keys() - {"format", *_SHARDING_KEYS})
        if header and not isinstance(draft.format, Safetensors):
            lost.append(f"its metadata ({listing(header)})")
        if listed:  # Such a call has said what to leave out, though only of the checkpoint itself.
            lost.clear()
        is_entry = origin.inside or checkpoint.files or checkpoint._keywords["member"] is not None
        if is_entry and os.path.isfile(origin.path) and not is_index(origin.path):
            lost.append("any other files in the archive")
        if lost:
            warn(
                f"{checkpoint.source}: it is being replaced by tensors alone, which loses "
                f"{' and '.join(lost)}; to keep that, write to another path"
            )

    def warn(self) -> None:
        catalogue = self._checkpoint._catalogue
        if not catalogue.table.skip_data:  # else the list of those skipped says so
            warn_of_file(catalogue)
        warn_of_notes(catalogue, self._old)
        self._omissions.warn(catalogue.label)
        warn_of_overflow(catalogue.label, self._old, self._listing.dtype, self._overflowed)
