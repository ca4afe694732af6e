"""Telling a caller how to make a checkpoint's names fit a model's."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from .._base.errors import UnsupportedError, quote
from .._catalogue import Catalogue
from .._quantized_weights import ScaledCodes
from .._table.records import Shape

_NAMES_SHOWN = 3
# A model's first keys may be the very ones that the checkpoint lacks, so several are tried.
_KEYS_TRIED = 4
_COMPILED = "_orig_mod."
_WRAPPERS = ("module.", _COMPILED)


class _PrefixChange(NamedTuple):
    """Names that start with `old` are to start with `new`. Each is empty or ends in a dot."""

    old: str
    new: str

    def fits(self, catalogue: Catalogue, shapes: Mapping[str, Shape]) -> bool:
        """Return whether it gives every one of these keys a tensor of its shape."""
        for key, shape in shapes.items():
            name = self.old + key.removeprefix(self.new)
            if not (key.startswith(self.new) and name in catalogue):
                return False
            if catalogue.tensor(name).shape != shape:
                return False
        return True


def refuse_rank_part(catalogue: Catalogue) -> None:
    """Raise if the tensors are only one rank's part of a checkpoint, which could pass for all."""
    if part := catalogue.rank_part(catalogue.names()):
        raise UnsupportedError(f"{catalogue.label}: {part}")


def codes_as_weights(catalogue: Catalogue, weight: ScaledCodes) -> UnsupportedError:
    """Return the error for codes that would be cast to a model's floats, without their scale."""
    scale = f", to be scaled by {quote(weight.scale)}" if weight.scale else ""
    return UnsupportedError(
        f"{catalogue.label}: tensor {quote(weight.codes)}: it holds quantized codes{scale}, but "
        "the model would take them for weights; load them into a model that is quantized in the "
        "same way, or read the codes and their scales with pthrs.torch.load"
    )


def some(names: Collection[str]) -> str:
    """Return the first few names, quoted, and the number of the others."""
    shown = ", ".join(map(quote, list(names)[:_NAMES_SHOWN]))
    others = len(names) - _NAMES_SHOWN
    return f"{shown} and {others} more" if others > 0 else shown


def advice_on_names(
    catalogue: Catalogue, missing: Mapping[str, Shape], loaded: Collection[str]
) -> str | None:
    """Return the `root` or `rename` that would find a model's missing keys, if there is one.

    Args:
        missing: The shape of each key that got no values. Of tied keys, give only the first.
        loaded: The keys that got values.
    """
    names = catalogue.rows
    if not missing:
        return None
    uncompiled = {name.replace(_COMPILED, "") for name in names if _COMPILED in name}
    if uncompiled.issuperset(missing):
        return f"The names have torch.compile's {quote(_COMPILED[:-1])}; pass root='auto'"
    changes = [c for c in _prefix_changes(names, list(missing)) if c.fits(catalogue, missing)]
    if loaded:
        # A change must not take away a name that fits as it is.
        changes = [c for c in changes if not any(key.startswith(c.old) for key in loaded)]
    if not changes:
        return None
    calls = [_as_call(catalogue, change, is_whole=not loaded) for change in changes]
    return f"The names would fit if you pass {' or '.join(calls[:_NAMES_SHOWN])}"


def _prefix_changes(names: Collection[str], missing: list[str]) -> Iterator[_PrefixChange]:
    """Yield each change that turns some name into one of the first missing keys."""
    seen = set()
    for key in missing[:_KEYS_TRIED]:
        last_step = key.rpartition(".")[2]
        for name in names:
            if name != key and name.rpartition(".")[2] == last_step:
                change = _change_between(name, key)
                if change not in seen:
                    seen.add(change)
                    yield change


def _change_between(name: str, key: str) -> _PrefixChange:
    """Return the shortest change of prefix that turns a name into a key."""
    old = name.split(".")
    new = key.split(".")
    while old and new and old[-1] == new[-1]:
        old.pop()
        new.pop()
    return _PrefixChange("".join(f"{step}." for step in old), "".join(f"{step}." for step in new))


def _as_call(catalogue: Catalogue, change: _PrefixChange, is_whole: bool) -> str:
    """Return the argument that makes a change, for the whole model or only for a part of it."""
    if not change.old and change.new in _WRAPPERS:
        return f"model.{change.new[:-1]} in place of its wrapper"
    if not change.old:
        return f"rename=lambda name: {quote(change.new)} + name"
    if is_whole and not change.new:
        root = _root_for(catalogue, change.old)
        if root is not None:
            return f"root={quote(root)}"
    return f"rename={{{quote(change.old)}: {quote(change.new)}}}"


def _root_for(catalogue: Catalogue, prefix: str) -> str | None:
    """Return the `root` that goes below a prefix of the catalogue's names, in place of its own."""
    # Steps that root="auto" takes out of the names would be back under any other root.
    is_compiled = any(_COMPILED in name for name in catalogue.table.names())
    if catalogue.is_auto and (catalogue.wrappers or is_compiled):
        return None
    return f"{catalogue.root}.{prefix[:-1]}" if catalogue.root else prefix[:-1]
