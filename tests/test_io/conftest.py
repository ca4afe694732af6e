"""A web server, and a file on it, for the tests of remote files."""

import pytest
import safetensors.numpy

from support.remote import ARRAYS
from support.servers import HttpServer


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr("pthrs._io.remote.http._PAUSES", (0, 0, 0))
    monkeypatch.setattr("pthrs._io.remote.http._BUSY_PAUSES", (0,) * 8)
    with HttpServer(tmp_path) as server:
        yield server


@pytest.fixture
def url(server):
    """A file with no checksums, so that only the transport can notice a wrong byte."""
    safetensors.numpy.save_file(ARRAYS, server.folder / "model")
    return f"{server.url}/model"
