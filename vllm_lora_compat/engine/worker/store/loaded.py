"""The part of an adapter that the engine's own LoRAModel has no place for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from vllm_lora_compat.engine.messages import AdapterInfo
from vllm_lora_compat.engine.worker.attach.slot_layers import Writable
from vllm_lora_compat.engine.worker.store.as_read import AsRead

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRAModel


@dataclass
class Loaded:
    writes: list[tuple[Writable, tuple[object, ...]]]
    info: AdapterInfo
    size: int = 0  # bytes of host memory, with the engine's part
    is_merged: bool = False
    is_pinned: bool = False
    uses_base: bool = False  # some of it was worked out from the base model's weights
    as_read: AsRead | None = None  # until the store takes it


_parts: WeakKeyDictionary[LoRAModel, Loaded] = WeakKeyDictionary()


def part_of(lora: LoRAModel | None) -> Loaded | None:
    """None for the engine's dummy adapters."""
    return None if lora is None else _parts.get(lora)


def set_part(lora: LoRAModel, loaded: Loaded) -> None:
    _parts[lora] = loaded


def size_of(lora: LoRAModel | None) -> int:
    return loaded.size if (loaded := part_of(lora)) else 0
