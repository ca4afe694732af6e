"""FORWARD: import these from `reader`."""

from .reader import Abandoned, read_ahead

__all__ = ["Abandoned", "read_ahead"]
