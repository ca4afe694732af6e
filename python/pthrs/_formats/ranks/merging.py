"""FORWARD: this is the package's `merge`."""

from . import merge as parse

__all__ = ["parse"]
