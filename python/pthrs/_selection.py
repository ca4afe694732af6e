"""Choosing and renaming tensors, before any data is read."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeAlias

from ._base.errors import missing, quote

Names: TypeAlias = Iterable[str] | str | Callable[[str], bool]
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]


def _matching(label: str, available: Collection[str], names: Names) -> list[str]:
    if isinstance(names, str):
        # A name may itself hold the characters of a pattern.
        matched = [names] if names in available else _globbed(available, names)
        if not matched:
            raise missing(f"{label}: no tensor matches {quote(names)}", names, available)
        return matched
    if callable(names):
        return [name for name in available if names(name)]
    wanted = list(dict.fromkeys(names))
    for name in wanted:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a str, not {name!r}")
        if name not in available:
            raise missing(f"{label}: no tensor {quote(name)}", name, available)
    return wanted


def _globbed(available: Iterable[str], pattern: str) -> list[str]:
    return [name for name in available if fnmatch.fnmatchcase(name, pattern)]


def select(
    label: str, available: Collection[str], names: Names | None, exclude: Names | None
) -> list[str]:
    """The names chosen: in the order given if that is a list, else in saved order."""
    chosen = list(available) if names is None else _matching(label, available, names)
    if exclude is None:
        return chosen
    dropped = set(_matching(label, available, exclude))
    return [name for name in chosen if name not in dropped]


def renamed(names: list[str], rename: Rename | None) -> list[str]:
    """The new name for each name. A mapping leaves alone those that it lacks."""
    if rename is None:
        return names
    taken: dict[str, str] = {}
    for old in names:
        new = rename.get(old, old) if isinstance(rename, Mapping) else rename(old)
        if not isinstance(new, str):
            raise TypeError(f"rename must give a str, but gave {new!r} for {quote(old)}")
        if new in taken:
            raise ValueError(
                f"rename gives both {quote(taken[new])} and {quote(old)} the name {quote(new)}"
            )
        taken[new] = old
    return list(taken)
