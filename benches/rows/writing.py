"""Saving, converting and rewriting. pthrs syncs what it writes, so the peers do too."""

from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from inputs import File, Output, sync
from measure import Call, Peak, Peer, Race

import pthrs
import pthrs.torch

from .peers import each_value, in_numpy, in_torch

SAFETENSORS = Output("model.safetensors")
TORCH_FILE = Output("model.pt")
FOLDER = Output("model")
GENERATED_MIB = 32


def save_synced(value, path):
    if path.endswith(".pt"):
        torch.save(value, path)
    elif isinstance(next(iter(value.values())), np.ndarray):
        safetensors.numpy.save_file(value, path)
    else:
        safetensors.torch.save_file(value, path)
    sync(path)
    sync(Path(path).parent)


def load_edit_save(source, destination, edit):
    if source.endswith(".pt"):
        value = torch.load(source, mmap=True, weights_only=False)
    else:
        value = safetensors.torch.load_file(source)
    save_synced(edit(value), destination)


def unchanged(value):
    return value


def to_bfloat16(tensors):
    return each_value(torch.Tensor.bfloat16, tensors)


def without_optimizer(state):
    return {"epoch": state["epoch"], "model": to_bfloat16(state["model"])}


def merge_dtensors(folder, destination):
    """Do as verl's merger does."""
    files = sorted(Path(folder).glob("*.pt"))
    states = [torch.load(file, mmap=True, weights_only=False) for file in files]
    merged = {
        name: torch.cat([state[name]._local_tensor.bfloat16() for state in states])
        for name in states[0]
    }
    save_synced(merged, destination)


def deepspeed_merger():
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    return get_fp32_state_dict_from_zero_checkpoint


def merge_zero(merger, folder, destination):
    with open("/dev/null", "w") as quiet, redirect_stdout(quiet), redirect_stderr(quiet):
        save_synced(to_bfloat16(merger(folder)), destination)


def save_generated(destination, count=16):
    arrays = ((f"w{at}", np.full(GENERATED_MIB << 20, at, np.uint8)) for at in range(count))
    pthrs.save(arrays, destination)


def saving(title, save, value, output, target=1, peer_value=None):
    label = "torch.save" if output is TORCH_FILE else "save_file"
    peer = Peer(label, Call(save_synced, peer_value or value, output))
    return Race(title, Call(save, value, output), peer, target)


def load_and_save(name, output, edit=unchanged):
    return Peer("load and save, in torch", Call(load_edit_save, File(name), output, edit))


def converting(title, function, name, output, target=1, edit=unchanged, **keywords):
    peer = load_and_save(name, SAFETENSORS if output is FOLDER else output, edit)
    return Race(title, Call(function, File(name), output, **keywords), peer, target)


SAVING = [
    saving("save: tiny", pthrs.save, in_numpy("tiny.pt"), SAFETENSORS),
    saving("save: large", pthrs.save, in_numpy("large.pt"), SAFETENSORS, 1.2),
    saving("save: thousands", pthrs.save, in_numpy("experts.pt"), SAFETENSORS, 1.2),
    saving("torch.save: CNN", pthrs.torch.save, in_torch("cnn.pt"), SAFETENSORS, 1.2),
    saving("torch.save: thousands", pthrs.torch.save, in_torch("experts.pt"), SAFETENSORS, 1.2),
    saving(
        "save_object: thousands",
        pthrs.save_object,
        in_numpy("experts.pt"),
        TORCH_FILE,
        target=1.3,
        peer_value=in_torch("experts.pt"),
    ),
    saving("torch.save_object: tiny", pthrs.torch.save_object, in_torch("tiny.pt"), TORCH_FILE),
    saving("torch.save_object: CNN", pthrs.torch.save_object, in_torch("cnn.pt"), TORCH_FILE, 1.2),
    saving(
        "torch.save_object: thousands",
        pthrs.torch.save_object,
        in_torch("experts.pt"),
        TORCH_FILE,
        target=1.3,
    ),
    saving(
        "torch.save_object: training checkpoint",
        pthrs.torch.save_object,
        in_torch("training.pt"),
        TORCH_FILE,
    ),
    saving(
        "torch.save_object: 200,000 dicts of history",
        pthrs.torch.save_object,
        in_torch("history.pt"),
        TORCH_FILE,
    ),
]

CONVERTING = [
    converting("convert: tiny", pthrs.convert, "tiny.pt", SAFETENSORS),
    converting("convert: large", pthrs.convert, "large.pt", SAFETENSORS),
    converting("convert: thousands", pthrs.convert, "experts.pt", SAFETENSORS),
    converting(
        "convert: thousands, to a torch file", pthrs.convert, "experts.safetensors", TORCH_FILE
    ),
    converting(
        "convert: thousands, to shards",
        pthrs.convert,
        "experts.safetensors",
        FOLDER,
        policy=pthrs.MaxShardSize("1MB"),
    ),
    Race(
        "convert: DTensors of 4 ranks, to bfloat16",
        Call(pthrs.convert, File("large_float32.dtensor4"), SAFETENSORS, dtype="bfloat16"),
        Peer("cat, in torch", Call(merge_dtensors, File("large_float32.dtensor4"), SAFETENSORS)),
    ),
    Race(
        "convert: ZeRO-3 of 4 ranks, to bfloat16",
        Call(pthrs.convert, File("large_float32.zero4"), SAFETENSORS, dtype="bfloat16"),
        Peer(
            "zero_to_fp32",
            Call(merge_zero, Call(deepspeed_merger), File("large_float32.zero4"), SAFETENSORS),
        ),
    ),
]

REWRITING = [
    converting("rewrite: tiny", pthrs.rewrite, "tiny.pt", TORCH_FILE),
    converting("rewrite: 200,000 dicts of history", pthrs.rewrite, "history.pt", TORCH_FILE),
    converting(
        "rewrite: thousands, to bfloat16",
        pthrs.rewrite,
        "experts.pt",
        TORCH_FILE,
        target=1.5,
        edit=to_bfloat16,
        dtype="bfloat16",
    ),
    converting(
        "rewrite: training checkpoint, to a bfloat16 model",
        pthrs.rewrite,
        "training.pt",
        TORCH_FILE,
        edit=without_optimizer,
        drop="optimizer",
        dtype="bfloat16",
    ),
]

MEMORY = [
    Peak("convert: large, memory", Call(pthrs.convert, File("large.pt"), SAFETENSORS), limit=150),
    Peak(
        "convert: FP8 blocks to bfloat16, memory",
        Call(pthrs.convert, File("fp8.safetensors"), SAFETENSORS, dtype="bfloat16"),
        limit=150,
    ),
    Peak(
        "convert: ZeRO-3, memory",
        Call(pthrs.convert, File("large_float32.zero4"), SAFETENSORS, dtype="bfloat16"),
        limit=150,
    ),
    Peak(
        "save: 512 MiB from an iterator, memory",
        Call(save_generated, SAFETENSORS),
        limit=2 * GENERATED_MIB + 150,
    ),
    Peak(
        "rewrite: training checkpoint, memory",
        Call(pthrs.rewrite, File("training.pt"), TORCH_FILE),
        limit=150,
    ),
    Peak(
        "rewrite: 100,000 tensors, memory beside torch's",
        Call(pthrs.rewrite, File("100k.pt"), TORCH_FILE),
        limit=load_and_save("100k.pt", TORCH_FILE).call,
    ),
]

ROWS = SAVING + CONVERTING + REWRITING + MEMORY
