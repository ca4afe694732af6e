"""Loading a checkpoint into a module, as `load_state_dict` would, but with no second copy.

An ordinary tensor is read straight into its place. Whatever needs more than that, because the
model has code that looks at it or because it is no plain array, is read as `torch.load` would give
it, and handed to `load_state_dict`.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.modules.module import _IncompatibleKeys
from torch.nn.parameter import is_lazy

from .._base.errors import UnsupportedError, listing, quote, warn
from .._catalogue import Catalogue
from .._dtype_policy import reading_dtypes, require_dtype_matches
from .._loading import load_tensors
from .._read.options import ReadOptions
from .._table.slices import AnyIndex
from . import _meta
from ._devices import Device
from ._distributed import is_another_ranks, is_dtensor, is_on_other_ranks, local, local_index
from ._matching import Match, Matching, Selection, has_shape, with_true_weights
from ._model_state import CHECKPOINT_WRAPPER, Entry, ModelState
from ._tensors import can_convert, dtype_name


class ModuleLoader:
    """One call of `load_into`. Making it checks names and shapes, and writes nothing."""

    def __init__(
        self,
        model: torch.nn.Module,
        catalogue: Catalogue,
        selection: Selection,
        options: ReadOptions,
        device: Device,
        strict: bool,
    ) -> None:
        self._model = model
        self._options = options
        self._strict = strict
        self._state = ModelState(model)
        require_dtype_matches(catalogue, options)
        self._catalogue = with_true_weights(catalogue, self._state, selection.rename)
        self._matching = Matching(self._state, self._catalogue, selection, strict)
        self._matching.check(type(model).__name__)
        names = list(self._matching.names.values())
        self._allocator = _meta.Allocator(self._catalogue, options, device, names)
        self._check_readable()

    def _needed_names(self) -> dict[str, str]:
        """Return by key the names of the tensors that the model has a place or code for."""
        state = self._state
        names = self._matching.names.items()
        return {key: name for key, name in names if key in state.entries or state.is_hooked(key)}

    def _check_readable(self) -> None:
        """Raise for a tensor that cannot be read, or cannot be given a place."""
        if self._catalogue.table.columns().tensors.specials and not self._options.skip:
            for name in self._needed_names().values():
                self._catalogue.require(name)
        for key, entry in self._state.entries.items():
            is_offered = key in self._matching.names or key in self._matching.values
            if is_offered and entry.tensor.is_meta and not _can_be_made(entry):
                raise TypeError(
                    f"the model's {quote(key)} is on meta, and is lazy, computed, or a view of "
                    "another tensor, so it cannot be made alone; build that module on a real device"
                )

    def run(self) -> _IncompatibleKeys:
        """Read, put real tensors in place of the meta ones, and run the model's own code."""
        state = self._state
        direct = self._direct_matches()
        tensors = self._read(direct)
        had_meta = any(entry.tensor.is_meta for entry in state.all_entries)
        if had_meta:
            self._install_direct(direct, tensors)

        filled = [match.entry.key for match in direct if match.entry.key in tensors]
        needs_torch = state.runs_code or state.hooked_prefixes or self._matching.values
        if needs_torch or len(filled) < len(tensors):
            result = self._load_by_torch(tensors, filled)
        else:
            result = _IncompatibleKeys(self._matching.unfilled(filled), self._matching.unexpected())

        is_strict = self._strict and not (self._options.skip or state.has_custom_load)
        if is_strict and (result.missing_keys or result.unexpected_keys):
            raise RuntimeError(
                f"{self._catalogue.label} was read into {type(self._model).__name__}, but then it "
                f"had {self._matching.explain([], result.missing_keys, result.unexpected_keys)}"
            )
        if had_meta or state.runs_code:
            self._warn_of_meta(result.missing_keys)
        return result

    def _direct_matches(self) -> list[Match]:
        """Return the tensors to read straight into the model. torch copies the others into it."""
        entries = self._state.entries
        # Tied tensors must all go the same way.
        by_torch = {entry.memory for entry in entries.values() if entry.hooked or entry.overlaps}
        by_torch.update(entries[key].memory for key in self._matching.values if key in entries)
        for match in self._matching.matches:
            tensor = match.entry.tensor
            # A tensor that is skipped for its damage has to keep the values that it had.
            if (self._options.skip and not tensor.is_meta) or not self._can_fill(match):
                by_torch.add(match.entry.memory)
        return [match for match in self._matching.matches if match.entry.memory not in by_torch]

    def _can_fill(self, match: Match) -> bool:
        """Return whether pthrs can itself produce the values in the form that the model has."""
        tensor = match.entry.tensor
        if not (match.entry.is_array or is_dtensor(tensor)):
            return False
        dtype = self._allocator.dtype(tensor, match.name) if tensor.is_meta else tensor.dtype
        return can_convert(match.dtype, dtype)

    def _read(self, direct: list[Match]) -> dict[str, torch.Tensor]:
        """Read every tensor that is needed, and return each by key, unless it was skipped."""
        targets = self._direct_targets(direct)
        if len(direct) < len(self._matching.matches):
            direct_keys = {match.entry.key for match in direct}
            others = [m for m in self._matching.matches if m.entry.key not in direct_keys]
            targets |= self._temporary_targets(others)

        names = self._needed_names()
        out = {}
        index: dict[str, AnyIndex] = {}
        for key, target in targets.items():
            name = names[key]
            if not is_dtensor(target):
                out[name] = target
            elif is_on_other_ranks(target):
                del names[key]
            else:
                out[name] = local(target)
                index[name] = local_index(key, target)
        has_dtensors = bool(index)
        for match in self._matching.matches:
            # As torch before 0.4 saved a number.
            if match.shape == (1,) and match.name in out and not out[match.name].ndim:
                index[match.name] = 0
        options = _only_for_overflow(self._options)._replace(share_checks=has_dtensors)
        chosen = None if len(out) == len(names) else list(names.values())
        read = load_tensors(self._catalogue, options, names=chosen, index=index, out=out)
        return {key: targets.get(key, read[name]) for key, name in names.items() if name in read}

    def _direct_targets(self, direct: list[Match]) -> dict[str, torch.Tensor]:
        """Return by key the model's own tensors, or new ones for its meta tensors unless mapped."""
        targets = {}
        made: dict[int, torch.Tensor] = {}
        uses = Counter(match.entry.memory for match in direct) if self._options.mmap else Counter()
        for match in direct:
            entry = match.entry
            if not entry.tensor.is_meta:
                targets[entry.key] = entry.tensor
            elif uses[entry.memory] > 1 or not self._allocator.can_map(entry.tensor, match.name):
                if entry.memory not in made:
                    made[entry.memory] = self._allocator.empty(entry.tensor, match.name)
                targets[entry.key] = made[entry.memory]
        return targets

    def _temporary_targets(self, matches: Iterable[Match]) -> dict[str, torch.Tensor]:
        """Return by key the tensors to read into and then give to torch, in the model's dtypes.

        A hook gets a tensor as it was saved, so needs none, unless only this rank's part is wanted.
        """
        targets = {}
        for match in matches:
            entry = match.entry
            if entry.hooked and not is_dtensor(entry.tensor):
                continue
            if not (self._can_fill(match) and has_shape(entry, match.shape)):
                continue
            if entry.tensor.is_meta:
                targets[entry.key] = self._allocator.empty(entry.tensor, match.name)
            elif is_dtensor(entry.tensor):
                targets[entry.key] = torch.empty_like(entry.tensor.detach())
            else:
                dtype = entry.tensor.dtype
                targets[entry.key] = torch.empty(entry.tensor.shape, dtype=dtype, device="cpu")
        return targets

    def _install_direct(self, direct: list[Match], tensors: dict[str, torch.Tensor]) -> None:
        """Put what was read for meta tensors in their places, and zeros for absent counters."""
        values = {}
        for counter in self._state.counters:
            if counter.tensor.is_meta:
                device = self._allocator.device(counter.tensor)
                values[counter.memory] = torch.zeros_like(counter.tensor, device=device)
        for match in direct:
            if match.entry.tensor.is_meta and match.entry.key in tensors:
                values[match.entry.memory] = tensors[match.entry.key]
        _meta.install(self._state.all_entries, values)

    def _load_by_torch(
        self, tensors: dict[str, torch.Tensor], filled: list[str]
    ) -> _IncompatibleKeys:
        """Run `load_state_dict`, with real tensors in place of the meta ones that it may fill."""
        state_dict = self._state_dict(tensors, filled)
        entries = self._state.entries
        offered = {entries[key].memory for key in state_dict if key in entries}
        replacements = self._install_empty(offered)
        versions = [replacement.entries[0].tensor._version for replacement in replacements]
        try:
            self._refuse_changed_values(state_dict)
            result = self._call_load_state_dict(state_dict)
        except BaseException:
            for replacement in replacements:
                replacement.exchange()
            raise

        missing = [key.replace(f"{CHECKPOINT_WRAPPER}.", "") for key in result.missing_keys]
        unfilled = set(self._matching.unfilled(entries.keys() - missing))
        # A tensor that got no values goes back to meta, so that it cannot pass for loaded.
        for replacement, version in zip(replacements, versions, strict=True):
            entry = replacement.entries[0]
            was_offered = entry.memory in offered and entry.key not in unfilled
            if not was_offered and entry.tensor._version == version:
                replacement.exchange()
        unexpected = [key.replace(f"{CHECKPOINT_WRAPPER}.", "") for key in result.unexpected_keys]
        return _IncompatibleKeys(
            [key for key in missing if key in unfilled or key not in entries],
            # Settings and counters that lie beside a flat state dict's tensors are not keys.
            [key for key in unexpected if key not in self._matching.values],
        )

    def _install_empty(self, offered: set[int]) -> list[_meta.Replacement]:
        """Give memory to the meta tensors that have values to come, or that a hook may fill."""
        values = {}
        # Only tensors made outside inference mode count the writes to them.
        with torch.inference_mode(False):
            for key, entry in self._state.entries.items():
                may_be_filled = entry.hooked or entry.memory in offered
                if entry.tensor.is_meta and may_be_filled and _can_be_made(entry):
                    name = self._matching.names.get(key)
                    values[entry.memory] = self._allocator.empty(entry.tensor, name)
            return _meta.install(self._state.all_entries, values)

    def _state_dict(self, tensors: dict[str, torch.Tensor], filled: list[str]) -> dict[str, Any]:
        """Return what `load_state_dict` is to be given."""
        state = self._state
        # Keys that no code looks at were not read, but torch and post-hooks must hear of them.
        unread = [key for key in self._matching.unexpected() if not state.is_hooked(key)]
        state_dict: Any = OrderedDict.fromkeys(unread)
        state_dict.update(tensors)
        # torch does not copy a tensor to itself.
        state_dict.update((key, state.entries[key].tensor) for key in filled)
        if self._matching.values:
            values = self._matching.saved.load(self._matching.values.values(), self._options)
            state_dict.update(zip(self._matching.values, values, strict=True))
        if state.hooked_prefixes:
            state_dict._metadata = self._matching.saved.metadata(
                self._options, self._matching.names
            )
        if state.has_custom_load:
            # It applies `strict` by itself, and does not know that one tied name is enough.
            known = [entry for key, entry in state.entries.items() if key in state_dict]
            by_memory = {entry.memory: state_dict[entry.key] for entry in known}
            for key, entry in state.entries.items():
                if entry.memory in by_memory:
                    state_dict.setdefault(key, by_memory[entry.memory])
        return state_dict  # type: ignore[no-any-return]

    def _refuse_changed_values(self, state_dict: dict[str, Any]) -> None:
        """Raise where torch's copying would lose saved values in silence."""
        first_keys: dict[int, str] = {}
        for key, value in state_dict.items():
            entry = self._state.entries.get(key)
            if entry and is_another_ranks(value, entry.tensor):
                raise UnsupportedError(
                    f"{self._catalogue.label}: tensor {quote(key)}: it is another rank's part; "
                    "give each rank its own file, or give them all the folder"
                )
            if not (entry and entry.is_array and type(value) is torch.Tensor):
                continue
            if _overflows(value, entry.tensor.dtype) and not self._may_overflow(key):
                raise UnsupportedError(
                    f"{self._catalogue.label}: tensor {quote(key)}: it has finite values that "
                    f"are too large for the model's {dtype_name(entry.tensor.dtype)}"
                )
            first = first_keys.setdefault(entry.memory, key)
            if state_dict[first] is not value and not _same_bits(state_dict[first], value):
                raise ValueError(
                    f"the model ties {quote(first)} and {quote(key)}, but the checkpoint holds "
                    "different values for them; untie them (in transformers, set "
                    "tie_word_embeddings=False in the config)"
                )

    def _may_overflow(self, key: str) -> bool:
        """Return whether a pattern of `dtype` asks for this very tensor to be narrowed."""
        names = [self._matching.names[key]] if key in self._matching.names else []
        dtypes = reading_dtypes(self._catalogue, _only_for_overflow(self._options), names)
        return bool(dtypes.explicit.any())

    def _call_load_state_dict(self, state_dict: dict[str, Any]) -> _IncompatibleKeys:
        """Call it. Only an override is left to apply `strict`, since it may excuse keys."""
        tensors = (entry.tensor for entry in self._state.all_entries)
        is_inference = any(tensor.is_inference() for tensor in tensors if not is_lazy(tensor))
        with torch.inference_mode() if is_inference else nullcontext():
            if self._state.has_custom_load and self._strict and not self._options.skip:
                result = self._model.load_state_dict(state_dict)
            else:
                result = self._model.load_state_dict(state_dict, strict=False)
        # An override may return nothing.
        return _IncompatibleKeys(
            getattr(result, "missing_keys", []), getattr(result, "unexpected_keys", [])
        )

    def _warn_of_meta(self, missing: list[str]) -> None:
        """Name the tensors that are still on meta, other than those reported as missing."""
        entries = self._state.entries
        memories = {entries[key].memory for key in missing if key in entries}
        reported = {id(e.tensor) for e in self._state.all_entries if e.memory in memories}
        on_meta = _meta.tensors_on_meta(self._model)
        if left := [name for name, tensor in on_meta if id(tensor) not in reported]:
            warn(
                f"{self._catalogue.label}: no state dict holds these, so they are still on the "
                f"meta device: {listing(left)}; compute them again, or build only the parameters "
                "on meta, as accelerate's init_empty_weights() does"
            )


def _only_for_overflow(options: ReadOptions) -> ReadOptions:
    """Return options that convert nothing, but still let a tensor that `dtype` names overflow."""
    pairs = zip(options.patterns, options.pattern_dtypes, strict=True)
    patterns = tuple(pattern for pattern, dtype in pairs if dtype not in (None, "stored"))
    return options._replace(dtype=None, patterns=patterns, pattern_dtypes=(None,) * len(patterns))


def _can_be_made(entry: Entry) -> bool:
    """Return whether a meta tensor can be replaced without touching any other."""
    return (entry.is_array or is_dtensor(entry.tensor)) and not entry.overlaps


def _overflows(values: torch.Tensor, dtype: torch.dtype) -> bool:
    """Return whether a finite value would cease to be finite in another dtype."""
    if not (values.is_floating_point() and dtype.is_floating_point) or values.is_sparse:
        return False
    if values.dtype == dtype or torch.finfo(values.dtype).max <= torch.finfo(dtype).max:
        return False
    values = values.double() if values.element_size() == 1 else values
    return bool((values.isfinite() & ~values.to(dtype).to(values.dtype).isfinite()).any())


def _same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    one_bytes = one.contiguous().view(-1).view(torch.uint8)
    other_bytes = other.contiguous().view(-1).view(torch.uint8)
    return bool(one_bytes.equal(other_bytes))
