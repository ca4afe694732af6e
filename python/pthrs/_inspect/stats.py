"""Summarizing the values of a checkpoint's tensors."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from .._base.dtypes import Array
from .._base.limits import Limits
from .._base.progress import ProgressOption
from .._checkpoint import opening
from .._read.options import read_options
from .._selection import Names, select_in_order
from .._table.info import TensorInfo
from . import blocks
from .opening import Subject, opened
from .results import StatsResult
from .summary import Summary

_Part: TypeAlias = Literal["real", "imag", "bits"] | None


def stats(
    source: Subject,
    *,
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

    `source` may be an open `Checkpoint`, which is left open. The keywords are those of `load`.
    """
    keywords, options = opening(locals()), read_options(threads=threads, progress=progress)
    with opened(keywords, source) as (checkpoint,):
        chosen = select_in_order(checkpoint.source, checkpoint._catalogue.rows, names, exclude)
        first = blocks.representatives([checkpoint], chosen)
        tensors = {name: checkpoint.tensors[name] for name in first}
        summaries = {name: {p: Summary() for p in _parts(tensors[name])} for name in first.values()}

        def visit(name: str, values: Array) -> None:
            for part, summary in summaries[name].items():
                summary.add(values.imag if part == "imag" else values.real)

        blocks.scan([checkpoint], list(summaries), visit, options)
    rows = (
        _row(tensor, part, summary)
        for name, tensor in tensors.items()
        for part, summary in summaries[first[name]].items()
    )
    return StatsResult(source=checkpoint.source, tensors=tuple(rows))


def _parts(tensor: TensorInfo) -> tuple[_Part, ...]:
    if tensor.dtype.startswith("complex"):
        return ("real", "imag")
    return ("bits",) if tensor.dtype.startswith(("bits", "float4")) else (None,)


def _row(tensor: TensorInfo, part: _Part, summary: Summary) -> StatsResult.Tensor:
    edges, counts = summary.histogram()
    return StatsResult.Tensor(
        name=tensor.name,
        part=part,
        shape=tensor.shape,
        dtype=tensor.dtype,
        min=summary.min,
        max=summary.max,
        mean=summary.mean,
        nan=summary.nan,
        inf=summary.inf,
        edges=edges,
        counts=counts,
        problem=tensor.problem,
    )
