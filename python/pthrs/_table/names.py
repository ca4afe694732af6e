"""Dotted names for the tensors of a graph, counted before they are built. As in `src/names/`.

A small file can share one value so often that it has more names than memory can hold. So one
depth-first pass (Tarjan's) finds the values that lie on cycles, and condenses the graph to the
branches that lead to a leaf, each with its totals. Only if those are within the limits are the
branches expanded into names.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeAlias

from .._base.limits import Budget, Cost, Parsing, exceeded
from .._graph import steps
from .._graph.nodes import Call, Dict, Global, Node, called_name, children, global_name, meaning
from .._graph.steps import Contents, Step
from .._io import magic
from .records import Tensor
from .table import Note

#: An automatic root goes through mappings, and may end at a module.
Kind: TypeAlias = Literal["mapping", "module", "other"]
#: A step's text and its value. With `None` for the text, the value stands in its parent's place.
Edge: TypeAlias = tuple[str | None, Any]
Describe: TypeAlias = "Callable[[Any], Leaf | Fork | None]"

#: The name of a tensor that was saved alone.
LONE_TENSOR = "tensor"

# Totals stop growing here, above every limit.
_SATURATED = 1 << 64
# How far into an argument a storage is looked for.
_INNER_ARGUMENTS = 16
_SHORTEST_CHECKPOINT = 48

# An automatic root looks under this many lone wrappers, and reports this many rivals.
_MOST_WRAPPERS = 4
_MOST_RIVALS = 32
# A longer key is no usual name for a wrapper or an averaged model.
_LONGEST_USUAL_KEY = 100
# One of the words for an averaged copy of a model, set off by punctuation or by camel case.
_AVERAGED = (
    r"(?a)(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
    r"(?i:ema|swa|averaged|shadow|model_avg|avg_model)(?![a-z])"
)


class Leaf(NamedTuple):
    """A tensor, or a `Note` that has yet to get its name."""

    value: Any


class Fork(NamedTuple):
    """A value that leads to others."""

    kind: Kind
    steps: Sequence[Edge]


class Attribute(NamedTuple):
    """An attribute of a tensor.

    The values within it are walked apart from the rest, and modules not at all, so that an
    attribute that refers back makes no cycle and costs no other name.
    """

    value: Any


class Unnamed(NamedTuple):
    """An attribute of a module, or a value within one.

    Its tensors have no names. It is searched only for bytes that may hold a checkpoint, which is
    how some modules keep a child.
    """

    value: Any


class Named(NamedTuple):
    """The result of naming a graph.

    Attributes:
        rows: Names with their tensors. A name may repeat; `settle` makes them unique.
        root: The keys that an automatic root entered, which the names leave out.
        rivals: The paths that it could have entered instead, and those of averaged copies.
    """

    rows: list[tuple[str, Any]]
    root: list[str]
    rivals: list[str]
    notes: list[Note]


class Describer:
    """Says what each node is to the naming walk: a leaf, a fork, or nothing.

    Args:
        budget: Charged for each step.
        leaves: By id, the tensors that nodes stand for. A `Tensor` node needs no entry.
        attributes: By the id of each tensor that was saved with attributes, their state.
        storages: The identities of the tensors that are whole storages.
    """

    def __init__(
        self,
        budget: Budget,
        leaves: Mapping[int, Tensor] = MappingProxyType({}),
        *,
        attributes: Mapping[int, Node] = MappingProxyType({}),
        storages: Collection[object] = (),
    ) -> None:
        self._budget = budget
        self._leaves = leaves
        self._attributes = attributes
        self._storages = storages

    def describe(self, node: Node) -> Leaf | Fork | None:
        """Describe a node that stands for itself."""
        if self._leaves:
            node = self._leaves.get(id(node), node)
        if type(node) is Tensor:
            if id(node) in self._attributes:
                return self._with_attributes(node, [(None, Leaf(node))])
            return Leaf(node)
        if type(node) is Leaf or type(node) is Fork:
            return node
        is_unnamed = type(node) is Unnamed
        if is_unnamed:
            node = node.value
        if isinstance(node, bytes | bytearray):
            return Leaf(Note("bytes", "", data=node)) if _may_be_checkpoint(node) else None
        found = steps.contents(node, self._budget)
        if found is None:
            return None
        return Fork("other", _unnamed_edges(found.steps)) if is_unnamed else self._fork(node, found)

    def top(self, root: Node, constants: Node = None) -> Node:
        """Return where to start naming a saved object and a TorchScript archive's constants."""
        root = meaning(root)
        has_attributes = type(root) is Tensor and id(root) in self._attributes
        if not constants and not has_attributes:
            return root
        values = constants or ()
        self._budget.spend(len(values))
        numbered = [(f"c{at}", meaning(value)) for at, value in enumerate(values)]
        step = LONE_TENSOR if has_attributes else None
        return Fork("other", [(step, root), ("CONSTANTS", Fork("mapping", numbered))])

    def _fork(self, node: Node, found: Contents) -> Fork:
        if found.kind == "module":
            return Fork("module", self._module_edges(found))
        edges = _edges(found.steps)
        if found.kind == "mapping":
            return Fork("mapping", edges)
        if found.kind == "sparse":
            return self._with_attributes(node, edges)
        if found.kind == "dtensor":
            return Fork("other", [(name, self._as_part(value)) for name, value in edges])
        if found.kind != "object":
            return Fork("other", edges)
        is_sharded = called_name(node) in steps.SHARDED_TENSORS
        note = Note("part", "") if is_sharded else self._raw_storage(node)
        if note:
            edges.append((None, Leaf(note)))
        return Fork("mapping" if node.entries else "other", edges)

    def _module_edges(self, module: Contents) -> list[Edge]:
        """Return a module's edges. Like `state_dict()`, they leave out its tensors' attributes."""
        edges: list[Edge] = []
        notes: list[Edge] = []
        submodules: list[Edge] = []
        for step in module.steps:
            value = meaning(step.value)
            if steps.module_part(step) == "_modules":
                submodules.append((step.name, value))
            elif step.via and type(value) is Tensor and id(value) in self._attributes:
                edges.append((step.name, Leaf(value)))
                if any(type(held) is Tensor for _, held in self._attribute_edges(value)):
                    notes.append((step.name, Leaf(Note("attributes", ""))))
            else:
                edges.append((step.name, value))
        attributes = [
            step
            for step in module.unnamed
            if steps.module_part(step) is None and step.name not in steps.MODULE_PARTS
        ]
        return edges + notes + submodules + _unnamed_edges(attributes)

    def _attribute_edges(self, tensor: Node) -> list[Edge]:
        return _edges(steps.attribute_steps(self._attributes.get(id(tensor)), self._budget) or [])

    def _with_attributes(self, tensor: Node, edges: list[Edge]) -> Fork:
        """Return a fork of a tensor's edges, followed by its attributes."""
        attributes = [(name, Attribute(value)) for name, value in self._attribute_edges(tensor)]
        return Fork("other", [*edges, *attributes])

    def _as_part(self, node: Node) -> Node:
        """Mark a tensor as one rank's part."""
        value = self._leaves.get(id(node), node)
        return Leaf(value._replace(partial=True)) if type(value) is Tensor else value

    def _raw_storage(self, call: Call) -> Note | None:
        """Return a note if a storage is among a call's arguments, or just inside one of them."""

        def is_storage(node: Node) -> bool:
            value = meaning(node)
            return type(value) is Tensor and value.identity in self._storages

        if any(map(is_storage, call.args)):
            return Note("storage", "", called_name(call))
        for argument in map(meaning, call.args):
            is_container = type(argument) in (tuple, list, Dict)
            if is_container and any(map(is_storage, children(argument)[:_INNER_ARGUMENTS])):
                # Arguments in a container are being passed on, to the function that comes first.
                function = call.args[0] if type(call.args[0]) is Global else call.function
                return Note("storage", "", global_name(function))
        return None


def _edges(found: Sequence[Step]) -> list[Edge]:
    return [(step.name, meaning(step.value)) for step in found]


def _unnamed_edges(found: Sequence[Step]) -> list[Edge]:
    """Return the edges to those values that are bytes, or plain containers that may hold some."""
    return [
        (name, Unnamed(value))
        for name, value in _edges(found)
        if (type(value) is Dict and value.entries)
        or (type(value) in (list, tuple) and value)
        or isinstance(value, bytes | bytearray)
    ]


def may_have_leaves(has_tensors: bool, longest_bytes: int, globals: Iterable[Global]) -> bool:
    """Return whether a pickle made anything that could get a name or a note, so needs the walk."""
    if has_tensors or longest_bytes >= _SHORTEST_CHECKPOINT:
        return True
    return any(str(symbol) in steps.SHARDED_TENSORS for symbol in globals)


def _may_be_checkpoint(data: bytes | bytearray) -> bool:
    if len(data) < _SHORTEST_CHECKPOINT:
        return False
    is_text_pickle = data[0] in b"(}]c" and data.endswith(b".")
    return is_text_pickle or bool(re.match(magic.CHECKPOINT_START, data))


def name_leaves(root: Any, describe: Describe, parsing: Parsing, axes: int = 0) -> Named:
    """Name every leaf. A value on a cycle is walked once, any other under every path to it.

    `axes` is the most that any tensor has, for which each name will need room in the columns.
    """
    named = Named(rows=[], root=[], rivals=[], notes=[])
    branch = _condense(root, describe)
    if branch is None:
        return named
    # The keys that an automatic root enters are steps too, so they count towards the depth.
    if branch.depth > parsing.max_depth:
        raise exceeded("max_depth", parsing.max_depth, "the steps in a tensor's name")
    branch = _enter_root(branch, parsing.roots, named)
    _charge(branch, parsing, axes)
    for name, leaf in _expand(branch):
        if type(leaf) is Note:
            named.notes.append(leaf._replace(name=name))
        else:
            named.rows.append((name, leaf))
    return named


def _charge(branch: _Branch, parsing: Parsing, axes: int) -> None:
    """Raise unless a branch's names are within the limits, and count the memory for them."""
    if branch.tensors > parsing.max_tensors:
        raise exceeded("max_tensors", parsing.max_tensors, "the number of tensor names")
    if branch.steps > parsing.max_objects:
        raise exceeded("max_objects", parsing.max_objects, "the steps taken to name the tensors")
    if branch.text > parsing.max_bytes:
        raise exceeded("max_bytes", parsing.max_bytes, "the text of the tensors' names")
    parsing.memory.spend(branch.names * (Cost.NAME + axes * Cost.AXIS))
    parsing.memory.spend((branch.names - branch.tensors) * Cost.NOTE)
    parsing.memory.spend(branch.text * Cost.DECODED_BYTE)


class _Branch:
    """A leaf, or edges that each lead to at least one, with what expanding it would take.

    Attributes:
        names, tensors: How many names it gives, with and without those of notes.
        steps, text: How many edges the expansion follows, and how many bytes its names have.
        depth: The most steps in any of its names.
    """

    __slots__ = ("depth", "edges", "kind", "leaf", "names", "steps", "tensors", "text")

    def __init__(self, kind: Kind, edges: list[tuple[str | None, _Branch]], leaf: Any = None):
        self.edges = edges
        self.leaf = leaf
        if not edges:
            self.kind: Kind = "other"
            self.names = 1
            self.tensors = 0 if type(leaf) is Note else 1
            self.steps = self.text = self.depth = 0
            return
        names = tensors = followed = text = depth = 0
        for step, child in edges:
            names += child.names
            tensors += child.tensors
            followed += 1 + child.steps
            length = 0 if step is None else len(step.encode("utf-8", "surrogatepass")) + 1
            text += child.text + child.names * length
            depth = max(depth, child.depth + (step is not None))
        # An automatic root enters only what holds a tensor.
        self.kind = kind if tensors else "other"
        self.names = min(names, _SATURATED)
        self.tensors = min(tensors, _SATURATED)
        self.steps = min(followed, _SATURATED)
        self.text = min(text, _SATURATED)
        self.depth = depth


class _Visit:
    """A value that is being walked, or has been.

    What a value leads to on the first path to it can differ from what it leads to on later ones,
    since any value under it that lies on a cycle is walked only once.

    Attributes:
        order, lowest: Tarjan's index, and the lowest index that it is known to lead to.
        unsettled: Whether it may yet turn out to share a cycle with a value being walked.
        step: The text of the step by which it was first reached.
        in_attribute: Whether it is within an attribute of a tensor.
        later_edges: `None` for as long as they are the same as `first_edges`.
        later: Once it is finished, the branch for any later path to it.
    """

    __slots__ = (
        "cyclic",
        "first_edges",
        "in_attribute",
        "kind",
        "later",
        "later_edges",
        "lowest",
        "order",
        "pending",
        "step",
        "unsettled",
        "value",
    )

    def __init__(self, value: Any, order: int, step: str | None, fork: Fork, in_attribute: bool):
        self.value = value  # Held so that nothing else gets its id.
        self.order = self.lowest = order
        self.step = step
        self.kind = fork.kind
        self.in_attribute = in_attribute
        self.pending = iter(() if in_attribute and fork.kind == "module" else fork.steps)
        self.unsettled = True
        self.cyclic = False
        self.first_edges: list[tuple[str | None, _Branch]] = []
        self.later_edges: list[tuple[str | None, _Branch]] | None = None
        self.later: _Branch | None = None

    def add(self, step: str | None, first: _Branch | None, later: _Branch | None) -> None:
        """Record what a step leads to on the first path here, and on later ones."""
        if first is not later and self.later_edges is None:
            self.later_edges = self.first_edges.copy()
        if first is not None:
            self.first_edges.append((step, first))
        if later is not None and self.later_edges is not None:
            self.later_edges.append((step, later))

    def finish(self) -> _Branch | None:
        """Set the branch for later paths, and return that for the first."""
        first = _Branch(self.kind, self.first_edges) if self.first_edges else None
        if not self.cyclic and self.later_edges is None:
            self.later = first
        elif not self.cyclic and self.later_edges:
            self.later = _Branch(self.kind, self.later_edges)
        return first


def _condense(root: Any, describe: Describe) -> _Branch | None:
    """Return the branch for all that leads from a root to a leaf, or `None` if nothing does."""
    top = _Visit(None, -1, None, Fork("other", [(None, root)]), in_attribute=False)
    path = [top]
    unsettled: list[_Visit] = []
    visits: dict[Hashable, _Visit] = {}
    while True:
        visit = path[-1]
        for step, value in visit.pending:
            in_attribute = visit.in_attribute
            if type(value) is Attribute:
                in_attribute = True
                value = value.value
            if type(value) is Unnamed:
                key: Hashable = (id(value.value), "unnamed")
            else:
                key = (id(value), in_attribute)
            known = visits.get(key)
            if known is None:
                found = describe(value)
                if isinstance(found, Leaf):
                    leaf = _Branch("other", [], found.value)
                    visit.add(step, leaf, leaf)
                elif found is not None:
                    visits[key] = _Visit(value, len(visits), step, found, in_attribute)
                    path.append(visits[key])
                    unsettled.append(visits[key])
                    break
            elif known.unsettled:
                visit.cyclic = True
                visit.lowest = min(visit.lowest, known.order)
            else:
                visit.add(step, known.later, known.later)
        else:
            if visit is top:
                return top.first_edges[0][1] if top.first_edges else None
            path.pop()
            _leave(visit, path[-1], unsettled)


def _leave(visit: _Visit, parent: _Visit, unsettled: list[_Visit]) -> None:
    """Finish a value whose edges have all been followed, and add it to its parent."""
    if visit.lowest < visit.order or unsettled[-1] is not visit:
        visit.cyclic = True
    if visit.lowest == visit.order:
        # It is the first of its strongly connected component, which is now complete.
        while visit.unsettled:
            unsettled.pop().unsettled = False
    parent.lowest = min(parent.lowest, visit.lowest)
    first = visit.finish()
    parent.add(visit.step, first, visit.later)


def _enter_root(top: _Branch, keys: Sequence[str], named: Named) -> _Branch:
    """Return the branch that an automatic root chooses, and record the way to it in `named`."""
    wrappers, branch = _under_wrappers(top, keys) if keys else ([], top)
    named.root.extend(wrappers)
    while found := _models_in(branch, keys):
        chosen = next(iter(found))
        passed = list(found)[1:]
        is_first = len(named.root) == len(wrappers)
        passed += _averaged_copies(branch, besides=found, deeper=is_first)
        for path in passed[: _MOST_RIVALS - len(named.rivals)]:
            named.rivals.append(".".join([*named.root, path]))
        named.root.append(chosen)
        branch = found[chosen]
    return branch


def _models_in(branch: _Branch, keys: Sequence[str]) -> dict[str, _Branch]:
    """Return a mapping's children under these keys, in their order, that could be a model."""
    if branch.kind != "mapping" or not keys:
        return {}
    children = {step: child for step, child in reversed(branch.edges) if child.kind != "other"}
    return {key: children[key] for key in keys if key in children}


def _under_wrappers(top: _Branch, keys: Sequence[str]) -> tuple[list[str], _Branch]:
    """Return the keys of the lone wrappers around a mapping that has a model, and that mapping.

    A lone wrapper, such as `app`, is the only key of its mapping that holds any tensor.
    """
    wrappers: list[str] = []
    branch = top
    while not _models_in(branch, keys):
        holders = [(step, child) for step, child in branch.edges if child.tensors]
        if branch.kind != "mapping" or len(holders) != 1 or len(wrappers) == _MOST_WRAPPERS:
            return [], top
        key, branch = holders[0]
        if key is None or not _is_usual(key):
            return [], top
        wrappers.append(key)
    return wrappers, branch


def _averaged_copies(mapping: _Branch, *, besides: Collection[str], deeper: bool) -> list[str]:
    """Return a mapping's keys that name an averaged copy of the model.

    With `deeper`, the keys of the mappings in it count too, as those of `callbacks` do.
    """
    paths: list[str] = []
    searched: set[int] = set()
    for key, child in _containers_in(mapping):
        if key in besides:
            continue
        if re.search(_AVERAGED, key):
            paths.append(key)
        elif deeper and child.kind == "mapping" and id(child) not in searched:
            searched.add(id(child))
            paths += [f"{key}.{k}" for k, _ in _containers_in(child) if re.search(_AVERAGED, k)]
    return paths


def _containers_in(branch: _Branch) -> Iterator[tuple[str, _Branch]]:
    """Yield the children that hold tensors, with their keys, if those are usual."""
    for key, child in branch.edges:
        if child.edges and child.tensors and key is not None and _is_usual(key):
            yield key, child


def _is_usual(key: str) -> bool:
    return len(key) <= _LONGEST_USUAL_KEY and key.isascii()


def _expand(top: _Branch) -> Iterator[tuple[str, Any]]:
    """Yield each leaf under a branch with its name, in saved order."""
    path: list[str] = []
    pending: list[tuple[int, str | None, _Branch]] = [(0, None, top)]
    while pending:
        depth, step, branch = pending.pop()
        del path[depth:]
        if step is not None:
            path.append(step)
        if branch.edges:
            depth = len(path)
            pending += [(depth, text, child) for text, child in reversed(branch.edges)]
        elif path or not branch.tensors:
            yield ".".join(path), branch.leaf
        else:
            yield LONE_TENSOR, branch.leaf
