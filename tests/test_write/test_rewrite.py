"""`rewrite` of one checkpoint: its sources, its storages, and what it refuses or warns of."""

import gzip
import io
import pickle
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import pthrs
from pthrs._write import layout
from support import fixtures, forge
from support.fixtures import assert_identical, assert_same
from support.writing import arrays, contents

PROGRAMS = ["exported.pt2", "frozen.pt", "package.pt", "script.pt"]
FLAT = np.arange(4096, dtype=np.float32)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.pt"


def storages(path):
    """Each one's size, after the standard library has checked its CRC."""
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        return [each.file_size for each in archive.infolist() if "/data/" in each.filename]


def views(storage, **layouts):
    return forge.checkpoint({name: forge.view(storage, *each) for name, each in layouts.items()})


@pytest.mark.parametrize("name", sorted(set(fixtures.COMPLETE) - set(PROGRAMS)))
def test_each_sample_keeps_its_names_and_values(backend, out, name):
    assert pthrs.rewrite(fixtures.path(name), out) == [out]
    assert_same(pthrs.load(out), fixtures.expected(name))
    pthrs.rewrite(out, again := out.with_name("again.pt"))
    assert storages(again) == storages(out)


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_are_refused(out, name):
    with pytest.raises(pthrs.UnsupportedError, match=r"code.*pthrs\.convert"):
        pthrs.rewrite(fixtures.path(name), out)
    assert not contents(out.parent)


@pytest.mark.parametrize("name", ["dcp", "dcp_per_rank", "saved_offsets"])
def test_pieces_are_joined_into_one_file(backend, out, name):
    source = fixtures.FOLDER / "sharded" / name
    pthrs.rewrite(source, out)
    assert_same(pthrs.load(out), pthrs.load(source))
    assert repr(pthrs.load_object(out)) == repr(pthrs.load_object(source))


def test_other_ways_to_give_a_source(backend, out):
    data = fixtures.data("last.ckpt")
    with zipfile.ZipFile(bundle := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.pt", fixtures.data("tiny.pth"))
        archive.writestr("b.pt", data)
    pthrs.rewrite(data, out)
    wanted = out.read_bytes()
    for source, member in (gzip.compress(data), None), (bundle.getvalue(), "b.pt"):
        pthrs.rewrite(source, out, member=member, overwrite=True)
        assert out.read_bytes() == wanted


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, ProcessPoolExecutor])
def test_an_executor_writes_the_same_file(out, kind):
    pthrs.rewrite(fixtures.path("views.pth"), out, dtype="float64")
    with kind(1) as executor:
        other = out.with_name("other.pt")
        pthrs.rewrite(fixtures.path("views.pth"), other, dtype="float64", executor=executor)
    assert other.read_bytes() == out.read_bytes()


def test_only_what_views_cover_is_kept(backend, out, monkeypatch):
    monkeypatch.setattr(layout, "CHUNK_BYTES", 64)
    spans = {"a": (10, (20,), (1,)), "b": (25, (2, 5), (1, 2)), "far": (4000, (7,), (1,))}
    source = views(forge.Storage(FLAT), **spans, empty=(0, (0,), (1,)), all=(0, (4096,), (1,)))
    pthrs.rewrite(source, out, drop="all")
    wanted = {"a": FLAT[10:30], "b": FLAT[25:35].reshape(5, 2).T, "far": FLAT[4000:4007]}
    assert_same(pthrs.load(out), {**wanted, "empty": FLAT[:0]})
    assert storages(out) == [(25 + 7) * 4]
    mapped = pthrs.load(out, mmap=True)
    assert np.shares_memory(mapped["a"], mapped["b"])
    assert mapped["b"].strides == (4, 8)


def test_a_view_that_is_mostly_holes_is_packed(backend, out):
    column = 3, (2, 5, 64), (1, 0, 64)
    pthrs.rewrite(views(forge.Storage(FLAT), a=column, tied=column), out)
    wanted = np.broadcast_to(FLAT.reshape(64, 64)[:, 3:5].T[:, None], (2, 5, 64))
    assert_same(pthrs.load(out), {"a": wanted, "tied": wanted})
    assert storages(out) == [2 * 64 * 4]
    assert pthrs.open(out).tensors["tied"].alias_of == "a"


def test_views_in_several_dtypes_of_one_storage_stay_aligned(backend, out):
    data = np.arange(64, dtype=np.uint8)
    storage = forge.Storage(data, "uint16")

    def view(dtype, offset, length):
        args = storage, offset, (length,), (1,), False, {}, forge.Name(f"torch.{dtype}")
        return forge.Call("torch._utils._rebuild_tensor_v3", args)

    saved = {"a": view("uint8", 3, 2), "b": view("uint32", 4, 2), "c": view("uint16", 9, 5)}
    pthrs.rewrite(forge.checkpoint(saved), out)
    wanted = {"a": data[3:5], "b": data[16:24].view("u4"), "c": data[18:28].view("u2")}
    assert_same(pthrs.load(out), wanted)
    assert storages(out) == [8 + 12]


def test_views_that_get_different_dtypes_part(backend, out):
    source = views(forge.Storage(FLAT / 7), a=(0, (8,), (1,)), b=(4, (8,), (1,)), c=(6, (4,), (1,)))
    pthrs.rewrite(source, out, dtype={"b": "stored", "*": "half"})
    half = (FLAT / 7).astype("f2")
    assert_same(pthrs.load(out), {"a": half[:8], "b": FLAT[4:12] / 7, "c": half[6:10]})
    assert storages(out) == [10 * 2, 8 * 4]


def test_old_and_big_endian_storages(backend, out):
    window = forge.Storage(FLAT, window=(100, 50))
    pthrs.rewrite(forge.legacy({"bare": window, "view": forge.view(window, 2, (3,), (2,))}), out)
    assert_same(pthrs.load(out), {"bare": FLAT[100:150], "view": FLAT[102:108:2]})
    source = forge.checkpoint({"w": forge.tensor(FLAT)}, byteorder="big")
    pthrs.rewrite(source, out, overwrite=True)
    assert_same(pthrs.load(out), {"w": FLAT})


def test_dtype_converts_floats_and_cast_all_the_rest(backend, out):
    source = forge.checkpoint({name: forge.tensor(array) for name, array in arrays().items()})
    for cast, kinds in ("floats", "f"), ("all", "fiu"):
        pthrs.rewrite(source, out, dtype="float32", cast=cast, overwrite=True)
        wanted = {n: a.astype("f4") if a.dtype.kind in kinds else a for n, a in arrays().items()}
        assert_same(pthrs.load(out), wanted)


@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_arrays_stay_arrays(backend, out, protocol):
    saved = {"w": np.asfortranarray(arrays()["cube"]), "n": np.arange(3)}
    pthrs.rewrite(pickle.dumps(saved, protocol), out, dtype="float16")
    with zipfile.ZipFile(out) as archive:
        loaded = pickle.loads(archive.read("archive/data.pkl"))
    assert_same(loaded, {**saved, "w": saved["w"].astype("f2")})
    with pytest.warns(pthrs.CheckpointWarning, match="leaves 'w' as stored.*no bfloat16"):
        pthrs.rewrite(pickle.dumps(saved, protocol), out, dtype="bf16", overwrite=True)
    assert_same(pthrs.load(out), saved)


def test_a_storage_of_an_unknown_function_keeps_all_of_itself(backend, out):
    source = forge.checkpoint({"x": forge.Call("lib.make", (forge.Storage(FLAT), 5))})
    with pytest.warns(pthrs.CheckpointWarning, match=r"leaves 'x\.0' as stored"):
        pthrs.rewrite(source, out, dtype="float16")
    assert_identical(pthrs.load_object(out)["x"].args[0], FLAT)


def test_overflow_names_the_views_that_have_it(backend, out):
    data = forge.Storage(np.array([1, 2, 1e9, np.inf, 3], "f4"))
    source = views(data, fine=(0, (2,), (1,)), big=(2, (1,), (1,)), saved=(3, (2,), (1,)))
    with pytest.warns(pthrs.CheckpointWarning, match="became infinite in 'big';"):
        pthrs.rewrite(source, out, dtype="float16")
    with pytest.warns(pthrs.CheckpointWarning, match="became infinite in 'w';"):
        pthrs.rewrite(pickle.dumps({"w": data.array}), out, dtype="float16", overwrite=True)


def test_damage_is_found_even_in_what_is_cut_away(backend, out):
    bad = forge.view(forge.Storage(FLAT), 0, (2,), (1,))
    parameter = forge.Call("torch._utils._rebuild_parameter", (bad, True, {}))
    saved = {"bad": parameter, "list": [bad, 1], "good": forge.tensor(FLAT[:3] + 0.5)}
    source = forge.flipped(forge.checkpoint(saved), FLAT[-2:].tobytes())
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"tensor 'bad'.*CRC"):
        pthrs.rewrite(source, out)
    assert not contents(out.parent)
    with pytest.warns(pthrs.CheckpointWarning, match="skipped 2 tensor"):
        pthrs.rewrite(source, out, errors="skip")
    loaded = pthrs.load_object(out)
    assert (list(loaded), loaded["list"]) == (["list", "good"], [None, 1])
    pthrs.rewrite(source, out, drop=["bad", "list"], overwrite=True)
    assert_same(pthrs.load(out), {"good": FLAT[:3] + 0.5})


def test_a_view_past_its_storage_is_refused(backend, out):
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"tensor 'w'.*past the end"):
        pthrs.rewrite(views(forge.Storage(FLAT), w=(4090, (10,), (1,))), out)


def test_the_output_is_held_to_max_bytes(out):
    limits = pthrs.Limits(max_bytes=FLAT.nbytes * 3 // 2)
    with pytest.raises(pthrs.LimitError, match="max_bytes"):
        pthrs.rewrite(forge.checkpoint(forge.tensor(FLAT)), out, dtype="float64", limits=limits)


def test_in_place(backend, tmp_path):
    (path := tmp_path / "no suffix").write_bytes(fixtures.data("last.ckpt"))
    before, calls = pthrs.load_object(path), []
    with pytest.raises(FileExistsError):
        pthrs.rewrite(path, path)
    pthrs.rewrite(
        path, path, drop="state_dict", overwrite=True, progress=lambda *a: calls.append(a)
    )
    del before["state_dict"]
    assert repr(pthrs.load_object(path)) == repr(before)
    assert list(contents(tmp_path)) == [path.name]
    assert calls[-1] == (sum(storages(path)),) * 2


def test_in_place_it_warns_first_of_what_the_call_has_not_named(out):
    out.write_bytes(data := fixtures.data("last.ckpt"))
    with pytest.raises(pthrs.CheckpointWarning, match="loses all that is outside 'state_dict'"):
        pthrs.rewrite(out, out, root="auto", overwrite=True)
    with pytest.raises(pthrs.CheckpointWarning, match=r"or use pthrs\.rewrite"):
        pthrs.convert(out, out, overwrite=True)
    assert out.read_bytes() == data
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("a.pt", data)
        archive.writestr("b.pt", data)
    with pytest.raises(pthrs.CheckpointWarning, match="other files in the archive"):
        pthrs.rewrite(out, out, member="a.pt", overwrite=True)


def test_what_a_torch_file_cannot_hold_is_warned_of(out):
    pthrs.save({"w": FLAT}, source := out.with_name("a.safetensors"), metadata={"by": "me"})
    with pytest.raises(pthrs.CheckpointWarning, match=r"no place for its metadata \('by'\)"):
        pthrs.rewrite(source, out)
    with zipfile.ZipFile(file := io.BytesIO(fixtures.data("tiny.pth")), "a") as archive:
        archive.writestr(archive.namelist()[0].split("/")[0] + "/notes.txt", "mine")
    with pytest.raises(pthrs.CheckpointWarning, match=r"no place for.*notes\.txt"):
        pthrs.rewrite(file.getvalue(), out)
    with pytest.raises(pthrs.CheckpointWarning, match="will be a ZIP"):
        pthrs.rewrite(fixtures.path("plain.pkl"), out.with_suffix(".pkl"))


def test_safetensors_stays_safetensors(backend, tmp_path):
    pthrs.save(arrays(), source := tmp_path / "a.safetensors", metadata={"by": "me"})
    pthrs.rewrite(source, tmp_path / "b", drop=["odd", "e*"], dtype={"cube": "float32"})
    with pthrs.open(tmp_path / "b") as checkpoint:
        assert (checkpoint.format, checkpoint.metadata["by"]) == ("safetensors", "me")
        wanted = {name: arrays()[name] for name in ("cube", "scalar", "half")}
        assert_same(
            checkpoint.load(names=list(wanted)), {**wanted, "cube": wanted["cube"].astype("f4")}
        )
        assert len(checkpoint) == 3


@pytest.mark.parametrize(
    ("name", "keywords"),
    [("a.safetensors", {}), ("a", {"policy": pthrs.MaxShardSize("1MB"), "format": "torch"})],
)
def test_a_flat_output_drops_nothing_in_silence(tmp_path, name, keywords):
    source = forge.checkpoint({"epoch": 3, "model": {"w": forge.tensor(FLAT)}})
    with pytest.raises(pthrs.UnsupportedError, match=r"only one torch file.*'epoch'.*convert"):
        pthrs.rewrite(source, tmp_path / name, **keywords)
    with pytest.warns(pthrs.CheckpointWarning, match="nesting under 'model'"):
        pthrs.rewrite(source, tmp_path / name, drop="epoch", **keywords)
    assert_same(pthrs.load(tmp_path / name), {"model.w": FLAT})
    pthrs.rewrite(source, tmp_path / name, root="model", overwrite=True, **keywords)
    assert_same(pthrs.load(tmp_path / name), {"w": FLAT})


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"drop": 3}, TypeError),
        ({"drop": [b"w"]}, TypeError),
        ({"root": 1}, TypeError),
        ({"plain": "no"}, ValueError),
        ({"executor": 2}, TypeError),
        ({"metadata": {"a": "b"}}, ValueError),
    ],
)
def test_bad_arguments(out, keywords, error):
    with pytest.raises(error, match=next(iter(keywords))):
        pthrs.rewrite(fixtures.path("tiny.pth"), out, **keywords)


@pytest.mark.parametrize("write", [pthrs.rewrite, pthrs.convert])
def test_in_place_it_warns_first_of_the_later_saves(out, write):
    out.write_bytes(data := forge.legacy({"w": forge.tensor(FLAT)}) * 2)
    with pytest.raises(pthrs.CheckpointWarning, match="loses the saves after the first"):
        write(out, out, overwrite=True)
    assert out.read_bytes() == data


@pytest.mark.filterwarnings("ignore:.*nesting")
@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
@pytest.mark.parametrize(
    ("keywords", "count"),
    [
        ({"dtype": "fp16"}, 2049),
        ({"dtype": {"*": "fp16"}, "root": "optimizer"}, 2049),
        ({"dtype": {"*.step": "fp16", "*.exp_avg": "fp16"}}, 2048),
    ],
)
def test_an_optimizers_count_is_rounded_only_on_request(tmp_path, name, keywords, count):
    state = {"step": forge.tensor(np.array(2049, np.float32)), "exp_avg": forge.tensor(FLAT)}
    source = forge.checkpoint({"optimizer": {"state": {0: state}}})
    (path,) = pthrs.rewrite(source, tmp_path / name, **keywords)
    found = {name.rpartition(".")[2]: array for name, array in pthrs.load(path).items()}
    assert float(found["step"]) == count
    assert_identical(found["exp_avg"], FLAT.astype(np.float16))
