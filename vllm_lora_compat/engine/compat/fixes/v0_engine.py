"""Admission on the first engine generation, where one object takes requests and drives the workers."""

from __future__ import annotations

import inspect
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm_lora_compat.engine.compat import folder_symbols, symbols
from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.engine.core import cache_keys, requests
from vllm_lora_compat.engine.core.workers import Workers
from vllm_lora_compat.engine.frontend import metrics
from vllm_lora_compat.engine.frontend.folder import weights_only
from vllm_lora_compat.engine.frontend.folder.profile import BASE, Profile
from vllm_lora_compat.engine.messages import REFUSED, Verdict
from vllm_lora_compat.engine.process import this_process
from vllm_lora_compat.refusal import AdapterRefused

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRARequest, V0Engine


def add_processed_request(original: Function) -> Function:
    signature = inspect.signature(original)

    def add(engine: V0Engine, *args: object, **kwargs: object) -> object:
        if not engine.lora_config:
            return original(engine, *args, **kwargs)
        call = signature.bind(engine, *args, **kwargs)
        request, inputs = call.arguments["lora_request"], call.arguments["processed_inputs"]
        verdict, profile = _admit(engine, request) if request else (None, BASE)
        prompt = inputs.get("decoder", inputs).get("prompt_token_ids")
        requests.check_tokens(prompt, call.arguments["params"], engine.lora_config, verdict)
        weights_only.check_prompt(profile, prompt, _media_in(inputs))
        call.arguments["params"] = weights_only.with_ends(call.arguments["params"], profile)
        if verdict and verdict.answers_with_digit:
            params = call.arguments["params"] = call.arguments["params"].clone()
            if not symbols.V0_FORKS.exists():
                params.n = params.best_of = 1  # 0.5.4 forks inside its sampler
            requests.answer_with_digit(params)
        result = original(*call.args, **call.kwargs)
        if verdict and verdict.salt and engine.cache_config.enable_prefix_caching:
            cache_keys.salt_sequences(engine, call.arguments["request_id"], verdict.salt)
        return result

    return add


def add_lora(original: Function) -> Function:
    def add(engine: V0Engine, lora_request: LoRARequest) -> object:
        if engine.lora_config:
            _admit(engine, lora_request)
        return original(engine, lora_request)

    return add


def remove_lora(original: Function) -> Function:
    def remove(engine: V0Engine, lora_id: int) -> object:
        if engine.lora_config:
            _workers_of(engine).before_removing(lora_id)
        return original(engine, lora_id)

    return remove


def _admit(engine: V0Engine, request: LoRARequest) -> tuple[Verdict, Profile]:
    workers, started = _workers_of(engine), time.monotonic()
    profiles = weights_only.store_for(folder_symbols.V0_MODEL_CONFIG.of(engine))
    try:
        profile = profiles.find(request, not workers.verdicts.settled(request)) if profiles else BASE
        verdict = workers.admit(request)
    except AdapterRefused as refusal:
        metrics.count_load(REFUSED, refusal.code.value, time.monotonic() - started)
        raise
    metrics.count_load(verdict.outcome, "", time.monotonic() - started, workers.verdicts.ledger.cached_bytes)
    if profiles and verdict.outcome:
        profiles.keep_only(workers.verdicts.ids())
    return verdict, profiles.keep(request, profile, bool(verdict.outcome)) if profiles else BASE


def _media_in(inputs: Any) -> list[str]:
    """Before the processor has run, or after it."""
    parts = (inputs, inputs.get("encoder") or {}, inputs.get("decoder") or {})
    return [
        kind for part in parts for kind in part.get("mm_placeholders") or part.get("multi_modal_data") or ()
    ]


def _workers_of(engine: V0Engine) -> Workers:
    executor: Any = engine.model_executor  # of a different class in most of these releases

    def broadcast(method: str, *args: object) -> list[object]:
        # While requests run, the other workers sit in a loop that takes no calls. The driver speaks for them.
        if getattr(executor, "parallel_worker_tasks", None) is None:
            if hasattr(executor, "collective_rpc"):
                return list(executor.collective_rpc(method, args=args))
            if hasattr(executor, "_run_workers"):
                return list(executor._run_workers(method, *args))
        return [getattr(executor.driver_worker, method)(*args)]

    slots = engine.lora_config.max_loras
    return Workers(this_process.verdicts_of(engine), broadcast, lambda: _running(engine), slots)


def _running(engine: V0Engine) -> Iterator[LoRARequest]:
    for scheduler in engine.scheduler:
        for queue in (scheduler.running, scheduler.swapped, scheduler.waiting):
            yield from (group.lora_request for group in queue)
