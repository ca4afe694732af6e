"""FORWARD: all of this is in `_base/patterns.py`."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import repeat

from ._base.dtypes import Array
from ._base.patterns import Names as Names
from ._base.patterns import Rename as Rename
from ._base.patterns import find_matches, glob_matcher, refuse_unmatched
from ._base.patterns import renamed as renamed
from ._base.patterns import select as select
from ._base.patterns import select_in_order as select_in_order
from ._table.vectors import vector


def globbed(available: Collection[str], patterns: Sequence[str]) -> Iterator[list[str]]:
    return iter(find_matches(patterns, available))


def rule_of(name: str, available: Collection[str], patterns: Sequence[str]) -> int:
    for rule, pattern in enumerate(patterns):
        if pattern == name if pattern in available else glob_matcher(pattern)(name):
            return rule
    return len(patterns)


def rules_of(
    label: str | None, available: Collection[str], names: Iterable[str], patterns: Sequence[str]
) -> Array:
    found, rules = find_matches(patterns, available), dict[str, int]()
    for rule in reversed(range(len(patterns))):
        rules.update(zip(found[rule], repeat(rule)))
    if label is not None:
        idle = [pattern for pattern, each in zip(patterns, found, strict=True) if not each]
        refuse_unmatched(f"{label}: no tensor matches dtype's", idle, available)
    return vector(map(rules.get, names, repeat(len(patterns))))
