"""The per-rank folders that `ranks.py` reads, and what it does with them in PyTorch.

Run as `python benches/rank_files.py FUNCTION ARGUMENT ...`, so that the process that measures
never imports torch: Linux counts a parent's peak memory in its children's.
"""

import gc
import math
import multiprocessing
import os
import sys
import time
from collections import OrderedDict
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

WIDTH, HIDDEN = 2048, 5632


def shapes_of_size(size):
    """Like a Llama's, of this many bytes in float32, with about a quarter in the embeddings."""
    parts = {f"attention.{name}": (WIDTH, WIDTH) for name in "qkvo"}
    parts |= {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    parts |= {"input_norm": (WIDTH,), "output_norm": (WIDTH,)}
    each = 4 * sum(map(math.prod, parts.values()))
    layers = round(0.75 * size / each)
    words = max(1, (size - layers * each) // (8 * WIDTH)) | 1
    shapes = {"embed.weight": (words, WIDTH)}
    for layer in range(layers):
        shapes |= {f"layers.{layer}.{name}.weight": shape for name, shape in parts.items()}
    return shapes | {"norm.weight": (WIDTH,), "head.weight": (words, WIDTH)}


def model(kind, number):
    """`number` bytes of `large` weights, or 1,000 `small` ones to cut among `number` ranks."""
    if kind == "large":
        shapes = shapes_of_size(int(number))
    else:
        shapes = {f"blocks.{at}.weight": (2 * int(number), 8) for at in range(1000)}
    # Each is another stretch of the same numbers, so the model takes the memory of its largest.
    count = max(map(math.prod, shapes.values())) + len(shapes)
    numbers = torch.from_numpy(np.random.default_rng(0).random(count, np.float32))
    return {
        name: numbers[at : at + math.prod(shape)].view(shape)
        for at, (name, shape) in enumerate(shapes.items())
    }


class WithHoles:
    """A file in which long runs of zeros take no room, and no time to write."""

    def __init__(self, file):
        self.file, self.flush = file, file.flush

    def write(self, data):
        found = np.frombuffer(data, np.uint8)
        if found.size < 1 << 20 or found[:4096].any() or found.max():
            return self.file.write(data)
        self.file.seek(found.size, os.SEEK_CUR)
        return found.size


def zero3(weights, folder, rank, ranks):
    """What DeepSpeed's stage 3 saves, less its own classes. Adam's moments are zeros."""
    lengths = [-(-weight.numel() // ranks) for weight in weights.values()]
    flat, mean, variance = (torch.from_numpy(np.zeros(sum(lengths), np.float32)) for _ in range(3))
    for weight, room in zip(weights.values(), flat.split(lengths), strict=True):
        own = weight.flatten()[rank * len(room) : (rank + 1) * len(room)]
        room[: len(own)] = own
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
    with open(folder / f"global_step1/bf16_{stem}_optim_states.pt", "wb") as file:
        torch.save({"optimizer_state_dict": optimizer}, WithHoles(file))


def dtensor(weights, folder, rank, ranks):
    """What FSDP2 gives as its state dict, under verl's name."""
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=ranks)
    mesh, state = init_device_mesh("cpu", (ranks,)), OrderedDict()
    for name, weight in weights.items():
        rows = -(-len(weight) // ranks)
        own = weight[rank * rows : (rank + 1) * rows].clone()
        state[name] = DTensor.from_local(
            own, mesh, [Shard(0)], shape=weight.shape, stride=weight.stride()
        )
    torch.save(state, folder / f"model_world_size_{ranks}_rank_{rank}.pt")


def make(folder, layout, ranks, *which):
    """Each rank is a fork of this process, as DTensor caches its mesh and imports are slow."""
    import torch._dynamo  # Or each rank would.
    import torch.testing._internal.distributed.fake_pg  # Registers the fake process group.

    torch.set_num_threads(1)
    gc.disable()
    save, weights, ranks = {"zero3": zero3, "dtensor": dtensor}[layout], model(*which), int(ranks)
    for first in range(0, ranks, 2):
        pair = [
            multiprocessing.get_context("fork").Process(
                target=save, args=(weights, Path(folder), rank, ranks)
            )
            for rank in range(ranks)[first : first + 2]
        ]
        for process in pair:
            process.start()
        for process in pair:
            process.join()
            assert process.exitcode == 0


def files_by_rank(folder):
    return sorted(Path(folder).rglob("*.pt"), key=lambda path: (len(path.name), path.name))


def merge(folder, out):
    """As verl's merger does."""
    states = [torch.load(path, weights_only=False) for path in files_by_rank(folder)]
    merged = {
        name: torch.cat([state.pop(name)._local_tensor.bfloat16() for state in states])
        for name in list(states[0])
    }
    os.mkdir(out)
    safetensors.torch.save_file(merged, Path(out, "model.safetensors"))


def open_each(folder):
    """Print the seconds that it takes. Each file is dropped before the next, which is faster."""
    start = time.perf_counter()
    for path in files_by_rank(folder):
        torch.load(path, mmap=True, weights_only=False)
    print(time.perf_counter() - start)


def check(kind, number, *outs):
    """Each of these folders of safetensors files holds the model, rounded to the file's dtype."""
    weights = model(kind, number)
    for out in outs:
        names = []
        for path in Path(out).glob("*.safetensors"):
            with safetensors.safe_open(path, "pt") as file:
                names += file.keys()
                for name in file.keys():  # noqa: SIM118
                    found = file.get_tensor(name)
                    assert torch.equal(found, weights[name].to(found.dtype)), (out, name)
        assert sorted(names) == sorted(weights), out


if __name__ == "__main__":
    function, *arguments = sys.argv[1:]
    {f.__name__: f for f in (make, merge, open_each, check)}[function](*arguments)
