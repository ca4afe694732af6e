"""Over HTTP, versions never mix, nothing leaks, and a wait can always be interrupted."""

import os
import select
import signal
import socket
import threading
import time
from email.utils import formatdate
from urllib.parse import urlsplit

import pytest
import safetensors.numpy
import trustme

import pthrs
from support.fixtures import assert_identical, assert_same
from support.remote import ARRAYS, MIB, NEGATED, noise, replace
from support.servers import LOOPBACK, HttpServer, Reply, _Handler

LONG_AGO = 1_000_000_000


@pytest.mark.parametrize("etag", ['W/"same"', None])
@pytest.mark.parametrize("date", ["none", "always now"])
def test_versions_that_no_mark_tells_apart_never_mix(server, url, etag, date, monkeypatch):
    def tamper(request, reply):
        del reply.headers["ETag"]
        if etag:
            reply.headers["ETag"] = etag
        if date != "none":
            request.date_time_string = lambda: formatdate(LONG_AGO, usegmt=True)
            reply.headers["Last-Modified"] = request.date_time_string()

    monkeypatch.setattr("pthrs._io.remote.http.sleep", lambda seconds: None)
    server.tamper = tamper
    with pthrs.open(url) as checkpoint:
        assert_identical(checkpoint["w0"], ARRAYS["w0"])
        replace(server.folder / "model")
        assert_identical(checkpoint["w2"], ARRAYS["w2"])


@pytest.mark.parametrize("etag", ['W/"same"', f'"{LONG_AGO:x}-1"'])
def test_a_date_is_trusted_once_its_second_is_over(server, url, etag, monkeypatch):
    clock = {"now": LONG_AGO, "modified": LONG_AGO}

    def tamper(request, reply):
        request.date_time_string = lambda: formatdate(clock["now"], usegmt=True)
        reply.headers["ETag"] = etag
        reply.headers["Last-Modified"] = formatdate(clock["modified"], usegmt=True)

    monkeypatch.setattr("pthrs._io.remote.http.sleep", lambda _: clock.update(now=LONG_AGO + 1))
    server.tamper = tamper
    with pthrs.open(url) as checkpoint:
        assert server.bytes_sent < MIB
        replace(server.folder / "model")
        clock["modified"] = clock["now"]
        with pytest.raises(pthrs.CorruptCheckpointError, match="changed after it was opened"):
            checkpoint["w2"]


def test_a_zip_with_no_mark_is_read_by_ranges_and_shows_a_change(server):
    server.tamper = lambda _, reply: reply.headers.pop("ETag")
    pthrs.save(ARRAYS, server.folder / "model.pt")
    pthrs.save(NEGATED, server.folder / "other.pt")
    with pthrs.open(f"{server.url}/model.pt") as checkpoint:
        assert_identical(checkpoint.read("w1", index=slice(5)), ARRAYS["w1"][:5])
        assert server.bytes_sent < MIB
        os.replace(server.folder / "other.pt", server.folder / "model.pt")
        with pytest.raises(pthrs.CorruptCheckpointError, match="changed after it was opened"):
            checkpoint.read("w1", index=slice(200, 205))


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
@pytest.mark.parametrize("call", ["load", "stream", "convert", "rewrite"])
def test_ctrl_c_stops_a_call_while_the_server_stalls(server, call):
    arrays = noise(2, 3 * MIB)
    pthrs.save(arrays, server.folder / "model.pt")
    first, released, outwaited = threading.Lock(), threading.Event(), []

    def tamper(_, reply):
        if len(reply.span) > MIB:
            if first.acquire(blocking=False):
                time.sleep(0.1)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            outwaited.append(not released.wait(10))

    def stream(url):
        with pthrs.open(url) as checkpoint:
            list(checkpoint.stream())

    calls = {
        "load": pthrs.load,
        "stream": stream,
        "convert": lambda url: pthrs.convert(url, server.folder / "out.safetensors"),
        "rewrite": lambda url: pthrs.rewrite(url, server.folder / "out.pt"),
    }
    server.tamper = tamper
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            calls[call](f"{server.url}/model.pt")
    finally:
        signal.signal(signal.SIGINT, handler)
        released.set()
    assert not any(outwaited)


def test_new_tokens_share_connections(server, url):
    ports = set()
    server.tamper = lambda request, _: ports.add(request.client_address[1])
    for number in range(20):
        pthrs.open(url, storage_options={"headers": {"Authorization": f"Bearer {number}"}}).close()
    assert len(ports) == 1


def test_a_redirect_is_followed_again_only_when_its_target_expires(server, url):
    signature = ["first"]

    def tamper(request, reply):
        if request.path == "/latest":
            reply.become_redirect(f"/model?{signature[0]}")
        elif not request.path.endswith(signature[0]):
            reply.become_page(403)

    server.tamper = tamper
    with pthrs.open(f"{server.url}/latest") as checkpoint:
        assert_same(checkpoint.load(threads=1), ARRAYS)
        signature[0] = "second"
        assert_same(checkpoint.load(threads=1), ARRAYS)
    assert [path for path, _ in server.requests].count("/latest") == 2


def test_a_redirect_may_set_a_cookie(server, url):
    def tamper(request, reply):
        if request.headers["Cookie"] != "seen=1":
            reply.become_redirect("/model")
            reply.headers["Set-Cookie"] = "seen=1"

    server.tamper = tamper
    assert_same(pthrs.load(url), ARRAYS)


@pytest.mark.parametrize(
    ("status", "headers", "waited"),
    [(429, {}, 59.6), (503, {}, 59.6), (524, {}, 2.6), (429, {"RateLimit": '"api";r=0;t=40'}, 40)],
)
def test_backs_off_for_up_to_a_minute(tmp_path, monkeypatch, status, headers, waited):
    slept = []
    monkeypatch.setattr("pthrs._io.remote.http.sleep", slept.append)
    with HttpServer(tmp_path) as server:
        server.route = lambda _: Reply(status, headers, b"")
        with pytest.raises(ConnectionError, match=str(status)):
            pthrs.open(f"{server.url}/model")
    assert sum(slept) == pytest.approx(waited)


def test_a_server_that_stops_honouring_ranges_sends_the_file_once(server, url):
    with pthrs.open(url) as checkpoint:
        server.ranges = False
        for name, array in ARRAYS.items():
            assert_identical(checkpoint[name], array)
    assert len(server.requests) == 2


def test_ranges_that_do_not_tell_the_size_are_still_used(server, url):
    def tamper(_, reply):
        if reply.status == 206:
            reply.headers["Content-Range"] = f"bytes {reply.span.start}-{reply.span[-1]}/*"

    server.tamper = tamper
    with pthrs.open(url) as checkpoint:
        assert_identical(checkpoint["w1"], ARRAYS["w1"])
    assert server.bytes_sent < 1.5 * MIB


def test_a_server_that_refuses_a_range_past_the_end(server):
    arrays = {"w": ARRAYS["w0"][0]}
    safetensors.numpy.save_file(arrays, server.folder / "small")
    server.route = lambda request: request.headers["Range"] and Reply(416, {}, b"")
    assert_same(pthrs.load(f"{server.url}/small"), arrays)


def test_a_server_that_answers_every_path_is_not_asked_for_ever(server):
    server.route = lambda _: Reply(200, {}, b'{"error": "token expired"}')
    for path in ("download?id=7", "folder/"):
        with pytest.raises(pthrs.NotACheckpointError):
            pthrs.open(f"{server.url}/{path}")
    assert len(server.requests) < 100


@pytest.fixture
def proxy(tmp_path, monkeypatch):
    """A server with files of its own, which the environment names as the proxy."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    (tmp_path / "proxy").mkdir()
    safetensors.numpy.save_file(NEGATED, tmp_path / "proxy" / "model")
    with HttpServer(tmp_path / "proxy") as proxy:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, proxy.url.replace("//", "//me:hunter2@"))
        yield proxy


def test_uses_the_environments_proxy(server, url, proxy, monkeypatch):
    seen = set()
    proxy.tamper = lambda request, _: seen.add(
        (request.path, request.headers["Proxy-Authorization"])
    )
    assert_same(pthrs.load(url), NEGATED)
    assert seen == {(url, "Basic bWU6aHVudGVyMg==")}
    monkeypatch.setenv("no_proxy", LOOPBACK)
    assert_same(pthrs.load(url), ARRAYS)


def test_tunnels_https_through_the_proxy(server, url, proxy, monkeypatch):
    tunnels, logins = [], set()

    def connect(request):
        tunnels.append(request.path)
        request.close_connection = True
        with socket.create_connection((LOOPBACK, secure.server_port)) as upstream:
            request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other_end = {upstream: request.connection, request.connection: upstream}
            while True:
                ready = select.select(list(other_end), [], [])[0][0]
                if not (data := ready.recv(MIB)):
                    return
                other_end[ready].sendall(data)

    monkeypatch.setattr(_Handler, "do_CONNECT", connect, raising=False)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(server.folder / "ca.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(server.folder / "ca.pem"))
    with HttpServer(server.folder, authority) as secure:
        secure.tamper = lambda request, _: logins.add(request.headers["Proxy-Authorization"])
        assert_same(pthrs.load(f"{secure.url}/model"), ARRAYS)
    assert set(tunnels) == {urlsplit(secure.url).netloc}
    assert logins == {None}


@pytest.mark.parametrize(
    ("options", "step"),
    [({"client_kwargs": {"trust_env": True}}, "https_proxy"), ({"timeout": object()}, "seconds")],
)
def test_aiohttps_options_give_the_upgrade_step(url, options, step):
    with pytest.raises(TypeError, match=step):
        pthrs.open(url, storage_options=options)
