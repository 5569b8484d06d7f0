"""How engines are started here: on the loopback interface, with small buffers.

They run on the CPU with stand-ins, unless TEST_GPU names a dtype. Then they are compiled and replay graphs,
and TEST_GPU_OPTIONS may hold more engine arguments as JSON.
"""

import contextlib
import json
import os
import signal
from pathlib import Path

from packaging.version import Version

from tests.cpu_engine.installed import VLLM_VERSION

GPU_DTYPE = os.environ.get("TEST_GPU")
RELEASE = Version(VLLM_VERSION)
IS_OLD = Version("0.9") > RELEASE
STOCK = {"VLLM_LORA_COMPAT_DISABLE": "all"}
NO_DISK = {"VLLM_LORA_COMPAT_DISK_GIB": "0"}  # so that an evicted adapter is read from its folder again
TRITON = {"CPU_ENGINE_LORA_KERNELS": "triton"}
# Those kernels take half precision, and the interpreter is slow on long batches.
FOR_TRITON = {"dtype": GPU_DTYPE or "float16", "max_num_batched_tokens": 32, "max_model_len": 32}
FORK = {"CPU_ENGINE_FORK": "1"}

SMALL = {
    "enable_lora": True,
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 256,
    "max_loras": 2,
}
if IS_OLD:
    SMALL |= {"swap_space": 0}
if RELEASE.release >= (0, 20):
    SMALL |= {"gpu_memory_utilization": 0.1}
if RELEASE.release >= (0, 34):
    SMALL |= {"kv_cache_memory_bytes": 2**25, "kernel_config": {"enable_jit_warmup": False}}
if GPU_DTYPE:
    # With a fixed cache, engines that share the card do not disturb each other's memory profile.
    SMALL |= {"dtype": GPU_DTYPE, "enforce_eager": None, "kv_cache_memory_bytes": 2**26}
    SMALL |= json.loads(os.environ.get("TEST_GPU_OPTIONS", "{}"))


def environment():
    dropped = ("VLLM_LORA_COMPAT" if GPU_DTYPE else "VLLM_", "PYTHONDONTWRITEBYTECODE")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
    kept |= {} if GPU_DTYPE else {"PYTHONPATH": str(Path(__file__).parents[1] / "cpu_engine")}
    return kept | {
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }


def flags(**options):
    line = []
    for name, value in (SMALL | options).items():
        text = [] if value is True else [json.dumps(value) if isinstance(value, dict) else str(value)]
        line += [f"--{name.replace('_', '-')}", *text] if value is not None else []
    return line


def reserve(*items):
    """Takes names of features, and adapters."""
    return {"VLLM_LORA_COMPAT_RESERVE": ",".join(str(getattr(item, "path", item)) for item in items)}


def expect(*items):
    """Takes names of modules, and adapters."""
    return {"VLLM_LORA_COMPAT_EXPECT": ",".join(str(getattr(item, "path", item)) for item in items)}


def stop_group(leader):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
