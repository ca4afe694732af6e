"""`convert(executor=...)`: threads, processes and a Dask cluster on this machine."""

import gzip
import multiprocessing
import os
import pickle
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pthrs
from pthrs._io import sources
from support import forge, serving
from support.fixtures import assert_same
from support.servers import HttpServer
from support.writing import OUTPUTS, arrays, contents, forged, written

SPLIT = OUTPUTS["split"][1]


class Distant(Executor):
    """Runs each task at once, through pickle, `attempts` times. `traffic` is what that moved."""

    def __init__(self, attempts=1, before=lambda: None):
        self.attempts, self.before, self.traffic = attempts, before, []

    def submit(self, function, /, *args):
        future, task = Future(), pickle.dumps((function, args))
        self.before()
        try:
            for _ in range(self.attempts):
                function, args = pickle.loads(task)
                result = function(*args)
            self.traffic.append(len(task) + len(pickle.dumps(result)))
            future.set_result(result)
        except Exception as error:
            future.set_exception(pickle.loads(pickle.dumps(error)))
        return future


def assert_same_as_local(folder, executor, kind, **keywords):
    (name, output), source = OUTPUTS[kind], forged(folder / "in.pt", arrays())
    keywords |= {"rename": lambda name: name.upper(), "dtype": "bfloat16", **output}
    wanted = written(pthrs.convert(source, folder / f"local-{name}", **keywords))
    paths = pthrs.convert(source, folder / name, executor=executor, **keywords)
    assert list(written(paths).values()) == list(wanted.values())
    assert not list(folder.rglob(".pthrs*"))


@pytest.mark.parametrize("kind", OUTPUTS)
def test_threads_and_repeated_tasks_give_the_same_bytes(tmp_path_factory, backend, kind):
    with ThreadPoolExecutor(3) as threads:
        for executor in (threads, Distant(attempts=2)):
            assert_same_as_local(tmp_path_factory.mktemp("case"), executor, kind)


def test_processes_give_the_same_bytes(tmp_path, backend):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        assert_same_as_local(tmp_path, executor, "split", progress=lambda *_: None)


def test_one_task_a_shard_and_no_tensor_data_in_any(tmp_path, backend):
    source, executor = forged(tmp_path / "in.pt", {"a": np.ones((1000, 500))}), Distant()
    calls, policy = [], pthrs.MaxShardSize("1MB", split=True)
    *shards, _ = pthrs.convert(
        source,
        tmp_path / "a",
        policy=policy,
        executor=executor,
        progress=lambda *c: calls.append(c),
    )
    assert len(executor.traffic) == len(shards) == len(calls) - 1 == 5
    assert max(executor.traffic) < 5000


@pytest.mark.parametrize("kind", ["safetensors shards", "split"])
def test_a_folder_is_resharded_in_place(tmp_path, backend, kind):
    pthrs.save(arrays(), tmp_path, **OUTPUTS[kind][1])
    policy = pthrs.MaxShardSize(5000, split=True)
    paths = pthrs.convert(tmp_path, tmp_path, policy=policy, overwrite=True, executor=Distant())
    assert set(tmp_path.iterdir()) == set(paths)
    assert_same(pthrs.load(tmp_path), arrays())


def test_a_source_in_memory_needs_threads(tmp_path, backend):
    source = forged(tmp_path / "in.pt", arrays()).read_bytes()
    with pytest.raises(TypeError, match="path or a URL"):
        pthrs.convert(source, tmp_path / "a", executor=Distant(), **SPLIT)
    with ThreadPoolExecutor(2) as executor:
        pthrs.convert(source, tmp_path / "a", executor=executor, **SPLIT)
    assert_same(pthrs.load(tmp_path / "a"), arrays())


def test_damage_is_found_though_no_task_copies_the_whole_storage(tmp_path, backend):
    source, tensors = forged(tmp_path / "in.pt", arrays()), arrays()
    source.write_bytes(
        forge.flipped(source.read_bytes(), tensors.pop("cube")[-1, -1, -1].tobytes())
    )
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"in\.pt.*'cube'.*CRC"):
        pthrs.convert(source, tmp_path / "a", executor=Distant(), **SPLIT)
    assert list(contents(tmp_path)) == ["in.pt"]
    with pytest.warns(pthrs.CheckpointWarning, match="'cube'"):
        pthrs.convert(source, tmp_path / "a", executor=Distant(), errors="skip", **SPLIT)
    assert_same(pthrs.load(tmp_path / "a"), tensors)


@pytest.mark.parametrize("kind", ["torch", "safetensors", "safetensors shards", "split"])
def test_a_source_replaced_between_tasks_is_not_mixed(tmp_path, backend, kind):
    (name, keywords), seeds = OUTPUTS[kind], iter(range(100))

    def replace():
        pthrs.save(arrays(next(seeds)), tmp_path / name, overwrite=True, **keywords)

    replace()
    with pytest.raises(pthrs.CorruptCheckpointError, match="changed"):
        pthrs.convert(tmp_path / name, tmp_path / "a", executor=Distant(before=replace), **SPLIT)
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("kind", ["torch", "safetensors"])
def test_workers_fetch_a_remote_source_and_notice_its_replacement(tmp_path, backend, kind):
    name = OUTPUTS[kind][0]
    pthrs.save(arrays(), tmp_path / name)
    replacing = Distant(before=lambda: pthrs.save(arrays(1), tmp_path / name, overwrite=True))
    with HttpServer(tmp_path) as server:
        pthrs.convert(f"{server.url}/{name}", tmp_path / "a", executor=Distant(), **SPLIT)
        with pytest.raises(pthrs.CorruptCheckpointError, match="changed"):
            pthrs.convert(f"{server.url}/{name}", tmp_path / "b", executor=replacing, **SPLIT)
    assert_same(pthrs.load(tmp_path / "a"), arrays())


@pytest.mark.parametrize("kind", ["torch shards", "split"])
def test_dask_workers_give_the_same_bytes(tmp_path, client, backend, kind):
    assert_same_as_local(tmp_path, client.get_executor(), kind, backend=backend)


def test_an_error_on_a_dask_worker_reaches_the_caller(tmp_path, client, backend):
    source = forged(tmp_path / "in.pt", arrays())
    source.write_bytes(forge.flipped(source.read_bytes(), arrays()["embed"][0, 0].tobytes()))
    with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
        pthrs.convert(
            source, tmp_path / "a", executor=client.get_executor(), backend=backend, **SPLIT
        )
    assert list(contents(tmp_path)) == ["in.pt"]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_dask_worker_killed_inside_a_shard(tmp_path, client, backend):
    fuse = tmp_path / "fuse"

    def die_at_the_next_sync():
        sync = os.fsync

        def dying(descriptor):
            try:
                Path(fuse).unlink()
            except FileNotFoundError:
                return sync(descriptor)
            os.ftruncate(descriptor, 100)
            os.kill(os.getpid(), 9)

        os.fsync = dying

    client.wait_for_workers(2)
    fuse.touch()
    client.run(die_at_the_next_sync)
    assert_same_as_local(tmp_path, client.get_executor(), "split", backend=backend)
    assert not fuse.exists()


@pytest.mark.parametrize("kind", ["safetensors shards", "split"])
def test_a_task_opens_only_the_files_that_it_reads_and_parses_none(
    tmp_path, backend, monkeypatch, kind
):
    tensors, opened = {f"w{at}": np.full(100, at) for at in range(40)}, []
    pthrs.save(tensors, tmp_path / "in", policy=pthrs.MaxShardSize(2000, split=kind == "split"))

    def watch():
        monkeypatch.setattr(pthrs.Checkpoint, "__init__", None)
        monkeypatch.setattr(sources, "open_descriptor", lambda p: opened.append(p) or open_file(p))

    open_file, executor = sources.open_descriptor, Distant(before=watch)
    *shards, _ = pthrs.convert(
        tmp_path / "in", tmp_path / "out", policy=pthrs.MaxShardSize(2000), executor=executor
    )
    monkeypatch.undo()
    assert len(shards) <= len(opened) <= 4 * len(shards)
    assert_same(pthrs.load(tmp_path / "out"), tensors)


@pytest.mark.parametrize("kind", ["gzip", "bundle", "numpy", "distributed"])
def test_tasks_read_what_only_opening_the_checkpoint_gives(tmp_path, backend, kind):
    data = forged(tmp_path / "in", arrays()).read_bytes()
    paths = pthrs.save(arrays(), tmp_path / "in.dcp")
    packed = {
        "distributed": gzip.compress(
            forge.tarred({p.name: p.read_bytes() for p in map(Path, paths)})
        ),
        "gzip": gzip.compress(data),
        "bundle": forge.zipped({"m.pt": data}, deflate=True),
        "numpy": pickle.dumps(arrays()),
    }
    (tmp_path / "in").write_bytes(packed[kind])
    pthrs.convert(tmp_path / "in", tmp_path / "out", executor=(executor := Distant()), **SPLIT)
    assert_same(pthrs.load(tmp_path / "out"), arrays())
    assert max(executor.traffic) < 8000


def test_an_interrupt_during_submit_stops_the_task_too(tmp_path):
    tasks = []

    class Interrupted(ThreadPoolExecutor):
        def submit(self, function, task):
            tasks.append(task)
            raise KeyboardInterrupt

    with Interrupted(1) as executor, pytest.raises(KeyboardInterrupt):
        pthrs.convert(forge.checkpoint(forge.tensor([1.0])), tmp_path / "a.pt", executor=executor)
    assert [task.stop.is_set() for task in tasks] == [True]


@serving.linux_only
@pytest.mark.parametrize("how", ["inflating", "on threads"])
def test_ctrl_c_stops_a_conversion_part_way(tmp_path, backend, how):
    """What was written, to the output or to a temporary file, shows how far it got."""
    script = """
        import signal
        from concurrent.futures import ThreadPoolExecutor

        def written():
            with open("/proc/self/io") as file:
                return int(file.read().partition("wchar:")[2].split()[0])

        def interrupt():
            while written() < 20 << 20:
                threading.Event().wait(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt, daemon=True).start()
        executor = ThreadPoolExecutor(1) if sys.argv[3] == "on threads" else None
        try:
            pthrs.convert(sys.argv[1], sys.argv[2], executor=executor)
        except KeyboardInterrupt:
            print(written())
    """
    if how == "inflating":
        data = forge.checkpoint([forge.tensor(np.zeros(300 << 20, "u1"))], deflate=True)
    else:
        data = forge.checkpoint([forge.view(forge.Storage(np.ones(1)), 0, [100 << 20], [0])])
    assert (
        int(serving.run(script, serving.written(tmp_path, data), tmp_path / "a.pt", how))
        < 200 << 20
    )
    assert list(contents(tmp_path)) == ["model.pth"]
