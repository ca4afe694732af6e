"""Choosing and renaming tensors, before any data is read."""

import fnmatch
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, count, filterfalse, repeat
from operator import not_
from typing import TypeAlias

from ._base.dtypes import Array
from ._base.errors import missing, quote, warn
from ._table.vectors import vector

Names: TypeAlias = Iterable[str] | str | Callable[[str], bool]
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]


_PATTERNS_WITHOUT_INDEX = 8
_WILDCARD = re.compile(r"[*?[]")


def _absent(available: Collection[str], names: Iterable[str]) -> list[str]:
    absent = list(filterfalse(available.__contains__, names))
    for name in absent:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a str, not {name!r}")
    return absent


def _refuse(what: str, absent: Iterable[str], available: Collection[str]) -> None:
    if absent := list(dict.fromkeys(absent)):
        raise missing(f"{what} {' or '.join(map(quote, absent))}", absent, available)


def require(label: str, available: Collection[str], names: Iterable[str]) -> None:
    """Raise one error for all of these that are not exact names."""
    _refuse(f"{label}: no tensor", _absent(available, names), available)


def _matching(available: Collection[str], names: Names, unmatched: list[str]) -> list[str]:
    if callable(names):
        return list(filter(names, available))
    wanted = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    if not _absent(available, wanted):
        return wanted
    found = list(globbed(available, wanted))
    unmatched += compress(wanted, map(not_, found))
    return list(dict.fromkeys(chain.from_iterable(found)))


def globbed(available: Collection[str], patterns: Sequence[str]) -> Iterator[list[str]]:
    """The names that each pattern matches, in order. One that is itself a name matches only that.

    Many patterns share an index, so that each tries only the names with its start or a step of it.
    """
    ordered: list[str] = []
    by_step: defaultdict[str, list[str]] = defaultdict(list)
    position: dict[str, int] = {}
    wild = set(filter(_WILDCARD.search, filterfalse(available.__contains__, patterns)))
    if len(wild) > _PATTERNS_WITHOUT_INDEX:
        position = dict(zip(available, count()))
        for name in (ordered := sorted(available)):
            for step in set(name.split(".")):
                by_step[step].append(name)
    for pattern in patterns:
        if pattern not in wild:
            yield [pattern] if pattern in available else []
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
        found = list(filter(re.compile(fnmatch.translate(pattern)).match, pool))
        yield sorted(found, key=position.__getitem__) if ordered else found


def select(
    label: str, available: Collection[str], names: Names | None, exclude: Names | None
) -> list[str]:
    """The names chosen: in the order of a list's entries, and otherwise in saved order."""
    unmatched: list[str] = []
    chosen = list(available) if names is None else _matching(available, names, unmatched)
    dropped = set(() if exclude is None else _matching(available, exclude, unmatched))
    verb = " matches" if any(map(_WILDCARD.search, unmatched)) else ""
    _refuse(f"{label}: no tensor{verb}", unmatched, available)
    return list(filterfalse(dropped.__contains__, chosen)) if dropped else chosen


def select_in_order(
    label: str, available: Collection[str], names: Names | None, exclude: Names | None
) -> list[str]:
    """As `select`, but always in saved order."""
    return list(filter(set(select(label, available, names, exclude)).__contains__, available))


def rule_of(name: str, available: Collection[str], patterns: Sequence[str]) -> int:
    """The position of the first pattern that matches one name, or their number if none does."""
    for rule, pattern in enumerate(patterns):
        if pattern == name if pattern in available else fnmatch.fnmatchcase(name, pattern):
            return rule
    return len(patterns)


def rules_of(
    label: str | None, available: Collection[str], names: Iterable[str], patterns: Sequence[str]
) -> Array:
    """As `rule_of`, for many of the available names.

    Given a label, it warns of the patterns that match no available name.
    """
    found, rules = list(globbed(available, patterns)), dict[str, int]()
    for rule in reversed(range(len(patterns))):
        rules.update(zip(found[rule], repeat(rule)))
    if label is not None and (idle := list(compress(patterns, map(not_, found)))):
        what = f"{label}: no tensor matches dtype's {' or '.join(map(quote, idle))}"
        warn(missing(what, idle, available).args[0])
    return vector(map(rules.get, names, repeat(len(patterns))))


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
