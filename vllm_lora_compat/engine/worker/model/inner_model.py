"""Finds the model inside the runner modules that some platforms put around it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRAModelManager


def model_of(manager: LoRAModelManager) -> nn.Module:
    return manager.model.get_submodule(prefix_of(manager).removesuffix("."))


def prefix_of(manager: LoRAModelManager) -> str:
    """What the engine's names for modules begin with, such as `vllm_model.` on TPU."""
    module: nn.Module = manager.model
    prefix = ""
    while len(children := list(module.named_children())) == 1 and not _is_model(module):
        name, module = children[0]
        prefix += f"{name}."
    return prefix if _is_model(module) else ""


def _is_model(module: nn.Module) -> bool:
    return hasattr(type(module), "load_weights")  # asked of the class: a runner may forward attributes
