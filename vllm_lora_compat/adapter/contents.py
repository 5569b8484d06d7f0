"""What an adapter holds once it is read, whatever its format and method."""

from dataclasses import dataclass, field

from torch import Tensor

from vllm_lora_compat.adapter.config import AdapterConfig


@dataclass
class SavedModule:
    """Everything saved for one module. `a` and `b` are as PEFT stores them, unscaled."""

    name: str
    a: Tensor | None = None
    b: Tensor | None = None
    is_embedding: bool = False
    b_bias: Tensor | None = None
    magnitude: Tensor | None = None
    token_rows: Tensor | None = None
    token_ids: tuple[int, ...] = ()
    copied_weight: Tensor | None = None  # from `modules_to_save`
    base_weight: Tensor | None = None  # overwrites the base model's, and so any weight tied to it
    bias: Tensor | None = None

    @property
    def weight(self) -> Tensor | None:
        return self.base_weight if self.copied_weight is None else self.copied_weight

    @property
    def is_untrained(self) -> bool:
        """It is a pair of factors whose B is still zero."""
        others = (self.weight, self.bias, self.magnitude, self.b_bias, self.token_rows)
        if self.b is None or any(other is not None for other in others):
            return False
        return not (self.b[:1].any() or self.b.any())  # the first row nearly always decides


@dataclass
class Adapter:
    config: AdapterConfig
    modules: list[SavedModule]
    added_tokens: dict[str, int] = field(default_factory=dict)
    value_head: SavedModule | None = None
    stamp: str = ""  # of the files that it was read from
    has_engine_tables: bool = False  # its embedding and head were left out, for the engine's own loader

    @property
    def uses_base(self) -> bool:
        """Whether serving it takes anything from the base model's weights."""
        parts = ((m.weight, m.bias, m.b_bias, m.magnitude, m.token_rows) for m in self.modules)
        return bool(self.config.residual_init) or any(t is not None for each in parts for t in each)
