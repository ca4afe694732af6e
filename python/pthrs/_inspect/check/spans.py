"""Ranges of bytes, and the bounds on the work that examining one file may cause."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..._base.limits import Budget, Limits, Memory, byte_limit
from ..._io.sources import BufferSource, Source, spool

_FIRST_BLOCK_BYTES = 4 << 10
_LARGEST_BLOCK_BYTES = 1 << 20
# Nothing is given back when a pickle or a member is done, so `max_memory` bounds the time too.
_MEMORY_PER_STEP = 64
_STEPS_PER_MATCH = 8


class Budgets:
    """What is left of the limits for one file, with all that is nested in it."""

    def __init__(self, limits: Limits, file_size: int) -> None:
        max_bytes = byte_limit(limits, file_size)
        self.limits = limits
        self.memory = Memory(limits)
        self.memory.allow_for(file_size)
        self.opcodes = Budget("max_objects", limits.max_objects, "the opcodes to examine")
        self.inflated = Budget("max_bytes", max_bytes, "the inflated data")
        self.verified = Budget("max_bytes", max_bytes, "the inflated tensors")
        self.tensors = Budget("max_tensors", limits.max_tensors, "the number of tensor names")
        # Searching produces nothing, so a low `max_bytes` is no reason to stop it.
        max_searched = max(max_bytes, byte_limit(Limits(), file_size))
        self.searched = Budget("max_bytes", max_searched, "the search")

    def spend_steps(self, count: int) -> None:
        """Charge for work that takes about as long as this many opcodes."""
        self.opcodes.spend(count)
        self.memory.spend(count * _MEMORY_PER_STEP)


class Span(NamedTuple):
    """A range of a source. All positions count from the start of the source."""

    source: Source
    start: int
    end: int

    @classmethod
    def of_source(cls, source: Source) -> Span:
        return cls(source, 0, source.size)

    @classmethod
    def of_bytes(cls, data: bytes) -> Span:
        return cls.of_source(BufferSource(data))

    @classmethod
    def of_inflated(cls, chunks: Iterable[bytes], budgets: Budgets) -> Span:
        """Store inflated data, which is freed with the last reference to the span."""

        def charged() -> Iterator[bytes]:
            for chunk in chunks:
                budgets.inflated.spend(len(chunk))
                yield chunk

        return cls.of_source(spool(charged()))

    @property
    def size(self) -> int:
        return self.end - self.start

    def read(self, position: int, length: int) -> bytes:
        """Return the bytes at a position, or as many of them as lie in the range."""
        length = min(length, self.end - position)
        return self.source.read(position, length) if length > 0 else b""

    def head(self, length: int) -> bytes:
        """Return the first bytes."""
        return self.read(self.start, length)

    def part(self, start: int, end: int | None = None) -> Span:
        """Return a range within this one, cut short at this one's end."""
        end = self.end if end is None else min(end, self.end)
        return Span(self.source, min(start, end), end)

    def blocks(self, budgets: Budgets, overlap: int = 0) -> Iterator[tuple[int, bytes]]:
        """Yield ever larger blocks with their positions, each running `overlap` into the next."""
        position = self.start
        length = _FIRST_BLOCK_BYTES
        while position < self.end:
            budgets.searched.spend(min(length, self.end - position))
            yield position, self.read(position, length + overlap)
            position += length
            length = min(4 * length, _LARGEST_BLOCK_BYTES)

    def find_all(self, wanted: bytes, budgets: Budgets) -> Iterator[int]:
        """Yield each position at which these bytes occur."""
        for position, block in self.blocks(budgets, overlap=len(wanted) - 1):
            offset = block.find(wanted)
            while offset >= 0:
                budgets.spend_steps(_STEPS_PER_MATCH)
                yield position + offset
                offset = block.find(wanted, offset + 1)

    def after_padding(self, budgets: Budgets, padding: bytes = b"\0") -> Span:
        """Return the range from its first byte that is not one of `padding`."""
        for position, block in self.blocks(budgets):
            if rest := block.lstrip(padding):
                return self.part(position + len(block) - len(rest))
        return self.part(self.end)
