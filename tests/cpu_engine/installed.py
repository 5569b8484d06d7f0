"""Which engine is installed, and what it calls the things that the stand-ins know by vLLM's names."""

import os
from importlib.metadata import PackageNotFoundError, version

# Each tested Aphrodite release, with the vLLM release that takes the same stand-ins.
APHRODITE = {"0.6.3.post1": "0.5.5", "0.24.1": "0.28.0"}
OLD_APHRODITE_MODULES = {
    "vllm.utils": "vllm.common.utils",
    "vllm.config": "vllm.common.config",
    "vllm.model_executor.custom_op": "vllm.modeling._custom_op",
    "vllm.model_executor.": "vllm.modeling.",
    "vllm.worker.": "vllm.task_handler.",
}


def _find():
    try:
        return "vllm", version("vllm")
    except PackageNotFoundError:
        pass
    try:
        return "aphrodite", APHRODITE[version("aphrodite-engine")]
    except PackageNotFoundError:
        return None, "0"


ENGINE, VLLM_VERSION = _find()
RELEASE = tuple(int(part) for part in VLLM_VERSION.split(".")[:2])
IS_V1 = RELEASE >= (0, 9) or (RELEASE == (0, 8) and bool(os.environ.get("CPU_ENGINE_V1")))


def module(name):
    if ENGINE == "aphrodite" and RELEASE < (0, 9):
        old = next((old for old in OLD_APHRODITE_MODULES if name.startswith(old)), None)
        name = name.replace(old, OLD_APHRODITE_MODULES[old]) if old else name
    return name.replace("vllm", ENGINE, 1)


def settings(**values):
    return {name.replace("VLLM", ENGINE.upper(), 1): value for name, value in values.items()}
