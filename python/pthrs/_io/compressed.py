"""Whole files under gzip, bzip2 or xz, and Zstandard frames, unpacked a block at a time."""

import importlib
import itertools
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from .._base.errors import CorruptCheckpointError, UnsupportedError
from .._base.limits import exceeded
from .inflate import BLOCK, FIRST_BLOCK, Stream
from .sources import Source

_SIGNATURES = {
    "gzip": b"\x1f\x8b",
    "bzip2": b"BZh",
    "xz": b"\xfd7zXZ\0",
    "zstd": b"\x28\xb5\x2f\xfd",
}
_GZIP_WINDOW = 16 + zlib.MAX_WBITS
_CHUNKS_SAMPLED = 8
_UNLIKE_WEIGHTS = 32  # a ratio of compression


def _zstd() -> Any:
    """The Zstandard module, which Python has from 3.14."""
    try:
        new = sys.version_info >= (3, 14)
        return importlib.import_module("compression.zstd" if new else "backports.zstd")
    except ImportError:
        raise UnsupportedError(
            "it is compressed with zstd, which needs backports.zstd: run "
            '`pip install backports.zstd`, or `pip install ".[zstd]"` in the pthrs checkout'
        ) from None


def _decoder(kind: str, memory: int) -> tuple[Any, type[Exception]]:
    """A decompressor whose dictionary takes at most `memory`, and the error that it raises."""
    if kind == "zstd":
        module = _zstd()
        option = module.DecompressionParameter.window_log_max
        least, most = option.bounds()
        window = min(max(memory.bit_length() - 1, least), most)
        return module.ZstdDecompressor(options={option: window}), module.ZstdError
    try:
        module = importlib.import_module("bz2" if kind == "bzip2" else "lzma")
    except ImportError:
        raise UnsupportedError(f"this Python was built without {kind}; unpack it first") from None
    if kind == "bzip2":
        return module.BZ2Decompressor(), OSError
    return module.LZMADecompressor(module.FORMAT_XZ, min(memory, sys.maxsize)), module.LZMAError


class _Buffered:
    """As `inflate.Stream`, for the decompressors that keep their own input."""

    def __init__(
        self, read: Callable[[int, int], bytes], start: int, end: int, kind: str, memory: int
    ) -> None:
        self._read, self._end, self._kind, self._memory = read, end, kind, memory
        self.position = start

    def __iter__(self) -> Iterator[bytes]:
        (decoder, failure), block = _decoder(self._kind, self._memory), FIRST_BLOCK
        what = f"the {self._kind} stream"
        while not decoder.eof:
            data = b""
            if starved := decoder.needs_input:
                data = self._read(self.position, min(block, self._end - self.position))
                self.position, block = self.position + len(data), min(block * 4, BLOCK)
            try:
                chunk = decoder.decompress(data, BLOCK)
            except failure as error:
                if "memory" in str(error).lower():
                    what = f"the dictionary of {what}"
                    raise exceeded("max_memory", self._memory, what) from None
                raise CorruptCheckpointError(f"{what} is damaged ({error})") from None
            if chunk:
                yield chunk
            elif starved and not data and not decoder.eof:
                raise CorruptCheckpointError(f"{what} is truncated")
        self.position -= len(decoder.unused_data)


class Compressed:
    """One or more streams of a kind in a row. Iterating gives their content."""

    def __init__(self, kind: str, source: Source, start: int, end: int, memory: int) -> None:
        self._kind, self._read, self._memory = kind, source.read, memory
        self._start, self._end = start, end

    def _stream(self, start: int) -> Stream | _Buffered:
        if self._kind == "gzip":
            return Stream(self._read, start, self._end, _GZIP_WINDOW, "the gzip stream")
        return _Buffered(self._read, start, self._end, self._kind, self._memory)

    def __iter__(self) -> Iterator[bytes]:
        at, signature = self._start, _SIGNATURES[self._kind]
        while True:
            yield from (stream := self._stream(at))
            at = self._after_padding(stream.position) if self._kind == "xz" else stream.position
            if self._read(at, min(len(signature), self._end - at)) != signature:
                return

    def _after_padding(self, at: int) -> int:
        while (block := self._read(at, min(FIRST_BLOCK, self._end - at))).startswith(b"\0"):
            at += len(block) - len(block.lstrip(b"\0"))
        return at

    def may_exceed(self, limit: int) -> bool:
        """Whether it starts out unpacking so fast that it could pass a limit."""
        stream = self._stream(self._start)
        sizes = list(map(len, itertools.islice(stream, _CHUNKS_SAMPLED)))
        produced, taken = sum(sizes), stream.position - self._start
        # The others can make gigabytes of what they have taken in already.
        unbounded = self._kind != "gzip" and len(sizes) == _CHUNKS_SAMPLED
        if unbounded and produced > _UNLIKE_WEIGHTS * taken:
            return True
        return produced * (self._end - self._start) > limit * taken
