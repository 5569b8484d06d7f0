"""Admission in the core of the current engine generation, which may be a process of its own."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, cast

from vllm_lora_compat.engine.admission import cache_salts, requests, workers
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import Function, logger
from vllm_lora_compat.engine.patching.journal import Changes
from vllm_lora_compat.engine.shared.messages import ADMIT, Admitted, Refusal, Verdict
from vllm_lora_compat.engine.shared.process import this_process
from vllm_lora_compat.refusal import AdapterRefused

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import EngineCore, LoRARequest, Request


def add_core_method(changes: Changes) -> None:
    changes.set(symbols.CORE.get(), ADMIT, _admit_over_the_wire)


def _admit_over_the_wire(core: EngineCore, fields: object) -> dict[str, object]:
    import msgspec  # the engine brings it

    request = msgspec.convert(fields, symbols.REQUEST.get()) if isinstance(fields, list) else fields
    return admit(core, cast("LoRARequest", request)).to_wire()


def admit(core: EngineCore, request: LoRARequest) -> Admitted:
    verdicts = this_process.verdicts_of(core)
    try:
        verdict = _admit_in_core(core, request)
    except AdapterRefused as refusal:
        return Admitted(verdicts.ids(), refusal=Refusal.of(refusal))
    return Admitted(verdicts.ids(), verdict)


def _admit_in_core(core: EngineCore, request: LoRARequest) -> Verdict:
    def broadcast(method: str, *args: object) -> list[object]:
        # On 0.9 a thread reads the replies to the steps in flight, and could take ours for one.
        if reader := symbols.REPLY_READER.of(core.model_executor):
            reader.submit(int).result()
        return list(core.model_executor.collective_rpc(method, args=args))

    running = (other.lora_request for other in symbols.UNFINISHED.of(core.scheduler).values())
    return workers.admit(this_process.verdicts_of(core), request, broadcast, running)


def add_request(original: Function) -> Function:
    """The front end checks an adapter once. By now it may have been evicted, and its files may be gone."""

    def add(core: EngineCore, request: Request, *args: object, **kwargs: object) -> object:
        adapter = request.lora_request
        if not (adapter and symbols.WHOLE_CONFIG.of(core.model_executor).lora_config):
            return original(core, request, *args, **kwargs)
        try:
            verdict = this_process.verdicts_of(core).get(adapter) or _admit_in_core(core, adapter)
        except AdapterRefused as refusal:
            if not symbols.OUTPUT_QUEUE.name_on(core):
                raise  # in the caller's own process
            logger.error("Request %s failed: %s", request.request_id, refusal)
            original(core, request, *args, **kwargs)  # which keeps the image caches of both sides in step
            _fail(core, request)
            return None
        if verdict.answers_with_digit and request.sampling_params:
            requests.answer_with_digit(request.sampling_params)
        if verdict.changes_encoders:
            cache_salts.keep_encodings_apart(request)
        if verdict.salt:
            cache_salts.salt_request(core, request, verdict.salt)
        return original(core, request, *args, **kwargs)

    return add


def _fail(core: EngineCore, request: Request) -> None:
    core.abort_requests([request.request_id])
    reasons = symbols.FINISH_REASON.get()
    reason = getattr(reasons, "ERROR", reasons.ABORT)
    output = symbols.CORE_OUTPUT.get()(request.request_id, [], finish_reason=reason)
    outputs = symbols.CORE_OUTPUTS.get()(outputs=[output])
    symbols.OUTPUT_QUEUE.of(core).put_nowait(
        (request.client_index, outputs) if symbols.CLIENT_INDEX.name_on(request) else outputs
    )


def remove_lora(original: Function) -> Function:
    def remove(core: EngineCore, lora_id: int) -> object:
        this_process.verdicts_of(core).forget(lora_id)
        return original(core, lora_id)

    return remove


def collective_rpc(original: Function) -> Function:
    """Any call to the workers may have replaced weights. Admitting an unchanged adapter again is cheap."""

    def call(*args: object, **kwargs: object) -> object:
        try:
            return original(*args, **kwargs)
        finally:
            this_process.forget_verdicts()

    async def call_async(*args: object, **kwargs: object) -> object:
        try:
            return await original(*args, **kwargs)
        finally:
            this_process.forget_verdicts()

    return call_async if inspect.iscoroutinefunction(original) else call
