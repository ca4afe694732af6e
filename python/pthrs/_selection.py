"""Choosing and renaming tensors, before any data is read."""

import fnmatch
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import filterfalse
from typing import TypeAlias

from ._base.errors import missing, quote

Names: TypeAlias = Iterable[str] | str | Callable[[str], bool]
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]


_PATTERNS_WITHOUT_INDEX = 8


def _matching(label: str, available: Collection[str], names: Names) -> list[str]:
    if isinstance(names, str):
        if not (matched := next(globbed(available, [names]))):
            raise missing(f"{label}: no tensor matches {quote(names)}", names, available)
        return matched
    if callable(names):
        return list(filter(names, available))
    wanted = list(dict.fromkeys(names))
    for name in filterfalse(available.__contains__, wanted):
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a str, not {name!r}")
        raise missing(f"{label}: no tensor {quote(name)}", name, available)
    return wanted


def globbed(available: Collection[str], patterns: Sequence[str]) -> Iterator[list[str]]:
    """The names that each pattern matches. A name may itself hold the characters of a pattern.

    Many patterns share an index, so that each tries only the names with its start or a step of it.
    """
    ordered: list[str] = []
    by_step: defaultdict[str, list[str]] = defaultdict(list)
    if sum(pattern not in available for pattern in patterns) > _PATTERNS_WITHOUT_INDEX:
        for name in (ordered := sorted(available)):
            for step in set(name.split(".")):
                by_step[step].append(name)
    for pattern in patterns:
        if pattern in available:
            yield [pattern]
            continue
        pools: list[Collection[str]] = [available]
        if ordered:
            # What follows a bracket may be inside it, so counts as a wildcard.
            plain = re.sub(r"(?s)\[.*", "*", pattern).replace("?", "*")
            pools += [by_step.get(step, ()) for step in plain.split(".") if "*" not in step]
            start = plain.partition("*")[0]
            low = bisect_left(ordered, start)
            high = bisect_left(ordered, True, low, key=lambda name: not name.startswith(start))
            pools += [ordered[low:high]] if high - low < min(map(len, pools)) else []
        pool = min(pools, key=len)
        yield list(filter(re.compile(fnmatch.translate(pattern)).match, pool))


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
