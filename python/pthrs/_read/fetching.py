"""Running a read plan against a remote file, in few requests.

An engine reads a block at a time, which would be a request for every block. So the plan is first
turned into byte ranges and cut into parts. Each part gets a thread, on which the engine's reads
are served from one response for each range, as it arrives.
"""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from typing import Any

from .._backends.protocol import Backend, Job
from .._base.dtypes import DTYPES
from .._base.errors import CheckpointError
from .._io.remote.source import Chunks, Extent, RemoteSource, copy_from
from .._io.sources import Source, Tuning
from .._model.records import STORED, Record, View

Span = tuple[int, int]
Failures = list[tuple[Record, CheckpointError]]

_SMALLEST_PART = 8 << 20
# Views that overlap make an engine step back a little.
_CHUNKS_KEPT = 2
_REPORT_SECONDS = 0.05


class _Stopped(Exception):
    """The caller gave up, or another part failed."""


def _merged(spans: Iterable[Span], gap: int) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start - merged[-1][1] <= gap:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _view_spans(view: View, gap: int) -> list[Span]:
    """The runs of a record's content that a view lies in."""
    width = DTYPES[view.dtype].width
    spans = [(view.offset, view.offset + width)]
    for stride, length in sorted(zip(view.strides, view.shape, strict=True)):
        step, (first, last) = stride * width, (spans[0][0], spans[-1][1])
        if step - (last - first) <= gap and (len(spans) == 1 or step < last - first):
            spans = [(first, last + step * (length - 1))] if length > 1 else spans
        else:
            spans = [(a + step * n, b + step * n) for n in range(length) for a, b in spans]
    return spans


def _record_spans(record: Record, jobs: list[Job], check: bool, gap: int) -> list[Span]:
    if check or record.method != STORED or sum(j.view.coverage() for j in jobs) >= record.size:
        return [(record.start, record.end)]
    # The header's length is not known until it is read, but it cannot exceed this.
    slack = max(0, record.end - record.start - record.packed)
    spans = [span for job in jobs if job.out.size for span in _view_spans(job.view, gap)]
    spans += [(0, 0)] if slack else []
    return _merged(((record.start + a, record.start + slack + b) for a, b in spans), gap)


class _Part(Source):
    """Neighbouring records, and the source as the engine sees it while it reads them."""

    def __init__(self, source: RemoteSource, stopped: threading.Event) -> None:
        self.size, self._source, self._stopped = source.size, source, stopped
        self.jobs: list[Job] = []
        self.checks: list[Record] = []
        self.spans: list[Span] = []
        self.planned = self.received = 0
        self._recent: deque[Extent] = deque(maxlen=_CHUNKS_KEPT)
        self._chunks: Chunks | None = None
        #: What the open response has still to deliver.
        self._coming = range(0)

    def run(self, backend: Backend, tuning: Tuning) -> Failures:
        self.spans = _merged(self.spans, tuning.gap)
        with closing(self):
            return backend.execute(self, self.jobs, self.checks, tuning._replace(threads=1))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            if self._stopped.is_set():
                raise _Stopped
            if count := copy_from(self._recent, offset, buffer):
                offset, buffer = offset + count, buffer[count:]
                continue
            if self._chunks is None or offset not in self._coming[:_SMALLEST_PART]:
                self._chunks = self._request(offset, offset + len(buffer))
            # An error ends the response, and the engine may go on to another record.
            coming, self._coming = self._coming, range(0)
            chunk = next(self._chunks)
            self._recent.append(Extent(coming.start, chunk))
            self._coming, self.received = coming[len(chunk) :], self.received + len(chunk)

    def _request(self, start: int, end: int) -> Chunks:
        """A response that covers a read, and the rest of the span in which that ends."""
        self.close()
        at = bisect_right(self.spans, end - 1, key=lambda span: span[0])
        end = max(end, min(self.spans[at - 1][1], self.size) if at else 0)
        self._coming = range(start, end)
        return self._source.stream(start, end)

    def close(self) -> None:
        if self._chunks is not None:
            self._chunks.close()
        self._chunks = None
        self._recent.clear()


def _parts(
    source: RemoteSource,
    jobs: Sequence[Job],
    checks: Sequence[Record],
    tuning: Tuning,
    stopped: threading.Event,
) -> Iterator[_Part]:
    wanted: dict[Record, list[Job]] = {record: [] for record in checks}
    checked = set(checks)
    for job in jobs:
        wanted.setdefault(job.view.record, []).append(job)
    spans = {r: _record_spans(r, own, r in checked, tuning.gap) for r, own in wanted.items()}
    sizes = {record: sum(end - start for start, end in own) for record, own in spans.items()}
    share = max(_SMALLEST_PART, sum(sizes.values()) // (2 * tuning.threads))

    part = _Part(source, stopped)
    for record in sorted(wanted, key=lambda record: record.start):
        own = spans[record]
        if part.spans and own:
            apart = own[0][0] - part.spans[-1][1] > tuning.gap
            if apart or part.planned >= share:
                yield part
                part = _Part(source, stopped)
        part.jobs += wanted[record]
        part.checks += [record] if record in checked else []
        part.spans += own
        part.planned += sizes[record]
    yield part


class RemoteBackend:
    """A backend that plans its requests when the source is remote, and is otherwise the same."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def execute(
        self, source: Source, jobs: Sequence[Job], checks: Sequence[Record], tuning: Tuning
    ) -> Failures:
        if not isinstance(source, RemoteSource):
            return self._backend.execute(source, jobs, checks, tuning)
        stopped, quiet = threading.Event(), tuning._replace(progress=None)
        parts = list(_parts(source, jobs, checks, tuning, stopped))
        total = max(1, sum(part.planned for part in parts))
        with ThreadPoolExecutor(tuning.threads, "pthrs-fetch") as pool:
            try:
                pending = futures = [pool.submit(part.run, self._backend, quiet) for part in parts]
                while pending:
                    done, waiting = wait(pending, _REPORT_SECONDS, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    pending = list(waiting)
                    if tuning.progress:
                        tuning.progress(sum(min(p.received, p.planned) for p in parts) / total)
            finally:
                stopped.set()
                pool.shutdown(cancel_futures=True)
        failures = [failure for future in futures for failure in future.result()]
        if failures:
            # A file that was replaced should not be reported as damaged.
            source.check_unchanged()
        return failures
