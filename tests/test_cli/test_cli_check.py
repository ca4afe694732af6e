"""`pthrs check`."""

import json
import subprocess
import sys

import numpy as np
import pytest

from pthrs._cli import weights_only
from support import cli, fixtures, forge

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
        "REFUSED builtins.eval",
        "REFUSED posix.system",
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
    path.write_bytes(fixtures.data("model.pth")[:-100])
    result = cli.run("check", path, "--json")
    assert (result.status, result.json["globals"]) == (1, None)
    assert "truncated" in result.json["problem"]
    assert "globals are unknown" in cli.run("check", path).out


def test_globals_are_listed_when_the_data_cannot_be_checked(tmp_path):
    value = [forge.tensor(np.zeros(100_000)), forge.Name("os.system")]
    path = cli.saved(tmp_path / "model.pth", value, deflate=True)
    result = cli.run("check", path, "--limit", "max_bytes=10000")
    assert result.status == 1
    assert "REFUSED os.system" in result.words
    assert "--limit max_bytes=N" in result.out


def test_further_saves_are_mentioned(tmp_path):
    path = tmp_path / "two.pth"
    path.write_bytes(fixtures.data("legacy_tiny.pth") + forge.legacy(forge.Name("os.system")))
    assert "further saves" in cli.run("check", path).err
