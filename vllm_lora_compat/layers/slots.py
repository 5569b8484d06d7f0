"""Which adapter slot each row of a batch belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Layout:
    slots: int
    dtype: torch.dtype
    device: torch.device
    in_place: bool = True  # False on platforms whose tensors are values, such as TPU


class Slots:
    """A view of one of the engine's index buffers, where -1 means no adapter."""

    updates_in_place = True

    def __init__(self, indices: Tensor, count: int, may_overflow: bool = False) -> None:
        self.indices, self.count, self.may_overflow = indices, count, may_overflow

    def of(self, rows: int) -> Tensor:
        """An entry of the slot layers' buffers for each row. Padding rows hold stale values."""
        indices = self.indices[:rows]
        if self.may_overflow:  # a tower's profiling input can be longer than its buffer
            indices = nn.functional.pad(indices, (0, rows - len(indices)), value=-1)
        return torch.where((indices >= 0) & (indices < self.count), indices, self.count)

    @contextmanager
    def using(self, indices: Tensor) -> Iterator[None]:
        """For eager code that passes other rows than the ones that the buffer describes."""
        usual, self.indices = self.indices, indices
        try:
            yield
        finally:
            self.indices = usual


class OneSlot(Slots):
    """The same slot for every row, however many there are. It is set in place, so a graph may hold it."""

    def __init__(self, like: Tensor, count: int) -> None:
        self.slot = like.new_full((1,), -1)
        super().__init__(self.slot.expand(2**31 - 1), count)


class FollowingSlots(Slots):
    """For an engine that makes a new index tensor at each step, in place of filling one."""

    updates_in_place = False

    def __init__(self, owner: object, attribute: str, count: int, may_overflow: bool = False) -> None:
        self._owner, self._attribute = owner, attribute
        self._instead: Tensor | None = None
        self.count, self.may_overflow = count, may_overflow

    @property
    def indices(self) -> Tensor:  # type: ignore[override]
        return getattr(self._owner, self._attribute) if self._instead is None else self._instead

    @contextmanager
    def using(self, indices: Tensor) -> Iterator[None]:
        usual, self._instead = self._instead, indices
        try:
            yield
        finally:
            self._instead = usual


class SlotLayer(nn.Module):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.slots, self.dtype, self.device = layout.slots, layout.dtype, layout.device
        self.in_place = layout.in_place

    def reserve(
        self, name: str, *shape: int, dtype: torch.dtype | None = None, idle_entry: bool = True
    ) -> None:
        """Large buffers that are never indexed by row leave out the entry for rows without an adapter."""
        entries = self.slots + 1 if idle_entry else self.slots
        buffer = torch.zeros(entries, *shape, dtype=dtype or self.dtype, device=self.device)
        self.register_buffer(name, buffer, persistent=False)

    def clear(self, slot: int) -> None:
        for buffer in self.buffers():
            buffer[slot].zero_()

    def one_hot(self, slots: Tensor) -> Tensor:
        """[rows, slots], all false for a row without an adapter."""
        return slots[:, None] == torch.arange(self.slots, device=slots.device)

    def project(self, x: Tensor, weights: Tensor, slots: Tensor) -> Tensor:
        """Each row of x through its own slot's [out, in] weight. Rows without an adapter get slot 0's."""
        every = (x.to(weights.dtype) @ weights.flatten(0, 1).t()).unflatten(1, weights.shape[:2])
        chosen = (slots % self.slots)[:, None, None].expand(-1, 1, weights.shape[1])
        return torch.gather(every, 1, chosen).squeeze(1)
