"""The functions that read a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from . import _backends
from ._base.dtypes import Array
from ._base.errors import Within
from ._base.limits import Limits
from ._base.patterns import Names, Rename
from ._base.progress import ProgressOption
from ._base.version import VERSION
from ._catalogue import new_context
from ._checkpoint import AnySource, BaseCheckpoint, Checkpoint, opened
from ._formats.opening import list_members
from ._loading import load_tensors
from ._notices import warn_of_file
from ._read.options import Cast, Errors, OpenOptions, Verify, flag, read_options


def load(
    source: AnySource,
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
        source: A path, a URL, a bytes-like object, a binary file object or an open `Checkpoint`.
        names: A pattern, a list of them, or a predicate. By default, all. A pattern is a dotted
            name or a glob, and also matches all that lies under it.
        exclude: The same forms, removed from the selection.
        rename: A function from old name to new, or a mapping whose keys are names or prefixes
            that end in a dot, of which the longest that fits decides. It is applied last.
        root, member, variant, limits, backend, storage_options: As for `open`.
        dtype: `None` keeps dtypes that NumPy has and widens the rest; `"float32"`, `"float64"`,
            `"float16"` or `"bfloat16"` converts floating tensors; `"stored"` converts nothing.
            In a mapping from patterns to those, the first that matches a name decides.
            A floating dtype gives the true weights of an FP8, INT4 or MXFP4 model, without
            their scales. It is an error if a finite value would become infinite, unless a pattern
            ends in the tensor's own last step, as `*.running_var` does.
        cast: `"all"` applies `dtype` to integers and booleans too.
        mmap: Give read-only views of the file where the stored bytes are the result.
        verify: `"auto"` checks the CRC of each storage that is read from, but for a mapping or a
            small part of a large storage. `True` checks those too, and `False` none.
        errors: `"skip"` leaves out damaged or unsupported tensors, with a warning.
        threads: By default, the usable cores.
        progress: `True` for a bar, or a callable `(bytes_done, bytes_total)`.

    Raises:
        CheckpointError: The source is not a checkpoint, is damaged or unsupported, or passes
            a limit.
        KeyError: A name, pattern, key of `rename`, root, member or variant matches nothing.
    """
    open_options = OpenOptions(
        root=root,
        member=member,
        variant=variant,
        limits=limits,
        backend=backend,
        storage_options=storage_options,
        salvage=errors == "skip",
    )
    options = read_options(
        dtype=dtype,
        cast=cast,
        mmap=mmap,
        verify=verify,
        errors=errors,
        threads=threads,
        progress=progress,
    )
    with opened(source, open_options) as catalogue:
        return load_tensors(catalogue, options, names=names, exclude=exclude, rename=rename)


def load_object(
    source: AnySource,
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
    lists and text stand for the objects, and one warning lists the types changed. `dtype`
    converts only weights: not scalars, an optimizer's state or the parts of a quantized weight.
    """
    from ._saved_object import load_saved_object

    open_options = OpenOptions(
        member=member,
        variant=variant,
        limits=limits,
        backend=backend,
        storage_options=storage_options,
        salvage=errors == "skip",
    )
    options = read_options(
        dtype=dtype,
        cast=cast,
        mmap=mmap,
        verify=verify,
        errors=errors,
        threads=threads,
        progress=progress,
    )
    plain = flag("plain", plain)
    with opened(source, open_options) as catalogue, Within(catalogue.label):
        saved = load_saved_object(catalogue, options, plain=plain)
        warn_of_file(catalogue, tensors_expected=False)
        return saved


def open(
    source: AnySource,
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
        source: A path, a URL, a bytes-like object or a binary file object. Given an open
            `Checkpoint`, the result shares its files, and works until that one is closed.
        root: Keep the names under this dotted prefix, without it. `"auto"` finds the model.
        member: Which checkpoint of a bundle or folder: a file or a subfolder.
        variant: In a model folder, `"fp16"` reads `model.fp16.safetensors`.
        limits: Bounds on what the file can make pthrs do.
        backend: `"rust"` or `"python"`. By default `PTHRS_BACKEND`, else the best installed.
        storage_options: Passed to fsspec, for a URL.
    """
    return Checkpoint(
        source,
        root=root,
        member=member,
        variant=variant,
        limits=limits,
        backend=backend,
        storage_options=storage_options,
    )


def members(
    source: AnySource,
    *,
    limits: Limits | None = None,
    backend: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """List the checkpoints in a folder or a bundle, as `member=` names them. A file has none."""
    options = OpenOptions(limits=limits, backend=backend, storage_options=storage_options)
    if isinstance(source, BaseCheckpoint):
        with opened(source, options):
            return []  # What is open is one checkpoint.
    context = new_context(source, options)
    with closing(context), Within(context.label):
        return list_members(context, source, storage_options)


def build_info() -> dict[str, str]:
    """The `version`, the default `backend`, and the vector instructions (`simd`) that it uses."""
    backend = _backends.choose(None)
    return {"version": VERSION, "backend": backend.NAME, "simd": backend.simd()}
