"""`max_memory`, and parsing when the system has no memory to give."""

import gzip
import pickle

import numpy as np
import pytest

import pthrs
from pthrs import Limits
from support import fixtures, folders, forge, serving

MIB = 1 << 20
SHARED_LIST = b"cbuiltins\nlist\nq\xfe(" + b"N" * 500 + b"l\x85q\xfd"
NEW = b"cm\nC\nq\xfe"
#: Opcodes that push one value, made of about `n` parts.
FLOODS = {
    "stack": lambda n: b"(" + b"N" * n + b"l",
    "marks": lambda n: b"(" * n + b"1" * n + b"N",
    "memo": lambda n: b"N" + b"\x94" * n,
    "dicts": lambda n: b"(" + b"}" * n + b"t",
    "strings": lambda n: b"(" + b"\x8c\2ab" * n + b"l",
    "nesting": lambda n: b"N" + b"\x85" * n,
    "globals": lambda n: b"(" + b"\x82\1" * n + b"l",
    "objects": lambda n: NEW + b"0(" + b"h\xfe)R]b" * n + b"l",
    "damaged tensors": lambda n: b"(ctorch._utils\n_rebuild_tensor\nq\xfe" + b"h\xfe)R" * n + b"l",
    "copies": lambda n: b"(" + SHARED_LIST + b"h\xfeh\xfdR" * (n // 100) + b"l",
    "bytes like pickles": lambda n: b"(" + (b"C\x30\x80\x02" + bytes(46)) * (n // 10) + b"l",
    "text": lambda n: b"X" + (50 * n).to_bytes(4, "little") + b"a" * (50 * n),
    "line": lambda n: b"V" + b"\xe9" * (20 * n) + b"\n",
    "integer": lambda n: b"\x8b" + (20 * n).to_bytes(4, "little") + b"\x80" * (20 * n),
}


def flooded(kind, count):
    return b"\x80\x04" + FLOODS[kind](count) + b"."


def least_memory(source, backend):
    """The smallest `max_memory` under which it opens."""
    low, high = 0, 1 << 24
    while low < high:
        try:
            pthrs.open(source, backend=backend, limits=Limits(max_memory=(low + high) // 2)).close()
            high = (low + high) // 2
        except pthrs.LimitError:
            low = (low + high) // 2 + 1
    return low


@pytest.mark.parametrize("source", [*fixtures.COMPLETE, *FLOODS])
def test_both_backends_count_the_same(source):
    pytest.importorskip("pthrs._native", exc_type=ImportError)
    source = flooded(source, 200) if source in FLOODS else fixtures.data(source)
    least = least_memory(source, "rust")
    assert 0 < least < 1 << 24
    pthrs.open(source, backend="python", limits=Limits(max_memory=least)).close()
    with pytest.raises(pthrs.LimitError, match=rf"max_memory \({least - 1}\).*max_memory="):
        pthrs.open(source, backend="python", limits=Limits(max_memory=least - 1))


@pytest.mark.parametrize("kind", FLOODS)
def test_every_flood_counts(backend, kind):
    with pytest.raises(pthrs.LimitError, match="max_memory"):
        pthrs.open(flooded(kind, 40_000), limits=Limits(max_memory=MIB))


@serving.linux_only
def test_by_default_a_small_file_takes_little_memory(tmp_path):
    script = """
        before = status("VmRSS")
        for path in sys.argv[1:]:
            try:
                pthrs.load(path, backend="rust")
            except pthrs.LimitError as error:
                print("max_memory" in str(error))
        print(status("VmHWM") - before < 256 << 20)
    """
    pytest.importorskip("pthrs._native", exc_type=ImportError)
    paths = [tmp_path / kind for kind in ("stack", "dicts", "nesting", "objects")]
    for path in paths:
        entries = {"a/data.pkl": flooded(path.name, 8_000_000), "a/version": b"3"}
        path.write_bytes(forge.zipped(entries, deflate=True))
        assert path.stat().st_size < 100_000
    assert serving.run(script, *paths).split() == ["True"] * 5


def test_names_that_multiply_count(backend):
    saved = forge.tensor([1.0])
    for _ in range(22):
        saved = [saved, saved]
    with pytest.raises(pthrs.LimitError, match="max_memory"):
        pthrs.open(forge.checkpoint(saved))


def test_one_tensor_of_many_axes_counts_for_all(backend):
    def saved(axes):
        return folders.saved({f"w{at}": np.ones((1,) * (at == 0) * axes) for at in range(50)})

    assert least_memory(saved(32), backend) > least_memory(saved(1), backend) + 50 * 32 * 3 * 8


def test_a_folders_files_share_one_allowance(backend, tmp_path):
    for at in range(4):
        (tmp_path / f"{at}.bin").write_bytes(folders.saved({f"w{at}": np.ones(1)}))
    folders.write_index(tmp_path, {f"w{at}": f"{at}.bin" for at in range(4)})
    assert least_memory(tmp_path, backend) >= 4 * least_memory(tmp_path / "0.bin", backend)


def test_the_default_grows_with_the_source():
    """A long history of metrics, as a trainer saves it, which counts far more than 96 MiB."""
    pytest.importorskip("pthrs._native", exc_type=ImportError)
    losses = np.random.default_rng(0).integers(0, 100, 300_000).tolist()
    data = gzip.compress(pickle.dumps([(at, loss) for at, loss in enumerate(losses)]), 1)
    with pytest.raises(pthrs.LimitError, match="max_memory"):
        pthrs.open(data, backend="rust", limits=Limits(max_memory=96 * MIB))
    assert len(pthrs.open(data, backend="rust")) == 0


def test_limits_without_the_field_are_those_with_its_default():
    earlier = Limits.__new__(Limits)
    vars(earlier).update({k: v for k, v in vars(Limits()).items() if k != "max_memory"})
    assert earlier == Limits()


@serving.linux_only
@pytest.mark.parametrize("kind", [*FLOODS, "tensors", "names", "safetensors", "tar"])
def test_running_out_of_address_space_while_parsing_is_a_memory_error(tmp_path, kind):
    """Each child has another amount left, and prints how its parse ended."""
    script = """
        import resource, signal
        limits = pthrs.Limits(max_memory=1 << 40)
        pthrs.load_object(sys.argv[2]), pthrs.members(sys.argv[3])  # imports
        for left in [0, *(int(1.5**n) << 17 for n in range(1, 14)), 1 << 32]:
            if not (child := os.fork()):
                signal.alarm(60)
                outcome = b"whole"
                resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + left,) * 2)
                try:
                    if sys.argv[1].endswith("tar"):
                        pthrs.members(sys.argv[1], backend="rust", limits=limits)
                    else:
                        with pthrs.open(sys.argv[1], backend="rust", limits=limits) as opened:
                            list(opened), opened.globals, opened._catalogue.table.graph()
                except MemoryError:
                    outcome = b"refused"
                os.write(1, outcome)
                os._exit(0)
            print("", os.waitpid(child, 0)[1], flush=True)
    """
    pytest.importorskip("pthrs._native", exc_type=ImportError)
    many = {f"w{at}": np.ones((1, 1, 1)) for at in range(5000)}
    if kind in FLOODS:
        data = flooded(kind, 100_000)
    elif kind == "names":
        data = forge.checkpoint([[[forge.tensor([1.0])] * 50] * 50] * 50)
    elif kind == "tar":
        data = forge.tarred({name * 20: b"" for name in many})
    else:
        save = folders.saved if kind == "tensors" else pytest.importorskip("safetensors.numpy").save
        data = save(many)
    (path := tmp_path / kind).write_bytes(data)
    (small := tmp_path / "small").write_bytes(forge.tarred({"a": b""}))
    outcomes = serving.run(script, path, fixtures.path("tiny.pth"), small).splitlines()
    assert set(outcomes) == {"refused 0", "whole 0"}
