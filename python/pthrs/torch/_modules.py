"""Filling a module from a checkpoint, with no second copy of it."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.module import _IncompatibleKeys
from torch.nn.parameter import is_lazy

from .._base.dtypes import NAMES
from .._base.errors import abridge, listing, quote, warn
from .._catalogue import Catalogue
from .._checkpoint import BaseCheckpoint
from .._read.buffers import converts
from .._read.options import ReadOptions
from .._table.slices import AnyIndex
from .._table.vectors import unpadded
from . import _hooks
from ._devices import Device, unlike_an_array
from ._distributed import Shares, is_dtensor, local
from ._meta import Successors, left_on_meta, memory_of, overlapping, places
from ._tensors import dtype_name

_BY_TORCH = "model.load_state_dict(pthrs.torch.load_object(source))"
# What activation checkpointing adds to a module's path, and takes out of its keys.
_WRAPPER = "_checkpoint_wrapped_module."


class _Saved(NamedTuple):
    """As much of a `TensorInfo` as is needed, since making those would take most of the time."""

    shape: tuple[int, ...]
    dtype: str
    problem: str | None = None


def _saved(catalogue: Catalogue, names: list[str]) -> list[_Saved]:
    tensors, slots, _ = catalogue.columns(names)
    shapes = unpadded(tensors.shape[:, slots], tensors.ndim[slots])
    found = list(map(_Saved, shapes, map(NAMES.__getitem__, tensors.dtype[slots].tolist())))
    for at in tensors.special[slots].nonzero()[0].tolist():
        info = catalogue[names[at]]
        found[at] = _Saved(info.shape, info.dtype, info.problem)
    return found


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
        self._model, self._checkpoint, self._strict = model, checkpoint, strict
        state = model.state_dict(keep_vars=True)
        self._keys, self._named = state.keys(), list(model.named_modules())
        self._modules = modules = [module for _, module in self._named]
        self._places, self._hooked = places(modules), _hooks.hooked(modules)
        self._unexpected = [key for key in stored if key not in state]
        self._state = {key: value for key, value in state.items() if not _is_elsewhere(value)}
        self._stored = {key: name for key, name in stored.items() if key in self._state}
        self._saved = dict(
            zip(self._stored, _saved(checkpoint._catalogue, [*self._stored.values()]), strict=True)
        )
        self._memory = {key: memory_of(value) for key, value in self._state.items()}
        self._index: dict[str, AnyIndex] = {}
        # Checkpoints from before torch had these counters are still in use, and it accepts them.
        counters = (m.num_batches_tracked for m in modules if isinstance(m, _NormBase))
        self._counters = [counter for counter in counters if counter is not None]

        missing = self._missing(self._stored)
        problems = [abridge(misfits, "; ")] if (misfits := list(self._misfits())) else []
        if problems := problems + self._key_problems(missing, self._unexpected):
            raise RuntimeError(
                f"{checkpoint.source} does not fit {type(model).__name__}, so nothing was loaded: "
                f"{'; '.join(problems)}. {self._advice(missing)}"
            )
        self._arrays = self._plain_arrays()
        self._tangled = overlapping(self._arrays.values())
        for key in (key for key in self._stored if getattr(self._state[key], "is_meta", False)):
            if key not in self._arrays or self._memory[key] in self._tangled:
                raise TypeError(
                    f"the model's {quote(key)} is on meta, and is lazy, computed, or a view of "
                    "another tensor, so it cannot be made alone; build that module on a real device"
                )

    def _misfits(self) -> Iterator[str]:
        for key, value in self._state.items():
            if not (_is_extra(key) or isinstance(value, torch.Tensor)):
                raise TypeError(f"the model's {quote(key)} is not a tensor; use {_BY_TORCH}")
            if key not in self._stored or _is_extra(key) or is_lazy(value):
                continue
            info, due = self._saved[key], tuple(value.shape)
            if (info.shape, due) == ((1,), ()):  # as torch before 0.4 saved a number
                self._index[self._stored[key]] = 0
            elif info.shape != due and not info.problem:
                yield f"size mismatch for {quote(key)}, {info.shape} but the model's is {due}"

    def _key_problems(self, missing: list[str], unexpected: list[str]) -> list[str]:
        keys = {"missing": missing, "unexpected": unexpected} if self._strict else {}
        return [f"{how} key(s) {listing(own)}" for how, own in keys.items() if own]

    def _advice(self, missing: list[str]) -> str:
        inner = {key.partition(".")[0] for key in missing}
        if inner in ({"module"}, {"_orig_mod"}):
            return f"If the model is a wrapper, pass model.{inner.pop()}"
        usual = "See root=, rename=, exclude= and strict="
        if self._hooked or any(map(_is_extra, self._state)):
            return f"{usual}. If its hooks or extra state are to make it fit, use {_BY_TORCH}"
        return usual

    def _missing(self, loaded: Mapping[str, Any]) -> list[str]:
        """The keys that get no values, either by their own names or by a tied one's."""
        filled = {*map(self._memory.__getitem__, loaded), *map(memory_of, self._counters)}
        return [key for key, memory in self._memory.items() if memory not in filled]

    def _plain_arrays(self) -> dict[str, torch.Tensor]:
        """The entries to be loaded, less those that a hook computes or that are not just arrays."""
        known = {id(self._state[key]): memory for key, memory in self._memory.items()}
        own = {known.get(id(tensor)) or memory_of(tensor) for *_, tensor in self._places}
        entries = ((key, self._state[key]) for key in self._stored if self._memory[key] in own)
        return {k: v for k, v in entries if not (is_lazy(v) or unlike_an_array(local(v)))}

    def _direct(self, options: ReadOptions, made: Successors) -> set[str]:
        """The keys to read straight into the model. torch copies the others into it."""
        barred = _hooks.memory_below(self._hooked) | self._tangled
        for key, value in self._arrays.items():
            info, name = self._saved[key], self._stored[key]
            dtype = dtype_name(made.dtype(value, name) if value.is_meta else value.dtype)
            # A tensor that is skipped for its damage has to keep the values that it had.
            if (options.skip and not value.is_meta) or not (
                info.problem or converts(info.dtype, dtype)
            ):
                barred.add(self._memory[key])
        return {key for key in self._arrays if self._memory[key] not in barred}

    def _read(self, options: ReadOptions, made: Successors, direct: set[str]) -> dict[str, Any]:
        """Each key's tensor, unless it was skipped."""
        names, out, apart = list(self._stored.values()), {}, {}
        shares, uses = Shares(), Counter(self._memory[key] for key in direct)
        for key, value in self._arrays.items():
            name = self._stored[key]
            if is_dtensor(value):
                self._index[name] = shares.index(key, value)
                if key not in direct:
                    apart[key] = made.like(value, name) if value.is_meta else value.detach().clone()
                    out[name] = local(apart[key])
            if key in direct and not value.is_meta:
                out[name] = local(value)
            elif key in direct and (uses[self._memory[key]] > 1 or not made.is_mapped(value, name)):
                out[name] = local(made.empty(value, name))
        read = self._checkpoint._load(options.with_dtype(None), names, None, self._index, out)
        return {k: apart.get(k, read[name]) for k, name in self._stored.items() if name in read}

    def run(self, options: ReadOptions, device: Device) -> _IncompatibleKeys:
        """Read, put real tensors in place of the meta ones, and run the model's hooks."""
        made = Successors(self._checkpoint, options, device, list(self._stored.values()))
        direct, versions = self._direct(options, made), None
        if self._hooked:
            versions = _hooks.saved_versions(self._checkpoint._catalogue, self._stored)
        loaded: Any = OrderedDict(self._read(options, made, direct))
        loaded._metadata, missing = versions, self._missing(loaded)

        for key, value in self._arrays.items():
            if value.is_meta and key in loaded:
                name = self._stored[key]
                made.accept(value, loaded[key] if key in direct else made.empty(value, name))
        for counter in self._counters:
            if counter.is_meta:
                made.accept(counter, None)
        filled = [key for key in loaded if key in direct]
        successors = made.install(self._places, [self._state[key] for key in filled])
        loaded.update(zip(filled, successors, strict=True))
        is_done = len(filled) == len(loaded)
        is_done = is_done and _hooks.only_copies(self._model, self._modules, successors)
        told = None if is_done else self._hand_to_torch(loaded)

        result = _IncompatibleKeys(
            missing + self._news(getattr(told, "missing_keys", ())),
            self._unexpected + [k for k in getattr(told, "unexpected_keys", ()) if k not in direct],
        )
        if not options.skip and (problems := self._key_problems(*result)):
            raise RuntimeError(
                f"{self._checkpoint.source} was read into {type(self._model).__name__}, but then "
                f"it had {'; '.join(problems)}"
            )
        self._warn_of_meta({self._memory[key] for key in missing})
        return result

    def _hand_to_torch(self, loaded: Mapping[str, Any]) -> Any:
        """Run hooks, and copy what is not direct. torch does not copy a tensor to itself."""
        homes = places(self._modules)
        inference = any(tensor.is_inference() for *_, tensor in homes if not is_lazy(tensor))
        with torch.inference_mode() if inference else nullcontext():
            told = self._model.load_state_dict(loaded, strict=False)
        self._named = list(self._model.named_modules())  # which a hook may have changed
        return told

    def _news(self, keys: Iterable[str]) -> list[str]:
        """The keys that only a hook knows of."""
        return [key for key in keys if self._hooked and key.replace(_WRAPPER, "") not in self._keys]

    def _warn_of_meta(self, reported: set[Hashable]) -> None:
        if left := [n for n, own in left_on_meta(self._named) if memory_of(own) not in reported]:
            warn(
                f"{self._checkpoint.source}: no state dict holds these, so they are still on the "
                f"meta device: {listing(left)}; compute them again, or build only the parameters "
                "on meta"
            )


def _is_extra(key: str) -> bool:
    return key.rpartition(".")[2] == "_extra_state"


def _is_elsewhere(value: Any) -> bool:
    """Whether it is a DTensor of other ranks."""
    return is_dtensor(value) and value.device_mesh.get_coordinate() is None
