"""What a source holds that an output does not."""

import os
import re
from collections.abc import Iterator
from typing import Any

from .._base.errors import listing
from .._catalogue import Catalogue
from .._checkpoint import BaseCheckpoint
from .._graph.nodes import Dict, Node, children, meaning
from .._io.folders import is_index
from .._table.lossless import Lossless
from .._table.table import SHARDING_INFO, Graph
from .origin import Origin
from .output import Draft
from .places import keyed
from .safetensors import Safetensors

#: Their tensors come with the code that uses them.
PROGRAMS = ("torchscript", "pt2", "package")
#: These say where a shard's tensors lie in the whole, which is not true of the output.
SHARDING_KEYS = (SHARDING_INFO, "DCP_VERSION")
# Those of torch, today and once; folders; and what macOS adds to any ZIP.
_EXPECTED = re.compile(
    r"(?s)(.*/)?(data\.pkl|byteorder|version|\.format_version|\.storage_alignment|"
    r"(\.data|data|tensors)/[^/]*||\.DS_Store|__MACOSX/.*)"
)


def of_header(checkpoint: BaseCheckpoint[Any], draft: Draft) -> list[str]:
    """In words, as the others here."""
    header = sorted(checkpoint.metadata.keys() - {"format", *SHARDING_KEYS})
    lost = header and not isinstance(draft.format, Safetensors)
    return [f"its metadata ({listing(header)})"] if lost else []


def of_file(checkpoint: BaseCheckpoint[Any], origin: Origin) -> list[str]:
    """What replacing the source loses, if the checkpoint is only a part of it."""
    is_entry = origin.inside or checkpoint.files or checkpoint._keywords["member"] is not None
    lost = is_entry and os.path.isfile(origin.path) and not is_index(origin.path)
    later = ["the saves after the first"] if checkpoint._catalogue.table.continues else []
    return [*later, "any other files in the archive"] if lost else later


def of_records(checkpoint: BaseCheckpoint[Any]) -> list[str]:
    """What another program has added to a torch ZIP."""
    records = checkpoint._catalogue.table.records().records() if checkpoint.format == "zip" else ()
    names = (record.name.decode("utf-8", "replace") for record in records)
    extra = [name for name in names if not _EXPECTED.fullmatch(name)]
    return [f"the entries that torch does not read ({listing(extra)})"] if extra else []


def beyond_tensors(catalogue: Catalogue, chosen_root: bool) -> list[str]:
    """What is outside the root counts only if pthrs has `chosen_root`, not the caller."""
    if catalogue.table.format in PROGRAMS:
        return ["its code"]
    root = f"{catalogue.root}." if catalogue.root else ""
    return beyond_leaves(catalogue.table.graph(), root, chosen_root)


def beyond_leaves(graph: Graph | Lossless, root: str = "", chosen_root: bool = False) -> list[str]:
    places = list(dict.fromkeys(_places(graph, root, chosen_root)))
    if "" in places:
        return ["the saved object's class and settings"]
    return [f"what it holds under {listing(place[:-1] for place in places)}"] if places else []


def _places(graph: Graph | Lossless, root: str, chosen_root: bool) -> Iterator[str]:
    """The keys, each with a dot, under which is something that will not be written."""
    entered, cleared = set[int](), set(map(id, graph.leaves))
    pending = [("", graph.root)]
    while pending:
        place, node = pending.pop()
        leads_in = root.startswith(place)
        if leads_in and type(mapping := meaning(node)) is Dict:
            if id(mapping) not in entered:
                entered.add(id(mapping))
                pending += [(f"{place}{step.name}.", step.value) for step in keyed(mapping)][::-1]
        elif _holds_more(node, cleared) if leads_in or place.startswith(root) else chosen_root:
            yield place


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
