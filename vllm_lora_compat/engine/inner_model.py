"""Finds the model inside the runner modules that some platforms put around it."""

from typing import Any


def model_of(manager: Any) -> Any:
    return manager.model.get_submodule(prefix_of(manager).removesuffix("."))


def prefix_of(manager: Any) -> str:
    """What the engine's names for modules begin with, such as `vllm_model.` on TPU."""
    module, prefix = manager.model, ""
    while len(children := list(module.named_children())) == 1 and not _is_model(module):
        name, module = children[0]
        prefix += f"{name}."
    return prefix if _is_model(module) else ""


def _is_model(module: Any) -> bool:
    return hasattr(type(module), "load_weights")  # asked of the class: a runner may forward attributes
