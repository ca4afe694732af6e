"""FORWARD: see `archive`."""

from typing import Any

from . import folder
from .archive import ArchiveFolder
from .file import Contents

__all__ = ["ArchiveFolder", "examine"]


def examine(context: Any, bundle: Any, packed: Any) -> Contents:
    return folder.examine(context, ArchiveFolder(context, packed.records))
