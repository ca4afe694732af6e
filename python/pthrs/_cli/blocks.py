"""Reading tensors of any size in bounded memory, from one checkpoint or from two in step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from pthrs import Checkpoint, TensorInfo

from .._base.progress import Progress

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
#: Takes a name and the same run of its elements from each checkpoint.
Visitor: TypeAlias = Callable[..., None]

#: Elements read at once from a large tensor. A batch of small ones has less than twice as many.
BLOCK = 1 << 24
#: Elements visited at once, few enough that the temporaries of arithmetic stay in the cache.
RUN = 1 << 15


def representatives(checkpoints: Sequence[Checkpoint], names: Sequence[str]) -> dict[str, str]:
    """For each name, the first of those that are tied to it in every checkpoint."""
    first: dict[Hashable, str] = {}
    chosen = {}
    for name in names:
        aliases = (checkpoint.tensors[name].alias_of for checkpoint in checkpoints)
        chosen[name] = first.setdefault(tuple(name if a is None else a for a in aliases), name)
    return chosen


def scan(
    checkpoints: Sequence[Checkpoint], names: Sequence[str], visit: Visitor, threads: int | None
) -> None:
    """Visit every element of the tensors, which have one shape in all the checkpoints.

    Tensors without values are passed over with a warning, and damaged ones are an error.
    """
    for checkpoint in checkpoints:
        # A stream is planned at once and read only on demand. So this holds the whole job to
        # `max_bytes`, which each block alone would pass, and raises for a tensor with a fault.
        checkpoint.stream(names=names)
    tensors = [
        checkpoints[0].tensors[name]
        for name in names
        if not any(checkpoint.tensors[name].problem for checkpoint in checkpoints)
    ]
    readers = [_Reader(checkpoint, threads) for checkpoint in checkpoints]
    with Progress(True, sum(tensor.nbytes for tensor in tensors), "Reading") as progress:

        def take(tensor: TensorInfo, blocks: list[Array]) -> None:
            flat = [block.reshape(-1) for block in blocks]
            for start in range(0, flat[0].size, RUN):
                visit(tensor.name, *(values[start : start + RUN] for values in flat))
            progress.advance(tensor.nbytes * flat[0].size // max(tensor.numel, 1))

        for batch in _batches([tensor for tensor in tensors if tensor.numel <= BLOCK]):
            loaded = [reader.whole([tensor.name for tensor in batch]) for reader in readers]
            for tensor in batch:
                take(tensor, [arrays.pop(tensor.name) for arrays in loaded])
        for tensor in tensors:
            for index in _slices(tensor) if tensor.numel > BLOCK else ():
                take(tensor, [reader.part(tensor.name, index) for reader in readers])


class _Reader:
    """Checks each storage's CRC when it is first met, which a read of a part would not do."""

    def __init__(self, checkpoint: Checkpoint, threads: int | None) -> None:
        self._checkpoint, self._threads = checkpoint, threads
        self._met: set[Hashable] = set()

    def _is_new(self, tensor: TensorInfo) -> bool:
        if tensor.entry is None:
            storage: Hashable = tensor.name
        else:
            storage = (tensor.entry, *(piece.file for piece in tensor.pieces))
        known = storage in self._met
        self._met.add(storage)
        return not known

    def whole(self, names: list[str]) -> dict[str, Array]:
        load = self._checkpoint.load
        new = [name for name in names if self._is_new(self._checkpoint.tensors[name])]
        arrays = load(names=new, verify=True, threads=self._threads)
        rest = [name for name in names if name not in arrays]
        return arrays | load(names=rest, threads=self._threads)

    def part(self, name: str, index: tuple[slice, ...]) -> Array:
        read, tensor = self._checkpoint.read, self._checkpoint.tensors[name]
        if self._is_new(tensor):
            corners = [piece.offsets for piece in tensor.pieces if all(piece.shape)]
            for corner in corners or [(0,) * len(tensor.shape)]:
                read(name, index=corner, verify=True, threads=self._threads)
        return read(name, index=index, threads=self._threads)


def _batches(tensors: Sequence[TensorInfo]) -> Iterator[list[TensorInfo]]:
    """The tensors that would end in the same block, if they were laid end to end."""
    ends = zip(itertools.accumulate(tensor.numel for tensor in tensors), tensors, strict=True)
    for _, group in itertools.groupby(ends, lambda pair: pair[0] // BLOCK):
        yield [tensor for _, tensor in group]


def _slices(tensor: TensorInfo) -> Iterator[tuple[slice, ...]]:
    """Boxes of at most a block that tile the tensor, each as compact in the file as can be."""
    steps, room = list(tensor.shape), BLOCK
    for axis in sorted(range(len(steps)), key=lambda axis: (tensor.strides[axis], -axis)):
        steps[axis] = min(steps[axis], room)
        room //= steps[axis]
    spans = [
        [slice(start, start + step) for start in range(0, length, step)]
        for length, step in zip(tensor.shape, steps, strict=True)
    ]
    return itertools.product(*spans)
