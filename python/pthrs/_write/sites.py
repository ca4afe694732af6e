"""Finding where a graph uses tensors and storages, and what ties their dtypes together."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from .._base.dtypes import DTYPES
from .._base.errors import CorruptCheckpointError, UnsupportedError
from .._graph.nodes import Call, Dict, Global, Node, Sparse, Unread, children, meaning, modern_name
from .._graph.pickler import subject
from .._table.lossless import Lossless
from .._table.records import Tensor
from .editing import CONTAINERS, saved_parts
from .places import function_of

_FROM_TYPE = ("_rebuild_from_type", "_rebuild_from_type_v2")
_WRAPPER = "torch._utils._rebuild_wrapper_subclass"
#: Where the makers that take no storage are told the dtype.
_DTYPE_ARGUMENTS = {
    "torch._utils._rebuild_meta_tensor_no_storage": 0,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": 1,
    "torch._utils._rebuild_device_tensor_from_numpy": 1,
    "torch._utils._rebuild_xla_tensor": 1,
}
_ARRAYS = ("numpy._core.multiarray._reconstruct", "numpy._core.numeric._frombuffer")
_OTHER_ARRAYS = ("dill.", "jax.")
_PLAIN = (tuple, list, Dict)
_INDICES = ("int64", "int32")
_MOST_ARGUMENTS = 32


class Site(NamedTuple):
    """A node that is to be written differently.

    A `view` is a call whose arguments have, from `position`, a storage, an offset, sizes and
    strides. A `typed` one has only a dtype there. A `bare` tensor has no call that a ZIP can use,
    and an `array` is NumPy's, with its values in the pickle.
    """

    kind: Literal["view", "typed", "bare", "storage", "array"]
    node: Node
    slot: int
    tensor: Tensor
    position: int = 0


def maker(call: Call) -> tuple[str, tuple[Node, ...]]:
    """The function that makes a tensor, and its arguments, whatever class it is then given."""
    args = call.args
    if function_of(call).endswith(_FROM_TYPE) and len(args) == 4 and type(args[2]) is tuple:
        return modern_name(args[0]) if type(args[0]) is Global else "", args[2]
    return function_of(call), args


class Survey:
    """One walk through all that would be written.

    Attributes:
        sites: In the order of the pickle.
        tensors: Every one met, by slot.
        wholes: For the slot of a part of a sparse, quantized or nested tensor, the node of that.
        fixed: The slots whose dtype cannot change, each with whether a user might expect it to.
        replaced: By id, what stands for the persistent ids of classes, which only old files have.
    """

    def __init__(self, graph: Lossless) -> None:
        self._graph, self._searched = graph, set[int]()
        self.sites: list[Site] = []
        self.tensors: dict[int, Tensor] = {}
        self.wholes: dict[int, Node] = {}
        self.fixed: dict[int, bool] = {}
        self.replaced: dict[int, Node] = {}
        effects: dict[int, list[Call]] = {}
        for effect in graph.effects:
            effects.setdefault(id(subject(effect)), []).append(effect)
        seen, pending = set[int](), [*effects.pop(id(None), ()), graph.root]
        while pending:
            node = pending.pop()
            slot = graph.slot(node)
            if (slot is None and type(node) not in CONTAINERS) or id(node) in seen:
                if _is_unread(node):
                    raise UnsupportedError("one of its items holds a storage that cannot be read")
                continue
            seen.add(id(node))
            inner = self._other(node) if slot is None else self._tensor(node, slot)
            pending += reversed([*inner, *effects.get(id(node), ())])

    def _known(self, slot: int) -> Tensor:
        if slot not in self.tensors:
            self.tensors[slot] = self._graph.tensors.tensor(slot)
        return self.tensors[slot]

    def _is_storage(self, node: Node) -> bool:
        """In a graph that was joined from several pickles, a view's storage has no slot."""
        if (slot := self._graph.slot(node)) is None:
            return _is_unread(meaning(node))
        return bool(self._graph.storages[slot])

    def _tensor(self, node: Node, slot: int) -> Iterable[Node]:
        """Take note of a tensor. Gives the nodes in it that are still to be walked."""
        graph, tensor = self._graph, self._known(slot)
        name, args = maker(node) if type(node) is Call else ("", ())
        # Before 0.4, a tensor was a call of its class.
        bare = type(node) is not Call or node.function is None or _is_class(name)
        if graph.storages[slot] or (bare and not tensor.problem) or type(node) is not Call:
            self.sites.append(
                Site("storage" if graph.storages[slot] else "bare", node, slot, tensor)
            )
            return ()
        if len(args) > _MOST_ARGUMENTS:
            raise CorruptCheckpointError("its pickle gives a tensor more arguments than any takes")
        if tensor.quantization or (tensor.problem and tensor.problem.kind != "valueless"):
            self.fixed[slot] = True
        if name in _ARRAYS or name.startswith(_OTHER_ARRAYS):
            self.sites.append(Site("array", node, slot, tensor))
            if name not in _ARRAYS:
                self.fixed[slot] = True
            return ()
        at = next((at for at, arg in enumerate(args[:2]) if self._is_storage(arg)), None)
        # torch pads the storage of packed integers, so those keep all of theirs.
        viewed = at is not None and tensor.view and DTYPES[tensor.dtype].packing == 1
        if at is not None and viewed and len(args) >= at + 4:
            self.sites.append(Site("view", node, slot, tensor, at))
            rest = args[:at] + args[at + 4 :]
        else:
            rest = args
            if name in _DTYPE_ARGUMENTS and tensor.dtype in DTYPES:
                self.sites.append(Site("typed", node, slot, tensor, _DTYPE_ARGUMENTS[name]))
        if slot in self.fixed or tensor.ragged or name in _DTYPE_ARGUMENTS:
            for part in self._slots_in(rest):
                self.wholes[part] = node.meaning
                if slot in self.fixed or self._known(part).dtype in _INDICES:
                    self.fixed.setdefault(part, False)
        outer = () if args is node.args else (node.args[1], node.args[3])
        return (*rest, *outer, *node.items, *node.entries, *node.states)

    def _other(self, node: Node) -> Iterable[Node]:
        graph, what = self._graph, meaning(node)
        if type(node) is tuple:
            slots = [slot for slot in map(graph.slot, node) if slot is not None]
            # Only the function that is given a storage knows what else depends on its dtype. A
            # quantized layer's weight comes in a pair with its bias, which must stay float32.
            packed = any(self._known(slot).quantization for slot in slots)
            for slot in slots:
                if packed or graph.storages[slot]:
                    self.fixed.setdefault(slot, True)
        elif type(what) is Sparse:
            for name, part in what.parts:
                for slot in self._slots_in([part]):
                    self.wholes[slot] = what
                    if name != "values":
                        self.fixed[slot] = False
        elif type(node) is Call and node.function is None and what is not node:
            self.replaced[id(node)] = what
            return (what,)
        elif type(node) is Call:
            name = maker(node)[0]
            if name == _WRAPPER or name == "torch.ScriptObject":
                self.fixed.update(dict.fromkeys(self._slots_in([what.state]), True))
            elif name == "numpy.ma.core._mareconstruct":
                for slot in self._slots_in(what.entries):
                    self.fixed[slot], _ = True, self._known(slot)
        return saved_parts(node)

    def _slots_in(self, nodes: Iterable[Node]) -> list[int]:
        """Those in these nodes and their plain containers, none of which is searched twice."""
        found, pending = [], list(nodes)
        while pending:
            if (slot := self._graph.slot(node := pending.pop())) is not None:
                found.append(slot)
            elif type(node := meaning(node)) in _PLAIN and id(node) not in self._searched:
                self._searched.add(id(node))
                pending += children(node)
        return found


def _is_unread(node: Node) -> bool:
    """Of a node that has no slot."""
    return type(node) in (Unread, Tensor)


def _is_class(name: str) -> bool:
    return name.endswith("Tensor") and name.rpartition(".")[0] in ("torch", "torch.cuda")
