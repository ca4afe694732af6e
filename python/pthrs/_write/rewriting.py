"""Changing a checkpoint, and keeping all that is not to change."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .._base.errors import Within, quote, warn
from .._base.limits import Limits
from .._base.progress import ProgressOption
from .._checkpoint import Checkpoint, opening
from .._formats.locations import Location
from .._read.options import Cast, Errors, Verify
from . import losses
from .job import Job, changes_of
from .model_folders.rewriting import rewrite_folder
from .origin import Origin, origin_of
from .output import FormatName, Output, suffix_format
from .plan import Policy
from .tasks import check_executor

#: For a destination that names no format, by the source's. Any other gives a torch file.
_LIKE_SOURCE = {"safetensors": "safetensors", "huggingface": "safetensors", "dcp": "dcp"}
_MISLEADING = (".pkl", ".pickle", ".gz", ".bz2", ".xz")


def rewrite(
    source: Location,
    destination: str | os.PathLike[str],
    *,
    drop: str | Iterable[str] | None = None,
    plain: bool = False,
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
    """Write the same checkpoint with changes. Returns the paths written.

    Classes, parameters, attributes, shared storages and cycles are kept, and nothing is run. So
    unless it is `plain`, the output is as dangerous to unpickle as the source. No storage has to
    fit in memory, and the output appears whole or not at all, even in the source's place.

    A model folder that goes to a folder stays one that its library loads: the weights of each
    subfolder are rewritten under their own names, the other files are copied, and `config.json`
    gets the new dtype. There, `drop` also takes files, by their names or by patterns with a slash.

    Args:
        source, member, variant, limits, backend, storage_options, cast, threads, progress: As for
            `load`.
        drop: Dotted paths or glob patterns, under `root`, of the values to remove.
        plain: Leave only what `torch.load(weights_only=True)` accepts.
        root: Make the value under this path the whole. `"auto"` finds the model.
        dtype: Converts floating tensors; a mapping does so by pattern. Quantized ones stay so.
        destination, policy, metadata, verify, overwrite, executor: As for `convert`.
        format: By default from the suffix, or else the source's. Only one torch file holds more
            than tensors.
        errors: `"skip"` leaves out damaged tensors, with a warning.

    Raises:
        KeyError: `root`, or one of `drop`, matches nothing.
        FileExistsError: There is an earlier output, and `overwrite` is not set.
        UnsupportedError: The source holds code, or values that the format has no place for.
    """
    arguments = dict(locals())
    changes, keywords = changes_of(arguments), opening(arguments)
    keywords["root"] = root if root == "auto" else None
    check_executor(executor)
    if (paths := rewrite_folder(arguments, changes)) is not None:
        return paths
    origin = origin_of(source, destination)
    path = os.fsdecode(destination) if isinstance(destination, str | os.PathLike) else ""
    unnamed = format is None and policy is None and suffix_format(path) is None
    place = os.path.join(path, "") if unnamed and os.path.isdir(path) else destination
    writing = policy, metadata, overwrite, origin.path if origin else None
    output = Output(place, "safetensors" if unnamed else format, *writing)

    with ExitStack() as staging:
        with ExitStack() as reading:
            with output.steady():
                checkpoint = reading.enter_context(Checkpoint(source, **keywords))
                reading.enter_context(Within(checkpoint.source))
                if unnamed:
                    output = Output(place, _LIKE_SOURCE.get(checkpoint.format, "torch"), *writing)
                facts = checkpoint.files, checkpoint.format, member is not None
                replaced = origin if origin and output.follow(origin, *facts) else None
            job = Job(checkpoint, changes)
            job.require_matches()
            output.review(draft := job.draft(output))
            if replaced:
                _warn_of_losses(checkpoint, replaced)
            if output.is_one_torch_file and path.lower().endswith(_MISLEADING):
                warn(f"{output.label}: whatever its suffix, it will be a ZIP, for torch.load")
            draft, staged = job.write(draft, staging, executor)
            # Before publishing, so that a warning made an error leaves nothing behind.
            job.warn()
        return output.publish(draft, staged)


def _warn_of_losses(checkpoint: Checkpoint, origin: Origin) -> None:
    """Say what goes with the source that the call has not named."""
    lost = losses.of_file(checkpoint, origin)
    if checkpoint.root:
        lost.append(f"all that is outside {quote(checkpoint.root)}")
    if lost:
        warn(
            f"{checkpoint.source}: rewriting it in place loses {' and '.join(lost)}; "
            "to keep that, write to another path"
        )
