"""Checkpoints as torch tensors, in their stored dtypes. The only package that imports torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.modules.module import _IncompatibleKeys

from .._api import load_as
from .._base.errors import Within
from .._base.limits import Limits
from .._base.progress import ProgressOption
from .._checkpoint import BaseCheckpoint, opening
from .._formats.locations import Location
from .._notices import warn_of_file
from .._read.options import Cast, Errors, ReadOptions, Verify, flag, read_options
from .._selection import Names, Rename, renamed
from .._table.slices import AnyIndex
from ._devices import Device, Link
from ._placing import MapLocation, Placer

__all__ = ["Checkpoint", "load", "load_into", "load_object", "open", "save", "save_object"]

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


class Checkpoint(BaseCheckpoint[torch.Tensor]):
    """As `pthrs.Checkpoint`, giving torch tensors and taking them as `out`, on any device."""

    @staticmethod
    def _options(*, device: Device = None, **arguments: Any) -> ReadOptions:
        link = Link(device)
        return read_options(**arguments)._replace(raw=True, wrap=link.wrap, devices=link)

    def read(
        self,
        name: str,
        *,
        index: AnyIndex = None,
        out: Any = None,
        device: Device = None,
        dtype: Any = None,
        cast: Cast = "floats",
        mmap: bool = False,
        verify: Verify = "auto",
        errors: Errors = "raise",
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> torch.Tensor:
        """As `pthrs.Checkpoint.read`. Without `out`, the tensor is made on `device`."""
        return self._read(name, index, out, self._options(**locals()))

    def load(
        self,
        *,
        names: Names | None = None,
        exclude: Names | None = None,
        rename: Rename | None = None,
        index: Mapping[str, AnyIndex] | None = None,
        out: Mapping[str, Any] | None = None,
        device: Device = None,
        dtype: Any = None,
        cast: Cast = "floats",
        mmap: bool = False,
        verify: Verify = "auto",
        errors: Errors = "raise",
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> dict[str, torch.Tensor]:
        """As `pthrs.Checkpoint.load`. The tensors that have no `out` are made on `device`."""
        return self._load_many(names, exclude, rename, index, out, self._options(**locals()))

    def stream(
        self,
        *,
        names: Names | None = None,
        exclude: Names | None = None,
        rename: Rename | None = None,
        device: Device = None,
        dtype: Any = None,
        cast: Cast = "floats",
        mmap: bool = False,
        verify: Verify = "auto",
        errors: Errors = "raise",
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """As `pthrs.Checkpoint.stream`, with the tensors made on `device`."""
        return self._stream(names, exclude, rename, self._options(**locals()))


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
    device: Device = None,
    dtype: Any = None,
    cast: Cast = "floats",
    mmap: bool = False,
    verify: Verify = "auto",
    errors: Errors = "raise",
    threads: int | None = None,
    progress: ProgressOption = None,
) -> dict[str, torch.Tensor]:
    """As `pthrs.load`, giving tensors in their stored dtypes. Nothing in the file is run.

    Tied weights are one tensor, and quantized tensors stay quantized. `dtype` may be a
    `torch.dtype`. With `mmap=True` the tensors are copy-on-write: writable, leaving the file alone.
    They are made on `device`, by default the CPU, through a few buffers of pinned memory.
    """
    return load_as(Checkpoint, locals())


def load_into(
    model: torch.nn.Module,
    source: Location,
    *,
    strict: bool = True,
    device: Device = None,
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
) -> _IncompatibleKeys:
    """Fill a module's parameters and buffers in place, and return what `load_state_dict` does.

    Names and shapes are checked before anything is written. Tied weights stay tied, and need only
    one of their names in the checkpoint. A DTensor reads only this rank's part.

    Args:
        strict: Raise unless the names, once selected and renamed, are those of the state dict.
        device: Where meta tensors are made: by default the CPU, or a DTensor's own kind of device.
            The others stay where they are.
        dtype: What meta tensors are made as: by default their own dtype, or with `"stored"` the
            checkpoint's. The others keep theirs.
        mmap: Make meta tensors on the CPU as copy-on-write mappings, where the bytes allow.

    Raises:
        RuntimeError: The names or shapes do not fit.
    """
    from ._modules import Filling

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    options, strict = Checkpoint._options(**locals() | {"device": None}), flag("strict", strict)
    with Checkpoint(source, **opening(locals())) as checkpoint:
        chosen = checkpoint._select(names, exclude)
        stored = dict(zip(renamed(chosen, rename), chosen, strict=True))
        return Filling(model, checkpoint, stored, strict).run(options, device)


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
