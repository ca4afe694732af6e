"""An open checkpoint as the rest of the package sees it: its tensors by name, under its root."""

from __future__ import annotations

import copy
import os
import pickle
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import count, filterfalse
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _backends
from ._base import patterns
from ._base.errors import (
    CheckpointError,
    CorruptCheckpointError,
    Within,
    listing,
    missing,
    prefixed,
    quote,
    warn,
)
from ._base.limits import Limits
from ._base.patterns import Names, Rename
from ._formats import resolve
from ._formats.opening import Opened, open_set, open_source
from ._formats.ranks.parts import RankPart, rank_part
from ._formats.resolve import Location, Resolved
from ._io.folders import Folder, LocalFolder
from ._read.context import Context
from ._read.options import OpenOptions
from ._table.info import TensorInfo, describe
from ._table.records import INLINE, Tensor
from ._table.table import Columns, Note, Table, settle
from ._table.vectors import vector

if TYPE_CHECKING:
    from ._formats.weight_sets import WeightSet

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

_DEFAULT_LIMITS = Limits()
_NO_OPTIONS = OpenOptions()
_ROWS_FINGERPRINTED = 64
_REFERENCES_KEPT_OPEN = 4


class Catalogue(Mapping[str, TensorInfo]):
    """A parsed checkpoint under a root. Readers, writers and inspectors all work on one of these.

    As a mapping it is `Checkpoint.tensors`. Names and descriptions are made when first asked for.

    Attributes:
        context: Its sources, backend and limits. Closing that closes the checkpoint.
        label: The source, fit for a message.
        table: All its tensors, those outside a root that was given by name included.
        options: The keywords that it was opened with.
        location: The absolute path or the URL that it was opened from, if any.
        opened: The file, folder and set of weights that it came from. `None` for values in memory.
        unpacked: The sources that opening it made, in the order in which every opening does.
        root: The path to the value whose tensors it lists, or `None` for the whole.
        is_auto: Whether `root="auto"` chose the root, and so took out the wrappers' steps.
        wrappers: How many leading `module` steps that took out.
        subroot: What `under` added to the root, if anything.
        dequantized: The names of the weights that it computes from codes and their scales.
        quantized: If there are any, the catalogue that has the codes and scales instead.
    """

    def __init__(
        self,
        context: Context,
        table: Table,
        root: str | None = None,
        *,
        options: OpenOptions = _NO_OPTIONS,
        location: str | None = None,
        opened: Opened | None = None,
    ) -> None:
        self.context = context
        self.label = context.label
        self.table = table
        self.options = options
        self.location = location
        self.opened = opened
        self.unpacked = tuple(context.unpacked)
        self.root: str | None = None
        self.is_auto = False
        self.wrappers = 0
        self.subroot: str | None = None
        self.dequantized: frozenset[str] = frozenset()
        self.quantized: Catalogue | None = None
        #: What the names leave out of the table's.
        self._prefix = ""
        self._is_whole = True
        # Not `cached_property`: on Python 3.11 its lock can be inherited, held, through a fork.
        self._rows: dict[str, int] | None = None
        self._fingerprint: Fingerprint | None = None
        self._forget_derived()
        if root == "auto":
            self._enter_model()
        elif root:
            self._enter(root)

    def _forget_derived(self) -> None:
        """Drop what was worked out from the names."""
        self._aliases: dict[str, str] | None = None
        self._reference: Reference | None = None
        #: For other modules' results that depend only on the names and tensors, by their own keys.
        self.cache: dict[Hashable, Any] = {}

    # Roots

    def under(self, root: str) -> Catalogue:
        """Return a catalogue of the names under a prefix, without it. The two share their sources.

        Raises:
            KeyError: No tensor is under it.
        """
        inner = copy.copy(self)
        inner._forget_derived()
        inner._enter(root)
        inner.subroot = _joined(self.subroot, root)
        return inner

    def with_weights(self, table: Table, rows: dict[str, int], names: frozenset[str]) -> Catalogue:
        """Return this catalogue over another table, where the weights `names` are dequantized."""
        other = copy.copy(self)
        other._forget_derived()
        other.table = table
        other._rows = rows
        other.dequantized = names
        # A copy, since this one's cache will hold the result, and a cycle would keep files open.
        other.quantized = copy.copy(self)
        other.quantized._forget_derived()
        return other

    def as_saved(self) -> Catalogue:
        """Return the catalogue with the saved structure, which one with dequantized weights lacks.

        The tensors that are in both have the same slots.
        """
        return self if self.quantized is None else self.quantized.as_saved()

    def _enter(self, root: str) -> None:
        prefix = f"{root}."
        pairs = zip(self.table.names(), count()) if self._is_whole else self.rows.items()
        rows = {name[len(prefix) :]: row for name, row in pairs if name.startswith(prefix)}
        if not rows:
            parents = _parents(self.names(), depth=prefix.count("."))
            raise missing(f"{self.label}: no tensor is under root {quote(root)}", root, parents)
        self.root = _joined(self.root, root)
        self._prefix += prefix
        self._rows = rows
        self._is_whole = False

    def _enter_model(self) -> None:
        """Finish `root="auto"`. The parser has already entered the keys in `table.root`."""
        table = self.table
        self.root = ".".join(table.root) or None
        self.is_auto = True
        self._rows, self.wrappers = _without_wrappers(table)
        self._prefix = "module." * self.wrappers
        self._is_whole = False
        self._refuse_optimizer_state()
        if table.rivals:
            warn(
                f"{self.label}: root='auto' chose {quote(self.root or '')}, but "
                f"{listing(table.rivals)} could be the model too; pass root= to choose"
            )

    def _refuse_optimizer_state(self) -> None:
        from ._base.optimizer_state import find_optimizer_state

        names = self.table.names()
        state = find_optimizer_state(names)
        if not state:
            return
        others = _parents(filterfalse(set(state).__contains__, names), depth=1)
        roots = [_joined(self.root, key) for key in others]
        advice = f"pass one of {listing(roots)} as root=" if roots else "leave root= out"
        raise CheckpointError(
            f"{self.label}: root='auto' found no model apart from an optimizer's state, such as "
            f"{quote(_joined(self.root, state[0]))}; {advice}"
        )

    def under_root(self, notes: Iterable[Note]) -> Iterator[Note]:
        """Yield the table's notes that lie under the root, named as the tensors are."""
        for note in notes:
            path = f".{note.name}."
            if self.is_auto:
                path = path.replace("._orig_mod.", ".")
            path = path[1:]
            # Bytes beside a `DataParallel` wrapper have no name, so they are still in the model.
            if path.startswith(self._prefix) or (self.is_auto and not self.subroot):
                yield note._replace(name=path.removeprefix(self._prefix)[:-1])

    # Names

    @property
    def rows(self) -> dict[str, int]:
        """Each name's row in the table."""
        if self._rows is None:
            self._rows = dict(zip(self.table.names(), range(self.table.length), strict=True))
        return self._rows

    def names(self) -> list[str]:
        """Return all the names, in a list that is not to be changed."""
        return self.table.names() if self._is_whole else list(self.rows)

    def select(self, names: Names | None, exclude: Names | None = None) -> list[str]:
        """Return the names that a call's `names` and `exclude` choose."""
        if names is None and exclude is None:
            return self.names()
        return patterns.select(self.label, self.rows, names, exclude)

    def renamed(self, names: list[str], rename: Rename | None) -> list[str]:
        """Return the new name of each of these. Every key of `rename` must fit some tensor."""
        if rename is None:
            return names
        unmatched = patterns.unmatched_keys(rename, self.rows)
        patterns.refuse_unmatched(f"{self.label}: no tensor matches rename's", unmatched, self.rows)
        return patterns.renamed(names, rename)

    # Tensors

    def columns(self, names: list[str]) -> Columns:
        """Return the table's columns, with only the rows of these names."""
        whole = self.table.columns()
        if self._is_whole and names is self.table.names():
            return whole
        rows = vector(map(self.rows.__getitem__, names))
        return Columns(whole.tensors, whole.slots[rows], whole.partial[rows])

    def tensor(self, name: str) -> Tensor:
        """Return one tensor as an object, or raise a `KeyError` that suggests other names."""
        if name not in self.rows:
            if not isinstance(name, str):
                raise KeyError(name)
            raise missing(f"{self.label}: no tensor {quote(name)}", name, self.rows)
        return self.table.tensor(self.rows[name])

    def require(self, name: str) -> None:
        """Raise unless there is such a tensor, and it can be read."""
        tensors, slots, _ = self.table.columns()
        # Only a special can have a problem, and making the object would list all its pieces.
        if name in self.rows and not tensors.special[slots[self.rows[name]]]:
            return
        problem = self.tensor(name).problem
        if problem:
            raise prefixed(f"{self.label}: tensor {quote(name)}", problem.error())

    def _first_names_of_ties(self) -> dict[str, str]:
        """Return, for each later name of a tied tensor, its first name."""
        names = self.names()
        tensors, slots, _ = self.columns(names)
        ties = tensors.ties(slots)
        if ties is None:
            return {}
        return {names[at]: names[first] for at, first in enumerate(ties.tolist()) if at != first}

    def rank_part(self, names: list[str] | None = None) -> RankPart | None:
        """Return what the file is one rank's part of, if that concerns these names or any."""
        if rank_part not in self.cache:
            self.cache[rank_part] = rank_part(self.context, self.table)
        part: RankPart | None = self.cache[rank_part]
        if part is None or part.names is None or names is None:
            return part
        table_names = self.table.names()
        return part if part.concerns(table_names[self.rows[name]] for name in names) else None

    def config(self) -> Mapping[str, Any]:
        """Return the `config.json` beside the weights. It is empty if there is none."""
        if "config" not in self.cache:
            self.cache["config"] = _config_beside(self.opened) if self.opened else {}
        config: Mapping[str, Any] = self.cache["config"]
        return config

    # Other processes

    def reference(self) -> Reference:
        """Return a small, picklable value by which another process opens this checkpoint."""
        if self.quantized is not None:
            return self.quantized.reference()
        if self.location is None:
            raise TypeError("only a checkpoint opened from a path or a URL can be pickled")
        if self._fingerprint is None:
            self._fingerprint = _fingerprint(self.context, self.table)
        if self._reference is None:
            opening = _Opening(self.location, self.options, self.subroot, self._fingerprint)
            self._reference = Reference(os.urandom(16).hex(), pickle.dumps(tuple(opening)))
        return self._reference

    # The mapping

    def __getitem__(self, name: str) -> TensorInfo:
        if self._aliases is None:
            self._aliases = self._first_names_of_ties()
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


def _config_beside(opened: Opened) -> Mapping[str, Any]:
    origin = opened.origin
    if opened.resolved.root is None and origin and origin.by_path and origin.path:
        from ._formats.inventory import read_config

        # One shard of a model may be opened by itself.
        return read_config(LocalFolder(os.path.dirname(origin.path)))
    return opened.config()


def _joined(outer: str | None, inner: str) -> str:
    return f"{outer}.{inner}" if outer else inner


def _parents(names: Iterable[str], depth: int) -> dict[str, None]:
    """Return the distinct paths of at most `depth` steps that have tensors under them."""
    paths = (name.split(".")[:-1][:depth] for name in names)
    return dict.fromkeys(".".join(path) for path in paths if path)


def _without_wrappers(table: Table) -> tuple[dict[str, int], int]:
    """Take out of the names the steps that `torch.compile` and `DataParallel` add.

    Returns each new name's row, and how many leading `module` steps went.
    """
    names = [_uncompiled(name) if "_orig_mod." in name else name for name in table.names()]
    prefix = ""
    while names and all(name.startswith(f"{prefix}module.") for name in names):
        prefix += "module."
    rows = ((name[len(prefix) :], row) for row, name in enumerate(names))
    return settle(rows, lambda row: table.columns().slots[row]), prefix.count(".")


def _uncompiled(name: str) -> str:
    *parents, last = name.split(".")
    return ".".join([*(step for step in parents if step != "_orig_mod"), last])


# Opening


def new_context(source: Location, options: OpenOptions) -> Context:
    """Return a context for opening a source with these keywords. It holds no file yet."""
    options.check()
    backend = _backends.choose(options.backend)
    context = Context(resolve.label(source), backend, options.limits or _DEFAULT_LIMITS)
    context.member = options.member
    context.variant = options.variant or None
    context.salvage = options.salvage
    return context


def open_catalogue(source: Location, options: OpenOptions) -> Catalogue:
    """Parse a source, reading only its metadata. The caller closes the result's `context`."""

    def parse(context: Context, roots: Sequence[str]) -> Opened:
        return open_source(context, source, options.storage_options, roots)

    return _catalogue_from(parse, source, options)


def catalogue_of_set(
    folder: Folder, weight_set: WeightSet, source: Location, options: OpenOptions
) -> Catalogue:
    """Open one set of weights in a folder that has been listed already.

    Another process reaches the same set by `source` and `options.member`.
    """

    def parse(context: Context, roots: Sequence[str]) -> Opened:
        table = open_set(context, folder, weight_set, roots)
        resolved = Resolved(root=folder, origin=resolve.origin_of(source))
        return Opened(table, resolved, weight_set)

    return _catalogue_from(parse, source, options)


def _catalogue_from(
    parse: Callable[[Context, Sequence[str]], Opened], source: Location, options: OpenOptions
) -> Catalogue:
    context = new_context(source, options)
    try:
        with Within(context.label):
            opened = parse(context, AUTO_ROOTS if options.root == "auto" else ())
        return Catalogue(
            context,
            opened.table,
            options.root,
            options=options,
            location=resolve.reference(source),
            opened=opened,
        )
    except BaseException:
        context.close()
        raise


#: The number of tensors, a checksum of what is known about them, and the files' versions if needed.
Fingerprint = tuple[int, int, tuple[Hashable, ...] | None]


def _fingerprint(context: Context, table: Table) -> Fingerprint:
    """Return enough to notice that a path now holds another checkpoint, with no tensor read.

    CRCs tell a copy from a change. Where a tensor has none, only the files' versions can.
    """
    names = table.names()
    samples = []
    for row in range(0, table.length, table.length // _ROWS_FINGERPRINTED + 1):
        tensor = table.tensor(row)
        crc = tensor.view.record.crc if tensor.view else None
        samples.append((names[row], tensor.dtype, tensor.shape, crc))
    crcs = table.records().crc.tolist()
    checksum = context.backend.crc32(ascii((samples, crcs)).encode())

    tensors = table.columns().tensors
    lacks_crc = (tensors.crc == 0) & (tensors.size > 0) & (tensors.header != INLINE)
    crcs_suffice = any(crcs) and not lacks_crc.any() and not tensors.piece_count.any()
    return table.length, checksum, None if crcs_suffice else context.versions()


class _Opening(NamedTuple):
    """What a `Reference` holds."""

    location: str
    options: OpenOptions
    subroot: str | None
    fingerprint: Fingerprint


class Reference(NamedTuple):
    """A message that lets a worker open a checkpoint. Unpickling it touches no file.

    Attributes:
        token: Random text, which a later opening of the same path does not share.
        opening: The pickled location, keywords and fingerprint. As bytes they can be hashed.
    """

    token: str
    opening: bytes

    def open(self) -> Catalogue:
        """Open the checkpoint afresh, and raise if it has changed. The caller closes it."""
        opening = _Opening(*pickle.loads(self.opening))
        catalogue = open_catalogue(opening.location, opening.options)
        if _fingerprint(catalogue.context, catalogue.table) != opening.fingerprint:
            catalogue.context.close()
            raise CorruptCheckpointError(f"{catalogue.label}: it changed after it was pickled")
        return catalogue.under(opening.subroot) if opening.subroot else catalogue

    def shared(self) -> Catalogue:
        """Return the checkpoint, opened once in this process however many tasks need it."""
        return _open_once(self)


_open_once = lru_cache(_REFERENCES_KEPT_OPEN)(Reference.open)
