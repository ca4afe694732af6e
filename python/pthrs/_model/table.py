"""What parsing a checkpoint gives: its named tensors, and the rest on request."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from .._base.dtypes import Array
from .._base.errors import CheckpointError
from .._io.sources import Source, Tuning
from .nodes import Dict, Node
from .records import Record, Tensor

#: The key under which a safetensors header gives the offsets of its pieces.
SHARDING_INFO = "DCP_SHARDING_INFO"


class Graph(NamedTuple):
    """The saved object, and the constants of a TorchScript archive."""

    root: Node
    constants: Node = None


class Batch(Protocol):
    """Whole, plain tensors that a backend reads with no Python work for each."""

    source: Source
    #: The positions, among the rows asked for, that the batch leaves to the caller.
    rest: list[int]
    #: The bytes of its results, and those it inflates.
    nbytes: int
    inflated: int

    def run(
        self, verify: bool | None, mapping: Array | None, tuning: Tuning
    ) -> tuple[list[Array | None], list[tuple[int, CheckpointError]]]:
        """An array for each position that the batch took, and the positions that failed.

        Given a read-only `mapping` of the whole source, the arrays are views where they can be.
        """


class Table:
    """Tensors in saved order, under unique names.

    Attributes:
        format: The container's kind.
        root: The keys that an automatic root entered; the names leave them out.
        rivals: Other keys that it could have entered.
        skip_data: The file was saved without its storages' bytes.
        continues: Another save follows in the same file.
        metadata: A safetensors header's text.
        globals: Gives each `module.name` that the pickles mention.
        records: Gives the archive's records, those that hold no tensor included.
    """

    def __init__(
        self,
        format: str,
        rows: Iterable[tuple[str, Tensor]] = (),
        *,
        graph: Callable[[], Graph] | None = None,
        globals: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        self.format = format
        self.root: Sequence[str] = ()
        self.rivals: Sequence[str] = ()
        self.skip_data = False
        self.continues = False
        self.metadata: Mapping[str, str] = {}
        self.globals = globals
        self.records: Callable[[], Iterable[Record]] = tuple
        self._graph = graph
        self._rows = list(rows)

    def __len__(self) -> int:
        return len(self._rows)

    def names(self) -> list[str]:
        return [name for name, _ in self._rows]

    def tensor(self, row: int) -> Tensor:
        return self._rows[row][1]

    def rows(self) -> list[tuple[str, Tensor]]:
        return [(name, self.tensor(row)) for row, name in enumerate(self.names())]

    def is_alone(self, row: int) -> bool:
        """Whether it is known, at no cost, that no other row shares this one's storage."""
        return False

    def has_ragged(self) -> bool:
        """Whether any row is a nested tensor, not yet split into its components."""
        return any(tensor.ragged for _, tensor in self._rows)

    def graph(self) -> Graph:
        """The saved structure. A format that has none is a flat mapping."""
        if self._graph is not None:
            return self._graph()
        return Graph(Dict([part for row in self._rows for part in row]))

    def batch(self, rows: Sequence[int] | None, targets: Mapping[str, str]) -> Batch | None:
        """A shortcut for some of these rows, given the dtype that each stored dtype becomes."""
        return None

    def with_rows(self, rows: Iterable[tuple[str, Tensor]]) -> Table:
        """The same checkpoint with other rows."""
        table = Table(self.format, rows, graph=self.graph, globals=self.globals)
        table.root, table.rivals, table.metadata = self.root, self.rivals, self.metadata
        table.skip_data, table.continues = self.skip_data, self.continues
        table.records = self.records
        return table
