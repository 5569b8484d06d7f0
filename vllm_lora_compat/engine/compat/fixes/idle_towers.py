"""Switches tower LoRA off in a worker that has no tower, as when every modality's limit is 0."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_lora_compat.engine.compat.package import Function

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRAModelManager


def init_towers(original: Function) -> Function:
    def init(manager: LoRAModelManager, *args: object, **kwargs: object) -> object:
        towers = tuple(manager.model.get_mm_mapping().tower_model)  # type: ignore[operator]
        if towers and not any(name.startswith(towers) for name, _ in manager.model.named_parameters()):
            manager.lora_config.enable_tower_connector_lora = False
        return original(manager, *args, **kwargs)

    return init
