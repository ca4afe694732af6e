"""ZIP, the legacy stream and TAR, as torch writes them and as people keep them."""

import gzip
import io
import itertools
import zipfile

import numpy as np
import pytest

import pthrs
from support import fixtures, forge
from support.fixtures import assert_same
from support.forge import Persistent, Storage

pytestmark = pytest.mark.usefixtures("backend")

ARRAYS = {
    "w": np.arange(6, dtype="f4").reshape(2, 3),
    "b": np.array([-1, 300], "i2"),
    "z": np.array([1 + 2j], "c8"),
}
SAVED = {name: forge.tensor(array) for name, array in ARRAYS.items()}
ZIPS = ["model.pth", "script.pt", "frozen.pt", "exported.pt2", "package.pt"]


def records_of(name):
    """A sample's records, without its root folder."""
    with zipfile.ZipFile(fixtures.path(name)) as archive:
        return {entry.partition("/")[2]: archive.read(entry) for entry in archive.namelist()}


def test_every_combination_of_zip_features():
    features = {
        "zip64": True,
        "descriptors": True,
        "deflate": True,
        "crc": False,
        "align": 64,
        "byteorder": "big",
        "comment": b"a comment",
    }
    for count in range(len(features) + 1):
        for chosen in itertools.combinations(features, count):
            data = forge.checkpoint(SAVED, **{name: features[name] for name in chosen})
            assert_same(pthrs.load(data, verify=True), ARRAYS)


@pytest.mark.parametrize("name", ZIPS)
@pytest.mark.parametrize(
    "root", ["", "renamed/", "a/b/", "\udcc4\udce3/", "模型/", "data/", "data.pkl/"], ids=ascii
)
def test_any_root_folder(name, root):
    entries = {root + entry: data for entry, data in records_of(name).items()}
    assert_same(pthrs.load(forge.zipped(entries)), fixtures.expected(name))


REPACKINGS = {
    "macOS": lambda found: (
        [("m/", b""), ("m/data/", b""), ("m/.DS_Store", b"\0\0\0\1Bud1")]
        + [(f"m/{n}", data) for n, data in found.items()]
        + [(f"__MACOSX/m/._{n}", b"\0\5\x16\7") for n in found]
    ),
    "Windows": lambda found: {f"m/{n}".replace("/", "\\"): data for n, data in found.items()},
    "reversed": lambda found: {f"m/{n}": found[n] for n in reversed(found)},
    "added records": lambda found: (
        {"README": b"hi"} | {f"m/{n}": data for n, data in found.items()} | {"m/notes.txt": b"hi"}
    ),
    "no byteorder": lambda found: {f"m/{n}": data for n, data in found.items() if n != "byteorder"},
}


@pytest.mark.parametrize("name", ZIPS)
@pytest.mark.parametrize("how", REPACKINGS)
def test_a_repacked_archive_gives_what_the_original_does(name, how):
    data = forge.zipped(REPACKINGS[how](records_of(name)), deflate=True)
    assert_same(pthrs.load(data), fixtures.expected(name))


@pytest.mark.parametrize("name", ZIPS)
def test_an_unzipped_checkpoint_packed_as_a_tar(name):
    data = forge.tarred({f"./m/{entry}": data for entry, data in records_of(name).items()})
    assert_same(pthrs.load(data), fixtures.expected(name))


def test_an_archive_that_pythons_zipfile_wrote():
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in forge.records(SAVED).items():
            with archive.open(name, "w", force_zip64=True) as entry:
                entry.write(data)
    assert_same(pthrs.load(out.getvalue()), ARRAYS)


@pytest.mark.parametrize(
    "rename",
    [
        str.upper,
        lambda name: name.replace("/data/", "/tensors/"),
        lambda name: name.replace("version", "other"),
    ],
    ids=["another case", "torch 1.4", "no version"],
)
def test_other_record_names(rename):
    entries = {rename(name): data for name, data in forge.records(SAVED).items()}
    assert_same(pthrs.load(forge.zipped(entries)), ARRAYS)


@pytest.mark.parametrize("format", ["zip", "legacy"])
@pytest.mark.parametrize("tail", [bytes(5000), b"\r\n"], ids=["zeros", "newline"])
def test_padding_after_the_end(format, tail):
    assert_same(pthrs.load(forge.containers(SAVED)[format] + tail), ARRAYS)


@pytest.mark.parametrize("device", ["cuda:3", "xla:0", "mps"])
def test_the_saving_device_is_reported_and_changes_nothing(device):
    with pthrs.open(forge.checkpoint(forge.tensor(ARRAYS["w"], device=device))) as checkpoint:
        assert checkpoint.tensors["tensor"].device == device
        assert_same(checkpoint.load(), {"tensor": ARRAYS["w"]})


def test_big_endian_swaps_by_the_tensors_dtype():
    wide, halves = np.array([1, 0x01020304], "u4"), np.array([0x3F80, 0xC020], "u2")
    saved = {"wide": forge.tensor(wide), "halves": forge.tensor(halves, "bfloat16")}
    loaded = pthrs.load(forge.checkpoint(saved, byteorder="big"))
    assert_same(loaded, {"wide": wide, "halves": np.array([1, -2.5], "f4")})


@pytest.mark.parametrize("name", ["model.pth", "exported.pt2"])
def test_an_unknown_byte_order_is_refused(name):
    with pytest.raises(pthrs.CorruptCheckpointError, match="middle"):
        pthrs.load(forge.zipped(records_of(name) | {"byteorder": b"middle"}))


def test_a_file_saved_under_skip_data_has_no_values():
    data = forge.checkpoint({"w": forge.tensor(np.zeros(3))}, crc=lambda name: "/data/" not in name)
    with pytest.warns(pthrs.CheckpointWarning, match="saved under skip_data"):
        assert pthrs.load(data) == {}
    with pthrs.open(data) as checkpoint:
        assert "skip_data" in checkpoint.tensors["w"].problem


def test_a_tensor_whose_bytes_are_a_zip():
    inner = np.frombuffer(fixtures.data("tiny.pth"), "u1")
    for data in forge.containers({"blob": forge.tensor(inner)}).values():
        assert_same(pthrs.load(data), {"blob": inner})


@pytest.mark.parametrize("format", ["zip", "legacy"])
@pytest.mark.parametrize("threads", [1, 3])
def test_tensors_larger_than_a_read_block(format, threads):
    values = np.random.default_rng(0).standard_normal((1031, 1021), "f4").astype("f2")
    storage = Storage(values)
    saved = {
        "w": forge.view(storage, 0, values.shape, (1021, 1)),
        "t": forge.view(storage, 0, values.T.shape, (1, 1021)),
    }
    loaded = pthrs.load(forge.containers(saved)[format], dtype="float32", threads=threads)
    assert_same(loaded, {"w": values.astype("f4"), "t": values.T.astype("f4")})


def test_more_records_than_the_classic_count_holds():
    entries = forge.records(SAVED) | {f"archive/extra/{n}": b"" for n in range(1 << 16)}
    assert_same(pthrs.load(forge.zipped(entries, zip64=True)), ARRAYS)


def test_legacy_storages_are_in_the_order_of_their_keys_as_text():
    arrays = {f"w{n}": np.full(n, n) for n in range(12)}
    assert_same(
        pthrs.load(forge.legacy({name: forge.tensor(array) for name, array in arrays.items()})),
        arrays,
    )


def test_a_legacy_storage_view_adds_its_offset():
    data = forge.legacy(forge.view(Storage(np.arange(10), window=(4, 5)), 1, (2,), (3,)))
    assert pthrs.load(data)["tensor"].tolist() == [5, 8]


def test_further_saves_after_a_legacy_stream_warn():
    with pytest.warns(pthrs.CheckpointWarning, match="further saves"):
        assert_same(pthrs.load(forge.legacy(SAVED) + fixtures.data("legacy.pth")), ARRAYS)


def test_torchs_tar_format():
    values = np.arange(8, dtype="f4")
    data = forge.torch_tar(
        {name: Persistent(str(key)) for key, name in enumerate(["t", "part", "empty"], 10)}
        | {"storage": Persistent("2")},
        storages={1: Storage(values)},
        tensors={10: (1, 0, (4, 2), (1, 4)), 11: (2, 1, (2,), (1,)), 12: (None, 0, (), ())},
        windows=[(2, 1, 5, 3)],
    )
    expected = {
        "t": values.reshape(2, 4).T,
        "part": values[6:],
        "empty": values[:0],
        "storage": values[5:],
    }
    with pthrs.open(data) as checkpoint:
        assert checkpoint.format == "tar"
        assert_same(checkpoint.load(), expected)
    assert_same(pthrs.load(gzip.compress(data)), expected)


@pytest.mark.parametrize("name", [*ZIPS, "legacy.pth", "plain.pkl", "model.safetensors"])
def test_any_format_gzipped(name):
    assert_same(pthrs.load(gzip.compress(fixtures.data(name))), fixtures.expected(name))


def test_gzip_in_several_members():
    data = fixtures.data("model.pth")
    joined = b"".join(gzip.compress(data[at : at + 999]) for at in range(0, len(data), 999))
    assert_same(pthrs.load(joined), fixtures.expected("model.pth"))


def test_damaged_gzip():
    data = gzip.compress(fixtures.data("legacy.pth"))
    with pytest.raises(pthrs.CorruptCheckpointError, match="truncated"):
        pthrs.load(data[:-1])
    with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
        pthrs.load(forge.flipped(data, len(data) - 6))


@pytest.mark.parametrize("name", ZIPS)
def test_an_unzipped_checkpoint_with_or_without_its_root(name, tmp_path):
    with zipfile.ZipFile(fixtures.path(name)) as archive:
        archive.extractall(tmp_path)
    (root,) = tmp_path.iterdir()
    assert_same(pthrs.load(tmp_path), fixtures.expected(name))
    assert_same(pthrs.load(root), fixtures.expected(name))


def test_an_unzipped_checkpoint_reads_nothing_outside_its_folder(tmp_path):
    (tmp_path / "outside").write_bytes(b"12345678")
    (tmp_path / "model/data").mkdir(parents=True)
    storage = Persistent(("storage", forge.Name("torch.LongStorage"), "../../outside", "cpu", 1))
    (tmp_path / "model/data.pkl").write_bytes(forge.dumps(storage))
    with pytest.raises(pthrs.CorruptCheckpointError, match="missing"):
        pthrs.load(tmp_path / "model")
