"""FORWARD: see `opening`."""

from typing import Any

from .._io.folders import is_index
from .._table.table import Table
from . import indexed
from .folder_reader import _parse_unindexed


def parse(shards: Any, files: Any, roots: Any) -> Table:
    if is_index(files[0]):
        return indexed.parse(shards, files[0])
    return _parse_unindexed(shards, files, roots)
