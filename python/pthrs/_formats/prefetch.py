"""Fetching concurrently what the parsing of many remote checkpoints is going to read.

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


def prefetch_headers(
    backend: Backend, items: Sequence[T], spans_of: Callable[[T], Iterable[Span]]
) -> Iterator[T]:
    """Yield each item, once its spans can be parsed with few requests or none."""
    spans_by_item = [list(filter(_is_worth_prefetching, spans_of(item))) for item in items]
    sizes = vector(sum(min(_size(span), 2 * _LONGEST) for span in spans) for spans in spans_by_item)
    for first, last in pairwise(rounds(sizes, MOST_AHEAD)):
        groups = _adjacent_groups([span for spans in spans_by_item[first:last] for span in spans])
        fetched = concurrent_map(partial(_fetch, backend), groups)
        extents_of: dict[Span, list[Extent]] = {}
        for group, extents in zip(groups, fetched, strict=True):
            extents_of.update(dict.fromkeys(group, extents))
        for position in range(first, last):
            for span in spans_by_item[position]:
                assert isinstance(span.source, RemoteSource)
                span.source.remember(extents_of[span])
            yield items[position]


def _is_worth_prefetching(span: Span) -> bool:
    return span.source.remote and not span.source.tuning.serial


def _size(span: Span) -> int:
    return span.end - span.start


def _adjacent_groups(spans: Sequence[Span]) -> list[list[Span]]:
    """Return the spans in groups, each either one span or short ones that follow one another."""
    file_order = {span.source: number for number, span in enumerate(spans)}
    groups: list[list[Span]] = []
    for span in sorted(set(spans), key=lambda span: (file_order[span.source], span.start)):
        if groups and _extends(groups[-1], span):
            groups[-1].append(span)
        else:
            groups.append([span])
    return groups


def _extends(group: list[Span], span: Span) -> bool:
    last = group[-1]
    follows = span.source is last.source and span.start == last.end
    are_short = max(_size(span), _size(last)) <= _SHORT
    return follows and are_short and span.end - group[0].start <= _LONGEST


def _fetch(backend: Backend, group: Sequence[Span]) -> list[Extent]:
    """Return what parsing a group will read: a lone span's metadata, or else all of them."""
    source = group[0].source
    assert isinstance(source, RemoteSource)
    recorder = RecordingSource(source)
    whole = range(group[0].start, group[-1].end)
    # What is wrong with a file is for its parse to say.
    with suppress(CheckpointError):
        parts = _metadata(backend, recorder, whole) if len(group) == 1 else [whole]
        for part in parts:
            if part.stop - part.start <= _LONGEST:
                recorder.read(part.start, len(part))
    return recorder.fetched


def _metadata(backend: Backend, source: RemoteSource, whole: range) -> list[range]:
    """Return where a checkpoint's metadata is, beyond what it takes to find that out."""
    head = source.read(whole.start, min(magic.SNIFF_BYTES, len(whole)))
    if magic.is_safetensors(head):
        return [whole[: 8 + magic.safetensors_header_size(head)]]
    if not head.startswith(magic.ZIP):
        is_pickle = head.startswith(magic.PICKLE_PROTOCOLS) and not magic.is_torch(head)
        return [whole] if is_pickle else []
    parsing = Context("", backend, _LIMITS).parsing()
    archive = backend.zip_archive(source, whole.start, whole.stop, parsing)
    names = [root + name for root in archive.roots()[:1] for name in (b"data.pkl", b"byteorder")]
    return [range(record.start, record.end) for record in map(archive.find, names) if record]
