"""How a graph nests its tensors, and what else it holds, for outputs that have only tensors."""

from collections.abc import Iterable, Sequence

from .._graph.nodes import Dict, Node, children, meaning
from .._graph.steps import Step, contents, entry_steps
from .._graph.walk import walk, walk_steps
from .._table.lossless import Lossless
from .._table.table import Graph, Path

_PLAIN_CONTAINERS = (Dict, list, tuple)


def saved_paths(
    graph: Graph | Lossless, root: str | None, slots: Iterable[int], names: Sequence[str]
) -> list[Path]:
    """Return, for the tensors in these slots, keys and list positions that spell their new names.

    A distributed checkpoint keeps these, so that its flat names can be nested again.
    """
    leaves = dict(zip(map(id, graph.leaves), graph.slots.tolist(), strict=True))
    paths: dict[int, Path] = {}
    for trail in walk_steps(graph.root, _path_steps):
        slot = leaves.get(id(meaning(trail.step.value)))
        if slot is not None and slot not in paths:
            path = (s.position if s.field == "items" else s.name or "" for s in trail.steps())
            paths[slot] = _under_root(tuple(path), root)
    return [_spelling(name, paths.get(slot, ())) for slot, name in zip(slots, names, strict=True)]


def _path_steps(node: Node) -> list[Step]:
    """Return the steps that a distributed checkpoint can record: positions, and keys of text."""
    value = meaning(node)
    if type(value) is Dict:
        return [step for step in entry_steps(node) if type(value.entries[2 * step.position]) is str]
    found = contents(node) if type(value) in (list, tuple) else None
    return found.steps if found else []


def _under_root(path: Path, root: str | None) -> Path:
    rest = f"{root}." if root else ""
    while path and rest.startswith(f"{path[0]}."):
        rest = rest.removeprefix(f"{path[0]}.")
        path = path[1:]
    # The whole is a mapping, even if the root is a list.
    return (str(path[0]), *path[1:]) if path else ()


def _spelling(name: str, path: Path) -> Path:
    """Return as much of the path as starts the name, with the rest of the name as one key."""
    if path and ".".join(map(str, path)) == name:
        return path
    best: Path = (name,)
    for at, step in enumerate(path[:-1]):
        if not name.startswith(f"{step}."):
            break
        name = name.removeprefix(f"{step}.")
        if type(path[at + 1]) is str:
            best = (*path[: at + 1], name)
    return best


def loadable(paths: Sequence[Path]) -> list[Path]:
    """Return the paths of the tensors that are written, in a form that PyTorch can nest again.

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
    return [
        tuple(step if path[:at] in lists else str(step) for at, step in enumerate(path))
        for path in paths
    ]


def other_values(
    graph: Graph | Lossless, root: str | None = None, *, outside_root: bool = False
) -> list[str]:
    """Return the places under a root that hold more than tensors and plain containers.

    Each is the dotted path of a key of the root, or of a mapping on the way there. An empty path
    is the saved object itself. With `outside_root`, the keys that lead elsewhere are listed too.
    """
    root_prefix = f"{root}." if root else ""
    leaves = set(map(id, graph.leaves))
    cleared: set[int] = set()
    entered: set[int] = set()
    places: dict[str, None] = {}
    pending = [("", graph.root)]
    while pending:
        prefix, node = pending.pop()
        leads_to_root = root_prefix.startswith(prefix)
        if leads_to_root and type(meaning(node)) is Dict:
            if id(node) not in entered:
                entered.add(id(node))
                pending += [(f"{prefix}{s.name}.", s.value) for s in reversed(entry_steps(node))]
        elif leads_to_root or prefix.startswith(root_prefix):
            if id(meaning(node)) not in leaves and _holds_other_value(node, leaves, cleared):
                places[prefix[:-1]] = None
        elif outside_root:
            places[prefix[:-1]] = None
    return list(places)


def _holds_other_value(top: Node, leaves: set[int], seen: set[int]) -> bool:
    """Return whether a value has more than tensors and plain containers.

    The containers in `seen` are not searched again. Whatever they hold has been told already.
    """

    def unseen_values(node: Node) -> Sequence[Node]:
        value = meaning(node)
        if type(value) not in _PLAIN_CONTAINERS or id(value) in seen:
            return ()
        seen.add(id(value))
        return value.entries[1::2] if type(value) is Dict else children(value)

    values = map(meaning, walk([top], unseen_values))
    return any(type(v) not in _PLAIN_CONTAINERS and id(v) not in leaves for v in values)
