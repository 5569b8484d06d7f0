"""With this folder on PYTHONPATH, vLLM's official CUDA wheels run on a machine without a GPU.

Only devices and compiled kernels are stood in for. LoRA loading, the LoRA layers and the
models are the release's own.
"""

import importlib.abc
import importlib.machinery
import os
import sys

import installed

# vLLM otherwise reports usage, and contacts an outside host to learn its own address.
LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
}


class AfterImport(importlib.abc.MetaPathFinder):
    """Runs a function on a module once it has been executed, before anything can import from it."""

    def __init__(self, actions):
        self.actions = actions

    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in self.actions else None
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self.actions[name](module))
        return spec


def install():
    if installed.RELEASE == (0, 8) and installed.IS_V1:
        import as_gpu_v1 as stand_ins
    elif installed.RELEASE < (0, 9):
        import as_gpu as stand_ins
    else:
        import as_cpu as stand_ins
    os.environ.update(installed.settings(**LOCAL_ONLY))
    actions = stand_ins.prepare(installed.RELEASE)
    sys.meta_path.insert(0, AfterImport({installed.module(name): action for name, action in actions.items()}))


if installed.ENGINE:
    install()
