"""Taking values out of a graph: those that `drop` names, and tensors that cannot be read."""

import dataclasses
import glob
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from .._base.errors import UnsupportedError, listing, quote
from .._base.limits import Parsing
from .._base.patterns import find_matches, is_glob, literal_start
from .._graph import makers, steps
from .._graph.edit import REMOVED, FixedFormError, replace, with_values
from .._graph.nodes import Call, Dict, Node, called_name, meaning
from .._graph.steps import Step
from .._graph.walk import Trail, walk
from .._table.lossless import Lossless
from .paths import PathEditor, parent_paths

# Their classes unpack a positional state as they load, and fail if any of it is missing.
_STRICT_LIBRARIES = ("torch.", "numpy.")


class Dropped(NamedTuple):
    """The result of `drop`.

    Attributes:
        unmatched: The patterns that matched nothing.
        names: The slots of the tensors that remain, by the names that they had before.
    """

    graph: Lossless
    unmatched: list[str]
    names: Mapping[str, int]


def drop(
    graph: Lossless,
    patterns: Sequence[str],
    names: Mapping[str, int],
    parsing: Parsing,
    *,
    auto: bool = False,
) -> Dropped:
    """Remove the values, tensors or not, whose dotted paths the patterns match.

    Args:
        names: The slot of each tensor's name, as `load` gives them.
        auto: The names are those of an automatic root.

    Raises:
        UnsupportedError: Something that matches cannot go without spoiling what holds it.
    """
    if not patterns:
        return Dropped(graph, [], names)
    editor = PathEditor(graph, names, parsing, auto=auto)
    globs = [pattern for pattern in patterns if is_glob(pattern) and pattern not in names]
    trails = editor.find(patterns, [literal_start(pattern) for pattern in globs])
    matches = _matches(patterns, names, trails)
    unmatched = [pattern for pattern in patterns if not matches[pattern]]

    exact = set(patterns).intersection(names)
    chosen: dict[int, Trail] = {}
    matched = dict.fromkeys(chain.from_iterable(matches.values()))
    for path in matched:
        found = trails.get(path, [])
        if path in exact:
            found = editor.tensor_trails(path, found) or found
        chosen.update((id(trail), trail) for trail in found)
    outermost = [trail for trail in chosen.values() if not _passes_through(trail.before, chosen)]
    for trail in outermost:
        _require_removable(trail)
        editor.change(trail, None if _leaves_none(trail.step) else REMOVED)
    try:
        changed = editor.changed_graph()
    except FixedFormError as error:
        raise UnsupportedError(f"drop cannot take a part out of {error}; drop all of it") from None

    before, after = editor.names_around_cycles(changed)

    def is_gone(name: str) -> bool:
        if name in trails:
            found = editor.tensor_trails(name, trails[name]) or trails[name]
            return any(_passes_through(trail, chosen) for trail in found)
        # The search takes one path to a value on a cycle, and a change there holds for them all.
        if name in matched and name in before and after.get(name) != before[name]:
            return True
        # The search does not enter what goes whole, and no step leads into a nested tensor.
        return any(path in matched and path in trails for path in parent_paths(name))

    remaining = {name: slot for name, slot in names.items() if not is_gone(name)}
    for name in matched:
        if name in remaining:
            raise UnsupportedError(
                f"drop cannot take out {quote(name)} alone, since it is not saved in a place of "
                "its own; drop what holds it, or leave it out with pthrs.convert's exclude="
            )
    _require_others_kept(before, after, names=names, remaining=remaining)
    return Dropped(changed, unmatched, remaining)


def _require_others_kept(
    before: Mapping[str, int],
    after: Mapping[str, int],
    *,
    names: Mapping[str, int],
    remaining: Mapping[str, int],
) -> None:
    """Raise if a tensor has lost more names than were dropped. Those that stay may have shifted."""
    lost = Counter(before.values()) - Counter(after.values())
    if lost:
        lost -= Counter(slot for name, slot in names.items() if name not in remaining)
    if others := [name for name, slot in remaining.items() if slot in lost]:
        raise UnsupportedError(
            f"drop would also remove {listing(others)}, which it reaches through the same "
            "values, on a cycle; drop that too, or leave it out with pthrs.convert's exclude="
        )


def _matches(
    patterns: Sequence[str], names: Collection[str], paths: Collection[str]
) -> dict[str, list[str]]:
    """Return the tensors' names and the other paths that each pattern matches."""
    # Only a tensor's name stands for nothing else. Any other path also takes the keys that start
    # with it, as `model` takes `model.bias` beside it.
    parents = [pattern for pattern in patterns if pattern in paths and pattern not in names]
    under_parents = [f"{glob.escape(parent)}.*" for parent in parents]
    found = find_matches([*patterns, *under_parents], dict.fromkeys(chain(paths, names)))
    matches = dict(zip(patterns, found, strict=False))
    for parent, under in zip(parents, found[len(patterns) :], strict=True):
        matches[parent] += under
    return matches


def _passes_through(trail: Trail | None, ids: Collection[int]) -> bool:
    """Return whether a trail, or a shorter one that it starts with, has one of these ids."""
    while trail and id(trail) not in ids:
        trail = trail.before
    return trail is not None


def _is_positional(step: Step) -> bool:
    """Return whether an object's own code finds a step's value by its position."""
    return step.field in ("args", "state") or (step.field == "items" and step.via is not None)


def _leaves_none(step: Step) -> bool:
    """Return whether a dropped value must leave `None` in its place for its holder to work."""
    return _is_positional(step) or steps.module_part(step) in ("_parameters", "_buffers")


def _require_removable(trail: Trail) -> None:
    """Raise if a trail leads into an object that would not load without the value at its end."""
    passed: Trail | None = trail
    while passed:
        if _is_needed(passed.step):
            whole = quote(passed.before.path()) if passed.before else "the saved object"
            raise UnsupportedError(
                f"drop cannot take {quote(trail.path())} out of {whole}, which would not load "
                "without it; drop all of that, or leave it out with pthrs.convert's exclude="
            )
        passed = passed.before


def _is_needed(step: Step) -> bool:
    """Return whether a step is into a tensor's parts, or the positional state of torch's class."""
    if step.field == "parts":
        return True
    holder = step.hops()[0].holder
    if type(meaning(holder)) is not Call:
        return False
    kinds = (makers.maker_call(call).kind for call in makers.layers(holder))
    if any(kind in ("wrapper", "masked_array") for kind in kinds):
        return True
    name = called_name(meaning(holder))
    is_strict = name.startswith(_STRICT_LIBRARIES) and name != steps.COMPILED_MODULE
    return is_strict and _is_positional(step)


def without_tensors(graph: Lossless, slots: Iterable[int], wholes: Mapping[int, Node]) -> Lossless:
    """Return the graph without these tensors, wherever they occur.

    A mapping loses their keys. Anywhere else, and in a module, `None` takes their places.

    Args:
        wholes: For the slot of a part of another tensor, the node of that, which goes with it.
    """
    lost_slots = set(slots)
    lost_wholes: set[int] = set()
    for slot in list(lost_slots):
        part: int | None = slot
        while part is not None and part in wholes and id(wholes[part]) not in lost_wholes:
            lost_wholes.add(id(wholes[part]))
            part = graph.slot(wholes[part])

    tops = [graph.root, *graph.effects]
    nodes = list(walk(tops))
    changes: dict[int, Node] = {
        id(node): None
        for node in nodes
        if graph.slot(node) in lost_slots or id(meaning(node)) in lost_wholes
    }
    lost = set(changes)
    in_modules = _tensor_tables_of_modules(nodes)
    for node in nodes:
        if type(meaning(node)) is Dict and id(meaning(node)) not in in_modules:
            gone = [step for step in steps.entry_steps(node) if id(step.value) in lost]
            if gone:
                removals = {(step.field, step.position): REMOVED for step in gone}
                changes[id(node)] = with_values(node, removals)
    root, *effects = replace(tops, changes)
    return dataclasses.replace(graph, root=root, effects=effects)


def _tensor_tables_of_modules(nodes: Iterable[Node]) -> set[int]:
    """Return the ids of the dicts in which the modules among these keep parameters and buffers."""
    objects = (node for node in nodes if type(node) is Call and node.meaning is node)
    states = {id(call.state): call.state for call in objects}
    return {
        id(meaning(step.value))
        for state in states.values()
        for step in steps.attribute_steps(state) or ()
        if step.name in ("_parameters", "_buffers")
    }
