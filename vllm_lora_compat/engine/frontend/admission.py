"""Admission in the front end of the current engine generation, where a refusal can reach the caller."""

from __future__ import annotations

import asyncio
import functools
import inspect
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.engine.core import prompts, requests, scheduling
from vllm_lora_compat.engine.deployment import deployment_of
from vllm_lora_compat.engine.frontend import aborts, metrics, polling
from vllm_lora_compat.engine.frontend.folder import answers, rendering, weights_only
from vllm_lora_compat.engine.frontend.folder.profile import ANY, BASE, current, using
from vllm_lora_compat.engine.frontend.folder.profiles import profiles_of
from vllm_lora_compat.engine.messages import ADMIT, REFUSED, Admitted, Refusal, Verdict
from vllm_lora_compat.engine.process import last_refusal, this_process
from vllm_lora_compat.engine.verdicts import Verdicts
from vllm_lora_compat.refusal import AdapterRefused

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import EngineCoreRequest, FrontEnd, InputProcessor, LoRARequest


def admitting(original: Function) -> Function:
    signature = inspect.signature(original)

    def add(front: FrontEnd, *args: object, **kwargs: object) -> object:
        if not _processor(front).lora_config:
            return original(front, *args, **kwargs)
        call, client = _Call(front, signature.bind(front, *args, **kwargs)), front.engine_core
        with call.refusing():
            call.profile = call.profiles.find(call.adapter, call.is_unsettled()) if call.profiles else BASE
        if call.adapter and (in_this_process := symbols.LOCAL_CORE.of(client)):
            call.take(call.record(scheduling.admit(in_this_process, call.adapter)))
        elif call.is_unsettled():
            call.take(call.record(Admitted.from_wire(symbols.CALL_CORE.of(client)(ADMIT, call.adapter))))
        with call.as_its_folder_says():
            return call.proceed(original)

    return add


def admitting_async(original: Function) -> Function:
    signature = inspect.signature(original)

    async def add(front: FrontEnd, *args: object, **kwargs: object) -> object:
        if not _processor(front).lora_config:
            return await original(front, *args, **kwargs)
        call = _Call(front, signature.bind(front, *args, **kwargs))
        with aborts.watching(front, call.abortable_id()) as aborted:
            with call.refusing():
                if call.profiles:
                    call.profile = await call.profiles.find_async(call.adapter, call.is_unsettled())
            if call.is_unsettled():
                await _settle(front.engine_core, call, aborted)
        if aborted.done():
            with using(call.profile):
                proceed = functools.partial(call.proceed, original)
                forget = functools.partial(_forget_images, call.processor)
                return await aborts.end(front, call.bound.arguments["request_id"], proceed, forget)
        with call.as_its_folder_says():
            return await call.proceed(original)

    return add


async def _settle(client: object, call: _Call, aborted: asyncio.Future[None]) -> None:
    assert call.adapter is not None
    try:
        reply = await aborts.unless(aborted, _ask(client, call.adapter, call.record))
    except asyncio.CancelledError:
        call.verdicts.forget(call.adapter.lora_int_id)  # the load may have succeeded all the same
        raise
    if reply:
        call.take(reply)
    else:
        call.verdicts.forget(call.adapter.lora_int_id)


async def _ask(client: object, adapter: LoRARequest, record: polling.Record) -> Admitted:
    if "background-loads" in this_process.journal.patches():
        return await polling.admit(client, adapter, record)
    return record(Admitted.from_wire(await symbols.CALL_CORE_ASYNC.of(client)(ADMIT, adapter)))


def remove_lora(original: Function) -> Function:
    def remove(front: FrontEnd, lora_id: int) -> object:
        if _processor(front).lora_config:
            _verdicts(_processor(front)).forget(lora_id)
        return original(front, lora_id)

    return remove


def process_inputs(original: Function) -> Function:
    def process(processor: InputProcessor, *args: object, **kwargs: object) -> object:
        result = original(processor, *args, **kwargs)
        if processor.lora_config:
            _hold_to_verdict(processor, result[-1] if isinstance(result, tuple) else result)
        return result

    return process


class _Call:
    """One call to `add_request` or `add_lora`."""

    def __init__(self, front: FrontEnd, bound: inspect.BoundArguments) -> None:
        self.bound, self.processor = bound, _processor(front)
        self.prompt: Any = bound.arguments.get("prompt")  # text, tokens, a dictionary or a processed request
        self.verdicts = _verdicts(self.processor)
        given = bound.arguments.get("lora_request")
        self.adapter: LoRARequest | None = given or getattr(self.prompt, "lora_request", None)
        self.verdict: Verdict | None = None
        self.applies_folders = profiles_of(self.processor) is not None
        self.profiles = profiles_of(self.processor) or weights_only.store_for(self.processor.model_config)
        self.profile = BASE
        self.started = time.monotonic()

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """For what the front end finds itself, before any worker is asked."""
        try:
            yield
        except AdapterRefused as refusal:
            metrics.count_load(REFUSED, refusal.code.value, time.monotonic() - self.started)
            self.take(Admitted(refusal=Refusal.of(refusal)))

    def abortable_id(self) -> str | None:
        """A streamed prompt is added later, by a task of its own."""
        return None if isinstance(self.prompt, AsyncIterator) else self.bound.arguments.get("request_id")

    def is_unsettled(self) -> bool:
        return self.adapter is not None and not self.verdicts.settled(self.adapter)

    def record(self, reply: Admitted) -> Admitted:
        """Once for each load, however many calls wait for it."""
        assert self.adapter is not None
        self.verdicts.keep_only(set(reply.held))
        if not reply.refusal:
            self.verdicts.record(self.adapter, reply.verdict)
        outcome, code = (REFUSED, reply.refusal.code) if reply.refusal else (reply.verdict.outcome, "")
        metrics.count_load(outcome, code, time.monotonic() - self.started, reply.cached_bytes)
        return reply

    def take(self, reply: Admitted) -> None:
        assert self.adapter is not None
        self.verdict = reply.verdict
        if reply.refusal:
            _forget_images(self.processor, self.prompt)
            last_refusal.set(str(refusal := reply.refusal.error(self.adapter.lora_name)))
            raise requests.as_client_error(refusal) from None
        if self.profiles and reply.verdict.outcome:
            self.profiles.keep_only(reply.held)

    def as_its_folder_says(self) -> AbstractContextManager[None]:
        if self.profiles and self.adapter:
            is_new = bool(self.verdict and self.verdict.outcome)
            self.profile = self.profiles.keep(self.adapter, self.profile, is_new)
        return using(self.profile)

    def proceed(self, original: Function) -> Any:
        if self.adapter and self.verdict and not self.verdicts.get(self.adapter):
            self.verdicts.record(self.adapter, self.verdict)  # another answer came in meanwhile
        try:
            self.profile.require(ANY)
            rendering.check_rendered_as(self.profile, self.prompt)
        except Exception:
            _forget_images(self.processor, self.prompt)
            raise
        if hasattr(self.prompt, "sampling_params"):  # processed before its adapter was admitted
            _hold_to_verdict(self.processor, self.prompt)
        verdict = self.verdicts.get(self.adapter) if self.adapter else None
        if isinstance(self.prompt, dict) and not self.applies_folders:
            self.profile.require(*self.prompt.get("multi_modal_data") or ())
        if params := self.bound.arguments.get("params"):
            complete = answers.with_defaults if self.applies_folders else weights_only.with_ends
            self.bound.arguments["params"] = params = complete(params, self.profile)
        if verdict and verdict.answers_with_digit and params:  # some releases fork `n` from these
            self.bound.arguments["params"] = params = params.clone()
            requests.answer_with_digit(params)
        return original(*self.bound.args, **self.bound.kwargs)


def _processor(front: FrontEnd) -> InputProcessor:
    processor: InputProcessor = symbols.SYNC_PROCESSOR.of(front)  # both kinds call it the same
    return processor


def _verdicts(processor: InputProcessor) -> Verdicts:
    """By deployment, as some releases give one front end several processors."""
    assert processor.lora_config is not None
    return this_process.verdicts_of(deployment_of(processor.lora_config))


def _hold_to_verdict(processor: InputProcessor, request: EngineCoreRequest) -> None:
    assert processor.lora_config is not None
    verdict = _verdicts(processor).get(request.lora_request) if request.lora_request else None
    if request.lora_request and not verdict:
        return  # `add_request` will come back to it
    try:
        requests.check_tokens(
            request.prompt_token_ids, request.sampling_params, processor.lora_config, verdict
        )
        if verdict and (
            objection := prompts.objection(request, verdict, processor.model_config.max_model_len)
        ):
            raise symbols.VALIDATION_ERROR.get()(objection)
        if request.lora_request and profiles_of(processor):
            answers.complete(request, current.get())
        elif request.lora_request:
            media = (feature.modality for feature in symbols.MM_FEATURES.of(request) or ())
            weights_only.check_prompt(current.get(), request.prompt_token_ids, media)
            request.sampling_params = weights_only.with_ends(request.sampling_params, current.get())
    except Exception:
        _forget_images(processor, request)
        raise
    if verdict and verdict.answers_with_digit and request.sampling_params:
        requests.answer_with_digit(request.sampling_params)


def _forget_images(processor: InputProcessor, prompt: object) -> None:
    """The front end has noted this request's images as sent, and would leave them out of the next."""
    if isinstance(prompt, dict) and prompt.get("type") == "multimodal":
        images = [image for images in prompt["mm_hashes"].values() for image in images]
    else:
        features = symbols.MM_FEATURES.of(prompt) or ()
        images = [symbols.MM_HASH.of(feature) or feature.identifier for feature in features]
    renderer = symbols.RENDERER.of(processor)
    if images and (forget := symbols.FORGET_IMAGES.of(renderer)):
        forget(images)
    elif images:
        (symbols.FORGET_ALL_IMAGES.of(renderer) or symbols.FORGET_ALL_IMAGES.of(processor))()
