"""The current weights of each adapter that a worker holds. docs/internals.md has their states.

The engine evicts adapters as it likes and loads them again inside the model step, where any
error is fatal. Taking them from here instead cannot fail.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm_lora_compat.engine import reading
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.messages import Demand

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRAModel, LoRARequest

# Host memory for adapters that wait outside the engine's own cache. Beyond it they are parked.
MAX_WAITING_BYTES = 4 << 30


@dataclass
class Entry:
    path: str
    lora: LoRAModel | None  # None once it is parked
    is_fresh: bool = False  # just loaded, so the same tensors in a request need not be read again
    is_removed: bool = False  # it is kept only for the requests that were already waiting


@dataclass
class Shelf:
    entries: dict[int, Entry] = field(default_factory=dict)  # oldest first
    is_in_step: bool = False
    has_dummies: bool = False  # the engine is about to clear its cache, after a dummy step

    def held(self, request: LoRARequest) -> LoRAModel | None:
        entry = self.entries.get(request.lora_int_id)
        return (
            entry.lora if entry and not entry.is_removed and entry.path == reading.path_of(request) else None
        )

    def is_removed(self, lora_id: int) -> bool:
        return lora_id in self.entries and self.entries[lora_id].is_removed

    def take(self, request: LoRARequest) -> LoRAModel | None:
        """A step gets the id's newest weights, whichever folder its request names."""
        if (entry := self.entries.get(request.lora_int_id)) is None:
            return None
        was_fresh, entry.is_fresh = entry.is_fresh, False
        if self.is_in_step:
            return entry.lora
        may_differ = symbols.LOAD_INPLACE.of(request) or (reading.is_in_memory(request) and not was_fresh)
        return None if may_differ else self.held(request)

    def put(self, request: LoRARequest, lora: LoRAModel, is_fresh: bool = False) -> None:
        self.entries.pop(request.lora_int_id, None)
        self.entries[request.lora_int_id] = Entry(reading.path_of(request), lora, is_fresh)

    def drop_unloaded(self, demand: Demand) -> set[int]:
        """Returns their ids."""
        if entry := self.entries.get(demand.removed):
            entry.is_removed = True
        gone = {*demand.released, *filter(self.is_removed, self.entries)} - demand.busy
        self.entries = {lora_id: entry for lora_id, entry in self.entries.items() if lora_id not in gone}
        return gone

    def trim(
        self, cached: Collection[int], demand: Demand, spare: int, size: Callable[[LoRAModel | None], int]
    ) -> None:
        kept = {*cached, *demand.soon, *list(self.entries)[-spare:]}
        self.entries = {i: entry for i, entry in self.entries.items() if i in kept or i in demand.busy}
        waiting = 0
        for lora_id, entry in self.entries.items():
            waiting += size(entry.lora) if lora_id not in cached else 0
            if waiting > MAX_WAITING_BYTES and lora_id not in kept:
                entry.lora = None
