"""The storages of a rewritten torch file: the source's, less what no view covers, in new dtypes."""

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from .._base.dtypes import DTYPES
from .._edits.sites import Site
from .._graph.pickler import SavedStorage
from .._table.records import Record, Shape, View, reach, row_major

# Fewer unused bytes than this between a view's elements are not worth a change of its strides.
_LEAST_GAP_BYTES = 4096


class Use(NamedTuple):
    """A tensor or a bare storage in the graph, with the dtype that it is to have.

    Attributes:
        view: Its stored elements, or None if they have to be joined from pieces or computed.
        tie: Equal for uses that are the same elements.
    """

    site: Site
    dtype: str
    view: View | None
    tie: int
    device: str


class Run(NamedTuple):
    """Elements that follow the last run's in the file: a view's, or else a whole tensor's."""

    view: View | None
    dtype: str
    uses: list[Use]


class Placement(NamedTuple):
    """Where a use's elements are in the output. The offset counts elements."""

    storage: SavedStorage
    offset: int
    strides: Shape


class _Position(NamedTuple):
    """Where a use's elements are in a run. The offset counts written bytes."""

    offset: int
    strides: Shape


class _Span(NamedTuple):
    """A range of a record's bytes, with the views whose own ranges overlap to make it up."""

    start: int
    end: int
    uses: list[Use]
    views: list[View]


def stored_view(site: Site) -> View | None:
    """Return the view whose elements are to be copied for a site, if it has one."""
    tensor = site.tensor
    if site.kind != "bare" or tensor.view is None:
        return tensor.view
    # With no call to say that they are so, the values themselves are written.
    is_computed = tensor.conjugate or tensor.negative or tensor.quantization
    return None if is_computed or tensor.dtype != tensor.view.dtype else tensor.view


class Storages:
    """Lays out the storages for a graph's uses. Views that shared one still do, where they can.

    Args:
        shared_with_dropped: Records in which a tensor that is not written had elements. From
            these no byte is copied that no use views, even between the elements of one.

    Attributes:
        sizes: Each storage's bytes.
        runs: What fills them all, in turn.
        placements: By the id of each site's node.
    """

    def __init__(self, uses: Sequence[Use], shared_with_dropped: Collection[Record]) -> None:
        self.sizes: list[int] = []
        self.runs: list[Run] = []
        self.placements: dict[int, Placement] = {}
        self._shared_with_dropped = shared_with_dropped
        groups: dict[Hashable, list[Use]] = {}
        for use in uses:
            groups.setdefault(self._storage_key(use), []).append(use)
        for group in groups.values():
            self._add_storage(group)

    def _storage_key(self, use: Use) -> Hashable:
        """Return what is equal for the uses that can have one storage."""
        site, dtype, view, tie, _ = use
        if view is None:
            return tie, dtype
        misalignment = view.offset % DTYPES[view.dtype].width
        # torch saves these dtypes in a storage of bytes, which tensors of several can share.
        is_untyped = dtype == "uint8" or DTYPES[dtype].storage is None
        stays_bytes = (
            is_untyped
            and dtype == site.tensor.dtype
            and not (view.big_endian or misalignment)
            and view.record not in self._shared_with_dropped
        )
        element_type = None if stays_bytes else (site.tensor.dtype, dtype, misalignment)
        # A storage that is a window on another has to be all of its own.
        is_window = site.kind == "storage" and view.extent() != view.record.size
        window = (view.offset, view.shape) if is_window else None
        return view.record, element_type, use.device, window

    def _add_storage(self, group: list[Use]) -> None:
        has_one_dtype = len(group) == 1 or all(use.dtype == group[0].dtype for use in group)
        size = 0
        positions: list[tuple[Use, _Position]] = []
        for run, in_run in self._runs(group, has_one_dtype=has_one_dtype):
            for use, position in zip(run.uses, in_run, strict=True):
                positions.append((use, _Position(size + position.offset, position.strides)))
            shape = run.view.shape if run.view else run.uses[0].site.tensor.shape
            size += math.prod(shape) * DTYPES[run.dtype].width
            self.runs.append(run)
        dtype = group[0].dtype if has_one_dtype else None
        storage = SavedStorage(dtype, len(self.sizes), size, group[0].device)
        self.sizes.append(size)
        for use, position in positions:
            offset = position.offset // DTYPES[use.dtype].width
            self.placements[id(use.site.node)] = Placement(storage, offset, position.strides)

    def _runs(
        self, group: list[Use], *, has_one_dtype: bool
    ) -> Iterator[tuple[Run, list[_Position]]]:
        """Yield a storage's runs, each with the positions of its uses."""
        first = group[0]
        if first.view is None or (len(group) == 1 and _is_whole_tensor(first)):
            positions = [_Position(0, row_major(use.site.tensor.shape)) for use in group]
            yield Run(None, first.dtype, group), positions
        elif not has_one_dtype:
            alignment = max(DTYPES[use.dtype].width for use in group)
            for span in _spans(group, alignment):
                yield _copied_whole(span, stored="uint8", written="uint8")
        else:
            must_pack = first.view.record in self._shared_with_dropped
            for span in _spans(group, alignment=1):
                if _is_mostly_gaps(span) or (must_pack and not _has_no_gaps(span)):
                    yield from _packed(span)
                else:
                    yield _copied_whole(span, stored=first.view.dtype, written=first.dtype)


def _is_whole_tensor(use: Use) -> bool:
    """Return whether a use's stored elements are just its tensor's values, in row-major order."""
    tensor = use.site.tensor
    if tensor.conjugate or tensor.negative or tensor.quantization or tensor.ragged or not use.view:
        return False
    return use.view.dtype == tensor.dtype and use.view.strides == row_major(tensor.shape)


def _spans(group: list[Use], alignment: int) -> list[_Span]:
    """Return the ranges of a record that its views cover, each from a multiple of `alignment`."""
    spans: list[_Span] = []
    viewed = [(use.view, use) for use in group if use.view]
    for view, use in sorted(viewed, key=lambda pair: pair[0].offset):
        start = view.offset - view.offset % alignment
        end = view.offset + view.extent()
        end = min(end + -end % alignment, view.record.size)
        if not spans or start >= spans[-1].end:
            spans.append(_Span(start, end, [], []))
        elif end > spans[-1].end:
            spans[-1] = spans[-1]._replace(end=end)
        spans[-1].uses.append(use)
        spans[-1].views.append(view)
    return spans


def _copied_whole(span: _Span, *, stored: str, written: str) -> tuple[Run, list[_Position]]:
    """Return the run of all of a span's elements, in which its views keep their strides."""
    stored_width = DTYPES[stored].width
    written_width = DTYPES[written].width
    first = span.views[0]
    count = (span.end - span.start) // stored_width
    elements = View(first.record, stored, span.start, (count,), (1,), first.big_endian)
    positions = []
    for view in span.views:
        skipped = (view.offset - span.start) // stored_width if all(view.shape) else 0
        positions.append(_Position(skipped * written_width, view.strides))
    return Run(elements, written, span.uses), positions


def _moving_axes(view: View) -> list[int]:
    """Return the axes along which a view has different elements, the outermost in memory first."""
    axes = [axis for axis, stride in enumerate(view.strides) if stride and view.shape[axis] > 1]
    return sorted(axes, key=lambda axis: -view.strides[axis])


def _is_mostly_gaps(span: _Span) -> bool:
    """Return whether a span is of one view, perhaps tied, that leaves most of it unused."""
    view = span.views[0]
    spanned = reach(view.shape, view.strides)
    if spanned <= math.prod(view.shape) or any(other != view for other in span.views):
        return False
    used = math.prod(view.shape[axis] for axis in _moving_axes(view))
    gap_bytes = (spanned - used) * DTYPES[view.dtype].width
    return 2 * used <= spanned + 1 and gap_bytes >= _LEAST_GAP_BYTES


def _has_no_gaps(span: _Span) -> bool:
    """Return whether the views that have no gaps of their own cover a span."""
    covered = span.start
    for view in span.views:
        if view.offset <= covered and _is_dense(view):
            covered = max(covered, view.offset + view.extent())
    return covered >= span.end


def _is_dense(view: View) -> bool:
    """Return whether a view uses every element from its first to its last."""
    covered = 1
    for axis in reversed(_moving_axes(view)):
        if view.strides[axis] > covered:
            return False
        covered += (view.shape[axis] - 1) * view.strides[axis]
    return True


def _packed(span: _Span) -> Iterator[tuple[Run, list[_Position]]]:
    """Yield a run for each distinct view, of its own elements alone.

    Its axes keep their order in memory, and an expanded one stays so.
    """
    uses_by_view: dict[View, list[Use]] = {}
    for view, use in zip(span.views, span.uses, strict=True):
        uses_by_view.setdefault(view, []).append(use)
    for view, uses in uses_by_view.items():
        axes = _moving_axes(view)
        shape = tuple(view.shape[axis] for axis in axes) if all(view.shape) else (0,)
        strides = tuple(view.strides[axis] for axis in axes) if all(view.shape) else (1,)
        packed_strides = dict(zip(axes, row_major(shape), strict=False))
        new_strides = tuple(
            packed_strides.get(axis, min(stride, 1)) for axis, stride in enumerate(view.strides)
        )
        run = Run(view._replace(shape=shape, strides=strides), uses[0].dtype, uses)
        yield run, [_Position(0, new_strides)] * len(uses)
