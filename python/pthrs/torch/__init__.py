"""Checkpoints as torch tensors, in their stored dtypes. The only module that imports torch."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._api import load_as
from .._base.dtypes import DTYPES, Array, carrier
from .._base.errors import UnsupportedError
from .._base.limits import Limits
from .._base.progress import ProgressOption
from .._checkpoint import BaseCheckpoint
from .._formats.locations import Location
from .._read.buffers import as_array
from .._read.computed import Scheme
from .._read.options import Cast, Errors, ReadOptions, Verify, read_options
from .._selection import Names, Rename

__all__ = ["Checkpoint", "load", "open", "save", "save_object"]

if TYPE_CHECKING:
    from ._saving import save, save_object
else:
    # Imported when first used, so that a program that only reads starts sooner.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import _saving

        (function := getattr(_saving, name)).__module__ = __name__
        return globals().setdefault(name, function)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(
            f"torch {torch.__version__} has no {name}; convert it with dtype=, or use pthrs.load"
        )
    return dtype


def _needs_bits(name: str) -> bool:
    """Whether every release of torch takes it from NumPy only as signed integers of its width."""
    return DTYPES[name].carrier.startswith("uint") and name != "uint8"


def _tensors(name: str, arrays: list[Array], schemes: list[Any]) -> list[torch.Tensor]:
    """Tensors over the memory of arrays that hold this dtype."""
    if DTYPES[name].kind == "quantized":
        return list(map(_quantized, arrays, repeat(name), schemes))
    if not _needs_bits(name):
        return list(map(torch.from_numpy, arrays))
    signed = map(np.ndarray.view, arrays, repeat(np.dtype(f"i{DTYPES[name].width}")))
    return list(map(torch.Tensor.view, map(torch.from_numpy, signed), repeat(_dtype(name))))


def _quantized(integers: Array, name: str, scheme: Scheme) -> torch.Tensor:
    """Built as `torch.load` builds it: an empty tensor with the scheme, set to the storage."""
    (scale, zero, axis), dtype = scheme, _dtype(name)
    if axis is None:
        tensor = torch._empty_affine_quantized([0], scale=scale, zero_point=zero, dtype=dtype)
    else:
        tensor = torch._empty_per_channel_affine_quantized(
            [0],
            scales=torch.from_numpy(scale.copy()),
            zero_points=torch.from_numpy(zero.astype("f4" if zero.dtype.kind == "f" else "i8")),
            axis=axis,
            dtype=dtype,
        )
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


def _refusal(out: torch.Tensor) -> str | None:
    """Why a tensor's memory cannot simply be written to."""
    if torch.nn.parameter.is_lazy(out):
        return "is not initialized yet"
    if out.device.type != "cpu":
        return f"is on {out.device}; read into a CPU tensor, pinned if you like, and copy that"
    if out.layout != torch.strided or out.is_nested or out.is_quantized:
        return "is sparse, nested or quantized"
    if out.is_conj() or out.is_neg():
        return "is a lazily conjugated or negated view"
    if _name(out.dtype) not in DTYPES:
        return f"has dtype {out.dtype}, which no tensor can be read as"
    if type(out).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(out).__name__}; pass the plain tensor that holds its values"
    last = sum((n - 1) * step for n, step in zip(out.shape, out.stride(), strict=True))
    needed = (out.storage_offset() + last + 1) * out.element_size()
    if out.numel() and needed > out.untyped_storage().nbytes():
        return "has had its storage freed or shrunk"
    return None


class _Memory:
    """Lends a tensor's memory to NumPy. `Tensor.numpy` would make its storage unresizable."""

    def __init__(self, tensor: torch.Tensor, dtype: np.dtype[Any]) -> None:
        self._storage = tensor.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(tensor.shape),
            "strides": tuple(step * dtype.itemsize for step in tensor.stride()),
            "typestr": dtype.str,
            "data": (tensor.data_ptr(), False),
        }


class Checkpoint(BaseCheckpoint[torch.Tensor]):
    """As `pthrs.Checkpoint`, giving torch tensors and taking them as `out`."""

    @staticmethod
    def _options(*, dtype: Any = None, **others: Any) -> ReadOptions:
        dtype = _name(dtype) if isinstance(dtype, torch.dtype) else dtype
        return read_options(dtype=dtype, **others)._replace(raw=True, wrap=_tensors)

    @staticmethod
    def _as_array(out: Any) -> tuple[Array, str | None]:
        if not isinstance(out, torch.Tensor):
            return as_array(out)
        if reason := _refusal(out):
            raise TypeError(f"out {reason}")
        # As after any write in place, autograd must refuse a graph that saved the old values.
        if not out.is_inference():
            torch.autograd.graph.increment_version(out)
        name = _name(out.dtype)
        if not out.numel():  # and so it may have no address
            return np.empty(out.shape, carrier(name)), name
        return np.asarray(_Memory(out, carrier(name))), name


def load(
    source: Location,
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
) -> dict[str, torch.Tensor]:
    """As `pthrs.load`, giving CPU tensors in their stored dtypes. Nothing in the file is run.

    Tied weights are one tensor, and quantized tensors stay quantized. `dtype` may be a
    `torch.dtype`. With `mmap=True` the tensors are copy-on-write: writable, leaving the file alone.
    """
    return load_as(Checkpoint, locals())


def open(
    source: Location,
    *,
    root: str | None = None,
    member: str | None = None,
    variant: str | None = None,
    limits: Limits | None = None,
    backend: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """As `pthrs.open`, giving a checkpoint whose values are torch tensors."""
    return Checkpoint(**locals())
