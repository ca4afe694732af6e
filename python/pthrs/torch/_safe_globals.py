"""The classes that the program has told torch to trust, with `add_safe_globals`.

`torch.load(weights_only=True)` builds those, as it must for torchao's tensors. So does
`load_object`, but only for a value that names nothing else which torch would refuse. Trusted code
is therefore never handed an inert object.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .._base.weights_only import is_allowed
from .._graph import makers, nodes
from .._graph.nodes import Call, Dict, Global, Node, Sparse, meaning, modern_name, saved_parts
from .._graph.walk import walk_children_first
from .._table.lossless import Lossless
from .._values.traits import traits

# torch refuses these modules' functions even if they have been added.
_BLOCKED_MODULES = ("sys", "os", "posix", "nt")


class Trusted(NamedTuple):
    """What a graph has that only trusted code can build.

    Attributes:
        symbols: The classes and functions, by the globals that name them.
        calls: Their calls, each after those that its parts need.
    """

    symbols: dict[Global, Any]
    calls: list[Call]


def find_trusted(graph: Lossless, mentioned: Iterable[str]) -> Trusted:
    """Return a graph's trusted parts. `mentioned` has each `module.name` in its file."""
    registered = _registered()
    names = {spelling for name in mentioned for spelling in _spellings(makers.as_global(name))}
    if names.isdisjoint(registered):
        return Trusted({}, [])

    symbols: dict[Global, Any] = {}
    calls = []
    for node in walk_children_first([graph.root], lambda node: _parts_to_build(graph, node)):
        if type(node) is Call:
            calls.append(node)
        elif type(node) is Global and not _is_built_without_trust(str(node)):
            found = [registered[name] for name in _spellings(node) if name in registered]
            if not found or node.module in _BLOCKED_MODULES:
                return Trusted({}, [])
            symbols[node] = found[0]
    calls = [call for call in calls if class_of(call) in symbols]
    if not all(_is_accepted(call, symbols[class_of(call)]) for call in calls):
        return Trusted({}, [])
    return Trusted(symbols, calls)


def _registered() -> dict[str, Any]:
    found = {}
    for entry in getattr(torch.serialization, "get_safe_globals", list)():
        if isinstance(entry, tuple):
            found[entry[1]] = entry[0]
        else:
            found[f"{entry.__module__}.{entry.__qualname__}"] = entry
    return {name: value for name, value in found.items() if not _is_built_without_trust(name)}


def _spellings(symbol: Global) -> tuple[str, str]:
    return str(symbol), modern_name(symbol)


def _is_built_without_trust(name: str) -> bool:
    """Return whether pthrs makes a global's values itself, from arguments that it has checked."""
    # A device mesh's layouts are among torch's defaults only because torch registers them.
    is_default = is_allowed(name) and not name.startswith("torch.distributed.")
    return is_default or name.startswith("numpy.")


def _parts_to_build(graph: Lossless, node: Node) -> Sequence[Node]:
    """Return what a node's value is made of, less what the table has made of a tensor already."""
    meant = meaning(node)
    if graph.slot(node) is not None or type(meant) is Sparse:
        saved = traits(node)
        return [saved.subclass, saved.state]
    if type(meant) in (Call, Dict, list, tuple) or meant is node:
        return saved_parts(node)
    return [meant]


def class_of(call: Call) -> Any:
    """Return the global for the subclass of tensor that a call makes, or else for its function."""
    is_subclass = makers.is_subclass_call(call)
    symbol = meaning(call.args[1] if is_subclass else call.function)
    return symbol if type(symbol) is Global else None


def _is_accepted(call: Call, symbol: Any) -> bool:
    """Return whether a call does no more with trusted code than torch lets a file do."""
    if makers.is_subclass_call(call):
        return isinstance(symbol, type) and issubclass(symbol, torch.Tensor)
    if call.opcode not in (nodes.REDUCE, nodes.NEWOBJ):
        return False
    if call.items and not (isinstance(symbol, type) and issubclass(symbol, list | deque)):
        return False
    if call.entries and not (isinstance(symbol, type) and issubclass(symbol, dict)):
        return False
    return isinstance(symbol, type) or not (call.states or call.opcode == nodes.NEWOBJ)


def instantiate(symbol: Any, opcode: int, args: tuple[Any, ...]) -> Any:
    return symbol.__new__(symbol, *args) if opcode == nodes.NEWOBJ else symbol(*args)


def set_state(instance: Any, state: Any) -> None:
    """Do what pickle's BUILD does."""
    if hasattr(instance, "__setstate__"):
        instance.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    if attributes:
        vars(instance).update(attributes)
    for name, value in dict(slots or {}).items():
        setattr(instance, name, value)


def as_subclass(tensor: torch.Tensor, subclass: type, state: Any) -> torch.Tensor:
    """Return a tensor with its class and attributes, by the function that `torch.load` uses."""
    rebuilt: torch.Tensor = torch._tensor._rebuild_from_type_v2(lambda: tensor, subclass, (), state)
    return rebuilt


def wrapper_tensor(subclass: Any, args: tuple[Any, ...], device: str) -> torch.Tensor:
    """Return a tensor with no storage, from the arguments of `_rebuild_wrapper_subclass`."""
    _, dtype, size, strides, offset, layout, _, requires_grad = args
    wrapper: torch.Tensor = torch.Tensor._make_wrapper_subclass(
        subclass,
        size,
        strides=strides,
        storage_offset=offset,
        dtype=dtype,
        layout=layout,
        device=device,
        requires_grad=requires_grad,
    )
    return wrapper
