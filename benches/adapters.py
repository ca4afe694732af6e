"""pthrs inside transformers, torch.distributed and vLLM, beside their own loaders, on Linux.

    python benches/adapters.py [--folder DIR] [pretrained] [reader] [vllm]

Each contender takes turns with its peer, in a process of its own, and their results are compared.
`vllm` needs the environment that scripts/test-vllm makes, and runs only if it is named.
"""

import argparse
import gc
import os
import tempfile
import time
import warnings
from functools import partial
from importlib.metadata import version
from pathlib import Path

import files
import measure
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from serving import MIB, SPINNING, resident

import pthrs.torch

warnings.filterwarnings("ignore", "torch.distributed is disabled")

SIZES = {"vocab_size": 32000, "hidden_size": 1024, "num_attention_heads": 16}
MODELS = {
    "dense": ("llama", SIZES | {"intermediate_size": 4096, "num_hidden_layers": 16}),
    "experts": (
        "mixtral",
        SIZES | {"intermediate_size": 512, "num_hidden_layers": 8, "num_local_experts": 16},
    ),
}
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


class Contender:
    """A call gives a turn's seconds, its rise in peak memory, and a checksum of its result."""

    def __init__(self, work, prepare=tuple):
        self.work = work
        self.prepare = prepare
        self.arguments = None

    def __call__(self):
        if self.arguments is None:
            self.arguments = self.prepare()
        gc.collect()
        time.sleep(SPINNING)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        start = time.perf_counter()
        tensors = self.work(*self.arguments)
        seconds = time.perf_counter() - start
        rise = resident("VmHWM") - before
        return seconds, rise, sum(tensor.sum(dtype=torch.float64).item() for tensor in tensors)


def print_header():
    print("| Work | ms | Beside | Its ms | Times as fast | Middle half | MiB | Its MiB |")
    print("|---|--:|---|--:|--:|--:|--:|--:|")


def race(label, contender, peer_label, peer, repeats):
    """Print one row. The first turn imports the library, and is not counted."""
    turns = measure.in_turns([contender, peer], 1 + repeats)[:, 1:]
    seconds, rises, checksums = turns.transpose(2, 0, 1)
    assert np.array_equal(*checksums)
    memory = "{:.0f} | {:.0f}".format(*rises.max(axis=1) / MIB)
    print(f"| {label} | {measure.compared(peer_label, *seconds)} | {memory} |", flush=True)


# transformers


def model_folder(folder, name):
    """Return a folder with a random model in bfloat16, which is made unless it is there."""
    import transformers

    if not (folder / name / "config.json").exists():
        transformers.logging.disable_progress_bar()
        kind, sizes = MODELS[name]
        config = transformers.AutoConfig.for_model(kind, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder / name)
    return folder / name


def first_logits(folder, through_pthrs):
    import transformers

    transformers.logging.disable_progress_bar()
    auto = transformers.AutoModelForCausalLM
    if through_pthrs:
        model = pthrs.torch.from_pretrained(auto, folder)
    else:
        model = auto.from_pretrained(folder, disable_mmap=True)
    with torch.inference_mode():
        return [model(torch.tensor([[1]])).logits]


def pretrained(folder, repeats):
    print(f"Up to the first forward pass, with transformers {version('transformers')}\n")
    print_header()
    for name in MODELS:
        model = model_folder(folder, name)
        size = sum(file.stat().st_size for file in model.glob("*.safetensors")) // MIB
        ours, peer = (Contender(partial(first_logits, model, through)) for through in (True, False))
        race(f"{name}, {size} MiB", ours, "from_pretrained(disable_mmap=True)", peer, repeats)


# torch.distributed.checkpoint


def state_to_fill(path):
    return ({name: torch.ones_like(saved) for name, saved in torch.load(path, mmap=True).items()},)


def dcp_load(reader, folder, state):
    dcp.load(state, storage_reader=reader(folder), no_dist=True)
    return state.values()


def reader(folder, repeats):
    print(f"dcp.load in one process, with torch {version('torch')}\n")
    print_header()
    for stem in ("float16", "experts"):
        path = files.path(folder, f"{stem}.pt")
        saved = folder / f"{stem}.dcp"
        if not saved.exists():
            dcp.save(torch.load(path, mmap=True), checkpoint_id=saved, no_dist=True)
        ours, peer = (
            Contender(partial(dcp_load, kind, saved), partial(state_to_fill, path))
            for kind in (pthrs.torch.StorageReader, dcp.FileSystemReader)
        )
        race(stem, ours, "FileSystemReader", peer, repeats)


# vLLM


def bytes_read():
    """Return what this process has read by system calls, and touched of mapped safetensors."""
    total = int(Path("/proc/self/io").read_text().split()[1])
    is_weights = False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        field, *rest = line.split()
        if not field.endswith(":"):
            is_weights = line.endswith(".safetensors")
        elif is_weights and field == "Rss:":
            total += int(rest[0]) << 10
    return total


class MeasuredWorker:
    """What vLLM adds to each of its workers, so that they can be asked about their loading."""

    def measure_loading(self):
        """Return the seconds and the bytes that it takes to load the weights into a new model."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import get_model_loader
        from vllm.utils.torch_utils import set_default_torch_dtype

        config = self.vllm_config
        config.compilation_config.static_forward_context.clear()  # It has the first model's layers.
        loader = get_model_loader(config.load_config)
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            model = loader.create_model(config, config.model_config)
            # The tensors are kept, so that their mappings can be looked at afterwards.
            kept = []
            weights = loader.get_all_weights
            loader.get_all_weights = lambda *args: (kept.append(w) or w for w in weights(*args))
            before = bytes_read()
            start = time.perf_counter()
            loader.load_weights(model, config.model_config)
            return time.perf_counter() - start, bytes_read() - before


def vllm(folder, repeats):
    os.environ.update(VLLM_ENVIRONMENT)
    from vllm import LLM

    model = model_folder(folder, "dense")
    rows = []
    for load_format in ("auto", "pthrs"):
        engine = LLM(
            str(model),
            load_format=load_format,
            tensor_parallel_size=2,
            worker_extension_cls="adapters.MeasuredWorker",
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=128,
            kv_cache_memory_bytes=64 << 20,
        )
        turns = np.array([engine.collective_rpc("measure_loading") for _ in range(repeats)])
        seconds, nbytes = np.median(turns.max(axis=1), axis=0)
        rows.append(f"| {load_format} | {seconds * 1e3:.0f} | {nbytes / MIB:.0f} |")
        engine.llm_engine.engine_core.shutdown()
    size = sum(file.stat().st_size for file in model.glob("*.safetensors")) // MIB
    print(f"Two CPU workers load {size} MiB\n")
    print("| --load-format | ms | MiB that a worker reads |\n|---|--:|--:|", *rows, sep="\n")


def main():
    benchmarks = {"pretrained": pretrained, "reader": reader, "vllm": vllm}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["pretrained", "reader"], metavar="NAME")
    parser.add_argument("--folder", type=Path, help="keep the files here between runs")
    parser.add_argument("--repeats", type=int, default=11)
    args = parser.parse_args()
    if unknown := set(args.names) - benchmarks.keys():
        parser.error(f"no benchmark is called {', '.join(unknown)}")

    print(f"{pthrs.build_info()}\n")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.names:
            benchmarks[name](args.folder or Path(scratch), args.repeats)
            print()


if __name__ == "__main__":
    main()
