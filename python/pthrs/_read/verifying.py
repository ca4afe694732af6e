"""Checking a whole checkpoint, and keeping none of it."""

from __future__ import annotations

import numpy as np

from .._base.dtypes import CODES
from .._base.errors import CheckpointError, abridge, prefixed, quote
from .._base.progress import Progress
from .._model.columns import joined, of_views
from .._model.records import PerChannel, View
from .._model.table import Table
from .._model.vectors import firsts, spread, vector
from .context import Context
from .options import ReadOptions
from .planner import plan
from .reader import Reader


def verify(context: Context, options: ReadOptions, table: Table) -> None:
    """Check every tensor in the file, named or not, and raise one error that lists the faults."""
    budget, (tensors, slots, _) = context.output_budget(), table.columns()
    names = dict(zip(slots[::-1].tolist(), reversed(table.names()), strict=True))
    wholes, (sharded, number) = np.arange(len(tensors)), spread(tensors.piece_count)
    wholes[tensors.first_piece[sharded] + number] = sharded

    def fault(slot: int, error: CheckpointError) -> CheckpointError:
        name = quote(names.get(wholes[slot], "<unnamed>")) if slot >= 0 else None
        return prefixed(f"tensor {name}" if name else "the archive", error)

    faults: dict[int, CheckpointError] = {}
    views: list[tuple[int, View]] = []
    for slot in np.flatnonzero(tensors.special).tolist():
        try:
            tensor = tensors.tensor(slot)
            if tensor.problem and tensor.problem.kind != "valueless":
                raise tensor.problem.error()
        except CheckpointError as error:
            faults.setdefault(wholes[slot], fault(slot, error))
            continue
        channels = tensor.quantization[:2] if isinstance(tensor.quantization, PerChannel) else ()
        views += [(slot, view) for view in (tensor.view, *channels) if view]

    plain, more = (
        np.flatnonzero(tensors.special + tensors.piece_count == 0),
        vector(s for s, _ in views),
    )
    others, listed = of_views([view for _, view in views]), table.records()
    others.labels, others.file[:] = tensors.labels, tensors.file[more]
    records = joined([tensors.take(plain).compacted(), others.compacted(), listed])
    owners = np.concatenate([plain, more, np.full(len(listed), -1)])
    # Each record is asked for once, as a tensor of no elements.
    records.record[:] = firsts(records.source, records.start, records.end, records.crc)
    records.dtype[:], records.ndim[:], records.shape[0] = CODES["uint8"], 1, 0
    once = np.flatnonzero(records.record == np.arange(len(records)))
    work = plan(context.backend, budget, options._replace(verify=True), records, once)
    reader, total = Reader(context.backend, work, options.threads), sum(records.size[once].tolist())
    with Progress(options.progress, total, "Verifying") as progress:
        reader.run(0, len(once), progress, total)
    found = [
        *faults.values(),
        *(fault(owners[once[at]], e) for at, e in sorted(reader.faults.items())),
    ]
    if found:
        raise type(found[0])(abridge(list(map(str, found)), "; "))
