"""The names of a loaded module's tensors, by the rules that name those of a file."""

from typing import Any

import numpy as np

from .._base.limits import Budget, Limits, Parsing, byte_limit
from .._graph.from_value import GraphBuilder
from .._graph.makers import as_global
from .._graph.nodes import Call, Dict, Node, Sparse
from .._graph.steps import contents
from .._table.info import TensorInfo
from .._table.names import Describer, name_leaves
from .._table.records import Tensor
from .._table.table import settle
from .sparse import SparseTensor

_MEMORY_FOR_NAMES = 1 << 30


class _NamedGraph(GraphBuilder[None]):
    """Makes the graph that a loaded value could have come from.

    Attributes:
        tensors: Its arrays, by the identities of their leaves.
    """

    def __init__(self, object_class: type) -> None:
        super().__init__()
        self.tensors: dict[int, Any] = {}
        self._object_class = object_class

    def convert(self, value: Any, scope: None) -> Node:
        if isinstance(value, np.ndarray | TensorInfo):
            self.tensors[id(value)] = value
            return Tensor(id(value), "", (), ())
        if isinstance(value, SparseTensor):
            parts = zip(value.parts, self.nodes(value.parts.values(), scope), strict=True)
            return Sparse(value.layout, value.shape, tuple(parts))
        if isinstance(value, self._object_class):
            return self.defer(self._fill_call, Call(None, ()), value, scope)
        if isinstance(value, dict):
            return self.defer(self.fill_dict, Dict([]), value, scope)
        if isinstance(value, list | tuple):
            return self.defer(self.fill_list, [], value, scope)
        return value

    def _fill_call(self, call: Call, obj: Any, scope: None) -> None:
        call.function = as_global(obj.type_name)
        call.args = tuple(self.nodes(obj.args, scope))
        call.items = self.nodes(obj.list_items, scope)
        call.entries = self.entries(obj.dict_items.items(), scope)
        call.state = self.node(obj.state, scope)


def module_tensors(module: Any, object_class: type) -> dict[str, Any] | None:
    """Return an inert module's arrays by name, or `None` if it is no module.

    `object_class` is `Object`, whose module imports this one.
    """
    builder = _NamedGraph(object_class)
    root = builder.build(module, None)
    found = contents(root)
    if found is None or found.kind != "module":
        return None
    limits = Limits()
    steps = Budget("max_objects", limits.max_objects, "the steps through the object")
    parsing = Parsing(
        max_bytes=byte_limit(limits, 0),
        max_objects=limits.max_objects,
        max_tensors=limits.max_tensors,
        max_depth=limits.max_depth,
        memory=Budget("max_memory", _MEMORY_FOR_NAMES, "the names"),
    )
    rows = name_leaves(root, Describer(steps).describe, parsing).rows
    return settle(((name, builder.tensors[leaf.identity]) for name, leaf in rows), id)
