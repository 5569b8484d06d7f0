"""What the host knows about a step's rows, so that eager code can skip work without asking the device."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

NO_SLOT = -1


def entries(indices: Tensor, slots: int) -> Tensor:
    """The entry of the slot layers' buffers for each of the engine's indices."""
    return torch.where((indices >= 0) & (indices < slots), indices, slots)


@dataclass(frozen=True)
class Schedule:
    adapters: Sequence[int] = ()  # each row's id
    residents: Sequence[int | None] = ()  # the id in each slot

    def slots(self, rows: int) -> list[int]:
        slot_of = {adapter: slot for slot, adapter in enumerate(self.residents)}
        return [slot_of.get(adapter, NO_SLOT) for adapter in self.adapters[:rows]]

    def starting_at(self, row: int) -> "Schedule":
        return Schedule(self.adapters[row:], self.residents)

    def repeat(self, row: int, times: int) -> "Schedule":
        return Schedule(list(self.adapters[row : row + 1]) * times, self.residents)


class Batch:
    def __init__(self, slots: list[int], indices: Tensor, count: int) -> None:
        """`indices` are the same slots on the device."""
        self.slots, self.counts = slots, Counter(slots)
        self._indices, self._count = indices, count

    @functools.cached_property
    def entries(self) -> Tensor:
        return entries(self._indices, self._count)

    @functools.cached_property
    def _by_slot(self) -> Tensor:
        return self.entries.argsort(stable=True)

    def rows_of(self, slot: int, most: int) -> Iterator[slice | Tensor]:
        """A slot's rows, up to `most` at a time."""
        count, first = self.counts[slot], self.slots.index(slot)
        is_one_run = self.slots[first : first + count].count(slot) == count
        if not is_one_run:
            first = sum(rows for other, rows in self.counts.items() if 0 <= other < slot)
        for start in range(first, first + count, most):
            part = slice(start, min(start + most, first + count))
            yield part if is_one_run else self._by_slot[part]
