"""`diff`: comparing two checkpoints."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from numbers import Real
from typing import Any, Literal, NamedTuple

from .._base.errors import UnsupportedError
from .._base.limits import Limits
from .._base.patterns import Names, select_in_order
from .._base.progress import ProgressOption
from .._catalogue import Catalogue
from .._checkpoint import AnySource, catalogue_of, opened
from .._read.options import OpenOptions, ReadOptions, flag, read_options
from .._table.info import TensorInfo
from .blocks import Block, first_of_ties, visit_blocks
from .difference import Difference
from .results import DiffResult
from .values import SavedValues, are_same, saved_values, with_unnamed_tensors


def diff(
    old: AnySource,
    new: AnySource,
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
    """Find the tensors and other values that were added, removed or changed, in bounded memory.

    NaN equals NaN, an infinity equals itself, and -0 equals 0. NaN or an infinity against anything
    else is beyond every tolerance. Integers are compared exactly, even with floats.

    The other keywords are those of `load`, and apply to both sources. `names` and `exclude` select
    among the other values too.

    Args:
        old: A source in any format. An open `Checkpoint` is left open, and so can have a `root`,
            `member` or `variant` of its own.
        new: Another.
        atol: An element differs if `abs(new - old) > atol + rtol * abs(old)`.
        rtol: The relative tolerance in that formula.
        ignore_dtype: Compare only shapes and values.
        values: Whether to compare, exactly, what was saved beside the tensors: the epoch, settings,
            objects, and tensors that `load` does not name. By default it does if both have such
            values and there is no `root` or `names`. `True` compares safetensors headers too. The
            values' names start at the top of the structure, whatever the root.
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
    rules = _Rules(
        atol=_tolerance("atol", atol),
        rtol=_tolerance("rtol", rtol),
        ignore_dtype=flag("ignore_dtype", ignore_dtype),
    )
    if values is not None:
        values = flag("values", values)

    with ExitStack() as stack:
        # Beside an open checkpoint, the keywords are for the other source.
        both_open = catalogue_of(old) is not None and catalogue_of(new) is not None
        catalogues = []
        for source in (old, new):
            takes_keywords = both_open or catalogue_of(source) is None
            keywords = open_options if takes_keywords else OpenOptions()
            catalogues.append(stack.enter_context(opened(source, keywords)))
        has_root = any(catalogue.root or catalogue.is_auto for catalogue in catalogues)
        if values is None and (has_root or names is not None):
            values = False
        old_side, new_side = _sides(catalogues[0], catalogues[1], values)
        result = _compare(old_side, new_side, names, exclude, rules, options)
        if result.same and values is not False:
            _refuse_further_saves(catalogues)
        return result


class _Rules(NamedTuple):
    """What counts as a change in a tensor."""

    atol: float
    rtol: float
    ignore_dtype: bool


class _Side(NamedTuple):
    """What is compared of one checkpoint, by name."""

    tensors: Catalogue
    values: Mapping[str, Any] = {}


def _tolerance(keyword: str, value: Any) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{keyword} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{keyword} must be a finite number from 0 up, not {value!r}")
    return float(value)


def _sides(old: Catalogue, new: Catalogue, values: bool | None) -> tuple[_Side, _Side]:
    """Return what to compare of each. If `values` is `None`, they count only if both have any."""
    tensors_only = _Side(old), _Side(new)
    if values is False:
        return tensors_only
    if values is None and "safetensors" in (old.table.format, new.table.format):
        return tensors_only
    old_values = saved_values(old, header=bool(values))
    if values is None and not old_values.by_name:
        return tensors_only
    new_values = saved_values(new, header=bool(values))
    if values is None and not new_values.by_name:
        return tensors_only
    return _whole_side(old, old_values), _whole_side(new, new_values)


def _whole_side(catalogue: Catalogue, values: SavedValues) -> _Side:
    if values.has_unnamed_tensors and not (catalogue.root or catalogue.is_auto):
        catalogue = with_unnamed_tensors(catalogue)
    return _Side(catalogue, values.by_name)


def _refuse_further_saves(catalogues: list[Catalogue]) -> None:
    """Raise if a file goes on after the save that was compared, so is not known to be the same."""
    for catalogue in catalogues:
        if catalogue.table.continues:
            raise UnsupportedError(
                f"{catalogue.label}: its first save is the same, but further saves follow that "
                "cannot be compared; pass values=False to compare only the first one's tensors"
            )


def _compare(
    old: _Side,
    new: _Side,
    names: Names | None,
    exclude: Names | None,
    rules: _Rules,
    options: ReadOptions,
) -> DiffResult:
    available = dict.fromkeys([*old.tensors, *new.tensors, *old.values, *new.values])
    chosen = select_in_order(old.tensors.label, available, names, exclude)
    before = {name: old.tensors[name] for name in chosen if name in old.tensors}
    after = {name: new.tensors[name] for name in chosen if name in new.tensors}
    common = [name for name in before if name in after]
    comparable = [name for name in common if before[name].shape == after[name].shape]
    differences = _differences([old.tensors, new.tensors], comparable, rules, options)

    changed = []
    for name in common:
        tensor = _changed_tensor(before[name], after[name], differences.get(name), rules)
        if tensor is not None:
            changed.append(tensor)
    gaps = [difference.largest for difference in differences.values()]
    return DiffResult(
        added=tuple(tensor for name, tensor in after.items() if name not in before),
        removed=tuple(tensor for name, tensor in before.items() if name not in after),
        changed=tuple(changed),
        unchanged=len(common) - len(changed),
        max_difference=math.nan if any(map(math.isnan, gaps)) else max(gaps, default=None),
        values=tuple(_changed_values(chosen, old.values, new.values)),
    )


def _differences(
    catalogues: list[Catalogue], names: list[str], rules: _Rules, options: ReadOptions
) -> dict[str, Difference]:
    """Compare the elements of these tensors. Those tied in both checkpoints are read once."""
    first_names = first_of_ties(catalogues, names)
    differences = {
        name: Difference(atol=rules.atol, rtol=rules.rtol) for name in first_names.values()
    }

    def visit(name: str, blocks: list[Block]) -> None:
        differences[name].add(old=blocks[0], new=blocks[1])

    visit_blocks(catalogues, list(differences), visit, options)
    return {name: differences[first_name] for name, first_name in first_names.items()}


def _changed_tensor(
    old: TensorInfo, new: TensorInfo, difference: Difference | None, rules: _Rules
) -> DiffResult.Tensor | None:
    """Return how a tensor has changed, or `None` if it has not."""
    if old.problem or new.problem:
        difference = None
    changes: list[Literal["shape", "dtype", "values"]] = []
    if old.shape != new.shape:
        changes.append("shape")
    if old.dtype != new.dtype and not rules.ignore_dtype:
        changes.append("dtype")
    only_one_has_values = bool(old.problem) != bool(new.problem)
    if only_one_has_values or (difference and difference.count):
        changes.append("values")
    if not changes:
        return None
    return DiffResult.Tensor(
        name=old.name,
        changes=tuple(changes),
        old=old,
        new=new,
        differing=difference.count if difference else None,
        max_difference=difference.largest if difference else None,
    )


def _changed_values(
    names: list[str], old: Mapping[str, Any], new: Mapping[str, Any]
) -> Iterator[DiffResult.Value]:
    for name in names:
        if name in old and name not in new:
            yield DiffResult.Value(name=name, change="removed", old=old[name], new=None)
        elif name in new and name not in old:
            yield DiffResult.Value(name=name, change="added", old=None, new=new[name])
        elif name in old and not are_same(old[name], new[name]):
            yield DiffResult.Value(name=name, change="changed", old=old[name], new=new[name])
