"""Makes the declarations that a model lacks, and checks that they were safe to make."""

from collections.abc import Iterable
from typing import Any

import torch

from vllm_lora_compat.engine.base_weights import EngineWeights
from vllm_lora_compat.engine.bypass import is_bypassed
from vllm_lora_compat.engine.describe import LiveModel
from vllm_lora_compat.engine.package import Function, find, inherits
from vllm_lora_compat.engine.shards import output_widths, shard_of
from vllm_lora_compat.mappers.fused import MEMBERS
from vllm_lora_compat.plan.description import Host, Kind
from vllm_lora_compat.refusal import MERGE_OR_PARTIAL, AdapterRefused, Code

_MARK = "_lora_compat_declared"


def is_lora_supported(original: Function) -> Function:
    return lambda config: bool(original(config)) or _can_declare(config)


def _can_declare(model_config: Any) -> bool:
    # In these kinds of model, not every linear layer sees one row for each scheduled token.
    kinds = ("is_multimodal_model", "is_encoder_decoder", "is_attention_free", "is_hybrid", "is_moe")
    return not any(getattr(model_config, kind, False) for kind in kinds)


def load_lora_model(original: Function) -> Function:
    def load(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(model, "supports_lora", False) and _can_declare(self.model_config):
            setattr(model, _MARK, True)
            model.config = getattr(model, "config", self.model_config.hf_config)
            interface = find(".model_executor.models.interfaces:SupportsLoRA")
            for name in (*vars(interface), *interface.__annotations__):
                if not name.startswith("_") and not hasattr(model, name):
                    value = getattr(interface, name, None)
                    setattr(model, name, value.copy() if isinstance(value, dict | list) else value)
        return original(self, model, *args, **kwargs)

    return load


def declare_fused(manager: Any) -> set[str]:
    """The engine wraps a fused layer only if its members are listed. Returns the names that were not."""
    declared = set()
    for name, module in manager.model.named_modules():
        leaf = name.rpartition(".")[2]
        is_fused = inherits(module, "QKVParallelLinear", "MergedColumnParallelLinear")
        if (
            is_fused
            and leaf not in manager.packed_modules_mapping
            and len(widths := output_widths(module)) > 1
        ):
            members = MEMBERS.get(leaf, ())
            if len(members) != len(widths):
                members = tuple(f"{leaf}_slice_{index}" for index in range(len(widths)))
            manager.packed_modules_mapping = {**manager.packed_modules_mapping, leaf: list(members)}
            declared.add(leaf)
    return declared


def check_declared(live: LiveModel, weights: EngineWeights, fused: set[str]) -> None:
    """Some models reorder a weight as they load it, and the factors would then land on the wrong rows."""
    is_all_ours = getattr(live.model, _MARK, False)
    by_leaf: dict[str, list[Host]] = {}
    for host in live.description.hosts.values():
        leaf = host.name.rpartition(".")[2]
        if host.kind is Kind.LINEAR and not host.obstacle and (is_all_ours or leaf in fused):
            by_leaf.setdefault(leaf, []).append(host)
    for leaf, hosts in by_leaf.items():
        is_same = _matches_checkpoint(live, weights, hosts[0])
        if is_same is None:
            is_same = leaf not in fused or leaf in (*MEMBERS, "c_attn")
        if not is_same:
            _block(hosts, "the engine may order this layer's rows differently from the checkpoint")
        elif is_bypassed(live.model, hosts[0].name):
            _block(hosts, "the model's fused code reads this layer's weight without calling the layer")


def _block(hosts: Iterable[Host], cause: str) -> None:
    for host in hosts:
        host.obstacle = AdapterRefused(Code.UNSUPPORTED_LAYER, cause, MERGE_OR_PARTIAL)


def _matches_checkpoint(live: LiveModel, weights: EngineWeights, host: Host) -> bool | None:
    held = weights.live_tensor(host, "weight")
    if held is None:
        return None
    shard = shard_of(live.modules[host.name])
    try:
        saved = weights.checkpoint.read(live.description.sites[host.name], "weight")[shard.held, shard.inputs]
    except AdapterRefused:
        return None
    return torch.equal(saved.to(held.dtype), held.cpu()) if saved.shape == held.shape else None
