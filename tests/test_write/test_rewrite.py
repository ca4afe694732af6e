"""`rewrite` of one checkpoint: its sources, its storages, and what it refuses or warns of."""

import gzip
import io
import pickle
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import pthrs
from pthrs._write import copying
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
    monkeypatch.setattr(copying, "CHUNK_BYTES", 64)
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
        wanted["scalar"] = arrays()["scalar"]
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


def test_only_the_views_that_would_overflow_stay_as_stored(backend, out):
    data = forge.Storage(np.array([1, 2, 1e9, np.inf, 3], "f4"))
    source = views(data, fine=(0, (2,), (1,)), big=(2, (1,), (1,)), saved=(3, (2,), (1,)))
    with pytest.warns(pthrs.CheckpointWarning, match=": 'big' will stay as stored"):
        pthrs.rewrite(source, out, dtype="float16")
    assert [array.itemsize for array in pthrs.load(out).values()] == [2, 4, 2]
    with pytest.warns(pthrs.CheckpointWarning, match=": 'w' will stay as stored"):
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


def test_in_place_it_loses_only_what_the_call_has_named(out):
    out.write_bytes(data := fixtures.data("last.ckpt"))
    with pytest.raises(pthrs.UnsupportedError, match="lose all that is outside 'state_dict'"):
        pthrs.rewrite(out, out, root="auto", overwrite=True)
    with pytest.raises(pthrs.UnsupportedError, match=r"pthrs\.rewrite keeps"):
        pthrs.convert(out, out, overwrite=True)
    assert out.read_bytes() == data
    pthrs.rewrite(out, out, root="state_dict", overwrite=True)
    assert_same(pthrs.load(out), fixtures.expected("model.pth"))


def test_metadata_has_no_place_in_a_torch_file(out):
    pthrs.save({"w": FLAT}, source := out.with_name("a.safetensors"), metadata={"by": "me"})
    with pytest.warns(pthrs.CheckpointWarning, match=r"no place for its metadata \('by'\)"):
        pthrs.rewrite(source, out)
    with pytest.raises(pthrs.UnsupportedError, match="lose its metadata"):
        pthrs.rewrite(source, source, format="torch", overwrite=True)
    pthrs.rewrite(source, source, format="torch", metadata={}, overwrite=True)
    assert zipfile.is_zipfile(source)


def test_records_that_another_program_added_are_kept(out):
    out.write_bytes(fixtures.data("tiny.pth"))
    with zipfile.ZipFile(out, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(archive.namelist()[0].split("/")[0] + "/extra/notes.txt", "mine")
    with pytest.raises(pthrs.UnsupportedError, match=r"lose the entries.*notes\.txt"):
        pthrs.convert(out, out, overwrite=True)
    pthrs.rewrite(out, out, dtype="fp16", overwrite=True)
    with zipfile.ZipFile(out) as archive:
        assert archive.read("archive/extra/notes.txt") == b"mine"


def test_a_pickle_stays_a_pickle(backend, tmp_path):
    (path := tmp_path / "a.pkl").write_bytes(pickle.dumps({"w": FLAT, "log": [1], "n": 2}))
    pthrs.rewrite(path, path, drop="log", dtype="float64", overwrite=True)
    np.testing.assert_equal(pickle.loads(path.read_bytes()), {"w": FLAT.astype("f8"), "n": 2})
    with pytest.raises(pthrs.UnsupportedError, match="plain pickle cannot hold"):
        pthrs.rewrite(fixtures.path("tiny.pth"), tmp_path / "b.pkl")


@pytest.mark.parametrize("name", ["model.pkl", "checkpoint.tar", "model.zip"])
def test_a_torch_file_stays_one_under_any_name(tmp_path, name):
    (path := tmp_path / name).write_bytes(fixtures.data("tiny.pth"))
    pthrs.rewrite(path, path, overwrite=True)
    assert pthrs.open(path).format == "zip"


def test_a_compressed_file_is_not_replaced_by_one_that_is_not(tmp_path):
    (path := tmp_path / "a.pt.gz").write_bytes(gzip.compress(fixtures.data("tiny.pth")))
    with pytest.raises(pthrs.UnsupportedError, match="no compressed files"):
        pthrs.rewrite(path, path, overwrite=True)


def test_the_files_beside_an_archives_weights_are_not_left_behind(out):
    files = {"model_weights.ckpt": fixtures.data("tiny.pth"), "settings.json": b"{}"}
    with pytest.raises(pthrs.UnsupportedError, match=r"also holds 'settings\.json'.*member="):
        pthrs.rewrite(forge.zipped(files), out)
    pthrs.rewrite(forge.zipped(files), out, member="model_weights.ckpt")
    assert_same(pthrs.load(out), fixtures.expected("tiny.pth"))


@pytest.mark.parametrize("keywords", [{"drop": "private"}, {"root": "public"}])
@pytest.mark.parametrize("seed", range(8))
def test_no_dropped_element_stays_between_those_of_a_view(out, seed, keywords):
    rng = np.random.default_rng(seed)
    values = rng.permutation(120).astype(np.float32) + 0.5
    storage = forge.Storage(values)
    first, second = sorted(rng.choice(range(1, 10), 2, replace=False).tolist())
    columns = {"a": (0, first), "b": (first, second)}
    public = {n: forge.view(storage, a, (12, b - a), (10, 1)) for n, (a, b) in columns.items()}
    public["row"] = forge.view(storage, 0, (first,), (1,))
    private = forge.view(storage, second, (12, 10 - second), (10, 1))
    pthrs.rewrite(forge.checkpoint({"public": public, "private": private}), out, **keywords)

    grid = values.reshape(12, 10)
    wanted = {name: grid[:, start:end] for name, (start, end) in columns.items()}
    loaded = pthrs.load(out, root="public" if "drop" in keywords else None)
    assert_same(loaded, {**wanted, "row": grid[0, :first]})
    with zipfile.ZipFile(out) as archive:
        stored = np.frombuffer(archive.read("archive/data/0"), np.float32)
    assert not np.isin(grid[:, second:], stored).any()


def test_a_distributed_checkpoint_keeps_its_values(backend, tmp_path):
    source = fixtures.FOLDER / "sharded/dcp"
    pthrs.rewrite(source, tmp_path / "out")
    assert (tmp_path / "out/.metadata").exists()
    np.testing.assert_equal(pthrs.load_object(tmp_path / "out"), pthrs.load_object(source))
    pthrs.rewrite(tmp_path / "out", tmp_path / "out", drop="epoch", overwrite=True)
    assert pthrs.load_object(source).keys() - pthrs.load_object(tmp_path / "out") == {"epoch"}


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
def test_in_place_it_does_not_lose_the_later_saves(out, write):
    out.write_bytes(data := forge.legacy({"w": forge.tensor(FLAT)}) * 2)
    with pytest.raises(pthrs.UnsupportedError, match="lose the saves after the first"):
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
    assert_identical(found["exp_avg"], FLAT.astype(np.float16 if count == 2048 else np.float32))


@pytest.mark.parametrize("name", ["extra/version", "extra/data/0", "data/notes.json"])
def test_an_added_record_may_be_named_much_as_torchs_are(backend, out, name):
    pthrs.save({"w": FLAT}, out)
    with zipfile.ZipFile(out, "a") as archive:
        archive.writestr(f"archive/{name}", "mine")
    pthrs.rewrite(out, out, dtype="fp16", overwrite=True)
    with zipfile.ZipFile(out) as archive:
        assert archive.read(f"archive/{name}") == b"mine"


def test_later_saves_are_not_left_behind_in_silence(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"w": FLAT}) * 2)
    with pytest.warns(pthrs.CheckpointWarning, match="further saves"):
        pthrs.rewrite(tmp_path / "a.pkl", tmp_path / "b.pkl")


@pytest.mark.parametrize("write", [pthrs.convert, pthrs.rewrite])
def test_skipping_every_tensor_is_refused(out, write):
    pthrs.save({"w": FLAT}, out)
    out.write_bytes(cut := out.read_bytes()[:2000])
    with pytest.raises(pthrs.CorruptCheckpointError, match="no tensor to write"):
        write(out, out, errors="skip", overwrite=True)
    assert out.read_bytes() == cut


def test_a_distributed_checkpoint_is_nested_as_it_was_edited(tmp_path):
    steps = [forge.tensor([1]), forge.tensor([2]), {"n": 1, "t": forge.tensor([3])}]
    source = forge.checkpoint({"old": {"w": forge.tensor(FLAT)}, "steps": steps})
    pthrs.rewrite(source, tmp_path / "a", format="dcp", rename={"old.": "new."}, drop="steps.2")
    saved = pthrs.load_object(tmp_path / "a")
    np.testing.assert_equal(saved, {"new": {"w": FLAT}, "steps": [[1], [2]]})
    with pytest.raises(pthrs.UnsupportedError, match="later items of a list"):
        pthrs.rewrite(source, tmp_path / "b", format="dcp", drop="steps.0")
