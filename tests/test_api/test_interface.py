"""The exports, the errors, `Checkpoint` as a mapping, and the choice of backend."""

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping

import pytest

import pthrs
from support import fixtures, forge
from support.fixtures import assert_same

TINY = fixtures.path("tiny.pth")
ERRORS = ["NotACheckpointError", "CorruptCheckpointError", "UnsupportedError", "LimitError"]
EXPORTS = {
    *("load", "load_object", "open", "members", "build_info"),
    *("save", "save_object", "convert", "rewrite"),
    *("check", "stats", "diff", "CheckResult", "StatsResult", "DiffResult"),
    *("Checkpoint", "TensorInfo", "Limits", "Global", "Object", "SparseTensor"),
    *("MaxShardSize", "ShardByDevice", "Piece", "CheckpointError", "CheckpointWarning", *ERRORS),
}


def run(code):
    """What a fresh interpreter prints, with no backend chosen for it."""
    environment = {name: value for name, value in os.environ.items() if name != "PTHRS_BACKEND"}
    command = [sys.executable, "-W", "error", "-c", code, str(TINY)]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


def test_the_public_names():
    assert set(pthrs.__all__) == {*EXPORTS, "__version__"}
    assert {name for name in dir(pthrs) if not name.startswith("_")} - {"torch"} == EXPORTS
    assert all(getattr(pthrs, name).__doc__ for name in EXPORTS)


@pytest.mark.parametrize("name", ERRORS)
def test_errors_are_value_errors_that_survive_pickling(name):
    kind = getattr(pthrs, name)
    assert kind.__mro__[1:3] == (pthrs.CheckpointError, ValueError)
    error = pickle.loads(pickle.dumps(kind("why")))
    assert (type(error), str(error)) == (kind, "why")


def test_a_message_gives_file_tensor_and_entry_and_is_safe_to_print(backend, tmp_path):
    data = forge.checkpoint(
        {"w\x1b[2J" + "x" * 9999: forge.tensor(bytearray(b"values"))}, root="\x07/"
    )
    (path := tmp_path / "bad.pth").write_bytes(forge.flipped(data, b"values"))
    with pytest.raises(
        pthrs.CorruptCheckpointError, match=r"bad\.pth: tensor 'w.*data/0.*CRC.*again"
    ) as caught:
        pthrs.load(path)
    message = str(caught.value)
    assert message.isprintable()
    assert message.count("bad.pth") == 1
    assert len(message) < 1000
    assert str(pickle.loads(pickle.dumps(caught.value))) == message


def test_a_warning_points_at_the_callers_line(backend):
    with pytest.warns(pthrs.CheckpointWarning) as caught:
        pthrs.load(fixtures.path("meta.pth"))
    assert caught[0].filename == __file__


def test_a_checkpoint_is_a_read_only_mapping(backend):
    with pthrs.open(TINY) as checkpoint:
        assert isinstance(checkpoint, Mapping)
        assert (len(checkpoint), list(checkpoint)) == (2, ["w", "b"])
        assert ("w" in checkpoint, "x" in checkpoint, 0 in checkpoint) == (True, False, False)
        assert checkpoint.get("x", 5) == checkpoint.tensors.get("x", 5) == 5
        assert "zip, 2 tensors" in repr(checkpoint)
        for key in ("x", 0):
            with pytest.raises(KeyError):
                checkpoint[key]
        with pytest.raises(TypeError):
            checkpoint["w"] = 0
        arrays = dict(checkpoint.items())
    assert_same(arrays, fixtures.expected("tiny.pth"))
    with pytest.raises(ValueError, match="closed"):
        checkpoint["w"]


def test_an_open_checkpoint_is_a_source_and_stays_open(backend):
    saved = fixtures.expected("last.ckpt")
    model = pthrs.load(fixtures.path("last.ckpt"), root="state_dict")
    with pthrs.open(fixtures.path("last.ckpt")) as checkpoint:
        assert_same(pthrs.load(checkpoint), saved)
        assert_same(pthrs.load(checkpoint, root="state_dict"), model)
        assert_same(dict(pthrs.load_object(checkpoint)["state_dict"]), model)
        assert pthrs.members(checkpoint) == []
        with pthrs.open(checkpoint, root="state_dict") as inner:
            assert_same(pickle.loads(pickle.dumps(inner)).load(), model)
            assert pthrs.open(inner, root="layers.0").root == "state_dict.layers.0"
        assert_same(checkpoint.load(), saved)
        for keywords in ({"variant": "fp16"}, {"root": "auto"}):
            with pytest.raises(TypeError, match=f"open already; pass '{next(iter(keywords))}'"):
                pthrs.load(checkpoint, **keywords)
    with pytest.raises(ValueError, match="closed"):
        pthrs.load(checkpoint)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_no_file_stays_open(backend, tmp_path):
    (cut := tmp_path / "cut.pth").write_bytes(fixtures.data("tiny.pth")[:-9])
    (whole := tmp_path / "whole.pth").write_bytes(fixtures.data("tiny.pth"))
    with pthrs.open(whole) as checkpoint:
        checkpoint.load()
    with pytest.raises(pthrs.CorruptCheckpointError, match="truncated"):
        pthrs.load(cut)
    held = [os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")]
    assert not [path for path in held if path.startswith(str(tmp_path.resolve()))]


@pytest.mark.parametrize(
    ("keyword", "value", "error"),
    [
        ("map_location", "cpu", TypeError),
        ("root", 1, TypeError),
        ("limits", {"max_depth": 1}, TypeError),
        ("progress", "yes", TypeError),
        ("verify", "always", ValueError),
        ("errors", "ignore", ValueError),
        ("threads", 0, ValueError),
        ("backend", "fortran", ValueError),
    ],
)
def test_a_bad_keyword_is_named(keyword, value, error):
    with pytest.raises(error, match=keyword):
        pthrs.load(TINY, **{keyword: value})


def test_the_environment_sets_the_default_backend(backend):
    info = pthrs.build_info()
    assert (info["backend"], info["version"]) == (backend, pthrs.__version__)
    assert (info["simd"] == "none") is (backend == "python")


def test_the_keyword_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("PTHRS_BACKEND", "fortran")
    assert_same(pthrs.load(TINY, backend="python"), fixtures.expected("tiny.pth"))
    with pytest.raises(ValueError, match="PTHRS_BACKEND"):
        pthrs.load(TINY)


def test_without_the_extension_the_fallback_serves_and_rust_is_an_error():
    backend, values, error = run("""
import sys
sys.modules["pthrs._native"] = None
import pthrs
print(pthrs.build_info()["backend"])
print(pthrs.load(sys.argv[1])["b"])
try:
    pthrs.load(sys.argv[1], backend="rust")
except ImportError as error:
    print(error)
""")
    assert (backend, values) == ("python", "[0 1 2]")
    assert "rust backend is not available" in error


def test_a_load_imports_no_optional_package():
    modules = run("import sys, pthrs; pthrs.load(sys.argv[1]); print(*sys.modules, sep='\\n')")
    assert "numpy" in modules
    assert not {"torch", "ml_dtypes", "rich", "fsspec", "dask", "safetensors"} & set(modules)
    assert not [name for name in modules if name.startswith(("pthrs._inspect", "pthrs._notebook"))]
