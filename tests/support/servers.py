"""Servers on the loopback interface: HTTP(S) that counts and can misbehave, a hub, FTP and S3."""

import hashlib
import html
import json
import os
import re
import socket
import ssl
import subprocess
import threading
import time
import warnings
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

LOOPBACK = "127.0.0.1"
# Whatever proxy this machine has, it could not reach these servers.
os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy"), LOOPBACK]))
PAGE = b"<!DOCTYPE html><html><body><a href='help'>Please sign in</a></body></html>"


@dataclass
class Reply:
    """What the server is about to send: `body`, or else the `span` of a file."""

    status: int
    headers: dict
    body: bytes | None = None
    span: range = range(0)
    #: Drop the connection after this many bytes of the body.
    cut: int | None = None

    def become_page(self, status):
        self.status, self.headers, self.body = status, {"Content-Type": "text/html"}, PAGE

    def become_redirect(self, location):
        self.status, self.headers, self.body = 302, {"Location": location}, b""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def do_GET(self):
        server = self.server
        path = server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        reply = server.route(self) or (self.file(path) if path.is_file() else self.other(path))
        server.tamper(self, reply)
        length = len(reply.span if reply.body is None else reply.body)
        server.requests.append((self.path, length))
        self.send_response(reply.status)
        for name, value in {"Content-Length": length, **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if reply.cut is not None and reply.cut < length:
            length, self.close_connection = reply.cut, True
        if reply.body is not None:
            self.wfile.write(reply.body[:length])
        elif length:
            with path.open("rb") as file:
                self.connection.sendfile(file, reply.span.start, length)

    do_HEAD = do_GET

    def file(self, path):
        status = path.stat()
        size, headers = status.st_size, {"ETag": f'"{status.st_mtime_ns}"'}
        asked = re.fullmatch(r"bytes=(\d*)-(\d+)", self.headers.get("Range", ""))
        if not (asked and self.server.ranges):
            return Reply(200, headers, span=range(size))
        if asked[1]:
            span = range(size)[int(asked[1]) : int(asked[2]) + 1]
        else:
            span = range(size)[-int(asked[2]) :]
        if not span:
            return Reply(416, {"Content-Range": f"bytes */{size}"})
        headers["Content-Range"] = f"bytes {span.start}-{span[-1]}/{size}"
        return Reply(206, headers, span=span)

    def other(self, path):
        if not (path.is_dir() and self.server.listings):
            return Reply(404, {"Content-Type": "text/html"}, PAGE)
        if not urlsplit(self.path).path.endswith("/"):
            return Reply(301, {"Location": f"{urlsplit(self.path).path}/"})
        names = [p.name + "/" * p.is_dir() for p in path.iterdir() if not p.name.startswith(".")]
        links = "".join(f'<a href="{html.escape(quote(n))}">x</a>' for n in ["../", "?C=N", *names])
        return Reply(200, {"Content-Type": "text/html"}, f"<html>{links}</html>".encode())


class HttpServer(ThreadingHTTPServer):
    """Serves a folder. `tamper(request, reply)` may change each reply before it is sent."""

    request_queue_size = 64

    def __init__(self, folder, authority=None):
        """With a `trustme.CA`, it speaks HTTPS."""
        super().__init__((LOOPBACK, 0), _Handler)
        self.folder, self.url = folder, f"http://{LOOPBACK}:{self.server_port}"
        if authority:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert(LOOPBACK).configure_cert(context)
            self.socket = context.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
            self.url = self.url.replace("http", "https")
        self.ranges, self.listings = True, False
        self.tamper = lambda request, reply: None
        #: Each request's path, and the length of its answer.
        self.requests = []
        self._connections = []

    def route(self, request):
        """A reply that is not from the folder."""

    def process_request(self, request, address):
        self._connections.append(request)
        super().process_request(request, address)

    @property
    def bytes_sent(self):
        return sum(length for _, length in self.requests)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        for connection in self._connections:
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        self.server_close()


class HubServer(HttpServer):
    """The model `org/model`, as huggingface_hub asks for it. Each commit is a subfolder."""

    def __init__(self, folder):
        super().__init__(folder)
        self.branches = {}

    def commit(self, branch="main"):
        """A new, empty folder, to which the branch now points."""
        self.branches[branch] = os.urandom(20).hex()
        (folder := self.folder / self.branches[branch]).mkdir()
        return folder

    def route(self, request):
        path = urlsplit(request.path).path
        asked = re.fullmatch(r"(?:/api/models)?/org/(\w+)(?:/(\w+)/([^/]+)/?(.*))?", path)
        if not asked:
            return None
        revision, below = unquote(asked[3] or "main"), unquote(asked[4] or "")
        commit = self.branches.get(revision, revision)
        root = self.folder / commit
        if asked[1] != "model":
            return Reply(404, {"X-Error-Code": "RepoNotFound"})
        if not root.is_dir():
            return Reply(404, {"X-Error-Code": "RevisionNotFound"})
        if asked[2] in (None, "revision"):
            return Reply(200, {}, json.dumps({"id": "org/model", "sha": commit}).encode())
        if asked[2] == "resolve" and (root / below).is_file():
            return Reply(302, {"Location": f"{self.url}/{commit}/{quote(below)}"})
        if asked[2] == "tree" and (root / below).is_dir():
            entries = [
                {
                    "type": "directory" if entry.is_dir() else "file",
                    "path": entry.relative_to(root).as_posix(),
                    "size": entry.stat().st_size,
                    "oid": hashlib.sha1(os.fsencode(entry)).hexdigest(),
                }
                for entry in (root / below).iterdir()
            ]
            return Reply(200, {}, json.dumps(entries).encode())
        return Reply(404, {"X-Error-Code": "EntryNotFound"})


def _s3_options(url):
    """With credentials, so that no client looks for any elsewhere."""
    secrets = {"key": "dummy-key", "secret": "dummy-secret"}
    return secrets | {"endpoint_url": url, "client_kwargs": {"region_name": "us-east-1"}}


class Bucket(HttpServer):
    """The S3 bucket `models`. Unlike SeaweedFS, it can hold an object and a folder of one name."""

    def __init__(self, folder, objects):
        super().__init__(folder)
        self.objects, self.options = objects, _s3_options(self.url)

    def route(self, request):
        url = urlsplit(request.path)
        if "list-type" in url.query:
            return self._listing(parse_qs(url.query).get("prefix", [""])[0])
        if (data := self.objects.get(unquote(url.path).removeprefix("/models/"))) is None:
            return Reply(404, {})
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
            return Reply(206, {}, data[int(asked[1]) : int(asked[2]) + 1])
        return Reply(200, {}, data)

    def _listing(self, prefix):
        found = (re.match(f"{re.escape(prefix)}[^/]*(/?)", key) for key in self.objects)
        entries = {
            f"<CommonPrefixes><Prefix>{m[0]}</Prefix></CommonPrefixes>"
            if m[1]
            else f"<Contents><Key>{m[0]}</Key><Size>{len(self.objects[m[0]])}</Size></Contents>"
            for m in filter(None, found)
        }
        return Reply(200, {}, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode())


@contextmanager
def ftp_server(folder):
    """Gives its URL."""
    # It is built on asyncore.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        from pyftpdlib import authorizers, handlers, ioloop, servers

    class Handler(handlers.FTPHandler):
        authorizer = authorizers.DummyAuthorizer()

    Handler.authorizer.add_user("me", "hunter2", os.fspath(folder))
    loop, done = ioloop.IOLoop(), threading.Event()
    server = servers.FTPServer((LOOPBACK, 0), Handler, ioloop=loop)

    def serve():
        while not done.is_set():
            loop.loop(0.01, blocking=False)

    (thread := threading.Thread(target=serve)).start()
    try:
        yield f"ftp://me:hunter2@{LOOPBACK}:{server.address[1]}"
    finally:
        done.set()
        thread.join()
        server.close_all()


def free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


@contextmanager
def seaweedfs(program, folder, volume_megabytes=64):
    """An S3 server. Gives the `storage_options` that reach it."""
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": "dummy-key", "secretKey": "dummy-secret"}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("master", "volume", "filer", "s3")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [program, "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"]
    command += [f"-ip={LOOPBACK}", f"-ip.bind={LOOPBACK}", f"-s3.ip.bind={LOOPBACK}"]
    command += ["-master.telemetry=false", "-volume.minFreeSpace=0"]
    command += [f"-master.volumeSizeLimitMB={volume_megabytes}"]
    command += ["-s3.port.iceberg=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(
            command, cwd=folder, stdout=log, stderr=log, env={"HOME": os.fspath(folder)}
        ) as server,
    ):
        try:
            for _ in range(600):
                assert server.poll() is None, (folder / "log").read_text()
                with suppress(OSError), socket.create_connection((LOOPBACK, ports["s3.port"])):
                    break
                time.sleep(0.1)
            yield _s3_options(f"http://{LOOPBACK}:{ports['s3.port']}")
        finally:
            server.kill()
            for port in ports.values():
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()
