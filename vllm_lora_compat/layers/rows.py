"""Replaced rows of a weight: a few tokens, or a whole table or linear layer."""

from collections.abc import Callable

import torch
from torch import Tensor

from vllm_lora_compat.layers.slots import Layout, SlotLayer


class EmbeddingRows(SlotLayer):
    rows: Tensor
    position: Tensor  # for each token, one more than its place in `rows`; 0 if it is not replaced

    def __init__(self, layout: Layout, capacity: int, tokens: int, width: int, scale: float = 1.0) -> None:
        super().__init__(layout)
        self.scale = scale
        self.reserve("rows", capacity, width, idle_entry=False)
        self.reserve("position", tokens, dtype=torch.int32)

    def write(self, slot: int, ids: Tensor, rows: Tensor) -> None:
        self.rows[slot, : len(ids)].copy_(rows).mul_(self.scale)
        position = torch.zeros(self.position.shape[1], dtype=torch.int32)
        position[ids] = torch.arange(1, len(ids) + 1, dtype=torch.int32)
        self.position[slot].copy_(position)

    def clear(self, slot: int) -> None:
        self.position[slot].zero_()

    def forward(self, ids: Tensor, output: Tensor, slots: Tensor) -> Tensor:
        tokens = self.position.shape[1]
        position = self.position[slots, ids.clamp(0, tokens - 1)].long()
        rows = self.rows[slots % self.slots, (position - 1).clamp(min=0)]
        return torch.where(((position > 0) & (ids < tokens))[:, None], rows.to(output.dtype), output)


class OutputRows(SlotLayer):
    """Computes some outputs of a linear layer or head afresh, in place of the base's."""

    rows: Tensor
    bias: Tensor
    ids: Tensor
    used: Tensor

    def __init__(
        self, layout: Layout, capacity: int, inputs: int, reduce: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """`reduce` sums the workers' parts where the inputs are sharded."""
        super().__init__(layout)
        self.reduce = reduce
        self.reserve("rows", capacity, inputs, idle_entry=False)
        self.reserve("bias", capacity)
        self.reserve("ids", capacity, dtype=torch.long)
        self.reserve("used", dtype=torch.bool)

    def write(self, slot: int, ids: Tensor, rows: Tensor, bias: Tensor | None = None) -> None:
        count = len(ids)
        if not count:
            return
        # The spare entries repeat the first row, so writing them out does no harm.
        for buffer, values in ((self.ids, ids), (self.rows, rows), (self.bias, bias)):
            if values is not None:
                buffer[slot, :count].copy_(values)
                buffer[slot, count:].copy_(buffer[slot, 0])
        self.used[slot].fill_(True)

    def clear(self, slot: int) -> None:
        self.used[slot].fill_(False)
        self.bias[slot].zero_()

    def forward(self, x: Tensor, output: Tensor, slots: Tensor) -> Tensor:
        fresh = self.project(x, self.rows, slots)
        if self.reduce is not None:
            fresh = self.reduce(fresh)
        ids = self.ids[slots]
        fresh = (fresh + self.bias[slots]).to(output.dtype)
        values = torch.where(self.used[slots][:, None], fresh, output.gather(1, ids))
        return output.scatter_(1, ids, values) if self.in_place else output.scatter(1, ids, values)
