"""A checkpoint across `fork`, pickled into a worker, and under Ctrl-C."""

import multiprocessing
import operator
import os
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import pthrs
from support import fixtures, forge, serving
from support.writing import OUTPUTS, arrays

WEIGHTS = serving.weights(12, (256, 512))


@serving.linux_only
def test_children_read_while_the_parents_threads_do(backend, tmp_path):
    script = """
        import signal, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        checkpoint, stop = pthrs.open(sys.argv[1]), threading.Event()

        def is_right(pairs):
            numbers = np.concatenate([array.ravel() for _, array in pairs])
            return np.array_equal(numbers, np.arange(1, 12 * 256 * 512 + 1))

        def keep_reading():
            while not stop.is_set():
                assert is_right(checkpoint.load(threads=2).items())

        assert is_right(checkpoint.stream(mmap=True))
        threading.Thread(target=keep_reading).start()
        children = []
        for _ in range(6):
            if not (child := os.fork()):
                signal.alarm(30)
                loads = [checkpoint.load(threads=2, mmap=mmap).items() for mmap in (False, True)]
                os._exit(not all(map(is_right, [*loads, checkpoint.stream()])))
            children.append(child)
        print([os.waitpid(child, 0)[1] for child in children])
        stop.set()
    """
    assert serving.run(script, serving.written(tmp_path, serving.saved(WEIGHTS))) == f"{[0] * 6}\n"


@serving.linux_only
def test_a_stream_under_way_stays_with_the_parent(backend, tmp_path):
    script = """
        import signal, warnings
        from pthrs._read import reader
        warnings.simplefilter("ignore", DeprecationWarning)
        reader.ROUND_BYTES = 1
        pairs = pthrs.open(sys.argv[1]).stream()
        next(pairs)
        if not os.fork():
            signal.alarm(30)
            try:
                next(pairs)
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(len(list(pairs)))
    """
    child, parent = serving.run(
        script, serving.written(tmp_path, serving.saved(WEIGHTS))
    ).splitlines()
    assert "after fork" in child
    assert parent == "11"


def test_a_worker_reopens_a_pickled_checkpoint_with_its_options(backend, monkeypatch, tmp_path):
    with monkeypatch.context() as moved:
        moved.chdir(fixtures.FOLDER)
        checkpoint = pthrs.open("last.ckpt", root="auto")
    assert len(pickle.dumps(checkpoint)) < 1000
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        weight = pool.submit(operator.getitem, checkpoint, "layers.0.weight").result()
    fixtures.assert_identical(weight, fixtures.expected("last.ckpt")["state_dict.layers.0.weight"])


@pytest.mark.parametrize("changed", ["w0", "w1", "w199"])
def test_unpickling_notices_that_one_tensor_has_changed(backend, tmp_path, changed):
    weights = serving.weights(200, (2,))
    with pthrs.open(serving.written(tmp_path, serving.saved(weights))) as checkpoint:
        pickled = pickle.dumps(checkpoint)
    serving.written(tmp_path, serving.saved(weights | {changed: -weights[changed]}))
    with pytest.raises(pthrs.CorruptCheckpointError, match="changed after it was pickled"):
        pickle.loads(pickled)


def test_a_checkpoint_in_memory_is_not_pickled(backend):
    with pytest.raises(TypeError, match="path or a URL"):
        pickle.dumps(pthrs.open(fixtures.data("tiny.pth")))


@serving.linux_only
@pytest.mark.parametrize("call", ["threads=1", "threads=2", "stream"])
def test_sigint_stops_a_load_part_way(backend, tmp_path, call):
    """The tensors are 8 GiB of repeated rows, so that memory in use shows how far a load got."""
    script = """
        import signal
        checkpoint = pthrs.open(sys.argv[1], limits=pthrs.Limits(max_bytes=1 << 40))
        before = status("VmRSS")

        def interrupt():
            while status("VmRSS") < before + (20 << 20):
                threading.Event().wait(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt, daemon=True).start()
        try:
            if sys.argv[2] == "stream":
                list(checkpoint.stream(dtype="bfloat16"))
            else:
                checkpoint.load(dtype="bfloat16", threads=int(sys.argv[2][-1]))
        except KeyboardInterrupt:
            print(status("VmHWM") - before)
        assert not [t for t in threading.enumerate() if t.name.startswith("pthrs")]
        assert checkpoint.read("0", index=(5, 7)) == 7
    """
    rows = [forge.view(forge.Storage(np.arange(1024.0)), 0, (1 << 21, 1024), (0, 1)) for _ in "ab"]
    assert (
        int(serving.run(script, serving.written(tmp_path, forge.checkpoint(rows)), call)) < 1 << 31
    )


@pytest.mark.parametrize("kind", [*OUTPUTS, "legacy"])
def test_unpickling_notices_new_values_in_any_format(backend, tmp_path, kind):
    name, keywords = OUTPUTS.get(kind, ("out", None))

    def write(seed):
        if keywords is None:
            (tmp_path / name).write_bytes(serving.saved(arrays(seed), "legacy"))
        else:
            pthrs.save(arrays(seed), tmp_path / name, overwrite=True, **keywords)
        for path in tmp_path.rglob("*"):
            os.utime(path, (seed, seed))

    write(1)
    pickled = pickle.dumps(pthrs.open(tmp_path / name))
    fixtures.assert_same(pickle.loads(pickled).load(), arrays(1))
    write(2)
    with pytest.raises(pthrs.CorruptCheckpointError, match="changed after it was pickled"):
        pickle.loads(pickled)


def test_a_copy_with_the_same_crcs_unpickles(backend, tmp_path):
    path = serving.written(tmp_path, serving.saved(WEIGHTS))
    pickled = pickle.dumps(pthrs.open(path))
    path.write_bytes(serving.saved(WEIGHTS))
    fixtures.assert_same(pickle.loads(pickled).load(), WEIGHTS)


@pytest.mark.parametrize("busy", ["file object", "progress"])
def test_a_program_may_exit_while_a_daemon_thread_loads(backend, tmp_path, busy):
    script = """
        import io, time
        inside = threading.Event()

        def dawdle(*_):
            inside.set()
            for _ in range(20):
                time.sleep(0.001)

        class Slow(io.BytesIO):
            def read(self, size):
                dawdle()
                return super().read(size)

        def load():
            with open(sys.argv[1], "rb") as file:
                data = file.read()
            limits = pthrs.Limits(max_bytes=1 << 40)
            while sys.argv[2] == "file object":
                pthrs.open(Slow(data), limits=limits).read("0", index=0)
            checkpoint = pthrs.open(data, limits=limits)
            checkpoint.load(dtype="bfloat16", progress=lambda done, _: done and dawdle())

        class Lingering:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)

        threading.Thread(target=load, daemon=True).start()
        inside.wait()
        time.sleep(0.07)
        sys.modules["lingering"] = Lingering()
        print("done")
    """
    rows = [forge.view(forge.Storage(np.arange(1024.0)), 0, (1 << 19, 1024), (0, 1))]
    assert serving.run(script, serving.written(tmp_path, forge.checkpoint(rows)), busy) == "done\n"
