"""`pthrs check`."""

import json
import subprocess
import sys

import numpy as np
import pytest

from pthrs._base import weights_only
from support import cli, fixtures, forge, uploads

# In a process of its own, because importing more of torch lengthens its list.
ASK_TORCH = """
import io, json, pickle, sys
import torch
from torch import _weights_only_unpickler as unpickler

def accepts(spelling):
    code = "c{}\\n{}\\n.".format(*spelling.rsplit(".", 1))
    try:
        unpickler.load(io.BytesIO(code.encode()))
    except pickle.UnpicklingError:
        return False
    return True

names = {*json.load(sys.stdin), *unpickler._get_allowed_globals()}
names |= {*unpickler._get_user_allowed_globals(), *map(".".join, torch._utils.NAME_MAPPING)}
names |= {f"{old}.{n.rpartition('.')[2]}" for n in names for old in torch._utils.IMPORT_MAPPING}
print(json.dumps({name: accepts(name) for name in names}))
"""


def test_the_marks_agree_with_torch(torch):
    if not torch.__version__.startswith(f"{weights_only.TORCH_VERSION}."):
        pytest.skip(f"the list is that of torch {weights_only.TORCH_VERSION}")
    asked = [
        f"{module}.{name}" for module, names in weights_only._ALLOWED.items() for name in names
    ]
    for sample in fixtures.NAMES:
        listed = cli.run("check", fixtures.path(sample), "--json").json["globals"]
        asked += [entry["name"] for entry in listed]
    line = [sys.executable, "-c", ASK_TORCH]
    answers = json.loads(subprocess.check_output(line, input=json.dumps(asked).encode()))
    assert set(answers.values()) == {True, False}
    assert {name: weights_only.is_allowed(name) for name in answers} == answers


@pytest.mark.parametrize("name", ["model.pth", "legacy.pth", "dtypes.pth", "model.safetensors"])
def test_a_sound_file(name, backend):
    result = cli.run("check", fixtures.path(name))
    assert result.status == 0
    assert "No damage found" in result.out
    assert "does not show that it is safe" in result.out


def test_refused_globals_are_a_finding_even_if_unused(tmp_path, backend):
    dropped = forge.Raw(b"cposix\nsystem\n0N")
    path = cli.saved(tmp_path / "model.pth", [{1}, dropped, forge.Call("builtins.eval", ("1",))])
    result = cli.run("check", path)
    assert result.status == 1
    assert result.words[:3] == [
        "allowed __builtin__.set",
        "DANGEROUS builtins.eval in archive/data.pkl",
        "DANGEROUS posix.system in archive/data.pkl",
    ]
    data = cli.run("check", path, "--json").json
    assert data["problem"] is None
    assert [entry["allowed"] for entry in data["globals"]] == [True, False, False]


def test_a_flipped_bit_is_a_finding(tmp_path, backend):
    values = np.arange(7.0, 20)
    path = cli.saved_arrays(tmp_path / "model.pth", good=values + 100, bad=values)
    path.write_bytes(forge.flipped(path.read_bytes(), values.tobytes()))
    result = cli.run("check", path, "--json")
    assert result.status == 1
    assert "'bad'" in result.json["problem"]
    assert "'good'" not in result.json["problem"]
    assert all(entry["allowed"] for entry in result.json["globals"])


def test_a_file_cut_short_is_a_finding_with_unknown_globals(tmp_path, backend):
    path = tmp_path / "model.pth"
    path.write_bytes(fixtures.data("model.safetensors")[:-100])
    result = cli.run("check", path, "--json")
    assert (result.status, result.json["globals"]) == (1, None)
    assert "truncated" in result.json["problem"]
    assert "globals are unknown" in cli.run("check", path).out


def test_globals_are_listed_when_the_data_cannot_be_checked(tmp_path):
    value = [forge.tensor(np.zeros(100_000)), forge.Name("os.system")]
    path = cli.saved(tmp_path / "model.pth", value, deflate=True)
    result = cli.run("check", path, "--limit", "max_bytes=10000")
    assert result.status == 1
    assert "DANGEROUS os.system in archive/data.pkl" in result.words
    assert "--limit max_bytes=N" in result.out


def test_a_folder_with_sound_weights_and_a_hostile_pickle(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(fixtures.data("model.safetensors"))
    assert cli.run("check", tmp_path).status == 0
    (tmp_path / "training_args.bin").write_bytes(uploads.PAYLOAD)
    result = cli.run("check", tmp_path)
    assert (result.status, result.words[0]) == (1, "DANGEROUS os.system in training_args.bin")


def test_a_damaged_pickle_lists_the_globals_before_the_damage(tmp_path, backend):
    path = tmp_path / "model.pkl"
    path.write_bytes(uploads.PAYLOAD[:-1] + b"\xffcos\ngetcwd\n.")
    result = cli.run("check", path, "--json")
    assert (result.status, "damaged" in result.json["problem"]) == (1, True)
    assert result.json["globals"] == [
        {"name": "os.system", "allowed": False, "verdict": "dangerous", "accepted": False}
    ]


def test_every_source_has_a_result(tmp_path):
    (tmp_path / "README.md").write_text("# A model")
    paths = [fixtures.path("last.ckpt"), tmp_path / "none", tmp_path / "README.md"]
    result = cli.run("check", *paths, fixtures.path("model.pth"), "--json")
    assert (result.status, result.err, result.json["ok"]) == (1, "", False)
    results = result.json["results"]
    assert [entry["source"] for entry in results[:3]] == list(map(str, paths))
    assert [entry["ok"] for entry in results] == [False, False, True, True]
    assert "No such file" in results[1]["problems"][0]["text"]
    assert "Of 3 sources, 2 failed." in cli.run("check", *paths).words


def test_a_lone_source_that_is_no_checkpoint_is_an_error_with_a_result(tmp_path):
    (tmp_path / "requirements.txt").write_text("click\nnumpy\n")
    (tmp_path / "notes.zip").write_bytes(forge.zipped({"notes": b"1"}))
    for path in (tmp_path / "none", *tmp_path.iterdir(), tmp_path):
        cli.run("check", path).assert_error(str(path))
        result = cli.run("check", path, "--json")
        assert (result.status, result.json["globals"]) == (2, None)
        assert [entry["ok"] for entry in result.json["results"]] == [False]


def test_a_lone_pickle_without_its_storages_is_an_error(tmp_path):
    path = tmp_path / "data.pkl"
    path.write_bytes(forge.dumps(forge.tensor(np.ones(2))))
    cli.run("check", path).assert_error("storages")


def test_allow():
    line = ["check", fixtures.path("last.ckpt"), "--allow", "numpy.*"]
    assert cli.run(*line).status == 1
    result = cli.run(*line, "--allow", "argparse.*")
    assert (result.status, result.words[0]) == (0, "accepted argparse.Namespace")
    entry = cli.run(*line, "--allow", "argparse.*", "--json").json["globals"][0]
    assert (entry["allowed"], entry["verdict"], entry["accepted"]) == (False, "unknown", True)


def test_a_failure_for_unknown_globals_alone_says_what_to_do(tmp_path):
    last = fixtures.path("last.ckpt")
    assert "pass --allow common." in cli.run("check", last).out
    result = cli.run("check", last, "--allow", "common")
    assert (result.status, "--allow" in result.out) == (0, False)
    mine = cli.saved(tmp_path / "mine.pt", [forge.Name("mine.Net"), forge.Name("numpy.dtype")])
    advice = cli.run("check", mine).out
    assert all(words in advice for words in ("covers 1 of", "--allow NAME", "rewrite --plain"))
    hostile = cli.saved(tmp_path / "bad.pt", [forge.Name("os.getcwd"), forge.Name("numpy.dtype")])
    assert "--allow" not in cli.run("check", hostile).out


@pytest.mark.parametrize("pack", [forge.zipped, forge.tarred])
def test_a_member_confines_the_check(pack, tmp_path):
    path = tmp_path / "bundle"
    path.write_bytes(pack({"a.pth": fixtures.data("tiny.pth"), "b.pth": uploads.PAYLOAD}))
    assert cli.run("check", path).status == 1
    assert cli.run("check", path, "--member", "a.pth").status == 0
    assert cli.run("check", path, "--member", "b.pth").status == 1
    cli.run("check", path, "--member", "c.pth").assert_error("no member 'c.pth'")


def test_standard_input():
    done = subprocess.run([*cli.COMMAND, "check", "-"], input=uploads.PAYLOAD, capture_output=True)
    assert (done.returncode, done.stdout.split()[:2]) == (1, [b"DANGEROUS", b"os.system"])
