"""An overwrite of a folder, with another under way or with Ctrl-C."""

import errno
import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import pthrs
from pthrs._io.folders import LocalFolder
from support import serving
from support.writing import OUTPUTS, arrays, before_each_step, contents, generation

fcntl = pytest.importorskip("fcntl")

SHARDS = OUTPUTS["safetensors shards"][1]


def assert_tidy(folder, keywords):
    """It is just what one call would have written."""
    fresh = folder.with_name(f"fresh{generation(folder)}")
    if not fresh.exists():
        pthrs.save(arrays(generation(folder)), fresh, **keywords)
    assert contents(folder) == contents(fresh)


def at_each_step_in_turn(prepare, action, call):
    """Make the call once for each of its steps, with the action before that step."""
    for chosen in itertools.count():
        prepare()
        steps, caller = itertools.count(), threading.current_thread()

        def act(steps=steps, chosen=chosen, caller=caller):
            if threading.current_thread() is caller and next(steps) == chosen:
                action()

        with pytest.MonkeyPatch.context() as patch:
            before_each_step(patch, act)
            outcome = call()
        if next(steps) <= chosen:
            return
        yield outcome


@pytest.mark.parametrize("existing", [True, False], ids=["old folder", "new folder"])
def test_a_rival_that_starts_at_any_step_leaves_one_whole_output(tmp_path, monkeypatch, existing):
    folder, rivals, settled, flock = tmp_path / "out", [], threading.Event(), fcntl.flock

    def noticing(descriptor, operation):
        try:
            flock(descriptor, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            if not operation & fcntl.LOCK_NB:
                settled.set()
            flock(descriptor, operation)

    def write(seed):
        pthrs.save(arrays(seed), folder, overwrite=True, **SHARDS)

    def prepare():
        write(1)
        if not existing:
            for path in folder.iterdir():
                path.unlink()
            folder.rmdir()

    def start_rival():
        """Let it run until it has finished, or has to wait."""
        settled.clear()
        rivals.append(pool.submit(write, 3))
        rivals[-1].add_done_callback(lambda _: settled.set())
        assert settled.wait(60)

    monkeypatch.setattr(fcntl, "flock", noticing)
    winners = set()
    with ThreadPoolExecutor(1) as pool:
        for _ in at_each_step_in_turn(prepare, start_rival, lambda: (write(2), wait(rivals))):
            rivals.pop().result()
            assert_tidy(folder, SHARDS)
            winners.add(generation(folder))
    assert winners == {2, 3}


def test_processes_that_reshard_one_folder_at_once(tmp_path):
    script = """
        for turn in range(8):
            size = 9000 + 4000 * (turn % 2)
            policy = pthrs.MaxShardSize(size)
            try:
                pthrs.convert(sys.argv[1], sys.argv[1], policy=policy, overwrite=True)
            except OSError as error:
                assert "changed while" in str(error)
    """
    paths = pthrs.save(arrays(1), tmp_path, policy=pthrs.MaxShardSize(13000))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(serving.run, [script] * 2, [tmp_path] * 2))
    assert generation(tmp_path) == 1
    assert set(tmp_path.iterdir()) == set(paths)


@pytest.mark.parametrize("kind", ["safetensors shards", "split"])
def test_a_reader_does_not_mix_the_shards_of_two_saves(tmp_path, monkeypatch, kind):
    keywords, opening = OUTPUTS[kind][1], LocalFolder.open
    second = pthrs.save(arrays(1), tmp_path, **keywords)[1].name

    def overwriting(folder, name):
        if name == second:
            pthrs.save(arrays(2), tmp_path, overwrite=True, **keywords)
        return opening(folder, name)

    monkeypatch.setattr(LocalFolder, "open", overwriting)
    with pytest.raises(pthrs.CorruptCheckpointError, match="changed"):
        pthrs.load(tmp_path)


def test_without_locks_the_rival_is_refused(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def write(seed):
        pthrs.save(arrays(seed), folder, overwrite=True, **SHARDS)

    def rival():
        try:
            write(3)
        except OSError as error:
            refusals.append(error)

    folder, refusals = tmp_path / "out", []
    monkeypatch.setattr(fcntl, "flock", refuse)
    for _ in at_each_step_in_turn(lambda: write(1), rival, lambda: write(2)):
        assert generation(folder) > 1
        assert_tidy(folder, SHARDS)
    assert {(error.errno, error.filename) for error in refusals} == {(errno.EBUSY, str(folder))}
    assert "another process" in str(refusals[0])


def press():
    signal.raise_signal(signal.SIGINT)


def throw():
    raise KeyboardInterrupt


@pytest.mark.parametrize("interrupt", [press, throw])
@pytest.mark.parametrize("kind", ["safetensors shards", "dcp"])
def test_an_interrupt_at_any_step_finishes_or_rolls_back(tmp_path, interrupt, kind):
    def overwrite():
        try:
            pthrs.save(arrays(2), folder, overwrite=True, **keywords)
        except KeyboardInterrupt:
            return True

    def prepare():
        pthrs.save(arrays(1), folder, overwrite=True, **keywords)

    folder, keywords, outcomes = tmp_path / "out", OUTPUTS[kind][1], []
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for interrupted in at_each_step_in_turn(prepare, interrupt, overwrite):
            assert interrupted
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            outcomes.append(generation(folder))
            # What is thrown into the clearing up of staged files can only stop that.
            assert not list(folder.glob(".pthrs-*-*" if interrupt is press else "*/journal"))
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {1, 2}
