"""Lets the engine's own loader read an adapter, but only one of a kind that it reads as PEFT does."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from vllm_lora_compat import settings
from vllm_lora_compat.adapter import files, pickles, side_files
from vllm_lora_compat.adapter.config import parse_config, values_of
from vllm_lora_compat.engine import reading
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import logger
from vllm_lora_compat.engine.deployment import Deployment
from vllm_lora_compat.engine.worker.loading.trainer_loaders import strays
from vllm_lora_compat.mappers.embeddings import INPUT_NAMES, OUTPUT_NAMES
from vllm_lora_compat.refusal import MERGE, AdapterRefused, Code, Findings, list_names, printable

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRAModel, LoRAModelManager, LoRARequest


def load_plain(
    request: LoRARequest, deployment: Deployment, why: str, load: Callable[[], LoRAModel]
) -> LoRAModel:
    """`why` is the reason that the plugin's loader does not run."""
    if beyond := _beyond_plain(reading.config_of(request)):
        raise _refusal(f"it uses {', '.join(beyond)}", why)
    if reading.is_in_memory(request):
        return load()
    path, findings = reading.path_of(request), Findings()
    folder = reading.folder_of(request.lora_name, path, is_needed=True)
    weights = files.find(folder, files.WEIGHTS)
    with pickles.trusting(deployment.trusts(path)):
        for each in (weights, files.find(folder, files.NEW_EMBEDDINGS)):
            pickles.check(each)
    side_files.check(folder, (*files.WEIGHTS, *files.NEW_EMBEDDINGS), (), findings)
    if refusal := findings.refusal():
        raise refusal
    lora = load()
    # Some releases leave factors on the tables out without a word.
    saved = _tables(
        {part for key in (files.read_tensors(weights) if weights else ()) for part in key.split(".")}
    )
    if dropped := saved - _tables({name.rpartition(".")[2] for name in lora.loras}):
        raise _refusal(f"it changes the {' and the '.join(sorted(dropped))}", why)
    return lora


def check_trainers(request: LoRARequest) -> None:
    """Its loader is a copy of the engine's. With PiSSA in memory, a trainer also sends the residual base."""
    why = "a trainer has put a copy of it in the plugin's place"
    sent = {"pissa", "olora"} if reading.is_in_memory(request) else set()
    try:
        if beyond := set(_beyond_plain(_config_for_trainer(request))) - sent:
            raise _refusal(f"it uses {', '.join(sorted(beyond))}", why)
    except AdapterRefused as refusal:
        if settings.mode() != "partial":
            raise
        logger.warning("Adapter '%s' may be served in part: %s.", printable(request.lora_name), refusal.cause)


def _config_for_trainer(request: LoRARequest) -> object:
    try:
        config = reading.config_of(request)
        return config if isinstance(config, Mapping) else getattr(config, "__dict__", None)
    except AdapterRefused as refusal:
        cause = f"a trainer's loader has read it, and its config cannot be checked ({refusal.cause})"
        remedy = f"Give it a folder with {files.CONFIG}. For a plain LoRA, {settings.MODE}=partial also does."
        raise AdapterRefused(refusal.code, cause, remedy) from None


def check_landed(manager: LoRAModelManager, lora: LoRAModel, why: str) -> None:
    if dropped := strays(manager, lora):
        raise _refusal(f"it changes {list_names(dropped)}", why)


def _tables(leaves: set[str]) -> set[str]:
    return {table for table, names in (("embedding", INPUT_NAMES), ("head", OUTPUT_NAMES)) if leaves & names}


def _beyond_plain(raw: object) -> list[str]:
    if (method := str(values_of(raw).get("peft_type", "LORA")).upper()) != "LORA":
        return [list_names([method])]
    config = parse_config(raw, Findings())
    has_patterns = any(values_of(raw).get(field) for field in ("rank_pattern", "alpha_pattern"))
    uses = {
        "DoRA": config.dora,
        "lora_bias": config.lora_bias,
        config.residual_init: config.residual_init,
        "alora_invocation_tokens": config.invocation,
        "trainable_token_indices": config.token_indices,
        "rsLoRA": config.rslora and not symbols.READS_RSLORA.exists(),
        "rank_pattern or alpha_pattern": has_patterns and not symbols.READS_PATTERNS.exists(),
    }
    return [name for name, is_used in uses.items() if is_used]


def _refusal(what: str, why: str) -> AdapterRefused:
    cause = f"{what}, which vLLM's own loader does not apply, and that loader runs because {why}"
    return AdapterRefused(Code.UNSUPPORTED_METHOD, cause, f"{MERGE}.")
