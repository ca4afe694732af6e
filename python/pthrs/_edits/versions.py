"""A state dict's `_metadata`: the version of each module, under the module's dotted path."""

from collections.abc import Callable, Iterable

from .._graph.edit import flatten, with_entries
from .._graph.nodes import Dict, Node, meaning
from .._graph.steps import Step, added_attributes, entry_steps


def versions_step(state_dict: Node) -> Step | None:
    """Return the step from a state dict to its `_metadata`, if it has that."""
    for step in added_attributes(state_dict):
        if step.name == "_metadata" and type(meaning(step.value)) is Dict:
            return step
    return None


def moved_versions(versions: Node, new_paths: Callable[[str], Iterable[str]]) -> Node:
    """Return `_metadata` with each module under its new paths, of which it may have none."""
    moved: dict[str, Node] = {}
    for step in entry_steps(versions):
        old = step.name or ""
        for new in new_paths(old):
            # A module that moves takes the place of one that stayed, such as its wrapper.
            if new != old or new not in moved:
                moved[new] = step.value
    return with_entries(versions, flatten(moved.items()))
