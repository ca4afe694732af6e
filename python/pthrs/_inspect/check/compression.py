"""Compressed streams, unpacked so that damage loses little of what comes before it.

A reader that unpickles as it unpacks runs that part before it meets the damage or the checksum.
"""

import zlib
from collections.abc import Iterator
from typing import Any

from ..._base.errors import CorruptCheckpointError
from . import signatures
from .spans import Span, Work, spooled

_WINDOWS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS, "deflate": -zlib.MAX_WBITS}
_LEAST_PIECE, _MOST_PIECE, _CHUNK = 16, 256 << 10, 1 << 20
_TRAILER = 64
# Numbers often start as these kinds do, but never go on so for long.
_WEAKLY_SIGNED, _TELLING = ("zlib", "lzma"), 512


def _kind_of(head: bytes) -> str | None:
    return match.lastgroup if (match := signatures.COMPRESSED.match(head)) else None


def _decoder(kind: str, work: Work) -> tuple[Any, type[Exception]]:
    if kind in _WINDOWS:
        return zlib.decompressobj(_WINDOWS[kind]), zlib.error
    if kind == "bzip2":
        import bz2

        return bz2.BZ2Decompressor(), OSError
    import lzma

    return lzma.LZMADecompressor(memlimit=min(work.memory.left, 1 << 62)), lzma.LZMAError


class Unpacked:
    """The content of the streams in a row at the start of a range.

    Attributes:
        content: All that could be unpacked.
        end: Where the streams end.
        damage: Why they could not be unpacked to their end.
    """

    def __init__(self, kind: str, span: Span, work: Work) -> None:
        self._span, self._work = span, work
        self.end = span.start
        self.damage: str | None = None
        self.content = spooled(self._streams(kind), work)

    def _streams(self, first: str) -> Iterator[bytes]:
        kind: str | None = first
        try:
            while kind:
                yield from self._stream(kind)
                rest = self._span.part(self.end).without_padding(self._work)
                kind = None if first == "deflate" else _kind_of(rest.read(rest.start, 16))
                self.end = rest.start
        except CorruptCheckpointError as error:
            self.damage = str(error)

    def _stream(self, kind: str) -> Iterator[bytes]:
        (decoder, failure), start, span = _decoder(kind, self._work), self.end, self._span
        chunk = b""
        while not decoder.eof:
            self._work.step(4)
            # A call that fails gives nothing, so each takes a small part of what has gone before.
            piece = min(max((self.end - start) // 16, _LEAST_PIECE), _MOST_PIECE)
            piece = max(min(piece, span.end - self.end - _TRAILER), 1)
            data = getattr(decoder, "unconsumed_tail", b"")
            if not data and len(chunk) < _CHUNK:
                self._work.searched.spend(piece)
                if not (data := span.read(self.end, piece)):
                    raise CorruptCheckpointError(f"the {kind} stream is truncated")
                self.end += len(data)
            try:
                yield (chunk := decoder.decompress(data, _CHUNK))
            except failure as error:
                raise CorruptCheckpointError(
                    f"the {kind} stream cannot be unpacked ({error})"
                ) from None
        self.end -= len(decoder.unused_data)


def unpack(head: bytes, span: Span, work: Work) -> Unpacked | None:
    """The content, unless the range is not compressed."""
    if (kind := _kind_of(head)) is None:
        return None
    unpacked = Unpacked(kind, span, work)
    if kind in _WEAKLY_SIGNED and unpacked.end - span.start < _TELLING:
        if not unpacked.content.size:
            return None
        unpacked.damage = None
    return unpacked
