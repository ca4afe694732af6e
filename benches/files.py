"""The checkpoints that the benchmark reads, written by PyTorch and safetensors."""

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


def small_tensors(count):
    return {f"blocks.{at}.weight": torch.rand(16, 16) for at in range(count)}


def even_tensors(count):
    return {f"blocks.{at}.weight": torch.rand(1024, 1024) for at in range(count)}


CONTENTS = {
    "float16": lambda: language_model(torch.float16),
    "bfloat16": lambda: language_model(torch.bfloat16),
    "many": lambda: small_tensors(20_000),
    "very_many": lambda: small_tensors(200_000),
    "transposed": lambda: {f"w{at}": torch.rand(4096, 4096).t() for at in range(4)},
    "bytes": lambda: even_tensors(50),
    "more_bytes": lambda: even_tensors(500),
}


def path(folder, name):
    """The file of this name, such as `many.pt`, written if it is not there yet."""
    file = folder / name
    if not file.exists():
        torch.manual_seed(0)
        save = torch.save if file.suffix == ".pt" else safetensors.torch.save_file
        partial = file.with_suffix(".partial")
        save(CONTENTS[file.stem](), partial)
        partial.rename(file)
    return str(file)
