"""Damaged and ambiguous files: the right values or an error, and faults that stay local."""

import struct

import numpy as np
import pytest

import pthrs
from support import fixtures, forge
from support.fixtures import assert_identical, assert_same
from support.forge import Call, Storage

pytestmark = pytest.mark.usefixtures("backend")

GOOD, BAD = np.arange(3.0), np.frombuffer(b"the bad values..", "u1")
SAVED = {"bad": forge.tensor(BAD), "good": forge.tensor(GOOD)}
RECORDS = forge.records(SAVED)
SOUND = forge.zipped(RECORDS)


def with_bad(tensor):
    return forge.checkpoint(SAVED | {"bad": tensor})


def patched(data, field, value, entry=b"archive/data/0"):
    """A ZIP with bytes replaced at an offset into a record's central directory entry."""
    at = data.rindex(entry) - 46 + field
    return data[:at] + value + data[at + len(value) :]


LOCAL_FAULTS = {
    "CRC": forge.flipped(SOUND, b"the bad"),
    "missing": forge.zipped({n: data for n, data in RECORDS.items() if n != "archive/data/0"}),
    "has 15 bytes": forge.zipped(RECORDS | {"archive/data/0": bytes(15)}),
    "has 17 bytes": forge.zipped(RECORDS | {"archive/data/0": bytes(17)}),
    "local and central names": forge.flipped(SOUND, SOUND.index(b"archive/data/0") + 13, 3),
    "local header": forge.flipped(SOUND, SOUND.index(b"archive/data/0") - 30),
    "deflate": (lambda data: forge.flipped(data, data.index(b"archive/data/0") + 14, 2))(
        forge.zipped(RECORDS, deflate=True)
    ),
    "past the end": with_bad(forge.view(Storage(BAD), 1, (16,), (1,))),
    "reaches past": with_bad(forge.view(Storage(BAD), 0, (5,), (1 << 62,))),
    "negative offset": with_bad(forge.view(Storage(BAD), -1, (1,), (1,))),
    "or stride": with_bad(forge.view(Storage(BAD), 5, (2,), (-1,))),
    "negative size": with_bad(forge.view(Storage(BAD), 0, (-1,), (1,))),
    "impossibly large": with_bad(forge.view(Storage(BAD), 0, (1 << 32,) * 2, (0, 0))),
    "2 sizes but 1 strides": with_bad(forge.view(Storage(BAD), 0, (1, 1), (1,))),
    "64-bit integer": with_bad(forge.view(Storage(BAD), 1 << 64, (1,), (1,))),
    "arguments": with_bad(Call("torch._utils._rebuild_tensor_v2")),
    "expected a": with_bad(Call("torch._utils._rebuild_tensor", (None, 0, (), ()))),
    "holds 17 elements": forge.legacy(SAVED).replace(
        struct.pack("<q", 16) + b"the", struct.pack("<q", 17) + b"the"
    ),
}


@pytest.mark.parametrize("said", LOCAL_FAULTS)
def test_a_fault_in_one_tensor_stays_local(said):
    with pthrs.open(LOCAL_FAULTS[said]) as checkpoint:
        assert list(checkpoint) == ["bad", "good"]
        for call in (checkpoint.load, checkpoint.verify, lambda: checkpoint["bad"]):
            with pytest.raises(pthrs.CorruptCheckpointError, match=f"tensor 'bad'.*{said}"):
                call()
        assert_identical(checkpoint["good"], GOOD)
        with pytest.warns(pthrs.CheckpointWarning, match=f"'bad'.*{said}") as caught:
            assert_same(checkpoint.load(errors="skip"), {"good": GOOD})
        assert len(caught) == 1


@pytest.mark.parametrize(
    ("field", "value", "said"), [(8, b"\1", "encrypted"), (10, b"\x0e", "method 14")]
)
def test_a_record_that_cannot_be_unpacked_is_unsupported(field, value, said):
    with pthrs.open(patched(SOUND, field, value)) as checkpoint:
        assert_identical(checkpoint["good"], GOOD)
        with pytest.raises(pthrs.UnsupportedError, match=said):
            checkpoint["bad"]


def test_skipping_leaves_out_every_view_of_a_damaged_storage():
    storage = Storage(BAD)
    saved = {
        "a": forge.view(storage, 0, (8,), (1,)),
        "b": forge.view(storage, 8, (8,), (1,)),
        "good": SAVED["good"],
    }
    with pytest.warns(pthrs.CheckpointWarning, match="skipped 2"):
        assert list(
            pthrs.load(forge.flipped(forge.checkpoint(saved), b"the bad"), errors="skip")
        ) == ["good"]


def test_a_skipped_tensor_is_described_in_the_structure():
    with pytest.warns(pthrs.CheckpointWarning, match="CRC"):
        saved = pthrs.load_object(LOCAL_FAULTS["CRC"], errors="skip")
    assert saved["bad"].shape == BAD.shape
    assert isinstance(saved["bad"], pthrs.TensorInfo)
    assert_identical(saved["good"], GOOD)


def test_which_crcs_each_setting_checks():
    assert pthrs.load(LOCAL_FAULTS["CRC"], verify=False)["bad"].tobytes() == b"uhe bad values.."
    part = forge.flipped(with_bad(forge.view(Storage(BAD), 4, (3,), (1,))), b"the bad")
    assert pthrs.load(part, verify=False)["bad"].tobytes() == b"bad"
    for verify in ("auto", True):
        with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
            pthrs.load(part, verify=verify)


@pytest.mark.parametrize("content", [b"good", b"little"])
def test_the_metadatas_crcs_are_always_checked(content):
    with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
        pthrs.load(forge.flipped(SOUND, content), verify=False)


EARLY_EXPORT = {f"serialized_{part}.pt": SOUND for part in ("state_dict", "constants")}


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (SOUND, b"byteorder"),
        (fixtures.data("exported.pt2"), b"byteorder"),
        (fixtures.data("frozen.pt"), b"constants.pkl"),
        (forge.zipped(EARLY_EXPORT), b"constants.pt"),
    ],
    ids=["zip", "pt2", "torchscript", "early pt2"],
)
def test_damage_to_an_optional_records_name_is_not_taken_for_its_absence(data, name):
    with pytest.raises(pthrs.CorruptCheckpointError, match="local and central names"):
        pthrs.load(forge.flipped(data, data.rindex(name)))


def test_an_exported_weight_whose_length_is_lost_is_not_taken_for_a_meta_tensor():
    data = patched(fixtures.data("exported.pt2"), 24, bytes(4), b"archive/data/weights/weight_0")
    with pytest.raises(pthrs.CorruptCheckpointError, match="0 bytes"):
        pthrs.load(data)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_flip_anywhere_in_a_storage_split_between_threads(threads):
    size = 9 << 20
    data = forge.checkpoint(forge.tensor(np.full(size, 255, "u1")))
    for offset in (0, size // 2, size - 1):
        with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
            pthrs.load(forge.flipped(data, data.index(b"\xff" * 99) + offset), threads=threads)


def test_verify_lists_every_fault_even_where_no_name_leads():
    hidden = forge.module(cache=forge.view(Storage(GOOD), 9, (1,), (1,)))
    data = forge.zipped(forge.records(SAVED | {"m": hidden}) | {"archive/notes": b"some words"})
    with (
        pthrs.open(
            forge.flipped(forge.flipped(data, b"the bad"), b"some words"),
        ) as checkpoint,
        pytest.raises(pthrs.CorruptCheckpointError) as caught,
    ):
        checkpoint.verify()
    assert all(word in str(caught.value) for word in ("'bad'", "past the end", "archive/notes"))


HOLDING_A_ZIP = forge.checkpoint(forge.tensor(np.frombuffer(SOUND, "u1")))
AMBIGUOUS = {
    "duplicate record": (
        forge.zipped([*RECORDS.items(), ("archive/data/0", bytes(16))]),
        "duplicate",
    ),
    "duplicate pickle": (
        forge.zipped([*RECORDS.items(), ("archive/data.pkl", b"N.")]),
        "duplicate",
    ),
    "another case": (forge.zipped(RECORDS | {"archive/DATA/0": bytes(16)}), "duplicate"),
    "other slashes": (forge.zipped(RECORDS | {"archive\\data\\0": bytes(16)}), "duplicate"),
    "two roots": (forge.zipped(RECORDS | forge.records(SAVED, root="other/")), "ambiguous"),
    "overlapping": (patched(SOUND, 20, struct.pack("<II", 60, 60)), "overlaps"),
    "one header twice": (patched(SOUND, 42, bytes(4)), "overlaps"),
    "concatenated": (SOUND + with_bad(None), "concatenated"),
    "concatenated copies": (fixtures.data("tiny.pth") * 2, "concatenated"),
    "a second one begun": (SOUND + SOUND[:99], "concatenated"),
    "cut after an inner ZIP": (
        HOLDING_A_ZIP[: HOLDING_A_ZIP.index(SOUND) + len(SOUND)],
        "truncated",
    ),
    "cut soon after an inner ZIP": (HOLDING_A_ZIP[:-30], "truncated|concatenated"),
}


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_an_archive_that_two_readers_could_read_differently(case):
    data, said = AMBIGUOUS[case]
    with pytest.raises(pthrs.CorruptCheckpointError, match=said):
        pthrs.load(data)


@pytest.mark.parametrize(
    "name",
    ["model.pth", "legacy.pth", "script.pt", "exported.pt2", "plain.pkl", "model.safetensors"],
)
def test_a_cut_download_is_called_truncated(name):
    data = fixtures.data(name)
    for length in (20, len(data) // 2, len(data) - 1):
        with pytest.raises(pthrs.CorruptCheckpointError, match="truncated"):
            pthrs.open(data[:length])
