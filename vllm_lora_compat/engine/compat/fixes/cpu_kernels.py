"""Keeps the CPU's LoRA kernels off the rows that have no adapter. They take slot -1 for the last one."""

import torch
from torch import Tensor

from vllm_lora_compat.engine.compat.package import Function


def expand(original: Function) -> Function:
    def run(
        inputs: Tensor, weights: Tensor, output: Tensor, slots: Tensor, *args: object, **kwargs: object
    ) -> object:
        return original(torch.where(slots[:, None] < 0, 0, inputs), weights, output, slots, *args, **kwargs)

    return run
