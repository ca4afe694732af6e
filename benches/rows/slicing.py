"""Reading parts of a checkpoint, or one tensor at a time. Each time includes opening the file."""

import random

import numpy as np
import torch
from inputs import File
from measure import Call, Peer, Race
from safetensors import safe_open

import pthrs
import pthrs.torch

from .loading import load_out
from .peers import in_numpy, in_torch

OPEN = {"np": pthrs.open, "pt": pthrs.torch.open}
# safetensors gives arrays that are copies, but torch tensors that are views of its mapping.
COPY = {"np": lambda array: array, "pt": torch.clone}
FIRST_ROWS = np.s_[:8]
THOUSANDS = "thousands_32kB"


def saved_order(path):
    with pthrs.open(path) as checkpoint:
        return list(checkpoint)


def shuffled_order(path):
    names = sorted(saved_order(path))
    random.Random(0).shuffle(names)
    return names


def look_up(path, framework, names):
    with OPEN[framework](path) as checkpoint:
        return {name: checkpoint[name] for name in names}


def get_tensors(path, framework, names):
    with safe_open(path, framework) as file:
        return {name: COPY[framework](file.get_tensor(name)) for name in names}


def read_slices(path, framework):
    with OPEN[framework](path) as checkpoint:
        return {name: checkpoint.read(name, index=FIRST_ROWS) for name in checkpoint}


def load_slices(path, framework, rows=FIRST_ROWS):
    with OPEN[framework](path) as checkpoint:
        return checkpoint.load(index=dict.fromkeys(checkpoint, rows))


def get_slices(path, framework, rows=FIRST_ROWS):
    with safe_open(path, framework) as file:
        names = file.keys()
        return {name: COPY[framework](file.get_slice(name)[rows]) for name in names}


def read_each_into(path, buffers, framework):
    with OPEN[framework](path) as checkpoint:
        return {name: checkpoint.read(name, out=buffer) for name, buffer in buffers.items()}


def load_out_torch(path, buffers):
    with pthrs.torch.open(path) as checkpoint:
        return checkpoint.load(out=buffers)


def copy_each_into(path, buffers, framework):
    copy = np.copyto if framework == "np" else torch.Tensor.copy_
    with safe_open(path, framework) as file:
        for name, buffer in buffers.items():
            copy(buffer, file.get_tensor(name))
    return buffers


def compute_with_dask(path, name):
    with pthrs.open(path) as checkpoint:
        return {name: checkpoint.to_dask(name).compute()}


def zeroed(buffers):
    for buffer in buffers.values():
        buffer[...] = 0
    return buffers


def lookups(title, name, framework, order, target=1):
    peer_file = File(name.replace(".pt", ".safetensors"))
    ours = Call(look_up, File(name), framework, Call(order, File(name)))
    theirs = Call(get_tensors, peer_file, framework, Call(order, peer_file))
    return Race(title, ours, Peer("get_tensor", theirs), target)


def slices(title, function, name, framework, target=1, **keywords):
    peer_file = File(name.replace(".pt", ".safetensors"))
    peer = Peer("get_slice", Call(get_slices, peer_file, framework, **keywords))
    return Race(title, Call(function, File(name), framework, **keywords), peer, target)


def into_buffers(title, function, stem, framework, target=1, arguments=()):
    file = File(f"{stem}.safetensors")
    buffers = Call(zeroed, (in_numpy if framework == "np" else in_torch)(f"{stem}.pt"))
    peer = Peer("get_tensor, copied", Call(copy_each_into, file, buffers, framework))
    return Race(title, Call(function, file, buffers, *arguments), peer, target)


ROWS = [
    lookups("lookups: many, in saved order", "many.safetensors", "np", saved_order),
    lookups("lookups: large", "large.safetensors", "np", saved_order),
    lookups("lookups: shuffled", f"{THOUSANDS}.safetensors", "np", shuffled_order, 1.2),
    lookups("torch lookups: shuffled", f"{THOUSANDS}.safetensors", "pt", shuffled_order, 1.2),
    lookups("torch lookups: shuffled, torch file", f"{THOUSANDS}.pt", "pt", shuffled_order, 1.2),
    slices("read(index=): thousands", read_slices, f"{THOUSANDS}.safetensors", "np", 1.2),
    slices("torch read(index=): thousands", read_slices, f"{THOUSANDS}.safetensors", "pt", 1.2),
    slices("torch read(index=): thousands, torch file", read_slices, f"{THOUSANDS}.pt", "pt"),
    slices("load(index=): many", load_slices, "many.safetensors", "np", 2),
    slices("torch load(index=): many", load_slices, "many.safetensors", "pt", 2),
    slices("load(index=): large", load_slices, "large.safetensors", "np", rows=np.s_[:200]),
    into_buffers("load(out=): many", load_out, "many", "np", 2),
    into_buffers("torch load(out=): many", load_out_torch, "many", "pt", 2),
    into_buffers("read(out=): thousands", read_each_into, THOUSANDS, "np", arguments=["np"]),
    into_buffers("torch read(out=): thousands", read_each_into, THOUSANDS, "pt", arguments=["pt"]),
    Race(
        "to_dask: one tensor of 64 MB",
        Call(compute_with_dask, File("one_tensor.safetensors"), "blocks.0.weight"),
        Peer(
            "get_tensor",
            Call(get_tensors, File("one_tensor.safetensors"), "np", ["blocks.0.weight"]),
        ),
    ),
]
