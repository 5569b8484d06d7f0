"""A scale and a shift for each output channel: DoRA and trained biases."""

import torch
from torch import Tensor

from vllm_lora_compat.layers.slots import Layout, SlotLayer


class ChannelScaleShift(SlotLayer):
    gain: Tensor
    shift: Tensor

    def __init__(self, layout: Layout, outputs: int) -> None:
        super().__init__(layout)
        # The scale minus one: bfloat16 would round away much of what a scale near one does.
        self.reserve("gain", outputs)
        self.reserve("shift", outputs)

    def write(self, slot: int, scale: Tensor, shift: Tensor) -> None:
        self.gain[slot].copy_(scale - 1)
        self.shift[slot].copy_(shift)

    def forward(self, _input: Tensor, output: Tensor, slots: Tensor) -> Tensor:
        change = torch.addcmul(self.shift.index_select(0, slots), output, self.gain.index_select(0, slots))
        return output.add_(change) if self.in_place else output + change.to(output.dtype)
