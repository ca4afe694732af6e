"""Checkpoints as torch tensors, in their stored dtypes. The only module that imports torch."""

from __future__ import annotations

from typing import Any, Unpack

import numpy as np
import torch

from .._api import LoadKeywords, load_as
from .._base.dtypes import DTYPES, Array
from .._base.errors import UnsupportedError
from .._checkpoint import BaseCheckpoint, OpenKeywords
from .._formats.locations import Location
from .._loading import Wrap
from .._model.records import PerChannel, PerTensor
from .._read.buffers import Buffer, as_buffer
from .._read.options import ReadKeywords, ReadOptions, read_options
from .._read.reader import Item

__all__ = ["Checkpoint", "load", "open"]

# Every release of torch exchanges the signed integers with NumPy, and views them as any dtype.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
    """Whether a dtype passes between NumPy and torch only as integers of its width."""
    return DTYPES[name].carrier.startswith("uint") and name != "uint8"


def _tensor(array: Array, name: str, item: Item | None) -> torch.Tensor:
    """A tensor over an array's memory."""
    if DTYPES[name].kind == "quantized":
        assert item is not None
        return _quantized(array, name, item)
    if _needs_bits(name):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_dtype(name))
    return torch.from_numpy(array)


def _quantized(integers: Array, name: str, item: Item) -> torch.Tensor:
    """Built as `torch.load` builds it: an empty tensor with the scheme, set to the storage."""
    scheme, dtype = item.parts[0].tensor.quantization, _dtype(name)
    if isinstance(scheme, PerTensor):
        tensor = torch._empty_affine_quantized(
            [0], scale=scheme.scale, zero_point=scheme.zero_point, dtype=dtype
        )
    else:
        assert isinstance(scheme, PerChannel)
        followed = item.slice.follow(scheme.axis)
        assert followed is not None
        axis, direction = followed
        scales, zeros = (job.out[direction] for job in item.channels)
        tensor = torch._empty_per_channel_affine_quantized(
            [0],
            scales=torch.from_numpy(scales.copy()),
            zero_points=torch.from_numpy(zeros.astype("f4" if zeros.dtype.kind == "f" else "i8")),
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


class Checkpoint(BaseCheckpoint[torch.Tensor]):
    """As `pthrs.Checkpoint`, giving torch tensors and taking them as `out`."""

    def _wrap(self) -> Wrap:
        return _tensor

    def _options(self, keywords: ReadKeywords) -> ReadOptions:
        if isinstance(dtype := keywords.get("dtype"), torch.dtype):
            keywords = keywords | {"dtype": _name(dtype)}
        return read_options(keywords)._replace(
            carriers=True, copy_on_write=True, keep_dtypes=True, torch_layouts=True
        )

    def _buffer(self, out: Any) -> Buffer:
        if not isinstance(out, torch.Tensor):
            return as_buffer(out)
        if reason := _refusal(out):
            raise TypeError(f"out {reason}")
        name, plain = _name(out.dtype), out.detach()
        if not _needs_bits(name):
            return Buffer(plain.numpy(), name)
        bits = plain.view(_INTEGERS[plain.element_size()]).numpy()
        return Buffer(bits.view(DTYPES[name].carrier), name)

    def _overwriting(self, out: Any) -> None:
        # As after any write in place, autograd must refuse a graph that saved the old values.
        if isinstance(out, torch.Tensor) and not out.is_inference():
            torch.autograd.graph.increment_version(out)


def load(source: Location, **keywords: Unpack[LoadKeywords]) -> dict[str, torch.Tensor]:
    """As `pthrs.load`, giving CPU tensors in their stored dtypes. Nothing in the file is run.

    Tied weights are one tensor, and quantized tensors stay quantized. `dtype` may be a
    `torch.dtype`. With `mmap=True` the tensors are copy-on-write: writable, leaving the file alone.
    """
    return load_as(Checkpoint, source, keywords)


def open(source: Location, **keywords: Unpack[OpenKeywords]) -> Checkpoint:
    """As `pthrs.open`, giving a checkpoint whose values are torch tensors."""
    return Checkpoint(source, **keywords)
