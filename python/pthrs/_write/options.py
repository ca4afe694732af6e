"""The arguments that say where and how to write, checked before anything is opened."""

import os
import sys
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any, Literal, NamedTuple, TypeAlias

from .._base.errors import UnsupportedError
from .._formats.resolve import label
from .._io.remote.urls import is_url
from .._read.options import ReadOptions, flag
from .destination import Destination, LocalDestination, StreamDestination
from .sharding import Policy

FormatName: TypeAlias = Literal["torch", "safetensors", "dcp"]

_FORMATS_BY_SUFFIX: dict[str, FormatName] = {
    ".pt": "torch",
    ".pth": "torch",
    ".bin": "torch",
    ".ckpt": "torch",
    ".pt.tar": "torch",
    ".pth.tar": "torch",
    ".safetensors": "safetensors",
    ".dcp": "dcp",
}
PICKLE_SUFFIXES = (".pkl", ".pickle")
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".tgz")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".nemo")


class WriteOptions(NamedTuple):
    """The keywords of a writing call. `write_options` makes one.

    Attributes:
        format: The one that the caller or the destination's suffix named, if any.
        read: How the source's tensors are read.
    """

    format: FormatName | None
    policy: Policy | None
    metadata: Mapping[str, str] | None
    overwrite: bool
    executor: Executor | None
    read: ReadOptions

    def require_place_for_metadata(self, format: str) -> None:
        if self.metadata and format != "safetensors":
            raise ValueError(f"only safetensors has a place for metadata, not {format!r}")


def write_options(
    destination: object,
    read: ReadOptions,
    *,
    format: FormatName | None = None,
    policy: Policy | None = None,
    metadata: Mapping[str, str] | None = None,
    overwrite: bool = False,
    executor: Executor | None = None,
) -> WriteOptions:
    """Check the keywords of a writing call, and return them as a record."""
    if sys.byteorder != "little":
        raise UnsupportedError("pthrs does not write checkpoints on big-endian machines")
    if format not in (None, "torch", "safetensors", "dcp"):
        raise ValueError(f"format must be 'torch', 'safetensors' or 'dcp', not {format!r}")
    if isinstance(policy, type) or not (policy is None or callable(policy)):
        raise TypeError(
            f"policy must be a callable such as pthrs.MaxShardSize('5GB'), not {policy!r}"
        )
    if not (executor is None or isinstance(executor, Executor)):
        raise TypeError(
            "executor must be a concurrent.futures.Executor, such as a Dask client's "
            f"get_executor(), not {type(executor).__name__}"
        )
    return WriteOptions(
        format=format or format_of_suffix(name_of(destination)),
        policy=policy,
        metadata=_checked_metadata(metadata),
        overwrite=flag("overwrite", overwrite),
        executor=executor,
        # The output gets new CRCs or none, so damage that is not found now never will be.
        read=read._replace(dtype=read.dtype or "stored", verify=read.verify is not False, raw=True),
    )


def name_of(destination: object) -> str:
    """Return a destination's path or URL, or the name of a file object if it has one."""
    if isinstance(destination, str | os.PathLike):
        return os.fsdecode(destination)
    name = getattr(destination, "name", None)
    return name if isinstance(name, str) else ""


def format_of_suffix(path: str) -> FormatName | None:
    lower = path.lower().rstrip("/" + os.sep)
    return next((name for end, name in _FORMATS_BY_SUFFIX.items() if lower.endswith(end)), None)


def _checked_metadata(metadata: object) -> dict[str, str] | None:
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata must map str to str, not {key!r} to {value!r}")
    return dict(metadata)


def destination_of(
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


def could_be_folder(destination: object, options: WriteOptions) -> bool:
    """Return whether `rewrite` takes a destination for a folder, given a folder as the source."""
    if not isinstance(destination, str | os.PathLike):
        return False
    path = name_of(destination)
    suffixes = PICKLE_SUFFIXES + COMPRESSED_SUFFIXES + ARCHIVE_SUFFIXES
    names_a_file = format_of_suffix(path) or path.lower().endswith(suffixes)
    return _names_a_folder(destination, options) or not (names_a_file or os.path.isfile(path))


def require_format(destination: Destination, options: WriteOptions) -> None:
    if options.format is None and not destination.is_folder:
        raise ValueError(
            f"{destination.label}: the suffix names no format; end it in .safetensors or .pt, or "
            f"in {os.sep} for a folder, pass format=, or pass a policy to write a folder of shards"
        )


def require_torch_suffix(destination: object) -> None:
    if format_of_suffix(name_of(destination)) not in (None, "torch"):
        raise ValueError(
            f"{label(destination)}: save_object writes only torch files; save writes flat tensors "
            "in the format that this suffix names"
        )


def options_for(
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
