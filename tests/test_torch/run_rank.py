"""One rank of a test in `test_distributed.py`: FOLDER RANK RANKS TASK..."""

import io
import os
import sys
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._pytree import tree_map_only

import pthrs.torch


class Counted(io.BytesIO):
    total = 0

    def read(self, size=-1):
        self.total += len(data := super().read(size))
        return data


def saved(state):
    torch.save(state, file := Counted())
    file.seek(0)
    return file


def build(device):
    """With rows that two ranks cannot share evenly, and a layer that leaves one of them nothing."""
    with torch.device(device):
        layers = nn.Embedding(1001, 64), nn.Linear(64, 12), nn.Linear(12, 64), nn.Linear(64, 1001)
        model = nn.Sequential(*layers, nn.Linear(1001, 1))
    model[3].weight = model[0].weight
    return model


def check_fsdp(ranks, device, hooked):
    torch.manual_seed(0)
    wanted, model, tokens = build("cpu"), build(device), torch.arange(0, 1001, 100)
    mesh = init_device_mesh("cpu", (2, ranks // 2), mesh_dim_names=("data", "tensor"))
    if ranks > 2:
        parallelize_module(model, mesh["tensor"], {"1": ColwiseParallel(), "2": RowwiseParallel()})
    for part in (model[1], model[2], model):
        fully_shard(part, mesh=mesh["data"])
    if hooked:
        model[2].register_load_state_dict_pre_hook(lambda *_: None)
    result = pthrs.torch.load_into(model, file := saved(wanted.state_dict()), verify=False)
    assert result == ([], [])
    # Opening reads the end of the file, and each slice its header.
    assert file.total < 0.5 * len(file.getvalue()) + (80 << 10), file.total
    assert model[0].weight is model[3].weight
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor.full_tensor(), wanted.state_dict()[name]), name
    for each in (model, wanted):
        each(tokens).sum().backward()
        torch.optim.SGD(each.parameters(), lr=0.01).step()
    torch.testing.assert_close(model(tokens), wanted(tokens))


def holding(tensor):
    model = nn.Module()
    model.register_buffer("w", tensor)
    return model


def check_placements(ranks):
    whole, mesh = torch.arange(8.0 * 7).view(8, 7), init_device_mesh("cpu", (ranks,))
    for placement in (Shard(0), Shard(1), Replicate(), _StridedShard(0, split_factor=2)):
        model = holding(distribute_tensor(torch.zeros(8, 7), mesh, [placement]))
        pthrs.torch.load_into(model, saved({"w": whole}))
        assert torch.equal(
            model.w.to_local(), distribute_tensor(whole, mesh, [placement]).to_local()
        )

    model = holding(distribute_tensor(torch.zeros(8, 7), DeviceMesh("cpu", [0]), [Shard(0)]))
    assert pthrs.torch.load_into(model, saved({"w": whole})) == ([], [])
    assert torch.equal(model.w.to_local(), whole if dist.get_rank() == 0 else torch.empty(0))

    with pytest.raises(TypeError, match="partial"):
        pthrs.torch.load_into(
            holding(DTensor.from_local(whole, mesh, [Partial()])), saved({"w": whole})
        )


def check_shared_crcs(ranks):
    """Each storage is checked by one rank, and not all by the same."""
    mesh = init_device_mesh("cpu", (ranks,))
    torch.manual_seed(0)
    state = {str(n): torch.rand(8 * ranks, 16) for n in range(12)}
    parts = (distribute_tensor(torch.zeros(8 * ranks, 16), mesh, [Shard(0)]) for _ in state)
    model = nn.ParameterList(map(nn.Parameter, parts))
    noticed = torch.zeros(len(state))
    for at, tensor in enumerate(state.values()):
        data = bytearray(saved(state).getvalue())
        data[data.index(tensor.numpy().tobytes())] ^= 1
        try:
            pthrs.torch.load_into(model, data)
        except pthrs.CorruptCheckpointError:
            noticed[at] = 1
        with pytest.raises(dcp.CheckpointException, match="CRC") as error:
            dcp.load(model.state_dict(), storage_reader=pthrs.torch.StorageReader(data))
        assert len(error.value.failures) == 1
    assert not noticed.all()
    dist.all_reduce(noticed)
    assert noticed.tolist() == [1] * len(state)


def check_own_file(ranks):
    """Each rank may have saved its own parts, as verl does."""
    mesh = init_device_mesh("cpu", (ranks,))
    wanted, model = (fully_shard(nn.Linear(4, 6), mesh=mesh) for _ in range(2))
    assert pthrs.torch.load_into(model, saved(wanted.state_dict())) == ([], [])
    assert torch.equal(model.weight.to_local(), wanted.weight.to_local())
    files = [None] * ranks
    dist.all_gather_object(files, saved(wanted.state_dict()).getvalue())
    with pytest.raises(pthrs.UnsupportedError, match="another rank's part"):
        pthrs.torch.load_into(model, files[dist.get_rank() - 1])


def fill(folder, rank, ranks):
    for device in ("cpu", "meta"):
        for hooked in (False, True):
            check_fsdp(ranks, device, hooked)
    check_placements(ranks)
    check_shared_crcs(ranks)
    check_own_file(ranks)


class Run:
    """A sharded model and its optimizer."""

    def __init__(self, ranks, seed):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2))
        fully_shard(self.model, mesh=init_device_mesh("cpu", (ranks,)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1 / (1 + seed))

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def resume(self, reader):
        dcp.load(state := self.state(), storage_reader=reader)
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        return self

    def losses(self):
        torch.manual_seed(dist.get_rank())
        losses = []
        for batch in torch.rand(3, 4, 5):
            self.optimizer.zero_grad()
            (loss := self.model(batch).square().mean()).backward()
            self.optimizer.step()
            losses.append(loss.item())
        return losses


def save(folder, rank, ranks):
    run = Run(ranks, seed=0)
    run.losses()
    dcp.save(run.state(), checkpoint_id=f"{folder}/dcp")
    os.makedirs(f"{folder}/ranks", exist_ok=True)
    torch.save(run.state(), f"{folder}/ranks/rank{rank}.pt")
    whole = tree_map_only(DTensor, DTensor.full_tensor, run.state())
    if rank == 0:
        torch.save(whole, f"{folder}/whole.pt")
    dist.barrier()


def resume(folder, rank, ranks):
    wanted = Run(ranks, seed=1).resume(dcp.FileSystemReader(f"{folder}/dcp")).losses()
    assert wanted != Run(ranks, seed=1).losses()
    for source, member in (("dcp", None), ("whole.pt", None), ("ranks", "rank*.pt")):
        reader = pthrs.torch.StorageReader(f"{folder}/{source}", member=member)
        assert Run(ranks, seed=1).resume(reader).losses() == wanted, source


def main(folder, rank, ranks, tasks):
    warnings.simplefilter("error", pthrs.CheckpointWarning)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    group = {"rank": rank, "world_size": ranks, "timeout": timedelta(seconds=120)}
    dist.init_process_group("gloo", f"file://{folder}/store{ranks}", **group)
    for task in tasks:
        {"fill": fill, "save": save, "resume": resume}[task](folder, rank, ranks)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
