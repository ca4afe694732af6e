"""Finding where a graph uses tensors and storages, and what ties their dtypes together."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from .._base.dtypes import DTYPES
from .._base.errors import CorruptCheckpointError, UnsupportedError
from .._graph import makers
from .._graph.makers import MakerCall
from .._graph.nodes import (
    CONTAINERS,
    Call,
    Dict,
    Node,
    Sparse,
    Unread,
    children,
    meaning,
    saved_parts,
)
from .._graph.steps import SCRIPT_OBJECT
from .._graph.walk import walk
from .._table.lossless import Lossless
from .._table.records import Tensor

_INDEX_DTYPES = ("int64", "int32")
# A storage, an offset, sizes and strides.
_VIEW_ARGUMENTS = 4


class Site(NamedTuple):
    """A node that stands for a tensor or a storage, and so may have to be written differently.

    Attributes:
        kind: A `view` is a call whose maker takes a storage, an offset, sizes and strides. A
            `typed` one takes a dtype and no storage. A `bare` tensor has no call that a ZIP can
            use, and an `array` is NumPy's, with its values in the pickle.
        position: Among the maker's arguments, that of a view's storage, or of a typed one's dtype.
    """

    kind: Literal["view", "typed", "bare", "storage", "array"]
    node: Node
    slot: int
    tensor: Tensor
    position: int = 0


class Survey:
    """The result of one walk through all that would be written.

    Attributes:
        sites: In the order of the pickle.
        tensors: Every one met, by slot.
        wholes: For the slot of a part of a sparse, quantized or nested tensor, the node of that.
        fixed: The slots whose dtype cannot change, each with whether a user might expect it to.
        replaced: By id, what stands for the persistent ids of classes, which only old files have.
    """

    def __init__(self, graph: Lossless) -> None:
        self.sites: list[Site] = []
        self.tensors: dict[int, Tensor] = {}
        self.wholes: dict[int, Node] = {}
        self.fixed: dict[int, bool] = {}
        self.replaced: dict[int, Node] = {}
        self._graph = graph
        self._searched: set[int] = set()
        self._effects = graph.effects_by_subject()
        # `_visit` takes note of each node as it tells the walk where to go on.
        tops = [graph.root, *self._effects.pop(id(None), ())]
        for _ in walk(tops, self._visit):
            pass

    def _visit(self, node: Node) -> Sequence[Node]:
        """Take note of a node, and return the nodes in it that are still to be visited."""
        slot = self._graph.slot(node)
        if slot is not None:
            inner = self._visit_tensor(node, slot)
        elif type(node) in CONTAINERS:
            inner = self._visit_container(node)
        elif _is_unread(node):
            raise UnsupportedError("one of its items holds a storage that cannot be read")
        else:
            return ()
        return [*inner, *self._effects.get(id(node), ())] if self._effects else inner

    def _tensor(self, slot: int) -> Tensor:
        if slot not in self.tensors:
            self.tensors[slot] = self._graph.tensors.tensor(slot)
        return self.tensors[slot]

    def _is_storage(self, node: Node) -> bool:
        slot = self._graph.slot(node)
        if slot is None:
            # In a graph that was joined from several pickles, a view's storage has no slot.
            return _is_unread(meaning(node))
        return bool(self._graph.storages[slot])

    def _visit_tensor(self, node: Node, slot: int) -> Sequence[Node]:
        tensor = self._tensor(slot)
        if self._graph.storages[slot]:
            self.sites.append(Site("storage", node, slot, tensor))
            return ()
        if type(node) is not Call or (_is_old_tensor(node) and not tensor.problem):
            self.sites.append(Site("bare", node, slot, tensor))
            return ()
        made = makers.maker_call(node)
        if len(made.args) > makers.MOST_ARGUMENTS:
            raise CorruptCheckpointError("its pickle gives a tensor more arguments than any takes")
        if tensor.quantization or (tensor.problem and tensor.problem.kind != "valueless"):
            self.fixed[slot] = True
        if made.kind in makers.ARRAY_KINDS:
            self.sites.append(Site("array", node, slot, tensor))
            if made.kind == "foreign_array":
                self.fixed[slot] = True
            return ()

        other_args = self._add_site(node, slot, made)
        if slot in self.fixed or tensor.ragged or made.kind in ("meta", "on_device"):
            for part in self._slots_in(other_args):
                self.wholes[part] = node.meaning
                if slot in self.fixed or self._tensor(part).dtype in _INDEX_DTYPES:
                    self.fixed.setdefault(part, False)
        class_and_attributes = () if made.args is node.args else (node.args[1], node.args[3])
        return (*other_args, *class_and_attributes, *node.items, *node.entries, *node.states)

    def _add_site(self, call: Call, slot: int, made: MakerCall) -> tuple[Node, ...]:
        """Add a call's site if it is a view or typed. Return the arguments that will be kept."""
        tensor = self.tensors[slot]
        if made.maker is None:
            return made.args
        start = made.maker.storage
        if start is None:
            if made.maker.dtype is not None and tensor.dtype in DTYPES:
                self.sites.append(Site("typed", call, slot, tensor, made.maker.dtype))
            return made.args
        end = start + _VIEW_ARGUMENTS
        is_view = tensor.view and len(made.args) >= end and self._is_storage(made.args[start])
        # torch pads the storage of packed integers, so those keep all of theirs.
        if not is_view or DTYPES[tensor.dtype].packing != 1:
            return made.args
        self.sites.append(Site("view", call, slot, tensor, start))
        return made.args[:start] + made.args[end:]

    def _visit_container(self, node: Node) -> Sequence[Node]:
        value = meaning(node)
        if type(node) is tuple:
            self._fix_storages_and_biases(node)
        elif type(value) is Sparse:
            self._fix_indices(value)
        elif type(node) is Call and node.function is None and value is not node:
            self.replaced[id(node)] = value
            return (value,)
        elif type(value) is Call:
            made = makers.maker_call(node)
            if made.kind == "wrapper" or made.name == SCRIPT_OBJECT:
                self.fixed.update(dict.fromkeys(self._slots_in([value.state]), True))
            elif made.kind == "masked_array":
                for slot in self._slots_in(value.entries):
                    self.fixed[slot] = True
                    self._tensor(slot)
        return saved_parts(node)

    def _fix_storages_and_biases(self, items: tuple[Node, ...]) -> None:
        """Fix the dtypes in a tuple that may be a call's arguments or a quantized layer's state.

        Only the function that is given a storage knows what else depends on its dtype. A quantized
        layer's weight comes in a pair with its bias, which must stay float32.
        """
        slots = [slot for slot in map(self._graph.slot, items) if slot is not None]
        has_quantized = any(self._tensor(slot).quantization for slot in slots)
        for slot in slots:
            if has_quantized or self._graph.storages[slot]:
                self.fixed.setdefault(slot, True)

    def _fix_indices(self, sparse: Sparse) -> None:
        for name, part in sparse.parts:
            for slot in self._slots_in([part]):
                self.wholes[slot] = sparse
                if name != "values":
                    self.fixed[slot] = False

    def _slots_in(self, nodes: Iterable[Node]) -> list[int]:
        """Return the slots in these nodes and their plain containers. None is searched twice."""

        def unsearched_children(node: Node) -> Sequence[Node]:
            value = meaning(node)
            if type(value) not in (tuple, list, Dict) or id(value) in self._searched:
                return ()
            self._searched.add(id(value))
            return children(value)

        slots = map(self._graph.slot, walk(list(nodes), unsearched_children))
        return [slot for slot in slots if slot is not None]


def _is_old_tensor(call: Call) -> bool:
    """Return whether a tensor is an id of the TAR format, or a call of its class, as before 0.4."""
    module, _, name = makers.maker_call(call).name.rpartition(".")
    return call.function is None or (module in ("torch", "torch.cuda") and name.endswith("Tensor"))


def _is_unread(node: Node) -> bool:
    """Return whether a node that has no slot stands for a tensor or a storage all the same."""
    return type(node) in (Unread, Tensor)
