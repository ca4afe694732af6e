"""Ranges of bytes, and the bounds on the work that one file may cause."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..._base.limits import Budget, Limits, Memory, byte_limit
from ..._io.sources import BufferSource, Source, spool

_FIRST_BLOCK, _BLOCK = 4 << 10, 1 << 20
# Nothing is given back when a pickle or a member is done, so `max_memory` bounds the time too.
_HELD_BY_A_STEP = 64


class Work:
    """What is left to one file, with all that is nested in it. A step costs what an opcode does."""

    def __init__(self, limits: Limits, size: int) -> None:
        most = byte_limit(limits, size)
        self.limits, self.size = limits, size
        #: The loader has met a limit, and might meet it again in each of many members.
        self.loader_stopped = False
        self.memory = Memory(limits)
        self.memory.allow_for(size)
        self.opcodes = Budget("max_objects", limits.max_objects, "the opcodes to examine")
        self.inflated = Budget("max_bytes", most, "the inflated data")
        self.verified = Budget("max_bytes", most, "the inflated tensors")
        self.tensors = Budget("max_tensors", limits.max_tensors, "the number of tensor names")
        # Searching produces nothing, so a low `max_bytes` is no reason to stop it.
        self.searched = Budget("max_bytes", max(most, byte_limit(Limits(), size)), "the search")

    def step(self, count: int) -> None:
        self.opcodes.spend(count)
        self.memory.spend(count * _HELD_BY_A_STEP)


class Span(NamedTuple):
    """A range of a source. Positions count from the source's start."""

    source: Source
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    def read(self, position: int, length: int) -> bytes:
        """As much of that as is in the range."""
        length = min(length, self.end - position)
        return self.source.read(position, length) if length > 0 else b""

    def part(self, start: int, end: int | None = None) -> "Span":
        end = self.end if end is None else min(end, self.end)
        return Span(self.source, min(start, end), end)

    def blocks(self, work: Work, overlap: int = 0) -> Iterator[tuple[int, bytes]]:
        """Ever larger blocks with their positions, each running `overlap` into the next."""
        at, length = self.start, _FIRST_BLOCK
        while at < self.end:
            work.searched.spend(min(length, self.end - at))
            yield at, self.read(at, length + overlap)
            at, length = at + length, min(4 * length, _BLOCK)

    def find_all(self, wanted: bytes, work: Work) -> Iterator[int]:
        for start, block in self.blocks(work, len(wanted) - 1):
            at = -1
            while (at := block.find(wanted, at + 1)) >= 0:
                work.step(8)
                yield start + at

    def without_padding(self, work: Work) -> "Span":
        """From the first byte that is not zero."""
        for start, block in self.blocks(work):
            if rest := block.lstrip(b"\0"):
                return self.part(start + len(block) - len(rest))
        return self.part(self.end)


def whole(source: Source) -> Span:
    return Span(source, 0, source.size)


def of_bytes(data: bytes) -> Span:
    return whole(BufferSource(data))


def spooled(chunks: Iterable[bytes], work: Work) -> Span:
    """Inflated data, which is let go with the last reference to it."""

    def charged() -> Iterator[bytes]:
        for chunk in chunks:
            work.inflated.spend(len(chunk))
            yield chunk

    return whole(spool(charged()))
