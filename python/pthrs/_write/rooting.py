"""`root`: making the value under a path the whole."""

from collections.abc import Callable
from functools import partial

from .._base.errors import missing, quote
from .._catalogue import Catalogue
from .._graph.nodes import Call, Dict, Node, meaning
from .._table.table import settle
from .editing import with_entries
from .places import Step, keyed, some_paths, steps

#: Gives a key's new name, or `None` to leave it out.
_Rename = Callable[[str], str | None]


def at_root(catalogue: Catalogue, top: Node, root: str | None) -> Node:
    """The value at a root, less the wrappers that the catalogue's names leave out."""
    top = _under(catalogue.label, top, root) if root else top
    return _unwrapped(top, catalogue._prefix.count(".")) if catalogue._is_auto else top


def _under(label: str, top: Node, root: str) -> Node:
    """The value at a path. Where that ends inside dotted keys, a mapping of the rest of those."""
    whole: list[Node] = []
    parts: list[Node] = []
    pending, seen = [(top, root)], set[tuple[int, int]]()
    for node, rest in pending:
        inner = []
        for step in steps(node):
            if step.name == rest:
                whole.append(step.value)
            elif step.name.startswith(f"{rest}."):
                inner.append(step)
            elif rest.startswith(step.name) and rest[len(step.name)] == ".":
                left = rest[len(step.name) + 1 :]
                if (id(step.value), len(left)) not in seen:
                    seen.add((id(step.value), len(left)))
                    pending.append((step.value, left))
        if inner:
            parts.append(_renamed(node, inner, partial(_stripped, f"{rest}.")))
    parts += [value for value in whole if type(meaning(value)) is Dict] if parts else whole
    if not parts:
        raise missing(f"{label}: nothing is under root {quote(root)}", root, some_paths(top))
    if len(parts) == 1:
        return parts[0]
    return _renamed(parts[0], [step for part in parts for step in steps(part)], str)


def _unwrapped(node: Node, wrappers: int) -> Node:
    """Without what `torch.compile` adds, and this many levels of `DataParallel`."""
    seen = set[int]()
    while id(node) not in seen:
        seen.add(id(node))
        inner = {step.name: step.value for step in steps(node)}
        alone = type(meaning(node)) is not Dict or len(inner) == 1
        if alone and "_orig_mod" in inner:
            node = inner["_orig_mod"]
        elif wrappers and "module" in inner:
            node, wrappers = inner["module"], wrappers - 1

    def rename(name: str) -> str:
        *path, last = name.split(".")
        name = ".".join([*(step for step in path if step != "_orig_mod"), last])
        return name.removeprefix("module." * wrappers)

    own = list(keyed(node)) if type(meaning(node)) is Dict else []
    return _renamed(node, own, rename) if any(rename(s.name) != s.name for s in own) else node


def _stripped(prefix: str, name: str) -> str | None:
    return name[len(prefix) :] if name.startswith(prefix) else None


def _renamed(like: Node, chosen: list[Step], rename: _Rename) -> Node:
    """A mapping of these values. A state dict's `_metadata` follows its modules' new names."""
    named = settle(((rename(step.name) or "", step) for step in chosen), lambda s: id(s.value))
    entries = [part for name, step in named.items() for part in (_key(name, step), step.value)]
    if type(like) is not Call or type(like.meaning) is not Dict:
        return Dict(entries)
    new = with_entries(like, entries)
    attributes = {step.name: step.value for step in keyed(like.state)}
    if type(meaning(versions := attributes.get("_metadata"))) is Dict:
        # Its keys are the modules' paths, so each is renamed as if it were a tensor's start.
        names = ((rename(f"{s.name}.x".lstrip(".")), s.value) for s in keyed(versions))
        moved = {name[:-2]: value for name, value in names if name is not None}
        attributes["_metadata"] = with_entries(versions, [x for kv in moved.items() for x in kv])
        new.state = Dict([part for pair in attributes.items() for part in pair])
    return new


def _key(name: str, step: Step) -> Node:
    """A key that keeps its name keeps its type."""
    same = name == step.name and step.among == "entries"
    return meaning(step.holder).entries[2 * step.position] if same else name
