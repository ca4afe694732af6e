"""Rewriting a checkpoint's tensors, a few megabytes at a time."""

from __future__ import annotations

import os
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, Unpack

from .._api import split_keywords
from .._base.dtypes import DTYPES
from .._base.errors import UnsupportedError, Within, abridge, quote, warn
from .._base.limits import exceeded
from .._base.progress import Progress, ProgressOption
from .._checkpoint import Checkpoint, OpenKeywords
from .._formats.locations import Location
from .._loading import warn_of_file
from .._model.info import TensorInfo, describe
from .._model.records import Tensor, row_major
from .._model.table import SHARDING_INFO
from .._read.options import ReadKeywords, ReadOptions, read_options
from .._read.reader import Request
from .._selection import Names, Rename, renamed, select
from .feed import Skipping
from .output import Draft, Entry, Output, WriteKeywords
from .tasks import Failures, Staged, write_here, write_on

# These say where a shard's tensors lie in the whole, which is not true of the output.
_SHARDING_KEYS = (SHARDING_INFO, "DCP_VERSION")


class ConvertKeywords(OpenKeywords, WriteKeywords, total=False):
    """The keywords of `convert`."""

    names: Names | None
    exclude: Names | None
    rename: Rename | None
    dtype: Any
    cast: Literal["floats", "all"]
    verify: bool | Literal["auto"]
    errors: Literal["raise", "skip"]
    threads: int | None
    progress: ProgressOption
    executor: Executor | None


def convert(
    source: Location, destination: str | os.PathLike[str], **keywords: Unpack[ConvertKeywords]
) -> list[Path]:
    """Write a checkpoint's tensors in another format, dtype or sharding. Returns the paths written.

    No tensor has to fit in memory, and the output appears whole or not at all.

    Args:
        source, names, exclude, rename, root, member, limits, backend, storage_options, cast,
            threads, progress: As for `load`.
        destination, format, policy, overwrite: As for `save`.
        dtype: By default, tensors keep their stored dtypes. Quantized ones need a floating one.
        metadata: Text for each safetensors header. By default, the source's.
        verify: Unless `False`, the CRC of every storage read from is checked.
        errors: `"skip"` leaves out, with a warning, what is damaged or cannot be written.
        executor: Runs one task for each shard. Its workers must see the source and destination.

    Raises:
        FileExistsError: There is an earlier output, and `overwrite` is not set.
        UnsupportedError: A tensor has no values, or only part of them, or the format cannot hold
            its name or dtype.
    """
    opening, rest = split_keywords(keywords, ConvertKeywords)
    reading: Any = {name: rest[name] for name in rest.keys() & ReadKeywords.__optional_keys__}
    options = read_options(reading)
    # The output gets CRCs of its own or none, so damage that is not found now never will be.
    verify = options.verify is not False
    dtype = options.dtype or "stored"
    options = options._replace(dtype=dtype, verify=verify, carriers=True, keep_dtypes=True)
    executor = rest.get("executor")
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            "executor must be a concurrent.futures.Executor, such as a Dask client's "
            f"get_executor(), not {type(executor).__name__}"
        )
    output = Output(destination, rest, source)

    with ExitStack() as staging:
        with Checkpoint(source, **opening) as checkpoint, Within(checkpoint.source):
            catalogue = checkpoint._catalogue
            chosen = select(
                checkpoint.source, catalogue.rows, rest.get("names"), rest.get("exclude")
            )
            names = dict(zip(renamed(chosen, rest.get("rename")), chosen, strict=True))
            conversion = _Conversion(checkpoint, options, names, output)
            draft, staged = conversion.write(staging, executor)
            # Before publishing, so that a warning made an error leaves nothing behind.
            conversion.warn()
        # The source is closed by now: Windows would not let it be replaced otherwise.
        return output.publish(draft, staged)


class _Conversion:
    """The chosen tensors of an open checkpoint, on their way to an output."""

    def __init__(
        self, checkpoint: Checkpoint, options: ReadOptions, names: dict[str, str], output: Output
    ) -> None:
        self._checkpoint, self._options, self._output = checkpoint, options, output
        self._reader = reader = Skipping(checkpoint._context, options)
        requests = {}
        for new, old in names.items():
            tensor = checkpoint._catalogue.tensor(old)
            if why := self._objection(tensor):
                reader.fail(old, UnsupportedError(why))
            elif options.dtype == "stored" and _is_quantized(tensor):
                raise UnsupportedError(
                    f"tensor {quote(old)}: it is quantized, and its integers alone would lose "
                    "their scale; pass a dtype such as 'float32' to write its values"
                )
            else:
                requests[new] = Request(old, tensor)
        self._origins = {new: request.name for new, request in requests.items()}
        # Planning whole tensors finds the ties, the dtypes to write and the missing pieces.
        items = {key: item for item in reader.plan(requests.values()) for key in item.keys}
        self._entries = [
            Entry(_as_written(new, request.tensor, items[key].target), items[key])
            for key, (new, request) in enumerate(requests.items())
            if key in items
        ]

    def _objection(self, tensor: Tensor) -> str | None:
        """Why a tensor's copy would only look right, if it would."""
        advice = "; errors='skip' leaves such tensors out"
        if tensor.problem:
            valueless = tensor.problem.kind == "valueless"
            return f"{tensor.problem.text}{advice}" if valueless else None
        if self._checkpoint._catalogue.table.skip_data:
            return f"the file was saved under skip_data, so it has no values{advice}"
        if tensor.partial:
            return f"it is only one rank's part of a DTensor{advice}"
        return None

    def _draft(self) -> Draft:
        reader, output = self._reader, self._output
        entries = [e for e in self._entries if self._origins[e.info.name] not in reader.failures]
        metadata = output.metadata
        if metadata is None:
            inherited = self._checkpoint.metadata
            metadata = {key: text for key, text in inherited.items() if key not in _SHARDING_KEYS}
        self._allow(output.least_size(entries))
        draft = output.draft(
            entries, metadata, lambda name, error: reader.fail(self._origins[name], error)
        )
        self._allow(output.size(draft))
        return draft

    def _allow(self, nbytes: int) -> None:
        if nbytes > (limit := self._reader.context.max_bytes):
            raise exceeded("max_bytes", limit, "the files to write")

    def write(self, staging: ExitStack, executor: Executor | None) -> tuple[Draft, Staged]:
        """Stage the output. Damage shows only on reading, so to skip it is to start over."""
        draft = self._draft()
        total = sum(data.nbytes for shard in draft.shards for data in shard.layout.data())
        with Progress(self._options.progress, total, "Converting") as progress:
            while True:
                staged = self._output.stage(draft, staging)
                job = self._checkpoint, self._options, self._origins, staged, progress.advance
                failures = write_here(*job) if executor is None else write_on(executor, *job)
                if not failures:
                    return draft, staged
                staging.close()
                self._leave_out(failures)
                draft = self._draft()

    def _leave_out(self, failures: Failures) -> None:
        """With the names tied to them, of which a torch file reads only the first."""
        names = [(self._origins[info.name], tie) for info, tie in self._entries]
        causes = {tie: failures[name] for name, tie in names if name in failures}
        self._reader.failures |= {name: causes[tie] for name, tie in names if tie in causes}

    def warn(self) -> None:
        checkpoint = self._checkpoint
        if not checkpoint._catalogue.table.skip_data:  # else the list below says so
            warn_of_file(checkpoint._context, checkpoint._catalogue)
        if failures := self._reader.failures:
            causes = [f"tensor {quote(name)}: {why}" for name, why in failures.items()]
            warn(f"{checkpoint.source}: skipped {len(causes)} tensor(s): {abridge(causes, '; ')}")


def _is_quantized(tensor: Tensor) -> bool:
    """A bare storage of a quantized dtype has no scale to lose."""
    if tensor.problem or DTYPES[tensor.dtype].kind != "quantized":
        return False
    return tensor.quantization is not None or tensor.view is None


def _as_written(name: str, tensor: Tensor, dtype: str) -> TensorInfo:
    stored = describe(name, tensor)
    return TensorInfo(
        name=name,
        shape=stored.shape,
        dtype=dtype,
        strides=row_major(stored.shape),
        device=stored.device,
        pieces=stored.pieces,
    )
