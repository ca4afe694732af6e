"""Comparing two checkpoints."""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, Literal

from .._base.limits import Limits
from .._base.progress import ProgressOption
from .._checkpoint import opening
from .._read.options import flag, read_options
from .._selection import Names, select_in_order
from .._table.info import TensorInfo
from . import blocks
from .difference import Difference
from .opening import Subject, opened
from .results import DiffResult
from .values import same, saved_values


def diff(
    old: Subject,
    new: Subject,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    ignore_dtype: bool = False,
    values: bool | None = None,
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
) -> DiffResult:
    """Find the tensors that were added, removed or changed, in bounded memory.

    Args:
        old, new: Sources in any formats. Either may be an open `Checkpoint`, which is left open,
            and so can have a `root`, `member` or `variant` of its own.
        atol, rtol: An element differs if `|new - old| > atol + rtol * |old|`. NaN equals NaN.
        ignore_dtype: Compare only shapes and values.
        values: Whether to compare, exactly, what was saved beside the tensors: the epoch, settings
            and objects. By default it does if both have such values and there is no `root` or
            `names`. `True` compares safetensors headers too. The values' names start at the top
            of the structure, whatever the root.
        names, exclude: As for `load`, among the tensors and the values of both.
        root, member, variant, limits, backend, storage_options, threads, progress: As for `load`.
    """
    keywords, options = opening(locals()), read_options(threads=threads, progress=progress)
    tolerances = _tolerance("atol", atol), _tolerance("rtol", rtol)
    ignore_dtype = flag("ignore_dtype", ignore_dtype)
    values = None if values is None else flag("values", values)
    with opened(keywords, old, new) as sides:
        if values is None and (root or names is not None or any(side.root for side in sides)):
            values = False
        saved = [{} if values is False else saved_values(side, bool(values)) for side in sides]
        if values is None and not all(saved):
            saved = [{}, {}]
        before, after = (side.tensors for side in sides)
        available = dict.fromkeys([*before, *after, *saved[0], *saved[1]])
        chosen = select_in_order(sides[0].source, available, names, exclude)
        common = {n: (before[n], after[n]) for n in chosen if n in before and n in after}
        comparable = [name for name, (a, b) in common.items() if a.shape == b.shape]
        first = blocks.representatives(sides, comparable)
        found = {name: Difference(*tolerances) for name in first.values()}
        blocks.scan(sides, list(found), lambda name, a, b: found[name].add(a, b), options)
        added = tuple(after[name] for name in chosen if name in after and name not in before)
        removed = tuple(before[name] for name in chosen if name in before and name not in after)

    compared = (
        _compared(a, b, found[first[name]] if name in first else None, ignore_dtype)
        for name, (a, b) in common.items()
    )
    changed = tuple(tensor for tensor in compared if tensor.changes)
    gaps = [difference.largest for difference in found.values()]
    return DiffResult(
        added=added,
        removed=removed,
        changed=changed,
        unchanged=len(common) - len(changed),
        max_difference=math.nan if any(map(math.isnan, gaps)) else max(gaps, default=None),
        values=tuple(_differing(chosen, *saved)),
    )


def _tolerance(name: str, value: Any) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number from 0 up, not {value!r}")
    return float(value)


def _compared(
    old: TensorInfo, new: TensorInfo, difference: Difference | None, ignore_dtype: bool
) -> DiffResult.Tensor:
    difference = None if old.problem or new.problem else difference
    aspects: dict[Literal["shape", "dtype", "values"], object] = {
        "shape": old.shape != new.shape,
        "dtype": old.dtype != new.dtype and not ignore_dtype,
        "values": difference.count if difference else bool(old.problem) != bool(new.problem),
    }
    return DiffResult.Tensor(
        name=old.name,
        changes=tuple(aspect for aspect, differs in aspects.items() if differs),
        old=old,
        new=new,
        differing=difference.count if difference else None,
        max_difference=difference.largest if difference else None,
    )


def _differing(
    names: list[str], old: dict[str, Any], new: dict[str, Any]
) -> Iterator[DiffResult.Value]:
    for name in names:
        if name in old and name not in new:
            yield DiffResult.Value(name=name, change="removed", old=old[name], new=None)
        elif name in new and name not in old:
            yield DiffResult.Value(name=name, change="added", old=None, new=new[name])
        elif name in old and not same(old[name], new[name]):
            yield DiffResult.Value(name=name, change="changed", old=old[name], new=new[name])
