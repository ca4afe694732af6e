"""Files and folders over HTTP.

Requests go through fsspec's session, so `storage_options` mean what they do there. Its
`cat_file` will not do: it returns whatever body comes, be it the whole file or another version.
"""

import html
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

from ..._base.extras import require
from ..sources import BufferSource, Source, changed, spool
from .source import HEAD, Chunks, RemoteSource
from .store import Connection, RemoteFolder, fsspec, in_parallel
from .urls import guarded, redacted

T = TypeVar("T")

_CHUNK = 1 << 20
_LONGEST_LISTING = 16 << 20
#: Seconds to wait before each further attempt.
_PAUSES = (0.1, 0.5, 2.0)
# aiohttp's own default bounds a whole response, which a large tensor may outlast.
_SILENCE_SECONDS = 60
_TRANSIENT = (408, 429, 500, 502, 503, 504)
_REFUSALS = {
    401: PermissionError,
    403: PermissionError,
    404: FileNotFoundError,
    410: FileNotFoundError,
}


class Client:
    """Makes GET requests from any thread."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        connect = partial(fsspec().filesystem, url.partition(":")[0].lower(), **options)
        self.aiohttp = require("aiohttp", extra="remote", purpose="reading over HTTP")
        self.system, self._arguments = Connection(url, connect), (url, options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, self._arguments


class _Response:
    """One request. A failure that is worth another attempt is a `ConnectionError`."""

    def __init__(self, client: Client, url: str, span: range | None) -> None:
        self._aiohttp, self._system, self._url = client.aiohttp, client.system(), url
        self._response = self._run(self._send, span)
        self.status: int = self._response.status
        self.headers: Mapping[str, str] = self._response.headers
        # 416 answers for a range that the file does not reach, which the caller must judge.
        if self.status not in (200, 206, 416):
            self.close()
            kind = (
                ConnectionError
                if self.status in _TRANSIENT
                else _REFUSALS.get(self.status, OSError)
            )
            raise kind(f"{redacted(url)}: the server answered with HTTP status {self.status}")

    def _run(self, coroutine: Callable[..., Any], *args: Any) -> Any:
        def run() -> Any:
            aiohttp = self._aiohttp
            try:
                return fsspec().asyn.sync(self._system.loop, coroutine, *args)
            except aiohttp.ClientSSLError:
                raise
            except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
                raise ConnectionError(f"the connection failed: {error}") from None
            except fsspec().FSTimeoutError:
                raise TimeoutError("the server did not answer in time") from None

        return guarded(self._url, run)

    async def _send(self, span: range | None) -> Any:
        system, options = self._system, dict(self._system.kwargs)
        options["headers"] = {**(options.get("headers") or {}), "Accept-Encoding": "identity"}
        if span is not None:
            options["headers"]["Range"] = f"bytes={span.start}-{span.stop - 1}"
        if "timeout" not in system.client_kwargs:
            patience = {"sock_connect": _SILENCE_SECONDS, "sock_read": _SILENCE_SECONDS}
            options.setdefault("timeout", self._aiohttp.ClientTimeout(**patience))
        session = await system.set_session()
        return await session.get(system.encode_url(self._url), **options)

    async def _receive(self, most: int) -> bytes:
        parts: list[bytes] = []
        try:
            while most and (part := await self._response.content.read(most)):
                parts.append(part)
                most -= len(part)
        except self._aiohttp.ClientError:
            # What arrived before a break is good, and the next read fails in the same way.
            if not parts:
                raise
        return b"".join(parts)

    def read(self, most: int = _CHUNK) -> bytes:
        """More of the body, or nothing at its end."""
        data: bytes = self._run(self._receive, most)
        return data

    def close(self) -> None:
        self._system.loop.call_soon_threadsafe(self._response.close)

    def is_page(self) -> bool:
        return self.headers.get("Content-Type", "").lower().startswith("text/html")

    def extent(self) -> tuple[range, int] | None:
        """The bytes that the body holds and the size of their file, if the headers say."""
        if self.headers.get("Content-Encoding", "identity").lower() not in ("", "identity"):
            return None
        if self.status == 200:
            length = self.headers.get("Content-Length", "")
            return (range(int(length)), int(length)) if length.isdecimal() else None
        given = self.headers.get("Content-Range", "")
        match = re.fullmatch(r"bytes[ =]([0-9]{1,18})-([0-9]{1,18})/([0-9]{1,18})", given)
        return (range(int(match[1]), int(match[2]) + 1), int(match[3])) if match else None

    def version(self) -> str | None:
        return self.headers.get("ETag", "").removeprefix("W/") or self.headers.get("Last-Modified")


def _persistently(attempt: Callable[[], T]) -> T:
    for pause in _PAUSES:
        with suppress(ConnectionError):
            return attempt()
        time.sleep(pause)
    return attempt()


def open_file(client: Client, url: str) -> Source:
    """The file at a URL. From a server that ignores ranges, it is downloaded whole."""

    def attempt() -> Source:
        with closing(_Response(client, url, range(HEAD))) as response:
            if response.status == 200:
                return spool(iter(response.read, b""))
            if response.status == 416:
                return BufferSource(b"")
            extent = response.extent()
            if extent is not None and extent[0].start == 0:
                head = response.read(min(HEAD, len(extent[0]), extent[1]))
                return _HttpFile(client, url, extent[1], response.version(), head)
        with closing(_Response(client, url, None)) as response:
            if response.status != 200:
                raise _unusable(url, response)
            return spool(iter(response.read, b""))

    return _persistently(attempt)


def _unusable(url: str, response: _Response) -> OSError:
    what = "an HTML page" if response.is_page() else "other bytes than were asked for"
    return OSError(f"{redacted(url)}: the server answered with {what} (status {response.status})")


class _HttpFile(RemoteSource):
    def __init__(
        self, client: Client, url: str, size: int, version: str | None, head: bytes
    ) -> None:
        super().__init__(size, version, head)
        self._client, self._url, self.opener = client, url, partial(open_file, client, url)

    def _request(self, span: range) -> tuple[_Response, range]:
        """A response for the file that was opened, and the bytes that it holds."""
        response = _Response(self._client, self._url, span)
        extent = response.extent()
        if extent is not None and (extent[1], response.version()) == (self.size, self.version):
            if span.start in extent[0]:
                return response, extent[0]
        elif response.status == 416 or (extent is not None and not response.is_page()):
            response.close()
            raise changed()
        response.close()
        raise _unusable(self._url, response)

    def _fetch(self, start: int, end: int) -> Chunks:
        pauses, most = iter(_PAUSES), end - start
        while start < end:
            asked = range(start, end)[:most]
            try:
                response, held = self._request(asked)
                with closing(response):
                    # A server may send more than the range, or less.
                    at, stop = held.start, min(held.stop, end)
                    while at < stop:
                        chunk = response.read(min(_CHUNK, stop - at))
                        if not chunk:
                            raise ConnectionError(f"{redacted(self._url)}: the answer broke off")
                        at += len(chunk)
                        if at > start:
                            chunk, start, pauses = chunk[start - at :], at, iter(_PAUSES)
                            yield chunk
                most = min(2 * most, end)
            except ConnectionError:
                # aiohttp discards what it holds of a broken answer, so ask for a shorter one.
                most = HEAD if start == asked.start else most
                if (pause := next(pauses, None)) is None:
                    raise
                time.sleep(pause)

    def _revalidate(self) -> None:
        for _ in self._fetch(0, 1):
            pass


class HttpFolder(RemoteFolder):
    """The URLs under one, each with its credentials.

    HTTP has no way to list them, so it asks for the `usual` names and for the `numbered` ones.
    """

    listable = False

    def __init__(
        self, client: Client, url: str, usual: Sequence[str], numbered: Callable[[int], str]
    ) -> None:
        self._usual, self._numbered = usual, numbered
        self._client, self._parts = client, urlsplit(url)

    def _url(self, name: str) -> str:
        path = f"{self._parts.path.rstrip('/')}/{quote(name, errors='surrogateescape')}"
        return self._parts._replace(path=path, fragment="").geturl()

    def open(self, name: str) -> Source:
        return open_file(self._client, self._url(name))

    def look(self, below: str, expected: Sequence[str]) -> list[str]:
        return HttpFolder(self._client, self._url(below), expected, self._numbered).names()

    def names(self, below: str = "") -> list[str]:
        """The links on the folder's page, if it has one, and the usual files that answer."""
        names = _persistently(partial(self._linked, below))
        if below:
            return sorted(names)
        refusals = self._probe([name for name in self._usual if name not in names], names)
        rank = 0
        while self._numbered(rank) in names:
            rank += 1
            if self._numbered(rank) not in names:
                self._probe([self._numbered(rank)], names)
        if not names:
            raise (PermissionError if refusals else FileNotFoundError)(
                f"{redacted(self._url(''))}: the server "
                f"{'refuses access to' if refusals else 'has none of'} the usual weight files "
                "here and gives no listing; pass the URL of a file or an index"
            )
        return sorted(names)

    def _probe(self, wanted: Sequence[str], found: set[str]) -> bool:
        """Add the files that exist. Returns whether any was refused."""
        answers = in_parallel(lambda name: _persistently(partial(self._exists, name)), wanted)
        found.update(name for name, exists in zip(wanted, answers, strict=True) if exists)
        return None in answers

    def _exists(self, name: str) -> bool | None:
        try:
            with closing(_Response(self._client, self._url(name), range(64))) as response:
                # Some servers answer every unknown path with a page, and status 200.
                start = response.read(64).lstrip(b"\xef\xbb\xbf \t\r\n")
                return not (response.is_page() and start[:1] in (b"<", b""))
        except FileNotFoundError:
            return False
        except PermissionError:  # which is also how a bucket says that it has no such key
            return None

    def _linked(self, below: str) -> set[str]:
        url = self._url(below)
        try:
            with closing(_Response(self._client, url, None)) as response:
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
