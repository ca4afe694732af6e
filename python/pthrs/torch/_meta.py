"""Real tensors to take the places of a model's meta ones."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from itertools import repeat
from typing import Any, TypeAlias

import torch
from torch.nn.parameter import is_lazy

from .._base.dtypes import DTYPES, carrier
from .._checkpoint import BaseCheckpoint
from .._loading import name_rules
from .._read.buffers import clusters
from .._read.options import ReadOptions
from .._table.vectors import vector
from ._devices import Device, last_element, unlike_an_array
from ._distributed import is_dtensor
from ._tensors import as_tensors, dtype_name, torch_dtype

Place: TypeAlias = tuple[torch.nn.Module, str, torch.Tensor]


def places(modules: Iterable[torch.nn.Module]) -> list[Place]:
    """Each of their own parameters and buffers, as often as they have it."""
    return [
        (module, name, tensor)
        for module in modules
        for own in (module._parameters, module._buffers)
        for name, tensor in own.items()
        if tensor is not None
    ]


def memory_of(value: Any) -> Hashable:
    """Equal for tensors that are tied, even if `assign=True` made two parameters of them."""
    if not isinstance(value, torch.Tensor) or is_lazy(value) or unlike_an_array(value):
        return id(value)
    storage = value.untyped_storage()._cdata  # which a meta tensor has too
    return storage, value.storage_offset(), value.shape, value.stride(), value.dtype


def overlapping(tensors: Iterable[torch.Tensor]) -> set[Hashable]:
    """The memory of those whose spans meet, though they are not simply tied."""
    sharers, found = defaultdict[int, list[torch.Tensor]](list), set[Hashable]()
    for tensor in tensors:
        if not is_dtensor(tensor) and tensor.numel():
            sharers[tensor.untyped_storage()._cdata].append(tensor)
    for own in (own for own in sharers.values() if len(own) > 1):
        starts, ends, memories = zip(*set(map(_span, own)), strict=True)
        crowded, _ = clusters(vector(starts), vector(ends))
        found.update(memories[at] for at in crowded.tolist())
    return found


def _span(tensor: torch.Tensor) -> tuple[int, int, Hashable]:
    first, width = tensor.storage_offset(), tensor.element_size()
    return first * width, (first + last_element(tensor) + 1) * width, memory_of(tensor)


def left_on_meta(modules: Iterable[tuple[str, torch.nn.Module]]) -> list[tuple[str, torch.Tensor]]:
    """Their parameters, buffers and plain attributes that are on meta, by name."""
    found = []
    for path, module in modules:
        tensors = [place[1:] for place in places([module])]
        for name, value in vars(module).items():
            # The older `weight_norm` and its like work out `weight` from `weight_v` at each call.
            if isinstance(value, torch.Tensor) and not any(
                own.startswith(f"{name}_") for own in module._parameters
            ):
                tensors.append((name, value))
        found += [(f"{path}.{name}".lstrip("."), own) for name, own in tensors if own.is_meta]
    return found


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
        infos = (checkpoint.tensors[name] for name in names if options.mmap)
        self._views = Counter(info.entry for info in infos if not info.alias_of)
        self._made: dict[Hashable, torch.Tensor] = {}
        self._accepted: dict[Hashable, torch.Tensor] = {}

    def _home(self, old: torch.Tensor) -> torch.device:
        return self._device or torch.device(
            old.device_mesh.device_type if is_dtensor(old) else "cpu"
        )

    def dtype(self, old: torch.Tensor, name: str) -> torch.dtype:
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
        if info.alias_of or info.problem or (info.entry and self._views[info.entry] > 1):
            return False
        axes = zip(info.shape, info.strides, old.stride(), strict=False)
        is_dense = all(length == 1 or saved == own for length, saved, own in axes)
        return is_dense and info.dtype == dtype_name(self.dtype(old, name))

    def like(self, old: torch.Tensor, name: str) -> torch.Tensor:
        dtype = self.dtype(old, name)
        if not self._is_simple(old):
            return torch.empty_like(old.detach(), dtype=dtype, device=self._home(old))
        # The backend's memory is in huge pages, and so is filled several times as fast.
        kind, backend = dtype_name(dtype), self._checkpoint._context.backend
        return as_tensors(kind, [backend.empty(tuple(old.shape), carrier(kind))], [None])[0]

    def empty(self, old: torch.Tensor, name: str) -> torch.Tensor:
        """The tensor to read into."""
        if (memory := memory_of(old)) not in self._made:
            self._made[memory] = self.like(old, name)
        return self._made[memory]

    def accept(self, old: torch.Tensor, values: torch.Tensor | None) -> None:
        """Note that a tensor has values to come. With `None` it is zero, unless it has."""
        if (memory := memory_of(old)) not in self._accepted:
            values = torch.zeros_like(old, device=self._home(old)) if values is None else values
            self._accepted[memory] = self._made.get(memory, values)

    def install(self, homes: list[Place], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Put those accepted in their places. Gives what these tensors have become."""
        bare = [self._accepted.get(memory_of(t), t) if t.is_meta else t for t in tensors]
        found = [(*place, memory_of(place[2])) for place in homes if place[2].is_meta]
        found = [place for place in found if place[3] in self._accepted]
        olds = {id(old): (old, memory) for *_, old, memory in found}
        new = {key: _dressed(self._accepted[memory], old) for key, (old, memory) in olds.items()}
        # As torch does, where it has been told that parameters must keep their identity.
        if torch.__future__.get_swap_module_params_on_conversion():
            for key, (old, _) in olds.items():
                torch.utils.swap_tensors(old, new[key])
                new[key] = old
        for module, attribute, old, _ in found:
            setattr(module, attribute, new[id(old)])
        return list(map(new.get, map(id, tensors), bare))


def _dressed(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    """With the old one's class, attributes and need of a gradient."""
    if is_dtensor(old):
        is_parameter = isinstance(old, torch.nn.Parameter)
        new = torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
    else:
        new = torch.Tensor._make_subclass(type(old), new, old.requires_grad)
    vars(new).update(vars(old) | vars(new))
    return new
