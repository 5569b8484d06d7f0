"""Admission on the current engine generation, where a front end talks to a core in another process."""

from dataclasses import asdict
from typing import Any

from vllm_lora_compat.engine import admission, package, requests
from vllm_lora_compat.engine.admission import Verdict, verdicts_of
from vllm_lora_compat.engine.package import Function, argument_reader, logger
from vllm_lora_compat.refusal import AdapterRefused

ADMIT = "lora_compat_admit"  # the method that the core gains


def admit(core: Any, request: Any) -> dict[str, Any]:
    """Answers in plain data: an error would reach the front end as text alone."""
    if isinstance(request, list):  # as it came over the wire
        request = package.find("msgspec:convert")(request, package.find(".lora.request:LoRARequest"))
    try:
        return asdict(_admit_in_core(core, request))
    except AdapterRefused as refusal:
        return {"refusal": [refusal.code.value, refusal.cause, refusal.remedy]}


def _admit_in_core(core: Any, request: Any) -> Verdict:
    def broadcast(method: str, *args: Any) -> list[Any]:
        return list(core.model_executor.collective_rpc(method, args=args))

    running = (other.lora_request for other in core.scheduler.requests.values())
    return admission.admit(verdicts_of(core), request, broadcast, running)


def core_add_request(original: Function) -> Function:
    """The front end checks an adapter once. By now it may have been evicted, and its files may be gone."""

    def add(core: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        adapter = request.lora_request
        if adapter and core.vllm_config.lora_config and verdicts_of(core).get(adapter) is None:
            try:
                _admit_in_core(core, adapter)
            except AdapterRefused as refusal:
                if not hasattr(core, "_send_error_outputs_to_client"):
                    raise  # in the caller's own process
                logger.error("Request %s failed: %s", request.request_id, refusal)
                return core._send_error_outputs_to_client([request.request_id], request.client_index)
        return original(core, request, *args, **kwargs)

    return add


def core_remove_lora(original: Function) -> Function:
    def remove(core: Any, lora_id: int) -> Any:
        verdicts_of(core).forget(lora_id)
        return original(core, lora_id)

    return remove


def admitting(original: Function) -> Function:
    read_request = argument_reader(original, "lora_request")

    def add(*args: Any, **kwargs: Any) -> Any:
        front, request = args[0], read_request(args, kwargs)
        if request and front.vllm_config.lora_config:
            if core := getattr(front.engine_core, "engine_core", None):  # in this process
                _record(front, request, admit(core, request), (*args, *kwargs.values()))
            elif not _verdicts(front).is_settled(request):
                _record(
                    front, request, front.engine_core.call_utility(ADMIT, request), (*args, *kwargs.values())
                )
        return original(*args, **kwargs)

    return add


def admitting_async(original: Function) -> Function:
    read_request = argument_reader(original, "lora_request")

    async def add(*args: Any, **kwargs: Any) -> Any:
        front, request = args[0], read_request(args, kwargs)
        if request and front.vllm_config.lora_config and not _verdicts(front).is_settled(request):
            reply = await front.engine_core.call_utility_async(ADMIT, request)
            _record(front, request, reply, (*args, *kwargs.values()))
        return await original(*args, **kwargs)

    return add


def remove_lora(original: Function) -> Function:
    def remove(front: Any, lora_id: int) -> Any:
        _verdicts(front).forget(lora_id)
        return original(front, lora_id)

    return remove


def process_inputs(original: Function) -> Function:
    def process(processor: Any, *args: Any, **kwargs: Any) -> Any:
        request = original(processor, *args, **kwargs)
        if not processor.lora_config:
            return request
        verdict = verdicts_of(processor).get(request.lora_request) if request.lora_request else None
        try:
            requests.check_prompt(request.prompt_token_ids, processor.lora_config, verdict)
        except Exception:
            _forget_images(processor, (*args, *kwargs.values()))
            raise
        if verdict and verdict.answers_with_digit and request.sampling_params:
            requests.answer_with_digit(request.sampling_params)
        return request

    return process


def _verdicts(front: Any) -> admission.Verdicts:
    return verdicts_of(front.input_processor)


def _record(front: Any, request: Any, reply: dict[str, Any], arguments: tuple[Any, ...]) -> None:
    if "refusal" in reply:
        _forget_images(front.input_processor, arguments)
        raise requests.as_client_error(AdapterRefused(*reply["refusal"]).of(request.lora_name))
    _verdicts(front).record(request, Verdict(**reply))


def _forget_images(processor: Any, arguments: tuple[Any, ...]) -> None:
    """The front end has noted this request's images as sent, and would leave them out of the next."""
    forget = getattr(getattr(processor, "renderer", None), "queue_mm_cache_invalidations", None)
    for prompt in (argument for argument in arguments if isinstance(argument, dict)):
        if forget and prompt.get("type") == "multimodal":
            forget([image for images in prompt["mm_hashes"].values() for image in images])
