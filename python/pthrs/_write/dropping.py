"""`drop`: finding the values that paths and patterns name."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from .._graph.nodes import Node
from .editing import CONTAINERS
from .patterns import Patterns, State
from .places import Step, steps


class Dropped(NamedTuple):
    patterns: Patterns
    steps: list[Step]
    unmatched: list[str]


def dropped(root: Node, given: Sequence[str]) -> Dropped:
    """What to remove. A pattern that is itself a path stands only for that."""
    found = _search(root, given, given)
    if any(set(pattern) & set("*?[") for pattern in found.unmatched):
        return _search(root, given, set(given).difference(found.unmatched))
    return found


def _search(root: Node, given: Sequence[str], exact: Collection[str]) -> Dropped:
    """No value is entered twice in one state, so those that many paths reach cost no more."""
    patterns, gone, matched = Patterns(given, exact), list[Step](), set[str]()
    seen, inside = set[tuple[int, State, bool]](), {id(root)}
    # Within a value that goes, patterns still count as matched, but what it shares is left whole.
    path: list[tuple[Node, Iterator[Step], State, bool]] = []
    path += [(root, steps(root), patterns.start, False)] if given else []
    while path:
        _, pending, state, going = path[-1]
        for step in pending:
            after, found = patterns.step(state, step.name)
            matched |= found
            if found and not going:
                gone.append(step)
            value, goes = step.value, going or bool(found)
            wanted = after and type(value) in CONTAINERS and id(value) not in inside
            if wanted and (id(value), after, goes) not in seen:
                seen.add((id(value), after, goes))
                inside.add(id(value))
                path.append((value, steps(value), after, goes))
                break
        else:
            inside.remove(id(path.pop()[0]))
    return Dropped(patterns, gone, [pattern for pattern in given if pattern not in matched])
