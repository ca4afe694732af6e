"""FORWARD: see `decompress`."""

from collections.abc import Callable

from . import decompress


def Stream(
    read: Callable[[int, int], bytes], start: int, end: int, window: int, what: str
) -> decompress.Stream:
    return decompress.Stream(decompress.Decompressor("deflate", what=what), read, start, end)
