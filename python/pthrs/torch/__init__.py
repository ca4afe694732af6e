"""Checkpoints as torch tensors, in their stored dtypes. The only package that imports torch."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.modules.module import _IncompatibleKeys

from .._base.errors import Within
from .._base.limits import Limits
from .._base.patterns import Names, Rename
from .._base.progress import ProgressOption
from .._checkpoint import AnySource, BaseCheckpoint, opened
from .._loading import load_tensors, read_tensor, stream_tensors
from .._notices import warn_of_file
from .._read.options import Cast, Errors, OpenOptions, ReadOptions, Verify, flag, read_options
from .._table.slices import AnyIndex
from ._devices import Device, for_torch
from ._placing import MapLocation, Placer

__all__ = [
    "Checkpoint",
    "StorageReader",
    "from_pretrained",
    "load",
    "load_into",
    "load_object",
    "open",
    "save",
    "save_object",
]

# These are imported when first used, so that a program that only reads starts sooner.
_LAZY_MODULES = {"StorageReader": "._storage_reader", "save": "._saving", "save_object": "._saving"}

if TYPE_CHECKING:
    from ._saving import save, save_object
    from ._storage_reader import StorageReader
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        member = getattr(importlib.import_module(_LAZY_MODULES[name], __name__), name)
        member.__module__ = __name__
        return globals().setdefault(name, member)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


class Checkpoint(BaseCheckpoint[torch.Tensor]):
    """As `pthrs.Checkpoint`, giving torch tensors and taking them as `out`, on any device."""

    def _lookup_options(self) -> ReadOptions:
        return for_torch(read_options())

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
        options = read_options(
            dtype=dtype,
            cast=cast,
            mmap=mmap,
            verify=verify,
            errors=errors,
            threads=threads,
            progress=progress,
        )
        return read_tensor(self._catalogue, for_torch(options, device), name, index, out)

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
        options = read_options(
            dtype=dtype,
            cast=cast,
            mmap=mmap,
            verify=verify,
            errors=errors,
            threads=threads,
            progress=progress,
        )
        return load_tensors(
            self._catalogue,
            for_torch(options, device),
            names=names,
            exclude=exclude,
            rename=rename,
            index=index,
            out=out,
        )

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
        options = read_options(
            dtype=dtype,
            cast=cast,
            mmap=mmap,
            verify=verify,
            errors=errors,
            threads=threads,
            progress=progress,
        )
        return stream_tensors(
            self._catalogue, for_torch(options, device), names=names, exclude=exclude, rename=rename
        )


def load(
    source: AnySource,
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
    """As `pthrs.load`, giving torch tensors in their stored dtypes. Nothing in the file is run.

    Tied weights are one tensor. `load_state_dict(assign=True)` makes two parameters of it, which
    share memory, while `load_into` keeps them one.

    torch's quantized tensors stay quantized. A floating `dtype` dequantizes them, and `"stored"`
    gives the bare integers. One whose channel axis is indexed by an integer comes as float32.

    Args:
        device: Where the tensors are made. By default, the CPU.
        dtype: As for `pthrs.load`, or a `torch.dtype`.
        mmap: Map the file copy-on-write: the tensors are writable, and writes reach neither the
            file nor the results of other calls. Each call makes its own mapping, so load many
            tensors in one. Reversed slices, tensors quantized by channel or packed, and sources in
            memory are copied.
    """
    open_options = OpenOptions(
        root=root,
        member=member,
        variant=variant,
        limits=limits,
        backend=backend,
        storage_options=storage_options,
        salvage=errors == "skip",
    )
    options = read_options(
        dtype=dtype,
        cast=cast,
        mmap=mmap,
        verify=verify,
        errors=errors,
        threads=threads,
        progress=progress,
    )
    options = for_torch(options, device)
    with opened(source, open_options) as catalogue:
        return load_tensors(catalogue, options, names=names, exclude=exclude, rename=rename)


def load_into(
    model: torch.nn.Module,
    source: AnySource,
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
    one of their names in the checkpoint. A DTensor reads only this rank's part. A module that has
    loading code of its own is loaded by `load_state_dict`, through a temporary copy, and so decides
    for itself which names and shapes fit.

    The other arguments are those of `pthrs.load`.

    Args:
        model: The module to fill.
        strict: Raise unless the names, once selected and renamed, are those of the state dict.
        device: Where meta tensors are made: by default the CPU, or a DTensor's own kind of device.
            The others stay where they are.
        dtype: What meta tensors are made as: by default their own dtype, or with `"stored"` the
            checkpoint's. The others keep theirs.
        mmap: Make meta tensors on the CPU as copy-on-write mappings, where the bytes allow.
        errors: With `"skip"`, a damaged tensor is among the missing keys and keeps its old values.
            For that, the tensors are loaded through a temporary copy.

    Raises:
        RuntimeError: The names or shapes do not fit. If a `root` or `rename` would make them fit,
            the message gives it.
    """
    from ._matching import Selection
    from ._modules import ModuleLoader

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    strict = flag("strict", strict)
    selection = Selection(names=names, exclude=exclude, rename=rename)
    open_options = OpenOptions(
        root=root,
        member=member,
        variant=variant,
        limits=limits,
        backend=backend,
        storage_options=storage_options,
        salvage=errors == "skip",
    )
    options = read_options(
        dtype=dtype,
        cast=cast,
        mmap=mmap,
        verify=verify,
        errors=errors,
        threads=threads,
        progress=progress,
    )
    with opened(source, open_options) as catalogue:
        return ModuleLoader(model, catalogue, selection, for_torch(options), device, strict).run()


def from_pretrained(
    cls: type[Any],
    source: AnySource,
    *,
    like: str | os.PathLike[str] | None = None,
    strict: bool = True,
    root: str | None = "auto",
    member: str | None = None,
    variant: str | None = None,
    limits: Limits | None = None,
    backend: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Any:
    """Load a transformers model from any source, with transformers' own renaming, fusing and tying.

    `source` and the keywords from `root` to `storage_options` are those of `pthrs.open`. An open
    checkpoint keeps its own root unless another is named. `storage_options` are used for `like`
    only if it has the source's origin.

    Args:
        cls: A model class, or an `Auto` class.
        like: A folder, a URL or a name on the Hub, whose config and generation config are used. By
            default they are the source's, or those that lie beside it. A `config` keyword overrides
            both.
        strict: Raise if a weight is missing, where transformers would initialize it at random.
        **keywords: Passed to `cls.from_pretrained`, as `dtype` and `device_map` are.
    """
    from ._pretrained import load_pretrained

    strict = flag("strict", strict)
    if root == "auto" and isinstance(source, BaseCheckpoint):
        root = None
    open_options = OpenOptions(
        root=root,
        member=member,
        variant=variant,
        limits=limits,
        backend=backend,
        storage_options=storage_options,
    )
    with opened(source, open_options) as catalogue:
        return load_pretrained(cls, catalogue, for_torch(read_options()), like, strict, keywords)


def load_object(
    source: AnySource,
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
    """Read the whole saved structure, in place of `torch.load`. Nothing in the file is run.

    Wherever `torch.load(weights_only=True)` succeeds, this gives the same values, types, strides
    and sharing. Elsewhere NumPy's values are themselves; a `defaultdict`, a `deque` or a subclass
    of a tensor becomes a dict, a list or a tensor; and other classes are inert, as from
    `pthrs.load_object`.

    The other arguments are those of `pthrs.load_object`.

    Args:
        map_location: Where tensors go, by default the devices that they were saved from: a device,
            a dict from saved locations to new ones, or a callable `(storage, location)`.
        plain: Give dicts, lists and plain values in place of inert objects.
        dtype: Converts the weights. A tensor that it converts no longer shares a storage.
    """
    from ._objects import structure

    open_options = OpenOptions(
        member=member,
        variant=variant,
        limits=limits,
        backend=backend,
        storage_options=storage_options,
        salvage=errors == "skip",
    )
    options = read_options(
        dtype=dtype,
        cast=cast,
        mmap=mmap,
        verify=verify,
        errors=errors,
        threads=threads,
        progress=progress,
    )
    placer = Placer(map_location)
    plain = flag("plain", plain)
    with opened(source, open_options) as catalogue, Within(catalogue.label):
        saved = structure(catalogue, for_torch(options), placer, plain)
        warn_of_file(catalogue, tensors_expected=False)
        return saved


def open(
    source: AnySource,
    *,
    root: str | None = None,
    member: str | None = None,
    variant: str | None = None,
    limits: Limits | None = None,
    backend: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """As `pthrs.open`, giving a checkpoint whose values are torch tensors."""
    return Checkpoint(
        source,
        root=root,
        member=member,
        variant=variant,
        limits=limits,
        backend=backend,
        storage_options=storage_options,
    )
