"""Options and fixtures for the whole suite."""

import importlib
import os
import shutil

import pytest

# Here, so that worker processes have it too. No S3 client is to ask a cloud's metadata service.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

BACKENDS = ("rust", "python")


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", choices=BACKENDS, help="default: both")
    parser.addoption("--opt-in", action="store_true", help="also run the tests marked opt_in")
    parser.addoption("--libraries", action="store_true", help="also run those marked libraries")
    parser.addoption("--vllm", action="store_true", help="also run those marked vllm")
    parser.addoption(
        "--require-external",
        action="store_true",
        help="fail, rather than skip, where PyTorch or another external tool is missing",
    )


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", metafunc.config.option.backend or BACKENDS, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "external" in item.fixturenames:
            item.add_marker(pytest.mark.external)
        if "library" in item.fixturenames:
            item.add_marker(pytest.mark.libraries)
            # Their deprecations are not ours to fail on.
            for action in ("ignore", "error::pthrs.CheckpointWarning"):
                item.add_marker(pytest.mark.filterwarnings(action))
            if not config.option.libraries:
                item.add_marker(pytest.mark.skip(reason="run by scripts/test-libraries"))
        if item.get_closest_marker("vllm") and not config.option.vllm:
            item.add_marker(pytest.mark.skip(reason="run by scripts/test-vllm"))
        if item.get_closest_marker("opt_in") and not config.option.opt_in:
            item.add_marker(pytest.mark.skip(reason="needs --opt-in"))


@pytest.fixture
def backend(request, monkeypatch):
    """Each backend in turn, made the default for this process and those it starts."""
    monkeypatch.setenv("PTHRS_BACKEND", request.param)
    return request.param


class External:
    """Packages and programs that the plain test command does not install."""

    def __init__(self, required):
        self._missing = pytest.fail if required else pytest.skip

    def module(self, name):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError:
            self._missing(f"needs the package {name}")

    def program(self, name):
        return shutil.which(name) or self._missing(f"needs the program {name}")


@pytest.fixture(scope="session")
def external(request):
    return External(request.config.option.require_external)


@pytest.fixture(scope="session")
def torch(external):
    return external.module("torch")


@pytest.fixture(scope="module")
def client(external):
    """A Dask cluster of two processes."""
    distributed = external.module("distributed")
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", **settings) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="session")
def s3_options(external, tmp_path_factory):
    """fsspec's options for an S3 server on this machine, which has the bucket `models`."""
    from support.servers import seaweedfs

    s3fs, program = external.module("s3fs"), external.program("weed")
    with seaweedfs(program, tmp_path_factory.mktemp("s3")) as options:
        s3fs.S3FileSystem(**options).mkdir("models")
        yield options


@pytest.fixture(scope="session")
def library():
    """Imports a package for the tests of scripts/test-libraries, which fail if it is missing."""
    return importlib.import_module
