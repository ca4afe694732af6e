"""Folders with a file for each rank, as DeepSpeed and FSDP2 leave them."""

import gc
import multiprocessing
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard


def save_zero3(weights, folder, rank, ranks):
    """Write what DeepSpeed's stage 3 saves, less its own classes. Adam's moments are zeros."""
    lengths = [-(-weight.numel() // ranks) for weight in weights.values()]
    flat, mean, variance = (torch.zeros(sum(lengths)) for _ in range(3))
    for weight, room in zip(weights.values(), flat.split(lengths), strict=True):
        part = weight.flatten()[rank * len(room) : (rank + 1) * len(room)]
        room[: len(part)] = part
    moments = {"step": torch.tensor(1.0), "exp_avg": mean, "exp_avg_sq": variance}
    optimizer = {
        "zero_stage": 3,
        "partition_count": ranks,
        "optimizer_state_dict": {"state": {0: moments}, "param_groups": [{"params": [0]}]},
        "fp32_flat_groups": [flat],
    }
    state = {
        "module": OrderedDict((name, torch.empty(0, dtype=torch.bfloat16)) for name in weights),
        "buffer_names": [],
        "param_shapes": [OrderedDict((name, weight.shape) for name, weight in weights.items())],
        "frozen_param_shapes": OrderedDict(),
        "shared_params": {},
        "frozen_param_fragments": OrderedDict(),
        "global_steps": 1,
        "dp_world_size": ranks,
        "mp_world_size": 1,
    }
    (folder / "global_step1").mkdir(exist_ok=True)
    (folder / "latest").write_text("global_step1")
    stem = f"zero_pp_rank_{rank}_mp_rank_00"
    torch.save(state, folder / f"global_step1/{stem}_model_states.pt")
    optimizer_file = folder / f"global_step1/bf16_{stem}_optim_states.pt"
    torch.save({"optimizer_state_dict": optimizer}, optimizer_file)


def save_dtensors(weights, folder, rank, ranks):
    """Write what FSDP2 gives as its state dict, under verl's name."""
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    state = OrderedDict()
    for name, weight in weights.items():
        rows = -(-len(weight) // ranks)
        part = weight[rank * rows : (rank + 1) * rows].clone()
        state[name] = DTensor.from_local(
            part, mesh, [Shard(0)], shape=weight.shape, stride=weight.stride()
        )
    torch.save(state, folder / f"model_world_size_{ranks}_rank_{rank}.pt")


def save_ranks(save_rank, weights, folder, ranks):
    """Write each rank's files in a fork of this process, since DTensor caches its mesh."""
    import torch._dynamo  # Or each rank would, slowly.
    import torch.testing._internal.distributed.fake_pg  # noqa: F401 (registers the "fake" group)

    gc.disable()
    folder.mkdir()
    for rank in range(ranks):
        process = multiprocessing.get_context("fork").Process(
            target=save_rank, args=(weights, folder, rank, ranks)
        )
        process.start()
        process.join()
        assert process.exitcode == 0
