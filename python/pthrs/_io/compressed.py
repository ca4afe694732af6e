"""FORWARD: see `decompress`."""

from .decompress import Streams as Compressed

__all__ = ["Compressed"]
