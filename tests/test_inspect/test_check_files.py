"""What `check` finds in hostile files, and that it finds nothing in ordinary ones."""

import dataclasses
import gzip
import json
import os
import pickle
import re
import sys

import numpy as np
import pytest

import pthrs
from pthrs import Limits
from support import fixtures, folders, forge, servers, uploads


def check(sources, **keywords):
    return pthrs.check(sources, **keywords).results


def in_folder(folder, files, **keywords):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return check([folder], **keywords)[0]


def refused(result):
    return {found.name: found.verdict for found in result.refused}


HOSTILE = {name: ("os.system", data) for name, data in uploads.SYSTEM.items()} | uploads.OTHERS


@pytest.mark.parametrize("name", HOSTILE)
def test_a_payload_is_found_alone_and_beside_sound_weights(name, tmp_path, backend):
    wanted, data = HOSTILE[name]
    files = {"model.safetensors": fixtures.data("model.safetensors"), f"sub/{name}": data}
    for result in (in_folder(tmp_path, files), *check([tmp_path / "sub" / name]), *check([data])):
        assert refused(result).get(wanted) == "dangerous"
        assert not result.ok


@pytest.mark.parametrize("name", uploads.OPAQUE)
def test_what_cannot_be_examined_is_a_finding(name, tmp_path, backend):
    files = {"model.safetensors": fixtures.data("model.safetensors"), name: uploads.OPAQUE[name]}
    result = in_folder(tmp_path, files, allow=["*"])
    assert {problem.place.split(" > ")[0] for problem in result.problems} == {name}


def test_ordinary_files_are_no_finding(tmp_path, backend):
    result = in_folder(tmp_path, uploads.ORDINARY)
    assert (result.problems, result.refused, result.files) == ((), (), len(uploads.ORDINARY))
    assert all(result.ok for result in check(tmp_path.iterdir()))
    (result,) = check([forge.zipped(uploads.ORDINARY, deflate=True)])
    assert (result.problems, result.refused) == ((), ())


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8"])
def test_numbers_that_start_as_anything_else_are_no_finding(dtype):
    random = np.random.default_rng(0)
    starts = [bytes([first]) for first in range(256)] + [b"\x80\x02", b"\x80\x04", b"x\x9c"] * 8
    arrays = [start + (random.random(300) * 200).astype(dtype).tobytes() for start in starts]
    values = [pickle.dumps(arrays, protocol) for protocol in (2, 4)]
    for result in check([*values, forge.zipped({f"0.{n}": a for n, a in enumerate(arrays)})]):
        assert (result.problems, result.refused) == ((), ())


@pytest.mark.filterwarnings("ignore::pthrs.CheckpointWarning")
@pytest.mark.parametrize("name", fixtures.NAMES)
def test_what_torch_saved_has_no_problem(name, backend):
    (result,) = check([fixtures.path(name)])
    assert result.problems == ()


def test_a_safetensors_header_whose_length_starts_as_anything_else():
    header = b'{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    lengths = [*range(64, 1200, 8), 0x5E78, 0x9C78, 0x8B1F]
    files = [n.to_bytes(8, "little") + header.ljust(n) + b"\n" for n in lengths]
    assert all(result.ok and result.opened for result in check(files))


def test_places_lead_to_the_pickle(tmp_path):
    inner = forge.checkpoint({"a": uploads.PAYLOAD})
    files = {"runs/all.tgz": gzip.compress(forge.tarred({"b.pth": inner})), "a": uploads.PAYLOAD}
    result = in_folder(tmp_path, files)
    ((first, second),) = [found.places for found in result.refused]
    assert first == "a"
    assert second.startswith("runs/all.tgz > b.pth > archive/data.pkl > bytes before ")
    assert (result.files, result.pickles) == (2, 3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.files = 0


def test_joblibs_arrays_stop_the_examination():
    wrapper = forge.dumps(forge.Call("joblib.numpy_pickle.NumpyArrayWrapper"))
    (result, _) = check([wrapper + b"\xff" + uploads.CALL, b""], allow=["*"])
    assert "joblib" in result.problems[0].text


NAMED = "model.pth a.pkl pytorch_model.bin a.safetensors a.pth.tar a.pt.tar adapter_model.bin"


@pytest.mark.parametrize("name", [*NAMED.split(), ".metadata", "sub/__0.metadata"])
def test_a_checkpoints_name_on_something_else_is_a_finding(name, tmp_path):
    result = in_folder(tmp_path, {name: b"<html>Sign in", "b.pt": fixtures.data("tiny.pth")})
    assert [(p.place, "HTML" in p.text) for p in result.problems] == [(name, True)]


@pytest.mark.skipif(os.name == "nt", reason="needs links and named pipes")
def test_links_and_special_files(tmp_path):
    (tmp_path / "blob").write_bytes(uploads.PAYLOAD)
    (folder := tmp_path / "model").mkdir()
    for name, target in {"file": "../blob", "loop": ".", "out": "..", "dangling": "none"}.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    (result,) = check([folder])
    assert [found.places for found in result.refused] == [("file",)]
    assert [problem.place for problem in result.problems] == ["dangling", "file", "out", "pipe"]


@pytest.mark.skipif(os.name == "nt", reason="needs links")
@pytest.mark.parametrize("below", ["", "unet/"])
def test_only_links_out_of_a_folder_or_its_snapshots_blobs_are_findings(below, tmp_path):
    for name in ("repo/blobs/1", "other/blobs/1", "repo/refs/1"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(fixtures.data("tiny.pth"))
    snapshot = tmp_path / "repo/snapshots/abc"
    (snapshot / below).mkdir(parents=True)
    up = "../" * below.count("/")
    (snapshot / below / "model.pt").symlink_to(f"{up}../../blobs/1")
    (snapshot / "latest.pt").symlink_to(f"{below}model.pt")
    (tmp_path / "alias").symlink_to(snapshot)
    assert pthrs.check(snapshot, snapshot / below, tmp_path / "alias", tmp_path / "repo").ok
    (snapshot / below / "a.pt").symlink_to(tmp_path / "other/blobs/1")
    (snapshot / below / "b.txt").symlink_to(f"{up}../../refs/1")
    (result,) = check([snapshot])
    assert [(problem.place, "link out" in problem.text) for problem in result.problems] == [
        (f"{below}a.pt", True),
        (f"{below}b.txt", True),
    ]


@pytest.mark.skipif(os.name == "nt", reason="needs links")
def test_a_shard_that_is_a_link_out_is_a_finding_by_its_index_too(tmp_path):
    (tmp_path / "a.bin").write_bytes(folders.saved({"a": np.ones(2)}))
    (upload := tmp_path / "upload").mkdir()
    folders.write_index(upload, {"a": "a.bin"})
    (upload / "a.bin").symlink_to("../a.bin")
    (result,) = check([upload / "pytorch_model.bin.index.json"])
    assert [problem.place for problem in result.problems] == ["a.bin"]


def test_damage_is_found_in_weights_that_the_loader_would_not_choose(tmp_path, backend):
    values = np.arange(7.0, 20)
    damaged = forge.flipped(forge.checkpoint({"bad": forge.tensor(values)}), values.tobytes())
    files = {"model.safetensors": fixtures.data("model.safetensors"), "optimizer.pt": damaged}
    result = in_folder(tmp_path, files | {"old.tar": forge.tarred({"a": damaged})})
    assert [problem.place for problem in result.problems] == ["old.tar > a", "optimizer.pt"]
    assert all("'bad'" in problem.text for problem in result.problems)


@pytest.mark.parametrize("below", ["", "unet/"])
def test_a_missing_shard_is_a_finding(below, tmp_path):
    (tmp_path / below).mkdir(exist_ok=True)
    folders.write_index(tmp_path / below, {"a": "a.bin", "b": "b.bin"})
    result = in_folder(tmp_path, {f"{below}a.bin": folders.saved({"a": np.ones(2)})})
    assert [(p.place, "b.bin" in p.text) for p in result.problems] == [(below, True)]


@pytest.mark.parametrize("pack", [forge.zipped, forge.tarred])
def test_a_shard_missing_from_an_archive_is_a_finding(pack, tmp_path):
    folders.write_index(tmp_path, {"a": "a.bin", "b": "b.bin"})
    files = {f"model/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    files |= {f"model/{name}.bin": folders.saved({name: np.ones(2)}) for name in "ab"}
    assert check([pack(files)])[0].ok
    del files["model/b.bin"]
    assert ["b.bin" in problem.text for problem in check([pack(files)])[0].problems] == [True]


def index_of(*files):
    return json.dumps({"weight_map": {file[0]: file for file in files}}).encode()


_A, _SOUND = folders.saved({"a": np.ones(2)}), fixtures.data("model.safetensors")
_MODEL, _INDEX = {"model.safetensors": _SOUND}, "pytorch_model.bin.index.json"
_FIRST, _SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))

#: Folders, each with the words of its one problem, if it has one.
DOWNLOADS = {
    "two indexes": (
        {"x.index.json": index_of("a.bin"), "y.index.json": index_of("b.bin"), "a.bin": _A},
        "'b.bin' is missing",
    ),
    "pipeline": (
        {"model_index.json": b"{}", f"unet/{_INDEX}": index_of("b.bin"), "vae/a.bin": _A},
        "'b.bin' is missing",
    ),
    "no index": ({_FIRST: _SOUND}, "index"),
    "no index below": (_MODEL | {f"unet/{_FIRST}": _SOUND, f"unet/{_SECOND}": _SOUND}, "index"),
    "no metadata": (_MODEL | {"step/__0_0.distcp": _A}, "'.metadata' is missing"),
    "page for a shard": (
        {_INDEX: index_of("a.bin", "b.bin"), "a.bin": _A, "b.bin": b"<html>"},
        "HTML",
    ),
    "page for an index": (_MODEL | {_INDEX: b"<html>"}, "index"),
    "half of another form": (
        _MODEL | {_INDEX: index_of("a.bin", "b.bin"), "a.bin": _A},
        "'b.bin' is missing",
    ),
    "none of another model": (
        _MODEL | {"adapter_model.bin.index.json": index_of("b.bin")},
        "'b.bin' is missing",
    ),
    "none of another form": (_MODEL | {_INDEX: index_of("a.bin", "b.bin")}, None),
    "all of an earlier save": (_MODEL | {_FIRST: _SOUND, _SECOND: _SOUND}, None),
    "a shard that the index omits": (
        {
            _INDEX: json.dumps({"weight_map": {"a": "pytorch_model-1-of-2.bin"}}).encode(),
            **{f"pytorch_model-{number}-of-2.bin": _A for number in (1, 2)},
        },
        None,
    ),
    "shards below their index": ({_INDEX: index_of("a/a.bin"), "a/a.bin": _A}, None),
    "unrelated index below": (_MODEL | {"docs/search.index.json": b'{"a":1}'}, None),
    "unrelated index beside": ({"a.pt": _A, "search.index.json": b"[1]"}, None),
    "numbered data": (_MODEL | {"data/train-00000-of-00009.bin": b"1234"}, None),
    "a hub's notes": (_MODEL | {".cache/model.safetensors.metadata": b"abc\n"}, None),
}


@pytest.mark.parametrize("name", DOWNLOADS)
def test_a_download_is_judged_alike_however_it_is_packed(name, tmp_path, backend):
    files, words = DOWNLOADS[name]
    zipped = forge.zipped(files, deflate=True)
    packed = [zipped, gzip.compress(forge.tarred(files)), forge.tarred({"inner.zip": zipped})]
    for result in (in_folder(tmp_path, files), *(check([data])[0] for data in packed)):
        assert [words in p.text for p in result.problems] == [True] * bool(words), result


@pytest.mark.parametrize("odd", [b"L1 L\n0", b"Np" + b"9" * 20 + b"\n0", b"Sa\n0", b"Npa\n0"])
@pytest.mark.parametrize("start", [b"", b"\x80\x02"])
def test_an_odd_argument_hides_no_payload(start, odd, tmp_path):
    data = start + odd + b"cos\ngetcwd\n)R."
    files = {"weights.bin": data, "second.pkl": pickle.dumps(1) + data}
    files |= {f"bytes{protocol}.pkl": pickle.dumps([data], protocol) for protocol in (2, 4)}
    (found,) = in_folder(tmp_path, _MODEL | files).refused
    assert (found.name, {p.split(" > ")[0] for p in found.places}) == ("os.getcwd", set(files))


def test_words_that_start_as_numbers_do_are_no_finding(tmp_path):
    files = {f"{word}.txt": b"car\nbus\n%b\nRoad\n" % word.encode() for word in ("Ice", "Ship")}
    files["noise"] = b"P\xff\nSa\n\x93)R\xff"
    assert in_folder(tmp_path, _MODEL | files).ok


def test_lists_of_labels_are_no_finding():
    text = """cat chair couch cow car ice insect apple sheep bear boat train tv dog egg lamp pickle
        person orange umbrella system socket Robot Road Person Vase Ice Ship Fish Lion Nail Koala
        Mouse Jar Goat Cat Bus Truck Umbrella Queen Other 0 1 2 (none) café 猫"""
    words = text.split()
    random = np.random.default_rng(0)
    lists = {}
    for number in range(1500):
        labels = [random.choice(words[:5]), *random.choice(words, random.integers(1, 12))]
        lists[f"{number}.txt"] = "\n".join([*labels, ""]).encode()
    (result,) = check([forge.zipped(_MODEL | lists)])
    assert (result.refused, result.problems) == ((), ())


@pytest.mark.parametrize("module", ["helper.py", "code/helper/__init__.py", "helper.abi3.so"])
def test_text_that_would_import_a_module_beside_it_is_a_pickle(module, tmp_path):
    files = _MODEL | {"notes.txt": b"chelper\nno such name\n"}
    assert in_folder(tmp_path, files).ok
    files[module] = b""
    results = (
        in_folder(tmp_path, files),
        *check([forge.zipped(files)]),
        *check([forge.tarred(files)]),
    )
    assert [refused(result) for result in results] == [{"helper.no such name": "unknown"}] * 3


def test_text_that_calls_an_unknown_global_is_a_pickle(tmp_path):
    endings = [b")R", b"(Vx\ntR", b"V\nR", b"Vx\nR.\n", b"(dVk\nVv\nsb"]
    files = {f"{number}.txt": b"cmine\nrun\n" + end for number, end in enumerate(endings)}
    files["weights.bin"] = b"cmine\nrun\n"
    (found,) = in_folder(tmp_path, _MODEL | files).refused
    assert (found.name, found.places) == ("mine.run", tuple(files))


def test_a_file_whose_tensors_are_all_on_meta(backend):
    args = (forge.Name("torch.float32"), (2,), (1,), False)
    value = {"w": forge.Call("torch._utils._rebuild_meta_tensor_no_storage", args)}
    assert pthrs.check(forge.checkpoint(value), forge.legacy(value)).ok


def test_an_empty_npz_passes_alone(tmp_path):
    np.savez(tmp_path / "empty.npz")
    assert pthrs.check(tmp_path / "empty.npz").ok


def test_a_frame_past_the_end_of_arbitrary_data_is_ignored(tmp_path):
    start = b"\x95" + b"\x01" * 8
    files = {"a.dat": start + b".abc", "b.dat": start + b"N.abc", "c.dat": start * 2}
    assert in_folder(tmp_path, files | {"d.pkl": pickle.dumps([*files.values()], 4)}).ok
    assert "os.getcwd" in refused(in_folder(tmp_path, {"a.dat": start + b"cos\ngetcwd\n)R."}))
    result = in_folder(tmp_path, {"a.dat": b"\x80\x04" + start * 2, "e.pkl": start + b"N.abc"})
    assert [p.place for p in result.problems if "different ways" in p.text] == ["a.dat", "e.pkl"]


def test_an_index_stands_for_its_shards(tmp_path):
    folders.write_index(tmp_path, {"a": "a.bin"})
    shard = forge.checkpoint({"a": forge.tensor(np.ones(2)), "b": uploads.PAYLOAD})
    in_folder(tmp_path, {"a.bin": shard, "other.pkl": uploads.OTHERS["getcwd.pkl"][1]})
    (result,) = check([tmp_path / "pytorch_model.bin.index.json"])
    assert (refused(result), result.problems) == ({"os.system": "dangerous"}, ())


def test_each_piece_of_a_distributed_checkpoint_is_examined(tmp_path, backend):
    saved = folders.Distributed()
    saved.value("step", 3)
    saved.value("extra", uploads.PAYLOAD)
    saved.value("epoch", 1)
    saved.write(tmp_path)
    (result,) = check([tmp_path], allow=["torch.distributed.checkpoint.*"])
    assert (refused(result), result.problems) == ({"os.system": "dangerous"}, ())


def test_a_remote_folder(tmp_path):
    fsspec = pytest.importorskip("fsspec")
    system, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    system.pipe({f"{url}/model.pth": fixtures.data("tiny.pth"), f"{url}/a/b": uploads.PAYLOAD})
    folder, file = check([url, f"{url}/model.pth"])
    system.rm(url, recursive=True)
    assert [(found.name, found.places) for found in folder.refused] == [("os.system", ("a/b",))]
    assert file.ok


@pytest.mark.parametrize("slash", ["", "/"])
def test_a_folder_over_http(slash, tmp_path):
    pytest.importorskip("aiohttp")
    (folder := tmp_path / "model").mkdir()
    folders.write_index(folder, {"a": "a.bin"})
    in_folder(
        folder, {"a.bin": forge.checkpoint({"a": forge.tensor(np.ones(2)), "b": uploads.PAYLOAD})}
    )
    with servers.HttpServer(tmp_path) as server:
        (result,) = check([f"{server.url}/model{slash}"])
        (by_index,) = check([f"{server.url}/model/pytorch_model.bin.index.json"])
    assert refused(result) == refused(by_index) == {"os.system": "dangerous"}
    assert ["no sure listing" in problem.text for problem in result.problems] == [True]
    assert by_index.problems == ()


def nested(data, times, wrap):
    for _ in range(times):
        data = wrap(data)
    return data


def many(data):
    return forge.zipped({str(number): data for number in range(30)}, deflate=True)


@pytest.mark.parametrize(
    ("data", "limits", "words"),
    [
        (gzip.compress(bytes(1 << 20)), Limits(max_bytes=1 << 19), "max_bytes"),
        (many(bytes(1 << 16)), Limits(max_bytes=1 << 19), "max_bytes"),
        (many(b"(" * 1000), Limits(max_objects=20_000), "max_objects"),
        (nested(b"N.", 4, many), Limits(max_objects=100_000), "max_objects"),
        (b"N." * 10_000, Limits(max_objects=100_000), "max_objects"),
        (gzip.compress(b"(" * (1 << 20)), Limits(max_memory=1 << 20), "max_memory"),
        (forge.tarred({"a" * 100_000: b"1"}), Limits(max_memory=1 << 20), "max_memory"),
        (nested(b"N.", 40, gzip.compress), Limits(), "nested more than 16 deep"),
        (nested(b"a\n", 40, pickle.dumps), Limits(), "nested more than 16 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_work_is_bounded_and_other_files_are_still_examined(data, limits, words, tmp_path):
    result = in_folder(tmp_path, {"a": data, "b": uploads.PAYLOAD}, limits=limits)
    assert [words in problem.text for problem in result.problems] == [True]
    assert "os.system" in refused(result)


def test_max_memory_grows_with_the_file_and_is_shared_by_its_members():
    dicts = forge.checkpoint(forge.Raw(b"(" + b"}" * 400_000 + b"l"))
    assert check([dicts])[0].ok
    (result,) = check([forge.tarred({"a": dicts, "b": dicts})], limits=Limits(max_memory=1 << 28))
    assert [(p.place, "max_memory" in p.text) for p in result.problems] == [("b", True)]


def test_globals_before_a_limit_are_reported():
    (result,) = check([uploads.PAYLOAD[:-1] + b"N" * 10_000], limits=Limits(max_objects=1000))
    assert "os.system" in refused(result)
    assert "max_objects" in result.problems[0].text


def calls_to_check(count):
    tensors = {f"layers.{n}.weight": forge.tensor(np.ones(1, np.float32)) for n in range(count)}
    calls = []
    records = forge.records(tensors)
    # As in torch's files, each global is spelt once and then taken from the memo.
    code = records["archive/data.pkl"]
    for number, name in enumerate(set(re.findall(rb"c(?:torch|collections)[\w.]*\n\w+\n", code))):
        index, (before, _, after) = bytes([number, 0, 0, 1]), code.partition(name)
        code = before + name + b"r" + index + after.replace(name, b"j" + index)
    data = forge.zipped(records | {"archive/data.pkl": code})
    sys.setprofile(
        lambda frame, event, _: (
            calls.append(event)
            if event == "call" and "_inspect" in frame.f_code.co_filename
            else None
        )
    )
    try:
        assert check([data])[0].ok
    finally:
        sys.setprofile(None)
    return len(calls)


def test_further_tensors_cost_no_python_call_each():
    assert calls_to_check(3000) - calls_to_check(1000) < 1000
