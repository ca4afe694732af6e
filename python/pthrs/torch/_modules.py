"""Filling a module from a checkpoint, with no second copy of it."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.module import _IncompatibleKeys
from torch.nn.parameter import is_lazy

from .._base.errors import abridge, listing, quote, warn
from .._checkpoint import BaseCheckpoint
from .._model.slices import AnyIndex
from .._read.options import ReadOptions
from ._devices import Device, unlike_an_array
from ._distributed import Shares, is_dtensor, local
from ._meta import Successors, memory_of, places


class Filling:
    """One `load_into`. Making it checks names and shapes, and changes nothing.

    Args:
        stored: The checkpoint's name for each key that it offers.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        checkpoint: BaseCheckpoint[torch.Tensor],
        stored: Mapping[str, str],
        strict: bool,
    ) -> None:
        self._model, self._checkpoint = model, checkpoint
        state = model.state_dict(keep_vars=True)
        self._versions = getattr(state, "_metadata", None)
        self._unexpected = [key for key in stored if key not in state]
        self._state = {key: value for key, value in state.items() if not _is_elsewhere(value)}
        self._stored = {key: name for key, name in stored.items() if key in self._state}
        self._memory = {key: memory_of(value) for key, value in self._state.items()}
        self._index: dict[str, AnyIndex] = {}
        # Checkpoints from before torch had these counters are still in use, and it accepts them.
        counters = (m.num_batches_tracked for m in model.modules() if isinstance(m, _NormBase))
        self._counters = [counter for counter in counters if counter is not None]

        problems = [abridge(misfits, "; ")] if (misfits := list(self._misfits())) else []
        keys = {"missing": self._missing(self._stored), "unexpected": self._unexpected}
        problems += [f"{how} key(s) {listing(own)}" for how, own in keys.items() if own and strict]
        if problems:
            raise RuntimeError(
                f"{checkpoint.source} does not fit {type(model).__name__}, so nothing was loaded: "
                f"{'; '.join(problems)}. See root=, rename=, exclude= and strict="
            )

    def _misfits(self) -> Iterator[str]:
        for key, value in self._state.items():
            is_extra = key.rpartition(".")[2] == "_extra_state"
            if not (is_extra or isinstance(value, torch.Tensor)):
                raise TypeError(
                    f"the model's {quote(key)} is not a tensor; "
                    "use model.load_state_dict(pthrs.torch.load_object(source))"
                )
            if key not in self._stored or is_extra or is_lazy(value):
                continue
            info, due = self._checkpoint.tensors[self._stored[key]], tuple(value.shape)
            if (info.shape, due) == ((1,), ()):  # as torch before 0.4 saved a number
                self._index[info.name] = 0
            elif info.shape != due and not info.problem:
                yield f"size mismatch for {quote(key)}, {info.shape} but the model's is {due}"

    def _missing(self, loaded: Mapping[str, Any]) -> list[str]:
        """The keys that get no values, either by their own names or by a tied one's."""
        filled = {*map(self._memory.__getitem__, loaded), *map(memory_of, self._counters)}
        return [key for key, memory in self._memory.items() if memory not in filled]

    def run(self, options: ReadOptions, device: Device) -> _IncompatibleKeys:
        """Read, put real tensors in place of the meta ones, and run the model's hooks."""
        names = list(self._stored.values())
        made = Successors(self._checkpoint, options, device, names)
        direct, out = self._direct(), dict[str, torch.Tensor]()
        shares, uses = Shares(), Counter(self._memory[key] for key in direct)
        for key, value in direct.items():
            name = self._stored[key]
            if is_dtensor(value):
                self._index[name] = shares.index(key, value)
            if not value.is_meta:
                out[name] = local(value)
            elif uses[self._memory[key]] > 1 or not made.is_mapped(value, name):
                out[name] = local(made.empty(value, name))
        read = self._checkpoint._load(options.with_dtype(None), names, None, self._index, out)
        loaded: Any = OrderedDict(
            (k, read[name]) for k, name in self._stored.items() if name in read
        )
        del read, out

        missing = self._missing(loaded)
        filled = {key: value for key, value in direct.items() if key in loaded}
        for key, value in filled.items():
            if value.is_meta:
                made.accept(value, loaded[key])
        for counter in self._counters:
            if counter.is_meta:
                made.accept(counter, None)
        loaded.update(zip(filled, made.install(self._model, list(filled.values())), strict=True))
        # A tensor is not copied to itself, so this only runs hooks and takes what is not direct.
        loaded._metadata = self._versions
        refused = getattr(self._model.load_state_dict(loaded, strict=False), "unexpected_keys", [])
        self._warn_of_meta({self._memory[key] for key in missing})
        return _IncompatibleKeys(
            missing, self._unexpected + [k for k in refused if k not in direct]
        )

    def _direct(self) -> dict[str, torch.Tensor]:
        """The entries to read into: not those that a hook computes, or that are not just arrays."""
        own = {memory_of(tensor) for *_, tensor in places(self._model)}
        entries = ((key, self._state[key]) for key in self._stored if self._memory[key] in own)
        return {k: v for k, v in entries if not (is_lazy(v) or unlike_an_array(local(v)))}

    def _warn_of_meta(self, reported: set[Hashable]) -> None:
        every = (*self._model.named_parameters(), *self._model.named_buffers())
        if left := [name for name, own in every if own.is_meta and memory_of(own) not in reported]:
            warn(
                f"{self._checkpoint.source}: no state dict holds these, so they are still on the "
                f"meta device: {listing(left)}; compute them again, or build only the parameters "
                "on meta"
            )


def _is_elsewhere(value: Any) -> bool:
    """Whether it is a DTensor of other ranks."""
    return is_dtensor(value) and value.device_mesh.get_coordinate() is None
