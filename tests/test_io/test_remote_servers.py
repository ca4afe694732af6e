"""What real deployments add to HTTP: TLS, rate limits, signatures, replicas and compression."""

import gzip
import itertools
import ssl
import threading
import zlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import safetensors.numpy
import trustme

import pthrs
from support import folders
from support.fixtures import assert_identical, assert_same
from support.remote import ARRAYS, MIB, NEGATED, replace
from support.servers import HttpServer


@pytest.fixture
def https(tmp_path, monkeypatch):
    for variable in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(variable, raising=False)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    safetensors.numpy.save_file(ARRAYS, tmp_path / "model")
    with HttpServer(tmp_path, authority) as server:
        yield server


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_https_trusts_the_authority_that_the_environment_names(https, monkeypatch, variable):
    monkeypatch.setenv(variable, str(https.folder / "ca.pem"))
    assert_same(pthrs.load(f"{https.url}/model"), ARRAYS)
    assert_same(pthrs.load(f"simplecache::{https.url}/model"), ARRAYS)
    folders.copied("hub_bin", https.folder)
    folders.assert_is_model(pthrs.load(f"{https.url}/hub_bin"))


@pytest.mark.parametrize("bundle", [None, "other.pem", "absent.pem"])
def test_https_refuses_any_other_authority(https, monkeypatch, bundle):
    trustme.CA().cert_pem.write_to_path(https.folder / "other.pem")
    if bundle:
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(https.folder / bundle))
    with pytest.raises(OSError, match=r"/model: its certificate is not trusted.*REQUESTS_CA"):
        pthrs.open(f"{https.url}/model")
    assert not https.requests


def test_the_callers_own_trust_comes_before_the_environments(https, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(https.folder / "ca.pem"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    options = {"ssl": context, "skip_instance_cache": True}
    with pytest.raises(OSError, match="not trusted"):
        pthrs.open(f"{https.url}/model", storage_options=options)
    context.load_verify_locations(https.folder / "ca.pem")
    assert_same(pthrs.load(f"{https.url}/model", storage_options=options), ARRAYS)


@pytest.fixture
def slept(monkeypatch):
    """The seconds of each wait, none of which is taken."""
    seconds = []
    monkeypatch.setattr("pthrs._io.remote.http.sleep", seconds.append)
    return seconds


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("form", ["seconds", "date"])
def test_waits_as_long_as_the_server_asks(server, url, slept, status, form):
    def tamper(request, reply):
        # Each request is refused more often than a failure is tried again.
        if len(server.requests) % 6 < 5:
            reply.become_page(status)
            request.date_time_string = lambda: "Sun, 06 Nov 1994 08:49:30 GMT"
            reply.headers["Retry-After"] = "Sun, 06 Nov 1994 08:49:37 GMT" if form == "date" else 7

    server.tamper = tamper
    assert_same(pthrs.load(url, threads=1), ARRAYS)
    assert slept == [7] * 15


@pytest.mark.parametrize(
    ("asked", "waits", "said"),
    [(25, [25, 25], "again in 25 s"), (3600, [], "again in 3600 s"), ("soon", [0] * 8, "429$")],
)
def test_does_not_wait_for_ever(server, url, slept, asked, waits, said):
    def tamper(_, reply):
        reply.become_page(429)
        reply.headers["Retry-After"] = asked

    server.tamper = tamper
    with pytest.raises(ConnectionError, match=said):
        pthrs.open(url)
    assert slept == waits


SIGNED = "/%6dodel?Credential=key%2F2024%2Fs3&name=%27a%27%3B%7E&Signature=a%2Bb%3D"


@pytest.mark.parametrize(
    ("location", "arrives"),
    [(SIGNED, SIGNED), ("/model?name=a b&key=%2F", "/model?name=a%20b&key=%2F")],
    ids=["signed", "with a space"],
)
def test_follows_a_redirect_as_it_is_given(server, url, location, arrives):
    def tamper(request, reply):
        if request.path == "/latest":
            reply.become_redirect(location)
        elif request.path != arrives:
            reply.become_page(403)

    server.tamper = tamper
    assert_same(pthrs.load(f"{server.url}/latest"), ARRAYS)
    assert_same(pthrs.load(f"{server.url}{arrives}"), ARRAYS)


def test_a_token_does_not_follow_a_redirect_to_another_server(server, url):
    seen = set()
    server.tamper = lambda request, _: seen.add(request.headers["Private-Token"])
    with HttpServer(server.folder) as front:
        front.tamper = lambda _, reply: reply.become_redirect(url)
        options = {"headers": {"PRIVATE-TOKEN": "s3cret"}}
        assert_same(pthrs.load(f"{front.url}/model", storage_options=options), ARRAYS)
    assert seen == {None}


def as_replicas(server, by):
    """Three take turns, by request or by connection. Gives the number of the one that answers."""
    turns, connection = itertools.cycle(range(3)), threading.local()

    def replica():
        if by == "request" or not hasattr(connection, "replica"):
            connection.replica = next(turns)
        return connection.replica

    server.tamper = lambda _, reply: reply.headers.update(ETag=f'"{replica()}"')


@pytest.mark.parametrize("by", ["request", "connection"])
def test_reads_from_replicas_with_different_etags(server, url, by):
    as_replicas(server, by)
    folders.copied("hub_bin", server.folder)
    folders.assert_is_model(pthrs.load(f"{server.url}/hub_bin/"))
    assert_same(pthrs.load(url), ARRAYS)


def test_other_processes_read_from_replicas(server, url):
    as_replicas(server, "request")
    policy = pthrs.MaxShardSize(2 * MIB)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pthrs.convert(url, server.folder / "out", policy=policy, executor=pool)
    files = sorted((server.folder / "out").glob("*.safetensors"))
    loaded = {k: v for file in files for k, v in safetensors.numpy.load_file(file).items()}
    np.testing.assert_equal(loaded, ARRAYS)


def test_never_mixes_replicas_that_hold_different_versions(server, url):
    other = safetensors.numpy.save(NEGATED)

    def tamper(_, reply):
        reply.headers["Last-Modified"] = "Sun, 06 Nov 1994 08:49:30 GMT"
        if len(server.requests) % 2:
            reply.headers["ETag"], reply.body = '"new"', other[reply.span.start : reply.span.stop]

    server.tamper = tamper
    assert_same(pthrs.load(url), ARRAYS)


def test_an_etag_that_never_returns_names_the_way_round(server, url):
    tags = itertools.count()
    server.tamper = lambda _, reply: reply.headers.update(ETag=f'"{next(tags)}"')
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"different ETags.* simplecache::"):
        pthrs.load(url)
    assert_same(pthrs.load(f"simplecache::{url}"), ARRAYS)


def test_a_changed_file_is_not_asked_for_over_and_over(server, url):
    with pthrs.open(url) as checkpoint:
        replace(server.folder / "model")
        for name in ARRAYS:
            server.requests.clear()
            with pytest.raises(pthrs.CorruptCheckpointError, match="changed after it was opened"):
                checkpoint[name]
    assert len(server.requests) <= 2


@pytest.mark.parametrize(
    ("label", "encode"),
    [
        ("aws-chunked", None),
        ("UTF-8", None),
        ("gzip", None),
        ("gzip", gzip.compress),
        ("deflate", zlib.compress),
    ],
)
def test_keeps_to_ranges_whatever_their_encoding(server, url, label, encode):
    data, asked = (server.folder / "model").read_bytes(), set()

    def tamper(request, reply):
        asked.add(request.headers["Accept-Encoding"])
        if encode is None:
            reply.headers["Content-Encoding"] = label
        elif len(reply.span) > 1000:
            reply.headers["Content-Encoding"] = label
            reply.headers["ETag"] = f'W/{reply.headers["ETag"][:-1]}-{label}"'
            reply.body = encode(data[reply.span.start : reply.span.stop], 0)

    server.tamper = tamper
    with pthrs.open(url) as checkpoint:
        assert_identical(checkpoint.read("w1", index=np.s_[:100]), ARRAYS["w1"][:100])
        assert server.bytes_sent < MIB // 2
        assert_same(checkpoint.load(), ARRAYS)
    assert asked == {"identity"}


@pytest.mark.parametrize("ranges", [True, False])
def test_reads_files_that_are_stored_compressed(server, url, ranges):
    files = [server.folder / "model", *folders.copied("hub_bin", server.folder).iterdir()]
    for file in files:
        file.write_bytes(gzip.compress(file.read_bytes(), 1))
    server.ranges = ranges
    server.tamper = lambda _, reply: (
        reply.body or reply.headers.update({"Content-Encoding": "gzip"})
    )
    assert_same(pthrs.load(url), ARRAYS)
    folders.assert_is_model(pthrs.load(f"{server.url}/hub_bin/"))
