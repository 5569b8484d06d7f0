"""Adapters that a worker has loaded ahead of the step, and holds until they are used.

The engine evicts adapters as it likes and loads them again inside the model step, where any
error is fatal. Taking them from here instead cannot fail.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.shared import reading

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRAModel, LoRARequest

# Host memory for adapters that wait outside the engine's own cache. Beyond it they are checked, not held.
MAX_WAITING_BYTES = 4 << 30


@dataclass
class Entry:
    path: str
    lora: LoRAModel | None
    is_fresh: bool  # just loaded, so a request to load it in place need not read it again


@dataclass
class Shelf:
    entries: dict[int, Entry] = field(default_factory=dict)  # oldest first
    staged: Entry | None = None
    is_staging: bool = False
    is_in_step: bool = False

    def held(self, request: LoRARequest) -> LoRAModel | None:
        entry = self.entries.get(request.lora_int_id)
        return entry.lora if entry and entry.path == reading.path_of(request) else None

    def take(self, request: LoRARequest) -> LoRAModel | None:
        if self.is_staging or (lora := self.held(request)) is None:
            return None
        entry = self.entries[request.lora_int_id]
        was_fresh, entry.is_fresh = entry.is_fresh, False
        may_differ = symbols.LOAD_INPLACE.of(request) or reading.is_in_memory(request)
        return lora if was_fresh or self.is_in_step or not may_differ else None

    def reloaded(self, request: LoRARequest, lora: LoRAModel) -> None:
        """A caller that went straight to the worker has replaced the weights."""
        if not self.is_staging and request.lora_int_id in self.entries:
            self.entries[request.lora_int_id] = Entry(reading.path_of(request), lora, is_fresh=False)

    def trim(
        self,
        cached: Collection[int],
        busy: Collection[int],
        spare: int,
        size: Callable[[LoRAModel | None], int],
    ) -> None:
        newest = list(self.entries)[-spare:]
        self.entries = {i: e for i, e in self.entries.items() if i in cached or i in busy or i in newest}
        waiting = 0
        for lora_id, entry in self.entries.items():
            waiting += size(entry.lora) if lora_id not in cached else 0
            if waiting > MAX_WAITING_BYTES and lora_id not in cached and lora_id not in newest:
                entry.lora = None
