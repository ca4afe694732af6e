"""Real tensors to take the places of a model's meta ones."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from .._base.dtypes import DTYPES, carrier
from .._catalogue import Catalogue
from .._dtype_policy import dtypes_asked_by_name
from .._read.options import ReadOptions
from ._devices import Device
from ._distributed import is_dtensor
from ._model_state import Entry
from ._tensors import as_tensors, dtype_name, torch_dtype


class Allocator:
    """Decides the dtype and device of the tensor that replaces a meta one, and makes it.

    Methods take the meta tensor and the checkpoint's name for it, which is `None` if it has none.
    """

    def __init__(
        self, catalogue: Catalogue, options: ReadOptions, device: Device, names: list[str]
    ) -> None:
        self._catalogue = catalogue
        self._options = options
        self._device = None if device is None else torch.device(device)
        self._dtype_by_name = dtypes_asked_by_name(catalogue, options)
        self._views_of_storage: Counter[str | None] = Counter()
        if options.mmap:
            infos = map(catalogue.__getitem__, names)
            self._views_of_storage.update(info.entry for info in infos if not info.alias_of)

    def device(self, meta: torch.Tensor) -> torch.device:
        """Return the caller's device, or else the CPU or a DTensor's own kind of device."""
        if self._device is not None:
            return self._device
        return torch.device(meta.device_mesh.device_type if is_dtensor(meta) else "cpu")

    def dtype(self, meta: torch.Tensor, name: str | None) -> torch.dtype:
        """Return the dtype that the caller asked for, where that applies, or else its own."""
        asked = self._options.dtype
        if name is not None:
            asked = self._dtype_by_name.get(name, asked)
        if asked is None:
            return meta.dtype
        if asked == "stored":
            info = None if name is None else self._catalogue[name]
            if info is None or info.problem or info.quantization:
                return meta.dtype
            return torch_dtype(info.dtype)
        kinds = ("float", "integer", "bool") if self._options.cast == "all" else ("float",)
        return torch_dtype(asked) if DTYPES[dtype_name(meta.dtype)].kind in kinds else meta.dtype

    def can_map(self, meta: torch.Tensor, name: str) -> bool:
        """Return whether a mapping is wanted, has the right layout, and ties nothing by itself."""
        if not (self._options.mmap and self._is_dense_on_host(meta)):
            return False
        info = self._catalogue[name]
        if info.alias_of or info.problem:
            return False
        if info.entry and self._views_of_storage[info.entry] > 1:
            return False
        axes = zip(info.shape, info.strides, meta.stride(), strict=False)
        same_layout = all(length == 1 or saved == wanted for length, saved, wanted in axes)
        return same_layout and info.dtype == dtype_name(self.dtype(meta, name))

    def empty(self, meta: torch.Tensor, name: str | None) -> torch.Tensor:
        """Return an uninitialized tensor to replace a meta one."""
        dtype = self.dtype(meta, name)
        if not self._is_dense_on_host(meta):
            return torch.empty_like(meta.detach(), dtype=dtype, device=self.device(meta))
        # The backend's memory is in huge pages, and so is filled several times as fast.
        array = self._catalogue.context.backend.empty(tuple(meta.shape), carrier(dtype_name(dtype)))
        return as_tensors(dtype_name(dtype), [array], [None])[0]

    def _is_dense_on_host(self, meta: torch.Tensor) -> bool:
        return self.device(meta).type == "cpu" and not is_dtensor(meta) and meta.is_contiguous()


@dataclass
class Replacement:
    """One meta tensor of a model, and the real tensor that takes turns with it.

    Attributes:
        entries: All the places where the model holds the one of the two.
        spare: The other of the two.
    """

    entries: list[Entry]
    spare: torch.Tensor

    def exchange(self) -> None:
        """Put the spare tensor into the model, and keep the one that was there."""
        current = self.entries[0].tensor
        # As torch does, where it has been told that parameters must keep their identity.
        if torch.__future__.get_swap_module_params_on_conversion():
            torch.utils.swap_tensors(current, self.spare)
            return
        for entry in self.entries:
            # A hook may have put a tensor of its own there.
            if getattr(entry.module, entry.attribute, None) is current:
                setattr(entry.module, entry.attribute, self.spare)
            entry.tensor = self.spare
        self.spare = current


def install(entries: Iterable[Entry], values: Mapping[int, torch.Tensor]) -> list[Replacement]:
    """Put real tensors into a model, given their values by the `memory` of the meta ones."""
    by_tensor: defaultdict[int, list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.memory in values:
            by_tensor[id(entry.tensor)].append(entry)
    replacements = []
    for holders in by_tensor.values():
        real = _with_type_of(holders[0].tensor, values[holders[0].memory])
        replacement = Replacement(holders, real)
        replacement.exchange()
        replacements.append(replacement)
    return replacements


def _with_type_of(meta: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return the values with a meta tensor's class, attributes and need of a gradient."""
    if not is_dtensor(meta):
        real = torch.Tensor._make_subclass(type(meta), values, meta.requires_grad)
    elif isinstance(meta, torch.nn.Parameter):
        real = torch.nn.Parameter(values, meta.requires_grad)
    else:
        real = values
    vars(real).update(vars(meta) | vars(real))
    return real


def tensors_on_meta(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a model's parameters, buffers and plain attributes that are on meta, by name."""
    for path, module in model.named_modules():
        tensors = [*module._parameters.items(), *module._buffers.items()]
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and not _is_derived(module, name):
                tensors.append((name, value))
        for name, tensor in tensors:
            if tensor is not None and tensor.is_meta:
                yield f"{path}.{name}".lstrip("."), tensor


def _is_derived(module: torch.nn.Module, attribute: str) -> bool:
    """Return whether each call works it out, as the older `weight_norm` does from `weight_v`."""
    return any(name.startswith(f"{attribute}_") for name in module._parameters)
