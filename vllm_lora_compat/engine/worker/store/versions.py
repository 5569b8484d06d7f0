"""The weights of each adapter version that a worker holds. The core's registry says what to keep, and where.

The engine evicts adapters as it likes and loads them again inside the model step, where any
error is fatal. Taking them from here instead cannot fail.
"""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_lora_compat.engine import reading
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.messages import AdapterInfo, Stored, StoreReport, StoreUpdate
from vllm_lora_compat.engine.worker.store.loaded import part_of, size_of
from vllm_lora_compat.engine.worker.store.spill import Spill

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRAModel, LoRARequest


@dataclass
class Entry:
    path: str
    info: AdapterInfo
    in_memory: LoRAModel | None
    spill: Spill | None = None
    can_spill: bool = True
    is_fresh: bool = False  # just loaded, so the same tensors in a request need not be read again
    is_replaced: bool = False  # it is kept only for unfinished requests

    @property
    def lora(self) -> LoRAModel | None:
        """None where it has to be read from its folder again."""
        return self.in_memory or (self.spill.lora if self.spill else None)


class Store:
    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self.is_in_step = False
        self.has_dummies = False  # the engine is about to clear its cache, after a dummy step
        self._changed: dict[int, AdapterInfo | None] = {}
        self._writer = ThreadPoolExecutor(1, "lora-compat-spill")

    def take(self, request: LoRARequest) -> LoRAModel | None:
        """A step gets the id's weights, whichever folder its request names."""
        if (entry := self.entries.get(request.lora_int_id)) is None:
            return None
        was_fresh, entry.is_fresh = entry.is_fresh, False
        may_differ = symbols.LOAD_INPLACE.of(request) or (reading.is_in_memory(request) and not was_fresh)
        is_meant = not (may_differ or entry.is_replaced) and entry.path == reading.path_of(request)
        return entry.lora if self.is_in_step or is_meant else None

    def put(self, lora: LoRAModel, path: str, is_fresh: bool = False) -> None:
        loaded, old = part_of(lora), self.entries.get(lora.id)
        info = loaded.info if loaded else AdapterInfo()
        spill = old.spill if old and old.info.digest == info.digest else None
        self.entries[lora.id] = Entry(path, info, lora, spill, info.has_files, is_fresh)
        self._changed.pop(lora.id, None)

    def follow_trainer(self, lora_id: int, lora: LoRAModel | None = None, path: str = "") -> None:
        """It has added these weights, or removed the id's, without going through the core."""
        if lora:
            self.put(lora, path)
            self._changed[lora_id] = self.entries[lora_id].info
        else:
            self.entries.pop(lora_id, None)
            self._changed[lora_id] = None

    def update(self, update: StoreUpdate) -> None:
        for lora_id, entry in self.entries.items():
            entry.is_replaced |= lora_id in update.replaced
            if lora_id in update.to_disk and entry.in_memory and not entry.spill:
                entry.spill = Spill(entry.in_memory, self._writer)
            if lora_id in update.out_of_memory:
                entry.in_memory = None
            if lora_id in update.off_disk:
                entry.spill = None
        for lora_id in update.forgotten:
            self.entries.pop(lora_id, None)

    def report(self, cached: Mapping[int, LoRAModel]) -> StoreReport:
        stored = {}
        for lora_id, entry in self.entries.items():
            if entry.spill and entry.spill.has_failed:  # the registry then drops it, or keeps it in memory
                entry.in_memory, entry.spill, entry.can_spill = entry.lora, None, False
            if part_of(lora := cached.get(lora_id)):  # a step may have taken it from the disk
                entry.in_memory = lora
            if entry.lora:
                places = lora_id in cached, entry.in_memory is not None, entry.spill is not None
                stored[lora_id] = Stored(size_of(entry.lora), *places, entry.can_spill)
        changed, self._changed = self._changed, {}
        return StoreReport(stored, changed)
