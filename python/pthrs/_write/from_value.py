"""From values in memory to the graph of their pickle, without recursion."""

import copyreg
import pickle
import sys
from collections.abc import Iterable
from itertools import chain
from types import FunctionType
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from .._base.dtypes import DTYPES, Array
from .._base.errors import quote
from .._checkpoint import BaseCheckpoint
from .._graph import nodes
from .._graph.nodes import Call, Dict, Global, Node, Set
from .._table.info import TensorInfo
from .._table.records import row_major
from .._values.making import Form
from .._values.objects import Object
from .._values.recipes import forms, recipe
from .._values.sparse import SparseTensor
from .torch_zip import no_hooks, saved_meta, saved_view

#: What a NumPy array is written as. An inert object remembers that of each array within it.
Arrays: TypeAlias = Literal["tensors", "arrays", "remembered"]

_LITERALS = frozenset((type(None), bool, int, float, str, bytes, bytearray, Global))
_SINGLETONS = {type(value): value for value in (None, NotImplemented, ...)}
_PLAIN = Form("tensor", (False,))
_SIZE = Global("torch", "Size")
_LAYOUT = Global("torch.serialization", "_get_layout")
_PARAMETER = Global("torch._utils", "_rebuild_parameter")
_SPARSE = Global("torch._utils", "_rebuild_sparse_tensor")


class Storages(Protocol):
    """Keeps the bytes that a pickle leaves out, and returns the persistent id of each run."""

    def array(self, array: Array) -> Call: ...

    def storage(self, given: Any) -> Call: ...


class Grapher:
    """Gives each value one node. Mutable ones start empty, and are filled later.

    Attributes:
        effects: The calls that set objects' states, where a class asks for that.
    """

    def __init__(self, held: Storages) -> None:
        self.effects: list[Call] = []
        self._held, self._forms = held, dict[int, Form]()
        #: By a value's id: its node, and the value, so that no other takes that id.
        self._made: dict[object, tuple[Node, Any]] = {}
        self._unfilled: list[tuple[Any, Node, Arrays]] = []
        # Whoever has a storage has imported torch.
        torch = sys.modules.get("torch")
        self._storages = (torch.TypedStorage, torch.UntypedStorage) if torch else ()
        self._tensor = torch.Tensor if torch else ()

    def graph(self, value: Any, arrays: Arrays) -> Node:
        root = self._node(value, arrays)
        while self._unfilled:
            done = len(self._unfilled) - 1
            self._fill(*self._unfilled.pop())
            # In the order of the pickle, which is then that of the storages.
            self._unfilled[done:] = self._unfilled[done:][::-1]
        return root

    def _nodes(self, values: Iterable[Any], arrays: Arrays) -> list[Node]:
        return [v if type(v) in _LITERALS else self._node(v, arrays) for v in values]

    def _node(self, value: Any, arrays: Arrays) -> Node:
        if type(value) in _LITERALS:
            return value
        form = self._forms.get(id(value)) if arrays == "remembered" else None
        # One array may be a module's parameter, and a plain tensor in its state dict.
        key = (id(value), form.kind) if form and isinstance(value, np.ndarray) else id(value)
        if key not in self._made:
            if type(value) is tuple:
                self._freeze(value, arrays)
            else:
                self._made[key] = self._start(value, form, arrays), value
        return self._made[key][0]

    def _freeze(self, top: tuple[Any, ...], arrays: Arrays) -> None:
        """Make a tuple's node, after those of the tuples inside it."""
        path = [(top, iter(top))]
        while path:
            value, pending = path[-1]
            for item in pending:
                if type(item) is tuple and id(item) not in self._made:
                    path.append((item, iter(item)))
                    break
            else:
                path.pop()
                node = tuple(self._nodes(value, arrays))
                is_size = arrays == "remembered" and id(value) in self._forms
                self._made[id(value)] = Call(_SIZE, (node,)) if is_size else node, value

    def _start(self, value: Any, form: Form | None, arrays: Arrays) -> Node:
        kind, shell = type(value), Call(None, ())
        if kind in (list, dict) and not form:
            return self._later(value, [] if kind is list else Dict([]), arrays)
        if kind in (set, frozenset):
            return self._later(value, Set([], kind is frozenset), arrays)
        if kind is Object:
            self._forms.update(forms(value))
            return self._later(value, shell, "remembered")
        if isinstance(value, self._storages):
            return self._held.storage(value)
        if kind in (SparseTensor, TensorInfo) or self._is_tensor(value, form, arrays):
            return self._tensor_node(value, form or _PLAIN)
        if isinstance(value, BaseCheckpoint):
            raise TypeError(
                "an open checkpoint is no value to save; use pthrs.rewrite or its load()"
            )
        return self._later(value, shell, arrays if form or _is_container(value) else "arrays")

    def _later(self, value: Any, shell: Node, arrays: Arrays) -> Node:
        if type(shell) is Call and type(value) not in (Object, list, dict):
            if isinstance(reduced := _reduced(value), Global):
                return reduced
            value = reduced
        self._unfilled.append((value, shell, arrays))
        return shell

    def _is_tensor(self, value: Any, form: Form | None, arrays: Arrays) -> bool:
        """Whether it is an array, of NumPy or JAX, that torch can hold and is to."""
        if arrays == "arrays" or (form and form.kind == "ndarray"):
            return False
        kind = type(value)
        is_array = hasattr(kind, "__array__") and hasattr(kind, "__dlpack__")
        # Since NumPy 2.6 its scalars have both too.
        if not is_array or hasattr(kind, "mask") or isinstance(value, (self._tensor, np.generic)):
            return False
        return getattr(value.dtype, "name", None) in DTYPES

    def _tensor_node(self, value: Any, form: Form) -> Node:
        is_parameter, requires_grad = form.kind == "parameter", bool(form.args and form.args[0])
        if type(value) is SparseTensor:
            data = *self._nodes(value.parts.values(), "tensors"), Call(_SIZE, (tuple(value.shape),))
            made = Call(_SPARSE, (Call(_LAYOUT, (f"torch.{value.layout}",)), data))
        elif type(value) is TensorInfo:
            if value.problem and "uninitialized" in value.problem:
                name = "UninitializedParameter" if is_parameter else "UninitializedBuffer"
                return Call(Global("torch.nn.parameter", name), (is_parameter,))
            if value.device != "meta":
                why = value.problem or "structure() reads none; use load_object"
                raise TypeError(f"tensor {quote(value.name)} has no values to save: {why}")
            made = saved_meta(value.dtype, value.shape, value.strides)
        else:
            storage = self._held.array(array := np.asarray(value))
            if form.kind == "storage":
                return storage
            requires_grad &= array.dtype.kind not in "biu"
            view = array.dtype.name, 0, array.shape, row_major(array.shape)
            made = saved_view(storage, *view, requires_grad and not is_parameter)
        return Call(_PARAMETER, (made, requires_grad, no_hooks())) if is_parameter else made

    def _entries(self, items: Iterable[tuple[Any, Any]], arrays: Arrays) -> list[Node]:
        return self._nodes(chain.from_iterable((_key(k), v) for k, v in items), arrays)

    def _fill(self, value: Any, shell: Node, arrays: Arrays) -> None:
        if type(shell) is list:
            shell += self._nodes(value, arrays)
        elif type(shell) is Dict:
            shell.entries = self._entries(value.items(), arrays)
        elif type(shell) is Set:
            shell.items = self._nodes(map(_key, value), arrays)
        elif type(value) is Object:
            self._call(shell, arrays, *recipe(value))
        elif type(value) is tuple:
            self._reduction(shell, arrays, *value)
        else:
            kind, args, state = self._forms[id(value)]
            function, states = Global(*kind.rsplit(".", 1)), () if state is None else (state,)
            items, entries = (value, {}) if type(value) is list else ((), value)
            self._call(shell, arrays, function, args, nodes.REDUCE, {}, items, entries, states)

    def _call(
        self,
        call: Call,
        arrays: Arrays,
        function: Any,
        args: Iterable[Any],
        opcode: int,
        keywords: dict[Any, Any],
        items: Iterable[Any],
        entries: Any,
        states: Iterable[Any],
    ) -> None:
        call.function, call.opcode = self._node(function, arrays), opcode
        call.args, call.items = tuple(self._nodes(args, arrays)), self._nodes(items, arrays)
        pairs = entries.items() if isinstance(entries, dict) else entries
        call.entries = self._entries(chain(keywords.items(), pairs), arrays)
        call.keywords, call.states = 2 * len(keywords), self._nodes(states, arrays)

    def _reduction(self, call: Call, arrays: Arrays, function: Any, args: Any, *rest: Any) -> None:
        """From what `__reduce_ex__` gave."""
        state, items, entries, setter = (*rest, None, None, None, None)[:4]
        opcode, keywords, name = nodes.REDUCE, {}, getattr(function, "__name__", "")
        if name == "__newobj_ex__":
            opcode, (function, args, keywords) = nodes.NEWOBJ_EX, args
        elif name == "__newobj__":
            opcode, function, args = nodes.NEWOBJ, args[0], args[1:]
        states = () if state is None or setter else (state,)
        parts = keywords, () if items is None else items, () if entries is None else entries
        self._call(call, arrays, function, args, opcode, *parts, states)
        if state is not None and setter:
            self.effects.append(Call(self._node(setter, arrays), (call, self._node(state, arrays))))


def _is_container(value: Any) -> bool:
    """Any other object may rely on its arrays being NumPy's."""
    return isinstance(value, dict | list | tuple) or type(value).__module__ == "collections"


def _key(value: Any) -> Any:
    """`load_object` puts a key that cannot be hashed in an object."""
    boxed = type(value) is Object and value.type_name == "key" and len(value.args) == 1
    return value.args[0] if boxed else value


def _reduced(value: Any) -> Any:
    """What pickle would make of a live object: its global, or the call that makes it."""
    if (reducer := copyreg.dispatch_table.get(type(value))) is not None:
        found = reducer(value)
    elif isinstance(value, type) and value in _SINGLETONS:
        found = type, (_SINGLETONS[value],)
    elif isinstance(value, type | FunctionType):
        found = value.__qualname__
    else:
        found = value.__reduce_ex__(2)
    if not isinstance(found, str):
        return tuple(found)
    # It raises unless that name would find the value again.
    pickle.dumps(value, 4)
    return Global(pickle.whichmodule(value, found), found)  # type: ignore[attr-defined]
