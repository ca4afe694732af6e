"""The values of a saved state dict as torch sees them, where they are not simply tensors."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

from .._base.limits import Budget, Cost
from .._catalogue import Catalogue
from .._edits.roots import at_root, saved_versions
from .._graph.nodes import Dict, Node, meaning
from .._graph.steps import Step, contents
from .._graph.walk import walk
from .._read.options import ReadOptions
from .._table.lossless import lossless
from .._values.traits import traits
from ._model_state import EXTRA_STATE
from ._objects import build_values

#: What `state_dict()` notes of each module, such as its version, by the module's path.
Metadata = dict[str, dict[str, Any]]

_SIMPLE_TYPES = (list, tuple, str, int, float, bool, type(None))


class SavedValues:
    """The saved object under a catalogue's root. Only the values asked for are read."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._graph = lossless(catalogue.table)
        self._top = at_root(
            self._graph,
            catalogue.root,
            label=catalogue.label,
            auto=catalogue.is_auto,
            wrappers=catalogue.wrappers,
        ).root

    def load(self, nodes: Iterable[Node], options: ReadOptions, plain: bool = False) -> list[Any]:
        """Return these values as `load_object` would, on the CPU and in their stored dtypes."""
        options = options.with_dtype(None)._replace(mmap=False, progress=None)
        return build_values(self._catalogue, self._graph, list(nodes), options, plain=plain)

    def load_as_data(self, nodes: list[Node], options: ReadOptions) -> list[Any]:
        """Return these values as plain data, except that NumPy's arrays stay arrays."""
        exact = [node for node in nodes if self._is_made_of_arrays(node)]
        values = dict(zip(map(id, exact), self.load(exact, options), strict=True)) if exact else {}
        others = [node for node in nodes if id(node) not in values]
        values.update(zip(map(id, others), self.load(others, options, plain=True), strict=True))
        return [values[id(node)] for node in nodes]

    def is_numpy_value(self, node: Node) -> bool:
        """Return whether it is a NumPy array beside torch's tensors, and so none of the weights."""
        return self._has_numpy_values and self._is_array(node)

    @cached_property
    def _has_numpy_values(self) -> bool:
        if not any(name.startswith("numpy.") for name in self._catalogue.table.globals()):
            return False
        inside = walk([self._top], self._parts)
        tensors = (node for node in inside if self._graph.slot(node) is not None)
        return not all(map(self._is_array, tensors))

    def _parts(self, node: Node) -> list[Node]:
        found = contents(node) if self._graph.slot(node) is None else None
        return [step.value for step in found.steps] if found else []

    def _is_array(self, node: Node) -> bool:
        return self._graph.slot(node) is not None and traits(node).kind == "ndarray"

    def _is_made_of_arrays(self, node: Node) -> bool:
        """Return whether it has arrays and otherwise only simple values, as a random state does."""
        inside = walk([node], lambda each: each if type(each) in (list, tuple) else ())
        others = [each for each in inside if type(each) not in _SIMPLE_TYPES]
        return bool(others) and all(map(self._is_array, others))

    def state_dict_values(self) -> dict[str, Node]:
        """Return the values of the state dicts, which may lie in other dicts, by dotted name."""
        return self._flatten(_holds_state_dicts)

    def flat_values(self) -> dict[str, Node]:
        """Return the values by dotted name, as `torch.distributed.checkpoint` flattens them."""
        return self._flatten(self._is_flattened)

    def metadata(self, options: ReadOptions, names: Mapping[str, str]) -> Metadata:
        """Return the saved `_metadata`, from which a module learns which version it is given.

        Args:
            names: The checkpoint's name for each key. Modules' paths are renamed as the keys are.
        """
        node = saved_versions(self._top)
        built = None if node is None else self.load([node], options)[0]
        saved: Metadata = {}
        for path, facts in built.items() if isinstance(built, dict) else ():
            if isinstance(facts, dict):
                # A load with `assign=True` leaves this, and it would make the next one assign too.
                saved[path] = {k: v for k, v in facts.items() if k != "assign_to_params_buffers"}
        renamed = dict(saved)
        for key, name in names.items():
            while key and name and key.rpartition(".")[2] == name.rpartition(".")[2]:
                key = key.rpartition(".")[0]
                name = name.rpartition(".")[0]
                renamed[key] = saved.get(name, {})
        return renamed

    def _flatten(self, enters: Callable[[Step], bool]) -> dict[str, Node]:
        """Return, by dotted name, the values at which a descent from the top stops."""
        # Shared or cyclic containers can have any number of paths.
        limit = self._catalogue.context.parsing().memory.limit
        memory = Budget("max_memory", limit, "the names of its values")
        values = {}
        pending = deque([("", self._top)] if _is_mapping(self._top) else [])
        while pending:
            prefix, container = pending.popleft()
            found = contents(container)
            for step in found.steps if found else ():
                name = f"{prefix}{step.name}"
                memory.spend(Cost.NAME + len(name))
                if enters(step):
                    pending.append((f"{name}.", step.value))
                else:
                    values[name] = step.value
        return values

    def _is_flattened(self, step: Step) -> bool:
        """Return whether it is a mapping, or a list with a mapping or a tensor in its lists."""
        if self._graph.slot(step.value) is not None:
            return False
        inside = walk([step.value], _list_items)
        return any(_is_mapping(node) or self._is_tensor(node) for node in inside)

    def _is_tensor(self, node: Node) -> bool:
        return self._graph.slot(node) is not None and not self.is_numpy_value(node)


def _is_mapping(node: Node) -> bool:
    return type(meaning(node)) is Dict


def _list_items(node: Node) -> list[Node]:
    items = meaning(node)
    return items if type(items) is list else []


def _holds_state_dicts(step: Step) -> bool:
    """Return whether a step leads to a mapping that is not one of a state dict's own values."""
    is_value = saved_versions(step.holder) is not None or f"{step.name}".endswith(EXTRA_STATE)
    return _is_mapping(step.value) and not is_value
