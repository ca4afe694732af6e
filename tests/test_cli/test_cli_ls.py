"""`pthrs ls`."""

import re
from fnmatch import fnmatchcase
from types import SimpleNamespace

import numpy as np
import pytest

from support import cli, fixtures, forge


@pytest.mark.parametrize("name", fixtures.COMPLETE)
def test_names_shapes_and_dtypes_are_torchs(name, backend):
    listed = cli.run("ls", fixtures.path(name), "--json").json["tensors"]
    dtypes = fixtures.stored_dtypes(name)
    assert [(t["name"], t["shape"], t["dtype"]) for t in listed] == [
        (key, list(array.shape), dtypes[key]) for key, array in fixtures.expected(name).items()
    ]


@pytest.fixture
def path(tmp_path):
    tied = forge.tensor(np.zeros((100, 10), np.float32))
    tensors = {"embed": tied, "body.layers.0.w": forge.tensor(np.zeros(3, np.int8))}
    tensors |= {"body.layers.1.w": forge.tensor(np.zeros(2)), "body.layers.1.b": forge.tensor(1.0)}
    return cli.saved(tmp_path / "model.pth", tensors | {"head.w": tied})


def test_the_table_counts_tied_weights_once(path):
    assert cli.run("ls", path).out.splitlines() == [
        "name             shape      dtype    size",
        "embed            [100, 10]  float32  4 kB",
        "body.layers.0.w  [3]        int8      3 B",
        "body.layers.1.w  [2]        float64  16 B",
        "body.layers.1.b  []         float64   8 B",
        "head.w           [100, 10]  float32  4 kB  tied to embed",
        "",
        "5 tensors, 1,006 elements, 4.03 kB (zip)",
    ]
    total = cli.run("ls", path, "--names", "head.w", "--json").json["total"]
    assert total == {"tensors": 1, "numel": 1000, "nbytes": 4000}


def test_the_tree_has_totals(path):
    assert cli.run("ls", path, "--tree").words[2:7] == [
        "body.layers 3 tensors mixed 27 B",
        "├─ 0.w [3] int8 3 B",
        "└─ 1 2 tensors float64 24 B",
        "├─ w [2] float64 16 B",
        "└─ b [] float64 8 B",
    ]
    shallow = cli.run("ls", path, "--depth", "1").words[1:4]
    assert [line.split()[0] for line in shallow] == ["embed", "body.layers", "head.w"]


def test_a_tree_of_names_that_are_prefixes_of_each_other(tmp_path):
    names = [".".join("a" * steps) for steps in range(1, 1200)]
    path = cli.saved(tmp_path / "comb.pth", dict.fromkeys(names, forge.tensor(1.0)))
    assert cli.run("ls", path, "--tree").out.count("[]") == len(names)


def test_one_huge_name_does_not_widen_every_row(tmp_path):
    names = ["x" * 100_000, *map(str, range(1000))]
    path = cli.saved(tmp_path / "wide.pth", {name: forge.tensor(1.0) for name in names})
    assert 100_000 < len(cli.run("ls", path).out) < 300_000


def test_wide_characters_line_up(tmp_path):
    path = cli.saved(
        tmp_path / "wide.pth", {"重み": forge.tensor(1.0), "e\u0301": forge.tensor(1.0)}
    )
    rows = cli.run("ls", path).out.splitlines()[1:3]
    assert [row.partition("[")[0] for row in rows] == ["重み  ", "e\u0301     "]


def test_selection_and_root():
    flags = ["--root", "auto", "--names", "*.bias", "--names", "embed.weight", "--exclude", "*.1.*"]
    listed = cli.run("ls", fixtures.path("last.ckpt"), *flags, "--json").json
    assert listed["root"] == "state_dict"
    assert [tensor["name"] for tensor in listed["tensors"]] == ["embed.weight", "layers.0.bias"]


def test_damaged_data_is_not_read(tmp_path, backend):
    values = np.arange(7.0, 20)
    path = cli.saved_arrays(tmp_path / "model.pth", w=values)
    path.write_bytes(forge.flipped(path.read_bytes(), values.tobytes()))
    assert cli.run("ls", path).words[1] == "w [13] float64 104 B"


def test_no_tensors(tmp_path):
    result = cli.run("ls", cli.saved(tmp_path / "empty.pth", {"epoch": 1}))
    assert result.out == "0 tensors, 0 elements, 0 B (zip)\n"
    assert "`pthrs show`" in result.err


def test_many_names_and_patterns_are_matched_together(backend, tmp_path, monkeypatch):
    names = [f"blocks.{at}.{part}" for at in range(300) for part in ("up", "down")]
    path = cli.saved_arrays(tmp_path / "a.pt", **{name: np.ones(1) for name in names})
    patterns = [
        *names[:50],
        *(f"*.{at}.u?" for at in range(100, 150)),
        *(f"blocks.2{at}*" for at in range(10, 60)),
    ]
    tried, compile = [], re.compile

    def counting(pattern, *flags):
        if not str(pattern).startswith("(?s:"):
            return compile(pattern, *flags)
        return SimpleNamespace(
            match=lambda name: tried.append(name) or compile(pattern).match(name)
        )

    wanted = [name for name in names if any(fnmatchcase(name, p) for p in patterns)]
    monkeypatch.setattr(re, "compile", counting)
    flags = [word for pattern in patterns for word in ("--names", pattern)]
    listed = cli.run("ls", "--exclude=*.0.up", *flags, path, "--exclude", "*.0.down", "--json").json
    assert [tensor["name"] for tensor in listed["tensors"]] == wanted[2:]
    assert 0 < len(tried) < 3 * len(names)
