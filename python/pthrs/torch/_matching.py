"""Pairing a checkpoint's values with a model's keys, and saying what does not fit."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from torch.nn.parameter import is_lazy

from .._base import patterns
from .._base.errors import quote
from .._base.patterns import Names, Rename
from .._catalogue import Catalogue
from .._graph.nodes import Node
from .._quantized_weights import ScaledCodes, scaled_codes
from .._table.records import Shape
from ._distributed import is_on_other_ranks
from ._misfits import advice_on_names, codes_as_weights, some
from ._model_state import EXTRA_STATE, Entry, ModelState, parents_of
from ._tensors import is_wide_float, shapes_and_dtypes

if TYPE_CHECKING:
    from ._saved_values import SavedValues

_MISFITS_SHOWN = 3


class Selection(NamedTuple):
    """The keywords that choose and rename a checkpoint's tensors."""

    names: Names | None
    exclude: Names | None
    rename: Rename | None


class Match(NamedTuple):
    """A tensor of the model, and the name, shape and dtype of the checkpoint's for its key."""

    entry: Entry
    name: str
    shape: Shape
    dtype: str


class Matching:
    """The state dict that a checkpoint offers a model, once selected and renamed. None is read.

    Attributes:
        names: The checkpoint's name for each key whose value is one of its tensors.
        values: The saved value of each key whose value is anything else, such as extra state.
        matches: The keys among `names` that the model has a tensor for.
    """

    def __init__(
        self, state: ModelState, catalogue: Catalogue, selection: Selection, strict: bool
    ) -> None:
        self._state = state
        self._catalogue = catalogue
        self._selection = selection
        self._strict = strict
        self.names: dict[str, str] = {}
        self.values: dict[str, Node] = {}
        self._choose()
        self.matches = self._match()

    @cached_property
    def saved(self) -> "SavedValues":
        """The saved structure."""
        from ._saved_values import SavedValues  # Only unusual models need the whole structure.

        return SavedValues(self._catalogue.as_saved())

    def _choose(self) -> None:
        """Give a key to each selected tensor, or to the larger value that it is part of."""
        state = self._state
        saved_values: dict[str, Node] = {}
        if state.hooked_prefixes or state.extra_state_keys:
            saved_values = self.saved.state_dict_values()
        self.names = self._select(saved_values)

        unknown_keys = self.names.keys() - state.entries.keys()
        parents = (parent for key in unknown_keys for parent in parents_of(key))
        if not saved_values and any(parent in state.entries for parent in parents):
            # One of the model's tensors was saved in parts, as a sparse or torchao's tensor is.
            saved_values = self.saved.state_dict_values()
        if saved_values:
            self._take_whole_values(saved_values)

    def _select(self, saved_values: dict[str, Node]) -> dict[str, str]:
        """Return the selected names by their keys: the tensors', and other saved values'."""
        names, exclude, rename = self._selection
        catalogue = self._catalogue
        # A value that holds tensors is selected and renamed through them.
        holders = {_holder(name, saved_values) for name in catalogue} if saved_values else set()
        tensors = {*catalogue, *catalogue.as_saved()} if saved_values else set()
        others = [name for name in saved_values if name not in holders and name not in tensors]
        if not others:
            chosen = catalogue.select(names, exclude)
            return dict(zip(catalogue.renamed(chosen, rename), chosen, strict=True))

        available = dict.fromkeys([*catalogue, *others])
        chosen = patterns.select(catalogue.label, available, names, exclude)
        if rename is not None:
            unmatched = patterns.unmatched_keys(rename, available)
            what = f"{catalogue.label}: nothing matches rename's"
            patterns.refuse_unmatched(what, unmatched, available)
        return dict(zip(patterns.renamed(chosen, rename), chosen, strict=True))

    def _take_whole_values(self, saved_values: dict[str, Node]) -> None:
        """Move the keys that need a saved value whole from `names` to `values`.

        A torchao weight, for one, has the names `weight.qdata` and `weight.scale`, but the model
        wants it whole, as `weight`.
        """
        state = self._state
        # For each value that is not simply a tensor, the keys of the tensors inside it.
        inside: dict[str, list[str]] = {}
        # And the key of each such value.
        keys: dict[str, str] = {}
        for key, name in list(self.names.items()):
            holder = _holder(name, saved_values)
            if holder is not None:
                inside.setdefault(holder, []).append(key)
                keys.setdefault(holder, key.removesuffix(name.removeprefix(holder)))
            elif name not in self._catalogue or key.endswith(EXTRA_STATE):
                keys[name] = key
                del self.names[key]
        for name, key in keys.items():
            parts = inside.get(name, [])
            is_wanted = key in state.entries or state.is_hooked(key)
            # If the model has a place for its parts, it is just a nested state dict.
            if is_wanted and not any(part in state.entries for part in parts):
                self.values[key] = saved_values[name]
                for replaced in (key, *parts):
                    self.names.pop(replaced, None)
            elif name in self._catalogue:
                self.names[key] = name

    def _match(self) -> list[Match]:
        """Pair the model's tensors with the checkpoint's."""
        entries = self._state.entries
        names = {key: name for key, name in self.names.items() if key in entries}
        saved = shapes_and_dtypes(self._catalogue, list(names.values()))
        return [Match(entries[key], name, *saved[name]) for key, name in names.items()]

    def check(self, model_name: str) -> None:
        """Raise for each name or shape that does not fit, where the model's code has no say."""
        state = self._state
        # These are of schemes that `with_true_weights` does not know, though a hook may.
        codes = _codes_for_floats(self._catalogue, state, self._selection.rename)
        for key, weight in codes.items():
            if key in self.names and not state.is_hooked(key):
                raise codes_as_weights(self._catalogue, weight)
        misfits = [
            f"size mismatch for {quote(match.entry.key)}, {tuple(match.shape)} but the model's is "
            f"{tuple(match.entry.tensor.shape)}"
            for match in self.matches
            if not (match.entry.hooked or has_shape(match.entry, match.shape))
            and not self._catalogue.tensor(match.name).problem
        ]
        missing: list[str] = []
        unexpected: list[str] = []
        if self._strict and not state.has_post_hooks:
            offered = self.names.keys() | self.values.keys()
            absent = self.unfilled(offered) + sorted(state.extra_state_keys - offered)
            missing = [key for key in absent if not state.is_under_hook(key)]
            unexpected = [key for key in self.unexpected() if not state.is_hooked(key)]
        if misfits or missing or unexpected:
            raise RuntimeError(
                f"{self._catalogue.label} does not fit {model_name}, so nothing "
                f"was loaded: {self.explain(misfits, missing, unexpected)}"
            )

    def unfilled(self, loaded: Iterable[str]) -> list[str]:
        """Return the model's keys that get no values, by their own names or by a tied one's."""
        entries = self._state.entries
        absent = entries.keys() - loaded
        if not absent:
            return []
        filled = {entry.memory for key, entry in entries.items() if key not in absent}
        filled.update(counter.memory for counter in self._state.counters)
        return [
            key
            for key, entry in entries.items()
            if entry.memory not in filled and not is_on_other_ranks(entry.tensor)
        ]

    def unexpected(self) -> list[str]:
        """Return the keys of the checkpoint's tensors that the model has no tensor for."""
        return [key for key in self.names if key not in self._state.entries]

    def explain(self, misfits: list[str], missing: list[str], unexpected: list[str]) -> str:
        """Return what does not fit, and a call that would work."""
        problems = misfits[:_MISFITS_SHOWN]
        if len(misfits) > _MISFITS_SHOWN:
            problems.append(f"{len(misfits) - _MISFITS_SHOWN} more size mismatches")
        if missing:
            problems.append(f"missing key(s) {some(missing)}")
        if unexpected:
            problems.append(f"unexpected key(s) {some(unexpected)}")
        advice = self._advice_on_names() if missing else None
        if advice is None and misfits:
            advice = "To keep the model's own values for those, leave them out with exclude="
            advice += " and pass strict=False" if self._strict else ""
        elif advice is None:
            advice = "To load the rest, pass strict=False; to change names, rename="
        return f"{'; '.join(problems)}. {advice}"

    def _advice_on_names(self) -> str | None:
        """Return the `root` or `rename` that would fill the missing keys, if there is one."""
        entries = self._state.entries
        # The advice takes the place of the caller's own `rename`.
        loaded = set() if self._selection.rename else self.names.keys() & entries.keys()
        first_of_ties: dict[int, Entry] = {}
        for key in self.unfilled(loaded):
            first_of_ties.setdefault(entries[key].memory, entries[key])
        missing = {
            entry.key: tuple(entry.tensor.shape)
            for entry in first_of_ties.values()
            if not is_lazy(entry.tensor)
        }
        return advice_on_names(self._catalogue, missing, loaded)


def with_true_weights(catalogue: Catalogue, state: ModelState, rename: Rename | None) -> Catalogue:
    """Return the catalogue with the quantized weights dequantized that a model has as floats."""
    wanted = _codes_for_floats(catalogue, state, rename)
    if not wanted:
        return catalogue
    from .._dequantizing import dequantized

    return dequantized(catalogue, [weight.weight for weight in wanted.values()])


def _codes_for_floats(
    catalogue: Catalogue, state: ModelState, rename: Rename | None
) -> dict[str, ScaledCodes]:
    """Return by key the quantized weights that a model has as floats, with no scale."""
    key_of = str if rename is None else patterns.renamer(rename)
    found = {}
    for weight in scaled_codes(catalogue).values():
        entry = state.entries.get(key_of(weight.weight))
        has_scale = weight.scale is not None and key_of(weight.scale) in state.entries
        if entry is None or weight.is_wrapped or has_scale:
            continue
        if is_wide_float(entry.tensor):
            found[entry.key] = weight
    return found


def has_shape(entry: Entry, saved: Shape) -> bool:
    """Return whether torch would take a tensor of this shape for one of the model's."""
    if not entry.is_array and is_lazy(entry.tensor):
        return True
    shape = entry.tensor.shape
    return bool(shape == saved or (saved == (1,) and not shape))


def _holder(name: str, saved_values: dict[str, Node]) -> str | None:
    """Return the name of the state dict's value that a tensor is only a part of, if any."""
    if name in saved_values:
        return None
    return next((parent for parent in parents_of(name) if parent in saved_values), None)
