"""Finishes an adapter that a trainer's own loader built, so that none of its factors is dropped."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vllm_lora_compat import settings
from vllm_lora_compat.adapter.changes import Feature
from vllm_lora_compat.adapter.config import parse_config
from vllm_lora_compat.adapter.saved import Adapter, SavedModule
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import logger
from vllm_lora_compat.engine.worker.attach.engine_layers import is_transposed
from vllm_lora_compat.engine.worker.loading import lora_model
from vllm_lora_compat.engine.worker.state import WorkerState
from vllm_lora_compat.engine.worker.store.loaded import Loaded
from vllm_lora_compat.mappers.embeddings import INPUT_NAMES, OUTPUT_NAMES
from vllm_lora_compat.plan.capacity import policy
from vllm_lora_compat.plan.convert import overflow
from vllm_lora_compat.plan.description import Kind
from vllm_lora_compat.refusal import AdapterRefused, Code, Findings, printable

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRALayerWeights, LoRAModel, LoRAModelManager

_EXPERTS = re.compile(r"(?<=\.experts)\..*")


def adopt(state: WorkerState, lora: LoRAModel, name: str) -> Loaded:
    """Factors that the engine will apply stay as they are. The others are planned like a saved adapter's."""
    manager, findings = state.manager, Findings()
    _check_finite(lora)
    keys = strays(manager, lora)
    if state.room.rows is not None:  # a narrowed layer may lack the rank, or pass over a slice
        kept = INPUT_NAMES | OUTPUT_NAMES
        keys += (key for key in lora.loras if ".experts" not in key and key.rpartition(".")[2] not in kept)
    taken = {key: lora.loras.pop(key) for key in dict.fromkeys(keys)}
    adapter = _as_adapter(taken | _take_head(state, lora))
    rows = state.served.description.vocabulary
    for module in adapter.modules:
        if (
            module.name.rpartition(".")[2] in OUTPUT_NAMES
            and module.b is not None
            and not module.b[rows:].any()
        ):
            module.b = module.b[:rows]  # old loaders pad it with zeros
    plan = policy.judge(adapter, state.served, state.room, findings)
    for served_module in plan.changes.keys() & state.layers.of_engine.keys():
        layer = state.layers.of_engine[served_module].name
        if not lora.loras.keys().isdisjoint([layer, *manager.packed_modules.get(layer, ())]):
            findings.fault(
                served_module, AdapterRefused(Code.AMBIGUOUS, "is named in two ways", "Keep one of the two.")
            )
            del plan.changes[served_module]
    refusal = findings.refusal()
    if refusal and settings.mode() != "partial":
        raise refusal
    if plan.changes and state.room.rows is None:
        summary = plan.summary(state.served.description)
        logger.info(
            "Adapter '%s' has another loader, which would drop %s. Applied.", printable(name), summary
        )
    for warning in findings.left_out():
        logger.warning("Adapter '%s': %s", printable(name), warning)
    return lora_model.build(state, plan, lora, is_partial=refusal is not None)


def _check_finite(lora: LoRAModel) -> None:
    """The plugin's kernels multiply a row by zero for other adapters' factors, and 0 * inf is NaN."""
    for name, weights in lora.loras.items():
        for factor, scale in ((weights.lora_a, 1.0), (weights.lora_b, weights.scaling)):
            if (
                isinstance(factor, Tensor)
                and not overflow.largest(factor, scale) <= torch.finfo(factor.dtype).max
            ):
                cause = f"{printable(name)} has values that are not finite in {factor.dtype}"
                raise AdapterRefused(Code.NOT_FINITE, cause, "Use an earlier checkpoint.")


def _take_head(state: WorkerState, lora: LoRAModel) -> dict[str, LoRALayerWeights]:
    """Our head layer also serves prompt logprobs. It cannot serve an old engine's extra vocabulary."""
    head = state.served.description.table(Kind.HEAD)
    if (
        head is None
        or (head.name, Feature.LOW_RANK) not in state.layers.holders
        or symbols.ADDED_ROWS.of(lora)
    ):
        return {}
    return {head.name: lora.loras.pop(head.name)} if head.name in lora.loras else {}


def strays(manager: LoRAModelManager, lora: LoRAModel) -> list[str]:
    """The modules in the engine's LoRAModel that it has no layer for."""
    known = {*manager.modules, *(member for members in manager.packed_modules.values() for member in members)}
    return [name for name in lora.loras if name not in known and _EXPERTS.sub("", name) not in known]


def _as_adapter(loras: dict[str, LoRALayerWeights]) -> Adapter:
    modules, ranks, alphas = [], {}, {}
    for name, weights in loras.items():
        if weights.lora_a is None or weights.lora_b is None:
            cause = f"{printable(name)} has only one of its two factors"
            raise AdapterRefused(Code.MISSING_TENSOR, cause, "Pass both lora_A and lora_B.")
        if getattr(weights, "bias", None) is not None:  # old releases have a LoRA bias of their own
            cause = f"{printable(name)} has a bias, but the engine has no layer for it"
            raise AdapterRefused(Code.UNSUPPORTED_LAYER, cause, "Load the adapter from its folder.")
        a, b = (t.t() if is_transposed() else t for t in (weights.lora_a.cpu(), weights.lora_b.cpu()))
        modules.append(SavedModule(name, a, b, is_embedding=name.rpartition(".")[2] in INPUT_NAMES))
        pattern = f"^{re.escape(name)}"
        ranks[pattern], alphas[pattern] = len(a), len(a) * weights.scaling
    config = {"r": 1, "lora_alpha": 1, "rank_pattern": ranks, "alpha_pattern": alphas}
    return Adapter(parse_config(config, Findings()), modules)
