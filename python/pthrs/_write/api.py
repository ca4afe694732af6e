"""The public writers. Each gathers its arguments, and says what its source becomes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from .._base.errors import UnsupportedError, Within, listing
from .._base.limits import Limits
from .._base.patterns import Names, Rename
from .._base.progress import ProgressOption
from .._catalogue import Catalogue, new_context
from .._checkpoint import AnySource, catalogue_of, opened
from .._dtype_policy import for_dtype, require_dtype_matches
from .._formats.resolve import Location, label, resolve
from .._formats.weight_names import is_hidden
from .._io.folders import Folder
from .._io.remote.urls import is_url
from .._read.options import Cast, Errors, OpenOptions, Verify, flag, read_options
from .contents import Contents
from .converting import conversion_losses, whole_model
from .destination import AnyDestination, Destination, LocalDestination, StreamDestination
from .flat import FileChoice, FlatContents
from .like import BaseModel
from .memory import open_arrays, open_value
from .model_folder import FolderRewrite, config_for_new_weights
from .options import FormatName, WriteOptions, format_of_suffix, name_of, write_options
from .output import Output, Target
from .overwrite import relative_path, stem_in
from .pipeline import write
from .rewriting import PICKLE, EditedCheckpoint, Edits
from .sharding import Policy
from .structured import PickledContents

_PICKLE_SUFFIXES = (".pkl", ".pickle")
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".tgz")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".nemo")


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
    """Write named arrays, whole or not at all.

    Args:
        tensors: Arrays or torch tensors by name. Names for the same one stay tied in a torch file.
            From an iterator of `(name, array)` pairs, or a mapping that is no `dict`, one tensor
            is held at a time, and the rest wait in a temporary file.
        destination: A path, the URL of a store that fsspec can write to, or a binary file object.
            It is a folder if it ends in a slash, or with `like`, a `policy` or `format="dcp"`.
        dtype: `"float32"`, `"float64"`, `"float16"` or `"bfloat16"` converts weights, and nothing
            else. In a mapping from patterns to those, the first that matches a name decides.
        like: A model's folder or its URL. The output gets that model's names, its config and its
            other files, and so loads with `from_pretrained`.
        format: `"torch"`, `"safetensors"` or `"dcp"`. By default from the suffix; for a folder,
            safetensors, or a distributed checkpoint if the policy splits tensors.
        policy: Decides the shards: `MaxShardSize`, `ShardByDevice` or your own.
        metadata: Text for each safetensors header.
        overwrite: Replace the file, or the folder's weights.
        storage_options: Passed to fsspec, for a URL.

    Returns:
        A `Path` for each file written, or the text of its URL. An index follows its shards.

    Raises:
        FileExistsError: There is an earlier output, and `overwrite` is not set.
        UnsupportedError: The format cannot hold a tensor's name or dtype, or the call would
            destroy something that it has not named.
    """
    options = write_options(
        destination,
        read_options(dtype=dtype),
        format=format,
        policy=policy,
        metadata=metadata,
        overwrite=overwrite,
    )
    place = _destination(destination, options, storage_options, is_folder=like is not None)
    _require_format(place, options)

    def prepare(sources: ExitStack) -> Output:
        if isinstance(tensors, dict):
            arrays = open_arrays(tensors, place.label)
            catalogue = Catalogue(arrays.context, arrays.table)
        else:
            from .spool import spool_tensors

            catalogue = spool_tensors(tensors, place.label, folder=place.temporary_folder())
        sources.enter_context(closing(catalogue.context))
        opening = OpenOptions(storage_options=_options_for(like, storage_options, destination, []))
        return _tensors_output(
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

    No tensor has to fit in memory, and the output appears whole or not at all.

    Args:
        source, names, exclude, rename, root, member, variant, limits, backend, cast, threads,
            progress: As for `load`.
        destination, format, policy, overwrite: As for `save`.
        storage_options: Passed to fsspec, for each URL of the source's protocol. For others, nest
            the options under their protocols, as in `{"s3": {...}}`.
        dtype: As for `save`. By default, tensors keep their stored dtypes. Quantized weights are
            dequantized to a floating one. A mapping's patterns are matched before `rename`.
        like: As for `save`. If that folder has weights, their names and shapes find the model in
            the source, whatever its prefix, unless `root` or `rename` says where it is.
        metadata: Text for each safetensors header. By default, the source's.
        verify: Unless `False`, the CRC of every storage read from is checked.
        errors: `"skip"` leaves out, with a warning, what is damaged or cannot be written.
        executor: Runs one task for each shard. Its workers must see the source and destination.

    Returns:
        As for `save`.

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
        storage_options=_options_for(source, storage_options, source, [destination, like]),
        salvage=read.skip,
    )
    store_options = _options_for(destination, storage_options, source, [like])
    place = _destination(destination, options, store_options, is_folder=like is not None)
    _require_format(place, options)
    base_opening = OpenOptions(
        limits=limits,
        backend=backend,
        storage_options=_options_for(like, storage_options, source, [destination]),
    )

    def prepare(sources: ExitStack) -> Output:
        base = _base(like, place, base_opening, options, sources)
        # With no weights to compare names with, the model is found as `load` would find it.
        finds_root = base and base.shapes is None and root is None and rename is None
        source_opening = opening
        if finds_root and catalogue_of(source) is None:
            source_opening = opening._replace(root="auto")
        catalogue = sources.enter_context(opened(source, source_opening))
        return _tensors_output(
            catalogue, place, options, base, names=names, exclude=exclude, rename=rename
        )

    return write(prepare, place, options, in_place=_may_be_in(place, source))


def _base(
    like: Location | None,
    destination: Destination,
    opening: OpenOptions,
    options: WriteOptions,
    sources: ExitStack,
) -> BaseModel | None:
    return None if like is None else BaseModel(like, destination, opening, options, sources)


def _tensors_output(
    source: Catalogue,
    destination: Destination,
    options: WriteOptions,
    base: BaseModel | None,
    *,
    names: Names | None = None,
    exclude: Names | None = None,
    rename: Rename | None = None,
) -> Output:
    """Return the output of `save` or `convert`."""
    with Within(source.label):
        catalogue = for_dtype(source, options.read)
        require_dtype_matches(catalogue, options.read)
        chosen = catalogue.select(names, exclude)
        is_placed = bool(catalogue.root or catalogue.is_auto or rename is not None)
        is_found = bool(base and base.shapes is not None) and not is_placed
        if base and is_found:
            new_names = base.find_model(catalogue, chosen)
        else:
            new_names = dict(zip(chosen, catalogue.renamed(chosen, rename), strict=True))
        listed = names is not None
        model = whole_model(catalogue, list(new_names), listed=listed, skip=options.read.skip)
        if len(model.names) < len(new_names):
            new_names = {name: new_names[name] for name in model.names}

        if base:
            output = base.output(catalogue, new_names, is_found=is_found)
            (target,) = output.targets
        else:
            choice = _file_choice(destination, options, catalogue, options.format)
            target = Target(FlatContents(catalogue, new_names, choice, options), stem=choice.stem)
            output = Output([target], new_contents=config_for_new_weights(destination, target))
        target.contents.notices += model.notices
        target.losses = partial(
            conversion_losses, source, target.plan.format, options, listed=listed
        )
        return output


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

    Args:
        source, member, variant, limits, backend, cast, threads, progress: As for `load`.
        drop: Dotted paths or glob patterns, under `root`, of the values to remove. In a folder, a
            pattern that matches no value is tried on the files.
        rename: As for `load`. A tensor must stay within the mapping that holds it.
        plain: Leave only what `torch.load(weights_only=True)` accepts, in every pickle.
        root: Make the value under this path the whole. `"auto"` finds the model.
        dtype: As for `save`. torch's own quantized tensors stay quantized.
        destination, storage_options, policy, metadata, verify, overwrite, executor: As for
            `convert`.
        format: By default from the suffix, or else the source's. Only one torch file or a
            distributed checkpoint holds more than tensors.
        errors: `"skip"` leaves out damaged tensors, with a warning.

    Returns:
        As for `save`.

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
        storage_options=_options_for(source, storage_options, source, [destination]),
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
    store_options = _options_for(destination, storage_options, source, [])

    if _could_be_folder(destination, options):
        place = _destination(destination, options, store_options, is_folder=True)
        written = _rewrite_folder(source, place, opening, edits, options)
        if written is not None:
            return written
    is_folder = (
        not options.format and not is_url(destination) and os.path.isdir(name_of(destination))
    )
    place = _destination(destination, options, store_options, is_folder=is_folder)
    in_place = _may_be_in(place, source)

    def prepare(sources: ExitStack) -> Output:
        catalogue = sources.enter_context(opened(source, opening))
        with Within(catalogue.label):
            checkpoint = EditedCheckpoint(catalogue, edits, options, in_place=in_place)
            return _rewritten_output(checkpoint, place, options)

    return write(prepare, place, options, in_place=in_place)


def _rewrite_folder(
    source: AnySource,
    destination: Destination,
    opening: OpenOptions,
    edits: Edits,
    options: WriteOptions,
) -> list[Any] | None:
    """Rewrite a folder, or the subfolder that `member` names. Return None for any other source."""
    location: Any = source
    if (catalogue := catalogue_of(source)) is not None:
        with opened(source, opening):  # which refuses the keywords that come too late
            location = catalogue.location
        opening = catalogue.options._replace(root="auto" if catalogue.is_auto else None)
        root = catalogue.subroot if catalogue.is_auto else catalogue.root
        edits = edits._replace(root=".".join(filter(None, [root, edits.root])) or None)
    if not isinstance(location, str | os.PathLike):
        return None
    if not (is_url(location) or os.path.isdir(location) or os.path.isfile(location)):
        return None  # A pipe can be read only once.
    with closing(new_context(location, opening)) as context:
        with Within(context.label):
            resolved = resolve(context, location, opening.storage_options)
            folder = resolved.subfolder(opening.member) if opening.member else resolved.folder
        if folder is None or resolved.index is not None:
            return None
        prefix = f"{opening.member.strip('/')}/" if opening.member else resolved.top
        if prefix and not resolved.is_archive:
            location = f"{os.fsdecode(location).rstrip('/')}/{prefix}"
            prefix = ""
        plan = FolderRewrite(
            context,
            folder,
            destination,
            source=location,
            prefix=prefix,
            opening=opening,
            edits=edits,
            options=options,
        )
        return write(plan.output, destination, options, in_place=_may_be_in(destination, location))


def _rewritten_output(
    checkpoint: EditedCheckpoint, destination: Destination, options: WriteOptions
) -> Output:
    """Return the output of `rewrite` for one checkpoint."""
    checkpoint.require_matches()
    catalogue = checkpoint.catalogue
    _require_nothing_beside(catalogue)
    file_format = options.format
    if file_format is None and options.policy is None:
        file_format = _format_like_source(catalogue, destination)
    choice = _file_choice(destination, options, catalogue, file_format)
    contents = checkpoint.contents(choice)
    target = Target(contents, stem=choice.stem)
    target.losses = partial(checkpoint.losses, contents, target.plan.format)
    if lost := checkpoint.without_a_place(contents, target.plan.format):
        contents.notices.append(f"the output has no place for {' and '.join(lost)}")
    return Output([target], new_contents=config_for_new_weights(destination, target))


def _require_nothing_beside(catalogue: Catalogue) -> None:
    """Raise if the source is an archive whose other files one checkpoint could not keep."""
    found = catalogue.opened
    if not (found and found.resolved.is_archive and found.weight_set) or catalogue.options.member:
        return
    folder: Folder = found.resolved.root  # type: ignore[assignment]
    paths = (below + name for below, names in folder.walk() for name in names)
    read = {*found.weight_set.paths, *catalogue.context.files}
    others = [
        path
        for path in paths
        if not (path.endswith("/") or path in read or any(map(is_hidden, path.split("/"))))
        and not path.startswith("__MACOSX/")
    ]
    if others:
        raise UnsupportedError(
            f"the archive also holds {listing(others)}, which one file cannot keep; write to a "
            f"folder, or name the weights alone with member={found.weight_set.member!r}"
        )


def _format_like_source(catalogue: Catalogue, destination: Destination) -> Any:
    """Return the format for a destination whose suffix names none."""
    saved_format = catalogue.table.format
    if destination.file_name is not None:
        suffix = os.path.splitext(destination.file_name)[1].lower()
        keeps_suffix = suffix == os.path.splitext(catalogue.label)[1].lower()
        # torch.save is often given a name that ends in .tar, .zip or .pkl.
        is_archive = bool(catalogue.opened and catalogue.opened.resolved.is_archive)
        if suffix in _COMPRESSED_SUFFIXES or (suffix in _ARCHIVE_SUFFIXES and is_archive):
            raise UnsupportedError(
                f"pthrs writes no compressed files or archives, which {suffix} would promise; "
                "write a folder or a .pt file, and pack that"
            )
        is_pickle = saved_format == "pickle" if keeps_suffix else suffix in _PICKLE_SUFFIXES
        if is_pickle:
            return PICKLE
    if saved_format in ("safetensors", "huggingface"):
        return "safetensors"
    return "dcp" if saved_format == "dcp" and destination.is_folder else "torch"


def save_object(
    value: Any,
    destination: AnyDestination,
    *,
    dtype: Any = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Any]:
    """Write nested values as a torch file, whole or not at all.

    Args:
        value: All that `load_object` gives is written as it was saved, with identity and cycles
            kept. Other arrays become tensors, and anything else is pickled as usual.
        destination, dtype, overwrite, storage_options: As for `save`.

    Returns:
        The file's path, in a list.

    Raises:
        FileExistsError: There is such a file, and `overwrite` is not set.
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


def require_torch_suffix(destination: AnyDestination) -> None:
    if format_of_suffix(name_of(destination)) not in (None, "torch"):
        raise ValueError(
            f"{label(destination)}: save_object writes only torch files; save writes flat tensors "
            "in the format that this suffix names"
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
    place = _destination(destination, options, storage_options)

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


# Arguments


def _destination(
    destination: Any,
    options: WriteOptions,
    storage_options: Mapping[str, Any] | None,
    *,
    is_folder: bool = False,
) -> Destination:
    """Return the place to write. It is a folder if the caller, or `is_folder`, says so."""
    is_folder = is_folder or _names_a_folder(destination, options)
    if not isinstance(destination, str | os.PathLike):
        if not hasattr(destination, "write"):
            raise TypeError(
                "destination must be a path, a URL or a binary file object, not "
                f"{type(destination).__name__}"
            )
        return StreamDestination(destination, label(destination), is_folder=is_folder)
    path = os.fsdecode(destination)
    if not path:
        raise ValueError("destination is empty; use '.' for the current folder")
    if is_url(destination):
        from .upload import remote_destination

        return remote_destination(
            path, is_folder=is_folder, overwrite=options.overwrite, options=storage_options or {}
        )
    return LocalDestination(path, is_folder=is_folder, overwrite=options.overwrite)


def _names_a_folder(destination: object, options: WriteOptions) -> bool:
    ends_in_slash = name_of(destination).endswith(("/", os.sep))
    return ends_in_slash or options.policy is not None or options.format == "dcp"


def _could_be_folder(destination: object, options: WriteOptions) -> bool:
    """Return whether `rewrite` takes a destination for a folder, given a folder as the source."""
    if not isinstance(destination, str | os.PathLike):
        return False
    path = name_of(destination)
    suffixes = _PICKLE_SUFFIXES + _COMPRESSED_SUFFIXES + _ARCHIVE_SUFFIXES
    names_a_file = format_of_suffix(path) or path.lower().endswith(suffixes)
    return _names_a_folder(destination, options) or not (names_a_file or os.path.isfile(path))


def _require_format(destination: Destination, options: WriteOptions) -> None:
    if options.format is None and not destination.is_folder:
        raise ValueError(
            f"{destination.label}: the suffix names no format; end it in .safetensors or .pt, or "
            f"in {os.sep} for a folder, pass format=, or pass a policy to write a folder of shards"
        )


def _file_choice(
    destination: Destination, options: WriteOptions, catalogue: Catalogue, file_format: str | None
) -> FileChoice:
    stem = stem_in(destination, catalogue)
    return FileChoice(
        file_format,
        options.policy,
        stem,
        single_name=destination.file_name,
        always_indexed=options.policy is not None and not stem.is_adapter,
    )


def _may_be_in(destination: Destination, source: AnySource) -> bool:
    """Return whether a source is the destination, or lies directly in it."""
    path = relative_path(destination, catalogue_of(source) or source)
    return path is not None and "/" not in path


def _options_for(
    location: object,
    storage_options: Mapping[str, Any] | None,
    source: object,
    others: list[object],
) -> Mapping[str, Any] | None:
    """Return the part of `storage_options` that is meant for one of a call's locations.

    Options that are not nested under a protocol go only to the protocol of the call's first URL, so
    that one server's credentials are never sent to another kind.
    """
    if not storage_options:
        return storage_options
    protocols = [_protocol(each) for each in (source, location, *others) if is_url(each)]
    if not is_url(location):
        return None if protocols else storage_options
    protocol = _protocol(location)
    if isinstance(storage_options.get(protocol), Mapping) and "::" not in str(location):
        nested: Mapping[str, Any] = storage_options[protocol]
        return nested
    if protocol != protocols[0]:
        return None
    return {
        key: value
        for key, value in storage_options.items()
        if key not in protocols[1:] or key == protocol
    }


def _protocol(url: object) -> str:
    """Return the protocol of a URL, or of a chain's last link."""
    return str(url).rpartition("::")[2].partition("://")[0].lower()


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
