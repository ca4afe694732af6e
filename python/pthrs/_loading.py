"""The work behind a checkpoint's reading methods."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from ._base.dtypes import DTYPES, Array
from ._base.errors import CheckpointError, UnsupportedError, Within, abridge, prefixed, quote, warn
from ._base.limits import Budget
from ._base.progress import Progress
from ._catalogue import Catalogue
from ._io.sources import Source
from ._model.info import describe
from ._model.records import PerChannel, Record, Tensor
from ._model.slices import Index
from ._model.table import SHARDING_INFO, Batch
from ._read.buffers import Buffer
from ._read.context import Context
from ._read.options import ReadOptions
from ._read.reader import Item, Reader, Request

#: Turns an array and the dtype that it holds into what the caller gets. The item, which only a
#: batch's arrays lack, has the rest of a result that stays quantized.
Wrap = Callable[[Array, str, Item | None], Any]


def warn_of_file(context: Context, catalogue: Catalogue, *, tensors_expected: bool = True) -> None:
    """Say what is odd about the file as a whole."""
    label, table = context.label, catalogue.table
    if table.skip_data:
        warn(f"{label}: it was saved under skip_data, so its tensors hold zeros, not their values")
    if table.continues:
        warn(f"{label}: further saves follow in the same file; only the first was read")
    if SHARDING_INFO in table.metadata:
        warn(f"{label}: it is one rank's shard, so may hold only parts of tensors; open its folder")
    if tensors_expected and not len(table):
        warn(f"{label}: it holds no tensors; pthrs.load_object gives what it does hold")


def _batch(reader: Reader, catalogue: Catalogue, rows: list[int] | None) -> Batch | None:
    """The backend's shortcut, for the dtypes whose results NumPy has."""
    if reader.options.mmap and reader.options.copy_on_write:
        return None
    targets = {
        name: target
        for name, dtype in DTYPES.items()
        if dtype.kind != "quantized" and DTYPES[target := reader.target(name)].carrier == target
    }
    return catalogue.table.batch(rows, targets)


def load(
    reader: Reader,
    catalogue: Catalogue,
    names: list[str] | None,
    index: Mapping[str, Index],
    out: Mapping[str, Buffer],
    wrap: Wrap | None,
) -> list[Any]:
    """The tensors with these names, or all, in order. `None` stands for each one left out."""
    table = catalogue.table
    rows = None if names is None else [catalogue.rows[name] for name in names]
    names = table.names() if names is None else names
    batch = None if index or out else _batch(reader, catalogue, rows)
    rest: Sequence[int] = batch.rest if batch else range(len(names))
    items = reader.plan(
        Request(
            name, table.tensor(at if rows is None else rows[at]), index.get(name), out.get(name)
        )
        for at in rest
        for name in [names[at]]
    )
    total = sum(item.nbytes for item in items)
    if batch:
        reader.charge(batch.nbytes + batch.inflated)
        total += batch.nbytes

    with Progress(reader.options.progress, total, "Loading") as progress:
        results = (
            _run_batch(reader, batch, items, names, progress) if batch else [None] * len(names)
        )
        if wrap:
            # A batch takes no tied weights, so each of its arrays appears once.
            results = [a if a is None else wrap(a, a.dtype.name, None) for a in results]
        for item, array in zip(items, reader.run(items, progress), strict=True):
            result = _result(reader, item, array, wrap)
            for key in item.keys:
                results[rest[key]] = result
    return results


def _result(reader: Reader, item: Item, array: Array | None, wrap: Wrap | None) -> Any:
    """What the caller gets for an item, or `None` if it is skipped."""
    if wrap is None or array is None or item.out is not None:
        return array
    try:
        return wrap(array, item.target, item)
    except UnsupportedError as error:
        for name in item.names:
            reader.fail(name, error)
        return None


def _run_batch(
    reader: Reader, batch: Batch, others: list[Item], names: list[str], progress: Progress
) -> list[Any]:
    source, options = batch.source, reader.options
    mapping = (
        source.map(reader.context.backend.map_file, 0, source.size, False) if options.mmap else None
    )
    tuning = source.tuning(options.threads, batch.nbytes)
    tuning = tuning._replace(progress=progress.partial(batch.nbytes))
    arrays, failures = batch.run(options.verify, mapping, tuning)
    source.check_unchanged()
    for at, error in sorted(failures, key=lambda failure: failure[0]):
        if not options.skip:
            # The first tensor's fault is the one raised, whether or not it is in the batch.
            reader.run([item for item in others if batch.rest[item.keys[0]] < at])
        reader.fail(names[at], error)
    progress.advance(batch.nbytes)
    return arrays


def stream(
    reader: Reader, requests: list[Request], names: list[str], wrap: Wrap | None
) -> Iterator[tuple[str, Any]]:
    """Plan now, so that a bad call fails now, and give the pairs as they are asked for."""
    from ._read.streaming import in_file_order, read_ahead

    items = in_file_order(reader.plan(requests))

    def pairs() -> Iterator[tuple[str, Any]]:
        total = sum(item.nbytes for item in items)
        with (
            Within(reader.context.label),
            Progress(reader.options.progress, total, "Loading") as progress,
            closing(read_ahead(reader, items)) as arrays,
        ):
            for item, array in arrays:
                progress.advance(item.nbytes)
                result = _result(reader, item, array, wrap)
                for key in () if result is None else item.keys:
                    yield names[key], result
                del array, result
        reader.warn()

    reader.warn(skipped=False)
    return pairs()


def structure(context: Context, catalogue: Catalogue, options: ReadOptions | None) -> Any:
    """The saved object: with arrays, or given no options, with descriptions."""
    from ._formats.ragged import Splitter
    from ._structure.builder import Builder, tensors_in

    graph, splitter = catalogue.table.graph(), Splitter(context)
    names = {catalogue.tensor(name).identity: name for name in reversed(catalogue.rows)}
    found = {t.identity: splitter.split(t) if t.ragged else t for t in tensors_in(graph)}
    tensors = [
        t for parts in found.values() for t in (parts if isinstance(parts, list) else [parts])
    ]

    values: dict[Hashable, Any] = {}
    if options is not None:
        reader = Reader(context, options)
        items = reader.plan(Request(names.get(t.identity, "<unnamed>"), t) for t in tensors)
        with Progress(options.progress, sum(item.nbytes for item in items), "Loading") as progress:
            for item, array in zip(items, reader.run(items, progress), strict=True):
                if array is not None:
                    values.update((tensors[key].identity, array) for key in item.keys)
        reader.warn()
    for tensor in tensors:
        if tensor.identity not in values:
            name = names.get(tensor.identity)
            values[tensor.identity] = describe("", tensor) if name is None else catalogue[name]
    for identity, parts in found.items():
        if isinstance(parts, list):
            values[identity] = [values[part.identity] for part in parts]

    steps = Budget("max_objects", context.limits.max_objects, "hashing the structure's keys")
    return Builder(lambda t: values[t.identity], steps, context.output_budget()).build(graph)


def _stored_records(tensor: Tensor) -> Iterator[tuple[Record, str | None]]:
    """The records that hold a tensor, each with its shard. Raises its problem, or a piece's."""
    pieces: list[tuple[Tensor, str | None]] = [(p.resolve(), p.file) for p in tensor.pieces]
    for stored, file in pieces or [(tensor, None)]:
        if stored.problem and stored.problem.kind != "valueless":
            raise stored.problem.error()
        if stored.view:
            yield stored.view.record, file
        if isinstance(scheme := stored.quantization, PerChannel):
            yield from ((scheme.scales.record, file), (scheme.zero_points.record, file))


def verify(reader: Reader, catalogue: Catalogue) -> None:
    """Check every tensor in the file, named or not, and raise one error that lists the faults."""
    from ._structure.builder import tensors_in

    table = catalogue.table
    named = {tensor.identity: (name, tensor) for name, tensor in reversed(table.rows())}
    unnamed = [("<unnamed>", t) for t in tensors_in(table.graph()) if t.identity not in named]
    faults: list[CheckpointError] = []
    owners: dict[Record, str] = {}
    for name, tensor in [*reversed(named.values()), *unnamed]:
        try:
            for record, file in _stored_records(tensor):
                shard = f": file {quote(file)}" if file else ""
                owners.setdefault(record, f"tensor {quote(name)}{shard}")
        except CheckpointError as error:
            faults.append(prefixed(f"tensor {quote(name)}", error))
    for record in table.records():
        owners.setdefault(record, "the archive")

    by_source: defaultdict[Source, list[Record]] = defaultdict(list)
    for record in owners:
        by_source[record.source].append(record)
    reader.charge(sum(record.size for record in owners if record.size != record.packed))
    with Progress(reader.options.progress, sum(r.size for r in owners), "Verifying") as progress:
        for source, records in by_source.items():
            failed = reader.execute(source, [], records, progress, sum(r.size for r in records))
            faults += [prefixed(owners[record], error) for record, error in failed]
    if faults:
        raise type(faults[0])(abridge([str(fault) for fault in faults], "; "))
