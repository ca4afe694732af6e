"""Dtypes as torch names them, and arrays as torch tensors over the same memory."""

from functools import cache
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from .._base.dtypes import DTYPES, NAMES, Array
from .._base.errors import UnsupportedError
from .._catalogue import Catalogue
from .._read.buffers import converts
from .._read.computed import Scheme
from .._table.records import Shape
from .._table.vectors import unpadded


class ShapeAndDtype(NamedTuple):
    """As much of a `TensorInfo` as a loader needs. Making thousands of those would be slow."""

    shape: Shape
    dtype: str


def shapes_and_dtypes(catalogue: Catalogue, names: list[str]) -> dict[str, ShapeAndDtype]:
    """Return the shape and the stored dtype of each of these tensors."""
    tensors, slots, _ = catalogue.columns(names)
    shapes = unpadded(tensors.shape[:, slots], tensors.ndim[slots])
    dtypes = map(NAMES.__getitem__, tensors.dtype[slots].tolist())
    found = dict(zip(names, map(ShapeAndDtype, shapes, dtypes), strict=True))
    # The columns do not describe the unusual ones.
    for at in tensors.special[slots].nonzero()[0].tolist():
        tensor = catalogue.tensor(names[at])
        found[names[at]] = ShapeAndDtype(tensor.shape, tensor.dtype)
    return found


@cache
def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name, such as `"bfloat16"`."""
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    """Return the dtype of this name, or raise if this release of torch lacks it."""
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(
            f"torch {torch.__version__} has no {name}; convert it with dtype=, or use pthrs.load"
        )
    return dtype


@cache
def can_convert(stored: str, dtype: torch.dtype) -> bool:
    """Return whether values of a stored dtype can be read straight into a tensor of another."""
    wanted = dtype_name(dtype)
    return stored in DTYPES and wanted in DTYPES and converts(stored, wanted)


def is_wide_float(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's dtype is one for weights, and not for their codes."""
    return bool(tensor.is_floating_point() and tensor.element_size() > 1)


@cache
def _signed_carrier(name: str) -> np.dtype[Any] | None:
    """Return the signed integers as which every release of torch takes a dtype, if it needs any."""
    if DTYPES[name].carrier.startswith("uint") and name != "uint8":
        return np.dtype(f"i{DTYPES[name].width}")
    return None


def as_tensors(name: str, arrays: list[Array], schemes: list[Any]) -> list[torch.Tensor]:
    """Return tensors over the memory of arrays that hold this dtype."""
    if DTYPES[name].kind == "quantized":
        return list(map(_quantized, arrays, repeat(name), schemes))
    signed = _signed_carrier(name)
    if signed is None:
        return list(map(torch.from_numpy, arrays))
    dtype = torch_dtype(name)
    return [torch.from_numpy(array.view(signed)).view(dtype) for array in arrays]


def empty_quantized(
    name: str, device: torch.device, scale: Any, zero: Any, axis: int | None = None
) -> torch.Tensor:
    """Return a tensor with a scheme, to be set to a storage, as `torch.load` builds one."""
    dtype = torch_dtype(name)
    if axis is None:
        return torch._empty_affine_quantized(
            [0], scale=scale, zero_point=zero, dtype=dtype, device=device
        )
    zeros = zero.to(device, torch.float32 if zero.is_floating_point() else torch.int64)
    return torch._empty_per_channel_affine_quantized(
        [0], scales=scale.to(device), zero_points=zeros, axis=axis, dtype=dtype, device=device
    )


def _quantized(integers: Array, name: str, scheme: Scheme) -> torch.Tensor:
    """Return a quantized tensor of these integers."""
    scale, zero, axis = scheme
    if axis is not None:
        scale = torch.from_numpy(scale.copy())
        zero = torch.from_numpy(zero.copy())
    tensor = empty_quantized(name, torch.device("cpu"), scale, zero, axis)
    unpacked = torch.from_numpy(integers)
    packing = DTYPES[name].packing
    stored = unpacked if packing == 1 else torch.from_numpy(_packed(integers, packing))
    return tensor.set_(stored.untyped_storage(), 0, unpacked.shape, unpacked.stride())


def _packed(integers: Array, packing: int) -> Array:
    """Return several values to a byte. torch packs across rows, but allocates as if it did not."""
    row_length = integers.shape[-1] if integers.ndim else 1
    rows = integers.size // max(row_length, 1)
    packed = np.zeros(rows * -(-row_length // packing), np.uint8)
    for place in range(packing):
        values = integers.reshape(-1)[place::packing]
        packed[: len(values)] |= values << np.uint8(place * 8 // packing)
    return packed
