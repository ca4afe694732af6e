"""FORWARD: see `archive`."""

from .archive import ArchiveFolder

__all__ = ["ArchiveFolder"]
