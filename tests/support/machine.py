"""How engines are started here: on the CPU, on the loopback interface, with small buffers."""

import contextlib
import json
import os
import signal
from pathlib import Path

from packaging.version import Version

from tests.cpu_engine.installed import VLLM_VERSION

RELEASE = Version(VLLM_VERSION)
IS_OLD = Version("0.9") > RELEASE
STOCK = {"VLLM_LORA_COMPAT_DISABLE": "all"}
TRITON = {"CPU_ENGINE_LORA_KERNELS": "triton"}
# Those kernels take half precision, and the interpreter is slow on long batches.
FOR_TRITON = {"dtype": "float16", "max_num_batched_tokens": 32, "max_model_len": 32}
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


def environment():
    root = Path(__file__).parents[2]
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("VLLM_", "PYTHONDONTWRITEBYTECODE"))}
    return kept | {
        "PYTHONPATH": str(root / "tests" / "cpu_engine"),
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


def stop_group(leader):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
