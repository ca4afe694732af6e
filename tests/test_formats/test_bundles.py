"""Archives that hold checkpoints."""

import gzip
import pickle
import tarfile

import numpy as np
import pytest

import pthrs
from support import fixtures, forge
from support.fixtures import assert_same

pytestmark = pytest.mark.usefixtures("backend")

PACKERS = {
    "zip": forge.zipped,
    "deflated": lambda entries: forge.zipped(entries, deflate=True),
    "tar": forge.tarred,
    "GNU tar": lambda entries: forge.tarred(entries, format=tarfile.GNU_FORMAT),
    "tar.gz": lambda entries: gzip.compress(forge.tarred(entries)),
}
LONG_NAME = "runs/" + "très long " * 20 + "/old.bin"


@pytest.fixture(params=PACKERS)
def pack(request):
    return PACKERS[request.param]


@pytest.mark.parametrize(
    "name",
    [
        "model.pth",
        "legacy.pth",
        "legacy_protocol1.pth",
        "legacy_protocol4.pth",
        "script.pt",
        "exported.pt2",
    ],
)
def test_a_bundle_of_one_needs_no_member(pack, name):
    data = pack({"config.yaml": b"a: 1\n", "./weights": fixtures.data(name), "empty": b""})
    assert pthrs.members(data) == ["weights"]
    assert_same(pthrs.load(data), fixtures.expected(name))


@pytest.mark.parametrize("first", ["m/", "m/data/0", "m/byteorder", "m/.DS_Store"])
def test_a_member_that_was_zipped_again(pack, first):
    records = forge.records(forge.tensor([1.0]), root="m/")
    inner = forge.zipped({first: b""} | records, deflate=True)
    other = forge.zipped({"notes/conversion": b"not a checkpoint"})
    assert pthrs.members(pack({"a": inner, "b": other})) == ["a"]


def test_several_are_listed_and_chosen_by_name(pack):
    samples = {"new.pt": "model.pth", LONG_NAME: "legacy_tiny.pth"}
    data = pack({member: fixtures.data(name) for member, name in samples.items()})
    assert pthrs.members(data) == list(samples)
    with pytest.raises(pthrs.CheckpointError, match=r"member=.*new\.pt.*runs/"):
        pthrs.load(data)
    for member, name in samples.items():
        assert_same(pthrs.load(data, member=member), fixtures.expected(name))
    with pytest.raises(KeyError, match=r"nearest.*new\.pt"):
        pthrs.load(data, member="new.pth")


def test_an_entry_that_is_not_listed_can_still_be_named(pack):
    entries = {"a.safetensors": fixtures.data("model.safetensors"), "notes": b"some words"}
    data = pack(entries | {"raw.pkl": pickle.dumps({"w": np.ones(2)})})
    assert pthrs.members(data) == ["a.safetensors"]
    assert_same(pthrs.load(data, member="raw.pkl"), {"w": np.ones(2)})
    with pytest.raises(pthrs.NotACheckpointError, match=r"member 'notes'.*text"):
        pthrs.load(data, member="notes")


def test_a_checkpoint_beside_an_unrelated_data_pkl(pack):
    data = pack({"set/data.pkl": forge.dumps([1]), "a.pt": fixtures.data("tiny.pth")})
    assert_same(pthrs.load(data), fixtures.expected("tiny.pth"))


def test_a_plain_checkpoint_has_no_members():
    assert pthrs.members(fixtures.path("tiny.pth")) == []
    with pytest.raises(KeyError, match="no member"):
        pthrs.load(fixtures.path("tiny.pth"), member="a")
    with pytest.raises(TypeError, match="member must be a str"):
        pthrs.load(fixtures.path("tiny.pth"), member=0)


def test_a_damaged_member_leaves_the_others(pack):
    data = pack({"cut": fixtures.data("tiny.pth")[:-30], "whole": fixtures.data("tiny.pth")})
    assert_same(pthrs.load(data, member="whole"), fixtures.expected("tiny.pth"))
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"member 'cut'.*truncated"):
        pthrs.load(data, member="cut")


@pytest.mark.parametrize(
    "write",
    [forge.legacy, forge.checkpoint, lambda saved: forge.checkpoint(saved, crc=False)],
    ids=["legacy", "zip", "zip without CRCs"],
)
def test_the_bundles_crc_guards_a_member_that_has_none(write):
    data = forge.zipped({"a": write(forge.tensor(bytearray(b"the values")))})
    with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
        pthrs.load(forge.flipped(data, b"the values"))


def test_a_tar_cut_between_members_is_truncated():
    data = forge.tarred({"a": fixtures.data("tiny.pth"), "second": fixtures.data("tiny.pth")})
    with pytest.raises(pthrs.CorruptCheckpointError, match="truncated"):
        pthrs.load(data[: data.index(b"second")])


def test_two_members_of_one_name_are_ambiguous(pack):
    with pytest.raises(pthrs.CorruptCheckpointError, match="ambiguous"):
        pthrs.load(pack([("a", fixtures.data("tiny.pth")), ("./a", fixtures.data("model.pth"))]))


def test_the_pickles_of_a_package_are_its_members():
    entries = {"p/.data/extern_modules": b"", "p/.data/version": b"6\n", "p/code.py": b"x = 1"}
    data = forge.zipped(entries | {f"p/m/{n}.pkl": forge.dumps(n) for n in range(2)})
    assert pthrs.members(data) == ["m/0.pkl", "m/1.pkl"]
    assert pthrs.load_object(data, member="m/1.pkl") == 1
