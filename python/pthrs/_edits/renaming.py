"""Renaming tensors in a graph, by changing keys of its mappings."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .._base.errors import UnsupportedError, listing, quote
from .._base.limits import Parsing
from .._graph.edit import FixedFormError
from .._graph.nodes import Node
from .._graph.steps import entry_steps
from .._graph.walk import Trail
from .._table.lossless import Lossless
from .paths import PathEditor, parent_paths
from .versions import moved_versions, versions_step

_ADVICE = "pthrs.convert writes the tensors under any names"
# The one key of a state dict that has no dot, is no tensor, and belongs to the top module.
_EXTRA_STATE = "_extra_state"


class _NewKey(NamedTuple):
    """A key to change: the trail to its value, and what its mapping's paths start with."""

    trail: Trail
    prefix: str
    key: str


def rename(
    graph: Lossless,
    new_names: Mapping[str, str],
    names: Mapping[str, int],
    parsing: Parsing,
    *,
    auto: bool = False,
) -> Lossless:
    """Give tensors new names, each by a change to one key on the way to it.

    A state dict's `_metadata`, and its values that are no tensors, follow their modules.

    Args:
        new_names: The new name for each old one that changes.
        names: The slot of each tensor's name, as `load` gives them.
        auto: The names are those of an automatic root.

    Raises:
        UnsupportedError: A tensor would have to move to another container.
        ValueError: A new key is taken.
    """
    new_names = {old: new for old, new in new_names.items() if old != new}
    if not new_names:
        return graph
    editor = PathEditor(graph, names, parsing, auto=auto)
    trails = editor.find(new_names)
    keys: dict[int, _NewKey] = {}
    for old, new in new_names.items():
        found = editor.tensor_trails(old, trails.get(old, []))
        for key in [_key_to_change(t, editor.top_prefix, new) for t in found] or [None]:
            if key is None:
                raise UnsupportedError(
                    f"rename cannot make {quote(old)} into {quote(new)} by changing one key of a "
                    f"mapping; root= takes a level away, and {_ADVICE}"
                )
            keys[id(key.trail)] = key
    _require_agreement(graph, list(keys.values()), names, new_names)

    by_mapping: defaultdict[int, list[_NewKey]] = defaultdict(list)
    for key in keys.values():
        by_mapping[id(key.trail.before)].append(key)
    for siblings in by_mapping.values():
        _change_keys(editor, graph, siblings)
    try:
        changed = editor.changed_graph()
    except FixedFormError as error:
        raise UnsupportedError(f"rename cannot change the keys of {error}; {_ADVICE}") from None
    before, after = editor.names_around_cycles(changed)
    renamed_slots = {names[old] for old in new_names}
    others = [
        name
        for name, slot in before.items()
        if slot in renamed_slots and name in names and name not in new_names and name not in after
    ]
    if others:
        raise UnsupportedError(
            f"rename would also change {listing(others)}, which it reaches through the same "
            f"values, on a cycle; rename that too, or use pthrs.convert"
        )
    return changed


def _key_to_change(trail: Trail, top_prefix: str, new_name: str) -> _NewKey | None:
    """Return the last key on a trail whose change alone gives the new name, if there is one."""
    suffix = ""
    passed: Trail | None = trail
    while passed and new_name.endswith(suffix):
        step = passed.step
        before = passed.before.steps() if passed.before else []
        prefix = top_prefix + "".join(f"{s.name}." for s in before if s.name is not None)
        is_key = step.field == "entries" and step.via is None and step.name is not None
        if is_key and new_name.startswith(prefix) and len(new_name) > len(prefix) + len(suffix):
            return _NewKey(passed, prefix, new_name[len(prefix) : len(new_name) - len(suffix)])
        if step.name is not None:
            suffix = f".{step.name}{suffix}"
        passed = passed.before
    return None


def _require_agreement(
    graph: Lossless, keys: list[_NewKey], names: Mapping[str, int], new_names: Mapping[str, str]
) -> None:
    """Raise unless all the tensors under a container whose key changes are to go with it."""
    containers = {
        f"{key.prefix}{key.trail.step.name}": key.prefix + key.key
        for key in keys
        if graph.slot(key.trail.step.value) is None
    }
    for name in names if containers else ():
        for path in parent_paths(name):
            if path in containers and new_names.get(name) != containers[path] + name[len(path) :]:
                raise UnsupportedError(
                    f"rename would move only some of the tensors under {quote(path)}, and not "
                    f"{quote(name)}, to {quote(containers[path])}; {_ADVICE}"
                )


def _change_keys(editor: PathEditor, graph: Lossless, keys: list[_NewKey]) -> None:
    """Change these keys of one mapping, and what must follow them."""
    to_mapping = keys[0].trail.before
    mapping = keys[0].trail.step.holder
    chosen = {key.trail.step.position: key.key for key in keys}
    entries = entry_steps(mapping)
    tensors = [step for step in entries if graph.slot(step.value) is not None]
    modules = _ModuleMoves(
        {step.name or "": chosen.get(step.position, step.name or "") for step in tensors}
    )

    old_keys: dict[str, str] = {}
    changed: set[str] = set()
    for step in entries:
        old = new = step.name or ""
        if step.position in chosen:
            new = chosen[step.position]
        elif graph.slot(step.value) is None and ("." in old or old == _EXTRA_STATE):
            new = modules.new_path(old)
        if new != old:
            changed.add(new)
            editor.change(Trail(step._replace(field="keys"), to_mapping), new)
        if new in old_keys and new in changed:
            raise ValueError(
                f"rename gives both {quote(old_keys[new])} and {quote(old)} the key {quote(new)}"
            )
        old_keys[new] = old

    to_versions = versions_step(mapping)
    if to_versions:
        versions: Node = moved_versions(to_versions.value, modules.new_paths)
        editor.change(Trail(to_versions, to_mapping), versions)


class _ModuleMoves:
    """Where the modules of a state dict go, as the old and new keys of its tensors show."""

    def __init__(self, new_keys: Mapping[str, str]) -> None:
        self._targets: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for old_key, new_key in new_keys.items():
            for old, new in self._moves(old_key, new_key):
                self._targets[old][new] = None

    @staticmethod
    def _moves(old_key: str, new_key: str) -> Iterator[tuple[str, str]]:
        """Yield a tensor's module, and its parents for as long as their last steps agree."""
        old = old_key.rpartition(".")[0]
        new = new_key.rpartition(".")[0]
        yield old, new
        while old and new and old.rpartition(".")[2] == new.rpartition(".")[2]:
            old = old.rpartition(".")[0]
            new = new.rpartition(".")[0]
            yield old, new

    def new_paths(self, module: str) -> list[str]:
        """Return a module's new paths. It has several if its tensors part."""
        return list(self._targets.get(module) or [self.new_path(module)])

    def new_path(self, path: str) -> str:
        """Return the new path of what has no tensors, and so follows its nearest parent."""
        for parent in reversed(["", *parent_paths(path)]):
            targets = self._targets.get(parent)
            if targets:
                rest = path[len(parent) :].removeprefix(".")
                return ".".join(filter(None, (*targets, rest))) if len(targets) == 1 else path
        return path
