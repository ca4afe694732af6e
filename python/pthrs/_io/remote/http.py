"""Files and folders over HTTP, from servers that may be busy, break off or ignore ranges."""

import html
import re
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

from ..._base.errors import CorruptCheckpointError
from ..sources import BufferSource, Source, changed, spool
from .client import CHUNK, BusyError, Client, Response
from .lanes import check_wanted, dropping
from .source import HEAD, Chunks, RemoteSource
from .store import Store
from .urls import guarded, redacted

T = TypeVar("T")

_LONGEST_LISTING = 16 << 20
#: Seconds to wait before each further attempt.
_PAUSES = (0.1, 0.5, 2.0)
#: The seconds of `Retry-After` that are waited out while no byte arrives.
_LONGEST_WAIT = 60
# Enough to reach a given one of four replicas all but once in a million times.
_REPLICAS_TRIED = 48
_GLIMPSE = 64
# So that the other requests soon learn that a slow one is getting further.
_CHUNK_SECONDS = 0.1
_GZIP_MAGIC = b"\x1f\x8b"


class _Patience:
    """How much longer to go on after failures in a row."""

    def __init__(self, client: Client) -> None:
        self._pauses, self._seconds = iter(_PAUSES), _LONGEST_WAIT
        self._client, self._advanced = client, client.advanced

    def wait(self, error: OSError) -> bool:
        """Whether to try again, once the time for that has come."""
        # A server that limits a client's connections refuses or holds one while it serves another.
        served, self._advanced = self._advanced is not self._client.advanced, self._client.advanced
        if isinstance(error, TimeoutError):
            return served
        if isinstance(error, BusyError):
            self._seconds = (_LONGEST_WAIT if served else self._seconds) - error.seconds
            pause: float | None = error.seconds if self._seconds >= 0 else None
        else:
            pause = next(self._pauses, _PAUSES[-1] if served else None)
        if pause is not None:
            dropped.wait(pause) if (dropped := dropping()) else time.sleep(pause)
            check_wanted()
        return pause is not None


def _persistently(client: Client, attempt: Callable[[], T]) -> T:
    patience = _Patience(client)
    while True:
        try:
            return attempt()
        except ConnectionError as error:
            if not patience.wait(error):
                raise


def _is_stand_in(response: Response, head: bytes) -> bool:
    """Some servers answer every unknown path with a page, and status 200."""
    start = head[:_GLIMPSE].lstrip(b"\xef\xbb\xbf \t\r\n")
    return response.is_page() and (start[:1] in (b"<", b"") or bool(response.compression))


def _open(client: Client, url: str, *, guessed: bool = False) -> Source:
    """The file at a URL. It is downloaded whole unless its ranges can be had."""
    # Taken raw at first, since the label of a compression has three meanings.
    with closing(Response(client, url, range(HEAD), decode=False)) as response:
        if response.status == 416:
            return BufferSource(b"")
        head, extent = response.read(HEAD + 1), response.extent()
        if guessed and _is_stand_in(response, head):
            raise FileNotFoundError
        mislabelled = response.compression == "gzip" and not _GZIP_MAGIC.startswith(head[:2])
        plain = response.compression is None or mislabelled
        if response.status == 200 and plain:
            return spool(_body(response, head))
        if response.status == 206 and extent is not None and extent[0].start == 0:
            file = partial(_HttpFile, client, url, extent[1], response.version(), not mislabelled)
            if plain:
                return file(head[: min(len(extent[0]), extent[1])])
            # Each answer is compressed on its way, unless this is a range of a compressed file.
            # Reading on raises if it is shorter only for having broken off.
            if len(head + response.read(1)) != len(extent[0]) <= HEAD:
                return file(b"")
    with closing(Response(client, url, None, decode=not mislabelled)) as response:
        if response.status != 200:
            raise _unusable(url, response)
        return spool(_body(response))


def _body(response: Response, head: bytes = b"") -> Chunks:
    yield head
    yield from iter(response.read, b"")


def _unusable(url: str, response: Response) -> OSError:
    what = "an HTML page" if response.is_page() else "other bytes than were asked for"
    return OSError(f"{redacted(url)}: the server answered with {what} (status {response.status})")


class _HttpFile(RemoteSource):
    def __init__(
        self, client: Client, url: str, size: int, version: str | None, decode: bool, head: bytes
    ) -> None:
        super().__init__(size, version, head)
        self._client, self._url, self._decode = client, url, decode
        # Another process starts from this version, whichever replica would answer it first.
        self.opener = partial(_HttpFile, client, url, size, version, decode, b"")
        self._tries, self._any_version = _REPLICAS_TRIED, False

    def _request(self, span: range) -> tuple[Response, range]:
        """A response for the file that was opened, and the bytes that it holds.

        Another ETag may be another replica's for the same bytes. Nothing can show that, so it
        asks again, for an answer with the ETag that it knows.
        """
        for tried in range(self._tries):
            response = Response(self._client, self._url, span, decode=self._decode, last=tried > 0)
            extent = response.extent()
            same_size = extent is not None and extent[1] == self.size
            if same_size and self._any_version:
                self.version, self._any_version = response.version(), False
            same = same_size and response.version() == self.version
            if same and extent is not None and span.start in extent[0]:
                return response, extent[0]
            response.close()
            if same or (response.status != 416 and (extent is None or response.is_page())):
                raise _unusable(self._url, response)
            if not same_size:
                raise changed()
        self._tries = 1
        raise CorruptCheckpointError(
            "the file changed after it was opened, or its server's replicas give it different "
            "ETags; open it again, or put simplecache:: before the URL to fetch it in one request"
        )

    def _fetch(self, start: int, end: int) -> Chunks:
        patience, most = _Patience(self._client), end - start
        while start < end:
            asked = range(start, end)[:most]
            try:
                response, held = self._request(asked)
                with closing(response):
                    # A server may send more than the range, or less.
                    at, stop = held.start, min(held.stop, end)
                    while at < stop:
                        chunk = response.read(min(CHUNK, stop - at), _CHUNK_SECONDS)
                        if not chunk:
                            raise ConnectionError(f"{redacted(self._url)}: the answer broke off")
                        at += len(chunk)
                        if at > start:
                            chunk, start, self._client.advanced = chunk[start - at :], at, object()
                            patience = _Patience(self._client)
                            yield chunk
                most = min(2 * most, end)
            except (ConnectionError, TimeoutError) as error:
                # aiohttp discards what it holds of a broken answer, so ask for a shorter one.
                if start == asked.start and not isinstance(error, BusyError | TimeoutError):
                    most = HEAD
                if not patience.wait(error):
                    raise

    def whole(self) -> Chunks:
        """One response is of one version, whatever ETag it has."""
        first, self._any_version = self.version, True
        yield from self._fetch(0, self.size)
        if self.version == first:
            self._revalidate()

    def _revalidate(self) -> None:
        for _ in self._fetch(0, 1):
            pass


class Web(Store):
    """Its paths are whole URLs, each with the credentials and the query of the first."""

    concurrent, listable = True, False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self.path, self._client = url, url, Client(url, options)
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
        return _persistently(self._client, partial(_open, self._client, path))

    def names(self, path: str) -> list[str]:
        """The links on the folder's page, if it has one."""
        return sorted(_persistently(self._client, partial(self._linked, self.join(path, ""))))

    def exists(self, path: str) -> bool | None:
        return self._if_there(partial(self._exists, path))

    def probe(self, path: str) -> Source | bool | None:
        return self._if_there(partial(_open, self._client, path, guessed=True))

    def _exists(self, url: str) -> bool:
        with closing(Response(self._client, url, range(_GLIMPSE), decode=False)) as response:
            return not _is_stand_in(response, response.read(_GLIMPSE))

    def _if_there(self, attempt: Callable[[], T]) -> T | bool | None:
        try:
            return _persistently(self._client, attempt)
        except FileNotFoundError:
            return False
        except PermissionError:  # which is also how a bucket says that it has no such key
            return None

    def _linked(self, url: str) -> set[str]:
        try:
            with closing(Response(self._client, url, None)) as response:
                page = response.read(_LONGEST_LISTING) if response.is_page() else b""
        except (ConnectionError, TimeoutError):
            raise
        except OSError:
            return set()
        base, names = urlsplit(url), set()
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
