"""Opening a source as one checkpoint: from what `resolve` finds to a table of tensors.

A file is parsed by its content. In a folder or an archive, `inventory` chooses a set of weights,
and `open_set` hands that to the module for its layout. The modules for folders are imported only
when there is one, which keeps `import pthrs` quick.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._base.errors import quote
from .._io.folders import Folder
from .._read.context import Context
from .._table.table import Table
from .file import warn_of_lapses
from .resolve import Origin, Resolved, resolve

if TYPE_CHECKING:
    from .inventory import Inventory
    from .weight_sets import WeightSet


class Opened(NamedTuple):
    """A checkpoint's table, and where it was found."""

    table: Table
    resolved: Resolved = Resolved()
    #: The set that was read from a folder or an archive.
    weight_set: WeightSet | None = None
    #: If pthrs chose that set, the folder's inventory and the subfolder that it chose in.
    inventory: Inventory | None = None
    top: str = ""

    @property
    def origin(self) -> Origin | None:
        """Where on this machine the source lies, if it does."""
        return self.resolved.origin

    def config(self) -> Mapping[str, Any]:
        """Read the `config.json` beside the set. It is empty if there is none, or for one file."""
        if self.resolved.root is None or self.weight_set is None:
            return {}
        from .inventory import read_config

        return read_config(self.resolved.root, self.weight_set.subfolder)

    def declared_left_out(self) -> list[WeightSet]:
        """Return the weights of the modules that the folder declares beside the chosen set."""
        if self.inventory is None or self.weight_set is None:
            return []
        return self.inventory.declared_beside(self.weight_set, self.top)


def open_source(
    context: Context,
    location: object,
    storage_options: Mapping[str, Any] | None = None,
    roots: Sequence[str] = (),
) -> Opened:
    """Open the checkpoint that the context's `member` and `variant` ask for in a source.

    Args:
        roots: The keys that an automatic root may enter.
    """
    return open_resolved(context, resolve(context, location, storage_options), roots)


def open_resolved(context: Context, resolved: Resolved, roots: Sequence[str] = ()) -> Opened:
    """As `open_source`, for a source that has been resolved."""
    if resolved.root is None:
        assert resolved.contents is not None
        opened = Opened(resolved.contents.parse(context.label, context.member, roots), resolved)
    else:
        from .folder_reader import FolderReader

        found = FolderReader(context, resolved, roots).open()
        opened = Opened(found.table, resolved, found.weight_set, found.inventory, found.top)
    warn_of_lapses(context.label, opened.table)
    if context.variant is not None:
        _require_variant(context, context.variant)
    if opened.table.ragged:
        return opened._replace(table=_with_nested_tensors_split(context, opened.table))
    return opened


def open_set(
    context: Context, folder: Folder, weight_set: WeightSet, roots: Sequence[str] = ()
) -> Table:
    """Open one of a folder's sets, with no warning of the others."""
    from .folder_reader import parse_set
    from .shards import Shards

    table = parse_set(Shards(context, folder, weight_set.subfolder), folder, weight_set, roots)
    return _with_nested_tensors_split(context, table) if table.ragged else table


def list_members(
    context: Context, location: object, storage_options: Mapping[str, Any] | None = None
) -> list[str]:
    """Return the checkpoints in a source, as `member=` names them. A plain checkpoint has none."""
    resolved = resolve(context, location, storage_options)
    if resolved.root is None:
        assert resolved.contents is not None
        return list(resolved.contents.members)
    from .folder_reader import FolderReader

    return FolderReader(context, resolved, ()).members()


def _require_variant(context: Context, variant: str) -> None:
    """Raise unless a file that was read has the variant's tag, lest other weights pass for it."""
    from .weight_names import has_variant

    if not any(has_variant(name, variant) for name in context.files or [context.label]):
        raise KeyError(
            f"{context.label}: no variant {quote(variant)}; a variant is a file in a folder"
        )


def _with_nested_tensors_split(context: Context, table: Table) -> Table:
    from .nested import expanded

    return expanded(context, table)
