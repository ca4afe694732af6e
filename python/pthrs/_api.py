"""The functions that read a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from . import _backends, _loading
from ._base.dtypes import Array
from ._base.errors import Within
from ._base.limits import Limits
from ._base.progress import ProgressOption
from ._base.version import VERSION
from ._checkpoint import BaseCheckpoint, Checkpoint, T, new_context, opening
from ._formats import locations
from ._formats.locations import Location
from ._notices import warn_of_file
from ._read.options import Cast, Errors, Verify, flag, read_options
from ._selection import Names, Rename


def load_as(kind: type[BaseCheckpoint[T]], arguments: Mapping[str, Any]) -> dict[str, T]:
    options, selection = kind._options(**arguments), (arguments["names"], arguments["exclude"])
    with kind(arguments["source"], **opening(arguments)) as opened:
        return opened._load(options, opened._select(*selection), arguments["rename"], None, None)


def load(
    source: Location,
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
    mmap: bool = False,
    verify: Verify = "auto",
    errors: Errors = "raise",
    threads: int | None = None,
    progress: ProgressOption = None,
) -> dict[str, Array]:
    """Read a checkpoint's tensors into NumPy arrays, by dotted name. Nothing in the file is run.

    Args:
        source: A path, a URL, a bytes-like object or a binary file object.
        names: A list of names or glob patterns, one pattern, or a predicate. By default, all.
        exclude: The same forms, removed from the selection.
        rename: A mapping or a callable from old name to new, applied last.
        root, member, variant, limits, backend, storage_options: As for `open`.
        dtype: `None` keeps dtypes that NumPy has and widens the rest; `"float32"`, `"float64"`,
            `"float16"` or `"bfloat16"` converts floating tensors; `"stored"` converts nothing.
            In a mapping from patterns to those, the first that matches a name decides.
        cast: `"all"` applies `dtype` to integers and booleans too.
        mmap: Give read-only views of the file where the stored bytes are the result.
        verify: `"auto"` checks the CRC of each storage copied in full, `True` also of those
            sliced or mapped, `False` of none.
        errors: `"skip"` leaves out damaged or unsupported tensors, with a warning.
        threads: By default, the usable cores.
        progress: `True` for a bar, or a callable `(bytes_done, bytes_total)`.

    Raises:
        CheckpointError: The source is not a checkpoint, is damaged or unsupported, or passes
            a limit.
        KeyError: A name, pattern, root, member or variant matches nothing.
    """
    return load_as(Checkpoint, locals())


def load_object(
    source: Location,
    *,
    plain: bool = False,
    member: str | None = None,
    variant: str | None = None,
    limits: Limits | None = None,
    backend: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    dtype: Any = None,
    cast: Cast = "floats",
    mmap: bool = False,
    verify: Verify = "auto",
    errors: Errors = "raise",
    threads: int | None = None,
    progress: ProgressOption = None,
) -> Any:
    """Read the whole saved structure, with arrays for tensors and inert values for objects.

    Takes the keywords of `load`, except `root` and those that select by name. With `plain`, dicts,
    lists and text stand for the objects, and one warning lists the types changed.
    """
    options, keywords = read_options(**locals()), opening(locals())
    plain = flag("plain", plain)
    with Checkpoint(source, **keywords) as checkpoint, Within(checkpoint.source):
        saved = _loading.structure(checkpoint._catalogue, options, plain)
        warn_of_file(checkpoint._catalogue, tensors_expected=False)
        return saved


def open(
    source: Location,
    *,
    root: str | None = None,
    member: str | None = None,
    variant: str | None = None,
    limits: Limits | None = None,
    backend: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Open a checkpoint, reading only its metadata.

    Args:
        source: A path, a URL, a bytes-like object or a binary file object.
        root: Keep the names under this dotted prefix, without it. `"auto"` finds the model.
        member: Which checkpoint of a bundle or folder: a file or a subfolder.
        variant: In a model folder, `"fp16"` reads `model.fp16.safetensors`.
        limits: Bounds on what the file can make pthrs do.
        backend: `"rust"` or `"python"`. By default `PTHRS_BACKEND`, else the best installed.
        storage_options: Passed to fsspec, for a URL.
    """
    return Checkpoint(**locals())


def members(
    source: Location,
    *,
    limits: Limits | None = None,
    backend: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """The checkpoints in a bundle, as `member=` names them. A plain checkpoint has none."""
    context = new_context(source, limits, backend)
    with closing(context), Within(context.label):
        return list(locations.examine(context, source, storage_options).members)


def build_info() -> dict[str, str]:
    """The `version`, the default `backend`, and the vector instructions (`simd`) that it uses."""
    backend = _backends.choose(None)
    return {"version": VERSION, "backend": backend.NAME, "simd": backend.simd()}
