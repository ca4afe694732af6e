"""From any value to the graph that `torch.save` would pickle for it.

Arrays become tensors, inert objects become the calls that they stand for, and what `load_object`
gave gets back the form that it was saved in. Other objects are reduced as pickle would.
"""

import copyreg
import enum
import math
import pickle
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import chain
from types import FunctionType, MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._base.dtypes import DTYPES, Array
from .._base.errors import UnsupportedError, quote
from .._graph import makers, nodes
from .._graph.from_value import GraphBuilder
from .._graph.makers import MAKERS, as_global
from .._graph.nodes import Call, Global, Node, global_name
from .._graph.pickler import SavedStorage, SavedTensor
from .._table.info import TensorInfo
from .._table.records import row_major
from . import numpy_values
from .builder import RECONSTRUCTOR
from .forms import CYCLIC, Form, form_of
from .objects import BOXED_KEY, UNREAD, Object, SavedCall, attributes_of, is_module, saved_call
from .sparse import SparseTensor

_ORDINARY = Form("tensor")
_SINGLETONS = {type(value): value for value in (None, NotImplemented, ...)}
_OTHER_WAYS = "use pthrs.rewrite, or pthrs.torch.load_object and save_object"
# Narrowing takes temporary arrays, so goes a block at a time.
_BLOCK_ELEMENTS = 1 << 18


class Storages(Protocol):
    """Keeps the bytes that the pickle leaves out, and returns the persistent id of each run."""

    def add_array(self, array: Array, dtype: str) -> SavedStorage:
        """Add an array whose elements have the bits of this dtype."""

    def add_storage(self, storage: Any, dtype: str | None) -> SavedStorage:
        """Add a torch `UntypedStorage`, which is viewed in this dtype or as bytes."""

    def require_savable(self, value: Any) -> None:
        """Raise if a live object would be pickled without the values that it stands for."""


class SavedGraph(NamedTuple):
    """A value's graph, and the calls that set objects' states where a class asks for that."""

    root: Node
    effects: list[Call]


def graph_to_save(value: Any, storages: Storages, *, arrays_as_tensors: bool) -> SavedGraph:
    """Return the graph of a value's pickle.

    Args:
        arrays_as_tensors: Whether NumPy arrays become tensors, or are pickled as NumPy's.
    """
    builder = _SavingBuilder(storages)
    root = builder.build(value, _Scope.TENSORS if arrays_as_tensors else _Scope.ARRAYS)
    return SavedGraph(root, builder.effects)


@cache
def dtype_name(dtype: Any) -> str:
    """Return torch's name for a dtype of NumPy or torch."""
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


class _Scope(enum.Enum):
    """What becomes of the arrays in a value."""

    #: They stay NumPy's, as a live object may rely on.
    ARRAYS = enum.auto()
    #: They become tensors, unless they remember another form.
    TENSORS = enum.auto()
    #: The same, but the inert object that they are in may know their forms too.
    INERT_OBJECT = enum.auto()


class _Recipe(NamedTuple):
    """A call, and what is then done to its result. With no `function` it is a persistent id."""

    function: Any
    args: Iterable[Any]
    opcode: int = nodes.REDUCE
    keywords: Mapping[Any, Any] = MappingProxyType({})
    items: Iterable[Any] = ()
    entries: Iterable[tuple[Any, Any]] = ()
    states: tuple[Any, ...] = ()
    #: A function that is to be called with the result and its state, in place of `__setstate__`.
    state_setter: Any = None


class _SavingBuilder(GraphBuilder[_Scope]):
    def __init__(self, storages: Storages) -> None:
        super().__init__()
        self.effects: list[Call] = []
        self._storages = storages
        #: By id, the forms that inert objects know for values in them, and those values' nodes.
        #: One array may be a module's parameter, and also a plain tensor outside that module.
        self._object_forms: dict[int, Form] = {}
        self._object_nodes: dict[int, Node] = {}
        self._knows_containers = False
        # Whoever has a tensor or a storage has imported torch.
        self._torch: Any = sys.modules.get("torch")

    def may_be_data(self) -> bool:
        return not self._knows_containers

    def node(self, value: Any, scope: _Scope) -> Node:
        if type(value) is Object and value.type_name == BOXED_KEY and len(value.args) == 1:
            value = value.args[0]
        if scope is not _Scope.INERT_OBJECT or id(value) not in self._object_forms:
            return super().node(value, scope)
        if id(value) not in self._object_nodes:
            form = self._object_forms[id(value)]
            self._object_nodes[id(value)] = self._in_form(value, form, scope)
        return self._object_nodes[id(value)]

    def convert(self, value: Any, scope: _Scope) -> Node:
        if self._torch is not None and (node := self._torch_value(value)) is not None:
            return node
        if type(value) is Object:
            self._learn_forms(value)
            return self._call(_object_recipe(value), _Scope.INERT_OBJECT)
        if self._is_array(value):
            if scope is _Scope.ARRAYS:
                return self._live_object(value, scope)
            return self._in_form(value, form_of(value) or _ORDINARY, scope)
        if type(value) in (SparseTensor, TensorInfo):
            return self._in_form(value, form_of(value) or _ORDINARY, scope)
        if (form := form_of(value)) is not None and not isinstance(value, np.ndarray):
            return self._in_form(value, form, scope)
        self._storages.require_savable(value)
        return self._live_object(value, scope if _is_container(value) else _Scope.ARRAYS)

    def _is_array(self, value: Any) -> bool:
        """Return whether it is an array, of NumPy or JAX, that torch can hold."""
        kind = type(value)
        if not (hasattr(kind, "__array__") and hasattr(kind, "__dlpack__")):
            return False
        # Since NumPy 2.6 its scalars have both too.
        if hasattr(kind, "mask") or isinstance(value, np.generic):
            return False
        if self._torch is not None and isinstance(value, self._torch.Tensor):
            return False
        return dtype_name(value.dtype) in DTYPES

    def _learn_forms(self, obj: Object) -> None:
        for value, form in _forms_known_to(obj):
            self._object_forms[id(value)] = form
            self._knows_containers |= isinstance(value, dict | list | tuple)

    # Calls

    def _call(self, recipe: _Recipe, scope: _Scope) -> Node:
        return self.defer(self._fill_call, Call(None, (), recipe.opcode), recipe, scope)

    def _fill_call(self, call: Call, recipe: _Recipe, scope: _Scope) -> None:
        call.function = self.node(recipe.function, scope)
        call.args = tuple(self.nodes(recipe.args, scope))
        call.items = self.nodes(recipe.items, scope)
        call.entries = self.entries(chain(recipe.keywords.items(), recipe.entries), scope)
        call.keywords = 2 * len(recipe.keywords)
        states = self.nodes(recipe.states, scope)
        if recipe.state_setter is None:
            call.states = states
        else:
            setter = self.node(recipe.state_setter, scope)
            self.effects += [Call(setter, (call, state)) for state in states]

    def _live_object(self, value: Any, scope: _Scope) -> Node:
        reduced = _reduced(value)
        return reduced if type(reduced) is Global else self._call(reduced, scope)

    # torch's own values

    def _torch_value(self, value: Any) -> Node:
        """Return the node of a storage or a usual tensor, or `None` for anything else."""
        torch = self._torch
        kind = type(value)
        if kind is torch.Tensor and self._is_usual_tensor(value):
            return self._torch_tensor(value, value.requires_grad)
        if kind is torch.nn.Parameter and self._is_usual_tensor(value):
            return makers.saved_parameter(self._torch_tensor(value, False), value.requires_grad)
        if isinstance(value, torch.TypedStorage):
            return self._storages.add_storage(value._untyped_storage, dtype_name(value.dtype))
        if isinstance(value, torch.UntypedStorage):
            return self._storages.add_storage(value, None)
        return None

    def _is_usual_tensor(self, tensor: Any) -> bool:
        """Return whether torch would save it as only a view of its storage."""
        if not (tensor.is_cpu or tensor.is_cuda) or tensor.layout is not self._torch.strided:
            return False
        if tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
            return False
        return dtype_name(tensor.dtype) in DTYPES and not (vars(tensor) or tensor._backward_hooks)

    def _torch_tensor(self, tensor: Any, requires_grad: bool) -> SavedTensor:
        dtype = dtype_name(tensor.dtype)
        storage_dtype = dtype if DTYPES[dtype].storage else None
        storage = self._storages.add_storage(tensor.untyped_storage(), storage_dtype)
        shape = tuple(tensor.shape)
        offset = tensor.storage_offset()
        return SavedTensor(storage, dtype, offset, shape, tensor.stride(), requires_grad)

    # Values in the forms that they were saved in

    def _in_form(self, value: Any, form: Form, scope: _Scope) -> Node:
        if isinstance(value, dict | list | tuple):
            return self._container(value, form, scope)
        if form.kind == CYCLIC:
            raise UnsupportedError(
                f"a tensor had attributes that lead back to it, which no array keeps; {_OTHER_WAYS}"
            )
        if type(value) is TensorInfo and value.problem and "uninitialized" in value.problem:
            is_parameter = form.kind == "parameter"
            name = "UninitializedParameter" if is_parameter else "UninitializedBuffer"
            return Call(Global("torch.nn.parameter", name), (is_parameter,))
        if type(value) is TensorInfo:
            return self._with_class(_meta_tensor(value, form), form)
        if type(value) is SparseTensor:
            return self._with_class(self._sparse_tensor(value, form), form)

        array = np.asarray(value)
        bits, dtype = _as_stored(array, form.dtype)
        if form.kind == "ndarray":
            if dtype == dtype_name(array.dtype):
                return self._live_object(array, _Scope.ARRAYS)
            return self._call(_array_recipe(bits, dtype), _Scope.ARRAYS)
        storage = self._storages.add_array(bits, dtype)
        if form.kind == "storage":
            return storage
        if array.dtype.kind in "biu":
            form = form._replace(args=())
        requires_grad = form.requires_grad and form.kind != "parameter"
        tensor = SavedTensor(storage, dtype, 0, array.shape, row_major(array.shape), requires_grad)
        return self._with_class(tensor, form)

    def _with_class(self, tensor: Node, form: Form) -> Node:
        """Return a tensor as the parameter or the subclass that it was, with its attributes."""
        if form.kind == "parameter":
            call = makers.saved_parameter(tensor, form.requires_grad)
            if form.state is None:
                return call
            call.function = as_global(makers.PARAMETER_WITH_STATE)
            return self.defer(self._add_attributes, call, form, _Scope.TENSORS)
        if form.subclass is None:
            return tensor
        inner = tensor if type(tensor) is Call else makers.saved_view(*tensor)
        subclass = self.node(form.subclass, _Scope.TENSORS)
        call = Call(as_global(makers.FROM_TYPE), (inner.function, subclass, inner.args))
        return self.defer(self._add_attributes, call, form, _Scope.TENSORS)

    def _add_attributes(self, call: Call, form: Form, scope: _Scope) -> None:
        call.args = (*call.args, self.node(form.state, scope))

    def _sparse_tensor(self, sparse: SparseTensor, form: Form) -> Call:
        parts = tuple(self.nodes(sparse.parts.values(), _Scope.TENSORS))
        call = makers.saved_sparse(sparse.layout, parts, tuple(sparse.shape))
        was_coalesced = form.args[1:] == (True,)
        if was_coalesced and _is_coalesced(sparse):
            layout, data = call.args
            call.args = (layout, (*data, True))
        return call

    def _container(self, value: Any, form: Form, scope: _Scope) -> Node:
        if form.kind == "nested":
            raise UnsupportedError(
                f"load_object gave a nested tensor as a list; {_OTHER_WAYS}, "
                "or put list() of it in its place to save its components"
            )
        if form.kind == "torch.Size":
            return makers.saved_size(tuple(value))
        if form.kind == "numpy.ndarray":
            array = _object_array(value, form.args)
            if array is None:
                return self.defer(self.fill_list, [], value, scope)
            return self._live_object(array, scope)
        recipe = _Recipe(
            function=as_global(form.kind),
            args=form.args,
            items=value if isinstance(value, list) else (),
            entries=value.items() if isinstance(value, dict) else (),
            states=() if form.state is None else (form.state,),
        )
        return self._call(recipe, scope)


def _meta_tensor(info: TensorInfo, form: Form) -> Call:
    if info.device != "meta":
        reason = info.problem or "structure() reads none; use load_object"
        raise TypeError(f"tensor {quote(info.name)} has no values to save: {reason}")
    call = makers.saved_meta(info.dtype, info.shape, info.strides)
    call.args = (*call.args[:-1], form.requires_grad and form.kind != "parameter")
    return call


def _is_coalesced(sparse: SparseTensor) -> bool:
    """Return whether its indices are in order and distinct, which an edit may have ended."""
    indices = sparse.parts.get("indices")
    if not isinstance(indices, np.ndarray) or indices.ndim != 2 or not len(indices):
        return False
    steps = np.diff(indices, axis=1)
    first_changed = (steps != 0).argmax(axis=0)
    return bool((steps[first_changed, np.arange(steps.shape[1])] > 0).all())


def _object_array(rows: list[Any], shape: tuple[int, ...]) -> Array | None:
    """Return nested lists as an array of objects, unless they no longer have its rows' shape."""
    items = rows
    for length in shape[1:]:
        if not all(isinstance(row, list) and len(row) == length for row in items):
            return None
        items = list(chain.from_iterable(items))
    if len(rows) != math.prod(shape[:1]) and len(shape) != 1:
        return None
    array = np.fromiter(items, object, len(items))
    return array if len(shape) == 1 else array.reshape(shape)


# Dtypes that load as others


def _as_stored(array: Array, stored: str | None) -> tuple[Array, str]:
    """Return an array's bits in the dtype that it was stored in, and that dtype.

    If it has been edited so that this no longer holds it exactly, return it as it is.
    """
    if stored is None or stored == dtype_name(array.dtype):
        return array, dtype_name(array.dtype)
    if DTYPES[stored].kind == "quantized":
        raise UnsupportedError(
            f"load_object gave a {stored} tensor without its scale; {_OTHER_WAYS}, "
            "or load it with dtype='float32' to save its values"
        )
    if DTYPES[stored].kind == "bits":
        return array, stored
    bits = _narrowed(array, stored) if array.dtype == DTYPES[stored].default else None
    return (array, dtype_name(array.dtype)) if bits is None else (bits, stored)


def _narrowed(array: Array, stored: str) -> Array | None:
    """Undo the widening of bfloat16, complex32 or a float8, or return `None` if that is inexact."""
    if stored == "bfloat16":
        # It is the upper half of a float32, so needs no copy.
        halves = array[..., None].view(np.uint16)
        upper = 1 if sys.byteorder == "little" else 0
        return None if halves[..., 1 - upper].any() else halves[..., upper]
    flat = array.reshape(-1)
    bits = np.empty(flat.shape, DTYPES[stored].carrier)
    for start in range(0, len(flat), _BLOCK_ELEMENTS):
        block = slice(start, start + _BLOCK_ELEMENTS)
        values = np.ascontiguousarray(flat[block])
        codes = _complex32_codes(values) if stored == "complex32" else _float8_codes(values, stored)
        if codes is None:
            return None
        bits[block] = codes
    return bits.reshape(array.shape)


def _complex32_codes(values: Array) -> Array | None:
    parts = values.view(np.float32)
    with np.errstate(all="ignore"):
        halves = parts.astype(np.float16)
    return halves.view(np.uint32) if np.array_equal(halves, parts, equal_nan=True) else None


def _float8_codes(values: Array, stored: str) -> Array | None:
    table = numpy_values.widened(np.arange(256, dtype=np.uint8), stored, "float32").view(np.uint32)
    # Every float8 fits in the upper half of a float32, which so says what its code must be.
    by_upper_half = np.zeros(1 << 16, np.uint8)
    by_upper_half[table >> 16] = np.arange(256)
    bits = values.view(np.uint32)
    codes: Array = by_upper_half[bits >> 16]
    return codes if np.array_equal(table[codes], bits) else None


def _array_recipe(bits: Array, dtype: str) -> _Recipe:
    """Return the call for a NumPy array of one of ml_dtypes' types, without importing that."""
    width = DTYPES[dtype].width
    state = (3, "<", None, None, None, width, width, 64)
    element = Object("numpy.dtype", (Global("ml_dtypes", dtype), False, True), state)
    return _Recipe(
        # NumPy 2 moved it, and every other array is pickled with the installed NumPy's name.
        function=Global(np.empty(0).__reduce__()[0].__module__, "_reconstruct"),
        args=(Global("numpy", "ndarray"), (0,), b"b"),
        states=((1, bits.shape, element, False, bits.tobytes()),),
    )


# Live objects


def _is_container(value: Any) -> bool:
    return isinstance(value, dict | list | tuple) or type(value).__module__ == "collections"


def _reduced(value: Any) -> Any:
    """Return what pickle would make of a live object: its `Global`, or the recipe for it."""
    if (reducer := copyreg.dispatch_table.get(type(value))) is not None:
        found = reducer(value)
    elif isinstance(value, type) and value in _SINGLETONS:
        found = type, (_SINGLETONS[value],)
    elif isinstance(value, type | FunctionType):
        found = value.__qualname__
    else:
        found = value.__reduce_ex__(2)
    if not isinstance(found, str):
        return _reduction_recipe(*found)
    # This raises unless that name would find the value again.
    pickle.dumps(value, 4)
    return Global(pickle.whichmodule(value, found), found)  # type: ignore[attr-defined]


def _reduction_recipe(
    function: Any,
    args: tuple[Any, ...],
    state: Any = None,
    items: Iterable[Any] | None = None,
    entries: Iterable[tuple[Any, Any]] | None = None,
    state_setter: Any = None,
) -> _Recipe:
    """Return the recipe for what `__reduce_ex__` gave."""
    opcode = nodes.REDUCE
    keywords: Mapping[Any, Any] = {}
    name = getattr(function, "__name__", "")
    if name == "__newobj_ex__":
        opcode = nodes.NEWOBJ_EX
        function, args, keywords = args
    elif name == "__newobj__":
        opcode = nodes.NEWOBJ
        function = args[0]
        args = args[1:]
    return _Recipe(
        function=function,
        args=args,
        opcode=opcode,
        keywords=keywords,
        items=() if items is None else items,
        entries=() if entries is None else entries,
        states=() if state is None else (state,),
        state_setter=state_setter,
    )


# Inert objects


def _object_recipe(obj: Object) -> _Recipe:
    """Return the call that makes the real object, from what it holds now and how it was saved."""
    saved = saved_call(obj) or _guessed_call(obj)
    entries = dict(obj.dict_items)
    names = [key for key in saved.keywords if type(key) is str]
    keywords = {name: entries.pop(name) for name in names if name in entries}
    has_state = saved.has_state or obj.state is not None
    recipe = _Recipe(
        function=saved.function if saved.type_name == obj.type_name else _named(obj.type_name),
        args=obj.args,
        opcode=nodes.NEWOBJ if saved.opcode == nodes.NEWOBJ_EX and not keywords else saved.opcode,
        keywords=keywords,
        items=obj.list_items,
        entries=entries.items(),
        states=(*saved.earlier_states, obj.state) if has_state else (),
    )
    if obj.type_name == makers.MASKED_ARRAY:
        if all(isinstance(entries.get(key), np.ndarray) for key in ("data", "mask")):
            state = _masked_state(entries.pop("data"), entries.pop("mask"), obj.state)
            return recipe._replace(states=(state,))
        return recipe
    return recipe if saved.outer is None else _outer_recipe(recipe, obj, *saved.outer)


def _outer_recipe(shown: _Recipe, obj: Object, function: Any, saved: tuple[Any, ...]) -> _Recipe:
    """Return the call that was saved, for an object that shows a call of its class instead."""
    kind = shown.function
    maker = MAKERS.get(global_name(function))
    recipe = shown._replace(function=function)
    if global_name(function) == RECONSTRUCTOR:
        _, base, part = saved
        if type(part) is tuple:
            part = tuple(obj.args)
        elif obj.args:
            part = obj.args[0]
        return recipe._replace(args=(kind, base, part))
    if maker and maker.kind == "wrapper":
        return recipe._replace(args=(kind, *saved[1:]))
    if maker and maker.kind == "subclass" and len(saved) == 4:
        return recipe._replace(args=(saved[0], kind, saved[2], obj.state), states=())
    return recipe._replace(args=saved)


def _named(type_name: str) -> Global:
    if type_name == UNREAD:
        raise UnsupportedError(
            "an object was made from a tensor that load_object does not read; use pthrs.rewrite"
        )
    symbol = as_global(type_name)
    if not (symbol.module and symbol.name):
        raise ValueError(f"an Object's type_name must be module.name, not {quote(type_name)}")
    return symbol


def _guessed_call(obj: Object) -> SavedCall:
    """Pickle makes a class's instance without calling it, unless it has arguments to pass."""
    if obj.type_name == "persistent_id":
        return SavedCall(obj.type_name, None, nodes.PERSISTENT)
    function = _named(obj.type_name)
    is_class = function.name.lstrip("_")[:1].isupper()
    opcode = nodes.NEWOBJ if is_class and not obj.args else nodes.REDUCE
    return SavedCall(obj.type_name, function, opcode)


def _masked_state(data: Array, mask: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return a masked array's state, with the values that it holds now."""
    byte_order = data.dtype.str[0]
    code = data.dtype.str[1:]
    dtype = Object("numpy.dtype", (code, False, True), (3, byte_order, None, None, None, -1, -1, 0))
    flags = np.broadcast_to(mask, data.shape).astype(bool)
    return state[0], data.shape, dtype, False, data.tobytes(), flags.tobytes(), state[6]


def _forms_known_to(obj: Object) -> list[tuple[Any, Form]]:
    """Return the values in an object that need a form, and do not have it themselves."""
    saved = saved_call(obj)
    attributes = attributes_of(obj) or {}
    found: list[tuple[Any, Form]] = []
    if is_module(obj):
        # An array that was put among a module's parameters is one.
        for value in attributes["_parameters"].values():
            form = form_of(value) or _ORDINARY
            is_plain = form.kind in ("tensor", "ndarray") and form.subclass is None
            if isinstance(value, np.ndarray) and is_plain:
                found.append((value, form._replace(kind="parameter", args=(True,))))
        # Registering a hook takes a weak reference to its dict, which a plain one does not allow.
        for name, value in attributes.items():
            if type(value) is dict and type(name) is str and "_hooks" in name and saved is None:
                found.append((value, Form("collections.OrderedDict")))
    # In copies that earlier releases made, one array may be listed as a parameter and as a tensor.
    listed = sorted(saved.forms if saved else (), key=lambda entry: entry[1] == "parameter")
    found += [(value, Form(*fields)) for value, *fields in listed if form_of(value) is None]
    return found
