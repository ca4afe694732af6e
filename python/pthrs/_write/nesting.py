"""The keys and list positions that led to each tensor of a distributed checkpoint."""

from collections.abc import Iterable, Sequence
from typing import Any

from .._catalogue import Catalogue
from .._formats.dcp_metadata import Path
from .._graph.nodes import Dict, meaning, pairs


def saved_paths(catalogue: Catalogue, slots: Iterable[int], names: Sequence[str]) -> list[Path]:
    """For the tensors in these slots, paths from the root that spell their new names."""
    graph, root = catalogue.table.graph(), f"{catalogue.root}." if catalogue.root else ""
    leaves = dict(zip(map(id, graph.leaves), graph.slots.tolist(), strict=True))
    found: dict[int, Path] = {}
    # A trail is a step and the trail before it, so that deep nesting costs no more than wide.
    pending: list[tuple[Any, Any]] = [(graph.root, None)]
    entered = set[int]()
    while pending:
        node, trail = pending.pop()
        if id(node) in leaves or id(node := meaning(node)) in leaves:
            if leaves[id(node)] not in found:
                found[leaves[id(node)]] = _under(root, _steps(trail))
        elif type(node) in (Dict, list, tuple) and id(node) not in entered:
            entered.add(id(node))
            if type(node) is Dict:
                items: list[Any] = [(k, v) for k, v in pairs(node.entries) if type(k) is str]
            else:
                items = list(enumerate(node))
            pending += [(value, (step, trail)) for step, value in reversed(items)]
    return [_spelling(name, found.get(slot, ())) for slot, name in zip(slots, names, strict=True)]


def loadable(paths: Sequence[Path]) -> list[Path]:
    """The paths of the tensors that are written, as PyTorch can nest them again.

    It fails on a list with a position missing, so such a list becomes a mapping.
    """
    branches: dict[Path, set[str | int]] = {}
    for path in paths:
        for at, step in enumerate(path):
            branches.setdefault(path[:at], set()).add(step)
    # A new name may be that of a branch, which cannot be a tensor too.
    if not branches.keys().isdisjoint(paths):
        return [(".".join(map(str, path)),) for path in paths]
    lists = {branch for branch, steps in branches.items() if steps == set(range(len(steps)))}
    return [tuple(s if p[:at] in lists else str(s) for at, s in enumerate(p)) for p in paths]


def _steps(trail: Any) -> Path:
    steps = []
    while trail:
        step, trail = trail
        steps.append(step)
    return tuple(reversed(steps))


def _under(root: str, path: Path) -> Path:
    while path and root.startswith(step := f"{path[0]}."):
        root, path = root[len(step) :], path[1:]
    # The whole is a mapping, even if the root is a list.
    return (str(path[0]), *path[1:]) if path else ()


def _spelling(name: str, path: Path) -> Path:
    """As much of the path as starts the name, with the rest of that as one key."""
    if path and ".".join(map(str, path)) == name:
        return path
    best: Path = (name,)
    for at, step in enumerate(path[:-1]):
        if not name.startswith(spelt := f"{step}."):
            break
        name = name[len(spelt) :]
        if type(path[at + 1]) is str:
            best = (*path[: at + 1], name)
    return best
