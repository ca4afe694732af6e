"""`convert`: values, selection, what it refuses, damage, limits and streaming."""

import gzip
import json
import sys
import sysconfig
import warnings
import zlib

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from pthrs._read import reader
from pthrs._write import copying
from support import fixtures, forge, serving
from support.fixtures import assert_same
from support.model_folders import built
from support.writing import OUTPUTS, arrays, contents, forged, whole, written

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(params=["whole", "chunked"])
def chunking(request, monkeypatch):
    """Small tensors as they are, and then treated as large ones are."""
    if request.param == "chunked":
        monkeypatch.setattr(copying, "CHUNK_BYTES", 512)
        monkeypatch.setattr(reader, "ROUND_BYTES", 2048)


@pytest.mark.parametrize("name", sorted(set(fixtures.COMPLETE) - {"sparse.pth"}))
def test_every_sample_keeps_pytorchs_values(tmp_path, monkeypatch, name):
    monkeypatch.setattr(copying, "CHUNK_BYTES", 256)
    dtype = "float32" if name == "quantized.pth" else None
    (path,) = pthrs.convert(fixtures.path(name), tmp_path / "out.pt", dtype=dtype)
    assert_same(pthrs.load(path), fixtures.expected(name))
    if dtype is None:
        stored = {name: info.dtype for name, info in pthrs.open(path).tensors.items()}
        assert stored == fixtures.stored_dtypes(name)


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_the_same_tensors_give_the_same_bytes_from_any_container(tmp_path, kind, dtype):
    name, keywords = OUTPUTS[kind]
    wanted = written(pthrs.save(arrays(), tmp_path / name, dtype=dtype, **keywords))
    value = {name: forge.tensor(array) for name, array in arrays().items()}
    pthrs.save(arrays(), tmp_path / "split", policy=pthrs.MaxShardSize(1000, split=True))
    for source in (
        forge.checkpoint(value),
        forge.checkpoint(value, deflate=True),
        forge.checkpoint(value, byteorder="big"),
        gzip.compress(forge.legacy(value)),
        tmp_path / "split",
    ):
        paths = pthrs.convert(source, tmp_path / name, dtype=dtype, overwrite=True, **keywords)
        assert written(paths) == wanted


@pytest.mark.parametrize("kind", OUTPUTS)
def test_the_backend_makes_no_difference(tmp_path, kind):
    (name, keywords), source = OUTPUTS[kind], fixtures.path("model.pth")
    keywords = {"dtype": "float16", "overwrite": True, **keywords}
    wanted = written(pthrs.convert(source, tmp_path / name, backend="python", **keywords))
    assert written(pthrs.convert(source, tmp_path / name, threads=3, **keywords)) == wanted


def test_selection_renaming_and_casting(tmp_path):
    value = {"epoch": 1, "state_dict": {n: forge.tensor(a) for n, a in arrays().items()}}
    (path,) = pthrs.convert(
        forge.checkpoint(value),
        tmp_path / "a.safetensors",
        root="auto",
        names=["odd", "half", "embed"],
        exclude="e*",
        rename={"odd": "half", "half": "odd"},
        dtype="float64",
        cast="all",
    )
    wanted = {"half": arrays()["odd"].astype("f8"), "odd": arrays()["half"].astype("f8")}
    assert_same(dict(sorted(safetensors.numpy.load_file(path).items())), wanted)


def test_tied_weights_stay_tied_when_the_first_name_is_left_out(tmp_path):
    weight = forge.tensor(np.arange(1000.0))
    source = forge.checkpoint({"a": weight, "b": weight, "c": weight})
    (path,) = pthrs.convert(source, tmp_path / "a.pt", exclude="a", rename=str.upper)
    assert {n: t.alias_of for n, t in pthrs.open(path).tensors.items()} == {"B": None, "C": "B"}
    assert path.stat().st_size < 10_000


def test_metadata_is_carried_over_unless_given(tmp_path):
    header = {"author": "me", "DCP_VERSION": "1.0"}
    source = safetensors.numpy.save({"a": np.ones(2)}, header)
    for given, wanted in ((None, {"author": "me"}), ({}, {}), ({"x": "y"}, {"x": "y"})):
        (path,) = pthrs.convert(source, tmp_path / "a.safetensors", metadata=given, overwrite=True)
        with safetensors.safe_open(path, "np") as file:
            assert file.metadata() == {"format": "pt", **wanted}


def test_bfloat16_and_float8_need_no_ml_dtypes(tmp_path):
    script = """
        sys.modules["ml_dtypes"] = None
        pthrs.convert(sys.argv[1], sys.argv[2], names="*float*")
        pthrs.save({"a": np.ones(2)}, sys.argv[3], dtype="bfloat16")
    """
    serving.run(script, fixtures.path("dtypes.pth"), tmp_path / "a.safetensors", tmp_path / "b.pt")
    wanted = {n: a for n, a in fixtures.expected("dtypes.pth").items() if "float" in n}
    assert_same(pthrs.load(tmp_path / "a.safetensors"), wanted)
    assert all(n == t.dtype for n, t in pthrs.open(tmp_path / "a.safetensors").tensors.items())
    assert pthrs.open(tmp_path / "b.pt").tensors["a"].dtype == "bfloat16"


ONES = forge.tensor(np.ones(2, np.float32))
ONE_RANK = forge.Call("torch.distributed.tensor.DTensor", state=(None, {"_local_tensor": ONES}))


@pytest.mark.parametrize(
    ("source", "message", "kept"),
    [
        (fixtures.data("meta.pth"), "meta", ["real"]),
        (forge.checkpoint({"a": ONES}, crc=lambda name: "/data/" not in name), "skip_data", []),
        (forge.checkpoint({"a": ONE_RANK, "b": forge.tensor([1])}), "one rank's part", ["b"]),
        (forge.checkpoint({"a": forge.tensor([1j]), "b": ONES}), "no complex128", ["b"]),
        (forge.checkpoint({"__metadata__": ONES, "b": ONES}), "reserves", ["b"]),
    ],
    ids=["meta", "skip_data", "DTensor", "dtype", "name"],
)
@pytest.mark.parametrize("policy", [None, pthrs.ShardByDevice()])
def test_what_would_only_look_right_is_refused_or_left_out(tmp_path, source, message, kept, policy):
    path = tmp_path / ("out" if policy else "out.safetensors")
    with pytest.raises(pthrs.UnsupportedError, match=message):
        pthrs.convert(source, path, policy=policy)
    assert contents(tmp_path) == {}
    with pytest.warns(pthrs.CheckpointWarning, match=message) as caught:
        pthrs.convert(source, path, policy=policy, errors="skip")
    assert len(caught) == 1
    assert list(pthrs.open(path)) == kept


def test_one_ranks_part_is_not_answered_with_advice_to_skip_it(tmp_path):
    with pytest.raises(pthrs.UnsupportedError, match="open their folder") as caught:
        pthrs.convert(forge.checkpoint({"a": ONE_RANK}), tmp_path / "a.pt")
    assert "skip" not in str(caught.value)


def with_dense_module(folder):
    modules = [{"path": ""}, {"path": "2_Dense"}]
    layout = dict.fromkeys(("model.safetensors", "2_Dense/model.safetensors"), arrays())
    return built(folder / "in", {"modules.json": json.dumps(modules), **layout})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: fixtures.path("sparse.pth"), "'coo.indices'.* sparse"),
        (lambda _: forge.checkpoint({"w": ONES, "ema": forge.checkpoint(ONES)}), "bytes.*'ema'"),
        (with_dense_module, "2_Dense"),
    ],
    ids=["sparse", "bytes", "module"],
)
@pytest.mark.filterwarnings("ignore:.*left out the weights")
def test_part_of_a_model_is_written_only_on_request(tmp_path, make, message):
    source, path = make(tmp_path), tmp_path / "out.safetensors"
    with pytest.raises(pthrs.UnsupportedError, match=f"not be the whole model.*{message}"):
        pthrs.convert(source, path)
    assert not path.exists()
    with pytest.warns(pthrs.CheckpointWarning, match=message):
        pthrs.convert(source, path, errors="skip")
    assert not any(name.startswith("coo.") for name in pthrs.open(path))


@pytest.mark.parametrize("write", [pthrs.convert, pthrs.rewrite])
@pytest.mark.parametrize("folder", ["llama2", "fsdp2"])
def test_one_ranks_file_does_not_pass_for_the_model(tmp_path, write, folder):
    first = max((fixtures.FOLDER / "ranks" / folder).glob("*.pt*"))
    with pytest.raises(pthrs.UnsupportedError, match="one rank's part"):
        write(first, tmp_path / "out.safetensors")


def test_an_open_checkpoint_is_converted_and_left_open(tmp_path):
    wanted = fixtures.expected("model.pth")
    with pthrs.open(fixtures.path("last.ckpt"), root="auto") as checkpoint:
        assert_same(pthrs.load(pthrs.convert(checkpoint, tmp_path / "a.pt")[0]), wanted)
        assert_same(checkpoint.load(), wanted)
        with pytest.raises(TypeError, match="pass 'member' to open"):
            pthrs.convert(checkpoint, tmp_path / "b.pt", member="a")
    with pytest.raises(ValueError, match="closed"):
        pthrs.convert(checkpoint, tmp_path / "b.pt")
    assert list(contents(tmp_path)) == ["a.pt"]


@pytest.mark.parametrize("keywords", [{}, {"errors": "skip"}, {"dtype": "stored"}])
def test_quantized_tensors_need_a_floating_dtype(tmp_path, keywords):
    with pytest.raises(pthrs.UnsupportedError, match=r"quantized.*dtype"):
        pthrs.convert(fixtures.path("quantized.pth"), tmp_path / "a.pt", **keywords)


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize("dtype", [None, "float32"])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_nothing_is_written_from_a_storage_that_fails_its_crc(tmp_path, kind, dtype):
    (name, keywords), tensors = OUTPUTS[kind], arrays()
    good = forge.checkpoint({name: forge.tensor(array) for name, array in tensors.items()})
    cube = tensors.pop("cube").reshape(-1)
    for element in (cube[0], cube[300], cube[-1]):
        source = forge.flipped(good, element.tobytes())
        with pytest.raises(pthrs.CorruptCheckpointError, match=r"'cube'.*CRC"):
            pthrs.convert(source, tmp_path / name, dtype=dtype, **keywords)
        assert contents(tmp_path) == {}
    with pytest.warns(pthrs.CheckpointWarning, match=r"skipped 1 .*'cube'.*CRC"):
        paths = pthrs.convert(source, tmp_path / name, errors="skip", **keywords)
    assert_same(pthrs.load(tmp_path / name), tensors)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(paths)


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize("deflate", [False, True])
def test_a_storage_that_is_only_partly_used_is_checked_too(tmp_path, deflate):
    values = np.random.default_rng(0).random(500)
    good = forge.checkpoint(
        {"part": forge.view(forge.Storage(values), 0, [400], [1])}, deflate=deflate
    )
    crc = zlib.crc32(values).to_bytes(4, "little")
    source = good.replace(crc, bytes(reversed(crc)))
    with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
        pthrs.convert(source, tmp_path / "a.pt")
    pthrs.convert(source, tmp_path / "a.pt", verify=False)
    assert_same(pthrs.load(tmp_path / "a.pt"), {"part": values[:400]})


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_large_storage_is_read_once(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(copying, "CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(reader, "ROUND_BYTES", 1 << 17)
    data = forge.checkpoint({"a": forge.tensor(np.ones(1 << 18))})
    file = serving.WatchedFile(data)
    pthrs.convert(file, tmp_path / "a.pt", dtype=dtype)
    assert len(data) <= file.taken() < 1.2 * len(data)


def test_skipping_a_damaged_tied_weight_starts_over_only_once(tmp_path):
    values, plans = np.random.default_rng(0).random(10), []
    source = forge.flipped(forge.checkpoint([forge.tensor(values)] * 5 + [ONES]), values.tobytes())

    def together(tensors, cost):
        plans.append(len(tensors))
        return [map(whole, tensors)]

    with pytest.warns(pthrs.CheckpointWarning, match="skipped 5"):
        pthrs.convert(source, tmp_path, format="torch", policy=together, errors="skip")
    assert plans == [6, 1]


def test_a_warning_made_an_error_leaves_nothing(tmp_path):
    with warnings.catch_warnings(action="error"), pytest.raises(pthrs.CheckpointWarning):
        pthrs.convert(fixtures.path("meta.pth"), tmp_path / "a.pt", errors="skip")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_max_bytes_counts_every_byte_written(tmp_path, kind):
    (name, keywords), source = OUTPUTS[kind], forged(tmp_path / "in.pt", arrays())
    size = sum(map(len, written(pthrs.convert(source, tmp_path / name, **keywords)).values()))
    keywords = {"overwrite": True, **keywords}
    pthrs.convert(source, tmp_path / name, limits=pthrs.Limits(max_bytes=size), **keywords)
    with pytest.raises(pthrs.LimitError, match="max_bytes"):
        pthrs.convert(source, tmp_path / name, limits=pthrs.Limits(max_bytes=size - 1), **keywords)


@pytest.mark.parametrize(("length", "names"), [(1 << 50, 1), (1 << 26, 1000)])
@pytest.mark.parametrize("kind", ["safetensors", "split"])
def test_a_small_file_cannot_fill_the_disk(tmp_path, kind, length, names):
    name, keywords = OUTPUTS[kind]
    expanded = forge.view(forge.Storage(np.ones(1)), 0, [length], [0])
    with pytest.raises(pthrs.LimitError, match="max_bytes"):
        pthrs.convert(forge.checkpoint([expanded] * names), tmp_path / name, **keywords)
    assert contents(tmp_path) == {}


def test_progress_rises_to_the_total_and_can_stop_the_call(tmp_path):
    source, calls = forged(tmp_path / "in.pt", arrays()), []
    pthrs.convert(source, tmp_path / "a.pt", progress=lambda *call: calls.append(call))
    total = sum(array.nbytes for array in arrays().values())
    assert (calls[0], calls[-1]) == ((0, total), (total, total))
    assert calls == sorted(set(calls))
    assert len(calls) > 2

    def stop(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pthrs.convert(source, tmp_path / "b.pt", progress=stop)
    assert list(contents(tmp_path)) == ["a.pt", "in.pt"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_tensor_has_to_fit_in_memory(tmp_path):
    source = forged(tmp_path / "in.pt", {"a": np.ones((1 << 12, 1 << 13), np.float16)})
    script = """
        before = status("VmHWM")
        pthrs.convert(sys.argv[1], sys.argv[2], dtype="float32")
        print(status("VmHWM") - before)
    """
    assert int(serving.run(script, source, tmp_path / "a.pt")) < 64 << 20
    assert (tmp_path / "a.pt").stat().st_size > 128 << 20
    for path in tmp_path.iterdir():
        path.unlink()


@pytest.mark.parametrize("keywords", [{"mmap": True}, {"executor": 2}])
def test_keywords_that_it_does_not_take(tmp_path, keywords):
    with pytest.raises(TypeError, match=next(iter(keywords))):
        pthrs.convert(fixtures.path("model.pth"), tmp_path / "a.pt", **keywords)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_many_small_tensors_take_little_more_than_their_table(tmp_path):
    count = 50_000
    safetensors.numpy.save_file({f"w{at}": np.ones(1) for at in range(count)}, tmp_path / "in")
    script = """
        before = status("VmHWM")
        pthrs.convert(sys.argv[1], sys.argv[2])
        print(status("VmHWM") - before)
    """
    most = 4500 if sysconfig.get_config_var("Py_GIL_DISABLED") else 3500  # for larger objects
    assert int(serving.run(script, tmp_path / "in", tmp_path / "a.safetensors")) < most * count


def test_skipping_a_damaged_storage_leaves_out_all_its_views_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "ROUND_BYTES", 1)
    values, plans = np.random.default_rng(0).random(100), []
    views = [
        forge.view(storage, at, [10], [1])
        for storage in [forge.Storage(values)]
        for at in range(0, 100, 10)
    ]
    source = forge.flipped(forge.checkpoint([*views, ONES]), values[3].tobytes())

    def together(tensors, cost):
        plans.append(len(tensors))
        return [map(whole, tensors)]

    with pytest.warns(pthrs.CheckpointWarning, match="skipped 10"):
        pthrs.convert(source, tmp_path, format="torch", policy=together, errors="skip")
    assert plans == [11, 1]
