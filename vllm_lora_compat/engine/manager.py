"""Patches on the engine's model manager for adding and activating a loaded adapter."""

from typing import Any

from vllm_lora_compat.engine import state
from vllm_lora_compat.engine.package import Function


def activate_adapter(original: Function) -> Function:
    def activate(manager: Any, lora_id: int) -> Any:
        is_new = original(manager, lora_id)
        if is_new and (made := state.state_of(manager)):
            lora = manager.list_adapters()[lora_id]
            made.fill_slot(manager.lora_index_to_id.index(lora_id), state.loaded_part(lora))
            manager._last_mapping = None  # old releases keep the indices when only the slots have moved
        return is_new

    return activate


def merge_once(original: Function) -> Function:
    """An adapter that was held across an eviction is added again, and may have no factors at all."""

    def merge(manager: Any, lora_model: Any) -> Any:
        if loaded := state.loaded_part(lora_model):
            if loaded.is_merged or not lora_model.loras:
                return None
            loaded.is_merged = True
        return original(manager, lora_model)

    return merge
