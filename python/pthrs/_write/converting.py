"""Rewriting a checkpoint's tensors, a few megabytes at a time."""

from __future__ import annotations

import os
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .._base.errors import Within, listing, warn
from .._base.limits import Limits
from .._base.progress import ProgressOption
from .._checkpoint import BaseCheckpoint, Checkpoint, opening
from .._formats.locations import Location
from .._loading import name_rules
from .._read.options import Cast, Errors, Verify, read_options
from .._selection import Names, Rename, renamed
from . import losses
from .conversion import Conversion
from .origin import Origin, origin_of
from .output import Draft, FormatName, Output
from .plan import Policy
from .tasks import check_executor
from .transfer import for_writing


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
    options = for_writing(options)
    check_executor(executor)
    is_open = isinstance(source, BaseCheckpoint)
    if is_open and (given := [name for name, value in keywords.items() if value is not None]):
        raise TypeError(f"the checkpoint is open already; pass {listing(given)} to open instead")
    origin = origin_of(source, destination)
    output = Output(
        destination, format, policy, metadata, overwrite, origin.path if origin else None
    )

    with ExitStack() as staging:
        with ExitStack() as reading:
            with output.steady():
                if isinstance(source, BaseCheckpoint):
                    checkpoint = source
                else:
                    checkpoint = reading.enter_context(Checkpoint(source, **keywords))
                reading.enter_context(Within(checkpoint.source))
                of_member = checkpoint._keywords["member"] is not None
                facts = checkpoint.files, checkpoint.format, of_member
                replaces = origin and output.follow(origin, *facts)
            chosen = checkpoint._select(names, exclude)
            catalogue, new = checkpoint._catalogue, renamed(chosen, rename)
            name_rules(catalogue, options, ())  # for its warning of patterns that match nothing
            conversion = Conversion(checkpoint, catalogue, options, chosen, new, output)
            draft = conversion.draft()
            output.review(draft)
            if origin and replaces:
                _warn_of_losses(checkpoint, draft, origin, names is not None)
            draft, staged = conversion.write(draft, staging, executor)
            # Before publishing, so that a warning made an error leaves nothing behind.
            conversion.warn()
        # The source is closed by now: Windows would not let it be replaced otherwise.
        return output.publish(draft, staged)


def _warn_of_losses(
    checkpoint: BaseCheckpoint[Any], draft: Draft, origin: Origin, listed: bool
) -> None:
    """Say what the source has that the output, which will replace it, has not."""
    beyond: list[str] = []
    lost: list[str] = []
    if not listed:  # Such a call has said what to leave out, though only of the checkpoint itself.
        chosen_root = checkpoint._keywords["root"] == "auto"
        beyond = losses.beyond_tensors(checkpoint._catalogue, chosen_root)
        lost = beyond + losses.of_header(checkpoint, draft)
    lost += losses.of_file(checkpoint, origin)
    if lost:
        other = beyond and checkpoint.format not in losses.PROGRAMS
        warn(
            f"{checkpoint.source}: it is being replaced by tensors alone, which loses "
            f"{' and '.join(lost)}; to keep that, write to another path"
            + (", or use pthrs.rewrite, which keeps the structure" if other else "")
        )
