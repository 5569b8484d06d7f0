"""Admission in the core of the current engine generation, which may be a process of its own."""

from dataclasses import asdict
from typing import Any

from vllm_lora_compat.engine import admission, caches, package, requests
from vllm_lora_compat.engine.admission import Verdict, verdicts_of
from vllm_lora_compat.engine.package import Function, logger
from vllm_lora_compat.refusal import AdapterRefused

ADMIT = "lora_compat_admit"  # the method that the core gains


def admit(core: Any, request: Any) -> dict[str, Any]:
    """Answers in plain data: an error would reach the front end as text alone."""
    if isinstance(request, list):  # as it came over the wire
        request = package.find("msgspec:convert")(request, package.find(".lora.request:LoRARequest"))
    try:
        reply = asdict(_admit_in_core(core, request))
    except AdapterRefused as refusal:
        reply = {"refusal": [refusal.code.value, refusal.cause, refusal.remedy]}
    return reply | {"held": verdicts_of(core).ids()}  # the front end asks again about any other


def _admit_in_core(core: Any, request: Any) -> Verdict:
    def broadcast(method: str, *args: Any) -> list[Any]:
        # On 0.9 a thread reads the replies to the steps in flight, and could take ours for one.
        if reader := getattr(core.model_executor, "io_thread_pool", None):
            reader.submit(int).result()
        return list(core.model_executor.collective_rpc(method, args=args))

    running = (other.lora_request for other in core.scheduler.requests.values())
    return admission.admit(verdicts_of(core), request, broadcast, running)


def core_add_request(original: Function) -> Function:
    """The front end checks an adapter once. By now it may have been evicted, and its files may be gone."""

    def add(core: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        adapter = request.lora_request
        if not (adapter and package.config_of(core.model_executor).lora_config):
            return original(core, request, *args, **kwargs)
        try:
            verdict = verdicts_of(core).get(adapter) or _admit_in_core(core, adapter)
        except AdapterRefused as refusal:
            if not hasattr(core, "output_queue"):
                raise  # in the caller's own process
            logger.error("Request %s failed: %s", request.request_id, refusal)
            original(core, request, *args, **kwargs)  # which keeps the image caches of both sides in step
            return _fail(core, request)
        if verdict.answers_with_digit and request.sampling_params:
            requests.answer_with_digit(request.sampling_params)
        if verdict.salt:
            caches.salt_request(core, request, verdict.salt)
        return original(core, request, *args, **kwargs)

    return add


def _fail(core: Any, request: Any) -> None:
    core.abort_requests([request.request_id])
    reasons = package.find(".v1.engine:FinishReason")
    reason = getattr(reasons, "ERROR", reasons.ABORT)
    output = package.find(".v1.engine:EngineCoreOutput")(request.request_id, [], finish_reason=reason)
    outputs = package.find(".v1.engine:EngineCoreOutputs")(outputs=[output])
    core.output_queue.put_nowait(
        (request.client_index, outputs) if hasattr(request, "client_index") else outputs
    )


def core_remove_lora(original: Function) -> Function:
    def remove(core: Any, lora_id: int) -> Any:
        verdicts_of(core).forget(lora_id)
        return original(core, lora_id)

    return remove
