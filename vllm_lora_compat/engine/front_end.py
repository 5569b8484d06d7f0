"""Admission in the front end of the current engine generation, where a refusal can reach the caller."""

import inspect
from typing import Any

from vllm_lora_compat.engine import metrics, requests
from vllm_lora_compat.engine.admission import Verdict, Verdicts, verdicts_of
from vllm_lora_compat.engine.admission_v1 import ADMIT, admit
from vllm_lora_compat.engine.deployment import deployment_of
from vllm_lora_compat.engine.package import Function
from vllm_lora_compat.refusal import AdapterRefused


def admitting(original: Function) -> Function:
    signature = inspect.signature(original)

    def add(front: Any, *args: Any, **kwargs: Any) -> Any:
        if not _processor(front).lora_config:
            return original(front, *args, **kwargs)
        call = _Call(front, signature.bind(front, *args, **kwargs))
        if call.adapter and (core := getattr(front.engine_core, "engine_core", None)):  # in this process
            call.record(admit(core, call.adapter))
        elif call.is_unsettled():
            client = front.engine_core
            call.record((getattr(client, "call_utility", None) or client._call_utility)(ADMIT, call.adapter))
        return call.proceed(original)

    return add


def admitting_async(original: Function) -> Function:
    signature = inspect.signature(original)

    async def add(front: Any, *args: Any, **kwargs: Any) -> Any:
        if not _processor(front).lora_config:
            return await original(front, *args, **kwargs)
        call = _Call(front, signature.bind(front, *args, **kwargs))
        if call.is_unsettled():
            client = front.engine_core
            ask = getattr(client, "call_utility_async", None) or client._call_utility_async
            call.record(await ask(ADMIT, call.adapter))
        return await call.proceed(original)

    return add


def remove_lora(original: Function) -> Function:
    def remove(front: Any, lora_id: int) -> Any:
        if _processor(front).lora_config:
            _verdicts(_processor(front).lora_config).forget(lora_id)
        return original(front, lora_id)

    return remove


def process_inputs(original: Function) -> Function:
    def process(processor: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(processor, *args, **kwargs)
        if processor.lora_config:
            _hold_to_verdict(processor, result[-1] if isinstance(result, tuple) else result)
        return result

    return process


class _Call:
    """One call to `add_request` or `add_lora`."""

    def __init__(self, front: Any, bound: inspect.BoundArguments) -> None:
        self.bound, self.prompt = bound, bound.arguments.get("prompt")
        self.processor = _processor(front)
        self.verdicts = _verdicts(_processor(front).lora_config)
        self.adapter: Any = bound.arguments.get("lora_request") or getattr(self.prompt, "lora_request", None)

    def is_unsettled(self) -> bool:
        return bool(self.adapter) and not self.verdicts.is_settled(self.adapter)

    def record(self, reply: dict[str, Any]) -> None:
        self.verdicts.keep_only(set(reply.pop("held")))
        if "refusal" in reply:
            metrics.count_load(metrics.REFUSED, reply["refusal"][0])
            _forget_images(self.processor, self.prompt)
            raise requests.as_client_error(AdapterRefused(*reply["refusal"]).of(self.adapter.lora_name))
        self.verdicts.record(self.adapter, verdict := Verdict(**reply))
        metrics.count_load(verdict.outcome)

    def proceed(self, original: Function) -> Any:
        if hasattr(self.prompt, "sampling_params"):  # processed before its adapter was admitted
            _hold_to_verdict(self.processor, self.prompt)
        verdict, params = self.adapter and self.verdicts.get(self.adapter), self.bound.arguments.get("params")
        if verdict and verdict.answers_with_digit and params:  # some releases fork `n` from these
            self.bound.arguments["params"] = params = params.clone()
            requests.answer_with_digit(params)
        return original(*self.bound.args, **self.bound.kwargs)


def _processor(front: Any) -> Any:
    return getattr(front, "input_processor", None) or front.processor


def _verdicts(lora_config: Any) -> Verdicts:
    return verdicts_of(deployment_of(lora_config))


def _hold_to_verdict(processor: Any, request: Any) -> None:
    verdict = request.lora_request and _verdicts(processor.lora_config).get(request.lora_request)
    if request.lora_request and not verdict:
        return  # `add_request` will come back to it
    try:
        requests.check_prompt(request.prompt_token_ids, processor.lora_config, verdict)
    except Exception:
        _forget_images(processor, request)
        raise
    if verdict and verdict.answers_with_digit and request.sampling_params:
        requests.answer_with_digit(request.sampling_params)


def _forget_images(processor: Any, prompt: Any) -> None:
    """The front end has noted this request's images as sent, and would leave them out of the next."""
    if isinstance(prompt, dict) and prompt.get("type") == "multimodal":
        images = [image for images in prompt["mm_hashes"].values() for image in images]
    else:
        features = getattr(prompt, "mm_features", None) or ()
        images = [getattr(feature, "mm_hash", None) or feature.identifier for feature in features]
    renderer = getattr(processor, "renderer", None)
    if images and hasattr(renderer, "queue_mm_cache_invalidations"):
        processor.renderer.queue_mm_cache_invalidations(images)
    elif images:
        owner = renderer if hasattr(renderer, "clear_mm_cache") else processor
        (getattr(owner, "clear_mm_cache", None) or processor.clear_cache)()
