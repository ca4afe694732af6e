"""FORWARD: see `opening`."""

from typing import Any

from .file import Contents
from .folder_reader import FolderReader
from .remote import USUAL_NAMES
from .resolve import Resolved

__all__ = ["USUAL_NAMES", "examine"]


def examine(context: Any, folder: Any, index: str | None = None) -> Contents:
    resolved = Resolved(root=folder, index=index)
    return Contents(lambda roots: FolderReader(context, resolved, roots).open().table)
