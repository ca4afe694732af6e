"""What a source holds that a flat mapping of its tensors does not."""

from collections.abc import Iterator

from .._base.errors import listing
from .._catalogue import Catalogue
from .._model.nodes import Dict, Node, OldText, children, meaning, pairs

# Their tensors come with the code that uses them.
_PROGRAMS = ("torchscript", "pt2", "package")


def beyond_tensors(catalogue: Catalogue, chosen_root: bool) -> list[str]:
    """In words. What is outside the root counts only if pthrs has `chosen_root`, not the caller."""
    if catalogue.table.format in _PROGRAMS:
        return ["its code"]
    places = list(dict.fromkeys(_places(catalogue, chosen_root)))
    if "" in places:
        return ["the saved object's class and settings"]
    return [f"what it holds under {listing(place[:-1] for place in places)}"] if places else []


def _places(catalogue: Catalogue, chosen_root: bool) -> Iterator[str]:
    """The keys, each with a dot, under which is something that will not be written."""
    graph, root = catalogue.table.graph(), f"{catalogue.root}." if catalogue.root else ""
    entered, cleared = set[int](), set(map(id, graph.leaves))
    pending = [("", graph.root)]
    while pending:
        place, node = pending.pop()
        leads_in = root.startswith(place)
        if leads_in and type(mapping := meaning(node)) is Dict:
            if id(mapping) not in entered:
                entered.add(id(mapping))
                items = enumerate(pairs(mapping.entries))
                pending += [(f"{place}{_step(k, at)}.", value) for at, (k, value) in items][::-1]
        elif _holds_more(node, cleared) if leads_in or place.startswith(root) else chosen_root:
            yield place


def _step(key: Node, position: int) -> str:
    if type(key) in (bytes, OldText):
        return str(key, "utf-8", "replace")
    small = type(key) is int and key.bit_length() <= 64
    return str(key if small or type(key) in (str, float, bool, type(None)) else position)


def _holds_more(node: Node, cleared: set[int]) -> bool:
    """Whether it has anything but tensors and plain containers. No container is entered twice."""
    pending = [node]
    while pending:
        node = pending.pop()
        if id(node) in cleared or id(node := meaning(node)) in cleared:
            continue
        if type(node) not in (Dict, list, tuple):
            return True
        cleared.add(id(node))
        pending += node.entries[1::2] if type(node) is Dict else children(node)
    return False
