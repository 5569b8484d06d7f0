"""What every step of planning one adapter works with."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from vllm_lora_compat.adapter.config import AdapterConfig
from vllm_lora_compat.plan.deriving import Derivations
from vllm_lora_compat.plan.description import Parameter, ServedModel, Site
from vllm_lora_compat.refusal import AdapterRefused, Findings

CHUNK_ROWS = 4096  # bounds the temporaries when a whole table is compared


@dataclass(frozen=True)
class Job:
    config: AdapterConfig
    served: ServedModel
    findings: Findings
    derivations: Derivations = field(default_factory=Derivations)

    def changed_rows(self, saved: Tensor, base: Tensor) -> Tensor:
        """A mask of the rows that differ by more than the rounding of either dtype or the served one."""
        served = self.served.description.dtype
        masks = []
        for ours, theirs in zip(saved.split(CHUNK_ROWS), base.split(CHUNK_ROWS), strict=True):
            same = ours == theirs.to(ours.dtype)
            if ours.dtype != theirs.dtype:
                same |= ours.to(theirs.dtype) == theirs
            if served != ours.dtype:
                same |= ours.to(served) == theirs.to(served)
            masks.append(~same.reshape(len(ours), -1).all(1))
        return torch.cat(masks)

    def if_changed(self, site: Site, parameter: Parameter, saved: Tensor | None) -> Tensor | None:
        """None for a saved copy of the base's own value, which needs no room."""
        if saved is None or (parameter == "bias" and not site.host.has_bias):
            return saved
        try:
            base = self.served.base.read(site, parameter)
        except AdapterRefused:
            return saved  # applying it is right either way
        return saved if base.shape != saved.shape or self.changed_rows(saved, base).any() else None

    def base_bias(self, site: Site, rows: int) -> Tensor:
        bias = self.served.base.read(site, "bias")[:rows].float() if site.host.has_bias else torch.zeros(0)
        return torch.nn.functional.pad(bias, (0, rows - len(bias)))
