"""safetensors shards whose headers say where each piece lies, as torch.distributed writes them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from .._base.errors import (
    FAULTS,
    CorruptCheckpointError,
    Within,
    listing,
    prefixed,
    quote,
    warn,
)
from .._base.json_text import parse_object, sizes
from .._model.records import Problem, Shape, StoredPiece, Tensor, broken
from .._model.table import SHARDING_INFO, Table, of_objects
from .shards import Shards, assembled, inherit


class _Saved(NamedTuple):
    file: str
    offsets: Shape
    tensor: Tensor

    def piece(self) -> StoredPiece:
        rank = rank_of(self.file)
        return StoredPiece(self.offsets, self.tensor.shape, self.file, rank, self.tensor)


def rank_of(file: str) -> int | None:
    """The rank that wrote a shard, if its name tells."""
    match = re.fullmatch(r"shard-0*([1-9][0-9]{0,8})-.*\.safetensors", file)
    return int(match[1]) - 1 if match else None


def offsets_in(table: Table) -> dict[str, Shape] | None:
    """Where each of a file's tensors starts, if its header says."""
    if SHARDING_INFO not in table.metadata:
        return None
    info = parse_object(table.metadata[SHARDING_INFO], SHARDING_INFO)
    return {
        name: sizes(
            fields.get("saved_offsets") if isinstance(fields := info.get(name), dict) else None,
            f"the saved_offsets of tensor {quote(name)}",
        )
        for name in table.names()
    }


def parse(shards: Shards, tables: Mapping[str, Table]) -> Table:
    """The tensors that these files' pieces make up."""
    found: defaultdict[str, list[_Saved]] = defaultdict(list)
    for file, table in tables.items():
        with Within(f"file {quote(file)}"):
            offsets = offsets_in(table) or {}
        shards.steps.spend(table.length)
        for name, tensor in table.rows():
            shards.names.spend(name not in found)
            found[name].append(_Saved(file, offsets.get(name, (0,) * len(tensor.shape)), tensor))

    ranks = {rank for rank in map(rank_of, tables) if rank is not None}
    absent = next((rank for rank in range(len(ranks)) if rank not in ranks), None)
    if absent is not None:
        warn(
            f"{shards.context.label}: no file's name starts with 'shard-{absent + 1:05}'; "
            f"whatever rank {absent} saved is missing"
        )
    rows = []
    for name, saved in found.items():
        try:
            rows.append((name, _tensor(name, saved)))
        except FAULTS as error:
            rows.append((name, broken(name, Problem.of(error))))
    return inherit(of_objects("safetensors", dict(rows)), list(tables.values()))


def _tensor(name: str, saved: list[_Saved]) -> Tensor:
    first = saved[0]
    for file, offsets, tensor in saved:
        if tensor.problem:
            raise prefixed(f"file {quote(file)}", tensor.problem.error())
        if len(offsets) != len(tensor.shape):
            raise CorruptCheckpointError(f"its offsets in {quote(file)} do not fit its shape")
        if (tensor.dtype, len(offsets)) != (first.tensor.dtype, len(first.offsets)):
            raise CorruptCheckpointError(
                f"its pieces in {listing([first.file, file])} differ in dtype or number of axes"
            )
    # No file declares the shape, so it is as far as the pieces reach.
    shape = tuple(
        max(part.offsets[axis] + part.tensor.shape[axis] for part in saved)
        for axis in range(len(first.offsets))
    )
    return assembled(name, first.tensor.dtype, shape, map(_Saved.piece, saved))
