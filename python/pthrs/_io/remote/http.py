"""Files and folders over HTTP, from servers that may be busy, break off or ignore ranges."""

import html
import os
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from itertools import chain
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

from ..._base.cancellation import holding, sleep
from ..._base.errors import CorruptCheckpointError
from .. import magic
from ..sources import Source, changed, spool
from .client import CHUNK, BusyError, Client, Response
from .source import HEAD, Chunks, RemoteSource
from .store import Store
from .urls import guarded, redacted

T = TypeVar("T")

_LONGEST_LISTING = 16 << 20
#: Seconds to wait before each further attempt: after a failure, and when the server is busy.
_PAUSES = (0.1, 0.5, 2.0)
_BUSY_PAUSES = (0.1, 0.5, 2.0, 4.0, 8.0, 15.0, 15.0, 15.0)
# Enough to reach a given one of four replicas all but once in a million times.
_REPLICAS_TRIED = 48
_SNIFF_BYTES = 64


class _Retry:
    """How much longer to go on after failures in a row.

    `longest_wait` is the seconds that are waited out at a server's request while no byte arrives.
    """

    def __init__(self, client: Client, longest_wait: int = 60) -> None:
        self._client = client
        self._longest_wait = longest_wait
        self.reset()

    def reset(self) -> None:
        self._pauses = iter(_PAUSES)
        self._busy_pauses = iter(_BUSY_PAUSES)
        self._seconds_left = self._longest_wait
        self._advanced = self._client.advanced

    def wait(self, error: OSError) -> bool:
        """Return whether to try again, once the time for that has come."""
        # A server that limits a client's connections refuses or holds one while it serves another.
        others_advanced = self._advanced is not self._client.advanced
        self._advanced = self._client.advanced
        if isinstance(error, TimeoutError):
            return others_advanced
        pause: float | None
        if isinstance(error, BusyError) and error.seconds:
            if others_advanced:
                self._seconds_left = self._longest_wait
            self._seconds_left -= error.seconds
            pause = error.seconds if self._seconds_left >= 0 else None
        elif others_advanced:
            self._busy_pauses = iter(_BUSY_PAUSES)
            pause = next(self._pauses, _PAUSES[-1])
        else:
            pause = next(self._busy_pauses if isinstance(error, BusyError) else self._pauses, None)
        if pause is not None:
            sleep(pause)
        return pause is not None


def _retrying(client: Client, attempt: Callable[[], T]) -> T:
    retry = _Retry(client)
    while True:
        try:
            return attempt()
        except ConnectionError as error:
            if not retry.wait(error):
                raise


def _is_stand_in(response: Response, head: bytes) -> bool:
    """Return whether it is the page with which some servers answer every unknown path."""
    is_markup = not head.strip() or magic.is_web_page(head)
    return response.is_page() and (is_markup or bool(response.compression))


def _open(client: Client, url: str, *, guessed: bool = False) -> Source:
    """Return the file at a URL. It is downloaded whole unless its ranges can be safely joined."""
    with closing(client.get(url, f"0-{HEAD - 1}")) as response:
        # Taken raw at first, since the label of a compression has three meanings.
        head = response.read_raw(HEAD + 1)
        if guessed and response.status != 416 and _is_stand_in(response, head):
            raise FileNotFoundError
        starts_as_gzip = magic.STREAM_SIGNATURES["gzip"].startswith(head[:2])
        mislabelled = response.compression == "gzip" and not starts_as_gzip
        if mislabelled:
            response.compression = None
        if response.status == 200 and response.compression is None:
            return spool(chain([head], response.chunks()))
    if response.status == 206:
        file = _open_by_ranges(client, url, response, head, decode=not mislabelled)
        if file is not None:
            return file
    with closing(client.get(url)) as response:
        if response.status != 200:
            raise _unusable(url, response)
        if mislabelled:
            response.compression = None
        source = spool(response.chunks())
    source.version = response.version()
    return source


def _open_by_ranges(
    client: Client, url: str, response: Response, head: bytes, decode: bool
) -> Source | None:
    """Return the file whose first range this is, or `None` if it must come in one response."""
    held = response.content_range()
    if held is None or held.span.start != 0:
        return None
    if response.compression:
        if len(head) == len(held.span) or len(held.span) > HEAD:
            return None  # The file itself is stored compressed.
        # Compressing weakens an ETag, but servers leave so short an answer alone.
        head = b""
        with closing(client.get(url, "0-0")) as response:
            response.read_raw(1)
    head = head[: len(held.span)]
    size = _size_of(client, url) if held.size is None else held.size
    if size is None:
        return None

    modified = None
    tail = None
    if len(head) < size and not response.has_strong_etag():
        modified = response.date("Last-Modified")
        if modified is not None and modified >= response.now():
            # A date shows a later change only once its own second is over.
            sleep(1)
            head = b""
            with closing(client.get(url, "0-0")) as response:
                response.read_raw(1)
            if response.date("Last-Modified") != modified or modified >= response.now():
                return None
        # With no date either, only a ZIP shows a change: it ends in the CRCs of its records.
        if modified is None:
            if not head.startswith(magic.ZIP):
                return None
            tail = HttpFile(client, url, size, response.version(), decode=decode).fetch_tail()
    file = HttpFile(client, url, size, response.version(), modified, decode, head[:size], tail)
    file.location = response.lasting_url
    return file


def _size_of(client: Client, url: str) -> int | None:
    """Return the size of a file whose ranges do not tell it, by asking for its last byte."""
    with closing(client.get(url, "-1")) as response:
        held = response.content_range()
    return held.span.stop if held else None


def _unusable(url: str, response: Response) -> OSError:
    what = "an HTML page" if response.is_page() else "other bytes than were asked for"
    return OSError(f"{redacted(url)}: the server answered with {what} (status {response.status})")


class HttpFile(RemoteSource):
    """A file whose ranges are each checked to be of the version that was opened.

    Args:
        modified: The date that it must keep, where its ETag alone would not show a change.
        decode: Undo a compression that a response declares.
        tail: The last bytes that it must keep, where no header would show a change.
    """

    longest_wait = 60

    def __init__(
        self,
        client: Client,
        url: str,
        size: int,
        version: str | None,
        modified: int | None = None,
        decode: bool = True,
        head: bytes = b"",
        tail: bytes | None = None,
    ) -> None:
        super().__init__(size, version, head)
        self.client = client
        self.url = url
        #: Where the URL last led. It is asked directly for as long as it answers.
        self.location: str | None = None
        #: All of the file, once the server has stopped honouring ranges.
        self.copy: Source | None = None
        # Another process starts from this version, whichever replica would answer it first.
        self.opener = partial(HttpFile, client, url, size, version, modified, decode, tail=tail)
        self._modified = modified
        self._decode = decode
        self._tail = tail
        self._tries = _REPLICAS_TRIED
        self._takes_any_version = False
        # A lock for each process: one inherited through fork may be held by a thread that is gone.
        self._locks: dict[int, threading.RLock] = {}

    def lock(self) -> "threading.RLock":
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _get(self, span: str, reuse: bool) -> Response:
        location = self.location
        if reuse and location not in (None, self.url):
            # A signed URL expires, and then the file's own gives another.
            try:
                response = self.client.get(str(location), span)
            except (BusyError, TimeoutError):
                raise
            except OSError:
                pass
            else:
                if not response.is_page():
                    return response
                response.close()
        response = self.client.get(self.url, span, reuse=reuse)
        self.location = response.lasting_url
        return response

    def is_same_version(self, response: Response) -> bool:
        if self._takes_any_version:
            self._takes_any_version = False
            self.version = response.version()
            self._modified = self._modified and response.date("Last-Modified")
        same_date = self._modified is None or self._modified == response.date("Last-Modified")
        return same_date and response.version() == self.version

    def request(self, start: int, end: int) -> tuple[Response, range]:
        """Return a response for the file that was opened, and the bytes that it holds.

        Another ETag may be another replica's for the same bytes. Nothing can show that, so it
        asks again, for an answer with the ETag that it knows.
        """
        for tried in range(self._tries):
            response = self._get(f"{start}-{end - 1}", reuse=not tried)
            if not self._decode:
                response.compression = None
            held = response.content_range()
            same_size = held is not None and held.size in (None, self.size)
            same = same_size and self.is_same_version(response)
            if same and held and start in held.span:
                return response, held.span
            response.close()
            if same or (response.status != 416 and (held is None or response.is_page())):
                raise _unusable(self.url, response)
            if not same_size:
                raise changed()
        self._tries = 1
        raise CorruptCheckpointError(
            "the file changed after it was opened, or its server's replicas give it different "
            "ETags; open it again, or put simplecache:: before the URL to fetch it in one request"
        )

    def _fetch(self, start: int, end: int) -> Chunks:
        buffer = memoryview(bytearray(min(CHUNK, end - start)))
        with closing(_RangeDownload(self, start, end)) as download:
            for offset in range(start, end, CHUNK):
                part = buffer[: end - offset]
                download.fill(part)
                yield bytes(part)

    def _fetch_into(self, start: int, buffer: memoryview) -> None:
        with closing(_RangeDownload(self, start, start + len(buffer))) as download:
            download.fill(buffer)

    def whole(self) -> Chunks:
        """Yield it from one response, which is of one version whatever ETag it has."""
        first = self.version
        self._takes_any_version = True
        yield from self._fetch(0, self.size)
        if self.version == first:
            self._revalidate()

    def fetch_tail(self) -> bytes:
        return b"".join(self._fetch(max(self.size - HEAD, 0), self.size))

    def _revalidate(self) -> None:
        if self._tail is None:
            self._fetch_into(0, memoryview(bytearray(1)))
        elif self.fetch_tail() != self._tail:
            raise changed()

    def close(self) -> None:
        super().close()
        self.copy = None


class _RangeDownload:
    """A range of a file that is read in order, and resumed where a response breaks off."""

    def __init__(self, file: HttpFile, start: int, end: int) -> None:
        self._file = file
        self._position = start
        self._end = end
        self._response: Response | None = None
        #: What the response has yet to give. A server may send more than the range, or less.
        self._coming = range(0)
        self._retry = _Retry(file.client, file.longest_wait)

    def fill(self, buffer: memoryview) -> None:
        while buffer:
            try:
                count = self._read_into(buffer)
            except (ConnectionError, TimeoutError) as error:
                self.close()
                if not self._retry.wait(error):
                    raise
                continue
            if count:
                buffer = buffer[count:]
                self._position += count
                self._file.client.advanced = object()
                self._retry.reset()

    def _read_into(self, buffer: memoryview) -> int:
        """Take one step, and return how many of the wanted bytes it brought."""
        file = self._file
        if (copy := file.copy) is not None:
            copy.read_into(self._position, buffer)
            return len(buffer)
        if self._response is None or not self._coming:
            self.close()
            self._response, self._coming = file.request(self._position, self._end)
            if self._response.status == 200 and self._position:
                self._copy_whole_file(self._response)
                return 0
        unwanted = self._position - self._coming.start
        count = self._response.read_into(buffer[: unwanted or len(self._coming)])
        if not count:
            raise ConnectionError(f"{redacted(file.url)}: the answer broke off")
        self._coming = self._coming[count:]
        return 0 if unwanted else count

    def _copy_whole_file(self, response: Response) -> None:
        """Keep a response that ignores the range, or each range would cost all before it."""
        lock = self._file.lock()
        if lock.acquire(blocking=False):
            try:
                self._file.copy = self._file.copy or spool(response.chunks())
            finally:
                lock.release()
        self.close()
        with holding(lock):
            pass  # Another thread was making the copy, and has now finished or failed.

    def close(self) -> None:
        if self._response is not None:
            self._response.close()
        self._response = None


class Web(Store):
    """Its paths are whole URLs, each with the credentials and the query of the first."""

    concurrent = True
    listable = False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url = url
        self.path = url
        self._client = Client(url, options)
        guarded(url, partial(urlsplit, url))

    def join(self, path: str, name: str) -> str:
        parts = urlsplit(path)
        path = f"{parts.path.rstrip('/')}/{quote(name, errors='surrogateescape')}"
        return parts._replace(path=path, fragment="").geturl()

    def split(self, path: str) -> tuple[str, str]:
        parts = urlsplit(path)
        parent, _, name = parts.path.rpartition("/")
        return parts._replace(path=parent).geturl(), unquote(name)

    def open(self, path: str) -> Source:
        return _retrying(self._client, partial(_open, self._client, path))

    def names(self, path: str) -> list[str]:
        """The links on the folder's page, if it has one."""
        return sorted(_retrying(self._client, partial(self._linked, self.join(path, ""))))

    def exists(self, path: str) -> bool | None:
        return self._if_there(partial(self._exists, path))

    def probe(self, path: str) -> Source | bool | None:
        return self._if_there(partial(_open, self._client, path, guessed=True))

    def _exists(self, url: str) -> bool:
        with closing(self._client.get(url, f"0-{_SNIFF_BYTES - 1}")) as response:
            if response.status == 416:
                return True
            return not _is_stand_in(response, response.read_raw(_SNIFF_BYTES))

    def _if_there(self, attempt: Callable[[], T]) -> T | bool | None:
        try:
            return _retrying(self._client, attempt)
        except FileNotFoundError:
            return False
        except PermissionError:  # which is also how a bucket says that it has no such key
            return None

    def _linked(self, url: str) -> set[str]:
        try:
            with closing(self._client.get(url)) as response:
                page = b""
                for chunk in response.chunks() if response.is_page() else ():
                    page += chunk
                    if len(page) > _LONGEST_LISTING:
                        break
        except (ConnectionError, TimeoutError):
            raise
        except (OSError, CorruptCheckpointError):
            return set()
        base = urlsplit(url)
        names = set()
        folder = unquote(base.path)
        for link in re.findall(
            r"""(?i)href=(?:"([^"]*)"|'([^']*)')""", page.decode(errors="replace")
        ):
            with suppress(ValueError):
                target = urlsplit(urljoin(url, html.unescape("".join(link))))
                path = unquote(target.path)
                if target.hostname == base.hostname and path.startswith(folder):
                    names.add(path[len(folder) :])
        return {name for name in names if re.fullmatch(r"(?!\.+/?\Z)[^/\\]+/?", name)}
