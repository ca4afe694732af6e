"""The keywords that say how to write, checked before anything is opened."""

import os
import sys
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Literal, NamedTuple, TypeAlias

from .._base.errors import UnsupportedError
from .._read.options import ReadOptions, flag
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
