"""Real tensors to take the places of a model's meta ones."""

from collections.abc import Hashable, Iterator
from itertools import chain, repeat
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from .._base.dtypes import DTYPES, carrier
from .._checkpoint import BaseCheckpoint
from .._loading import name_rules
from .._read.options import ReadOptions
from ._devices import Device, unlike_an_array
from ._distributed import is_dtensor
from ._tensors import as_tensors, dtype_name, torch_dtype


def places(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str, torch.Tensor]]:
    """Each parameter and buffer, as often as a module has it."""
    for module in model.modules():
        for name, tensor in [*chain(module._parameters.items(), module._buffers.items())]:
            if tensor is not None:
                yield module, name, tensor


def memory_of(value: Any) -> Hashable:
    """Equal for tensors that are tied, even if `assign=True` made two parameters of them."""
    if not isinstance(value, torch.Tensor) or is_lazy(value) or unlike_an_array(value):
        return id(value)
    storage = value.untyped_storage()._cdata  # which a meta tensor has too
    return storage, value.storage_offset(), value.shape, value.stride(), value.dtype


class Successors:
    """Makes one tensor for each set of tied meta ones. The model is left alone until `install`."""

    def __init__(
        self,
        checkpoint: BaseCheckpoint[torch.Tensor],
        options: ReadOptions,
        device: Device,
        names: list[str],
    ) -> None:
        self._checkpoint, self._options = checkpoint, options
        self._device = None if device is None else torch.device(device)
        rules, asked = name_rules(checkpoint._catalogue, options, names), options.by_rule()
        each = repeat(options.dtype) if rules is None else map(asked.__getitem__, rules.tolist())
        self._asked = dict(zip(names, each, strict=False))
        self._made: dict[Hashable, torch.Tensor] = {}
        self._accepted: dict[Hashable, torch.Tensor] = {}

    def _home(self, old: torch.Tensor) -> torch.device:
        return self._device or torch.device(
            old.device_mesh.device_type if is_dtensor(old) else "cpu"
        )

    def _dtype(self, old: torch.Tensor, name: str) -> torch.dtype:
        if (asked := self._asked[name]) == "stored":
            info = self._checkpoint.tensors[name]
            return old.dtype if info.problem or info.quantization else torch_dtype(info.dtype)
        kind = DTYPES[dtype_name(old.dtype)].kind
        converts = kind == "float" or (self._options.cast == "all" and kind in ("integer", "bool"))
        return torch_dtype(asked) if asked and converts else old.dtype

    def _is_simple(self, old: torch.Tensor) -> bool:
        return self._home(old).type == "cpu" and not is_dtensor(old) and old.is_contiguous()

    def is_mapped(self, old: torch.Tensor, name: str) -> bool:
        """Whether a mapping is wanted, and can serve: it must not tie what the model does not."""
        if not (self._options.mmap and self._is_simple(old)):
            return False
        info = self._checkpoint.tensors[name]
        return info.dtype == dtype_name(self._dtype(old, name)) and not (
            info.alias_of or info.problem
        )

    def empty(self, old: torch.Tensor, name: str) -> torch.Tensor:
        """The tensor to read into."""
        if (memory := memory_of(old)) not in self._made:
            dtype = self._dtype(old, name)
            if self._is_simple(old):
                # The backend's memory is in huge pages, and so is filled several times as fast.
                kind, backend = dtype_name(dtype), self._checkpoint._context.backend
                (new,) = as_tensors(kind, [backend.empty(tuple(old.shape), carrier(kind))], [None])
            else:
                new = torch.empty_like(old.detach(), dtype=dtype, device=self._home(old))
            self._made[memory] = _dressed(new, old)
        return self._made[memory]

    def accept(self, old: torch.Tensor, values: torch.Tensor | None) -> None:
        """Note that a tensor's values have been read. With `None` it is zero, unless they have."""
        if (memory := memory_of(old)) in self._accepted:
            return
        if values is None:
            self._accepted[memory] = torch.zeros_like(old, device=self._home(old))
        else:
            new = self._made.get(memory)
            self._accepted[memory] = _dressed(values, old) if new is None else new

    def install(self, model: torch.nn.Module, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Put those accepted in their places. Gives what these tensors have become."""
        keys, known = list(map(memory_of, tensors)), self._accepted
        found = [(*place, memory_of(place[2])) for place in places(model) if place[2].is_meta]
        # As torch does, where it has been told that parameters must keep their identity.
        swaps, swapped = torch.__future__.get_swap_module_params_on_conversion(), set()
        for module, attribute, old, memory in found:
            if memory in known and swaps and memory not in swapped:
                torch.utils.swap_tensors(old, known[memory])
                known[memory] = old
                swapped.add(memory)
            elif memory in known:
                setattr(module, attribute, known[memory])
        return list(map(known.get, keys, tensors))


def _dressed(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    """With the old one's class, attributes and need of a gradient."""
    if is_dtensor(old):
        is_parameter = isinstance(old, torch.nn.Parameter)
        new = torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
    else:
        new = torch.Tensor._make_subclass(type(old), new, old.requires_grad)
    vars(new).update(vars(old) | vars(new))
    return new
