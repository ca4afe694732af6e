"""A checkpoint's tensors by name, under its root."""

from collections.abc import Iterable, Iterator, Mapping

from ._base.errors import listing, missing, prefixed, quote, warn
from ._read.context import Context
from ._table.info import TensorInfo, describe
from ._table.records import Tensor
from ._table.table import Columns, Note, Table, settle
from ._table.vectors import vector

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

    def __init__(self, context: Context, table: Table, root: str | None) -> None:
        label = context.label
        self.context, self.label, self.table = context, label, table
        self.root = root or None
        self._is_whole = not root
        # Not `cached_property`: on Python 3.11 its lock can be inherited, held, through a fork.
        self._rows: dict[str, int] | None = None
        self._aliases: dict[str, str] | None = None
        #: Those of the table that deserve a warning, once that is known.
        self.notes: list[Note] | None = None
        self._prefix, self._is_auto = f"{root}." if root else "", False
        if root == "auto":
            self.root = ".".join(table.root) or None
            self._rows, wrappers = _without_wrappers(table)
            self._prefix, self._is_auto = "module." * wrappers, True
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
            self._rows = dict(zip(self.table.names(), range(self.table.length), strict=True))
        return self._rows

    def names(self) -> list[str]:
        """All of them, in a list that is not to be changed."""
        return self.table.names() if self._is_whole else list(self.rows)

    def columns(self, names: list[str]) -> Columns:
        """The table's columns, with only the rows of these names."""
        tensors, slots, partial = whole = self.table.columns()
        if self._is_whole and names is self.table.names():
            return whole
        rows = vector(map(self.rows.__getitem__, names))
        return Columns(tensors, slots[rows], partial[rows])

    def under_root(self, notes: Iterable[Note]) -> Iterator[Note]:
        for note in notes:
            name = f".{note.name}."
            name = (name.replace("._orig_mod.", ".") if self._is_auto else name)[1:]
            if name.startswith(self._prefix) or self._is_auto:
                yield note._replace(name=name.removeprefix(self._prefix)[:-1])

    def tensor(self, name: str) -> Tensor:
        if name not in self.rows:
            if not isinstance(name, str):
                raise KeyError(name)
            raise missing(f"{self.label}: no tensor {quote(name)}", name, self.rows)
        return self.table.tensor(self.rows[name])

    def require(self, name: str) -> None:
        """Raise unless there is such a tensor, and it can be read."""
        doubtful = name not in self.rows or self.table.columns().tensors.specials
        if doubtful and (problem := self.tensor(name).problem):
            raise prefixed(f"{self.label}: tensor {quote(name)}", problem.error())

    def __getitem__(self, name: str) -> TensorInfo:
        if self._aliases is None:
            tensors, slots, _ = self.columns(names := self.names())
            ties = tensors.ties(slots)
            firsts = enumerate(() if ties is None else ties.tolist())
            self._aliases = {names[at]: names[first] for at, first in firsts if at != first}
        return describe(name, self.tensor(name), self._aliases.get(name))

    def get(self, name: str, default: object = None) -> object:  # type: ignore[override]
        return self[name] if name in self.rows else default

    def __contains__(self, name: object) -> bool:
        return name in self.rows

    def __iter__(self) -> Iterator[str]:
        return iter(self.names())

    def __len__(self) -> int:
        return self.table.length if self._rows is None else len(self._rows)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors: {listing(self.rows)}>"


def _without_wrappers(table: Table) -> tuple[dict[str, int], int]:
    """The names without the steps that `torch.compile` and `DataParallel` add, and how many
    of those `DataParallel` added.
    """
    paths = [name.split(".") for name in table.names()]
    paths = [[step for step in path[:-1] if step != "_orig_mod"] + path[-1:] for path in paths]
    skipped = 0
    while paths and all(len(path) > skipped + 1 and path[skipped] == "module" for path in paths):
        skipped += 1
    rows = ((".".join(path[skipped:]), row) for row, path in enumerate(paths))
    return settle(rows, lambda row: table.columns().slots[row]), skipped
