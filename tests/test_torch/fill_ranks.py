"""One rank of `test_each_rank_of_a_distributed_model_reads_its_part`: FOLDER RANK RANKS."""

import io
import os
import sys
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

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
    result = pthrs.torch.load_into(model, file := saved(wanted.state_dict()))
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


def main(folder, rank, ranks):
    warnings.simplefilter("error", pthrs.CheckpointWarning)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    group = {"rank": rank, "world_size": ranks, "timeout": timedelta(seconds=60)}
    dist.init_process_group("gloo", f"file://{folder}/store", **group)
    for device in ("cpu", "meta"):
        for hooked in (False, True):
            check_fsdp(ranks, device, hooked)
    check_placements(ranks)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
