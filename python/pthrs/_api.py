"""The functions that read a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import Any, TypeVar, Unpack, cast

from . import _backends, _loading
from ._base.dtypes import Array
from ._base.errors import Within
from ._base.limits import Limits
from ._base.version import VERSION
from ._checkpoint import BaseCheckpoint, Checkpoint, OpenKeywords, SourceKeywords, new_context
from ._formats import locations
from ._formats.locations import Location
from ._read.options import ReadKeywords, read_options
from ._selection import Names, Rename

T = TypeVar("T")


class LoadKeywords(OpenKeywords, ReadKeywords, total=False):
    """The keywords of `load`."""

    names: Names | None
    exclude: Names | None
    rename: Rename | None


class ObjectKeywords(SourceKeywords, ReadKeywords, total=False):
    """The keywords of `load_object`."""


def split_keywords(keywords: Mapping[str, Any], accepted: Any) -> tuple[OpenKeywords, Any]:
    """A call's keywords for opening, and the rest. `accepted` is the TypedDict of them all."""
    for name in keywords.keys() - accepted.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {name!r}")
    opening = {name: keywords[name] for name in keywords.keys() & OpenKeywords.__optional_keys__}
    rest = {name: value for name, value in keywords.items() if name not in opening}
    return cast(OpenKeywords, opening), rest


def load_as(
    kind: type[BaseCheckpoint[T]], source: Location, keywords: LoadKeywords
) -> dict[str, T]:
    opening, reading = split_keywords(keywords, LoadKeywords)
    with kind(source, **opening) as checkpoint:
        return checkpoint.load(**reading)


def load(source: Location, **keywords: Unpack[LoadKeywords]) -> dict[str, Array]:
    """Read a checkpoint's tensors into NumPy arrays, by dotted name. Nothing in the file is run.

    Args:
        source: A path, a URL, a bytes-like object or a binary file object.
        names: A list of names, one glob pattern or a predicate. By default, all.
        exclude: The same forms, removed from the selection.
        rename: A mapping or a callable from old name to new, applied last.
        root, member, limits, backend, storage_options: As for `open`.
        dtype: `None` keeps dtypes that NumPy has and widens the rest; `"float32"`, `"float64"`,
            `"float16"` or `"bfloat16"` converts floating tensors; `"stored"` converts nothing.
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
        KeyError: A name, pattern, root or member matches nothing.
    """
    return load_as(Checkpoint, source, keywords)


def load_object(source: Location, **keywords: Unpack[ObjectKeywords]) -> Any:
    """Read the whole saved structure, with arrays for tensors and inert values for objects.

    Takes the keywords of `load`, except `root` and those that select by name.
    """
    opening, reading = split_keywords(keywords, ObjectKeywords)
    options = read_options(reading)
    with Checkpoint(source, **opening) as checkpoint, Within(checkpoint.source):
        context, catalogue = checkpoint._context, checkpoint._catalogue
        saved = _loading.structure(context, catalogue, options)
        _loading.warn_of_file(context, catalogue, tensors_expected=False)
        return saved


def open(source: Location, **keywords: Unpack[OpenKeywords]) -> Checkpoint:
    """Open a checkpoint, reading only its metadata.

    Args:
        source: A path, a URL, a bytes-like object or a binary file object.
        root: Keep the names under this dotted prefix, without it. `"auto"` finds the model.
        member: Which checkpoint of a bundle.
        limits: Bounds on what the file can make pthrs do.
        backend: `"rust"` or `"python"`. By default `PTHRS_BACKEND`, else the best installed.
        storage_options: Passed to fsspec, for a URL.
    """
    return Checkpoint(source, **keywords)


def members(
    source: Location,
    *,
    limits: Limits | None = None,
    backend: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """The checkpoints in a bundle, as `member=` names them. A plain checkpoint has none."""
    context = new_context(source, {"limits": limits, "backend": backend})
    with closing(context), Within(context.label):
        return list(locations.examine(context, source, storage_options).members)


def build_info() -> dict[str, str]:
    """The `version`, the default `backend`, and the vector instructions (`simd`) that it uses."""
    backend = _backends.choose(None)
    return {"version": VERSION, "backend": backend.NAME, "simd": backend.simd()}
