"""FORWARD: see `nested`."""

from .nested import expanded

__all__ = ["expanded"]
