"""Keeps each slot from emitting tokens beyond its own vocabulary."""

import torch
from torch import Tensor

from vllm_lora_compat.layers.slots import Layout, SlotLayer


class VocabularyMask(SlotLayer):
    added: Tensor  # tokens beyond the base model's; negative for a smaller vocabulary

    def __init__(self, layout: Layout, base: int, fewest: int, most: int) -> None:
        super().__init__(layout)
        self.base, self.fewest, self.most = base, fewest, most
        self.changes_idle_rows = most > base
        self.reserve("added", 1, dtype=torch.long)

    def write(self, slot: int, tokens: int) -> None:
        self.added[slot].fill_(tokens - self.base)

    def forward(self, _input: Tensor, logits: Tensor, slots: Tensor) -> Tensor:
        tokens = torch.arange(self.fewest, self.most, device=logits.device)
        unknown = tokens >= self.base + self.added[slots]
        if not self.in_place:
            edges = (self.fewest, logits.shape[1] - self.most)
            return logits.masked_fill(torch.nn.functional.pad(unknown, edges), -torch.inf)
        logits[:, self.fewest : self.most].masked_fill_(unknown, -torch.inf)
        return logits
