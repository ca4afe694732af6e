"""The public writers. Each gathers its arguments, and says what its source becomes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from typing import Any

from .._base.errors import Within
from .._base.limits import Limits
from .._base.patterns import Names, Rename
from .._base.progress import ProgressOption
from .._catalogue import Catalogue
from .._checkpoint import AnySource, catalogue_of, opened
from .._formats.resolve import Location
from .._io.remote.urls import is_url
from .._read.options import Cast, Errors, OpenOptions, Verify, flag, read_options
from .config import config_for_new_weights
from .contents import Contents
from .converting import tensors_output
from .destination import AnyDestination, Destination
from .flat import FileChoice
from .like import BaseModel
from .memory import open_arrays, open_value
from .model_folder import rewrite_folder
from .options import (
    FormatName,
    WriteOptions,
    could_be_folder,
    destination_of,
    name_of,
    options_for,
    require_format,
    require_torch_suffix,
    write_options,
)
from .output import Output, Target
from .overwrite import may_be_in, require_free_name
from .pipeline import write
from .rewriting import EditedCheckpoint, Edits, rewritten_output
from .sharding import Policy
from .structured import PickledContents


def save(
    tensors: Mapping[str, Any] | Iterable[tuple[str, Any]],
    destination: AnyDestination,
    *,
    dtype: Any = None,
    like: Location | None = None,
    format: FormatName | None = None,
    policy: Policy | None = None,
    metadata: Mapping[str, str] | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Any]:
    """Write named arrays as a file or a folder of shards, whole or not at all.

    Args:
        tensors: Arrays or torch tensors by name. Names for the same one stay tied in a torch file.
            From an iterator of `(name, array)` pairs, or a mapping that is not a `dict`, one tensor
            is held at a time, and the rest wait in a temporary file.
        destination: A path, the URL of a store that fsspec can write to, or a binary file object.
            It is a folder if it ends in a slash, or with `like`, a `policy` or `format="dcp"`.
        dtype: `"float32"`, `"float64"`, `"float16"` or `"bfloat16"` converts weights, and nothing
            else. In a mapping from patterns to dtypes, the first pattern that matches a name
            decides. By default, tensors keep their dtypes.
        like: A model's folder or its URL. The output gets that model's names, its config and its
            other files, and so loads with `from_pretrained`.
        format: `"torch"`, `"safetensors"` or `"dcp"`. By default it follows the suffix. A folder is
            safetensors, or a distributed checkpoint if the policy splits tensors.
        policy: Decides the shards: `MaxShardSize`, `ShardByDevice` or your own.
        metadata: Text for each safetensors header.
        overwrite: Replace the file, or the folder's weights.
        storage_options: For a URL: credentials and other settings of its store.

    Returns:
        A `Path` for each file written, or the text of its URL. An index follows its shards. For a
            file object, the list is empty.

    Raises:
        FileExistsError: There is an earlier output, and `overwrite` is not set.
        UnsupportedError: The format cannot hold a tensor's name or dtype, or the call would destroy
            something that it has not named.
    """
    options = write_options(
        destination,
        read_options(dtype=dtype),
        format=format,
        policy=policy,
        metadata=metadata,
        overwrite=overwrite,
    )
    place = destination_of(destination, options, storage_options, is_folder=like is not None)
    require_format(place, options)

    def prepare(sources: ExitStack) -> Output:
        if isinstance(tensors, dict):
            arrays = open_arrays(tensors, place.label)
            catalogue = Catalogue(arrays.context, arrays.table)
        else:
            from .spool import spool_tensors

            # An iterator can be read only once, and that may take hours.
            require_free_name(place, allowed=options.overwrite)
            catalogue = spool_tensors(tensors, place.label, folder=place.temporary_folder())
        sources.enter_context(closing(catalogue.context))
        opening = OpenOptions(storage_options=options_for(like, storage_options, destination, []))
        return tensors_output(
            catalogue, place, options, _base(like, place, opening, options, sources)
        )

    return write(prepare, place, options)


def convert(
    source: AnySource,
    destination: AnyDestination,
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
    like: Location | None = None,
    format: FormatName | None = None,
    policy: Policy | None = None,
    metadata: Mapping[str, str] | None = None,
    overwrite: bool = False,
    executor: Executor | None = None,
) -> list[Any]:
    """Write a checkpoint's tensors alone, in another format, dtype or sharding.

    The epoch, the settings and other values are not carried over: `rewrite` keeps those. No tensor
    has to fit in memory, and the output appears whole or not at all.

    `destination`, `format`, `policy` and `overwrite` are as for `save`. The other arguments that
    are not described here are those of `load`.

    Args:
        storage_options: Settings for each URL that has the protocol of the call's first URL. For
            different stores, nest them under their protocols, as in `{"s3": {...}}`.
        dtype: As for `save`. A floating dtype also dequantizes quantized weights. A mapping's
            patterns are matched before `rename`.
        like: As for `save`. If that folder has weights, their names and shapes find the model in
            the source, whatever its prefix, unless `root` or `rename` says where it is.
        metadata: Text for each safetensors header. By default, the source's.
        verify: Unless it is `False`, the CRC of every storage that is read from is checked, since
            the output has new CRCs or none.
        errors: `"skip"` leaves out what is damaged or cannot be written, with a warning. Damage
            shows only on reading, so the conversion then starts over, and calls the policy again.
        executor: Runs one task for each shard. Its workers must see the source and destination.

    Returns:
        The files written, as from `save`.

    Raises:
        FileExistsError: There is an earlier output, and `overwrite` is not set.
        UnsupportedError: The output would not be a whole model, the format cannot hold a tensor's
            name or dtype, or the call would destroy something that it has not named.
    """
    read = read_options(
        dtype=dtype, cast=cast, verify=verify, errors=errors, threads=threads, progress=progress
    )
    options = write_options(
        destination,
        read,
        format=format,
        policy=policy,
        metadata=metadata,
        overwrite=overwrite,
        executor=executor,
    )
    opening = OpenOptions(
        root=root,
        member=member,
        variant=variant,
        limits=limits,
        backend=backend,
        storage_options=options_for(source, storage_options, source, [destination, like]),
        salvage=read.skip,
    )
    store_options = options_for(destination, storage_options, source, [like])
    place = destination_of(destination, options, store_options, is_folder=like is not None)
    require_format(place, options)
    base_opening = OpenOptions(
        limits=limits,
        backend=backend,
        storage_options=options_for(like, storage_options, source, [destination]),
    )

    def prepare(sources: ExitStack) -> Output:
        base = _base(like, place, base_opening, options, sources)
        # With no weights to compare names with, the model is found as `load` would find it.
        finds_root = base and base.shapes is None and root is None and rename is None
        source_opening = opening
        if finds_root and catalogue_of(source) is None:
            source_opening = opening._replace(root="auto")
        catalogue = sources.enter_context(opened(source, source_opening))
        return tensors_output(
            catalogue, place, options, base, names=names, exclude=exclude, rename=rename
        )

    return write(prepare, place, options, in_place=may_be_in(place, source))


def _base(
    like: Location | None,
    destination: Destination,
    opening: OpenOptions,
    options: WriteOptions,
    sources: ExitStack,
) -> BaseModel | None:
    return None if like is None else BaseModel(like, destination, opening, options, sources)


def rewrite(
    source: AnySource,
    destination: AnyDestination,
    *,
    drop: str | Iterable[str] | None = None,
    rename: Rename | None = None,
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
) -> list[Any]:
    """Write the same checkpoint with changes, and keep all the rest of it.

    Classes, parameters, attributes, shared storages and cycles are kept, and nothing is run. So
    unless it is `plain`, the output is as dangerous to unpickle as the source. No storage has to
    fit in memory, and the output appears whole or not at all, even in the source's place.

    A folder that goes to a folder stays one that its library loads: the model's weights are
    rewritten under their own names, the other files are copied, and `config.json` gets the new
    dtype.

    The arguments that are not described here are those of `convert`.

    Args:
        drop: Patterns, under `root`, for the values to remove, tensors or not. In a folder, a
            pattern that matches no value is tried on the files. An exact file name, or a pattern
            with a slash, is tried on the files first.
        rename: As for `load`. A tensor must stay within the mapping that holds it.
        plain: Leave only what `torch.load(weights_only=True)` accepts, in every pickle.
        root: Make the value under this path the whole. `"auto"` finds the model.
        dtype: As for `save`. torch's own quantized tensors stay quantized.
        format: By default from the suffix, or else the source's. Only a single torch file or a
            distributed checkpoint can hold more than tensors.
        errors: `"skip"` leaves out damaged tensors, with a warning.

    Returns:
        The files written, as from `save`.

    Raises:
        KeyError: `root`, or a pattern or key of `drop`, `rename` or `dtype`, matches nothing.
        FileExistsError: There is an earlier output, and `overwrite` is not set.
        UnsupportedError: The source holds code, or values that the format has no place for, or the
            call would destroy something that it has not named.
    """
    read = read_options(
        dtype=dtype, cast=cast, verify=verify, errors=errors, threads=threads, progress=progress
    )
    options = write_options(
        destination,
        read,
        format=format,
        policy=policy,
        metadata=metadata,
        overwrite=overwrite,
        executor=executor,
    )
    opening = OpenOptions(
        root=root,
        member=member,
        variant=variant,
        limits=limits,
        backend=backend,
        storage_options=options_for(source, storage_options, source, [destination]),
        salvage=read.skip,
    )
    opening.check()
    # The model is found while the file is parsed. Any other root may hold no tensor.
    opening = opening._replace(root=root if root == "auto" else None)
    edits = Edits(
        root=None if root == "auto" else root,
        drop=_patterns(drop),
        rename=rename,
        plain=flag("plain", plain),
    )
    store_options = options_for(destination, storage_options, source, [])

    if could_be_folder(destination, options):
        place = destination_of(destination, options, store_options, is_folder=True)
        written = rewrite_folder(source, place, opening, edits, options)
        if written is not None:
            return written
    is_folder = (
        not options.format and not is_url(destination) and os.path.isdir(name_of(destination))
    )
    place = destination_of(destination, options, store_options, is_folder=is_folder)
    in_place = may_be_in(place, source)

    def prepare(sources: ExitStack) -> Output:
        catalogue = sources.enter_context(opened(source, opening))
        with Within(catalogue.label):
            checkpoint = EditedCheckpoint(catalogue, edits, options, in_place=in_place)
            return rewritten_output(checkpoint, place, options)

    return write(prepare, place, options, in_place=in_place)


def save_object(
    value: Any,
    destination: AnyDestination,
    *,
    dtype: Any = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Any]:
    """Write nested values as a torch file, whole or not at all.

    What `load_object` gave is written as it was saved: dtypes such as bfloat16, parameters,
    attributes, containers, objects, NumPy arrays, shared references and cycles. An array is written
    as it now is if you put it there (a copy counts), loaded it with a floating `dtype`, or edited
    it so that its saved dtype no longer holds it exactly.

    Other arrays become row-major CPU tensors, each in its own storage unless tied. Any other value
    is pickled as usual. The other arguments are those of `save`.

    Returns:
        The file's path, in a list.

    Raises:
        FileExistsError: There is such a file, and `overwrite` is not set.
        UnsupportedError: It holds a quantized or nested tensor that `load_object` gave. `rewrite`
            and `pthrs.torch` keep those.
    """
    require_torch_suffix(destination)
    return write_value(
        value,
        destination,
        dtype=dtype,
        overwrite=overwrite,
        storage_options=storage_options,
        arrays_as_tensors=True,
    )


def write_value(
    value: Any,
    destination: AnyDestination,
    *,
    dtype: Any,
    overwrite: bool,
    storage_options: Mapping[str, Any] | None,
    arrays_as_tensors: bool,
) -> list[Any]:
    """Do the work of `save_object`. For torch's, NumPy's arrays stay NumPy's."""
    read = read_options(dtype=dtype)
    options = write_options(destination, read, format="torch", overwrite=overwrite)
    place = destination_of(destination, options, storage_options)

    def prepare(sources: ExitStack) -> Output:
        with Within(place.label):
            saved = open_value(value, place.label, arrays_as_tensors=arrays_as_tensors)
            choice = FileChoice("torch", single_name=place.file_name)
            contents: Contents
            if options.read.float_targets() or options.read.patterns:
                # Which tensors are weights, and what they are called, shows only in the pickle.
                catalogue = Catalogue(saved.context, saved.parse())
                checkpoint = EditedCheckpoint(catalogue, Edits(), options, in_place=False)
                checkpoint.require_matches()
                contents = checkpoint.contents(choice)
            else:
                name = place.file_name or choice.stem.single(".bin")
                contents = PickledContents(saved, options, file_name=name)
            target = Target(contents)
            return Output([target], new_contents=config_for_new_weights(place, target))

    return write(prepare, place, options)


def _patterns(drop: object) -> tuple[str, ...]:
    if drop is None:
        return ()
    patterns: list[Any] = (
        list(drop) if isinstance(drop, Iterable) and not isinstance(drop, str) else [drop]
    )
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"drop takes paths or patterns as text, not {pattern!r}")
    return tuple(dict.fromkeys(patterns))
