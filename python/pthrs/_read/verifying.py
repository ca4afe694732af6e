"""Checking a whole checkpoint, and keeping none of it."""

import numpy as np

from .._base.dtypes import CODES, Array
from .._base.errors import CheckpointError, abridge, prefixed, quote
from .._base.progress import Progress
from .._table.columns import Tensors, joined
from .._table.records import PerChannel, Tensor, View
from .._table.table import Table
from .._table.vectors import spread, vector
from .context import Context
from .options import ReadOptions
from .planner import Outputs, plan_outputs
from .reader import Reader

#: In place of a slot, for a record that the archive lists.
_ARCHIVE = -1


def verify(context: Context, options: ReadOptions, table: Table) -> None:
    """Check every tensor in the file, named or not, and raise one error that lists the faults."""
    saved, named_slots, _ = table.columns()
    whole_of = _wholes(saved)
    tensors = saved.parsed(options.concurrent)

    problems: dict[int, CheckpointError] = {}
    views: list[View] = []
    view_slots: list[int] = []
    for slot in np.flatnonzero(tensors.special).tolist():
        try:
            found = _stored_views(tensors.tensor(slot))
        except CheckpointError as error:
            problems.setdefault(int(whole_of[slot]), error)
            continue
        views += found
        view_slots += [slot] * len(found)

    plain = np.flatnonzero((tensors.special == 0) & (tensors.piece_count == 0))
    listed = table.records()
    viewed = tensors.viewing(vector(view_slots), views)
    records = joined([tensors.take(plain).compacted(), viewed, listed])
    owners = [*whole_of[plain].tolist(), *whole_of[view_slots].tolist(), *[_ARCHIVE] * len(listed)]
    damage = _check_records(context, options, records)
    faults = [*problems.items(), *((owners[at], error) for at, error in damage)]
    if not faults:
        return

    # In reverse, so that the first of a tensor's names is the one that stays.
    names = dict(zip(named_slots[::-1].tolist(), reversed(table.names()), strict=True))
    messages = []
    for slot, fault in faults:
        name = quote(names.get(slot, "<unnamed>"))
        messages.append(
            str(prefixed("the archive" if slot == _ARCHIVE else f"tensor {name}", fault))
        )
    _, first_fault = faults[0]
    raise type(first_fault)(abridge(messages, "; "))


def _wholes(tensors: Tensors) -> Array:
    """Return for each piece the slot of its whole, and for any other tensor its own."""
    wholes = np.arange(len(tensors))
    sharded, number = spread(tensors.piece_count)
    wholes[tensors.first_piece[sharded] + number] = sharded
    return wholes


def _stored_views(tensor: Tensor) -> list[View]:
    """Return the views that a tensor's values come from, or raise its problem."""
    if tensor.problem and tensor.problem.kind != "valueless":
        raise tensor.problem.error()
    views = [tensor.view] if tensor.view else []
    if isinstance(tensor.quantization, PerChannel):
        views += [tensor.quantization.scales, tensor.quantization.zero_points]
    return views


def _check_records(
    context: Context, options: ReadOptions, records: Tensors
) -> list[tuple[int, CheckpointError]]:
    """Check each record once, changing the columns. Return the slots that failed, with why."""
    records.renumber()
    first_uses = np.flatnonzero(records.record == np.arange(len(records)))
    # A tensor of no elements has its record checked and nothing copied.
    records.dtype[:] = CODES["uint8"]
    records.ndim[:] = 1
    records.shape[0] = 0
    outputs = Outputs(records, first_uses, records.dtype[first_uses])
    work = plan_outputs(context, options._replace(verify=True), outputs)
    reader = Reader(context.backend, work, options.threads)
    total = sum(records.size[first_uses].tolist())
    with Progress(options.progress, total, "Verifying") as progress:
        reader.run(0, len(first_uses), progress, total)
    return [(int(first_uses[at]), error) for at, error in sorted(reader.faults.items())]
