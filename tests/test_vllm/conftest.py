"""A vLLM that reports nothing, stays on loopback and takes little memory."""

import gc
import importlib

import pytest

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
}
SMALL = {"enforce_eager": True, "max_model_len": 128, "kv_cache_memory_bytes": 64 << 20}


@pytest.fixture(scope="session")
def vllm():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        importlib.import_module("vllm.plugins").load_general_plugins()
        yield importlib.import_module("vllm")


@pytest.fixture(scope="session")
def generate(vllm):
    """Starts an engine, and gives each prompt's greedy tokens and their log-probability."""
    from vllm.distributed import cleanup_dist_env_and_memory

    def generate(model, prompts, then=None, **options):
        sampling = vllm.SamplingParams(temperature=0, max_tokens=12, logprobs=0, ignore_eos=True)
        options = {**SMALL, "dtype": "float32", "distributed_executor_backend": "uni", **options}
        try:
            engine = vllm.LLM(str(model), **options)
            if then:
                then(engine)
            # One at a time, since a batch's sums depend on how it was scheduled.
            outputs = [engine.generate(p, sampling, use_tqdm=False)[0].outputs[0] for p in prompts]
            return [(list(each.token_ids), each.cumulative_logprob, each.text) for each in outputs]
        finally:
            engine = None
            cleanup_dist_env_and_memory()
            gc.collect()

    return generate
