"""Arrays as torch tensors over the same memory."""

from functools import cache
from itertools import repeat
from typing import Any

import numpy as np
import torch

from .._base.dtypes import DTYPES, Array
from .._base.errors import UnsupportedError
from .._read.computed import Scheme


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(
            f"torch {torch.__version__} has no {name}; convert it with dtype=, or use pthrs.load"
        )
    return dtype


def _needs_bits(name: str) -> bool:
    """Whether every release of torch takes it from NumPy only as signed integers of its width."""
    return DTYPES[name].carrier.startswith("uint") and name != "uint8"


def as_tensors(name: str, arrays: list[Array], schemes: list[Any]) -> list[torch.Tensor]:
    """Tensors over the memory of arrays that hold this dtype."""
    if DTYPES[name].kind == "quantized":
        return list(map(_quantized, arrays, repeat(name), schemes))
    if not _needs_bits(name):
        return list(map(torch.from_numpy, arrays))
    signed = map(np.ndarray.view, arrays, repeat(np.dtype(f"i{DTYPES[name].width}")))
    return list(map(torch.Tensor.view, map(torch.from_numpy, signed), repeat(torch_dtype(name))))


def empty_quantized(
    name: str, device: torch.device, scale: Any, zero: Any, axis: int | None = None
) -> torch.Tensor:
    """A tensor with a scheme, to be set to a storage, as `torch.load` builds a quantized one."""
    common: dict[str, Any] = {"dtype": torch_dtype(name), "device": device}
    if axis is None:
        return torch._empty_affine_quantized([0], scale=scale, zero_point=zero, **common)
    zeros = zero.to(device, torch.float32 if zero.is_floating_point() else torch.int64)
    return torch._empty_per_channel_affine_quantized(
        [0], scales=scale.to(device), zero_points=zeros, axis=axis, **common
    )


def _quantized(integers: Array, name: str, scheme: Scheme) -> torch.Tensor:
    scale, zero, axis = scheme
    if axis is not None:
        scale, zero = torch.from_numpy(scale.copy()), torch.from_numpy(zero.copy())
    tensor = empty_quantized(name, torch.device("cpu"), scale, zero, axis)
    plain, packing = torch.from_numpy(integers), DTYPES[name].packing
    held = plain if packing == 1 else torch.from_numpy(_packed(integers, packing))
    return tensor.set_(held.untyped_storage(), 0, plain.shape, plain.stride())


def _packed(integers: Array, packing: int) -> Array:
    """Several values to a byte. torch packs across rows, but allocates as if they were padded."""
    row = integers.shape[-1] if integers.ndim else 1
    packed = np.zeros(integers.size // max(row, 1) * -(-row // packing), np.uint8)
    for place in range(packing):
        values = integers.reshape(-1)[place::packing]
        packed[: len(values)] |= values << np.uint8(place * 8 // packing)
    return packed
