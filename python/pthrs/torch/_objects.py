"""The saved structure with torch's own values in it, and NumPy's."""

from collections import Counter, OrderedDict
from typing import Any

import numpy as np
import torch

from .._base.errors import CheckpointError, LimitError
from .._base.limits import Budget, Cost
from .._catalogue import Catalogue
from .._graph.nodes import Call, Dict, Global, Node, Sparse, meaning, modern_name
from .._notices import warn_of_setters
from .._read.options import ReadOptions
from .._table.lossless import Lossless, lossless
from .._table.records import INT64_MAX
from .._values import numpy_values
from .._values.builder import Builder
from .._values.traits import Traits, function_name, traits
from ._placing import Placer
from ._rebuilding import Rebuilder, checked

_MAPPINGS = {"collections.OrderedDict": OrderedDict, "collections.Counter": Counter}
_CONSTANT_TYPES = torch.dtype, torch.qscheme, torch.layout, torch.memory_format
#: The globals that are themselves. None of them is ever called because a file says so.
_CONSTANTS: dict[str, Any] = {
    **{str(value): value for value in vars(torch).values() if isinstance(value, _CONSTANT_TYPES)},
    **{f"{kind.__module__}.{kind.__name__}": kind for kind in torch._tensor_classes},
    **{f"builtins.{kind.__name__}": kind for kind in (set, bytearray, complex)},
    **{f"torch.{kind.__name__}": kind for kind in (torch.Tensor, torch.Size, torch.device)},
    **_MAPPINGS,
    "torch.nn.parameter.Parameter": torch.nn.Parameter,
}


def structure(catalogue: Catalogue, options: ReadOptions, placer: Placer, plain: bool) -> Any:
    graph = lossless(catalogue.table)
    if plain:
        from .._values.plain import plain as made_plain

        graph = made_plain(graph, catalogue.context)
    else:
        warn_of_setters(catalogue)
    tensors = Rebuilder(catalogue, graph, options, placer)
    saved = _TorchBuilder(catalogue, graph, tensors).build(graph)
    tensors.omissions.warn(catalogue.label)
    return saved


class _TorchBuilder(Builder):
    """Looks at each call as it was saved, since calls with one meaning may differ in class."""

    _kinds = Builder._kinds | {Global, object}

    def __init__(self, catalogue: Catalogue, graph: Lossless, tensors: Rebuilder) -> None:
        context = catalogue.context
        steps = Budget("max_objects", context.limits.max_objects, "the steps through its structure")
        super().__init__([], [], steps, context.output_budget())
        self._graph, self._tensors, self._memory = graph, tensors, context.parsing().memory

    def _value(self, node: Node) -> Any:
        if id(node) in self._built:
            return self._built[id(node)]
        if type(name := meaning(node)) is Global:
            return _CONSTANTS.get(modern_name(name), name)
        if (slot := self._graph.slot(node)) is not None:
            # The TAR format mentions a tensor by an id, where others refer to the same call.
            if type(node) is Call and node.function is None:
                return self._value(node.meaning)
            made = self._dense(slot, traits(node))
        elif type(meaning(node)) is Sparse:
            made = self._sparse(meaning(node), traits(node))
        else:
            made = self._known(node) if type(node) is Call else None
        if made is None:
            return super()._value(node)
        self._built[id(node)] = made
        return made

    def _dense(self, slot: int, saved: Traits) -> Any:
        tensors = self._tensors
        try:
            if tensors.is_storage(slot):
                return tensors.storage(slot)
            if saved.kind == "ndarray":
                return tensors.array(slot)
            return self._dressed(tensors.tensor(slot), saved)
        except LimitError:
            raise
        except CheckpointError as error:
            return tensors.left_out(slot, error)

    def _dressed(self, tensor: torch.Tensor, saved: Traits) -> torch.Tensor:
        if saved.kind == "parameter":
            tensor = checked(torch.nn.Parameter, tensor, saved.requires_grad)
        elif saved.requires_grad:
            checked(tensor.requires_grad_)
        # A jagged tensor's attributes are its own values and offsets again.
        if saved.states and not tensor.is_nested:
            self._unfilled.append((saved.states, tensor))
        return tensor

    def _sparse(self, node: Sparse, saved: Traits) -> Any:
        """One whose parts were not all read stays a `pthrs.SparseTensor`."""
        parts = [self._value(part) for _, part in node.parts]
        if not all(isinstance(part, torch.Tensor) for part in parts):
            return None
        # Indices out of range would have torch read and write out of bounds.
        common = {"size": node.shape, "check_invariants": not parts[-1].is_meta}
        common["device"] = parts[-1].device
        try:
            if node.layout == "sparse_coo":
                data = meaning(saved.args[1]) if len(saved.args) == 2 else ()
                flag = data[3] if type(data) is tuple and len(data) == 4 else None
                coalesced = {"is_coalesced": flag} if type(flag) is bool else {}
                made = checked(torch.sparse_coo_tensor, *parts, **common, **coalesced)
            else:
                layout = getattr(torch, node.layout)
                made = checked(torch.sparse_compressed_tensor, *parts, **common, layout=layout)
            return self._dressed(made, saved)
        except CheckpointError as error:
            name = self._tensors.name(self._graph.slot(node.parts[-1][1]) or 0)
            self._tensors.omissions.fail(name.removesuffix(".values"), error)
            return None

    def _known(self, call: Call) -> Any:
        """The value of a call whose class torch or NumPy has, or `None`."""
        name, meant = function_name(call.function), call.meaning
        if name in _MAPPINGS and type(meant) is Dict:
            return self._later(call, _MAPPINGS[name]())
        if name == "torch.Size" and type(meant) in (tuple, list):
            self._hold(len(meant))
            sound = all(type(n) is int and abs(n) <= INT64_MAX for n in meant)
            return torch.Size(meant) if sound else None
        if name == "torch.device":
            return _device(call.args)
        if name == "torch.serialization._get_layout" and len(call.args) == 1:
            layout = _CONSTANTS.get(numpy_values.short_text(call.args[0]))
            return layout if isinstance(layout, torch.layout) else None
        if name == "torch._utils._rebuild_nested_tensor" and type(meant) is list:
            slot = self._graph.slot(call.args[0])
            buffer = None if slot is None else self._dense(slot, Traits())
            if isinstance(buffer, torch.Tensor):
                return checked(torch.nested.nested_tensor, [], buffer.dtype, None, buffer.device)
        return self._numpy(call, name) if name.startswith("numpy.") else None

    def _numpy(self, call: Call, name: str) -> Any:
        if name == "numpy.ma.core._mareconstruct" and call.meaning is not call:
            array = Traits("ndarray")
            nodes = *call.meaning.entries[1::2], call.state[6]
            slots = map(self._graph.slot, nodes)
            data, mask, fill = (None if at is None else self._dense(at, array) for at in slots)
            if isinstance(data, np.ndarray) and isinstance(mask, np.ndarray):
                sound = isinstance(fill, np.ndarray) and (fill.shape, fill.dtype) == (
                    (),
                    data.dtype,
                )
                return np.ma.MaskedArray(data, mask, fill_value=fill if sound else None)
        if found := numpy_values.objects(call):
            return self._later(found[1], np.empty(found[0], object))
        return numpy_values.value(call, self._output)

    def _later(self, node: Node, shell: Any) -> Any:
        self._unfilled.append((node, shell))
        return shell

    def _hold(self, count: int) -> None:
        """Charge for a copy, since one container can be given to any number of calls."""
        self._memory.spend(count * Cost.STEP)

    def _fill(self, node: Node, shell: Any) -> None:
        if isinstance(shell, torch.Tensor):
            self._attribute(shell, node)
        elif type(shell) is OrderedDict:
            OrderedDict.update(shell, self._mapping(node.meaning.entries))
            self._attribute(shell, node.states)
        elif type(shell) is Counter:
            dict.update(shell, self._mapping(node.meaning.entries))
        elif type(shell) is np.ndarray:
            flat = shell.reshape(-1)
            for at, item in enumerate(self._values(node)):
                flat[at] = item
        else:
            super()._fill(node, shell)

    def _attribute(self, target: Any, states: list[Node]) -> None:
        """Straight into its dict, so that no name reaches a property such as `data`."""
        for state in map(meaning, states):
            for fields in map(meaning, state[:2] if type(state) is tuple else [state]):
                if type(fields) is Dict:
                    self._hold(len(fields.entries))
                    vars(target).update(self._mapping(fields.entries))

    def _weight(self, value: Any) -> int | None:
        return 1 + len(value) if type(value) is torch.Size else super()._weight(value)


def _device(args: tuple[Node, ...]) -> torch.device | None:
    """`None` for a kind that this torch does not know, which so stays inert."""
    if not 1 <= len(args) <= 2 or not all(type(index) is int for index in args[1:]):
        return None
    try:
        return checked(torch.device, numpy_values.short_text(args[0]), *args[1:])
    except CheckpointError:
        return None
