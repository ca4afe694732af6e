"""Connections to web servers and proxies, whose waits can be cancelled, and their reuse."""

import atexit
import errno
import io
import os
import selectors
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.client import HTTPConnection, HTTPResponse
from typing import Any, NamedTuple, TypeVar

from ..._base.cancellation import POLL_SECONDS, raise_if_cancelled

T = TypeVar("T")

_MOST_IDLE = 32
# A router may forget a quiet connection without telling either end.
_LONGEST_IDLE_SECONDS = 15


class Proxy(NamedTuple):
    host: str
    port: int
    authorization: str | None

    def headers(self) -> dict[str, str]:
        return {"Proxy-Authorization": self.authorization} if self.authorization else {}


class Route(NamedTuple):
    """Where a connection leads. It holds no token, so callers can share connections."""

    host: str
    port: int
    tls: ssl.SSLContext | None
    proxy: Proxy | None


class Connection:
    """A socket for one request at a time. `timeout` is the longest silence that it bears."""

    def __init__(self, route: Route, timeout: float) -> None:
        self.route = route
        self.timeout = timeout
        self.idle_since = 0.0
        peer = route.proxy or route
        self.socket = self._connect(peer.host, peer.port)
        try:
            if route.tls:
                self._start_tls(route.tls)
        except BaseException:
            self.socket.close()
            raise

    def wait_for(self, operation: Callable[..., T], *arguments: Any) -> T:
        """Repeat an operation that times out quickly, until it succeeds or `timeout` is over."""
        deadline = time.monotonic() + self.timeout
        while True:
            raise_if_cancelled()
            try:
                return operation(*arguments)
            except TimeoutError as error:
                # One with a number is the system's, which has given the connection up.
                if error.errno or time.monotonic() > deadline:
                    raise

    def _connect(self, host: str, port: int) -> socket.socket:
        """Return a socket for the first of a host's addresses that answers."""
        *others, last = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        for family, _, _, _, address in others:
            with suppress(OSError):
                return self._connect_to(family, address)
        return self._connect_to(last[0], last[4])

    def _connect_to(self, family: int, address: Any) -> socket.socket:
        opened = socket.socket(family)
        try:
            opened.setblocking(False)
            with suppress(BlockingIOError):
                opened.connect(address)
            self.wait_for(_finish_connecting, opened)
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            opened.settimeout(POLL_SECONDS)
        except BaseException:
            opened.close()
            raise
        return opened

    def _start_tls(self, context: ssl.SSLContext) -> None:
        host, port, _, proxy = self.route
        if proxy:
            target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            with self.request("CONNECT", target, {"Host": target, **proxy.headers()}) as answer:
                if answer.status != 200:
                    raise OSError(errno.EACCES, f"the proxy answered with status {answer.status}")
        secured = context.wrap_socket(
            self.socket, server_hostname=host, do_handshake_on_connect=False
        )
        self.socket = secured
        self.wait_for(secured.do_handshake)

    def request(self, method: str, target: str, headers: Mapping[str, str]) -> HTTPResponse:
        """Send a request, and return its response once the headers have come."""
        exchange = HTTPConnection(self.route.host, self.route.port)
        exchange.sock = _BorrowedSocket(self)
        exchange.request(method, target, headers=headers)
        return exchange.getresponse()


def _finish_connecting(opened: socket.socket) -> None:
    with selectors.DefaultSelector() as selector:
        selector.register(opened, selectors.EVENT_WRITE)
        if not selector.select(POLL_SECONDS):
            raise TimeoutError
    if number := opened.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(number, os.strerror(number))


class _BorrowedSocket(io.RawIOBase):
    """What `http.client` takes for a socket. Closing it leaves the connection open."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def sendall(self, data: bytes) -> None:
        while data:
            sent = self._connection.wait_for(self._connection.socket.send, data)
            data = data[sent:]

    def makefile(self, mode: str) -> io.BufferedReader:
        return _PromptReader(_BorrowedSocket(self._connection))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._connection.wait_for(self._connection.socket.recv_into, buffer)


class _PromptReader(io.BufferedReader):
    """Gives what has arrived without waiting for more, so that a break loses none of it."""

    def readinto(self, buffer: Any) -> int:
        return self.readinto1(buffer)


# Oldest first. Whoever removes one from the list has it, so there is no lock for a fork to hold.
_idle: list[Connection] = []


def take_idle(route: Route) -> Connection | None:
    """Return a connection that an earlier request left, if there is one."""
    oldest = time.monotonic() - _LONGEST_IDLE_SECONDS
    for connection in reversed(_idle.copy()):
        if connection.route == route and connection.idle_since > oldest:
            with suppress(ValueError):
                _idle.remove(connection)
                return connection
    return None


def keep_idle(connection: Connection) -> None:
    """Keep a connection for another request, at the cost of the oldest if there are many."""
    connection.idle_since = time.monotonic()
    _idle.append(connection)
    _close_idle(keep=_MOST_IDLE)


def _close_idle(keep: int = 0) -> None:
    with suppress(IndexError):
        while len(_idle) > keep:
            _idle.pop(0).socket.close()


atexit.register(_close_idle)
if hasattr(os, "register_at_fork"):
    # A child that used its parent's connections would take the parent's answers.
    os.register_at_fork(after_in_child=_close_idle)
