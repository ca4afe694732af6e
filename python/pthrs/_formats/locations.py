"""FORWARD: see `resolve`."""

from typing import Any

from .._table.table import Table
from .file import Contents
from .opening import list_members, open_source
from .resolve import Location, label, reference, resolve

__all__ = ["Location", "examine", "label", "parse", "reference"]


def parse(context: Any, location: Any, storage_options: Any, roots: Any) -> Table:
    return open_source(context, location, storage_options, roots).table


def examine(context: Any, location: Any, storage_options: Any) -> Contents:
    contents = resolve(context, location, storage_options).contents or Contents(None)
    members: Any = dict.fromkeys(list_members(context, location, storage_options))
    return contents._replace(members=members)
