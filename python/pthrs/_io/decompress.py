"""Compressed streams of every kind that pthrs reads, unpacked a block at a time."""

import importlib
import itertools
import sys
import zlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .._base.errors import CheckpointError, CorruptCheckpointError, UnsupportedError
from .._base.limits import exceeded
from . import magic
from .sources import Source

#: The most that is read, or produced, at once.
BLOCK = 1 << 20
# A stream's first read is small, so that many tiny streams in a row cost linear time.
_FIRST_BLOCK = 4 << 10
# zlib tells its three framings apart by the sign and size of the window.
_ZLIB_WINDOWS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS, "deflate": -zlib.MAX_WBITS}
_BLOCKS_SAMPLED = 8
# Weights never compress this well.
_SUSPICIOUS_RATIO = 32


class Decompressor:
    """One interface to the decompressors of zlib, bz2, lzma and zstd, raising pthrs's errors.

    Args:
        kind: deflate, zlib, gzip, bzip2, xz, lzma or zstd.
        max_memory: The most that the stream's dictionary may take.
        what: How errors name the stream.
    """

    def __init__(self, kind: str, max_memory: int = sys.maxsize, what: str = "") -> None:
        self.what = what or f"the {kind} stream"
        self._max_memory = max_memory
        self._is_zlib = kind in _ZLIB_WINDOWS
        self._decoder, self._failure = _new_decoder(kind, max_memory)
        self._filled_output = False

    @property
    def eof(self) -> bool:
        """Whether the stream has ended."""
        return bool(self._decoder.eof)

    @property
    def unused_data(self) -> bytes:
        """The input that came after the stream's end."""
        return bytes(self._decoder.unused_data)

    @property
    def needs_input(self) -> bool:
        """Whether `decompress` can give no more of the input that it has had."""
        if self._is_zlib:
            return not (self._decoder.unconsumed_tail or self._filled_output)
        return bool(self._decoder.needs_input)

    def decompress(self, data: bytes, max_length: int) -> bytes:
        """Return up to `max_length` bytes of content. Input that is left over is kept."""
        if self._is_zlib:
            data = self._decoder.unconsumed_tail + data
        try:
            content: bytes = self._decoder.decompress(data, max_length)
        except self._failure as error:
            raise self._translated(error) from None
        self._filled_output = len(content) == max_length
        return content

    def _translated(self, error: Exception) -> CheckpointError:
        if "memory" in str(error).lower():
            return exceeded("max_memory", self._max_memory, f"the dictionary of {self.what}")
        if "data check" in str(error):
            return CorruptCheckpointError(f"{self.what} fails its CRC")
        return CorruptCheckpointError(f"{self.what} is damaged ({error})")


def _new_decoder(kind: str, max_memory: int) -> tuple[Any, type[Exception]]:
    """Return the library's own decompressor, and the exception that it raises."""
    if kind in _ZLIB_WINDOWS:
        return zlib.decompressobj(_ZLIB_WINDOWS[kind]), zlib.error
    if kind == "zstd":
        zstd = _import_zstd()
        option = zstd.DecompressionParameter.window_log_max
        least, most = option.bounds()
        window_log = min(max(max_memory.bit_length() - 1, least), most)
        return zstd.ZstdDecompressor(options={option: window_log}), zstd.ZstdError
    try:
        module = importlib.import_module("bz2" if kind == "bzip2" else "lzma")
    except ImportError:
        raise UnsupportedError(f"this Python was built without {kind}; unpack it first") from None
    if kind == "bzip2":
        return module.BZ2Decompressor(), OSError
    framing = module.FORMAT_XZ if kind == "xz" else module.FORMAT_ALONE
    return module.LZMADecompressor(framing, min(max_memory, sys.maxsize)), module.LZMAError


def _import_zstd() -> ModuleType:
    """Return the Zstandard module, which Python itself has from 3.14."""
    name = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UnsupportedError(
            "it is compressed with zstd, which needs backports.zstd: run "
            '`pip install backports.zstd`, or `pip install ".[zstd]"` in the pthrs checkout'
        ) from None


def inflate_head(data: bytes, length: int, kind: str = "deflate") -> bytes:
    """Return up to `length` bytes from the start of a stream, or none if it is damaged there."""
    try:
        return Decompressor(kind).decompress(data, length)
    except CorruptCheckpointError:
        return b""


class Stream:
    """One compressed stream, read by `read(offset, length)`. Iterating gives its content.

    Attributes:
        position: How far the input has been read. After iterating, it is where the stream ended.
    """

    def __init__(
        self, decompressor: Decompressor, read: Callable[[int, int], bytes], start: int, end: int
    ) -> None:
        self._decompressor = decompressor
        self._read = read
        self._end = end
        self.position = start

    def __iter__(self) -> Iterator[bytes]:
        decompressor = self._decompressor
        block_size = _FIRST_BLOCK
        while not decompressor.eof:
            data = b""
            if decompressor.needs_input:
                if self.position >= self._end:
                    raise CorruptCheckpointError(f"{decompressor.what} is truncated")
                length = min(block_size, self._end - self.position)
                data = self._read(self.position, length)
                self.position += length
                block_size = min(block_size * 4, BLOCK)
            if content := decompressor.decompress(data, BLOCK):
                yield content
        self.position -= len(decompressor.unused_data)


class Streams:
    """One or more gzip, bzip2, xz or zstd streams in a row. Iterating gives their content."""

    def __init__(self, kind: str, source: Source, start: int, end: int, max_memory: int) -> None:
        self._kind = kind
        self._source = source
        self._start = start
        self._end = end
        self._max_memory = max_memory

    def __iter__(self) -> Iterator[bytes]:
        signature = magic.STREAM_SIGNATURES[self._kind]
        position = self._start
        while True:
            stream = self._stream_at(position)
            yield from stream
            position = stream.position
            if self._kind == "xz":
                position = self._skip_padding(position)
            if self._peek(position, len(signature)) != signature:
                return

    def may_exceed(self, limit: int) -> bool:
        """Return whether the start unpacks at a rate at which the whole could pass `limit`."""
        stream = self._stream_at(self._start)
        sizes = [len(block) for block in itertools.islice(stream, _BLOCKS_SAMPLED)]
        produced = sum(sizes)
        consumed = stream.position - self._start
        # Unlike gzip, the others can make gigabytes of the input that they have taken in already.
        has_more = self._kind != "gzip" and len(sizes) == _BLOCKS_SAMPLED
        if has_more and produced > _SUSPICIOUS_RATIO * consumed:
            return True
        return produced * (self._end - self._start) > limit * consumed

    def _stream_at(self, position: int) -> Stream:
        decompressor = Decompressor(self._kind, self._max_memory)
        return Stream(decompressor, self._source.read, position, self._end)

    def _peek(self, position: int, length: int) -> bytes:
        return self._source.read(position, min(length, self._end - position))

    def _skip_padding(self, position: int) -> int:
        """Return where the zeros end that xz allows between streams."""
        while (block := self._peek(position, _FIRST_BLOCK)).startswith(b"\0"):
            position += len(block) - len(block.lstrip(b"\0"))
        return position
