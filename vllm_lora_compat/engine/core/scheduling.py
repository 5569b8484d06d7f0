"""Admission in the core of the current engine generation, which may be a process of its own."""

from __future__ import annotations

import functools
import inspect
from typing import TYPE_CHECKING, cast

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import Function, logger
from vllm_lora_compat.engine.compat.patching.journal import Changes
from vllm_lora_compat.engine.core import cache_keys, prompts, requests
from vllm_lora_compat.engine.core.workers import Workers
from vllm_lora_compat.engine.messages import ADMIT, CANCEL, RELEASE, Admitted, Refusal
from vllm_lora_compat.engine.process import this_process
from vllm_lora_compat.refusal import AdapterRefused, Code

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import EngineCore, LoRARequest, Request


def add_core_methods(changes: Changes) -> None:
    for name, method in ((ADMIT, _admit_over_the_wire), (CANCEL, _cancel), (RELEASE, _release)):
        changes.set(symbols.CORE.get(), name, method)


def _admit_over_the_wire(core: EngineCore, fields: object, ticket: str = "") -> dict[str, object]:
    import msgspec  # the engine brings it

    request = msgspec.convert(fields, symbols.REQUEST.get()) if isinstance(fields, list) else fields
    return admit(core, cast("LoRARequest", request), ticket).to_wire()


def _cancel(core: EngineCore, ticket: str) -> None:
    workers_of(core).settle(ticket)


def _release(core: EngineCore, lora_id: int) -> None:
    """Its memory is taken back at the next load, so a request that is on its way still finds it."""
    this_process.verdicts_of(core).ledger.released.add(lora_id)


def admit(core: EngineCore, request: LoRARequest, ticket: str = "") -> Admitted:
    """With a ticket, it does not wait for the workers."""
    workers = workers_of(core)
    verdicts, ledger = workers.verdicts, workers.verdicts.ledger
    try:
        verdict = workers.poll(request, ticket) if ticket else workers.admit(request)
    except AdapterRefused as refusal:
        return Admitted(verdicts.ids(), refusal=Refusal.of(refusal), cached_bytes=ledger.cached_bytes)
    if verdict is None:
        return Admitted(is_pending=True)
    return Admitted(verdicts.ids(), verdict, cached_bytes=ledger.cached_bytes)


def workers_of(core: EngineCore) -> Workers:
    executor = core.model_executor

    def broadcast(method: str, *args: object) -> list[object]:
        # On 0.9 a thread reads the replies to the steps in flight, and could take ours for one.
        if reader := symbols.REPLY_READER.of(executor):
            reader.submit(int).result()
        return list(executor.collective_rpc(method, args=args))

    def unfinished() -> list[LoRARequest | None]:
        by_arrival = unfinished_in(core)
        line = sorted(
            by_arrival, key=lambda each: (not each.num_computed_tokens, getattr(each, "priority", 0))
        )
        return [each.lora_request for each in line]

    slots = symbols.WHOLE_CONFIG.of(executor).lora_config.max_loras
    is_asleep = "weights" in symbols.SLEEPING_PARTS.of(executor, ())
    salt_again = functools.partial(cache_keys.salt_waiting, core)
    return Workers(this_process.verdicts_of(core), broadcast, unfinished, slots, True, is_asleep, salt_again)


def unfinished_in(core: EngineCore) -> list[Request]:
    """The scheduler also keeps finished ones, while a connector sends their blocks."""
    return [each for each in symbols.UNFINISHED.of(core.scheduler).values() if not each.is_finished()]


def _serves_adapters(core: EngineCore) -> bool:
    return bool(symbols.WHOLE_CONFIG.of(core.model_executor).lora_config)


def add_request(original: Function) -> Function:
    """The front end checks an adapter once. By now it may have been evicted, and its files may be gone."""

    def add(core: EngineCore, request: Request, *args: object, **kwargs: object) -> object:
        if not (request.lora_request and _serves_adapters(core)):
            return original(core, request, *args, **kwargs)
        verdicts = this_process.verdicts_of(core)
        adapter = request.lora_request = verdicts.ledger.arrived(request.lora_request)
        try:
            verdict = verdicts.get(adapter) or workers_of(core).admit(adapter)
            longest = symbols.WHOLE_CONFIG.of(core.model_executor).model_config.max_model_len
            if objection := prompts.objection(request, verdict, longest):  # the front end usually has
                raise AdapterRefused(Code.UNSUPPORTED_METHOD, "it cannot take this request", objection)
            if verdict.salt:
                cache_keys.empty_once(core, request, verdict.salt)
        except AdapterRefused as refusal:
            if not symbols.OUTPUT_QUEUE.name_on(core):
                raise  # in the caller's own process
            logger.error("Request %s failed: %s", request.request_id, refusal)
            original(core, request, *args, **kwargs)  # which keeps the image caches of both sides in step
            for client, outputs in failed(core, [request]).items():
                has_clients = symbols.CLIENT_INDEX.name_on(request)
                symbols.OUTPUT_QUEUE.of(core).put_nowait((client, outputs) if has_clients else outputs)
            return None
        prompts.apply(request, verdict)
        if verdict.answers_with_digit and request.sampling_params:
            requests.answer_with_digit(request.sampling_params)
        if verdict.changes_encoders:
            cache_keys.keep_encodings_apart(request)
        if verdict.salt:
            cache_keys.salt_request(core, request, verdict.salt)
        return original(core, request, *args, **kwargs)

    return add


def failed(core: EngineCore, lost: list[Request]) -> dict[int, object]:
    """Ends these requests, and returns the outputs that tell each client."""
    core.abort_requests([request.request_id for request in lost])
    reasons = symbols.FINISH_REASON.get()
    reason = getattr(reasons, "ERROR", reasons.ABORT)
    by_client: dict[int, list[object]] = {}
    for request in lost:
        output = symbols.CORE_OUTPUT.get()(request.request_id, [], finish_reason=reason)
        by_client.setdefault(symbols.CLIENT_INDEX.of(request, 0), []).append(output)
    return {client: symbols.CORE_OUTPUTS.get()(outputs=outputs) for client, outputs in by_client.items()}


def add_lora(original: Function) -> Function:
    def add(core: EngineCore, lora_request: LoRARequest) -> object:
        return original(core, this_process.verdicts_of(core).ledger.arrived(lora_request))

    return add


def remove_lora(original: Function) -> Function:
    def remove(core: EngineCore, lora_id: int) -> object:
        if _serves_adapters(core):
            workers_of(core).before_removing(lora_id)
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
