"""FORWARD: use `memory.open_value`."""

from typing import Any, Literal, TypeAlias

from .._values.saving import graph_to_save

Arrays: TypeAlias = Literal["tensors", "arrays"]


class Grapher:
    def __init__(self, held: Any) -> None:
        self._held = held

    def graph(self, value: Any, arrays: Arrays) -> Any:
        root, self.effects = graph_to_save(value, self._held, arrays_as_tensors=arrays == "tensors")
        return root
