"""FORWARD: see `file`."""

from .file import Contents, check_unless_summed, examine, open_range

__all__ = ["Contents", "check_unless_summed", "examine", "open_range"]
