"""Saving torch's own tensors, on any device."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._base.errors import quote
from .._formats.resolve import Location
from .._write import api
from .._write.destination import AnyDestination
from .._write.options import FormatName, format_of_suffix, name_of, require_torch_suffix
from .._write.sharding import Policy


def save_object(
    value: Any,
    destination: AnyDestination,
    *,
    dtype: Any = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Any]:
    """Write a value as `torch.save` does, but synced, and whole or not at all.

    `torch.load` gives from it what it would from `torch.save`: parameters, strides, shared
    storages, devices, NumPy arrays, modules and any other object that can be pickled. An inert
    `pthrs.Object` or `pthrs.Global` becomes what it stands for.

    The other arguments are those of `pthrs.save`.

    Returns:
        The file's path, in a list.
    """
    require_torch_suffix(destination)
    return api.write_value(
        value,
        destination,
        dtype=dtype,
        overwrite=overwrite,
        storage_options=storage_options,
        arrays_as_tensors=False,
    )


def save(
    tensors: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]],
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
    """As `pthrs.save`, for tensors on any device.

    One torch file keeps a dict of them as `save_object` does. Otherwise only their values are kept.
    """
    if isinstance(tensors, dict):
        _require_tensors(tensors)
        is_torch = (format or format_of_suffix(name_of(destination))) == "torch"
        if is_torch and like is None and policy is None and not metadata:
            return api.write_value(
                tensors,
                destination,
                dtype=dtype,
                overwrite=overwrite,
                storage_options=storage_options,
                arrays_as_tensors=False,
            )
    return api.save(
        tensors,
        destination,
        dtype=dtype,
        like=like,
        format=format,
        policy=policy,
        metadata=metadata,
        overwrite=overwrite,
        storage_options=storage_options,
    )


def _require_tensors(tensors: Mapping[str, Any]) -> None:
    for name, value in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a str, not {name!r}")
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"{quote(name)} must be a tensor, not a {type(value).__name__}; save takes a flat "
                "mapping of names to tensors, and save_object anything"
            )
