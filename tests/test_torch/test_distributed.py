"""`load_into` and `StorageReader` on several ranks, and `StorageReader` on one."""

import importlib
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pthrs
from support import ranks

pytestmark = pytest.mark.filterwarnings("ignore", "error::pthrs.CheckpointWarning")


@pytest.fixture
def pt(torch):
    return importlib.import_module("pthrs.torch")


@pytest.fixture
def dcp(torch):
    return importlib.import_module("torch.distributed.checkpoint")


def run_ranks(folder, count, *tasks):
    script = Path(__file__).with_name("run_rank.py")
    workers = [
        subprocess.Popen([sys.executable, script, folder, str(rank), str(count), *tasks])
        for rank in range(count)
    ]
    try:
        assert [worker.wait(400) for worker in workers] == [0] * count
    finally:
        for worker in workers:
            worker.kill()


def test_each_of_two_ranks_reads_its_part_of_a_model(torch, tmp_path):
    run_ranks(tmp_path, 2, "fill")


def test_a_run_saved_on_two_ranks_resumes_on_one_and_on_three(library, tmp_path):
    run_ranks(tmp_path, 2, "save", "resume")
    run_ranks(tmp_path, 1, "resume")
    run_ranks(tmp_path, 3, "resume")


@pytest.mark.opt_in
def test_four_ranks_fill_a_model_with_tensor_parallelism(torch, tmp_path):
    run_ranks(tmp_path, 4, "fill")


@pytest.mark.parametrize("rows", [50257, 5])
def test_fsdp_after_tensor_parallelism_may_leave_uneven_or_empty_parts(torch, pt, rows):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
    from torch.testing._internal.distributed.fake_pg import FakeStore

    for rank in range(8):
        torch.distributed.init_process_group("fake", rank=rank, world_size=8, store=FakeStore())
        try:
            # torch keeps meshes by their names, with the rank that first made them.
            data, tensor = f"data{rank}", f"tensor{rank}"
            mesh = init_device_mesh("cpu", (4, 2), mesh_dim_names=(data, tensor))
            model = torch.nn.Sequential(torch.nn.Linear(2, rows))
            torch.save(model.state_dict(), saved := io.BytesIO())
            parallelize_module(model, mesh[tensor], {"0": ColwiseParallel()}, src_data_rank=None)
            fully_shard(model, mesh=mesh[data])
            parts = [parameter.detach().to_local() for parameter in model.parameters()]
            wanted = [part.clone() for part in parts]
            for part in parts:
                part.zero_()
            pt.load_into(model, saved.getvalue())
            assert all(map(torch.equal, parts, wanted)), rank
        finally:
            torch.distributed.destroy_process_group()


def training_state(torch, seed):
    torch.manual_seed(seed)
    groups = [{"lr": seed / 10, "betas": (0.9, seed), "params": ["w", str(seed)]}]
    return {
        "model": {"w": torch.rand(4, 3), "mask": torch.rand(3) * 9},
        "optimizer": {"state": {"w": {"step": torch.tensor(seed)}}, "param_groups": groups},
        "loader": {"dtype": torch.half if seed else None, "random": (seed, torch.rand(2))},
        "averages": [torch.rand(2), seed],
    }


@pytest.mark.parametrize("source", ["dcp", "file"])
def test_the_reader_gives_what_the_stock_one_does(torch, pt, dcp, backend, tmp_path, source):
    saved = training_state(torch, 1)
    dcp.save(saved, checkpoint_id=tmp_path / "dcp")
    torch.save(saved, tmp_path / "file")
    wanted, state = training_state(torch, 0), training_state(torch, 0)
    for each in (wanted, state):
        each["model"] = {"w": each["model"]["w"].bfloat16(), "mask": each["model"]["mask"].long()}
    dcp.load(wanted, checkpoint_id=tmp_path / "dcp")
    reader = pt.StorageReader(tmp_path / source)
    dcp.load(state, storage_reader=reader)
    assert repr(state) == repr(wanted)

    dcp.load(again := training_state(torch, 0), storage_reader=reader)
    assert repr(again) == repr(saved)


@pytest.mark.parametrize("source", ["dcp", "file"])
def test_the_reader_keeps_numpy_arrays(torch, pt, dcp, backend, tmp_path, source):
    def state_for(seed):
        random = np.random.RandomState(seed)
        loader = {"order": random.permutation(4), "seen": [random.rand(2)], "epoch": seed}
        return {"w": torch.full((2,), seed), "random": random.get_state(), "loader": loader}

    dcp.save(state_for(1), checkpoint_id=tmp_path / "dcp")
    torch.save(state_for(1), tmp_path / "file")
    state = state_for(0)
    dcp.load(state, storage_reader=pt.StorageReader(tmp_path / source))
    assert repr(state) == repr(state_for(1))


def test_the_reader_gives_weights_for_float8_codes(torch, pt, dcp, tmp_path):
    codes = torch.tensor([[1.0, -3.0]]).to(torch.float8_e4m3fn)
    torch.save({"a.weight": codes, "a.weight_scale": torch.tensor(0.25)}, tmp_path / "model.pt")
    state = {"a.weight": torch.zeros(1, 2)}
    dcp.load(state, storage_reader=pt.StorageReader(tmp_path / "model.pt"))
    assert state["a.weight"].tolist() == [[0.25, -0.75]]


def test_the_reader_runs_nothing_from_the_source(torch, pt, dcp, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    dcp.save({"w": torch.ones(2), "settings": MakesAFolder()}, checkpoint_id=tmp_path / "dcp")
    state = {"w": torch.zeros(2), "settings": None}
    with pytest.warns(pthrs.CheckpointWarning, match="mkdir"):
        dcp.load(state, storage_reader=pt.StorageReader(tmp_path / "dcp"))
    assert state["w"].all()
    assert not (tmp_path / "made").exists()


def test_the_reader_names_what_does_not_fit(torch, pt, dcp, tmp_path):
    def load(source, **state):
        with pytest.raises(dcp.CheckpointException) as error:
            dcp.load(state, storage_reader=pt.StorageReader(source))
        return str(error.value.failures[0][0])

    values = torch.rand(6)
    torch.save({"w": values}, path := tmp_path / "model.pt")
    assert "Missing key in checkpoint state_dict: v" in load(path, v=torch.zeros(6))
    assert "Size mismatch" in load(path, w=torch.zeros(5))
    data = bytearray(path.read_bytes())
    data[data.index(values.numpy().tobytes())] ^= 1
    assert "CRC" in load(data, w=torch.zeros(6))
    torch.save({"w": values.to_sparse()}, path)
    assert "not saved as a dense tensor" in load(path, w=torch.zeros(6))
    torch.save({"w": torch.ones(2, 3, dtype=torch.int8), "w_scale": values[0]}, path)
    assert "would take them for weights" in load(path, w=torch.zeros(2, 3))
    ranks.write(tmp_path, ranks.dtensors(ranks.numbers(w=(4, 2)), (2,)))
    assert "only one rank's part" in load(tmp_path / ranks.verl_file(2, 0), w=torch.zeros(4, 2))
