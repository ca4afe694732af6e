"""Servers on the loopback interface. Each is a context manager that takes the inputs' folder."""

import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import servers as test_servers

LATENCY = 0.05
NGINX_CONFIG = """
daemon off;
master_process off;
user {user} {group};
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    sendfile on;
    server {{ listen 127.0.0.1:{port}; root "{folder}"; {directives} }}
}}
"""


def program(name):
    path = shutil.which(name)
    if path is None:
        raise FileNotFoundError(f"{name} is not on PATH")
    return path


@contextmanager
def nginx(folder, directives=""):
    """Give the URL at which nginx serves a folder."""
    (port,) = test_servers.free_ports(1)
    with tempfile.TemporaryDirectory() as prefix:
        config = Path(prefix, "nginx.conf")
        owner = {"user": Path(prefix).owner(), "group": Path(prefix).group()}
        settings = {"port": port, "folder": folder, "directives": directives}
        config.write_text(NGINX_CONFIG.format(**owner, **settings))
        command = [program("nginx"), "-p", prefix, "-c", config, "-e", Path(prefix, "errors")]
        with subprocess.Popen(command) as server:
            try:
                wait_for(port, server)
                yield f"http://127.0.0.1:{port}"
            finally:
                server.kill()


def wait_for(port, server):
    while server.poll() is None:
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    raise OSError(f"{server.args[0]} did not start")


def throttled(folder):
    """Give the URL of a server that holds each request to 50 MB/s."""
    return nginx(folder, "limit_rate 50000000; sendfile_max_chunk 256k;")


@contextmanager
def distant(folder):
    """Give the URL of a server that waits before each answer."""
    with test_servers.HttpServer(folder) as server:
        server.tamper = lambda request, reply: time.sleep(LATENCY)
        yield server.url


@contextmanager
def s3(folder):
    """Give the `storage_options` that reach SeaweedFS."""
    with (
        tempfile.TemporaryDirectory(dir=folder) as data,
        test_servers.seaweedfs(program("weed"), Path(data), volume_megabytes=2000) as options,
    ):
        yield options
