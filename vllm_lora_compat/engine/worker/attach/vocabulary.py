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

_ROWS_AT_ONCE = 4096


def grow(model_config: ModelConfig, tokens: int) -> None:
    """With any other table that has a row for each token, such as Gemma 4's per-layer one."""
    config = model_config.hf_text_config
    sizes = [
        name
        for name, size in vars(config).items()
        if name.startswith("vocab_size_") and size == config.vocab_size
    ]
    for name in ("vocab_size", *sizes):
        setattr(config, name, tokens)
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
            loaded_weight = torch.cat([loaded_weight, _new_row(loaded_weight, axis).expand(missing)], axis)
        return original(self, param, loaded_weight, *args, **kwargs)

    return load


def _new_row(table: Tensor, axis: int) -> Tensor:
    """transformers gives new tokens the mean row, and PEFT saves neither that nor a second table."""
    if not table.is_floating_point():
        return torch.zeros_like(table.narrow(axis, 0, 1))
    total = sum(part.float().sum(axis, keepdim=True) for part in table.split(_ROWS_AT_ONCE, axis))
    return torch.as_tensor(total / table.shape[axis]).to(table.dtype)
