"""Reading all of a checkpoint."""

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors.numpy
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import ztensor
import ztensor.numpy
from checkpoints import FP8_BLOCK
from inputs import File
from measure import Call, Peer, Race

import pthrs
import pthrs.torch

from .peers import in_numpy, in_torch, numpy_load_file, torch_load, torch_load_file, torch_mapped

PLAIN_BLOCK = 8 << 20
PR_SET_THP_DISABLE = 41


def count(open_file, path):
    with open_file(path) as opened:
        return len(opened)


def stream(source, **keywords):
    with pthrs.open(source, **keywords) as checkpoint:
        return dict(checkpoint.stream())


def load_out(path, buffers):
    with pthrs.open(path) as checkpoint:
        return checkpoint.load(out=buffers)


def load_each_shard(folder):
    shards = map(safetensors.numpy.load_file, Path(folder).glob("*.safetensors"))
    return {name: array for shard in shards for name, array in shard.items()}


def dcp_load(folder, like):
    state = {name: torch.empty_like(tensor) for name, tensor in like.items()}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def dequantize_blocks(path):
    tensors = safetensors.torch.load_file(path)
    weights = {}
    for name in (name for name in tensors if name.endswith(".weight")):
        codes = tensors[name]
        scales = tensors[f"{name}_scale_inv"][:, None, :, None]
        blocks = codes.float().view(len(scales), FP8_BLOCK, -1, FP8_BLOCK)
        weights[name] = blocks.mul_(scales).bfloat16().view(codes.shape)
    return weights


def room_for(path):
    """Return fresh memory in huge pages, as large as a file."""
    size = -(-os.path.getsize(path) // PLAIN_BLOCK) * PLAIN_BLOCK
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def plain_read(path, memory=None, *, direct=False):
    """Read a file on every core with no parsing and no checking, which is the machine's limit."""
    view = memoryview(room_for(path) if memory is None else memory)
    threads = 8 if direct else len(os.sched_getaffinity(0))
    starts = iter(range(0, len(view), PLAIN_BLOCK))
    descriptor = os.open(path, os.O_RDONLY | (os.O_DIRECT if direct else 0))

    def copy(_):
        return sum(os.preadv(descriptor, [view[at : at + PLAIN_BLOCK]], at) for at in starts)

    with ThreadPoolExecutor(threads) as pool:
        assert sum(pool.map(copy, range(threads))) == os.path.getsize(path)
    os.close(descriptor)
    return view


def evict(path):
    """Drop a file from the page cache."""
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disable_huge_pages():
    ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)


def load(name, **keywords):
    return Call(pthrs.load, File(name), **keywords)


def load_torch(name, **keywords):
    return Call(pthrs.torch.load, File(name), **keywords)


TINY = [
    Race("load: tiny safetensors", load("tiny.safetensors"), numpy_load_file("tiny.safetensors")),
    Race("load: tiny torch file", load("tiny.pt"), torch_load("tiny.pt"), target=2),
    Race(
        "torch.load: tiny safetensors",
        load_torch("tiny.safetensors"),
        torch_load_file("tiny.safetensors"),
    ),
    Race("torch.load: tiny torch file", load_torch("tiny.pt"), torch_load("tiny.pt"), target=2),
]

TYPICAL = [
    Race("load: CNN", load("cnn.pt"), torch_mapped("cnn.pt", "clone")),
    Race("load: CNN, legacy format", load("cnn.legacy"), torch_load("cnn.legacy")),
    Race("torch.load: CNN", load_torch("cnn.safetensors"), torch_load_file("cnn.safetensors")),
    Race("load: large torch file", load("large.pt"), torch_load("large.pt"), charted=True),
    Race(
        "load: large safetensors",
        load("large.safetensors"),
        numpy_load_file("large.safetensors"),
        charted=True,
    ),
    Race("torch.load: large", load_torch("large.pt"), torch_mapped("large.pt", "clone")),
    Race("stream: large", Call(stream, File("large.pt")), torch_mapped("large.pt", "clone")),
    Race(
        "load: large, mmap=True",
        load("large.pt", mmap=True),
        Peer("ztensor", Call(ztensor.numpy.load_file, File("large.pt"))),
    ),
]

MANY = [
    Race("load: many, torch file", load("many.pt"), torch_load("many.pt"), charted=True),
    Race(
        "load: many, safetensors",
        load("many.safetensors"),
        numpy_load_file("many.safetensors"),
        charted=True,
    ),
    Race(
        "load: many, 16 shards",
        load("many.shards"),
        Peer("load_file on each", Call(load_each_shard, File("many.shards"))),
    ),
    Race(
        "stream: many", Call(stream, File("many.safetensors")), numpy_load_file("many.safetensors")
    ),
    Race(
        "open: many",
        Call(count, pthrs.open, File("many.pt")),
        Peer("ztensor", Call(count, ztensor.open, File("many.pt"))),
    ),
    Race(
        "torch.load: many, bfloat16",
        load_torch("many_bfloat16.safetensors"),
        torch_load_file("many_bfloat16.safetensors"),
    ),
    Race(
        "torch.load: thousands of 150 kB",
        load_torch("thousands_150kB.safetensors"),
        torch_load_file("thousands_150kB.safetensors"),
        target=1.6,
    ),
    Race(
        "load: distributed checkpoint of thousands of pieces",
        load("experts.dcp"),
        Peer("dcp.load", Call(dcp_load, File("experts.dcp"), in_torch("experts.pt"))),
        target=5,
        charted=True,
    ),
]

CONVERTED = [
    Race(
        "load: bfloat16 widened",
        load("large_bfloat16.pt"),
        torch_mapped("large_bfloat16.pt", "float"),
        target=2,
        charted=True,
    ),
    Race(
        "load: float32 to float16",
        load("large_float32.pt", dtype="float16"),
        torch_mapped("large_float32.pt", "half"),
    ),
    Race(
        "load: transposed",
        load("transposed.pt"),
        torch_mapped("transposed.pt", "contiguous"),
        target=2,
    ),
    Race(
        "load: channels-last",
        load("channels_last.pt"),
        torch_mapped("channels_last.pt", "contiguous"),
        target=2,
    ),
    Race(
        "load: quantized",
        load("quantized.pt"),
        torch_mapped("quantized.pt", "dequantize"),
        target=2,
    ),
    Race(
        "torch.load: FP8 blocks to bfloat16",
        load_torch("fp8.safetensors", dtype="bfloat16"),
        Peer("load_file, scaled in torch", Call(dequantize_blocks, File("fp8.safetensors"))),
        target=3,
        charted=True,
    ),
]

OBJECTS = [
    Race("load_object: tiny", Call(pthrs.load_object, File("tiny.pt")), torch_load("tiny.pt")),
    Race(
        "load_object: thousands",
        Call(pthrs.load_object, File("experts.pt")),
        torch_load("experts.pt", weights_only=False),
    ),
    Race(
        "load_object: 200,000 dicts of history",
        Call(pthrs.load_object, File("history.pt")),
        torch_load("history.pt", weights_only=False),
        target=0.6,
    ),
    Race(
        "torch.load_object: tiny",
        Call(pthrs.torch.load_object, File("tiny.pt")),
        torch_load("tiny.pt"),
    ),
    Race(
        "torch.load_object: thousands",
        Call(pthrs.torch.load_object, File("experts.pt")),
        torch_load("experts.pt", weights_only=False),
    ),
    Race(
        "torch.load_object: training checkpoint",
        Call(pthrs.torch.load_object, File("training.pt")),
        torch_load("training.pt"),
    ),
]

LARGE = File("large.pt")
INTO_BUFFERS = Call(load_out, LARGE, in_numpy("large.pt"))
PLAIN_READ = Peer("plain read", Call(plain_read, LARGE))
DIRECT_READ = Peer("plain read, O_DIRECT", Call(plain_read, LARGE, direct=True))
BESIDE_THE_LIMIT = [
    Race("limit: load", load("large.pt"), PLAIN_READ, target=None, compare=False),
    Race(
        "limit: load, huge pages off",
        load("large.pt"),
        PLAIN_READ,
        target=0.87,
        compare=False,
        before=Call(disable_huge_pages),
    ),
    Race(
        "limit: load(out=)",
        INTO_BUFFERS,
        Peer("plain read into touched memory", Call(plain_read, LARGE, Call(room_for, LARGE))),
        target=None,
        compare=False,
    ),
    Race(
        "limit: load, cold",
        load("large.pt"),
        DIRECT_READ,
        target=None,
        compare=False,
        before=Call(evict, LARGE),
    ),
    Race(
        "limit: stream, cold",
        Call(stream, LARGE),
        DIRECT_READ,
        target=None,
        compare=False,
        before=Call(evict, LARGE),
    ),
]

ROWS = TINY + TYPICAL + MANY + CONVERTED + OBJECTS + BESIDE_THE_LIMIT
