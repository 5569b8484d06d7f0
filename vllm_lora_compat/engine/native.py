"""Hands low-rank factors to the engine's own LoRA layers, which run on its fast kernels."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_lora_compat.adapter.changes import LowRank
from vllm_lora_compat.engine import package
from vllm_lora_compat.engine.casting import owned_factors
from vllm_lora_compat.engine.deployment import Deployment
from vllm_lora_compat.engine.describe import LiveModel
from vllm_lora_compat.engine.shards import output_widths
from vllm_lora_compat.plan.description import Kind, Region


@dataclass(frozen=True)
class NativeLayer:
    name: str  # the engine's name for it
    rank: int
    is_packed: bool
    experts: slice | None = None  # this worker's
    lists_experts: bool = False  # 0.11 takes each expert's factors apart, not stacks of them

    def weights(self, change: LowRank, dtype: torch.dtype) -> Any:
        pairs = [owned_factors(factors, dtype) for factors in change.slices]
        if self.experts is not None and self.experts.stop - self.experts.start < len(pairs[0][0]):
            pairs = [(a[self.experts].clone(), b[self.experts].clone()) for a, b in pairs]
        if self.lists_experts:
            pairs = [(a[expert], b[expert]) for expert in range(len(pairs[0][0])) for a, b in pairs]
        return layer_weights(self.name, pairs, self.is_packed)


@functools.cache
def is_transposed() -> bool:
    """PEFT's own layout came with the move to this module."""
    return package.find(".lora.lora_weights:LoRALayerWeights") is None


def layer_weights(name: str, pairs: list[tuple[Tensor, Tensor]], is_packed: bool) -> Any:
    module = ".lora.lora_weights"
    if is_transposed():
        module, pairs = ".lora.lora", [(a.t(), b.t()) for a, b in pairs]
        rank = pairs[0][0].shape[-1]
    else:
        rank = pairs[0][0].shape[-2]
    if not is_packed:
        return package.find(f"{module}:LoRALayerWeights")(name, rank, rank, *pairs[0])
    a_list, b_list = map(list, zip(*pairs, strict=True))
    packed = package.find(f"{module}:PackedLoRALayerWeights")
    return packed(name, rank, [rank] * len(pairs), a_list, b_list, scaling=[1] * len(pairs))


def native_layers(live: LiveModel, deployment: Deployment) -> dict[str, NativeLayer]:
    """By host. Also corrects each host's slices to those of the wrapper that it really got."""
    manager = live.manager
    found = {}
    for host in live.description.hosts.values():
        module = live.modules.get(host.name)
        paths = map(live.engine_path, live.paths.get(host.name, ()))
        name = next((path for path in paths if path in manager.modules), "")
        wrapper = manager.modules.get(name)
        if deployment.absorbs(host.name) and not hasattr(wrapper, "apply_mla_absorbed_kv_b_lora"):
            wrapper = None
        # The engine's layers index by token, which is wrong for pooled rows.
        if wrapper is None or host.region is Region.POOLER or host.obstacle:
            if host.kind is Kind.LINEAR:
                host.slices = host.shape[:1]
        elif host.kind is Kind.LINEAR:
            stacks = wrapper.lora_b_stacked
            is_packed = isinstance(stacks, tuple) and len(stacks) > 1
            host.slices = output_widths(module) if is_packed else host.shape[:1]
            found[host.name] = NativeLayer(name, manager.lora_config.max_lora_rank, is_packed)
        elif host.kind is Kind.EXPERTS:
            host.slices = (0,) * (2 if package.inherits(wrapper, "FusedMoE3DWithLoRA") else 3)
            lists_experts = isinstance(wrapper.w2_lora_a_stacked, Tensor)
            held = (wrapper.w2_lora_a_stacked if lists_experts else wrapper.w2_lora_a_stacked[0]).shape[1]
            first = live.modules[host.name].moe_config.ep_rank * held if held < host.shape[0] else 0
            rank = getattr(wrapper, "expert_lora_slot_rank", manager.lora_config.max_lora_rank)
            found[host.name] = NativeLayer(name, rank, True, slice(first, first + held), lists_experts)
    return found


def allowed_ranks(lora_config: Any, ranks: tuple[int, ...]) -> tuple[int, ...]:
    def is_allowed(rank: int) -> bool:
        try:
            type(lora_config)(max_lora_rank=rank, max_loras=1)
        except ValueError:
            return False
        return True

    return tuple(filter(is_allowed, ranks))
