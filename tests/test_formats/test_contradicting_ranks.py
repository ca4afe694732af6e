"""Ranks that contradict each other are an error. Those whose buffers differ are not."""

import numpy as np
import pytest

import pthrs
from support import forge, ranks
from support.fixtures import assert_same
from support.folders import Distributed
from support.ranks import model_file, optimizer_file, verl_file

pytestmark = pytest.mark.usefixtures("backend")

MODEL = ranks.numbers(w=(6, 4), v=(8, 2))
W = MODEL["w"]
#: Too large to be compared whole.
LARGE = ranks.numbers(w=(700, 400))["w"]
SECOND = verl_file(2, 1)
STATES = "mp_rank_00_model_states.pt"


def in_buffer(array, salt):
    """A view of a storage whose other bytes, and so whose CRC, depend on the salt."""
    flat = np.concatenate([np.full(3, salt, array.dtype), array.ravel()])
    strides = [stride // array.itemsize for stride in np.ascontiguousarray(array).strides]
    return forge.view(forge.Storage(flat), 3, array.shape, strides)


def by_columns(array, _):
    return forge.view(forge.Storage(array.T.copy()), 0, array.shape, (1, len(array)))


#: For each way of saving, how a rank's tensor is made, and how its file is.
SAVING = {
    "zip": (lambda array, _: forge.tensor(array), forge.checkpoint),
    "legacy": (lambda array, _: forge.tensor(array), forge.legacy),
    "no crcs": (lambda array, _: forge.tensor(array), lambda s: forge.checkpoint(s, crc=False)),
    "views": (in_buffer, forge.checkpoint),
    "strides": (lambda a, rank: by_columns(a, rank) if rank else forge.tensor(a), forge.checkpoint),
}


def refuses(source, match, **keywords):
    with pytest.raises(pthrs.CorruptCheckpointError, match=match):
        pthrs.open(source, **keywords)


def beside_dtensors(folder, values):
    """Two ranks, each with its parts of the model and with what `values` gives for it."""
    files = ranks.dtensors(MODEL, (2,))
    return ranks.write(folder, {f: s | values(rank) for rank, (f, s) in enumerate(files.items())})


@pytest.mark.parametrize(
    ("name", "holding"),
    [
        ("step", lambda n: {"step": n}),
        ("epoch", lambda n: {"epoch": float(n)}),
        ("trainer.global_step", lambda n: {"trainer": forge.Call("a.B", state={"global_step": n})}),
        ("optim.param_groups.0.step", lambda n: {"optim": {"param_groups": [{"step": n}]}}),
        ("state.0.step", lambda n: {"state": {0: {"step": forge.tensor(np.float32(n))}}}),
        ("iter_num", lambda n: {"old": [{"step": at} for at in range(99)], "iter_num": n}),
    ],
)
def test_step_counts_must_agree(tmp_path, name, holding):
    pthrs.open(beside_dtensors(tmp_path, lambda _: holding(900))).close()
    beside_dtensors(tmp_path, lambda rank: holding(900 + rank))
    refuses(tmp_path, f"{SECOND}.*'{name}'|'{name}'.*{SECOND}")


def test_step_counts_beside_sharded_tensors_must_agree(tmp_path):
    rows = [(0, 3, 0), (3, 6, 1)]
    files = {
        verl_file(2, rank): {"w": ranks.sharded_tensor(W, rank, 2, rows), "step": 9 + rank}
        for rank in range(2)
    }
    refuses(ranks.write(tmp_path, files), f"{SECOND}.*'step' is 10, but 9")


def test_a_step_count_may_be_numpys(tmp_path):
    def step(rank):
        dtype = forge.Call("numpy.dtype", ("i8", False, True))
        data = np.int64(900 + rank).tobytes()
        return {"step": forge.Call("numpy.core.multiarray.scalar", (dtype, data))}

    pthrs.open(beside_dtensors(tmp_path, lambda _: step(0))).close()
    refuses(beside_dtensors(tmp_path, step), "'step' is 901, but 900")


def test_a_random_projection_is_no_random_state(tmp_path):
    beside_dtensors(tmp_path, lambda rank: {"random_projection": forge.tensor(W + rank)})
    _, (warned,) = ranks.loaded(tmp_path)
    assert "'random_projection'" in warned


def test_what_each_rank_keeps_for_itself_may_differ(tmp_path):
    def values(rank):
        generator = forge.tensor(np.full(5056, rank, np.uint8))
        return {
            "rank": rank,
            "step_time": rank,
            "best_epoch": rank,
            "dataloader": {"step": rank},
            "cuda_rng_state": forge.tensor(np.full(16, rank, np.uint8)),
            "states": {"cpu": generator},
        }

    arrays, warned = ranks.loaded(beside_dtensors(tmp_path, values))
    assert (arrays["cuda_rng_state"].any(), warned) == (False, [])


@pytest.mark.parametrize("saving", SAVING)
@pytest.mark.parametrize("whole", [W, LARGE], ids=["small", "large"])
def test_replicas_must_agree(tmp_path, saving, whole):
    as_tensor, as_file = SAVING[saving]

    def write(stale):
        files = ranks.dtensors({"w": whole}, (2, 2), (None, 0))
        for rank, saved in enumerate(files.values()):
            local = ranks.chunk(-whole if rank == stale else whole, 2, rank % 2)
            saved["w"].state[1]["_local_tensor"] = as_tensor(local, rank // 2)
        return ranks.write(tmp_path, {name: as_file(saved) for name, saved in files.items()})

    assert_same(pthrs.load(write(stale=None)), {"w": whole})
    refuses(write(stale=1), f"'w'.*{verl_file(4, 3)}")


@pytest.mark.parametrize("saving", SAVING)
def test_plain_files_must_be_copies(tmp_path, saving):
    as_tensor, as_file = SAVING[saving]

    def write(*parts):
        saved = [{"proj": as_tensor(part, rank)} for rank, part in enumerate(parts)]
        return ranks.write(tmp_path, {f"rank{at}.pt": as_file(s) for at, s in enumerate(saved)})

    assert_same(pthrs.load(write(W, W), member="rank*"), {"proj": W})
    refuses(write(W[:3], W[3:]), r"'proj'.*rank1\.pt.*how tensors were cut", member="rank*")


@pytest.mark.parametrize("saving", ["zip", "views"])
def test_buffers_beside_sharded_tensors_are_the_first_ranks(tmp_path, saving):
    as_tensor = SAVING[saving][0]
    beside_dtensors(tmp_path, lambda rank: {"running_mean": as_tensor(W + rank, rank)})
    arrays, (warned,) = ranks.loaded(tmp_path)
    assert_same(arrays, MODEL | {"running_mean": W})
    assert "'running_mean'" in warned
    assert SECOND in warned


@pytest.mark.parametrize("name", ["norm.weight", "gain"])
def test_plain_parameters_must_agree(tmp_path, name):
    def values(rank):
        tensor = forge.tensor(W + rank)
        parameter = forge.Call("torch._utils._rebuild_parameter", (tensor, True, {}))
        return {name: parameter if name == "gain" else tensor}

    refuses(beside_dtensors(tmp_path, values), f"'{name}'.*{SECOND}")


@pytest.mark.parametrize("as_file", [forge.checkpoint, forge.legacy])
@pytest.mark.parametrize("name", ["norm.weight", "layers.0.attention.wk.weight"])
def test_llamas_norms_and_repeated_heads_must_agree(tmp_path, as_file, name):
    model, files = ranks.llama(4, kv_heads=2)

    def write():
        as_bytes = {n: as_file(saved) for n, saved in files.items() if n != "params.json"}
        return ranks.write(tmp_path, files | as_bytes)

    assert_same(pthrs.load(write()), model)
    shape = (8,) if name == "norm.weight" else (2, 8)
    files["consolidated.03.pth"][name] = forge.tensor(np.zeros(shape, np.float32))
    refuses(write(), f"'{name}'.*consolidated.03.pth")


def test_a_repeated_llama_rank_is_noticed_without_crcs(tmp_path):
    files = ranks.llama(4)[1]
    files |= {n: forge.legacy(saved) for n, saved in files.items() if n != "params.json"}
    files["consolidated.02.pth"] = files["consolidated.01.pth"]
    refuses(ranks.write(tmp_path, files), "repeated.*consolidated.01.pth.*consolidated.02.pth")


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("model", [MODEL, {"w": LARGE}], ids=["small", "large"])
def test_master_weights_must_be_near_the_models_copy(tmp_path, stage, model):
    other = ranks.zero(stage, 3, [{name: -array for name, array in model.items()}])
    files = ranks.zero(stage, 3, [model]) | {optimizer_file(1): other[optimizer_file(1)]}
    refuses(ranks.write(tmp_path, files), f"'w'.*{optimizer_file(1)}.*far.*{STATES}")


def test_a_stale_rank_of_zero_is_noticed_wherever_the_folder_is(everywhere):
    other = ranks.zero(2, 2, [{name: -array for name, array in MODEL.items()}])
    files = ranks.zero(2, 2, [MODEL]) | {optimizer_file(1): other[optimizer_file(1)]}
    for source in everywhere(ranks.contents(files)):
        refuses(source, "'w', 'v'.*far")


def with_peak(array):
    """Its largest value is far from both its ends."""
    peaked = array.copy()
    peaked[len(array) // 4] = 100 * array.max()
    return peaked


@pytest.mark.parametrize(
    ("master", "copy"),
    [
        (W, W + 0.09 * W.max()),
        (W * 1e-9, (W * 1e-9).astype("float16")),
        (W * 1e4, np.where(W > 6, np.inf, W * 1e4).astype("float16")),
        (W * np.nan, W * np.nan),
        (W, W.astype("int8") * 0),
        (with_peak(LARGE), with_peak(LARGE) + LARGE.max()),
    ],
    ids=["within a tenth", "underflow", "overflow", "nan", "quantized", "peak"],
)
def test_small_differences_from_the_copy_are_normal(tmp_path, master, copy):
    files = ranks.zero(2, 2, [{"w": master}])
    files[STATES]["module"]["w"] = forge.tensor(copy)
    assert_same(pthrs.load(ranks.write(tmp_path, files)), {"w": master})


def test_damage_to_a_master_weight_is_not_taken_for_another_run(tmp_path):
    files = ranks.contents(ranks.zero(2, 2, [{"w": W}, {"v": MODEL["v"]}]))
    sound = files[optimizer_file(0)]
    files[optimizer_file(0)] = forge.flipped(sound, sound.index(W[0].tobytes()) + 3, 7)
    with pthrs.open(ranks.write(tmp_path, files)) as checkpoint:
        assert_same(checkpoint.load(names="v"), {"v": MODEL["v"]})
        with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
            checkpoint["w"]


def test_zeros_buffers_may_differ_but_not_its_learning_rate(tmp_path):
    files = ranks.zero(3, 2, [MODEL], buffers={"mean": W})
    files[model_file(1)]["module"]["mean"] = forge.tensor(-W)
    arrays, (warned,) = ranks.loaded(ranks.write(tmp_path, files))
    assert_same(arrays, MODEL | {"mean": W})
    assert "'mean'" in warned
    for rank in range(2):
        state = files[optimizer_file(rank)]["optimizer_state_dict"]["base_optimizer_state"]
        state["param_groups"] = [{"lr": 0.5 + rank}]
    refuses(ranks.write(tmp_path, files), f"{optimizer_file(1)}.*learning rate")


def uncoordinated(folder, add):
    """A distributed checkpoint whose two ranks each wrote metadata, with what `add` adds."""
    for rank in range(2):
        saved = Distributed(f"__{rank}_0.distcp")
        saved.tensor("w", W.shape, [((3 * rank, 0), ranks.chunk(W, 2, rank))])
        add(saved, rank).write(folder, f"__{rank}.metadata")
    return folder


def test_uncoordinated_ranks_must_agree_on_their_step(tmp_path):
    uncoordinated(tmp_path, lambda saved, rank: saved.value("step", 900 + rank))
    refuses(tmp_path, r"'step'.*__1_0\.distcp")


def test_uncoordinated_ranks_may_differ_in_buffers_and_random_states(tmp_path):
    def add(saved, rank):
        for name in ("running_mean", "rng_state"):
            saved.tensor(name, W.shape, [((0, 0), W + rank)])
        return saved

    arrays, (warned,) = ranks.loaded(uncoordinated(tmp_path, add))
    assert_same(arrays, dict.fromkeys(["w", "running_mean", "rng_state"], W))
    assert "of 'running_mean', which" in warned
