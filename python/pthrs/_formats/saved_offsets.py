"""safetensors shards whose headers say where each piece lies, as torch.distributed writes them."""

import re
from collections import defaultdict
from collections.abc import Mapping

from .._base.errors import FAULTS, CorruptCheckpointError, Within, listing, prefixed, quote, warn
from .._base.json_text import parse_object, sizes
from .._table.records import Problem, Shape, StoredPiece, Tensor, broken
from .._table.table import SHARDING_INFO, Table, of_objects
from .shards import Shards, assembled, inherit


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
    found: defaultdict[str, list[StoredPiece]] = defaultdict(list)
    for file, table in tables.items():
        with Within(f"file {quote(file)}"):
            offsets, rank = offsets_in(table) or {}, rank_of(file)
        shards.steps.spend(table.length)
        for name, tensor in table.rows():
            shards.names.spend(name not in found)
            corner = offsets.get(name, (0,) * len(tensor.shape))
            found[name].append(StoredPiece(corner, tensor.shape, file, rank, tensor))

    ranks = {rank for rank in map(rank_of, tables) if rank is not None}
    absent = next((rank for rank in range(len(ranks)) if rank not in ranks), None)
    if absent is not None:
        warn(
            f"{shards.context.label}: no file's name starts with 'shard-{absent + 1:05}'; "
            f"whatever rank {absent} saved is missing"
        )
    rows = {}
    for name, saved in found.items():
        try:
            rows[name] = _tensor(name, saved)
        except FAULTS as error:
            rows[name] = broken(name, Problem.of(error))
    return inherit(of_objects("safetensors", rows), list(tables.values()))


def _tensor(name: str, pieces: list[StoredPiece]) -> Tensor:
    first, dtype = pieces[0], pieces[0].resolve().dtype
    for piece in pieces:
        if problem := piece.resolve().problem:
            raise prefixed(f"file {quote(piece.file)}", problem.error())
        if len(piece.offsets) != len(piece.shape):
            raise CorruptCheckpointError(f"its offsets in {quote(piece.file)} do not fit its shape")
        if (piece.resolve().dtype, len(piece.shape)) != (dtype, len(first.shape)):
            files = listing([first.file, piece.file])
            raise CorruptCheckpointError(f"its pieces in {files} differ in dtype or number of axes")
    # No file declares the shape, so it is as far as the pieces reach.
    ends = (max(p.offsets[at] + p.shape[at] for p in pieces) for at in range(len(first.shape)))
    return assembled(name, dtype, tuple(ends), pieces)
