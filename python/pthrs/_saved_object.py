"""The whole saved object, with NumPy arrays or with descriptions in place of its tensors."""

from collections import Counter
from collections.abc import Hashable, Iterable
from functools import cached_property
from itertools import compress, count, repeat
from operator import is_
from typing import Any

import numpy as np

from ._base.dtypes import DTYPES, NAMES, NUMBERS, Array
from ._base.errors import listing, warn
from ._base.limits import Budget
from ._catalogue import Catalogue
from ._dtype_policy import Dtypes, for_dtype, require_dtype_matches, weight_dtypes_by_slot
from ._graph.makers import saved_attributes
from ._graph.nodes import CONTAINERS, Call, Node, Sparse, children, linked_nodes, meaning
from ._graph.walk import walk
from ._notices import warn_of_attributes, warn_of_setters
from ._read.options import ReadOptions
from ._read.planner import targets
from ._read.request import Request
from ._table.info import TensorInfo, describe
from ._table.lossless import Lossless, lossless
from ._table.records import Problem
from ._table.vectors import distinct, grouped, vector
from ._values.builder import Builder, graph_for_values
from ._values.forms import CYCLIC, Form, SavedList, form_of, remember, remember_all
from ._values.traits import ORDINARY, Traits, traits

UNNAMED = "<unnamed>"

_NUMPY_LACKS = np.array([dtype.carrier != dtype.name for dtype in DTYPES.values()])


def load_saved_object(catalogue: Catalogue, options: ReadOptions, *, plain: bool) -> Any:
    """Return the saved object with arrays. They and its containers remember how they were saved."""
    catalogue = for_dtype(catalogue, options, keep_structure=True)
    require_dtype_matches(catalogue, options)
    if plain:
        from ._values.plain import plain as make_plain

        graph = make_plain(lossless(catalogue.table), catalogue.context, for_torch=False)
    else:
        warn_of_setters(catalogue)
        graph = graph_for_values(catalogue.table)
    builder = _ArrayBuilder(_Arrays(catalogue, options, graph), keep_forms=not plain)
    saved = builder.build(graph)
    if builder.has_tensors_in_attributes:
        _warn_of_hidden(catalogue, _visible_slots(graph))
    elif plain or not catalogue.table.lossless:
        _warn_of_hidden(catalogue, graph.slots[graph.slots < graph.named])
    return saved


def describe_saved_object(catalogue: Catalogue) -> Any:
    """Return the saved object with a `TensorInfo` for each tensor."""
    warn_of_setters(catalogue)
    graph = graph_for_values(catalogue.table)
    return _ArrayBuilder(_Arrays(catalogue, None, graph), keep_forms=False).build(graph)


def dtypes_by_slot(catalogue: Catalogue, options: ReadOptions) -> Dtypes:
    """Return the dtype in which `load_object` gives each of the table's tensors."""
    if options.patterns or options.float_targets():
        return weight_dtypes_by_slot(catalogue, options)
    # The policy would need the names, which nothing else here does.
    stored = catalogue.table.columns().tensors.dtype
    as_stored = np.full(len(stored), options.dtype == "stored")
    return Dtypes(targets(options, stored), np.zeros(len(stored), bool), as_stored)


def warn_of_unconverted(label: str, names: Iterable[str]) -> None:
    warn(
        f"{label}: dtype leaves {listing(dict.fromkeys(names))} as stored, "
        "since finite values would become infinite"
    )


def first_names(catalogue: Catalogue) -> dict[int, str]:
    """Return the first name of each slot that has any."""
    names = catalogue.names()
    slots = catalogue.columns(names).slots
    return dict(zip(slots[::-1].tolist(), names[::-1], strict=True))


def _visible_slots(graph: Lossless) -> Array:
    """Return the slots of the tensors that are in the structure, and not only in attributes."""
    reached = walk([graph.root, graph.constants], lambda node: children(meaning(node)))
    return vector(slot for slot in map(graph.slot, reached) if slot is not None)


def _warn_of_hidden(catalogue: Catalogue, visible: Array) -> None:
    """Name the table's tensors that have none of these slots, nor are components of one."""
    components = catalogue.table.components
    if components:
        visible = vector(part for slot in visible.tolist() for part in components.get(slot, [slot]))
    if len(distinct(visible)) < len(catalogue.table.columns().tensors):
        warn_of_attributes(catalogue, visible)


class _Arrays:
    """Reads a graph's tensors, or with no `options` describes them."""

    def __init__(self, catalogue: Catalogue, options: ReadOptions | None, graph: Lossless) -> None:
        self.catalogue = catalogue
        self.graph = graph
        self._options = options
        self._tensors = catalogue.table.columns().tensors
        self._budget = catalogue.context.output_budget()

    @cached_property
    def _names(self) -> dict[int, str]:
        return first_names(self.catalogue)

    def _name(self, slot: int) -> str:
        return self._names.get(int(slot), UNNAMED)

    def of_table(self, slots: Array) -> list[Any]:
        """Return the values of the table's tensors, in one pass. A nested one is a list."""
        components = self.catalogue.table.components
        if not components:
            return self._dense(slots)
        groups = [components.get(slot, [slot]) for slot in slots.tolist()]
        parts = iter(self._dense(vector(part for group in groups for part in group)))
        values = []
        for group in groups:
            if type(group) is range:
                nested = SavedList(next(parts) for _ in group)
                nested.form = Form("nested")
                values.append(nested if self._options else list(nested))
            else:
                values.append(next(parts))
        return values

    def _dense(self, slots: Array) -> list[Any]:
        values = self._read(self._options, slots) if self._options else [None] * len(slots)
        for at in list(compress(count(), map(is_, values, repeat(None)))):
            values[at] = self._description(int(slots[at]))
        return values

    def _description(self, slot: int) -> TensorInfo:
        if slot in self._names:
            return self.catalogue[self._names[slot]]
        return describe("", self._tensors.tensor(slot))

    def _read(self, options: ReadOptions, slots: Array) -> list[Any]:
        """Return an array for each slot, or `None` if it is left out."""
        dtypes = dtypes_by_slot(self.catalogue, options)
        request = self._request(options, slots, dtypes.codes[slots])
        arrays = request.load()
        request.omissions.warn(self.catalogue.label)
        is_converted = self._converted_by_request(options, slots)

        overflowed = vector(at for at in request.overflowed() if not dtypes.explicit[slots[at]])
        if len(overflowed):
            unconverted = options.with_dtype(None)._replace(progress=None)
            again = self._request(unconverted, slots[overflowed], None).load()
            for at, array in zip(overflowed.tolist(), again, strict=True):
                arrays[at] = array
            is_converted[overflowed] = False
            warn_of_unconverted(self.catalogue.label, map(self._name, slots[overflowed]))

        _remember_dtypes(arrays, self._tensors.dtype[slots], ~is_converted)
        return arrays

    def _request(self, options: ReadOptions, slots: Array, dtype: Array | None) -> Request:
        return Request(
            self.catalogue.context,
            options,
            self._tensors,
            slots,
            lambda at: self._name(slots[at]),
            dtype=dtype,
            may_overflow=lambda at: True,
            budget=self._budget,
        )

    def _converted_by_request(self, options: ReadOptions, slots: Array) -> Array:
        """Return which tensors have another dtype because the caller asked for that."""
        if not options.float_targets():
            return np.zeros(len(slots), bool)
        # Raw reading widens nothing unasked.
        codes = weight_dtypes_by_slot(self.catalogue, options._replace(raw=True)).codes[slots]
        stored = self._tensors.dtype[slots]
        return np.asarray((codes != stored) & (codes != NUMBERS[stored]))

    def outside_table(self, slot: int) -> Any:
        """Return a tensor that only the graph has, such as an attribute of a module's parameter."""
        tensors = self.graph.tensors
        tensor = tensors.tensor(slot)
        if self._options is None or tensor.problem or tensor.ragged:
            return describe("", tensor)
        options = self._options.with_dtype(None)._replace(progress=None, skip=True)
        context = self.catalogue.context
        request = Request(context, options, tensors, vector([slot]), str, budget=self._budget)
        (array,) = request.load()
        if array is None:
            ((_, error),) = request.omissions.skipped
            return describe("", tensor._replace(problem=Problem.of(error)))
        _remember_dtypes([array], tensors.dtype[[slot]], np.ones(1, bool))
        return array


def _remember_dtypes(arrays: list[Any], stored: Array, is_wanted: Array) -> None:
    """Have the wanted arrays remember the dtypes that they were stored in, if NumPy lacks those."""
    for code, positions in grouped(stored, np.flatnonzero(_NUMPY_LACKS[stored] & is_wanted)):
        chosen = [arrays[at] for at in positions.tolist() if arrays[at] is not None]
        remember_all(chosen, Form("tensor", dtype=NAMES[code]))


class _ArrayBuilder(Builder):
    """Puts arrays in place of tensors, and gives each the form of the calls that made it.

    Attributes:
        has_tensors_in_attributes: Whether any tensor's attributes hold other tensors.
    """

    def __init__(self, arrays: _Arrays, *, keep_forms: bool) -> None:
        graph = arrays.graph
        context = arrays.catalogue.context
        in_table = graph.slots < graph.named
        self._table_values = arrays.of_table(graph.slots[in_table])
        super().__init__(
            leaves=compress(graph.leaves, in_table.tolist()),
            values=self._table_values,
            steps=Budget("max_objects", context.limits.max_objects, "hashing the structure's keys"),
            output=Budget("max_bytes", context.max_bytes, "the bytes to produce"),
            keep_forms=keep_forms,
        )
        self.has_tensors_in_attributes = False
        self._arrays = arrays
        self._graph = graph
        #: For arrays that stand for several tensors: a view for each form that those have.
        self._views: dict[Hashable, Array] = {}
        #: By the id of each container in tensors' attributes, whether it may lead to more of those.
        self._leads_to_attributes: dict[int, bool] = {}

    def leaf(self, node: Node) -> Any:
        slot = self._graph.slot(node)
        return super().leaf(node) if slot is None else self._arrays.outside_table(slot)

    def known_call(self, call: Call) -> Any:
        meant = call.meaning
        is_tensor = type(meant) is Sparse or self._graph.slot(meant) is not None
        if not is_tensor:
            return super().known_call(call)
        saved = traits(call) if self.keep_forms else ORDINARY
        value = self.value(meant)
        if saved is ORDINARY or isinstance(value, list):
            return value
        value = self._unshared(value, saved)
        # The state is built later, since it may hold this very tensor.
        return self.defer(self._remember, value, saved)

    @cached_property
    def _uses(self) -> Counter[int]:
        return Counter(map(id, self._table_values))

    def _unshared(self, value: Any, saved: Traits) -> Any:
        """Return an array that can take this form without giving it to other tensors too.

        One array stands for all that are the same view, as a parameter and its state dict's entry.
        """
        if not isinstance(value, np.ndarray) or self._uses[id(value)] < 2:
            return value
        key = (id(value), saved.kind, saved.requires_grad, id(saved.state), id(saved.subclass))
        if key not in self._views:
            self._views[key] = value.view()
            if (form := form_of(value)) is not None:
                remember(self._views[key], form)
        return self._views[key]

    def _remember(self, value: Any, saved: Traits) -> None:
        if saved.state is not None and self._may_lead_back(saved.state):
            remember(value, Form(CYCLIC))
            return
        earlier = form_of(value)
        form = Form(
            kind=saved.kind,
            args=(saved.requires_grad, saved.is_coalesced),
            state=self.value(saved.state),
            dtype=earlier.dtype if earlier else None,
            subclass=self.value(saved.subclass),
        )
        remember(value, form)

    def _may_lead_back(self, state: Node) -> bool:
        """Return whether a tensor's attributes lead to a tensor with attributes, such as itself."""
        known = self._leads_to_attributes
        reached = list(walk([state], lambda node: () if id(node) in known else linked_nodes(node)))
        tensors = [node for node in reached if self._graph.slot(node) is not None]
        self.has_tensors_in_attributes |= bool(tensors)
        leads_back = any(known.get(id(node)) for node in reached) or any(
            type(node) is Call and saved_attributes(node) is not None for node in reached
        )
        for node in reached:
            if type(node) in CONTAINERS:
                known.setdefault(id(node), leads_back)
        return leads_back
