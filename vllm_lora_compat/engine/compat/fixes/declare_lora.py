"""Declares LoRA support for a plain decoder, such as GPT-2, that lacks only the declaration."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import Function

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import ModelConfig, ModelRunner


def is_lora_supported(original: Function) -> Function:
    return lambda config: bool(original(config)) or _can_declare(config)


def _can_declare(model_config: ModelConfig) -> bool:
    # In these kinds of model, not every linear layer sees one row for each scheduled token.
    kinds = ("is_multimodal_model", "is_encoder_decoder", "is_attention_free", "is_hybrid", "is_moe")
    return not any(getattr(model_config, kind, False) for kind in kinds)


def load_lora_model(original: Function) -> Function:
    def load(self: ModelRunner, model: nn.Module, *args: object, **kwargs: object) -> object:
        if not getattr(model, "supports_lora", False) and _can_declare(self.model_config):
            vars(model).setdefault("config", getattr(model, "config", self.model_config.hf_config))
            interface = symbols.SUPPORTS_LORA.get()
            for name in (*vars(interface), *interface.__annotations__):
                if not name.startswith("_") and not hasattr(model, name):
                    value = getattr(interface, name, None)
                    setattr(model, name, value.copy() if isinstance(value, dict | list) else value)
        return original(self, model, *args, **kwargs)

    return load
