"""The settings under which the benchmark and the tests run vLLM on a small machine's CPU."""

import os

# Loopback only, and no usage statistics. vLLM reads these as it is imported.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "TORCH_COMPILE_DISABLE": "1",  # even in eager mode, vLLM would compile a few small functions
}
OPTIONS = {
    "dtype": "bfloat16",
    "enforce_eager": True,
    "max_model_len": 256,
    "kv_cache_memory_bytes": 128 << 20,
    "weight_transfer_config": {"backend": "weightcast"},
}


def environment(ranks: int) -> dict[str, str]:
    """With one core for each rank."""
    cores = sorted(os.sched_getaffinity(0))
    binding = "|".join(str(cores[rank % len(cores)]) for rank in range(ranks))
    return ENVIRONMENT | {"VLLM_CPU_OMP_THREADS_BIND": binding if ranks > 1 else "nobind"}
