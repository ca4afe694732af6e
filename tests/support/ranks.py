"""Ranks' files forged without torch: each function gives saved objects by file name, to be
changed and then written.
"""

import itertools
import json
import math
import warnings

import numpy as np

import pthrs

from . import forge

_TENSOR = "torch.distributed.tensor."
_SHARD = "torch.distributed._shard."


def numbers(**shapes):
    """Arrays in which no value repeats."""
    counts = np.cumsum([0, *map(math.prod, shapes.values())])
    return {
        name: np.arange(first, last, dtype=np.float32).reshape(shape) + 1
        for (name, shape), first, last in zip(shapes.items(), counts, counts[1:], strict=False)
    }


def contents(files, named=True, **options):
    """The bytes of each. torch names a ZIP's folder after the file, unless given a file object."""
    return {
        name: saved
        if isinstance(saved, bytes)
        else forge.checkpoint(
            saved,
            root=f"{name.rpartition('/')[2].rpartition('.')[0] if named else 'archive'}/",
            **options,
        )
        for name, saved in files.items()
    }


def write(folder, files, **options):
    for name, data in contents(files, **options).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def loaded(source, **keywords):
    """The tensors, and the warnings' text."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        return pthrs.load(source, **keywords), [str(warning.message) for warning in caught]


def chunk(array, parts, at, axis=0):
    """As `torch.chunk`, padded with empty parts."""
    size = -(-array.shape[axis] // parts)
    return array.take(range(array.shape[axis])[at * size : (at + 1) * size], axis)


def _tensors(arrays):
    return {name: forge.tensor(array) for name, array in arrays.items()}


def _shapes(arrays):
    return {name: array.shape for name, array in arrays.items()}


def optimizer_file(rank):
    return f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def model_file(rank):
    return f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"


def zero(stage, ranks, groups, frozen=None, buffers=None, cuts=()):
    """A tag's files. At stage 3 each rank's vector is cut into items at `cuts`."""
    frozen, buffers = frozen or {}, buffers or {}
    trained = {name: array for group in groups for name, array in group.items()}

    def share(array, rank):
        return np.pad(array.ravel(), (0, -array.size % ranks)).reshape(ranks, -1)[rank]

    def group_part(group, rank):
        joined = np.concatenate([array.ravel() for array in group.values()])
        size = 2 * -(-joined.size // (2 * ranks))
        return joined[rank * size : (rank + 1) * size]

    def model(rank):
        parts = {n: share(array, rank) if stage == 3 else array for n, array in frozen.items()}
        copies = {n: a[:0] if stage == 3 else a * 1.01 for n, a in trained.items() if a.ndim}
        kept = {n: array[:0] if stage == 3 else array for n, array in frozen.items()}
        return {
            "module": _tensors(copies | kept | buffers),
            "buffer_names": list(buffers),
            "param_shapes": list(map(_shapes, groups)),
            "frozen_param_shapes": _shapes(frozen) if stage > 1 else None,
            "frozen_param_fragments": _tensors(parts) if stage > 1 else None,
            "shared_params": {},
            "global_steps": 7,
            "mp_world_size": 1,
        }

    files = {}
    for rank in range(ranks):
        state = {"partition_count": ranks if stage == 3 else [ranks] * len(groups)}
        moments = {"step": 7, "exp_avg": forge.tensor(np.full(64, -1.5, np.float32))}
        state["base_optimizer_state"] = {"state": {0: moments}}
        if stage == 3:
            flat = np.concatenate([share(array, rank) for array in trained.values()])
            state["fp32_flat_groups"] = list(map(forge.tensor, np.split(flat, cuts)))
            files[model_file(rank)] = model(rank)
        else:
            parts = [forge.tensor(group_part(group, rank)) for group in groups]
            state["single_partition_of_fp32_groups"] = parts
            files["mp_rank_00_model_states.pt"] = model(0)
        files[optimizer_file(rank)] = {"optimizer_state_dict": state, "ds_version": "0.16.0"}
    return files


def verl_file(ranks, rank, what="model"):
    return f"{what}_world_size_{ranks}_rank_{rank}.pt"


def placement(name, **state):
    return forge.Call(f"{_TENSOR}placement_types.{name}", state=state or None)


def shard(dim):
    return placement("Shard", dim=dim)


def dtensor(local, shape, placements, sizes, coordinate, rank=None, **spec):
    """As torch 2.4 to 2.8 pickle one, but with `rank` as later releases give it."""
    mesh = {
        "mesh": forge.tensor(np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes)),
        "_flatten_mesh_list": tuple(range(math.prod(sizes))),
        "_coordinate_on_dim": coordinate and list(coordinate),
    } | ({} if rank is None else {"_rank": rank})
    spec |= {
        "mesh": forge.Call("torch.distributed.device_mesh.DeviceMesh", state=mesh),
        "placements": tuple(placements),
        "tensor_meta": forge.Call(f"{_TENSOR}_dtensor_spec.TensorMeta", (shape, (), None)),
    }
    spec = forge.Call(f"{_TENSOR}_dtensor_spec.DTensorSpec", state=spec)
    state = {"_local_tensor": forge.tensor(local), "_spec": spec}
    return forge.Call(f"{_TENSOR}DTensor", state=(None, state))


def dtensors(arrays, sizes, dims=(0,), plain=None, declared=False):
    """verl's files, with each mesh axis cutting one of `dims`, or none."""
    files = {}
    for rank, coordinate in enumerate(itertools.product(*map(range, sizes))):
        files[verl_file(math.prod(sizes), rank)] = saved = _tensors(plain or {})
        for name, array in arrays.items():
            local = array
            for size, at, dim in zip(sizes, coordinate, dims, strict=True):
                local = local if dim is None else chunk(local, size, at, dim)
            how = [placement("Replicate") if dim is None else shard(dim) for dim in dims]
            own = rank if declared else None
            saved[name] = dtensor(local, array.shape, how, sizes, coordinate, own)
    return files


def sharded_tensor(array, rank, ranks, rows):
    """`rows` lists each shard's first row, its last and the rank that holds it."""
    every, local = [], []
    for first, last, owner in rows:
        state = {
            "shard_offsets": [first, *[0] * (array.ndim - 1)],
            "shard_sizes": list(array[first:last].shape),
            "placement": forge.Call("torch.distributed._remote_device", state={"_rank": owner}),
        }
        every.append(forge.Call(f"{_SHARD}metadata.ShardMetadata", state=state))
        if owner == rank:
            state = {"tensor": forge.tensor(array[first:last]), "metadata": every[-1]}
            local.append(forge.Call(f"{_SHARD}sharded_tensor.shard.Shard", state=state))
    whole = forge.Call(f"{_SHARD}Metadata", state={"shards_metadata": every, "size": array.shape})
    group = {"global_rank": rank, "local_world_size": ranks, "global_world_size": ranks}
    state = (local, whole, forge.Call(f"{_SHARD}ProcessGroupState", state=group), None, False)
    return forge.Call(f"{_SHARD}sharded_tensor.api.ShardedTensor", state=state)


def llama(ranks, kv_heads=4, embedding_axis=1):
    """The whole model, and its files."""
    layer, keys = "layers.0.", 2 * kv_heads
    cut = {
        "tok_embeddings.weight": ((12, 8), embedding_axis),
        f"{layer}attention.wq.weight": ((8, 8), 0),
        f"{layer}attention.wk.weight": ((keys, 8), 0),
        f"{layer}attention.wo.weight": ((8, 8), 1),
        f"{layer}feed_forward.w2.weight": ((8, 16), 1),
        "norm.weight": ((8,), None),
        "output.weight": ((12, 8), 0),
    }
    model = numbers(**{name: shape for name, (shape, _) in cut.items()})
    params = {"dim": 8, "n_heads": 4, "n_kv_heads": kv_heads}
    files = {"params.json": json.dumps(params).encode()}
    for rank in range(ranks):
        files[f"consolidated.{rank:02}.pth"] = saved = {}
        for name, (_, axis) in cut.items():
            parts = min(ranks, kv_heads) if "wk" in name else ranks
            own = (
                model[name]
                if axis is None
                else chunk(model[name], parts, rank * parts // ranks, axis)
            )
            saved[name] = forge.tensor(own)
    return model, files
