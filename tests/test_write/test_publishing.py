"""Output appears whole or not at all, and nothing else is touched."""

import errno
import itertools
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import pthrs
from support import serving
from support.fixtures import assert_same
from support.writing import FOLDERS, OUTPUTS, arrays, before_each_step, contents, forged, generation

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")

OTHERS = ["config.json", "training_args.bin", "optimizer.pt", "sub/model.safetensors"]


def add_others(folder):
    (folder / "sub").mkdir(parents=True)
    for name in OTHERS:
        (folder / name).write_text(name)


@pytest.mark.parametrize("kind", OUTPUTS)
def test_nothing_is_replaced_unasked(tmp_path, kind):
    name, keywords = OUTPUTS[kind]
    pthrs.save(arrays(1), tmp_path / name, **keywords)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        pthrs.save(arrays(2), tmp_path / name, **keywords)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("kind", OUTPUTS)
def test_an_output_that_appears_meanwhile_is_not_replaced(tmp_path, kind):
    (name, keywords), source = OUTPUTS[kind], forged(tmp_path / "in.pt", arrays(2))

    def rival(done, total):
        if done == total:
            pthrs.save(arrays(1), tmp_path / name, **keywords)

    with pytest.raises(FileExistsError):
        pthrs.convert(source, tmp_path / name, progress=rival, **keywords)
    assert generation(tmp_path / name) == 1


@pytest.mark.parametrize(("old", "new"), list(itertools.product(FOLDERS, repeat=2)))
def test_overwriting_a_folder_removes_its_weights_and_nothing_else(tmp_path, old, new):
    for name in ("used", "fresh"):
        add_others(tmp_path / name)
    pthrs.save(arrays(1) | {"extra": arrays()["cube"]}, tmp_path / "used", **OUTPUTS[old][1])
    if "shards" in old:
        (tmp_path / "used/pytorch_model.bin").write_text("stale")
    pthrs.save(arrays(2), tmp_path / "used", overwrite=True, **OUTPUTS[new][1])
    pthrs.save(arrays(2), tmp_path / "fresh", **OUTPUTS[new][1])
    assert contents(tmp_path / "used") == contents(tmp_path / "fresh")
    assert all((tmp_path / "used" / name).read_text() == name for name in OTHERS)


@pytest.mark.parametrize("other", ["../outside.bin", "config.json", "sub/model.safetensors"])
def test_an_earlier_index_can_have_only_its_own_weights_removed(tmp_path, other):
    folder = tmp_path / "out"
    add_others(folder)
    for name in ("../outside.bin", "part1.bin", "adapter_model.bin"):
        (folder / name).write_text(name)
    index = {"weight_map": {"a": other, "b": "part1.bin"}}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    before = contents(tmp_path)
    pthrs.save(arrays(), f"{folder}/", overwrite=True)
    removed = before.keys() - contents(tmp_path).keys()
    # One that names a file outside its folder is not believed at all.
    shards = set() if other.startswith("..") else {"out/part1.bin"}
    assert removed == {"out/pytorch_model.bin.index.json", *shards}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_the_source_may_be_the_destination(tmp_path, backend, kind):
    name, keywords = OUTPUTS[kind]
    pthrs.save(arrays(), tmp_path / name, **keywords)
    pthrs.convert(tmp_path / name, tmp_path / name, rename=str.upper, overwrite=True, **keywords)
    assert_same(pthrs.load(tmp_path / name), {n.upper(): array for n, array in arrays().items()})


def test_a_source_in_the_folder_is_removed_only_if_the_folder_is_the_source(tmp_path):
    source, keywords = forged(tmp_path / "last.ckpt", arrays()), OUTPUTS["safetensors shards"][1]
    paths = pthrs.convert(source, tmp_path, overwrite=True, **keywords)
    assert set(tmp_path.iterdir()) == {source, *paths}
    for path in paths:
        path.unlink()
    pthrs.convert(tmp_path, tmp_path, overwrite=True, **keywords)
    assert set(tmp_path.iterdir()) == set(paths)


def test_an_unzipped_checkpoint_is_not_rewritten_in_place(tmp_path):
    folder = tmp_path / "archive"
    shutil.unpack_archive(forged(tmp_path / "in.zip", arrays()), tmp_path)
    with pytest.raises(ValueError, match="unzipped"):
        pthrs.convert(folder, folder, format="dcp", overwrite=True)
    assert generation(folder) == 0


@posix
def test_links_are_replaced_and_their_targets_kept(tmp_path):
    blob = forged(tmp_path / "blob", arrays(1))
    (tmp_path / "snapshot").mkdir()
    for name in ("a.pt", "snapshot/pytorch_model.bin"):
        (tmp_path / name).symlink_to(blob)
    pthrs.save(arrays(2), tmp_path / "a.pt", overwrite=True)
    pthrs.save(arrays(2), tmp_path / "snapshot", overwrite=True, format="dcp")
    assert [generation(tmp_path / name) for name in ("blob", "a.pt", "snapshot")] == [1, 2, 2]


@posix
def test_permissions_are_the_usual_ones_or_the_earlier_files(tmp_path):
    (tmp_path / "plain").mkdir()
    (tmp_path / "plain/file").touch()
    index = pthrs.save(arrays(), tmp_path / "new/out", format="dcp")[-1]
    assert index.parent.stat().st_mode == (tmp_path / "plain").stat().st_mode
    assert index.stat().st_mode == (tmp_path / "plain/file").stat().st_mode
    (tmp_path / "a.pt").touch(0o600)
    (path,) = pthrs.save(arrays(), tmp_path / "a.pt", overwrite=True)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@posix
def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe.pt")
    with pytest.raises(OSError, match="not a regular file"):
        pthrs.save(arrays(), tmp_path / "pipe.pt", overwrite=True)
    with pytest.raises(NotADirectoryError):
        pthrs.save(arrays(), tmp_path / "pipe.pt", overwrite=True, format="dcp")


@pytest.mark.parametrize("kind", OUTPUTS)
def test_a_kill_at_any_step_leaves_the_old_output_or_the_new(tmp_path, monkeypatch, kind):
    (name, keywords), seen = OUTPUTS[kind], []
    path = tmp_path / name

    def look():
        try:
            seen.append(generation(path))
        except FileNotFoundError:
            seen.append(0)

    before_each_step(monkeypatch, look)
    for seed in (1, 2):
        pthrs.save(arrays(seed), path, overwrite=True, **keywords)
    assert seen == sorted(seen)
    assert set(seen) == {0, 1, 2}


@pytest.mark.parametrize("kind", ["torch", "safetensors shards"])
def test_a_failure_at_any_step_leaves_the_old_output_or_the_new(tmp_path, kind):
    name, keywords = OUTPUTS[kind]
    path, outcomes = tmp_path / name, set()
    for failing in itertools.count():
        pthrs.save(arrays(1), path, overwrite=True, **keywords)
        before, steps = contents(tmp_path), itertools.count()

        def fail(steps=steps, failing=failing):
            if next(steps) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        with pytest.MonkeyPatch.context() as patch:
            before_each_step(patch, fail)
            try:
                pthrs.save(arrays(2), path, overwrite=True, **keywords)
            except OSError:
                outcomes.add(generation(path))
                assert generation(path) == 2 or contents(tmp_path) == before
            else:
                assert generation(path) == 2
        if next(steps) <= failing:
            break
    assert 1 in outcomes


@pytest.mark.parametrize("kind", ["torch", "split"])
def test_a_file_system_without_hard_links(tmp_path, monkeypatch, kind):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    name, keywords = OUTPUTS[kind]
    for seed in (1, 2):
        pthrs.save(arrays(seed), tmp_path / name, overwrite=seed > 1, **keywords)
        assert generation(tmp_path / name) == seed


@pytest.fixture(params=["torch", "safetensors shards", "split"])
def earlier(request, tmp_path):
    """An earlier output's name and keywords, a source to replace it from, and all the files."""
    (name, keywords), source = OUTPUTS[request.param], forged(tmp_path / "in.pt", arrays(2))
    pthrs.save(arrays(1), tmp_path / name, **keywords)
    return name, keywords, source, contents(tmp_path)


@posix
def test_a_write_that_runs_out_of_room_changes_nothing(tmp_path, backend, earlier):
    name, keywords, source, before = earlier
    # Enough for all but the largest file.
    most = max(len(data or b"") for file, data in before.items() if file != "in.pt") - 1
    script = f"""
        import resource
        from pthrs import MaxShardSize, convert
        resource.setrlimit(resource.RLIMIT_FSIZE, ({most}, {most}))
        try:
            convert(*sys.argv[1:], overwrite=True, **{keywords})
        except OSError as error:
            print(error.errno, error.filename)
    """
    for destination in (tmp_path / name, tmp_path / ("new/below" if keywords else "") / name):
        number, path = serving.run(script, source, destination).split()
        assert int(number) == errno.EFBIG
        assert destination == (Path(path).parent if keywords else Path(path))
        assert contents(tmp_path) == before


@posix
def test_the_next_call_clears_up_after_a_killed_one(tmp_path, backend, earlier):
    name, keywords, source, before = earlier
    script = (
        "import os, sys; from pthrs import MaxShardSize, convert\n"
        "def kill(done, total): done > total / 2 and os.kill(os.getpid(), 9)\n"
        f"convert(*sys.argv[1:], overwrite=True, progress=kill, **{keywords})"
    )
    assert subprocess.run([sys.executable, "-c", script, source, tmp_path / name]).returncode == -9
    assert generation(tmp_path / name) == 1
    assert contents(tmp_path).keys() > before.keys()
    pthrs.save(arrays(1), tmp_path / name, overwrite=True, **keywords)
    assert contents(tmp_path) == before
