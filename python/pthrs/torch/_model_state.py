"""What a module expects of a state dict, found by walking it as `load_state_dict` does."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy

from ._devices import last_element, unlike_an_array

EXTRA_STATE = "_extra_state"
#: The step that activation checkpointing adds to a module's path, and takes out of its keys.
CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module"

# The loading code in these modules does nothing to a tensor that already has its values.
_COPYING_CODE = ("torch.nn.modules.module", "torch.nn.modules.batchnorm")
# The hooks in these only reshard parameters or add the step above. They change no value, so a
# large sharded model need not be held twice for them.
_PASSIVE_HOOKS = (
    "torch.distributed.fsdp._fully_shard.",
    "torch.distributed._composable.fsdp.",
    "torch.distributed.algorithms._checkpoint.",
)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


@dataclass(slots=True, eq=False)
class Entry:
    """One parameter or buffer, at one place in a model.

    Attributes:
        key: Its key in a state dict.
        module, attribute: Where the model holds it.
        hooked: Whether the model's own code gets to see and change its saved value.
        is_array: Whether its values are simply the elements in its storage.
        memory: A number that is equal for tied tensors, even if they are two parameters.
        overlaps: Whether it shares memory with a tensor to which it is not simply tied.
    """

    key: str
    module: Module
    attribute: str
    tensor: torch.Tensor
    hooked: bool
    is_array: bool
    memory: int
    overlaps: bool = False


class ModelState:
    """A model's tensors by key, and the parts of it that have loading code of their own.

    Attributes:
        entries: The parameters and persistent buffers, by key.
        all_entries: Those, and the buffers that no state dict holds.
        counters: The batch norms' counters, which torch lets a checkpoint lack.
        hooked_prefixes: Under these, the model's own code decides which keys and shapes fit.
        extra_state_keys: The keys whose values go to a `set_extra_state`.
        has_custom_load: Whether the model overrides `load_state_dict` itself.
        has_post_hooks: Whether a hook may excuse keys after loading.
        runs_code: Whether `load_state_dict` would do anything but torch's own copying.
    """

    def __init__(self, model: Module) -> None:
        self.entries: dict[str, Entry] = {}
        self.all_entries: list[Entry] = []
        self.counters: list[Entry] = []
        self.hooked_prefixes: set[str] = set()
        self.extra_state_keys: set[str] = set()
        self.has_custom_load = not _only_copies(model.load_state_dict)
        self.has_post_hooks = False
        self.runs_code = False
        self._visit(model, "", hooked=self.has_custom_load)
        _find_shared_memory(self.all_entries)

    def is_hooked(self, key: str) -> bool:
        """Return whether the model's own code is given a key's value."""
        return key in self.extra_state_keys or self.is_under_hook(key)

    def is_under_hook(self, key: str) -> bool:
        """Return whether the model's own code may rename, add or remove a key."""
        if not self.hooked_prefixes:
            return False
        prefixes = (f"{parent}." if parent else "" for parent in parents_of(key))
        return not self.hooked_prefixes.isdisjoint(prefixes)

    def _visit(self, module: Module, prefix: str, hooked: bool) -> None:
        hooked = hooked or not _only_copies(module._load_from_state_dict)
        if module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks:
            hooked = self._note_hooks(module, prefix) or hooked
        if hooked:
            self.hooked_prefixes.add(prefix)
            self.runs_code = True
        self._add_tensors(module, prefix, hooked)

        if type(module).set_extra_state is not Module.set_extra_state:
            self.extra_state_keys.add(prefix + EXTRA_STATE)
            self.runs_code = True
            # It is set after the module's own tensors, but may rebuild the children before theirs.
            hooked = True
        for name, child in module._modules.items():
            if child is None:
                # torch passes over the keys of a child that was set to None.
                self.hooked_prefixes.add(f"{prefix}{name}.")
            else:
                child_prefix = prefix if name == CHECKPOINT_WRAPPER else f"{prefix}{name}."
                self._visit(child, child_prefix, hooked)

    def _note_hooks(self, module: Module, prefix: str) -> bool:
        """Note a module's hooks, and return whether any may change keys or values."""
        self.runs_code = True
        if not all(map(_is_passive, module._load_state_dict_post_hooks.values())):
            self.has_post_hooks = True
        # FSDP2 may hold whole copies of its parameters. Its hook puts the shards back.
        for hook in filter(_is_passive, module._state_dict_pre_hooks.values()):
            hook(module, prefix, True)
        return not all(map(_is_passive, module._load_state_dict_pre_hooks.values()))

    def _add_tensors(self, module: Module, prefix: str, hooked: bool) -> None:
        for tensors in (module._parameters, module._buffers):
            for attribute, tensor in tensors.items():
                if tensor is None:
                    continue
                if type(tensor) in _PLAIN_TYPES:
                    is_array = not unlike_an_array(tensor)
                else:
                    is_array = not (is_lazy(tensor) or unlike_an_array(tensor))
                    self.runs_code = True  # It may have a `copy_` of its own.
                key = prefix + attribute
                entry = Entry(key, module, attribute, tensor, hooked, is_array, memory=id(tensor))
                self.all_entries.append(entry)
                if attribute not in module._non_persistent_buffers_set:
                    self.entries[key] = entry
                if attribute == "num_batches_tracked" and isinstance(module, _NormBase):
                    self.counters.append(entry)


def parents_of(name: str) -> Iterable[str]:
    """Yield the paths above a dotted name, nearest first, and last the empty one."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def _only_copies(method: Callable[..., Any]) -> bool:
    """Return whether a method is torch's own. A patch may have taken its place and its name."""
    return getattr(method, "__globals__", {}).get("__name__") in _COPYING_CODE


def _is_passive(hook: Callable[..., Any]) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(_PASSIVE_HOOKS)


def _find_shared_memory(entries: list[Entry]) -> None:
    """Set `memory` and `overlaps` of the entries that share a storage."""
    by_storage: defaultdict[int, list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.is_array:
            # Meta tensors have no address, but their storages still have an identity.
            by_storage[entry.tensor.untyped_storage()._cdata].append(entry)
    for sharers in by_storage.values():
        if len(sharers) > 1:
            _mark_ties(sharers)
            _mark_overlaps(sharers)


def _mark_ties(sharers: list[Entry]) -> None:
    """Give one `memory` to the entries that are the same view of a storage."""
    memory_of_view: dict[tuple[Any, ...], int] = {}
    for entry in sharers:
        tensor = entry.tensor
        view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        entry.memory = memory_of_view.setdefault(view, entry.memory)


def _mark_overlaps(sharers: list[Entry]) -> None:
    """Mark the entries whose bytes in a storage span some of another view's."""
    views = {entry.memory: entry.tensor for entry in sharers if entry.tensor.numel()}
    spans = {memory: _byte_span(tensor) for memory, tensor in views.items()}
    overlapping: set[int] = set()
    furthest = None
    for memory in sorted(spans, key=lambda memory: spans[memory].start):
        if furthest is not None and spans[memory].start < spans[furthest].stop:
            overlapping.update((memory, furthest))
        if furthest is None or spans[memory].stop > spans[furthest].stop:
            furthest = memory
    for entry in sharers:
        entry.overlaps = entry.memory in overlapping


def _byte_span(tensor: torch.Tensor) -> range:
    first = tensor.storage_offset()
    width = tensor.element_size()
    return range(first * width, (first + last_element(tensor) + 1) * width)
