"""Loads a checkpoint into tables that were made longer to hold an adapter's added tokens."""

from typing import Any

import torch
from torch import Tensor

from vllm_lora_compat.engine.package import Function

_expected: set[tuple[int, int]] = set()


def expect(rows: int, grown: int) -> None:
    if grown > rows:
        _expected.add((rows, grown))


def grow(model_config: Any, tokens: int) -> None:
    model_config.hf_text_config.vocab_size = tokens
    if architecture := getattr(model_config, "model_arch_config", None):
        architecture.vocab_size = tokens


def weight_loader(original: Function) -> Function:
    def load(self: Any, param: Any, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        axis = getattr(param, "output_dim", None)
        if _expected and axis is not None and (loaded_weight.shape[axis], self.org_vocab_size) in _expected:
            missing = list(loaded_weight.shape)
            missing[axis] = self.org_vocab_size - missing[axis]
            loaded_weight = torch.cat([loaded_weight, loaded_weight.new_zeros(missing)], axis)
        return original(self, param, loaded_weight, *args, **kwargs)

    return load
