"""`stats`: summarizing the values of checkpoints' tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

from .._base.limits import Limits
from .._base.patterns import Names, select_in_order
from .._base.progress import ProgressOption
from .._catalogue import Catalogue
from .._checkpoint import AnySource, opened
from .._read.options import OpenOptions, ReadOptions, flag, read_options
from .._table.info import TensorInfo
from . import flatten_sources
from .blocks import Block, first_of_ties, visit_blocks
from .results import StatsResult
from .summary import Summary

_Part: TypeAlias = Literal["real", "imag", "bits"] | None


def stats(
    source: AnySource | Iterable[AnySource],
    *other_sources: AnySource | Iterable[AnySource],
    only_nonfinite: bool = False,
    names: Names | None = None,
    exclude: Names | None = None,
    root: str | None = None,
    member: str | None = None,
    variant: str | None = None,
    limits: Limits | None = None,
    backend: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> StatsResult:
    """Count each tensor's NaNs and infinities, and summarize its other values, in bounded memory.

    The other keywords are those of `load`.

    Args:
        source: As for `load`, or a list of those.
        *other_sources: More of them. They are read one after another, each with the same keywords.
        only_nonfinite: List only the tensors that hold a NaN or an infinity.
    """
    open_options = OpenOptions(
        root=root,
        member=member,
        variant=variant,
        limits=limits,
        backend=backend,
        storage_options=storage_options,
    )
    options = read_options(threads=threads, progress=progress)
    only_nonfinite = flag("only_nonfinite", only_nonfinite)
    # Each source goes through these again.
    names = list(names) if isinstance(names, Iterator) else names
    exclude = list(exclude) if isinstance(exclude, Iterator) else exclude

    labels = []
    rows: list[StatsResult.Tensor] = []
    for each_source in flatten_sources([source, *other_sources], caller="stats"):
        with opened(each_source, open_options) as catalogue:
            labels.append(catalogue.label)
            chosen = select_in_order(catalogue.label, catalogue.rows, names, exclude)
            rows += _summarize(catalogue, chosen, options)
    if only_nonfinite:
        rows = [row for row in rows if row.nan or row.inf]
    return StatsResult(source=", ".join(labels), tensors=tuple(rows))


def _summarize(
    catalogue: Catalogue, names: list[str], options: ReadOptions
) -> list[StatsResult.Tensor]:
    """Return a row for each part of each of these tensors. Tied ones are read once."""
    tensors = {name: catalogue[name] for name in names}
    first_names = first_of_ties([catalogue], names)
    summaries = {
        name: {part: Summary() for part in _parts_of(tensors[name])}
        for name in first_names.values()
    }

    def visit(name: str, blocks: list[Block]) -> None:
        (block,) = blocks
        for part, summary in summaries[name].items():
            is_complex = part in ("real", "imag")
            summary.add(Block(getattr(block.array, str(part))) if is_complex else block)

    visit_blocks([catalogue], list(summaries), visit, options)
    return [
        _row(catalogue.label, tensor, part, summary)
        for name, tensor in tensors.items()
        for part, summary in summaries[first_names[name]].items()
    ]


def _parts_of(tensor: TensorInfo) -> tuple[_Part, ...]:
    if tensor.dtype.startswith("complex"):
        return ("real", "imag")
    if tensor.dtype.startswith(("bits", "float4")):
        return ("bits",)
    return (None,)


def _row(source: str, tensor: TensorInfo, part: _Part, summary: Summary) -> StatsResult.Tensor:
    histogram = summary.histogram()
    return StatsResult.Tensor(
        source=source,
        name=tensor.name,
        part=part,
        shape=tensor.shape,
        dtype=tensor.dtype,
        min=summary.min,
        max=summary.max,
        mean=summary.mean,
        std=summary.std,
        nan=summary.nan,
        inf=summary.inf,
        edges=histogram.edges,
        counts=histogram.counts,
        problem=tensor.problem,
    )
