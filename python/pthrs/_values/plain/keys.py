"""Keys that have changed type, and so may have become equal to others or lost their hash."""

from collections.abc import Hashable, Sequence

from ..._graph.nodes import Call, Dict, Global, Node, Set, meaning
from ..traits import function_name
from .job import Job

# Hashing a tuple recurses in C, over every path through it.
_HEAVIEST_KEY = 1000


def signature(job: Job, key: Node) -> Hashable:
    """Equal for plain keys that Python takes to be one, and `None` for what cannot be a key.

    Numbers are spelt out, so that those chosen to share a hash do not.
    """
    if type(key) is str:
        return key
    parts: list[Hashable] = []
    pending = [key]
    while pending:
        job.charge(1)
        if job.is_tensor(node := pending.pop()):
            if not job.for_torch:
                return None
            parts.append(("tensor", id(node)))
        elif type(node := meaning(node)) in (list, Dict, Set, bytearray):
            return None
        elif type(node) is tuple:
            if len(parts) + len(pending) + len(node) >= _HEAVIEST_KEY:
                return None
            parts.append(("tuple", len(node)))
            pending += node
        else:
            parts.append(_spelling(node))
    return tuple(parts)


def _spelling(node: Node) -> Hashable:
    if type(node) is Call and function_name(node.function) == "builtins.complex":
        real, imaginary = map(_spelling, node.args)
        return ("complex", real, imaginary) if node.args[1] else real
    if type(node) is Call:
        return function_name(node.function), *map(_spelling, node.args)
    if type(node) is float and not node.is_integer():
        return "float", node.hex() if node == node else id(node)
    if type(node) in (int, bool, float):
        return "integer", hex(int(node))
    return node if node is None or type(node) in (str, bytes, Global) else ("leaf", id(node))


def distinct(job: Job, keys: Sequence[Node], changed: Sequence[bool]) -> list[Node] | None:
    """The keys, with `#2`, `#3`, ... for each changed one that would be taken for another.

    `None` if any cannot be a key.
    """
    signatures = [signature(job, key) for key in keys]
    if None in signatures:
        return None
    found, every = list(keys), set(signatures)
    taken = {own for own, new in zip(signatures, changed, strict=True) if not new}
    numbers: dict[str, int] = {}
    for at, own in enumerate(signatures):
        if changed[at] and own in taken:
            spelt = type(keys[at]) in (str, int, float, bool, type(None))
            name = stem = str(keys[at] if spelt else at)
            while name is stem or name in every:
                job.charge(1, len(stem))
                numbers[stem] = numbers.get(stem, 1) + 1
                name = f"{stem}#{numbers[stem]}"
            found[at] = name
            every.add(name)
            job.changed(stem, "a key that ends in #2, #3, ..., since another is equal to it")
        taken.add(own)
    return found
