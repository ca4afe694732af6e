"""Fetching side by side what the parsing of many remote checkpoints is going to read.

They are still parsed in turn, so that limits and errors are the same as for files on disk.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import TypeVar

from .._backends.protocol import Backend
from .._base.errors import CheckpointError
from .._base.limits import Cost, Limits
from .._io import magic
from .._io.folders import Span
from .._io.remote.pool import concurrent_map
from .._io.remote.prefetch import MOST_AHEAD
from .._io.remote.source import GAP, Extent, RecordingSource, RemoteSource
from .._read.context import Context
from .._table.vectors import rounds, vector

T = TypeVar("T")

#: Of a header, a directory or a pickle. A longer one, of thousands of tensors, waits its turn.
_LONGEST = 1 << 20
_LIMITS = Limits(max_memory=_LONGEST * Cost.DIRECTORY_BYTE)
# Most of so short a file would be fetched anyway, as its two ends.
_SHORT = GAP // 2


def ahead(
    backend: Backend, items: Sequence[T], spans_of: Callable[[T], Iterable[Span]]
) -> Iterator[T]:
    """Each item, once its spans can be parsed with few requests or none."""
    wanted = [[s for s in spans_of(item) if _is_distant(s)] for item in items]
    weights = vector(sum(min(s.end - s.start, 2 * _LONGEST) for s in own) for own in wanted)
    for first, last in pairwise(rounds(weights, MOST_AHEAD)):
        groups = list(_neighbours([span for own in wanted[first:last] for span in own]))
        found = zip(groups, concurrent_map(partial(_fetch, backend), groups), strict=True)
        fetched = {span: extents for group, extents in found for span in group}
        for item, own in zip(items[first:last], wanted[first:last], strict=True):
            for span in own:
                assert isinstance(span.source, RemoteSource)
                span.source.remember(fetched[span])
            yield item


def _is_distant(span: Span) -> bool:
    return span.source.remote and not span.source.tuning.serial


def _neighbours(spans: Sequence[Span]) -> Iterator[list[Span]]:
    """The spans in groups, each either one span or short ones that follow one another."""
    files = {span.source: number for number, span in enumerate(spans)}
    group: list[Span] = []
    for span in sorted(set(spans), key=lambda span: (files[span.source], span.start)):
        if group and not (
            (span.source, span.start) == (group[-1].source, group[-1].end)
            and max(own.end - own.start for own in (span, group[-1])) <= _SHORT
            and span.end - group[0].start <= _LONGEST
        ):
            yield group
            group = []
        group.append(span)
    yield from filter(None, [group])


def _fetch(backend: Backend, group: Sequence[Span]) -> list[Extent]:
    source, start, end = group[0].source, group[0].start, group[-1].end
    assert isinstance(source, RemoteSource)
    recorder = RecordingSource(source)
    # What is wrong with a file is for its parse to say.
    with suppress(CheckpointError):
        for low, high in (
            _metadata(backend, recorder, start, end) if len(group) < 2 else [(start, end)]
        ):
            if high - low <= _LONGEST:
                recorder.read(low, high - low)
    return recorder.fetched


def _metadata(
    backend: Backend, recorder: RecordingSource, start: int, end: int
) -> list[tuple[int, int]]:
    """Where a checkpoint's metadata is, beyond what it takes to find that out."""
    head = recorder.read(start, min(magic.SNIFF_BYTES, end - start))
    if magic.is_safetensors(head):
        return [(start, min(start + 8 + int.from_bytes(head[:8], "little"), end))]
    if not head.startswith(magic.ZIP):
        is_pickle = head.startswith(magic.PICKLE_PROTOCOLS) and not magic.is_torch(head)
        return [(start, end)] * is_pickle
    archive = backend.zip_archive(recorder, start, end, Context("", backend, _LIMITS).parsing())
    names = (root + name for root in archive.roots()[:1] for name in (b"data.pkl", b"byteorder"))
    return [(record.start, record.end) for record in map(archive.find, names) if record]
