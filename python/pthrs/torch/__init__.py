"""Checkpoints as torch tensors, in their stored dtypes. The only package that imports torch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._api import load_as
from .._base.dtypes import DTYPES, Array, carrier
from .._base.errors import Within
from .._base.limits import Limits
from .._base.progress import ProgressOption
from .._checkpoint import BaseCheckpoint, opening
from .._formats.locations import Location
from .._notices import warn_of_file
from .._read.buffers import as_array
from .._read.options import Cast, Errors, ReadOptions, Verify, flag, read_options
from .._selection import Names, Rename
from ._placing import MapLocation, Placer
from ._tensors import as_tensors, dtype_name

__all__ = ["Checkpoint", "load", "load_object", "open", "save", "save_object"]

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
    if dtype_name(out.dtype) not in DTYPES:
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
    def _options(**arguments: Any) -> ReadOptions:
        return read_options(**arguments)._replace(raw=True, wrap=as_tensors)

    @staticmethod
    def _as_array(out: Any) -> tuple[Array, str | None]:
        if not isinstance(out, torch.Tensor):
            return as_array(out)
        if reason := _refusal(out):
            raise TypeError(f"out {reason}")
        # As after any write in place, autograd must refuse a graph that saved the old values.
        if not out.is_inference():
            torch.autograd.graph.increment_version(out)
        name = dtype_name(out.dtype)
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


def load_object(
    source: Location,
    map_location: MapLocation = None,
    *,
    plain: bool = False,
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
) -> Any:
    """In place of `torch.load`: the whole saved structure. Nothing in the file is run.

    It gives what `torch.load(weights_only=True)` does wherever that succeeds. Elsewhere NumPy's
    values are themselves, and other classes are inert, as from `pthrs.load_object`.

    Args:
        map_location: Where tensors go, by default the devices that they were saved from: a device,
            a dict from saved locations to new ones, or a callable `(storage, location)`.
        plain: Give dicts, lists and plain values in place of inert objects.
        dtype: As for `load`. A tensor that it converts no longer shares a storage.
    """
    from ._objects import structure

    options, keywords = Checkpoint._options(**locals()), opening(locals())
    placer, plain = Placer(map_location), flag("plain", plain)
    with Checkpoint(source, **keywords) as checkpoint, Within(checkpoint.source):
        saved = structure(checkpoint._catalogue, options, placer, plain)
        warn_of_file(checkpoint._catalogue, tensors_expected=False)
        return saved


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
