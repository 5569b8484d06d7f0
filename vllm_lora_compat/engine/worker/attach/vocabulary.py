"""Loads a checkpoint into tables that were made longer to hold an adapter's added tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.engine.process import this_process

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import ModelConfig, VocabParallelEmbedding


def grow(model_config: ModelConfig, tokens: int) -> None:
    model_config.hf_text_config.vocab_size = tokens
    if architecture := symbols.ARCHITECTURE_CONFIG.of(model_config):
        architecture.vocab_size = tokens


def weight_loader(original: Function) -> Function:
    def load(
        self: VocabParallelEmbedding, param: Tensor, loaded_weight: Tensor, *args: object, **kwargs: object
    ) -> object:
        axis, grown = getattr(param, "output_dim", None), this_process.grown_tables
        if grown and axis is not None and (loaded_weight.shape[axis], self.org_vocab_size) in grown:
            missing = list(loaded_weight.shape)
            missing[axis] = self.org_vocab_size - missing[axis]
            loaded_weight = torch.cat([loaded_weight, loaded_weight.new_zeros(missing)], axis)
        return original(self, param, loaded_weight, *args, **kwargs)

    return load
