"""Patterns over dotted names: the one matcher behind `names`, `exclude`, `drop` and `dtype`.

A pattern is a dotted name or a glob as `fnmatch` reads it, in which `*` crosses dots. It is
tried in three ways, and the first that finds anything decides:

1. As a name. It then matches that name alone, so every name can be picked, whatever it holds.
2. As the name of a parent. It matches all that lies under it.
3. As a glob. It matches the names that fit it, and all that lies under a parent that fits it.

This module also has `rename`, whose keys are names or prefixes.
"""

import fnmatch
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain, compress, count, filterfalse, repeat
from typing import TypeAlias

from .errors import missing, quote

Names: TypeAlias = Iterable[str] | str | Callable[[str], bool]
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]

_WILDCARD = re.compile(r"[*?[]")
# Building an index costs about as much as this many passes over the names.
_MOST_PATTERNS_WITHOUT_INDEX = 8


def is_glob(pattern: str) -> bool:
    """Return whether a pattern has a wildcard."""
    return _WILDCARD.search(pattern) is not None


def literal_start(pattern: str) -> str:
    """Return the text before a pattern's first wildcard. All that it matches starts with that."""
    return _WILDCARD.split(pattern, maxsplit=1)[0]


def glob_matcher(pattern: str, *, separator: str = ".") -> Callable[[str], object]:
    """Return a test of whether a name, or a parent of it, fits a glob."""
    without_anchor = fnmatch.translate(pattern)[: -len(r"\Z")]
    return re.compile(rf"{without_anchor}(?:\Z|{re.escape(separator)})").match


class _NameScan:
    """Finds the candidates for a pattern by going through all the names."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def starting_with(self, prefix: str) -> list[str]:
        return list(compress(self._names, map(str.startswith, self._names, repeat(prefix))))

    def candidates(self, glob: str) -> Iterable[str]:
        """Return, in their order, names that include all those which the glob matches."""
        return self._names


class _NameIndex(_NameScan):
    """Finds the candidates by their start or their steps, so that many patterns stay cheap."""

    def __init__(self, names: Collection[str], separator: str) -> None:
        super().__init__(names)
        self._separator = separator
        self._positions = dict(zip(names, count()))
        self._sorted = sorted(names)
        self._with_step: defaultdict[str, set[str]] = defaultdict(set)
        for name in names:
            for step in name.split(separator):
                self._with_step[step].add(name)

    def starting_with(self, prefix: str) -> list[str]:
        first, end = self._range_of(prefix)
        return self._in_order(self._sorted[first:end])

    def candidates(self, glob: str) -> Iterable[str]:
        # What follows a bracket may be inside it, so it counts as a wildcard too.
        simplified = re.sub(r"(?s)\[.*", "*", glob)
        literal_steps = filterfalse(is_glob, simplified.split(self._separator))
        groups = sorted((self._with_step[step] for step in literal_steps), key=len)
        first, end = self._range_of(literal_start(glob))
        if groups and len(groups[0]) < end - first:
            return self._in_order(set.intersection(*groups))
        if end - first < len(self._names):
            return self._in_order(self._sorted[first:end])
        return self._names

    def _range_of(self, prefix: str) -> tuple[int, int]:
        """Return where the sorted names that start with a prefix begin and end."""
        first = bisect_left(self._sorted, prefix)
        end = bisect_left(self._sorted, True, first, key=lambda name: not name.startswith(prefix))
        return first, end

    def _in_order(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=self._positions.__getitem__)


def find_matches(
    patterns: Sequence[str], names: Collection[str], *, separator: str = "."
) -> list[list[str]]:
    """Return for each pattern the names that it matches, in the order of `names`.

    A pattern that matches nothing gets an empty list. For the paths of files, `separator` is "/".
    """
    if not isinstance(names, Mapping | set | frozenset):
        names = dict.fromkeys(names)
    searches = len(set(filterfalse(names.__contains__, patterns)))
    many = searches > _MOST_PATTERNS_WITHOUT_INDEX
    finder = _NameIndex(names, separator) if many else _NameScan(names)

    matches = []
    for pattern in patterns:
        found = [pattern] if pattern in names else finder.starting_with(pattern + separator)
        if not found and is_glob(pattern):
            fits = glob_matcher(pattern, separator=separator)
            found = list(filter(fits, finder.candidates(pattern)))
        matches.append(found)
    return matches


def spelling_last_step(pattern: str, matches: list[str]) -> list[str]:
    """Return those of a pattern's matches whose own last step it spells out.

    `*.running_var` does so for `bn.running_var`, and `*`, `bn.*` and `bn` do not.
    """
    if matches == [pattern]:
        return matches
    ending = re.split(r"[*?\].]", pattern)[-1]
    if not ending or not is_glob(pattern):
        return []
    nested = compress(matches, map(str.endswith, matches, repeat(f".{ending}")))
    return [*nested, *filter(ending.__eq__, matches)]


def refuse_unmatched(what: str, unmatched: Iterable[str], available: Collection[str]) -> None:
    """Raise one `KeyError` that starts with `what` and lists these, if there are any."""
    distinct = list(dict.fromkeys(unmatched))
    if distinct:
        raise missing(f"{what} {' or '.join(map(quote, distinct))}", distinct, available)


# Selecting


def require_names(label: str, available: Collection[str], names: Iterable[str]) -> None:
    """Raise one `KeyError` for all of these that are not exact names."""
    refuse_unmatched(f"{label}: no tensor", _not_names(available, names), available)


def select(
    label: str, available: Collection[str], names: Names | None, exclude: Names | None
) -> list[str]:
    """Return the names chosen: in the order of a list's entries, and otherwise in saved order."""
    unmatched: list[str] = []
    chosen = list(available) if names is None else _chosen_by(names, available, unmatched)
    excluded = set() if exclude is None else set(_chosen_by(exclude, available, unmatched))
    what = "no tensor matches" if any(map(is_glob, unmatched)) else "no tensor"
    refuse_unmatched(f"{label}: {what}", unmatched, available)
    return list(filterfalse(excluded.__contains__, chosen)) if excluded else chosen


def select_in_order(
    label: str, available: Collection[str], names: Names | None, exclude: Names | None
) -> list[str]:
    """Return what `select` does, but always in saved order."""
    chosen = set(select(label, available, names, exclude))
    return list(filter(chosen.__contains__, available))


def _chosen_by(choice: Names, available: Collection[str], unmatched: list[str]) -> list[str]:
    """Return the names that a choice picks, and add its idle patterns to `unmatched`."""
    if callable(choice):
        return list(filter(choice, available))
    patterns = [choice] if isinstance(choice, str) else list(dict.fromkeys(choice))
    if not _not_names(available, patterns):
        return patterns
    matches = find_matches(patterns, available)
    unmatched += [pattern for pattern, found in zip(patterns, matches, strict=True) if not found]
    return list(dict.fromkeys(chain.from_iterable(matches)))


def _not_names(available: Collection[str], wanted: Iterable[str]) -> list[str]:
    absent = list(filterfalse(available.__contains__, wanted))
    for name in absent:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a str, not {name!r}")
    return absent


# Renaming


def renamed(names: list[str], rename: Rename | None) -> list[str]:
    """Return the new name of each name. It is an error if two get the same."""
    if rename is None:
        return names
    rename_one = renamer(rename)
    old_names: dict[str, str] = {}
    for old in names:
        new = _checked_name(rename_one(old), old)
        if new in old_names:
            raise ValueError(
                f"rename gives both {quote(old_names[new])} and {quote(old)} the name {quote(new)}"
            )
        old_names[new] = old
    return list(old_names)


def unmatched_keys(rename: Rename | None, names: Collection[str]) -> list[str]:
    """Return the keys of a `rename` that are neither one of the names nor a prefix of one."""
    if rename is None or callable(rename):
        return []
    if not isinstance(rename, Mapping):
        raise TypeError(f"rename must be a mapping or a function, not {rename!r}")
    if not isinstance(names, Mapping | set | frozenset):
        names = set(names)
    others = _not_names(names, rename)
    if not others:
        return []
    unmatched = set(others)
    prefixes = set(filter(_is_prefix, others))
    for length in set(map(len, prefixes)):
        unmatched -= prefixes.intersection(name[:length] for name in names)
    return [key for key in others if key in unmatched]


def renamer(rename: Rename) -> Callable[[str], str]:
    """Return `rename` as a function. Of a mapping, the longest key that fits decides, once."""
    if not isinstance(rename, Mapping):
        return rename
    prefixes = set(filter(_is_prefix, rename))
    lengths = sorted(set(map(len, prefixes)), reverse=True)

    def rename_one(name: str) -> str:
        if name in rename:
            return rename[name]
        for length in lengths:
            if name[:length] in prefixes:
                return _checked_name(rename[name[:length]], name) + name[length:]
        return name

    return rename_one


def _is_prefix(key: object) -> bool:
    """Return whether a key of `rename` is a prefix. The empty one fits every name."""
    return isinstance(key, str) and (key.endswith(".") or not key)


def _checked_name(new: object, old: str) -> str:
    if not isinstance(new, str):
        raise TypeError(f"rename must give a str, but gave {new!r} for {quote(old)}")
    return new
