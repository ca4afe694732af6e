"""Single requests over HTTP.

They go through fsspec's session, so `storage_options` mean what they do there. Its `cat_file`
will not do: it returns whatever body comes, be it the whole file or another version.
"""

import math
import os
import re
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from functools import cache, partial
from typing import Any
from urllib.parse import quote

from ..._base.extras import require
from .connection import Connection, awaited, fsspec
from .urls import guarded, redacted

CHUNK = 1 << 20
# aiohttp's own default bounds a whole response, which a large tensor may outlast.
_SILENCE_SECONDS = 60
_TRANSIENT = (408, 429, 500, 502, 503, 504)
_REFUSALS = {
    401: PermissionError,
    403: PermissionError,
    404: FileNotFoundError,
    410: FileNotFoundError,
}


# What aiohttp undoes. Any other label, such as `aws-chunked`, is on the file's own bytes.
_COMPRESSIONS = ("gzip", "deflate", "br", "zstd")
_LEGAL = "!$&'()*+,/:;=?@[]"
_WELL_FORMED = re.compile(rf"(?:[\w.~{re.escape(_LEGAL)}-]|%[0-9A-Fa-f]{{2}})*", re.ASCII)


class BusyError(ConnectionError):
    """The server is to be asked again, but not for some time."""

    seconds = 0


def _library(name: str = "aiohttp") -> Any:
    return require(name, extra="remote", purpose="reading over HTTP")


@cache
def _request_class() -> Any:
    """Requests that quote only what cannot be sent, such as a space in a redirect."""

    class Request(_library().ClientRequest):  # type: ignore[misc]
        def __init__(self, method: str, url: Any, **keywords: Any) -> None:
            target = quote(url.raw_path_qs, safe=_LEGAL + "%|^{}`\\", errors="surrogateescape")
            if target != url.raw_path_qs:
                url = type(url)(f"{url.origin()}{target}", encoded=True)
            super().__init__(method, url, **keywords)

    return Request


@cache
def _trusting(bundle: str) -> ssl.SSLContext:
    """The usual certificates, and those in a file or folder."""
    context = ssl.create_default_context()
    # One that cannot be read adds no trust, and matters only to a server that needs it.
    with suppress(OSError):
        context.load_verify_locations(**{"capath" if os.path.isdir(bundle) else "cafile": bundle})
    return context


class Client:
    """Makes GET requests from any thread."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        filesystem, self.aiohttp = fsspec().filesystem, _library()
        self._arguments, self.defaults = (url, options), dict[str, Any]()
        session = options.get("client_kwargs") or {}
        if "get_client" not in options:
            # Quoting a signed URL anew would spoil its signature.
            as_given = {"requote_redirect_url": False, "request_class": _request_class()}
            options = {**options, "client_kwargs": as_given | session}
            bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
            chosen = {"connector", "verify_ssl", "ssl_context", "fingerprint"} & {
                *options,
                *session,
            }
            if bundle and not chosen:
                self.defaults["ssl"] = _trusting(bundle)
        if "timeout" not in session:
            patience = {"sock_connect": _SILENCE_SECONDS, "sock_read": _SILENCE_SECONDS}
            self.defaults["timeout"] = self.aiohttp.ClientTimeout(**patience)
        protocol = url.partition(":")[0].lower()
        self.system = Connection(url, partial(filesystem, protocol, **options))
        #: Another object each time that a range has got further.
        self.advanced = object()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, self._arguments


class Response:
    """One request. A failure that is worth another attempt is a `ConnectionError`.

    Args:
        decode: Undo a compression that the response declares.
        last: Do not use this connection again.
    """

    def __init__(
        self,
        client: Client,
        url: str,
        span: range | None,
        *,
        decode: bool = True,
        last: bool = False,
    ) -> None:
        self._aiohttp, self._system, self._url = client.aiohttp, client.system(), url
        options = {**client.defaults, **self._system.kwargs}
        headers = {**(options.get("headers") or {}), "Accept-Encoding": "identity"}
        if span is not None:
            headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
        if last:
            headers["Connection"] = "close"
        options |= {"headers": headers, "auto_decompress": decode, "raise_for_status": False}
        self._response = self._run(self._send, options)
        self.status: int = self._response.status
        self.headers: Mapping[str, str] = self._response.headers
        coding = self.headers.get("Content-Encoding", "").lower()
        #: The compression that the response declares, if any.
        self.compression = coding if coding in _COMPRESSIONS else None
        self._decoded = decode and self.compression is not None
        # 416 answers for a range that the file does not reach, which the caller must judge.
        if self.status not in (200, 206, 416):
            self.close()
            raise self._failure()

    def _failure(self) -> OSError:
        text = f"{redacted(self._url)}: the server answered with HTTP status {self.status}"
        if self.status not in _TRANSIENT:
            return _REFUSALS.get(self.status, OSError)(text)
        if (seconds := self._retry_after()) <= 0:
            return ConnectionError(text)
        error = BusyError(f"{text}, and asks to be tried again in {seconds} seconds")
        error.seconds = seconds
        return error

    def _retry_after(self) -> int:
        given = self.headers.get("Retry-After", "").strip()
        if re.fullmatch(r"[0-9]{1,18}(\.[0-9]*)?", given):
            return math.ceil(float(given))
        with suppress(ValueError, OverflowError):
            # By the server's clock, if it tells the time.
            then, now = parsedate_tz(given), parsedate_tz(self.headers.get("Date", ""))
            if then:
                return math.ceil(mktime_tz(then) - (mktime_tz(now) if now else time.time()))
        return 0

    def _run(self, coroutine: Callable[..., Any], *args: Any) -> Any:
        def run() -> Any:
            aiohttp = self._aiohttp
            try:
                return awaited(self._system.loop, partial(coroutine, *args))
            except TimeoutError:
                raise TimeoutError("the server did not answer in time") from None
            except aiohttp.ClientConnectorCertificateError as error:
                raise OSError(
                    f"its certificate is not trusted ({error.certificate_error}); to trust "
                    "another authority, name its certificate's file in REQUESTS_CA_BUNDLE"
                ) from None
            except aiohttp.ClientSSLError:
                raise
            except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
                raise ConnectionError(f"the connection failed: {error}") from None

        return guarded(self._url, run)

    async def _send(self, options: Mapping[str, Any]) -> Any:
        # A query may be a signature, of the URL exactly as it is written.
        if "?" in self._url and _WELL_FORMED.fullmatch(self._url):
            url = _library("yarl").URL(self._url, encoded=True)
        else:
            url = self._system.encode_url(self._url)
        return await (await self._system.set_session()).get(url, **options)

    async def _receive(self, most: int, seconds: float) -> bytes:
        parts, due = list[bytes](), time.monotonic() + seconds
        try:
            while most and (part := await self._response.content.read(most)):
                parts.append(part)
                most = most - len(part) if time.monotonic() < due else 0
        except self._aiohttp.ClientError:
            # What arrived before a break is good, and the next read fails in the same way.
            if not parts:
                raise
        return b"".join(parts)

    def read(self, most: int = CHUNK, seconds: float = math.inf) -> bytes:
        """More of the body, or nothing at its end. After `seconds` it waits for only a byte."""
        data: bytes = self._run(self._receive, most, seconds)
        return data

    def close(self) -> None:
        self._system.loop.call_soon_threadsafe(self._response.close)

    def is_page(self) -> bool:
        return self.headers.get("Content-Type", "").lower().startswith("text/html")

    def extent(self) -> tuple[range, int] | None:
        """The bytes that the body holds and the size of their file, if the headers say."""
        if self.status == 200:
            length = self.headers.get("Content-Length", "")
            known = length.isdecimal() and not self._decoded
            return (range(int(length)), int(length)) if known else None
        given = self.headers.get("Content-Range", "")
        match = re.fullmatch(r"bytes[ =]([0-9]{1,18})-([0-9]{1,18})/([0-9]{1,18})", given)
        return (range(int(match[1]), int(match[2]) + 1), int(match[3])) if match else None

    def version(self) -> str | None:
        # A server that compresses an answer may weaken its ETag, or add the coding's name.
        tag = re.sub(r'\AW/|-(gzip|deflate|br|zstd)(?="\Z)', "", self.headers.get("ETag", ""))
        return tag or self.headers.get("Last-Modified")
