"""What the plugin keeps on a worker's model manager and on each adapter that it loaded."""

from dataclasses import dataclass, field
from typing import Any

from vllm_lora_compat.adapter.changes import Feature
from vllm_lora_compat.engine.base_weights import EngineWeights
from vllm_lora_compat.engine.holders import Holder, Writable
from vllm_lora_compat.engine.native import NativeLayer
from vllm_lora_compat.engine.routing import Routing
from vllm_lora_compat.plan.description import ServedModel
from vllm_lora_compat.plan.memo import Memo
from vllm_lora_compat.plan.room import Room

ATTRIBUTE = "lora_compat"


@dataclass
class Loaded:
    """The part of an adapter that the engine's own LoRAModel has no place for."""

    writes: list[tuple[Writable, tuple[Any, ...]]]
    vocabulary: int
    answers_with_digit: bool
    size: int  # bytes of host memory, with the engine's part
    is_merged: bool = False
    stamp: str = ""  # differs whenever the weights may
    uses_base: bool = False  # some of it was worked out from the base model's weights
    is_partial: bool = False


@dataclass
class ModelState:
    served: ServedModel
    routing: Routing
    room: Room
    native: dict[str, NativeLayer]
    holders: dict[tuple[str, Feature], Holder] = field(default_factory=dict)
    engine_heads: list[Any] = field(default_factory=list)
    _written: dict[int, list[Writable]] = field(default_factory=dict)

    def weights_replaced(self, model_config: Any) -> None:
        self.served.memo = Memo()
        if isinstance(self.served.base, EngineWeights):
            self.served.base.follow(model_config)

    def fill_slot(self, slot: int, loaded: Loaded | None) -> None:
        for layer in self._written.pop(slot, []):
            layer.clear(slot)
        if loaded:
            self._written[slot] = [layer for layer, _ in loaded.writes]
            for layer, values in loaded.writes:
                layer.write(slot, *values)


def state_of(manager: Any) -> ModelState | None:
    """None for a manager that was built before the plugin was switched on, or whose model it cannot read."""
    return getattr(manager, ATTRIBUTE, None)


def loaded_part(lora: Any) -> Loaded | None:
    """None for the engine's dummy adapters."""
    return getattr(lora, ATTRIBUTE, None)
