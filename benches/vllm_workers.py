"""Two of vLLM's CPU workers load a model through pthrs, and through the default loader.

    python benches/vllm_workers.py MODEL_FOLDER

This is apart from run.py because it needs the environment that scripts/test-vllm makes.
`run.py --folder DIR from_pretrained` leaves a model in DIR/inputs-1/llama.pretrained.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np

MIB = 1 << 20
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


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


def compare_loaders(model, repeats):
    os.environ.update(VLLM_ENVIRONMENT)
    from vllm import LLM

    rows = []
    for load_format in ("auto", "pthrs"):
        engine = LLM(
            str(model),
            load_format=load_format,
            tensor_parallel_size=2,
            worker_extension_cls="vllm_workers.MeasuredWorker",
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="a folder with a config and safetensors files")
    parser.add_argument("--repeats", type=int, default=11)
    arguments = parser.parse_args()
    compare_loaders(arguments.model, arguments.repeats)
