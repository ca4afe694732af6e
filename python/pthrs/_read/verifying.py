"""Checking a whole checkpoint, and keeping none of it."""

import numpy as np

from .._base.dtypes import CODES
from .._base.errors import CheckpointError, abridge, prefixed, quote
from .._base.progress import Progress
from .._table.columns import joined
from .._table.records import PerChannel, View
from .._table.table import Table
from .._table.vectors import spread, vector
from .context import Context
from .options import ReadOptions
from .planner import plan
from .reader import Reader


def verify(context: Context, options: ReadOptions, table: Table) -> None:
    """Check every tensor in the file, named or not, and raise one error that lists the faults."""
    tensors, slots, _ = table.columns()
    names = dict(zip(slots[::-1].tolist(), reversed(table.names()), strict=True))
    wholes, (sharded, number) = np.arange(len(tensors)), spread(tensors.piece_count)
    wholes[tensors.first_piece[sharded] + number] = sharded

    def fault(slot: int, error: CheckpointError) -> CheckpointError:
        name = quote(names.get(wholes[slot], "<unnamed>")) if slot >= 0 else None
        return prefixed(f"tensor {name}" if name else "the archive", error)

    faults: dict[int, CheckpointError] = {}
    views: list[View] = []
    origins: list[int] = []
    if options.side_by_side:
        tensors.prepare(np.flatnonzero(tensors.special))
    for slot in np.flatnonzero(tensors.special).tolist():
        try:
            tensor = tensors.tensor(slot)
            if tensor.problem and tensor.problem.kind != "valueless":
                raise tensor.problem.error()
        except CheckpointError as error:
            faults.setdefault(wholes[slot], fault(slot, error))
            continue
        channels = tensor.quantization[:2] if isinstance(tensor.quantization, PerChannel) else ()
        views += filter(None, (tensor.view, *channels))
        origins += [slot] * (len(views) - len(origins))

    plain, listed = np.flatnonzero(tensors.special + tensors.piece_count == 0), table.records()
    others = tensors.viewing(vector(origins), views)
    records = joined([tensors.take(plain).compacted(), others, listed])
    records.renumber()
    owners = [*plain.tolist(), *origins, *[-1] * len(listed)]
    # Each record is asked for once, as a tensor of no elements.
    records.dtype[:], records.ndim[:], records.shape[0] = CODES["uint8"], 1, 0
    once = np.flatnonzero(records.record == np.arange(len(records)))
    work = plan(context, options._replace(verify=True), records, once)
    reader, total = Reader(context.backend, work, options.threads), sum(records.size[once].tolist())
    with Progress(options.progress, total, "Verifying") as progress:
        reader.run(0, len(once), progress, total)
    damage = [fault(owners[once[at]], error) for at, error in sorted(reader.faults.items())]
    if found := [*faults.values(), *damage]:
        raise type(found[0])(abridge(list(map(str, found)), "; "))
