"""Have PyTorch cut random tensors, and save each rank's parts.

    python cutting.py FOLDER COUNT

Each job cuts COUNT tensors into a folder of its own, and `FOLDER/JOB.npz` has them uncut. A rank is
a fork in the fake process group, since DTensor caches its mesh.
"""

import gc
import math
import multiprocessing
import random
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # Registers the fake process group.
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._shard_utils import _create_chunk_sharded_tensor
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.functional import pad

MESHES = [(4,), (6,), (2, 2), (1, 4), (2, 3), (3, 2), (2, 1, 3)]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.int64, torch.int16]


def tensors(rng, count, lengths, dtypes=DTYPES):
    """No value repeats within one."""
    shapes = (rng.choices(lengths, k=rng.randint(1, 3)) for _ in range(count))
    return {
        f"w{at}": (torch.arange(math.prod(shape)) + at).view(shape).to(rng.choice(dtypes))
        for at, shape in enumerate(shapes)
    }


def placed(rng, whole, mesh):
    def cut(tensor):
        choices = [Replicate(), *map(Shard, range(-tensor.ndim, tensor.ndim))]
        return distribute_tensor(
            tensor, mesh, rng.choices(choices, k=mesh.ndim), src_data_rank=None
        )

    return {name: cut(tensor) for name, tensor in whole.items()}


def strided(rng, whole, mesh):
    """The later axis cuts first."""

    def cut(tensor):
        dim = rng.randrange(tensor.ndim)
        placements = [_StridedShard(dim, split_factor=mesh.size(1)), Shard(dim)]
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None)

    return {name: cut(tensor) for name, tensor in whole.items()}


def fsdp2(rng, whole, mesh):
    """Over tensor parallelism, on the mesh's last axis."""
    model, (*data, last) = torch.nn.Module(), mesh.mesh_dim_names
    for name, tensor in placed(rng, whole, mesh[last]).items():
        model.register_parameter(name, torch.nn.Parameter(tensor))
    return fully_shard(model, mesh=mesh[tuple(data)]).state_dict()


def sharded_tensor(rng, whole, mesh):
    place = dist.get_rank(), mesh.size(), 1, dist.group.WORLD, torch.device("cpu")
    return {name: _create_chunk_sharded_tensor(tensor, *place) for name, tensor in whole.items()}


def zero3(rng, whole, mesh):
    """DeepSpeed's stage 3: a share of each padded weight, in a vector cut again anywhere."""
    rank, ranks = dist.get_rank(), mesh.size()
    padded = (pad(weight.flatten(), (0, -weight.numel() % ranks)) for weight in whole.values())
    flat = torch.cat([weight.chunk(ranks)[rank] for weight in padded])
    items = flat.tensor_split(sorted(rng.sample(range(1, len(flat)), 3)))
    optimizer = {"partition_count": ranks, "fp32_flat_groups": [item.clone() for item in items]}
    model = {
        "module": {name: torch.empty(0) for name in whole},
        "buffer_names": [],
        "param_shapes": [{name: weight.shape for name, weight in whole.items()}],
        "shared_params": {},
    }
    return {"optim": {"optimizer_state_dict": optimizer}, "model": model}


def jobs(count):
    """Each one's name, its way of cutting, its mesh of ranks and its tensors."""
    rng, lengths = random.Random(0), [1, 2, 3, 4, 5, 6, 7, 11, 12]
    for sizes in MESHES:
        ranks, title = torch.arange(math.prod(sizes)), "x".join(map(str, sizes))
        shuffled = torch.tensor(rng.sample(ranks.tolist(), len(ranks))).view(sizes)
        ranks = ranks.view(sizes)
        yield f"placed-{title}", placed, ranks, tensors(rng, count, [0, *lengths])
        yield f"shuffled-{title}", placed, shuffled, tensors(rng, count, lengths)
        if len(sizes) == 1:
            yield f"sharded_tensor-{title}", sharded_tensor, ranks, tensors(rng, count, lengths)
            yield f"zero-{title}", zero3, ranks, tensors(rng, count, lengths, [torch.float32])
        else:
            yield f"fsdp2-{title}", fsdp2, ranks, tensors(rng, count, lengths, [torch.float32])
        if len(sizes) == 2:
            yield f"strided-{title}", strided, ranks, tensors(rng, count, lengths)


def as_rank(folder, every, rank, size):
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=size)
    for name, cut, ranks, whole in every:
        if ranks.numel() == size:
            mesh = DeviceMesh("cpu", ranks, mesh_dim_names=tuple("abc"[: ranks.ndim]))
            state = cut(random.Random(name), whole, mesh)
            if cut is zero3:
                for kind, saved in state.items():
                    file = f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt"
                    torch.save(saved, folder / name / file)
            else:
                torch.save(state, folder / name / f"model_world_size_{size}_rank_{rank}.pt")


def main(folder, count):
    import torch._dynamo  # Or each rank would.

    torch.set_num_threads(1)  # Threads do not survive a fork.
    gc.disable()
    every = list(jobs(count))
    for name, _, _, whole in every:
        (folder / name).mkdir()
        np.savez(folder / f"{name}.npz", **{key: value.numpy() for key, value in whole.items()})
    for size in set(map(math.prod, MESHES)):
        start = multiprocessing.get_context("fork").Process
        ranks = [start(target=as_rank, args=(folder, every, r, size)) for r in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        if any(process.exitcode for process in ranks):
            sys.exit("a rank failed")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
