"""The ways in which a folder can be kept."""

import lzma

import fsspec
import pytest

from support import forge
from support.folders import on_disk, under
from support.servers import HttpServer


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with HttpServer(tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture
def everywhere(tmp_path, server):
    """Gives a folder of these files in each way that it can be kept, but the last can't list."""
    memory = fsspec.filesystem("memory")

    def sources(entries, *, unlisted=False):
        yield on_disk(entries, tmp_path)
        yield forge.zipped(entries)
        yield forge.zipped(entries, deflate=True)
        yield lzma.compress(forge.tarred(under("./", entries)), preset=0)
        memory.pipe(under(f"/{tmp_path.name}/", entries))
        yield f"memory://{tmp_path.name}"
        for server.listings in (True, False)[: 1 + unlisted]:
            yield f"{server.url}/{tmp_path.name}/"

    yield sources
    memory.store.clear()
