"""The saved structure with torch's own values in it, and NumPy's."""

from collections import Counter, OrderedDict
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .._base.errors import CheckpointError, LimitError, UnsupportedError, quote
from .._base.limits import Budget, Cost
from .._catalogue import Catalogue
from .._dtype_policy import for_dtype, require_dtype_matches
from .._graph import makers
from .._graph.nodes import Call, Dict, Global, Node, Sparse, called_name, modern_name
from .._graph.steps import attribute_dicts
from .._graph.walk import walk
from .._notices import warn_of_setters
from .._read.options import ReadOptions
from .._table.lossless import Lossless, lossless
from .._table.records import INT64_MAX
from .._table.vectors import vector
from .._values import numpy_values
from .._values.builder import Builder, graph_for_values
from .._values.forms import Form, remember
from .._values.numpy_values import short_text
from .._values.traits import ORDINARY, Traits, traits
from . import _safe_globals
from ._placing import Placer
from ._reading import checked
from ._rebuilding import Rebuilder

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
_NUMPY_ARRAY = Traits("ndarray")


def structure(catalogue: Catalogue, options: ReadOptions, placer: Placer, plain: bool) -> Any:
    """Return the whole saved object."""
    catalogue = for_dtype(catalogue, options, keep_structure=True)
    require_dtype_matches(catalogue, options)
    if plain:
        graph = lossless(catalogue.table)
    else:
        warn_of_setters(catalogue)
        graph = graph_for_values(catalogue.table)
    return _build(catalogue, graph, options, placer, plain=plain)


def build_values(
    catalogue: Catalogue,
    graph: Lossless,
    nodes: list[Node],
    options: ReadOptions,
    *,
    plain: bool = False,
) -> list[Any]:
    """Return the values of some of a graph's nodes, on the CPU. Only their tensors are read."""
    reached = set(map(id, walk(nodes)))
    kept = vector(at for at, leaf in enumerate(graph.leaves) if id(leaf) in reached)
    leaves = [graph.leaves[at] for at in kept.tolist()]
    part = replace(graph, root=list(nodes), constants=None, leaves=leaves, slots=graph.slots[kept])
    values: list[Any] = _build(catalogue, part, options, Placer("cpu"), plain=plain)
    return values


def _build(
    catalogue: Catalogue, graph: Lossless, options: ReadOptions, placer: Placer, *, plain: bool
) -> Any:
    if plain:
        from .._values.plain import plain as make_plain

        graph = make_plain(graph, catalogue.context)
    tensors = Rebuilder(catalogue, graph, options, placer)
    builder = _TorchBuilder(catalogue, graph, tensors, placer)
    if not plain:
        builder.build_trusted(_safe_globals.find_trusted(graph, catalogue.table.globals()))
    saved = builder.build(graph)
    tensors.warn()
    return saved


class _TorchBuilder(Builder):
    """Builds what torch and NumPy have classes for, and leaves the rest to its base."""

    def __init__(
        self, catalogue: Catalogue, graph: Lossless, tensors: Rebuilder, placer: Placer
    ) -> None:
        context = catalogue.context
        steps = Budget("max_objects", context.limits.max_objects, "the steps through its structure")
        super().__init__([], [], steps, context.output_budget(), keep_forms=True)
        self._graph = graph
        self._tensors = tensors
        self._placer = placer
        self._memory = context.parsing().memory
        self._trusted_symbols: dict[Global, Any] = {}
        self._trusted_calls: set[int] = set()

    def symbol(self, node: Global) -> Any:
        if node in self._trusted_symbols:
            return self._trusted_symbols[node]
        return _CONSTANTS.get(modern_name(node), node)

    def leaf(self, node: Node) -> Any:
        slot = self._graph.slot(node)
        return super().leaf(node) if slot is None else self._dense(slot, ORDINARY)

    def sparse(self, node: Sparse) -> Any:
        return self._sparse(node, ORDINARY)

    def known_call(self, call: Call) -> Any:
        if id(call) in self._trusted_calls:
            return self._start_trusted_early(call)
        if (slot := self._graph.slot(call)) is not None:
            # The TAR format mentions a tensor by an id, where others refer to the same call.
            return None if call.function is None else self._dense(slot, traits(call))
        if type(call.meaning) is Sparse:
            return self._sparse(call.meaning, traits(call))
        name = called_name(call)
        made = self._numpy(call) if name.startswith("numpy.") else self._torch_value(call, name)
        return super().known_call(call) if made is None else made

    # Tensors

    def _dense(self, slot: int, saved: Traits) -> Any:
        """Return a tensor, a storage or an array, or the description of one that is left out."""
        try:
            if self._graph.storages[slot]:
                return self._tensors.storage(slot)
            if saved.kind == "ndarray":
                array = self._tensors.array(slot)
                remember(array, Form("ndarray"))
                return array
            return self._with_traits(self._tensors.tensor(slot), saved)
        except LimitError:
            raise
        except CheckpointError as error:
            info = self._tensors.leave_out(slot, error)
            remember(info, Form(saved.kind, (saved.requires_grad,)))
            return info

    def _with_traits(self, tensor: torch.Tensor, saved: Traits) -> torch.Tensor:
        if saved.kind == "parameter":
            tensor = checked(torch.nn.Parameter, tensor, saved.requires_grad)
        elif saved.requires_grad:
            checked(tensor.requires_grad_)
        # A jagged tensor's attributes are its own values and offsets again.
        if saved.state is not None and not tensor.is_nested:
            self.defer(self._set_attributes, tensor, saved.state)
        return tensor

    def _sparse(self, node: Sparse, saved: Traits) -> Any:
        """Return torch's sparse tensor, or a `pthrs.SparseTensor` if a part of it is left out."""
        parts = [self.value(part) for _, part in node.parts]
        if not all(isinstance(part, torch.Tensor) for part in parts):
            return super().sparse(node)
        values = parts[-1]
        # Indices out of range would have torch read and write out of bounds.
        keywords = {"device": values.device, "check_invariants": not values.is_meta}
        make: Any = torch.sparse_coo_tensor
        if node.layout != "sparse_coo":
            make = torch.sparse_compressed_tensor
            keywords["layout"] = getattr(torch, node.layout)
        elif saved.is_coalesced is not None:
            keywords["is_coalesced"] = saved.is_coalesced
        try:
            return self._with_traits(checked(make, *parts, size=node.shape, **keywords), saved)
        except CheckpointError as error:
            name = self._tensors.name(self._graph.slot(node.parts[-1][1]) or 0)
            self._tensors.omissions.fail(name.removesuffix(".values"), error)
            return super().sparse(node)

    def _set_attributes(self, target: Any, state: Node) -> None:
        """Put them straight into its dict, so that no name reaches a property such as `data`."""
        for fields in attribute_dicts(state) or ():
            self._charge_copy(len(fields.entries))
            vars(target).update(self.entries(fields.entries))

    def _charge_copy(self, count: int) -> None:
        """One container can be given to any number of calls, and each makes a copy."""
        self._memory.spend(count * Cost.STEP)

    # Other values that `weights_only` accepts

    def _torch_value(self, call: Call, name: str) -> Any:
        meant = call.meaning
        if name in _MAPPINGS and type(meant) is Dict:
            return self.defer(self._fill_mapping, _MAPPINGS[name](), call)
        if name == "torch.Size" and type(meant) in (tuple, list):
            self._charge_copy(len(meant))
            is_size = all(type(size) is int and abs(size) <= INT64_MAX for size in meant)
            return torch.Size(meant) if is_size else None
        if name == "torch.device":
            return _device(call.args)
        if name == "torch.serialization._get_layout" and len(call.args) == 1:
            layout = _CONSTANTS.get(short_text(call.args[0]))
            return layout if isinstance(layout, torch.layout) else None
        if type(meant) is list and makers.maker_call(call).kind == "nested":
            return self._empty_nested_tensor(makers.maker_call(call).argument(0))
        return None

    def _fill_mapping(self, shell: dict[Any, Any], call: Call) -> None:
        if type(shell) is Counter:
            # Its own `update` would count the entries.
            dict.update(shell, self.entries(call.meaning.entries))
            return
        shell.update(self.entries(call.meaning.entries))
        for state in call.states:
            self._set_attributes(shell, state)

    def _empty_nested_tensor(self, saved_buffer: Node) -> torch.Tensor | None:
        slot = self._graph.slot(saved_buffer)
        buffer = None if slot is None else self._dense(slot, ORDINARY)
        if not isinstance(buffer, torch.Tensor):
            return None
        make = torch.nested.nested_tensor
        nested: torch.Tensor = checked(make, [], dtype=buffer.dtype, device=buffer.device)
        return nested

    # NumPy

    def _numpy(self, call: Call) -> Any:
        if called_name(call) == makers.MASKED_ARRAY and call.meaning is not call:
            return self._masked_array(call)
        if found := numpy_values.object_array(call):
            return self.defer(self._fill_object_array, np.empty(found.shape, object), found.items)
        return numpy_values.value(call, self._memory)

    def _masked_array(self, call: Call) -> Any:
        data, mask = map(self._numpy_array, call.meaning.entries[1::2])
        if data is None or mask is None:
            return None
        fill = self._numpy_array(call.state[6])
        if fill is not None and (fill.shape != () or fill.dtype != data.dtype):
            fill = None
        return np.ma.MaskedArray(data, mask, fill_value=fill)

    def _numpy_array(self, node: Node) -> Any:
        slot = self._graph.slot(node)
        array = None if slot is None else self._dense(slot, _NUMPY_ARRAY)
        return array if isinstance(array, np.ndarray) else None

    def _fill_object_array(self, shell: Any, items: list[Node]) -> None:
        flat = shell.reshape(-1)
        for at, item in enumerate(self.values(items)):
            flat[at] = item

    # Classes that the program trusts

    def build_trusted(self, trusted: _safe_globals.Trusted) -> None:
        """Build these calls first, since their code needs values that are complete."""
        self._trusted_symbols = trusted.symbols
        self._trusted_calls = set(map(id, trusted.calls))
        for call in trusted.calls:
            if makers.is_subclass_call(call):
                self.built[id(call)] = self._tensor_subclass(call)
                continue
            if id(call) not in self.built:
                self.built[id(call)] = self._instantiate(call, self._complete(call.args))
            instance = self.built[id(call)]
            if call.items:
                checked(instance.extend, self._complete(call.items))
            for key, value in self._complete_entries(call.entries):
                checked(instance.__setitem__, key, value)
            for state in call.states:
                checked(_safe_globals.set_state, instance, self._complete(state))

    def _complete(self, node: Node) -> Any:
        value = self.value(node)
        self.finish()
        return value

    def _complete_entries(self, entries: list[Node]) -> list[tuple[Any, Any]]:
        pairs = list(self.entries(entries))
        self.finish()
        return pairs

    def _instantiate(self, call: Call, args: tuple[Any, ...]) -> Any:
        symbol = self._trusted_symbols[_safe_globals.class_of(call)]
        return checked(_safe_globals.instantiate, symbol, call.opcode, args)

    def _start_trusted_early(self, call: Call) -> Any:
        """Make an instance that a cycle leads to before its turn. It gets its state in turn."""
        if call.args:
            raise UnsupportedError(
                f"a cycle leads to {quote(str(_safe_globals.class_of(call)))} before its arguments "
                "are complete; pthrs.load_object gives it as an inert object"
            )
        return self._instantiate(call, ())

    def _tensor_subclass(self, call: Call) -> Any:
        subclass = self._trusted_symbols[_safe_globals.class_of(call)]
        saved = traits(call)._replace(state=None)
        made = makers.maker_call(call)
        if made.kind == "wrapper":
            args = self._complete(made.args)
            device = self._placer.device(str(args[6])) if len(args) > 6 else "cpu"
            tensor = checked(_safe_globals.wrapper_tensor, subclass, args, device)
        elif type(call.meaning) is Sparse:
            tensor = self._sparse(call.meaning, saved)
        elif (slot := self._graph.slot(call)) is not None:
            tensor = self._dense(slot, saved)
        else:
            raise UnsupportedError(f"{quote(made.name)} is no function that makes a tensor")
        if not isinstance(tensor, torch.Tensor):
            return tensor
        return checked(_safe_globals.as_subclass, tensor, subclass, self._complete(call.args[3]))


def _device(args: tuple[Node, ...]) -> torch.device | None:
    """Return `None` for a kind of device that this torch does not know, which so stays inert."""
    if not 1 <= len(args) <= 2 or not all(type(index) is int for index in args[1:]):
        return None
    try:
        device: torch.device = checked(torch.device, short_text(args[0]), *args[1:])
    except CheckpointError:
        return None
    return device
