"""The checkpoints that the benchmark reads, written by PyTorch and safetensors."""

import json
from itertools import product

import safetensors.torch
import torch

WIDTH, HIDDEN, WORDS, LAYERS = 2048, 5632, 17_500, 8


def language_model(dtype, layers=LAYERS):
    """75 tensors shaped like a small Llama's: 965 MB in a 16-bit dtype."""
    shapes = {"embed.weight": (WORDS, WIDTH)}
    for layer in range(layers):
        parts = {f"attention.{name}": (WIDTH, WIDTH) for name in "qkvo"}
        parts |= {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
        parts |= {"input_norm": (WIDTH,), "output_norm": (WIDTH,)}
        shapes |= {f"layers.{layer}.{name}.weight": shape for name, shape in parts.items()}
    shapes |= {"norm.weight": (WIDTH,), "head.weight": (WORDS, WIDTH)}
    return {name: torch.empty(shape).uniform_(-1, 1).to(dtype) for name, shape in shapes.items()}


def small_tensors(count, dtype=torch.float32):
    return {f"blocks.{at}.weight": torch.rand(16, 16).to(dtype) for at in range(count)}


def experts():
    """4,608 small tensors, named as in a mixture of experts."""
    paths = product(range(24), range(64), ("gate", "up", "down"))
    return {"layers.{}.experts.{}.{}.weight".format(*path): torch.rand(16, 16) for path in paths}


def even_tensors(count):
    return {f"blocks.{at}.weight": torch.rand(1024, 1024) for at in range(count)}


CONTENTS = {
    "float16": lambda: language_model(torch.float16),
    "bfloat16": lambda: language_model(torch.bfloat16),
    "huge": lambda: language_model(torch.float16, layers=77),
    "experts": experts,
    "many": lambda: small_tensors(20_000),
    "very_many": lambda: small_tensors(200_000),
    "many_bfloat16": lambda: small_tensors(20_000, torch.bfloat16),
    "very_many_bfloat16": lambda: small_tensors(200_000, torch.bfloat16),
    "transposed": lambda: {f"w{at}": torch.rand(4096, 4096).t() for at in range(4)},
    "bytes": lambda: even_tensors(50),
    "more_bytes": lambda: even_tensors(500),
}


def save_shards(tensors, folder, count=20):
    """As transformers does: shards in order, and an index sorted by name."""
    folder.mkdir()
    names, files = list(tensors), {}
    for at in range(count):
        own = names[at * len(names) // count : (at + 1) * len(names) // count]
        file = f"model-{at + 1:05}-of-{count:05}.safetensors"
        safetensors.torch.save_file({name: tensors[name] for name in own}, folder / file)
        files |= dict.fromkeys(own, file)
    index = json.dumps({"weight_map": files}, indent=2, sort_keys=True)
    (folder / "model.safetensors.index.json").write_text(index)


WRITERS = {".pt": torch.save, ".safetensors": safetensors.torch.save_file, ".shards": save_shards}


def path(folder, name):
    """The file of this name, such as `many.pt`, written if it is not there yet."""
    file = folder / name
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        partial = file.with_suffix(".partial")
        WRITERS[file.suffix](CONTENTS[file.stem](), partial)
        partial.rename(file)
    return str(file)
