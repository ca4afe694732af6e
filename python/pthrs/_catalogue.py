"""A checkpoint's tensors by name, under its root."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping

from ._base.errors import listing, missing, quote, warn
from ._model.info import TensorInfo, describe
from ._model.records import Tensor, sameness
from ._model.table import Table
from ._model.walk import settle

#: The keys that `root="auto"` enters, in order of preference.
AUTO_ROOTS = (
    "model_state_dict",
    "state_dict",
    "model_state",
    "model",
    "module",
    "net",
    "params_ema",
    "params",
    "ema",
)


class Catalogue(Mapping[str, TensorInfo]):
    """The `tensors` of a checkpoint. Names and descriptions are made when first asked for."""

    def __init__(self, label: str, table: Table, root: str | None) -> None:
        self.label, self.table = label, table
        self.root = root or None
        #: Whether the names are exactly the table's.
        self.is_whole = self.root is None
        # Not `cached_property`: on Python 3.11 its lock can be inherited, held, through a fork.
        self._rows: dict[str, int] | None = None
        self._first_names: dict[Hashable, str] | None = None
        if root == "auto":
            self.root = ".".join(table.root) or None
            self._rows = _without_wrappers(table)
            if table.rivals:
                warn(
                    f"{label}: root='auto' chose {quote(self.root or '')}, but "
                    f"{listing(table.rivals)} could be the model too; pass root= to choose"
                )
        elif self.root is not None:
            prefix, names = f"{root}.", table.names()
            under = ((name, row) for row, name in enumerate(names) if name.startswith(prefix))
            self._rows = {name[len(prefix) :]: row for name, row in under}
            if not self.rows:
                depth = prefix.count(".")
                paths = (name.split(".")[:-1][:depth] for name in names)
                folders = {".".join(path): None for path in paths if path}
                raise missing(
                    f"{label}: no tensor is under root {quote(self.root)}", self.root, folders
                )

    @property
    def rows(self) -> dict[str, int]:
        """Each name's row in the table."""
        if self._rows is None:
            self._rows = dict(zip(self.table.names(), range(len(self.table)), strict=True))
        return self._rows

    def tensor(self, name: str) -> Tensor:
        if name not in self.rows:
            if not isinstance(name, str):
                raise KeyError(name)
            raise missing(f"{self.label}: no tensor {quote(name)}", name, self.rows)
        return self.table.tensor(self.rows[name])

    def _first_name(self, tensor: Tensor) -> str:
        if self._first_names is None:
            self._first_names = {sameness(self.tensor(name)): name for name in reversed(self.rows)}
        return self._first_names[sameness(tensor)]

    def describe(self, name: str, tensor: Tensor) -> TensorInfo:
        first = None if self.table.is_alone(self.rows[name]) else self._first_name(tensor)
        return describe(name, tensor, None if first == name else first)

    def __getitem__(self, name: str) -> TensorInfo:
        return self.describe(name, self.tensor(name))

    def get(self, name: str, default: object = None) -> object:  # type: ignore[override]
        return self[name] if name in self.rows else default

    def __contains__(self, name: object) -> bool:
        return name in self.rows

    def __iter__(self) -> Iterator[str]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.table) if self.is_whole else len(self.rows)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors: {listing(self.rows)}>"


def _without_wrappers(table: Table) -> dict[str, int]:
    """The names without the steps that `torch.compile` and `DataParallel` add."""
    paths = [name.split(".") for name in table.names()]
    paths = [[step for step in path[:-1] if step != "_orig_mod"] + path[-1:] for path in paths]
    skipped = 0
    while paths and all(len(path) > skipped + 1 and path[skipped] == "module" for path in paths):
        skipped += 1
    rows = ((".".join(path[skipped:]), row) for row, path in enumerate(paths))
    return settle(rows, lambda row: table.tensor(row).identity)
