"""Keeps a stranger's pickle from a torch in which `weights_only` does not stop it from running code."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch
from packaging.version import Version

from vllm_lora_compat.refusal import AdapterRefused, Code

FIRST_SAFE_TORCH = (2, 10)  # CVE-2025-32434 and CVE-2026-24747
_is_trusted = ContextVar("is_trusted", default=True)


@contextmanager
def trusting(is_trusted: bool) -> Iterator[None]:
    """Outside this, whoever runs the program named the files."""
    token = _is_trusted.set(is_trusted)
    try:
        yield
    finally:
        _is_trusted.reset(token)


def check(path: Path | None) -> None:
    if path is None or path.suffix == ".safetensors" or _is_trusted.get():
        return
    if Version(torch.__version__).release < FIRST_SAFE_TORCH:
        cause = f"{path.name} is a pickle, which could run code in this server's torch {torch.__version__}"
        remedy = (
            "Convert it on your own machine, with safetensors.torch.save_file(torch.load("
            f"'{path.name}', 'cpu', weights_only=True), '{path.stem}.safetensors'), and remove it. "
            "An adapter that the operator names in --lora-modules is trusted."
        )
        raise AdapterRefused(Code.BAD_FILE, cause, remedy)
