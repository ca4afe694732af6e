"""Saving torch's own tensors, on any device."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import torch

from .._base.errors import quote
from .._write.output import FormatName, Output
from .._write.plan import Policy
from .._write.saving import check_flat, write_flat
from .._write.saving_objects import torch_file, write_object


def save_object(
    value: Any, destination: str | os.PathLike[str], *, dtype: Any = None, overwrite: bool = False
) -> list[Path]:
    """In place of `torch.save`, whole or not at all, and synced. Returns the path, in a list.

    `torch.load` gives from it what it would from `torch.save`: parameters, strides, shared
    storages, devices, NumPy arrays, modules and any other object that can be pickled. An inert
    `pthrs.Object` or `pthrs.Global` becomes what it stands for.

    Args:
        dtype: Converts floating tensors, as `pthrs.rewrite` does; a mapping does so by pattern.
        overwrite: Replace the file.
    """
    return write_object(value, torch_file(destination, overwrite), dtype, "arrays")


def save(
    tensors: Mapping[str, torch.Tensor],
    destination: str | os.PathLike[str],
    *,
    dtype: Any = None,
    format: FormatName | None = None,
    policy: Policy | None = None,
    metadata: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """As `pthrs.save`, for tensors on any device.

    One torch file keeps them as `save_object` does. Any other output holds only their values.
    """
    check_flat(tensors)
    output = Output(destination, format, policy, metadata, overwrite)
    for name, value in tensors.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"{quote(name)} must be a tensor, not a {type(value).__name__}; save takes a flat "
                "mapping of names to tensors, and save_object anything"
            )
    if output.is_one_torch_file:
        whole = tensors if isinstance(tensors, dict) else dict(tensors)
        return write_object(whole, output, dtype, "arrays")
    copies: dict[Hashable, torch.Tensor] = {}
    devices = [str(tensor.device) for tensor in tensors.values()]
    return write_flat({n: _on_cpu(t, copies) for n, t in tensors.items()}, output, dtype, devices)


def _on_cpu(tensor: torch.Tensor, copies: dict[Hashable, torch.Tensor]) -> torch.Tensor:
    """With its values as stored, and tied as it was. What has none is left to be refused."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return tensor
    if tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    if (key := (tensor.device, tensor.data_ptr() or id(tensor), *view)) not in copies:
        copies[key] = tensor.detach().cpu().resolve_conj().resolve_neg()
    return copies[key]
