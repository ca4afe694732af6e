"""The storages to write: those of the source, less what no view covers, in their new dtypes."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from .._base.dtypes import DTYPES
from .._graph.nodes import Call
from .._table.records import Shape, View, reach, row_major
from .sites import Site
from .torch_zip import saved_storage

# Fewer unused bytes than this between a view's elements are not worth a change of its strides.
_LEAST_HOLES = 4096


class Use(NamedTuple):
    """A site that needs a storage, and the dtype that it is to have."""

    site: Site
    dtype: str

    def view(self) -> View | None:
        """Its stored elements, or `None` if the planner has to join or compute them."""
        tensor = self.site.tensor
        if self.site.kind != "bare" or tensor.view is None:
            return tensor.view
        altered = tensor.conjugate or tensor.negative or tensor.quantization
        return None if altered or tensor.dtype != tensor.view.dtype else tensor.view


class Run(NamedTuple):
    """Elements that follow the last run's in the file: a view's, or else the whole tensor's."""

    view: View | None
    dtype: str
    uses: list[Use]


class Placement(NamedTuple):
    storage: Call
    offset: int
    strides: Shape


class Storages:
    """Views that shared a storage still do, unless their dtypes now differ.

    Attributes:
        sizes: Each storage's bytes.
        runs: What fills them all, in turn.
        placements: For the id of each site's node.
    """

    def __init__(self, uses: Sequence[Use], ties: Sequence[int]) -> None:
        """`ties` is equal for the uses that are the same elements."""
        self.sizes: list[int] = []
        self.runs: list[Run] = []
        self.placements: dict[int, Placement] = {}
        groups: dict[Hashable, list[Use]] = {}
        for use, tie in zip(uses, ties, strict=True):
            groups.setdefault(_group(use) or (tie, use.dtype), []).append(use)
        for group in groups.values():
            self._add(group)

    def _add(self, group: list[Use]) -> None:
        # Only dtypes that have no class of storage can differ within one, and then it is bytes.
        mixed = any(use.dtype != group[0].dtype for use in group)
        size, places = 0, list[tuple[Use, int, Shape]]()
        for run, starts in _runs(group, mixed):
            shape = run.view.shape if run.view else run.uses[0].site.tensor.shape
            for use, (start, strides) in zip(run.uses, starts, strict=True):
                places.append((use, size + start, strides))
            size += math.prod(shape) * DTYPES[run.dtype].width
            self.runs.append(run)
        dtype = None if mixed else group[0].dtype
        storage = saved_storage(dtype, len(self.sizes), size, _device(group[0].site))
        self.sizes.append(size)
        for use, start, strides in places:
            offset = start // DTYPES[use.dtype].width
            self.placements[id(use.site.node)] = Placement(storage, offset, strides)


def _device(site: Site) -> str:
    """A tensor that was no call of torch's, as one that ranks saved in pieces, is on the CPU."""
    return site.tensor.device if site.kind != "bare" or type(site.node) is Call else "cpu"


def _group(use: Use) -> Hashable:
    """Equal for the uses that can have one storage."""
    if (view := use.view()) is None:
        return None
    site, width = use.site, DTYPES[view.dtype].width
    kept, phase = use.dtype == site.tensor.dtype, view.offset % width
    untyped = use.dtype == "uint8" or DTYPES[use.dtype].storage is None
    as_bytes = kept and untyped and not (view.big_endian or phase)
    # A storage that is a window on another has to be all of its own.
    is_window = site.kind == "storage" and view.extent() != view.record.size
    dtypes = None if as_bytes else (site.tensor.dtype, use.dtype, phase)
    return view.record, dtypes, _device(site), is_window and (view.offset, view.shape)


def _runs(group: list[Use], mixed: bool) -> Iterator[tuple[Run, list[tuple[int, Shape]]]]:
    """A storage's runs, each with its uses' strides and their starts in it, in written bytes."""
    if (first := group[0].view()) is None:
        starts = [(0, row_major(use.site.tensor.shape)) for use in group]
        yield Run(None, group[0].dtype, group), starts
        return
    old, new = ("uint8", "uint8") if mixed else (first.dtype, group[0].dtype)
    before, after = DTYPES[old].width, DTYPES[new].width
    alignment = max(DTYPES[use.dtype].width for use in group) if mixed else 1
    for low, high, cluster in _clusters(group, alignment):
        uses = [use for use, _ in cluster]
        if not mixed and (packed := _packed(cluster)):
            yield Run(packed[0], new, uses), [(0, packed[1])] * len(uses)
            continue
        span = View(first.record, old, low, ((high - low) // before,), (1,), first.big_endian)
        starts = [
            ((v.offset - low) // before * after * all(v.shape), v.strides) for _, v in cluster
        ]
        yield Run(span, new, uses), starts


def _clusters(group: list[Use], alignment: int) -> list[tuple[int, int, list[tuple[Use, View]]]]:
    """The ranges of a record's bytes that views which overlap cover, each with those views."""
    found: list[tuple[int, int, list[tuple[Use, View]]]] = []
    views = [(use, view) for use in group if (view := use.view())]
    for use, view in sorted(views, key=lambda pair: pair[1].offset):
        low, high = view.offset - view.offset % alignment, view.offset + view.extent()
        high = min(high + -high % alignment, view.record.size)
        if found and low < found[-1][1]:
            found[-1] = found[-1][0], max(high, found[-1][1]), found[-1][2]
        else:
            found.append((low, high, []))
        found[-1][2].append((use, view))
    return found


def _packed(cluster: list[tuple[Use, View]]) -> tuple[View, Shape] | None:
    """If these are all one view that is mostly holes: what to read of it, and its new strides."""
    view = cluster[0][1]
    axes = [at for at, step in enumerate(view.strides) if step and view.shape[at] > 1]
    held, spanned = math.prod(view.shape[at] for at in axes), reach(view.shape, view.strides)
    if 2 * held > spanned + 1 or (spanned - held) * DTYPES[view.dtype].width < _LEAST_HOLES:
        return None
    if any(other[2:] != view[2:] for _, other in cluster):
        return None
    # Its axes keep their order in memory, and an expanded one stays so.
    axes.sort(key=lambda at: -view.strides[at])
    shape, strides = (tuple(sizes[at] for at in axes) for sizes in (view.shape, view.strides))
    dense = dict(zip(axes, row_major(shape), strict=True))
    new = tuple(dense.get(at, min(step, 1)) for at, step in enumerate(view.strides))
    return view._replace(shape=shape, strides=strides), new
