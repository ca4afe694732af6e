"""What the rules of `plain` share: the graph, the limits, the record of changes, and keys."""

from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections.abc import Generator, Hashable, Iterable, Sequence
from typing import TypeAlias

from ..._base.errors import quote
from ..._base.limits import Budget, Cost, Memory
from ..._graph.nodes import Call, Dict, Global, Node, Set, Sparse, called_name, meaning, modern_name
from ..._read.context import Context
from ..._table.lossless import Lossless
from ..builder import MOST_KEY_PARTS, NEW_OBJECT, RECONSTRUCTOR, type_name
from ..numpy_values import short_text

#: Converts one node: it yields other nodes, is sent each one made plain, and returns a plain node.
Rule: TypeAlias = Generator[Node, Node, Node]

#: The functions that make an instance of their first argument without calling it.
ALLOCATORS = (RECONSTRUCTOR, NEW_OBJECT)

_DEEPEST_CLASS = 8
_LONGEST_CLASS_NAME = 200
_MOST_LISTED = 100


def dotted_name(node: Node) -> str:
    """Return today's name for a global, or for what `getattr` takes from one. Else `""`."""
    attributes: list[str] = []
    node = meaning(node)
    while type(node) is Call and len(attributes) < _DEEPEST_CLASS:
        if called_name(node) != "builtins.getattr" or len(node.args) != 2:
            return ""
        name = meaning(node.args[1])
        if not isinstance(name, str | bytes) or len(name) > _LONGEST_CLASS_NAME:
            return ""
        attributes.append(name if type(name) is str else short_text(name))
        node = meaning(node.args[0])
    if type(node) is not Global:
        return ""
    # Protocol 2 spells the standard library as Python 2 did.
    moved = (IMPORT_MAPPING.get(node.module, node.module), node.name)
    module, name = NAME_MAPPING.get((node.module, node.name), moved)
    return ".".join([modern_name(Global(module, name)), *reversed(attributes)])


def class_name(call: Call) -> str:
    """Return the class of what a call makes, or else its function."""
    name = dotted_name(call.function) or type_name(call)
    if name in ALLOCATORS and call.args:
        return dotted_name(call.args[0]) or name
    return name


def collections_dict(name: str, entries: list[Node], attributes: Dict | None = None) -> Call:
    """Return the call that makes an `OrderedDict` or a `Counter`."""
    call = Call(Global("collections", name), ())
    call.entries = entries
    call.state = attributes
    call.meaning = Dict(entries)
    return call


class Conversion:
    """The state of one graph's conversion.

    Attributes:
        for_torch: Whether the result is to keep torch's own types, or be loaded into NumPy.
        has_modules: Whether a module has become its state dict.
        allocated: The ids of the objects that one of `ALLOCATORS` made, as NEWOBJ would have.
        effects: By the id of their first argument, the discarded calls that no rule has yet used.
    """

    def __init__(self, graph: Lossless, context: Context, *, for_torch: bool) -> None:
        self.graph = graph
        self.for_torch = for_torch
        self.limits = context.limits
        self.steps = Budget("max_objects", context.limits.max_objects, "the steps to make it plain")
        self.memory = Memory(context.limits)
        self.memory.allow_for(context.size)
        self.has_modules = False
        self.allocated: set[int] = set()
        self.effects: dict[int, list[Call]] = {}
        for effect in graph.effects:
            subject = meaning(effect.args[0]) if effect.args else None
            self.effects.setdefault(id(subject), []).append(effect)
        self._changes: dict[str, set[str]] = {}
        self._losses: set[str] = set()

    def charge(self, count: int, each: int = Cost.STEP) -> None:
        """Count work that a shared value can multiply."""
        self.steps.spend(count)
        self.memory.spend(count * each)

    def is_tensor(self, node: Node) -> bool:
        return type(meaning(node)) is Sparse or self.graph.slot(node) is not None

    def note_change(self, old: str, new: str) -> None:
        self._changes.setdefault(new, set()).add(old)

    def note_loss(self, what: str) -> None:
        self._losses.add(what)

    def summary(self) -> str:
        """Return all that was changed or left out, for a warning. It is empty if nothing was."""
        parts = []
        if self._changes:
            changes = sorted(self._changes.items())
            listed = (f"{_listed(map(quote, old))} to {new}" for new, old in changes)
            parts.append(f"changed {'; '.join(listed)}")
        if self._losses:
            parts.append(f"left out {_listed(self._losses)}")
        return "; and ".join(parts)


def _listed(items: Iterable[str]) -> str:
    ordered = sorted(items)
    text = ", ".join(ordered[:_MOST_LISTED])
    more = len(ordered) - _MOST_LISTED
    return f"{text} and {more} more" if more > 0 else text


# Keys that have changed type may have become equal to others, or have lost their hash.


def key_signature(conversion: Conversion, key: Node) -> Hashable:
    """Return something equal for plain keys that Python takes to be one, or `None` for no key."""
    if type(key) is str:
        return key
    parts: list[Hashable] = []
    pending = [key]
    while pending:
        conversion.charge(1)
        saved = pending.pop()
        node = meaning(saved)
        if conversion.is_tensor(saved):
            if not conversion.for_torch:
                return None
            parts.append(("tensor", id(saved)))
        elif type(node) in (list, Dict, Set, bytearray):
            return None
        elif type(node) is tuple:
            if len(parts) + len(pending) + len(node) >= MOST_KEY_PARTS:
                return None
            parts.append(("tuple", len(node)))
            pending += node
        else:
            parts.append(_scalar_signature(node))
    return tuple(parts)


def _scalar_signature(node: Node) -> Hashable:
    """Numbers become text, so that those chosen to share a hash do not."""
    if called_name(node) == "builtins.complex":
        real, imaginary = map(_scalar_signature, node.args)
        return ("complex", real, imaginary) if node.args[1] else real
    if type(node) is Call:
        return called_name(node), *map(_scalar_signature, node.args)
    if type(node) is float and not node.is_integer():
        is_nan = node != node
        return "float", id(node) if is_nan else node.hex()
    if type(node) in (int, bool, float):
        return "integer", hex(int(node))
    return node if node is None or type(node) in (str, bytes, Global) else ("leaf", id(node))


def distinct_keys(
    conversion: Conversion, keys: Sequence[Node], changed: Sequence[bool]
) -> list[Node] | None:
    """Return the keys, with `#2`, `#3`, ... for each changed one that would be taken for another.

    Return `None` if any of them cannot be a key.
    """
    signatures = [key_signature(conversion, key) for key in keys]
    if None in signatures:
        return None
    result = list(keys)
    in_use = set(signatures)
    claimed = {signature for at, signature in enumerate(signatures) if not changed[at]}
    last_numbers: dict[str, int] = {}
    for at, signature in enumerate(signatures):
        if changed[at] and signature in claimed:
            is_printable = type(keys[at]) in (str, int, float, bool, type(None))
            stem = str(keys[at] if is_printable else at)
            while True:
                conversion.charge(1, len(stem))
                last_numbers[stem] = last_numbers.get(stem, 1) + 1
                result[at] = f"{stem}#{last_numbers[stem]}"
                if result[at] not in in_use:
                    break
            in_use.add(result[at])
            conversion.note_change(
                stem, "a key that ends in #2, #3, ..., since another is equal to it"
            )
        claimed.add(signature)
    return result
