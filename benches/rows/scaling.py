"""How time and memory grow with the input, and the memory that reading takes."""

from inputs import File, Output
from measure import Call, Peak, Tenfold

import pthrs
import pthrs.torch

from .loading import count, stream
from .slicing import load_slices

# The largest tensor of the large model.
LARGEST_MIB = 43


def look_up_each(path):
    with pthrs.open(path) as checkpoint:
        return {name: checkpoint[name] for name in checkpoint}


def stream_and_drop(path):
    with pthrs.open(path) as checkpoint:
        for _ in checkpoint.stream():
            pass


def more_tensors(title, function, suffix, *arguments):
    return Tenfold(
        f"tenfold tensors: {title}",
        lambda file: Call(function, file, *arguments),
        File(f"10k{suffix}"),
        File(f"100k{suffix}"),
    )


def more_ranks(title, layout):
    return Tenfold(
        f"tenfold ranks: open, {title}",
        lambda folder: Call(count, pthrs.open, folder),
        File(f"thousand.{layout}8"),
        File(f"thousand.{layout}80"),
    )


ROWS = [
    more_tensors("load, torch file", pthrs.load, ".pt"),
    more_tensors("load, safetensors", pthrs.load, ".safetensors"),
    more_tensors("load, 16 shards", pthrs.load, ".shards"),
    more_tensors("load(index=)", load_slices, ".safetensors", "np"),
    more_tensors("lookups", look_up_each, ".safetensors"),
    more_tensors("stream", stream, ".safetensors"),
    more_tensors("load_object", pthrs.load_object, ".pt"),
    more_tensors("torch.load", pthrs.torch.load, ".pt"),
    more_tensors("convert", pthrs.convert, ".pt", Output("model.safetensors")),
    Tenfold(
        "tenfold tensors: rewrite",
        lambda file: Call(pthrs.rewrite, file, Output("model.pt")),
        File("2k.pt"),
        File("many.pt"),
    ),
    Tenfold(
        "tenfold bytes: load",
        lambda file: Call(pthrs.load, file),
        File("large_tenth.pt"),
        File("large.pt"),
    ),
    more_ranks("ZeRO-3", "zero"),
    more_ranks("DTensor", "dtensor"),
    Peak("load: large, memory", Call(pthrs.load, File("large.pt")), limit=32),
    Peak("load: bfloat16 widened, memory", Call(pthrs.load, File("large_bfloat16.pt")), limit=32),
    Peak(
        "stream: large, memory", Call(stream_and_drop, File("large.pt")), limit=2 * LARGEST_MIB + 32
    ),
]
