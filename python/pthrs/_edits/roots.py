"""Making the value under a dotted path the whole of a graph."""

import dataclasses
from collections import deque
from collections.abc import Callable
from functools import partial

from .._base.errors import missing, quote
from .._graph.edit import FixedFormError, flatten, with_entries, with_values
from .._graph.nodes import Dict, Node, meaning
from .._graph.steps import COMPILED_STEP, Step, all_steps, entry_steps
from .._table.lossless import Lossless
from .._table.table import settle
from .paths import parent_paths
from .versions import moved_versions, versions_step

# These bound the work of suggesting a path.
_MOST_PATHS = 200_000
_MOST_PATHS_OF_ONE_VALUE = 20_000
_LONGEST_PATH = 200

#: Gives a key's new name, or `None` to leave it out.
_NewKey = Callable[[str], str | None]


def at_root(
    graph: Lossless, root: str | None, *, label: str, auto: bool = False, wrappers: int = 0
) -> Lossless:
    """Return the graph of the value under a root.

    Args:
        label: The source's, for an error.
        auto: The root was chosen automatically, so what `torch.compile` added goes too.
        wrappers: How many levels of `DataParallel` an automatic root takes away.

    Raises:
        KeyError: Nothing is under the root.
    """
    top = graph.root
    if root:
        try:
            top = value_at(top, root)
        except LookupError:
            what = f"{label}: nothing is under root {quote(root)}"
            raise missing(what, root, some_paths(top)) from None
    if auto:
        top = _unwrapped(top, wrappers)
    return graph if top is graph.root else dataclasses.replace(graph, root=top)


def value_at(top: Node, path: str) -> Node:
    """Return the value at a dotted path.

    If the path ends inside dotted keys, as `encoder` does in a state dict, the result is a mapping
    of the rest of those keys. So it is if the path leads to several mappings.

    Raises:
        LookupError: Nothing is there.
    """
    values: list[Node] = []
    mappings: list[Node] = []
    pending = [(top, path)]
    seen = {(id(top), len(path))}
    for node, rest in pending:
        longer = []
        for step in all_steps(node):
            if step.name == rest:
                values.append(step.value)
            elif step.name is not None and step.name.startswith(f"{rest}."):
                longer.append(step)
            elif step.name is None or _starts_with_step(rest, step.name):
                left = rest if step.name is None else rest[len(step.name) + 1 :]
                if (id(step.value), len(left)) not in seen:
                    seen.add((id(step.value), len(left)))
                    pending.append((step.value, left))
        if longer:
            mappings.append(_mapping_of(longer, partial(_without_prefix, f"{rest}."), like=node))
    # Beside keys that go on from the path, a value that is no mapping has no name to go under.
    found = mappings + [v for v in values if not mappings or type(meaning(v)) is Dict]
    if not found:
        raise LookupError(path)
    if len(found) == 1:
        return found[0]
    return _mapping_of([step for node in found for step in _own_steps(node)], str, like=found[0])


def saved_versions(state_dict: Node) -> Node:
    """Return a state dict's `_metadata`, or `None`."""
    step = versions_step(state_dict)
    return step.value if step else None


def some_paths(root: Node) -> list[str]:
    """Return paths to suggest in an error: one to each value, nearest first, and their parents."""
    paths: dict[str, None] = {}
    seen = {id(root)}
    pending = deque([("", root)])
    while pending and len(seen) + len(paths) < _MOST_PATHS:
        prefix, node = pending.popleft()
        for step in all_steps(node)[:_MOST_PATHS_OF_ONE_VALUE]:
            if step.name is None or len(prefix) + len(step.name) > _LONGEST_PATH:
                continue
            paths.update((prefix + path, None) for path in (*parent_paths(step.name), step.name))
            if id(step.value) not in seen:
                seen.add(id(step.value))
                pending.append((f"{prefix}{step.name}.", step.value))
    return list(paths)


def _starts_with_step(path: str, step: str) -> bool:
    return path.startswith(step) and path.startswith(".", len(step))


def _without_prefix(prefix: str, key: str) -> str | None:
    return key[len(prefix) :] if key.startswith(prefix) else None


def _own_steps(node: Node) -> list[Step]:
    """Return the steps to a node's values, which for a mapping are not its attributes."""
    return entry_steps(node) if type(meaning(node)) is Dict else all_steps(node)


def _unwrapped(node: Node, wrappers: int) -> Node:
    """Return a model without what `torch.compile` adds, and this many levels of `DataParallel`."""
    seen: set[int] = set()
    while id(node) not in seen:
        seen.add(id(node))
        values = {step.name: step.value for step in _own_steps(node)}
        is_wrapper = type(meaning(node)) is not Dict or len(values) == 1
        if is_wrapper and COMPILED_STEP in values:
            node = values[COMPILED_STEP]
        elif wrappers and "module" in values:
            node = values["module"]
            wrappers -= 1

    def new_key(key: str) -> str:
        *parents, last = key.split(".")
        kept = [step for step in parents if step != COMPILED_STEP]
        return ".".join([*kept, last]).removeprefix("module." * wrappers)

    entries = entry_steps(node) if type(meaning(node)) is Dict else []
    if all(new_key(step.name or "") == step.name for step in entries):
        return node
    return _mapping_of(entries, new_key, like=node)


def _mapping_of(chosen: list[Step], new_key: _NewKey, *, like: Node) -> Node:
    """Return a mapping of these values, of the class of another and with its `_metadata`."""
    renamed = ((new_key(step.name or "") or "", step) for step in chosen)
    named = settle(renamed, lambda step: id(step.value))
    entries = flatten((_key(name, step), step.value) for name, step in named.items())
    if type(meaning(like)) is not Dict:
        return Dict(entries)
    try:
        mapping = with_entries(like, entries)
    except FixedFormError:
        return Dict(entries)
    to_versions = versions_step(mapping)
    if to_versions is None:
        return mapping

    def new_paths(module: str) -> list[str]:
        # A module moves as the key of one of its tensors would.
        key = new_key(f"{module}.weight".removeprefix("."))
        return [] if key is None else [key.rpartition(".")[0]]

    changed = moved_versions(to_versions.value, new_paths)
    for hop in reversed(to_versions.hops()):
        changed = with_values(hop.holder, {(hop.field, hop.position): changed})
    return changed


def _key(name: str, step: Step) -> Node:
    """Return the key for a name. One that keeps its name keeps its type."""
    is_same = name == step.name and step.field == "entries"
    return meaning(step.holder).entries[2 * step.position] if is_same else name
