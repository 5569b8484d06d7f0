"""Loads an adapter in a worker: our parser and target-module check in place of the engine's."""

import math
from dataclasses import replace
from typing import Any

from vllm_lora_compat import settings
from vllm_lora_compat.adapter.saved import Adapter
from vllm_lora_compat.engine import building, package, reading, state
from vllm_lora_compat.engine.package import Function, logger
from vllm_lora_compat.mappers.heads import is_in_head
from vllm_lora_compat.mappers.trainer_prefixes import PEFT_PREFIX, clean_key
from vllm_lora_compat.plan.description import ServedModel
from vllm_lora_compat.plan.planner import make_plan
from vllm_lora_compat.plan.room import fit_to_room
from vllm_lora_compat.refusal import AdapterRefused, Code, Findings, printable


def load_adapter(original: Function) -> Function:
    def load(worker_manager: Any, lora_request: Any) -> Any:
        made = state.state_of(worker_manager._adapter_manager)
        if made is None or _is_engines_own_format(worker_manager, lora_request):
            return original(worker_manager, lora_request)
        try:
            return _load(worker_manager, made, lora_request, original)
        except AdapterRefused as refusal:
            raise refusal.of(lora_request.lora_name) from None

    return load


def _is_engines_own_format(worker_manager: Any, request: Any) -> bool:
    """Formats that PEFT does not write, and that the user has asked the engine for by name."""
    is_shared = getattr(worker_manager.lora_config, "enable_moe_shared_loras", False)
    if is_own := bool(is_shared or getattr(request, "tensorizer_config_dict", None)):
        logger.warning("Adapter '%s' is left to vLLM's own loader, unchecked.", printable(request.lora_name))
    return is_own


def _load(worker_manager: Any, made: state.ModelState, request: Any, original: Function) -> Any:
    findings = Findings()
    adapter = reading.read_request(request, findings)
    plan = make_plan(adapter, _as_served_to(request, adapter, made.served), findings)
    fit_to_room(plan, made.served.description, made.room, findings)
    is_partial = settings.mode() == "partial" and (plan.changes or plan.elsewhere)
    if (refusal := findings.refusal()) and not is_partial:
        raise refusal
    summary = plan.summary(made.served.description)
    uses_base = adapter.uses_base or any(is_in_head(module.name) for module in adapter.modules)
    adapter.modules.clear()  # so that each saved tensor is freed once it has been converted
    lora = worker_manager._lora_model_cls(request.lora_int_id, 1, {})
    loaded = building.build(worker_manager._adapter_manager, made, plan, lora)
    loaded.stamp, loaded.is_partial = adapter.stamp, refusal is not None
    loaded.uses_base = uses_base
    _add_old_engine_parts(worker_manager, adapter, lora, request, original)
    worker_manager._adapter_manager._create_merged_loras_inplace(lora)  # its checks, before any request runs
    if package.find(".distributed:get_tensor_model_parallel_rank")() == 0:
        name = printable(request.lora_name)
        notes = "".join(f"; {note}" for note in findings.notes)
        logger.info("Adapter '%s' applies %s%s.", name, summary, notes)
        for warning in (*findings.left_out(), *findings.warnings):
            logger.warning("Adapter '%s': %s", name, warning)
    return lora


def _as_served_to(request: Any, adapter: Adapter, served: ServedModel) -> ServedModel:
    """An old engine falls back on its own tokenizer if a newer transformers saved the adapter's."""
    has_others = served.reads_adapter_tokenizer and adapter.added_tokens
    if not has_others or adapter.added_tokens.items() <= (served.tokens() or {}).items():
        return served
    try:
        own = package.find(".transformers_utils.tokenizer:get_lora_tokenizer")(
            request, trust_remote_code=False
        )
    except Exception:  # the earliest releases let transformers' errors through
        own = None
    return replace(served, reads_adapter_tokenizer=own is not None)


def _add_old_engine_parts(
    worker_manager: Any, adapter: Adapter, lora: Any, request: Any, original: Function
) -> None:
    """Long-context scaling and `new_embeddings`, which old releases serve with layers of their own."""
    if adapter.config.context_length and hasattr(lora, "scaling_factor"):
        longest = worker_manager.max_position_embeddings or adapter.config.context_length
        lora.scaling_factor = float(math.ceil(adapter.config.context_length / longest))
    if not adapter.has_engine_tables:
        return
    remedy = "Save the resized tables in the adapter itself, with save_embedding_layers=True."
    try:
        theirs = original(worker_manager, request).loras
    except Exception as error:
        cause = f"vLLM cannot load its new_embeddings file ({printable(error.__cause__ or error)})"
        raise AdapterRefused(Code.SIDE_FILE, cause, remedy) from None
    tables = {name: weights for name, weights in theirs.items() if weights.embeddings_tensor is not None}
    if not tables or not tables.keys() <= worker_manager._adapter_manager.modules.keys():
        raise AdapterRefused(Code.SIDE_FILE, "vLLM would not apply its new_embeddings file", remedy)
    lora.loras.update(tables)


def parse_name(original: Function) -> Function:
    def parse(name: str, *args: Any, **kwargs: Any) -> Any:
        cleaned, removed = clean_key(name)
        plain = cleaned.replace(".default.", ".").removesuffix(".default")
        return original(PEFT_PREFIX + plain if removed or plain != cleaned else name, *args, **kwargs)

    return parse
