"""The benchmark's inputs, written by PyTorch, safetensors and transformers.

A name's stem says what it holds (`CONTENTS`) and its suffix in which format (`WRITERS`). Each
content is a function of `shrink`, by which its size is divided.
"""

import json
import shutil
from functools import partial
from itertools import product

import rank_files
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

FP8_BLOCK = 128


def language_model(shrink, dtype=torch.float16, layers=4):
    """Return 39 tensors shaped like a small Llama's: 501 MB in a 16-bit dtype."""
    width = 2048
    hidden = 5632 // shrink
    heads = width // shrink
    words = 11_000 // shrink
    layer = {f"attention.{name}": (heads, width) for name in "qkvo"}
    layer |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    layer |= {"input_norm": (width,), "output_norm": (width,)}
    shapes = {"embed.weight": (words, width)}
    for number in range(layers):
        shapes |= {f"layers.{number}.{name}.weight": shape for name, shape in layer.items()}
    shapes |= {"norm.weight": (width,), "head.weight": (words, width)}
    return {name: (0.02 * torch.randn(shape)).to(dtype) for name, shape in shapes.items()}


def fine_tuned(shrink):
    tensors = language_model(shrink, torch.bfloat16)
    return {name: tensor + 0.001 * torch.randn_like(tensor) for name, tensor in tensors.items()}


def cnn(shrink, layout=torch.contiguous_format):
    """Return 96 tensors shaped like a small ResNet's: 50 MB."""
    tensors = {}
    for stage, block in product(range(4), range(4)):
        channels = (64 << stage) // min(shrink, 4)
        kernel = torch.randn(channels, channels, 3, 3).contiguous(memory_format=layout)
        tensors[f"layer{stage}.{block}.conv.weight"] = kernel
        for name in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"layer{stage}.{block}.norm.{name}"] = torch.rand(channels)
        tensors[f"layer{stage}.{block}.norm.num_batches_tracked"] = torch.tensor(1000)
    return tensors


def alike(shrink, count, shape, dtype=torch.float32):
    return {f"blocks.{at}.weight": torch.rand(shape).to(dtype) for at in range(count // shrink)}


def experts(shrink):
    """Return 4,608 small tensors, named as in a mixture of experts."""
    paths = product(range(24 // shrink), range(64), ("gate", "up", "down"))
    return {"layers.{}.experts.{}.{}.weight".format(*path): torch.rand(16, 16) for path in paths}


def transposed(shrink):
    return {f"w{at}": torch.rand(4096 // shrink, 4096).t() for at in range(4)}


def quantized(shrink):
    weights = alike(shrink, count=32, shape=(1024, 2048))
    return {
        name: torch.quantize_per_tensor(weight, 0.01, 3, torch.qint8)
        for name, weight in weights.items()
    }


def fp8_blocks(shrink):
    """Return weights and scales as DeepSeek-V3 has them: 117 MB of codes."""
    tensors = {}
    for at in range(max(1, 8 // shrink)):
        tensors[f"layers.{at}.weight"] = torch.randn(2048, 7168).to(torch.float8_e4m3fn)
        tensors[f"layers.{at}.weight_scale_inv"] = torch.rand(2048 // FP8_BLOCK, 7168 // FP8_BLOCK)
    return tensors


def training(shrink):
    """Return a float32 model with Adam's state: 440 MB."""
    model = language_model(2 * shrink, torch.float32, layers=1)
    state = {
        at: {"step": torch.tensor(1000.0), "exp_avg": weight / 10, "exp_avg_sq": weight**2}
        for at, weight in enumerate(model.values())
    }
    groups = [{"lr": 1e-4, "params": list(state)}]
    return {"epoch": 3, "model": model, "optimizer": {"state": state, "param_groups": groups}}


def history(shrink):
    steps = range(200_000 // shrink)
    log = [{"step": step, "loss": 1 / (step + 1), "lr": 1e-4} for step in steps]
    return {"model": alike(1, count=8, shape=(16, 16)), "history": log}


def transformers_model(shrink, kind, layers, **sizes):
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=32_000 // shrink,
        hidden_size=1024,
        num_attention_heads=16,
        num_hidden_layers=max(1, layers // shrink),
        **sizes,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


CONTENTS = {
    "tiny": lambda shrink: alike(1, count=8, shape=(16, 16)),
    "cnn": cnn,
    "large": language_model,
    "large_tenth": lambda shrink: language_model(10 * shrink),
    "large_bfloat16": partial(language_model, dtype=torch.bfloat16),
    "large_float32": lambda shrink: language_model(2 * shrink, torch.float32),
    "huge": partial(language_model, layers=77),
    "medium_bfloat16": lambda shrink: language_model(4 * shrink, torch.bfloat16),
    "medium_fine_tuned": lambda shrink: fine_tuned(4 * shrink),
    "many": partial(alike, count=20_000, shape=(16, 16)),
    "many_bfloat16": partial(alike, count=20_000, shape=(16, 16), dtype=torch.bfloat16),
    "2k": partial(alike, count=2000, shape=(16, 16)),
    "10k": partial(alike, count=10_000, shape=(16, 16)),
    "100k": partial(alike, count=100_000, shape=(16, 16)),
    "thousands_32kB": partial(alike, count=2000, shape=(64, 128)),
    "thousands_150kB": partial(alike, count=2000, shape=(192, 200)),
    "sixteen": lambda shrink: alike(1, count=16, shape=(250, 1000)),
    "one_tensor": lambda shrink: alike(1, count=1, shape=(16_000 // shrink, 1000)),
    "thousand": lambda shrink: alike(shrink, count=1000, shape=(160, 8)),
    "experts": experts,
    "transposed": transposed,
    "channels_last": partial(cnn, layout=torch.channels_last),
    "quantized": quantized,
    "fp8": fp8_blocks,
    "training": training,
    "history": history,
    "llama": partial(transformers_model, kind="llama", layers=12, intermediate_size=4096),
    "mixtral": partial(
        transformers_model, kind="mixtral", layers=6, intermediate_size=512, num_local_experts=16
    ),
}


def save_shards(tensors, folder, count=16):
    """Write shards in order and an index sorted by name, as transformers does."""
    folder.mkdir()
    names = list(tensors)
    weight_map = {}
    for at in range(count):
        share = names[at * len(names) // count : (at + 1) * len(names) // count]
        file = f"model-{at + 1:05}-of-{count:05}.safetensors"
        safetensors.torch.save_file({name: tensors[name] for name in share}, folder / file)
        weight_map |= dict.fromkeys(share, file)
    index = json.dumps({"weight_map": weight_map}, indent=2, sort_keys=True)
    (folder / "model.safetensors.index.json").write_text(index)


WRITERS = {
    ".pt": torch.save,
    ".legacy": partial(torch.save, _use_new_zipfile_serialization=False),
    ".safetensors": safetensors.torch.save_file,
    ".shards": save_shards,
    ".dcp": lambda state, folder: dcp.save(state, checkpoint_id=folder, no_dist=True),
    ".pretrained": lambda model, folder: model.save_pretrained(folder),
    ".zero4": partial(rank_files.save_ranks, rank_files.save_zero3, ranks=4),
    ".zero8": partial(rank_files.save_ranks, rank_files.save_zero3, ranks=8),
    ".zero80": partial(rank_files.save_ranks, rank_files.save_zero3, ranks=80),
    ".dtensor4": partial(rank_files.save_ranks, rank_files.save_dtensors, ranks=4),
    ".dtensor8": partial(rank_files.save_ranks, rank_files.save_dtensors, ranks=8),
    ".dtensor80": partial(rank_files.save_ranks, rank_files.save_dtensors, ranks=80),
}


def write(path, shrink):
    """Write the input that a path names. It appears only when it is whole."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    unfinished = path.with_name(f"{path.name}.unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    WRITERS[path.suffix](CONTENTS[path.stem](shrink), unfinished)
    unfinished.rename(path)
