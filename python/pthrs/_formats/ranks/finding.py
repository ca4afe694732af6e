"""FORWARD: this is in `names`."""

from .names import matching

__all__ = ["matching"]
