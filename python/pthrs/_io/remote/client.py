"""Single HTTP requests: options, proxies, redirects, and what a response's headers mean.

It builds on `http.client`, which sends a signed URL as it is written and reads a body straight
into the caller's buffer. urllib3 normalises the one, and copies the other.
"""

import base64
import math
import os
import re
import ssl
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from http.client import HTTPException, HTTPResponse
from http.cookiejar import CookieJar
from typing import Any, NamedTuple, TypeVar
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from ..decompress import Decompressor
from .sockets import Connection, Proxy, Route, keep_idle, take_idle
from .urls import guarded, redacted

T = TypeVar("T")

CHUNK = 1 << 20
DEFAULT_TIMEOUT = 60
_PORTS = {"http": 80, "https": 443}
_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_BUSY = (429, 503)
# From 520 on, they are Cloudflare's for an origin that is out of reach.
_TRANSIENT = (408, 500, 502, 504, 520, 521, 522, 523, 524)
_REFUSALS = {
    401: PermissionError,
    403: PermissionError,
    404: FileNotFoundError,
    410: FileNotFoundError,
}
# Any other label, such as `aws-chunked`, is on the file's own bytes.
_COMPRESSIONS = ("gzip", "deflate", "br", "zstd")
# Only what cannot be sent is quoted, since quoting a signed URL anew would spoil its signature.
_SENT_AS_IS = "!$&'()*+,/:;=?@[]%|^{}`\\"
# Every fsspec file system takes these. They tune caches that are not used here.
_FSSPEC_OPTIONS = {"skip_instance_cache", "use_listings_cache", "block_size", "cache_type"}


class BusyError(ConnectionError):
    """The server is to be asked again later: after `seconds`, if it says when."""

    seconds = 0


class Client:
    """Makes GET requests from any thread. The caller's headers go only to the origin of `url`."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        if unknown := sorted(set(options) - {"headers", "timeout", "ssl"} - _FSSPEC_OPTIONS):
            raise TypeError(
                f"storage_options for HTTP takes headers, timeout and ssl, not {unknown}: aiohttp "
                "is no longer used. Put a login or cookies in headers, and a proxy in https_proxy"
            )
        timeout = options.get("timeout")
        if not isinstance(timeout, int | float | None):
            raise TypeError("timeout takes seconds, such as 300, in place of a ClientTimeout")
        self._ssl = options.get("ssl")
        if not isinstance(self._ssl, ssl.SSLContext | bool | None):
            raise TypeError("ssl takes an ssl.SSLContext, or False")
        self._url = url
        self._options = options
        self._timeout = timeout or DEFAULT_TIMEOUT
        self._routes: dict[tuple[str, str], Route] = {}
        #: Another object each time that a range has got further.
        self.advanced = object()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._url, self._options)

    def get(self, url: str, span: str | None = None, *, reuse: bool = True) -> "Response":
        """Return the response, after any redirects. A passing failure is a `ConnectionError`.

        Args:
            span: The bytes to ask for, as a `Range` header gives them.
            reuse: Keep the connection for another request.
        """
        cookies = CookieJar()
        location = url
        for _ in range(_MOST_REDIRECTS):
            response = _translating(url, self._send, location, span, cookies, reuse)
            # 416 answers for a range that the file does not reach, which the caller must judge.
            if response.status in (200, 206, 416):
                response.url = url
                response.lasting_url = None if cookies or response.is_page() else location
                return response
            response.close()
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                raise response.failure(url)
            given = response.headers["Location"].encode("latin-1").decode(errors="surrogateescape")
            location = _translating(url, urljoin, location, given)
        raise OSError(f"{redacted(url)}: the server redirects it too many times")

    def _send(self, url: str, span: str | None, cookies: CookieJar, reuse: bool) -> "Response":
        parts = urlsplit(url)
        route = self._route(parts)
        headers = self._headers(parts)
        if cookies:
            request = urllib.request.Request(url)
            cookies.add_cookie_header(request)
            headers = request.unredirected_hdrs | headers
        if span:
            headers["Range"] = f"bytes={span}"
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        target = quote(target, safe=_SENT_AS_IS, errors="surrogateescape")
        if route.proxy and not route.tls:
            target = f"http://{_authority(parts)}{target}"
            headers |= route.proxy.headers()

        while True:
            idle = take_idle(route) if reuse else None
            connection = idle or Connection(route, self._timeout)
            connection.timeout = self._timeout
            try:
                raw = connection.request("GET", target, headers)
            except BaseException as error:
                connection.socket.close()
                # The server may have closed an idle one meanwhile.
                if not (idle and isinstance(error, ConnectionError | ssl.SSLEOFError)):
                    raise
            else:
                if raw.status in _REDIRECTS:
                    cookies.extract_cookies(raw, urllib.request.Request(url))
                return Response(url, raw, connection)

    def _headers(self, parts: SplitResult) -> dict[str, str]:
        headers = {"Host": _authority(parts), "User-Agent": "pthrs", "Accept": "*/*"}
        if login := _basic_login(parts):
            headers["Authorization"] = login
        origin = urlsplit(self._url)
        if _is_same_origin(origin, parts):
            if login := _basic_login(origin):
                headers["Authorization"] = login
            for name, value in dict(self._options.get("headers") or {}).items():
                if re.search(r"[\r\n]", str(value)):  # for which http.client would show the value
                    raise ValueError(f"the header {name} holds a line break")
                headers[name.title()] = value
        return headers | {"Accept-Encoding": "identity"}

    def _route(self, parts: SplitResult) -> Route:
        key = (parts.scheme, parts.netloc)
        if key not in self._routes:
            if parts.scheme not in _PORTS or not parts.hostname:
                raise ValueError("it does not lead to a web server")
            tls = self._tls_context() if parts.scheme == "https" else None
            self._routes[key] = Route(parts.hostname, _port(parts), tls, _proxy_for(parts))
        return self._routes[key]

    def _tls_context(self) -> ssl.SSLContext:
        if isinstance(self._ssl, ssl.SSLContext):
            return self._ssl
        bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
        return _default_context(bundle, verify=self._ssl is not False)


@cache
def _default_context(bundle: str | None, verify: bool) -> ssl.SSLContext:
    """Return a context that trusts the usual certificates, and those in a file or folder."""
    context = ssl.create_default_context()
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    # One that cannot be read adds no trust, and matters only to a server that needs it.
    with suppress(OSError):
        if bundle and os.path.isdir(bundle):
            context.load_verify_locations(capath=bundle)
        elif bundle:
            context.load_verify_locations(cafile=bundle)
    return context


def _port(parts: SplitResult) -> int:
    return parts.port or _PORTS[parts.scheme]


def _authority(parts: SplitResult) -> str:
    return parts.netloc.rpartition("@")[2].encode("idna").decode()


def _is_same_origin(origin: SplitResult, other: SplitResult) -> bool:
    """Return whether two URLs are one server's. A move to HTTPS on the usual port counts."""
    before = (origin.scheme, _port(origin))
    after = (other.scheme, _port(other))
    is_upgrade = before == ("http", 80) and after == ("https", 443)
    return origin.hostname == other.hostname and (before == after or is_upgrade)


def _basic_login(parts: SplitResult) -> str | None:
    if parts.username is None:
        return None
    login = unquote(f"{parts.username}:{parts.password or ''}")
    return "Basic " + base64.b64encode(login.encode()).decode()


def _proxy_for(parts: SplitResult) -> Proxy | None:
    """Return the proxy that the environment names for a URL, if any."""
    proxies = urllib.request.getproxies()
    address = proxies.get(parts.scheme) or proxies.get("all")
    if not address or urllib.request.proxy_bypass(_authority(parts)):
        return None
    proxy = urlsplit(address if "://" in address else f"http://{address}")
    if proxy.scheme != "http" or not proxy.hostname:
        raise ValueError("its proxy must be an http:// one; name one, or add the host to no_proxy")
    return Proxy(proxy.hostname, _port(proxy), _basic_login(proxy))


def _translating(url: str, action: Callable[..., T], *arguments: Any) -> T:
    """Run a step of a request, raising errors that say what failed and show no credentials."""

    def run() -> T:
        try:
            return action(*arguments)
        except TimeoutError:
            raise TimeoutError("the server did not answer in time") from None
        except ssl.SSLCertVerificationError as error:
            raise OSError(
                f"its certificate is not trusted ({error.verify_message}); to trust another "
                "authority, name its certificate's file in REQUESTS_CA_BUNDLE"
            ) from None
        except (OSError, HTTPException) as error:
            raise ConnectionError(f"the connection failed: {error}") from None

    return guarded(url, run)


class ContentRange(NamedTuple):
    """The bytes that a body holds, and the size of their file if the server tells it."""

    span: range
    size: int | None


class Response:
    """A response whose headers have come. Close it when done.

    Attributes:
        compression: The one that it declares. Set it to `None` to read the body as it is.
        lasting_url: Where the redirects led, if that can be asked directly.
    """

    def __init__(self, url: str, raw: HTTPResponse, connection: Connection) -> None:
        self.url = url
        self.lasting_url: str | None = None
        self.status = raw.status
        self.headers = raw.headers
        coding = self.headers.get("Content-Encoding", "").lower()
        self.compression = coding if coding in _COMPRESSIONS else None
        self._raw = raw
        self._connection: Connection | None = connection
        self._decompressor: Decompressor | None = None

    def read_raw_into(self, buffer: memoryview) -> int:
        """Read more of the body as it was sent. Return the count, which is 0 only at its end."""
        count = _translating(self.url, self._raw.readinto, buffer)
        if not count and self._raw.length:
            raise ConnectionError(f"{redacted(self.url)}: the connection failed: it broke off")
        return count

    def read_raw(self, most: int) -> bytes:
        """Return the next `most` bytes of the body as it was sent, or all that are left."""
        buffer = memoryview(bytearray(min(most, self._raw.length or most)))
        filled = 0
        while filled < len(buffer) and (count := self.read_raw_into(buffer[filled:])):
            filled += count
        return bytes(buffer[:filled])

    def read_into(self, buffer: memoryview) -> int:
        """As `read_raw_into`, but undoing its `compression`."""
        if self.compression is None:
            return self.read_raw_into(buffer)
        if self.compression == "br":
            raise OSError(f"{redacted(self.url)}: the server sends it as Brotli; download it first")
        if self._decompressor is None:
            kind = "zlib" if self.compression == "deflate" else self.compression
            self._decompressor = Decompressor(kind)
        while not self._decompressor.eof:
            data = b""
            if self._decompressor.needs_input and not (data := self.read_raw(CHUNK)):
                raise ConnectionError(f"{redacted(self.url)}: the connection failed: it broke off")
            if content := self._decompressor.decompress(data, len(buffer)):
                buffer[: len(content)] = content
                return len(content)
        return 0

    def chunks(self) -> Iterator[bytes]:
        """Yield the rest of the body, decompressed."""
        buffer = memoryview(bytearray(CHUNK))
        while count := self.read_into(buffer):
            yield bytes(buffer[:count])

    def close(self) -> None:
        """Keep the connection for another request if the whole body was read, or else close it."""
        connection = self._connection
        self._connection = None
        if connection and self._raw.length == 0 and not self._raw.will_close:
            keep_idle(connection)
        elif connection:
            connection.socket.close()
        self._raw.close()

    def failure(self, url: str) -> OSError:
        """Return the error that its status stands for."""
        text = f"{redacted(url)}: the server answered with HTTP status {self.status}"
        if self.status not in _BUSY + _TRANSIENT:
            return _REFUSALS.get(self.status, OSError)(text)
        seconds = self._seconds_to_wait()
        if seconds <= 0:
            return BusyError(text) if self.status in _BUSY else ConnectionError(text)
        error = BusyError(f"{text}, and asks to be tried again in {seconds} seconds")
        error.seconds = seconds
        return error

    def _seconds_to_wait(self) -> int:
        given = self.headers.get("Retry-After", "").strip()
        if re.fullmatch(r"[0-9]{1,18}(\.[0-9]*)?", given):
            return math.ceil(float(given))
        if (then := self.date("Retry-After")) is not None:
            return math.ceil(then - self.now())
        # The Hugging Face Hub's way: no requests remain, until `t` seconds from now.
        spent = re.search(r"\br=0\s*;\s*t=([0-9]{1,18})", self.headers.get("RateLimit", ""))
        return int(spent[1]) if spent else 0

    def date(self, header: str) -> int | None:
        """Return a header's date in seconds since the epoch, if it has one."""
        with suppress(ValueError, OverflowError):
            if parsed := parsedate_tz(self.headers.get(header, "")):
                return mktime_tz(parsed)
        return None

    def now(self) -> int:
        """Return the time by the server's clock, if it tells it."""
        return self.date("Date") or int(time.time())

    def is_page(self) -> bool:
        return self.headers.get("Content-Type", "").lower().startswith("text/html")

    def content_range(self) -> ContentRange | None:
        """Return what the body holds, if the headers say."""
        if self.status == 200:
            length = self.headers.get("Content-Length", "")
            if length.isdecimal() and self.compression is None:
                return ContentRange(range(int(length)), int(length))
            return None
        given = self.headers.get("Content-Range", "")
        match = re.fullmatch(r"bytes[ =]([0-9]{1,18})-([0-9]{1,18})/([0-9]{1,18}|\*)", given)
        if match is None:
            return None
        size = None if match[3] == "*" else int(match[3])
        return ContentRange(range(int(match[1]), int(match[2]) + 1), size)

    def version(self) -> str | None:
        """Return the server's mark for this content."""
        # A server that compresses an answer may weaken its ETag, or add the coding's name.
        tag = re.sub(r'\AW/|-(gzip|deflate|br|zstd)(?="\Z)', "", self.headers.get("ETag", ""))
        return tag or self.headers.get("Last-Modified")

    def has_strong_etag(self) -> bool:
        """Return whether its ETag changes with any change of the file, however soon."""
        tag = self.headers.get("ETag", "")
        modified = self.date("Last-Modified")
        # nginx makes one of the size and of the time in whole seconds.
        is_of_time = modified is not None and tag.startswith(f'"{modified:x}-')
        return bool(tag) and not tag.startswith("W/") and not is_of_time
