"""Descriptors, mappings and memory come back, and no cycle makes a read's arrays wait."""

import contextlib
import os
import sysconfig
import warnings
import weakref

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import fixtures, folders, forge, serving

WEIGHTS = serving.weights(3, (512, 256))


@serving.linux_only
def test_ten_thousand_opens_leak_nothing(backend, tmp_path):
    script = """
        import contextlib, gc
        path, damaged = sys.argv[1:]

        def use(turn):
            checkpoint = pthrs.open(path)
            if turn % 16 < 2:
                checkpoint.load(mmap=turn % 16 == 0)
            elif turn % 16 == 2:
                next(checkpoint.stream())
            elif turn % 16 == 3:
                with contextlib.suppress(pthrs.CorruptCheckpointError):
                    pthrs.load(damaged)
            if turn % 3:
                checkpoint.close()

        def held():
            gc.collect()
            with open("/proc/self/maps") as file:
                maps = file.read().count(path)
            counts = len(os.listdir("/proc/self/fd")), maps, sys.getallocatedblocks()
            return np.array([*counts, status("VmRSS")])

        for turn in range(1_000):
            use(turn)
        before = held()
        for turn in range(10_000):
            use(turn)
        print(*held() - before)
    """
    wanted = serving.weights(1, (4, 4))
    data, damaged = serving.saved(wanted), tmp_path / "damaged.pth"
    damaged.write_bytes(forge.flipped(data, wanted["w0"].tobytes()))
    grown = serving.run(script, serving.written(tmp_path, data), damaged)
    descriptors, mappings, objects, memory = map(int, grown.split())
    assert (descriptors, mappings) == (0, 0)
    # Without the GIL, these rise once by about 1,600 and 2 MiB, and then stay.
    slack = 5 if sysconfig.get_config_var("Py_GIL_DISABLED") else 1
    assert objects < 500 * slack
    assert memory < (2 << 20) * slack


@serving.linux_only
@pytest.mark.parametrize("sample", fixtures.COMPLETE)
def test_a_dropped_checkpoint_closes_its_file(backend, sample):
    with serving.no_collector():
        before = os.listdir("/proc/self/fd")
        checkpoint = pthrs.open(fixtures.path(sample))
        checkpoint.load(mmap=True), checkpoint.structure(), checkpoint.verify()
        del checkpoint
        assert os.listdir("/proc/self/fd") == before


@pytest.mark.parametrize("sample", ["model.pth", "quantized.pth", "views.pth"])
def test_keeping_one_array_keeps_no_other(backend, sample):
    with serving.no_collector(), pthrs.open(fixtures.path(sample)) as checkpoint:
        for read in (checkpoint.load, checkpoint.stream):
            loaded = dict(read())
            kept, references = next(iter(loaded.values())), list(map(weakref.ref, loaded.values()))
            del loaded
            assert all(reference() is None or reference() is kept for reference in references)


@pytest.mark.parametrize("errors", ["raise", "skip"])
@pytest.mark.parametrize("fault", ["crc", "header", "values"])
def test_a_failed_load_lets_go_of_its_buffers(backend, fault, errors):
    data = serving.saved(WEIGHTS | {"w1": WEIGHTS["w1"].astype("i4")})
    if fault != "values":
        data = forge.flipped(data, b"archive/data/2" if fault == "header" else len(data) - 4096)
    with serving.no_collector(), pthrs.open(data) as checkpoint:
        out = {name: np.empty((512, 256), "f4") for name in ("w0", "w2")}
        out["w1"] = np.empty((512, 256), "i1" if fault == "values" else "i4")
        references = list(map(weakref.ref, out.values()))
        with contextlib.suppress(pthrs.CheckpointError), warnings.catch_warnings(action="ignore"):
            assert len(checkpoint.load(out=out, errors=errors, threads=2)) == 2
        del out
        assert [reference() is None for reference in references] == [True] * 3


@serving.linux_only
def test_a_failed_allocation_is_a_memory_error(backend, tmp_path):
    script = """
        import resource
        checkpoint = pthrs.open(sys.argv[1], limits=pthrs.Limits(max_bytes=1 << 62))
        resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + (1 << 30),) * 2)
        for call in (checkpoint.load, checkpoint.stream):
            try:
                dict(call(errors="skip"))
            except MemoryError:
                print("refused")
        print(checkpoint.read("huge", index=np.s_[:2]))
    """
    huge = forge.view(forge.Storage(np.ones(1)), 0, (1 << 30,), (0,))
    path = serving.written(tmp_path, forge.checkpoint({"huge": huge}))
    assert serving.run(script, path) == "refused\nrefused\n[1. 1.]\n"


@serving.linux_only
@pytest.mark.parametrize("length", [250, 30_000, 600_000])
def test_keeping_one_array_frees_the_rest(backend, tmp_path, length):
    count = (64 << 20) // (4 * length)
    saved = {str(at): np.full(length + at % 7, at, "float32") for at in range(min(count, 8000))}
    script = """
        import ctypes
        loaded = pthrs.load(sys.argv[1])
        assert all((array == int(name)).all() for name, array in loaded.items())
        kept, before = loaded["20"], status("VmRSS")
        del loaded
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        assert (kept == 20).all()
        print(before - status("VmRSS"))
    """
    freed = int(serving.run(script, serving.written(tmp_path, serving.saved(saved))))
    assert freed > sum(array.nbytes for array in saved.values()) // 2


@serving.linux_only
def test_many_large_arrays_do_not_use_up_the_mappings(backend):
    """Linux allows 65,530, and some models have more tensors. These are never touched."""
    script = """
        empty = pthrs._backends.choose(None).empty
        arrays = [empty((3 << 20,), np.dtype("u1")) for _ in range(20_000)]
        with open("/proc/self/maps") as file:
            print(len(file.readlines()))
    """
    assert int(serving.run(script)) < 20_000


@serving.linux_only
@pytest.mark.parametrize("call", ["load", "stream"])
def test_running_out_of_address_space_is_a_memory_error_wherever_it_happens(tmp_path, call):
    """Each child has another amount left, and prints how its read ended."""
    script = """
        import resource, signal, warnings
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        checkpoint = pthrs.open(sys.argv[1], backend="rust")
        list(pthrs.open(sys.argv[3]).stream())  # imports
        for left in [0, 1 << 17, *range(1 << 20, 60 << 20, 3 << 19), 1 << 30]:
            if not (child := os.fork()):
                signal.alarm(20)
                outcome = b"whole"
                resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + left,) * 2)
                try:
                    assert len(dict(getattr(checkpoint, sys.argv[2])(threads=2))) == 20_000
                except MemoryError:
                    outcome = b"refused"
                os.write(1, outcome)
                os._exit(0)
            print("", os.waitpid(child, 0)[1], flush=True)
    """
    pytest.importorskip("pthrs._native", exc_type=ImportError)
    path = serving.written(tmp_path, serving.saved(serving.weights(20_000, (16, 16))))
    outcomes = serving.run(script, path, call, fixtures.path("tiny.pth")).splitlines()
    assert set(outcomes) == {"refused 0", "whole 0"}


@serving.linux_only
def test_folders_of_many_shards_share_the_descriptors_of_one_process(backend, tmp_path):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        checkpoints = [pthrs.open(sys.argv[1]) for _ in range(3)]
        for checkpoint in checkpoints:
            for mmap in (False, True):
                loaded = checkpoint.load(mmap=mmap)
                assert all(array.flags.writeable != mmap for array in loaded.values())
                print(sum(int(array[0]) for array in loaded.values()))
    """
    for at in range(300):
        safetensors.numpy.save_file({str(at): np.array([at])}, tmp_path / f"{at}.safetensors")
    folders.write_index(tmp_path, {str(at): f"{at}.safetensors" for at in range(300)})
    assert serving.run(script, tmp_path).split() == [str(sum(range(300)))] * 6
