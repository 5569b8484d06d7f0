"""A norm's weight and bias, replaced for each slot."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_lora_compat.layers.slots import Layout, SlotLayer


@dataclass(frozen=True)
class NormForm:
    epsilon: float
    centred: bool  # LayerNorm subtracts the mean; RMSNorm does not
    offset: float  # Gemma's norms multiply by one more than their weight
    adds_residual: bool = False  # when it is given one, it normalises the sum and returns that too

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        wide = x.float()
        if self.centred:
            wide = wide - wide.mean(-1, keepdim=True)
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.epsilon)
        return torch.addcmul(bias, wide, weight.float() + self.offset).to(x.dtype)


class NormWeights(SlotLayer):
    weight: Tensor
    bias: Tensor
    used: Tensor

    def __init__(self, layout: Layout, width: int, form: NormForm, rows_per_token: int = 1) -> None:
        """`rows_per_token` is the number of heads for a q or k norm."""
        super().__init__(layout)
        self.form, self.rows_per_token = form, rows_per_token
        self.reserve("weight", 1, width)
        self.reserve("bias", 1, width)
        self.reserve("used", 1, 1, dtype=torch.bool)

    def write(self, slot: int, weight: Tensor, bias: Tensor | None) -> None:
        self.weight[slot, 0].copy_(weight)
        if bias is not None:
            self.bias[slot, 0].copy_(bias)
        self.used[slot].fill_(True)

    def tokens(self, x: Tensor) -> int:
        return x.numel() // (self.rows_per_token * x.shape[-1])

    def forward(self, x: Tensor, output: Tensor, slots: Tensor) -> Tensor:
        # Some models put the heads before the tokens. The memory still runs token by token.
        heads_first = x.ndim == 4 and x.shape[1] == self.rows_per_token and x.stride(2) > x.stride(1)
        if heads_first:
            x, output = x.transpose(1, 2), output.transpose(1, 2)
        by_token = (-1, self.rows_per_token, x.shape[-1])
        own = self.form.apply(x.reshape(by_token), self.weight[slots], self.bias[slots])
        result = torch.where(self.used[slots], own.to(output.dtype), output.reshape(by_token)).view(
            output.shape
        )
        return result.transpose(1, 2) if heads_first else result
